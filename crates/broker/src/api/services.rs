//! The components that the handlers use, and the state that they keep between requests.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use highwater_env::Env;
use highwater_env::directory::DataDirectory;
use highwater_metadata::Authorizer;
use highwater_metadata::NodeId;
use highwater_metadata::query::what_if::Forecaster;
use highwater_metadata::settings::{Settings, keys};
use tokio::sync::{Mutex, Semaphore, SetOnce, watch};

use super::catch_up::ControllerPosition;
use super::coordinator_routing::{MetadataStall, StaleCoordinator};
use super::fetch_sessions::FetchSessions;
use super::inspect_views::LOG_READS;
use super::producer_ids::ProducerIds;
use super::request_times::RequestTimes;
use crate::controller_channel::ControllerChannel;
use crate::coordinator::ConnectionIds;
use crate::decompression::DecompressionPool;
use crate::group::GroupCoordinator;
use crate::quota::QuotaManager;
use crate::replication::{BrokerSnapshot, ClosedStreams, Snapshots};
use crate::transaction::TransactionCoordinator;

/// How many responses about several groups may be built at a time.
const MULTI_GROUP_RESPONSES: usize = 2;
/// How many large Metadata responses may be built at a time.
const LARGE_METADATA_RESPONSES: usize = 2;

pub struct ApiConfig {
    /// `message.max.decompressed.bytes`.
    pub max_decompressed_bytes: usize,
    /// `fetch.max.bytes`.
    pub max_fetch_bytes: usize,
    /// Whether `replica.selector.class` is set, which allows only the rack-aware selector.
    pub selects_replicas_by_rack: bool,
    /// `max.request.partition.size.limit`.
    pub max_described_partitions: i32,
    /// `replica.lag.time.max.ms`.
    pub lag_limit: Duration,
    /// `auto.create.topics.enable`.
    pub auto_create_topics: bool,
    /// `num.partitions`, if this node sets it. Otherwise the controller's value counts.
    pub num_partitions: Option<i32>,
    /// `default.replication.factor`, if this node sets it. Otherwise the controller's value counts.
    pub default_replication_factor: Option<i16>,
    /// The first of `controller.listener.names`.
    pub controller_listener: Option<String>,
    pub authorizer: Authorizer,
    pub forecaster: Forecaster,
    /// These are used only to describe the settings of this broker and of its topics.
    pub node_settings: Arc<Settings>,
}

pub struct Coordinators {
    pub groups: Arc<GroupCoordinator>,
    pub transactions: Arc<TransactionCoordinator>,
    /// The ids that both compare connections by.
    pub connections: Arc<ConnectionIds>,
}

pub struct ApiServices {
    pub node_id: NodeId,
    pub env: Env,
    pub directory: Arc<DataDirectory>,
    pub request_times: RequestTimes,
    pub connections: Arc<ConnectionIds>,
    pub fetch_sessions: FetchSessions,
    pub quotas: Arc<QuotaManager>,
    pub(super) config: ApiConfig,
    pub(super) snapshots: Snapshots,
    pub(super) closed_streams: Arc<ClosedStreams>,
    pub(super) controller: ControllerChannel,
    pub(super) groups: Arc<GroupCoordinator>,
    pub(super) transactions: Arc<TransactionCoordinator>,
    pub(super) decompression: DecompressionPool,
    pub(super) producer_ids: ProducerIds,
    pub(super) controller_position: ControllerPosition,
    pub(super) stale_coordinator: StaleCoordinator,
    pub(super) metadata_stall: MetadataStall,
    /// This is held while a long DescribeConfigs response is built, so that only one takes its memory at a time.
    pub(super) long_description: Mutex<()>,
    pub(super) multi_group_responses: Semaphore,
    pub(super) large_metadata_responses: Semaphore,
    /// This is held while a forecast is made, so that they take one thread and one copy of the metadata at most.
    pub(super) forecasts: Arc<Mutex<()>>,
    pub(super) log_reads: Arc<Semaphore>,
    /// The topics of `create.topics` that are still to be created. A client's first use does not create them.
    pub(super) pending_topics: watch::Sender<BTreeSet<String>>,
    ready: SetOnce<()>,
}

impl ApiConfig {
    pub fn new(settings: &Arc<Settings>, forecaster: Forecaster) -> Self {
        Self {
            max_decompressed_bytes: settings.get(keys::MESSAGE_MAX_DECOMPRESSED_BYTES),
            max_fetch_bytes: settings.get(keys::FETCH_MAX_BYTES),
            selects_replicas_by_rack: settings.get(keys::REPLICA_SELECTOR_CLASS).is_some(),
            max_described_partitions: settings.get(keys::MAX_REQUEST_PARTITION_SIZE_LIMIT),
            lag_limit: settings.get(keys::REPLICA_LAG_TIME_MAX_MS),
            auto_create_topics: settings.get(keys::AUTO_CREATE_TOPICS_ENABLE),
            num_partitions: settings.is_set(keys::NUM_PARTITIONS).then(|| settings.get(keys::NUM_PARTITIONS)),
            default_replication_factor: settings
                .is_set(keys::DEFAULT_REPLICATION_FACTOR)
                .then(|| settings.get(keys::DEFAULT_REPLICATION_FACTOR)),
            controller_listener: settings.get(keys::CONTROLLER_LISTENER_NAMES).into_iter().next(),
            authorizer: Authorizer::new(settings),
            forecaster,
            node_settings: settings.clone(),
        }
    }
}

impl ApiServices {
    pub fn new(
        config: ApiConfig,
        env: Env,
        directory: Arc<DataDirectory>,
        snapshots: Snapshots,
        closed_streams: Arc<ClosedStreams>,
        controller: ControllerChannel,
        coordinators: Coordinators,
    ) -> Self {
        let Coordinators { groups, transactions, connections } = coordinators;
        Self {
            node_id: directory.node_id(),
            decompression: DecompressionPool::new(&env),
            quotas: Arc::new(QuotaManager::new(&config.node_settings, env.clone())),
            env,
            directory,
            request_times: RequestTimes::default(),
            fetch_sessions: FetchSessions::new(&config.node_settings),
            config,
            snapshots,
            closed_streams,
            controller,
            groups,
            transactions,
            connections,
            producer_ids: ProducerIds::default(),
            controller_position: ControllerPosition::default(),
            stale_coordinator: StaleCoordinator::default(),
            metadata_stall: MetadataStall::default(),
            long_description: Mutex::new(()),
            log_reads: Arc::new(Semaphore::new(LOG_READS)),
            multi_group_responses: Semaphore::new(MULTI_GROUP_RESPONSES),
            large_metadata_responses: Semaphore::new(LARGE_METADATA_RESPONSES),
            forecasts: Arc::default(),
            pending_topics: watch::Sender::new(BTreeSet::new()),
            ready: SetOnce::new(),
        }
    }

    pub fn snapshot(&self) -> Arc<BrokerSnapshot> {
        self.snapshots.current()
    }

    /// Says that the broker has joined the cluster, and may answer clients.
    pub fn set_ready(&self) {
        _ = self.ready.set(());
    }

    pub async fn wait_until_ready(&self) {
        self.ready.wait().await;
    }

    /// Returns whether the broker has become ready, and has not stopped since.
    pub fn is_serving(&self) -> bool {
        self.ready.initialized() && !self.env.stopped.is_cancelled()
    }

    /// Gets a block of producer ids before it is needed, so that producers can start while no controller answers.
    pub async fn prefetch_producer_ids(&self) {
        self.producer_ids.prefetch(&self.controller).await;
    }
}
