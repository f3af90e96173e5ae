//! Compaction, which removes aborted records, old tombstones and markers, and the records that a later record with the same key has superseded.
//!
//! A pass reads as many keys from the dirty part of the log as fit in memory, and then rewrites the log up to there.

use std::ops::ControlFlow;
use std::sync::Arc;

use highwater_metadata::settings::TopicSettings;
use highwater_metadata::{Offset, Timestamp};
use highwater_wire::batch::{self, Batch, BatchError, RecordRef};
use rustc_hash::FxHashSet;

use super::clean_transactions::{AbortedBatches, MarkerAction, MarkerLimits, MarkerRetention};
use super::rewrite::{JobContext, Writer};
use super::{Log, Rewrite, before};
use crate::ReadError;
use crate::cursor::{BatchInfo, BatchKind, DECOMPRESSED_BYTES};
use crate::epochs::LeaderEpochCache;
use crate::key_map::KeyMap;
use crate::segment::{MAX_SPAN, Segment};
use crate::verifier::ScanItem;

/// The number of passes whose times are kept. Beyond that, some tombstones' retention counts from a later pass.
const REMEMBERED_PASSES: usize = 64;

/// One cleaner pass over one log. See [`Log::begin_clean`].
#[derive(Debug)]
pub struct CleanJob {
    origin: JobContext,
    settings: Arc<TopicSettings>,
    /// The cleanable segments, starting with the log's first.
    segments: Vec<Segment>,
    /// The segments with an abort index. A marker may lie beyond the cleanable segments.
    with_aborts: Vec<Segment>,
    marker_limits: MarkerLimits,
    epochs: LeaderEpochCache,
    /// The base offsets of the live producers' last batches and last markers.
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

/// The extent of the next pass.
pub(super) struct CleanPlan {
    /// How many segments it covers, from the log's first.
    segments: usize,
    pub end: Offset,
    dirty_from: Offset,
    pub dirty_ratio: f64,
    pub tombstones_below: Offset,
    pub is_due: bool,
}

/// The state of a running pass.
struct Pass<'a> {
    job: &'a CleanJob,
    keys: KeyMap,
    /// The end of the range whose keys fitted in the map. No record at or after this offset is removed.
    below: Offset,
    saw_tombstones: bool,
    aborted: AbortedBatches<'a>,
    markers: MarkerRetention,
    throttle: &'a dyn Fn(u64) -> bool,
}

/// What a pass does with one batch.
#[derive(Clone, Copy, PartialEq)]
enum Treatment {
    /// Each record stays or goes by its key.
    ByKey,
    Aborted,
    Marker(MarkerAction),
}

/// The reason why a pass ended early.
enum EarlyExit {
    Stopped,
    Failed(ReadError),
}

impl Log {
    /// Returns the offset below which tombstones may be missing, because this log or a log that it replicated has
    /// removed them.
    pub fn purged_below(&self) -> Offset {
        self.purged_below
    }

    /// Returns whether compaction is enabled or has already run on this log.
    pub fn is_compacted(&self) -> bool {
        self.settings.compact || self.cleaned.below > self.start
    }

    /// Raises [`purged_below`](Self::purged_below) to the value of the log that this one replicates. This does no I/O:
    /// the next flush makes it durable.
    pub fn raise_purged_below(&mut self, offset: Offset) {
        if offset > self.purged_below {
            self.purged_below = offset;
            self.durability.note_change();
        }
    }

    /// Returns a cleaner pass if one is due. Only segments below the last stable offset are cleaned. Tombstones and
    /// markers at or after `flushed_by_all` are kept, because a replica that missed one would keep the deleted value, or
    /// the open transaction, for ever.
    pub fn begin_clean(&mut self, now: Timestamp, high_watermark: Offset, flushed_by_all: Offset) -> Option<CleanJob> {
        if !self.may_clean() {
            return None;
        }
        if self.is_overdue(self.active(), now) {
            self.roll();
        }
        let plan = self.plan_clean(now, high_watermark, flushed_by_all).filter(|plan| plan.is_due)?;
        let settings = &self.settings;
        Some(CleanJob {
            origin: self.origin(),
            settings: settings.clone(),
            segments: self.segments[..plan.segments].to_vec(),
            with_aborts: self.segments.iter().filter(|segment| segment.aborted.len() > 0).cloned().collect(),
            marker_limits: MarkerLimits { now, horizon: now + settings.delete_retention, flushed_by_all },
            epochs: self.epochs.clone(),
            producers_last: self.written_producers().last_batches().collect(),
            start: self.start,
            dirty_from: plan.dirty_from,
            tombstones_below: plan.tombstones_below,
        })
    }

    /// Returns whether the log is to be compacted, and nothing is unknown about its records.
    pub(super) fn may_clean(&self) -> bool {
        self.settings.compact
            && self.damage().is_none()
            && self.durability.is_open()
            && !self.transactions.is_incomplete
            && self.segments.iter().all(|segment| segment.summary.aborts.unknown_below <= self.start)
    }

    /// Returns what a pass would cover now, unless no segment may be cleaned.
    pub(super) fn plan_clean(
        &self,
        now: Timestamp,
        high_watermark: Offset,
        flushed_by_all: Offset,
    ) -> Option<CleanPlan> {
        let settings = &self.settings;
        let stable_offset = self.stable_offset(high_watermark);
        let dirty_from = self.cleaned.below.max(self.start);
        let is_dirty = |segment: &&Segment| segment.summary.next > dirty_from;
        let cleanable = |segment: &&Segment| {
            let young = !settings.min_compaction_lag.is_zero()
                && segment.summary.newest() > before(now, settings.min_compaction_lag);
            segment.summary.next <= stable_offset && !(young && is_dirty(segment))
        };
        let sealed = &self.segments[..self.segments.len() - 1];
        let segments = &sealed[..sealed.iter().take_while(cleanable).count()];
        let end = segments.last()?.summary.next;

        let size = |segment: &Segment| segment.summary.size as f64;
        let dirty_bytes: f64 = segments.iter().filter(is_dirty).map(size).sum();
        let bytes: f64 = segments.iter().map(size).sum();
        let dirty_enough = dirty_bytes >= settings.min_cleanable_dirty_ratio * bytes;
        let overdue = |segment| self.is_overdue(segment, now);
        let keys_due = dirty_bytes > 0.0 && (dirty_enough || segments.iter().filter(is_dirty).any(overdue));

        let expired = self.cleaned.tombstones.iter().filter(|(_, at)| at.0 <= before(now, settings.delete_retention));
        let tombstones_below = expired.map(|&(below, _)| below).max().unwrap_or_default().min(flushed_by_all).min(end);
        let tombstones_due = self.cleaned.tombstones.first().is_some_and(|&(below, _)| below <= tombstones_below);

        Some(CleanPlan {
            segments: segments.len(),
            end,
            dirty_from,
            dirty_ratio: dirty_bytes / bytes.max(1.0),
            tombstones_below,
            is_due: keys_due || tombstones_due,
        })
    }

    fn is_overdue(&self, segment: &Segment, now: Timestamp) -> bool {
        let lag = self.settings.max_compaction_lag.filter(|_| segment.summary.size > 0);
        lag.is_some_and(|lag| segment.summary.oldest() < before(now, lag))
    }

    /// Records a finished pass. For the tombstones that it saw for the first time, `delete.retention.ms` starts at
    /// `now`.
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
    /// Runs the pass, which can block for a long time. The key map takes at most `memory` bytes. `install` must pass
    /// each rewritten range to [`Log::install`]. `throttle` gets the number of bytes read, and may sleep. Returns
    /// `None` if either callback returned false or the segments were removed.
    pub fn run(
        &self,
        memory: usize,
        throttle: &dyn Fn(u64) -> bool,
        install: &mut dyn FnMut(Rewrite) -> bool,
    ) -> Result<Option<Compacted>, ReadError> {
        let below = self.segments[self.segments.len() - 1].summary.next;
        let mut pass = Pass {
            job: self,
            keys: KeyMap::new(memory),
            below,
            saw_tombstones: false,
            aborted: AbortedBatches::new(&self.with_aborts),
            markers: MarkerRetention::default(),
            throttle,
        };
        match pass.read_keys().and_then(|()| pass.rewrite(install)) {
            Ok(()) => Ok(Some(Compacted {
                generation: self.origin.generation,
                below: pass.below,
                tombstones_below: self.tombstones_below,
                saw_tombstones: pass.saw_tombstones || pass.markers.is_waiting,
            })),
            Err(EarlyExit::Stopped) => Ok(None),
            Err(EarlyExit::Failed(error)) => Err(error),
        }
    }
}

impl Pass<'_> {
    fn read_keys(&mut self) -> Result<(), EarlyExit> {
        let job = self.job;
        let throttle = self.throttle;
        for segment in job.segments.iter().filter(|segment| segment.summary.next > job.dirty_from) {
            let flow = each_batch(job, segment, throttle, |info, batch| {
                if info.next <= job.dirty_from || info.is_control() || self.aborted.contains(info)? {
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

    /// Rewrites the segments. Adjacent ones that fit in one segment are merged, so that small segments do not pile up.
    fn rewrite(&mut self, install: &mut dyn FnMut(Rewrite) -> bool) -> Result<(), EarlyExit> {
        let job = self.job;
        let mut rest = &job.segments[..job.segments.partition_point(|segment| segment.summary.base < self.below)];
        while let Some(first) = rest.first() {
            let mut size = 0;
            let mut index_bytes = 0;
            let fit = rest.iter().take_while(|segment| {
                size += segment.summary.size;
                index_bytes += segment.index_bytes();
                size <= job.settings.segment_bytes
                    && index_bytes <= job.settings.segment_index_bytes
                    && segment.summary.next - first.summary.base <= MAX_SPAN
                    && self.expire_together(first, segment)
            });
            let group;
            (group, rest) = rest.split_at(fit.count().max(1));
            if (group.len() > 1 || self.changes(first)?) && !install(self.rewrite_group(group)?) {
                return Err(EarlyExit::Stopped);
            }
        }
        Ok(())
    }

    /// Returns whether two segments are close enough in age to be merged. Retention uses a segment's newest record, so
    /// merging old records with ever newer ones would keep them for ever.
    fn expire_together(&self, first: &Segment, other: &Segment) -> bool {
        let retention = self.job.settings.retention.filter(|_| self.job.settings.delete);
        retention.is_none_or(|retention| first.summary.oldest() >= before(Timestamp(other.summary.newest()), retention))
    }

    /// Returns whether a rewrite would change the segment. If not, the pass has moved past it.
    fn changes(&mut self, segment: &Segment) -> Result<bool, EarlyExit> {
        let markers = self.markers.clone();
        let flow = each_batch(self.job, segment, self.throttle, |info, batch| {
            let mut changes = batch.record_count() == 0 && !self.must_retain_batch(info, segment.summary.next);
            let treatment = self.treat(info, batch, segment.summary.next)?;
            let damaged = |_| damaged(info);
            for record in batch.payload(DECOMPRESSED_BYTES).map_err(damaged)?.records() {
                changes = changes || !self.keeps(treatment, &record.map_err(damaged)?);
            }
            self.markers.note_kept(info);
            let changes = changes || treatment == Treatment::Marker(MarkerAction::SetHorizon);
            Ok(if changes { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        if flow.is_break() {
            self.markers = markers;
        }
        Ok(flow.is_break())
    }

    fn rewrite_group(&mut self, group: &[Segment]) -> Result<Rewrite, EarlyExit> {
        let job = self.job;
        let mut writer = Writer::new(&job.origin, group, u64::MAX);
        let end = group[group.len() - 1].summary.next;
        let mut purged_below = Offset(0);
        for segment in group {
            let _ = each_batch(job, segment, self.throttle, |info, batch| {
                let damaged = |_: BatchError| damaged(info);
                let treatment = self.treat(info, batch, end)?;
                let changed = match (treatment, info.kind) {
                    (Treatment::Marker(MarkerAction::SetHorizon), BatchKind::Control(Some(marker))) => {
                        let stamped = marker.encode(info.max_timestamp, Some(job.marker_limits.horizon.0));
                        Some(stamped.stamp(info.base.0, info.epoch.0).into())
                    }
                    _ => {
                        let keeps = |record: &RecordRef<'_>| {
                            if self.purges(treatment, record) {
                                purged_below = Offset(record.offset + 1);
                            }
                            self.keeps(treatment, record)
                        };
                        batch::retain(batch, DECOMPRESSED_BYTES, keeps).map_err(damaged)?
                    }
                };
                let batch = changed.as_deref().map_or(Ok(batch), Batch::parse).map_err(damaged)?;
                if batch.record_count() > 0 || self.must_retain_batch(info, end) {
                    self.markers.note_kept(info);
                    writer.push(&BatchInfo::new(batch), batch.bytes())?;
                }
                Ok(ControlFlow::Continue(()))
            })?;
        }
        let mut rewrite = writer.finish().map_err(|error| EarlyExit::Failed(error.into()))?;
        rewrite.purged_below = purged_below;
        Ok(rewrite)
    }

    fn treat(&mut self, info: &BatchInfo, batch: Batch<'_>, segment_end: Offset) -> Result<Treatment, ReadError> {
        Ok(if info.next > self.below {
            Treatment::ByKey
        } else if info.is_control() {
            let must_stay = self.must_retain_batch(info, segment_end);
            Treatment::Marker(self.markers.decide(batch, must_stay, self.job.marker_limits))
        } else if self.aborted.contains(info)? {
            Treatment::Aborted
        } else {
            Treatment::ByKey
        })
    }

    /// Returns whether the record survives. As in Kafka, a record without a key is removed: it was written before the
    /// topic became compacted.
    fn keeps(&self, treatment: Treatment, record: &RecordRef<'_>) -> bool {
        let offset = Offset(record.offset);
        let is_latest = |key| self.keys.get(key).is_none_or(|latest| latest <= offset);
        match treatment {
            Treatment::ByKey => {
                offset >= self.below || (!self.has_expired(record) && record.key.is_some_and(is_latest))
            }
            Treatment::Aborted => false,
            Treatment::Marker(action) => action != MarkerAction::Remove,
        }
    }

    /// Returns whether the record is a tombstone or a marker that this pass removes.
    fn purges(&self, treatment: Treatment, record: &RecordRef<'_>) -> bool {
        match treatment {
            Treatment::ByKey => self.has_expired(record),
            other => other == Treatment::Marker(MarkerAction::Remove),
        }
    }

    fn has_expired(&self, record: &RecordRef<'_>) -> bool {
        record.value.is_none() && record.offset < self.job.tombstones_below.0
    }

    /// Returns whether a batch is kept even when it has no records left. From such batches, a follower learns each
    /// epoch's start offset and each producer's epoch and last sequence number, and a consumer gets to the end of every
    /// segment.
    fn must_retain_batch(&self, batch: &BatchInfo, segment_end: Offset) -> bool {
        batch.next == segment_end
            || self.job.epochs.starts_at(batch.base)
            || self.job.producers_last.contains(&batch.base)
    }
}

/// Calls `visit` for each batch of a segment. Each batch is verified first, so that damaged data never gets a new CRC.
fn each_batch(
    job: &CleanJob,
    segment: &Segment,
    throttle: &dyn Fn(u64) -> bool,
    mut visit: impl FnMut(&BatchInfo, Batch<'_>) -> Result<ControlFlow<()>, ReadError>,
) -> Result<ControlFlow<()>, EarlyExit> {
    let mut read = || {
        let mut verifier = segment.verifier(segment.constraints(Some(job.epochs.clone())))?;
        let unreadable = |error| segment.log.error("read", error);
        let mut just_read = 0;
        while throttle(just_read) {
            let info = match verifier.next_item().map_err(unreadable)? {
                Some(ScanItem::Batch(info)) => info,
                // Damage below the log start offset does not matter, because nobody can read it.
                Some(ScanItem::Damage(damage)) if damage.to <= job.start => continue,
                Some(ScanItem::Damage(damage)) => return Err(ReadError::Damaged { from: damage.from, to: damage.to }),
                None => return Ok(Some(ControlFlow::Continue(()))),
            };
            just_read = info.size;
            let batch =
                Batch::parse(verifier.cursor.contents(&info).map_err(unreadable)?).map_err(|_| damaged(&info))?;
            if visit(&info, batch)?.is_break() {
                return Ok(Some(ControlFlow::Break(())));
            }
        }
        Ok(None)
    };
    match read() {
        Ok(flow) => flow.ok_or(EarlyExit::Stopped),
        Err(_) if segment.log.is_retired() => Err(EarlyExit::Stopped),
        Err(error) => Err(EarlyExit::Failed(error)),
    }
}

fn damaged(batch: &BatchInfo) -> ReadError {
    ReadError::Damaged { from: batch.base, to: batch.next }
}
