//! Simulates a power loss in a data directory, for the lab.
//!
//! Nothing on disk records how far a plain flush has got, because recovery finds that out by reading. So in a
//! [watched](watch) data directory, each flush writes a mark before it is reported as complete. Brokers never read
//! these marks.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use highwater_metadata::Offset;
use highwater_wire::batch::batches;

use crate::checkpoint::Checkpoint;
use crate::files::{FileKind, PartitionDir, SegmentFileName};
use crate::identity::TopicFile;
use crate::manager::parse_directory_name;

/// The folder's name includes the version of the marks' format.
const MARKS_FOLDER: &str = "flush-marks.v1";

/// Makes every flush write a mark, from the next time that this data directory is opened.
pub fn watch(data_directory: &Path) -> io::Result<()> {
    fs::create_dir_all(data_directory.join(MARKS_FOLDER))
}

/// Drops every unflushed record from a watched directory, which no process may be using. Returns the number of bytes
/// dropped.
pub fn drop_unflushed(data_directory: &Path) -> io::Result<u64> {
    let mut dropped = 0;
    for entry in fs::read_dir(data_directory)? {
        let entry = entry?;
        let has_such_a_name = entry.file_name().to_str().and_then(parse_directory_name).is_some();
        if has_such_a_name && entry.file_type()?.is_dir() && is_original(&entry)? {
            dropped += cut_log(&entry.path())?;
        }
    }
    Ok(dropped)
}

pub(crate) fn is_watched(data_directory: &Path) -> bool {
    data_directory.join(MARKS_FOLDER).is_dir()
}

/// Records that the log in `folder` is flushed up to `end`, if the data directory is watched.
pub(crate) fn mark_flush(folder: &PartitionDir, end: Offset) {
    let Some(path) = folder.watched.then(|| mark_path(&folder.path)).flatten() else { return };
    // The mark is written in place with one call, so that a kill leaves either the old or the new one.
    let file = File::options().write(true).create(true).truncate(false).open(path);
    let _ = file.and_then(|mut file| file.write_all(&end.0.to_be_bytes()));
}

/// Returns whether the entry is a partition's own directory, and not a copy or an unrelated directory.
fn is_original(entry: &fs::DirEntry) -> io::Result<bool> {
    let identity = TopicFile::read(&entry.path())?;
    Ok(identity.is_some_and(|identity| identity.directory.is_none_or(|name| entry.file_name() == *name)))
}

fn mark_path(folder: &Path) -> Option<PathBuf> {
    Some(folder.parent()?.join(MARKS_FOLDER).join(folder.file_name()?))
}

fn read_mark(folder: &Path) -> io::Result<Option<i64>> {
    match mark_path(folder).map(fs::read).transpose() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        read => Ok(read?.and_then(|bytes| bytes.try_into().ok()).map(i64::from_be_bytes)),
    }
}

fn cut_log(folder: &Path) -> io::Result<u64> {
    let checkpoint = Checkpoint::read(folder)?;
    // The first flush after a roll writes a checkpoint, so no segment after the checkpoint's last has been flushed.
    let last = checkpoint.as_ref().and_then(|checkpoint| checkpoint.segments.last()).map(|saved| saved.summary);
    let mut dropped = 0;
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let Some(name) = entry.file_name().to_str().and_then(SegmentFileName::parse) else { continue };
        let holds_records = name.kind == FileKind::Log && name.stage.is_none();
        match last {
            Some(last) if name.base == last.base && holds_records => {
                dropped += cut_segment(&entry.path(), last.size, read_mark(folder)?.unwrap_or(0))?;
            }
            Some(last) if name.base <= last.base => {}
            _ => {
                dropped += if holds_records { entry.metadata()?.len() } else { 0 };
                fs::remove_file(entry.path())?;
            }
        }
    }
    if last.is_none() {
        fs::remove_dir_all(folder)?;
    }
    Ok(dropped)
}

/// Keeps the first `saved` bytes, and the batches after them that end by `flushed`.
fn cut_segment(path: &Path, saved: u64, flushed: i64) -> io::Result<u64> {
    let mut file = File::options().read(true).write(true).open(path)?;
    let mut tail = Vec::new();
    file.seek(SeekFrom::Start(saved))?;
    file.read_to_end(&mut tail)?;
    let kept = batches(&tail).map_while(Result::ok).take_while(|batch| batch.header().next_offset() <= flushed);
    let kept: usize = kept.map(|batch| batch.bytes().len()).sum();
    if kept < tail.len() {
        file.set_len(saved + kept as u64)?;
    }
    Ok((tail.len() - kept) as u64)
}
