//! The seam for files. Every call blocks.
//!
//! The traits hold the calls that a file system must provide, and report errors as the operating system does.
//! Everything else here is built from those calls.

use std::ffi::OsString;
use std::fmt::Debug;
use std::io::{self, ErrorKind, IoSlice};
use std::path::{Path, PathBuf};
use std::sync::Arc;

const COPY_BYTES: usize = 256 << 10;

pub trait Fs: Send + Sync {
    /// Opens a file. A directory can be opened for reading, in order to sync it.
    fn open(&self, path: &Path, options: OpenOptions) -> io::Result<Arc<dyn File>>;
    fn metadata(&self, path: &Path) -> io::Result<Metadata>;
    /// Returns the absolute path, with links resolved.
    fn canonicalize(&self, path: &Path) -> io::Result<PathBuf>;
    /// Lists a directory, in no particular order.
    fn read_dir(&self, path: &Path) -> io::Result<Vec<DirEntry>>;
    fn create_dir(&self, path: &Path, mode: u32) -> io::Result<()>;
    fn set_mode(&self, path: &Path, mode: u32) -> io::Result<()>;
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    fn remove_file(&self, path: &Path) -> io::Result<()>;
    /// Removes an empty directory. Unlike [`remove_dir_all`](Self::remove_dir_all), this needs no file descriptor.
    fn remove_dir(&self, path: &Path) -> io::Result<()>;
    fn remove_dir_all(&self, path: &Path) -> io::Result<()>;
    /// Returns the figures of the disk that holds `path`.
    fn disk_space(&self, path: &Path) -> io::Result<DiskSpace>;
}

/// An open file. It stays usable after it is renamed or removed.
pub trait File: Debug + Send + Sync {
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<usize>;
    /// Writes a prefix of `parts`, and returns its length.
    fn write_at(&self, parts: &[IoSlice<'_>], position: u64) -> io::Result<usize>;
    fn metadata(&self) -> io::Result<Metadata>;
    fn set_len(&self, length: u64) -> io::Result<()>;
    /// Reserves disk space for the first `length` bytes, without changing the file's length.
    fn allocate(&self, length: u64) -> io::Result<()>;
    fn sync_data(&self) -> io::Result<()>;
    fn sync_all(&self) -> io::Result<()>;
    /// Syncs every file on the same file system. Only Linux supports this.
    fn sync_file_system(&self) -> io::Result<()>;
    /// Drops the file's clean pages from the cache, if it can, so that the next read shows what is on the disk.
    fn drop_cache(&self);
    /// Takes an exclusive lock, which lasts until the file is closed. Returns false if it is held by another.
    fn try_lock(&self) -> io::Result<bool>;
    /// Returns the operating system's file, if there is one. The kernel can then copy its bytes by itself.
    fn as_os_file(&self) -> Option<&std::fs::File>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpenOptions {
    pub read: bool,
    pub write: bool,
    pub create: bool,
    pub truncate: bool,
    /// The permissions of a file that is created.
    pub mode: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Metadata {
    pub len: u64,
    pub is_dir: bool,
    pub mode: u32,
    pub inode: u64,
    /// The number of names that the file has. It is zero once an open file has been removed.
    pub links: u64,
    /// The bytes that the file takes on the disk, including reserved ones.
    pub allocated: u64,
}

#[derive(Clone, Debug)]
pub struct DirEntry {
    pub name: OsString,
    pub is_symlink: bool,
}

/// The size of a disk and its usable free space, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct DiskSpace {
    pub total: u64,
    pub free: u64,
}

/// The mode of a directory that is as open as the umask allows.
pub const DEFAULT_DIRECTORY_MODE: u32 = 0o777;

impl OpenOptions {
    pub const READ: Self = Self { read: true, write: false, create: false, truncate: false, mode: 0o666 };
    /// Writes to an existing file.
    pub const WRITE: Self = Self { read: false, write: true, ..Self::READ };
    /// Writes to a file, which is created if it is missing.
    pub const CREATE: Self = Self { create: true, ..Self::WRITE };
    /// Writes to a file, which is created or emptied.
    pub const TRUNCATE: Self = Self { truncate: true, ..Self::CREATE };
}

impl dyn Fs + '_ {
    pub fn try_exists(&self, path: &Path) -> io::Result<bool> {
        Ok(if_present(self.metadata(path))?.is_some())
    }

    /// Returns false on any error.
    pub fn exists(&self, path: &Path) -> bool {
        self.metadata(path).is_ok()
    }

    /// Returns false on any error.
    pub fn is_dir(&self, path: &Path) -> bool {
        self.metadata(path).is_ok_and(|found| found.is_dir)
    }

    /// Creates a directory and its missing parents, unless it exists.
    pub fn create_dir_all(&self, path: &Path, mode: u32) -> io::Result<()> {
        if path.as_os_str().is_empty() {
            return Ok(());
        }
        let created = match (self.create_dir(path, mode), path.parent()) {
            (Err(error), Some(parent)) if error.kind() == ErrorKind::NotFound => {
                self.create_dir_all(parent, mode).and_then(|()| self.create_dir(path, mode))
            }
            (created, _) => created,
        };
        created.or_else(|error| if self.is_dir(path) { Ok(()) } else { Err(error) })
    }

    pub fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        self.open(path, OpenOptions::READ)?.read_to_end(0)
    }

    /// Creates or overwrites a file, without syncing it.
    pub fn write(&self, path: &Path, contents: &[u8]) -> io::Result<()> {
        self.open(path, OpenOptions::TRUNCATE)?.write_all_at(contents, 0)
    }

    /// Replaces a file atomically and durably. A crash leaves either the old or the new contents.
    pub fn replace_file(&self, path: &Path, contents: &[u8]) -> io::Result<()> {
        self.replace_file_with_mode(path, contents, OpenOptions::TRUNCATE.mode)
    }

    pub fn replace_file_with_mode(&self, path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
        let temporary = path.with_added_extension("tmp");
        let file = self.open(&temporary, OpenOptions { mode, ..OpenOptions::TRUNCATE })?;
        if let Err(error) = file.write_all_at(contents, 0).and_then(|()| file.sync_data()) {
            // On a full disk, the partial file would use up the last free space.
            _ = self.remove_file(&temporary);
            return Err(error);
        }
        self.rename(&temporary, path)?;
        drop(file);
        self.sync_directory(path.parent().unwrap_or(Path::new(".")))
    }

    /// Makes the creation, renaming and removal of a directory's entries durable.
    pub fn sync_directory(&self, path: &Path) -> io::Result<()> {
        self.open(path, OpenOptions::READ)?.sync_all()
    }
}

impl dyn File + '_ {
    pub fn read_exact_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        if self.fill(buffer, position)? == buffer.len() {
            return Ok(());
        }
        Err(io::Error::new(ErrorKind::UnexpectedEof, "failed to fill whole buffer"))
    }

    /// Returns the bytes from `position` to the end that the file had when the call began.
    pub fn read_to_end(&self, position: u64) -> io::Result<Vec<u8>> {
        // One more byte is asked for, so that even a directory whose size is given as zero fails to be read.
        let wanted = self.metadata()?.len.saturating_sub(position) as usize;
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(wanted + 1)?;
        bytes.resize(wanted + 1, 0);
        let length = self.fill(&mut bytes, position)?;
        bytes.truncate(length.min(wanted));
        Ok(bytes)
    }

    pub fn write_all_at(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        self.write_parts_at(&mut [IoSlice::new(bytes)], position)
    }

    /// Writes all of `parts`. This takes one system call unless the write is short.
    pub fn write_parts_at(&self, mut parts: &mut [IoSlice<'_>], mut position: u64) -> io::Result<()> {
        IoSlice::advance_slices(&mut parts, 0);
        while !parts.is_empty() {
            match self.write_at(parts, position) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(written) => {
                    IoSlice::advance_slices(&mut parts, written);
                    position += written as u64;
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Copies `length` bytes from `position`, or as many as there are, into a new and empty file. Only one copy may
    /// read from a file at a time.
    pub fn copy_to(&self, position: u64, length: u64, target: &dyn File) -> io::Result<()> {
        if let (Some(mut source), Some(mut target)) = (self.as_os_file(), target.as_os_file()) {
            io::Seek::seek(&mut source, io::SeekFrom::Start(position))?;
            return io::copy(&mut io::Read::take(source, length), &mut target).map(drop);
        }
        let mut buffer = vec![0; length.min(COPY_BYTES as u64) as usize];
        for done in (0..length).step_by(COPY_BYTES) {
            let wanted = (length - done).min(COPY_BYTES as u64) as usize;
            let read = self.fill(&mut buffer[..wanted], position + done)?;
            target.write_all_at(&buffer[..read], done)?;
        }
        Ok(())
    }

    /// Reads until the buffer is full or the file ends, and returns the number of bytes.
    fn fill(&self, buffer: &mut [u8], position: u64) -> io::Result<usize> {
        let mut filled = 0;
        while filled < buffer.len() {
            match self.read_at(&mut buffer[filled..], position + filled as u64) {
                Ok(0) => break,
                Ok(read) => filled += read,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(filled)
    }
}

/// Turns the error for a missing file into `None`.
pub fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}
