//! TxnOffsetCommit stores a group's offsets as part of a transaction. They take effect when it commits.

use highwater_metadata::OFFSETS_TOPIC;
use highwater_metadata::access::{Operation, Resource};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::txn_offset_commit_response::{
    TxnOffsetCommitResponsePartition, TxnOffsetCommitResponseTopic,
};
use kafka_protocol::messages::{TxnOffsetCommitRequest, TxnOffsetCommitResponse};

use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::groups::{identity, readable};
use crate::api::offset_commits::{self, position};
use crate::api::request::RequestContext;
use crate::api::transactions::producer;
use crate::coordinator::partition_for;
use crate::error::PartitionError;
use crate::group::state::{Commit, CommitTransaction};
use crate::replica::transactions::TransactionError;

const ABORTABLE_SINCE: i16 = 4;
/// From this version on, the producer sends no AddOffsetsToTxn.
const ADDS_PARTITION_SINCE: i16 = 5;

pub struct TxnOffsetCommit;

impl Api for TxnOffsetCommit {
    type Request = TxnOffsetCommitRequest;

    const VERSIONS: Versions = Versions::new(0, 5);
    const ACCESS: Access =
        Access::PerResource("Write on the transactional id, Read on the group, and Read on the topic");

    fn error_response(request: &TxnOffsetCommitRequest, _: i16, error: &mut ApiError) -> TxnOffsetCommitResponse {
        respond(request, || error.code)
    }

    async fn handle(cx: &RequestContext<'_>, request: TxnOffsetCommitRequest) -> TxnOffsetCommitResponse {
        let id = Resource::TransactionalId(&request.transactional_id);
        let group = Resource::Group(&request.group_id);
        if let Err(denied) =
            cx.client.require(Operation::Write, id).and_then(|()| cx.client.require(Operation::Read, group))
        {
            return respond(&request, || ResponseError::from(denied).code());
        }
        let transaction = match verify(cx, &request).await {
            Ok(transaction) => transaction,
            Err(error) => return refuse(cx, &request, error),
        };
        let topics = request.topics.iter().map(|topic| {
            let positions = topic.partitions.iter().map(|it| {
                (
                    it.partition_index,
                    position(it.committed_offset, it.committed_leader_epoch, it.committed_metadata.as_deref()),
                )
            });
            (topic.name.as_str().into(), positions.collect())
        });
        let commit = Commit {
            member: identity(&request.member_id, request.group_instance_id.as_deref()),
            generation: request.generation_id_or_member_epoch,
            knows_member_epochs: false,
            retention: None,
            topics: topics.collect(),
            topic_ids: None,
            transaction: Some(transaction),
        };
        respond(&request, offset_commits::commit(cx, &request.group_id, commit).await)
    }
}

/// Checks that the group's partition of the offsets topic is part of the transaction.
async fn verify(cx: &RequestContext<'_>, request: &TxnOffsetCommitRequest) -> Result<CommitTransaction, ResponseError> {
    let producer = producer(request.producer_id, request.producer_epoch);
    if producer.id.0 < 0 || producer.epoch < 0 {
        return Err(ResponseError::InvalidProducerIdMapping);
    }
    let mut transaction = CommitTransaction { producer, connection: cx.client.id, verification: None };
    let snapshot = cx.services.snapshot();
    let topic = snapshot.topic_named(OFFSETS_TOPIC);
    let partition = topic.and_then(|it| it.leader_partition(partition_for(&request.group_id, &it.topic)).cloned());
    // A broker that does not lead finds the right error when it routes the commit.
    let Ok(partition) = partition else { return Ok(transaction) };
    let add = cx.version >= ADDS_PARTITION_SINCE;
    let verified =
        cx.services.transactions.verify(&request.transactional_id, producer, &[partition], add).await.remove(0);
    transaction.verification = verified.map_err(|error| match error {
        PartitionError::Transaction(TransactionError::NotInTransaction) if cx.version < ABORTABLE_SINCE => {
            ResponseError::InvalidTxnState
        }
        error if error.is_retriable() => ResponseError::CoordinatorNotAvailable,
        error => error.response_error(),
    })?;
    Ok(transaction)
}

/// As in Kafka, a topic that the client may not read gets that error first.
fn refuse(cx: &RequestContext<'_>, request: &TxnOffsetCommitRequest, error: ResponseError) -> TxnOffsetCommitResponse {
    let readable = readable(cx, request.topics.iter().map(|topic| topic.name.as_str()));
    let mut errors = request.topics.iter().zip(readable).flat_map(|(topic, readable)| {
        let error = if readable { error } else { ResponseError::TopicAuthorizationFailed };
        std::iter::repeat_n(error, topic.partitions.len())
    });
    respond(request, || errors.next().unwrap_or(error).code())
}

fn respond(request: &TxnOffsetCommitRequest, mut next_code: impl FnMut() -> i16) -> TxnOffsetCommitResponse {
    let topics = request.topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|it| {
            TxnOffsetCommitResponsePartition::default()
                .with_partition_index(it.partition_index)
                .with_error_code(next_code())
        });
        TxnOffsetCommitResponseTopic::default().with_name(topic.name.clone()).with_partitions(partitions.collect())
    });
    TxnOffsetCommitResponse::default().with_topics(topics.collect())
}
