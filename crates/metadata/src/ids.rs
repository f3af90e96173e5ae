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
    /// A broker or a controller: its `node.id`.
    NodeId(i32)
}
newtype! {
    /// A topic. One that is deleted and created again gets a new id.
    TopicId(Uuid)
}
newtype! {
    /// A data directory. It is drawn at random when an empty directory is first used.
    StorageId(Uuid)
}
newtype! {
    /// One run of a broker's process. It is drawn at random at each start.
    IncarnationId(Uuid)
}
newtype! {
    /// A broker's registration. Each one is higher than every earlier one in the cluster.
    BrokerEpoch(u64)
}
newtype! {
    /// A record's position in its partition.
    Offset(i64)
}
newtype! {
    /// Rises whenever a partition's leader changes, also to no leader. Batches are stamped with it.
    LeaderEpoch(i32)
}
newtype! {
    /// Rises with every change to a partition's state.
    PartitionEpoch(i32)
}
newtype! {
    /// An idempotent producer.
    ProducerId(i64)
}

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

/// Where a log ends. The order is that of completeness: by the epoch of the last batch, then by offset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LogEnd {
    /// The leader epoch of the last batch, if there ever was one.
    pub epoch: Option<LeaderEpoch>,
    /// The offset that the next record will get.
    pub offset: Offset,
}
