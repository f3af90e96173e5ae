//! JoinGroup adds a member to a group, and returns when the next generation begins.

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::{JoinGroupRequest, JoinGroupResponse};

use crate::api::convert::{copy_text, millis};
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::groups::{client_identity, identity, send_to_group, unexpected};
use crate::api::request::RequestContext;
use crate::group::state::{GroupRequest, GroupResponse, Join, Joined, MemberConfig};

pub struct JoinGroup;

impl Api for JoinGroup {
    type Request = JoinGroupRequest;

    const VERSIONS: Versions = Versions::new(0, 9);
    const ACCESS: Access = Access::PerResource("Read on the group");

    fn error_response(request: &JoinGroupRequest, version: i16, error: &mut ApiError) -> JoinGroupResponse {
        rejection(error.code, &request.member_id, version)
    }

    async fn handle(cx: &RequestContext<'_>, request: JoinGroupRequest) -> JoinGroupResponse {
        let client = client_identity(cx);
        let protocols =
            request.protocols.iter().map(|it| (it.name.as_str().into(), Bytes::copy_from_slice(&it.metadata)));
        // Version 0 has no rebalance timeout, which decodes as a negative one, and uses the session timeout for both.
        let rebalance_ms =
            Some(request.rebalance_timeout_ms).filter(|ms| *ms >= 0).unwrap_or(request.session_timeout_ms);
        let config = MemberConfig {
            client_id: client.id,
            client_host: client.host,
            session_timeout: millis(request.session_timeout_ms),
            rebalance_timeout: millis(rebalance_ms),
            protocols: protocols.collect(),
        };
        let join = Join {
            member: identity(&request.member_id, request.group_instance_id.as_deref()),
            config,
            protocol_type: request.protocol_type.as_str().into(),
            reason: request.reason.as_deref().map(str::to_owned),
            takes_id_first: cx.version >= 4,
            can_skip_assignment: cx.version >= 9,
        };
        let group = request.group_id.to_string();
        let member = join.member.id.clone();
        // The wait can take minutes, so the request's buffer is released first.
        drop(request);
        match send_to_group(cx, &group, GroupRequest::Join(join)).await {
            Ok(GroupResponse::Joined(joined)) => joined_response(joined),
            Ok(GroupResponse::MemberIdRequired(id)) => {
                rejection(ResponseError::MemberIdRequired.code(), &id, cx.version)
            }
            Ok(other) => unexpected(&other),
            Err(error) => rejection(error.code(), &member, cx.version),
        }
    }
}

fn rejection(error_code: i16, member_id: &str, version: i16) -> JoinGroupResponse {
    JoinGroupResponse::default()
        .with_error_code(error_code)
        .with_protocol_type(None)
        .with_protocol_name((version < 7).then(|| copy_text("")))
        .with_member_id(copy_text(member_id))
}

fn joined_response(joined: Joined) -> JoinGroupResponse {
    let members = joined.members.into_iter().map(|(member, subscription)| {
        JoinGroupResponseMember::default()
            .with_member_id(copy_text(&member.id))
            .with_group_instance_id(member.instance.as_deref().map(copy_text))
            .with_metadata(subscription)
    });
    JoinGroupResponse::default()
        .with_generation_id(joined.generation)
        .with_protocol_type(Some(copy_text(&joined.protocol_type)))
        .with_protocol_name(Some(copy_text(&joined.protocol)))
        .with_leader(copy_text(&joined.leader))
        .with_skip_assignment(joined.skip_assignment)
        .with_member_id(copy_text(&joined.member))
        .with_members(members.collect())
}
