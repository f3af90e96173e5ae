//! Drains, rebalances and the removal of brokers, among the other faults.

use std::collections::BTreeSet;

use highwater_metadata::protocol::AdminRequest;
use highwater_metadata::{
    Entry, MetadataImage, MoveAction, MoveGoal, MoveOperation, MoveState, NodeId, Reason, Record,
};

use super::Checked;
use super::world::{PARTITION, World};

impl World {
    /// Mostly drains the broker, and sometimes undoes an earlier drain. Before the topic exists, a drain could leave too
    /// few brokers to create it.
    pub fn drain(&mut self, id: NodeId) {
        if self.partition().is_none() {
            return;
        }
        let image = self.quorum.image().clone();
        let drained = self.plan.broker_ids().filter(|id| image.is_drained(*id)).collect::<Vec<_>>();
        match self.agenda.rng.choice(drained).filter(|_| self.agenda.chance(50)) {
            Some(broker) => self.request_moves(MoveGoal::Drain { broker }, MoveAction::Cancel),
            None => self.request_moves(MoveGoal::Drain { broker: id }, MoveAction::Start { throttle: None }),
        }
    }

    pub fn rebalance(&mut self) {
        let action = if self.agenda.chance(80) { MoveAction::Start { throttle: None } } else { MoveAction::Cancel };
        self.request_moves(MoveGoal::Rebalance, action);
    }

    /// Tries to remove every broker. The controller has to refuse those that run or hold the partition.
    pub fn remove_brokers(&mut self) {
        self.plan.broker_ids().for_each(|id| self.administer(AdminRequest::UnregisterBroker(id)));
    }

    /// A reassignment may have given the partition more replicas than a drain leaves brokers. Only that needs an operator.
    pub fn undo_impossible_drains(&mut self) {
        let image = self.quorum.image().clone();
        if self.partition().is_some_and(|partition| partition.target().len() > image.undrained_brokers().count()) {
            image.running_moves().for_each(|operation| self.request_moves(operation.goal, MoveAction::Cancel));
        }
    }

    /// A drained broker gains nothing, a move never costs the partition its minimum, and an operation that is done has
    /// reached its goal.
    pub fn check_operations(&mut self, before: &MetadataImage, entry: &Entry) -> Checked {
        let image = self.quorum.image().clone();
        let (Some(old), Some(new)) = (before.partition(PARTITION), image.partition(PARTITION)) else { return Ok(()) };
        for id in &new.replicas {
            let is_done = |operation: &MoveOperation| operation.state == MoveState::Done;
            if !image.brokers.contains_key(id)
                || (image.is_drained(*id) && !old.replicas.contains(id))
                || image.move_operation(MoveGoal::Drain { broker: *id }).is_some_and(is_done)
            {
                return Err(format!("broker {id} is drained or removed, but is a replica: {new:?}"));
            }
        }
        for record in &entry.records {
            match record {
                Record::BrokerUnregistered { .. } => self.count("brokers removed"),
                Record::MovesChanged { operation } if operation.state == MoveState::Done && operation.total > 0 => {
                    if operation.goal != MoveGoal::Rebalance {
                        self.count("drains that moved a replica");
                        continue;
                    }
                    self.count("rebalances that moved a replica");
                    let racks =
                        |ids: &[NodeId]| ids.iter().filter_map(|id| self.plan.rack(*id)).collect::<BTreeSet<_>>().len();
                    let open: Vec<_> =
                        image.undrained_brokers().filter(|id| image.active_epoch(*id).is_some()).collect();
                    if racks(&new.replicas) < racks(&open).min(new.replicas.len()) {
                        return Err(format!("the rebalance is done, but leaves a rack unused: {new:?}"));
                    }
                }
                Record::PartitionsChanged { reason, changes, .. } => {
                    let state = &changes[0].state;
                    let is_step = |reason: &Reason| {
                        matches!(
                            reason,
                            Reason::Moving { .. } | Reason::MovesCancelled { .. } | Reason::MoveTargetDown { .. }
                        )
                    };
                    if changes[0].also.iter().chain([reason]).any(is_step) {
                        // The entry may also fence brokers, which is what then shrinks the ISR.
                        let is_only_change = !entry
                            .records
                            .iter()
                            .any(|it| matches!(it, Record::BrokerChanged { .. } | Record::BrokerRegistered { .. }));
                        if is_only_change && old.has_min_isr() && !state.has_min_isr() {
                            return Err(format!("a move takes the partition below its minimum: {old:?} to {state:?}"));
                        }
                    }
                    match reason {
                        Reason::MovesCancelled { .. } => self.count("moves taken back by a cancellation"),
                        Reason::MoveTargetDown { .. } => self.count("moves taken back from a broker that stayed down"),
                        _ => {}
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn request_moves(&mut self, goal: MoveGoal, action: MoveAction) {
        trace!(self, "FAULT: an operator asks for {action:?} of {goal}");
        self.administer(AdminRequest::Move { goal, action });
    }
}
