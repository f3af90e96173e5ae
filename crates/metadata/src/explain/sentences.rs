//! The wording of an explanation.

use std::time::Duration;

use super::transaction_sentences::about_aborts;
use super::{Evidence, Explanation, ForcedElection, LossFacts, LostOffsets, ReplicaFacts, ReplicaStanding};
use crate::display::{Brokers, Count, Seconds};
use crate::query::Health;
use crate::{BrokerState, Cause, Election, NodeId, Timestamp};

impl Evidence {
    pub(super) fn summary(&self, facts: &Explanation) -> String {
        let state = self.state();
        let name = format!("{}/{}", facts.topic, facts.partition);
        let in_sync = format!("{} of {}", state.isr.len(), count(state.replicas.len(), "replica"));
        let in_sync = format!("{in_sync} {} in sync", verb(state.isr.len(), "is", "are"));
        let is_doubtful = |replica: &ReplicaFacts| {
            let counts = matches!(replica.standing, ReplicaStanding::Leader | ReplicaStanding::InSync);
            let is_suspect = replica.fault.is_some() || !replica.suspicions.is_empty();
            counts && (!replica.answered || replica.evicted_in_ms.is_some() || is_suspect)
        };
        let doubtful: Vec<_> = facts.replicas.iter().filter(|it| is_doubtful(it)).map(|it| it.broker).collect();
        match facts.health {
            Health::Healthy if doubtful.is_empty() => format!("{name} is healthy: {in_sync}."),
            Health::Healthy => {
                let are = verb(doubtful.len(), "is", "are");
                format!("{name} counts as healthy: {in_sync}. But {} {are} in trouble.", brokers(&doubtful, "and"))
            }
            Health::UnderReplicated => format!("{name} is under-replicated: {in_sync}."),
            Health::UnderMinIsr => format!("{name} is below its minimum of {} in-sync replicas.", facts.min_isr),
            Health::Offline => format!("{name} is offline: it has no leader, so it can be neither written nor read."),
        }
    }

    pub(super) fn paragraphs(&self, facts: &Explanation) -> Vec<String> {
        let mut paragraphs = match facts.leader {
            Some(leader) => vec![self.about_leader(leader), self.about_writes(leader, facts)],
            None => vec![self.about_waiting(&facts.waiting_for), self.about_forcing(facts.forced_election)],
        };
        paragraphs.extend(self.about_transaction(facts));
        paragraphs.extend(facts.reassigning_to.as_deref().map(|target| self.about_reassignment(target)));
        paragraphs.extend(facts.loss.as_ref().map(|loss| self.about_loss(loss)));
        paragraphs.extend(facts.loss.as_ref().and_then(|loss| about_aborts(&loss.aborted_transactions)));
        paragraphs
    }

    pub(super) fn about_replica(&self, facts: &ReplicaFacts) -> String {
        let state = self.state();
        let id = facts.broker;
        let mut text = vec![match facts.standing {
            ReplicaStanding::Leader => format!("Broker {id} leads."),
            ReplicaStanding::InSync => format!("Broker {id} is in sync."),
            ReplicaStanding::Eligible => format!("Broker {id} is eligible: it holds every committed record."),
            ReplicaStanding::Unverified => {
                format!("Broker {id} is unverified: it held every committed record, but may have lost some.")
            }
            ReplicaStanding::OutOfSync => format!("Broker {id} is out of sync."),
        }];
        let behind = match facts.lag {
            Some(lag @ 1..) => format!(", {} behind", Count(lag, "record")),
            _ => String::new(),
        };
        text.push(match (facts.answered, facts.log_end) {
            (true, Some(end)) => format!("Its log ends at offset {end}{behind}."),
            (false, Some(end)) => format!("It does not answer; it last acknowledged offset {end}{behind}."),
            (_, None) => "It does not answer, so its log end is unknown.".to_owned(),
        });
        text.extend(facts.evicted_in_ms.map(|left| self.about_lateness(id, left)));
        text.extend(facts.fault.iter().map(|fault| format!("On that broker, {fault}.")));
        text.extend(facts.suspicions.iter().map(|suspicion| format!("It is suspect: {suspicion}.")));
        let absence = state.absence(id);
        if state.adding().any(|added| added == id) {
            text.push("The reassignment is adding it.".to_owned());
        } else {
            text.extend(absence.map(|cause| format!("It has been out of the ISR {}.", self.since(cause))));
        }
        if state.removing().any(|removed| removed == id) {
            text.push("The reassignment will remove it.".to_owned());
        }
        match self.broker(id).filter(|broker| broker.state != BrokerState::Active) {
            Some(broker) if absence.is_none_or(|cause| cause.reason != broker.cause.reason) => {
                text.push(format!("The broker has been {} {}.", broker.state, self.since(&broker.cause)));
            }
            Some(_) => {}
            None if state.wiped.contains(&id) => text.push("It started again with an empty disk.".to_owned()),
            None => {}
        }
        let leading = self.replicas.get(&id).and_then(|replica| replica.leading.as_ref());
        if let Some(stale) = leading.filter(|_| state.leader != Some(id)) {
            text.push(format!(
                "It has not heard of the change, and still acts as the leader of epoch {}.",
                stale.epoch
            ));
        }
        text.join(" ")
    }

    fn about_leader(&self, leader: NodeId) -> String {
        let state = self.state();
        let mut text = vec![format!("Broker {leader} leads, in leader epoch {}.", state.leader_epoch)];
        match state.leadership() {
            None => text.push("It has led since the partition was created.".to_owned()),
            Some(leadership) => {
                let Cause { time, reason } = &*leadership.cause;
                text.push(format!("It was elected {} ago, because {reason}.", self.age(*time)));
                text.extend(leadership.election.iter().map(|election| match election {
                    Election::AllStorageNew { .. } => "Every replica had lost its disk, so it began empty.".to_owned(),
                    election => format!("It was chosen because {election}."),
                }));
            }
        }
        let preferred = state.replicas.first().filter(|preferred| **preferred != leader);
        text.extend(preferred.map(|preferred| format!("The preferred leader is broker {preferred}.")));
        text.join(" ")
    }

    fn about_writes(&self, leader: NodeId, facts: &Explanation) -> String {
        let in_sync = self.state().isr.len();
        let sizes = format!(
            "{} {} in sync, and min.insync.replicas asks for {}",
            count(in_sync, "replica"),
            verb(in_sync, "is", "are"),
            facts.min_isr
        );
        let mut text = vec![match (self.blocking_fault(leader), facts.accepts_acks_all) {
            (Some(fault), _) => format!("All writes are refused, with acks=all or not: on broker {leader}, {fault}."),
            (None, Some(true)) => format!("Writes with acks=all are accepted: {sizes}."),
            (None, Some(false)) => format!(
                "Writes with acks=all are refused: {sizes}. \
                 Other writes are stored, but consumers see them only once enough replicas are in sync again."
            ),
            (None, None) => {
                format!("Broker {leader} does not answer, so whether it accepts acks=all writes is unknown; {sizes}.")
            }
        }];
        let late: Vec<_> = facts.replicas.iter().filter(|it| it.evicted_in_ms.is_some()).map(|it| it.broker).collect();
        if facts.accepts_acks_all == Some(true) && !late.is_empty() {
            text.push(format!("They wait for {} to catch up or to leave the ISR.", brokers(&late, "and")));
        }
        // Beside an open transaction, "committed" would be taken for that transaction's outcome.
        let committed = if facts.transaction.is_some() { "replicated" } else { "committed" };
        text.extend(self.leader().map(|(own, _)| match own.log_end.offset - own.high_watermark {
            ..=0 => format!("The high watermark is {}: every record is {committed}.", own.high_watermark),
            above => format!(
                "The high watermark is {}: the last {} {} not {committed} yet.",
                own.high_watermark,
                Count(above, "record"),
                if above == 1 { "is" } else { "are" }
            ),
        }));
        text.join(" ")
    }

    fn about_lateness(&self, id: NodeId, left_ms: u64) -> String {
        let follower = self.follower(id).copied().unwrap_or_default();
        let what = if follower.subscribed { "has kept the leader waiting" } else { "has not followed the leader" };
        let late = Seconds(follower.late_ms.unwrap_or(0));
        match left_ms {
            0 => format!("It {what} for {late}, and leaves the ISR as soon as the controller agrees."),
            left => format!("It {what} for {late}, and leaves the ISR in {} unless it catches up.", Seconds(left)),
        }
    }

    fn about_waiting(&self, awaited: &[NodeId]) -> String {
        let state = self.state();
        let mut text = Vec::new();
        text.extend(state.leadership().map(|it| format!("It has had no leader {}.", self.since(&it.cause))));
        let needed = self.logs_needed();
        let live = self.candidates().filter(|id| self.is_active(*id)).count();
        let eligible: Vec<_> = awaited.iter().copied().filter(|id| state.eligible.contains(id)).collect();
        text.push(if state.replicas.iter().all(|id| state.wiped.contains(id)) {
            "Every replica has lost its disk, so the partition is about to begin again, empty.".to_owned()
        } else if needed == 0 {
            "Every replica that held all committed records has lost its disk, so waiting will not help.".to_owned()
        } else if awaited.is_empty() {
            "The controller is comparing the logs of the unverified replicas, and will elect the most complete.".into()
        } else if needed == live + 1 && eligible == awaited {
            let holds = verb(awaited.len(), "which holds", "each of which holds");
            format!("It waits for {}, {holds} every committed record.", brokers(awaited, "or"))
        } else if needed == live + 1 {
            format!("It waits for {}, whose log may be the most complete.", brokers(awaited, "or"))
        } else {
            let mut sentence = format!(
                "It waits for {}. A broker that crashed may have lost its latest writes, \
                 so {} of them must return for their logs to be compared.",
                brokers(awaited, "and"),
                needed - live,
            );
            if !eligible.is_empty() {
                sentence += &format!(" If {} did not crash, it is enough by itself.", brokers(&eligible, "or"));
            }
            sentence
        });
        text.join(" ")
    }

    fn about_forcing(&self, forced: Option<ForcedElection>) -> String {
        let Some(ForcedElection { leader, log_end }) = forced else {
            return "No replica is alive, so an election cannot be forced either.".to_owned();
        };
        let mut text = vec![format!("Forcing an election would make broker {leader} the leader.")];
        let others: Vec<_> = self.candidates().filter(|id| *id != leader).collect();
        let known_end = others.iter().filter_map(|id| Some(self.replicas.get(id)?.log_end.offset)).max();
        let silent: Vec<_> = others.iter().copied().filter(|id| !self.replicas.contains_key(id)).collect();
        text.push(format!(
            "Its log ends at offset {log_end}, so any record from there on would be lost, even if it was acknowledged."
        ));
        match known_end.map_or(0, |end| end - log_end) {
            beyond @ 1.. => text.push(format!("That is at least {}.", Count(beyond, "record"))),
            _ if silent.is_empty() => {}
            _ => text.push(format!("How many there are is unknown until {} returns.", brokers(&silent, "or"))),
        }
        text.join(" ")
    }

    fn about_reassignment(&self, target: &[NodeId]) -> String {
        let missing: Vec<_> = target.iter().copied().filter(|id| !self.state().isr.contains(id)).collect();
        let moving = brokers(target, "and");
        let are = verb(missing.len(), "is", "are");
        format!("It is being reassigned to {moving}. That completes when {} {are} in sync.", brokers(&missing, "and"))
    }

    fn about_loss(&self, loss: &LossFacts) -> String {
        let election = format!(
            "An unclean election {} ago began leader epoch {} at offset {}.",
            self.age(loss.time_ms),
            loss.leader_epoch,
            loss.log_end
        );
        let returns =
            format!("{} {}", brokers(&loss.unknown_until, "and"), verb(loss.unknown_until.len(), "returns", "return"));
        let Some(LostOffsets { first, last, committed }) = loss.lost else {
            return if loss.unknown_until.is_empty() {
                format!(
                    "{election} No replica has come back with records beyond that; \
                     what a lost disk held, if there was one, cannot be known."
                )
            } else {
                format!("{election} Which offsets were lost is unknown until {returns}.")
            };
        };
        let lost = match last - first + 1 {
            1 => format!("Offset {first} was lost"),
            records => format!("Offsets {first} to {last} were lost: {records} records"),
        };
        let more = if loss.unknown_until.is_empty() {
            String::new()
        } else {
            format!(" Whether more were lost is unknown until {returns}.")
        };
        format!("{election} {lost}, {committed} known to have been committed.{more}")
    }

    /// Returns a phrase such as "for 12 s, because broker 1 is stopping".
    fn since(&self, cause: &Cause) -> String {
        format!("for {}, because {}", self.age(cause.time), cause.reason)
    }

    fn age(&self, time: Timestamp) -> String {
        roughly(self.report.origin.time - time)
    }
}

/// Returns a phrase such as "12 s" or "3 hours".
pub(super) fn roughly(duration: Duration) -> String {
    match duration.as_secs() {
        0 => "less than a second".to_owned(),
        seconds @ 1..120 => format!("{seconds} s"),
        seconds @ 120..7200 => format!("{} minutes", seconds / 60),
        seconds @ 7200..172_800 => format!("{} hours", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}

fn brokers(ids: &[NodeId], conjunction: &'static str) -> String {
    Brokers(ids, conjunction).to_string()
}

pub(super) fn count(number: usize, noun: &'static str) -> Count {
    Count(i64::try_from(number).unwrap_or(i64::MAX), noun)
}

pub(super) fn verb(subjects: usize, singular: &'static str, plural: &'static str) -> &'static str {
    if subjects == 1 { singular } else { plural }
}
