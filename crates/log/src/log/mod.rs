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
mod slice;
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
pub use repair::{RepairJob, Wanted};
pub use rewrite::Rewrite;
pub use scrub::{ScrubJob, Scrubbed, SmallFiles};
pub use search::{Scan, ScanJob, Searched, TimeQuery, TimedOffset};
pub use slice::{CheckedSlice, Slice};

use crate::checkpoint::Cleaned;
use crate::epochs::Epochs;
use crate::error::Context;
use crate::files::Folder;
use crate::identity::Identity;
use crate::producers::Producers;
use crate::segment::Segment;
use crate::{LogError, Storage};

/// One replica's records. Methods that can block for long say so.
#[derive(Debug)]
pub struct Log {
    storage: Storage,
    folder: Arc<Folder>,
    id: PartitionId,
    identity: Identity,
    settings: Arc<TopicSettings>,
    start: Offset,
    /// Never empty, and each begins where the one before ends. Appends go to the last, the active one.
    segments: Vec<Segment>,
    /// Where the active segment's latest batches end, as offset and position. Reads at the tail need nothing else.
    recent: VecDeque<(Offset, u64)>,
    epochs: Epochs,
    /// The base offset of the last batch that this run has appended after a gap.
    last_gap: Offset,
    /// The last epoch with its start, and the last gap, as this run has written them to the epoch file.
    in_epoch_file: Option<((LeaderEpoch, Offset), Offset)>,
    /// From here on, recovery had nothing but the batches themselves to tell their epochs.
    unconfirmed_from: Option<Offset>,
    lost_in_recovery: bool,
    producers: Producers,
    cleaned: Cleaned,
    purged_below: Offset,
    durability: flush::Durability,
    /// Rises with each truncation, which voids the jobs that began before it.
    generation: u64,
    /// Whether a failed write may have left bytes after the active segment's last batch.
    torn: bool,
    /// Whether its directory has been renamed, to be removed or set aside.
    pub(crate) moved: bool,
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

    /// The first offset with an epoch above `latest`, if nothing but that batch's own header vouches for the epoch.
    pub fn unconfirmed_epoch_after(&self, latest: LeaderEpoch) -> Option<Offset> {
        let offset = self.epoch_end(latest).offset;
        (offset < self.end() && self.unconfirmed_from.is_some_and(|from| from <= offset)).then_some(offset)
    }

    /// Whether recovery found that it has lost more than an unfinished write.
    pub fn lost_in_recovery(&self) -> bool {
        self.lost_in_recovery
    }

    /// The metadata has shown that the directory's name is the partition's. It does no I/O: if the topic file lacks
    /// the name, the next flush adds it.
    pub fn confirm_name(&mut self) {
        if self.identity.directory.is_none() {
            self.identity.directory = Some(self.folder.name());
            self.durability.note_small_files_wrong();
        }
    }

    /// Whether the directory is known not to be a copy under another name.
    pub fn has_confirmed_name(&self) -> bool {
        self.identity.directory.is_some()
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
        identity: Identity,
        settings: Arc<TopicSettings>,
    ) -> Result<Self, LogError> {
        folder.cache.with_room(|| identity.write(&folder.path)).context("write the topic id of", &folder.path)?;
        let mut log = Self::without_segments(storage, folder, identity, settings);
        log.segments = vec![Segment::planned(&log.folder, Offset(0), None)];
        log.active().log.create()?;
        Ok(log)
    }

    /// Lets go of the directory, so that nothing touches another that takes its name.
    pub(crate) fn close(&mut self) {
        self.generation += 1;
        self.durability.close();
        for file in self.segments.iter().chain(self.durability.doomed()).flat_map(Segment::files) {
            file.retire();
        }
    }

    fn without_segments(
        storage: Storage,
        folder: Arc<Folder>,
        identity: Identity,
        settings: Arc<TopicSettings>,
    ) -> Self {
        Self {
            storage,
            id: folder.partition,
            folder,
            identity,
            settings,
            start: Offset(0),
            segments: Vec::new(),
            recent: VecDeque::new(),
            epochs: Epochs::default(),
            last_gap: Offset(0),
            in_epoch_file: None,
            unconfirmed_from: None,
            lost_in_recovery: false,
            producers: Producers::default(),
            cleaned: Cleaned::default(),
            purged_below: Offset(0),
            durability: flush::Durability::default(),
            generation: 0,
            torn: false,
            moved: false,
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
