//! Moves a controller's store from `log.dirs` to `metadata.log.dir`, which may be on another file system.
//!
//! At every step, either exactly one folder is named `controller`, or a complete copy is waiting for that name. So a
//! crash loses nothing, and no release can vote from the old store.

use std::io;
use std::path::{Path, PathBuf};

use highwater_env::fs::{Fs, OpenOptions, if_present};

use super::folder::{FOLDER, create_private};
use super::{reserve, synced};

/// The name of the copy in the new directory while it is incomplete.
const COPYING: &str = "controller.copying";
/// The name of the copy in the new directory once it is complete and synced.
const COPIED: &str = "controller.copied";
/// The name of the original in the old directory once it has been copied.
const MOVED: &str = "controller.moved";

/// Returns whether `directory` holds a store, or the remains of one that was moved.
pub fn holds_store(fs: &dyn Fs, directory: &Path) -> io::Result<bool> {
    Ok(fs.try_exists(&directory.join(FOLDER))? || fs.try_exists(&directory.join(MOVED))?)
}

/// Returns where the store of `directory` is, or would be.
pub fn store_folder(directory: &Path) -> PathBuf {
    directory.join(FOLDER)
}

/// Moves the store in `old`, if there is one, to `new`, or finishes an interrupted move. The caller must hold both
/// directories' locks. This call blocks.
pub fn carry_store_over(fs: &dyn Fs, old: Option<&Path>, new: &Path) -> io::Result<()> {
    if let Some(old) = old
        && fs.try_exists(&old.join(FOLDER))?
    {
        if fs.try_exists(&new.join(FOLDER))? {
            let message = "both hold a folder named controller; move the one that was written less recently away";
            return Err(io::Error::new(io::ErrorKind::AlreadyExists, message));
        }
        copy_store(fs, old, new)?;
        remove_folder(fs, &old.join(MOVED))?;
        fs.rename(&old.join(FOLDER), &old.join(MOVED))?;
        fs.sync_directory(old)?;
    }
    if fs.try_exists(&new.join(COPIED))? {
        fs.rename(&new.join(COPIED), &new.join(FOLDER))?;
        fs.sync_directory(new)?;
        tracing::info!("the controller's store has been moved from log.dirs to metadata.log.dir, {}", new.display());
    }
    if let Some(old) = old
        && fs.try_exists(&old.join(MOVED))?
        && fs.try_exists(&new.join(FOLDER))?
    {
        for name in [synced::FILE_NAME, reserve::SPARE_FILE] {
            if_present(fs.remove_file(&old.join(name)))?;
        }
        remove_folder(fs, &old.join(MOVED))?;
    }
    Ok(())
}

fn copy_store(fs: &dyn Fs, old: &Path, new: &Path) -> io::Result<()> {
    remove_folder(fs, &new.join(COPYING))?;
    remove_folder(fs, &new.join(COPIED))?;
    copy_folder(fs, &old.join(FOLDER), &new.join(COPYING))?;
    if let Some(record) = if_present(fs.read(&old.join(synced::FILE_NAME)))? {
        fs.replace_file(&new.join(synced::FILE_NAME), &record)?;
    }
    fs.rename(&new.join(COPYING), &new.join(COPIED))?;
    fs.sync_directory(new)
}

pub(super) fn copy_folder(fs: &dyn Fs, source: &Path, target: &Path) -> io::Result<()> {
    create_private(fs, target)?;
    for entry in fs.read_dir(source)? {
        let original = source.join(&entry.name);
        let copy = target.join(&entry.name);
        let found = fs.metadata(&original)?;
        if found.is_dir {
            copy_folder(fs, &original, &copy)?;
        } else {
            let copy = fs.open(&copy, OpenOptions { mode: found.mode, ..OpenOptions::TRUNCATE })?;
            fs.open(&original, OpenOptions::READ)?.copy_to(0, found.len, &*copy)?;
            copy.sync_all()?;
        }
    }
    fs.sync_directory(target)
}

pub(super) fn remove_folder(fs: &dyn Fs, path: &Path) -> io::Result<()> {
    if_present(fs.remove_dir_all(path)).map(drop)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use highwater_env::os::FS;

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
            carry_store_over(FS, Some(old.path()), new.path()).unwrap();
            assert_eq!(fs::read(new.path().join("controller/log/db")).unwrap(), b"whole", "{in_old:?} {in_new:?}");
            assert_eq!([&old, &new].map(|root| fs::read_dir(root).unwrap().count()), [0, 1]);
        }
    }

    #[test]
    fn of_two_stores_neither_is_touched() {
        let roots = [tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap()];
        roots.iter().for_each(|root| fs::create_dir(root.path().join(FOLDER)).unwrap());
        assert!(carry_store_over(FS, Some(roots[0].path()), roots[1].path()).is_err());
        assert!(roots.iter().all(|root| root.path().join(FOLDER).exists()));
    }
}
