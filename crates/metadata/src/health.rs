//! What a broker says of its own health in each heartbeat, and what the controller suspects from that.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{DiskOperation, NodeId, PartitionId};

/// A broker's account of its data path. It describes the present, so each one replaces the last.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BrokerHealth {
    /// The broker's `replica.lag.time.max.ms`.
    pub lag_limit_ms: u64,
    /// This grows for as long as the runtime that serves clients and replicas runs its tasks.
    pub runtime_progress: u64,
    /// This grows with each log that is created or removed, which shows progress within one long metadata change.
    pub metadata_progress: u64,
    /// The calls that are under way and late, the longest wait first. There are at most [`Self::MAX_DISK_WAITS`].
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub disk_waits: Vec<DiskWait>,
    /// The longest wait for the disk that is under way, or has ended within the lag limit.
    pub longest_disk_wait_ms: u64,
    /// How long a trial write and fsync have just taken. A broker makes them only while some disk is suspect.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disk_probe_ms: Option<u64>,
    /// The active brokers that have not answered this one's pings for [`suspect_after`], each with the milliseconds.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub silent_peers: Vec<(NodeId, u64)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct DiskWait {
    /// `None` means that the whole disk waits.
    pub partition: Option<PartitionId>,
    pub operation: DiskOperation,
    pub millis: u64,
}

/// Trouble that has lasted long enough to show, whether or not it has moved anything yet. It is never stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Suspicion {
    pub broker: NodeId,
    pub kind: SuspicionKind,
    /// The one partition that it concerns, if it does not concern the whole broker.
    pub partition: Option<PartitionId>,
    /// The other end of a link between brokers.
    pub peer: Option<NodeId>,
    /// The evidence, as a clause that names the broker.
    pub text: String,
}

pub type Suspicions = Vec<Suspicion>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SuspicionKind {
    Disk,
    Link,
    Metadata,
    Runtime,
}

impl BrokerHealth {
    pub const MAX_DISK_WAITS: usize = 64;
}

impl SuspicionKind {
    pub const ALL: [Self; 4] = [Self::Disk, Self::Link, Self::Metadata, Self::Runtime];

    pub fn name(self) -> &'static str {
        match self {
            Self::Disk => "disk",
            Self::Link => "link",
            Self::Metadata => "metadata",
            Self::Runtime => "runtime",
        }
    }
}

/// Returns how long trouble lasts before it is suspect. Leaders ping at least twice in that time.
pub fn suspect_after(lag_limit: Duration) -> Duration {
    (lag_limit / 2).clamp(Duration::from_millis(500), Duration::from_secs(2))
}
