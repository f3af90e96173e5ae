//! Heartbeat keeps a member's session alive, and tells the member when a rebalance has begun.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{HeartbeatRequest, HeartbeatResponse};

use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::groups::{code, identity, send_to_group};
use crate::api::request::RequestContext;
use crate::group::state::GroupRequest;

pub struct Heartbeat;

impl Api for Heartbeat {
    type Request = HeartbeatRequest;

    const VERSIONS: Versions = Versions::new(0, 4);
    const ACCESS: Access = Access::PerResource("Read on the group");

    fn error_response(_: &HeartbeatRequest, _: i16, error: &mut ApiError) -> HeartbeatResponse {
        HeartbeatResponse::default().with_error_code(error.code)
    }

    async fn handle(cx: &RequestContext<'_>, request: HeartbeatRequest) -> HeartbeatResponse {
        let member = identity(&request.member_id, request.group_instance_id.as_deref());
        match send_to_group(
            cx,
            &request.group_id,
            GroupRequest::Heartbeat { member, generation: request.generation_id },
        )
        .await
        {
            // Clients treat this error as fatal in a Heartbeat, and every session timer restarts after loading anyway.
            Err(ResponseError::CoordinatorLoadInProgress) => HeartbeatResponse::default(),
            outcome => HeartbeatResponse::default().with_error_code(code(&outcome)),
        }
    }
}
