//! Makes a log durable without holding its lock.
//!
//! A plain flush syncs the active segment and nothing else. One that writes a checkpoint also commits whatever has
//! changed in the list of segments: it is the only place where retention's and compaction's work reaches the directory.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use highwater_metadata::Offset;
use parking_lot::Mutex;

use super::Log;
use crate::LogError;
use crate::checkpoint::Checkpoint;
use crate::epoch_file::EPOCH_FILE;
use crate::error::Context;
use crate::files::{FileCache, Folder, Handle};
use crate::identity::{Identity, TOPIC_FILE};
use crate::outage::mark_flush;
use crate::segment::Segment;

/// After this much, or this long, a flush also writes a checkpoint. They bound what recovery reads.
const CHECKPOINT_BYTES: u64 = 64 << 20;
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(60);
/// Fewer logs are flushed one by one, which does not wait for what other programs have written.
const MANY_LOGS: usize = 32;

/// See [`Log::begin_flush`].
#[derive(Debug)]
pub struct FlushJob {
    gate: Arc<Mutex<Gate>>,
    folder: Arc<Folder>,
    ticket: u64,
    generation: u64,
    end: Offset,
    active: Arc<Handle>,
    /// The number of writes of the epoch file, if some have yet to be flushed.
    epoch_file_writes: Option<u64>,
    save: Option<Box<Save>>,
}

/// What a [`FlushJob`] has achieved, for [`Log::finish_flush`].
#[derive(Debug)]
#[must_use]
pub struct Flushed(Option<FlushJob>);

/// How the disk differs from a log's state in memory.
#[derive(Debug, Default)]
pub(super) struct Durability {
    pub flushed: Offset,
    /// The start in the checkpoint.
    pub start: Offset,
    /// Segments that lie below the start.
    pub expired: Vec<Segment>,
    /// Segments that staged ones have replaced.
    pub replaced: Vec<Segment>,
    /// Whether the checkpoint on disk describes batches that have been cut. Nothing may take their place until it is
    /// replaced.
    pub checkpoint_overtaken: bool,
    /// How often this run has written the epoch file, and how many of those writes are flushed.
    pub epoch_file_writes: u64,
    flushed_epoch_file_writes: u64,
    gate: Arc<Mutex<Gate>>,
    tickets: u64,
    /// Counts what only a checkpoint makes durable.
    changes: u64,
    saved_changes: u64,
    /// When this run last read or wrote a checkpoint, unless the small files have been found wrong since.
    saved_at: Option<Instant>,
    closed: bool,
}

/// Its lock is held by whoever changes the directory.
#[derive(Debug, Default)]
struct Gate {
    /// Jobs with a lower ticket have been overtaken.
    ticket: u64,
    /// After a failed fsync the kernel may drop the pages and let the next one succeed, so no later one counts.
    failure: Option<String>,
}

#[derive(Debug)]
struct Save {
    checkpoint: Checkpoint,
    changes: u64,
    /// Set if the directory itself or its topic file may not be on disk as it should.
    identity: Option<Identity>,
    unsaved: Vec<Segment>,
    expired: Vec<Segment>,
    replaced: Vec<Segment>,
}

impl Log {
    /// The offset below which every record is on disk.
    pub fn flushed(&self) -> Offset {
        self.durability.flushed
    }

    /// The [start](Self::start) that a crash would leave.
    pub fn durable_start(&self) -> Offset {
        self.durability.start.min(self.start)
    }

    /// Whether `flush.messages` records are unflushed. They may not be acknowledged before a flush.
    pub fn flush_required(&self) -> bool {
        self.settings.flush_messages.is_some_and(|limit| (self.end() - self.flushed()) as u64 >= limit.max(1))
    }

    /// Whether the list of segments or the start has changed, so that a flush should run in the background.
    pub fn flush_wanted(&self) -> bool {
        self.durability.changes > self.durability.saved_changes && self.durability.is_open()
    }

    /// A job that makes everything up to now durable, or `None` if it is.
    pub fn begin_flush(&mut self) -> Option<FlushJob> {
        let wanted = self.flush_wanted();
        if !wanted && (self.flushed() == self.end() || !self.durability.is_open()) {
            return None;
        }
        let active = self.active();
        let due = active.saved_size.is_none_or(|saved| active.summary.size - saved >= CHECKPOINT_BYTES)
            || self.durability.saved_at.is_none_or(|at| at.elapsed() >= CHECKPOINT_INTERVAL);
        Some(self.flush_job(wanted || due))
    }

    /// Like [`begin_flush`](Self::begin_flush), and leaves nothing for the next start to read.
    pub fn begin_checkpoint(&mut self) -> Option<FlushJob> {
        let behind = self.flush_wanted() || (self.active().summary.size > 0 && !self.active().is_saved());
        (behind && self.durability.is_open()).then(|| self.flush_job(true))
    }

    pub fn finish_flush(&mut self, flushed: Flushed) {
        let Some(job) = flushed.0.filter(|job| job.generation == self.generation) else { return };
        let durability = &mut self.durability;
        durability.flushed = durability.flushed.max(job.end);
        durability.flushed_epoch_file_writes =
            durability.flushed_epoch_file_writes.max(job.epoch_file_writes.unwrap_or(0));
        let Some(save) = job.save.filter(|save| save.changes >= durability.saved_changes) else { return };
        durability.saved_changes = save.changes;
        if save.identity.is_some() || durability.saved_at.is_some() {
            durability.saved_at = Some(Instant::now());
        }
        (durability.start, durability.checkpoint_overtaken) = (save.checkpoint.start, false);
        durability.expired.retain(|segment| !segment.log.is_retired());
        durability.replaced.retain(|segment| !segment.log.is_retired());
        for saved in &save.unsaved {
            let index = self.segment_at(saved.summary.base);
            let segment = &mut self.segments[index];
            if segment.is(saved) {
                segment.offsets.catch_up_with(&saved.offsets);
                segment.times.catch_up_with(&saved.times);
                let same_indexes = Arc::ptr_eq(&segment.offsets.file, &saved.offsets.file);
                // Sealing adds a time entry without adding a batch.
                let sealed_since = segment.summary.size == saved.summary.size && segment.summary != saved.summary;
                if same_indexes && !sealed_since {
                    (segment.saved_size, segment.stage) = (Some(saved.summary.size), None);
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

    fn flush_job(&mut self, with_checkpoint: bool) -> FlushJob {
        self.durability.tickets += 1;
        let save = with_checkpoint.then(|| {
            let checkpoint = Checkpoint {
                topic_id: self.id.topic,
                start: self.start,
                segments: self.segments.iter().map(Segment::save).collect(),
                epochs: self.epochs.clone(),
                producers: self.producers.clone(),
                cleaned: self.cleaned.clone(),
                purged_below: self.purged_below,
            };
            Box::new(Save {
                checkpoint,
                changes: self.durability.changes,
                identity: self.durability.saved_at.is_none().then(|| self.identity.clone()),
                unsaved: self.segments.iter().filter(|segment| !segment.is_saved()).cloned().collect(),
                expired: self.durability.expired.clone(),
                replaced: self.durability.replaced.clone(),
            })
        });
        FlushJob {
            gate: self.durability.gate.clone(),
            folder: self.folder.clone(),
            ticket: self.durability.tickets,
            generation: self.generation,
            end: self.end(),
            active: self.active().log.clone(),
            epoch_file_writes: Some(self.durability.epoch_file_writes)
                .filter(|&writes| writes > self.durability.flushed_epoch_file_writes),
            save,
        }
    }
}

impl FlushJob {
    /// Blocks. After an error other than a [full disk](LogError::is_full) or a
    /// [lack of descriptors](LogError::is_out_of_descriptors), no later flush of this log succeeds.
    pub fn run(mut self) -> Result<Flushed, LogError> {
        let gate = self.gate.clone();
        let mut gate = gate.lock();
        if !gate.admits(&self)? {
            return Ok(Flushed(None));
        }
        if self.epoch_file_writes.is_some() {
            let path = self.folder.path.join(EPOCH_FILE);
            match self.folder.cache.with_room(|| File::open(&path)) {
                // Recovery does without a missing one. It is an outdated one that must not survive.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                file => gate.sync(&file.context("open", &path)?, || path.clone())?,
            }
        }
        let Some(save) = &mut self.save else {
            gate.sync(&*self.active.file()?, || self.active.path())?;
            mark_flush(&self.folder, self.end);
            return Ok(Flushed(Some(self)));
        };
        gate.ticket = self.ticket;
        let saved = save.write(&self.folder, &mut gate);
        if saved.as_ref().is_err_and(LogError::is_full) && save.replaced.is_empty() && !save.expired.is_empty() {
            // Retention must be able to free a full disk. A crash just now shows the removed segments as damage below
            // the leader's start.
            remove(&save.expired)?;
            save.write(&self.folder, &mut gate)?;
        } else {
            saved?;
        }
        mark_flush(&self.folder, self.end);
        save.tidy()?;
        Ok(Flushed(Some(self)))
    }

    pub(crate) fn run_all(jobs: Vec<Self>, root: &Path, cache: &FileCache) -> Result<(), LogError> {
        if jobs.len() < MANY_LOGS || !cfg!(target_os = "linux") {
            return jobs.into_iter().try_for_each(|job| job.run().map(drop));
        }
        // Opened first, because it reports the write errors since then.
        let directory = cache.with_room(|| File::open(root)).context("open", root)?;
        let gates: Vec<_> = jobs.iter().map(|job| job.gate.clone()).collect();
        let (mut drafted, mut locks) = (Vec::new(), Vec::new());
        for (job, gate) in jobs.into_iter().zip(&gates) {
            let mut gate = gate.lock();
            if let Some(mut save) = if gate.admits(&job)? { job.save } else { None } {
                gate.ticket = job.ticket;
                save.draft(&job.folder, false)?;
                save.save_identity(&job.folder)?;
                drafted.push((job.folder, save));
                locks.push(gate);
            }
        }
        sync_file_system(&directory).context("flush", root)?;
        drafted.iter().try_for_each(|(folder, _)| adopt_draft(folder))?;
        sync_file_system(&directory).context("flush", root)?;
        drafted.iter().try_for_each(|(_, save)| save.tidy())
    }
}

impl Durability {
    pub fn note_change(&mut self) {
        self.changes += 1;
    }

    /// Has the next flush write the topic file and the checkpoint anew.
    pub fn note_small_files_wrong(&mut self) {
        self.saved_at = None;
        self.note_change();
    }

    pub fn note_checkpoint_read(&mut self) {
        self.saved_at = Some(Instant::now());
    }

    pub fn is_open(&self) -> bool {
        !self.closed
    }

    pub fn doomed(&self) -> impl Iterator<Item = &Segment> {
        self.expired.iter().chain(&self.replaced)
    }

    /// Waits for a running job, and voids those that have yet to run.
    pub fn overtake_jobs(&mut self) {
        self.tickets += 1;
        self.gate.lock().ticket = self.tickets;
    }

    pub fn close(&mut self) {
        self.overtake_jobs();
        self.closed = true;
    }

    pub fn check_open(&self, path: &Path) -> Result<(), LogError> {
        if self.closed { Err(io::Error::other("the log has been deleted")).context("write to", path) } else { Ok(()) }
    }

    #[inline]
    pub fn check_appendable(&self, path: &Path) -> Result<(), LogError> {
        if self.checkpoint_overtaken {
            let cause = io::Error::new(io::ErrorKind::StorageFull, "its truncation has yet to reach the disk");
            return Err(cause).context("write to", path);
        }
        self.check_open(path)
    }
}

impl Gate {
    fn admits(&self, job: &FlushJob) -> Result<bool, LogError> {
        match &self.failure {
            Some(failure) => Err(io::Error::other(failure.clone())).context("flush", &job.folder.path),
            None => Ok(job.ticket > self.ticket),
        }
    }

    fn sync(&mut self, file: &File, path: impl FnOnce() -> std::path::PathBuf) -> Result<(), LogError> {
        file.sync_data().map_err(|error| {
            // The kernel may keep the unwritten pages as clean ones. Recovery has to see what the disk has instead.
            #[cfg(target_os = "linux")]
            let _ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed);
            // Even for want of room, a failure here may have cost data.
            let failure = self.failure.insert(format!("an fsync failed: {error}"));
            LogError::new("flush", &path(), io::Error::other(failure.clone()))
        })
    }
}

impl Save {
    fn write(&mut self, folder: &Folder, gate: &mut Gate) -> Result<(), LogError> {
        self.draft(folder, true)?;
        for file in self.unsaved.iter().flat_map(Segment::files) {
            gate.sync(&*file.file()?, || file.path())?;
        }
        if let Some(file) = self.save_identity(folder)? {
            gate.sync(&file, || folder.path.join(TOPIC_FILE))?;
            folder.path.parent().map_or(Ok(()), |parent| folder.cache.sync_directory(parent))?;
        }
        // The files that the checkpoint names must be found after a crash.
        if self.unsaved.iter().any(|segment| segment.saved_size.is_none()) {
            folder.sync()?;
        }
        adopt_draft(folder)?;
        folder.sync()
    }

    fn save_identity(&self, folder: &Folder) -> Result<Option<File>, LogError> {
        let save = |identity: &Identity| folder.cache.with_room(|| identity.save(&folder.path));
        self.identity.as_ref().map(save).transpose().context("write the topic id of", &folder.path)
    }

    /// Writes the indexes and the drafts of the checkpoint. With `flush`, it syncs the drafts.
    fn draft(&mut self, folder: &Folder, flush: bool) -> Result<(), LogError> {
        for segment in &mut self.unsaved {
            segment.log.create()?;
            segment.write_indexes()?;
        }
        folder
            .cache
            .with_room(|| self.checkpoint.write_drafts(&folder.path, flush))
            .context("write a checkpoint in", &folder.path)
    }

    /// Brings the directory in line with the checkpoint. Recovery does the same if a crash comes first.
    fn tidy(&self) -> Result<(), LogError> {
        remove(&self.expired)?;
        remove(&self.replaced)?;
        let mut staged = self.unsaved.iter().filter(|segment| segment.stage.is_some()).peekable();
        let Some(folder) = staged.peek().map(|segment| segment.log.folder()) else { return Ok(()) };
        staged.flat_map(Segment::files).try_for_each(|file| file.promote())?;
        // The next checkpoint no longer mentions the staged names.
        folder.sync()
    }
}

pub(super) fn remove(segments: &[Segment]) -> Result<(), LogError> {
    // The log file goes last, since it tells whether the segment is gone.
    segments.iter().flat_map(|segment| segment.files().into_iter().rev()).try_for_each(|file| file.remove())
}

fn adopt_draft(folder: &Folder) -> Result<(), LogError> {
    Checkpoint::adopt_drafts(&folder.path).context("replace the checkpoint of", &folder.path)
}

#[cfg(target_os = "linux")]
fn sync_file_system(directory: &File) -> io::Result<()> {
    Ok(rustix::fs::syncfs(directory)?)
}

#[cfg(not(target_os = "linux"))]
fn sync_file_system(_: &File) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
