//! The operating system's side of each seam.

mod data_runtime;
mod fs;
mod net;
mod page_cache;
mod threads;
#[cfg(target_os = "linux")]
mod zero_copy;

use std::sync::Arc;
use std::time::SystemTime;

use highwater_metadata::Timestamp;
use uuid::Uuid;

pub use self::data_runtime::DataRuntime;
pub use self::net::{high_descriptor, limit_unsent_bytes};
use self::threads::OsThreads;
#[cfg(target_os = "linux")]
pub use self::zero_copy::send_file;
use crate::fs::Fs;
use crate::host::{Host, Random, WallClock};

/// The real file system, for tools that are no part of a node.
pub const FS: &dyn Fs = &Os;

struct Os;

/// Returns the machine that this process runs on.
pub fn host() -> Arc<Host> {
    host_with(|fs| fs)
}

/// Like [`host`], but with the file system that `wrap` makes of the real one.
pub fn host_with(wrap: impl FnOnce(Arc<dyn Fs>) -> Arc<dyn Fs>) -> Arc<Host> {
    host_on(OsThreads::default(), wrap)
}

fn host_on(threads: OsThreads, wrap: impl FnOnce(Arc<dyn Fs>) -> Arc<dyn Fs>) -> Arc<Host> {
    let os = Arc::new(Os);
    Arc::new(Host {
        fs: wrap(os.clone()),
        page_cache: os.clone(),
        net: os.clone(),
        threads: Arc::new(threads),
        time: os.clone(),
        random: os,
        log_limits: Default::default(),
        log_levels: Default::default(),
    })
}

impl WallClock for Os {
    fn now(&self) -> Timestamp {
        SystemTime::now().into()
    }
}

impl Random for Os {
    fn u64(&self) -> u64 {
        fastrand::u64(..)
    }

    fn uuid(&self) -> Uuid {
        Uuid::new_v4()
    }
}
