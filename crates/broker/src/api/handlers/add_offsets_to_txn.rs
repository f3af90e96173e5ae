//! AddOffsetsToTxn adds a group's partition of the offsets topic to a producer's transaction.

use highwater_metadata::access::{Operation, Resource};
use highwater_metadata::{OFFSETS_TOPIC, PartitionId};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{AddOffsetsToTxnRequest, AddOffsetsToTxnResponse};

use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::request::RequestContext;
use crate::api::topic_creation::ensure_internal_topic;
use crate::api::transactions::{add_partitions, code_for, producer};
use crate::coordinator::partition_for;

const FENCED_SINCE: i16 = 2;

pub struct AddOffsetsToTxn;

impl Api for AddOffsetsToTxn {
    type Request = AddOffsetsToTxnRequest;

    const VERSIONS: Versions = Versions::new(0, 4);
    const ACCESS: Access = Access::PerResource("Write on the transactional id, and Read on the group");

    fn error_response(_: &AddOffsetsToTxnRequest, _: i16, error: &mut ApiError) -> AddOffsetsToTxnResponse {
        AddOffsetsToTxnResponse::default().with_error_code(error.code)
    }

    async fn handle(cx: &RequestContext<'_>, request: AddOffsetsToTxnRequest) -> AddOffsetsToTxnResponse {
        let code = add(cx, &request).await.err().map_or(0, |error| code_for(error, cx.version >= FENCED_SINCE));
        AddOffsetsToTxnResponse::default().with_error_code(code)
    }
}

async fn add(cx: &RequestContext<'_>, request: &AddOffsetsToTxnRequest) -> Result<(), ResponseError> {
    cx.client.require(Operation::Write, Resource::TransactionalId(&request.transactional_id))?;
    cx.client.require(Operation::Read, Resource::Group(&request.group_id))?;
    ensure_internal_topic(cx.services, OFFSETS_TOPIC).await.map_err(|refusal| refusal.error)?;
    let topic = cx.services.snapshot().image.topic_named(OFFSETS_TOPIC).cloned();
    let topic = topic.ok_or(ResponseError::CoordinatorLoadInProgress)?;
    let partition = PartitionId { topic: topic.id, index: partition_for(&request.group_id, &topic) };
    let producer = producer(request.producer_id, request.producer_epoch);
    add_partitions(cx, &request.transactional_id, producer, vec![partition]).await
}
