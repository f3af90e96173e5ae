//! Reads and verifies log files without changing them. This also works on the files of a running broker.

use std::io;
use std::path::{Path, PathBuf};

use highwater_env::fs::OpenOptions;
use highwater_env::os::FS;
use highwater_metadata::protocol::Truncation;
use highwater_metadata::{Offset, Timestamp, TopicId};
use highwater_wire::batch::Batch;

use crate::abort_index::{AbortEntry, AbortedTransaction};
use crate::checkpoint::Checkpoint;
use crate::constraints::{BatchConstraints, NO_LIMIT};
use crate::cursor::{Cursor, SCAN_BYTES};
use crate::error::{Context, LogError};
use crate::files::{FileKind, SegmentFileName};
use crate::identity::{TOPIC_FILE, TopicFile};
use crate::index::{Entry, OffsetEntry, TimeEntry, decode_all};
use crate::segment::SavedSegment;
use crate::set_aside::Description;
use crate::verifier::{ScanItem, SegmentVerifier};

/// An item that [`inspect`] has found.
#[derive(Debug)]
pub enum Item<'a> {
    /// A partition's directory. Without a checkpoint, it has no start or recovery point.
    Partition {
        topic_id: Option<TopicId>,
        start: Option<Offset>,
        recovery_point: Option<Offset>,
    },
    /// The folder of a tail that was truncated from the partition directory named `log`.
    SetAside {
        log: &'a str,
        time: Timestamp,
        truncation: &'a Truncation,
    },
    Segment {
        path: &'a Path,
        base: Offset,
        size: u64,
    },
    /// A batch that matches its checksum.
    Batch {
        position: u64,
        batch: Batch<'a>,
    },
    /// The bytes in `start..end` hold no valid batch. `to` is unknown if no valid batch follows.
    Damage {
        from: Offset,
        to: Option<Offset>,
        start: u64,
        end: u64,
    },
    /// Any other problem, described in a sentence.
    Problem(String),
}

/// Calls `visit` for each item at `path`, which is a segment file, a partition directory, or a set-aside tail's folder.
pub fn inspect(path: &Path, visit: &mut dyn FnMut(Item<'_>) -> io::Result<()>) -> io::Result<()> {
    let is_directory = FS.metadata(path).context("read", path)?.is_dir;
    let directory = if is_directory { path } else { path.parent().unwrap_or(path) };
    let checkpoint = match Checkpoint::read(FS, directory) {
        Err(error) if is_directory => visit(Item::Problem(error.to_string())).map(|()| None)?,
        read => read.unwrap_or(None),
    };
    if !is_directory {
        let name = name_of(path);
        if name.is_none() && path.extension().is_some_and(|extension| extension == "json") {
            return Err(not_a_log(path).into());
        }
        let log = name.map_or(path.to_owned(), |name| {
            path.with_file_name(SegmentFileName { kind: FileKind::Log, ..name }.to_string())
        });
        return inspect_segment(&log, checkpoint.as_ref().filter(|_| name.is_some()), visit).map(drop);
    }

    let mut segments = Vec::new();
    for entry in FS.read_dir(path).context("list", path)? {
        let file = path.join(entry.name);
        segments.extend(name_of(&file).filter(|name| name.kind == FileKind::Log && name.stage.is_none()).map(|_| file));
    }
    if let Some(Description { log, time, truncation, .. }) = &Description::read(FS, path)? {
        visit(Item::SetAside { log, time: *time, truncation })?;
    } else if segments.is_empty() && checkpoint.is_none() && !FS.exists(&path.join(TOPIC_FILE)) {
        return Err(not_a_log(path).into());
    } else {
        let last = checkpoint.as_ref().and_then(|checkpoint| checkpoint.segments.last());
        visit(Item::Partition {
            topic_id: TopicFile::read(FS, path).unwrap_or(None).map(|identity| identity.topic_id),
            start: checkpoint.as_ref().map(|checkpoint| checkpoint.start),
            recovery_point: last.map(|last| last.summary.next),
        })?;
    }
    segments.sort();
    if let Some(checkpoint) = &checkpoint {
        segments = current_segments(path, checkpoint, segments);
    }
    let mut end = None;
    for segment in segments {
        if let Some((end, name)) = end.zip(name_of(&segment)).filter(|(end, name)| *end != name.base) {
            visit(Item::Problem(format!("segment {} follows one that ends at offset {end}", name.base)))?;
        }
        end = if FS.exists(&segment) {
            inspect_segment(&segment, checkpoint.as_ref(), visit)?
        } else {
            visit(Item::Problem(format!("{} is missing", segment.display()))).map(|()| None)?
        };
    }
    Ok(())
}

/// Returns the files that recovery would use: those that the checkpoint lists, and the later ones.
fn current_segments(directory: &Path, checkpoint: &Checkpoint, listed: Vec<PathBuf>) -> Vec<PathBuf> {
    let path_of = |saved: &SavedSegment| {
        let path = |stage| {
            directory.join(SegmentFileName { base: saved.summary.base, kind: FileKind::Log, stage }.to_string())
        };
        Some(path(saved.stage)).filter(|staged| FS.exists(staged)).unwrap_or_else(|| path(None))
    };
    let last = checkpoint.segments.last().map(|last| last.summary.base);
    let later = listed.into_iter().filter(|path| name_of(path).map(|name| name.base) > last);
    checkpoint.segments.iter().map(path_of).chain(later).collect()
}

/// Returns the offset at which the segment ends, if that is known.
fn inspect_segment(
    path: &Path,
    checkpoint: Option<&Checkpoint>,
    visit: &mut dyn FnMut(Item<'_>) -> io::Result<()>,
) -> io::Result<Option<Offset>> {
    let name = name_of(path);
    let base = name.map_or(Offset(0), |name| name.base);
    // The indexes are read first, because a running broker writes them after the batches.
    let mut offsets = read_index::<OffsetEntry>(path, FileKind::Index)?.into_iter().peekable();
    let mut times = read_index::<TimeEntry>(path, FileKind::TimeIndex)?.into_iter().peekable();
    let aborts = read_index::<AbortEntry>(path, FileKind::AbortIndex)?;
    let file = FS.open(path, OpenOptions::READ).context("open", path)?;
    let size = file.metadata()?.len;
    visit(Item::Segment { path, base, size })?;

    let all = checkpoint.map_or(&[][..], |checkpoint| &checkpoint.segments);
    let index = all.iter().position(|saved| saved.summary.base == base);
    let saved = index.map(|index| all[index].summary);
    // The checkpoint's end offset and epochs apply only to a segment that has not grown since.
    let complete = saved.filter(|saved| saved.size >= size);
    let epochs = checkpoint.filter(|_| complete.is_some()).map(|checkpoint| checkpoint.epochs.clone());
    let cursor = Cursor::new(file, complete.map_or(size, |saved| saved.size), SCAN_BYTES);
    let constraints = complete.map_or(BatchConstraints::UNKNOWN, |saved| saved.constraints(saved.next, epochs));
    let mut verifier = SegmentVerifier::new(cursor, 0, base, constraints);
    let mut end = Some(base);
    let mut damaged = false;
    let mut aborted = Vec::new();
    while let Some(item) = verifier.next_item().context("read", path)? {
        match item {
            ScanItem::Batch(info) => {
                let last = info.next - base - 1;
                offsets.next_if(|entry| (i64::from(entry.offset), u64::from(entry.position)) == (last, info.position));
                times.next_if(|entry| (i64::from(entry.offset), entry.timestamp) == (last, info.max_timestamp));
                aborted.extend(AbortedTransaction::ended_by(&info).map(Some));
                end = Some(info.next);
                let batch = Batch::parse(verifier.cursor.contents(&info)?).map_err(io::Error::other)?;
                visit(Item::Batch { position: info.position, batch })?;
            }
            ScanItem::Damage(damage) => {
                end = Some(damage.to).filter(|&to| to != NO_LIMIT);
                damaged = true;
                visit(Item::Damage { from: damage.from, to: end, start: damage.start, end: damage.end })?;
            }
        }
    }
    // A running broker holds the latest entries in memory, so only those that the checkpoint counts must be in the file.
    let aborts_match =
        aborted.starts_with(&aborts) && aborts.len() >= index.map_or(0, |index| all[index].abort_entries);
    // Entries may belong to damaged batches, but one with a wrong checksum is wrong in any case.
    let mismatches = [
        (FileKind::Index, offsets.len() > 0 && !damaged),
        (FileKind::TimeIndex, times.len() > 0 && !damaged),
        (FileKind::AbortIndex, (!aborts_match && !damaged) || aborts.contains(&None)),
    ];
    for (kind, is_mismatched) in mismatches {
        if is_mismatched {
            let index = path.display();
            let kind = kind.extension();
            visit(Item::Problem(format!("the .{kind} file of {index} does not match it; a broker rebuilds it")))?;
        }
    }
    Ok(complete.map(|saved| saved.next).or(end))
}

/// Reads a segment's index. A missing index has no entries.
fn read_index<E: Entry>(log: &Path, kind: FileKind) -> Result<Vec<E>, LogError> {
    let Some(name) = name_of(log) else { return Ok(Vec::new()) };
    let path = log.with_file_name(SegmentFileName { kind, ..name }.to_string());
    match FS.read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        read => Ok(decode_all(&read.context("read", &path)?)),
    }
}

fn name_of(path: &Path) -> Option<SegmentFileName> {
    SegmentFileName::parse(path.file_name()?.to_str()?)
}

fn not_a_log(path: &Path) -> LogError {
    let cause = "it is not a segment, a partition's directory or a set-aside tail";
    LogError::new("read", path, io::Error::new(io::ErrorKind::InvalidInput, cause))
}
