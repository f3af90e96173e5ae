//! What the image says of drains and rebalances.

use super::MetadataImage;
use crate::{BrokerEpoch, FeatureLevel, MoveGoal, MoveOperation, MoveState, NodeId};

impl MetadataImage {
    pub fn move_operation(&self, goal: MoveGoal) -> Option<&MoveOperation> {
        self.moves.iter().find(|operation| operation.goal == goal)
    }

    pub fn running_moves(&self) -> impl Iterator<Item = &MoveOperation> {
        self.moves.iter().filter(|operation| operation.state == MoveState::Running)
    }

    /// Returns whether new replicas are kept away from the broker. That holds from the start of its drain.
    pub fn is_drained(&self, broker: NodeId) -> bool {
        self.move_operation(MoveGoal::Drain { broker }).is_some_and(|drain| drain.state != MoveState::Cancelled)
    }

    /// Returns the registered brokers that may be given replicas, running or not.
    pub fn undrained_brokers(&self) -> impl Iterator<Item = NodeId> {
        self.brokers.keys().copied().filter(|id| !self.is_drained(*id))
    }

    /// Returns the highest epoch that any registration has had.
    pub fn latest_broker_epoch(&self) -> BrokerEpoch {
        self.brokers.values().map(|broker| broker.epoch).fold(self.unregistered_epoch, Ord::max)
    }

    /// Returns why the cluster cannot yet move replicas by itself or forget a broker.
    pub fn check_operations_level(&self) -> Result<(), String> {
        if self.feature_level >= FeatureLevel::OPERATIONS {
            return Ok(());
        }
        Err(format!(
            "this needs feature level {}, and the cluster is at {}; upgrade every node, and start each registered \
             broker once, if need be with an empty directory",
            FeatureLevel::OPERATIONS,
            self.feature_level
        ))
    }
}
