//! Carries out the running drains and rebalances, a few partitions at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use highwater_metadata::{
    BrokerState, MetadataImage, MetadataOffset, MonotonicTime, MoveGoal, MoveOperation, MoveState, NodeId,
    PartitionRegistration, Reason, Record,
};

use super::plan::{Scope, Step, open_brokers, plan};
use super::{moves_of, rebalance_obstacle, take_back};
use crate::state::builder::DecisionBuilder;
use crate::state::reassignment;
use crate::state::transition::{ChangeRequest, Intent};

/// A broker copies at most this many partitions at a time for drains and rebalances.
pub const COPIES_PER_BROKER: usize = 5;
/// The moves to a broker are given up when it has been down for this many session timeouts. A restart takes less.
const SESSIONS_OF_PATIENCE: u32 = 5;
/// A broker whose disk has failed a move gets no other for this many session timeouts.
const SESSIONS_AVOIDED: u32 = 20;

#[derive(Default)]
pub struct ReplicaMover {
    plan: Option<Plan>,
    /// The position of the image that was reviewed last.
    reviewed: Option<MetadataOffset>,
    /// The brokers that are not active or cannot store a copy, each with the time at which the moves to it are given up.
    patience: BTreeMap<NodeId, MonotonicTime>,
    /// The brokers whose disk has failed a move, each with the time until which it gets no other.
    avoided: BTreeMap<NodeId, MonotonicTime>,
    deadline: Option<MonotonicTime>,
}

/// The steps that have not been started.
struct Plan {
    basis: Basis,
    steps: Vec<Step>,
}

/// What a plan depends on, apart from the partitions.
#[derive(PartialEq)]
struct Basis {
    scope: Scope,
    goals: Vec<MoveGoal>,
    open_brokers: Vec<NodeId>,
}

impl ReplicaMover {
    /// Starts the moves that are due, and records the progress. This does nothing unless the image has changed, or the
    /// deadline has come.
    pub fn review(&mut self, builder: &mut DecisionBuilder<'_>) {
        let mut operations: Vec<_> = builder.image().running_moves().cloned().collect();
        if operations.is_empty() {
            *self = Self::default();
            return;
        }
        let position = Some(builder.image().position);
        if std::mem::replace(&mut self.reviewed, position) == position
            && self.deadline.is_none_or(|at| builder.now < at)
        {
            return;
        }
        self.track_absences(builder);
        for operation in &mut operations {
            self.give_up_on_absent_brokers(builder, operation);
        }
        let times = self.patience.values().chain(self.avoided.values());
        self.deadline = times.copied().filter(|until| *until > builder.now).min();
        let pause = operations
            .iter()
            .find(|it| it.goal == MoveGoal::Rebalance)
            .and_then(|_| rebalance_obstacle(builder.image()));
        if operations.iter().any(|operation| operation.goal != MoveGoal::Rebalance) {
            self.refresh_plan(builder.image(), Scope::Drains, &mut operations);
            self.start_steps(builder);
        } else if pause.is_none() {
            self.refresh_plan(builder.image(), Scope::Rebalance, &mut operations);
            self.start_steps(builder);
        }
        for mut operation in operations {
            match operation.goal {
                MoveGoal::Drain { broker } => self.update_drain(builder.image(), broker, &mut operation),
                MoveGoal::Rebalance => self.update_rebalance(builder, pause.clone(), &mut operation),
            }
            let is_done = operation.state == MoveState::Done;
            if builder.image().move_operation(operation.goal) != Some(&operation) {
                builder.push(Record::MovesChanged { operation });
            }
            if is_done {
                // A partition cannot grow while it moves, so it may have missed a new broker.
                reassignment::grow_internal_topics(builder);
            }
        }
    }

    pub fn deadline(&self) -> Option<MonotonicTime> {
        self.deadline
    }

    fn track_absences(&mut self, builder: &DecisionBuilder<'_>) {
        let image = builder.image();
        let down = image.brokers.values().filter(|broker| broker.state != BrokerState::Active).map(|broker| broker.id);
        let moving = image.partitions().map(|(_, partition)| partition).filter(|it| it.move_goal().is_some());
        let faulty = moving.flat_map(|partition| partition.adding().filter(|id| partition.fault(*id).is_some()));
        let patience = |id| -> Duration { builder.settings.session_timeout(id) * SESSIONS_OF_PATIENCE };
        let until = |id| self.patience.get(&id).copied().unwrap_or(builder.now + patience(id));
        self.patience = down.chain(faulty).map(|id| (id, until(id))).collect();
        self.avoided.retain(|_, until| *until > builder.now);
    }

    fn open_brokers(&self, image: &MetadataImage) -> Vec<NodeId> {
        open_brokers(image).into_iter().filter(|id| !self.avoided.contains_key(id)).collect()
    }

    /// Takes back the moves to brokers that stay down or faulty, so that the next plan finds others. A drain keeps a
    /// move for which there is no other broker.
    fn give_up_on_absent_brokers(&mut self, builder: &mut DecisionBuilder<'_>, operation: &mut MoveOperation) {
        let absent: Vec<_> =
            self.patience.iter().filter(|(_, until)| **until <= builder.now).map(|(id, _)| *id).collect();
        if absent.is_empty() {
            return;
        }
        let goal = operation.goal;
        let open = self.open_brokers(builder.image());
        for id in moves_of(builder.image(), goal) {
            let Some(partition) = builder.image().partition(id) else { continue };
            let Some(broker) = partition.adding().find(|broker| absent.contains(broker)) else { continue };
            let has_choice = goal == MoveGoal::Rebalance || open.iter().any(|id| !partition.replicas.contains(id));
            if has_choice && take_back(builder, id, Reason::MoveTargetDown { goal, broker }) {
                if builder.image().active_epoch(broker).is_some() {
                    self.avoided
                        .insert(broker, builder.now + builder.settings.session_timeout(broker) * SESSIONS_AVOIDED);
                }
                operation.waiting += 1;
                self.plan = None;
            }
        }
    }

    /// Plans anew if the brokers have changed, if a step no longer fits its partition, or if all steps are over.
    fn refresh_plan(&mut self, image: &MetadataImage, scope: Scope, operations: &mut [MoveOperation]) {
        let goals = operations.iter().map(|operation| operation.goal).collect();
        let basis = Basis { scope, goals, open_brokers: self.open_brokers(image) };
        let still_fits = |step: &Step| {
            image.partition(step.id).is_some_and(|partition| {
                partition.target() == step.from && (scope == Scope::Drains || partition.reassignment.is_none())
            })
        };
        let may_need_more = || match scope {
            Scope::Drains => {
                let drained: Vec<_> = image.brokers.keys().filter(|id| image.is_drained(**id)).collect();
                image.partitions().any(|(_, partition)| partition.target().iter().any(|id| drained.contains(&id)))
            }
            Scope::Rebalance => image.partitions().all(|(_, partition)| partition.reassignment.is_none()),
        };
        let is_valid = |plan: &Plan| {
            plan.basis == basis && plan.steps.iter().all(still_fits) && !(plan.steps.is_empty() && may_need_more())
        };
        if self.plan.as_ref().is_some_and(is_valid) {
            return;
        }
        let steps = plan(image, scope, &basis.open_brokers);
        if let (Scope::Rebalance, [rebalance]) = (scope, operations) {
            rebalance.total = rebalance.total.saturating_sub(rebalance.waiting) + steps.len();
        }
        self.plan = Some(Plan { basis, steps });
    }

    /// Starts each step whose partition has a leader to copy from, and whose new brokers have room for another copy.
    fn start_steps(&mut self, builder: &mut DecisionBuilder<'_>) {
        let Some(plan) = &mut self.plan else { return };
        let image = builder.image();
        let mut copies = BTreeMap::<NodeId, usize>::new();
        for (_, partition) in image.partitions().filter(|(_, it)| it.move_goal().is_some() && it.leader.is_some()) {
            partition
                .adding()
                .filter(|id| !partition.isr.contains(id))
                .for_each(|id| *copies.entry(id).or_default() += 1);
        }
        let due = plan.steps.extract_if(.., |step| {
            let added = || step.to.iter().filter(|id| !step.from.contains(id));
            let is_due = added().all(|id| copies.get(id).is_none_or(|count| *count < COPIES_PER_BROKER))
                && image.partition(step.id).is_some_and(|partition| partition.leader.is_some());
            if is_due {
                added().for_each(|id| *copies.entry(*id).or_default() += 1);
            }
            is_due
        });
        let mut due: Vec<_> = due
            .map(|step| {
                let drained = step.from.iter().filter(|id| image.is_drained(**id) && !step.to.contains(id));
                // A step that serves several drains belongs to the one with the lowest throttle.
                let throttle_of = |goal| image.move_operation(goal).and_then(|operation| operation.throttle);
                let drains = drained.map(|&broker| MoveGoal::Drain { broker });
                let goal =
                    drains.min_by_key(|goal| throttle_of(*goal).unwrap_or(u64::MAX)).unwrap_or(MoveGoal::Rebalance);
                let throttle = throttle_of(goal);
                (step, goal, throttle, [Reason::Moving { goal }])
            })
            .collect();
        due.sort_by_key(|(step, ..)| step.id);
        builder.change_each(due.iter().map(|(step, goal, throttle, reasons)| {
            let intent = Intent::Move { target: &step.to, goal: *goal, throttle: *throttle };
            (step.id, ChangeRequest { reasons, intent })
        }));
    }

    fn update_drain(&self, image: &MetadataImage, broker: NodeId, operation: &mut MoveOperation) {
        let planned: BTreeSet<_> = self.plan.iter().flat_map(|plan| &plan.steps).map(|step| step.id).collect();
        let held: Vec<_> = image.partitions().filter(|(_, partition)| partition.replicas.contains(&broker)).collect();
        operation.waiting = held.iter().filter(|(_, partition)| partition.target().contains(&broker)).count();
        operation.moving = held.len() - operation.waiting;
        operation.total = operation.total.max(held.len());
        operation.obstacle = held.iter().find_map(|(id, partition)| {
            if partition.target().contains(&broker) && !planned.contains(id) {
                Some("too few of the other brokers are up to take a partition; start or add one".to_owned())
            } else {
                obstacle_of(image, partition)
            }
        });
        if held.is_empty() {
            operation.state = MoveState::Done;
        }
    }

    /// Once the replicas are in place, this elects the preferred leaders.
    fn update_rebalance(
        &self,
        builder: &mut DecisionBuilder<'_>,
        pause: Option<String>,
        operation: &mut MoveOperation,
    ) {
        let image = builder.image();
        operation.moving = moves_of(image, MoveGoal::Rebalance).len();
        if pause.is_some() {
            operation.obstacle = pause;
            return;
        }
        let waiting = self.plan.as_ref().map_or(0, |plan| plan.steps.len());
        operation.waiting = waiting;
        operation.obstacle = image.partitions().find_map(|(_, partition)| obstacle_of(image, partition));
        if waiting + operation.moving > 0 {
            return;
        }
        if image.partitions().any(|(_, partition)| partition.reassignment.is_some()) {
            operation.obstacle.get_or_insert_with(|| "other reassignments are under way".to_owned());
            return;
        }
        let reasons = [Reason::Moving { goal: MoveGoal::Rebalance }];
        let request = ChangeRequest { reasons: &reasons, intent: Intent::PreferredLeader };
        builder.change_all(None, &request, |it, _| it.leader.is_some() && it.leader != it.replicas.first().copied());
        let catching_up = builder.image().partitions().find_map(|(_, partition)| {
            let preferred = *partition.replicas.first().filter(|_| partition.leader.is_some())?;
            (!partition.isr.contains(&preferred) && partition.fault(preferred).is_none()).then_some(preferred)
        });
        operation.obstacle = catching_up.map(|id| format!("broker {id} has to catch up before it can lead"));
        if catching_up.is_none() {
            operation.state = MoveState::Done;
        }
    }
}

/// Returns what keeps a partition's move from starting or from completing.
fn obstacle_of(image: &MetadataImage, partition: &PartitionRegistration) -> Option<String> {
    if partition.leader.is_none() {
        return Some(
            "a partition is offline, so there is no leader to copy from; see `highwater cluster health`".into(),
        );
    }
    let missing = partition.reassignment.iter().flat_map(|it| &it.target).filter(|id| !partition.isr.contains(id));
    missing.copied().find_map(|id| match partition.fault(id) {
        _ if image.active_epoch(id).is_none() => Some(format!("broker {id} is down, and a move needs it in sync")),
        Some(_) => Some(format!("broker {id} has trouble with its disk; see `highwater cluster health`")),
        None => None,
    })
}
