//! Starts and cancels partition reassignments.

use highwater_metadata::display::Count;
use highwater_metadata::protocol::{RequestError, RequestErrorKind};
use highwater_metadata::{MoveGoal, NodeId, PartitionId, Reason};

use super::builder::DecisionBuilder;
use super::placement::ReplicaPlacer;
use super::refusal;
use super::topics::{check_replicas, find_partition};
use super::transition::{ChangeRequest, Intent};

pub fn begin(builder: &mut DecisionBuilder<'_>, id: PartitionId, target: &[NodeId]) -> Result<(), RequestError> {
    let (_, partition) = find_partition(builder.image(), id)?;
    check_replicas(builder.image(), target, &partition.replicas)?;
    if partition.target() != target {
        builder.change(id, &ChangeRequest { reasons: &[Reason::Operator], intent: Intent::Reassign(target) });
    }
    Ok(())
}

/// Cancels a reassignment, unless a running drain or rebalance would only start it again.
pub fn cancel(builder: &mut DecisionBuilder<'_>, id: PartitionId) -> Result<(), RequestError> {
    let (name, partition) = find_partition(builder.image(), id)?;
    let Some(owner) = builder.image().running_moves().find(|it| Some(it.goal) == partition.move_goal()) else {
        return revert(builder, id, Reason::Operator);
    };
    let command = match owner.goal {
        MoveGoal::Drain { broker } => format!("broker drain {broker}"),
        MoveGoal::Rebalance => "cluster rebalance".to_owned(),
    };
    let message = format!("{name} is moved by {}; stop that with `highwater {command} --cancel`", owner.goal);
    Err(refusal(RequestErrorKind::InvalidRequest, message))
}

/// Returns a partition to the replicas that it had before its reassignment, if that is safe.
pub fn revert(builder: &mut DecisionBuilder<'_>, id: PartitionId, reason: Reason) -> Result<(), RequestError> {
    let (name, partition) = find_partition(builder.image(), id)?;
    let Some(reassignment) = &partition.reassignment else {
        return Err(refusal(RequestErrorKind::NoReassignment, format!("{name} is not being reassigned")));
    };
    let stays = |id: &&NodeId| reassignment.original.contains(id);
    // Records may have been committed with the new replicas counting towards the minimum ISR, so those replicas cannot
    // simply be dropped.
    let complete = || partition.isr.iter().chain(&partition.eligible);
    let relies_on_new = !complete().chain(&partition.unverified).all(|id| stays(&id));
    let loses_leader = partition.leader.is_some() && partition.isr.iter().find(stays).is_none();
    if relies_on_new && (loses_leader || complete().filter(stays).count() < partition.min_isr.into()) {
        let message = format!(
            "without its new replicas, {name} would not have {} in sync; \
             wait for the old replicas to catch up, or reassign it to those that have",
            Count(partition.min_isr.into(), "replica"),
        );
        return Err(refusal(RequestErrorKind::InvalidAssignment, message));
    }
    builder.change(id, &ChangeRequest { reasons: &[reason], intent: Intent::CancelReassignment });
    Ok(())
}

/// Adds replicas to the internal topics that were created with too few brokers.
pub fn grow_internal_topics(builder: &mut DecisionBuilder<'_>) {
    for (name, wanted) in builder.settings.internal_topics.each_ref().map(|it| (it.name, it.replication_factor)) {
        grow_topic(builder, name, wanted);
    }
}

fn grow_topic(builder: &mut DecisionBuilder<'_>, name: &str, wanted: i16) {
    let Some(topic) = builder.image().topic_named(name).cloned() else { return };
    let mut placer = None;
    for (id, partition) in topic.identified_partitions() {
        let short = usize::try_from(wanted).unwrap_or(0).saturating_sub(partition.replicas.len());
        if short == 0 || partition.removing().next().is_some() {
            continue;
        }
        let placer = placer.get_or_insert_with(|| {
            let (image, load) = builder.image_and_load();
            let mut placer = ReplicaPlacer::new(image, load);
            placer.start_topic(&topic.partitions);
            placer
        });
        let target = placer.grow(&partition.replicas, short);
        if target.len() > partition.replicas.len() {
            let reasons = [Reason::ReplicationFactorShort { wanted }];
            builder.change(id, &ChangeRequest { reasons: &reasons, intent: Intent::Reassign(&target) });
        }
    }
}
