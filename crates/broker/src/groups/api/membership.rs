//! JoinGroup, SyncGroup, Heartbeat and LeaveGroup, and the refusal of the newer protocol that replaces them.

use std::sync::Arc;

use bytes::Bytes;
use highwater_metadata::access::{Operation, Resource};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::{
    ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse, HeartbeatRequest, HeartbeatResponse,
    JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest, LeaveGroupResponse, SyncGroupRequest, SyncGroupResponse,
};

use super::{ask, code, identity, item_codes, text, unexpected};
use crate::api::{Call, millis};
use crate::groups::coordinator::{Answer, Join, Joined, Profile, Request, Sync};

pub async fn join_group(call: &Call<'_>, request: JoinGroupRequest) -> JoinGroupResponse {
    let client_id = call.header.client_id.as_deref().unwrap_or_default();
    let protocols = request.protocols.iter().map(|it| (it.name.as_str().into(), Bytes::copy_from_slice(&it.metadata)));
    // Version 0 has one timeout for both purposes, and decodes as a negative one here.
    let rebalance_ms = Some(request.rebalance_timeout_ms).filter(|ms| *ms >= 0).unwrap_or(request.session_timeout_ms);
    let profile = Profile {
        // It is stored in a string of the protocol, and mending its UTF-8 may have made it too long for one.
        client_id: client_id[..client_id.floor_char_boundary(i16::MAX as usize)].into(),
        client_host: format!("/{}", call.caller.peer.ip().to_canonical()).into(),
        session_timeout: millis(request.session_timeout_ms),
        rebalance_timeout: millis(rebalance_ms),
        protocols: protocols.collect(),
    };
    let join = Join {
        member: identity(&request.member_id, request.group_instance_id.as_deref()),
        profile,
        protocol_type: request.protocol_type.as_str().into(),
        reason: request.reason.as_deref().map(str::to_owned),
        takes_id_first: call.version >= 4,
        can_skip_assignment: call.version >= 9,
    };
    let refusal = |error: ResponseError, member: &str| {
        JoinGroupResponse::default()
            .with_error_code(error.code())
            .with_protocol_type(None)
            .with_protocol_name((call.version < 7).then(|| text("")))
            .with_member_id(text(member))
    };
    let (group, member) = (request.group_id.to_string(), join.member.id.clone());
    // The wait can take minutes.
    drop(request);
    match ask(call, &group, Request::Join(join)).await {
        Ok(Answer::Joined(joined)) => joined_response(joined),
        Ok(Answer::MemberIdRequired(id)) => refusal(ResponseError::MemberIdRequired, &id),
        Ok(other) => unexpected(&other),
        Err(error) => refusal(error, &member),
    }
}

pub async fn sync_group(call: &Call<'_>, request: SyncGroupRequest) -> SyncGroupResponse {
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
    match ask(call, &group, Request::Sync(sync)).await {
        Ok(Answer::Synced(synced)) => response
            .with_protocol_type(Some(text(&synced.protocol_type)))
            .with_protocol_name(Some(text(&synced.protocol)))
            .with_assignment(synced.assignment),
        Ok(other) => unexpected(&other),
        // Clients take that error for fatal here. This one makes them join again, where they do retry it.
        Err(ResponseError::CoordinatorLoadInProgress) => {
            response.with_error_code(ResponseError::RebalanceInProgress.code())
        }
        Err(error) => response.with_error_code(error.code()),
    }
}

pub async fn heartbeat(call: &Call<'_>, request: HeartbeatRequest) -> HeartbeatResponse {
    let member = identity(&request.member_id, request.group_instance_id.as_deref());
    match ask(call, &request.group_id, Request::Heartbeat { member, generation: request.generation_id }).await {
        // Clients take that error for fatal here, and every session starts afresh after loading anyway.
        Err(ResponseError::CoordinatorLoadInProgress) => HeartbeatResponse::default(),
        outcome => HeartbeatResponse::default().with_error_code(code(&outcome)),
    }
}

pub async fn leave_group(call: &Call<'_>, request: LeaveGroupRequest) -> LeaveGroupResponse {
    let listed = request.members.iter().map(|it| identity(&it.member_id, it.group_instance_id.as_deref()));
    let leavers = if call.version >= 3 { listed.collect() } else { vec![identity(&request.member_id, None)] };
    let outcome = ask(call, &request.group_id, Request::Leave(leavers)).await;
    if call.version < 3 || outcome.is_err() {
        return LeaveGroupResponse::default().with_error_code(item_codes(outcome)());
    }
    let mut next_code = item_codes(outcome);
    let members = request.members.into_iter().map(|member| {
        MemberResponse::default()
            .with_member_id(member.member_id)
            .with_group_instance_id(member.group_instance_id)
            .with_error_code(next_code())
    });
    LeaveGroupResponse::default().with_members(members.collect())
}

pub async fn consumer_group_heartbeat(
    call: &Call<'_>,
    request: ConsumerGroupHeartbeatRequest,
) -> ConsumerGroupHeartbeatResponse {
    if let Err(denied) = call.caller.require(Operation::Read, Resource::Group(&request.group_id)) {
        let response = ConsumerGroupHeartbeatResponse::default().with_error_code(ResponseError::from(denied).code());
        return response.with_error_message(Some(text(&denied.to_string())));
    }
    let message = "Highwater has only the classic group protocol; set group.protocol=classic";
    ConsumerGroupHeartbeatResponse::default()
        .with_error_code(ResponseError::UnsupportedVersion.code())
        .with_error_message(Some(message.into()))
}

fn joined_response(joined: Joined) -> JoinGroupResponse {
    let members = joined.members.into_iter().map(|(member, subscription)| {
        JoinGroupResponseMember::default()
            .with_member_id(text(&member.id))
            .with_group_instance_id(member.instance.as_deref().map(text))
            .with_metadata(subscription)
    });
    JoinGroupResponse::default()
        .with_generation_id(joined.generation)
        .with_protocol_type(Some(text(&joined.protocol_type)))
        .with_protocol_name(Some(text(&joined.protocol)))
        .with_leader(text(&joined.leader))
        .with_skip_assignment(joined.skip_assignment)
        .with_member_id(text(&joined.member))
        .with_members(members.collect())
}
