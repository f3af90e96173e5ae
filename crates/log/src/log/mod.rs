//! One partition's log. This file defines its state, and each of the other files implements one operation on it.

mod append;
mod clean;
mod clean_transactions;
mod flush;
mod read;
mod recover;
mod repair;
mod report;
mod retention;
mod rewrite;
mod scrub;
mod search;
mod slice;
mod snapshot;
mod transaction_spans;
mod transactions;
mod truncate;
mod warm;
mod window;
mod write;

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::settings::TopicSettings;
use highwater_metadata::{LeaderEpoch, LogEnd, Offset, PartitionId, ProducerId, Timestamp};

pub use append::Appended;
pub use clean::{CleanJob, Compacted};
pub use flush::{FlushJob, Flushed};
pub use repair::{RepairJob, RepairRange, RepairSource};
pub use report::ReportJob;
pub use rewrite::Rewrite;
pub use scrub::{ScrubJob, Scrubbed, SmallFiles};
pub use search::{Scan, ScanJob, SearchStep, TimeQuery, TimedOffset};
pub use slice::{CheckedSlice, Slice};
pub use snapshot::LogSnapshot;
pub use transaction_spans::SpanScan;
pub use transactions::{CommittedRead, TransactionScan};
pub use warm::WarmCheckpointJob;
pub use window::GapScan;
pub use write::{WriteJob, Written};

use crate::checkpoint::Cleaned;
use crate::epochs::LeaderEpochCache;
use crate::files::PartitionDir;
use crate::identity::TopicFile;
use crate::lazy_box::LazyBox;
use crate::producers::ProducerStateManager;
use crate::segment::Segment;
use crate::segment_list::SegmentList;
use crate::set_aside::SetAside;
use crate::transactions::UnstableTransactions;

/// The log of one replica. Methods that may wait for the disk say so.
#[derive(Debug)]
pub struct Log {
    set_aside: Arc<SetAside>,
    folder: Arc<PartitionDir>,
    /// Whether the directory is known not to be a copy under another name.
    has_confirmed_name: bool,
    settings: Arc<TopicSettings>,
    start: Offset,
    /// There is at least one segment, and each starts where the previous one ends. Appends go to the last, the active
    /// segment.
    segments: SegmentList,
    /// The end offset and end position of the active segment's latest batches. Reads at the tail need no index.
    recent: VecDeque<(Offset, u64)>,
    staged: LazyBox<append::Staged>,
    /// The restart point that was last read, after the log start offset that it is for.
    restart_point: Option<Box<(Offset, LogEnd)>>,
    epochs: LeaderEpochCache,
    /// The base offset of the last batch that was appended after a compaction gap, since the log was opened.
    last_gap: Offset,
    /// The latest epoch with its start offset, and the last gap, as last written to the epoch file.
    in_epoch_file: Option<((LeaderEpoch, Offset), Offset)>,
    /// From this offset on, recovery could not verify the batches' epochs against a checkpoint or the epoch file.
    unconfirmed_from: Option<Offset>,
    lost_in_recovery: bool,
    producers: ProducerStateManager,
    transactions: LazyBox<UnstableTransactions>,
    /// The offset after the last transactional batch or marker that was appended since the log was opened.
    last_transactional: Offset,
    cleaned: LazyBox<Cleaned>,
    purged_below: Offset,
    durability: LazyBox<flush::Durability>,
    /// Incremented by each truncation, which invalidates the jobs that began before it.
    generation: u64,
    /// Whether a failed write may have left bytes after the active segment's last batch.
    torn: bool,
    /// Whether its directory has been renamed, to be removed or set aside.
    pub(crate) moved: bool,
}

impl Log {
    pub fn id(&self) -> PartitionId {
        self.folder.partition
    }

    pub fn path(&self) -> &Path {
        &self.folder.path
    }

    /// Returns the log start offset, which is the first that consumers may read. It can lie inside a batch.
    pub fn start(&self) -> Offset {
        self.start
    }

    /// Returns the log end offset, which follows the last record that has been written.
    pub fn end(&self) -> Offset {
        self.segments.allocated().last().map_or(Offset(0), |active| active.summary.next)
    }

    pub fn log_end(&self) -> LogEnd {
        LogEnd { epoch: self.epochs.last(), offset: self.end() }
    }

    /// Returns the size of the batches in all segments, in bytes.
    pub fn size(&self) -> u64 {
        self.segments.allocated().iter().map(|segment| segment.summary.size).sum()
    }

    pub fn settings(&self) -> &Arc<TopicSettings> {
        &self.settings
    }

    pub fn set_settings(&mut self, settings: Arc<TopicSettings>) {
        self.settings = settings;
    }

    /// Returns the largest epoch not above `epoch` that has had batches, and its end offset. If there is no such epoch,
    /// the offset is the start of the first known epoch, or else the log end offset.
    pub fn epoch_end(&self, epoch: LeaderEpoch) -> LogEnd {
        self.epochs.end_of(epoch, self.end())
    }

    /// Returns the leader epoch of the record at `offset`, or the latest epoch if `offset` is past the end. Epochs are
    /// known from the record before the first segment on.
    pub fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        self.epochs.at(offset)
    }

    /// Returns the first offset with an epoch above `latest`, if recovery took that epoch from the batch's header
    /// alone.
    pub fn unconfirmed_epoch_after(&self, latest: LeaderEpoch) -> Option<Offset> {
        let offset = self.epoch_end(latest).offset;
        (offset < self.end() && self.unconfirmed_from.is_some_and(|from| from <= offset)).then_some(offset)
    }

    /// Returns whether recovery found that more than a torn write was lost.
    pub fn lost_in_recovery(&self) -> bool {
        self.lost_in_recovery
    }

    /// Records that the metadata confirms the directory's name. This does no I/O: if the topic file lacks the name, the
    /// next flush adds it.
    pub fn confirm_name(&mut self) {
        if !std::mem::replace(&mut self.has_confirmed_name, true) {
            self.durability.note_small_files_wrong();
        }
    }

    /// Returns whether the directory is known not to be a copy under another name.
    pub fn has_confirmed_name(&self) -> bool {
        self.has_confirmed_name
    }

    /// Returns whether the log has sequence numbers for this producer.
    pub fn knows_producer(&self, id: ProducerId) -> bool {
        self.producers.knows_sequence(id)
    }

    /// Drops the state of producers that have not written for `after` and have no open transaction, and returns their number.
    pub fn expire_producers(&mut self, now: Timestamp, after: Duration) -> usize {
        self.producers.expire(Timestamp(before(now, after)), |id| self.transactions.open_of(id).is_some())
    }

    /// Cancels the jobs and retires the files, so that this log never touches a new directory of the same name.
    pub(crate) fn close(&mut self) {
        self.generation += 1;
        self.staged.is_writing = false;
        self.discard_staged();
        self.durability.close();
        self.folder.warm_checkpoint.close();
        for file in self.segments.iter().chain(self.durability.pending_deletion()).flat_map(Segment::files) {
            file.retire();
        }
    }

    /// Returns the log of a directory that holds only its topic file.
    pub(crate) fn blank(
        set_aside: Arc<SetAside>,
        folder: Arc<PartitionDir>,
        has_confirmed_name: bool,
        settings: Arc<TopicSettings>,
    ) -> Self {
        Self {
            set_aside,
            segments: SegmentList::blank(folder.clone()),
            folder,
            has_confirmed_name,
            settings,
            start: Offset(0),
            recent: VecDeque::new(),
            staged: LazyBox::default(),
            restart_point: None,
            epochs: LeaderEpochCache::default(),
            last_gap: Offset(0),
            in_epoch_file: None,
            unconfirmed_from: None,
            lost_in_recovery: false,
            producers: ProducerStateManager::default(),
            transactions: LazyBox::default(),
            last_transactional: Offset(0),
            cleaned: LazyBox::default(),
            purged_below: Offset(0),
            durability: LazyBox::default(),
            generation: 0,
            torn: false,
            moved: false,
        }
    }

    fn topic_file(&self) -> TopicFile {
        TopicFile::of(&self.folder, self.has_confirmed_name)
    }

    fn active(&self) -> &Segment {
        self.segments.last().expect("a log has a segment")
    }

    fn active_mut(&mut self) -> &mut Segment {
        self.segments.last_mut().expect("a log has a segment")
    }

    /// Returns the base offset of the first segment, which is at or before the log start offset.
    fn base(&self) -> Offset {
        self.segments.allocated().first().map_or(Offset(0), |first| first.summary.base)
    }

    /// Returns the index of the segment that contains `offset`, or of the nearest one.
    fn segment_at(&self, offset: Offset) -> usize {
        self.segments.partition_point(|segment| segment.summary.base <= offset).saturating_sub(1)
    }

    /// Starts a new segment, unless the active one is empty. This does no I/O, and is put off during a write.
    fn roll(&mut self) {
        if self.staged.is_writing {
            self.staged.roll_wanted = true;
        } else if self.end() > self.active().summary.base && !self.torn && self.durability.is_open() {
            let sealed = self.active_mut();
            sealed.index_time();
            sealed.saved_size = None;
            let next = Segment::planned(&self.folder, self.end(), None);
            self.segments.push(next);
            self.recent.clear();
        }
    }
}

/// Returns the timestamp that lies `duration` before `now`.
fn before(now: Timestamp, duration: Duration) -> i64 {
    now.0.saturating_sub(millis(duration))
}

fn millis(duration: Duration) -> i64 {
    i64::try_from(duration.as_millis()).unwrap_or(i64::MAX)
}
