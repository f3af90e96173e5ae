//! Connectivity checks before a producer or consumer starts, because those would retry a wrong address for ever.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use highwater_client::{Admin, Error, ErrorCode, IsolationLevel, OffsetSpec, TopicPartition};

use crate::failure::{Failure, is_denial};
use crate::options::Selector;

/// Returns an offset in every partition, or the first failure.
pub async fn offsets(
    admin: &Admin,
    partitions: &[TopicPartition],
    spec: OffsetSpec,
) -> Result<BTreeMap<TopicPartition, i64>, Failure> {
    all_found(admin.list_offsets(partitions, spec).await)
}

/// Returns every offset, or the first failure.
pub fn all_found(
    found: BTreeMap<TopicPartition, Result<i64, Error>>,
) -> Result<BTreeMap<TopicPartition, i64>, Failure> {
    found.into_iter().map(|(partition, offset)| Ok((partition, offset?))).collect()
}

/// Looks up where a consumer of this isolation level stops, in every partition.
pub async fn readable_ends(
    admin: &Admin,
    partitions: &[TopicPartition],
    isolation: IsolationLevel,
) -> BTreeMap<TopicPartition, Result<i64, Error>> {
    match isolation {
        IsolationLevel::ReadUncommitted => admin.list_offsets(partitions, OffsetSpec::Latest).await,
        IsolationLevel::ReadCommitted => admin.last_stable_offsets(partitions).await,
    }
}

/// Fails if the leaders of a topic, or for a topic that is yet to be created all brokers, cannot be connected to.
pub async fn check_writable(admin: &Admin, target: &Selector) -> Result<(), Failure> {
    let unreachable = match admin.describe_topic(&target.topic).await {
        Ok(topic) => {
            let found = admin.list_offsets(&target.select(&topic)?, OffsetSpec::Earliest).await;
            found
                .into_values()
                .filter_map(Result::err)
                .find(|error| matches!(error, Error::Unreachable { .. }) || is_denial(error))
        }
        Err(error) if error.code() == Some(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION) => {
            let brokers = admin.describe_cluster().await?.brokers;
            let answers = join_all(brokers.iter().map(|broker| admin.ping(broker))).await;
            answers.into_iter().reduce(Result::or).and_then(Result::err)
        }
        Err(error) => Some(error),
    };
    unreachable.map_or(Ok(()), |error| Err(error.into()))
}
