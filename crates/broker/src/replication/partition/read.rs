//! What a replica shows to consumers: the records and offsets below the high watermark, or below the last
//! stable offset.

use std::cmp::Ordering;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use highwater_log::{AbortedTransaction, CommittedRead, Log, LogSnapshot, ReadError, Slice};
use highwater_metadata::{LeaderEpoch, LogEnd, NodeId, Offset};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::{FetchWatcher, Partition, PartitionState};
use crate::error::PartitionError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    ReadUncommitted,
    ReadCommitted,
}

pub struct ReadRequest<'a> {
    pub isolation: Isolation,
    /// The leader epoch that the client believes to be the current one.
    pub leader_epoch: Option<LeaderEpoch>,
    pub from: Offset,
    /// The epoch of the last record that the client read.
    pub last_epoch: Option<LeaderEpoch>,
    pub max_bytes: usize,
    /// Whether the first batch is returned even if it is larger than `max_bytes`.
    pub whole_first: bool,
    pub follower_may_serve: bool,
    /// The brokers that the client would rather read from than from this one.
    pub nearer_brokers: &'a [NodeId],
}

#[derive(Default)]
pub struct Read {
    pub offsets: ConsumerOffsets,
    pub records: Option<Slice>,
    /// The transactions in `records` that a `read_committed` consumer must skip.
    pub aborted: Vec<AbortedTransaction>,
    /// Whether the consumer may read more than fitted.
    pub is_cut_short: bool,
    /// Whether there is nothing that the consumer may read, whatever would fit.
    pub is_at_end: bool,
    /// This is set if the client has read records that are no longer in the log. It is Kafka's diverging epoch.
    pub diverged: Option<LogEnd>,
    /// The follower that the client should read from instead.
    pub preferred_replica: Option<NodeId>,
    pub is_from_follower: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct ConsumerOffsets {
    pub high_watermark: Offset,
    pub stable: Offset,
    pub log_start: Offset,
}

/// Within one leader epoch, a consumer at the end gets the same answer for as long as this stays the same.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct ConsumerView {
    offsets: ConsumerOffsets,
    serves_as_follower: bool,
}

/// The search for the batches that a consumer gets.
#[derive(Clone, Copy)]
struct Lookup {
    isolation: Isolation,
    from: Offset,
    high_watermark: Offset,
    /// The offset below which the consumer may read.
    end: Offset,
    max_bytes: usize,
    whole_first: bool,
}

/// The answer to a read as far as memory gives it, and the search on disk that it still needs.
type PartialRead = (Read, Option<(Lookup, Box<LogSnapshot>)>);

impl Lookup {
    fn run(&self, log: &Log) -> Result<Option<CommittedRead>, ReadError> {
        let Self { from, high_watermark, max_bytes, whole_first, .. } = *self;
        if self.isolation == Isolation::ReadCommitted {
            return log.read_committed(from, high_watermark, max_bytes, whole_first);
        }
        let records = log.read_records(from, high_watermark, max_bytes, whole_first)?;
        Ok(records.map(|records| CommittedRead { records, aborted: Vec::new() }))
    }
}

impl Read {
    fn set_records(&mut self, found: Option<CommittedRead>, end: Offset) {
        if let Some(CommittedRead { records, aborted }) = found {
            self.is_cut_short = records.next_offset() < end;
            self.records = Some(records);
            self.aborted = aborted;
        }
    }
}

impl Partition {
    /// Finds committed records without reading them. Unless this fails, `watcher` reports the next change after it.
    ///
    /// Only the latest batches are found without the disk. If that takes longer than `patience`, or an earlier read
    /// still hangs, the result has no records.
    pub async fn read(
        self: &Arc<Self>,
        request: &ReadRequest<'_>,
        watcher: &Arc<FetchWatcher>,
        patience: Duration,
    ) -> Result<Read, PartitionError> {
        loop {
            let (mut read, lookup) = self.begin_read(request, watcher)?;
            let Some((lookup, log)) = lookup else { return Ok(read) };
            let job = self.read_job(move || (lookup.run(&log), log));
            let Some((found, log)) = job.result_by(Instant::now() + patience).await else { return Ok(read) };
            match found {
                Ok(found) => read.set_records(found, lookup.end),
                Err(_) if self.inspect(|state| state.log.has_changed_since(&log)) => continue,
                Err(_) if read.is_from_follower => return Err(PartitionError::NotLeader),
                Err(error) => return Err(PartitionError::storage(error)),
            }
            return Ok(read);
        }
    }

    /// Does the part of a read that needs no disk, and returns what is left.
    fn begin_read(
        &self,
        request: &ReadRequest<'_>,
        watcher: &Arc<FetchWatcher>,
    ) -> Result<PartialRead, PartitionError> {
        let mut state = self.state.lock();
        let is_held_up = self.abandoned_reads.load(Relaxed) > 0;
        let found = match state.check_leader(request.leader_epoch) {
            Ok(_) => state.read(request, is_held_up)?,
            // A follower's log may be shorter than the leader's, or damaged where that is not. So it reports no fault of
            // the request or of the log, and sends the client to the leader instead.
            Err(PartitionError::NotLeader)
                if request.follower_may_serve && state.serves_as_follower() && !is_held_up =>
            {
                let found = state.read(request, false).ok().filter(|(read, _)| read.diverged.is_none());
                let (read, lookup) = found.ok_or(PartitionError::NotLeader)?;
                (Read { is_from_follower: true, ..read }, lookup)
            }
            Err(error) => return Err(error),
        };
        state.fetch_watchers.register(watcher);
        Ok(found)
    }

    /// This takes no lock, so the answer may be out of date by the time of a read, which checks again.
    pub fn serves_as_follower(&self) -> bool {
        self.serves_as_follower.load(Relaxed)
    }

    /// Sends a follower's consumers back to the leader, because the stream to it has ended.
    pub(in crate::replication) fn on_leader_lost(self: &Arc<Self>, leader: NodeId) {
        self.update(|state, _| state.replica.on_leader_lost(leader));
    }

    /// Wakes the fetches, if a change of the replica shows in their answers.
    pub(super) fn publish_to_consumers(&self, state: &mut PartitionState) {
        let view = ConsumerView { offsets: state.consumer_offsets(), serves_as_follower: state.serves_as_follower() };
        if std::mem::replace(&mut state.last_notified.consumer_view, view) != view {
            self.serves_as_follower.store(view.serves_as_follower, Relaxed);
            state.fetch_watchers.wake();
        }
    }

    /// Reads the log from `from` on without its lock, if this replica leads in `epoch`. This blocks.
    pub fn read_snapshot<T>(
        &self,
        epoch: LeaderEpoch,
        from: Offset,
        read: impl Fn(&Log) -> Result<T, ReadError>,
    ) -> Result<T, PartitionError> {
        let check = |state: &PartitionState| state.check_leader(Some(epoch)).map_err(|_| PartitionError::NotLeader);
        loop {
            let log = self.inspect(|state| check(state).map(|_| state.log.snapshot(from)))?;
            let result = read(&log);
            let has_changed = self.inspect(|state| check(state).map(|_| state.log.has_changed_since(&log)))?;
            if result.is_ok() || !has_changed {
                return result.map_err(PartitionError::storage);
            }
        }
    }

    /// Returns the high watermark, if this replica leads in `epoch`. `watcher` is notified once, when that changes.
    pub fn high_watermark(&self, epoch: LeaderEpoch, watcher: Option<&Arc<Notify>>) -> Result<Offset, PartitionError> {
        let mut state = self.state.lock();
        state.check_leader(Some(epoch))?;
        if let Some(watcher) = watcher {
            state.watch(watcher);
        }
        Ok(state.replica.high_watermark())
    }
}

impl PartitionState {
    fn read(&self, request: &ReadRequest<'_>, is_held_up: bool) -> Result<PartialRead, PartitionError> {
        let ReadRequest { isolation, from, max_bytes, whole_first, .. } = *request;
        let offsets = self.consumer_offsets();
        let mut read = Read { offsets, ..Read::default() };
        if from < offsets.log_start {
            return Err(PartitionError::OffsetOutOfRange);
        }
        if let Some(epoch) = request.last_epoch {
            let ours = self.epoch_end(epoch).ok_or(PartitionError::OffsetOutOfRange)?;
            if ours.epoch < Some(epoch) || ours.offset < from {
                return Ok((Read { diverged: Some(ours), ..read }, None));
            }
        }
        // An offset above the watermark may come from another replica, whose watermark was further on.
        if from > self.log.end() {
            return Err(PartitionError::OffsetOutOfRange);
        }
        read.preferred_replica = self.replica.preferred_read_replica(from, request.nearer_brokers);
        if read.preferred_replica.is_some() {
            return Ok((read, None));
        }
        let end = self.readable_end(isolation);
        read.is_at_end = from >= end;
        if from >= offsets.high_watermark || is_held_up || (max_bytes == 0 && !whole_first) {
            return Ok((read, None));
        }
        let lookup = Lookup { isolation, from, high_watermark: offsets.high_watermark, end, max_bytes, whole_first };
        if !read.is_at_end && !self.log.is_recent(from, isolation == Isolation::ReadCommitted) {
            return Ok((read, Some((lookup, Box::new(self.log.snapshot(from))))));
        }
        read.set_records(lookup.run(&self.log).map_err(PartitionError::storage)?, end);
        Ok((read, None))
    }

    fn consumer_offsets(&self) -> ConsumerOffsets {
        let high_watermark = self.replica.high_watermark();
        ConsumerOffsets { high_watermark, stable: self.log.stable_offset(high_watermark), log_start: self.log.start() }
    }

    fn serves_as_follower(&self) -> bool {
        self.replica.serves_as_follower() && self.fault.is_none()
    }

    /// Checks that this replica leads, in the epoch that the client names if it names one.
    pub fn check_leader(&self, expected: Option<LeaderEpoch>) -> Result<LeaderEpoch, PartitionError> {
        match expected.map(|epoch| epoch.cmp(&self.replica.state().leader_epoch)) {
            Some(Ordering::Less) => Err(PartitionError::FencedEpoch),
            Some(Ordering::Greater) => Err(PartitionError::UnknownEpoch),
            Some(Ordering::Equal) | None => self.replica.leads().ok_or(PartitionError::NotLeader),
        }
    }

    /// Returns where an epoch ends, as OffsetForLeaderEpoch does. The current epoch ends at the log end even before its
    /// first batch. An epoch from before the log ends at the start of the first epoch, and a future epoch has no end.
    pub fn epoch_end(&self, epoch: LeaderEpoch) -> Option<LogEnd> {
        match epoch.cmp(&self.replica.state().leader_epoch) {
            Ordering::Greater => None,
            Ordering::Equal => Some(LogEnd { epoch: Some(epoch), offset: self.log.end() }),
            Ordering::Less => {
                let end = self.log.epoch_end(epoch);
                Some(LogEnd { epoch: end.epoch.or(Some(epoch)), ..end })
            }
        }
    }

    /// Returns the offset below which a consumer may read.
    pub fn readable_end(&self, isolation: Isolation) -> Offset {
        match isolation {
            Isolation::ReadUncommitted => self.replica.high_watermark(),
            Isolation::ReadCommitted => self.log.stable_offset(self.replica.high_watermark()),
        }
    }

    /// Returns the readable end, unless a client may already have been told a later one.
    pub fn latest_offset(&self, isolation: Isolation) -> Result<Offset, PartitionError> {
        let high_watermark = self.replica.latest_offset().ok_or(PartitionError::OffsetNotAvailable)?;
        let end = self.readable_end(isolation);
        if end < high_watermark {
            self.log.check_transactions_known().map_err(PartitionError::storage)?;
        }
        Ok(end)
    }
}
