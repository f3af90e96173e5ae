//! The background work on this broker's logs: retention, compaction, scrub and repair.
//!
//! Each job is prepared under the partition's lock, runs on a blocking thread, and installs its result under the lock.
//! The log drops a result that a truncation has made obsolete, and asks for a flush to make any other result durable.

mod cleaner;
mod removal;
mod repair;
mod retention;
mod scrub;
mod throttle;

use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::settings::{Settings, keys};
use highwater_security::Credentials;

use super::partition::PartitionShared;
use super::snapshot::Snapshots;
use crate::controller_channel::ControllerChannel;

pub struct MaintenanceConfig {
    /// `log.initial.task.delay.ms`.
    pub initial_delay: Duration,
    /// `log.retention.check.interval.ms`.
    pub retention_check_interval: Duration,
    /// `producer.id.expiration.ms`.
    pub producer_expiration: Duration,
    /// `log.set.aside.retention.ms`.
    pub set_aside_retention: Option<Duration>,
    /// `log.cleaner.enable`.
    pub cleaner_enabled: bool,
    /// `log.cleaner.backoff.ms`.
    pub cleaner_backoff: Duration,
    /// `log.cleaner.dedupe.buffer.size`.
    pub cleaner_memory_bytes: usize,
    /// `log.cleaner.io.max.bytes.per.second`.
    pub cleaner_bytes_per_second: f64,
    /// `log.scrub.interval.ms`.
    pub scrub_interval: Option<Duration>,
    /// `log.scrub.max.bytes.per.second`.
    pub scrub_bytes_per_second: u64,
}

pub struct Maintenance {
    pub config: MaintenanceConfig,
    pub shared: Arc<PartitionShared>,
    pub snapshots: Snapshots,
    pub controller: ControllerChannel,
    /// What a repair logs in to its peers with.
    pub credentials: Credentials,
}

impl MaintenanceConfig {
    pub fn new(settings: &Settings) -> Self {
        Self {
            initial_delay: settings.get(keys::LOG_INITIAL_TASK_DELAY_MS),
            retention_check_interval: settings.get(keys::LOG_RETENTION_CHECK_INTERVAL_MS),
            producer_expiration: settings.get(keys::PRODUCER_ID_EXPIRATION_MS),
            set_aside_retention: settings.get(keys::LOG_SET_ASIDE_RETENTION_MS),
            cleaner_enabled: settings.get(keys::LOG_CLEANER_ENABLE),
            cleaner_backoff: settings.get(keys::LOG_CLEANER_BACKOFF_MS),
            cleaner_memory_bytes: settings.get(keys::LOG_CLEANER_DEDUPE_BUFFER_SIZE),
            cleaner_bytes_per_second: settings.get(keys::LOG_CLEANER_IO_MAX_BYTES_PER_SECOND),
            scrub_interval: settings.get(keys::LOG_SCRUB_INTERVAL_MS),
            scrub_bytes_per_second: settings.get(keys::LOG_SCRUB_MAX_BYTES_PER_SECOND),
        }
    }
}

impl Maintenance {
    /// Call this once the replicas have their roles and their topics' settings.
    pub fn start(self: &Arc<Self>) {
        let env = &self.shared.env;
        env.spawn(retention::run(self.clone()));
        env.spawn(retention::expire_producers(self.clone()));
        env.spawn(removal::run(self.clone()));
        env.spawn(cleaner::run(self.clone()));
        env.spawn(scrub::scrub_periodically(self.clone()));
        env.spawn(scrub::check_suspects(self.clone()));
        env.spawn(repair::run(self.clone()));
    }

    /// Runs a job on a blocking thread.
    async fn blocking<T: Send + 'static>(self: &Arc<Self>, job: impl FnOnce(&Self) -> T + Send + 'static) -> T {
        let this = self.clone();
        self.shared.env.blocking(move || job(&this)).await
    }
}
