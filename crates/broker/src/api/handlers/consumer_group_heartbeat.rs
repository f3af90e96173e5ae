//! ConsumerGroupHeartbeat belongs to the group protocol of KIP-848, and is always rejected.
//!
//! If it were not advertised, librdkafka would wait silently and for ever for a broker that has it.

use highwater_metadata::access::{Operation, Resource};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse};

use crate::api::convert::copy_text;
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::request::RequestContext;

pub struct ConsumerGroupHeartbeat;

impl Api for ConsumerGroupHeartbeat {
    type Request = ConsumerGroupHeartbeatRequest;

    const VERSIONS: Versions = Versions::new(0, 1);
    const ACCESS: Access = Access::PerResource("Read on the group");

    fn error_response(
        _: &ConsumerGroupHeartbeatRequest,
        _: i16,
        error: &mut ApiError,
    ) -> ConsumerGroupHeartbeatResponse {
        ConsumerGroupHeartbeatResponse::default().with_error_code(error.code).with_error_message(error.message())
    }

    async fn handle(cx: &RequestContext<'_>, request: ConsumerGroupHeartbeatRequest) -> ConsumerGroupHeartbeatResponse {
        if let Err(denied) = cx.client.require(Operation::Read, Resource::Group(&request.group_id)) {
            let response =
                ConsumerGroupHeartbeatResponse::default().with_error_code(ResponseError::from(denied).code());
            return response.with_error_message(Some(copy_text(&denied.to_string())));
        }
        let message = "Highwater has only the classic group protocol; set group.protocol=classic";
        ConsumerGroupHeartbeatResponse::default()
            .with_error_code(ResponseError::UnsupportedVersion.code())
            .with_error_message(Some(message.into()))
    }
}
