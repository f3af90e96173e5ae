//! The warm checkpoint: the state of a log's unflushed part, which spares recovery from reading it after a kill.
//!
//! Neither the file nor what it describes is synced. So it counts only while the kernel still holds the same segment
//! files, and is removed before anything that it describes is taken back.

use std::path::Path;

use highwater_env::fs::Fs;
use highwater_metadata::Offset;
use serde::{Deserialize, Serialize};

use crate::checked_file;
use crate::epochs::LeaderEpochCache;
use crate::index::SavedIndex;
use crate::producers::ProducerStateManager;
use crate::segment::SegmentSummary;
use crate::transactions::UnstableTransactions;
use crate::warm_checkpoint_file::WARM_CHECKPOINT_FILE;

/// What appends have changed since the checkpoint.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct WarmCheckpoint {
    /// The segments from the checkpoint's last one on.
    pub segments: Vec<WarmSegment>,
    /// The position of the last segment's last batch.
    pub last_batch: u64,
    pub epochs: LeaderEpochCache,
    pub producers: ProducerStateManager,
    pub transactions: UnstableTransactions,
    pub last_gap: Offset,
    pub purged_below: Offset,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct WarmSegment {
    /// The [name](highwater_env::PageCache::identify) of the `.log` file in the page cache.
    pub cached_as: String,
    pub summary: SegmentSummary,
    pub offsets: SavedIndex,
    pub times: SavedIndex,
    pub aborted: SavedIndex,
}

impl WarmCheckpoint {
    /// Reads the file, or returns `None` if it is missing, damaged or of a later version.
    pub fn read(fs: &dyn Fs, directory: &Path) -> Option<Self> {
        checked_file::read(fs, &directory.join(WARM_CHECKPOINT_FILE)).ok()?
    }
}
