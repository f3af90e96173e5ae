//! A copy of the log's files, held from before sled opens them until the store has passed its check.
//!
//! sled's recovery overwrites whatever follows a message that it cannot read, even if only the read has failed. The
//! copy is on disk, so that it survives a crash, or in memory if the disk is full. All functions block.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use highwater_env::fs::{Fs, OpenOptions};

use super::engine::DATA_FILE;
use super::folder::LOG_FOLDER;
use super::relocation::{copy_folder, remove_folder};

const BACKUP_FOLDER: &str = "log.backup";
/// The backup's name while it is being written or removed.
const PARTIAL_FOLDER: &str = "log.backup.tmp";
/// The copy must leave sled this much room for its recovery.
const HEADROOM_BYTES: u64 = 8 << 20;

/// Contents by path within the log's folder.
type Files = BTreeMap<PathBuf, Vec<u8>>;

pub(super) struct LogBackup<'a> {
    fs: &'a dyn Fs,
    /// The store's folder.
    folder: PathBuf,
    in_memory: Option<Files>,
}

impl<'a> LogBackup<'a> {
    /// Takes a backup. One that a crash has left behind is reused, because the log may have been overwritten after it.
    pub fn take(fs: &'a dyn Fs, folder: &Path) -> io::Result<Self> {
        let mut backup = Self { fs, folder: folder.to_owned(), in_memory: None };
        if !fs.try_exists(&folder.join(BACKUP_FOLDER))? && backup.copy_to_disk().is_err() {
            remove_folder(fs, &folder.join(PARTIAL_FOLDER))?;
            backup.in_memory = Some(read_files(fs, &folder.join(LOG_FOLDER))?);
        }
        Ok(backup)
    }

    /// Undoes sled's changes. This writes in place, which needs no free space and keeps the log's reserve.
    pub fn restore(&self) -> io::Result<()> {
        let fs = self.fs;
        let log = self.folder.join(LOG_FOLDER);
        let files = match &self.in_memory {
            Some(files) => files,
            None => &read_files(fs, &self.folder.join(BACKUP_FOLDER))?,
        };
        // The data comes first, in case a later step fails.
        if let Some(contents) = files.get(Path::new(DATA_FILE)) {
            overwrite(fs, &log.join(DATA_FILE), contents)?;
        }
        for name in file_names(fs, &log)?.into_iter().filter(|name| !files.contains_key(name)) {
            fs.remove_file(&log.join(name))?;
        }
        for (name, contents) in files {
            overwrite(fs, &log.join(name), contents)?;
        }
        fs.sync_directory(&log)
    }

    /// Deletes the backup. This must succeed before the log is written to, or a later start could restore it.
    pub fn discard(&self) -> io::Result<()> {
        let fs = self.fs;
        let backup = self.folder.join(BACKUP_FOLDER);
        let partial = self.folder.join(PARTIAL_FOLDER);
        if fs.try_exists(&backup)? {
            remove_folder(fs, &partial)?;
            fs.rename(&backup, &partial)?;
            fs.sync_directory(&self.folder)?;
        }
        remove_folder(fs, &partial)
    }

    fn copy_to_disk(&self) -> io::Result<()> {
        let fs = self.fs;
        let log = self.folder.join(LOG_FOLDER);
        let partial = self.folder.join(PARTIAL_FOLDER);
        remove_folder(fs, &partial)?;
        if fs.disk_space(&self.folder)?.free < fs.metadata(&log.join(DATA_FILE))?.len + HEADROOM_BYTES {
            return Err(io::ErrorKind::StorageFull.into());
        }
        copy_folder(fs, &log, &partial)?;
        fs.rename(&partial, &self.folder.join(BACKUP_FOLDER))?;
        fs.sync_directory(&self.folder)
    }
}

fn read_files(fs: &dyn Fs, folder: &Path) -> io::Result<Files> {
    file_names(fs, folder)?
        .into_iter()
        .map(|name| fs.read(&folder.join(&name)).map(|contents| (name, contents)))
        .collect()
}

/// Lists the files in `folder` and its subfolders, as relative paths.
fn file_names(fs: &dyn Fs, folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut names = Vec::new();
    for entry in fs.read_dir(folder)? {
        let name = PathBuf::from(entry.name);
        let path = folder.join(&name);
        if fs.is_dir(&path) {
            names.extend(file_names(fs, &path)?.into_iter().map(|inner| name.join(inner)));
        } else {
            names.push(name);
        }
    }
    Ok(names)
}

fn overwrite(fs: &dyn Fs, path: &Path, contents: &[u8]) -> io::Result<()> {
    if fs.read(path).is_ok_and(|found| found == contents) {
        return Ok(());
    }
    let file = fs.open(path, OpenOptions::CREATE)?;
    file.write_all_at(contents, 0)?;
    if file.metadata()?.len > contents.len() as u64 {
        file.set_len(contents.len() as u64)?;
    }
    file.sync_all()?;
    path.parent().map_or(Ok(()), |parent| fs.sync_directory(parent))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use highwater_env::os::FS;

    use super::*;

    #[test]
    fn the_files_come_back_from_memory_and_from_a_copy_that_a_crash_left() {
        for is_in_memory in [true, false] {
            let root = tempfile::tempdir().unwrap();
            let log = root.path().join(LOG_FOLDER);
            fs::create_dir_all(log.join("blobs")).unwrap();
            for name in [DATA_FILE, "snap.1", "blobs/7"] {
                fs::write(log.join(name), name).unwrap();
            }
            let before = read_files(FS, &log).unwrap();
            if !is_in_memory {
                drop(LogBackup::take(FS, root.path()).unwrap());
            }

            fs::write(log.join(DATA_FILE), "overwritten").unwrap();
            fs::rename(log.join("snap.1"), log.join("snap.2")).unwrap();
            fs::remove_file(log.join("blobs/7")).unwrap();
            let backup = if is_in_memory {
                LogBackup { fs: FS, folder: root.path().to_owned(), in_memory: Some(before.clone()) }
            } else {
                LogBackup::take(FS, root.path()).unwrap()
            };
            backup.restore().unwrap();
            backup.discard().unwrap();
            assert_eq!(read_files(FS, &log).unwrap(), before);
            assert_eq!(fs::read_dir(root.path()).unwrap().count(), 1);
        }
    }
}
