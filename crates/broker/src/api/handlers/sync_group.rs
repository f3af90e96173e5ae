//! SyncGroup stores the group leader's assignments, and gives each member its own.

use std::sync::Arc;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{SyncGroupRequest, SyncGroupResponse};

use crate::api::convert::copy_text;
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::groups::{identity, send_to_group, unexpected};
use crate::api::request::RequestContext;
use crate::group::state::{GroupRequest, GroupResponse, Sync};

pub struct SyncGroup;

impl Api for SyncGroup {
    type Request = SyncGroupRequest;

    const VERSIONS: Versions = Versions::new(0, 5);
    const ACCESS: Access = Access::PerResource("Read on the group");

    fn error_response(_: &SyncGroupRequest, _: i16, error: &mut ApiError) -> SyncGroupResponse {
        SyncGroupResponse::default().with_error_code(error.code)
    }

    async fn handle(cx: &RequestContext<'_>, request: SyncGroupRequest) -> SyncGroupResponse {
        let assignments = request.assignments.iter();
        let sync = Sync {
            member: identity(&request.member_id, request.group_instance_id.as_deref()),
            generation: request.generation_id,
            protocol_type: request.protocol_type.as_deref().map(Arc::from),
            protocol: request.protocol_name.as_deref().map(Arc::from),
            assignments: assignments
                .map(|it| (it.member_id.as_str().into(), Bytes::copy_from_slice(&it.assignment)))
                .collect(),
        };
        let response = SyncGroupResponse::default();
        let group = request.group_id.to_string();
        drop(request);
        match send_to_group(cx, &group, GroupRequest::Sync(sync)).await {
            Ok(GroupResponse::Synced(synced)) => response
                .with_protocol_type(Some(copy_text(&synced.protocol_type)))
                .with_protocol_name(Some(copy_text(&synced.protocol)))
                .with_assignment(synced.assignment),
            Ok(other) => unexpected(&other),
            // Clients treat this error as fatal in a SyncGroup. REBALANCE_IN_PROGRESS makes them send JoinGroup, where
            // they do retry it.
            Err(ResponseError::CoordinatorLoadInProgress) => {
                response.with_error_code(ResponseError::RebalanceInProgress.code())
            }
            Err(error) => response.with_error_code(error.code()),
        }
    }
}
