//! The checkpoint: the state of a log's flushed part, stored twice in the partition's directory.

use std::io;
use std::path::{Path, PathBuf};

use highwater_env::fs::{Fs, OpenOptions, if_present};
use highwater_metadata::{Offset, Timestamp, TopicId};
use serde::{Deserialize, Serialize};

use crate::checked_file;
use crate::epochs::LeaderEpochCache;
use crate::lazy_box::shared_default;
use crate::producers::ProducerStateManager;
use crate::segment::SavedSegment;
use crate::transactions::UnstableTransactions;

/// Both files hold the same bytes. Segments are removed or renamed only after both are on disk, so after a crash either
/// copy is safe to use.
pub(crate) const CHECKPOINT_FILES: [&str; 2] = ["checkpoint.json", "checkpoint.copy.json"];

/// The state of a log at its recovery point. All the data that it describes was flushed before it was written.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    pub topic_id: TopicId,
    pub start: Offset,
    /// There is at least one segment. The end of the last one is the recovery point.
    pub segments: Vec<SavedSegment>,
    pub epochs: LeaderEpochCache,
    pub producers: ProducerStateManager,
    #[serde(default, skip_serializing_if = "UnstableTransactions::is_unused")]
    pub transactions: UnstableTransactions,
    pub cleaned: Cleaned,
    pub purged_below: Offset,
}

/// The progress of the log cleaner.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Cleaned {
    /// No key occurs twice below this offset.
    pub below: Offset,
    /// For each cleaner pass whose tombstones are still in the log, the offset that it reached and its time. Both
    /// increase along the list.
    pub tombstones: Vec<(Offset, Timestamp)>,
}

shared_default!(Cleaned);

impl Checkpoint {
    /// Reads the first valid copy. Fails with [`InvalidData`](io::ErrorKind::InvalidData) if every existing copy is
    /// damaged.
    pub fn read(fs: &dyn Fs, directory: &Path) -> io::Result<Option<Self>> {
        let read = |index: usize| checked_file::read(fs, &directory.join(CHECKPOINT_FILES[index]));
        match read(0) {
            Ok(None) => read(1),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => read(1)?.ok_or(error).map(Some),
            first => first,
        }
    }

    /// Returns whether both copies are identical or both are missing.
    pub fn copies_agree(fs: &dyn Fs, directory: &Path) -> io::Result<bool> {
        let [first, second] = CHECKPOINT_FILES.map(|name| if_present(fs.read(&directory.join(name))));
        Ok(first? == second?)
    }

    /// Returns the temporary paths to which the copies are written before they replace the current ones.
    pub fn temp_paths(directory: &Path) -> [PathBuf; 2] {
        CHECKPOINT_FILES.map(|name| directory.join(name).with_added_extension("tmp"))
    }

    /// Writes both temporary files. With `flush`, it also syncs them.
    pub fn write_temp_files(&self, fs: &dyn Fs, directory: &Path, flush: bool) -> io::Result<()> {
        let bytes = checked_file::encode(self)?;
        Self::temp_paths(directory).iter().try_for_each(|path| {
            let file = fs.open(path, OpenOptions::TRUNCATE)?;
            file.write_all_at(&bytes, 0)?;
            if flush { file.sync_data() } else { Ok(()) }
        })
    }

    pub fn commit_temp_files(fs: &dyn Fs, directory: &Path) -> io::Result<()> {
        Self::temp_paths(directory).iter().try_for_each(|temp_path| fs.rename(temp_path, &temp_path.with_extension("")))
    }
}

impl Cleaned {
    pub fn truncate(&mut self, end: Offset) {
        self.below = self.below.min(end);
        self.tombstones.iter_mut().for_each(|(below, _)| *below = end.min(*below));
    }
}
