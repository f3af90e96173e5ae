//! The state of a log's flushed part, which its directory holds twice.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use highwater_metadata::{Offset, Timestamp, TopicId};
use serde::{Deserialize, Serialize};

use crate::checked_file;
use crate::epochs::Epochs;
use crate::producers::Producers;
use crate::segment::Summary;
use crate::survey::Damage;

/// The same bytes twice. The directory is changed to suit a checkpoint only once both are on disk, so after a crash
/// either will do.
pub(crate) const CHECKPOINT_FILES: [&str; 2] = ["checkpoint.json", "checkpoint.copy.json"];

/// A log as it was at its recovery point. Everything that it describes was on disk before it was.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    pub topic_id: TopicId,
    pub start: Offset,
    /// Never empty. The last one's end is the recovery point.
    pub segments: Vec<SavedSegment>,
    pub epochs: Epochs,
    pub producers: Producers,
    pub cleaned: Cleaned,
    pub purged_below: Offset,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SavedSegment {
    pub summary: Summary,
    pub offset_entries: usize,
    pub time_entries: usize,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub damage: Vec<Damage>,
    /// If staged files with this mark exist, they are the segment's, and have yet to be renamed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stage: Option<u64>,
}

/// How far compaction has come.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Cleaned {
    /// No key occurs twice below this offset.
    pub below: Offset,
    /// For each pass that left tombstones which are still there: the offset that it reached, and when. Both rise.
    pub tombstones: Vec<(Offset, Timestamp)>,
}

impl Checkpoint {
    /// The first sound copy. If there is a damaged one and no other, that is [`InvalidData`](io::ErrorKind::InvalidData).
    pub fn read(directory: &Path) -> io::Result<Option<Self>> {
        let read = |index: usize| checked_file::read(&directory.join(CHECKPOINT_FILES[index]));
        match read(0) {
            Ok(None) => read(1),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => read(1)?.ok_or(error).map(Some),
            first => first,
        }
    }

    /// Whether both copies are the same, or there is none.
    pub fn copies_agree(directory: &Path) -> io::Result<bool> {
        let [first, second] = CHECKPOINT_FILES.map(|name| match fs::read(directory.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            read => read.map(Some),
        });
        Ok(first? == second?)
    }

    /// Where the copies are written before they replace the current ones.
    pub fn drafts(directory: &Path) -> [PathBuf; 2] {
        CHECKPOINT_FILES.map(|name| directory.join(name).with_added_extension("tmp"))
    }

    /// With `flush`, it returns when they are on disk.
    pub fn write_drafts(&self, directory: &Path, flush: bool) -> io::Result<()> {
        let bytes = checked_file::encode(self)?;
        Self::drafts(directory).iter().try_for_each(|path| {
            let mut file = File::create(path)?;
            file.write_all(&bytes)?;
            if flush { file.sync_data() } else { Ok(()) }
        })
    }

    pub fn adopt_drafts(directory: &Path) -> io::Result<()> {
        Self::drafts(directory).iter().try_for_each(|draft| fs::rename(draft, draft.with_extension("")))
    }
}

impl Cleaned {
    pub fn truncate(&mut self, end: Offset) {
        self.below = self.below.min(end);
        self.tombstones.iter_mut().for_each(|(below, _)| *below = end.min(*below));
    }
}
