//! The lab's disk faults: wrappers of the file system and of the controller's store, which fail or delay writes.
//!
//! Only a node that is given a fault file runs on them. That file is read at each write, so a fault holds from the
//! moment that the lab has put it there, and across restarts. It has one of `full`, `error`, `hang` and `slow MILLIS`,
//! and is absent while the disk is sound. Reads are never touched, as if the page cache served them.

mod fs;
mod store;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use rustix::io::Errno;

pub(crate) use self::fs::FaultyFs;
pub(crate) use self::store::FaultyEngine;

/// How often a waiting write looks whether its fault has ended.
const POLL_INTERVAL: Duration = Duration::from_millis(5);

#[derive(Clone, Debug)]
pub(crate) struct FaultFile(Arc<PathBuf>);

#[derive(Clone, Copy, Debug, PartialEq)]
enum DiskFault {
    Full,
    Error,
    Hang,
    Slow(Duration),
}

/// Whether a change would succeed on a full disk.
#[derive(Clone, Copy, PartialEq)]
enum Space {
    Needed,
    NotNeeded,
}

impl FaultFile {
    pub fn new(path: PathBuf) -> Self {
        Self(Arc::new(path))
    }

    fn read(&self) -> Option<DiskFault> {
        match std::fs::read_to_string(&*self.0).ok()?.as_str() {
            "full" => Some(DiskFault::Full),
            "error" => Some(DiskFault::Error),
            "hang" => Some(DiskFault::Hang),
            text => Some(DiskFault::Slow(Duration::from_millis(text.strip_prefix("slow ")?.parse().ok()?))),
        }
    }

    /// Blocks for as long as the fault in force holds up a change to the disk, and returns its error if it has one.
    fn before_change(&self, space: impl Fn() -> Space) -> io::Result<()> {
        let began = Instant::now();
        loop {
            let remaining = match self.read() {
                Some(DiskFault::Full) if space() == Space::Needed => return Err(Errno::NOSPC.into()),
                None | Some(DiskFault::Full) => return Ok(()),
                Some(DiskFault::Error) => return Err(Errno::IO.into()),
                Some(DiskFault::Hang) => POLL_INTERVAL,
                Some(DiskFault::Slow(delay)) => delay.saturating_sub(began.elapsed()),
            };
            if remaining.is_zero() {
                return Ok(());
            }
            thread::sleep(remaining.min(POLL_INTERVAL));
        }
    }
}
