//! Newtypes for ids, offsets and epochs.

use std::fmt;
use std::ops::{Add, Sub};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

macro_rules! newtype {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

newtype! {
    /// The `node.id` of a broker or a controller.
    NodeId(i32)
}
newtype! {
    /// The id of a topic. A topic that is deleted and created again gets a new id.
    TopicId(Uuid)
}
newtype! {
    /// The id of a data directory, drawn at random when an empty directory is first used.
    StorageId(Uuid)
}
newtype! {
    /// The id of one run of a broker's process, drawn at random at each start.
    IncarnationId(Uuid)
}
newtype! {
    /// The epoch of a broker's registration. Each is higher than every earlier one in the cluster.
    BrokerEpoch(u64)
}
newtype! {
    /// A record's position in its partition.
    Offset(i64)
}
newtype! {
    /// The leader epoch increases whenever a partition's leader changes, including to no leader. Every batch carries
    /// it.
    LeaderEpoch(i32)
}
newtype! {
    /// The partition epoch increases with every change to a partition's state.
    PartitionEpoch(i32)
}
newtype! {
    /// The id of an idempotent producer.
    ProducerId(i64)
}

/// The index of an entry in the controller's metadata log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct MetadataOffset(pub u64);

impl Add<i64> for Offset {
    type Output = Self;

    fn add(self, records: i64) -> Self {
        Self(self.0.saturating_add(records))
    }
}

impl Sub for Offset {
    type Output = i64;

    fn sub(self, other: Self) -> i64 {
        self.0.saturating_sub(other.0)
    }
}

impl LeaderEpoch {
    #[must_use]
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

impl PartitionEpoch {
    #[must_use]
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

/// One partition of one topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PartitionId {
    pub topic: TopicId,
    pub index: i32,
}

/// The end of a log. A more complete log compares as greater: first by the epoch of the last batch, and then by offset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LogEnd {
    /// The leader epoch of the last batch, if there ever was one.
    pub epoch: Option<LeaderEpoch>,
    /// The offset that the next record will get.
    pub offset: Offset,
}
