//! InitProducerId gives an idempotent producer its id.

use highwater_metadata::access::{Operation, Resource};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse};
use tokio::time::timeout;

use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::producer_ids::ALLOCATION_TIMEOUT;
use crate::api::request::RequestContext;
use crate::error::AdminError;

pub struct InitProducerId;

impl Api for InitProducerId {
    type Request = InitProducerIdRequest;

    const VERSIONS: Versions = Versions::new(0, 5);
    const ACCESS: Access = Access::PerResource("Write on some topic, or IdempotentWrite on the cluster");

    fn error_response(_: &InitProducerIdRequest, _: i16, error: &mut ApiError) -> InitProducerIdResponse {
        InitProducerIdResponse::default().with_error_code(error.code).with_producer_epoch(-1)
    }

    /// As in Kafka, a producer that sends its old id also gets a new one.
    async fn handle(cx: &RequestContext<'_>, request: InitProducerIdRequest) -> InitProducerIdResponse {
        if let Err(error) = check_access(cx, &request) {
            return Self::error_response(&request, cx.version, &mut error.into());
        }
        match timeout(ALLOCATION_TIMEOUT, cx.services.producer_ids.next(&cx.services.controller)).await {
            Ok(Some(id)) => InitProducerIdResponse::default().with_producer_id(id.into()).with_producer_epoch(0),
            Ok(None) | Err(_) => InitProducerIdResponse::default()
                .with_error_code(ResponseError::CoordinatorLoadInProgress.code())
                .with_producer_epoch(-1),
        }
    }
}

fn check_access(cx: &RequestContext<'_>, request: &InitProducerIdRequest) -> Result<(), AdminError> {
    if request.transactional_id.is_some() {
        Err(AdminError::new(ResponseError::TransactionalIdAuthorizationFailed, "transactions are not supported"))
    } else if cx.client.permissions(&cx.services.snapshot()).may_write_some_topic() {
        Ok(())
    } else {
        Ok(cx.client.require(Operation::IdempotentWrite, Resource::Cluster)?)
    }
}
