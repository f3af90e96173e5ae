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

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::settings::{Settings, keys};
use highwater_metadata::{MetadataImage, PartitionId};
use highwater_security::Credentials;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::background_loop::{BackgroundLoop, Progress};
use super::partition::{Partition, PartitionShared};
use super::snapshot::Snapshots;
use crate::controller_channel::ControllerChannel;

pub struct MaintenanceConfig {
    /// `log.initial.task.delay.ms`.
    pub initial_delay: Duration,
    /// `log.retention.check.interval.ms`.
    pub retention_check_interval: Duration,
    /// `log.set.aside.retention.ms`.
    pub set_aside_retention: Option<Duration>,
    /// `log.cleaner.enable`.
    pub cleaner_enabled: bool,
    /// `log.scrub.interval.ms`.
    pub scrub_interval: Option<Duration>,
    /// `log.scrub.max.bytes.per.second`.
    pub scrub_bytes_per_second: u64,
    /// What the [dynamic settings](Maintenance::settings) fall back to.
    node_settings: Settings,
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
            set_aside_retention: settings.get(keys::LOG_SET_ASIDE_RETENTION_MS),
            cleaner_enabled: settings.get(keys::LOG_CLEANER_ENABLE),
            scrub_interval: settings.get(keys::LOG_SCRUB_INTERVAL_MS),
            scrub_bytes_per_second: settings.get(keys::LOG_SCRUB_MAX_BYTES_PER_SECOND),
            node_settings: settings.clone(),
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

    /// Returns this broker's effective settings in `image`.
    fn settings(&self, image: &MetadataImage) -> Settings {
        image.settings_of(self.shared.node_id, &self.config.node_settings)
    }

    /// Sleeps for a time that comes from the settings in `image`, or until those change.
    async fn rest(&self, pause: Duration, image: &MetadataImage) {
        _ = timeout(pause, self.snapshots.settings_changed(image)).await;
    }

    /// Runs a job on a blocking thread.
    async fn blocking<T: Send + 'static>(self: &Arc<Self>, job: impl FnOnce(&Self) -> T + Send + 'static) -> T {
        let this = self.clone();
        self.shared.env.blocking(move || job(&this)).await
    }
}

/// Does one kind of job on one partition after another. A job that has made no progress for the lag limit is left
/// behind, and its partition is skipped until it returns.
struct PartitionJobs {
    maintenance: Arc<Maintenance>,
    worker: BackgroundLoop,
    running: Arc<Mutex<BTreeSet<PartitionId>>>,
}

impl PartitionJobs {
    fn new(maintenance: &Arc<Maintenance>, threads: usize) -> Self {
        let worker = BackgroundLoop::new(&maintenance.shared.env, maintenance.shared.lag_limit, threads);
        Self { maintenance: maintenance.clone(), worker, running: Arc::default() }
    }

    async fn run<T: Send + 'static>(
        &self,
        jobs: Vec<(Arc<Partition>, T)>,
        work: impl Fn(&Maintenance, &Arc<Partition>, T, &Progress) + Send + Sync + 'static,
    ) {
        let jobs = Mutex::new(jobs.into_iter());
        let maintenance = self.maintenance.clone();
        let running = self.running.clone();
        let step = move |progress: &Progress| {
            let Some((partition, input)) = jobs.lock().next() else { return false };
            if running.lock().insert(partition.id) {
                work(&maintenance, &partition, input, progress);
                running.lock().remove(&partition.id);
            }
            !maintenance.shared.env.stopped.is_cancelled()
        };
        self.worker.run(step).await;
    }
}
