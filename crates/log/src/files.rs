//! Segment files, opened on demand through a bounded cache.

use std::collections::VecDeque;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use highwater_env::Host;
use highwater_env::fs::{File, Fs, OpenOptions, if_present};
use highwater_metadata::{Offset, PartitionId};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::error::{Context, LogError, is_out_of_descriptors};
use crate::scrub_queue::ScrubQueue;
use crate::warm_checkpoint_file::WarmCheckpointFile;

/// Limits the number of open files, with second-chance eviction. Only opening a file takes the cache's lock. Using an
/// open file just sets a flag, which saves the file from the next eviction.
#[derive(Debug)]
pub(crate) struct FileCache {
    pub host: Arc<Host>,
    limit: AtomicUsize,
    state: Mutex<CacheState>,
}

/// A partition's directory.
#[derive(Debug)]
pub(crate) struct PartitionDir {
    pub path: PathBuf,
    pub cache: Arc<FileCache>,
    pub partition: PartitionId,
    pub scrub_queue: Arc<ScrubQueue>,
    pub warm_checkpoint: WarmCheckpointFile,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FileKind {
    Log,
    Index,
    TimeIndex,
    AbortIndex,
}

/// The name of a segment file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SegmentFileName {
    pub base: Offset,
    pub kind: FileKind,
    /// A random id in the name of a staged file, which is one that will replace another. It keeps the files of
    /// different attempts apart.
    pub stage: Option<u64>,
}

/// One segment or index file, open or not. The value never refers to another file that later takes the same name.
#[derive(Debug)]
pub(crate) struct SegmentFile {
    folder: Arc<PartitionDir>,
    /// This is held while the file is opened, renamed or retired. It comes before `state`, which is never held during
    /// I/O.
    naming: Mutex<()>,
    state: Mutex<SegmentFileInner>,
    /// The number of [`FileLease`]s.
    leases: AtomicUsize,
}

/// Keeps a file readable after it is removed or replaced. Until then, a lease holds no file descriptor.
#[derive(Debug)]
pub(crate) struct FileLease(Arc<SegmentFile>);

#[derive(Debug)]
struct CacheState {
    open: VecDeque<Weak<SegmentFile>>,
    /// The reduced limit after the process ran out of file descriptors, and the time when that happened.
    shrunk: Option<(usize, Instant)>,
}

#[derive(Debug)]
struct SegmentFileInner {
    name: SegmentFileName,
    file_state: FileState,
    file: Option<Arc<dyn File>>,
    used: bool,
    /// Whether the file is retired but could not be removed.
    left_behind: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum FileState {
    /// The file does not exist yet, and is created on first use.
    Planned,
    Linked,
    /// The file has been removed or replaced, so its name may belong to another file.
    Retired,
}

/// How long the cache stays small after the process ran out of descriptors.
const SHRUNK_FOR: Duration = Duration::from_secs(60);

impl FileCache {
    pub fn new(host: Arc<Host>, limit: usize) -> Self {
        let state = Mutex::new(CacheState { open: VecDeque::new(), shrunk: None });
        Self { host, limit: AtomicUsize::new(limit.max(1)), state }
    }

    /// Changes the limit. Files beyond it are closed when the next is opened.
    pub fn set_limit(&self, limit: usize) {
        self.limit.store(limit.max(1), Ordering::Relaxed);
    }

    pub fn fs(&self) -> &dyn Fs {
        &*self.host.fs
    }

    /// Closes half of the files. Returns false if there were none.
    pub fn shrink(&self) -> bool {
        let open = {
            let mut state = self.state.lock();
            let open = state.open.len();
            state.shrunk = Some(((open / 2).max(1), Instant::now()));
            open
        };
        self.close_down_to(open / 2);
        open > 0
    }

    /// Runs an operation that opens files. While it fails for lack of file descriptors, this closes cached files and
    /// retries.
    pub fn retry_on_emfile<T>(&self, mut operation: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        loop {
            match operation() {
                Err(error) if is_out_of_descriptors(&error) && self.shrink() => {}
                result => return result,
            }
        }
    }

    pub fn sync_directory(&self, path: &Path) -> Result<(), LogError> {
        self.retry_on_emfile(|| self.fs().sync_directory(path)).context("flush", path)
    }

    /// Lists the names in a directory. Names that are not UTF-8 are skipped, because no log file has one.
    pub fn list(&self, path: &Path) -> Result<Vec<String>, LogError> {
        let entries = self.retry_on_emfile(|| self.fs().read_dir(path)).context("list", path)?;
        Ok(entries.into_iter().filter_map(|entry| entry.name.into_string().ok()).collect())
    }

    /// Removes a file, if it exists.
    pub fn remove_file(&self, path: &Path) -> Result<(), LogError> {
        if_present(self.fs().remove_file(path)).map(drop).context("remove", path)
    }

    /// Removes a directory and its contents, if it exists.
    pub fn remove_directory(&self, path: &Path) -> Result<(), LogError> {
        if_present(self.retry_on_emfile(|| self.fs().remove_dir_all(path))).map(drop).context("remove", path)
    }

    fn admit(&self, handle: &Arc<SegmentFile>) {
        let limit = {
            let mut state = self.state.lock();
            state.shrunk.take_if(|(_, since)| since.elapsed() > SHRUNK_FOR);
            state.open.push_back(Arc::downgrade(handle));
            state.shrunk.map_or(self.limit.load(Ordering::Relaxed), |(limit, _)| limit)
        };
        self.close_down_to(limit);
    }

    /// Closes files until at most `limit` are open. The cache's lock is never held together with a file's lock, or
    /// while a file is closed.
    fn close_down_to(&self, limit: usize) {
        let mut chances = limit;
        loop {
            let oldest = {
                let mut state = self.state.lock();
                if state.open.len() <= limit {
                    return;
                }
                state.open.pop_front()
            };
            let Some(handle) = oldest.as_ref().and_then(Weak::upgrade) else { continue };
            let mut state = handle.state.lock();
            if state.file_state == FileState::Retired {
                continue;
            }
            if std::mem::take(&mut state.used) && chances > 0 {
                chances -= 1;
                drop(state);
                self.state.lock().open.extend(oldest);
            } else {
                let file = state.file.take();
                drop(state);
                drop(file);
            }
        }
    }
}

impl PartitionDir {
    pub fn fs(&self) -> &dyn Fs {
        self.cache.fs()
    }

    /// Returns an id for the names of staged files.
    pub fn new_stage(&self) -> u64 {
        self.cache.host.random.u64()
    }

    pub fn sync(&self) -> Result<(), LogError> {
        self.cache.sync_directory(&self.path)
    }

    pub fn remove_warm_checkpoint(&self) -> Result<(), LogError> {
        self.warm_checkpoint.remove(self.fs(), &self.path).context("remove the warm checkpoint of", &self.path)
    }

    /// Makes the next recovery read all that is not flushed, because the kernel may have dropped some of it.
    pub fn distrust_page_cache(&self) {
        self.warm_checkpoint.close();
        // A disk that refuses even this has to be mounted again, which voids the file too.
        let _ = self.remove_warm_checkpoint();
    }

    pub fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn path_of(&self, name: SegmentFileName) -> PathBuf {
        self.path.join(name.to_string())
    }
}

impl FileKind {
    pub const ALL: [Self; 4] = [Self::Log, Self::Index, Self::TimeIndex, Self::AbortIndex];

    pub fn extension(self) -> &'static str {
        match self {
            Self::Log => "log",
            Self::Index => "index",
            Self::TimeIndex => "timeindex",
            Self::AbortIndex => "abortindex",
        }
    }
}

impl SegmentFileName {
    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split('.');
        let base = Offset(parts.next()?.parse().ok().filter(|&base| base >= 0)?);
        let extension = parts.next()?;
        let kind = FileKind::ALL.into_iter().find(|kind| kind.extension() == extension)?;
        let stage = parts.next().and_then(|stage| u64::from_str_radix(stage, 16).ok());
        Some(Self { base, kind, stage }).filter(|name| name.to_string() == text)
    }
}

impl std::fmt::Display for SegmentFileName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:020}.{}", self.base.0, self.kind.extension())?;
        self.stage.map_or(Ok(()), |stage| write!(f, ".{stage:016x}.staged"))
    }
}

impl SegmentFile {
    /// Returns a file that is created empty on first use.
    pub fn planned(folder: &Arc<PartitionDir>, name: SegmentFileName) -> Arc<Self> {
        Self::new(folder, name, FileState::Planned)
    }

    pub fn existing(folder: &Arc<PartitionDir>, name: SegmentFileName) -> Arc<Self> {
        Self::new(folder, name, FileState::Linked)
    }

    pub fn path(&self) -> PathBuf {
        let name = self.state.lock().name;
        self.folder.path_of(name)
    }

    pub fn folder(&self) -> &Arc<PartitionDir> {
        &self.folder
    }

    /// Returns whether the file has been created, and not removed.
    pub fn exists(&self) -> bool {
        self.state.lock().file_state == FileState::Linked
    }

    pub fn is_retired(&self) -> bool {
        self.state.lock().file_state == FileState::Retired
    }

    pub fn file_if_open(&self) -> Option<Arc<dyn File>> {
        let mut state = self.state.lock();
        state.used = true;
        state.file.clone()
    }

    pub fn file(self: &Arc<Self>) -> Result<Arc<dyn File>, LogError> {
        if let Some(file) = self.file_if_open() {
            return Ok(file);
        }
        let mut opened = false;
        let file = self.folder.cache.retry_on_emfile(|| {
            let _naming = self.naming.lock();
            if let Some(file) = self.file_if_open() {
                return Ok(file);
            }
            let file = self.open()?;
            opened = true;
            Ok(self.state.lock().file.insert(file).clone())
        });
        if opened {
            self.folder.cache.admit(self);
        }
        file.map_err(|source| self.error("open", source))
    }

    /// Runs an operation on the open file.
    pub fn with<T>(
        self: &Arc<Self>,
        action: &'static str,
        operation: impl FnOnce(&dyn File) -> io::Result<T>,
    ) -> Result<T, LogError> {
        operation(&*self.file()?).map_err(|source| self.error(action, source))
    }

    pub fn error(&self, action: &'static str, source: io::Error) -> LogError {
        LogError::new(action, &self.path(), source)
    }

    /// Makes sure that the file exists, without keeping it open.
    pub fn create(&self) -> Result<(), LogError> {
        let create = || {
            let _naming = self.naming.lock();
            let is_planned = self.state.lock().file_state == FileState::Planned;
            if is_planned { self.open().map(drop) } else { Ok(()) }
        };
        self.folder.cache.retry_on_emfile(create).map_err(|source| self.error("create", source))
    }

    pub fn lease(self: &Arc<Self>) -> FileLease {
        self.leases.fetch_add(1, Ordering::Relaxed);
        FileLease(self.clone())
    }

    pub fn is_leased(&self) -> bool {
        self.leases.load(Ordering::Acquire) > 0
    }

    /// Marks the file as retired, before it is removed or replaced. Returns false if it was already retired.
    pub fn retire(self: &Arc<Self>) -> bool {
        // Lease holders need the file kept open. If that fails, their reads get an error.
        let kept = self.is_leased().then(|| self.file().ok()).flatten();
        let _naming = self.naming.lock();
        let mut state = self.state.lock();
        let before = std::mem::replace(&mut state.file, kept);
        let left_behind = std::mem::take(&mut state.left_behind);
        let was_retired = std::mem::replace(&mut state.file_state, FileState::Retired) == FileState::Retired;
        drop(state);
        drop(before);
        !was_retired || left_behind
    }

    /// Like [`retire`](Self::retire), but never waits for the disk. A lease keeps the file readable only if it is open.
    pub fn retire_at_once(&self) {
        self.state.lock().file_state = FileState::Retired;
    }

    /// Retires and removes the file. After an error, the call may be repeated.
    pub fn remove(self: &Arc<Self>) -> Result<(), LogError> {
        if !self.retire() {
            return Ok(());
        }
        self.folder.cache.remove_file(&self.path()).inspect_err(|_| self.state.lock().left_behind = true)
    }

    /// Closes the file if it was deleted while open, so that the loss is noticed before the next restart.
    pub fn close_if_deleted(&self) {
        let open = self.state.lock().file.clone();
        if open.is_some_and(|file| file.metadata().is_ok_and(|metadata| metadata.links == 0)) {
            let mut state = self.state.lock();
            if state.file_state == FileState::Linked {
                state.file = None;
            }
        }
    }

    /// Requests a scrub of the segment that this file belongs to.
    pub fn request_scrub(&self) {
        let base = self.state.lock().name.base;
        self.folder.scrub_queue.add(self.folder.partition, base);
    }

    /// Gives a staged file its final name.
    pub fn promote(&self) -> Result<(), LogError> {
        let _naming = self.naming.lock();
        let (staged, file_state) = self.name_and_state();
        let name = SegmentFileName { stage: None, ..staged };
        match file_state {
            FileState::Linked if staged.stage.is_some() => {
                let from = self.folder.path_of(staged);
                self.folder.fs().rename(&from, &self.folder.path_of(name)).context("rename", &from)?;
            }
            FileState::Planned => {}
            _ => return Ok(()),
        }
        self.state.lock().name = name;
        Ok(())
    }

    fn new(folder: &Arc<PartitionDir>, name: SegmentFileName, file_state: FileState) -> Arc<Self> {
        let state = Mutex::new(SegmentFileInner { name, file_state, file: None, used: false, left_behind: false });
        Arc::new(Self { folder: folder.clone(), naming: Mutex::new(()), state, leases: AtomicUsize::new(0) })
    }

    fn name_and_state(&self) -> (SegmentFileName, FileState) {
        let state = self.state.lock();
        (state.name, state.file_state)
    }

    /// The caller holds `naming`.
    fn open(&self) -> io::Result<Arc<dyn File>> {
        let retired = || io::Error::new(io::ErrorKind::NotFound, "the segment has been removed or replaced");
        let (name, file_state) = self.name_and_state();
        if file_state == FileState::Retired {
            return Err(retired());
        }
        // A file that was deleted from outside is recreated empty, and is then detected as damaged.
        let options = OpenOptions { read: true, truncate: file_state == FileState::Planned, ..OpenOptions::CREATE };
        let file = self.folder.fs().open(&self.folder.path_of(name), options)?;
        let mut state = self.state.lock();
        if state.file_state == FileState::Retired {
            return Err(retired());
        }
        state.file_state = FileState::Linked;
        Ok(file)
    }
}

impl FileLease {
    pub fn handle(&self) -> &Arc<SegmentFile> {
        &self.0
    }
}

impl Clone for FileLease {
    fn clone(&self) -> Self {
        self.0.lease()
    }
}

impl Drop for FileLease {
    fn drop(&mut self) {
        self.0.leases.fetch_sub(1, Ordering::Release);
    }
}
