//! StreamsGroupHeartbeat is how Kafka Streams joins its group with `group.protocol=streams` (KIP-1071). It is always
//! refused, as by a Kafka broker on which streams groups are off.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{StreamsGroupHeartbeatRequest, StreamsGroupHeartbeatResponse};

use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::request::RequestContext;
use crate::error::AdminError;

pub struct StreamsGroupHeartbeat;

impl Api for StreamsGroupHeartbeat {
    type Request = StreamsGroupHeartbeatRequest;

    const VERSIONS: Versions = Versions::new(0, 0);
    const ACCESS: Access = Access::Open;

    fn error_response(_: &StreamsGroupHeartbeatRequest, _: i16, error: &mut ApiError) -> StreamsGroupHeartbeatResponse {
        StreamsGroupHeartbeatResponse::default().with_error_code(error.code).with_error_message(error.message())
    }

    async fn handle(cx: &RequestContext<'_>, request: StreamsGroupHeartbeatRequest) -> StreamsGroupHeartbeatResponse {
        let error = AdminError::new(
            ResponseError::UnsupportedVersion,
            "Highwater has no streams groups; set group.protocol=classic",
        );
        Self::error_response(&request, cx.version, &mut error.into())
    }
}
