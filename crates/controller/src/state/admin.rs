//! Dispatches admin requests, and handles ElectLeaders.

use highwater_metadata::protocol::{AdminRequest, ElectionKind, Reply, RequestError, RequestErrorKind};
use highwater_metadata::{PartitionId, Reason};

use super::builder::DecisionBuilder;
use super::topics::{TopicCreator, find_partition};
use super::transition::{ChangeRequest, Intent};
use super::{access, moves, reassignment, refusal, settings_changes, topics};

pub fn decide(builder: &mut DecisionBuilder<'_>, request: AdminRequest) -> Result<Reply, RequestError> {
    Ok(Reply::Results(match request {
        AdminRequest::CreateTopics(topics) => {
            let mut creator = TopicCreator::new(builder);
            return Ok(Reply::Created(topics.into_iter().map(|topic| creator.create(builder, topic)).collect()));
        }
        AdminRequest::CreatePartitions(additions) => {
            let mut creator = TopicCreator::new(builder);
            additions.into_iter().map(|addition| creator.add_partitions(builder, addition)).collect()
        }
        AdminRequest::DeleteTopics(ids) => ids.into_iter().map(|id| topics::delete(builder, id)).collect(),
        AdminRequest::AlterSettings(changes) => {
            changes.iter().map(|change| settings_changes::edit_topic_or_cluster(builder, change)).collect()
        }
        AdminRequest::AlterEntitySettings(changes) => {
            changes.iter().map(|change| settings_changes::edit_entity(builder, change)).collect()
        }
        AdminRequest::Reassign(moves) => {
            let decide = |(id, target): (_, Option<Vec<_>>)| match target {
                Some(target) => reassignment::begin(builder, id, &target),
                None => reassignment::cancel(builder, id),
            };
            moves.into_iter().map(decide).collect()
        }
        AdminRequest::Move { goal, action } => return moves::decide(builder, goal, action),
        AdminRequest::UnregisterBroker(id) => match moves::unregister(builder, id) {
            Err(refusal) if refusal.kind == RequestErrorKind::NotYet => return Err(refusal),
            outcome => vec![outcome],
        },
        AdminRequest::Elect { kind, partitions } => {
            if kind == ElectionKind::Unclean {
                await_log_ends(builder, &partitions)?;
            }
            partitions.into_iter().map(|id| elect(builder, kind, id)).collect()
        }
        AdminRequest::CreateRules { rules, by } => access::create_rules(builder, rules, by),
        AdminRequest::DeleteRules { filters, by } => {
            return Ok(Reply::RulesDeleted(access::delete_rules(builder, &filters, by)));
        }
        AdminRequest::ChangeQuotas { changes, by } => {
            changes.into_iter().map(|change| super::quotas::change(builder, change, &by)).collect()
        }
        AdminRequest::ChangeCredentials { changes, by } => {
            changes.into_iter().map(|change| access::change_credential(builder, change, by.clone())).collect()
        }
    }))
}

pub fn restore_preferred_leaders(builder: &mut DecisionBuilder<'_>) {
    let request = ChangeRequest { reasons: &[Reason::PreferredLeader], intent: Intent::PreferredLeader };
    let health = builder.health();
    let on_probation = health.conditions().filter(|(_, condition)| condition.is_on_probation(health.now));
    let on_probation: Vec<_> = on_probation.map(|(id, _)| id).collect();
    builder.change_all(None, &request, |partition, _| {
        let preferred = partition.replicas.first().filter(|preferred| !on_probation.contains(preferred));
        partition.leader.zip(preferred).is_some_and(|(leader, preferred)| leader != *preferred)
    });
}

/// Refuses a forced unclean election until the live replicas have reported their log ends, because it must still choose
/// the most complete log.
fn await_log_ends(builder: &mut DecisionBuilder<'_>, ids: &[PartitionId]) -> Result<(), RequestError> {
    let now = builder.now;
    let (image, recoveries) = builder.image_and_recoveries();
    let offline = ids.iter().filter_map(|id| Some((*id, image.partition(*id).filter(|it| it.leader.is_none())?)));
    match offline.filter(|(id, partition)| recoveries.expects_answer(*id, partition, image, now)).count() {
        0 => Ok(()),
        _ => Err(refusal(RequestErrorKind::NotYet, "the live replicas have not yet said where their logs end")),
    }
}

fn elect(builder: &mut DecisionBuilder<'_>, kind: ElectionKind, id: PartitionId) -> Result<(), RequestError> {
    let (name, partition) = find_partition(builder.image(), id)?;
    let preferred = partition.replicas.first().copied().unwrap_or_default();
    let (intent, failure) = match (kind, partition.leader) {
        (ElectionKind::Preferred, leader) if leader != Some(preferred) => {
            let problem = if partition.isr.contains(&preferred) {
                "has trouble with its disk or its links; see `highwater cluster health`"
            } else {
                "is not in sync"
            };
            let message = format!("broker {preferred}, the preferred leader of {name}, {problem}");
            (Intent::PreferredLeader, refusal(RequestErrorKind::PreferredLeaderNotAvailable, message))
        }
        (ElectionKind::Unclean, None) => (
            Intent::UncleanElection,
            refusal(RequestErrorKind::NoLiveReplica, format!("no replica of {name} is alive")),
        ),
        (_, leader) => {
            let message = format!("broker {} already leads {name}", leader.unwrap_or(preferred));
            return Err(refusal(RequestErrorKind::ElectionNotNeeded, message));
        }
    };
    let possible = kind == ElectionKind::Unclean || partition.isr.contains(&preferred);
    if possible && builder.change(id, &ChangeRequest { reasons: &[Reason::Operator], intent }) {
        Ok(())
    } else {
        Err(failure)
    }
}
