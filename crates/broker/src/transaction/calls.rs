//! The calls between coordinators and leaders, and their protobuf form. A decoder returns `None` if a field is missing.

use highwater_metadata::{LeaderEpoch, PartitionId, ProducerId, TopicId};
use highwater_rpc::transaction::v1 as pb;
use kafka_protocol::ResponseError;
use pb::call::Kind;
use uuid::Uuid;

use super::state::{Inquiry, PartitionToVerify, TransactionalId};
use crate::replica::transactions::{MarkerRequest, ProducerIdAndEpoch};

#[derive(Clone, Debug, PartialEq)]
pub enum Call {
    /// This has no answers. It succeeds once the marker is committed.
    WriteMarker { partition: PartitionId, leader_epoch: LeaderEpoch, request: MarkerRequest },
    /// This has an answer for each partition: whether it is in the ongoing transaction.
    Verify { id: TransactionalId, producer: ProducerIdAndEpoch, partitions: Vec<PartitionToVerify>, add: bool },
    /// This has one answer: whether the shard of this partition of the internal topic will end the transaction.
    Inquire { coordinator: i32, inquiry: Inquiry },
}

pub type CallResult = Result<Vec<bool>, ResponseError>;

pub fn encode_call(id: u64, call: Call) -> pb::Call {
    let (producer, kind) = match call {
        Call::WriteMarker { partition, leader_epoch, request } => {
            let marker = pb::WriteMarker {
                partition: encode_partition(partition),
                leader_epoch: leader_epoch.0,
                transaction_epoch: request.transaction_epoch.into(),
                committed: request.committed,
                coordinator_epoch: request.coordinator_epoch.0,
            };
            (request.producer, Kind::WriteMarker(marker))
        }
        Call::Verify { id, producer, partitions, add } => {
            let partitions = partitions.into_iter().map(|partition| pb::PartitionToVerify {
                partition: encode_partition(partition.id),
                unclean_epoch: partition.unclean_epoch.map(|epoch| epoch.0),
            });
            (
                producer,
                Kind::Verify(pb::Verify { transactional_id: id.to_string(), partitions: partitions.collect(), add }),
            )
        }
        Call::Inquire { coordinator, inquiry: Inquiry { producer, partition, abort } } => {
            (producer, Kind::Inquire(pb::Inquire { coordinator, partition: encode_partition(partition), abort }))
        }
    };
    pb::Call { id, producer_id: producer.id.0, producer_epoch: producer.epoch.into(), kind: Some(kind) }
}

pub fn decode_call(call: pb::Call) -> Option<Call> {
    let producer = ProducerIdAndEpoch { id: ProducerId(call.producer_id), epoch: call.producer_epoch.try_into().ok()? };
    Some(match call.kind? {
        Kind::WriteMarker(marker) => Call::WriteMarker {
            partition: decode_partition(marker.partition)?,
            leader_epoch: LeaderEpoch(marker.leader_epoch),
            request: MarkerRequest {
                producer,
                transaction_epoch: marker.transaction_epoch.try_into().ok()?,
                committed: marker.committed,
                coordinator_epoch: LeaderEpoch(marker.coordinator_epoch),
            },
        },
        Kind::Verify(pb::Verify { transactional_id, partitions, add }) => {
            let partitions = partitions.into_iter().map(|it| {
                Some(PartitionToVerify {
                    id: decode_partition(it.partition)?,
                    unclean_epoch: it.unclean_epoch.map(LeaderEpoch),
                })
            });
            Call::Verify { id: transactional_id.into(), producer, partitions: partitions.collect::<Option<_>>()?, add }
        }
        Kind::Inquire(pb::Inquire { coordinator, partition, abort }) => {
            Call::Inquire { coordinator, inquiry: Inquiry { producer, partition: decode_partition(partition)?, abort } }
        }
    })
}

pub fn encode_result(id: u64, result: CallResult) -> pb::CallResult {
    let error_code = result.as_ref().err().map_or(0, |error| error.code().into());
    pb::CallResult { id, error_code, answers: result.unwrap_or_default() }
}

pub fn decode_result(result: pb::CallResult) -> CallResult {
    ResponseError::try_from_code(result.error_code.try_into().unwrap_or(-1)).map_or(Ok(result.answers), Err)
}

fn encode_partition(id: PartitionId) -> Option<pb::Partition> {
    let (topic_id_high, topic_id_low) = id.topic.0.as_u64_pair();
    Some(pb::Partition { topic_id_high, topic_id_low, index: id.index })
}

fn decode_partition(partition: Option<pb::Partition>) -> Option<PartitionId> {
    let pb::Partition { topic_id_high, topic_id_low, index } = partition?;
    Some(PartitionId { topic: TopicId(Uuid::from_u64_pair(topic_id_high, topic_id_low)), index })
}
