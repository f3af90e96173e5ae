//! Explains a partition's state in facts and sentences, from its brokers' reports, and a group's from its
//! coordinator's.
//!
//! An [`Explanation`] is what `highwater explain --json` prints. Its fields and their values are a stable public
//! format, so it holds only numbers, names and text, and none of the controller's own types.

mod group;
mod sentences;
mod transaction;
mod transaction_sentences;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

pub use self::group::{GroupExplanation, PartitionRanges, RebalanceFacts};
use self::transaction::Ownership;
pub use self::transaction::{AbortFacts, Question, TransactionFacts, TransactionStanding};
use crate::query::{BrokerSummary, FollowerReport, Health, Leading, PartitionReport, ReplicaReport};
use crate::{BrokerState, Fault, LeaderEpoch, NodeId, Offset, PartitionRegistration, Timestamp};

/// A follower under load is always slightly behind. It counts as late only after this long.
const NOTICEABLY_LATE_MS: u64 = 250;

/// The reports of one partition from the brokers that answered.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Evidence {
    /// The answer with the newest metadata.
    pub report: PartitionReport,
    /// The replicas whose broker answered.
    pub replicas: BTreeMap<NodeId, ReplicaReport>,
    /// What the controller suspects of each replica's broker, from the first answer that has any.
    #[serde(skip)]
    suspicions: Vec<(NodeId, String)>,
    #[serde(skip)]
    ownership: Ownership,
}

/// The explanation of one partition. It displays as a few short paragraphs. A field that is `None` is unknown or does
/// not apply.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Explanation {
    pub topic: String,
    pub partition: i32,
    pub health: Health,
    pub leader: Option<NodeId>,
    pub leader_epoch: LeaderEpoch,
    pub min_isr: u16,
    pub high_watermark: Option<Offset>,
    pub last_stable_offset: Option<Offset>,
    /// The oldest transaction whose marker is not committed, which the last stable offset waits for.
    pub transaction: Option<TransactionFacts>,
    /// This is unknown if the leader does not answer.
    pub accepts_acks_all: Option<bool>,
    /// The replicas, in the order of the assignment.
    pub replicas: Vec<ReplicaFacts>,
    /// The brokers whose return would let an offline partition elect a leader cleanly, or bring that nearer.
    pub waiting_for: Vec<NodeId>,
    /// What forcing an election would do to an offline partition.
    pub forced_election: Option<ForcedElection>,
    /// The latest unclean election.
    pub loss: Option<LossFacts>,
    /// The target replicas of a reassignment.
    pub reassigning_to: Option<Vec<NodeId>>,
    /// The state in one sentence.
    pub summary: String,
    /// The details: who leads and why, what happens to writes, and whatever else applies.
    pub paragraphs: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ReplicaFacts {
    pub broker: NodeId,
    pub standing: ReplicaStanding,
    pub answered: bool,
    pub log_start: Option<Offset>,
    /// The log end offset that the replica reports, or else the last that it acknowledged to the leader.
    pub log_end: Option<Offset>,
    /// The number of offsets by which the replica is behind the leader.
    pub lag: Option<i64>,
    /// The time until the leader removes the replica from the ISR, unless it catches up.
    pub evicted_in_ms: Option<u64>,
    /// A problem with the replica's files.
    pub fault: Option<String>,
    /// Signs that the replica's disk, links or broker do not work, although the broker is alive.
    pub suspicions: Vec<String>,
    /// All of this and the reasons for it, in sentences.
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ReplicaStanding {
    Leader,
    InSync,
    Eligible,
    Unverified,
    OutOfSync,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct ForcedElection {
    pub leader: NodeId,
    /// Whatever other replicas hold from this offset on would be lost.
    pub log_end: Offset,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct LossFacts {
    pub time_ms: Timestamp,
    pub leader_epoch: LeaderEpoch,
    /// Where the elected leader's log ended.
    pub log_end: Offset,
    /// What is known to be lost so far.
    pub lost: Option<LostOffsets>,
    /// The brokers whose return may show that more was lost.
    pub unknown_until: Vec<NodeId>,
    /// The transactions that were aborted because of it.
    pub aborted_transactions: Vec<AbortFacts>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct LostOffsets {
    pub first: Offset,
    pub last: Offset,
    /// At least this many were committed.
    pub committed: i64,
}

impl Evidence {
    pub fn new(report: PartitionReport) -> Self {
        let replicas = report.replica.iter().map(|replica| (report.origin.broker, replica.clone())).collect();
        Self { suspicions: suspicions_in(&report), report, replicas, ownership: Ownership::NotAsked }
    }

    /// Adds another broker's report. A report about an earlier topic of the same name is ignored.
    pub fn add(&mut self, report: PartitionReport) {
        let is_newer = report.origin.position > self.report.origin.position;
        if report.topic_id != self.report.topic_id {
            if !is_newer {
                return;
            }
            self.replicas.clear();
        }
        self.replicas.extend(report.replica.iter().map(|replica| (report.origin.broker, replica.clone())));
        if self.suspicions.is_empty() {
            self.suspicions = suspicions_in(&report);
        }
        if is_newer {
            self.report = report;
        }
    }

    pub fn explain(&self) -> Explanation {
        let state = self.state();
        let mut explanation = Explanation {
            topic: self.report.topic.to_string(),
            partition: self.report.index,
            health: Health::of(state),
            leader: state.leader,
            leader_epoch: state.leader_epoch,
            min_isr: state.min_isr,
            high_watermark: self.leader().map(|(leader, _)| leader.high_watermark),
            last_stable_offset: self.leader().and_then(|(_, leading)| leading.last_stable_offset),
            transaction: self.transaction_facts(),
            accepts_acks_all: match state.leader {
                Some(leader) if state.has_min_isr() && self.blocking_fault(leader).is_none() => {
                    self.leader().map(|_| true)
                }
                _ => Some(false),
            },
            replicas: state.replicas.iter().map(|id| self.replica_facts(*id)).collect(),
            waiting_for: if state.leader.is_none() { self.awaited() } else { Vec::new() },
            forced_election: self.forced_election(),
            loss: state.loss().map(|loss| LossFacts {
                time_ms: loss.time,
                leader_epoch: loss.leader_epoch,
                log_end: loss.kept,
                lost: loss.cut.map(|cut| LostOffsets { first: cut.from, last: cut.to + -1, committed: cut.committed }),
                unknown_until: loss.awaited.clone(),
                aborted_transactions: self.report.aborted_by_election.iter().map(AbortFacts::from).collect(),
            }),
            reassigning_to: state.reassignment.as_ref().map(|reassignment| reassignment.target.clone()),
            summary: String::new(),
            paragraphs: Vec::new(),
        };
        explanation.summary = self.summary(&explanation);
        explanation.paragraphs = self.paragraphs(&explanation);
        explanation
    }

    fn state(&self) -> &PartitionRegistration {
        &self.report.state
    }

    fn broker(&self, id: NodeId) -> Option<&BrokerSummary> {
        self.report.brokers.iter().find(|broker| broker.id == id)
    }

    fn is_active(&self, id: NodeId) -> bool {
        self.broker(id).is_some_and(|broker| broker.state == BrokerState::Active)
    }

    /// Returns the leader's own report, if the leader knows of the current leader epoch.
    fn leader(&self) -> Option<(&ReplicaReport, &Leading)> {
        let replica = self.replicas.get(&self.state().leader?)?;
        Some((replica, replica.leading.as_ref().filter(|leading| leading.epoch == self.state().leader_epoch)?))
    }

    fn follower(&self, id: NodeId) -> Option<&FollowerReport> {
        self.leader()?.1.followers.iter().find(|follower| follower.id == id)
    }

    /// Returns a replica's fault. The broker's own report comes first, because it knows before the controller does.
    fn fault(&self, id: NodeId) -> Option<&Fault> {
        self.replicas.get(&id).and_then(|replica| replica.fault.as_ref()).or(self.state().fault(id))
    }

    /// Returns a fault that prevents the replica from appending.
    fn blocking_fault(&self, id: NodeId) -> Option<&Fault> {
        self.fault(id).filter(|fault| !matches!(fault, Fault::Damaged { .. }))
    }

    fn standing(&self, id: NodeId) -> ReplicaStanding {
        let state = self.state();
        let sets = [
            (state.leader.as_slice(), ReplicaStanding::Leader),
            (&state.isr, ReplicaStanding::InSync),
            (&state.eligible, ReplicaStanding::Eligible),
            (&state.unverified, ReplicaStanding::Unverified),
        ];
        sets.into_iter().find(|(set, _)| set.contains(&id)).map_or(ReplicaStanding::OutOfSync, |(_, standing)| standing)
    }

    fn replica_facts(&self, id: NodeId) -> ReplicaFacts {
        let own = self.replicas.get(&id);
        let follower = self.follower(id);
        let standing = self.standing(id);
        let log_end = own.map(|own| own.log_end.offset).or(follower.and_then(|follower| follower.stored));
        let late_ms = follower.and_then(|follower| follower.late_ms);
        let late_ms = late_ms.filter(|late| standing == ReplicaStanding::InSync && *late >= NOTICEABLY_LATE_MS);
        let leader = self.leader();
        let mut facts = ReplicaFacts {
            broker: id,
            standing,
            answered: own.is_some(),
            log_start: own.map(|own| own.log_start),
            log_end,
            // The brokers answer at different times, so a follower may seem to be ahead.
            lag: leader.zip(log_end).map(|((leader, _), end)| (leader.log_end.offset - end).max(0)),
            evicted_in_ms: leader.zip(late_ms).map(|((_, leading), late)| leading.lag_limit_ms.saturating_sub(late)),
            fault: self.fault(id).map(Fault::to_string),
            suspicions: self.suspicions.iter().filter(|(of, _)| *of == id).map(|(_, text)| text.clone()).collect(),
            text: String::new(),
        };
        facts.text = self.about_replica(&facts);
        facts
    }

    /// Returns the replicas that hold, or once held, every committed record.
    fn candidates(&self) -> impl Iterator<Item = NodeId> {
        let state = self.state();
        state.replicas.iter().copied().filter(|id| state.eligible.contains(id) || state.unverified.contains(id))
    }

    /// Returns how many unverified logs the controller compares before it trusts the most complete.
    fn logs_needed(&self) -> usize {
        self.candidates().count().min(self.state().min_isr.into())
    }

    fn awaited(&self) -> Vec<NodeId> {
        let (live, away): (Vec<_>, Vec<_>) = self.candidates().partition(|id| self.is_active(*id));
        if live.len() < self.logs_needed() { away } else { Vec::new() }
    }

    fn forced_election(&self) -> Option<ForcedElection> {
        let state = self.state();
        let live = state.replicas.iter().filter(|id| state.leader.is_none() && self.is_active(**id));
        let logs = live.filter_map(|id| Some((*id, self.replicas.get(id)?.log_end)));
        let (leader, end) = logs.min_by_key(|(id, end)| (Reverse(*end), state.fault(*id).is_some()))?;
        Some(ForcedElection { leader, log_end: end.offset })
    }
}

fn suspicions_in(report: &PartitionReport) -> Vec<(NodeId, String)> {
    report.brokers.iter().flat_map(|broker| broker.suspicions.iter().map(|text| (broker.id, text.clone()))).collect()
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.summary)?;
        self.paragraphs.iter().try_for_each(|paragraph| write!(f, "\n{paragraph}\n"))?;
        self.replicas.iter().try_for_each(|replica| write!(f, "\n- {}", replica.text))
    }
}

impl fmt::Display for ReplicaStanding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Leader => "leader",
            Self::InSync => "in sync",
            Self::Eligible => "eligible",
            Self::Unverified => "unverified",
            Self::OutOfSync => "out of sync",
        })
    }
}
