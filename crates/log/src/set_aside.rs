//! The `set-aside` folder, which keeps truncated records and whole logs that the metadata does not know. Each entry has
//! a description, from which its report to the controller is made.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use highwater_env::fs::{DEFAULT_DIRECTORY_MODE, File, Fs, OpenOptions};
use highwater_env::versioned::{read_versioned, write_versioned};
use highwater_metadata::protocol::Truncation;
use highwater_metadata::{LeaderEpoch, LogEnd, Offset, PartitionId, Timestamp, TopicId, TruncationCause};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::LogError;
use crate::constraints::BatchConstraints;
use crate::cursor::{BatchInfo, Cursor, SCAN_BYTES};
use crate::error::Context;
use crate::files::{FileCache, FileKind, SegmentFile, SegmentFileName};
use crate::verifier::{ScanItem, SegmentVerifier};

const FOLDER: &str = "set-aside";
const DESCRIPTION_FILE: &str = "truncation.json";
const VERSION: u32 = 1;
/// Each tail counts this much on top of its records, so that the size limit also bounds the number of tails.
const OVERHEAD_BYTES: u64 = 16 << 10;

/// A truncation to report to the controller.
#[derive(Clone, Debug, PartialEq)]
pub struct TruncatedTail {
    /// The name of its folder.
    pub id: String,
    pub truncation: Truncation,
}

/// The byte range of one segment that is truncated.
#[derive(Debug)]
pub(crate) struct SegmentRange {
    pub file: Arc<SegmentFile>,
    pub name: SegmentFileName,
    pub position: u64,
    pub length: u64,
}

#[derive(Debug)]
pub(crate) struct SetAside {
    path: PathBuf,
    limit: u64,
    cache: Arc<FileCache>,
    /// The oldest entry comes first. This lock is never held during I/O.
    entries: Mutex<Vec<Entry>>,
    /// This is held while descriptions are written or folders are removed, so that a write cannot recreate a removed
    /// folder.
    writing: Mutex<()>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Description {
    /// The name of the partition's directory.
    pub log: String,
    pub time: Timestamp,
    pub truncation: Truncation,
    /// The size that counts towards the limit. Records that may be the only copy do not count.
    bytes: u64,
    reported: bool,
}

#[derive(Clone, Debug)]
struct Entry {
    id: String,
    description: Description,
    /// Whether the description on disk is up to date.
    written: bool,
    /// Whether the entry was evicted by the size limit, and its folder has not been removed yet.
    evicted: bool,
}

impl Description {
    pub fn read(fs: &dyn Fs, folder: &Path) -> io::Result<Option<Self>> {
        read_versioned(fs, &folder.join(DESCRIPTION_FILE), VERSION)
    }

    fn new(log: &str, truncation: Truncation, bytes: u64, time: Timestamp) -> Self {
        Self { log: log.to_owned(), time, truncation, bytes, reported: false }
    }

    /// Returns the name of the entry's folder. The log's name is shortened to fit in a file name.
    fn id(&self) -> String {
        let Truncation { partition, from, to, leader_epoch, .. } = self.truncation;
        format!("{:.150}.cut-{from}-{to}.epoch-{leader_epoch}.{}-{}", self.log, partition.topic, partition.index)
    }

    /// Recovers a partial description from a folder's name, if the name has our format.
    fn from_name(folder: &Path, now: Timestamp) -> Option<Self> {
        let (log, rest) = folder.file_name()?.to_str()?.rsplit_once(".cut-")?;
        let (offsets, rest) = rest.split_once(".epoch-")?;
        let (from, to) = offsets.split_once('-')?;
        let (leader_epoch, partition) = rest.split_once('.')?;
        let (topic, index) = partition.rsplit_once('-')?;
        let truncation = Truncation {
            partition: PartitionId { topic: TopicId(topic.parse().ok()?), index: index.parse().ok()? },
            from: Offset(from.parse().ok()?),
            to: Offset(to.parse().ok()?),
            epoch: None,
            leader_epoch: LeaderEpoch(leader_epoch.parse().ok()?),
            committed: 0,
            kept_at: Some(folder.display().to_string()),
            cause: TruncationCause::default(),
        };
        Some(Self { reported: true, ..Self::new(log, truncation, 0, now) })
    }

    /// Returns whether the size limit applies to this entry.
    fn is_capped(&self) -> bool {
        self.bytes > 0 || self.truncation.kept_at.is_none()
    }
}

impl SegmentRange {
    /// Returns where the range's batches end, as far as they can be read. Returns `None` if it holds only a torn write.
    pub fn end(&self) -> Result<Option<LogEnd>, LogError> {
        let cursor = Cursor::new(self.file.file()?, self.position + self.length, SCAN_BYTES);
        let mut verifier = SegmentVerifier::new(cursor, self.position, self.name.base, BatchConstraints::UNKNOWN);
        let mut read = || {
            let mut end = None;
            while let Some(item) = verifier.next_item()? {
                end = match item {
                    ScanItem::Batch(BatchInfo { epoch, next, .. }) => Some(LogEnd { epoch: Some(epoch), offset: next }),
                    ScanItem::Damage(damage) if verifier.cursor.is_unfinished_write(damage.start)? => end,
                    // A damaged batch had at least one record.
                    ScanItem::Damage(damage) => Some(LogEnd { offset: damage.from + 1, ..end.unwrap_or_default() }),
                };
            }
            Ok(end)
        };
        read().map_err(|error| self.file.error("read", error))
    }
}

impl SetAside {
    pub fn open(data_directory: &Path, limit: u64, cache: &Arc<FileCache>) -> Result<Self, LogError> {
        let path = data_directory.join(FOLDER);
        let mut entries = Vec::new();
        for id in if cache.fs().is_dir(&path) { cache.list(&path)? } else { Vec::new() } {
            let folder = path.join(&id);
            let Some(named) = Description::from_name(&folder, cache.host.wall_clock()) else { continue };
            let (description, written) = match Description::read(cache.fs(), &folder) {
                Ok(Some(description)) => (description, true),
                Err(error) if error.kind() != io::ErrorKind::InvalidData => {
                    tracing::warn!("ignoring {}: {error}", folder.display());
                    continue;
                }
                _ => (named, false),
            };
            entries.push(Entry { id, description, written, evicted: false });
        }
        entries.sort_by_key(|entry| entry.description.time);
        Ok(Self { path, limit, cache: cache.clone(), entries: Mutex::new(entries), writing: Mutex::new(()) })
    }

    /// Copies a tail that is about to be truncated. If there is no space for it, the result has no `kept_at`.
    ///
    /// A tail that recovery truncates may be the only copy of committed records. The size limit does not apply to it,
    /// and any failure to keep it is an error.
    pub fn keep(&self, log: &str, truncation: Truncation, pieces: &[SegmentRange]) -> Result<TruncatedTail, LogError> {
        let is_full_copy = truncation.cause == TruncationCause::FullCopy;
        let capped = truncation.cause != TruncationCause::Damaged;
        let bytes = if capped { pieces.iter().map(|piece| piece.length).sum() } else { 0 };
        let mut description = Description::new(log, truncation, bytes, self.cache.host.wall_clock());
        // A truncation that is repeated after a crash gets the same name.
        let id = description.id();
        let folder = self.path.join(&id);
        self.entries.lock().retain(|entry| entry.id != id);
        let kept = if pieces.is_empty() {
            Ok(())
        } else if !capped || self.evict_for(bytes, is_full_copy) {
            self.copy(&folder, pieces)
        } else {
            Err(io::Error::other("log.set.aside.max.bytes leaves no room for them"))
                .context("keep the records in", &folder)
        };
        match kept {
            Ok(()) => description.truncation.kept_at = (!pieces.is_empty()).then(|| folder.display().to_string()),
            Err(error) => {
                let _ = self.cache.fs().remove_dir_all(&folder);
                if !capped || error.is_out_of_descriptors() {
                    return Err(error);
                }
                tracing::warn!("the records cut from {log} are not kept: {error}");
                description.bytes = 0;
            }
        }
        Ok(self.add(id, description))
    }

    /// Returns whether a recorded truncation removed the record before `end` from this partition.
    pub fn has_cut(&self, partition: PartitionId, end: Offset) -> bool {
        let entries = self.entries.lock();
        let mut cuts = entries.iter().map(|entry| &entry.description.truncation);
        cuts.any(|cut| cut.partition == partition && cut.from < end && end <= cut.to)
    }

    /// Moves a partition's whole directory here, whatever its size.
    pub fn keep_directory(
        &self,
        directory: &Path,
        log: &str,
        truncation: Truncation,
    ) -> Result<TruncatedTail, LogError> {
        let mut description = Description::new(log, truncation, 0, self.cache.host.wall_clock());
        let name = description.id();
        let mut ids = [name.clone()].into_iter().chain((2..).map(|number| format!("{number}.{name}")));
        let id = ids.find(|id| !self.cache.fs().exists(&self.path.join(id))).expect("the numbers do not run out");
        let folder = self.path.join(&id);
        self.create_folder(&self.path)?;
        self.cache.fs().rename(directory, &folder).context("rename", directory)?;
        description.truncation.kept_at = Some(folder.display().to_string());
        Ok(self.add(id, description))
    }

    /// Writes the descriptions that have changed. If the disk is full, an entry can be reported only until the next
    /// restart.
    pub fn write_descriptions(&self) {
        let _writing = self.writing.lock();
        let mut changed = Vec::new();
        for entry in self.entries.lock().iter_mut().filter(|entry| !entry.written && !entry.evicted) {
            entry.written = true;
            changed.push(entry.clone());
        }
        for entry in changed {
            if let Err(error) = self.write(&entry) {
                tracing::debug!("{error}");
                self.update(&entry.id, |entry| entry.written = false);
            }
        }
    }

    pub fn unreported(&self) -> Vec<TruncatedTail> {
        let entries = self.entries.lock();
        let unreported = entries.iter().filter(|entry| !entry.description.reported);
        unreported
            .map(|entry| TruncatedTail { id: entry.id.clone(), truncation: entry.description.truncation.clone() })
            .collect()
    }

    pub fn mark_reported(&self, cuts: &[TruncatedTail]) {
        for cut in cuts {
            self.update(&cut.id, |entry| {
                entry.description.reported = true;
                entry.written = false;
            });
        }
        self.write_descriptions();
    }

    /// Removes the evicted entries, and those that `expired` selects by topic and time. Entries that cannot be removed
    /// stay for the next call.
    pub fn remove(&self, expired: impl Fn(TopicId, Timestamp) -> bool) -> Result<(), LogError> {
        let _writing = self.writing.lock();
        let is_due = |entry: &&Entry| {
            entry.evicted || expired(entry.description.truncation.partition.topic, entry.description.time)
        };
        let due: Vec<_> = self.entries.lock().iter().filter(is_due).map(|entry| entry.id.clone()).collect();
        let mut result = Ok(());
        for id in due {
            match self.cache.remove_directory(&self.path.join(&id)) {
                Ok(()) => self.entries.lock().retain(|entry| entry.id != id),
                failed => result = failed,
            }
        }
        result
    }

    fn add(&self, id: String, description: Description) -> TruncatedTail {
        let cut = TruncatedTail { id: id.clone(), truncation: description.truncation.clone() };
        self.entries.lock().push(Entry { id, description, written: false, evicted: false });
        self.write_descriptions();
        cut
    }

    fn update(&self, id: &str, change: impl FnOnce(&mut Entry)) {
        self.entries.lock().iter_mut().find(|entry| entry.id == id).map(change);
    }

    /// Evicts the oldest tails to make space for `bytes`. An unreported tail keeps its description.
    ///
    /// A log that was set aside before a full copy mostly duplicates the leader's. Such logs are evicted first, and
    /// never cause the eviction of a tail.
    fn evict_for(&self, bytes: u64, for_full_copy: bool) -> bool {
        let Some(room) = self.limit.checked_sub(bytes + OVERHEAD_BYTES) else { return false };
        let mut entries = self.entries.lock();
        let mut capped: Vec<_> = entries.iter_mut().filter(|it| it.description.is_capped() && !it.evicted).collect();
        let is_tail = |entry: &&mut Entry| entry.description.truncation.cause != TruncationCause::FullCopy;
        let charge = |entry: &&mut Entry| entry.description.bytes + OVERHEAD_BYTES;
        if for_full_copy && capped.iter().filter(|entry| is_tail(entry)).map(charge).sum::<u64>() > room {
            return false;
        }
        let mut used: u64 = capped.iter().map(charge).sum();
        capped.retain(|entry| !for_full_copy || !is_tail(entry));
        capped.sort_by_key(is_tail);
        for entry in capped {
            let description = &mut entry.description;
            if used <= room {
                break;
            }
            used -= description.bytes + if description.reported { OVERHEAD_BYTES } else { 0 };
            entry.evicted = description.reported;
            entry.written &= description.bytes == 0;
            description.bytes = 0;
            description.truncation.kept_at = None;
        }
        drop(entries);
        self.write_descriptions();
        if let Err(error) = self.remove(|_, _| false) {
            tracing::warn!("{error}");
        }
        true
    }

    fn create_folder(&self, folder: &Path) -> Result<(), LogError> {
        self.cache.fs().create_dir_all(folder, DEFAULT_DIRECTORY_MODE).context("create", folder)
    }

    fn copy(&self, folder: &Path, pieces: &[SegmentRange]) -> Result<(), LogError> {
        self.create_folder(folder)?;
        pieces.iter().try_for_each(|piece| {
            let path = folder.join(piece.name.to_string());
            let create = || self.cache.fs().open(&path, OpenOptions::TRUNCATE);
            let copy = self.cache.retry_on_emfile(create).context("create", &path)?;
            copy_range(&*piece.file.file()?, piece.position, piece.length, &*copy).context("write", &path)
        })
    }

    /// Writes an entry's description, and removes its records if they are no longer kept.
    fn write(&self, entry: &Entry) -> Result<(), LogError> {
        let folder = self.path.join(&entry.id);
        self.create_folder(&folder)?;
        if entry.description.truncation.kept_at.is_none() {
            let segments = self.cache.list(&folder)?.into_iter();
            let mut segments =
                segments.filter(|name| SegmentFileName::parse(name).is_some_and(|name| name.kind == FileKind::Log));
            segments.try_for_each(|name| self.cache.remove_file(&folder.join(name)))?;
        }
        let path = folder.join(DESCRIPTION_FILE);
        let write = || write_versioned(self.cache.fs(), &path, VERSION, &entry.description);
        self.cache.retry_on_emfile(write).context("write", &path)?;
        self.path.ancestors().take(2).try_for_each(|directory| self.cache.sync_directory(directory))
    }
}

/// Copies a range into an empty file, and syncs that file.
pub(crate) fn copy_range(from: &dyn File, position: u64, length: u64, to: &dyn File) -> io::Result<()> {
    from.copy_to(position, length, to)?;
    to.sync_data()
}
