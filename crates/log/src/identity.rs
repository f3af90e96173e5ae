//! The file that says which partition a directory holds.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use highwater_metadata::TopicId;
use highwater_metadata::directory::replace_file;
use serde::{Deserialize, Serialize};

use crate::checked_file;
use crate::checkpoint::CHECKPOINT_FILES;
use crate::epoch_file::EPOCH_FILE;

pub(crate) const TOPIC_FILE: &str = "topic.json";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub topic_id: TopicId,
    /// The directory's own name, which tells it from a copy under another.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub directory: Option<String>,
}

impl Identity {
    /// Each small file of a partition has the topic id, so any sound one will do.
    pub fn read(directory: &Path) -> io::Result<Option<Self>> {
        let mut names = [TOPIC_FILE, EPOCH_FILE].into_iter().chain(CHECKPOINT_FILES);
        names.find_map(|name| checked_file::read_if_sound(&directory.join(name)).transpose()).transpose()
    }

    /// It is not durable until it is [saved](Self::save).
    pub fn write(&self, directory: &Path) -> io::Result<()> {
        fs::write(directory.join(TOPIC_FILE), checked_file::encode(self)?)
    }

    pub fn is_stored(&self, directory: &Path) -> io::Result<bool> {
        Ok(checked_file::read_if_sound(&directory.join(TOPIC_FILE))?.as_ref() == Some(self))
    }

    /// Replaces the file if it says anything else, and returns it for a flush.
    pub fn save(&self, directory: &Path) -> io::Result<File> {
        let path = directory.join(TOPIC_FILE);
        if !self.is_stored(directory)? {
            replace_file(&path, &checked_file::encode(self)?)?;
        }
        File::open(path)
    }
}
