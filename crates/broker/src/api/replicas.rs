//! ElectLeaders, AlterPartitionReassignments and ListPartitionReassignments.

use std::collections::{BTreeMap, BTreeSet};

use highwater_metadata::protocol::{AdminRequest, ElectionKind};
use highwater_metadata::{Image, NodeId, Partition, PartitionId, Topic};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_partition_reassignments_response::{
    ReassignablePartitionResponse, ReassignableTopicResponse,
};
use kafka_protocol::messages::elect_leaders_response::{PartitionResult, ReplicaElectionResult};
use kafka_protocol::messages::list_partition_reassignments_response::{
    OngoingPartitionReassignment, OngoingTopicReassignment,
};
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, AlterPartitionReassignmentsResponse, ElectLeadersRequest, ElectLeadersResponse,
    ListPartitionReassignmentsRequest, ListPartitionReassignmentsResponse,
};

use super::admin::{Errand, invalid_request, recent_view, status};
use super::{Call, broker_ids, by_topic, millis, text};
use crate::error::Denied;

pub const ELECTION_ERROR_SINCE: i16 = 1;
/// The terms of these requests have checked that. It covers every topic, since it lets the caller change the rules too.
const MAY_ALTER_CLUSTER: Result<(), Denied> = Ok(());

pub async fn elect_leaders(call: &Call<'_>, request: ElectLeadersRequest) -> ElectLeadersResponse {
    let errand = Errand::begin(call.context, millis(request.timeout_ms)).await;
    let kind = match request.election_type {
        0 => Ok(ElectionKind::Preferred),
        1 => Ok(ElectionKind::Unclean),
        other => Err(invalid_request(format!("there is no election type {other}"))),
    };
    let ready = errand.image().and_then(|image| Ok((image, kind.clone()?)));
    let kind = kind.unwrap_or(ElectionKind::Preferred);
    let needs_election = |partition: &Partition| match kind {
        ElectionKind::Preferred => partition.leader.as_ref() != partition.replicas.first(),
        ElectionKind::Unclean => partition.leader.is_none(),
    };
    let view = call.context.view();
    let wanted: BTreeMap<&str, BTreeSet<i32>> = match &request.topic_partitions {
        Some(topics) => by_topic(topics.iter().map(|it| (it.topic.as_str(), &it.partitions))),
        None => {
            let needy = |topic: &Topic| {
                (0..).zip(&topic.partitions).filter(|(_, it)| needs_election(it)).map(|(index, _)| index).collect()
            };
            view.image.topics.values().map(|topic| (&*topic.name, needy(topic))).collect()
        }
    };
    let mut ids = Vec::new();
    for (topic, indexes) in &wanted {
        let topic = ready.clone().and_then(|_| errand.topic(MAY_ALTER_CLUSTER, topic));
        ids.extend(indexes.iter().map(|index| Ok(PartitionId { topic: topic.clone()?.id, index: *index })));
    }
    let was_elected = |id: &PartitionId, before: &Image, after: &Image| {
        [before, after].map(|image| image.partition(*id).map(|it| needs_election(it))) == [Some(true), Some(false)]
    };
    let elect = |partitions| AdminRequest::Elect { kind, partitions };
    let mut outcomes = errand.decide(ids, false, elect, was_elected).await.into_iter();

    let results = wanted.into_iter().filter_map(|(topic, indexes)| {
        let partitions = indexes.into_iter().zip(&mut outcomes).map(|(index, outcome)| {
            let (code, message) = status(outcome);
            PartitionResult::default().with_partition_id(index).with_error_code(code).with_error_message(message)
        });
        // Whoever asks for all partitions hears only of those that needed an election.
        let not_needed = ResponseError::ElectionNotNeeded.code();
        let partitions = partitions.filter(|it| request.topic_partitions.is_some() || it.error_code != not_needed);
        let result = ReplicaElectionResult::default().with_partition_result(partitions.collect());
        (!result.partition_result.is_empty()).then(|| result.with_topic(text(topic).into()))
    });
    let error = ready.err().filter(|_| call.version >= ELECTION_ERROR_SINCE);
    ElectLeadersResponse::default()
        .with_error_code(error.map_or(0, |refused| refused.error.code()))
        .with_replica_election_results(results.collect())
}

pub async fn alter_partition_reassignments(
    call: &Call<'_>,
    request: AlterPartitionReassignmentsRequest,
) -> AlterPartitionReassignmentsResponse {
    let errand = Errand::begin(call.context, millis(request.timeout_ms)).await;
    let mut moves = Vec::new();
    for topic in &request.topics {
        let found = errand.topic(MAY_ALTER_CLUSTER, &topic.name);
        moves.extend(topic.partitions.iter().map(|partition| {
            let target = partition.replicas.as_ref().map(|ids| ids.iter().map(|id| NodeId(id.0)).collect());
            Ok((PartitionId { topic: found.clone()?.id, index: partition.partition_index }, target))
        }));
    }
    let was_cancelled = |(id, target): &(PartitionId, Option<Vec<NodeId>>), before: &Image, after: &Image| {
        let original = before.partition(*id).and_then(|it| it.reassignment.as_ref()).map(|it| &it.original);
        target.is_none() && after.partition(*id).is_some_and(|now| Some(&now.replicas) == original)
    };
    let mut outcomes = errand.decide(moves, false, AdminRequest::Reassign, was_cancelled).await.into_iter();
    let responses = request.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().zip(&mut outcomes).map(|(partition, outcome)| {
            let (code, message) = status(outcome);
            let response = ReassignablePartitionResponse::default().with_partition_index(partition.partition_index);
            response.with_error_code(code).with_error_message(message)
        });
        ReassignableTopicResponse::default().with_partitions(partitions.collect()).with_name(topic.name)
    });
    AlterPartitionReassignmentsResponse::default().with_error_message(None).with_responses(responses.collect())
}

pub async fn list_partition_reassignments(
    call: &Call<'_>,
    request: ListPartitionReassignmentsRequest,
) -> ListPartitionReassignmentsResponse {
    let view = recent_view(call.context).await;
    let wanted = request.topics.as_ref();
    let wanted = wanted.map(|all| by_topic(all.iter().map(|it| (it.name.as_str(), &it.partition_indexes))));
    // Kafka lists every topic. Here a right on the cluster does not show those that the rules hide.
    let visible = view.image.topics.values().filter(|topic| call.caller.access(&view).may_describe(&topic.name));
    let topics = visible.filter_map(|topic| {
        let wanted = if let Some(wanted) = &wanted { Some(wanted.get(&*topic.name)?) } else { None };
        let moving = (0..).zip(&topic.partitions).filter(|(index, state)| {
            state.reassignment.is_some() && wanted.is_none_or(|wanted| wanted.contains(index))
        });
        let partitions = moving.map(|(index, state)| {
            OngoingPartitionReassignment::default()
                .with_partition_index(index)
                .with_replicas(broker_ids(state.replicas.iter().copied()))
                .with_adding_replicas(broker_ids(state.adding()))
                .with_removing_replicas(broker_ids(state.removing()))
        });
        let listed = OngoingTopicReassignment::default().with_partitions(partitions.collect());
        (!listed.partitions.is_empty()).then(|| listed.with_name(text(&*topic.name).into()))
    });
    ListPartitionReassignmentsResponse::default().with_error_message(None).with_topics(topics.collect())
}
