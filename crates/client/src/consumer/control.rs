//! Positions, commits, seeks and pauses: what both the caller and its rebalance listener can do.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::commit::{Commit, Offsets};
use super::cursor::Cursor;
use super::error::ConsumeError;
use super::state::{Shared, State};
use crate::coordinator::Position;
use crate::offsets::{self, OffsetSpec};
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

    /// Returns the offset after the last record that was returned. Returns `None` until the partition is assigned and
    /// its starting offset is found.
    pub fn position(&self, partition: &TopicPartition) -> Option<i64> {
        Some(self.shared.state.lock().cursors.get(partition)?.position()?.offset)
    }

    /// Returns how far the position is behind the partition's end, as of the last fetch.
    pub fn lag(&self, partition: &TopicPartition) -> Option<i64> {
        let state = self.shared.state.lock();
        let cursor = state.cursors.get(partition)?;
        Some(cursor.high_watermark?.saturating_sub(cursor.position()?.offset).max(0))
    }

    /// Commits the position of every assigned partition, and waits until the group has stored them.
    pub async fn commit_sync(&self) -> Result<(), ConsumeError> {
        self.commit_async().await
    }

    /// Starts to commit the position of every assigned partition. Commits take effect in the order of the calls.
    pub fn commit_async(&self) -> Commit {
        self.commit(|state| {
            // Committing a position that a truncation has moved would hide the truncation from the next consumer too.
            let told =
                state.cursors.values().filter(|cursor| !matches!(cursor.error, Some(ConsumeError::Truncated { .. })));
            let positions = told.filter_map(|cursor| Some((&cursor.partition, cursor.position()?)));
            Ok(positions
                .map(|(partition, position)| (partition.clone(), (position, state.assignment_id(partition))))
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
                let assignment_id = state.assignment_id(&partition);
                if assignment_id.is_none() && !state.subscription.is_empty() {
                    return Err(ConsumeError::NotAssigned(partition));
                }
                // The epoch is known only at the position. It lets the next reader detect truncation.
                let polled = state.cursors.get(&partition).and_then(Cursor::position);
                Ok((
                    partition,
                    (polled.filter(|polled| polled.offset == offset).unwrap_or(Position::at(offset)), assignment_id),
                ))
            };
            offsets.into_iter().map(entry).collect()
        })
    }

    /// Returns the group's committed offsets. A partition that has none is left out.
    pub async fn committed(
        &self,
        partitions: &[TopicPartition],
    ) -> Result<BTreeMap<TopicPartition, i64>, ConsumeError> {
        let coordinator = self.shared.coordinator()?;
        let found = self.shared.cluster.retry("reading committed offsets", || coordinator.committed(Some(partitions)));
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
        let found = offsets::look_up(&self.shared.cluster, partitions, spec, true).await;
        let found = found.into_iter().map(|(partition, offset)| offset.map(|offset| (partition, offset)));
        let found = found.collect::<Result<BTreeMap<_, _>, _>>()?;
        self.change(partitions, |cursor| cursor.seek(Position::at(found[&cursor.partition])))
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
    /// Returns the id of the partition's assignment, if a group assigned it. Only such a partition can be revoked
    /// without the caller knowing.
    fn assignment_id(&self, partition: &TopicPartition) -> Option<u64> {
        self.cursors.get(partition).filter(|_| !self.subscription.is_empty()).map(|cursor| cursor.assignment_id)
    }
}

fn check_offset(offset: i64) -> Result<(), ConsumeError> {
    if offset < 0 { Err(ConsumeError::Misuse("an offset cannot be negative")) } else { Ok(()) }
}
