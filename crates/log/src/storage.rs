//! A data directory: finds, creates, opens and deletes the partition directories in it.
//!
//! Other programs and people keep things there too, so a directory is touched only if its contents show that it is a
//! partition's.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, panic, thread};

use highwater_metadata::protocol::Truncation;
use highwater_metadata::settings::TopicSettings;
use highwater_metadata::{LogEnd, Offset, PartitionId, Timestamp, Topic, TopicId, TruncationCause};
use parking_lot::Mutex;

use crate::checkpoint::CHECKPOINT_FILES;
use crate::epoch_file::EPOCH_FILE;
use crate::error::Context;
use crate::files::{FileCache, Folder, Handle, Kind, Name, remove_directory, remove_if_present};
use crate::identity::{Identity, TOPIC_FILE};
use crate::set_aside::{Piece, SetAside};
use crate::suspects::Suspects;
use crate::{Cut, FlushJob, Log, LogError, outage};

/// What the logs of one data directory share. Clones are handles to the same one.
#[derive(Clone, Debug)]
pub struct Storage(Arc<Shared>);

#[derive(Clone, Copy, Debug)]
pub struct StorageOptions {
    /// How many segment files may stay open.
    pub open_files: usize,
    /// How many bytes of truncated records are kept.
    pub set_aside_bytes: u64,
}

/// A partition's directory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Found {
    pub topic: String,
    pub index: i32,
    /// `None` if the directory holds only files that a log has, and none of them tells the id.
    pub topic_id: Option<TopicId>,
    pub path: PathBuf,
    /// The offset below which its records are known to be committed, for the report of what recovery cuts.
    pub committed: Offset,
    /// Whether its topic file has the directory's name.
    named: bool,
}

#[derive(Debug)]
struct Shared {
    path: PathBuf,
    cache: Arc<FileCache>,
    set_aside: SetAside,
    suspects: Arc<Suspects>,
    /// The directories of deleted logs that have yet to be removed.
    deleted: Mutex<Vec<PathBuf>>,
    watched: bool,
}

/// Ends the name of a directory that is being removed, after a random number. A partition's ends in a number.
const DELETED_SUFFIX: &str = ".deleted";
/// A shorter number before that suffix is somebody else's.
const FEWEST_DELETED_DIGITS: usize = 15;
/// More would only wait for the disk.
const MOST_RECOVERY_THREADS: usize = 8;

impl Default for StorageOptions {
    fn default() -> Self {
        Self { open_files: 128, set_aside_bytes: 1 << 30 }
    }
}

impl Storage {
    /// The caller holds the directory's lock.
    pub fn new(path: &Path, options: StorageOptions) -> Result<Self, LogError> {
        let cache = Arc::new(FileCache::new(options.open_files));
        let is_random = |mark: &str| mark.len() >= FEWEST_DELETED_DIGITS && mark.parse::<u64>().is_ok();
        let is_deleted = |name: &String| name.strip_suffix(DELETED_SUFFIX).is_some_and(is_random);
        let deleted = cache.list(path)?.into_iter().filter(is_deleted).map(|name| path.join(name)).collect();
        Ok(Self(Arc::new(Shared {
            path: path.to_owned(),
            set_aside: SetAside::open(path, options.set_aside_bytes, &cache)?,
            cache,
            suspects: Arc::default(),
            deleted: Mutex::new(deleted),
            watched: outage::is_watched(path),
        })))
    }

    /// The partition directories, in no particular order. A copy of one under another name is left out.
    pub fn discover(&self) -> Result<Vec<Found>, LogError> {
        let mut found = Vec::new();
        for name in self.0.cache.list(&self.0.path)? {
            let path = self.0.path.join(&name);
            let Some((topic, index)) = parse_directory_name(&name).filter(|_| path.is_dir()) else { continue };
            let identity = match self.0.cache.with_room(|| Identity::read(&path)) {
                Err(error) if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::IsADirectory) => {
                    tracing::warn!("leaving {} alone: {error}", path.display());
                    continue;
                }
                read => read.context("find the topic id of", &path)?,
            };
            let original = identity.as_ref().and_then(|identity| identity.directory.as_ref());
            if let Some(original) = original.filter(|original| **original != name) {
                tracing::warn!("leaving {} alone: it is a copy of {original:?}", path.display());
            } else if identity.is_some() || self.0.cache.list(&path)?.iter().all(|name| is_log_file(name)) {
                let (named, topic_id) = (original.is_some(), identity.map(|identity| identity.topic_id));
                found.push(Found { topic: topic.to_owned(), index, topic_id, path, committed: Offset(0), named });
            }
        }
        // A copy that was made before topic files named their directory shows by its original's topic name.
        let named = found.iter().filter(|found| found.named);
        let topics: BTreeMap<_, _> = named.map(|found| (found.topic_id, found.topic.clone())).collect();
        let is_copy = |found: &mut Found| topics.get(&found.topic_id).is_some_and(|topic| *topic != found.topic);
        for copy in found.extract_if(.., is_copy) {
            tracing::warn!("leaving {} alone: it is a copy of another topic's log", copy.path.display());
        }
        Ok(found)
    }

    /// Recovers a log. Blocks while it reads whatever had not been flushed. It fails without a topic id.
    pub fn open(&self, found: &Found, settings: Arc<TopicSettings>, now: Timestamp) -> Result<Log, LogError> {
        let topic_id =
            found.topic_id.ok_or_else(|| io::Error::other("it has no topic id")).context("open", &found.path)?;
        let folder = self.folder(found.path.clone(), PartitionId { topic: topic_id, index: found.index });
        let identity = Identity { topic_id, directory: found.named.then(|| folder.name()) };
        Log::recover(self.clone(), folder, identity, settings, found.committed, now)
    }

    /// [Opens](Self::open) several logs at a time, and returns each with its directory, in no particular order. The
    /// first failure ends it.
    pub fn open_all(
        &self,
        found: Vec<Found>,
        settings: &Arc<TopicSettings>,
        now: Timestamp,
    ) -> Result<Vec<(Found, Log)>, LogError> {
        let threads =
            thread::available_parallelism().map_or(1, NonZero::get).min(MOST_RECOVERY_THREADS).min(found.len());
        let unopened = Mutex::new(found);
        let work = || {
            let open = |found| self.open(&found, settings.clone(), now).map(|log| (found, log));
            let opened: Result<Vec<_>, _> = std::iter::from_fn(|| unopened.lock().pop()).map(open).collect();
            opened.inspect_err(|_| unopened.lock().clear())
        };
        thread::scope(|scope| {
            // This thread works too, so a process that may start no more of them is only slower.
            let helpers: Vec<_> = (1..threads)
                .filter_map(|_| thread::Builder::new().name("recovery".into()).spawn_scoped(scope, work).ok())
                .collect();
            let mut logs = work()?;
            for helper in helpers {
                logs.extend(helper.join().unwrap_or_else(|panic| panic::resume_unwind(panic))?);
            }
            Ok(logs)
        })
    }

    /// Creates an empty log, which its first flush makes durable. It fails if the directory exists.
    pub fn create(&self, topic: &str, id: PartitionId, settings: Arc<TopicSettings>) -> Result<Log, LogError> {
        let path = self.0.path.join(format!("{topic}-{}", id.index));
        let in_the_way = |error: io::Error| match error.kind() {
            ErrorKind::AlreadyExists => io::Error::other("something else has that name; move it elsewhere"),
            _ => error,
        };
        fs::create_dir(&path).map_err(in_the_way).context("create", &path)?;
        let folder = self.folder(path.clone(), id);
        let identity = Identity { topic_id: id.topic, directory: Some(folder.name()) };
        Log::create(self.clone(), folder, identity, settings).inspect_err(|_| {
            // These calls need no descriptor, which may be what is lacking.
            let first_segment = Name { base: Offset(0), kind: Kind::Log, stage: None };
            let _ = remove_if_present(&path.join(first_segment.to_string()));
            let _ = remove_if_present(&path.join(TOPIC_FILE));
            let _ = fs::remove_dir(&path);
        })
    }

    /// Frees the name of a log's directory, and leaves its files to [`remove_deleted`](Self::remove_deleted). Slices
    /// stay readable, and everything else on the log fails. The call may be repeated.
    pub fn delete(&self, log: &mut Log) -> Result<(), LogError> {
        log.close();
        if log.moved {
            return Ok(());
        }
        let renamed = self.discard(log.path());
        log.moved = renamed.is_ok();
        if renamed.as_ref().is_err_and(LogError::is_full) {
            // Even a new name can take room, so this makes some for the next attempt.
            let names = self.0.cache.list(log.path())?;
            let mut segments = names.iter().filter(|name| Name::parse(name).is_some());
            segments.try_for_each(|name| remove_if_present(&log.path().join(name)))?;
        }
        renamed
    }

    /// Like [`delete`](Self::delete), for a log of which nothing shows that it may be destroyed: its directory is set
    /// aside and reported, unless it has no records. `topic` is the name that the directory gives its topic.
    pub fn set_aside_log(&self, log: &mut Log, topic: &str, committed: Offset) -> Result<Option<Cut>, LogError> {
        if log.moved || log.size() == 0 {
            return self.delete(log).map(|()| None);
        }
        log.close();
        let (end, cause) = (log.log_end(), TruncationCause::NotInMetadata { topic: topic.into() });
        let truncation = log.truncation(log.start(), end, committed, end.epoch.unwrap_or_default(), cause);
        let cut = self.0.set_aside.keep_directory(log.path(), &format!("{topic}-{}", log.id().index), truncation)?;
        log.moved = true;
        Ok(Some(cut))
    }

    /// The same for a directory that is not open as a log, and whose name the partition `id` needs.
    pub fn set_aside_stray(&self, found: &Found, id: PartitionId) -> Result<Option<Cut>, LogError> {
        let folder = self.folder(found.path.clone(), id);
        let (mut from, mut end) = (Offset(i64::MAX), None::<LogEnd>);
        for name in self.0.cache.list(&found.path)?.iter().filter_map(|name| Name::parse(name)) {
            let file = Handle::existing(&folder, name);
            let length = fs::metadata(file.path()).context("read", &file.path())?.len();
            if name.kind == Kind::Log {
                from = from.min(name.base);
                let piece_end = Piece { file, name, position: 0, length }.end()?;
                end = end.into_iter().chain(piece_end).max_by_key(|end| end.offset);
            }
        }
        let Some(LogEnd { epoch, offset: to }) = end else { return self.discard(&found.path).map(|()| None) };
        let (leader_epoch, cause) =
            (epoch.unwrap_or_default(), TruncationCause::NotInMetadata { topic: found.topic.as_str().into() });
        let truncation =
            Truncation { partition: id, from, to, epoch, leader_epoch, committed: 0, kept_at: None, cause };
        self.0.set_aside.keep_directory(&found.path, &folder.name(), truncation).map(Some)
    }

    /// Removes the files of deleted logs, also those that an earlier run did not get to. It blocks, and for long if
    /// they are large. What cannot be removed stays for the next call.
    pub fn remove_deleted(&self) -> Result<(), LogError> {
        let mut result = Ok(());
        let deleted = std::mem::take(&mut *self.0.deleted.lock());
        for path in deleted {
            if let Err(error) = remove_directory(&self.0.cache, &path) {
                self.0.deleted.lock().push(path);
                result = Err(error);
            }
        }
        result
    }

    /// Removes what was set aside, if `expired` says so of its topic and the time when that was. It blocks. What cannot
    /// be removed stays for the next call.
    pub fn remove_set_aside(&self, expired: impl Fn(TopicId, Timestamp) -> bool) -> Result<(), LogError> {
        let removed = self.0.set_aside.remove(expired);
        self.0.set_aside.write_descriptions();
        removed
    }

    /// Runs the jobs of a clean stop. Where the system can, it flushes many logs in two passes over the file system.
    pub fn flush_all(&self, jobs: impl IntoIterator<Item = FlushJob>) -> Result<(), LogError> {
        FlushJob::run_all(jobs.into_iter().collect(), &self.0.path, &self.0.cache)
    }

    /// The truncations that have not been [marked as reported](Self::mark_reported), also those of earlier runs.
    pub fn unreported(&self) -> Vec<Cut> {
        self.0.set_aside.unreported()
    }

    /// Blocks for a flush.
    pub fn mark_reported(&self, cuts: &[Cut]) {
        self.0.set_aside.mark_reported(cuts);
    }

    /// Closes half of the open files, for when something else lacks descriptors. Returns false if there were none.
    pub fn release_files(&self) -> bool {
        self.0.cache.shrink()
    }

    /// The segments, by base offset, in which something wrong was met since this was last asked. They need a scrub.
    pub fn take_suspects(&self) -> Vec<(PartitionId, Offset)> {
        self.0.suspects.take()
    }

    /// Waits until there are suspects to take. Only one task may wait.
    pub async fn suspected(&self) {
        self.0.suspects.wait().await;
    }

    pub(crate) fn set_aside(&self) -> &SetAside {
        &self.0.set_aside
    }

    fn folder(&self, path: PathBuf, partition: PartitionId) -> Arc<Folder> {
        let Shared { cache, suspects, watched, .. } = &*self.0;
        Arc::new(Folder { path, cache: cache.clone(), watched: *watched, partition, suspects: suspects.clone() })
    }

    /// The rename frees the name at once, and a crash cannot leave half a log under it.
    fn discard(&self, path: &Path) -> Result<(), LogError> {
        let deleted = self.0.path.join(format!("{:020}{DELETED_SUFFIX}", fastrand::u64(..)));
        match fs::rename(path, &deleted) {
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
    Name::parse(name).is_some() || [TOPIC_FILE, EPOCH_FILE].contains(&small) || CHECKPOINT_FILES.contains(&small)
}
