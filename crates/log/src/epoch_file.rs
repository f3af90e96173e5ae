//! The file against which recovery holds the offsets and epochs of the batches after the recovery point.
//!
//! It is written before the first batch of each leader epoch, and flushed before that batch counts as flushed.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use highwater_metadata::{Offset, TopicId};
use serde::{Deserialize, Serialize};

use crate::checked_file;
use crate::epochs::Epochs;

pub(crate) const EPOCH_FILE: &str = "epochs.json";

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct EpochFile {
    pub topic_id: TopicId,
    pub epochs: Epochs,
    /// No batch after the recovery point follows a gap that ends later than this.
    pub last_gap: Offset,
}

impl EpochFile {
    /// `None` if it is missing or damaged.
    pub fn read(directory: &Path) -> io::Result<Option<Self>> {
        checked_file::read_if_sound(&directory.join(EPOCH_FILE))
    }

    /// It writes in place, because an append waits for it and a rename can wait for the disk.
    pub fn write(&self, directory: &Path) -> io::Result<()> {
        let mut file = File::options().write(true).create(true).truncate(false).open(directory.join(EPOCH_FILE))?;
        let mut bytes = checked_file::encode(self)?;
        bytes.resize(bytes.len().max(file.metadata()?.len() as usize), b' ');
        file.write_all(&bytes)
    }
}
