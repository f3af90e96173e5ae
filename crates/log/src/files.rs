//! Segment files, opened on demand through a bounded cache.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, IoSlice};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use highwater_metadata::{Offset, PartitionId, directory};
use parking_lot::Mutex;
use rustix::io::Errno;

use crate::error::{Context, LogError};
use crate::suspects::Suspects;

/// Decides which files stay open. Only opening a file takes its lock: using an open one just sets a mark, which spares
/// the file when its turn to be closed comes.
#[derive(Debug)]
pub(crate) struct FileCache {
    limit: usize,
    state: Mutex<CacheState>,
}

/// A partition's directory.
#[derive(Debug)]
pub(crate) struct Folder {
    pub path: PathBuf,
    pub cache: Arc<FileCache>,
    /// Whether its flushes leave [marks](crate::outage).
    pub watched: bool,
    pub partition: PartitionId,
    pub suspects: Arc<Suspects>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Log,
    Index,
    TimeIndex,
}

/// The name of a segment file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Name {
    pub base: Offset,
    pub kind: Kind,
    /// Set in a file that is to replace another, and tells it from those of other attempts.
    pub stage: Option<u64>,
}

/// One particular file, open or not. It never comes to mean another file that takes its name.
#[derive(Debug)]
pub(crate) struct Handle {
    folder: Arc<Folder>,
    state: Mutex<HandleState>,
    /// The number of [`Lease`]s.
    leases: AtomicUsize,
}

/// Keeps a file readable after it is removed or replaced, without holding a descriptor before that.
#[derive(Debug)]
pub(crate) struct Lease(Arc<Handle>);

#[derive(Debug)]
struct CacheState {
    open: VecDeque<Weak<Handle>>,
    /// A lower limit, and when the process ran out of descriptors.
    shrunk: Option<(usize, Instant)>,
}

#[derive(Debug)]
struct HandleState {
    name: Name,
    life: Life,
    file: Option<Arc<File>>,
    used: bool,
    /// Whether it is retired, and its removal has failed.
    left_behind: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Life {
    /// Its first use creates it.
    Planned,
    Linked,
    /// Its name is no longer its own.
    Retired,
}

/// How long the cache stays small after the process ran out of descriptors.
const SHRUNK_FOR: Duration = Duration::from_secs(60);

impl FileCache {
    pub fn new(limit: usize) -> Self {
        Self { limit: limit.max(1), state: Mutex::new(CacheState { open: VecDeque::new(), shrunk: None }) }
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

    /// Runs something that opens files, making room for as long as it lacks descriptors.
    pub fn with_room<T>(&self, mut operation: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        loop {
            match operation() {
                Err(error) if is_out_of_descriptors(&error) && self.shrink() => {}
                result => return result,
            }
        }
    }

    pub fn sync_directory(&self, path: &Path) -> Result<(), LogError> {
        self.with_room(|| directory::sync_directory(path)).context("flush", path)
    }

    /// The names in a directory. Those that are not text cannot be ours.
    pub fn list(&self, path: &Path) -> Result<Vec<String>, LogError> {
        let names = || fs::read_dir(path)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>();
        let names = self.with_room(names).context("list", path)?;
        Ok(names.into_iter().filter_map(|name| name.into_string().ok()).collect())
    }

    fn admit(&self, handle: &Arc<Handle>) {
        let limit = {
            let mut state = self.state.lock();
            state.shrunk.take_if(|(_, since)| since.elapsed() > SHRUNK_FOR);
            state.open.push_back(Arc::downgrade(handle));
            state.shrunk.map_or(self.limit, |(limit, _)| limit)
        };
        self.close_down_to(limit);
    }

    /// Never holds its own lock together with a handle's, nor while it closes a file.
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
            if state.life == Life::Retired {
                continue;
            }
            if std::mem::take(&mut state.used) && chances > 0 {
                chances -= 1;
                drop(state);
                self.state.lock().open.extend(oldest);
            } else {
                state.file = None;
            }
        }
    }
}

impl Folder {
    pub fn sync(&self) -> Result<(), LogError> {
        self.cache.sync_directory(&self.path)
    }

    pub fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn path_of(&self, name: Name) -> PathBuf {
        self.path.join(name.to_string())
    }
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Log, Self::Index, Self::TimeIndex];

    pub fn extension(self) -> &'static str {
        match self {
            Self::Log => "log",
            Self::Index => "index",
            Self::TimeIndex => "timeindex",
        }
    }
}

impl Name {
    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split('.');
        let base = Offset(parts.next()?.parse().ok().filter(|&base| base >= 0)?);
        let extension = parts.next()?;
        let kind = Kind::ALL.into_iter().find(|kind| kind.extension() == extension)?;
        let stage = parts.next().and_then(|stage| u64::from_str_radix(stage, 16).ok());
        Some(Self { base, kind, stage }).filter(|name| name.to_string() == text)
    }
}

impl std::fmt::Display for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:020}.{}", self.base.0, self.kind.extension())?;
        self.stage.map_or(Ok(()), |stage| write!(f, ".{stage:016x}.staged"))
    }
}

impl Handle {
    /// A file that is created, empty, when it is first used.
    pub fn planned(folder: &Arc<Folder>, name: Name) -> Arc<Self> {
        Self::new(folder, name, Life::Planned)
    }

    pub fn existing(folder: &Arc<Folder>, name: Name) -> Arc<Self> {
        Self::new(folder, name, Life::Linked)
    }

    pub fn path(&self) -> PathBuf {
        let name = self.state.lock().name;
        self.folder.path_of(name)
    }

    pub fn folder(&self) -> &Arc<Folder> {
        &self.folder
    }

    pub fn is_retired(&self) -> bool {
        self.state.lock().life == Life::Retired
    }

    pub fn file(self: &Arc<Self>) -> Result<Arc<File>, LogError> {
        let mut opened = false;
        let file = self.folder.cache.with_room(|| {
            let mut state = self.state.lock();
            state.used = true;
            if let Some(file) = &state.file {
                return Ok(file.clone());
            }
            let file = Arc::new(self.open(&mut state)?);
            opened = true;
            Ok(state.file.insert(file).clone())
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
        operation: impl FnOnce(&File) -> io::Result<T>,
    ) -> Result<T, LogError> {
        operation(&*self.file()?).map_err(|source| self.error(action, source))
    }

    pub fn error(&self, action: &'static str, source: io::Error) -> LogError {
        LogError::new(action, &self.path(), source)
    }

    /// Makes sure that the file exists, without keeping it open.
    pub fn create(&self) -> Result<(), LogError> {
        let create = || {
            let mut state = self.state.lock();
            if state.life == Life::Planned { self.open(&mut state).map(drop) } else { Ok(()) }
        };
        self.folder.cache.with_room(create).map_err(|source| self.error("create", source))
    }

    pub fn lease(self: &Arc<Self>) -> Lease {
        self.leases.fetch_add(1, Ordering::Relaxed);
        Lease(self.clone())
    }

    pub fn is_leased(&self) -> bool {
        self.leases.load(Ordering::Acquire) > 0
    }

    /// Gives up the name, before the file is removed or another takes its place. Returns false if it had already.
    pub fn retire(self: &Arc<Self>) -> bool {
        // If it cannot be kept open, its readers get an error.
        let kept = self.is_leased().then(|| self.file().ok()).flatten();
        let mut state = self.state.lock();
        state.file = kept;
        let left_behind = std::mem::take(&mut state.left_behind);
        std::mem::replace(&mut state.life, Life::Retired) != Life::Retired || left_behind
    }

    /// After an error, the call may be repeated.
    pub fn remove(self: &Arc<Self>) -> Result<(), LogError> {
        if !self.retire() {
            return Ok(());
        }
        remove_if_present(&self.path()).inspect_err(|_| self.state.lock().left_behind = true)
    }

    /// Lets go of a file that was deleted while it was open, so that its loss shows before the next start.
    pub fn close_if_deleted(&self) {
        let open = self.state.lock().file.clone();
        if open.is_some_and(|file| file.metadata().is_ok_and(|metadata| metadata.nlink() == 0)) {
            let mut state = self.state.lock();
            if state.life == Life::Linked {
                state.file = None;
            }
        }
    }

    /// Asks for a scrub of its segment.
    pub fn suspect(&self) {
        let base = self.state.lock().name.base;
        self.folder.suspects.add(self.folder.partition, base);
    }

    /// Gives a staged file its final name.
    pub fn promote(&self) -> Result<(), LogError> {
        let mut state = self.state.lock();
        if state.name.stage.is_some() && state.life == Life::Linked {
            let (from, name) = (self.folder.path_of(state.name), Name { stage: None, ..state.name });
            fs::rename(&from, self.folder.path_of(name)).context("rename", &from)?;
            state.name = name;
        }
        Ok(())
    }

    fn new(folder: &Arc<Folder>, name: Name, life: Life) -> Arc<Self> {
        let state = Mutex::new(HandleState { name, life, file: None, used: false, left_behind: false });
        Arc::new(Self { folder: folder.clone(), state, leases: AtomicUsize::new(0) })
    }

    fn open(&self, state: &mut HandleState) -> io::Result<File> {
        if state.life == Life::Retired {
            return Err(io::Error::new(io::ErrorKind::NotFound, "the segment has been removed or replaced"));
        }
        let new = state.life == Life::Planned;
        let path = self.folder.path_of(state.name);
        // A file that somebody has deleted comes back empty, which is damage like any other.
        let file = File::options().read(true).write(true).create(true).truncate(new).open(path)?;
        state.life = Life::Linked;
        Ok(file)
    }
}

impl Lease {
    pub fn handle(&self) -> &Arc<Handle> {
        &self.0
    }
}

impl Clone for Lease {
    fn clone(&self) -> Self {
        self.0.lease()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.leases.fetch_sub(1, Ordering::Release);
    }
}

pub(crate) fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
}

pub(crate) fn remove_if_present(path: &Path) -> Result<(), LogError> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result.context("remove", path),
    }
}

/// Removes a directory with all that it holds, if it is there.
pub(crate) fn remove_directory(cache: &FileCache, path: &Path) -> Result<(), LogError> {
    match cache.with_room(|| fs::remove_dir_all(path)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result.context("remove", path),
    }
}

/// Writes all of `parts` at `position`, with one system call unless the kernel takes less.
pub(crate) fn write_parts(file: &File, mut parts: &mut [IoSlice<'_>], mut position: u64) -> io::Result<()> {
    while !parts.is_empty() {
        match rustix::io::retry_on_intr(|| rustix::io::pwritev(file, parts, position))? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            written => {
                IoSlice::advance_slices(&mut parts, written);
                position += written as u64;
            }
        }
    }
    Ok(())
}
