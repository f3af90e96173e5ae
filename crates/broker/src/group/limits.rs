//! What the coordinators of one broker share of their limits: the count of their memory, and the log of refusals.

use std::collections::BTreeMap;
use std::sync::Arc;

use highwater_metadata::Hush;
use parking_lot::Mutex;
use tracing::warn;

use super::state::{Coordinator, Usage};

#[derive(Default)]
pub struct Limits {
    usage: Mutex<Usage>,
    /// By setting.
    warnings: Mutex<BTreeMap<&'static str, Hush>>,
}

/// One coordinator's part of the count. Dropping it gives that part back.
pub struct Account {
    limits: Arc<Limits>,
    usage: Usage,
}

impl Account {
    pub fn new(limits: Arc<Limits>) -> Self {
        Self { limits, usage: Usage::default() }
    }

    /// Tells the others what the coordinator takes and the coordinator what they take, and logs what it has refused.
    pub fn settle(&mut self, coordinator: &mut Coordinator) {
        coordinator.set_usage_elsewhere(self.replace(coordinator.usage()));
        for (setting, group) in coordinator.take_limits_met() {
            let allowed = self.limits.warnings.lock().entry(setting).or_default().allow();
            if let Some(left_out) = allowed {
                let group = &group[..group.floor_char_boundary(255)];
                warn!("refused a request of the group {group:?}: it would exceed {setting}{left_out}");
            }
        }
    }

    /// Returns what the others take.
    fn replace(&mut self, usage: Usage) -> Usage {
        let mut total = self.limits.usage.lock();
        let elsewhere = *total - std::mem::replace(&mut self.usage, usage);
        *total = elsewhere + usage;
        elsewhere
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.replace(Usage::default());
    }
}
