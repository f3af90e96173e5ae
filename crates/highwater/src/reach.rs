//! Connectivity checks before a producer or consumer starts, because those would retry a wrong address for ever.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use highwater_client::{Admin, Error, ErrorCode, OffsetSpec, TopicPartition};

use crate::failure::{Failure, is_denial};
use crate::options::Selector;

/// Returns an offset in every partition, or the first failure.
pub async fn offsets(
    admin: &Admin,
    partitions: &[TopicPartition],
    spec: OffsetSpec,
) -> Result<BTreeMap<TopicPartition, i64>, Failure> {
    let found = admin.list_offsets(partitions, spec).await;
    found.into_iter().map(|(partition, offset)| Ok((partition, offset?))).collect()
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
