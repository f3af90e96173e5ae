//! Positions, commits, seeks and pauses: what both the caller and its rebalance listener can do.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use uuid::Uuid;

use super::commit::{Commit, Offsets, PendingOffset};
use super::cursor::Cursor;
use super::error::ConsumeError;
use super::state::{Shared, State};
use crate::coordinator::{GroupMetadata, Membership, Position};
use crate::offsets::{self, IsolationLevel, OffsetSpec};
use crate::partition::TopicPartition;

/// Controls a [`Consumer`](super::Consumer), which dereferences to it. A rebalance listener also gets one.
pub struct Control {
    pub(super) shared: Arc<Shared>,
}

impl Control {
    /// Returns the partitions that are being read, in order.
    pub fn assignment(&self) -> Vec<TopicPartition> {
        self.shared.state.lock().assignment()
    }

    /// Returns the `isolation.level`.
    pub fn isolation_level(&self) -> IsolationLevel {
        self.shared.config.isolation
    }

    /// Returns the offset after the last record that was returned, or after the markers and aborted records that a poll
    /// has skipped since.
    ///
    /// Returns `None` until the partition is assigned and
    /// its starting offset is found.
    pub fn position(&self, partition: &TopicPartition) -> Option<i64> {
        Some(self.shared.state.lock().cursors.get(partition)?.position()?.offset)
    }

    /// Returns the position of every assigned partition that has one. These are the offsets to send to a transaction.
    pub fn positions(&self) -> BTreeMap<TopicPartition, i64> {
        let state = self.shared.state.lock();
        state.positions_to_commit().map(|(partition, position)| (partition.clone(), position.offset)).collect()
    }

    /// Returns the group and this consumer's place in it, for
    /// [`Producer::send_offsets_to_transaction`](crate::Producer::send_offsets_to_transaction). Take it anew each time.
    pub fn group_metadata(&self) -> Result<GroupMetadata, ConsumeError> {
        let group = self.shared.coordinator()?.group().to_string();
        let state = self.shared.state.lock();
        let is_expelled = state.subscription.is_some() && state.membership == Membership::NONE;
        Ok(GroupMetadata { group, membership: (!is_expelled).then(|| state.membership.clone()) })
    }

    /// Returns how many offsets the position is behind the partition's end, as of the last fetch. Under `read_committed`
    /// the end is the last stable offset.
    pub fn lag(&self, partition: &TopicPartition) -> Option<i64> {
        let state = self.shared.state.lock();
        let cursor = state.cursors.get(partition)?;
        Some(cursor.end?.saturating_sub(cursor.position()?.offset).max(0))
    }

    /// Commits the position of every assigned partition, and waits until the group has stored them.
    pub async fn commit_sync(&self) -> Result<(), ConsumeError> {
        self.commit_async().await
    }

    /// Starts to commit the position of every assigned partition. Commits take effect in the order of the calls.
    pub fn commit_async(&self) -> Commit {
        self.commit(|state| {
            Ok(state
                .positions_to_commit()
                .map(|(partition, position)| (partition.clone(), state.pending(partition, position)))
                .collect())
        })
    }

    /// Starts to commit these offsets. Each is the next to read: the offset of the last record handled, plus one.
    ///
    /// A member of a group can commit only for partitions that it has.
    pub fn commit_offsets(&self, offsets: impl IntoIterator<Item = (TopicPartition, i64)>) -> Commit {
        let offsets: Vec<_> = offsets.into_iter().collect();
        self.commit(|state| {
            let entry = |(partition, offset): (TopicPartition, i64)| {
                check_offset(offset)?;
                if state.subscription.is_some() && !state.cursors.contains_key(&partition) {
                    return Err(ConsumeError::NotAssigned(partition));
                }
                // The epoch is known only at the position. It lets the next reader detect truncation.
                let polled = state.cursors.get(&partition).and_then(Cursor::position);
                let position = polled.filter(|polled| polled.offset == offset).unwrap_or(Position::at(offset));
                let pending = state.pending(&partition, position);
                Ok((partition, pending))
            };
            offsets.into_iter().map(entry).collect()
        })
    }

    /// Returns the group's committed offsets. A partition that has none is left out. While an open transaction has an
    /// offset for one of the partitions, this waits.
    pub async fn committed(
        &self,
        partitions: &[TopicPartition],
    ) -> Result<BTreeMap<TopicPartition, i64>, ConsumeError> {
        let coordinator = self.shared.coordinator()?;
        let found =
            self.shared.cluster.retry("reading committed offsets", || coordinator.committed(Some(partitions), true));
        Ok(found.await?.into_iter().map(|(partition, position)| (partition, position.offset)).collect())
    }

    /// Makes this offset the next to be read.
    pub fn seek(&self, partition: &TopicPartition, offset: i64) -> Result<(), ConsumeError> {
        check_offset(offset)?;
        self.change(std::slice::from_ref(partition), |cursor| cursor.seek(Position::at(offset)))
    }

    /// Seeks to the start, the end or a time. The offsets are looked up before this returns; if one fails, none moves.
    pub async fn seek_to(&self, partitions: &[TopicPartition], spec: OffsetSpec) -> Result<(), ConsumeError> {
        self.change(partitions, |_| {})?;
        let found = offsets::look_up(&self.shared.cluster, partitions, spec, self.shared.config.isolation, true).await;
        let found = found.into_iter().map(|(partition, offset)| offset.map(|offset| (partition, offset)));
        let found = found.collect::<Result<BTreeMap<_, _>, _>>()?;
        self.change(partitions, |cursor| cursor.seek(Position::at(found[&cursor.partition])))
    }

    /// Goes back to the group's committed offset in every assigned partition, or by `auto.offset.reset` where there is
    /// none. Call this after aborting a transaction, to read its input again.
    pub fn seek_to_committed(&self) {
        self.shared.state.lock().cursors.values_mut().for_each(Cursor::seek_to_committed);
        self.shared.wake_fetcher.notify_one();
    }

    /// Stops returning and fetching the records of these partitions, until they are resumed or revoked. Go on polling,
    /// to stay in the group.
    pub fn pause(&self, partitions: &[TopicPartition]) -> Result<(), ConsumeError> {
        self.change(partitions, |cursor| cursor.paused = true)
    }

    /// Goes on from where these partitions were paused.
    pub fn resume(&self, partitions: &[TopicPartition]) -> Result<(), ConsumeError> {
        self.change(partitions, |cursor| cursor.paused = false)
    }

    /// Changes all of the partitions, or none.
    fn change(&self, partitions: &[TopicPartition], change: impl Fn(&mut Cursor)) -> Result<(), ConsumeError> {
        let mut state = self.shared.state.lock();
        if let Some(stranger) = partitions.iter().find(|partition| !state.cursors.contains_key(partition)) {
            return Err(ConsumeError::NotAssigned(stranger.clone()));
        }
        for partition in partitions {
            state.cursors.get_mut(partition).into_iter().for_each(&change);
            state.mark_ready(partition);
        }
        self.shared.wake_fetcher.notify_one();
        Ok(())
    }

    fn commit(&self, offsets: impl FnOnce(&State) -> Result<Offsets, ConsumeError>) -> Commit {
        let mut state = self.shared.state.lock();
        match self.shared.coordinator().and_then(|_| offsets(&state)) {
            Ok(offsets) if !offsets.is_empty() => {
                self.shared.wake_committer.notify_one();
                state.commits.push(offsets)
            }
            result => Commit::ready(result.map(drop)),
        }
    }
}

impl fmt::Debug for Control {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Control").field("assignment", &self.assignment()).finish_non_exhaustive()
    }
}

impl State {
    fn positions_to_commit(&self) -> impl Iterator<Item = (&TopicPartition, Position)> {
        // Committing a position that a truncation has moved would hide the truncation from the next consumer too.
        let told = self.cursors.values().filter(|cursor| !matches!(cursor.error, Some(ConsumeError::Truncated { .. })));
        // A transaction commits by name, so a position in a deleted topic would become that of the new one.
        told.filter(|cursor| !cursor.is_replaced).filter_map(|cursor| Some((&cursor.partition, cursor.position()?)))
    }

    fn pending(&self, partition: &TopicPartition, position: Position) -> PendingOffset {
        let cursor = self.cursors.get(partition);
        PendingOffset {
            position,
            topic_id: cursor.map_or(Uuid::nil(), |cursor| cursor.topic_id),
            // Only a partition that a group assigned can be revoked without the caller knowing.
            assignment_id: cursor.filter(|_| self.subscription.is_some()).map(|cursor| cursor.assignment_id),
        }
    }
}

fn check_offset(offset: i64) -> Result<(), ConsumeError> {
    if offset < 0 { Err(ConsumeError::Misuse("an offset cannot be negative")) } else { Ok(()) }
}
