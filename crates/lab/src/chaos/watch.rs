//! Gathers what the judgement of availability needs: the faults in force, and which partitions take a write.
//!
//! Its writes go straight to every broker. So neither a fault between client and broker, nor a client's timeouts or
//! stale metadata, can make a partition look unwritable.

use std::cell::RefCell;
use std::time::{Duration, Instant, SystemTime};

use futures_util::future::{join, join_all};
use highwater_client::TopicPartition;
use highwater_metadata::Timestamp;
use highwater_wire::batch::{BatchBuilder, Codec, Producer};
use kafka_protocol::messages::ProduceRequest;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use tokio::time::{sleep, timeout};

use super::TOPIC;
use super::availability::{Availability, Conditions, NodeCondition, Placement};
use crate::{Cluster, Error, Node, Role, probe};

const LOOK_INTERVAL: Duration = Duration::from_millis(50);
const WRITE_INTERVAL: Duration = Duration::from_millis(200);
const WRITE_TIMEOUT: Duration = Duration::from_secs(3);
const PRODUCE_VERSION: i16 = 7;
/// This is the time for an election, and for a replica to catch up.
const MARGIN: Duration = Duration::from_secs(2);

pub(super) struct Watch<'a> {
    cluster: &'a Cluster,
    partitions: i32,
    began: Instant,
    availability: RefCell<Availability>,
}

impl<'a> Watch<'a> {
    /// Call this while the cluster is whole. The verdict's times count from `began`.
    pub async fn new(cluster: &'a Cluster, partitions: i32, began: Instant) -> Result<Self, Error> {
        let placements = placements(cluster, partitions).await?;
        let availability = Availability::new(placements, conditions(cluster), limit(cluster));
        Ok(Self { cluster, partitions, began, availability: RefCell::new(availability) })
    }

    /// Runs until it is dropped.
    pub async fn run(&self) {
        let looking = async {
            loop {
                self.look();
                sleep(LOOK_INTERVAL).await;
            }
        };
        // A change adds one broker at a time, under the lowest free id.
        let ids = (1..).take(self.cluster.with_role(Role::Broker).count() + 1);
        join(looking, join_all(ids.map(|id| self.keep_writing(id)))).await;
    }

    pub async fn mark_whole(&self) -> Result<(), Error> {
        if self.availability.borrow().is_changing() {
            let placements = placements(self.cluster, self.partitions).await?;
            self.look();
            self.availability.borrow_mut().handle_placements(placements);
        }
        self.look();
        self.availability.borrow_mut().handle_whole();
        Ok(())
    }

    /// Notes that replicas and voters may change, until the cluster is next whole.
    pub fn mark_changing(&self) {
        self.availability.borrow_mut().handle_change();
    }

    pub fn mark_damaged(&self, id: i32) {
        self.availability.borrow_mut().handle_damage(id);
    }

    /// Returns whether a partition that could be served takes no writes, and still has time to.
    pub fn is_waiting(&self) -> bool {
        self.look();
        self.availability.borrow().is_waiting()
    }

    pub fn finish(self) -> Availability {
        self.availability.into_inner()
    }

    fn look(&self) {
        self.availability.borrow_mut().handle_conditions(conditions(self.cluster), self.began.elapsed());
    }

    async fn keep_writing(&self, id: i32) {
        loop {
            let generation = self.availability.borrow().generation();
            if let Some(broker) = self.cluster.answering().find(|broker| broker.id() == id) {
                for partition in self.write(broker).await {
                    self.availability.borrow_mut().handle_write(partition, generation);
                }
            }
            sleep(WRITE_INTERVAL).await;
        }
    }

    /// Sends a record for each partition, and returns the partitions that acknowledge theirs.
    async fn write(&self, broker: &Node) -> Vec<usize> {
        let mut batch = BatchBuilder::new();
        batch.append(Timestamp::from(SystemTime::now()).0, None, Some(&b"probe"[..]), []);
        let data =
            PartitionProduceData::default().with_records(Some(batch.finish(Codec::None, Producer::NONE).freeze()));
        let data = (0..self.partitions).map(|index| data.clone().with_index(index)).collect();
        let topic = TopicProduceData::default().with_name(probe::topic_name(TOPIC)).with_partition_data(data);
        let request = ProduceRequest::default()
            .with_transactional_id(None)
            .with_acks(-1)
            .with_timeout_ms(WRITE_TIMEOUT.as_millis() as i32)
            .with_topic_data(vec![topic]);
        let response = timeout(WRITE_TIMEOUT + probe::TIMEOUT, probe::call(broker.port(), PRODUCE_VERSION, &request));
        let topics = response.await.ok().flatten().unwrap_or_default().responses;
        let answers = topics.iter().flat_map(|topic| &topic.partition_responses);
        answers.filter(|answer| answer.error_code == 0).map(|answer| answer.index as usize).collect()
    }
}

async fn placements(cluster: &Cluster, partitions: i32) -> Result<Vec<Placement>, Error> {
    let mut placements = Vec::new();
    for index in 0..partitions {
        let evidence = cluster.evidence(&TopicPartition::new(TOPIC, index)).await?;
        let state = evidence.ok_or_else(|| Error::Unavailable("no broker answers".to_owned()))?.report.state;
        let replicas = state.replicas.iter().map(|id| id.0).collect();
        placements.push(Placement { replicas, min_isr: state.min_isr.into() });
    }
    Ok(placements)
}

/// Returns how long a partition may be unwritable. Under several faults, two detections can come one after the other,
/// as when the controller that has to replace a leader must first be replaced itself.
fn limit(cluster: &Cluster) -> Duration {
    2 * cluster.shared.detection_time + MARGIN
}

fn conditions(cluster: &Cluster) -> Conditions {
    let nodes = cluster.nodes().iter().map(|node| {
        let pid = node.pid().filter(|_| node.should_answer());
        (node.id(), NodeCondition { role: node.role(), pid, disk: node.disk_fault.get() })
    });
    Conditions { nodes: nodes.collect(), links: cluster.shared.network.links() }
}
