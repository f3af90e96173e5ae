//! Opens a log as a clean stop or a crash has left it.
//!
//! What the checkpoint describes is taken on trust, apart from the lengths of the files. What follows it is verified,
//! and the log ends before the first thing there that is wrong. Whatever that cuts is set aside and reported, unless
//! it is only an unfinished write.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::sync::Arc;

use highwater_metadata::settings::TopicSettings;
use highwater_metadata::{LogEnd, Offset, Timestamp, TruncationCause};

use super::Log;
use crate::checkpoint::{Checkpoint, SavedSegment};
use crate::cursor::{Cursor, SCAN_BYTES};
use crate::epoch_file::EpochFile;
use crate::error::Context;
use crate::files::{Folder, Handle, Kind, Name, remove_if_present};
use crate::identity::Identity;
use crate::index::{Entry, Index, OffsetEntry, TimeEntry};
use crate::placement::{Gaps, NO_LIMIT, Placement};
use crate::segment::Segment;
use crate::set_aside::Piece;
use crate::survey::{Damage, Survey};
use crate::{LogError, Storage};

/// The lengths of a segment's files, in the order of [`Kind::ALL`].
type Lengths = [Option<u64>; 3];
/// The segments in the directory that have not been dealt with.
type Listing = BTreeMap<Offset, Lengths>;

impl Log {
    /// `known_committed` goes into the report of what is cut.
    pub(crate) fn recover(
        storage: Storage,
        folder: Arc<Folder>,
        identity: Identity,
        settings: Arc<TopicSettings>,
        known_committed: Offset,
        now: Timestamp,
    ) -> Result<Self, LogError> {
        let checkpoint = match folder.cache.with_room(|| Checkpoint::read(&folder.path)) {
            Err(error) if error.kind() == ErrorKind::InvalidData => Err(error),
            read => Ok(read.context("read the checkpoint of", &folder.path)?),
        };
        let saved = checkpoint.as_ref().ok().and_then(Option::as_ref).map(|checkpoint| &checkpoint.segments[..]);
        let mut listing = list(&folder, saved.unwrap_or_default())?;
        let mut log = Self::without_segments(storage, folder, identity, settings);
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
                log.read_without_checkpoint(&mut listing, now)?;
                shortened = true;
            }
        }
        if log.segments.is_empty() {
            log.begin_without_checkpoint(&listing)?;
        }
        if !shortened {
            log.read_unflushed(&mut listing, now)?;
        }
        if !log.small_files().are_sound()? {
            log.rewrite_small_files();
        }
        if log.cut_rest(listing, recovery_point, known_committed)? || shortened {
            log.durability.checkpoint_overtaken = shortened;
            log.durability.note_change();
            // With a full disk the log must still open, so that it can be read and retention can make room.
            log.save_now().or_else(|error| if error.is_full() { Ok(()) } else { Err(error) })?;
        }
        Ok(log)
    }

    /// Returns whether the log is shorter than the checkpoint says.
    fn restore(&mut self, checkpoint: Checkpoint, listing: &mut Listing, now: Timestamp) -> Result<bool, LogError> {
        (self.start, self.epochs) = (checkpoint.start, checkpoint.epochs);
        (self.producers, self.cleaned) = (checkpoint.producers, checkpoint.cleaned);
        (self.purged_below, self.durability.start) = (checkpoint.purged_below, checkpoint.start);
        self.durability.note_checkpoint_read();
        let last_with_data = listing.iter().rfind(|(_, lengths)| lengths[0] > Some(0)).map(|(&base, _)| base);
        let count = checkpoint.segments.len();
        for (index, saved) in checkpoint.segments.into_iter().enumerate() {
            let (summary, is_active) = (saved.summary, index + 1 == count);
            let lengths = if is_active { listing.get(&summary.base).copied() } else { listing.remove(&summary.base) };
            let [length, offsets, times] = lengths.unwrap_or_default();
            let indexes_whole = offsets >= Some((saved.offset_entries * OffsetEntry::BYTES) as u64)
                && times >= Some((saved.time_entries * TimeEntry::BYTES) as u64);
            let damage_known = saved.damage.last().is_some_and(|damage| damage.end == summary.size);
            self.segments.push(Segment::restore(&self.folder, saved));
            self.durability.flushed = summary.next;
            if length.is_none() {
                self.active_mut().log = Handle::planned(&self.folder, self.name(Kind::Log));
                self.active().log.create()?;
            }
            let (length, short) = (length.unwrap_or(0), length.unwrap_or(0) < summary.size);
            if short && !damage_known && (is_active || last_with_data <= Some(summary.base)) {
                self.reindex((length, summary.next))?;
                self.drop_trailing_damage();
                tracing::warn!("{} ends at offset {}, before its recovery point", self.path().display(), self.end());
                listing.remove(&summary.base);
                self.note_shortened(now)?;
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

    /// With a damaged checkpoint, any part may have been flushed, so only a torn tail is cut.
    fn read_without_checkpoint(&mut self, listing: &mut Listing, now: Timestamp) -> Result<(), LogError> {
        let files: Vec<_> = listing.iter().filter_map(|(&base, lengths)| Some((base, lengths[0]?))).collect();
        for (base, length) in files {
            if let Some(previous) = self.segments.last_mut() {
                previous.limit_trailing_damage(base);
                let (from, size) = (previous.summary.next, previous.summary.size);
                if from > base {
                    // Compaction had merged it into the one before.
                    continue;
                }
                if from < base {
                    previous.note_damage(Damage { from, to: base, start: size, end: size });
                }
            }
            listing.remove(&base);
            self.push_unflushed(base, true);
            self.active_mut().summary.gaps = None;
            let Self { segments, epochs, producers, settings, .. } = self;
            let Some(segment) = segments.last_mut() else { continue };
            (segment.summary.first_write, segment.summary.last_write) = (now, now);
            segment.reread(segment.empty_mark(), (length, NO_LIMIT), None, settings.index_interval_bytes, |batch| {
                epochs.note_batch(batch.epoch, batch.base);
                producers.note_batch(batch, now);
            })?;
        }
        self.start = self.segments.first().map_or(Offset(0), |segment| segment.summary.base);
        // Nothing says any more whether tombstones were removed, and they may have been from any sealed segment.
        self.purged_below = self.segments.last().map_or(Offset(0), |segment| segment.summary.base);
        self.unconfirmed_from = Some(self.start);
        if !self.segments.is_empty() {
            self.drop_trailing_damage();
        }
        Ok(())
    }

    /// Only a checkpoint moves a log's start, so batches that the epoch file shows before the first segment are lost.
    fn begin_without_checkpoint(&mut self, listing: &Listing) -> Result<(), LogError> {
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
            self.durability.note_change();
        }
        self.durability.flushed = self.start;
        self.push_unflushed(base, first.is_some());
        Ok(())
    }

    fn read_epoch_file(&self) -> Result<Option<EpochFile>, LogError> {
        let path = &self.folder.path;
        self.folder.cache.with_room(|| EpochFile::read(path)).context("read the leader epochs of", path)
    }

    /// Takes in the batches after the recovery point, for as long as they are sound and the segments join up.
    fn read_unflushed(&mut self, listing: &mut Listing, now: Timestamp) -> Result<(), LogError> {
        let mut placement = None;
        loop {
            let summary = self.active().summary;
            let length = listing.remove(&summary.base).and_then(|lengths| lengths[0]).unwrap_or(0);
            if length > summary.size {
                let placement = match &placement {
                    None => placement.insert(self.unflushed_placement()?),
                    Some(placement) => placement,
                };
                let file = self.active().log.clone();
                let cursor = Cursor::new(file.file()?, length, SCAN_BYTES);
                let mut survey =
                    Survey::new(cursor, summary.size, summary.next, placement.clone()).after_epoch(self.epochs.last());
                while let Some(batch) = survey.next_sound().map_err(|error| file.error("read", error))? {
                    if batch.base > self.end() {
                        self.last_gap = batch.base;
                    }
                    // A follower copied this from a compacted log, and the purge mark that came with it was not saved.
                    if batch.thinned || batch.base > self.end() {
                        self.purged_below = self.purged_below.max(batch.next);
                    }
                    self.note_batch(&batch, now);
                }
                // The entries stay in memory if there is no room.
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

    /// What the batches after the recovery point are held against.
    fn unflushed_placement(&mut self) -> Result<Placement, LogError> {
        let Some(EpochFile { epochs, last_gap, .. }) = self.read_epoch_file()? else {
            self.unconfirmed_from = Some(self.end());
            return Ok(Placement::UNKNOWN);
        };
        // The run that wrote it may not have flushed it.
        self.durability.epoch_file_writes += 1;
        let epochs = Some(self.epochs.continued_by(&epochs, self.end()));
        Ok(Placement { limit: NO_LIMIT, epochs, gaps: Gaps::UpTo(last_gap) })
    }

    /// Adds a segment that no checkpoint describes. Its indexes are built anew.
    fn push_unflushed(&mut self, base: Offset, exists: bool) {
        let mut segment = Segment::planned(&self.folder, base, None);
        if exists {
            segment.log = Handle::existing(&self.folder, Name { base, kind: Kind::Log, stage: None });
        }
        self.segments.push(segment);
    }

    /// Builds the last segment's indexes and summary anew, up to a position and an offset.
    fn reindex(&mut self, end: (u64, Offset)) -> Result<(), LogError> {
        let mut segment = self.active().clone();
        segment.offsets = Index::new(Handle::planned(&self.folder, self.name(Kind::Index)), 0);
        segment.times = Index::new(Handle::planned(&self.folder, self.name(Kind::TimeIndex)), 0);
        segment.reread(segment.empty_mark(), end, Some(&self.epochs), self.settings.index_interval_bytes, |_| {})?;
        // The entries stay in memory if there is no room.
        let _ = segment.write_indexes();
        *self.active_mut() = segment;
        self.durability.note_change();
        Ok(())
    }

    /// Leaves the file as it is.
    fn drop_trailing_damage(&mut self) {
        let active = self.active_mut();
        let size = active.summary.size;
        if let Some(damage) = active.damage.pop_if(|damage| damage.end == size) {
            (active.summary.size, active.summary.next) = (damage.start, damage.from);
        }
    }

    /// Takes whatever is no part of the log out of its directory, and returns whether any segment lay past its end.
    fn cut_rest(
        &mut self,
        listing: Listing,
        recovery_point: LogEnd,
        known_committed: Offset,
    ) -> Result<bool, LogError> {
        let (active, end) = (self.active(), self.end());
        let name = |base| Name { base, kind: Kind::Log, stage: None };
        let length = fs::metadata(active.log.path()).map_or(0, |file| file.len());
        let (position, excess) = (active.summary.size, length.saturating_sub(active.summary.size));
        let mut pieces = vec![Piece { file: active.log.clone(), name: name(end), position, length: excess }];
        for (&base, lengths) in listing.range(end..) {
            let file = Handle::existing(&self.folder, name(base));
            pieces.push(Piece { file, name: name(base), position: 0, length: lengths[0].unwrap_or(0) });
        }
        let past_end = pieces.len() > 1;
        pieces.retain(|piece| piece.length > 0);

        let found = pieces.iter().map(Piece::end).collect::<Result<Vec<_>, _>>()?;
        // A crash in the middle of a truncation leaves less than the checkpoint and the high watermark say.
        let known = [recovery_point, LogEnd { epoch: None, offset: known_committed }].into_iter();
        let known = known.filter(|known| !self.storage.set_aside().has_cut(self.id, known.offset));
        let reach = found.into_iter().flatten().chain(known).max_by_key(|reach| (reach.offset, reach.epoch));
        let reach = reach.filter(|reach| reach.offset > end);
        if let Some(reach) = reach {
            let epoch = reach.epoch.max(self.epochs.last()).unwrap_or_default();
            let truncation = self.truncation(end, reach, known_committed, epoch, TruncationCause::Damaged);
            let cut = self.storage.set_aside().keep(&self.folder.name(), truncation, &pieces)?;
            let kept = cut.truncation.kept_at.map(|path| format!("; what is left of them is at {path}"));
            let (path, last) = (self.path().display(), reach.offset + -1);
            tracing::warn!("{path} is damaged, and loses offsets {end} to {last}{}", kept.unwrap_or_default());
        } else if excess > 0 {
            tracing::warn!("cutting {excess} bytes of an unfinished write from {}", active.log.path().display());
        }

        let is_foreign = |base: &Offset| self.segments[self.segment_at(*base)].summary.base != *base;
        for base in listing.into_keys().rev().filter(is_foreign) {
            for kind in Kind::ALL {
                remove_if_present(&self.folder.path_of(Name { base, kind, stage: None }))?;
            }
        }
        if excess > 0 {
            // Durably, so that another crash cannot bring back bytes behind newer batches.
            active.log.with("cut", |file| file.set_len(position).and_then(|()| file.sync_data()))?;
        }
        self.lost_in_recovery = reach.is_some() || end < known_committed;
        Ok(past_end)
    }

    fn name(&self, kind: Kind) -> Name {
        Name { base: self.active().summary.base, kind, stage: None }
    }
}

/// Lists the segments, after finishing the replacements that the checkpoint commits and undoing the others.
fn list(folder: &Folder, saved: &[SavedSegment]) -> Result<Listing, LogError> {
    let names = folder.cache.list(&folder.path)?;
    for draft in Checkpoint::drafts(&folder.path) {
        if names.iter().any(|name| draft.ends_with(name)) {
            remove_if_present(&draft)?;
        }
    }
    let mut names: Vec<_> = names.iter().filter_map(|name| Name::parse(name)).collect();
    // Staged files come last, since they take the place of others.
    names.sort_by_key(|name| name.stage.is_some());
    let (mut listing, mut renamed) = (Listing::new(), false);
    for name in names {
        let path = folder.path_of(name);
        let length = fs::metadata(&path).context("read", &path)?.len();
        if name.stage.is_some() {
            let commits = |saved: &SavedSegment| saved.stage == name.stage && saved.summary.base == name.base;
            if !saved.iter().any(commits) {
                remove_if_present(&path)?;
                continue;
            }
            fs::rename(&path, folder.path_of(Name { stage: None, ..name })).context("rename", &path)?;
            renamed = true;
        }
        listing.entry(name.base).or_default()[name.kind as usize] = Some(length);
    }
    if renamed {
        folder.sync()?;
    }
    Ok(listing)
}
