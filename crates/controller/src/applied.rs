//! The metadata that this voter has applied, and the latest entries that led to it.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use highwater_metadata::{MetadataImage, MetadataOffset};
use highwater_rpc::controller::v1::Identity;
use highwater_rpc::raft::v1::Decision;
use tokio::time::Instant;

/// The state that this voter has applied.
#[derive(Default)]
pub(crate) struct AppliedState {
    pub image: Arc<MetadataImage>,
    /// The entry that creates the cluster sets this.
    pub identity: Option<Identity>,
    /// The latest entries, for brokers that are nearly up to date.
    recent: VecDeque<Step>,
    recent_bytes: usize,
    /// The time of the oldest entry that is in no snapshot yet, and the total size of such entries.
    pub unsaved: Option<(Instant, u64)>,
}

/// One applied entry. Positions are not consecutive, because openraft's own entries lie between them.
struct Step {
    from: MetadataOffset,
    to: MetadataOffset,
    entry: Bytes,
}

const RECENT_ENTRIES: usize = 1024;
const RECENT_BYTES: usize = 16 << 20;

impl AppliedState {
    pub fn from_snapshot(image: Arc<MetadataImage>, identity: Option<Identity>) -> Self {
        Self { image, identity, ..Self::default() }
    }

    /// Returns the entry that follows `position`, with its own position, if it is still in memory.
    pub fn entry_after(&self, position: MetadataOffset) -> Option<(MetadataOffset, Bytes)> {
        let step = &self.recent[self.recent.binary_search_by_key(&position, |step| step.from).ok()?];
        Some((step.to, step.entry.clone()))
    }

    pub fn advance(&mut self, image: MetadataImage, decision: Decision) {
        let bytes = decision.entry.len();
        self.recent.push_back(Step { from: self.image.position, to: image.position, entry: decision.entry });
        self.recent_bytes += bytes;
        self.image = Arc::new(image);
        self.identity = self.identity.take().or(decision.founding);
        self.unsaved.get_or_insert_with(|| (Instant::now(), 0)).1 += bytes as u64;
        self.forget_beyond(RECENT_ENTRIES);
    }

    pub fn forget_beyond(&mut self, entries: usize) {
        while self.recent.len() > entries || (self.recent_bytes > RECENT_BYTES && self.recent.len() > 1) {
            self.recent_bytes -= self.recent.pop_front().map_or(0, |step| step.entry.len());
        }
    }
}
