//! The cluster of a check, laid out so that each fault hits one role.
//!
//! Broker 1 coordinates groups and transactions, broker 2 leads the output, and broker 4 leads the input. The output
//! has no replica on broker 1. So its leader can be cut off from its followers and still verify a transactional write.

use std::time::{Duration, Instant};

use highwater_client::TopicPartition;
use highwater_client::admin::NewTopic;
use highwater_metadata::{INTERNAL_TOPICS, TopicId};
use tokio::time::sleep;

use super::Check;
use crate::{Cluster, Error};

pub(super) const OUTPUT_REPLICAS: [i32; 3] = [2, 3, 4];
const INPUT_REPLICAS: [i32; 3] = [4, 3, 1];
const INTERNAL_REPLICAS: [i32; 3] = [1, 4, 3];
const WAIT_LIMIT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A wait for the cluster, as opposed to the service.
pub(super) struct ClusterWait(Instant);

impl ClusterWait {
    pub fn begin() -> Self {
        Self(Instant::now())
    }

    /// Lets a moment pass before the next look, or fails with `problem` if the wait has lasted too long.
    pub async fn pause(&self, problem: &str) -> Result<(), Error> {
        if self.0.elapsed() > WAIT_LIMIT {
            return Err(Error::Unavailable(format!("{problem} within {} s", WAIT_LIMIT.as_secs())));
        }
        sleep(POLL_INTERVAL).await;
        Ok(())
    }
}

pub(super) async fn start(check: &Check) -> Result<Cluster, Error> {
    let builder = Cluster::builder().program(&check.program).brokers(4).controllers(1);
    let cluster = builder
        .setting("num.partitions", check.partitions)
        .setting("group.initial.rebalance.delay.ms", 0)
        .setting("auto.leader.rebalance.enable", false)
        // A leader that is cut off must not drop its followers before it is killed.
        .setting("replica.lag.time.max.ms", 30_000)
        .start()
        .await?;
    let own = [(&*check.input, INPUT_REPLICAS), (&*check.output, OUTPUT_REPLICAS)];
    let own = own.map(|(name, replicas)| (name, vec![replicas.to_vec(); check.partitions as usize]));
    let internal = INTERNAL_TOPICS.map(|name| (name, vec![INTERNAL_REPLICAS.to_vec()]));
    for (name, replicas) in own.into_iter().chain(internal) {
        cluster.ensure_topic(name, &NewTopic::new(name).replicas(replicas)).await?;
    }
    Ok(cluster)
}

pub(super) async fn input_id(check: &Check, cluster: &Cluster) -> Result<TopicId, Error> {
    let wait = ClusterWait::begin();
    loop {
        match cluster.evidence(&TopicPartition::new(&*check.input, 0)).await {
            Ok(Some(evidence)) => return Ok(evidence.report.topic_id),
            _ => wait.pause("no broker described the input").await?,
        }
    }
}

pub(super) fn output_partitions(check: &Check) -> Vec<TopicPartition> {
    (0..check.partitions).map(|index| TopicPartition::new(&*check.output, index)).collect()
}

/// Returns whether every replica of the check's topics is in sync.
pub(super) async fn is_whole(check: &Check, cluster: &Cluster) -> bool {
    let input = TopicPartition::new(&*check.input, 0);
    let internal = INTERNAL_TOPICS.map(|name| TopicPartition::new(name, 0));
    for partition in output_partitions(check).into_iter().chain(internal).chain([input]) {
        let Ok(Some(evidence)) = cluster.evidence(&partition).await else { return false };
        if evidence.report.state.isr.len() < evidence.report.state.replicas.len() {
            return false;
        }
    }
    true
}
