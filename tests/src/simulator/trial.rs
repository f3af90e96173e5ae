//! One grey failure that stays, in a cluster that is otherwise quiet and whole.
//!
//! Among other faults, only safety can be checked. Here the partition must also take writes again in time, while the
//! fault lasts, and its leadership must not go back and forth.

use std::time::Duration;

use highwater_metadata::protocol::{AdminRequest, Edit, SettingsChange};
use highwater_metadata::{BrokerState, Entry, NodeId, Reason, Record};

use super::Checked;
use super::agenda::{Chore, Event};
use super::controller::VOTERS;
use super::network::Host;
use super::world::World;

/// Writes must work again this long after the limit.
const MARGIN: Duration = Duration::from_secs(2);
/// A partition counts as writable if a write was acknowledged within this time.
const RECENTLY: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GreyFailure {
    HungFile,
    HungDisk,
    /// Nothing gets from the leader to the other brokers, or the other way, or both.
    CutOffLeader,
    /// The leader is cut from one follower.
    OneCutLink,
    DeafLeader,
    /// The follower that is next in line hears no controller, and then the leader is killed.
    DeafSuccessor,
    StalledRuntime,
    StuckMetadata,
    /// No broker reaches the active controller, and the leader is killed.
    UnreachableController,
    SharedHungDisk,
    SharedStalledRuntime,
    SharedDeafness,
    /// No broker reaches any other.
    SharedCut,
}

#[derive(Clone, Copy)]
pub enum Step {
    Begin,
    KillLeader,
    Write,
    ExpectWrites,
    End,
}

pub struct Trial {
    failure: GreyFailure,
    /// The broker that must not be elected while the fault lasts.
    victim: Option<NodeId>,
    killed: Option<NodeId>,
    /// Whether enough replicas are left to take writes.
    is_survivable: bool,
    until: Duration,
    elections: u32,
    controller_changes: u32,
    pub acknowledged: Duration,
}

impl GreyFailure {
    pub const ALL: &[Self] = &[
        Self::HungFile,
        Self::HungDisk,
        Self::CutOffLeader,
        Self::OneCutLink,
        Self::DeafLeader,
        Self::DeafSuccessor,
        Self::StalledRuntime,
        Self::StuckMetadata,
        Self::UnreachableController,
        Self::SharedHungDisk,
        Self::SharedStalledRuntime,
        Self::SharedDeafness,
        Self::SharedCut,
    ];

    fn is_shared(self) -> bool {
        matches!(self, Self::SharedHungDisk | Self::SharedStalledRuntime | Self::SharedDeafness | Self::SharedCut)
    }
}

impl World {
    /// Plans the trial, once the cluster is whole. It first gets time to forget the earlier faults.
    pub fn plan_trial(&mut self) {
        self.plan.disk_millis = self.plan.disk_millis.min(10);
        self.network.latency_millis = self.network.latency_millis.min(20);
        self.agenda.after(self.plan.lag_limit + Duration::from_secs(4), Event::Trial(Step::Begin));
    }

    pub fn take_step(&mut self, step: Step) -> Checked {
        let now = self.agenda.now();
        match (step, &self.trial) {
            (Step::Begin, _) => self.begin_trial(),
            (_, None) => {}
            (Step::KillLeader, Some(trial)) => {
                let downtime = trial.until - now;
                if let Some(leader) = self.partition().and_then(|partition| partition.leader) {
                    trace!(self, "FAULT: broker {leader} is killed");
                    self.trial.iter_mut().for_each(|trial| trial.killed = Some(leader));
                    self.end_process(leader, true, downtime);
                }
            }
            (Step::Write, Some(_)) => {
                self.agenda.within(60, 150, Event::Trial(Step::Write));
                return self.plan.broker_ids().try_for_each(|id| self.write_to(id));
            }
            (Step::ExpectWrites, Some(Trial { failure, is_survivable: true, acknowledged, .. })) => {
                if now - *acknowledged > RECENTLY {
                    return Err(format!("with {failure:?}, the partition takes no writes: {:?}", self.partition()));
                }
                self.count("times that writes worked during a grey failure");
            }
            (Step::ExpectWrites, Some(_)) => {}
            (Step::End, Some(_)) => {
                trace!(self, "the trial is over");
                self.trial = None;
                self.observations.acknowledged_in_calm = false;
                self.agenda.after(Duration::ZERO, Event::Write);
                self.agenda.after(Duration::ZERO, Event::Inspect);
                self.calm_since = Some(now);
            }
        }
        Ok(())
    }

    /// One fault causes at most one election and one change of controller. A fault that all share causes none.
    pub fn check_moves(&mut self, entry: &Entry) -> Checked {
        let Some(trial) = self.trial.as_mut().filter(|trial| self.agenda.now() < trial.until) else { return Ok(()) };
        let failure = trial.failure;
        for record in &entry.records {
            let is_wrong = match record {
                Record::ControllerChanged { .. } => {
                    trial.controller_changes += 1;
                    trial.controller_changes > u32::from(failure == GreyFailure::UnreachableController)
                }
                Record::BrokerChanged { id, state: BrokerState::Fenced, .. } => {
                    ![trial.victim, trial.killed].contains(&Some(*id))
                }
                Record::PartitionsChanged { reason, changes, .. } => changes.iter().any(|change| {
                    let is_election = change.election.is_some();
                    trial.elections += u32::from(is_election && *reason != Reason::PreferredLeader);
                    // Without a link, leaders are right to drop their followers.
                    let shrinks =
                        change.state.isr.len() < change.state.replicas.len() && failure != GreyFailure::SharedCut;
                    (is_election && change.state.leader == trial.victim)
                        || trial.elections > u32::from(!failure.is_shared())
                        || (failure.is_shared() && shrinks)
                }),
                _ => false,
            };
            if is_wrong {
                return Err(format!("with {failure:?}, the controller must not decide {record:?}"));
            }
        }
        Ok(())
    }

    fn begin_trial(&mut self) {
        let failure = self.plan.trial.take().expect("only a plan with a trial begins one");
        let partition = self.partition().expect("the cluster is whole").clone();
        let leader = partition.leader.expect("the cluster is whole");
        let followers: Vec<_> = partition.replicas.iter().copied().filter(|id| *id != leader).collect();
        let spare = partition.replicas.len() - usize::from(partition.min_isr);
        let session = Duration::from_millis(self.plan.session_millis);
        let limit = match failure {
            GreyFailure::HungFile | GreyFailure::HungDisk | GreyFailure::CutOffLeader | GreyFailure::OneCutLink => {
                self.plan.lag_limit
            }
            _ => self.plan.lag_limit.max(session),
        };
        let lasting = limit + MARGIN + self.plan.lag_limit * 2 + Duration::from_secs(4);
        let mut trial = Trial {
            failure,
            victim: Some(leader),
            killed: None,
            is_survivable: spare >= 1,
            until: self.agenda.now() + lasting,
            elections: 0,
            controller_changes: 0,
            acknowledged: Duration::ZERO,
        };
        trace!(self, "TRIAL: {failure:?} for {lasting:?}, while broker {leader} leads");
        let brokers: Vec<_> = self.plan.broker_ids().collect();
        let others = |id: NodeId| brokers.iter().filter(move |other| **other != id).map(|other| Host::Broker(*other));
        let voters = || (0..VOTERS).map(Host::Voter);
        let mut cuts = Vec::new();
        match failure {
            GreyFailure::HungFile => self.hang_disk(leader, false, lasting),
            GreyFailure::HungDisk => self.hang_disk(leader, true, lasting),
            GreyFailure::CutOffLeader => {
                let directions = self.agenda.rng.u32(1..=3);
                cuts.extend(others(leader).filter(|_| directions & 1 != 0).map(|other| (Host::Broker(leader), other)));
                cuts.extend(others(leader).filter(|_| directions & 2 != 0).map(|other| (other, Host::Broker(leader))));
            }
            GreyFailure::OneCutLink => {
                cuts.extend(followers.last().map(|&follower| (Host::Broker(leader), Host::Broker(follower))));
                trial.is_survivable = spare >= 1 || followers.len() != 1;
            }
            GreyFailure::DeafLeader => {
                cuts.extend(others(leader).chain(voters()).map(|from| (from, Host::Broker(leader))))
            }
            GreyFailure::DeafSuccessor if followers.len() >= 2 => {
                cuts.extend(voters().map(|from| (from, Host::Broker(followers[0]))));
                trial.victim = Some(followers[0]);
                trial.is_survivable = spare >= 2;
                self.agenda.within(1400, 1500, Event::Trial(Step::KillLeader));
            }
            GreyFailure::DeafSuccessor => trial.victim = None,
            GreyFailure::StalledRuntime => self.stall_runtime(leader, lasting),
            GreyFailure::StuckMetadata => {
                self.brokers[leader].lagging_until = trial.until;
                let edits = vec![("retention.ms".to_owned(), Edit::Set("1000000".to_owned()))];
                let topic = Some(super::world::PARTITION.topic);
                self.administer(AdminRequest::AlterSettings(vec![SettingsChange { topic, replace: false, edits }]));
            }
            GreyFailure::UnreachableController => {
                let active = Host::Voter(self.quorum.active.expect("the cluster is whole"));
                cuts.extend(brokers.iter().flat_map(|&id| [(Host::Broker(id), active), (active, Host::Broker(id))]));
                self.agenda.within(1, 500, Event::Trial(Step::KillLeader));
            }
            GreyFailure::SharedHungDisk => {
                let is_whole_disk = self.agenda.chance(70);
                brokers.iter().for_each(|&id| self.hang_disk(id, is_whole_disk, lasting));
            }
            GreyFailure::SharedStalledRuntime => brokers.iter().for_each(|&id| self.stall_runtime(id, lasting)),
            GreyFailure::SharedDeafness => {
                cuts.extend(brokers.iter().flat_map(|&id| voters().map(move |from| (from, Host::Broker(id)))));
            }
            GreyFailure::SharedCut => {
                cuts.extend(brokers.iter().flat_map(|&id| others(id).map(move |to| (Host::Broker(id), to))))
            }
        }
        cuts.into_iter().for_each(|(from, to)| self.network.cut(from, to, lasting, &mut self.agenda));
        if failure.is_shared() {
            trial.victim = None;
            trial.is_survivable = failure == GreyFailure::SharedDeafness;
        }
        // A file that hangs shows only when it is written. Every other fault is also found on an idle partition.
        let is_idle = failure != GreyFailure::HungFile && self.agenda.chance(30);
        // A follower that acknowledges a late flush is not idle, and its silence would count only from then.
        for &id in brokers.iter().filter(|_| is_idle) {
            self.brokers[id].disk.log.flush();
            self.plan_chore(id, Duration::ZERO, Chore::Flush);
        }
        let first_write = if is_idle { limit + MARGIN - RECENTLY } else { Duration::ZERO };
        self.agenda.after(first_write, Event::Trial(Step::Write));
        self.agenda.after(limit + MARGIN, Event::Trial(Step::ExpectWrites));
        self.agenda.after(lasting - RECENTLY, Event::Trial(Step::ExpectWrites));
        // When a shared fault ends, the brokers recover one after another, and that must move nothing either.
        if failure.is_shared() {
            trial.until += MARGIN;
        }
        self.agenda.after(trial.until - self.agenda.now(), Event::Trial(Step::End));
        self.trial = Some(trial);
    }
}
