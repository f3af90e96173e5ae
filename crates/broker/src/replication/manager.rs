//! Owns this broker's replicas, and starts and stops the tasks that work on them.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use highwater_env::Env;
use highwater_env::directory::DataDirectory;
use highwater_metadata::settings::{Settings, keys};
use highwater_metadata::{BrokerEpoch, DiskOperation, Fault, PartitionId};
use highwater_rpc::server::NodeSocket;
use highwater_security::Credentials;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::checkpoint::{self, CleanShutdownFile};
use super::closed_streams::ClosedStreams;
use super::controller_reporter::ControllerReporter;
use super::disk_waits::flush_allowance;
use super::fetcher::ReplicaFetcherManager;
use super::health_monitor::HealthMonitor;
use super::leader_stream::{GrpcHandler, ReplicationServer};
use super::maintenance::{Maintenance, MaintenanceConfig};
use super::metadata_applier::{self, MetadataApplier};
use super::partition::{AbortReports, Partition, PartitionShared};
use super::recovery::Recovered;
use super::snapshot::Snapshots;
use super::timers;
use crate::controller_channel::ControllerChannel;
use crate::error::BrokerError;

const CLOSE_ALLOWANCE_PER_LOG: Duration = Duration::from_millis(10);
const HUNG_CHECK_INTERVAL: Duration = Duration::from_millis(100);

pub struct ReplicaManagerConfig {
    /// `replica.lag.time.max.ms`.
    pub lag_limit: Duration,
    /// How often a report to the controller is repeated. It is `broker.heartbeat.interval.ms`.
    pub report_interval: Duration,
    pub maintenance: MaintenanceConfig,
    /// What this broker logs in to other brokers with.
    pub credentials: Credentials,
    /// These are used only as the last layer of each topic's settings.
    pub node_settings: Arc<Settings>,
}

pub struct ReplicaManager {
    shared: Arc<PartitionShared>,
    snapshots: Snapshots,
    controller: ControllerChannel,
    directory: Arc<DataDirectory>,
    applier: Arc<Mutex<MetadataApplier>>,
    fetchers: Arc<ReplicaFetcherManager>,
    reporter: Arc<ControllerReporter>,
    maintenance: Arc<Maintenance>,
    health: Arc<HealthMonitor>,
    /// The registration that the last run ended cleanly, if it did.
    stopped_cleanly: Option<BrokerEpoch>,
}

impl ReplicaManagerConfig {
    pub fn new(settings: &Arc<Settings>, credentials: Credentials) -> Self {
        Self {
            lag_limit: settings.get(keys::REPLICA_LAG_TIME_MAX_MS),
            report_interval: settings.get(keys::BROKER_HEARTBEAT_INTERVAL_MS),
            maintenance: MaintenanceConfig::new(settings),
            credentials,
            node_settings: settings.clone(),
        }
    }
}

impl ReplicaManager {
    /// No replica has a role, and no task runs, until [`Self::start`].
    pub fn new(
        config: ReplicaManagerConfig,
        env: Env,
        controller: ControllerChannel,
        directory: Arc<DataDirectory>,
        recovered: Recovered,
    ) -> Self {
        let Recovered { storage, logs, strays, watermarks, stopped_cleanly } = recovered;
        let shared = PartitionShared::new(directory.node_id(), config.lag_limit, env, storage);
        let snapshots = Snapshots::default();
        let applier =
            MetadataApplier::new(shared.clone(), snapshots.clone(), config.node_settings, logs, strays, &watermarks);
        let fetchers = Arc::new(ReplicaFetcherManager {
            shared: shared.clone(),
            snapshots: snapshots.clone(),
            controller: controller.clone(),
            directory: directory.clone(),
            credentials: config.credentials.clone(),
            next_subscription: 0.into(),
        });
        let reporter = Arc::new(ControllerReporter {
            interval: config.report_interval,
            shared: shared.clone(),
            controller: controller.clone(),
            directory: directory.clone(),
        });
        let maintenance = Arc::new(Maintenance {
            config: config.maintenance,
            shared: shared.clone(),
            snapshots: snapshots.clone(),
            controller: controller.clone(),
            credentials: config.credentials,
        });
        let applier = Arc::new(Mutex::new(applier));
        let health = Arc::new(HealthMonitor::new(shared.clone(), snapshots.clone()));
        Self {
            shared,
            snapshots,
            controller,
            directory,
            applier,
            fetchers,
            reporter,
            maintenance,
            health,
            stopped_cleanly,
        }
    }

    pub fn snapshots(&self) -> &Snapshots {
        &self.snapshots
    }

    /// Returns when a call to the disk has waited for the lag limit, with its wait.
    pub async fn disk_hung(&self) -> Duration {
        loop {
            match self.shared.disk_waits.waits().calls.first() {
                Some(longest) if longest.waited >= self.shared.lag_limit => return longest.waited,
                _ => tokio::time::sleep(HUNG_CHECK_INTERVAL).await,
            }
        }
    }

    /// Returns the bytes that have been sent, and those that have been received, under a replication throttle.
    pub fn throttled_bytes(&self) -> (u64, u64) {
        let sent = self.shared.throttles.sent.lock().total();
        (sent, self.shared.throttles.received.lock().total())
    }

    pub fn closed_streams(&self) -> Arc<ClosedStreams> {
        self.shared.closed_streams.clone()
    }

    pub fn abort_reports(&self) -> Arc<AbortReports> {
        self.shared.aborts.clone()
    }

    /// Starts to follow the metadata and to replicate. `sockets` brings the connections of other brokers, and `other`
    /// serves their calls that are not about replication.
    pub fn start(&self, sockets: mpsc::Receiver<NodeSocket>, other: GrpcHandler) {
        let Self { shared, snapshots, controller, directory, .. } = self;
        let server =
            ReplicationServer { shared: shared.clone(), snapshots: snapshots.clone(), directory: directory.clone() };
        let env = &shared.env;
        env.spawn(Arc::new(server).serve(sockets, other));
        env.spawn(self.fetchers.clone().run());
        env.spawn(metadata_applier::run(self.applier.clone(), shared.clone(), snapshots.clone(), controller.clone()));
        env.spawn(timers::run(shared.clone()));
        env.spawn(self.reporter.clone().run());
        let health = Arc::downgrade(&self.health);
        controller.link.report_health(move || Some(health.upgrade()?.report()));
    }

    /// Starts the work that needs the replicas to have their roles and settings. Call this once the broker is unfenced.
    pub fn start_maintenance(&self) {
        let env = &self.shared.env;
        env.spawn(checkpoint::run(self.shared.clone(), self.snapshots.clone(), self.directory.clone()));
        self.maintenance.start();
        env.spawn(self.health.clone().probe_disk(self.directory.clone(), self.controller.clone()));
        env.spawn(self.reporter.clone().report_truncations());
        env.spawn(self.reporter.clone().report_aborts());
    }

    /// Ends the role of every replica, and then the heartbeats. Returns the replicas. This blocks.
    ///
    /// The order matters: the controller elects new leaders as soon as the heartbeats end.
    pub fn stop(&self) -> Vec<Arc<Partition>> {
        let replicas = self.applier.lock().stop_replicas();
        self.controller.link.close();
        replicas
    }

    /// Flushes the logs of stopped replicas, and leaves the marker of a clean stop. This blocks.
    pub fn close_logs(&self, replicas: &[Arc<Partition>]) -> Result<(), BrokerError> {
        let directory = &*self.directory;
        let unsaved = replicas.iter().map(|partition| partition.inspect(|state| state.log.unsaved_bytes())).sum();
        // The flush is of all the logs together, and each sync may take a while.
        let allowance = flush_allowance(unsaved) + CLOSE_ALLOWANCE_PER_LOG * replicas.len() as u32;
        let all = PartitionId { topic: Default::default(), index: 0 };
        let _call = self.shared.disk_waits.begin(all, DiskOperation::Fsync, allowance);
        self.controller.link.save_latest_entry();
        let _jobs: Vec<_> = replicas.iter().map(|it| (it.disk_lock.lock(), it.write_lock.lock())).collect();
        // An fsync that succeeds after one that failed proves nothing.
        if let Some(Fault::DiskFailed { error }) = replicas.iter().find_map(|partition| {
            partition.inspect(|state| state.fault.clone().filter(|fault| matches!(fault, Fault::DiskFailed { .. })))
        }) {
            return Err(io::Error::other(error).into());
        }
        let checkpoints =
            replicas.iter().filter_map(|partition| partition.update(|state, _| state.log.begin_checkpoint()));
        self.shared.storage.flush_all(checkpoints)?;
        checkpoint::write_watermarks(directory, replicas.iter())?;
        if let Some(broker_epoch) = self.controller.registration().or(self.stopped_cleanly) {
            let ends = replicas.iter().map(|partition| (partition.id, partition.inspect(|state| state.log.log_end())));
            CleanShutdownFile { broker_epoch, ends: ends.collect() }.write(directory)?;
        }
        Ok(())
    }
}
