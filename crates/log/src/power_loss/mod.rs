//! Simulates a power loss in a data directory, for the lab.
//!
//! Nothing on disk records how far a plain flush has got, because recovery finds that out by reading. So a node whose
//! data directory is [watched](watch) runs on a [wrapper](wrap_if_watched) of the file system, which notes how much of
//! each segment was synced. The log itself neither writes nor reads these marks.

mod marks;

use std::io;
use std::path::Path;

use highwater_env::fs::{DEFAULT_DIRECTORY_MODE, OpenOptions, if_present};
use highwater_env::os::FS;
use highwater_wire::batch::batches;

pub use self::marks::wrap_if_watched;
use crate::checkpoint::Checkpoint;
use crate::files::{FileKind, SegmentFileName};
use crate::identity::TopicFile;
use crate::manager::parse_directory_name;
use crate::warm_checkpoint_file::WARM_CHECKPOINT_FILE;

/// Makes the next node that starts in this data directory write marks.
pub fn watch(data_directory: &Path) -> io::Result<()> {
    FS.create_dir_all(&data_directory.join(marks::FOLDER), DEFAULT_DIRECTORY_MODE)
}

/// Drops every unflushed record from a watched directory, which no process may be using. Returns the number of bytes
/// dropped.
pub fn drop_unflushed(data_directory: &Path) -> io::Result<u64> {
    let mut dropped = 0;
    for entry in FS.read_dir(data_directory)? {
        let Some(name) = entry.name.to_str().filter(|name| parse_directory_name(name).is_some()) else { continue };
        let folder = data_directory.join(name);
        if !entry.is_symlink && FS.is_dir(&folder) && is_original(&folder, name)? {
            dropped += cut_log(data_directory, &folder)?;
        }
    }
    Ok(dropped)
}

/// Returns whether the folder is a partition's own directory, and not a copy or an unrelated directory.
fn is_original(folder: &Path, name: &str) -> io::Result<bool> {
    let identity = TopicFile::read(FS, folder)?;
    Ok(identity.is_some_and(|identity| identity.directory.is_none_or(|original| original == name)))
}

fn cut_log(data_directory: &Path, folder: &Path) -> io::Result<u64> {
    // A real power cut voids this file, because the machine starts again.
    if_present(FS.remove_file(&folder.join(WARM_CHECKPOINT_FILE)))?;
    let checkpoint = Checkpoint::read(FS, folder)?;
    // A log's first flush writes a checkpoint.
    let last = checkpoint.as_ref().and_then(|checkpoint| checkpoint.segments.last()).map(|saved| saved.summary);
    let mut dropped = 0;
    for entry in FS.read_dir(folder)? {
        let Some(name) = entry.name.to_str().and_then(SegmentFileName::parse) else { continue };
        let path = folder.join(&entry.name);
        let holds_records = name.kind == FileKind::Log && name.stage.is_none();
        let synced = marks::synced_length(FS, data_directory, &path)?;
        match last {
            Some(last) if name.base == last.base && holds_records => dropped += cut_segment(&path, last.size, synced)?,
            Some(last) if name.base <= last.base => {}
            Some(_) if synced > 0 => dropped += cut_segment(&path, 0, synced)?,
            _ => {
                dropped += if holds_records { FS.metadata(&path)?.len } else { 0 };
                FS.remove_file(&path)?;
            }
        }
    }
    if last.is_none() {
        FS.remove_dir_all(folder)?;
    }
    Ok(dropped)
}

/// Keeps the first `saved` bytes, and the whole batches after them that lie within the first `synced`.
fn cut_segment(path: &Path, saved: u64, synced: u64) -> io::Result<u64> {
    let file = FS.open(path, OpenOptions { read: true, ..OpenOptions::WRITE })?;
    let tail = file.read_to_end(saved)?;
    let synced = &tail[..tail.len().min(synced.saturating_sub(saved) as usize)];
    let kept: usize = batches(synced).map_while(Result::ok).map(|batch| batch.bytes().len()).sum();
    if kept < tail.len() {
        file.set_len(saved + kept as u64)?;
    }
    Ok((tail.len() - kept) as u64)
}
