//! ListGroups, DescribeGroups and DeleteGroups.

use std::collections::BTreeSet;

use futures_util::{StreamExt, stream};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{
    DeleteGroupsRequest, DeleteGroupsResponse, DescribeGroupsRequest, DescribeGroupsResponse, GroupId,
    ListGroupsRequest, ListGroupsResponse,
};
use kafka_protocol::protocol::StrBytes;

use super::{code, text, unexpected};
use crate::api::Call;
use crate::groups::coordinator::{Answer, Description, Outcome, Request};
use crate::groups::{ask, list};

const GROUP_TYPE: &str = "classic";

/// Kafka's bits for read, delete and describe, which is all that can be done to a group.
const ALL_OPERATIONS: i32 = 1 << 3 | 1 << 6 | 1 << 8;

/// How many groups of one request are at their coordinators at once.
const IN_FLIGHT: usize = 256;

pub async fn list_groups(call: &Call<'_>, request: ListGroupsRequest) -> ListGroupsResponse {
    let lowered = |filter: &[StrBytes]| filter.iter().map(|name| name.trim().to_ascii_lowercase()).collect();
    let passes =
        |filter: &BTreeSet<String>, name: &str| filter.is_empty() || filter.contains(&name.to_ascii_lowercase());
    let (states, types) = (lowered(&request.states_filter), lowered(&request.types_filter));
    let mut response = ListGroupsResponse::default();
    for listed in list(call.context).await {
        match listed {
            Ok(groups) => {
                let groups = groups.iter().filter(|group| passes(&states, group.state) && passes(&types, GROUP_TYPE));
                response.groups.extend(groups.map(|group| {
                    ListedGroup::default()
                        .with_group_id(text(&group.group).into())
                        .with_protocol_type(text(&group.protocol_type))
                        .with_group_state(group.state.into())
                        .with_group_type(GROUP_TYPE.into())
                }));
            }
            // Those groups have moved, and their new coordinator lists them.
            Err(ResponseError::NotCoordinator) => {}
            Err(error) => response.error_code = error.code(),
        }
    }
    response
}

pub async fn describe_groups(call: &Call<'_>, request: DescribeGroupsRequest) -> DescribeGroupsResponse {
    let groups = ask_each(call, request.groups, Request::Describe).await.into_iter().map(|(id, outcome)| {
        let group = match outcome {
            Ok(Answer::Described(description)) if request.include_authorized_operations => {
                described(description).with_authorized_operations(ALL_OPERATIONS)
            }
            Ok(Answer::Described(description)) => described(description),
            Ok(other) => unexpected(&other),
            Err(error) => DescribedGroup::default().with_error_code(error.code()),
        };
        group.with_group_id(id)
    });
    DescribeGroupsResponse::default().with_groups(groups.collect())
}

pub async fn delete_groups(call: &Call<'_>, request: DeleteGroupsRequest) -> DeleteGroupsResponse {
    let outcomes = ask_each(call, request.groups_names, Request::Delete).await.into_iter();
    let results =
        outcomes.map(|(id, outcome)| DeletableGroupResult::default().with_group_id(id).with_error_code(code(&outcome)));
    DeleteGroupsResponse::default().with_results(results.collect())
}

/// A group that is named twice is answered once, so that a small request cannot make a huge response.
async fn ask_each(call: &Call<'_>, mut groups: Vec<GroupId>, request: Request) -> Vec<(GroupId, Outcome)> {
    let mut seen = BTreeSet::new();
    groups.retain(|group| seen.insert(group.clone()));
    let asks = stream::iter(groups).map(|group| {
        let request = request.clone();
        async move {
            let outcome = ask(call.context, &group, request).await;
            (group, outcome)
        }
    });
    asks.buffered(IN_FLIGHT).collect().await
}

fn described(Description { state, roster }: Description) -> DescribedGroup {
    let members = roster.members.into_iter().map(|member| {
        DescribedGroupMember::default()
            .with_member_id(text(&member.identity.id))
            .with_group_instance_id(member.identity.instance.as_deref().map(text))
            .with_client_id(text(&member.client_id))
            .with_client_host(text(&member.client_host))
            .with_member_metadata(member.subscription)
            .with_member_assignment(member.assignment)
    });
    DescribedGroup::default()
        .with_group_state(state.into())
        .with_protocol_type(text(&roster.protocol_type))
        .with_protocol_data(text(roster.protocol.as_deref().unwrap_or_default()))
        .with_members(members.collect())
}
