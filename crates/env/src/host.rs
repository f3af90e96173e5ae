//! The set of seams that one node runs on.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use highwater_metadata::Timestamp;
use uuid::Uuid;

use crate::fs::Fs;
use crate::net::Net;
use crate::threads::Threads;
use crate::{LogLevels, LogRateLimiters};

/// The machine of one node. [`os::host`](crate::os::host) returns the real one.
pub struct Host {
    pub fs: Arc<dyn Fs>,
    pub page_cache: Arc<dyn PageCache>,
    pub net: Arc<dyn Net>,
    pub threads: Arc<dyn Threads>,
    pub time: Arc<dyn WallClock>,
    pub random: Arc<dyn Random>,
    /// These are kept here and not in statics, so that nodes in one process share none.
    pub log_limits: LogRateLimiters,
    pub log_levels: LogLevels,
}

/// Tells a later process whether the writes that an earlier one did not sync are still there.
pub trait PageCache: Send + Sync {
    /// Returns a name for the file as the kernel holds it, if there is a way to tell. The name changes when the machine
    /// restarts, the file system is mounted again, or another file takes the path. This blocks.
    fn identify(&self, path: &Path) -> Option<String>;
}

/// A page cache that vouches for nothing.
pub struct UnknownPageCache;

pub trait WallClock: Send + Sync {
    fn now(&self) -> Timestamp;
}

pub trait Random: Send + Sync {
    /// Returns a number that is cheap to make, and not fit for a secret.
    fn u64(&self) -> u64;

    /// Returns an id that nobody can guess.
    fn uuid(&self) -> Uuid;
}

impl Host {
    pub fn wall_clock(&self) -> Timestamp {
        self.time.now()
    }
}

impl PageCache for UnknownPageCache {
    fn identify(&self, _: &Path) -> Option<String> {
        None
    }
}

impl dyn Random {
    /// Returns a number from 0 up to 1.
    pub fn fraction(&self) -> f64 {
        fastrand::Rng::with_seed(self.u64()).f64()
    }

    pub fn fill(&self, bytes: &mut [u8]) {
        fastrand::Rng::with_seed(self.u64()).fill(bytes);
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Host").finish_non_exhaustive()
    }
}
