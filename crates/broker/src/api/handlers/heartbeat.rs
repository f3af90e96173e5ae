//! Heartbeat keeps a member's session alive, and tells the member when a rebalance has begun.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{HeartbeatRequest, HeartbeatResponse};

use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::groups::{ask, code, identity};
use crate::api::request::Call;
use crate::group::state::Request;

pub struct Heartbeat;

impl Api for Heartbeat {
    type Request = HeartbeatRequest;

    const VERSIONS: Versions = Versions::new(0, 4);
    const ACCESS: Access = Access::PerResource("Read on the group");

    fn error_response(_: &HeartbeatRequest, _: i16, error: &mut ApiError) -> HeartbeatResponse {
        HeartbeatResponse::default().with_error_code(error.code)
    }

    async fn handle(call: &Call<'_>, request: HeartbeatRequest) -> HeartbeatResponse {
        let member = identity(&request.member_id, request.group_instance_id.as_deref());
        match ask(call, &request.group_id, Request::Heartbeat { member, generation: request.generation_id }).await {
            // Clients take that error for fatal here, and every session starts afresh after loading anyway.
            Err(ResponseError::CoordinatorLoadInProgress) => HeartbeatResponse::default(),
            outcome => HeartbeatResponse::default().with_error_code(code(&outcome)),
        }
    }
}
