//! What each broker holds, and the drains and rebalances that change it.

use serde::{Deserialize, Serialize};

use crate::{Address, BrokerState, MoveAction, MoveGoal, MoveOperation, NodeId, PartitionMove};

/// Starts, plans or cancels a drain or a rebalance.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct AlterMoves {
    pub goal: MoveGoal,
    pub action: MoveAction,
    /// How long the broker may wait for the controller.
    pub timeout_ms: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MovesReport {
    /// Whether the active controller has just confirmed that the answering broker's metadata is the latest.
    pub is_current: bool,
    /// Every registered broker, in order of id.
    pub brokers: Vec<BrokerHoldings>,
    pub operations: Vec<MoveOperation>,
    /// The answer to [`MoveAction::Plan`].
    pub plan: Vec<PartitionMove>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BrokerHoldings {
    pub id: NodeId,
    pub state: BrokerState,
    pub address: Option<Address>,
    pub rack: Option<String>,
    /// Whether new replicas are kept away from it. That holds from the start of a drain.
    pub is_drained: bool,
    pub replicas: usize,
    pub leaders: usize,
    /// The replicas that reassignments are adding to it. They count among `replicas`.
    pub incoming: usize,
    /// The replicas that reassignments are about to take from it.
    pub outgoing: usize,
}

impl MovesReport {
    pub fn operation(&self, goal: MoveGoal) -> Option<&MoveOperation> {
        self.operations.iter().find(|operation| operation.goal == goal)
    }
}
