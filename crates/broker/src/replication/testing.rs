//! A broker's replicas for unit tests. The logs are real, no replication task runs, and the test supplies the metadata.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use highwater_env::Env;
use highwater_env::directory::DataDirectory;
use highwater_log::LogManagerOptions;
use highwater_metadata::protocol::RegistrationRequest;
use highwater_metadata::{
    Address, BrokerEpoch, BrokerInfo, BrokerRegistration, BrokerState, Cause, FeatureLevel, IncarnationId, LeaderEpoch,
    MetadataImage, MetadataOffset, NodeId, PartitionEpoch, PartitionId, Reason, StorageId, Timestamp, Topic, TopicId,
};
use highwater_rpc::controller_link::LinkConfig;
use highwater_rpc::known_voters::KnownVoters;
use highwater_wire::batch::{BatchBuilder, Codec, Producer};
use tempfile::TempDir;
use tokio::runtime::Handle;
use uuid::Uuid;

use super::metadata_applier::MetadataApplier;
use super::obstructed_fs::{Obstacle, ObstructedFs};
use super::partition::{Partition, PartitionShared};
use super::recovery::{Recovered, recover};
use super::snapshot::Snapshots;
use crate::controller_channel::ControllerChannel;

/// The one partition of the one topic that these tests have.
pub const PARTITION: PartitionId = PartitionId { topic: TopicId(Uuid::from_u128(1)), index: 0 };

pub struct TestReplicas {
    pub env: Env,
    pub directory: Arc<DataDirectory>,
    pub snapshots: Snapshots,
    pub disk: Arc<Obstacle>,
    pub(super) shared: Arc<PartitionShared>,
    pub(super) applier: MetadataApplier,
    topic: &'static str,
    changes: i32,
    _folder: TempDir,
}

impl TestReplicas {
    pub fn new(node_id: i32, topic: &'static str) -> Self {
        let folder = TempDir::new().unwrap();
        let disk = Arc::<Obstacle>::default();
        let host = highwater_env::os::host_with(|inner| Arc::new(ObstructedFs { inner, obstacle: disk.clone() }));
        let directory = Arc::new(DataDirectory::open(host, folder.path(), NodeId(node_id)).unwrap());
        let Recovered { storage, logs, strays, watermarks, .. } = open(&directory);
        let env = Env::new(directory.host().clone(), Handle::current());
        let shared = PartitionShared::new(NodeId(node_id), Duration::from_secs(3600), env.clone(), storage);
        let snapshots = Snapshots::default();
        let applier =
            MetadataApplier::new(shared.clone(), snapshots.clone(), Arc::default(), logs, strays, &watermarks);
        env.spawn(env.clone().tick_clock());
        Self { env, directory, snapshots, disk, shared, applier, topic, changes: 0, _folder: folder }
    }

    /// Applies metadata in which the partition is on brokers 1 and 2, and the first member of `isr` leads it.
    pub fn set_isr(&mut self, leader_epoch: i32, isr: &[i32]) -> Arc<Partition> {
        let image = self.image_with(leader_epoch, isr);
        // On a busy machine, the applier may not have waited long enough for the log.
        until(|| {
            self.apply(image.clone());
            self.snapshots.current().replica(PARTITION).is_some()
        });
        self.snapshots.current().replica(PARTITION).unwrap().clone()
    }

    pub fn image_with(&mut self, leader_epoch: i32, isr: &[i32]) -> MetadataImage {
        self.changes += 1;
        let state = highwater_metadata::PartitionRegistration {
            replicas: vec![NodeId(1), NodeId(2)],
            leader: isr.first().copied().map(NodeId),
            leader_epoch: LeaderEpoch(leader_epoch),
            epoch: PartitionEpoch(self.changes),
            isr: isr.iter().copied().map(NodeId).collect(),
            min_isr: 1,
            ..Default::default()
        };
        let topic = Topic {
            id: PARTITION.topic,
            name: self.topic.into(),
            partitions: vec![Arc::new(state)],
            ..Topic::default()
        };
        MetadataImage {
            topic_ids: [(topic.name.clone(), topic.id)].into(),
            topics: [(topic.id, Arc::new(topic))].into(),
            ..MetadataImage::default()
        }
    }

    pub fn apply(&mut self, image: MetadataImage) {
        assert_eq!(self.applier.apply(Arc::new(image), true, || false), BTreeMap::new(), "a log was not created");
    }

    /// Takes only the first step of [`Self::apply`]: the replica has the metadata, and the snapshot does not.
    pub fn apply_to_replica(&self, image: MetadataImage) {
        let snapshot = self.snapshots.current();
        let settings = &snapshot.topic(PARTITION.topic).unwrap().settings;
        snapshot.replica(PARTITION).unwrap().apply(&Arc::new(image), settings);
    }
}

/// Adds a broker with the listener PLAINTEXT.
pub fn register(image: &mut MetadataImage, id: NodeId, epoch: BrokerEpoch, state: BrokerState) {
    let listeners = BTreeMap::from([("PLAINTEXT".into(), Address { host: format!("broker-{id}"), port: 9092 })]);
    let broker = BrokerRegistration {
        id,
        epoch,
        incarnation: IncarnationId(Uuid::nil()),
        storage: StorageId(Uuid::nil()),
        profile: BrokerInfo { listeners, ..BrokerInfo::default() },
        state,
        cause: Cause { time: Timestamp(0), reason: Reason::Ready { broker: id } },
        since: MetadataOffset::default(),
    };
    image.brokers.insert(id, Arc::new(broker));
}

pub(super) fn open(directory: &DataDirectory) -> Recovered {
    recover(directory, LogManagerOptions { open_files: 16, set_aside_bytes: 1 << 20 }).unwrap()
}

/// Returns a channel to a quorum without voters, which never answers.
pub fn absent_controller(directory: &Arc<DataDirectory>) -> ControllerChannel {
    let registration = RegistrationRequest {
        id: directory.node_id(),
        cluster_id: None,
        incarnation: IncarnationId(Uuid::nil()),
        storage: directory.storage_id(),
        profile: Default::default(),
        stopped_cleanly: None,
        feature_level: FeatureLevel::LATEST,
    };
    let config = LinkConfig {
        voters: KnownVoters::open(Default::default(), Vec::new()),
        credentials: Default::default(),
        registration,
        heartbeat_interval: Duration::from_secs(1),
        directory: directory.clone(),
    };
    ControllerChannel::start(config, &Handle::current())
}

/// Returns a batch of one record.
pub fn batch(value: &str) -> BytesMut {
    let mut batch = BatchBuilder::new();
    batch.append(highwater_env::os::host().wall_clock().0, None, Some(value.as_bytes()), []);
    batch.finish(Codec::None, Producer::NONE)
}

/// Fails the test if `future` does not complete, instead of hanging.
pub async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(30), future).await.expect("the test has waited for too long")
}

/// Blocks until other threads have made `condition` true.
pub fn until(mut condition: impl FnMut() -> bool) {
    let began = std::time::Instant::now();
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(30), "the test has waited for too long");
        std::thread::sleep(Duration::from_millis(1));
    }
}
