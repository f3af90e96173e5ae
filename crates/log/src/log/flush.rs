//! Flushes a log without holding its lock.
//!
//! A plain flush syncs what has been appended. A flush with a checkpoint also moves the recovery point, and commits every
//! other change. That is the only place where retention and compaction remove or rename files.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use highwater_env::fs::{File, OpenOptions};
use highwater_metadata::Offset;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Log;
use crate::LogError;
use crate::checkpoint::{Checkpoint, Cleaned};
use crate::epoch_file::EPOCH_FILE;
use crate::error::Context;
use crate::files::{FileCache, PartitionDir, SegmentFile};
use crate::identity::{TOPIC_FILE, TopicFile};
use crate::lazy_box::shared_default;
use crate::segment::Segment;

/// After this many bytes, or this much time, a flush also writes a checkpoint. This bounds the work of recovery.
const CHECKPOINT_BYTES: u64 = 64 << 20;
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(60);
/// A checkpoint lists every producer. With more than a few, appends pay for one only when this many bytes have been
/// written for each, which keeps its share of their cost the same however many producers there are.
const BYTES_PER_PRODUCER: u64 = 8 << 10;
const FEW_PRODUCERS: usize = 100;
/// With fewer logs than this, each is flushed by itself. That avoids `syncfs`, which also waits for other programs'
/// writes.
const MANY_LOGS: usize = 32;

/// A flush that runs without the log's lock. See [`Log::begin_flush`].
#[derive(Debug)]
pub struct FlushJob {
    flush_lock: Arc<Mutex<FlushState>>,
    folder: Arc<PartitionDir>,
    job_id: u64,
    generation: u64,
    end: Offset,
    active: Arc<SegmentFile>,
    /// The segments to flush together with their indexes. Only a flush with a checkpoint has the active one among them.
    unsaved: Vec<Segment>,
    /// Whether a segment that holds records may lack a durable name.
    has_new_files: bool,
    /// The number of writes of the epoch file, if some have yet to be flushed.
    epoch_file_writes: Option<u64>,
    save: Option<Box<CheckpointWrite>>,
}

/// The result of a [`FlushJob`], for [`Log::finish_flush`].
#[derive(Debug)]
#[must_use]
pub struct Flushed(Option<FlushJob>);

/// Tracks which parts of a log's state in memory are not on disk yet.
#[derive(Debug, Default)]
pub(super) struct Durability {
    pub flushed: Offset,
    /// The log start offset in the checkpoint.
    pub start: Offset,
    /// Segments below the log start offset, which the next checkpoint deletes.
    pub expired: Vec<Segment>,
    /// Segments that staged ones have replaced, which the next checkpoint deletes.
    pub replaced: Vec<Segment>,
    /// Whether the checkpoint on disk describes batches that have been truncated. Appends are refused until it is
    /// replaced.
    pub checkpoint_stale: bool,
    /// The number of writes of the epoch file since the log was opened, and the number of those that are flushed.
    pub epoch_file_writes: u64,
    flushed_epoch_file_writes: u64,
    flush_lock: Arc<Mutex<FlushState>>,
    last_job_id: u64,
    /// The size of the batches that have been written since the last checkpoint was begun.
    pub bytes_since_checkpoint: u64,
    pub bytes_since_warm_checkpoint: u64,
    /// The base offset of the checkpoint's last segment.
    pub last_checkpointed_base: Offset,
    /// Counts the changes that only a checkpoint makes durable.
    pub changes: u64,
    saved_changes: u64,
    /// The time when a checkpoint was last read or written. It is reset if the topic file or a checkpoint turns out to
    /// be wrong.
    saved_at: Option<Instant>,
    closed: bool,
}

// Whatever uses `flush_lock` also changes `last_job_id`, so no two logs share that lock.
shared_default!(Durability);

/// The state that a log's flush jobs share. A job holds its lock while it changes the directory.
#[derive(Debug, Default)]
struct FlushState {
    /// Jobs with an id up to this one are obsolete, and do nothing.
    job_id: u64,
    /// The first fsync error. After one, the kernel may drop the dirty pages and let the next fsync succeed, so no
    /// later fsync can be trusted.
    failure: Option<String>,
}

#[derive(Debug)]
struct CheckpointWrite {
    checkpoint: Checkpoint,
    changes: u64,
    /// This is set if the directory or its topic file may not be durable yet.
    identity: Option<TopicFile>,
    expired: Vec<Segment>,
    replaced: Vec<Segment>,
}

impl Log {
    /// Returns the offset below which every record is on disk.
    pub fn flushed(&self) -> Offset {
        self.durability.flushed
    }

    /// Returns the log start offset that would survive a crash.
    pub fn durable_start(&self) -> Offset {
        self.durability.start.min(self.start)
    }

    /// Returns whether at least `flush.messages` records are unflushed. They must not be acknowledged before a flush.
    pub fn flush_required(&self) -> bool {
        self.settings.flush_messages.is_some_and(|limit| (self.end() - self.flushed()) as u64 >= limit.max(1))
    }

    /// Returns how many bytes of batches a flush has to write at most.
    pub fn unsaved_bytes(&self) -> u64 {
        let unsaved = |segment: &Segment| segment.summary.size.saturating_sub(segment.saved_size.unwrap_or(0));
        self.segments.allocated().iter().map(unsaved).sum()
    }

    /// Returns whether the segments or the log start offset have changed, so that a background flush should run.
    pub fn flush_wanted(&self) -> bool {
        let has_rolled = matches!(self.segments.allocated(), [.., sealed, _] if !sealed.is_saved());
        (has_rolled || self.durability.has_unsaved_changes()) && self.durability.is_open()
    }

    /// Returns a job that makes the whole log durable, or `None` if it already is.
    pub fn begin_flush(&mut self) -> Option<FlushJob> {
        if !self.flush_wanted() && (self.flushed() == self.end() || !self.durability.is_open()) {
            return None;
        }
        Some(self.flush_job(self.is_checkpoint_due()))
    }

    /// Like [`begin_flush`](Self::begin_flush), but always writes a checkpoint, so that the next start has nothing to
    /// recover.
    pub fn begin_checkpoint(&mut self) -> Option<FlushJob> {
        let is_blank = self.segments.allocated().len() <= 1 && self.size() == 0;
        let behind = self.flush_wanted() || !(is_blank || self.active().is_saved());
        (behind && self.durability.is_open()).then(|| self.flush_job(true))
    }

    pub fn finish_flush(&mut self, flushed: Flushed) {
        let Some(job) = flushed.0.filter(|job| job.generation == self.generation) else { return };
        let durability = &mut *self.durability;
        durability.flushed = durability.flushed.max(job.end);
        durability.flushed_epoch_file_writes =
            durability.flushed_epoch_file_writes.max(job.epoch_file_writes.unwrap_or(0));
        if let Some(save) = job.save {
            if save.changes < durability.saved_changes {
                return;
            }
            durability.note_checkpoint_written(&save);
        }
        for saved in &job.unsaved {
            let index = self.segment_at(saved.summary.base);
            let segment = &mut self.segments[index];
            if segment.is(saved) {
                segment.catch_up_with(saved);
                let same_indexes = Arc::ptr_eq(&segment.offsets.file, &saved.offsets.file);
                // Rolling a segment adds a time index entry without adding a batch.
                let sealed_since = segment.summary.size == saved.summary.size && segment.summary != saved.summary;
                if same_indexes && !sealed_since {
                    segment.saved_size = Some(saved.summary.size);
                    segment.stage = None;
                }
            }
        }
    }

    /// Blocks until a checkpoint is on disk.
    pub(super) fn save_now(&mut self) -> Result<(), LogError> {
        let flushed = self.flush_job(true).run()?;
        self.finish_flush(flushed);
        Ok(())
    }

    /// Returns how many bytes of appends it takes to justify writing down the state of all producers.
    pub(super) fn bytes_to_save_producers(&self) -> u64 {
        let producers = self.producers.len();
        if producers <= FEW_PRODUCERS { 0 } else { producers as u64 * BYTES_PER_PRODUCER }
    }

    fn is_checkpoint_due(&self) -> bool {
        let active = self.active();
        let has_grown = active.saved_size.is_none_or(|saved| active.summary.size - saved >= CHECKPOINT_BYTES);
        self.durability.has_unsaved_changes()
            || self.durability.saved_at.is_none_or(|at| at.elapsed() >= CHECKPOINT_INTERVAL)
            || (has_grown && self.durability.bytes_since_checkpoint >= self.bytes_to_save_producers())
    }

    fn flush_job(&mut self, with_checkpoint: bool) -> FlushJob {
        self.durability.last_job_id += 1;
        let unsaved: Vec<_> = if with_checkpoint {
            self.segments.iter().filter(|segment| !segment.is_saved()).cloned().collect()
        } else {
            let sealed = &self.segments[..self.segments.len() - 1];
            let first = sealed.iter().rposition(Segment::is_saved).map_or(0, |saved| saved + 1);
            sealed[first..].to_vec()
        };
        let active = self.active();
        let is_active_new = active.saved_size.is_none() && self.flushed() <= active.summary.base;
        let has_new_files = is_active_new || unsaved.iter().any(|segment| segment.saved_size.is_none());
        let save = with_checkpoint.then(|| {
            self.durability.bytes_since_checkpoint = 0;
            let checkpoint = Checkpoint {
                topic_id: self.id().topic,
                start: self.start,
                segments: self.segments.iter().map(Segment::save).collect(),
                epochs: self.epochs.clone(),
                producers: self.written_producers().into_owned(),
                transactions: self.written_transactions(),
                cleaned: Cleaned::clone(&self.cleaned),
                purged_below: self.purged_below,
            };
            Box::new(CheckpointWrite {
                checkpoint,
                changes: self.durability.changes,
                identity: self.durability.saved_at.is_none().then(|| self.topic_file()),
                expired: self.durability.expired.clone(),
                replaced: self.durability.replaced.clone(),
            })
        });
        FlushJob {
            flush_lock: self.durability.flush_lock.clone(),
            folder: self.folder.clone(),
            job_id: self.durability.last_job_id,
            generation: self.generation,
            end: self.end(),
            active: self.active().log.clone(),
            unsaved,
            has_new_files,
            epoch_file_writes: Some(self.durability.epoch_file_writes)
                .filter(|&writes| writes > self.durability.flushed_epoch_file_writes),
            save,
        }
    }
}

impl FlushJob {
    /// Runs the flush, which blocks. After an error other than a [full disk](LogError::is_full) or a [lack of file
    /// descriptors](LogError::is_out_of_descriptors), every later flush of this log fails.
    pub fn run(mut self) -> Result<Flushed, LogError> {
        let flush_lock = self.flush_lock.clone();
        let mut flush_lock = flush_lock.lock();
        if !flush_lock.should_run(&self)? {
            return Ok(Flushed(None));
        }
        if self.epoch_file_writes.is_some() {
            let path = self.folder.path.join(EPOCH_FILE);
            match self.folder.cache.retry_on_emfile(|| self.folder.fs().open(&path, OpenOptions::READ)) {
                // Recovery works without an epoch file. Only an outdated one would mislead it.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                file => flush_lock.sync(&self.folder, &*file.context("open", &path)?, || path.clone())?,
            }
        }
        let Some(save) = self.save.take() else {
            self.write_indexes()?;
            // This may create the file, so it comes before the names are synced.
            let active = self.active.file()?;
            self.sync_unsaved(&mut flush_lock)?;
            flush_lock.sync(&self.folder, &*active, || self.active.path())?;
            return Ok(Flushed(Some(self)));
        };
        flush_lock.job_id = self.job_id;
        let saved = self.write_checkpoint(&save, &mut flush_lock);
        if saved.as_ref().is_err_and(LogError::is_full) && save.replaced.is_empty() && !save.expired.is_empty() {
            // Retention must be able to free a full disk, so the segments go before the checkpoint. After a crash at
            // this point, they show as damage below the leader's log start offset.
            remove(&save.expired)?;
            self.write_checkpoint(&save, &mut flush_lock)?;
        } else {
            saved?;
        }
        self.apply_to_directory(&save)?;
        self.save = Some(save);
        Ok(Flushed(Some(self)))
    }

    pub(crate) fn run_all(jobs: Vec<Self>, root: &Path, cache: &FileCache) -> Result<(), LogError> {
        if jobs.len() < MANY_LOGS || !cfg!(target_os = "linux") {
            return jobs.into_iter().try_for_each(|job| job.run().map(drop));
        }
        // The directory is opened first, because `syncfs` reports only the write errors since the open.
        let directory = cache.retry_on_emfile(|| cache.fs().open(root, OpenOptions::READ)).context("open", root)?;
        let flush_locks: Vec<_> = jobs.iter().map(|job| job.flush_lock.clone()).collect();
        let mut prepared = Vec::new();
        let mut locks = Vec::new();
        for (mut job, flush_lock) in jobs.into_iter().zip(&flush_locks) {
            let mut flush_lock = flush_lock.lock();
            if let Some(save) = if flush_lock.should_run(&job)? { job.save.take() } else { None } {
                flush_lock.job_id = job.job_id;
                job.write_indexes()?;
                save.write_temp_files(&job.folder, false)?;
                save.save_identity(&job.folder)?;
                prepared.push((job, save));
                locks.push(flush_lock);
            }
        }
        let distrust_all = |_: &io::Error| prepared.iter().for_each(|(job, _)| job.folder.distrust_page_cache());
        directory.sync_file_system().inspect_err(distrust_all).context("flush", root)?;
        prepared.iter().try_for_each(|(job, _)| commit_checkpoint(&job.folder))?;
        directory.sync_file_system().context("flush", root)?;
        prepared.iter().try_for_each(|(job, save)| job.apply_to_directory(save))
    }

    fn write_checkpoint(&mut self, save: &CheckpointWrite, flush_lock: &mut FlushState) -> Result<(), LogError> {
        self.write_indexes()?;
        let folder = &self.folder;
        save.write_temp_files(folder, true)?;
        self.sync_unsaved(flush_lock)?;
        if let Some(file) = save.save_identity(folder)? {
            flush_lock.sync(folder, &*file, || folder.path.join(TOPIC_FILE))?;
            folder.path.parent().map_or(Ok(()), |parent| folder.cache.sync_directory(parent))?;
        }
        commit_checkpoint(folder)?;
        folder.sync()
    }

    fn write_indexes(&mut self) -> Result<(), LogError> {
        for segment in &mut self.unsaved {
            segment.log.create()?;
            segment.write_indexes()?;
        }
        Ok(())
    }

    /// Syncs the files of the unsaved segments, and then the names of all new files.
    fn sync_unsaved(&self, flush_lock: &mut FlushState) -> Result<(), LogError> {
        for file in self.unsaved.iter().flat_map(Segment::needed_files) {
            flush_lock.sync(&self.folder, &*file.file()?, || file.path())?;
        }
        if self.has_new_files { self.folder.sync() } else { Ok(()) }
    }

    /// Removes and renames segment files to match the checkpoint. Recovery does the same after a crash.
    fn apply_to_directory(&self, save: &CheckpointWrite) -> Result<(), LogError> {
        remove(&save.expired)?;
        remove(&save.replaced)?;
        let mut staged = self.unsaved.iter().filter(|segment| segment.stage.is_some()).peekable();
        if staged.peek().is_none() {
            return Ok(());
        }
        staged.flat_map(Segment::files).try_for_each(|file| file.promote())?;
        // The renames must be durable, because the next checkpoint no longer lists the staged names.
        self.folder.sync()
    }
}

impl Durability {
    pub fn closed_copy_of(other: &Self) -> Self {
        Self { flushed: other.flushed, start: other.start, closed: true, ..Self::default() }
    }

    pub fn note_change(&mut self) {
        self.changes += 1;
    }

    pub fn has_unsaved_changes(&self) -> bool {
        self.changes > self.saved_changes
    }

    /// Makes the next flush rewrite the topic file and the checkpoint.
    pub fn note_small_files_wrong(&mut self) {
        self.saved_at = None;
        self.note_change();
    }

    pub fn note_checkpoint_read(&mut self) {
        self.saved_at = Some(Instant::now());
    }

    fn note_checkpoint_written(&mut self, save: &CheckpointWrite) {
        self.saved_changes = save.changes;
        if save.identity.is_some() || self.saved_at.is_some() {
            self.saved_at = Some(Instant::now());
        }
        self.start = save.checkpoint.start;
        self.last_checkpointed_base = save.checkpoint.segments.last().map_or(Offset(0), |last| last.summary.base);
        self.checkpoint_stale = false;
        self.expired.retain(|segment| !segment.log.is_retired());
        self.replaced.retain(|segment| !segment.log.is_retired());
    }

    pub fn is_open(&self) -> bool {
        !self.closed
    }

    pub fn pending_deletion(&self) -> impl Iterator<Item = &Segment> {
        self.expired.iter().chain(&self.replaced)
    }

    /// Waits for the running flush job, if any, and cancels those that have not started.
    pub fn cancel_jobs(&mut self) {
        self.last_job_id += 1;
        self.flush_lock.lock().job_id = self.last_job_id;
    }

    pub fn close(&mut self) {
        self.cancel_jobs();
        self.closed = true;
    }

    pub fn check_open(&self, path: &Path) -> Result<(), LogError> {
        if self.closed { Err(io::Error::other("the log has been deleted")).context("write to", path) } else { Ok(()) }
    }

    #[inline]
    pub fn check_appendable(&self, path: &Path) -> Result<(), LogError> {
        if self.checkpoint_stale {
            let cause = io::Error::new(io::ErrorKind::StorageFull, "its truncation has yet to reach the disk");
            return Err(cause).context("write to", path);
        }
        self.check_open(path)
    }
}

impl FlushState {
    fn should_run(&self, job: &FlushJob) -> Result<bool, LogError> {
        match &self.failure {
            Some(failure) => Err(io::Error::other(failure.clone())).context("flush", &job.folder.path),
            None => Ok(job.job_id > self.job_id),
        }
    }

    fn sync(&mut self, folder: &PartitionDir, file: &dyn File, path: impl FnOnce() -> PathBuf) -> Result<(), LogError> {
        file.sync_data().map_err(|error| {
            folder.distrust_page_cache();
            // The kernel may mark the unwritten pages as clean. They are dropped so that recovery reads what is really
            // on disk.
            file.drop_cache();
            // Even ENOSPC from an fsync may have lost data, so it is not reported as a full disk.
            let failure = self.failure.insert(format!("an fsync failed: {error}"));
            LogError::new("flush", &path(), io::Error::other(failure.clone()))
        })
    }
}

impl CheckpointWrite {
    fn save_identity(&self, folder: &PartitionDir) -> Result<Option<Arc<dyn File>>, LogError> {
        let save = |identity: &TopicFile| folder.cache.retry_on_emfile(|| identity.save(folder.fs(), &folder.path));
        self.identity.as_ref().map(save).transpose().context("write the topic id of", &folder.path)
    }

    /// Writes the temporary checkpoint files. With `flush`, it syncs them.
    fn write_temp_files(&self, folder: &PartitionDir, flush: bool) -> Result<(), LogError> {
        folder
            .cache
            .retry_on_emfile(|| self.checkpoint.write_temp_files(folder.fs(), &folder.path, flush))
            .context("write a checkpoint in", &folder.path)
    }
}

pub(super) fn remove(segments: &[Segment]) -> Result<(), LogError> {
    // The `.log` file is removed last, because its state decides whether the segment counts as gone.
    segments.iter().flat_map(|segment| segment.files().into_iter().rev()).try_for_each(|file| file.remove())
}

fn commit_checkpoint(folder: &PartitionDir) -> Result<(), LogError> {
    Checkpoint::commit_temp_files(folder.fs(), &folder.path).context("replace the checkpoint of", &folder.path)
}
