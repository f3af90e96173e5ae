//! Drains and rebalances, which the controller carries out as many reassignments.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::NodeId;

/// What a drain or a rebalance is to achieve. There is at most one operation for each goal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum MoveGoal {
    /// The broker holds no replica.
    Drain { broker: NodeId },
    /// Replicas and leaders are spread evenly over the brokers that are not drained.
    Rebalance,
}

/// The latest drain of one broker, or the latest rebalance.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MoveOperation {
    pub goal: MoveGoal,
    pub state: MoveState,
    /// The bytes per second that each broker may send, and receive, for the moves.
    pub throttle: Option<u64>,
    /// The partitions that have moved, are moving or are waiting to.
    pub total: usize,
    pub moving: usize,
    pub waiting: usize,
    /// What holds up some of the moves, as a clause. It names no topic, since the ACLs may hide those.
    pub obstacle: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MoveState {
    Running,
    Done,
    /// For a drain, this also means that the broker may get replicas again.
    Cancelled,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MoveAction {
    /// Starts the operation, unless it is running. `None` keeps the throttle of a running one, and 0 lifts it.
    Start { throttle: Option<u64> },
    /// Lists the moves that a start would make, and changes nothing.
    Plan,
    /// Stops the operation, or undoes a drain that is done. It is no error if there is none.
    Cancel,
}

/// One step of a plan. Both lists have the preferred leader first.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PartitionMove {
    pub topic: Arc<str>,
    pub index: i32,
    pub from: Vec<NodeId>,
    pub to: Vec<NodeId>,
}

impl MoveOperation {
    pub fn moved(&self) -> usize {
        self.total.saturating_sub(self.moving + self.waiting)
    }
}

impl PartitionMove {
    /// Returns the replicas that have to be copied.
    pub fn added(&self) -> impl Iterator<Item = NodeId> {
        self.to.iter().copied().filter(|id| !self.from.contains(id))
    }
}

impl fmt::Display for MoveGoal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Drain { broker } => write!(f, "the drain of broker {broker}"),
            Self::Rebalance => write!(f, "the rebalance"),
        }
    }
}
