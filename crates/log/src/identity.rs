//! The topic file, which records the partition that a directory holds. Kafka's counterpart is `partition.metadata`.

use std::io;
use std::path::Path;
use std::sync::Arc;

use highwater_env::fs::{File, Fs, OpenOptions};
use highwater_metadata::TopicId;
use serde::{Deserialize, Serialize};

use crate::checked_file;
use crate::checkpoint::CHECKPOINT_FILES;
use crate::epoch_file::EPOCH_FILE;
use crate::files::PartitionDir;

pub(crate) const TOPIC_FILE: &str = "topic.json";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct TopicFile {
    pub topic_id: TopicId,
    /// The directory's original name, which is used to detect a copy under another name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub directory: Option<String>,
}

impl TopicFile {
    pub fn of(folder: &PartitionDir, has_confirmed_name: bool) -> Self {
        Self { topic_id: folder.partition.topic, directory: has_confirmed_name.then(|| folder.name()) }
    }

    /// Reads the topic id from the first valid file that has it: the topic file, the epoch file or a checkpoint.
    pub fn read(fs: &dyn Fs, directory: &Path) -> io::Result<Option<Self>> {
        let mut names = [TOPIC_FILE, EPOCH_FILE].into_iter().chain(CHECKPOINT_FILES);
        names.find_map(|name| checked_file::read_if_valid(fs, &directory.join(name)).transpose()).transpose()
    }

    /// Writes the file without syncing it. [`save`](Self::save) makes it durable.
    pub fn write(&self, fs: &dyn Fs, directory: &Path) -> io::Result<()> {
        fs.write(&directory.join(TOPIC_FILE), &checked_file::encode(self)?)
    }

    pub fn is_stored(&self, fs: &dyn Fs, directory: &Path) -> io::Result<bool> {
        Ok(checked_file::read_if_valid(fs, &directory.join(TOPIC_FILE))?.as_ref() == Some(self))
    }

    /// Replaces the file if its contents differ, and returns it so that the caller can sync it.
    pub fn save(&self, fs: &dyn Fs, directory: &Path) -> io::Result<Arc<dyn File>> {
        let path = directory.join(TOPIC_FILE);
        if !self.is_stored(fs, directory)? {
            fs.replace_file(&path, &checked_file::encode(self)?)?;
        }
        fs.open(&path, OpenOptions::READ)
    }
}
