//! Manages a data directory: finds, creates, opens and deletes the partition directories in it.
//!
//! Operators and other programs keep files there too, so a directory is touched only if its contents show that it is a
//! partition's.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use highwater_env::Host;
use highwater_env::fs::{DEFAULT_DIRECTORY_MODE, Fs};
use highwater_metadata::protocol::Truncation;
use highwater_metadata::settings::TopicSettings;
use highwater_metadata::{LogEnd, Offset, PartitionId, Timestamp, Topic, TopicId, TruncationCause};
use parking_lot::Mutex;

use crate::checkpoint::CHECKPOINT_FILES;
use crate::epoch_file::EPOCH_FILE;
use crate::error::Context;
use crate::files::{FileCache, FileKind, PartitionDir, SegmentFile, SegmentFileName};
use crate::identity::{TOPIC_FILE, TopicFile};
use crate::scrub_queue::ScrubQueue;
use crate::set_aside::{SegmentRange, SetAside};
use crate::warm_checkpoint_file::WARM_CHECKPOINT_FILE;
use crate::{FlushJob, Log, LogError, TruncatedTail};

/// The manager of the logs in one data directory. Clones share the same state.
#[derive(Clone, Debug)]
pub struct LogManager(Arc<Shared>);

#[derive(Clone, Copy, Debug)]
pub struct LogManagerOptions {
    /// How many segment files may stay open.
    pub open_files: usize,
    /// How many bytes of truncated records are kept.
    pub set_aside_bytes: u64,
}

/// A partition directory that was found on disk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogDirEntry {
    pub topic: String,
    pub index: i32,
    /// This is `None` if the directory holds only log files, and none of them has the topic id.
    pub topic_id: Option<TopicId>,
    pub path: PathBuf,
    /// The checkpointed high watermark. It goes into the report if recovery truncates the log.
    pub committed: Offset,
    /// Whether its topic file has the directory's name.
    named: bool,
    /// Whether it holds nothing but that file, as it does until its first write.
    is_blank: bool,
}

#[derive(Debug)]
struct Shared {
    path: PathBuf,
    cache: Arc<FileCache>,
    set_aside: Arc<SetAside>,
    scrub_queue: Arc<ScrubQueue>,
    /// The directories of deleted logs that have yet to be removed.
    deleted: Mutex<Vec<PathBuf>>,
}

/// A directory that is being removed is named by a random number and this suffix. No partition directory ends like
/// that.
const DELETED_SUFFIX: &str = ".deleted";
/// A name with fewer digits before the suffix was not created by a broker.
const FEWEST_DELETED_DIGITS: usize = 15;
/// More threads would only wait for the disk.
const MOST_RECOVERY_THREADS: usize = 8;

impl Default for LogManagerOptions {
    fn default() -> Self {
        Self { open_files: 128, set_aside_bytes: 1 << 30 }
    }
}

impl LogDirEntry {
    /// Describes the directory of a log that has just been created.
    pub fn of(topic: &str, log: &Log) -> Self {
        let PartitionId { topic: topic_id, index } = log.id();
        let path = log.path().to_owned();
        Self {
            topic: topic.to_owned(),
            index,
            topic_id: Some(topic_id),
            path,
            committed: Offset(0),
            named: true,
            is_blank: false,
        }
    }
}

impl LogManager {
    /// Opens a data directory. The caller must hold the directory's lock.
    pub fn new(host: Arc<Host>, path: &Path, options: LogManagerOptions) -> Result<Self, LogError> {
        let cache = Arc::new(FileCache::new(host, options.open_files));
        let is_random = |mark: &str| mark.len() >= FEWEST_DELETED_DIGITS && mark.parse::<u64>().is_ok();
        let is_deleted = |name: &String| name.strip_suffix(DELETED_SUFFIX).is_some_and(is_random);
        let deleted = cache.list(path)?.into_iter().filter(is_deleted).map(|name| path.join(name)).collect();
        Ok(Self(Arc::new(Shared {
            path: path.to_owned(),
            set_aside: Arc::new(SetAside::open(path, options.set_aside_bytes, &cache)?),
            cache,
            scrub_queue: Arc::default(),
            deleted: Mutex::new(deleted),
        })))
    }

    /// Lists the partition directories, in no particular order. Copies under another name are skipped.
    pub fn discover(&self) -> Result<Vec<LogDirEntry>, LogError> {
        let names = self.0.cache.list(&self.0.path)?;
        let mut found = self.in_parallel(names, |name| self.examine(&name).transpose())?;
        // Older topic files do not record their directory's name. A copy of one is recognized because another directory
        // has the same topic id under its confirmed topic name.
        let named = found.iter().filter(|found| found.named);
        let topics: BTreeMap<_, _> = named.map(|found| (found.topic_id, found.topic.clone())).collect();
        let is_copy = |found: &mut LogDirEntry| topics.get(&found.topic_id).is_some_and(|topic| *topic != found.topic);
        for copy in found.extract_if(.., is_copy) {
            tracing::warn!("leaving {} alone: it is a copy of another topic's log", copy.path.display());
        }
        Ok(found)
    }

    /// Opens and recovers a log, and blocks while it reads the unflushed part. Fails if the directory has no topic id.
    pub fn open(&self, found: &LogDirEntry, settings: Arc<TopicSettings>, now: Timestamp) -> Result<Log, LogError> {
        let topic_id =
            found.topic_id.ok_or_else(|| io::Error::other("it has no topic id")).context("open", &found.path)?;
        let folder = self.folder(found.path.clone(), PartitionId { topic: topic_id, index: found.index });
        if found.is_blank && found.committed == Offset(0) {
            return Ok(Log::blank(self.0.set_aside.clone(), folder, found.named, settings));
        }
        Log::recover(self.0.set_aside.clone(), folder, found.named, settings, found.committed, now)
    }

    /// [Opens](Self::open) several logs in parallel, and returns each with its directory, in no particular order. Stops
    /// at the first failure.
    pub fn open_all(
        &self,
        found: Vec<LogDirEntry>,
        settings: &Arc<TopicSettings>,
        now: Timestamp,
    ) -> Result<Vec<(LogDirEntry, Log)>, LogError> {
        self.in_parallel(found, |found| Some(self.open(&found, settings.clone(), now).map(|log| (found, log))))
    }

    /// Creates an empty log, which gets its segment files with its first write and becomes durable with its first flush.
    /// Fails if the directory exists.
    pub fn create(&self, topic: &str, id: PartitionId, settings: Arc<TopicSettings>) -> Result<Log, LogError> {
        let path = self.0.path.join(format!("{topic}-{}", id.index));
        let in_the_way = |error: io::Error| match error.kind() {
            ErrorKind::AlreadyExists => io::Error::other("something else has that name; move it elsewhere"),
            _ => error,
        };
        self.fs().create_dir(&path, DEFAULT_DIRECTORY_MODE).map_err(in_the_way).context("create", &path)?;
        let folder = self.folder(path.clone(), id);
        let identity = TopicFile::of(&folder, true);
        let written = self.0.cache.retry_on_emfile(|| identity.write(self.fs(), &path));
        written.context("write the topic id of", &path).inspect_err(|_| {
            // These calls need no file descriptor, and a lack of descriptors may be what caused the error.
            let _ = self.0.cache.remove_file(&path.join(TOPIC_FILE));
            let _ = self.fs().remove_dir(&path);
        })?;
        Ok(Log::blank(self.0.set_aside.clone(), folder, true, settings))
    }

    /// Renames a log's directory to free its name, and leaves the files to [`remove_deleted`](Self::remove_deleted).
    /// Existing slices stay readable, and every other operation on the log fails. The call may be repeated.
    pub fn delete(&self, log: &mut Log) -> Result<(), LogError> {
        log.close();
        if log.moved {
            return Ok(());
        }
        let renamed = self.discard(log.path());
        log.moved = renamed.is_ok();
        if renamed.as_ref().is_err_and(LogError::is_full) {
            // Even a rename can need disk space, so this frees some for the next attempt.
            let names = self.0.cache.list(log.path())?;
            let mut segments = names.iter().filter(|name| SegmentFileName::parse(name).is_some());
            segments.try_for_each(|name| self.0.cache.remove_file(&log.path().join(name)))?;
        }
        renamed
    }

    /// Like [`delete`](Self::delete), but for a log whose deletion the metadata does not confirm. Its directory is set
    /// aside and reported, unless it has no records. `topic` is the topic name in the directory's name.
    pub fn set_aside_log(
        &self,
        log: &mut Log,
        topic: &str,
        committed: Offset,
    ) -> Result<Option<TruncatedTail>, LogError> {
        if log.moved || log.size() == 0 {
            return self.delete(log).map(|()| None);
        }
        log.close();
        let end = log.log_end();
        let cause = TruncationCause::NotInMetadata { topic: topic.into() };
        let truncation = log.truncation(log.start(), end, committed, end.epoch.unwrap_or_default(), cause);
        let cut = self.0.set_aside.keep_directory(log.path(), &format!("{topic}-{}", log.id().index), truncation)?;
        log.moved = true;
        Ok(Some(cut))
    }

    /// Sets aside a directory that is not open as a log, because the partition `id` needs its name.
    pub fn set_aside_stray(&self, found: &LogDirEntry, id: PartitionId) -> Result<Option<TruncatedTail>, LogError> {
        let folder = self.folder(found.path.clone(), id);
        let mut from = Offset(i64::MAX);
        let mut end = None::<LogEnd>;
        for name in self.0.cache.list(&found.path)?.iter().filter_map(|name| SegmentFileName::parse(name)) {
            let file = SegmentFile::existing(&folder, name);
            let length = self.fs().metadata(&file.path()).context("read", &file.path())?.len;
            if name.kind == FileKind::Log {
                from = from.min(name.base);
                let piece_end = SegmentRange { file, name, position: 0, length }.end()?;
                end = end.into_iter().chain(piece_end).max_by_key(|end| end.offset);
            }
        }
        let Some(LogEnd { epoch, offset: to }) = end else { return self.discard(&found.path).map(|()| None) };
        let leader_epoch = epoch.unwrap_or_default();
        let cause = TruncationCause::NotInMetadata { topic: found.topic.as_str().into() };
        let truncation =
            Truncation { partition: id, from, to, epoch, leader_epoch, committed: 0, kept_at: None, cause };
        self.0.set_aside.keep_directory(&found.path, &folder.name(), truncation).map(Some)
    }

    /// Removes the files of deleted logs, including those left from before a restart. This blocks, for a long time if
    /// they are large. Directories that cannot be removed stay for the next call.
    pub fn remove_deleted(&self) -> Result<(), LogError> {
        let mut result = Ok(());
        let deleted = std::mem::take(&mut *self.0.deleted.lock());
        for path in deleted {
            if let Err(error) = self.0.cache.remove_directory(&path) {
                self.0.deleted.lock().push(path);
                result = Err(error);
            }
        }
        result
    }

    /// Removes the set-aside entries that `expired` selects by topic and time. This call blocks. Entries that cannot be
    /// removed stay for the next call.
    pub fn remove_set_aside(&self, expired: impl Fn(TopicId, Timestamp) -> bool) -> Result<(), LogError> {
        let removed = self.0.set_aside.remove(expired);
        self.0.set_aside.write_descriptions();
        removed
    }

    /// Runs the flush jobs of a clean shutdown. On Linux, many logs are flushed together with two `syncfs` calls.
    pub fn flush_all(&self, jobs: impl IntoIterator<Item = FlushJob>) -> Result<(), LogError> {
        FlushJob::run_all(jobs.into_iter().collect(), &self.0.path, &self.0.cache)
    }

    /// Returns the truncations that have not been [marked as reported](Self::mark_reported), including those from
    /// before a restart.
    pub fn unreported(&self) -> Vec<TruncatedTail> {
        self.0.set_aside.unreported()
    }

    /// Records that the controller has these reports, and blocks until that is on disk.
    pub fn mark_reported(&self, cuts: &[TruncatedTail]) {
        self.0.set_aside.mark_reported(cuts);
    }

    /// Changes [`LogManagerOptions::open_files`].
    pub fn set_open_files(&self, limit: usize) {
        self.0.cache.set_limit(limit);
    }

    /// Closes half of the open files, to free descriptors for another use. Returns false if none was open.
    pub fn release_files(&self) -> bool {
        self.0.cache.shrink()
    }

    /// Takes the queue of segments that need a scrub because a read found a problem. Each is given by its base offset.
    pub fn take_scrub_requests(&self) -> Vec<(PartitionId, Offset)> {
        self.0.scrub_queue.take()
    }

    /// Waits until the scrub queue is not empty. Only one task may wait.
    pub async fn scrub_requested(&self) {
        self.0.scrub_queue.wait().await;
    }

    fn fs(&self) -> &dyn Fs {
        self.0.cache.fs()
    }

    fn folder(&self, path: PathBuf, partition: PartitionId) -> Arc<PartitionDir> {
        let Shared { cache, scrub_queue, .. } = &*self.0;
        Arc::new(PartitionDir {
            path,
            cache: cache.clone(),
            partition,
            scrub_queue: scrub_queue.clone(),
            warm_checkpoint: Default::default(),
        })
    }

    /// Returns the partition directory that has this name, or `None` if it is something else.
    fn examine(&self, name: &str) -> Result<Option<LogDirEntry>, LogError> {
        let Some((topic, index)) = parse_directory_name(name) else { return Ok(None) };
        let path = self.0.path.join(name);
        let files = self.0.cache.list(&path);
        if files.is_err() && !self.fs().is_dir(&path) {
            return Ok(None);
        }
        let identity = match self.0.cache.retry_on_emfile(|| TopicFile::read(self.fs(), &path)) {
            Err(error) if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::IsADirectory) => {
                tracing::warn!("leaving {} alone: {error}", path.display());
                return Ok(None);
            }
            read => read.context("find the topic id of", &path)?,
        };
        let original = identity.as_ref().and_then(|identity| identity.directory.as_ref());
        if let Some(original) = original.filter(|original| *original != name) {
            tracing::warn!("leaving {} alone: it is a copy of {original:?}", path.display());
            return Ok(None);
        }
        let files = files?;
        let is_ours = identity.is_some() || files.iter().all(|name| is_log_file(name));
        Ok(is_ours.then(|| LogDirEntry {
            topic: topic.to_owned(),
            index,
            topic_id: identity.as_ref().map(|identity| identity.topic_id),
            path,
            committed: Offset(0),
            named: original.is_some(),
            is_blank: files == [TOPIC_FILE],
        }))
    }

    /// Runs `work` for each item on several threads, and returns the results in no particular order. Stops at the first
    /// failure.
    fn in_parallel<T: Send, R: Send>(
        &self,
        items: Vec<T>,
        work: impl Fn(T) -> Option<Result<R, LogError>> + Sync,
    ) -> Result<Vec<R>, LogError> {
        let threads = &self.0.cache.host.threads;
        let count = threads.cores().min(MOST_RECOVERY_THREADS).min(items.len());
        let results = Mutex::new(Vec::with_capacity(items.len()));
        let waiting = Mutex::new(items);
        threads.run_in_parallel("recovery", count, &|| {
            for result in std::iter::from_fn(|| waiting.lock().pop()).filter_map(&work) {
                if result.is_err() {
                    waiting.lock().clear();
                }
                results.lock().push(result);
            }
        });
        results.into_inner().into_iter().collect()
    }

    /// Renames a directory for later removal. This frees the name at once, and a crash cannot leave half a log under
    /// it.
    fn discard(&self, path: &Path) -> Result<(), LogError> {
        let deleted = self.0.path.join(format!("{:020}{DELETED_SUFFIX}", self.0.cache.host.random.u64()));
        match self.fs().rename(path, &deleted) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            renamed => renamed.map(|()| self.0.deleted.lock().push(deleted)).context("rename", path)?,
        }
        Ok(())
    }
}

pub(crate) fn parse_directory_name(name: &str) -> Option<(&str, i32)> {
    let (topic, digits) = name.rsplit_once('-')?;
    let index = digits.parse::<i32>().ok().filter(|index| index.to_string() == digits)?;
    Topic::check_name(topic).is_ok().then_some((topic, index))
}

fn is_log_file(name: &str) -> bool {
    let small = name.strip_suffix(".tmp").unwrap_or(name);
    SegmentFileName::parse(name).is_some()
        || [TOPIC_FILE, EPOCH_FILE, WARM_CHECKPOINT_FILE].contains(&small)
        || CHECKPOINT_FILES.contains(&small)
}
