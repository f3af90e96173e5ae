//! A data directory: finds, creates, opens and deletes the partition directories in it.

use std::collections::BTreeSet;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::{fs, panic, thread};

use highwater_metadata::settings::TopicSettings;
use highwater_metadata::{Offset, PartitionId, Timestamp, TopicId};
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};

use crate::checkpoint::{read_topic_id, write_topic_id};
use crate::error::Context;
use crate::files::{FileCache, Folder};
use crate::set_aside::SetAside;
use crate::{Cut, FlushJob, Log, LogError, outage};

/// What the logs of one data directory share. Clones are handles to the same one.
#[derive(Clone, Debug)]
pub struct Storage(Arc<Shared>);

#[derive(Clone, Copy, Debug)]
pub struct StorageOptions {
    /// How many segment files may stay open. The default is half of the process's limit.
    pub open_files: usize,
    /// How many bytes of truncated records are kept.
    pub set_aside_bytes: u64,
}

/// A partition's directory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Found {
    pub topic: String,
    pub index: i32,
    /// `None` if a power cut came before the directory's first flush. Nothing in it was durable then.
    pub topic_id: Option<TopicId>,
    pub path: PathBuf,
}

/// The files of a deleted log. Dropping this removes them, which blocks, and for long if they are large.
#[derive(Debug)]
pub struct Remains {
    path: PathBuf,
    cache: Arc<FileCache>,
}

#[derive(Debug)]
struct Shared {
    path: PathBuf,
    cache: Arc<FileCache>,
    set_aside: SetAside,
    suspects: Mutex<Suspects>,
    watched: bool,
}

#[derive(Debug, Default)]
struct Suspects {
    segments: BTreeSet<(PartitionId, Offset)>,
    waiter: Option<Waker>,
}

/// Ends the name of a directory that is being removed. A partition's ends in a number.
const DELETED_SUFFIX: &str = ".deleted";
/// More would only wait for the disk.
const MOST_RECOVERY_THREADS: usize = 8;

impl Default for StorageOptions {
    fn default() -> Self {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Self { open_files: (descriptors / 2).min(1 << 16) as usize, set_aside_bytes: 1 << 30 }
    }
}

impl Storage {
    /// Finishes the deletions that a crash interrupted. The caller holds the directory's lock.
    pub fn new(path: &Path, options: StorageOptions) -> Result<Self, LogError> {
        let cache = Arc::new(FileCache::new(options.open_files));
        let is_deleted =
            |name: &String| name.strip_suffix(DELETED_SUFFIX).is_some_and(|mark| mark.parse::<u64>().is_ok());
        for doomed in cache.list(path)?.into_iter().filter(is_deleted).map(|name| path.join(name)) {
            fs::remove_dir_all(&doomed).context("remove", &doomed)?;
        }
        let set_aside = SetAside::open(path, options.set_aside_bytes, &cache)?;
        let watched = outage::is_watched(path);
        Ok(Self(Arc::new(Shared { path: path.to_owned(), cache, set_aside, suspects: Mutex::default(), watched })))
    }

    /// The partition directories, in no particular order.
    pub fn discover(&self) -> Result<Vec<Found>, LogError> {
        let mut found = Vec::new();
        for name in self.0.cache.list(&self.0.path)? {
            let path = self.0.path.join(&name);
            if let Some((topic, index)) = parse_directory_name(&name).filter(|_| path.is_dir()) {
                let topic_id =
                    self.0.cache.with_room(|| read_topic_id(&path)).context("find the topic id of", &path)?;
                found.push(Found { topic: topic.to_owned(), index, topic_id, path });
            }
        }
        Ok(found)
    }

    /// Recovers a log. Blocks while it reads whatever had not been flushed. It fails without a topic id.
    pub fn open(&self, found: &Found, settings: Arc<TopicSettings>, now: Timestamp) -> Result<Log, LogError> {
        let topic = found.topic_id.ok_or_else(|| std::io::Error::other("it has no topic id"));
        let id = PartitionId { topic: topic.context("open", &found.path)?, index: found.index };
        Log::recover(self.clone(), self.folder(found.path.clone()), id, settings, now)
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
        fs::create_dir(&path).context("create", &path)?;
        let written =
            self.0.cache.with_room(|| write_topic_id(&path, id.topic)).context("write the topic id of", &path);
        written.and_then(|()| Log::create(self.clone(), self.folder(path.clone()), id, settings)).inspect_err(|_| {
            // If this fails too, the next start finds a stray.
            let _ = fs::remove_dir_all(&path);
        })
    }

    /// Frees the name of a log's directory, unless that was done before. Slices stay readable, and everything else on
    /// the log fails.
    pub fn delete(&self, log: &mut Log) -> Result<Option<Remains>, LogError> {
        log.close().then(|| self.discard(log.path())).transpose()
    }

    /// Frees the name of a directory that is not open as a log.
    pub fn delete_stray(&self, found: &Found) -> Result<Remains, LogError> {
        self.discard(&found.path)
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
    pub fn mark_reported(&self, cut: &Cut) -> Result<(), LogError> {
        self.0.set_aside.mark_reported(cut)
    }

    /// Closes half of the open files, for when something else lacks descriptors. Returns false if there were none.
    pub fn release_files(&self) -> bool {
        self.0.cache.shrink()
    }

    /// The segments, by base offset, in which something wrong was met since this was last asked. They need a scrub.
    pub fn take_suspects(&self) -> Vec<(PartitionId, Offset)> {
        std::mem::take(&mut self.0.suspects.lock().segments).into_iter().collect()
    }

    /// Waits until there are suspects to take. Only one task may wait.
    pub async fn suspected(&self) {
        std::future::poll_fn(|task| {
            let mut suspects = self.0.suspects.lock();
            suspects.waiter = suspects.segments.is_empty().then(|| task.waker().clone());
            if suspects.waiter.is_some() { Poll::Pending } else { Poll::Ready(()) }
        })
        .await;
    }

    pub(crate) fn suspect(&self, partition: PartitionId, base: Offset) {
        let mut suspects = self.0.suspects.lock();
        suspects.segments.insert((partition, base));
        suspects.waiter.take().into_iter().for_each(Waker::wake);
    }

    pub(crate) fn set_aside(&self) -> &SetAside {
        &self.0.set_aside
    }

    fn folder(&self, path: PathBuf) -> Arc<Folder> {
        Arc::new(Folder { path, cache: self.0.cache.clone(), watched: self.0.watched })
    }

    /// The rename frees the name at once, and a crash cannot leave half a log under it.
    fn discard(&self, path: &Path) -> Result<Remains, LogError> {
        let doomed = self.0.path.join(format!("{}{DELETED_SUFFIX}", fastrand::u64(..)));
        fs::rename(path, &doomed).context("rename", path)?;
        Ok(Remains { path: doomed, cache: self.0.cache.clone() })
    }
}

impl Drop for Remains {
    fn drop(&mut self) {
        if let Err(error) = self.cache.with_room(|| fs::remove_dir_all(&self.path)) {
            tracing::warn!("cannot remove {}, so the next start will try again: {error}", self.path.display());
        }
    }
}

pub(crate) fn parse_directory_name(name: &str) -> Option<(&str, i32)> {
    let (topic, digits) = name.rsplit_once('-')?;
    let index = digits.parse::<i32>().ok().filter(|index| index.to_string() == digits)?;
    let legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    (!topic.is_empty() && topic.bytes().all(legal)).then_some((topic, index))
}
