//! Counts the memory of all the group shards of one broker, and logs the requests that a limit rejects.

use std::collections::BTreeMap;
use std::sync::Arc;

use highwater_env::LogRateLimiter;
use parking_lot::Mutex;
use tracing::warn;

use super::state::{GroupMetadataManager, MemoryUsage};

#[derive(Default)]
pub struct SharedLimits {
    usage: Mutex<MemoryUsage>,
    /// One rate limiter for each setting.
    warnings: Mutex<BTreeMap<&'static str, LogRateLimiter>>,
}

/// One shard's part of the total. Dropping it subtracts that part.
pub struct MemoryShare {
    limits: Arc<SharedLimits>,
    usage: MemoryUsage,
}

impl MemoryShare {
    pub fn new(limits: Arc<SharedLimits>) -> Self {
        Self { limits, usage: MemoryUsage::default() }
    }

    /// Adds the shard's usage to the total, tells the shard what the others use, and logs the limits that it has hit.
    pub fn synchronize(&mut self, manager: &mut GroupMetadataManager) {
        manager.set_usage_elsewhere(self.replace(manager.usage()));
        for (setting, group) in manager.take_limits_exceeded() {
            let allowed = self.limits.warnings.lock().entry(setting).or_default().allow();
            if let Some(left_out) = allowed {
                let group = &group[..group.floor_char_boundary(255)];
                warn!("refused a request of the group {group:?}: it would exceed {setting}{left_out}");
            }
        }
    }

    /// Sets this shard's usage, and returns the usage of the others.
    fn replace(&mut self, usage: MemoryUsage) -> MemoryUsage {
        let mut total = self.limits.usage.lock();
        let elsewhere = *total - std::mem::replace(&mut self.usage, usage);
        *total = elsewhere + usage;
        elsewhere
    }
}

impl Drop for MemoryShare {
    fn drop(&mut self) {
        self.replace(MemoryUsage::default());
    }
}
