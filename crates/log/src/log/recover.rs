//! Opens a log as a clean stop or a crash has left it.
//!
//! What the checkpoint describes is taken on trust, apart from the lengths of the files. What follows it is verified,
//! and the log ends before the first thing there that is wrong.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::sync::Arc;

use highwater_metadata::settings::TopicSettings;
use highwater_metadata::{Offset, PartitionId, Timestamp};

use super::Log;
use crate::checkpoint::{Checkpoint, DRAFT_FILE, SavedSegment, TOPIC_FILE, write_topic_id};
use crate::cursor::{Cursor, SCAN_BYTES};
use crate::error::Context;
use crate::files::{Folder, Handle, Kind, Name, remove_if_present};
use crate::index::{Entry, Index, OffsetEntry, TimeEntry};
use crate::segment::Segment;
use crate::survey::{Damage, NO_LIMIT, Survey};
use crate::{LogError, Storage};

/// The lengths of a segment's files, in the order of [`Kind::ALL`].
type Lengths = [Option<u64>; 3];
/// The segments in the directory that have not been dealt with.
type Listing = BTreeMap<Offset, Lengths>;

impl Log {
    pub(crate) fn recover(
        storage: Storage,
        folder: Arc<Folder>,
        id: PartitionId,
        settings: Arc<TopicSettings>,
        now: Timestamp,
    ) -> Result<Self, LogError> {
        let checkpoint = match folder.cache.with_room(|| Checkpoint::read(&folder.path)) {
            Err(error) if error.kind() == ErrorKind::InvalidData => Err(error),
            read => Ok(read.context("read the checkpoint of", &folder.path)?),
        };
        let saved = checkpoint.as_ref().ok().and_then(Option::as_ref).map(|checkpoint| &checkpoint.segments[..]);
        let mut listing = list(&folder, id, saved.unwrap_or_default())?;
        let mut log = Self::without_segments(storage, folder, id, settings);
        let mut shortened = false;
        match checkpoint {
            Ok(Some(checkpoint)) => shortened = log.restore(checkpoint, &mut listing, now)?,
            Ok(None) => {}
            Err(error) => {
                tracing::warn!("reading all of {}: {error}", log.path().display());
                log.read_without_checkpoint(&mut listing, now)?;
                shortened = true;
            }
        }
        if log.segments.is_empty() {
            let first = listing.iter().find(|(_, lengths)| lengths[0].is_some()).map(|(&base, _)| base);
            log.start = first.unwrap_or_default();
            log.durability.flushed = log.start;
            log.push_unflushed(log.start, first.is_some());
        }
        if !shortened {
            log.read_unflushed(&mut listing, now)?;
        }
        if log.remove_unknown(listing)? || shortened {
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
                self.drop_trailing_damage()?;
                tracing::warn!("{} ends at offset {}, before its recovery point", self.path().display(), self.end());
                listing.remove(&summary.base);
                self.note_shortened(now)?;
                return Ok(true);
            }
            if (short && !damage_known) || !indexes_whole {
                self.reindex((summary.size, summary.next))?;
                self.active_mut().summary.next = summary.next;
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
        if self.segments.is_empty() { Ok(()) } else { self.drop_trailing_damage() }
    }

    /// Takes in the batches after the recovery point, for as long as they are sound and the segments join up.
    fn read_unflushed(&mut self, listing: &mut Listing, now: Timestamp) -> Result<(), LogError> {
        loop {
            let summary = self.active().summary;
            let length = listing.remove(&summary.base).and_then(|lengths| lengths[0]).unwrap_or(0);
            if length > summary.size {
                let file = self.active().log.clone();
                let cursor = Cursor::new(file.file()?, length, SCAN_BYTES);
                let mut survey = Survey::new(cursor, summary.size, summary.next, NO_LIMIT, None);
                while let Some(batch) = survey.next_sound().map_err(|error| file.error("read", error))?
                    && Some(batch.epoch) >= self.epochs.last()
                {
                    // A follower copied this from a compacted log, and the purge mark that came with it was not saved.
                    if batch.thinned || batch.base > self.end() {
                        self.purged_below = self.purged_below.max(batch.next);
                    }
                    self.note_batch(&batch, now);
                }
                let torn = length - self.active().summary.size;
                if torn > 0 {
                    tracing::warn!("cutting {torn} bytes of an unfinished write from {}", file.path().display());
                    self.cut_active_file()?;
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

    fn drop_trailing_damage(&mut self) -> Result<(), LogError> {
        let active = self.active_mut();
        let size = active.summary.size;
        if let Some(damage) = active.damage.pop_if(|damage| damage.end == size) {
            (active.summary.size, active.summary.next) = (damage.start, damage.from);
        }
        self.cut_active_file()
    }

    /// Durably, so that another crash cannot bring back bytes behind newer batches.
    fn cut_active_file(&self) -> Result<(), LogError> {
        let active = self.active();
        active.log.with("cut", |file| file.set_len(active.summary.size).and_then(|()| file.sync_data()))
    }

    /// Removes the segments that are no part of the log, and returns whether any lay past its end.
    fn remove_unknown(&self, listing: Listing) -> Result<bool, LogError> {
        let mut past_end = false;
        for (base, lengths) in listing.into_iter().rev() {
            if let Some(length) = lengths[0].filter(|_| base >= self.end()) {
                let path = self.path().display();
                tracing::warn!("removing segment {base} of {path}, {length} bytes: the log ends at {}", self.end());
                past_end = true;
            }
            for kind in Kind::ALL {
                remove_if_present(&self.folder.path_of(Name { base, kind, stage: None }))?;
            }
        }
        Ok(past_end)
    }

    fn name(&self, kind: Kind) -> Name {
        Name { base: self.active().summary.base, kind, stage: None }
    }
}

/// Lists the segments, after finishing the replacements that the checkpoint commits and undoing the others.
fn list(folder: &Folder, id: PartitionId, saved: &[SavedSegment]) -> Result<Listing, LogError> {
    let names = folder.cache.list(&folder.path)?;
    if !names.iter().any(|name| name == TOPIC_FILE) {
        folder
            .cache
            .with_room(|| write_topic_id(&folder.path, id.topic))
            .context("write the topic id of", &folder.path)?;
    }
    if names.iter().any(|name| name == DRAFT_FILE) {
        remove_if_present(&folder.path.join(DRAFT_FILE))?;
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
