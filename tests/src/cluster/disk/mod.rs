//! A file system in memory that knows what was synced: a file's bytes by an fsync of the file, and a name by an fsync of
//! its directory.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fmt;
use std::io::{self, IoSlice};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use highwater_env::fs::{DirEntry, DiskSpace, File, Fs, Metadata, OpenOptions};
use parking_lot::Mutex;
use rustix::io::Errno;

/// The size that the disk reports. Writes are not held to it.
const TOTAL_BYTES: u64 = 1 << 30;
const ROOT: usize = 0;

/// Clones share the files. There are no links, and every path starts at the root.
#[derive(Clone)]
pub struct Disk(Arc<Mutex<Inodes>>);

/// An inode's number is its index. None is ever freed, so an open file outlives its name.
struct Inodes(Vec<Inode>);

struct Inode {
    current: Contents,
    synced: Contents,
    mode: u32,
    is_linked: bool,
    is_locked: bool,
}

#[derive(Clone)]
enum Contents {
    File(Vec<u8>),
    Directory(BTreeMap<OsString, usize>),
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
        let inodes = self.0.lock();
        let copy = |inode: &Inode| Inode {
            current: inode.current.clone(),
            synced: inode.synced.clone(),
            is_locked: false,
            ..*inode
        };
        Self(Arc::new(Mutex::new(Inodes(inodes.0.iter().map(copy).collect()))))
    }

    /// Returns a copy that has only what was synced.
    pub fn after_power_loss(&self) -> Self {
        let mut copy = Inodes(Vec::new());
        copy.copy_synced(&self.0.lock(), ROOT);
        Self(Arc::new(Mutex::new(copy)))
    }
}

impl Default for Disk {
    fn default() -> Self {
        let mut inodes = Inodes(Vec::new());
        inodes.add(Contents::Directory(BTreeMap::new()), 0o755);
        Self(Arc::new(Mutex::new(inodes)))
    }
}

impl Fs for Disk {
    fn open(&self, path: &Path, options: OpenOptions) -> io::Result<Arc<dyn File>> {
        let mut inodes = self.0.lock();
        let inode = match inodes.find(path) {
            Err(Errno::NOENT) if options.create => inodes.create(path, Contents::File(Vec::new()), options.mode)?,
            found => found?,
        };
        if options.write {
            let bytes = inodes.bytes(inode)?;
            if options.truncate {
                bytes.clear();
            }
        }
        Ok(Arc::new(OpenFile { disk: self.clone(), inode, options, holds_lock: AtomicBool::new(false) }))
    }

    fn metadata(&self, path: &Path) -> io::Result<Metadata> {
        let mut inodes = self.0.lock();
        let inode = inodes.find(path)?;
        Ok(inodes.metadata(inode))
    }

    fn canonicalize(&self, path: &Path) -> io::Result<PathBuf> {
        self.0.lock().find(path)?;
        Ok(Path::new("/").join(path).components().collect())
    }

    fn read_dir(&self, path: &Path) -> io::Result<Vec<DirEntry>> {
        let mut inodes = self.0.lock();
        let inode = inodes.find(path)?;
        Ok(inodes.entries(inode)?.keys().map(|name| DirEntry { name: name.clone(), is_symlink: false }).collect())
    }

    fn create_dir(&self, path: &Path, mode: u32) -> io::Result<()> {
        self.0.lock().create(path, Contents::Directory(BTreeMap::new()), mode)?;
        Ok(())
    }

    fn set_mode(&self, path: &Path, mode: u32) -> io::Result<()> {
        let mut inodes = self.0.lock();
        let inode = inodes.find(path)?;
        inodes.0[inode].mode = mode;
        Ok(())
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut inodes = self.0.lock();
        let inode = inodes.find(from)?;
        match inodes.find(to) {
            Ok(replaced) if replaced == inode => return Ok(()),
            Ok(_) if inodes.metadata(inode).is_dir => inodes.remove(to, Inodes::check_empty)?,
            Ok(_) => inodes.remove(to, Inodes::check_file)?,
            Err(_) => {}
        }
        let (directory, name) = inodes.place(to)?;
        directory.insert(name.to_owned(), inode);
        let (directory, name) = inodes.place(from)?;
        directory.remove(name);
        Ok(())
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        Ok(self.0.lock().remove(path, Inodes::check_file)?)
    }

    fn remove_dir(&self, path: &Path) -> io::Result<()> {
        Ok(self.0.lock().remove(path, Inodes::check_empty)?)
    }

    fn remove_dir_all(&self, path: &Path) -> io::Result<()> {
        for entry in self.read_dir(path)? {
            let inner = path.join(entry.name);
            if self.metadata(&inner)?.is_dir { self.remove_dir_all(&inner)? } else { self.remove_file(&inner)? }
        }
        self.remove_dir(path)
    }

    fn disk_space(&self, path: &Path) -> io::Result<DiskSpace> {
        let mut inodes = self.0.lock();
        inodes.find(path)?;
        let used = (0..inodes.0.len()).map(|inode| inodes.metadata(inode)).map(|found| found.len * found.links);
        Ok(DiskSpace { total: TOTAL_BYTES, free: TOTAL_BYTES.saturating_sub(used.sum()) })
    }
}

impl File for OpenFile {
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<usize> {
        self.with_bytes(self.options.read, |bytes| {
            let rest = bytes.get(position as usize..).unwrap_or_default();
            let length = rest.len().min(buffer.len());
            buffer[..length].copy_from_slice(&rest[..length]);
            length
        })
    }

    fn write_at(&self, parts: &[IoSlice<'_>], position: u64) -> io::Result<usize> {
        self.with_bytes(self.options.write, |bytes| {
            let mut end = position as usize;
            for part in parts {
                bytes.resize(bytes.len().max(end + part.len()), 0);
                bytes[end..][..part.len()].copy_from_slice(part);
                end += part.len();
            }
            end - position as usize
        })
    }

    fn metadata(&self) -> io::Result<Metadata> {
        Ok(self.disk.0.lock().metadata(self.inode))
    }

    fn set_len(&self, length: u64) -> io::Result<()> {
        self.with_bytes(self.options.write, |bytes| bytes.resize(length as usize, 0))
    }

    fn allocate(&self, _: u64) -> io::Result<()> {
        Err(Errno::OPNOTSUPP.into())
    }

    fn sync_data(&self) -> io::Result<()> {
        self.disk.0.lock().0[self.inode].sync();
        Ok(())
    }

    fn sync_all(&self) -> io::Result<()> {
        self.sync_data()
    }

    fn sync_file_system(&self) -> io::Result<()> {
        self.disk.0.lock().0.iter_mut().for_each(Inode::sync);
        Ok(())
    }

    /// No fsync fails here, so no page is ever clean without being on the disk.
    fn drop_cache(&self) {}

    fn try_lock(&self) -> io::Result<bool> {
        let was_free = !std::mem::replace(&mut self.disk.0.lock().0[self.inode].is_locked, true);
        Ok(self.holds_lock.fetch_or(was_free, Ordering::Relaxed) || was_free)
    }

    fn as_os_file(&self) -> Option<&std::fs::File> {
        None
    }
}

impl OpenFile {
    fn with_bytes<T>(&self, is_allowed: bool, access: impl FnOnce(&mut Vec<u8>) -> T) -> io::Result<T> {
        if !is_allowed {
            return Err(Errno::BADF.into());
        }
        Ok(access(self.disk.0.lock().bytes(self.inode)?))
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        if *self.holds_lock.get_mut() {
            self.disk.0.lock().0[self.inode].is_locked = false;
        }
    }
}

impl fmt::Debug for OpenFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "inode {}", self.inode)
    }
}

impl Inode {
    fn sync(&mut self) {
        self.synced = self.current.clone();
    }
}

impl Inodes {
    fn add(&mut self, contents: Contents, mode: u32) -> usize {
        self.0.push(Inode { synced: contents.clone(), current: contents, mode, is_linked: true, is_locked: false });
        self.0.len() - 1
    }

    fn copy_synced(&mut self, source: &Self, inode: usize) -> usize {
        let Inode { synced, mode, .. } = &source.0[inode];
        let copy = self.add(synced.clone(), *mode);
        if let Contents::Directory(entries) = synced {
            let entries =
                entries.iter().map(|(name, &inode)| (name.clone(), self.copy_synced(source, inode))).collect();
            self.0[copy].current = Contents::Directory(entries);
            self.0[copy].sync();
        }
        copy
    }

    fn bytes(&mut self, inode: usize) -> Result<&mut Vec<u8>, Errno> {
        match &mut self.0[inode].current {
            Contents::File(bytes) => Ok(bytes),
            Contents::Directory(_) => Err(Errno::ISDIR),
        }
    }

    fn entries(&mut self, inode: usize) -> Result<&mut BTreeMap<OsString, usize>, Errno> {
        match &mut self.0[inode].current {
            Contents::Directory(entries) => Ok(entries),
            Contents::File(_) => Err(Errno::NOTDIR),
        }
    }

    fn metadata(&self, number: usize) -> Metadata {
        let inode = &self.0[number];
        let (len, is_dir) = match &inode.current {
            Contents::File(bytes) => (bytes.len() as u64, false),
            Contents::Directory(_) => (0, true),
        };
        Metadata { len, is_dir, mode: inode.mode, inode: number as u64, links: inode.is_linked.into(), allocated: len }
    }

    fn find(&mut self, path: &Path) -> Result<usize, Errno> {
        path.components().try_fold(ROOT, |inode, component| match component {
            Component::Normal(name) => self.entries(inode)?.get(name).copied().ok_or(Errno::NOENT),
            Component::RootDir | Component::CurDir => Ok(inode),
            Component::ParentDir | Component::Prefix(_) => Err(Errno::INVAL),
        })
    }

    /// Returns the entries of the directory that holds `path`, and the name that `path` has there.
    fn place<'a>(&mut self, path: &'a Path) -> Result<(&mut BTreeMap<OsString, usize>, &'a OsStr), Errno> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::EXIST)?;
        let parent = self.find(parent)?;
        Ok((self.entries(parent)?, name))
    }

    fn create(&mut self, path: &Path, contents: Contents, mode: u32) -> Result<usize, Errno> {
        let inode = self.0.len();
        let (directory, name) = self.place(path)?;
        if directory.contains_key(name) {
            return Err(Errno::EXIST);
        }
        directory.insert(name.to_owned(), inode);
        Ok(self.add(contents, mode))
    }

    fn remove(&mut self, path: &Path, check: fn(&mut Self, usize) -> Result<(), Errno>) -> Result<(), Errno> {
        let inode = self.find(path)?;
        check(self, inode)?;
        let (directory, name) = self.place(path)?;
        directory.remove(name);
        self.0[inode].is_linked = false;
        Ok(())
    }

    fn check_file(&mut self, inode: usize) -> Result<(), Errno> {
        self.bytes(inode).map(drop)
    }

    fn check_empty(&mut self, inode: usize) -> Result<(), Errno> {
        if self.entries(inode)?.is_empty() { Ok(()) } else { Err(Errno::NOTEMPTY) }
    }
}

#[cfg(test)]
mod tests {
    use highwater_env::fs::if_present;

    use super::*;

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
}
