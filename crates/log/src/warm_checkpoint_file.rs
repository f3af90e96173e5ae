//! Writes and removes the file of a log's warm checkpoint.

use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use highwater_env::fs::{Fs, if_present};
use parking_lot::Mutex;
use serde::Serialize;

use crate::checked_file;

pub(crate) const WARM_CHECKPOINT_FILE: &str = "warm-checkpoint.json";

/// Keeps the writing of one log's file apart from its removal. There is at most one job to write it.
#[derive(Debug, Default)]
pub(crate) struct WarmCheckpointFile {
    /// This is held during I/O.
    state: Mutex<FileState>,
    has_job: AtomicBool,
    is_job_cancelled: AtomicBool,
}

#[derive(Debug, Default)]
struct FileState {
    may_exist: bool,
    is_closed: bool,
}

impl WarmCheckpointFile {
    /// Returns false if there is a job already. This never blocks.
    pub fn begin_job(&self) -> bool {
        let is_first = !self.has_job.swap(true, Ordering::SeqCst);
        if is_first {
            self.is_job_cancelled.store(false, Ordering::SeqCst);
        }
        is_first
    }

    pub fn end_job(&self) {
        self.has_job.store(false, Ordering::SeqCst);
    }

    /// Writes the file for the current job, unless that has been cancelled.
    pub fn write(&self, fs: &dyn Fs, directory: &Path, checkpoint: &impl Serialize) -> io::Result<()> {
        let bytes = checked_file::encode(checkpoint)?;
        let mut state = self.state.lock();
        if state.is_closed || self.is_job_cancelled.load(Ordering::SeqCst) {
            return Ok(());
        }
        state.may_exist = true;
        checked_file::overwrite(fs, &directory.join(WARM_CHECKPOINT_FILE), bytes)
    }

    /// Records that recovery has found the file.
    pub fn note_found(&self) {
        self.state.lock().may_exist = true;
    }

    /// Cancels the job or waits for it, and removes the file.
    pub fn remove(&self, fs: &dyn Fs, directory: &Path) -> io::Result<()> {
        let mut state = self.state.lock();
        self.is_job_cancelled.store(true, Ordering::SeqCst);
        if state.may_exist {
            if_present(fs.remove_file(&directory.join(WARM_CHECKPOINT_FILE)))?;
            state.may_exist = false;
        }
        Ok(())
    }

    /// Waits for a write that is under way, and allows no more.
    pub fn close(&self) {
        self.state.lock().is_closed = true;
    }
}
