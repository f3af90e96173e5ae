//! Unclean recovery: elects a leader by comparing log ends, when no live replica is known to have every committed
//! record.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use highwater_metadata::protocol::LogEndAnswer;
use highwater_metadata::{
    BrokerEpoch, Election, Fault, LeaderEpoch, LogEnd, MetadataImage, MonotonicTime, NodeId, PartitionId,
    PartitionRegistration,
};

use super::transition::ElectionContext;

/// An election that has enough answers waits this long for the remaining replicas.
pub const WAIT: Duration = Duration::from_secs(1);
/// An election waits this long for the repair of a damaged log that is longer than every intact one.
pub const REPAIR_WAIT: Duration = Duration::from_secs(5);

/// The log ends that the replicas of leaderless partitions have reported.
#[derive(Default)]
pub struct UncleanRecoveries {
    open: BTreeMap<PartitionId, LogEndPoll>,
    deadline: Option<MonotonicTime>,
}

struct LogEndPoll {
    leader_epoch: LeaderEpoch,
    opened: MonotonicTime,
    answers: BTreeMap<NodeId, (BrokerEpoch, LogEndAnswer)>,
    /// The time since which there have been enough answers for an election.
    electable_since: Option<MonotonicTime>,
}

impl UncleanRecoveries {
    /// Records a replica's log end for the partition's current leader epoch.
    pub fn answer(
        &mut self,
        partition: &PartitionRegistration,
        from: (NodeId, BrokerEpoch),
        answer: LogEndAnswer,
        now: MonotonicTime,
    ) {
        self.poll(answer.partition, partition, now).answers.insert(from.0, (from.1, answer));
    }

    /// Returns whether a live replica has not answered yet, and still has time to do so.
    pub fn expects_answer(
        &mut self,
        id: PartitionId,
        partition: &PartitionRegistration,
        image: &MetadataImage,
        now: MonotonicTime,
    ) -> bool {
        let poll = self.poll(id, partition, now);
        let is_missing = |id: &NodeId| image.active_epoch(*id).is_some() && poll.log(*id, image).is_none();
        now - poll.opened < 2 * WAIT && partition.replicas.iter().any(is_missing)
    }

    pub fn is_open_for(&self, id: PartitionId) -> bool {
        self.open.contains_key(&id)
    }

    pub fn deadline(&self) -> Option<MonotonicTime> {
        self.deadline
    }

    /// Returns the partitions whose election should be tried again because a wait has ended.
    pub fn take_due(&mut self, image: &MetadataImage, now: MonotonicTime) -> Vec<PartitionId> {
        if self.deadline.take_if(|deadline| *deadline <= now).is_none() {
            return Vec::new();
        }
        self.remove_finished(image);
        self.open.iter().filter(|(_, poll)| poll.electable_since.is_some()).map(|(id, _)| *id).collect()
    }

    pub fn remove_finished(&mut self, image: &MetadataImage) {
        self.open.retain(|id, poll| image.partition(*id).is_some_and(|it| it.leader_epoch == poll.leader_epoch));
    }

    /// Returns the replica with the most complete log, once there are enough answers and the wait for more is over. A
    /// damaged log is chosen only if no intact one has answered.
    pub fn elect(
        &mut self,
        id: PartitionId,
        partition: &PartitionRegistration,
        forced: bool,
        cx: &ElectionContext<'_>,
    ) -> Option<(NodeId, Election)> {
        let poll = self.open.get_mut(&id).filter(|poll| poll.leader_epoch == partition.leader_epoch)?;
        let Some((election, is_final)) = poll.possible_election(partition, forced, cx) else {
            poll.electable_since = None;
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
        let end_of_wait = *poll.electable_since.get_or_insert(cx.now) + wait;
        if !forced && cx.now < end_of_wait {
            self.deadline = Some(self.deadline.map_or(end_of_wait, |deadline| deadline.min(end_of_wait)));
            return None;
        }
        Some((leader, election))
    }

    fn poll(&mut self, id: PartitionId, partition: &PartitionRegistration, now: MonotonicTime) -> &mut LogEndPoll {
        let leader_epoch = partition.leader_epoch;
        let new = || LogEndPoll { leader_epoch, opened: now, answers: BTreeMap::new(), electable_since: None };
        let poll = self.open.entry(id).or_insert_with(new);
        if poll.leader_epoch != leader_epoch {
            *poll = new();
        }
        poll
    }
}

impl LogEndPoll {
    /// Returns the replica's log end, if its broker is unfenced and has not restarted since it answered.
    fn log(&self, replica: NodeId, image: &MetadataImage) -> Option<LogEnd> {
        let (epoch, answer) = self.answers.get(&replica)?;
        (image.active_epoch(replica) == Some(*epoch)).then_some(answer.end)
    }

    /// Returns the election that the answers allow, and whether no further answer is worth waiting for.
    fn possible_election(
        &self,
        partition: &PartitionRegistration,
        forced: bool,
        cx: &ElectionContext<'_>,
    ) -> Option<(Election, bool)> {
        let answered = partition.replicas.iter().filter_map(|id| Some((*id, self.log(*id, cx.image)?)));
        let logs: Vec<_> = answered.collect();
        let unverified: Vec<_> = logs.iter().filter(|(id, _)| partition.unverified.contains(id)).copied().collect();
        // Every candidate once had every committed record. The guarantee assumes that fewer than `min_isr` of them have
        // lost data. So `min_isr` answers include a complete log, and the most complete answer has every committed
        // record.
        let candidates = partition.eligible.len() + partition.unverified.len();
        let is_final = unverified.len() == candidates;
        // If every answer is known to have lost records, that assumption has failed, and only another candidate can do
        // better.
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
                && (cx.is_active(*id) || cx.heartbeats.has_live_process(*id, cx.settings.session_timeout(*id), cx.now))
        };
        let is_final = !partition.replicas.iter().any(is_coming);
        (forced || cx.topic.unclean).then_some((Election::Unclean { logs, forced }, is_final))
    }
}
