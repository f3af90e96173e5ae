//! The committed metadata of one topic.

use std::sync::Arc;

use crate::{ConfigMap, PartitionId, PartitionRegistration, Timestamp, TopicId};

/// The topic in which consumer groups keep their offsets and members.
pub const OFFSETS_TOPIC: &str = "__consumer_offsets";
/// The topic in which transaction coordinators keep the state of each transactional id.
pub const TRANSACTIONS_TOPIC: &str = "__transaction_state";
/// The topics to which only brokers write.
pub const INTERNAL_TOPICS: [&str; 2] = [OFFSETS_TOPIC, TRANSACTIONS_TOPIC];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Topic {
    pub id: TopicId,
    pub name: Arc<str>,
    pub overrides: Arc<ConfigMap>,
    /// Partitions that are in the same state may share its memory.
    pub partitions: Vec<Arc<PartitionRegistration>>,
    pub created: Timestamp,
}

impl Topic {
    pub const LONGEST_NAME: usize = 249;

    /// Validates a topic name by Kafka's rules.
    pub fn check_name(name: &str) -> Result<(), String> {
        if name.len() > Self::LONGEST_NAME {
            Err(format!("a topic name can have {} characters at most, not {}", Self::LONGEST_NAME, name.len()))
        } else if matches!(name, "" | "." | "..") {
            Err(format!("a topic cannot be called {name:?}"))
        } else if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte)) {
            Err(format!("a topic cannot be called {name:?}; use ASCII letters, digits, '.', '_' and '-'"))
        } else {
            Ok(())
        }
    }

    pub fn is_internal(&self) -> bool {
        INTERNAL_TOPICS.contains(&&*self.name)
    }

    pub fn partition(&self, index: i32) -> Option<&Arc<PartitionRegistration>> {
        self.partitions.get(usize::try_from(index).ok()?)
    }

    pub fn identified_partitions(&self) -> impl Iterator<Item = (PartitionId, &Arc<PartitionRegistration>)> {
        (0..).map(|index| PartitionId { topic: self.id, index }).zip(&self.partitions)
    }
}
