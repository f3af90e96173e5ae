//! Log recovery, which opens a log after a clean shutdown or a crash.
//!
//! The part that the checkpoint describes is trusted, and only its file lengths are checked. So is the part that a warm
//! checkpoint describes, if only the process has died. The rest is verified, and the log is truncated at the first
//! invalid batch. The truncated bytes are set aside and reported, unless they are only a torn write.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::sync::Arc;

use highwater_metadata::settings::TopicSettings;
use highwater_metadata::{LogEnd, Offset, Timestamp, TruncationCause};

use super::Log;
use crate::LogError;
use crate::abort_index::AbortEntry;
use crate::checkpoint::Checkpoint;
use crate::constraints::{BatchConstraints, Gaps, NO_LIMIT};
use crate::cursor::{Cursor, SCAN_BYTES};
use crate::epoch_file::EpochFile;
use crate::error::Context;
use crate::files::{FileKind, PartitionDir, SegmentFile, SegmentFileName};
use crate::index::{Entry, Index, OffsetEntry, TimeEntry};
use crate::segment::{SavedSegment, Segment};
use crate::set_aside::{SegmentRange, SetAside};
use crate::verifier::{Damage, SegmentVerifier};
use crate::warm_checkpoint_file::WARM_CHECKPOINT_FILE;

/// The lengths of a segment's files, in the order of [`FileKind::ALL`].
pub(super) type Lengths = [Option<u64>; FileKind::ALL.len()];
/// The segments in the directory that recovery has not processed yet.
pub(super) type Listing = BTreeMap<Offset, Lengths>;

impl Log {
    /// Opens and recovers a log. `known_committed` is the checkpointed high watermark, which goes into the report of a
    /// truncation.
    pub(crate) fn recover(
        set_aside: Arc<SetAside>,
        folder: Arc<PartitionDir>,
        has_confirmed_name: bool,
        settings: Arc<TopicSettings>,
        known_committed: Offset,
        now: Timestamp,
    ) -> Result<Self, LogError> {
        let checkpoint = match folder.cache.retry_on_emfile(|| Checkpoint::read(folder.fs(), &folder.path)) {
            Err(error) if error.kind() == ErrorKind::InvalidData => Err(error),
            read => Ok(read.context("read the checkpoint of", &folder.path)?),
        };
        let saved = checkpoint.as_ref().ok().and_then(Option::as_ref).map(|checkpoint| &checkpoint.segments[..]);
        let names = folder.cache.list(&folder.path)?;
        let mut listing = list(&folder, &names, saved.unwrap_or_default())?;
        let mut log = Self::blank(set_aside, folder, has_confirmed_name, settings);
        log.segments.set(Vec::new());
        let mut recovery_point = LogEnd::default();
        let mut shortened = false;
        match checkpoint {
            Ok(Some(checkpoint)) => {
                let offset = checkpoint.segments.last().map_or(Offset(0), |last| last.summary.next);
                recovery_point = LogEnd { epoch: checkpoint.epochs.last(), offset };
                shortened = log.restore(checkpoint, &mut listing, now)?;
            }
            Ok(None) => {}
            Err(error) => {
                tracing::warn!("reading all of {}: {error}", log.path().display());
                log.read_without_checkpoint(&mut listing, known_committed, now)?;
                shortened = true;
            }
        }
        if log.segments.is_empty() {
            log.begin_without_checkpoint(&listing, now)?;
        }
        log.durability.last_checkpointed_base = log.active().summary.base;
        if names.iter().any(|name| name == WARM_CHECKPOINT_FILE) {
            log.folder.warm_checkpoint.note_found();
            if shortened || !log.restore_warm_checkpoint(&mut listing) {
                log.folder.remove_warm_checkpoint()?;
            }
        }
        if !shortened {
            log.read_unflushed(&mut listing, now)?;
        }
        if !log.small_files().are_intact()? {
            log.rewrite_small_files();
        }
        if log.truncate_excess(listing, recovery_point, known_committed)? || shortened {
            log.durability.checkpoint_stale = shortened;
            log.durability.note_change();
            // The log must open even on a full disk, so that it can be read and retention can free space.
            log.save_now().or_else(|error| if error.is_full() { Ok(()) } else { Err(error) })?;
        }
        Ok(log)
    }

    /// Restores the state from the checkpoint. Returns whether the log is shorter than the checkpoint says.
    fn restore(&mut self, checkpoint: Checkpoint, listing: &mut Listing, now: Timestamp) -> Result<bool, LogError> {
        self.start = checkpoint.start;
        self.epochs = checkpoint.epochs;
        self.producers = checkpoint.producers;
        *self.transactions = checkpoint.transactions;
        *self.cleaned = checkpoint.cleaned;
        self.purged_below = checkpoint.purged_below;
        self.durability.start = checkpoint.start;
        self.durability.note_checkpoint_read();
        let last_with_data = listing.iter().rfind(|(_, lengths)| lengths[0] > Some(0)).map(|(&base, _)| base);
        let count = checkpoint.segments.len();
        for (index, saved) in checkpoint.segments.into_iter().enumerate() {
            let summary = saved.summary;
            let is_active = index + 1 == count;
            let lengths = if is_active { listing.get(&summary.base).copied() } else { listing.remove(&summary.base) };
            let [length, offsets, times, aborted] = lengths.unwrap_or_default();
            let indexes_whole = offsets >= Some((saved.offset_entries * OffsetEntry::BYTES) as u64)
                && times >= Some((saved.time_entries * TimeEntry::BYTES) as u64)
                && aborted.unwrap_or(0) >= (saved.abort_entries * AbortEntry::BYTES) as u64;
            let damage_known = saved.damage.last().is_some_and(|damage| damage.end == summary.size);
            self.segments.push(Segment::restore(&self.folder, saved));
            self.durability.flushed = summary.next;
            if length.is_none() {
                self.active_mut().log = SegmentFile::planned(&self.folder, self.name(FileKind::Log));
                self.active().log.create()?;
            }
            let (length, short) = (length.unwrap_or(0), length.unwrap_or(0) < summary.size);
            if short && !damage_known && (is_active || last_with_data <= Some(summary.base)) {
                self.reindex((length, summary.next))?;
                self.drop_trailing_damage();
                tracing::warn!("{} ends at offset {}, before its recovery point", self.path().display(), self.end());
                listing.remove(&summary.base);
                self.truncate_state(now)?;
                return Ok(true);
            }
            if (short && !damage_known) || !indexes_whole {
                self.reindex((summary.size, summary.next))?;
                self.active_mut().summary.next = summary.next;
                self.active_mut().summary.gaps = summary.gaps;
                if !is_active {
                    self.active_mut().index_time();
                }
            }
        }
        Ok(false)
    }

    /// Scans every segment, because the checkpoint is damaged. Any part may have been flushed, so only a torn tail is
    /// truncated.
    fn read_without_checkpoint(
        &mut self,
        listing: &mut Listing,
        known_committed: Offset,
        now: Timestamp,
    ) -> Result<(), LogError> {
        let files: Vec<_> = listing.iter().filter_map(|(&base, lengths)| Some((base, lengths[0]?))).collect();
        for (base, length) in files {
            if let Some(previous) = self.segments.last_mut() {
                previous.limit_trailing_damage(base);
                let from = previous.summary.next;
                let size = previous.summary.size;
                if from > base {
                    // Compaction had merged this segment into the previous one.
                    continue;
                }
                if from < base {
                    previous.note_damage(Damage { from, to: base, start: size, end: size });
                }
            }
            listing.remove(&base);
            self.push_unflushed(base, true);
            self.active_mut().summary.gaps = None;
            let Self { segments, epochs, producers, transactions, settings, .. } = self;
            let Some(segment) = segments.last_mut() else { continue };
            segment.summary.first_write = now;
            segment.summary.last_write = now;
            segment.reread(segment.empty_mark(), (length, NO_LIMIT), None, settings.index_interval_bytes, |batch| {
                epochs.note_batch(batch.epoch, batch.base);
                producers.note_batch(batch, now);
                transactions.note_batch(batch, now);
                transactions.forget_below(known_committed);
            })?;
        }
        self.start = self.segments.first().map_or(Offset(0), |segment| segment.summary.base);
        // Without the checkpoint, tombstones may have been removed from any segment but the active one.
        self.purged_below = self.segments.last().map_or(Offset(0), |segment| segment.summary.base);
        self.unconfirmed_from = Some(self.start);
        if !self.segments.is_empty() {
            self.drop_trailing_damage();
        }
        self.transactions.is_incomplete = self.damage().is_some();
        Ok(())
    }

    /// Creates the first segment of a log without a checkpoint. Only a checkpoint moves the log start offset, so if the
    /// epoch file shows batches before the first segment, they are recorded as damage.
    fn begin_without_checkpoint(&mut self, listing: &Listing, now: Timestamp) -> Result<(), LogError> {
        let first = listing.iter().find(|(_, lengths)| lengths[0].is_some()).map(|(&base, _)| base);
        let base = first.unwrap_or_default();
        self.start = base;
        if base > Offset(0)
            && let Some(file) = self.read_epoch_file()?.filter(|file| file.epochs.at(Offset(0)).is_some())
        {
            self.start = Offset(0);
            self.epochs = file.epochs;
            self.epochs.truncate(base);
            self.push_unflushed(Offset(0), false);
            self.active_mut().note_damage(Damage { from: Offset(0), to: base, start: 0, end: 0 });
            self.active_mut().summary.last_write = now;
            self.transactions.is_incomplete = true;
            self.durability.note_change();
        }
        self.durability.flushed = self.start;
        self.push_unflushed(base, first.is_some());
        Ok(())
    }

    fn read_epoch_file(&self) -> Result<Option<EpochFile>, LogError> {
        let path = &self.folder.path;
        self.folder
            .cache
            .retry_on_emfile(|| EpochFile::read(self.folder.fs(), path))
            .context("read the leader epochs of", path)
    }

    /// Loads the batches after the recovery point, for as long as they are valid and the segments are contiguous.
    fn read_unflushed(&mut self, listing: &mut Listing, now: Timestamp) -> Result<(), LogError> {
        let mut constraints = None;
        loop {
            let summary = self.active().summary;
            let length = listing.remove(&summary.base).and_then(|lengths| lengths[0]).unwrap_or(0);
            if length > summary.size {
                let constraints = match &constraints {
                    None => constraints.insert(self.unflushed_constraints()?),
                    Some(constraints) => constraints,
                };
                let file = self.active().log.clone();
                let cursor = Cursor::new(file.file()?, length, SCAN_BYTES);
                let mut verifier = SegmentVerifier::new(cursor, summary.size, summary.next, constraints.clone())
                    .after_epoch(self.epochs.last());
                while let Some(batch) = verifier.next_valid().map_err(|error| file.error("read", error))? {
                    if batch.base > self.end() {
                        self.last_gap = batch.base;
                    }
                    // This batch was replicated from a compacted log, and the `purged_below` that came with it was not
                    // saved.
                    if batch.compacted || batch.base > self.end() {
                        self.purged_below = self.purged_below.max(batch.next);
                    }
                    self.note_batch(&batch, now);
                }
                // If the disk is full, the index entries stay in memory.
                let _ = self.active_mut().trim_indexes();
            }
            let end = self.end();
            if end == summary.base || listing.get(&end).is_none_or(|lengths| lengths[0].is_none()) {
                return Ok(());
            }
            self.roll();
            self.segments.pop();
            self.push_unflushed(end, true);
        }
    }

    /// Returns the constraints for the batches after the recovery point, from the epoch file.
    fn unflushed_constraints(&mut self) -> Result<BatchConstraints, LogError> {
        let Some(EpochFile { epochs, last_gap, .. }) = self.read_epoch_file()? else {
            self.unconfirmed_from = Some(self.end());
            return Ok(BatchConstraints::UNKNOWN);
        };
        // The previous process may not have flushed the file.
        self.durability.epoch_file_writes += 1;
        let epochs = Some(self.epochs.continued_by(&epochs, self.end()));
        Ok(BatchConstraints { limit: NO_LIMIT, epochs, gaps: Gaps::UpTo(last_gap) })
    }

    /// Adds a segment that is not in the checkpoint. Its indexes are rebuilt.
    fn push_unflushed(&mut self, base: Offset, exists: bool) {
        let mut segment = Segment::planned(&self.folder, base, None);
        if exists {
            segment.log =
                SegmentFile::existing(&self.folder, SegmentFileName { base, kind: FileKind::Log, stage: None });
        }
        self.segments.push(segment);
    }

    /// Rebuilds the last segment's indexes and summary, up to a position and an offset.
    fn reindex(&mut self, end: (u64, Offset)) -> Result<(), LogError> {
        let mut segment = self.active().clone();
        segment.offsets = Index::new(SegmentFile::planned(&self.folder, self.name(FileKind::Index)), 0);
        segment.times = Index::new(SegmentFile::planned(&self.folder, self.name(FileKind::TimeIndex)), 0);
        segment.aborted = Index::new(SegmentFile::planned(&self.folder, self.name(FileKind::AbortIndex)), 0);
        segment.reread(segment.empty_mark(), end, Some(&self.epochs), self.settings.index_interval_bytes, |_| {})?;
        if end.0 == self.active().summary.size {
            segment.keep_aborts_of(self.active());
        }
        // If the disk is full, the index entries stay in memory.
        let _ = segment.write_indexes();
        *self.active_mut() = segment;
        self.durability.note_change();
        Ok(())
    }

    /// Moves the log end back to before any damage at the tail. The file is not changed.
    fn drop_trailing_damage(&mut self) {
        let active = self.active_mut();
        let size = active.summary.size;
        if let Some(damage) = active.damage.last().copied().filter(|damage| damage.end == size) {
            active.drop_damage_from(damage.start);
            active.summary.size = damage.start;
            active.summary.next = damage.from;
        }
    }

    /// Removes the files and bytes that are not part of the recovered log. Returns whether any segment lay past the log
    /// end.
    fn truncate_excess(
        &mut self,
        listing: Listing,
        recovery_point: LogEnd,
        known_committed: Offset,
    ) -> Result<bool, LogError> {
        let active = self.active();
        let end = self.end();
        let name = |base| SegmentFileName { base, kind: FileKind::Log, stage: None };
        let length = self.folder.fs().metadata(&active.log.path()).map_or(0, |file| file.len);
        let position = active.summary.size;
        let excess = length.saturating_sub(active.summary.size);
        let mut pieces = vec![SegmentRange { file: active.log.clone(), name: name(end), position, length: excess }];
        for (&base, lengths) in listing.range(end..) {
            let file = SegmentFile::existing(&self.folder, name(base));
            pieces.push(SegmentRange { file, name: name(base), position: 0, length: lengths[0].unwrap_or(0) });
        }
        let past_end = pieces.len() > 1;
        pieces.retain(|piece| piece.length > 0);

        let found = pieces.iter().map(SegmentRange::end).collect::<Result<Vec<_>, _>>()?;
        // A crash during a truncation also leaves less than the checkpoint and the high watermark say. That loss is
        // already reported.
        let known = [recovery_point, LogEnd { epoch: None, offset: known_committed }].into_iter();
        let known = known.filter(|known| !self.set_aside.has_cut(self.id(), known.offset));
        let reach = found.into_iter().flatten().chain(known).max_by_key(|reach| (reach.offset, reach.epoch));
        let reach = reach.filter(|reach| reach.offset > end);
        if let Some(reach) = reach {
            let epoch = reach.epoch.max(self.epochs.last()).unwrap_or_default();
            let truncation = self.truncation(end, reach, known_committed, epoch, TruncationCause::Damaged);
            let cut = self.set_aside.keep(&self.folder.name(), truncation, &pieces)?;
            let kept = cut.truncation.kept_at.map(|path| format!("; what is left of them is at {path}"));
            let path = self.path().display();
            let last = reach.offset + -1;
            tracing::warn!("{path} is damaged, and loses offsets {end} to {last}{}", kept.unwrap_or_default());
        } else if excess > 0 {
            tracing::warn!("cutting {excess} bytes of an unfinished write from {}", active.log.path().display());
        }

        let is_foreign = |base: &Offset| self.segments[self.segment_at(*base)].summary.base != *base;
        for base in listing.into_keys().rev().filter(is_foreign) {
            for kind in FileKind::ALL {
                self.folder.cache.remove_file(&self.folder.path_of(SegmentFileName { base, kind, stage: None }))?;
            }
        }
        if excess > 0 {
            // The truncation is synced, so that another crash cannot bring old bytes back behind newer batches.
            let cut = active.log.with("cut", |file| file.set_len(position).and_then(|()| file.sync_data()));
            cut.inspect_err(|_| self.folder.distrust_page_cache())?;
        }
        self.lost_in_recovery = reach.is_some() || end < known_committed;
        Ok(past_end)
    }

    fn name(&self, kind: FileKind) -> SegmentFileName {
        SegmentFileName { base: self.active().summary.base, kind, stage: None }
    }
}

/// Lists the segments. Staged files are renamed if the checkpoint lists them, and removed otherwise.
fn list(folder: &PartitionDir, names: &[String], saved: &[SavedSegment]) -> Result<Listing, LogError> {
    for temp_path in Checkpoint::temp_paths(&folder.path) {
        if names.iter().any(|name| temp_path.ends_with(name)) {
            folder.cache.remove_file(&temp_path)?;
        }
    }
    let mut names: Vec<_> = names.iter().filter_map(|name| SegmentFileName::parse(name)).collect();
    // Staged files are handled last, because they replace the others.
    names.sort_by_key(|name| name.stage.is_some());
    let mut listing = Listing::new();
    let mut renamed = false;
    for name in names {
        let path = folder.path_of(name);
        let length = folder.fs().metadata(&path).context("read", &path)?.len;
        if name.stage.is_some() {
            let commits = |saved: &SavedSegment| saved.stage == name.stage && saved.summary.base == name.base;
            if !saved.iter().any(commits) {
                folder.cache.remove_file(&path)?;
                continue;
            }
            let promoted = folder.path_of(SegmentFileName { stage: None, ..name });
            folder.fs().rename(&path, &promoted).context("rename", &path)?;
            renamed = true;
        }
        listing.entry(name.base).or_default()[name.kind as usize] = Some(length);
    }
    if renamed {
        folder.sync()?;
    }
    Ok(listing)
}
