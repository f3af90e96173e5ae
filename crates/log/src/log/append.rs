//! Appends batches as a leader or as a follower. Batches that arrive together share one write.

use std::io::IoSlice;

use bytes::Bytes;
use highwater_metadata::{LeaderEpoch, LogEnd, Offset, ProducerId, Timestamp};
use highwater_wire::batch::{Batch, ValidBatch};

use super::{Log, millis};
use crate::cursor::{BatchInfo, BatchKind};
use crate::epoch_file::EpochFile;
use crate::error::Context;
use crate::producers::{BatchMetadata, ProducerState};
use crate::segment::{MAX_SPAN, SegmentMark};
use crate::{FollowerAppendError, LogError, SequenceError};

/// The number of batches at the log end whose positions are cached in memory.
const RECENT_BATCHES: usize = 64;

/// The result of appending a producer's batch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Appended {
    pub base: Offset,
    /// The offset after its last record.
    pub end: Offset,
    /// Under LogAppendTime, this is the append time.
    pub max_timestamp: Timestamp,
    /// The stored bytes, or `None` if the batch is a duplicate of one in the log.
    pub bytes: Option<Bytes>,
}

/// Batches that are counted in the log's state but not yet written to the active segment, with the data to roll that
/// state back.
struct PendingWrite {
    mark: SegmentMark,
    parts: Vec<Bytes>,
    producers: Vec<(ProducerId, Option<ProducerState>)>,
}

impl Log {
    /// Assigns offsets to the batches, writes them, and pushes a result for each to `out`. After an error, `out` has
    /// results only for a prefix of the batches, and the others leave no trace.
    ///
    /// # Panics
    ///
    /// If the log has batches of a later epoch.
    pub fn append_as_leader(
        &mut self,
        batches: impl IntoIterator<Item = ValidBatch>,
        epoch: LeaderEpoch,
        now: Timestamp,
        out: &mut Vec<Result<Appended, SequenceError>>,
    ) -> Result<(), LogError> {
        assert!(self.epochs.last() <= Some(epoch), "{} has batches after epoch {epoch}", self.path().display());
        let mut pending = self.begin_write()?;
        let mut completed = out.len();
        for batch in batches {
            let info = BatchInfo::new(batch.batch());
            let base = self.end();
            let count = info.next - info.base;
            if let Some(result) = self.check_producer(&info).transpose() {
                out.push(result.map(|original| Appended {
                    base: original.base,
                    end: original.next,
                    max_timestamp: Timestamp(original.max_timestamp),
                    bytes: None,
                }));
                continue;
            }
            let info = BatchInfo { base, next: base + count, epoch, ..info };
            if self.must_roll(&info, now) {
                self.finish_write(pending).inspect_err(|_| out.truncate(completed))?;
                completed = out.len();
                self.roll();
                pending = self.begin_write()?;
            }
            let bytes = batch.stamp(base.0, epoch.0);
            self.stage(&mut pending, info, now);
            pending.parts.push(bytes.clone());
            let max_timestamp = Timestamp(info.max_timestamp);
            out.push(Ok(Appended { base, end: info.next, max_timestamp, bytes: Some(bytes) }));
        }
        self.finish_write(pending).inspect_err(|_| out.truncate(completed))
    }

    /// Appends a leader's batches unchanged. Each chunk holds whole batches. After an error, the log ends with a prefix
    /// of the batches, and the others leave no trace.
    pub fn append_as_follower(&mut self, chunks: &[Bytes], now: Timestamp) -> Result<(), FollowerAppendError> {
        let mut pending = self.begin_write()?;
        for chunk in chunks {
            let mut unwritten = 0;
            let mut position = 0;
            let mut result = Ok(());
            while position < chunk.len() {
                let info = match check_replicated(&chunk[position..], self.log_end()) {
                    Ok(info) => info,
                    Err(error) => {
                        result = Err(error);
                        break;
                    }
                };
                if self.must_roll(&info, now) {
                    pending.parts.extend((unwritten < position).then(|| chunk.slice(unwritten..position)));
                    unwritten = position;
                    self.finish_write(pending)?;
                    self.roll();
                    pending = self.begin_write()?;
                }
                self.stage(&mut pending, info, now);
                position += info.size as usize;
            }
            pending.parts.extend((unwritten < position).then(|| chunk.slice(unwritten..position)));
            if result.is_err() {
                self.finish_write(pending)?;
                return result;
            }
        }
        Ok(self.finish_write(pending)?)
    }

    /// Checks a batch against its producer's state. For a duplicate, this returns the original batch.
    fn check_producer(&self, batch: &BatchInfo) -> Result<Option<BatchMetadata>, SequenceError> {
        let Some(producer) = batch.producer else { return Ok(None) };
        let id = ProducerId(producer.id);
        match self.producers.check(producer, batch.next - batch.base, self.end())? {
            None if batch.kind == BatchKind::Plain && self.transactions.open_of(id).is_some() => {
                Err(SequenceError::OutsideTransaction { producer: id })
            }
            original => Ok(original),
        }
    }

    /// Returns whether `batch` must start a new segment. Age is measured between record timestamps, so that all
    /// replicas roll at the same batches.
    fn must_roll(&self, batch: &BatchInfo, now: Timestamp) -> bool {
        let active = &self.active().summary;
        let settings = &self.settings;
        let age = match active.first_timestamp {
            first if first >= 0 => batch.max_timestamp.saturating_sub(first),
            _ => now.0.saturating_sub(active.first_write.0),
        };
        let compaction_lag = settings.max_compaction_lag.filter(|_| settings.compact);
        let max_age = compaction_lag.map_or(settings.segment_age, |lag| lag.min(settings.segment_age));
        active.size > 0
            && (active.size + batch.size > settings.segment_bytes.min(MAX_SPAN as u64)
                || age > millis(max_age)
                || batch.next - active.base > MAX_SPAN)
    }

    fn begin_write(&mut self) -> Result<PendingWrite, LogError> {
        self.durability.check_appendable(&self.folder.path)?;
        if self.torn {
            self.truncate_torn_write()?;
        }
        Ok(PendingWrite { mark: self.active().mark(), parts: Vec::new(), producers: Vec::new() })
    }

    fn stage(&mut self, pending: &mut PendingWrite, batch: BatchInfo, now: Timestamp) {
        let batch = BatchInfo { position: self.active().summary.size, ..batch };
        if let Some(id) = batch.producer.map(|producer| ProducerId(producer.id))
            && pending.producers.last().is_none_or(|(last, _)| *last != id)
        {
            pending.producers.push((id, self.producers.get(id).cloned()));
        }
        if batch.base > self.end() {
            // Only a checkpoint records the exact compaction gaps, so one is now needed.
            self.last_gap = batch.base;
            self.durability.note_change();
        }
        if self.recent.is_empty() {
            self.recent.push_back((self.end(), batch.position));
        } else if self.recent.len() == RECENT_BATCHES {
            self.recent.pop_front();
        }
        self.recent.push_back((batch.next, batch.end_position()));
        self.note_batch(&batch, now);
    }

    /// Updates the segment, the epoch cache, the producer state and the transactions for a batch at the log end.
    pub(super) fn note_batch(&mut self, batch: &BatchInfo, now: Timestamp) {
        let index_interval = self.settings.index_interval_bytes;
        self.active_mut().note_batch(batch, index_interval, now);
        self.epochs.note_batch(batch.epoch, batch.base);
        self.producers.note_batch(batch, now);
        self.transactions.note_batch(batch, now);
    }

    fn finish_write(&mut self, pending: PendingWrite) -> Result<(), LogError> {
        if pending.parts.is_empty() {
            return Ok(());
        }
        let prepared = self.update_epoch_file();
        let active = self.active_mut();
        let position = pending.mark.summary.size;
        let written = prepared.and_then(|()| match &pending.parts[..] {
            [part] => active.write(position, &mut [IoSlice::new(part)]),
            parts => active.write(position, &mut parts.iter().map(|part| IoSlice::new(part)).collect::<Vec<_>>()),
        });
        // The indexes are written last, so that their files never get an entry that has to be rolled back.
        if written.is_ok() {
            // Entries that cannot be written now stay in memory, and the next flush reports the cause.
            let _ = active.write_indexes_if_due();
            return Ok(());
        }
        active.rewind(pending.mark);
        self.recent.clear();
        self.epochs.truncate(pending.mark.summary.next);
        self.transactions.truncate(pending.mark.summary.next);
        for (id, state) in pending.producers.into_iter().rev() {
            self.producers.set(id, state);
        }
        self.torn = true;
        // If this fails, the next append tries again.
        let _ = self.truncate_torn_write();
        written
    }

    #[inline]
    fn update_epoch_file(&mut self) -> Result<(), LogError> {
        let current = self.epochs.last_start().map(|last| (last, self.last_gap));
        if current != self.in_epoch_file {
            let file = EpochFile { topic_id: self.id.topic, epochs: self.epochs.clone(), last_gap: self.last_gap };
            let path = &self.folder.path;
            self.in_epoch_file = None;
            self.durability.epoch_file_writes += 1;
            self.folder
                .cache
                .retry_on_emfile(|| file.write(self.folder.fs(), path))
                .context("write the leader epochs of", path)?;
            self.in_epoch_file = current;
        }
        Ok(())
    }

    pub(super) fn truncate_torn_write(&mut self) -> Result<(), LogError> {
        let active = self.active();
        active.log.with("cut", |file| file.set_len(active.summary.size))?;
        self.torn = false;
        Ok(())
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
