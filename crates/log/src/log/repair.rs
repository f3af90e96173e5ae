//! Replaces damaged batches with copies from another replica.

use std::ops::Range;

use bytes::Bytes;
use highwater_metadata::{LeaderEpoch, LogEnd, Offset};
use highwater_wire::batch::Header;

use super::append::check_replicated;
use super::rewrite::{JobContext, Writer};
use super::{Log, Rewrite, Slice};
use crate::epochs::LeaderEpochCache;
use crate::segment::Segment;
use crate::verifier::ScanItem;
use crate::{FollowerAppendError, ReadError};

/// A repair that runs without the log's lock. See [`Log::begin_repair`].
#[derive(Debug)]
pub struct RepairJob {
    origin: JobContext,
    segments: Vec<Segment>,
    epochs: LeaderEpochCache,
    start: Offset,
    damage: Range<Offset>,
    scope: Scope,
}

/// The range of batches that a repair requests from another replica.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RepairRange {
    pub from: Offset,
    pub to: Offset,
    /// The leader epoch of the record before `to`. Two logs that agree on it also agree on every earlier record.
    pub epoch: Option<LeaderEpoch>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Scope {
    /// Only the damaged batches are replaced. If the log is compacted, the peer must still have all their records.
    Damage { compacted: bool },
    /// The segments are replaced completely, by new ones of at most this size.
    Whole { segment_bytes: u64 },
}

/// Another replica of the log.
pub trait RepairSource {
    /// Fetches a prefix of the range. The result is empty if compaction has left no batches there.
    fn fetch(&mut self, range: RepairRange) -> impl Future<Output = Result<Bytes, String>> + Send;
}

impl Log {
    /// Returns a job that repairs the first damaged segment, if there is one.
    ///
    /// Replicas compact independently, so mixing two logs could combine one's deleted value with the other's removed
    /// tombstone. In a compacted log, this job therefore works only where neither replica has removed anything. If it
    /// fails or there is no job, use [`begin_full_copy`](Self::begin_full_copy).
    pub fn begin_repair(&mut self) -> Option<RepairJob> {
        let damage = self.damage().filter(|damage| damage.start >= self.compacted_below())?;
        let scope = Scope::Damage { compacted: self.may_lack_records() };
        Some(self.repair_job(damage.clone(), damage, scope))
    }

    /// Returns a job for a damaged compacted log. The job copies the peer's log from the start to beyond both the
    /// damage and the compacted part.
    pub fn begin_full_copy(&mut self) -> Option<RepairJob> {
        let first = self.damage().filter(|_| self.may_lack_records())?;
        let last = self.segments.iter().flat_map(|segment| &segment.damage).next_back()?.to;
        let scope = Scope::Whole { segment_bytes: self.settings.segment_bytes };
        Some(self.repair_job(self.base()..last.max(self.compacted_below()), first.start..last, scope))
    }

    /// Serves another replica's repair. Returns a prefix of the range, or `None` if compaction has left no batches
    /// there. Fails with [`ReadError::OutOfRange`] if this log does not have the same records.
    pub fn read_for_repair(&self, wanted: RepairRange, max_bytes: usize) -> Result<Option<Slice>, ReadError> {
        if wanted.to > self.end() || self.epochs.at(wanted.to + -1) != wanted.epoch {
            return Err(ReadError::OutOfRange(wanted.to));
        }
        self.read(wanted.from, wanted.to, max_bytes, true)
    }

    /// Returns the offset below which records may have been removed, here or in a log that this one has copied. A peer's
    /// batch from there could bring back a value without its tombstone, or an aborted record without its marker.
    fn compacted_below(&self) -> Offset {
        if self.may_lack_records() { self.cleaned.below.max(self.purged_below) } else { self.cleaned.below }
    }

    /// A replica that has only copied a compacted log still has its gaps after the topic's policy has changed.
    fn may_lack_records(&self) -> bool {
        self.is_compacted() || self.segments.iter().any(|segment| matches!(segment.summary.gaps, Some(1..)))
    }

    fn repair_job(&mut self, range: Range<Offset>, damage: Range<Offset>, scope: Scope) -> RepairJob {
        if range.end > self.active().summary.base {
            self.roll();
        }
        let segments =
            self.segments[self.segment_at(range.start)..=self.segment_at(range.start.max(range.end + -1))].to_vec();
        RepairJob { origin: self.origin(), segments, epochs: self.epochs.clone(), start: self.start, damage, scope }
    }
}

impl RepairJob {
    /// Returns the damaged offsets that this job repairs.
    pub fn damage(&self) -> Range<Offset> {
        self.damage.clone()
    }

    /// Returns whether the job copies the peer's compacted state, so that the log must also take its
    /// [`purged_below`](Log::purged_below).
    pub fn copies_compaction(&self) -> bool {
        matches!(self.scope, Scope::Whole { .. })
    }

    /// Runs the repair, which awaits the peer and blocks on the disk in between. The log is unchanged until the result
    /// is passed to [`Log::install`]. After an error, the job may be run again with another peer.
    pub async fn run(&self, peer: &mut impl RepairSource) -> Result<Rewrite, FollowerAppendError> {
        let (first, last) = (&self.segments[0], &self.segments[self.segments.len() - 1]);
        if let Scope::Whole { segment_bytes } = self.scope {
            let mut writer = Writer::new(&self.origin, &self.segments, segment_bytes);
            self.copy_from_peer(first.summary.base..last.summary.next, peer, &mut writer).await?;
            let mut rewrite = writer.finish()?;
            rewrite.undoes_compaction = true;
            return Ok(rewrite);
        }
        // A first fetch checks that the peer has the range, before a whole segment is copied.
        let Range { start, end } = self.damage;
        peer.fetch(RepairRange { from: start.max(self.start), to: end, epoch: self.epochs.at(end + -1) })
            .await
            .map_err(FollowerAppendError::Invalid)?;
        let mut writer = Writer::new(&self.origin, &self.segments, u64::MAX);
        let mut verifier = first.verifier(first.constraints(Some(self.epochs.clone())))?;
        let unreadable = |error| first.log.error("read", error);
        while let Some(item) = verifier.next_item().map_err(unreadable)? {
            match item {
                ScanItem::Batch(batch) => writer.push(&batch, verifier.cursor.contents(&batch).map_err(unreadable)?)?,
                ScanItem::Damage(damage) => self.copy_from_peer(damage.from..damage.to, peer, &mut writer).await?,
            }
        }
        if let Some(missing) = first.damage.last().filter(|damage| damage.start == damage.end) {
            self.copy_from_peer(missing.from..missing.to, peer, &mut writer).await?;
        }
        Ok(writer.finish()?)
    }

    async fn copy_from_peer(
        &self,
        range: Range<Offset>,
        peer: &mut impl RepairSource,
        writer: &mut Writer<'_>,
    ) -> Result<(), FollowerAppendError> {
        let first = range.start.max(self.start);
        let epoch = self.epochs.at(range.end + -1);
        let mut next = range.start;
        let mut records = 0;
        while next.max(first) < range.end {
            let bytes = peer
                .fetch(RepairRange { from: next.max(first), to: range.end, epoch })
                .await
                .map_err(FollowerAppendError::Invalid)?;
            if bytes.is_empty() {
                break;
            }
            let mut rest = &bytes[..];
            while !rest.is_empty() {
                let batch = check_replicated(rest, LogEnd { epoch: None, offset: next })?;
                if batch.next > range.end || self.epochs.at(batch.base) != Some(batch.epoch) {
                    return Err(FollowerAppendError::Invalid(format!(
                        "its batch at offset {} is not ours",
                        batch.base
                    )));
                }
                records += Header::parse(rest).map_or(0, |header| i64::from(header.record_count()));
                let contents;
                (contents, rest) = rest.split_at(batch.size as usize);
                writer.push(&batch, contents)?;
                next = batch.next;
            }
        }
        if self.scope == (Scope::Damage { compacted: true }) && records < range.end - first {
            return Err(FollowerAppendError::Invalid(format!("it has compacted the offsets from {first} on")));
        }
        Ok(())
    }
}
