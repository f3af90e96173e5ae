//! ShareGroupHeartbeat is how a share consumer joins its group (KIP-932). It is always refused, as by a Kafka broker on
//! which share groups are off.
//!
//! If it were not advertised, librdkafka would wait silently and for ever for a broker that has it.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{ShareGroupHeartbeatRequest, ShareGroupHeartbeatResponse};

use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::request::RequestContext;
use crate::error::AdminError;

pub struct ShareGroupHeartbeat;

impl Api for ShareGroupHeartbeat {
    type Request = ShareGroupHeartbeatRequest;

    const VERSIONS: Versions = Versions::new(1, 1);
    const ACCESS: Access = Access::Open;

    fn error_response(_: &ShareGroupHeartbeatRequest, _: i16, error: &mut ApiError) -> ShareGroupHeartbeatResponse {
        ShareGroupHeartbeatResponse::default().with_error_code(error.code).with_error_message(error.message())
    }

    async fn handle(cx: &RequestContext<'_>, request: ShareGroupHeartbeatRequest) -> ShareGroupHeartbeatResponse {
        let error =
            AdminError::new(ResponseError::UnsupportedVersion, "Highwater has no share groups; use a consumer group");
        Self::error_response(&request, cx.version, &mut error.into())
    }
}
