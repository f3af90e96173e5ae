//! AddPartitionsToTxn adds partitions to a producer's transaction, and begins one if there is none. It adds all or none.
//!
//! Producers send versions 0 to 3. The later ones are what Kafka's brokers ask each other, about several transactions at
//! once. Highwater's brokers ask the same over gRPC.

use highwater_metadata::access::{Operation, Resource};
use highwater_metadata::{OFFSETS_TOPIC, PartitionId, Topic};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::add_partitions_to_txn_request::{AddPartitionsToTxnTopic, AddPartitionsToTxnTransaction};
use kafka_protocol::messages::add_partitions_to_txn_response::{
    AddPartitionsToTxnPartitionResult, AddPartitionsToTxnResult, AddPartitionsToTxnTopicResult,
};
use kafka_protocol::messages::{AddPartitionsToTxnRequest, AddPartitionsToTxnResponse};

use crate::api::catch_up::SHORT_CATCH_UP;
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::limits::check_change_count;
use crate::api::request::RequestContext;
use crate::api::transactions::{add_partitions, code_for, producer, send_authorized};
use crate::error::AdminError;
use crate::transaction::state::{PartitionToVerify, TransactionRequest, TransactionResponse};

const FENCED_SINCE: i16 = 2;
const FOR_BROKERS_SINCE: i16 = 4;
const ABORTABLE_SINCE: i16 = 5;

pub struct AddPartitionsToTxn;

impl Api for AddPartitionsToTxn {
    type Request = AddPartitionsToTxnRequest;

    const VERSIONS: Versions = Versions::new(0, 5);
    const ACCESS: Access = Access::PerResource(
        "Write on the transactional id, and Write on the topic. \
         From version 4, ClusterAction on the cluster and Describe on the topic instead.",
    );

    fn check_limits(cx: &RequestContext<'_>, request: &AddPartitionsToTxnRequest) -> Result<(), AdminError> {
        if cx.version < FOR_BROKERS_SINCE {
            return Ok(());
        }
        cx.client.require(Operation::ClusterAction, Resource::Cluster)?;
        check_change_count(cx, request.transactions.len(), "transactions")
    }

    fn error_response(request: &AddPartitionsToTxnRequest, _: i16, error: &mut ApiError) -> AddPartitionsToTxnResponse {
        let topics = results(&request.v3_and_below_topics, || error.code);
        AddPartitionsToTxnResponse::default().with_error_code(error.code).with_results_by_topic_v3_and_below(topics)
    }

    async fn handle(cx: &RequestContext<'_>, request: AddPartitionsToTxnRequest) -> AddPartitionsToTxnResponse {
        let mut response = AddPartitionsToTxnResponse::default();
        if cx.version < FOR_BROKERS_SINCE {
            return response.with_results_by_topic_v3_and_below(add_for_producer(cx, &request).await);
        }
        for transaction in request.transactions {
            let result = AddPartitionsToTxnResult::default().with_topic_results(add_for_broker(cx, &transaction).await);
            response.results_by_transaction.push(result.with_transactional_id(transaction.transactional_id));
        }
        response
    }
}

type TopicResults = Vec<AddPartitionsToTxnTopicResult>;

async fn add_for_producer(cx: &RequestContext<'_>, request: &AddPartitionsToTxnRequest) -> TopicResults {
    let (id, topics) = (&request.v3_and_below_transactional_id, &request.v3_and_below_topics);
    if let Err(denied) = cx.client.require(Operation::Write, Resource::TransactionalId(id)) {
        return results(topics, || ResponseError::from(denied).code());
    }
    let partitions = match find_all(cx, topics).await {
        Ok(partitions) => partitions,
        Err(refusal) => return refusal,
    };
    let producer = producer(request.v3_and_below_producer_id, request.v3_and_below_producer_epoch);
    let error = add_partitions(cx, id, producer, partitions).await.err();
    results(topics, || error.map_or(0, |error| code_for(error, cx.version >= FENCED_SINCE)))
}

async fn add_for_broker(cx: &RequestContext<'_>, transaction: &AddPartitionsToTxnTransaction) -> TopicResults {
    let topics = &transaction.topics;
    let partitions = match find_all(cx, topics).await {
        Ok(partitions) => partitions,
        Err(refusal) => return refusal,
    };
    let image = cx.services.snapshot().image.clone();
    let to_verify = |id| PartitionToVerify { id, unclean_epoch: image.partition(id).and_then(|it| it.unclean_epoch()) };
    let request = TransactionRequest::Verify {
        producer: producer(transaction.producer_id, transaction.producer_epoch),
        partitions: partitions.into_iter().map(to_verify).collect(),
        add: !transaction.verify_only,
    };
    let mut included = match send_authorized(cx, &transaction.transactional_id, request).await {
        Ok(TransactionResponse::Verified(included)) => included.into_iter(),
        Ok(other) => unreachable!("a verification was answered with {other:?}"),
        Err(error) => return results(topics, || error.code()),
    };
    let absent = if cx.version >= ABORTABLE_SINCE {
        ResponseError::TransactionAbortable
    } else {
        ResponseError::InvalidTxnState
    };
    results(topics, || if included.next() == Some(true) { 0 } else { absent.code() })
}

/// Returns every partition, or the results to respond with if one of them cannot be added.
async fn find_all(
    cx: &RequestContext<'_>,
    topics: &[AddPartitionsToTxnTopic],
) -> Result<Vec<PartitionId>, TopicResults> {
    let mut found = find_each(cx, topics);
    if found.contains(&Err(ResponseError::UnknownTopicOrPartition)) {
        cx.catch_up(SHORT_CATCH_UP).await;
        found = find_each(cx, topics);
    }
    let mut errors = found.iter().map(|found| found.err().unwrap_or(ResponseError::OperationNotAttempted).code());
    let all: Result<_, _> = found.iter().copied().collect();
    all.map_err(|_| results(topics, || errors.next().unwrap_or_default()))
}

fn find_each(cx: &RequestContext<'_>, topics: &[AddPartitionsToTxnTopic]) -> Vec<Result<PartitionId, ResponseError>> {
    let snapshot = cx.services.snapshot();
    let is_broker = cx.version >= FOR_BROKERS_SINCE;
    let operation = if is_broker { Operation::Describe } else { Operation::Write };
    let may_add = |topic: &Topic| !topic.is_internal() || (is_broker && *topic.name == *OFFSETS_TOPIC);
    let mut found = Vec::new();
    for wanted in topics {
        let topic = match cx.client.permissions(&snapshot).topic_named(operation, &wanted.name) {
            Ok(local) if may_add(&local.topic) => Ok(&local.topic),
            // This is the error that Kafka gives.
            Ok(_) => Err(ResponseError::TopicAuthorizationFailed),
            Err(error) => Err(error.response_error()),
        };
        found.extend(wanted.partitions.iter().map(|&index| {
            topic?.partition(index).ok_or(ResponseError::UnknownTopicOrPartition)?;
            Ok(PartitionId { topic: topic?.id, index })
        }));
    }
    found
}

fn results(topics: &[AddPartitionsToTxnTopic], mut next_code: impl FnMut() -> i16) -> TopicResults {
    let topics = topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|&index| {
            AddPartitionsToTxnPartitionResult::default()
                .with_partition_index(index)
                .with_partition_error_code(next_code())
        });
        AddPartitionsToTxnTopicResult::default()
            .with_name(topic.name.clone())
            .with_results_by_partition(partitions.collect())
    });
    topics.collect()
}
