//! Compaction: removes the records that a later one with the same key has superseded, and old tombstones.
//!
//! A pass reads as many keys of the dirty part as its memory allows, then rewrites the log from its start to there.

use std::ops::ControlFlow;
use std::sync::Arc;

use highwater_metadata::settings::TopicSettings;
use highwater_metadata::{Offset, Timestamp};
use highwater_wire::batch::{self, Batch, BatchError, Header, RecordRef};
use rustc_hash::FxHashSet;

use super::rewrite::{Origin, Writer};
use super::{Log, Rewrite, before};
use crate::ReadError;
use crate::cursor::{BatchInfo, DECOMPRESSED_BYTES};
use crate::epochs::Epochs;
use crate::key_map::KeyMap;
use crate::segment::{MAX_SPAN, Segment};
use crate::survey::Finding;

/// How many passes' times are kept. Beyond that, some tombstones count from a later pass.
const REMEMBERED_PASSES: usize = 64;

/// One pass over one log. See [`Log::begin_clean`].
#[derive(Debug)]
pub struct CleanJob {
    origin: Origin,
    settings: Arc<TopicSettings>,
    /// The sealed segments that may be touched, from the first on.
    segments: Vec<Segment>,
    epochs: Epochs,
    /// The base offsets of the live producers' last batches.
    producers_last: FxHashSet<Offset>,
    start: Offset,
    dirty_from: Offset,
    tombstones_below: Offset,
}

/// A finished pass, for [`Log::finish_clean`].
#[derive(Debug)]
#[must_use]
pub struct Compacted {
    generation: u64,
    below: Offset,
    tombstones_below: Offset,
    saw_tombstones: bool,
}

/// What a pass has learnt from the dirty part.
struct Pass<'a> {
    job: &'a CleanJob,
    keys: KeyMap,
    /// Where the keys that fitted end. Nothing from here on is removed.
    below: Offset,
    saw_tombstones: bool,
    pace: &'a dyn Fn(u64) -> bool,
}

/// Why a pass ends early.
enum Halt {
    Stopped,
    Failed(ReadError),
}

impl Log {
    /// The offset below which tombstones may be missing, because this log or one that it copied has removed them.
    pub fn purged_below(&self) -> Offset {
        self.purged_below
    }

    /// Whether compaction may have removed records, or may yet.
    pub fn is_compacted(&self) -> bool {
        self.settings.compact || self.cleaned.below > self.start
    }

    /// For a log that copies another. It does no I/O: the next flush makes it durable.
    pub fn raise_purged_below(&mut self, offset: Offset) {
        if offset > self.purged_below {
            self.purged_below = offset;
            self.durability.note_change();
        }
    }

    /// A pass of compaction, if one is due. Only segments below `high_watermark` are touched. Tombstones stay from
    /// `flushed_by_all` on: a replica that lacks one would keep the deleted value for ever.
    pub fn begin_clean(&mut self, now: Timestamp, high_watermark: Offset, flushed_by_all: Offset) -> Option<CleanJob> {
        let settings = self.settings.clone();
        if !settings.compact || self.damage().is_some() || !self.durability.is_open() {
            return None;
        }
        let overdue = |segment: &Segment| {
            let lag = settings.max_compaction_lag.filter(|_| segment.summary.size > 0);
            lag.is_some_and(|lag| segment.summary.oldest() < before(now, lag))
        };
        if overdue(self.active()) {
            self.roll();
        }
        let dirty_from = self.cleaned.below.max(self.start);
        let is_dirty = |segment: &&Segment| segment.summary.next > dirty_from;
        let cleanable = |segment: &&Segment| {
            let young = !settings.min_compaction_lag.is_zero()
                && segment.summary.newest() > before(now, settings.min_compaction_lag);
            segment.summary.next <= high_watermark && !(young && is_dirty(segment))
        };
        let sealed = &self.segments[..self.segments.len() - 1];
        let segments = &sealed[..sealed.iter().take_while(cleanable).count()];
        let end = segments.last()?.summary.next;

        let size = |segment: &Segment| segment.summary.size as f64;
        let dirty_bytes: f64 = segments.iter().filter(is_dirty).map(size).sum();
        let dirty_enough = dirty_bytes >= settings.min_cleanable_dirty_ratio * segments.iter().map(size).sum::<f64>();
        let keys_due = dirty_bytes > 0.0 && (dirty_enough || segments.iter().filter(is_dirty).any(overdue));

        let expired = self.cleaned.tombstones.iter().filter(|(_, at)| at.0 <= before(now, settings.delete_retention));
        let tombstones_below = expired.map(|&(below, _)| below).max().unwrap_or_default().min(flushed_by_all).min(end);
        let tombstones_due = self.cleaned.tombstones.first().is_some_and(|&(below, _)| below <= tombstones_below);

        (keys_due || tombstones_due).then(|| CleanJob {
            origin: self.origin(),
            settings: settings.clone(),
            segments: segments.to_vec(),
            epochs: self.epochs.clone(),
            producers_last: self.producers.last_batches().collect(),
            start: self.start,
            dirty_from,
            tombstones_below,
        })
    }

    /// From `now`, `delete.retention.ms` runs for the tombstones that the pass has met for the first time.
    pub fn finish_clean(&mut self, compacted: Compacted, now: Timestamp) {
        if compacted.generation != self.generation {
            return;
        }
        let cleaned = &mut self.cleaned;
        cleaned.below = cleaned.below.max(compacted.below);
        cleaned.tombstones.retain(|&(below, _)| below > compacted.tombstones_below);
        if compacted.saw_tombstones {
            let latest = cleaned.tombstones.last().map_or(now, |&(_, at)| at.max(now));
            cleaned.tombstones.push((compacted.below, latest));
        }
        let passes = &mut cleaned.tombstones;
        if passes.len() > REMEMBERED_PASSES
            && let Some(closest) = (0..passes.len() - 1).min_by_key(|&index| passes[index + 1].1.0 - passes[index].1.0)
        {
            passes.remove(closest);
        }
        self.durability.note_change();
    }
}

impl CleanJob {
    /// Blocks for long. Keys take at most `memory` bytes. `install` is to pass each rewritten stretch to
    /// [`Log::install`]. `pace` is told of the bytes that were read, and may sleep. The result is `None` if either
    /// returned false or the segments went away.
    pub fn run(
        &self,
        memory: usize,
        pace: &dyn Fn(u64) -> bool,
        install: &mut dyn FnMut(Rewrite) -> bool,
    ) -> Result<Option<Compacted>, ReadError> {
        let below = self.segments[self.segments.len() - 1].summary.next;
        let mut pass = Pass { job: self, keys: KeyMap::new(memory), below, saw_tombstones: false, pace };
        match pass.read_keys().and_then(|()| pass.rewrite(install)) {
            Ok(()) => Ok(Some(Compacted {
                generation: self.origin.generation,
                below: pass.below,
                tombstones_below: self.tombstones_below,
                saw_tombstones: pass.saw_tombstones,
            })),
            Err(Halt::Stopped) => Ok(None),
            Err(Halt::Failed(error)) => Err(error),
        }
    }
}

impl Pass<'_> {
    fn read_keys(&mut self) -> Result<(), Halt> {
        let (job, pace) = (self.job, self.pace);
        for segment in job.segments.iter().filter(|segment| segment.summary.next > job.dirty_from) {
            let flow = each_batch(job, segment, pace, |info, batch| {
                if info.next <= job.dirty_from {
                    return Ok(ControlFlow::Continue(()));
                }
                let damaged = |_| damaged(info);
                for record in batch.payload(DECOMPRESSED_BYTES).map_err(damaged)?.records() {
                    let record = record.map_err(damaged)?;
                    let offset = Offset(record.offset);
                    if let Some(key) = record.key.filter(|_| offset >= job.dirty_from) {
                        if !self.keys.insert(key, offset) {
                            self.below = offset;
                            return Ok(ControlFlow::Break(()));
                        }
                        self.saw_tombstones |= record.value.is_none();
                    }
                }
                Ok(ControlFlow::Continue(()))
            })?;
            if flow.is_break() {
                break;
            }
        }
        Ok(())
    }

    /// Merges neighbours that fit one segment, so that compaction does not leave ever more small ones.
    fn rewrite(&self, install: &mut dyn FnMut(Rewrite) -> bool) -> Result<(), Halt> {
        let job = self.job;
        let mut rest = &job.segments[..job.segments.partition_point(|segment| segment.summary.base < self.below)];
        while let Some(first) = rest.first() {
            let mut size = 0;
            let fit = rest.iter().take_while(|segment| {
                size += segment.summary.size;
                size <= job.settings.segment_bytes
                    && segment.summary.next - first.summary.base <= MAX_SPAN
                    && self.expire_together(first, segment)
            });
            let group;
            (group, rest) = rest.split_at(fit.count().max(1));
            if (group.len() > 1 || self.changes(first)?) && !install(self.rewrite_group(group)?) {
                return Err(Halt::Stopped);
            }
        }
        Ok(())
    }

    /// Retention goes by a segment's newest record, so merging old records with ever newer ones would keep them for ever.
    fn expire_together(&self, first: &Segment, other: &Segment) -> bool {
        let retention = self.job.settings.retention.filter(|_| self.job.settings.delete);
        retention.is_none_or(|retention| first.summary.oldest() >= before(Timestamp(other.summary.newest()), retention))
    }

    fn changes(&self, segment: &Segment) -> Result<bool, Halt> {
        let flow = each_batch(self.job, segment, self.pace, |info, batch| {
            let mut changes = batch.record_count() == 0 && !self.is_landmark(info, segment.summary.next);
            let damaged = |_| damaged(info);
            for record in batch.payload(DECOMPRESSED_BYTES).map_err(damaged)?.records() {
                changes = changes || !self.keeps(&record.map_err(damaged)?);
            }
            Ok(if changes { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        Ok(flow.is_break())
    }

    fn rewrite_group(&self, group: &[Segment]) -> Result<Rewrite, Halt> {
        let mut writer = Writer::new(&self.job.origin, group, u64::MAX);
        let end = group[group.len() - 1].summary.next;
        let mut purged_below = Offset(0);
        for segment in group {
            let _ = each_batch(self.job, segment, self.pace, |info, batch| {
                let damaged = |_: BatchError| damaged(info);
                let keeps = |record: &RecordRef<'_>| {
                    if self.has_expired(record) {
                        purged_below = Offset(record.offset + 1);
                    }
                    self.keeps(record)
                };
                let smaller = batch::retain(batch, DECOMPRESSED_BYTES, keeps).map_err(damaged)?;
                let bytes = smaller.as_deref().unwrap_or(batch.bytes());
                let header = Header::parse(bytes).map_err(damaged)?;
                if header.record_count() > 0 || self.is_landmark(info, end) {
                    writer.push(&BatchInfo::new(header, 0), bytes)?;
                }
                Ok(ControlFlow::Continue(()))
            })?;
        }
        let mut rewrite = writer.finish().map_err(|error| Halt::Failed(error.into()))?;
        rewrite.purged_below = purged_below;
        Ok(rewrite)
    }

    /// As in Kafka, a record without a key goes: it was written before the topic became compacted.
    fn keeps(&self, record: &RecordRef<'_>) -> bool {
        let offset = Offset(record.offset);
        let is_latest = |key| self.keys.get(key).is_none_or(|latest| latest <= offset);
        offset >= self.below || (!self.has_expired(record) && record.key.is_some_and(is_latest))
    }

    fn has_expired(&self, record: &RecordRef<'_>) -> bool {
        record.value.is_none() && record.offset < self.job.tombstones_below.0
    }

    /// Whether a batch stays even when it is empty. From these, a replica that copies the log learns where each epoch
    /// starts and what each producer wrote last, and a reader gets to the end of every segment.
    fn is_landmark(&self, batch: &BatchInfo, segment_end: Offset) -> bool {
        batch.next == segment_end
            || self.job.epochs.starts_at(batch.base)
            || self.job.producers_last.contains(&batch.base)
    }
}

/// Verifies each batch first, so that damage never gets a fresh checksum.
fn each_batch(
    job: &CleanJob,
    segment: &Segment,
    pace: &dyn Fn(u64) -> bool,
    mut visit: impl FnMut(&BatchInfo, Batch<'_>) -> Result<ControlFlow<()>, ReadError>,
) -> Result<ControlFlow<()>, Halt> {
    let mut read = || {
        let mut survey = segment.survey(segment.placement(Some(job.epochs.clone())))?;
        let unreadable = |error| segment.log.error("read", error);
        let mut just_read = 0;
        while pace(just_read) {
            let info = match survey.next_finding().map_err(unreadable)? {
                Some(Finding::Batch(info)) => info,
                // Nobody can read what lies below the start.
                Some(Finding::Damage(damage)) if damage.to <= job.start => continue,
                Some(Finding::Damage(damage)) => return Err(ReadError::Damaged { from: damage.from, to: damage.to }),
                None => return Ok(Some(ControlFlow::Continue(()))),
            };
            just_read = info.size;
            let batch = Batch::parse(survey.cursor.contents(&info).map_err(unreadable)?).map_err(|_| damaged(&info))?;
            if visit(&info, batch)?.is_break() {
                return Ok(Some(ControlFlow::Break(())));
            }
        }
        Ok(None)
    };
    match read() {
        Ok(flow) => flow.ok_or(Halt::Stopped),
        Err(_) if segment.log.is_retired() => Err(Halt::Stopped),
        Err(error) => Err(Halt::Failed(error)),
    }
}

fn damaged(batch: &BatchInfo) -> ReadError {
    ReadError::Damaged { from: batch.base, to: batch.next }
}
