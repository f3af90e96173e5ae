//! ListGroups, DescribeGroups and DeleteGroups.

use std::collections::BTreeSet;

use futures_util::{Stream, StreamExt, stream};
use highwater_metadata::access::{Operation, Resource};
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{
    DeleteGroupsRequest, DeleteGroupsResponse, DescribeGroupsRequest, DescribeGroupsResponse, GroupId,
    ListGroupsRequest, ListGroupsResponse,
};
use kafka_protocol::protocol::{Encodable, StrBytes};

use super::hidden_topics::hide_topics;
use super::{FULL_RESPONSE_BYTES, RESPONSE_FULL, ask, code, text, turn_for, unexpected};
use crate::api::Call;
use crate::groups::coordinator::{Answer, Description, Outcome, Request};
use crate::groups::list;

const GROUP_TYPE: &str = "classic";

/// How many groups of one request are at their coordinators at once.
const IN_FLIGHT: usize = 256;

pub async fn list_groups(call: &Call<'_>, request: ListGroupsRequest) -> ListGroupsResponse {
    let lowered = |filter: &[StrBytes]| filter.iter().map(|name| name.trim().to_ascii_lowercase()).collect();
    let passes =
        |filter: &BTreeSet<String>, name: &str| filter.is_empty() || filter.contains(&name.to_ascii_lowercase());
    let (states, types) = (lowered(&request.states_filter), lowered(&request.types_filter));
    let mut response = ListGroupsResponse::default();
    let (listings, view) = (list(call.context).await, call.context.view());
    let access = call.caller.access(&view);
    let sees_all = access.allows(Operation::Describe, Resource::Cluster);
    for listed in listings {
        match listed {
            Ok(groups) => {
                let groups = groups.iter().filter(|group| passes(&states, group.state) && passes(&types, GROUP_TYPE));
                let groups =
                    groups.filter(|it| sees_all || access.allows(Operation::Describe, Resource::Group(&it.group)));
                response.groups.extend(groups.map(|group| {
                    ListedGroup::default()
                        .with_group_id(text(&group.group).into())
                        .with_protocol_type(text(&group.protocol_type))
                        .with_group_state(group.state.into())
                        .with_group_type(GROUP_TYPE.into())
                }));
            }
            Err(error) => response.error_code = error.code(),
        }
    }
    response
}

pub async fn describe_groups(call: &Call<'_>, request: DescribeGroupsRequest) -> DescribeGroupsResponse {
    let _turn = turn_for(request.groups.len()).await;
    let mut outcomes = ask_each(call, request.groups, Request::Describe);
    let (mut groups, mut bytes) = (Vec::new(), 0);
    let mut sees_every_topic = None;
    while let Some((id, outcome)) = outcomes.next().await {
        let group = match outcome {
            Ok(_) if bytes >= FULL_RESPONSE_BYTES => DescribedGroup::default().with_error_code(RESPONSE_FULL.code()),
            Ok(Answer::Described(mut description)) => {
                let view = call.context.view();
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

pub async fn delete_groups(call: &Call<'_>, request: DeleteGroupsRequest) -> DeleteGroupsResponse {
    let outcomes = ask_each(call, request.groups_names, Request::Delete);
    let results =
        outcomes.map(|(id, outcome)| DeletableGroupResult::default().with_group_id(id).with_error_code(code(&outcome)));
    DeleteGroupsResponse::default().with_results(results.collect().await)
}

/// A group that is named twice is answered once, so that a small request cannot make a huge response.
fn ask_each(call: &Call<'_>, mut groups: Vec<GroupId>, request: Request) -> impl Stream<Item = (GroupId, Outcome)> {
    let mut seen = BTreeSet::new();
    groups.retain(|group| seen.insert(group.clone()));
    let asks = stream::iter(groups).map(move |group| {
        let request = request.clone();
        async move {
            let outcome = ask(call, &group, request).await;
            (group, outcome)
        }
    });
    asks.buffered(IN_FLIGHT)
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
