//! A file system with the fault that its fault file names.

use std::io::{self, IoSlice};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use highwater_env::fs::{DirEntry, DiskSpace, File, Fs, Metadata, OpenOptions};

use super::{DiskFault, FaultFile, Space};

pub(crate) struct FaultyFs {
    pub inner: Arc<dyn Fs>,
    pub faults: FaultFile,
}

#[derive(Debug)]
struct FaultyFile {
    inner: Arc<dyn File>,
    faults: FaultFile,
}

impl Fs for FaultyFs {
    fn open(&self, path: &Path, options: OpenOptions) -> io::Result<Arc<dyn File>> {
        if options.truncate || (options.create && !self.inner.exists(path)) {
            self.faults.before_change(|| Space::NotNeeded)?;
        }
        Ok(Arc::new(FaultyFile { inner: self.inner.open(path, options)?, faults: self.faults.clone() }))
    }

    fn create_dir(&self, path: &Path, mode: u32) -> io::Result<()> {
        if !self.inner.exists(path) {
            self.faults.before_change(|| Space::Needed)?;
        }
        self.inner.create_dir(path, mode)
    }

    fn disk_space(&self, path: &Path) -> io::Result<DiskSpace> {
        let space = self.inner.disk_space(path)?;
        Ok(if self.faults.read() == Some(DiskFault::Full) { DiskSpace { free: 0, ..space } } else { space })
    }

    fn set_mode(&self, path: &Path, mode: u32) -> io::Result<()> {
        self.faults.before_change(|| Space::NotNeeded)?;
        self.inner.set_mode(path, mode)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.faults.before_change(|| Space::NotNeeded)?;
        self.inner.rename(from, to)
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.faults.before_change(|| Space::NotNeeded)?;
        self.inner.remove_file(path)
    }

    fn remove_dir(&self, path: &Path) -> io::Result<()> {
        self.faults.before_change(|| Space::NotNeeded)?;
        self.inner.remove_dir(path)
    }

    fn remove_dir_all(&self, path: &Path) -> io::Result<()> {
        self.faults.before_change(|| Space::NotNeeded)?;
        self.inner.remove_dir_all(path)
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
}

impl File for FaultyFile {
    fn write_at(&self, parts: &[IoSlice<'_>], position: u64) -> io::Result<usize> {
        self.faults.before_change(|| {
            let end = position + parts.iter().map(|part| part.len() as u64).sum::<u64>();
            let overwrites = self.inner.metadata().is_ok_and(|found| end <= found.len);
            if overwrites { Space::NotNeeded } else { Space::Needed }
        })?;
        self.inner.write_at(parts, position)
    }

    /// Under a fault, the kernel must not copy bytes into the file by itself.
    fn as_os_file(&self) -> Option<&std::fs::File> {
        self.inner.as_os_file().filter(|_| self.faults.read().is_none())
    }

    fn allocate(&self, length: u64) -> io::Result<()> {
        self.faults.before_change(|| Space::Needed)?;
        self.inner.allocate(length)
    }

    fn set_len(&self, length: u64) -> io::Result<()> {
        self.faults.before_change(|| Space::NotNeeded)?;
        self.inner.set_len(length)
    }

    fn sync_data(&self) -> io::Result<()> {
        self.faults.before_change(|| Space::NotNeeded)?;
        self.inner.sync_data()
    }

    fn sync_all(&self) -> io::Result<()> {
        self.faults.before_change(|| Space::NotNeeded)?;
        self.inner.sync_all()
    }

    fn sync_file_system(&self) -> io::Result<()> {
        self.faults.before_change(|| Space::NotNeeded)?;
        self.inner.sync_file_system()
    }

    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<usize> {
        self.inner.read_at(buffer, position)
    }

    fn metadata(&self) -> io::Result<Metadata> {
        self.inner.metadata()
    }

    fn drop_cache(&self) {
        self.inner.drop_cache();
    }

    fn try_lock(&self) -> io::Result<bool> {
        self.inner.try_lock()
    }
}
