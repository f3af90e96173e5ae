//! Verifies a log's segments one at a time: notes damage, and replaces indexes that are wrong.

use std::ops::Range;
use std::sync::Arc;

use highwater_metadata::Offset;

use super::Log;
use super::rewrite::Origin;
use crate::LogError;
use crate::checkpoint::Checkpoint;
use crate::epochs::Epochs;
use crate::error::Context;
use crate::files::Folder;
use crate::identity::Identity;
use crate::placement::Placement;
use crate::segment::Segment;
use crate::survey::{Damage, Finding};

/// See [`Log::begin_scrub`].
#[derive(Debug)]
pub struct ScrubJob {
    origin: Origin,
    segment: Segment,
    sealed: bool,
    epochs: Epochs,
}

/// What a [`ScrubJob`] has found, for [`Log::finish_scrub`].
#[derive(Debug)]
#[must_use]
pub struct Scrubbed {
    job: ScrubJob,
    /// The segment as its log file shows it, with indexes that are in memory only.
    seen: Segment,
    indexes_right: bool,
}

/// See [`Log::small_files`].
#[derive(Debug)]
pub struct SmallFiles {
    folder: Arc<Folder>,
    identity: Identity,
}

impl Log {
    /// The topic file and the checkpoints, to be checked without the log's lock.
    pub fn small_files(&self) -> SmallFiles {
        SmallFiles { folder: self.folder.clone(), identity: self.identity.clone() }
    }

    /// It does no I/O: the next flush writes them.
    pub fn rewrite_small_files(&mut self) {
        self.durability.note_small_files_wrong();
    }

    /// The first offsets from the start on that are known to be damaged.
    pub fn damage(&self) -> Option<Range<Offset>> {
        let mut damage = self.segments.iter().flat_map(|segment| &segment.damage);
        damage.find(|damage| damage.to > self.start).map(|damage| damage.from..damage.to)
    }

    /// Lists the segment that covers `offset` among the [suspects](crate::Storage::take_suspects).
    pub fn suspect(&self, offset: Offset) {
        self.segments[self.segment_at(offset)].log.suspect();
    }

    /// A job for the first segment with batches that ends after `from`, as far as it goes now.
    pub fn begin_scrub(&self, from: Offset) -> Option<ScrubJob> {
        let segment = self.segments_between(from, self.end()).find(|segment| segment.summary.size > 0)?;
        let (sealed, epochs) = (!segment.is(self.active()), self.epochs.clone());
        self.durability.is_open().then(|| ScrubJob { origin: self.origin(), segment: segment.clone(), sealed, epochs })
    }

    /// Returns false if the segment has been truncated or replaced meanwhile. It does no I/O: the next flush writes what
    /// has changed.
    pub fn finish_scrub(&mut self, scrubbed: Scrubbed) -> bool {
        let Scrubbed { job, seen, indexes_right } = scrubbed;
        let index = self.segment_at(seen.summary.base);
        let segment = &mut self.segments[index];
        if job.origin.generation != self.generation || !segment.is(&job.segment) {
            return false;
        }
        if segment.damage != seen.damage {
            segment.damage = seen.damage;
            self.durability.note_change();
        } else if indexes_right && segment.summary.gaps.is_some() {
            return true;
        } else if indexes_right && segment.summary.size == seen.summary.size {
            if seen.summary.gaps.is_some() {
                segment.summary.gaps = seen.summary.gaps;
                self.durability.note_change();
            }
            return true;
        }
        if job.sealed && segment.is_saved() && segment.stage.is_none() {
            segment.offsets.file.retire();
            segment.times.file.retire();
            (segment.summary, segment.offsets, segment.times) = (seen.summary, seen.offsets, seen.times);
            segment.saved_size = None;
            self.durability.note_change();
            return true;
        }
        // Only a segment that no append or flush is working on gets new indexes. This one will be such soon.
        if index + 1 == self.segments.len() {
            self.roll();
        }
        self.suspect(seen.summary.base);
        true
    }
}

impl SmallFiles {
    /// It blocks.
    pub fn are_sound(&self) -> Result<bool, LogError> {
        let path = &self.folder.path;
        let check = || Ok(self.identity.is_stored(path)? && Checkpoint::copies_agree(path)?);
        self.folder.cache.with_room(check).context("read the small files of", path)
    }
}

impl ScrubJob {
    /// Where the next job is to begin.
    pub fn next_offset(&self) -> Offset {
        self.segment.summary.next
    }

    /// Blocks for long. `pace` is told of the bytes that were read, and may sleep. The result is `None` if it returned
    /// false or the segment went away.
    pub fn run(self, pace: &dyn Fn(u64) -> bool) -> Result<Option<Scrubbed>, LogError> {
        self.segment.files().into_iter().for_each(|file| file.close_if_deleted());
        let seen = match self.verify(pace) {
            Err(_) if self.segment.log.is_retired() => None,
            read => read?,
        };
        Ok(seen.map(|seen| {
            let indexes_right = self.segment.offsets.entries().ok() == seen.offsets.entries().ok()
                && self.segment.times.entries().ok() == seen.times.entries().ok();
            Scrubbed { job: self, seen, indexes_right }
        }))
    }

    /// The offset index may itself be wrong, so it is asked only where the gaps do not match their checksum.
    fn verify(&self, pace: &dyn Fn(u64) -> bool) -> Result<Option<Segment>, LogError> {
        let known = self.segment.summary;
        let epochs = || Some(self.epochs.clone());
        let Some(mut seen) = self.read(known.placement(known.next, epochs()), pace)? else { return Ok(None) };
        let gaps_differ = known.gaps.is_some() && seen.summary.gaps != known.gaps;
        if gaps_differ && seen.damage.is_empty() {
            let Some(located) = self.read(self.segment.placement(epochs()), pace)? else { return Ok(None) };
            seen = located;
            if seen.damage.is_empty() {
                seen.damage.push(Damage { from: known.base, to: known.next, start: 0, end: known.size });
            }
        }
        if !seen.damage.is_empty() {
            seen.summary.gaps = known.gaps;
        }
        Ok(Some(seen))
    }

    fn read(&self, placement: Placement, pace: &dyn Fn(u64) -> bool) -> Result<Option<Segment>, LogError> {
        let (segment, known) = (&self.segment, self.segment.summary);
        let mut seen = Segment::planned(&self.origin.folder, known.base, None);
        let mut survey = segment.survey(placement)?;
        while let Some(finding) = survey.next_finding().map_err(|error| segment.log.error("read", error))? {
            let before = seen.summary.size;
            match finding {
                Finding::Batch(batch) => seen.note_batch(&batch, self.origin.index_interval, known.last_write),
                Finding::Damage(damage) => seen.note_damage(damage),
            }
            if !pace(seen.summary.size - before) {
                return Ok(None);
            }
        }
        // Records that are missing without a trace in the file cannot be found again by reading it.
        seen.damage.extend(segment.damage.iter().filter(|damage| damage.start == damage.end));
        if self.sealed {
            seen.index_time();
        }
        (seen.summary.next, seen.summary.first_write) = (known.next, known.first_write);
        Ok(Some(seen))
    }
}
