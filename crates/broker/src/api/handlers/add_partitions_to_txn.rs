//! AddPartitionsToTxn adds partitions to a producer's transaction, and begins one if there is none. It adds all or none.

use highwater_metadata::PartitionId;
use highwater_metadata::access::{Operation, Resource};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::add_partitions_to_txn_response::{
    AddPartitionsToTxnPartitionResult, AddPartitionsToTxnTopicResult,
};
use kafka_protocol::messages::{AddPartitionsToTxnRequest, AddPartitionsToTxnResponse};

use crate::api::catch_up::SHORT_CATCH_UP;
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::request::RequestContext;
use crate::api::transactions::{add_partitions, code_for, producer};

const FENCED_SINCE: i16 = 2;

pub struct AddPartitionsToTxn;

impl Api for AddPartitionsToTxn {
    type Request = AddPartitionsToTxnRequest;

    /// Later versions are for Kafka's brokers alone.
    const VERSIONS: Versions = Versions::new(0, 3);
    const ACCESS: Access = Access::PerResource("Write on the transactional id, and Write on the topic");

    fn error_response(request: &AddPartitionsToTxnRequest, _: i16, error: &mut ApiError) -> AddPartitionsToTxnResponse {
        respond(request, || error.code)
    }

    async fn handle(cx: &RequestContext<'_>, request: AddPartitionsToTxnRequest) -> AddPartitionsToTxnResponse {
        let id = &request.v3_and_below_transactional_id;
        if let Err(denied) = cx.client.require(Operation::Write, Resource::TransactionalId(id)) {
            return respond(&request, || ResponseError::from(denied).code());
        }
        let mut found = find_partitions(cx, &request);
        if found.contains(&Err(ResponseError::UnknownTopicOrPartition)) {
            cx.catch_up(SHORT_CATCH_UP).await;
            found = find_partitions(cx, &request);
        }
        let Ok(partitions) = found.iter().copied().collect() else {
            let mut errors = found.into_iter().map(Result::err);
            return respond(&request, || {
                errors.next().flatten().unwrap_or(ResponseError::OperationNotAttempted).code()
            });
        };
        let producer = producer(request.v3_and_below_producer_id, request.v3_and_below_producer_epoch);
        let error = add_partitions(cx, id, producer, partitions).await.err();
        respond(&request, || error.map_or(0, |error| code_for(error, cx.version >= FENCED_SINCE)))
    }
}

fn find_partitions(
    cx: &RequestContext<'_>,
    request: &AddPartitionsToTxnRequest,
) -> Vec<Result<PartitionId, ResponseError>> {
    let snapshot = cx.services.snapshot();
    let mut found = Vec::new();
    for wanted in &request.v3_and_below_topics {
        let topic = match cx.client.permissions(&snapshot).topic_named(Operation::Write, &wanted.name) {
            // This is the error that Kafka gives.
            Ok(local) if local.topic.is_internal() => Err(ResponseError::TopicAuthorizationFailed),
            Ok(local) => Ok(&local.topic),
            Err(error) => Err(error.response_error()),
        };
        found.extend(wanted.partitions.iter().map(|&index| {
            topic?.partition(index).ok_or(ResponseError::UnknownTopicOrPartition)?;
            Ok(PartitionId { topic: topic?.id, index })
        }));
    }
    found
}

fn respond(request: &AddPartitionsToTxnRequest, mut next_code: impl FnMut() -> i16) -> AddPartitionsToTxnResponse {
    let topics = request.v3_and_below_topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|&index| {
            AddPartitionsToTxnPartitionResult::default()
                .with_partition_index(index)
                .with_partition_error_code(next_code())
        });
        AddPartitionsToTxnTopicResult::default()
            .with_name(topic.name.clone())
            .with_results_by_partition(partitions.collect())
    });
    AddPartitionsToTxnResponse::default().with_results_by_topic_v3_and_below(topics.collect())
}
