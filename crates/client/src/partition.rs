//! The name of one partition.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use kafka_protocol::messages::TopicName;

/// A topic and the index of one of its partitions. It is cheap to clone, and displays as `orders/0`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TopicPartition {
    pub(crate) topic: Arc<str>,
    pub(crate) partition: i32,
}

impl TopicPartition {
    /// Names a partition, whether or not it exists.
    pub fn new(topic: impl Into<Arc<str>>, partition: i32) -> Self {
        Self { topic: topic.into(), partition }
    }

    /// Returns the topic's name.
    pub fn topic(&self) -> &str {
        &self.topic
    }

    /// Returns the partition's index, from 0.
    pub fn partition(&self) -> i32 {
        self.partition
    }
}

impl fmt::Display for TopicPartition {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.topic, self.partition)
    }
}

pub(crate) fn topic_name(name: &str) -> TopicName {
    TopicName(name.to_owned().into())
}

/// Nests entries under their topics, as every request does. `topic` makes one topic's element.
pub(crate) fn by_topic<'a, E, T>(
    entries: impl IntoIterator<Item = (&'a TopicPartition, E)>,
    mut topic: impl FnMut(TopicName, Vec<E>) -> T,
) -> Vec<T> {
    let mut topics = BTreeMap::<&str, Vec<E>>::new();
    for (partition, entry) in entries {
        topics.entry(partition.topic()).or_default().push(entry);
    }
    topics.into_iter().map(|(name, entries)| topic(topic_name(name), entries)).collect()
}
