//! DescribeGroups returns the state and the members of classic groups.

use futures_util::StreamExt;
use highwater_metadata::access::Resource;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::{DescribeGroupsRequest, DescribeGroupsResponse};
use kafka_protocol::protocol::Encodable;

use crate::api::convert::copy_text;
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::groups::{FULL_RESPONSE_BYTES, RESPONSE_FULL, permit_for, send_to_each_group, unexpected};
use crate::api::hidden_topics::hide_topics;
use crate::api::limits::check_name_count;
use crate::api::request::RequestContext;
use crate::error::AdminError;
use crate::group::state::{DEAD, Description, GroupRequest, GroupResponse};

/// Before this version, a group that does not exist is no error.
const NOT_FOUND_SINCE: i16 = 6;

pub struct DescribeGroups;

impl Api for DescribeGroups {
    type Request = DescribeGroupsRequest;

    const VERSIONS: Versions = Versions::new(0, 6);
    const ACCESS: Access = Access::PerResource("Describe on the group");

    fn check_limits(_: &RequestContext<'_>, request: &DescribeGroupsRequest) -> Result<(), AdminError> {
        check_name_count(request.groups.len(), "groups")
    }

    fn error_response(request: &DescribeGroupsRequest, _: i16, error: &mut ApiError) -> DescribeGroupsResponse {
        let groups = request.groups.iter().cloned();
        let groups = groups.map(|id| DescribedGroup::default().with_group_id(id).with_error_code(error.code));
        DescribeGroupsResponse::default().with_groups(groups.collect())
    }

    async fn handle(cx: &RequestContext<'_>, request: DescribeGroupsRequest) -> DescribeGroupsResponse {
        let _permit = permit_for(cx, request.groups.len()).await;
        let mut outcomes = send_to_each_group(cx, request.groups, GroupRequest::Describe);
        let mut groups = Vec::new();
        let mut bytes = 0;
        let mut sees_every_topic = None;
        while let Some((id, outcome)) = outcomes.next().await {
            let group = match outcome {
                Ok(_) if bytes >= FULL_RESPONSE_BYTES => {
                    DescribedGroup::default().with_error_code(RESPONSE_FULL.code())
                }
                Ok(GroupResponse::ConsumerGroupDescribed(_)) => {
                    not_found(cx, "the group uses the consumer protocol; ask with ConsumerGroupDescribe")
                }
                Ok(GroupResponse::Described(classic)) if classic.is_dead() && cx.version >= NOT_FOUND_SINCE => {
                    not_found(cx, "the group does not exist")
                }
                Ok(GroupResponse::Described(mut description)) => {
                    let snapshot = cx.services.snapshot();
                    let permissions = cx.client.permissions(&snapshot);
                    if !*sees_every_topic.get_or_insert_with(|| permissions.may_describe_every_topic()) {
                        hide_topics(&mut description.group_metadata, |topic| permissions.may_describe(topic));
                    }
                    let mut group = described(description);
                    if request.include_authorized_operations {
                        group.authorized_operations = permissions.operations(Resource::Group(&id));
                    }
                    bytes += group.compute_size(cx.version).unwrap_or_default();
                    group
                }
                Ok(other) => unexpected(&other),
                Err(error) => DescribedGroup::default().with_error_code(error.code()),
            };
            groups.push(group.with_group_id(id));
        }
        DescribeGroupsResponse::default().with_groups(groups)
    }
}

fn not_found(cx: &RequestContext<'_>, why: &'static str) -> DescribedGroup {
    let group = DescribedGroup::default().with_group_state(DEAD.into());
    if cx.version < NOT_FOUND_SINCE {
        return group;
    }
    group.with_error_code(ResponseError::GroupIdNotFound.code()).with_error_message(Some(why.into()))
}

fn described(Description { state, group_metadata }: Description) -> DescribedGroup {
    let members = group_metadata.members.into_iter().map(|member| {
        DescribedGroupMember::default()
            .with_member_id(copy_text(&member.identity.id))
            .with_group_instance_id(member.identity.instance.as_deref().map(copy_text))
            .with_client_id(copy_text(&member.client_id))
            .with_client_host(copy_text(&member.client_host))
            .with_member_metadata(member.subscription)
            .with_member_assignment(member.assignment)
    });
    DescribedGroup::default()
        .with_group_state(state.into())
        .with_protocol_type(copy_text(&group_metadata.protocol_type))
        .with_protocol_data(copy_text(group_metadata.protocol.as_deref().unwrap_or_default()))
        .with_members(members.collect())
}
