//! A copy of the log's files, held from before sled opens them until the store has passed its check.
//!
//! sled's recovery overwrites whatever follows a message that it cannot read, even if only the read has failed. The
//! copy is on disk, so that it survives a crash, or in memory if the disk is full. All functions block.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use highwater_metadata::directory::sync_directory;

use super::disk::DATA_FILE;
use super::folder::LOG_FOLDER;
use super::relocation::{copy_folder, remove_folder};
use super::reserve::free_bytes;

const BACKUP_FOLDER: &str = "log.backup";
/// The backup's name while it is being written or removed.
const PARTIAL_FOLDER: &str = "log.backup.tmp";
/// The copy must leave sled this much room for its recovery.
const HEADROOM_BYTES: u64 = 8 << 20;

/// Contents by path within the log's folder.
type Files = BTreeMap<PathBuf, Vec<u8>>;

pub(super) struct LogBackup {
    /// The store's folder.
    folder: PathBuf,
    in_memory: Option<Files>,
}

impl LogBackup {
    /// Takes a backup. One that a crash has left behind is reused, because the log may have been overwritten after it.
    pub fn take(folder: &Path) -> io::Result<Self> {
        let mut backup = Self { folder: folder.to_owned(), in_memory: None };
        if !folder.join(BACKUP_FOLDER).try_exists()? && backup.copy_to_disk().is_err() {
            remove_folder(&folder.join(PARTIAL_FOLDER))?;
            backup.in_memory = Some(read_files(&folder.join(LOG_FOLDER))?);
        }
        Ok(backup)
    }

    /// Undoes sled's changes. This writes in place, which needs no free space and keeps the log's reserve.
    pub fn restore(&self) -> io::Result<()> {
        let log = self.folder.join(LOG_FOLDER);
        let files = match &self.in_memory {
            Some(files) => files,
            None => &read_files(&self.folder.join(BACKUP_FOLDER))?,
        };
        // The data comes first, in case a later step fails.
        if let Some(contents) = files.get(Path::new(DATA_FILE)) {
            overwrite(&log.join(DATA_FILE), contents)?;
        }
        for name in file_names(&log)?.into_iter().filter(|name| !files.contains_key(name)) {
            fs::remove_file(log.join(name))?;
        }
        for (name, contents) in files {
            overwrite(&log.join(name), contents)?;
        }
        sync_directory(&log)
    }

    /// Deletes the backup. This must succeed before the log is written to, or a later start could restore it.
    pub fn discard(&self) -> io::Result<()> {
        let backup = self.folder.join(BACKUP_FOLDER);
        let partial = self.folder.join(PARTIAL_FOLDER);
        if backup.try_exists()? {
            remove_folder(&partial)?;
            fs::rename(backup, &partial)?;
            sync_directory(&self.folder)?;
        }
        remove_folder(&partial)
    }

    fn copy_to_disk(&self) -> io::Result<()> {
        let log = self.folder.join(LOG_FOLDER);
        let partial = self.folder.join(PARTIAL_FOLDER);
        remove_folder(&partial)?;
        if free_bytes(&self.folder)? < fs::metadata(log.join(DATA_FILE))?.len() + HEADROOM_BYTES {
            return Err(io::ErrorKind::StorageFull.into());
        }
        copy_folder(&log, &partial)?;
        fs::rename(partial, self.folder.join(BACKUP_FOLDER))?;
        sync_directory(&self.folder)
    }
}

fn read_files(folder: &Path) -> io::Result<Files> {
    file_names(folder)?.into_iter().map(|name| fs::read(folder.join(&name)).map(|contents| (name, contents))).collect()
}

/// Lists the files in `folder` and its subfolders, as relative paths.
fn file_names(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = PathBuf::from(entry.file_name());
        if entry.path().is_dir() {
            names.extend(file_names(&entry.path())?.into_iter().map(|inner| name.join(inner)));
        } else {
            names.push(name);
        }
    }
    Ok(names)
}

fn overwrite(path: &Path, contents: &[u8]) -> io::Result<()> {
    if fs::read(path).is_ok_and(|found| found == contents) {
        return Ok(());
    }
    let file = File::options().write(true).create(true).truncate(false).open(path)?;
    file.write_all_at(contents, 0)?;
    if file.metadata()?.len() > contents.len() as u64 {
        file.set_len(contents.len() as u64)?;
    }
    file.sync_all()?;
    path.parent().map_or(Ok(()), sync_directory)
}

#[cfg(test)]
mod tests {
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
            let before = read_files(&log).unwrap();
            if !is_in_memory {
                drop(LogBackup::take(root.path()).unwrap());
            }

            fs::write(log.join(DATA_FILE), "overwritten").unwrap();
            fs::rename(log.join("snap.1"), log.join("snap.2")).unwrap();
            fs::remove_file(log.join("blobs/7")).unwrap();
            let backup = if is_in_memory {
                LogBackup { folder: root.path().to_owned(), in_memory: Some(before.clone()) }
            } else {
                LogBackup::take(root.path()).unwrap()
            };
            backup.restore().unwrap();
            backup.discard().unwrap();
            assert_eq!(read_files(&log).unwrap(), before);
            assert_eq!(fs::read_dir(root.path()).unwrap().count(), 1);
        }
    }
}
