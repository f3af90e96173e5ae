//! A file system in memory that knows what was synced: a file's bytes by an fsync of the file, and a name by an fsync of
//! its directory.

mod faults;
mod inodes;
mod pages;

use std::fmt;
use std::io::{self, IoSlice};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use fastrand::Rng;
use highwater_env::fs::{DirEntry, DiskSpace, File, Fs, Metadata, OpenOptions};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use rustix::io::Errno;

pub(super) use self::faults::CrashPoint;
use self::faults::DiskFaults;
pub use self::faults::{Call, Failures};
use self::inodes::{Contents, Inodes};

/// The size that the disk reports. Writes are held only to the limit that [`Disk::limit_free_space`] sets.
const TOTAL_BYTES: u64 = 1 << 30;

/// Clones share the files. There are no links, and every path starts at the root.
#[derive(Clone, Default)]
pub struct Disk(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    inodes: Inodes,
    faults: DiskFaults,
    crash_point: Option<CrashPoint>,
    /// The files as they were when the process reached its crash point. What it did afterwards does not count.
    at_crash: Option<Inodes>,
}

struct OpenFile {
    disk: Disk,
    inode: usize,
    options: OpenOptions,
    holds_lock: AtomicBool,
}

impl Disk {
    /// Returns a copy as the next process would find it after a kill. What was not synced is there, and still at risk.
    pub fn after_kill(&self) -> Self {
        self.copy(Inodes::after_kill)
    }

    /// Returns a copy that has only what was synced.
    pub fn after_power_loss(&self) -> Self {
        self.copy(|inodes| inodes.after_power_loss(None))
    }

    /// Returns a copy that has what was synced, and a random part of the other pages and names.
    pub fn after_torn_power_loss(&self, random: &mut Rng) -> Self {
        self.copy(|inodes| inodes.after_power_loss(Some(random)))
    }

    pub fn set_failures(&self, failures: Option<Failures>) {
        self.0.lock().faults.failures = failures;
    }

    /// Lets the files grow by only so many bytes, or lifts that limit.
    pub fn limit_free_space(&self, free: Option<u64>) {
        let mut state = self.0.lock();
        state.faults.capacity = free.map(|free| state.inodes.used_bytes() + free);
    }

    /// Returns the path and the contents of every file below a directory, whatever the faults.
    pub fn files(&self, directory: &Path) -> Vec<(PathBuf, Vec<u8>)> {
        let inodes = &mut self.0.lock().inodes;
        let mut files = Vec::new();
        let mut unvisited = Vec::from_iter(inodes.find(directory).map(|inode| (directory.to_owned(), inode)));
        while let Some((path, inode)) = unvisited.pop() {
            if let Ok(entries) = inodes.entries(inode) {
                unvisited.extend(entries.iter().rev().map(|(name, &inode)| (path.join(name), inode)));
            } else if let Ok(pages) = inodes.pages(inode) {
                files.push((path, pages.bytes().to_vec()));
            }
        }
        files
    }

    pub fn flip_bit(&self, path: &Path, position: usize, bit: u8) -> io::Result<()> {
        let inodes = &mut self.0.lock().inodes;
        inodes.pages(inodes.find(path)?)?.flip_bit(position, bit);
        Ok(())
    }

    pub(super) fn set_crash_point(&self, point: CrashPoint) {
        self.0.lock().crash_point = Some(point);
    }

    fn copy(&self, remains: impl FnOnce(&Inodes) -> Inodes) -> Self {
        let state = self.0.lock();
        let inodes = remains(state.at_crash.as_ref().unwrap_or(&state.inodes));
        Self(Arc::new(Mutex::new(State { inodes, faults: state.faults.clone(), ..State::default() })))
    }

    /// Applies the faults to a call, and returns the files if it may go ahead.
    fn begin(&self, call: Call) -> Result<MappedMutexGuard<'_, Inodes>, Errno> {
        let mut state = self.0.lock();
        if let Some(point) = state.crash_point.take_if(|point| point.is_reached_by(call)) {
            point.halt.set();
            state.at_crash = Some(state.inodes.clone());
        }
        state.faults.check(call)?;
        Ok(MutexGuard::map(state, |state| &mut state.inodes))
    }

    /// Returns by how many bytes the files may grow, if that is limited.
    fn free_space(&self) -> Option<u64> {
        let state = self.0.lock();
        state.faults.capacity.map(|capacity| capacity.saturating_sub(state.inodes.used_bytes()))
    }
}

impl Fs for Disk {
    fn open(&self, path: &Path, options: OpenOptions) -> io::Result<Arc<dyn File>> {
        let mut inodes = self.begin(Call::Open)?;
        let inode = match inodes.find(path) {
            Err(Errno::NOENT) if options.create => {
                inodes.create(path, Contents::File(Default::default()), options.mode)?
            }
            found => found?,
        };
        if options.write {
            let pages = inodes.pages(inode)?;
            if options.truncate {
                pages.set_len(0);
            }
        }
        Ok(Arc::new(OpenFile { disk: self.clone(), inode, options, holds_lock: AtomicBool::new(false) }))
    }

    fn metadata(&self, path: &Path) -> io::Result<Metadata> {
        let inodes = &self.0.lock().inodes;
        Ok(inodes.metadata(inodes.find(path)?))
    }

    fn canonicalize(&self, path: &Path) -> io::Result<PathBuf> {
        self.0.lock().inodes.find(path)?;
        Ok(Path::new("/").join(path).components().collect())
    }

    fn read_dir(&self, path: &Path) -> io::Result<Vec<DirEntry>> {
        let inodes = self.begin(Call::Open)?;
        let names = inodes.entries(inodes.find(path)?)?.keys();
        Ok(names.map(|name| DirEntry { name: name.clone(), is_symlink: false }).collect())
    }

    fn create_dir(&self, path: &Path, mode: u32) -> io::Result<()> {
        if self.free_space() == Some(0) && self.metadata(path).is_err() {
            return Err(Errno::NOSPC.into());
        }
        self.begin(Call::Write)?.create(path, Contents::Directory(Default::default()), mode)?;
        Ok(())
    }

    fn set_mode(&self, path: &Path, mode: u32) -> io::Result<()> {
        let inodes = &mut self.0.lock().inodes;
        inodes.inode(inodes.find(path)?).mode = mode;
        Ok(())
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        Ok(self.begin(Call::Rename)?.rename(from, to)?)
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        Ok(self.begin(Call::Remove)?.remove(path, false)?)
    }

    fn remove_dir(&self, path: &Path) -> io::Result<()> {
        Ok(self.begin(Call::Remove)?.remove(path, true)?)
    }

    fn remove_dir_all(&self, path: &Path) -> io::Result<()> {
        for entry in self.read_dir(path)? {
            let inner = path.join(entry.name);
            if self.metadata(&inner)?.is_dir { self.remove_dir_all(&inner)? } else { self.remove_file(&inner)? }
        }
        self.remove_dir(path)
    }

    fn disk_space(&self, path: &Path) -> io::Result<DiskSpace> {
        self.metadata(path)?;
        let free = self.free_space().unwrap_or_else(|| TOTAL_BYTES.saturating_sub(self.0.lock().inodes.used_bytes()));
        Ok(DiskSpace { total: TOTAL_BYTES, free })
    }
}

impl File for OpenFile {
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<usize> {
        let mut inodes = self.begin(Call::Read, self.options.read)?;
        let rest = inodes.pages(self.inode)?.bytes().get(position as usize..).unwrap_or_default();
        let length = rest.len().min(buffer.len());
        buffer[..length].copy_from_slice(&rest[..length]);
        Ok(length)
    }

    /// A disk that is nearly full takes as much as fits.
    fn write_at(&self, parts: &[IoSlice<'_>], position: u64) -> io::Result<usize> {
        let free = self.disk.free_space();
        let mut inodes = self.begin(Call::Write, self.options.write)?;
        let pages = inodes.pages(self.inode)?;
        let limit = free.map_or(usize::MAX, |free| pages.bytes().len() + free as usize);
        let mut end = position as usize;
        if end >= limit {
            return Err(Errno::NOSPC.into());
        }
        for part in parts {
            let fitting = &part[..part.len().min(limit - end)];
            pages.write(fitting, end);
            end += fitting.len();
        }
        Ok(end - position as usize)
    }

    fn metadata(&self) -> io::Result<Metadata> {
        Ok(self.disk.0.lock().inodes.metadata(self.inode))
    }

    fn set_len(&self, length: u64) -> io::Result<()> {
        self.begin(Call::Truncate, self.options.write)?.pages(self.inode)?.set_len(length as usize);
        Ok(())
    }

    fn allocate(&self, _: u64) -> io::Result<()> {
        Err(Errno::OPNOTSUPP.into())
    }

    fn sync_data(&self) -> io::Result<()> {
        let outcome = self.disk.begin(Call::Sync).map(|mut inodes| inodes.sync(self.inode));
        if outcome.is_err()
            && let Ok(pages) = self.disk.0.lock().inodes.pages(self.inode)
        {
            pages.fail_sync();
        }
        Ok(outcome?)
    }

    fn sync_all(&self) -> io::Result<()> {
        self.sync_data()
    }

    fn sync_file_system(&self) -> io::Result<()> {
        self.disk.begin(Call::Sync)?.sync_everything();
        Ok(())
    }

    fn drop_cache(&self) {
        if let Ok(pages) = self.disk.0.lock().inodes.pages(self.inode) {
            pages.drop_cache();
        }
    }

    fn try_lock(&self) -> io::Result<bool> {
        let was_free = !std::mem::replace(&mut self.disk.0.lock().inodes.inode(self.inode).is_locked, true);
        Ok(self.holds_lock.fetch_or(was_free, Ordering::Relaxed) || was_free)
    }

    fn as_os_file(&self) -> Option<&std::fs::File> {
        None
    }
}

impl OpenFile {
    fn begin(&self, call: Call, is_allowed: bool) -> Result<MappedMutexGuard<'_, Inodes>, Errno> {
        if is_allowed { self.disk.begin(call) } else { Err(Errno::BADF) }
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        if *self.holds_lock.get_mut() {
            self.disk.0.lock().inodes.inode(self.inode).is_locked = false;
        }
    }
}

impl fmt::Debug for OpenFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "inode {}", self.inode)
    }
}

#[cfg(test)]
mod tests {
    use highwater_env::fs::if_present;

    use super::*;
    use crate::cluster::host::Halt;

    fn contents(fs: &dyn Fs) -> Option<String> {
        if_present(fs.read(Path::new("/file"))).unwrap().map(|bytes| String::from_utf8(bytes).unwrap())
    }

    #[test]
    fn a_power_loss_keeps_bytes_and_names_only_once_each_is_synced() {
        let disk = Disk::default();
        let fs: &dyn Fs = &disk;
        let file = fs.open(Path::new("/file"), OpenOptions::CREATE).unwrap();
        file.write_all_at(b"old", 0).unwrap();
        file.sync_data().unwrap();
        assert_eq!(contents(&disk.after_power_loss()), None);

        fs.sync_directory(Path::new("/")).unwrap();
        file.write_all_at(b"er", 3).unwrap();
        assert_eq!(contents(&disk.after_kill()).unwrap(), "older");
        assert_eq!(contents(&disk.after_kill().after_power_loss()).unwrap(), "old");

        fs.replace_file(Path::new("/file"), b"new").unwrap();
        assert_eq!(contents(&disk.after_power_loss()).unwrap(), "new");
        assert_eq!(file.metadata().unwrap().links, 0);
    }

    #[test]
    fn a_torn_power_loss_reorders_changes_of_names_but_never_splits_a_rename() {
        let disk = Disk::default();
        let fs: &dyn Fs = &disk;
        fs.replace_file(Path::new("/a"), b"").unwrap();
        fs.rename(Path::new("/a"), Path::new("/b")).unwrap();
        fs.write(Path::new("/c"), b"").unwrap();
        let names = |seed| {
            let files = disk.after_torn_power_loss(&mut Rng::with_seed(seed)).files(Path::new("/"));
            String::from_iter(files.iter().map(|(path, _)| path.to_str().unwrap()))
        };
        let outcomes = std::collections::BTreeSet::from_iter((0..100).map(names));
        assert_eq!(Vec::from_iter(outcomes), ["/a", "/a/c", "/b", "/b/c"]);
    }

    #[test]
    fn nothing_counts_that_follows_a_crash_point() {
        let disk = Disk::default();
        let fs: &dyn Fs = &disk;
        let halt = Halt::default();
        disk.set_crash_point(CrashPoint { call: Call::Rename, calls_left: 1, halt: halt.clone() });
        fs.replace_file(Path::new("/file"), b"old").unwrap();
        assert!(!halt.is_set());
        fs.replace_file(Path::new("/file"), b"new").unwrap();
        assert!(halt.is_set());
        assert_eq!(contents(&disk.after_kill()).unwrap(), "old");
    }

    #[test]
    fn a_full_disk_takes_what_fits() {
        let disk = Disk::default();
        let fs: &dyn Fs = &disk;
        disk.limit_free_space(Some(2));
        assert_eq!(fs.write(Path::new("/file"), b"long").unwrap_err().kind(), io::ErrorKind::StorageFull);
        assert_eq!(contents(fs).unwrap(), "lo");
    }
}
