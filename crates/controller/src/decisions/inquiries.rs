//! Electing a leader by comparing logs, when no live replica is known to be complete.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use highwater_metadata::protocol::LogEndAnswer;
use highwater_metadata::{
    BrokerEpoch, Election, Fault, Image, LeaderEpoch, LogEnd, Moment, NodeId, Partition, PartitionId,
};

use super::transition::Circumstances;

/// How long an election that has enough answers waits for the rest.
pub const WAIT: Duration = Duration::from_secs(1);
/// How long it waits for the repair of a damaged log that reaches further than every sound one.
pub const REPAIR_WAIT: Duration = Duration::from_secs(5);

/// The answers of the replicas of leaderless partitions.
#[derive(Default)]
pub struct Inquiries {
    open: BTreeMap<PartitionId, Inquiry>,
    deadline: Option<Moment>,
}

struct Inquiry {
    leader_epoch: LeaderEpoch,
    opened: Moment,
    answers: BTreeMap<NodeId, (BrokerEpoch, LogEndAnswer)>,
    /// Since when an election has been possible.
    ripe_since: Option<Moment>,
}

impl Inquiries {
    /// Notes where a replica's log ends, in the partition's current epoch.
    pub fn answer(&mut self, partition: &Partition, from: (NodeId, BrokerEpoch), answer: LogEndAnswer, now: Moment) {
        self.inquiry(answer.partition, partition, now).answers.insert(from.0, (from.1, answer));
    }

    /// Whether a live replica has yet to answer, and has not had long to do so.
    pub fn expects_answer(&mut self, id: PartitionId, partition: &Partition, image: &Image, now: Moment) -> bool {
        let inquiry = self.inquiry(id, partition, now);
        let is_missing = |id: &NodeId| image.active_epoch(*id).is_some() && inquiry.log(*id, image).is_none();
        now - inquiry.opened < 2 * WAIT && partition.replicas.iter().any(is_missing)
    }

    pub fn deadline(&self) -> Option<Moment> {
        self.deadline
    }

    /// The partitions to look at again, if a wait has ended.
    pub fn take_due(&mut self, image: &Image, now: Moment) -> Vec<PartitionId> {
        if self.deadline.take_if(|deadline| *deadline <= now).is_none() {
            return Vec::new();
        }
        self.forget_settled(image);
        self.open.iter().filter(|(_, inquiry)| inquiry.ripe_since.is_some()).map(|(id, _)| *id).collect()
    }

    pub fn forget_settled(&mut self, image: &Image) {
        self.open.retain(|id, inquiry| image.partition(*id).is_some_and(|it| it.leader_epoch == inquiry.leader_epoch));
    }

    /// The replica with the most complete log, once the answers allow an election and the wait for more is over. A
    /// damaged log is chosen only if no sound one has answered.
    pub fn elect(
        &mut self,
        id: PartitionId,
        partition: &Partition,
        forced: bool,
        around: &Circumstances<'_>,
    ) -> Option<(NodeId, Election)> {
        let inquiry = self.open.get_mut(&id).filter(|inquiry| inquiry.leader_epoch == partition.leader_epoch)?;
        let Some((election, is_final)) = inquiry.possible_election(partition, forced, around) else {
            inquiry.ripe_since = None;
            return None;
        };
        let logs = election.logs().iter().copied();
        let is_damaged = |id| matches!(partition.fault(id), Some(Fault::Damaged { .. }));
        let (leader, end) =
            logs.clone().min_by_key(|&(id, end)| (is_damaged(id), Reverse(end), partition.fault(id).is_some()))?;
        let wait = if logs.clone().any(|(_, other)| other > end) {
            REPAIR_WAIT
        } else if is_final {
            Duration::ZERO
        } else {
            WAIT
        };
        let end_of_wait = *inquiry.ripe_since.get_or_insert(around.now) + wait;
        if !forced && around.now < end_of_wait {
            self.deadline = Some(self.deadline.map_or(end_of_wait, |deadline| deadline.min(end_of_wait)));
            return None;
        }
        Some((leader, election))
    }

    fn inquiry(&mut self, id: PartitionId, partition: &Partition, now: Moment) -> &mut Inquiry {
        let leader_epoch = partition.leader_epoch;
        let new = || Inquiry { leader_epoch, opened: now, answers: BTreeMap::new(), ripe_since: None };
        let inquiry = self.open.entry(id).or_insert_with(new);
        if inquiry.leader_epoch != leader_epoch {
            *inquiry = new();
        }
        inquiry
    }
}

impl Inquiry {
    /// The replica's answer, if its broker could lead and has not restarted since.
    fn log(&self, replica: NodeId, image: &Image) -> Option<LogEnd> {
        let (epoch, answer) = self.answers.get(&replica)?;
        (image.active_epoch(replica) == Some(*epoch)).then_some(answer.end)
    }

    /// The election that the answers allow, and whether no more answers are worth waiting for.
    fn possible_election(
        &self,
        partition: &Partition,
        forced: bool,
        around: &Circumstances<'_>,
    ) -> Option<(Election, bool)> {
        let answered = partition.replicas.iter().filter_map(|id| Some((*id, self.log(*id, around.image)?)));
        let logs: Vec<_> = answered.collect();
        let unverified: Vec<_> = logs.iter().filter(|(id, _)| partition.unverified.contains(id)).copied().collect();
        // Every candidate once held every committed record. Fewer than the minimum may have lost any, so that many
        // answers include a complete log, and the most complete one contains it.
        let candidates = partition.eligible.len() + partition.unverified.len();
        let is_final = unverified.len() == candidates;
        // If every answer is known to lack records, too many have, and only another candidate can do better.
        let may_be_complete = unverified.iter().any(|(id, _)| !self.answers[id].1.has_lost_records);
        let is_enough = may_be_complete && unverified.len() >= partition.min_isr.into();
        if !unverified.is_empty() && (is_final || is_enough) {
            return Some((Election::MostComplete { logs: unverified }, is_final));
        }
        if logs.is_empty() {
            return None;
        }
        if partition.replicas.iter().all(|id| partition.wiped.contains(id)) {
            let is_final = logs.len() == partition.replicas.len();
            return Some((Election::AllStorageNew { logs }, is_final));
        }
        let is_coming = |id: &NodeId| {
            logs.iter().all(|(answered, _)| answered != id)
                && (around.is_active(*id) || around.health.is_around(*id, around.policy.session(*id), around.now))
        };
        let is_final = !partition.replicas.iter().any(is_coming);
        (forced || around.topic.unclean).then_some((Election::Unclean { logs, forced }, is_final))
    }
}
