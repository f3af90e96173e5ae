//! The two small files of a partition's directory: the topic that it belongs to, and the state of its flushed part.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use highwater_metadata::directory::{encode_versioned, read_versioned};
use highwater_metadata::{Offset, Timestamp, TopicId};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::epochs::Epochs;
use crate::producers::Producers;
use crate::segment::Summary;
use crate::survey::Damage;

pub(crate) const TOPIC_FILE: &str = "topic.json";
pub(crate) const CHECKPOINT_FILE: &str = "checkpoint.json";
pub(crate) const DRAFT_FILE: &str = "checkpoint.json.tmp";
const VERSION: u32 = 1;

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
    /// Damage is [`InvalidData`](io::ErrorKind::InvalidData).
    pub fn read(directory: &Path) -> io::Result<Option<Self>> {
        read_checked(&directory.join(CHECKPOINT_FILE))
    }

    /// Writes it beside the current one.
    pub fn write_draft(&self, directory: &Path) -> io::Result<File> {
        let mut file = File::create(directory.join(DRAFT_FILE))?;
        file.write_all(&encode_checked(self)?)?;
        Ok(file)
    }
}

impl Cleaned {
    pub fn truncate(&mut self, end: Offset) {
        self.below = self.below.min(end);
        self.tombstones.iter_mut().for_each(|(below, _)| *below = end.min(*below));
    }
}

/// Not durable until the log's first checkpoint.
pub(crate) fn write_topic_id(directory: &Path, topic_id: TopicId) -> io::Result<()> {
    fs::write(directory.join(TOPIC_FILE), encode_checked(&Identity { topic_id })?)
}

/// `None` if a power cut came before the first checkpoint. After that, the checkpoint has a second copy.
pub(crate) fn read_topic_id(directory: &Path) -> io::Result<Option<TopicId>> {
    let identity = match read_checked::<Identity>(&directory.join(TOPIC_FILE)) {
        Err(error) if error.kind() != io::ErrorKind::InvalidData => return Err(error),
        Ok(Some(identity)) => Some(identity),
        _ => read_checked(&directory.join(CHECKPOINT_FILE))?,
    };
    Ok(identity.map(|identity| identity.topic_id))
}

#[derive(Serialize, Deserialize)]
struct Identity {
    topic_id: TopicId,
}

/// A flipped bit in a digit leaves valid JSON, hence the checksum.
#[derive(Serialize, Deserialize)]
struct Checked {
    crc32c: u32,
    state: Box<RawValue>,
}

fn encode_checked(state: &impl Serialize) -> io::Result<Vec<u8>> {
    let state = serde_json::value::to_raw_value(state)?;
    encode_versioned(VERSION, &Checked { crc32c: crc32c::crc32c(state.get().as_bytes()), state })
}

fn read_checked<T: serde::de::DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    let Some(Checked { crc32c, state }) = read_versioned(path, VERSION)? else { return Ok(None) };
    if crc32c != crc32c::crc32c(state.get().as_bytes()) {
        let message = format!("{} does not match its checksum", path.display());
        return Err(io::Error::new(io::ErrorKind::InvalidData, message));
    }
    Ok(Some(serde_json::from_str(state.get())?))
}
