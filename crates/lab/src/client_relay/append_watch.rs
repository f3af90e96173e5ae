//! Notices that a leader has appended a write which it has not answered.
//!
//! With `acks=all`, the answer waits for the followers. If they are cut off, it comes only with a timeout, long after
//! the moment that `on produce --after` means.

use std::time::Duration;

use futures_util::future::join_all;
use highwater_metadata::query::{Answer, PartitionQuery, Query};
use kafka_protocol::messages::ProduceRequest;
use tokio::time::sleep;

use super::request::Request;
use super::topics::MetadataCache;
use crate::probe;

/// A leader whose followers keep up answers within this time. Waiting for that makes the outcome the same in each run.
const HEAD_START: Duration = Duration::from_millis(250);
const POLL_INTERVAL: Duration = Duration::from_millis(25);
/// A leader appends a request's partitions together, so a few of them tell.
const MAX_PARTITIONS: usize = 8;

pub(super) struct AppendWatch {
    port: u16,
    /// Each partition, and where its log ended before the write.
    ends: Vec<(PartitionQuery, Option<i64>)>,
}

impl AppendWatch {
    /// Call this before the request is passed to the broker at `port`.
    pub async fn start(port: u16, request: &Request, metadata: &MetadataCache) -> Self {
        let topics = request.decode::<ProduceRequest>().map(|write| write.topic_data).unwrap_or_default();
        let topics = topics.iter().filter_map(|topic| Some((metadata.topic_name(&topic.name, topic.topic_id)?, topic)));
        let partitions = topics.flat_map(|(name, topic)| {
            topic.partition_data.iter().map(move |data| PartitionQuery {
                topic: name.to_string(),
                index: data.index,
                ..PartitionQuery::default()
            })
        });
        let partitions: Vec<_> = partitions.take(MAX_PARTITIONS).collect();
        let ends = join_all(partitions.iter().map(|partition| log_end(port, partition)).collect::<Vec<_>>()).await;
        Self { port, ends: partitions.into_iter().zip(ends).collect() }
    }

    /// Waits until one of the logs has grown. For a request that is no write, this never ends.
    pub async fn appended(&self) {
        if self.ends.is_empty() {
            return std::future::pending().await;
        }
        sleep(HEAD_START).await;
        loop {
            for (partition, before) in &self.ends {
                if log_end(self.port, partition).await.is_some_and(|end| end > before.unwrap_or(0)) {
                    return;
                }
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}

async fn log_end(port: u16, partition: &PartitionQuery) -> Option<i64> {
    match probe::query(port, Query::Partition(partition.clone())).await? {
        Ok(Answer::Partition(report)) => Some(report.replica?.log_end.offset.0),
        _ => None,
    }
}
