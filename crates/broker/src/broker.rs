//! Builds a broker from its components, and stops it so that neither clients nor the next start notice.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use highwater_env::Env;
use highwater_env::directory::DataDirectory;
use highwater_env::net;
use highwater_log::{LogManager, LogManagerOptions};
use highwater_metadata::protocol::{BrokerRequest, RegistrationRequest, Reply};
use highwater_metadata::query::what_if::Forecaster;
use highwater_metadata::query::{Answer, Query, QueryError};
use highwater_metadata::settings::{Settings, keys};
use highwater_metadata::{Address, BrokerInfo, FeatureLevel, IncarnationId, MetadataImage, NodeId, Suspicions};
use highwater_rpc::controller_link::LinkConfig;
use highwater_rpc::descriptors::DescriptorShares;
use highwater_rpc::known_voters::KnownVoters;
use highwater_rpc::peer_auth::PeerAuthenticator;
use highwater_security::{Credentials, ListenerSecurity};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tracing::{debug, info, warn};

use crate::api::initial_topics::{self, InitialTopic};
use crate::api::{ApiConfig, ApiServices, Coordinators, answer_query};
use crate::controller_channel::ControllerChannel;
use crate::coordinator::ConnectionIds;
use crate::error::BrokerError;
use crate::group::state::GroupOffset;
use crate::group::{self, GroupCoordinator};
use crate::network::{Acceptor, ConnectionLimits, NetworkConfig};
use crate::replication::{ReplicaManager, ReplicaManagerConfig, Snapshots, recover};
use crate::transaction::state::TransactionConfig;
use crate::transaction::{TransactionContext, TransactionCoordinator};

/// How long a stopping broker waits for the controller. Docker gives a container ten seconds in all.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(5);
/// How long it then goes on answering, so that requests under way are told the new leader instead of being cut off.
const DRAIN_DELAY: Duration = Duration::from_millis(100);
/// How long it waits for its tasks to end. One may be stuck on a disk, or in the removal of a large log.
const JOIN_TIMEOUT: Duration = Duration::from_millis(500);

pub struct BrokerConfig {
    /// The broker runs on this directory's host.
    pub directory: Arc<DataDirectory>,
    pub settings: Arc<Settings>,
    pub listeners: Vec<Listener>,
    /// The name of the listener that also serves replication.
    pub inter_broker_listener: String,
    pub voters: Arc<KnownVoters>,
    pub to_controllers: Credentials,
    pub to_brokers: Credentials,
    /// Whether the broker authenticates its clients or applies ACLs.
    pub guarded: bool,
    pub initial_topics: Vec<InitialTopic>,
    /// The controller's code that says what a fault would do.
    pub forecaster: Forecaster,
    /// The runtime for heartbeats, which data traffic cannot delay.
    pub control: Handle,
}

pub struct Listener {
    /// The name, in upper case.
    pub name: String,
    /// It must have been bound for the runtime that the broker runs on.
    pub socket: Box<dyn net::Listener>,
    pub advertised: Address,
    pub guard: Arc<ListenerSecurity>,
}

#[derive(Clone)]
pub struct Broker {
    env: Env,
    controller: ControllerChannel,
    pub(crate) replicas: Arc<ReplicaManager>,
    groups: Arc<GroupCoordinator>,
    transactions: Arc<TransactionCoordinator>,
    pub(crate) services: Arc<ApiServices>,
    /// `controlled.shutdown.enable`.
    controlled_shutdown: bool,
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
            initial_topics,
            forecaster,
            control,
        } = config;
        let options = LogManagerOptions {
            open_files: DescriptorShares::new(&settings).segment_files,
            set_aside_bytes: settings.get(keys::LOG_SET_ASIDE_MAX_BYTES),
        };
        let env = Env::new(directory.host().clone(), Handle::current());
        let recovery = env.blocking({
            let directory = directory.clone();
            move || recover(&directory, options)
        });
        let recovered = recovery.await?;
        let storage = recovered.storage.clone();

        let registration = RegistrationRequest {
            id: directory.node_id(),
            cluster_id: directory.cluster_id(),
            incarnation: IncarnationId(env.random.uuid()),
            storage: directory.storage_id(),
            profile: BrokerInfo {
                listeners: listeners.iter().map(|it| (it.name.clone(), it.advertised.clone())).collect(),
                inter_broker_listener: inter_broker_listener.clone(),
                rack: settings.get(keys::BROKER_RACK),
                overrides: settings.for_controller(),
                guarded,
            },
            stopped_cleanly: recovered.stopped_cleanly,
            feature_level: FeatureLevel::LATEST,
        };
        let heartbeat_interval = settings.get(keys::BROKER_HEARTBEAT_INTERVAL_MS);
        let link = LinkConfig {
            voters,
            registration,
            heartbeat_interval,
            directory: directory.clone(),
            credentials: to_controllers,
        };

        let controller = ControllerChannel::start(link, &control);
        let config = ReplicaManagerConfig::new(&settings, to_brokers.clone());
        let replicas =
            Arc::new(ReplicaManager::new(config, env.clone(), controller.clone(), directory.clone(), recovered));
        let snapshots = replicas.snapshots().clone();
        let connections = Arc::new(ConnectionIds::default());
        let config = group::state::GroupConfig::new(&settings);
        let groups =
            GroupCoordinator::new(config, directory.node_id(), env.clone(), snapshots.clone(), connections.clone());
        let groups = Arc::new(groups);
        let context = TransactionContext {
            env: env.clone(),
            directory: directory.clone(),
            snapshots: snapshots.clone(),
            controller: controller.clone(),
            credentials: to_brokers,
            connections: connections.clone(),
            aborts: replicas.abort_reports(),
        };
        let transactions = Arc::new(TransactionCoordinator::new(TransactionConfig::new(&settings), context));
        let config = ApiConfig::new(&settings, forecaster);
        let services = Arc::new(ApiServices::new(
            config,
            env.clone(),
            directory.clone(),
            snapshots,
            replicas.closed_streams(),
            controller.clone(),
            Coordinators { groups: groups.clone(), transactions: transactions.clone(), connections },
        ));

        let (grpc_sockets, incoming) = mpsc::channel(16);
        let limits = ConnectionLimits::new(NetworkConfig::new(&settings), PeerAuthenticator::new(&settings, directory));
        for Listener { name, socket, guard, .. } in listeners {
            let nodes = (name == inter_broker_listener).then(|| grpc_sockets.clone());
            let acceptor = Acceptor {
                services: services.clone(),
                storage: storage.clone(),
                limits: limits.clone(),
                name: name.into(),
                guard,
                nodes,
            };
            env.spawn(acceptor.listen(socket));
        }
        env.spawn(follow_limits(
            services.node_id,
            replicas.snapshots().clone(),
            limits.clone(),
            storage,
            settings.clone(),
        ));
        env.spawn(async move { limits.memory.evict_stalled().await });
        env.spawn(env.clone().tick_clock());
        env.spawn(services.quotas.clone().follow(replicas.snapshots().clone()));
        let serving = transactions.clone();
        replicas.start(incoming, Arc::new(move |request| Box::pin(serving.clone().serve_grpc(request))));

        let controlled_shutdown = settings.get(keys::CONTROLLED_SHUTDOWN_ENABLE);
        let broker = Self { env, controller, replicas, groups, transactions, services, controlled_shutdown };
        broker.env.spawn(broker.clone().become_ready(initial_topics));
        Ok(broker)
    }

    /// Waits until the controller has unfenced this broker, and then starts what needs a registration.
    async fn become_ready(self, topics: Vec<InitialTopic>) {
        let node_id = self.services.node_id;
        self.replicas.snapshots().wait_for(|snapshot| snapshot.image.active_epoch(node_id).is_some()).await;
        // This comes first, or a client's first use could create one of these topics with the defaults.
        let waiting = initial_topics::create_missing(&self.services, topics).await;
        let services = self.services.clone();
        self.env.spawn(async move { initial_topics::keep_creating(&services, waiting).await });
        self.services.set_ready();
        info!("broker {node_id} is ready");
        self.replicas.start_maintenance();
        self.env.spawn(self.groups.clone().run());
        self.env.spawn(self.groups.clone().report_rebalances(self.controller.clone()));
        self.transactions.start();
        self.services.prefetch_producer_ids().await;
    }

    /// Returns whether the broker has joined the cluster and answers clients. Losing the controller later does not
    /// change that.
    pub fn is_ready(&self) -> bool {
        self.services.is_serving()
    }

    pub async fn wait_until_ready(&self) {
        self.services.wait_until_ready().await;
    }

    /// Returns the cluster as this broker shows it.
    pub fn image(&self) -> Arc<MetadataImage> {
        self.replicas.snapshots().current().image.clone()
    }

    /// Waits for an image in which some broker's dynamic settings may differ from those in `seen`.
    pub async fn settings_changed(&self, seen: &MetadataImage) -> Arc<MetadataImage> {
        self.replicas.snapshots().settings_changed(seen).await
    }

    pub(crate) fn suspicions(&self) -> Suspicions {
        self.controller.link.suspicions()
    }

    /// Waits for a reason why the broker cannot go on.
    pub async fn failed(&self) -> BrokerError {
        self.controller.link.failed().await.into()
    }

    /// Returns the committed offsets of the groups that this broker coordinates, for at most `limit` pairs of a group
    /// and a topic, and the number of pairs that are left out. Groups with members come first.
    pub async fn group_offsets(&self, limit: usize) -> (Vec<GroupOffset>, usize) {
        self.groups.committed_offsets(limit).await
    }

    /// Answers a query of the private API. Other brokers' addresses are those of `listener`, or else of their
    /// inter-broker listeners. No ACLs apply, so the caller must check access itself.
    pub async fn query(&self, query: Query, listener: Option<&str>) -> Result<Answer, QueryError> {
        answer_query(&self.services, query, listener, None).await
    }

    /// Hands over its leaderships, flushes, and leaves the marker of a clean stop.
    pub fn shutdown(&self) -> BoxFuture<'_, ()> {
        Box::pin(self.hand_over_and_stop())
    }

    async fn hand_over_and_stop(&self) {
        if self.is_ready() && self.controlled_shutdown {
            match timeout(HANDOVER_TIMEOUT, self.hand_over()).await {
                Ok(Some(())) => sleep(DRAIN_DELAY).await,
                _ => warn!("stopping without a handover, because no controller has taken the request"),
            }
        }
        let tasks_ended = self.env.stop();
        // The controller elects new leaders once the heartbeats end, so that comes before any wait.
        let replicas = self.replicas.clone();
        let stopped = self.env.blocking(move || replicas.stop()).await;
        if timeout(JOIN_TIMEOUT, tasks_ended).await.is_err() {
            debug!("going on with the stop, although a background job is still running");
        }
        let replicas = self.replicas.clone();
        let failure = tokio::select! {
            closed = self.env.blocking(move || replicas.close_logs(&stopped)) => closed.err().map(|it| it.to_string()),
            waited = self.replicas.disk_hung() => {
                Some(format!("a call to the disk has waited for {:.1} s", waited.as_secs_f64()))
            }
            // The stop has ended the task that did this.
            () = self.env.clone().tick_clock() => None,
        };
        failure.inspect(|failure| warn!("the next start will count as one after a crash: {failure}"));
    }

    async fn hand_over(&self) -> Option<()> {
        let answer = self.controller.request(BrokerRequest::Stop, HANDOVER_TIMEOUT).await.ok()?;
        self.replicas.snapshots().wait_for_position(answer.position).await;
        (answer.reply == Reply::Done).then_some(())
    }
}

/// Applies the dynamic limits on connections. Segment files get the descriptors that clients may not use. A lower limit
/// closes no connection, so it gives them none back.
async fn follow_limits(
    id: NodeId,
    snapshots: Snapshots,
    limits: Arc<ConnectionLimits>,
    storage: LogManager,
    node_settings: Arc<Settings>,
) {
    let mut seen = Arc::default();
    let mut segment_files = DescriptorShares::new(&node_settings).segment_files;
    loop {
        seen = snapshots.settings_changed(&seen).await;
        let settings = seen.settings_of(id, &node_settings);
        segment_files = segment_files.min(DescriptorShares::new(&settings).segment_files);
        storage.set_open_files(segment_files);
        limits.reconfigure(&settings);
    }
}
