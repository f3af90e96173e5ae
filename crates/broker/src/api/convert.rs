//! Converts between the values in Kafka's messages and the broker's own.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use highwater_metadata::{LeaderEpoch, NodeId};
use kafka_protocol::protocol::StrBytes;

use crate::replication::Isolation;

/// A response has this value for authorized operations that were not asked for.
pub const OPERATIONS_NOT_ASKED: i32 = i32::MIN;

/// Converts milliseconds from a request. A negative value becomes zero.
pub fn millis(value: i32) -> Duration {
    Duration::from_millis(value.try_into().unwrap_or(0))
}

/// Converts a leader epoch from a request. A negative value means that the client does not know the epoch.
pub fn known_epoch(epoch: i32) -> Option<LeaderEpoch> {
    (epoch >= 0).then_some(LeaderEpoch(epoch))
}

/// Converts an isolation level from a request. Any level but 0 gets the stricter treatment.
pub fn isolation(level: i8) -> Isolation {
    if level == 0 { Isolation::ReadUncommitted } else { Isolation::ReadCommitted }
}

/// Returns the partitions that a request names, each once. A topic name may be long, so it is compared once and not for
/// each partition.
pub fn by_topic<'a, N: Ord>(topics: impl Iterator<Item = (N, &'a Vec<i32>)>) -> BTreeMap<N, BTreeSet<i32>> {
    let mut wanted = BTreeMap::<_, BTreeSet<_>>::new();
    topics.for_each(|(topic, partitions)| wanted.entry(topic).or_default().extend(partitions));
    wanted
}

pub fn text(text: impl Into<String>) -> StrBytes {
    StrBytes::from_string(text.into())
}

/// Unlike [`text`], this takes anything that dereferences to a string, such as an `Arc<str>`.
pub fn copy_text(text: &str) -> StrBytes {
    StrBytes::from_string(text.to_owned())
}

pub fn broker_ids<T: From<i32>>(ids: impl IntoIterator<Item = NodeId>) -> Vec<T> {
    ids.into_iter().map(|id| id.0.into()).collect()
}
