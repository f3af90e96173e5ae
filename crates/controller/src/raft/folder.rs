//! Opens and verifies the `controller` folder, keeps it private, and sets it aside.
//!
//! Each function takes the directory that contains the folder, and blocks.

use std::io;
use std::path::{Path, PathBuf};

use highwater_env::Host;
use highwater_env::fs::{Fs, OpenOptions, if_present};
use highwater_metadata::Timestamp;
use highwater_rpc::raft::v1::Synced;
use highwater_rpc::raft::v1::admission::Stage;

use super::LogId;
use super::disk::{Contents, Database};
use super::engine::{DATA_FILE, StoreEngine};
use super::log_backup::LogBackup;
use super::snapshot::SnapshotFile;
use super::summary::after_set_aside;
use super::synced::{self, SyncedFile};
use crate::error::{damage, is_damage};

pub(super) const FOLDER: &str = "controller";
pub(super) const LOG_FOLDER: &str = "log";
pub(super) const SNAPSHOT_FILE: &str = "snapshot";
/// The time in milliseconds follows this prefix.
const SET_ASIDE_PREFIX: &str = "controller.set-aside.";
const MOST_SET_ASIDE: usize = 3;
const SET_ASIDE_MILLIS: i64 = 7 * 24 * 3600 * 1000;
const GROUP_AND_OTHERS: u32 = 0o077;

/// Opens the store, or fails with [`InvalidData`](io::ErrorKind::InvalidData) if it does not match `controller.synced`.
/// A log that fails is left with the bytes that it had.
pub(super) fn open(
    host: &Host,
    engine: &dyn StoreEngine,
    directory: &Path,
) -> io::Result<(Database, Contents, SyncedFile)> {
    let fs = &*host.fs;
    let folder = directory.join(FOLDER);
    let synced = match synced::read(fs, directory) {
        Err(error) if is_damage(&error) => {
            tracing::warn!("{error}, so the controller cannot tell whether its store went back; it is written anew");
            None
        }
        synced => synced?,
    };
    if !fs.try_exists(&folder)? {
        if synced.is_some_and(|synced| synced.last.is_some()) {
            return Err(damage("the folder is missing"));
        }
        create_private(fs, &folder)?;
    }
    keep_private(fs, &folder);
    // The snapshot is read before sled writes anything, so that a later release's store is left unchanged.
    let snapshot = SnapshotFile::new(host.fs.clone(), folder.join(SNAPSHOT_FILE)).read()?;
    let snapshot = snapshot.and_then(|snapshot| snapshot.meta.last_log_id);

    let log = folder.join(LOG_FOLDER);
    let open_checked = || {
        let (database, mut contents) = Database::open(fs, engine, &log)?;
        match check(&mut contents, snapshot, synced) {
            Ok(()) => Ok((database, contents)),
            Err(error) => {
                database.close();
                Err(error)
            }
        }
    };
    let backup = if fs.try_exists(&log)? { Some(LogBackup::take(fs, &folder)?) } else { None };
    let mut opened = open_checked();
    // A read may have failed only once, so a log that looks damaged gets a second try.
    if let (Err(error), Some(backup)) = (&opened, &backup)
        && is_damage(error)
    {
        tracing::warn!("{}: {error}; the log is read once more", folder.display());
        backup.restore()?;
        // sled can rebuild these files, and `controller.synced` shows whether the result is complete.
        let removed = if synced.is_some() { engine.remove_derived_files(&log) } else { Ok(()) };
        opened = removed.and_then(|()| open_checked());
    }
    let (database, contents) = match (opened, &backup) {
        (Ok(opened), _) => opened,
        (Err(error), None) => return Err(error),
        (Err(error), Some(backup)) => {
            backup.restore()?;
            backup.discard()?;
            return Err(error);
        }
    };
    let recorded = backup.as_ref().map_or(Ok(()), LogBackup::discard).and_then(|()| {
        // The vote of a store that was set aside stays in `controller.synced` until the new store has one.
        let found = contents.summary.to_synced();
        SyncedFile::create(fs, directory, synced.filter(|_| found.last.is_none()).unwrap_or(found))
    });
    match recorded {
        Ok(file) => {
            keep_private(fs, &folder);
            remove_old_set_aside(host, directory);
            Ok((database, contents, file))
        }
        Err(error) => {
            database.close();
            Err(error)
        }
    }
}

/// Returns the contents of `controller.synced`, or the default if it is missing or damaged.
pub(super) fn last_synced(fs: &dyn Fs, directory: &Path) -> io::Result<Synced> {
    match synced::read(fs, directory) {
        Err(error) if is_damage(&error) => Ok(Synced::default()),
        synced => Ok(synced?.unwrap_or_default()),
    }
}

/// Renames the store, if there is one, and returns its new path. Its vote and its length stay in `controller.synced`.
pub(super) fn set_aside(host: &Host, directory: &Path) -> io::Result<Option<PathBuf>> {
    let fs = &*host.fs;
    let synced = after_set_aside(last_synced(fs, directory)?);
    let Timestamp(now) = host.wall_clock();
    let target = directory.join(format!("{SET_ASIDE_PREFIX}{now}"));
    let moved = if_present(fs.rename(&directory.join(FOLDER), &target))?.map(|()| target);
    fs.sync_directory(directory)?;
    SyncedFile::create(fs, directory, synced)?;
    if let Some(folder) = &moved {
        // This frees the blocks that were reserved past its end.
        let file = fs.open(&folder.join(LOG_FOLDER).join(DATA_FILE), OpenOptions::WRITE);
        let _ = file.and_then(|file| file.set_len(file.metadata()?.len));
    }
    Ok(moved)
}

pub(super) fn create_private(fs: &dyn Fs, folder: &Path) -> io::Result<()> {
    fs.create_dir(folder, 0o700)
}

/// Hides the store from other users, because it holds credentials. This only warns if the node does not own the files,
/// and uses them through a group.
pub(super) fn keep_private(fs: &dyn Fs, path: &Path) {
    if let Err(error) = make_private(fs, path) {
        tracing::warn!("cannot keep other users from reading {}, which holds credentials: {error}", path.display());
    }
}

fn make_private(fs: &dyn Fs, path: &Path) -> io::Result<()> {
    let found = fs.metadata(path)?;
    if found.mode & GROUP_AND_OTHERS != 0 {
        fs.set_mode(path, found.mode & !GROUP_AND_OTHERS)?;
    }
    if found.is_dir {
        for entry in fs.read_dir(path)?.into_iter().filter(|entry| !entry.is_symlink) {
            make_private(fs, &path.join(entry.name))?;
        }
    }
    Ok(())
}

/// Checks the log against the snapshot and against `controller.synced`.
fn check(contents: &mut Contents, snapshot: Option<LogId>, synced: Option<Synced>) -> io::Result<()> {
    contents.summary.check(&synced.unwrap_or_default()).map_err(damage)?;
    let last = contents.entries.last().map(|entry| entry.log_id).or(contents.purged);
    if (contents.admission.stage() == Stage::Empty) != last.is_none() {
        return Err(damage("its log is incomplete"));
    }
    if last.is_none() && snapshot.is_some() {
        return Err(damage("it has a snapshot, but its log is empty"));
    }
    if let Some(purged) = contents.purged.filter(|purged| snapshot < Some(*purged)) {
        return Err(damage(format!("its log begins after entry {}, and no snapshot reaches that far", purged.index)));
    }
    // The committed index may have reached the disk before the snapshot that contains that entry.
    contents.committed = contents.committed.filter(|committed| Some(*committed) <= last.max(snapshot));
    Ok(())
}

/// Removes old set-aside stores. A failure is only logged, and the next start tries again.
fn remove_old_set_aside(host: &Host, directory: &Path) {
    let fs = &*host.fs;
    let Timestamp(now) = host.wall_clock();
    let folders = fs.read_dir(directory).into_iter().flatten().filter_map(|entry| {
        let time: i64 = entry.name.to_str()?.strip_prefix(SET_ASIDE_PREFIX)?.parse().ok()?;
        Some((time, directory.join(entry.name)))
    });
    let mut folders = Vec::from_iter(folders);
    folders.sort();
    for (newer, (time, folder)) in folders.into_iter().rev().enumerate() {
        if newer >= MOST_SET_ASIDE || now.saturating_sub(time) > SET_ASIDE_MILLIS {
            match fs.remove_dir_all(&folder) {
                Ok(()) => tracing::info!("removed {}, a controller's store that was set aside", folder.display()),
                Err(error) => tracing::warn!("cannot remove {}: {error}", folder.display()),
            }
        }
    }
}
