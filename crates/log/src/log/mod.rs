//! One partition's log. This file has its state; each of the others has one thing that is done to it.

mod append;
mod clean;
mod flush;
mod read;
mod recover;
mod repair;
mod retention;
mod rewrite;
mod scrub;
mod search;
mod truncate;

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::settings::TopicSettings;
use highwater_metadata::{LeaderEpoch, LogEnd, Offset, PartitionId, ProducerId, Timestamp};

pub use append::Appended;
pub use clean::{CleanJob, Compacted};
pub use flush::{FlushJob, Flushed};
pub use read::Slice;
pub use repair::{RepairJob, Wanted};
pub use rewrite::Rewrite;
pub use scrub::{ScrubJob, Scrubbed};
pub use search::{Scan, ScanJob, Searched, TimeQuery, TimedOffset};

use crate::checkpoint::Cleaned;
use crate::epochs::Epochs;
use crate::files::Folder;
use crate::producers::Producers;
use crate::segment::Segment;
use crate::{LogError, Storage};

/// One replica's records. Methods that can block for long say so.
#[derive(Debug)]
pub struct Log {
    storage: Storage,
    folder: Arc<Folder>,
    id: PartitionId,
    settings: Arc<TopicSettings>,
    start: Offset,
    /// Never empty, and each begins where the one before ends. Appends go to the last, the active one.
    segments: Vec<Segment>,
    /// Where the active segment's latest batches end, as offset and position. Reads at the tail need nothing else.
    recent: VecDeque<(Offset, u64)>,
    epochs: Epochs,
    producers: Producers,
    cleaned: Cleaned,
    purged_below: Offset,
    durability: flush::Durability,
    /// Rises with each truncation, which voids the jobs that began before it.
    generation: u64,
    /// Whether a failed write may have left bytes after the active segment's last batch.
    torn: bool,
}

impl Log {
    pub fn id(&self) -> PartitionId {
        self.id
    }

    pub fn path(&self) -> &Path {
        &self.folder.path
    }

    /// The first offset that consumers may read. It can lie inside a batch.
    pub fn start(&self) -> Offset {
        self.start
    }

    /// The offset that the next record gets.
    pub fn end(&self) -> Offset {
        self.active().summary.next
    }

    pub fn log_end(&self) -> LogEnd {
        LogEnd { epoch: self.epochs.last(), offset: self.end() }
    }

    /// The size of the batches in all segments, in bytes.
    pub fn size(&self) -> u64 {
        self.segments.iter().map(|segment| segment.summary.size).sum()
    }

    pub fn settings(&self) -> &Arc<TopicSettings> {
        &self.settings
    }

    pub fn set_settings(&mut self, settings: Arc<TopicSettings>) {
        self.settings = settings;
    }

    /// The largest epoch not above `epoch` that has had batches, and where it ends. If there is none: no epoch, and
    /// the offset where the first known one starts, or else the log end.
    pub fn epoch_end(&self, epoch: LeaderEpoch) -> LogEnd {
        self.epochs.end_of(epoch, self.end())
    }

    /// The epoch of the record at `offset`, or the last epoch if that is past the end. It is known from the record
    /// before the first segment on.
    pub fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        self.epochs.at(offset)
    }

    /// Whether the producer's next batch will be checked against its last.
    pub fn knows_producer(&self, id: ProducerId) -> bool {
        self.producers.get(id).is_some()
    }

    /// Forgets the producers that have not written for `after`, and returns how many there were.
    pub fn expire_producers(&mut self, now: Timestamp, after: Duration) -> usize {
        self.producers.expire(Timestamp(before(now, after)))
    }

    pub(crate) fn create(
        storage: Storage,
        folder: Arc<Folder>,
        id: PartitionId,
        settings: Arc<TopicSettings>,
    ) -> Result<Self, LogError> {
        let mut log = Self::without_segments(storage, folder, id, settings);
        log.segments = vec![Segment::planned(&log.folder, Offset(0), None)];
        log.active().log.create()?;
        Ok(log)
    }

    /// Lets go of the directory, so that nothing touches another that takes its name. Returns false if it had already.
    pub(crate) fn close(&mut self) -> bool {
        self.generation += 1;
        let was_open = self.durability.close();
        for file in self.segments.iter().chain(self.durability.doomed()).flat_map(Segment::files) {
            file.retire();
        }
        was_open
    }

    fn without_segments(storage: Storage, folder: Arc<Folder>, id: PartitionId, settings: Arc<TopicSettings>) -> Self {
        Self {
            storage,
            folder,
            id,
            settings,
            start: Offset(0),
            segments: Vec::new(),
            recent: VecDeque::new(),
            epochs: Epochs::default(),
            producers: Producers::default(),
            cleaned: Cleaned::default(),
            purged_below: Offset(0),
            durability: flush::Durability::default(),
            generation: 0,
            torn: false,
        }
    }

    fn active(&self) -> &Segment {
        self.segments.last().expect("a log has a segment")
    }

    fn active_mut(&mut self) -> &mut Segment {
        self.segments.last_mut().expect("a log has a segment")
    }

    /// Where the first segment begins, at or before the start.
    fn base(&self) -> Offset {
        self.segments[0].summary.base
    }

    /// The segment that covers `offset`, or the nearest one.
    fn segment_at(&self, offset: Offset) -> usize {
        self.segments.partition_point(|segment| segment.summary.base <= offset).saturating_sub(1)
    }

    /// Starts a new segment, unless the active one is empty. It does no I/O.
    fn roll(&mut self) {
        if self.end() > self.active().summary.base && !self.torn && self.durability.is_open() {
            let sealed = self.active_mut();
            sealed.index_time();
            sealed.saved_size = None;
            self.segments.push(Segment::planned(&self.folder, self.end(), None));
            self.recent.clear();
            self.durability.note_change();
        }
    }
}

/// The timestamp that lies `duration` before `now`.
fn before(now: Timestamp, duration: Duration) -> i64 {
    now.0.saturating_sub(millis(duration))
}

fn millis(duration: Duration) -> i64 {
    i64::try_from(duration.as_millis()).unwrap_or(i64::MAX)
}
