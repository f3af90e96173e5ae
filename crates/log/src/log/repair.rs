//! Replaces damaged batches with a peer's.

use std::ops::Range;

use bytes::Bytes;
use highwater_metadata::{LeaderEpoch, LogEnd, Offset};
use highwater_wire::batch::Header;

use super::append::check_replicated;
use super::rewrite::{Origin, Writer};
use super::{Log, Rewrite, Slice};
use crate::epochs::Epochs;
use crate::segment::Segment;
use crate::survey::Finding;
use crate::{FollowError, ReadError};

/// See [`Log::begin_repair`].
#[derive(Debug)]
pub struct RepairJob {
    origin: Origin,
    segments: Vec<Segment>,
    epochs: Epochs,
    start: Offset,
    damage: Range<Offset>,
    scope: Scope,
}

/// The batches that a repair asks a peer for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wanted {
    pub from: Offset,
    pub to: Offset,
    /// The epoch of the record before `to`. Two logs that agree on it agree on everything before.
    pub epoch: Option<LeaderEpoch>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Scope {
    /// The damaged batches. If the log is compacted, the peer must still have every one of their records.
    Damage { compacted: bool },
    /// Everything in the segments, into new ones of at most this size.
    Whole { segment_bytes: u64 },
}

/// Gets some first batches of what is wanted from a peer, or none if compaction has left it none.
type Fetch<'a> = &'a mut dyn FnMut(Wanted) -> Result<Bytes, String>;

impl Log {
    /// A job that mends the first damaged segment, if there is one.
    ///
    /// Replicas compact on their own, and a mix of two could pair one's deleted value with the other's removed
    /// tombstone. So in a compacted log, this job works only where neither has removed anything. Where it fails or
    /// there is none, use [`begin_refill`](Self::begin_refill).
    pub fn begin_repair(&mut self) -> Option<RepairJob> {
        let damage = self.damage().filter(|damage| damage.start >= self.cleaned.below)?;
        let scope = Scope::Damage { compacted: self.is_compacted() };
        Some(self.repair_job(damage.clone(), damage, scope))
    }

    /// For a damaged compacted log: a job that takes a peer's copy of everything from the start to past both the damage
    /// and the part that has been compacted.
    pub fn begin_refill(&mut self) -> Option<RepairJob> {
        let first = self.damage().filter(|_| self.is_compacted())?;
        let last = self.segments.iter().flat_map(|segment| &segment.damage).next_back()?.to;
        let scope = Scope::Whole { segment_bytes: self.settings.segment_bytes };
        Some(self.repair_job(self.base()..last.max(self.cleaned.below), first.start..last, scope))
    }

    /// The peer's side of a repair: some first batches of what is wanted, or `None` if compaction has left none. A log
    /// that does not have the same records there gives [`ReadError::OutOfRange`].
    pub fn read_for_repair(&self, wanted: Wanted, max_bytes: usize) -> Result<Option<Slice>, ReadError> {
        if wanted.to > self.end() || self.epochs.at(wanted.to + -1) != wanted.epoch {
            return Err(ReadError::OutOfRange(wanted.to));
        }
        self.read(wanted.from, wanted.to, max_bytes, true)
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
    /// The damage that this job is for.
    pub fn damage(&self) -> Range<Offset> {
        self.damage.clone()
    }

    /// Whether the log takes over what the peer's compaction has done, and so its [`purged_below`](Log::purged_below).
    pub fn copies_compaction(&self) -> bool {
        matches!(self.scope, Scope::Whole { .. })
    }

    /// Blocks for long. The log is untouched until the result is passed to [`Log::install`]. After an error, the job
    /// may be run again with another peer.
    pub fn run(&self, fetch: Fetch<'_>) -> Result<Rewrite, FollowError> {
        let (first, last) = (&self.segments[0], &self.segments[self.segments.len() - 1]);
        if let Scope::Whole { segment_bytes } = self.scope {
            let mut writer = Writer::new(&self.origin, &self.segments, segment_bytes);
            self.copy_from_peer(first.summary.base..last.summary.next, fetch, &mut writer)?;
            let mut rewrite = writer.finish()?;
            rewrite.undoes_compaction = true;
            return Ok(rewrite);
        }
        // A peer that cannot help should say so before a whole segment has been copied.
        let Range { start, end } = self.damage;
        fetch(Wanted { from: start.max(self.start), to: end, epoch: self.epochs.at(end + -1) })
            .map_err(FollowError::Invalid)?;
        let mut writer = Writer::new(&self.origin, &self.segments, u64::MAX);
        let mut survey = first.survey(first.placement(Some(self.epochs.clone())))?;
        let unreadable = |error| first.log.error("read", error);
        while let Some(finding) = survey.next_finding().map_err(unreadable)? {
            match finding {
                Finding::Batch(batch) => writer.push(&batch, survey.cursor.contents(&batch).map_err(unreadable)?)?,
                Finding::Damage(damage) => self.copy_from_peer(damage.from..damage.to, fetch, &mut writer)?,
            }
        }
        if let Some(missing) = first.damage.last().filter(|damage| damage.start == damage.end) {
            self.copy_from_peer(missing.from..missing.to, fetch, &mut writer)?;
        }
        Ok(writer.finish()?)
    }

    fn copy_from_peer(
        &self,
        range: Range<Offset>,
        fetch: Fetch<'_>,
        writer: &mut Writer<'_>,
    ) -> Result<(), FollowError> {
        let (first, epoch) = (range.start.max(self.start), self.epochs.at(range.end + -1));
        let (mut next, mut records) = (range.start, 0);
        while next.max(first) < range.end {
            let bytes = fetch(Wanted { from: next.max(first), to: range.end, epoch }).map_err(FollowError::Invalid)?;
            if bytes.is_empty() {
                break;
            }
            let mut rest = &bytes[..];
            while !rest.is_empty() {
                let batch = check_replicated(rest, LogEnd { epoch: None, offset: next })?;
                if batch.next > range.end || self.epochs.at(batch.base) != Some(batch.epoch) {
                    return Err(FollowError::Invalid(format!("its batch at offset {} is not ours", batch.base)));
                }
                records += Header::parse(rest).map_or(0, |header| i64::from(header.record_count()));
                let contents;
                (contents, rest) = rest.split_at(batch.size as usize);
                writer.push(&batch, contents)?;
                next = batch.next;
            }
        }
        if self.scope == (Scope::Damage { compacted: true }) && records < range.end - first {
            return Err(FollowError::Invalid(format!("it has compacted the offsets from {first} on")));
        }
        Ok(())
    }
}
