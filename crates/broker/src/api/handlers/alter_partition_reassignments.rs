//! AlterPartitionReassignments starts or cancels reassignments.

use highwater_metadata::access::Operation;
use highwater_metadata::protocol::AdminRequest;
use highwater_metadata::{MetadataImage, NodeId, PartitionId, Topic};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_partition_reassignments_response::{
    ReassignablePartitionResponse, ReassignableTopicResponse,
};
use kafka_protocol::messages::{AlterPartitionReassignmentsRequest, AlterPartitionReassignmentsResponse};

use crate::api::admin::{AdminOperation, MAY_ALTER_CLUSTER, status};
use crate::api::convert::millis;
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::limits::check_name_count;
use crate::api::request::RequestContext;
use crate::error::AdminError;

pub struct AlterPartitionReassignments;

impl Api for AlterPartitionReassignments {
    type Request = AlterPartitionReassignmentsRequest;

    const VERSIONS: Versions = Versions::new(0, 1);
    const ACCESS: Access = Access::Cluster(Operation::Alter);

    fn check_limits(_: &RequestContext<'_>, request: &AlterPartitionReassignmentsRequest) -> Result<(), AdminError> {
        check_name_count(request.topics.iter().map(|it| it.partitions.len()).sum(), "partitions")
    }

    fn error_response(
        request: &AlterPartitionReassignmentsRequest,
        _: i16,
        error: &mut ApiError,
    ) -> AlterPartitionReassignmentsResponse {
        AlterPartitionReassignmentsResponse::default()
            .with_allow_replication_factor_change(request.allow_replication_factor_change)
            .with_error_code(error.code)
            .with_error_message(error.message())
    }

    async fn handle(
        cx: &RequestContext<'_>,
        request: AlterPartitionReassignmentsRequest,
    ) -> AlterPartitionReassignmentsResponse {
        let admin = AdminOperation::begin(cx.services, millis(request.timeout_ms)).await;
        let mut moves = Vec::new();
        for topic in &request.topics {
            let found = admin.topic(MAY_ALTER_CLUSTER, &topic.name);
            moves.extend(topic.partitions.iter().map(|partition| {
                let target = partition.replicas.as_ref().map(|ids| ids.iter().map(|id| NodeId(id.0)).collect());
                let (found, index) = (found.clone()?, partition.partition_index);
                if let Some(replicas) = partition.replicas.as_ref().filter(|_| !request.allow_replication_factor_change)
                {
                    check_replication_factor(found, index, replicas.len())?;
                }
                Ok((PartitionId { topic: found.id, index }, target))
            }));
        }
        let was_cancelled =
            |(id, target): &(PartitionId, Option<Vec<NodeId>>), before: &MetadataImage, after: &MetadataImage| {
                let original = before.partition(*id).and_then(|it| it.reassignment.as_ref()).map(|it| &it.original);
                target.is_none() && after.partition(*id).is_some_and(|now| Some(&now.replicas) == original)
            };
        let mut outcomes = admin.decide(moves, false, AdminRequest::Reassign, was_cancelled).await.into_iter();
        let responses = request.topics.into_iter().map(|topic| {
            let partitions = topic.partitions.iter().zip(&mut outcomes).map(|(partition, outcome)| {
                let (code, message) = status(outcome);
                let response = ReassignablePartitionResponse::default().with_partition_index(partition.partition_index);
                response.with_error_code(code).with_error_message(message)
            });
            ReassignableTopicResponse::default().with_partitions(partitions.collect()).with_name(topic.name)
        });
        AlterPartitionReassignmentsResponse::default()
            .with_allow_replication_factor_change(request.allow_replication_factor_change)
            .with_error_message(None)
            .with_responses(responses.collect())
    }
}

/// A partition that is being reassigned has the replication factor of its target.
fn check_replication_factor(topic: &Topic, index: i32, wanted: usize) -> Result<(), AdminError> {
    let factor = topic.partition(index).map(|it| it.reassignment.as_ref().map_or(&it.replicas, |it| &it.target).len());
    let Some(factor) = factor.filter(|factor| *factor != wanted) else { return Ok(()) };
    let message =
        format!("this would change the replication factor from {factor} to {wanted}, which the request forbids");
    Err(AdminError::new(ResponseError::InvalidReplicationFactor, message))
}
