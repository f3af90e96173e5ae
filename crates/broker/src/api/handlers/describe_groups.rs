//! DescribeGroups returns the state and the members of groups.

use futures_util::StreamExt;
use highwater_metadata::access::Resource;
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::{DescribeGroupsRequest, DescribeGroupsResponse};
use kafka_protocol::protocol::Encodable;

use crate::api::convert::copy_text;
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::groups::{FULL_RESPONSE_BYTES, RESPONSE_FULL, ask_each, turn_for, unexpected};
use crate::api::hidden_topics::hide_topics;
use crate::api::limits::check_name_count;
use crate::api::request::Call;
use crate::error::AdminError;
use crate::group::state::{Answer, Description, Request};

pub struct DescribeGroups;

impl Api for DescribeGroups {
    type Request = DescribeGroupsRequest;

    const VERSIONS: Versions = Versions::new(0, 5);
    const ACCESS: Access = Access::PerResource("Describe on the group");

    fn check_limits(_: &Call<'_>, request: &DescribeGroupsRequest) -> Result<(), AdminError> {
        check_name_count(request.groups.len(), "groups")
    }

    fn error_response(request: &DescribeGroupsRequest, _: i16, error: &mut ApiError) -> DescribeGroupsResponse {
        let groups = request.groups.iter().cloned();
        let groups = groups.map(|id| DescribedGroup::default().with_group_id(id).with_error_code(error.code));
        DescribeGroupsResponse::default().with_groups(groups.collect())
    }

    async fn handle(call: &Call<'_>, request: DescribeGroupsRequest) -> DescribeGroupsResponse {
        let _turn = turn_for(call, request.groups.len()).await;
        let mut outcomes = ask_each(call, request.groups, Request::Describe);
        let (mut groups, mut bytes) = (Vec::new(), 0);
        let mut sees_every_topic = None;
        while let Some((id, outcome)) = outcomes.next().await {
            let group = match outcome {
                Ok(_) if bytes >= FULL_RESPONSE_BYTES => {
                    DescribedGroup::default().with_error_code(RESPONSE_FULL.code())
                }
                Ok(Answer::Described(mut description)) => {
                    let view = call.services.view();
                    let access = call.caller.access(&view);
                    if !*sees_every_topic.get_or_insert_with(|| access.may_describe_every_topic()) {
                        hide_topics(&mut description.roster, |topic| access.may_describe(topic));
                    }
                    let mut group = described(description);
                    if request.include_authorized_operations {
                        group.authorized_operations = access.operations(Resource::Group(&id));
                    }
                    bytes += group.compute_size(call.version).unwrap_or_default();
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

fn described(Description { state, roster }: Description) -> DescribedGroup {
    let members = roster.members.into_iter().map(|member| {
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
        .with_protocol_type(copy_text(&roster.protocol_type))
        .with_protocol_data(copy_text(roster.protocol.as_deref().unwrap_or_default()))
        .with_members(members.collect())
}
