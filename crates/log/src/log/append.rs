//! Appends batches as a leader or as a follower.
//!
//! An append only stages its batches in memory, and a [`WriteJob`](super::WriteJob) writes them. A staged batch has its
//! offsets, and counts in the state of producers and transactions. For everything else it is not in the log yet.

use std::borrow::Cow;
use std::collections::VecDeque;

use bytes::Bytes;
use highwater_metadata::{LeaderEpoch, LogEnd, Offset, ProducerId, Timestamp};
use highwater_wire::batch::{Batch, ValidBatch};

use super::Log;
use crate::cursor::{BatchInfo, BatchKind};
use crate::lazy_box::shared_default;
use crate::producers::{BatchMetadata, ProducerState, ProducerStateManager};
use crate::transactions::UnstableTransactions;
use crate::{FollowerAppendError, LogError, SequenceError};

/// The place of a producer's batch in the log, since now or since an earlier attempt.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Appended {
    pub base: Offset,
    /// The offset after its last record.
    pub end: Offset,
    /// Under LogAppendTime, this is the append time.
    pub max_timestamp: Timestamp,
    pub is_duplicate: bool,
}

/// The batches that have been appended and are not written yet, in order.
#[derive(Debug, Default)]
pub(super) struct Staged {
    pub batches: VecDeque<StagedBatch>,
    /// The bytes of those that no job has taken. Each part holds whole batches.
    pub parts: VecDeque<Bytes>,
    pub bytes: u64,
    /// Whether a job is writing the first of them.
    pub is_writing: bool,
    /// Whether a new segment was asked for while that job ran.
    pub roll_wanted: bool,
}

shared_default!(Staged);

#[derive(Debug)]
pub(super) struct StagedBatch {
    pub info: BatchInfo,
    pub time: Timestamp,
    /// The state that its producer had before it.
    producer_before: Option<ProducerState>,
}

impl Log {
    /// Returns the offset that the next appended record gets.
    pub fn staged_end(&self) -> Offset {
        self.staged.batches.back().map_or(self.end(), |last| last.info.next)
    }

    /// Returns the size of the batches that are not written yet.
    pub fn staged_bytes(&self) -> u64 {
        self.staged.bytes
    }

    /// Assigns offsets to a batch and stages it, unless it repeats one that is in the log or staged.
    ///
    /// # Panics
    ///
    /// If the log has batches of a later epoch.
    pub fn stage_as_leader(
        &mut self,
        batch: ValidBatch,
        epoch: LeaderEpoch,
        now: Timestamp,
    ) -> Result<Appended, SequenceError> {
        let end = self.staged_log_end();
        assert!(end.epoch <= Some(epoch), "{} has batches after epoch {epoch}", self.path().display());
        let info = BatchInfo::new(batch.batch());
        if let Some(BatchMetadata { base, next, max_timestamp, .. }) = self.check_producer(&info)? {
            return Ok(Appended { base, end: next, max_timestamp: Timestamp(max_timestamp), is_duplicate: true });
        }
        let base = end.offset;
        let info = BatchInfo { base, next: base + (info.next - info.base), epoch, ..info };
        self.stage(info, now);
        self.staged.parts.push_back(batch.stamp(base.0, epoch.0));
        Ok(Appended { base, end: info.next, max_timestamp: Timestamp(info.max_timestamp), is_duplicate: false })
    }

    /// Stages a leader's batches unchanged. Each chunk holds whole batches. After an error, the batches before the
    /// invalid one stay staged.
    pub fn stage_as_follower(&mut self, chunks: &[Bytes], now: Timestamp) -> Result<(), FollowerAppendError> {
        for chunk in chunks {
            let mut position = 0;
            let mut result = Ok(());
            while position < chunk.len() && result.is_ok() {
                result = check_replicated(&chunk[position..], self.staged_log_end()).map(|info| {
                    self.stage(info, now);
                    position += info.size as usize;
                });
            }
            self.staged.parts.extend((position > 0).then(|| chunk.slice(..position)));
            result?;
        }
        Ok(())
    }

    /// Stages batches as a leader and writes them, which blocks. This is for a log that no other thread needs. After an
    /// error, `out` has results only for a prefix of the batches, and the others leave no trace.
    pub fn append_as_leader(
        &mut self,
        batches: impl IntoIterator<Item = ValidBatch>,
        epoch: LeaderEpoch,
        now: Timestamp,
        out: &mut Vec<Result<Appended, SequenceError>>,
    ) -> Result<(), LogError> {
        let first = out.len();
        out.extend(batches.into_iter().map(|batch| self.stage_as_leader(batch, epoch, now)));
        self.write_staged().inspect_err(|_| {
            let is_kept = |result: &&Result<Appended, _>| !result.as_ref().is_ok_and(|it| it.end > self.end());
            out.truncate(first + out[first..].iter().take_while(is_kept).count());
        })
    }

    /// Does the same as a follower.
    pub fn append_as_follower(&mut self, chunks: &[Bytes], now: Timestamp) -> Result<(), FollowerAppendError> {
        let staged = self.stage_as_follower(chunks, now);
        self.write_staged()?;
        staged
    }

    /// Drops the staged batches, so that they leave no trace.
    ///
    /// # Panics
    ///
    /// If a job is writing them.
    pub fn discard_staged(&mut self) {
        assert!(!self.staged.is_writing, "{} is being written", self.path().display());
        let staged = std::mem::take(&mut self.staged);
        if !staged.batches.is_empty() {
            staged.undo(&mut self.producers);
            let end = self.end();
            self.transactions.truncate(end);
            self.last_transactional = self.last_transactional.min(end);
        }
    }

    /// Returns the state of the producers as it follows from the written batches alone.
    pub(super) fn written_producers(&self) -> Cow<'_, ProducerStateManager> {
        let mut producers = Cow::Borrowed(&self.producers);
        if !self.staged.batches.is_empty() {
            self.staged.undo(producers.to_mut());
        }
        producers
    }

    pub(super) fn written_transactions(&self) -> UnstableTransactions {
        let mut transactions = UnstableTransactions::clone(&self.transactions);
        if !self.staged.batches.is_empty() {
            transactions.truncate(self.end());
        }
        transactions
    }

    /// Updates the segment, the epoch cache, the producer state and the transactions for a batch at the end of the file.
    pub(super) fn note_batch(&mut self, batch: &BatchInfo, now: Timestamp) {
        self.note_position(batch, now);
        self.note_producer(batch, now);
    }

    pub(super) fn note_position(&mut self, batch: &BatchInfo, now: Timestamp) {
        let index_interval = self.settings.index_interval_bytes;
        self.active_mut().note_batch(batch, index_interval, now);
        self.epochs.note_batch(batch.epoch, batch.base);
        self.durability.bytes_since_checkpoint += batch.size;
        self.durability.bytes_since_warm_checkpoint += batch.size;
    }

    fn note_producer(&mut self, batch: &BatchInfo, now: Timestamp) {
        self.producers.note_batch(batch, now);
        if batch.kind != BatchKind::Plain {
            self.transactions.note_batch(batch, now);
            self.last_transactional = batch.next;
        }
    }

    fn staged_log_end(&self) -> LogEnd {
        match self.staged.batches.back() {
            Some(last) => LogEnd { epoch: Some(last.info.epoch), offset: last.info.next },
            None => self.log_end(),
        }
    }

    /// Checks a batch against its producer's state. For a duplicate, this returns the original batch.
    fn check_producer(&self, batch: &BatchInfo) -> Result<Option<BatchMetadata>, SequenceError> {
        let Some(producer) = batch.producer else { return Ok(None) };
        let id = ProducerId(producer.id);
        match self.producers.check(producer, batch.next - batch.base, self.staged_end())? {
            None if batch.kind == BatchKind::Plain && self.transactions.open_of(id).is_some() => {
                Err(SequenceError::OutsideTransaction { producer: id })
            }
            original => Ok(original),
        }
    }

    fn stage(&mut self, info: BatchInfo, time: Timestamp) {
        let producer_before = info.producer.and_then(|producer| self.producers.get(ProducerId(producer.id))).cloned();
        self.note_producer(&info, time);
        self.staged.bytes += info.size;
        self.staged.batches.push_back(StagedBatch { info, time, producer_before });
    }
}

impl Staged {
    fn undo(&self, producers: &mut ProducerStateManager) {
        for batch in self.batches.iter().rev() {
            if let Some(producer) = batch.info.producer {
                producers.set(ProducerId(producer.id), batch.producer_before.clone());
            }
        }
    }
}

/// Checks that `bytes` start with a valid batch that may follow `end`.
pub(super) fn check_replicated(bytes: &[u8], end: LogEnd) -> Result<BatchInfo, FollowerAppendError> {
    let invalid = |error| FollowerAppendError::Invalid(format!("after offset {}, {error}", end.offset));
    let batch = Batch::parse(bytes).map_err(invalid)?;
    batch.verify_crc().map_err(invalid)?;
    let info = BatchInfo::new(batch);
    let BatchInfo { base, next, epoch, .. } = info;
    if base < end.offset || next <= base || next.0 == i64::MAX {
        return Err(FollowerAppendError::Invalid(format!(
            "offsets {base} up to {next} cannot follow offset {}",
            end.offset
        )));
    }
    match end.epoch.unwrap_or(LeaderEpoch(0)) {
        last if epoch < last => {
            Err(FollowerAppendError::Invalid(format!("epoch {epoch} at offset {base} is below {last}")))
        }
        _ => Ok(info),
    }
}
