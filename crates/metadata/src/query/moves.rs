//! What each broker holds, and the drains and rebalances that change it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{BrokerSummary, Source};
use crate::access::{Operation, Resource};
use crate::{Address, BrokerRegistration, BrokerState, MoveAction, MoveGoal, MoveOperation, NodeId, PartitionMove};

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

impl Source<'_> {
    /// Adds the brokers and the operations to a report, and takes the topics that the caller may not describe out of its plan.
    pub fn moves(&self, mut report: MovesReport) -> MovesReport {
        let holdings = |broker: &Arc<BrokerRegistration>| {
            let BrokerSummary { id, state, address, rack, .. } = self.summary(broker);
            let is_drained = self.image.is_drained(id);
            BrokerHoldings { id, state, address, rack, is_drained, replicas: 0, leaders: 0, incoming: 0, outgoing: 0 }
        };
        report.brokers = self.image.brokers.values().map(holdings).collect();
        for (_, partition) in self.image.partitions() {
            for id in &partition.replicas {
                let Ok(place) = report.brokers.binary_search_by_key(id, |broker| broker.id) else { continue };
                let broker = &mut report.brokers[place];
                broker.replicas += 1;
                broker.leaders += usize::from(partition.leader == Some(*id));
                broker.incoming += usize::from(partition.adding().any(|added| added == *id));
                broker.outgoing += usize::from(!partition.target().contains(id));
            }
        }
        report.operations = self.image.moves.to_vec();
        report.plan.retain(|step| (self.rights)(Operation::Describe, Resource::Topic(&step.topic)));
        report
    }
}
