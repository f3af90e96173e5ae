//! The leader epoch file. Recovery uses it to verify the offsets and epochs of the batches after the recovery point.
//!
//! The file is written before the first batch of each leader epoch, and flushed before that batch counts as flushed.

use std::io;
use std::path::Path;

use highwater_env::fs::Fs;
use highwater_metadata::{Offset, TopicId};
use serde::{Deserialize, Serialize};

use crate::checked_file;
use crate::epochs::LeaderEpochCache;

pub(crate) const EPOCH_FILE: &str = "epochs.json";

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct EpochFile {
    pub topic_id: TopicId,
    pub epochs: LeaderEpochCache,
    /// After the recovery point, no compaction gap ends later than this offset.
    pub last_gap: Offset,
}

impl EpochFile {
    /// Reads the file, or returns `None` if it is missing or damaged.
    pub fn read(fs: &dyn Fs, directory: &Path) -> io::Result<Option<Self>> {
        checked_file::read_if_valid(fs, &directory.join(EPOCH_FILE))
    }

    /// Overwrites the file in place. An append waits for this call, and a rename could block on the disk.
    pub fn write(&self, fs: &dyn Fs, directory: &Path) -> io::Result<()> {
        checked_file::overwrite(fs, &directory.join(EPOCH_FILE), checked_file::encode(self)?)
    }
}
