//! A wrapper of the file system that writes a mark for each segment: the length that it had at its last fsync.

use std::fmt;
use std::io::{self, IoSlice};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use highwater_env::fs::{DEFAULT_DIRECTORY_MODE, DirEntry, DiskSpace, File, Fs, Metadata, OpenOptions, if_present};

use crate::files::{FileKind, SegmentFileName};

/// The folder's name includes the version of the marks' format.
pub(super) const FOLDER: &str = "flush-marks.v2";

struct MarkingFs {
    inner: Arc<dyn Fs>,
    data_directory: PathBuf,
}

struct MarkedSegment {
    inner: Arc<dyn File>,
    fs: Arc<dyn Fs>,
    /// The segment's final path. The file is not there while it is staged, nor once it has been replaced.
    path: PathBuf,
    mark: PathBuf,
}

/// Returns a file system that writes marks if the data directory is [watched](super::watch), and otherwise `fs`.
pub fn wrap_if_watched(fs: Arc<dyn Fs>, data_directory: &Path) -> Arc<dyn Fs> {
    if !fs.is_dir(&data_directory.join(FOLDER)) {
        return fs;
    }
    Arc::new(MarkingFs { inner: fs, data_directory: data_directory.to_owned() })
}

/// Returns the length that a segment had at its last fsync, or zero if it has had none.
pub(super) fn synced_length(fs: &dyn Fs, data_directory: &Path, segment: &Path) -> io::Result<u64> {
    let Some(mark) = mark_path(data_directory, segment) else { return Ok(0) };
    Ok(if_present(fs.read(&mark))?.and_then(|bytes| bytes.try_into().ok()).map_or(0, u64::from_be_bytes))
}

/// Returns where the mark of a file is kept, if the file is a partition's segment under its final name.
fn mark_path(data_directory: &Path, segment: &Path) -> Option<PathBuf> {
    let name = name_of(segment).filter(|name| name.kind == FileKind::Log && name.stage.is_none())?;
    let folder = segment.parent().filter(|folder| folder.parent() == Some(data_directory))?;
    Some(data_directory.join(FOLDER).join(folder.file_name()?).join(name.base.to_string()))
}

fn name_of(path: &Path) -> Option<SegmentFileName> {
    SegmentFileName::parse(path.file_name()?.to_str()?)
}

impl MarkingFs {
    fn remove_mark(&self, segment: &Path) {
        if let Some(mark) = mark_path(&self.data_directory, segment) {
            let _ = self.inner.remove_file(&mark);
        }
    }
}

impl Fs for MarkingFs {
    fn open(&self, path: &Path, options: OpenOptions) -> io::Result<Arc<dyn File>> {
        let inner = self.inner.open(path, options)?;
        if options.truncate {
            self.remove_mark(path);
        }
        let Some(name) = name_of(path) else { return Ok(inner) };
        let path = path.with_file_name(SegmentFileName { stage: None, ..name }.to_string());
        let Some(mark) = mark_path(&self.data_directory, &path) else { return Ok(inner) };
        Ok(Arc::new(MarkedSegment { inner, fs: self.inner.clone(), path, mark }))
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.inner.remove_file(path).inspect(|()| self.remove_mark(path))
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

impl MarkedSegment {
    fn write_mark(&self, synced: Metadata) -> io::Result<()> {
        if self.fs.metadata(&self.path)?.inode != synced.inode {
            return Ok(());
        }
        let open = || self.fs.open(&self.mark, OpenOptions::CREATE);
        let file = open().or_else(|_| {
            self.fs.create_dir_all(&self.mark.with_file_name(""), DEFAULT_DIRECTORY_MODE)?;
            open()
        })?;
        // The mark is written in place with one call, so that a kill leaves either the old or the new one.
        file.write_all_at(&synced.len.to_be_bytes(), 0)
    }
}

impl File for MarkedSegment {
    fn sync_data(&self) -> io::Result<()> {
        let before = self.inner.metadata();
        self.inner.sync_data()?;
        let _ = before.and_then(|before| self.write_mark(before));
        Ok(())
    }

    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<usize> {
        self.inner.read_at(buffer, position)
    }

    fn write_at(&self, parts: &[IoSlice<'_>], position: u64) -> io::Result<usize> {
        self.inner.write_at(parts, position)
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

    fn sync_all(&self) -> io::Result<()> {
        self.inner.sync_all()
    }

    fn sync_file_system(&self) -> io::Result<()> {
        self.inner.sync_file_system()
    }

    fn drop_cache(&self) {
        self.inner.drop_cache();
    }

    fn try_lock(&self) -> io::Result<bool> {
        self.inner.try_lock()
    }

    fn as_os_file(&self) -> Option<&std::fs::File> {
        self.inner.as_os_file()
    }
}

impl fmt::Debug for MarkedSegment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}
