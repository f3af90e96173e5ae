//! ElectLeaders, AlterPartitionReassignments and ListPartitionReassignments.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::Duration;

use highwater_metadata::protocol::{AdminRequest, ElectionKind};
use highwater_metadata::{Image, NodeId, Partition, PartitionId};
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
use tokio::time::Instant;

use super::admin::{Errand, current_image, invalid_request, status};
use super::{Call, broker_ids, millis, text};

const ELECTION_ERROR_SINCE: i16 = 1;
/// Describing a topic lists its reassignments too, and should work while no controller does.
const LISTING_PATIENCE: Duration = Duration::from_millis(500);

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
    let wanted: BTreeSet<(&str, i32)> = match &request.topic_partitions {
        Some(topics) => {
            topics.iter().flat_map(|it| it.partitions.iter().map(|index| (it.topic.as_str(), *index))).collect()
        }
        None => {
            let needy = view.image.partitions().filter(|(_, partition)| needs_election(partition));
            needy.map(|(id, _)| (&*view.image.topics[&id.topic].name, id.index)).collect()
        }
    };
    let ids = wanted.iter().map(|(topic, index)| ready.clone().and_then(|_| errand.partition(topic, *index)));
    let was_elected = |id: &PartitionId, before: &Image, after: &Image| {
        [before, after].map(|image| image.partition(*id).map(|it| needs_election(it))) == [Some(true), Some(false)]
    };
    let elect = |partitions| AdminRequest::Elect { kind, partitions };
    let outcomes = errand.decide(ids.collect(), false, elect, was_elected).await;

    let mut topics = BTreeMap::<_, Vec<_>>::new();
    for ((topic, index), outcome) in wanted.into_iter().zip(outcomes) {
        let (code, message) = status(outcome);
        // Whoever asks for all partitions hears only of those that needed an election.
        if request.topic_partitions.is_some() || code != ResponseError::ElectionNotNeeded.code() {
            let result = PartitionResult::default().with_partition_id(index);
            topics.entry(topic).or_default().push(result.with_error_code(code).with_error_message(message));
        }
    }
    let results = topics.into_iter().map(|(topic, partitions)| {
        ReplicaElectionResult::default().with_topic(text(topic).into()).with_partition_result(partitions)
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
        moves.extend(topic.partitions.iter().map(|partition| {
            let target = partition.replicas.as_ref().map(|ids| ids.iter().map(|id| NodeId(id.0)).collect());
            Ok((errand.partition(&topic.name, partition.partition_index)?, target))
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
    let image = current_image(call.context, Instant::now() + LISTING_PATIENCE).await;
    let image = image.unwrap_or_else(|_| call.context.view().image.clone());
    let wanted = request.topics.as_ref().map(|topics| {
        let pairs = topics.iter().flat_map(|it| it.partition_indexes.iter().map(|index| (it.name.as_str(), *index)));
        pairs.collect::<HashSet<_>>()
    });
    let topics = image.topics.values().filter_map(|topic| {
        let moving = (0..).zip(&topic.partitions).filter(|(index, state)| {
            state.reassignment.is_some() && wanted.as_ref().is_none_or(|it| it.contains(&(&*topic.name, *index)))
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
