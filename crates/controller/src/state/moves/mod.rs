//! Drains and rebalances: the requests that start and cancel them, and the removal of a broker.
//!
//! Only an operation's goal and progress are committed. The [`ReplicaMover`] of the active controller derives the moves
//! from the image, so a new controller goes on where the last one stopped.

mod balancer;
mod mover;
mod plan;

use highwater_metadata::display::Count;
use highwater_metadata::protocol::{Reply, RequestError, RequestErrorKind};
use highwater_metadata::{
    BrokerState, MetadataImage, MoveAction, MoveGoal, MoveOperation, MoveState, NodeId, PartitionId, PartitionMove,
    Reason, Record,
};

pub use self::mover::ReplicaMover;
use self::plan::{Scope, Step, factor_after_drain, open_brokers, plan};
use super::builder::DecisionBuilder;
use super::transition::{ChangeRequest, Intent};
use super::{reassignment, refusal};

pub fn decide(builder: &mut DecisionBuilder<'_>, goal: MoveGoal, action: MoveAction) -> Result<Reply, RequestError> {
    check_level(builder.image())?;
    if let MoveGoal::Drain { broker } = goal {
        check_registered(builder.image(), broker)?;
    }
    match action {
        MoveAction::Start { throttle } => start(builder, goal, throttle)?,
        MoveAction::Cancel => cancel(builder, goal),
        MoveAction::Plan => {
            let mut scratch = builder.dry_run();
            start(&mut scratch, goal, None)?;
            return Ok(Reply::Planned(describe_plan(scratch.image(), goal)));
        }
    }
    Ok(Reply::Done)
}

/// Forgets a broker that has stopped and holds nothing.
pub fn unregister(builder: &mut DecisionBuilder<'_>, id: NodeId) -> Result<(), RequestError> {
    let image = builder.image();
    check_level(image)?;
    check_registered(image, id)?;
    let held = held_by(image, id);
    if held > 0 {
        let held = Count(held as i64, "replica");
        return Err(invalid(format!("broker {id} holds {held}; move them with `highwater broker drain {id}`")));
    }
    let state = image.brokers[&id].state;
    let is_alive = builder.heartbeats.has_live_process(id, builder.settings.session_timeout(id), builder.now);
    if is_alive && state != BrokerState::Stopping {
        return Err(invalid(format!("broker {id} is running; stop it first")));
    }
    if state != BrokerState::Fenced {
        return Err(refusal(RequestErrorKind::NotYet, format!("broker {id} is not yet known to have stopped")));
    }
    // The broker's own configuration no longer counts towards the settings.
    let topic_defaults = builder.settings.topic_defaults();
    builder.push(Record::BrokerUnregistered { id });
    if builder.settings.topic_defaults() != topic_defaults {
        builder.apply_settings(None);
    }
    Ok(())
}

fn start(builder: &mut DecisionBuilder<'_>, goal: MoveGoal, throttle: Option<u64>) -> Result<(), RequestError> {
    let image = builder.image();
    let limit = throttle.filter(|rate| *rate > 0);
    let total = match (goal, image.move_operation(goal)) {
        (_, Some(running)) if running.state == MoveState::Running => {
            if throttle.is_some() && limit != running.throttle {
                set_throttle(builder, MoveOperation { throttle: limit, ..running.clone() });
            }
            return Ok(());
        }
        (MoveGoal::Drain { broker }, _) if image.is_drained(broker) => return Ok(()),
        (MoveGoal::Drain { broker }, _) => {
            check_room_without(image, broker)?;
            suspend_rebalance(builder, goal);
            held_by(builder.image(), broker)
        }
        (MoveGoal::Rebalance, _) => match rebalance_obstacle(image) {
            Some(obstacle) => return Err(invalid(format!("the cluster cannot be rebalanced while {obstacle}"))),
            None => plan(image, Scope::Rebalance, &open_brokers(image)).len(),
        },
    };
    let state = MoveState::Running;
    let operation = MoveOperation { goal, state, throttle: limit, total, moving: 0, waiting: total, obstacle: None };
    builder.push(Record::MovesChanged { operation });
    Ok(())
}

/// Takes back the moves of a rebalance, which would keep a drain waiting. They are planned again after it.
fn suspend_rebalance(builder: &mut DecisionBuilder<'_>, drain: MoveGoal) {
    let Some(rebalance) = builder.image().move_operation(MoveGoal::Rebalance).cloned() else { return };
    let moves = moves_of(builder.image(), MoveGoal::Rebalance).into_iter();
    let count = moves.filter(|id| take_back(builder, *id, Reason::Moving { goal: drain })).count();
    if count > 0 {
        let moving = rebalance.moving.saturating_sub(count);
        let operation = MoveOperation { moving, waiting: rebalance.waiting + count, ..rebalance };
        builder.push(Record::MovesChanged { operation });
    }
}

/// Reverts a move, and returns whether that was possible. One that has taken over an operator's reassignment to more
/// replicas goes on, or the partition would end with fewer than were asked for.
fn take_back(builder: &mut DecisionBuilder<'_>, id: PartitionId, reason: Reason) -> bool {
    let moving = builder.image().partition(id).and_then(|partition| partition.reassignment.as_ref());
    moving.is_some_and(|it| it.target.len() <= it.original.len()) && reassignment::revert(builder, id, reason).is_ok()
}

fn set_throttle(builder: &mut DecisionBuilder<'_>, operation: MoveOperation) {
    let MoveOperation { goal, throttle, .. } = operation;
    builder.push(Record::MovesChanged { operation });
    let request = ChangeRequest { reasons: &[Reason::Moving { goal }], intent: Intent::Throttle(throttle) };
    builder.change_all(None, &request, |partition, _| partition.move_goal() == Some(goal));
}

/// A move whose new replica is already needed for the minimum ISR cannot be taken back, and goes on by itself.
fn cancel(builder: &mut DecisionBuilder<'_>, goal: MoveGoal) {
    let Some(operation) = builder.image().move_operation(goal).cloned() else { return };
    if operation.state == MoveState::Cancelled || (goal, operation.state) == (MoveGoal::Rebalance, MoveState::Done) {
        return;
    }
    let operation = MoveOperation { state: MoveState::Cancelled, obstacle: None, ..operation };
    builder.push(Record::MovesChanged { operation });
    for id in moves_of(builder.image(), goal) {
        take_back(builder, id, Reason::MovesCancelled { goal });
    }
    reassignment::grow_internal_topics(builder);
}

fn describe_plan(image: &MetadataImage, goal: MoveGoal) -> Vec<PartitionMove> {
    let open = &open_brokers(image);
    let steps = match goal {
        MoveGoal::Drain { broker } => {
            plan(image, Scope::Drains, open).into_iter().filter(|step| step.from.contains(&broker)).collect()
        }
        MoveGoal::Rebalance => plan(image, Scope::Rebalance, open),
    };
    let describe = |Step { id, from, to }| PartitionMove {
        topic: image.topics[&id.topic].name.clone(),
        index: id.index,
        from,
        to,
    };
    let mut moves: Vec<_> = steps.into_iter().map(describe).collect();
    moves.sort_by(|one, other| (&one.topic, one.index).cmp(&(&other.topic, other.index)));
    moves
}

/// Returns why a rebalance has to wait. A plan that left out a broker would be undone when that broker returned.
fn rebalance_obstacle(image: &MetadataImage) -> Option<String> {
    if let Some(drain) = image.running_moves().find(|operation| operation.goal != MoveGoal::Rebalance) {
        return Some(format!("{} is under way", drain.goal));
    }
    let down = image.brokers.keys().find(|id| image.active_epoch(**id).is_none() && held_by(image, **id) > 0)?;
    Some(format!("broker {down} is down and holds replicas; start it, or drain it"))
}

/// Checks that the other brokers are enough for every partition that has a replica on this one.
fn check_room_without(image: &MetadataImage, broker: NodeId) -> Result<(), RequestError> {
    let usable = image.undrained_brokers().filter(|id| *id != broker).count();
    if usable == 0 {
        return Err(invalid(format!("broker {broker} is the only one that is not drained; add a broker first")));
    }
    let partitions = image.topics.values().flat_map(|topic| topic.partitions.iter().map(move |it| (topic, it)));
    let too_wide = partitions.filter(|(topic, partition)| {
        partition.target().contains(&broker) && factor_after_drain(topic, partition, usable).is_none()
    });
    let Some((topic, partition)) = too_wide.max_by_key(|(_, partition)| partition.target().len()) else {
        return Ok(());
    };
    let left = Count(usable as i64, "broker");
    let (need, remedy) = if topic.is_internal() {
        (format!("needs {} replicas in sync", partition.min_isr), "min.insync.replicas")
    } else {
        (format!("has {} replicas", partition.target().len()), "replication factor")
    };
    let message = format!(
        "topic {} {need}, and draining broker {broker} would leave {left} for them; add a broker, or lower the \
         topic's {remedy}",
        topic.name
    );
    Err(refusal(RequestErrorKind::InvalidReplicationFactor, message))
}

fn check_level(image: &MetadataImage) -> Result<(), RequestError> {
    image.check_operations_level().map_err(invalid)
}

fn check_registered(image: &MetadataImage, id: NodeId) -> Result<(), RequestError> {
    let unknown = || refusal(RequestErrorKind::UnknownBroker, format!("broker {id} is not registered"));
    image.brokers.get(&id).map(drop).ok_or_else(unknown)
}

fn held_by(image: &MetadataImage, broker: NodeId) -> usize {
    image.partitions().filter(|(_, partition)| partition.replicas.contains(&broker)).count()
}

fn moves_of(image: &MetadataImage, goal: MoveGoal) -> Vec<PartitionId> {
    image.partitions().filter(|(_, partition)| partition.move_goal() == Some(goal)).map(|(id, _)| id).collect()
}

fn invalid(message: String) -> RequestError {
    refusal(RequestErrorKind::InvalidRequest, message)
}
