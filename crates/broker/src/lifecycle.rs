//! Starting a broker, and stopping it so that neither clients nor the next start notice.

use std::cmp::Reverse;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{io, net};

use futures_util::future::BoxFuture;
use highwater_log::{Found, Log, LogError, Storage, StorageOptions};
use highwater_metadata::access::Authorizer;
use highwater_metadata::directory::DataDirectory;
use highwater_metadata::protocol::{BrokerRequest, Registration, Reply};
use highwater_metadata::settings::{Settings, TopicSettings, keys};
use highwater_metadata::{
    Address, BrokerEpoch, BrokerProfile, Fault, FeatureLevel, Image, IncarnationId, PartitionId, Voters,
};
use highwater_proto::descriptors::DescriptorShares;
use highwater_proto::link::{ControllerLink, LinkConfig, LinkError};
use highwater_security::{Credentials, Guard};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};
use uuid::Uuid;

use crate::checkpoint::{self, CleanStop, Offsets};
use crate::context::{Context, wall_clock};
use crate::net::{Entrance, Gate};
use crate::partition::Partition;
use crate::reconcile::{self, Reconciler};
use crate::{courier, groups, replication, timers};

/// How long a stopping broker waits for the controller. Docker gives a container ten seconds in all.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(5);
/// How long it then goes on answering, so that requests under way are told the new leader instead of being cut off.
const FAREWELL: Duration = Duration::from_millis(100);

pub struct BrokerConfig {
    pub directory: Arc<DataDirectory>,
    pub settings: Arc<Settings>,
    pub listeners: Vec<Listener>,
    /// The name of the listener that also serves replication.
    pub inter_broker_listener: String,
    pub voters: Voters,
    pub to_controllers: Credentials,
    pub to_brokers: Credentials,
    /// Whether it authenticates its clients or applies access rules.
    pub guarded: bool,
    /// Where heartbeats run, out of the way of data.
    pub control: Handle,
}

pub struct Listener {
    /// In upper case.
    pub name: String,
    pub socket: net::TcpListener,
    pub advertised: Address,
    pub guard: Arc<Guard>,
}

#[derive(Clone)]
pub struct Broker {
    pub(crate) context: Arc<Context>,
    reconciler: Arc<Mutex<Reconciler>>,
    /// The registration that the last run ended cleanly, if it did.
    stopped_cleanly: Option<BrokerEpoch>,
}

#[derive(Debug, thiserror::Error)]
pub enum BrokerError {
    #[error(transparent)]
    Log(#[from] LogError),
    #[error("cannot use the data directory: {0}")]
    Directory(#[from] io::Error),
    #[error("cannot serve listener {name}: {source}")]
    Listener { name: String, source: io::Error },
    #[error(transparent)]
    Link(#[from] LinkError),
}

/// What was in the data directory.
struct Recovered {
    storage: Storage,
    logs: Vec<(PartitionId, Found, Log)>,
    strays: Vec<Found>,
    watermarks: Offsets,
    stopped_cleanly: Option<BrokerEpoch>,
}

impl Broker {
    /// Recovers the logs and starts to register. The broker runs on the caller's runtime, and answers clients from the
    /// moment that it [is ready](Self::is_ready).
    ///
    /// The future is boxed so that it is compiled in this crate, and not again in each that awaits it.
    pub fn start(config: BrokerConfig) -> BoxFuture<'static, Result<Self, BrokerError>> {
        Box::pin(Self::recover_and_start(config))
    }

    async fn recover_and_start(config: BrokerConfig) -> Result<Self, BrokerError> {
        let BrokerConfig {
            directory,
            settings,
            listeners,
            inter_broker_listener,
            voters,
            to_controllers,
            to_brokers,
            guarded,
            control,
        } = config;
        let recovery = spawn_blocking({
            let (directory, settings) = (directory.clone(), settings.clone());
            move || recover(&directory, &settings)
        });
        let Recovered { storage, logs, strays, watermarks, stopped_cleanly } =
            recovery.await.map_err(io::Error::other)??;

        let registration = Registration {
            id: directory.node_id(),
            cluster_id: directory.cluster_id(),
            incarnation: IncarnationId(Uuid::new_v4()),
            storage: directory.storage_id(),
            profile: BrokerProfile {
                listeners: listeners.iter().map(|it| (it.name.clone(), it.advertised.clone())).collect(),
                inter_broker_listener: inter_broker_listener.clone(),
                rack: settings.get(keys::BROKER_RACK),
                overrides: settings.for_controller(),
                guarded,
            },
            stopped_cleanly,
            feature_level: FeatureLevel::LATEST,
        };
        let heartbeat_interval = settings.get(keys::BROKER_HEARTBEAT_INTERVAL_MS);
        let link = LinkConfig {
            voters: voters.clone(),
            registration,
            heartbeat_interval,
            directory: directory.clone(),
            credentials: to_controllers,
        };
        let context = Arc::new(Context {
            me: directory.node_id(),
            lag_limit: settings.get(keys::REPLICA_LAG_TIME_MAX_MS),
            max_decompressed_bytes: settings.get(keys::MESSAGE_MAX_DECOMPRESSED_BYTES),
            max_fetch_bytes: settings.get(keys::FETCH_MAX_BYTES),
            authorizer: Authorizer::new(&settings),
            settings,
            directory,
            storage,
            link: ControllerLink::start(link, &control),
            voters,
            credentials: to_brokers,
            registration: OnceLock::new(),
            views: watch::Sender::default(),
            runtime: Handle::current(),
            clock: Default::default(),
            timers: Default::default(),
            courier: Default::default(),
            groups: Default::default(),
            lanes: Default::default(),
            damaged: Default::default(),
            upstreams: Default::default(),
            producer_ids: Default::default(),
            controller_position: Default::default(),
            request_times: Default::default(),
            checkpoint_due: Default::default(),
            removal_due: Default::default(),
            ready: Default::default(),
            stopped: Default::default(),
        });
        let reconciler = Arc::new(Mutex::new(Reconciler::new(&context, logs, strays, &watermarks)));

        let (grpc_sockets, incoming) = mpsc::channel(16);
        let gate = Gate::new(&context);
        for Listener { name, socket, guard, .. } in listeners {
            let socket = socket.set_nonblocking(true).and_then(|()| socket.try_into());
            let socket = socket.map_err(|source| BrokerError::Listener { name: name.clone(), source })?;
            let nodes = (name == inter_broker_listener).then(|| grpc_sockets.clone());
            let entrance = Entrance { context: context.clone(), gate: gate.clone(), name: name.into(), guard, nodes };
            context.spawn(entrance.listen(socket));
        }
        context.spawn(async move { gate.memory.police().await });
        context.spawn(replication::serve(context.clone(), incoming));
        context.spawn(reconcile::run(context.clone(), reconciler.clone()));
        context.spawn(timers::tick(context.clone()));
        context.spawn(timers::run(context.clone()));
        context.spawn(courier::run(context.clone()));
        context.spawn(become_ready(context.clone()));
        Ok(Self { context, reconciler, stopped_cleanly })
    }

    /// Whether it has joined the cluster and answers clients. Losing the controller later does not change that.
    pub fn is_ready(&self) -> bool {
        self.context.ready.is_cancelled() && !self.context.stopped.is_cancelled()
    }

    /// The cluster as this broker shows it.
    pub fn image(&self) -> Arc<Image> {
        self.context.view().image.clone()
    }

    /// Waits for a reason why the broker cannot go on.
    pub async fn failed(&self) -> BrokerError {
        self.context.link.failed().await.into()
    }

    /// The committed offsets of the groups that this broker coordinates, for at most `limit` pairs of a group and a
    /// topic, and the number of pairs that are left out. Groups with members come first.
    pub async fn group_offsets(&self, limit: usize) -> (Vec<groups::GroupOffset>, usize) {
        groups::committed_offsets(&self.context, limit).await
    }

    /// Hands over its leaderships, flushes, and leaves the marker of a clean stop.
    pub fn shutdown(&self) -> BoxFuture<'_, ()> {
        Box::pin(self.hand_over_and_stop())
    }

    async fn hand_over_and_stop(&self) {
        let context = &self.context;
        if self.is_ready() && context.settings.get(keys::CONTROLLED_SHUTDOWN_ENABLE) {
            match timeout(HANDOVER_TIMEOUT, self.hand_over()).await {
                Ok(Some(())) => sleep(FAREWELL).await,
                _ => warn!("stopping without a handover, because no controller has taken the request"),
            }
        }
        context.stopped.cancel();
        let this = self.clone();
        let closing = context.blocking(move || {
            let replicas = this.reconciler.lock().retire();
            this.context.link.close();
            this.close_logs(&replicas)
        });
        if let Err(error) = closing.await {
            warn!("the next start will count as one after a crash: {error}");
        }
    }

    async fn hand_over(&self) -> Option<()> {
        let answer = self.context.ask(BrokerRequest::Stop, HANDOVER_TIMEOUT).await.ok()?;
        self.context.view_at(answer.position).await;
        (answer.reply == Reply::Done).then_some(())
    }

    fn close_logs(&self, replicas: &[Arc<Partition>]) -> Result<(), BrokerError> {
        let (context, directory) = (&self.context, self.context.directory.path());
        let _jobs: Vec<_> = replicas.iter().map(|partition| partition.disk_job.lock()).collect();
        // An fsync that succeeds after one that failed proves nothing.
        if let Some(Fault::DiskFailed { error }) = replicas.iter().find_map(|partition| {
            partition.inspect(|state| state.fault.clone().filter(|fault| matches!(fault, Fault::DiskFailed { .. })))
        }) {
            return Err(io::Error::other(error).into());
        }
        let checkpoints =
            replicas.iter().filter_map(|partition| partition.update(|state, _| state.log.begin_checkpoint()));
        context.storage.flush_all(checkpoints)?;
        checkpoint::write_watermarks(directory, replicas.iter())?;
        if let Some(&broker_epoch) = context.registration.get().or(self.stopped_cleanly.as_ref()) {
            let ends = replicas.iter().map(|partition| (partition.id, partition.inspect(|state| state.log.log_end())));
            CleanStop { broker_epoch, ends: ends.collect() }.leave(directory)?;
        }
        Ok(())
    }
}

/// Starts what needs a registration once the controller has unfenced this broker.
async fn become_ready(context: Arc<Context>) {
    context.view_where(|view| view.image.active_epoch(context.me).is_some()).await;
    context.ready.cancel();
    info!("broker {} is ready", context.me);
    context.spawn(checkpoint::run(context.clone()));
    crate::maintenance::start(&context);
    context.spawn(groups::run(context.clone()));
    context.spawn(groups::report_rebalances(context.clone()));
    context.spawn(courier::report_truncations(context.clone()));
    context.producer_ids.prefetch(&context).await;
}

fn recover(directory: &DataDirectory, settings: &Settings) -> Result<Recovered, BrokerError> {
    let marker = CleanStop::take(directory.path())?;
    let set_aside_bytes = settings.get(keys::LOG_SET_ASIDE_MAX_BYTES);
    let open_files = DescriptorShares::new(settings).segment_files;
    let storage = Storage::new(directory.path(), StorageOptions { open_files, set_aside_bytes })?;
    // Each log gets its topic's settings with the first image.
    let topic_settings = Arc::new(TopicSettings::default());
    let watermarks = checkpoint::read_watermarks(directory.path())?;
    let (mut found, strays): (Vec<_>, _) = storage.discover()?.into_iter().partition(|found| found.topic_id.is_some());
    for found in &mut found {
        let watermark = found.topic_id.and_then(|topic| watermarks.get(PartitionId { topic, index: found.index }));
        found.committed = watermark.unwrap_or_default().offset;
    }
    let logs = storage.open_all(found, &topic_settings, wall_clock())?;
    let mut logs: Vec<_> = logs.into_iter().map(|(found, log)| (log.id(), found, log)).collect();
    // A copy may have the id of its original, and then the shorter of the two counts.
    logs.sort_by_key(|(_, _, log)| Reverse(log.end()));
    let ends: Offsets = logs.iter().map(|(id, _, log)| (*id, log.log_end())).collect();
    let intact =
        |marker: &CleanStop| marker.ends.iter().all(|(id, end)| ends.get(id).unwrap_or_default().offset >= end);
    if marker.as_ref().is_some_and(|marker| !intact(marker)) {
        warn!("a log is shorter than it was at the last stop, so this start counts as one after a crash");
    }
    let stopped_cleanly = marker.filter(intact).map(|marker| marker.broker_epoch);
    Ok(Recovered { storage, logs, strays, watermarks, stopped_cleanly })
}
