//! Reserves disk space for a voter, so that it can still commit a topic's deletion when the disk is full.
//!
//! Freed space may go to any writer. So the log's share is preallocated in the log's own file, past its end. A spare
//! file holds the rest, for the small files that are written at startup and for file systems without preallocation. All
//! functions block.

use std::io;
use std::path::Path;
use std::time::Duration;

use highwater_env::Host;
use highwater_env::fs::{File, Fs, OpenOptions};
use tokio::time::Instant;

pub(super) const SPARE_FILE: &str = "controller.reserve";
const LOG_BYTES: u64 = 8 << 20;
/// On a small disk, the log's reserve is the disk's size divided by this.
const DISK_SHARE: u64 = 32;
const SMALLEST_RELEASE: u64 = 256 << 10;
/// The store is opened again after each release. Under a quota that the disk's figures do not show, a refill right
/// then would take back the room that was just made.
const REFILL_PAUSE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub(super) struct Reserve {
    log_bytes: u64,
    /// Before this, a spare file that has been drawn on is left as it is.
    refill_from: Instant,
}

impl Reserve {
    pub fn for_disk_of(fs: &dyn Fs, directory: &Path) -> io::Result<Self> {
        let log_bytes = LOG_BYTES.min(fs.disk_space(directory)?.total / DISK_SHARE);
        Ok(Self { log_bytes, refill_from: Instant::now() + REFILL_PAUSE })
    }

    /// Preallocates blocks past the end of the log's file, once a quarter of the reserve is used.
    pub fn extend_log(self, file: &dyn File) -> io::Result<()> {
        let found = file.metadata()?;
        if found.allocated >= found.len + self.log_bytes * 3 / 4 {
            return Ok(());
        }
        file.allocate(found.len + self.log_bytes)
    }

    /// Refills the spare file, unless that would take the last free space.
    pub fn fill_spare(self, host: &Host, directory: &Path) -> io::Result<()> {
        let fs = &*host.fs;
        let path = directory.join(SPARE_FILE);
        let wanted = self.log_bytes / 4;
        if Instant::now() < self.refill_from && fs.exists(&path) {
            return Ok(());
        }
        let held = fs.metadata(&path).map_or(0, |found| found.len);
        if held >= wanted || fs.disk_space(directory)?.free < 2 * wanted {
            return Ok(());
        }
        // The filling is random, because zeros take no space on a file system that compresses.
        let mut filling = vec![0; (wanted - held) as usize];
        host.random.fill(&mut filling);
        let file = fs.open(&path, OpenOptions::CREATE)?;
        // The part that was written would hold on to a quota's last room.
        file.write_all_at(&filling, held).inspect_err(|_| _ = file.set_len(held))
    }
}

/// Frees half of the spare file, and returns whether there was anything to free.
pub(crate) fn release_spare(fs: &dyn Fs, directory: &Path) -> bool {
    let shrink = || {
        let file = fs.open(&directory.join(SPARE_FILE), OpenOptions::WRITE)?;
        let held = file.metadata()?.len;
        file.set_len((held / 2).min(held.saturating_sub(SMALLEST_RELEASE)))?;
        io::Result::Ok(held > 0)
    };
    shrink().unwrap_or(false)
}

#[cfg(test)]
mod tests {
    use highwater_env::os::{self, FS};

    use super::*;

    #[test]
    fn a_spare_that_was_drawn_on_is_refilled_only_after_a_pause() {
        let root = tempfile::tempdir().unwrap();
        let size_after_filling = |reserve: Reserve| {
            reserve.fill_spare(&os::host(), root.path()).unwrap();
            root.path().join(SPARE_FILE).metadata().unwrap().len()
        };
        let full = size_after_filling(Reserve::for_disk_of(FS, root.path()).unwrap());
        assert!(release_spare(FS, root.path()));
        let reopened = Reserve::for_disk_of(FS, root.path()).unwrap();
        assert!(size_after_filling(reopened) < full);
        assert_eq!(size_after_filling(Reserve { refill_from: Instant::now(), ..reopened }), full);
    }
}
