//! The brokers and their disks, and the metadata, which reaches each broker at its own pace.

use std::fmt;
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use highwater_env::Host;
use highwater_log::{LogManager, LogManagerOptions};
use highwater_metadata::settings::TopicSettings;
use highwater_metadata::{
    BrokerEpoch, LeaderEpoch, Loss, MetadataImage, NodeId, Offset, PartitionHistory, PartitionId,
    PartitionRegistration, Topic, TopicId,
};
use uuid::Uuid;

use super::plan::Plan;
use super::replicas::ReplicaId;
use super::world::World;
use crate::cluster::Disk;
use crate::cluster::host::{Clock, InlineThreads, SeededRandom};
use crate::cluster::network::Network;

pub const BROKERS: usize = 3;
pub const MOST_PARTITIONS: usize = NAMES.len();
/// The topic whose offsets the producers commit. It has no logs.
pub const INPUT_TOPIC: &str = "input";

const NAMES: [&str; 6] = ["state-0", "state-1", "offsets", "data-0", "data-1", "data-2"];

/// One of the simulated partitions. Each is the only one of its topic.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Partition(pub usize);

pub struct Cluster {
    pub brokers: Vec<Broker>,
    /// The metadata as the controller has committed it.
    pub image: Arc<MetadataImage>,
    pub settings: Arc<TopicSettings>,
    pub partition_count: usize,
}

pub struct Broker {
    pub epoch: BrokerEpoch,
    pub image: Arc<MetadataImage>,
    /// No metadata reaches the broker before this time.
    pub cut_off_until: Duration,
    host: Arc<Host>,
}

impl Partition {
    /// The partitions of the transaction coordinators.
    pub const STATE: [Self; 2] = [Self(0), Self(1)];
    /// The partition of the group coordinator.
    pub const OFFSETS: Self = Self(2);

    pub fn data(index: usize) -> Self {
        Self(Self::OFFSETS.0 + 1 + index)
    }

    pub fn coordinator_of(transactional_id: usize) -> Self {
        Self::STATE[transactional_id % Self::STATE.len()]
    }

    pub fn with_id(id: PartitionId) -> Self {
        Self(id.topic.0.as_u128() as usize - 1)
    }

    pub fn id(self) -> PartitionId {
        PartitionId { topic: TopicId(Uuid::from_u128(self.0 as u128 + 1)), index: 0 }
    }

    pub fn name(self) -> &'static str {
        NAMES[self.0]
    }

    pub fn is_data(self) -> bool {
        self > Self::OFFSETS
    }

    pub fn state_in(self, image: &MetadataImage) -> &PartitionRegistration {
        image.partition(self.id()).expect("no topic is deleted")
    }

    pub fn leader_in(self, image: &MetadataImage) -> (ReplicaId, LeaderEpoch) {
        let state = self.state_in(image);
        let broker = state.leader.expect("a partition always has a leader").0 as usize;
        (ReplicaId::on(broker, self).expect("a leader is a replica"), state.leader_epoch)
    }
}

impl Cluster {
    pub fn new(plan: &Plan, clock: &Arc<Clock>, rng: &mut Rng) -> Self {
        let partition_count = Partition::data(plan.data_partitions).0;
        let mut image = MetadataImage::default();
        for partition in (0..partition_count).map(Partition) {
            let leader = Some(NodeId(ReplicaId { partition, slot: rng.usize(..2) }.broker() as i32));
            let partitions = vec![Arc::new(PartitionRegistration { leader, ..PartitionRegistration::default() })];
            let id = partition.id().topic;
            image
                .topics
                .insert(id, Arc::new(Topic { id, name: partition.name().into(), partitions, ..Topic::default() }));
        }
        let partitions = vec![Arc::default(); plan.inputs()];
        let input = Topic { id: TopicId(Uuid::max()), name: INPUT_TOPIC.into(), partitions, ..Topic::default() };
        image.topic_ids = [(input.name.clone(), input.id)].into();
        image.topics.insert(input.id, Arc::new(input));
        let image = Arc::new(image);
        let brokers = (0..BROKERS).map(|_| Broker::new(image.clone(), clock, rng.fork())).collect();
        let settings = Arc::new(TopicSettings { segment_bytes: plan.segment_bytes, ..TopicSettings::default() });
        Self { brokers, image, settings, partition_count }
    }
}

impl Broker {
    fn new(image: Arc<MetadataImage>, clock: &Arc<Clock>, rng: Rng) -> Self {
        let random = Arc::new(SeededRandom::new(rng));
        let host = Arc::new(Host {
            fs: Arc::new(Disk::default()),
            page_cache: Arc::new(highwater_env::UnknownPageCache),
            net: Network::default().interface(Ipv4Addr::LOCALHOST.into()),
            threads: Arc::new(InlineThreads::new(random.clone())),
            time: clock.clone(),
            random,
            log_limits: Default::default(),
            log_levels: Default::default(),
        });
        Self { epoch: BrokerEpoch(1), image, cut_off_until: Duration::ZERO, host }
    }

    pub fn open_disk(&self) -> LogManager {
        LogManager::new(self.host.clone(), Path::new("/"), LogManagerOptions::default()).expect("the disk works")
    }
}

impl World {
    pub fn start_brokers(&mut self) {
        (0..BROKERS).for_each(|broker| self.apply_metadata(broker, self.cluster.image.clone()));
    }

    /// Returns the replica that the controller has made the leader. It may not have heard of that.
    pub fn current_leader(&self, partition: Partition) -> ReplicaId {
        partition.leader_in(&self.cluster.image).0
    }

    /// Returns whether a replica leads in the partition's latest epoch.
    pub fn is_current(&self, at: ReplicaId) -> bool {
        self.partitions[at].leads() == Some(at.partition.leader_in(&self.cluster.image).1)
    }

    /// Makes a replica the leader in a new epoch, and returns that epoch.
    pub fn elect(&mut self, leader: ReplicaId, is_unclean: bool) -> LeaderEpoch {
        let time = self.now().wall;
        let image = Arc::make_mut(&mut self.cluster.image);
        image.position.0 += 1;
        let topic = image.topics.get_mut(&leader.partition.id().topic).expect("no topic is deleted");
        let state = Arc::make_mut(&mut Arc::make_mut(topic).partitions[0]);
        let leader_epoch = state.leader_epoch.next();
        state.leader = Some(NodeId(leader.broker() as i32));
        state.leader_epoch = leader_epoch;
        if is_unclean {
            let loss = Loss { time, leader_epoch, kept: Offset(0), awaited: Vec::new(), cut: None };
            state.story = Some(PartitionHistory { loss: Some(Box::new(loss)), ..PartitionHistory::default() }.into());
        }
        trace!(self, "{leader} is elected in epoch {leader_epoch}{}", if is_unclean { ", uncleanly" } else { "" });
        for broker in 0..BROKERS {
            let image = self.cluster.image.clone();
            let delay = self.cluster.brokers[broker].cut_off_until.saturating_sub(self.agenda.now()) + self.latency();
            self.after(delay, move |world| world.apply_metadata(broker, image));
        }
        leader_epoch
    }

    pub fn apply_metadata(&mut self, broker: usize, image: Arc<MetadataImage>) {
        if image.position < self.cluster.brokers[broker].image.position {
            return;
        }
        self.cluster.brokers[broker].image = image.clone();
        for at in self.partitions.on(broker) {
            let (leader, epoch) = at.partition.leader_in(&image);
            if self.partitions[at].epoch != Some(epoch) {
                self.begin_epoch(at, epoch, leader == at);
            }
            self.run_transaction_shard(at);
        }
        self.give_up_outdated_calls(broker);
    }
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl fmt::Debug for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
