//! ListGroups lists the groups that this broker coordinates.

use std::collections::BTreeSet;

use highwater_metadata::access::{Operation, Resource};
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{ListGroupsRequest, ListGroupsResponse};
use kafka_protocol::protocol::StrBytes;

use crate::api::convert::copy_text;
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::request::RequestContext;

pub struct ListGroups;

impl Api for ListGroups {
    type Request = ListGroupsRequest;

    const VERSIONS: Versions = Versions::new(0, 5);
    const ACCESS: Access =
        Access::PerResource("Lists the groups that the caller may describe, or all with Describe on the cluster");

    fn error_response(_: &ListGroupsRequest, _: i16, error: &mut ApiError) -> ListGroupsResponse {
        ListGroupsResponse::default().with_error_code(error.code)
    }

    async fn handle(cx: &RequestContext<'_>, request: ListGroupsRequest) -> ListGroupsResponse {
        let lowered = |filter: &[StrBytes]| filter.iter().map(|name| name.trim().to_ascii_lowercase()).collect();
        let passes =
            |filter: &BTreeSet<String>, name: &str| filter.is_empty() || filter.contains(&name.to_ascii_lowercase());
        let states = lowered(&request.states_filter);
        let types = lowered(&request.types_filter);
        let mut response = ListGroupsResponse::default();
        let listings = cx.services.groups.list().await;
        let snapshot = cx.services.snapshot();
        let permissions = cx.client.permissions(&snapshot);
        let sees_all = permissions.allows(Operation::Describe, Resource::Cluster);
        for listed in listings {
            match listed {
                Ok(groups) => {
                    let groups =
                        groups.iter().filter(|group| passes(&states, group.state) && passes(&types, group.group_type));
                    let groups = groups
                        .filter(|it| sees_all || permissions.allows(Operation::Describe, Resource::Group(&it.group)));
                    response.groups.extend(groups.map(|group| {
                        ListedGroup::default()
                            .with_group_id(copy_text(&group.group).into())
                            .with_protocol_type(copy_text(&group.protocol_type))
                            .with_group_state(group.state.into())
                            .with_group_type(group.group_type.into())
                    }));
                }
                Err(error) => response.error_code = error.code(),
            }
        }
        response
    }
}
