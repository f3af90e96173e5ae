//! Real files for unit tests, on which the next read or write can be made to hang.

use std::io::{self, ErrorKind, IoSlice};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use highwater_env::fs::{DirEntry, DiskSpace, File, Fs, Metadata, OpenOptions};
use parking_lot::{Condvar, Mutex};

use super::testing::until;

#[derive(Debug, Default)]
pub struct Obstacle {
    state: Mutex<State>,
    released: Condvar,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum State {
    #[default]
    Open,
    Armed,
    Holding,
    Released(Option<ErrorKind>),
}

pub struct ObstructedFs {
    pub inner: Arc<dyn Fs>,
    pub obstacle: Arc<Obstacle>,
}

#[derive(Debug)]
struct ObstructedFile {
    inner: Arc<dyn File>,
    obstacle: Arc<Obstacle>,
}

impl Obstacle {
    /// Makes the next read or write hang, and only that one.
    pub fn hang(&self) {
        *self.state.lock() = State::Armed;
    }

    pub fn await_caller(&self) {
        until(|| *self.state.lock() == State::Holding);
    }

    /// Lets the call go on, or fail.
    pub fn release(&self, failure: Option<ErrorKind>) {
        self.await_caller();
        *self.state.lock() = State::Released(failure);
        self.released.notify_all();
    }

    fn pass(&self) -> io::Result<()> {
        let mut state = self.state.lock();
        if *state != State::Armed {
            return Ok(());
        }
        *state = State::Holding;
        self.released.wait_while(&mut state, |state| *state == State::Holding);
        if let State::Released(Some(failure)) = *state { Err(failure.into()) } else { Ok(()) }
    }
}

impl Fs for ObstructedFs {
    fn open(&self, path: &Path, options: OpenOptions) -> io::Result<Arc<dyn File>> {
        Ok(Arc::new(ObstructedFile { inner: self.inner.open(path, options)?, obstacle: self.obstacle.clone() }))
    }

    fn metadata(&self, path: &Path) -> io::Result<Metadata> {
        self.inner.metadata(path)
    }

    fn canonicalize(&self, path: &Path) -> io::Result<PathBuf> {
        self.inner.canonicalize(path)
    }

    fn read_dir(&self, path: &Path) -> io::Result<Vec<DirEntry>> {
        self.inner.read_dir(path)
    }

    fn create_dir(&self, path: &Path, mode: u32) -> io::Result<()> {
        self.inner.create_dir(path, mode)
    }

    fn set_mode(&self, path: &Path, mode: u32) -> io::Result<()> {
        self.inner.set_mode(path, mode)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.inner.rename(from, to)
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.inner.remove_file(path)
    }

    fn remove_dir(&self, path: &Path) -> io::Result<()> {
        self.inner.remove_dir(path)
    }

    fn remove_dir_all(&self, path: &Path) -> io::Result<()> {
        self.inner.remove_dir_all(path)
    }

    fn disk_space(&self, path: &Path) -> io::Result<DiskSpace> {
        self.inner.disk_space(path)
    }
}

impl File for ObstructedFile {
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<usize> {
        self.obstacle.pass()?;
        self.inner.read_at(buffer, position)
    }

    fn write_at(&self, parts: &[IoSlice<'_>], position: u64) -> io::Result<usize> {
        self.obstacle.pass()?;
        self.inner.write_at(parts, position)
    }

    fn as_os_file(&self) -> Option<&std::fs::File> {
        None
    }

    fn metadata(&self) -> io::Result<Metadata> {
        self.inner.metadata()
    }

    fn set_len(&self, length: u64) -> io::Result<()> {
        self.inner.set_len(length)
    }

    fn allocate(&self, length: u64) -> io::Result<()> {
        self.inner.allocate(length)
    }

    fn sync_data(&self) -> io::Result<()> {
        self.inner.sync_data()
    }

    fn sync_all(&self) -> io::Result<()> {
        self.inner.sync_all()
    }

    fn sync_file_system(&self) -> io::Result<()> {
        self.inner.sync_file_system()
    }

    fn drop_cache(&self) {
        self.inner.drop_cache()
    }

    fn try_lock(&self) -> io::Result<bool> {
        self.inner.try_lock()
    }
}
