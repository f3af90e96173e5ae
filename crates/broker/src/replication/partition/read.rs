//! What a leader shows to consumers: the records and offsets below the high watermark, or below the last
//! stable offset.

use std::cmp::Ordering;
use std::sync::Arc;

use highwater_log::{AbortedTransaction, Slice};
use highwater_metadata::{LeaderEpoch, LogEnd, Offset};
use tokio::sync::Notify;

use super::{Partition, PartitionState};
use crate::error::PartitionError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    ReadUncommitted,
    ReadCommitted,
}

pub struct ReadRequest {
    pub isolation: Isolation,
    /// The epoch in which the client believes this broker to lead.
    pub leader_epoch: Option<LeaderEpoch>,
    pub from: Offset,
    /// The epoch of the last record that the client read.
    pub last_epoch: Option<LeaderEpoch>,
    pub max_bytes: usize,
    /// Whether the first batch is returned even if it is larger than `max_bytes`.
    pub whole_first: bool,
}

pub struct Read {
    pub high_watermark: Offset,
    pub stable_offset: Offset,
    pub log_start: Offset,
    pub records: Option<Slice>,
    /// The transactions in `records` that a `read_committed` consumer must skip.
    pub aborted: Vec<AbortedTransaction>,
    /// Whether the consumer may read more than fitted.
    pub is_cut_short: bool,
    /// This is set if the client has read records that are no longer in the log. It is Kafka's diverging epoch.
    pub diverged: Option<LogEnd>,
}

impl Partition {
    /// Finds committed records without reading them. `watcher` is notified when another call may give more.
    pub fn read(&self, request: &ReadRequest, watcher: Option<&Arc<Notify>>) -> Result<Read, PartitionError> {
        let mut state = self.state.lock();
        state.check_leader(request.leader_epoch)?;
        let high_watermark = state.replica.high_watermark();
        let log_start = state.log.start();
        let stable_offset = state.log.stable_offset(high_watermark);
        let mut read = Read {
            high_watermark,
            stable_offset,
            log_start,
            records: None,
            aborted: Vec::new(),
            is_cut_short: false,
            diverged: None,
        };
        if request.from < log_start {
            return Err(PartitionError::OffsetOutOfRange);
        }
        if let Some(epoch) = request.last_epoch {
            let ours = state.epoch_end(epoch).ok_or(PartitionError::OffsetOutOfRange)?;
            if ours.epoch < Some(epoch) || ours.offset < request.from {
                return Ok(Read { diverged: Some(ours), ..read });
            }
        }
        // An offset above the watermark may come from a former leader, whose watermark was further on.
        if request.from > state.log.end() {
            return Err(PartitionError::OffsetOutOfRange);
        }
        let ReadRequest { isolation, from, max_bytes, whole_first, .. } = *request;
        if from < high_watermark && isolation == Isolation::ReadCommitted {
            let found = state.log.read_committed(from, high_watermark, max_bytes, whole_first);
            if let Some(found) = found.map_err(PartitionError::storage)? {
                read.records = Some(found.records);
                read.aborted = found.aborted;
            }
        } else if from < high_watermark {
            let found = state.log.read_records(from, high_watermark, max_bytes, whole_first);
            read.records = found.map_err(PartitionError::storage)?;
        }
        read.is_cut_short =
            read.records.as_ref().is_some_and(|slice| slice.next_offset() < state.readable_end(isolation));
        if let Some(watcher) = watcher {
            state.watch(watcher);
        }
        Ok(read)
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
