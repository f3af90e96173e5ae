//! InitProducerId gives a producer its id and epoch. With a transactional id, it fences that id's earlier producers.

use highwater_metadata::access::{Operation, Resource};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse};

use crate::api::convert::millis;
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::groups::unexpected;
use crate::api::request::RequestContext;
use crate::api::transactions::{code_for, producer, send_to_transaction, unused_producer_id};
use crate::replica::transactions::ProducerIdAndEpoch;
use crate::transaction::state::{TransactionRequest, TransactionResponse};

const FENCED_SINCE: i16 = 4;

pub struct InitProducerId;

impl Api for InitProducerId {
    type Request = InitProducerIdRequest;

    const VERSIONS: Versions = Versions::new(0, 5);
    const ACCESS: Access = Access::PerResource(
        "Write on the transactional id. Without one, Write on some topic, or IdempotentWrite on the cluster.",
    );

    fn error_response(_: &InitProducerIdRequest, _: i16, error: &mut ApiError) -> InitProducerIdResponse {
        failure(error.code)
    }

    async fn handle(cx: &RequestContext<'_>, request: InitProducerIdRequest) -> InitProducerIdResponse {
        let result = match &request.transactional_id {
            Some(id) => init_transactional(cx, id, &request).await,
            None => init_idempotent(cx).await,
        };
        match result {
            Ok(new) => {
                InitProducerIdResponse::default().with_producer_id(new.id.0.into()).with_producer_epoch(new.epoch)
            }
            Err(error) => failure(code_for(error, cx.version >= FENCED_SINCE)),
        }
    }
}

/// As in Kafka, a producer that sends its old id also gets a new one.
async fn init_idempotent(cx: &RequestContext<'_>) -> Result<ProducerIdAndEpoch, ResponseError> {
    if !cx.client.permissions(&cx.services.snapshot()).may_write_some_topic() {
        cx.client.require(Operation::IdempotentWrite, Resource::Cluster)?;
    }
    Ok(ProducerIdAndEpoch { id: unused_producer_id(cx).await?, epoch: 0 })
}

async fn init_transactional(
    cx: &RequestContext<'_>,
    id: &str,
    request: &InitProducerIdRequest,
) -> Result<ProducerIdAndEpoch, ResponseError> {
    let current = match (request.producer_id.0, request.producer_epoch) {
        (-1, -1) => None,
        (0.., 0..) => Some(producer(request.producer_id, request.producer_epoch)),
        _ => return Err(ResponseError::InvalidRequest),
    };
    let init =
        TransactionRequest::InitProducer { timeout: millis(request.transaction_timeout_ms), current, unused_id: None };
    match send_to_transaction(cx, id, init).await? {
        TransactionResponse::Producer(producer) => Ok(producer),
        other => unexpected(&other),
    }
}

fn failure(code: i16) -> InitProducerIdResponse {
    InitProducerIdResponse::default().with_error_code(code).with_producer_epoch(-1)
}
