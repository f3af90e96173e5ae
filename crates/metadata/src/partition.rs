//! What the controller has committed about one partition.

use serde::{Deserialize, Serialize};

use crate::{LeaderEpoch, NodeId, Offset, PartitionEpoch};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Partition {
    /// The assigned replicas, the preferred leader first. During a reassignment: the targets and the old ones.
    pub replicas: Vec<NodeId>,
    pub leader: Option<NodeId>,
    pub leader_epoch: LeaderEpoch,
    pub epoch: PartitionEpoch,
    /// The in-sync replicas. It holds the leader, and is empty if there is none.
    pub isr: Vec<NodeId>,
    /// The high watermark stands still while the ISR is smaller than this: `min.insync.replicas`, capped at the
    /// replica count.
    pub min_isr: u16,
    /// Replicas outside the ISR that still hold every committed record.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub eligible: Vec<NodeId>,
    /// Replicas that held every committed record, but may have lost their tail since.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unverified: Vec<NodeId>,
    /// Replicas whose broker has reported trouble with their files. They do not join the ISR.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub faults: Vec<(NodeId, Fault)>,
}

impl Partition {
    pub fn has_min_isr(&self) -> bool {
        self.isr.len() >= usize::from(self.min_isr)
    }

    pub fn fault(&self, replica: NodeId) -> Option<&Fault> {
        self.faults.iter().find(|(id, _)| *id == replica).map(|(_, fault)| fault)
    }
}

/// Trouble with a replica's files.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Fault {
    /// It cannot take more records. Those that it has are intact.
    DiskFull,
    /// A write or an fsync failed, so what it has acknowledged may not be on the disk.
    DiskFailed { error: String },
    /// The records from `from` up to `to` do not match their checksums.
    Damaged { from: Offset, to: Offset },
}
