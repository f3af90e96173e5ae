//! ElectLeaders asks the controller for preferred or unclean leader elections.

use std::collections::{BTreeMap, BTreeSet};

use highwater_metadata::access::Operation;
use highwater_metadata::protocol::{AdminRequest, ElectionKind};
use highwater_metadata::{MetadataImage, PartitionId, PartitionRegistration, Topic};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::elect_leaders_response::{PartitionResult, ReplicaElectionResult};
use kafka_protocol::messages::{ElectLeadersRequest, ElectLeadersResponse};

use crate::api::admin::{AdminOperation, MAY_ALTER_CLUSTER, invalid_request, status};
use crate::api::convert::{by_topic, millis, text};
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::limits::check_name_count;
use crate::api::request::RequestContext;
use crate::error::AdminError;

const ELECTION_ERROR_SINCE: i16 = 1;

pub struct ElectLeaders;

impl Api for ElectLeaders {
    type Request = ElectLeadersRequest;

    const VERSIONS: Versions = Versions::new(0, 2);
    const ACCESS: Access = Access::Cluster(Operation::Alter);

    fn check_limits(_: &RequestContext<'_>, request: &ElectLeadersRequest) -> Result<(), AdminError> {
        check_name_count(request.topic_partitions.iter().flatten().map(|it| it.partitions.len()).sum(), "partitions")
    }

    fn error_response(request: &ElectLeadersRequest, version: i16, error: &mut ApiError) -> ElectLeadersResponse {
        let topics = request.topic_partitions.iter().flatten().map(|topic| {
            let partitions = topic.partitions.iter().map(|index| {
                let result = PartitionResult::default().with_partition_id(*index);
                result.with_error_code(error.code).with_error_message(error.message())
            });
            ReplicaElectionResult::default().with_topic(topic.topic.clone()).with_partition_result(partitions.collect())
        });
        let response = ElectLeadersResponse::default().with_replica_election_results(topics.collect());
        response.with_error_code(if version >= ELECTION_ERROR_SINCE { error.code } else { 0 })
    }

    async fn handle(cx: &RequestContext<'_>, request: ElectLeadersRequest) -> ElectLeadersResponse {
        let admin = AdminOperation::begin(cx.services, millis(request.timeout_ms)).await;
        let kind = match request.election_type {
            0 => Ok(ElectionKind::Preferred),
            1 => Ok(ElectionKind::Unclean),
            other => Err(invalid_request(format!("there is no election type {other}"))),
        };
        let ready = admin.image().and_then(|image| Ok((image, kind.clone()?)));
        let kind = kind.unwrap_or(ElectionKind::Preferred);
        let needs_election = |partition: &PartitionRegistration| match kind {
            ElectionKind::Preferred => partition.leader.as_ref() != partition.replicas.first(),
            ElectionKind::Unclean => partition.leader.is_none(),
        };
        let snapshot = cx.services.snapshot();
        let wanted: BTreeMap<&str, BTreeSet<i32>> = match &request.topic_partitions {
            Some(topics) => by_topic(topics.iter().map(|it| (it.topic.as_str(), &it.partitions))),
            None => {
                let needy = |topic: &Topic| {
                    (0..).zip(&topic.partitions).filter(|(_, it)| needs_election(it)).map(|(index, _)| index).collect()
                };
                snapshot.image.topics.values().map(|topic| (&*topic.name, needy(topic))).collect()
            }
        };
        let mut ids = Vec::new();
        for (topic, indexes) in &wanted {
            let topic = ready.clone().and_then(|_| admin.topic(MAY_ALTER_CLUSTER, topic));
            ids.extend(indexes.iter().map(|index| Ok(PartitionId { topic: topic.clone()?.id, index: *index })));
        }
        let was_elected = |id: &PartitionId, before: &MetadataImage, after: &MetadataImage| {
            [before, after].map(|image| image.partition(*id).map(|it| needs_election(it))) == [Some(true), Some(false)]
        };
        let elect = |partitions| AdminRequest::Elect { kind, partitions };
        let mut outcomes = admin.decide(ids, false, elect, was_elected).await.into_iter();

        let results = wanted.into_iter().filter_map(|(topic, indexes)| {
            let partitions = indexes.into_iter().zip(&mut outcomes).map(|(index, outcome)| {
                let (code, message) = status(outcome);
                PartitionResult::default().with_partition_id(index).with_error_code(code).with_error_message(message)
            });
            // A request for all partitions gets results only for those that needed an election.
            let not_needed = ResponseError::ElectionNotNeeded.code();
            let partitions = partitions.filter(|it| request.topic_partitions.is_some() || it.error_code != not_needed);
            let result = ReplicaElectionResult::default().with_partition_result(partitions.collect());
            (!result.partition_result.is_empty()).then(|| result.with_topic(text(topic).into()))
        });
        let error = ready.err().filter(|_| cx.version >= ELECTION_ERROR_SINCE);
        ElectLeadersResponse::default()
            .with_error_code(error.map_or(0, |refused| refused.error.code()))
            .with_replica_election_results(results.collect())
    }
}
