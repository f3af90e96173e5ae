//! LeaveGroup removes members from a group.

use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::{LeaveGroupRequest, LeaveGroupResponse};

use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::groups::{identity, item_codes, send_to_group};
use crate::api::request::RequestContext;
use crate::group::state::{GroupRequest, Leaver};

/// Java's consumer has these words in its reason when `max.poll.interval.ms` has passed.
const POLL_TIMEOUT_REASON: &str = "poll timeout";

pub struct LeaveGroup;

impl Api for LeaveGroup {
    type Request = LeaveGroupRequest;

    const VERSIONS: Versions = Versions::new(0, 5);
    const ACCESS: Access = Access::PerResource("Read on the group");

    fn error_response(_: &LeaveGroupRequest, _: i16, error: &mut ApiError) -> LeaveGroupResponse {
        LeaveGroupResponse::default().with_error_code(error.code)
    }

    async fn handle(cx: &RequestContext<'_>, request: LeaveGroupRequest) -> LeaveGroupResponse {
        let listed = request.members.iter().map(|it| Leaver {
            member: identity(&it.member_id, it.group_instance_id.as_deref()),
            poll_timed_out: it.reason.as_deref().is_some_and(|reason| reason.contains(POLL_TIMEOUT_REASON)),
        });
        let only = || Leaver { member: identity(&request.member_id, None), poll_timed_out: false };
        let leavers = if cx.version >= 3 { listed.collect() } else { vec![only()] };
        let outcome = send_to_group(cx, &request.group_id, GroupRequest::Leave(leavers)).await;
        if cx.version < 3 || outcome.is_err() {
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
}
