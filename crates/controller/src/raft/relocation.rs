//! Moves a controller's store from `log.dirs` to `metadata.log.dir`, which may be on another file system.
//!
//! At every step, either exactly one folder is named `controller`, or a complete copy is waiting for that name. So a
//! crash loses nothing, and no release can vote from the old store.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use highwater_metadata::directory::{replace_file, sync_directory};

use super::folder::{FOLDER, create_private};
use super::{reserve, synced};

/// The name of the copy in the new directory while it is incomplete.
const COPYING: &str = "controller.copying";
/// The name of the copy in the new directory once it is complete and synced.
const COPIED: &str = "controller.copied";
/// The name of the original in the old directory once it has been copied.
const MOVED: &str = "controller.moved";

/// Returns whether `directory` holds a store, or the remains of one that was moved.
pub fn holds_store(directory: &Path) -> io::Result<bool> {
    Ok(directory.join(FOLDER).try_exists()? || directory.join(MOVED).try_exists()?)
}

/// Returns where the store of `directory` is, or would be.
pub fn store_folder(directory: &Path) -> PathBuf {
    directory.join(FOLDER)
}

/// Moves the store in `old`, if there is one, to `new`, or finishes an interrupted move. The caller must hold both
/// directories' locks. This call blocks.
pub fn carry_store_over(old: Option<&Path>, new: &Path) -> io::Result<()> {
    if let Some(old) = old
        && old.join(FOLDER).try_exists()?
    {
        if new.join(FOLDER).try_exists()? {
            let message = "both hold a folder named controller; move the one that was written less recently away";
            return Err(io::Error::new(io::ErrorKind::AlreadyExists, message));
        }
        copy_store(old, new)?;
        remove_folder(&old.join(MOVED))?;
        fs::rename(old.join(FOLDER), old.join(MOVED))?;
        sync_directory(old)?;
    }
    if new.join(COPIED).try_exists()? {
        fs::rename(new.join(COPIED), new.join(FOLDER))?;
        sync_directory(new)?;
        tracing::info!("the controller's store has been moved from log.dirs to metadata.log.dir, {}", new.display());
    }
    if let Some(old) = old
        && old.join(MOVED).try_exists()?
        && new.join(FOLDER).try_exists()?
    {
        for name in [synced::FILE_NAME, reserve::SPARE_FILE] {
            ignore_absence(fs::remove_file(old.join(name)))?;
        }
        remove_folder(&old.join(MOVED))?;
    }
    Ok(())
}

fn copy_store(old: &Path, new: &Path) -> io::Result<()> {
    remove_folder(&new.join(COPYING))?;
    remove_folder(&new.join(COPIED))?;
    copy_folder(&old.join(FOLDER), &new.join(COPYING))?;
    match fs::read(old.join(synced::FILE_NAME)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        record => replace_file(&new.join(synced::FILE_NAME), &record?)?,
    }
    fs::rename(new.join(COPYING), new.join(COPIED))?;
    sync_directory(new)
}

pub(super) fn copy_folder(source: &Path, target: &Path) -> io::Result<()> {
    create_private(target)?;
    for entry in fs::read_dir(source)? {
        let entry = entry?;
        let copy = target.join(entry.file_name());
        if entry.path().is_dir() {
            copy_folder(&entry.path(), &copy)?;
        } else {
            fs::copy(entry.path(), &copy)?;
            File::open(&copy)?.sync_all()?;
        }
    }
    sync_directory(target)
}

pub(super) fn remove_folder(path: &Path) -> io::Result<()> {
    ignore_absence(fs::remove_dir_all(path))
}

fn ignore_absence(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_move_is_finished_from_wherever_a_crash_left_it() {
        let crashes: [(&[&str], &[&str]); 5] = [
            (&[FOLDER], &[]),
            (&[FOLDER], &[COPYING]),
            (&[FOLDER], &[COPIED]),
            (&[MOVED], &[COPIED]),
            (&[MOVED], &[FOLDER]),
        ];
        for (in_old, in_new) in crashes {
            let (old, new) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
            for (root, names) in [(&old, in_old), (&new, in_new)] {
                for name in names {
                    fs::create_dir_all(root.path().join(name).join("log")).unwrap();
                    fs::write(root.path().join(name).join("log/db"), if *name == COPYING { "wh" } else { "whole" })
                        .unwrap();
                }
            }
            carry_store_over(Some(old.path()), new.path()).unwrap();
            assert_eq!(fs::read(new.path().join("controller/log/db")).unwrap(), b"whole", "{in_old:?} {in_new:?}");
            assert_eq!([&old, &new].map(|root| fs::read_dir(root).unwrap().count()), [0, 1]);
        }
    }

    #[test]
    fn of_two_stores_neither_is_touched() {
        let roots = [tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap()];
        roots.iter().for_each(|root| fs::create_dir(root.path().join(FOLDER)).unwrap());
        assert!(carry_store_over(Some(roots[0].path()), roots[1].path()).is_err());
        assert!(roots.iter().all(|root| root.path().join(FOLDER).exists()));
    }
}
