//! A member of a consumer group, and the steps by which it reaches its target assignment.

use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::{MonotonicTime, PartitionId};

use super::ConsumerMetadata;
use crate::coordinator::ConnectionId;

#[derive(Debug, Default)]
pub struct Consumer {
    pub metadata: ConsumerMetadata,
    /// The partitions that the assignor wants it to have, sorted.
    pub target: Arc<[PartitionId]>,
    pub current: Arc<CurrentAssignment>,
    pub last_heartbeat: MonotonicTime,
    /// The group's session timeout at that heartbeat. A shorter one must wait until the member has been told the
    /// heartbeat interval that goes with it.
    pub group_session_timeout: Duration,
    /// What the member has to do within its rebalance timeout, and since when.
    pub awaited: Option<(Awaited, MonotonicTime)>,
    /// The latest epoch that the member has sent. A heartbeat with an earlier one was overtaken.
    pub shown_epoch: i32,
    /// The newest connection on which it has sent a heartbeat to this coordinator.
    pub connection: ConnectionId,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Awaited {
    Revocation,
    /// A classic member was told to join again.
    Join,
    /// A classic member has joined, and has not asked for its assignment.
    Sync,
}

/// What a member has been told. No other member is given a partition that is in either list. Both are sorted.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CurrentAssignment {
    pub epoch: i32,
    /// The epoch that the member still has if it missed the answer with `epoch`.
    pub previous_epoch: i32,
    pub state: MemberState,
    pub assigned: Vec<Held>,
    /// The member was told to give these up, and has not confirmed that.
    pub revoking: Vec<Held>,
}

/// A partition, and the member epoch since which its member has had it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Held {
    pub partition: PartitionId,
    pub since: i32,
}

/// The numbers are those of Kafka's records.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum MemberState {
    #[default]
    Stable = 0,
    UnrevokedPartitions = 1,
    /// Some of the member's target still belongs to others.
    UnreleasedPartitions = 2,
}

impl CurrentAssignment {
    pub fn held(&self) -> impl Iterator<Item = PartitionId> {
        self.assigned.iter().chain(&self.revoking).map(|held| held.partition)
    }

    pub fn assigned_partitions(&self) -> Vec<PartitionId> {
        self.assigned.iter().map(|held| held.partition).collect()
    }

    /// Returns the epoch since which the member has had a partition, if it has it.
    pub fn held_since(&self, partition: PartitionId) -> Option<i32> {
        find(&self.assigned, partition).or_else(|| find(&self.revoking, partition)).map(|held| held.since)
    }
}

impl Consumer {
    pub fn is_classic(&self) -> bool {
        self.metadata.classic.is_some()
    }

    pub fn is_reconciled(&self, target_epoch: i32) -> bool {
        self.current.epoch == target_epoch && self.current.state == MemberState::Stable
    }

    pub fn session_timeout(&self) -> Duration {
        self.metadata.classic.as_ref().map_or(self.group_session_timeout, |classic| classic.session_timeout)
    }

    /// Returns when the member is removed, unless it acts.
    pub fn deadline(&self) -> MonotonicTime {
        let session_end = self.last_heartbeat + self.session_timeout();
        self.awaited.map_or(session_end, |(_, since)| session_end.min(since + self.metadata.rebalance_timeout))
    }

    /// Returns the part of the target that the member has not been given.
    pub fn missing(&self) -> impl Iterator<Item = PartitionId> {
        self.target.iter().copied().filter(|partition| find(&self.current.assigned, *partition).is_none())
    }

    /// Returns the member's next step towards its target, if it can take one. A member first gives up what it loses,
    /// then moves to the target's epoch, and gains each partition once nobody else has it.
    ///
    /// `owned` is what the member says that it has. `holders` counts the members that have a partition.
    pub fn reconcile(
        &self,
        target_epoch: i32,
        owned: Option<&[PartitionId]>,
        holders: impl Fn(PartitionId) -> usize,
    ) -> Option<CurrentAssignment> {
        let current = &*self.current;
        let may_own = |held: &Held| owned.is_none_or(|owned| owned.binary_search(&held.partition).is_ok());
        if self.is_reconciled(target_epoch) || current.revoking.iter().any(may_own) {
            return None;
        }
        let (mut assigned, lost): (Vec<_>, Vec<_>) =
            current.assigned.iter().partition(|held| self.target.binary_search(&held.partition).is_ok());
        if lost.iter().any(may_own) {
            let state = MemberState::UnrevokedPartitions;
            return Some(CurrentAssignment { state, assigned, revoking: lost, ..*current });
        }
        let is_free = |partition| holders(partition) == usize::from(find(&current.revoking, partition).is_some());
        let gained = self.missing().filter(|partition| is_free(*partition));
        assigned.extend(gained.map(|partition| Held { partition, since: target_epoch }));
        assigned.sort_unstable();
        assigned.shrink_to_fit();
        let is_complete = assigned.len() == self.target.len();
        let next = CurrentAssignment {
            epoch: target_epoch,
            // Several answers in a row may be lost, so this is the epoch that the member is known to have.
            previous_epoch: if current.epoch == target_epoch { current.previous_epoch } else { self.shown_epoch },
            state: if is_complete { MemberState::Stable } else { MemberState::UnreleasedPartitions },
            assigned,
            revoking: Vec::new(),
        };
        (next != *current).then_some(next)
    }
}

fn find(list: &[Held], partition: PartitionId) -> Option<&Held> {
    list.binary_search_by_key(&partition, |held| held.partition).ok().map(|at| &list[at])
}
