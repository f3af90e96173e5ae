//! DeleteGroups deletes empty groups and their offsets.

use futures_util::StreamExt;
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::{DeleteGroupsRequest, DeleteGroupsResponse};

use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::groups::{code, send_to_each_group};
use crate::api::limits::check_name_count;
use crate::api::request::RequestContext;
use crate::error::AdminError;
use crate::group::state::GroupRequest;

pub struct DeleteGroups;

impl Api for DeleteGroups {
    type Request = DeleteGroupsRequest;

    const VERSIONS: Versions = Versions::new(0, 2);
    const ACCESS: Access = Access::PerResource("Delete on the group");

    fn check_limits(_: &RequestContext<'_>, request: &DeleteGroupsRequest) -> Result<(), AdminError> {
        check_name_count(request.groups_names.len(), "groups")
    }

    fn error_response(request: &DeleteGroupsRequest, _: i16, error: &mut ApiError) -> DeleteGroupsResponse {
        let groups = request.groups_names.iter().cloned();
        let groups = groups.map(|id| DeletableGroupResult::default().with_group_id(id).with_error_code(error.code));
        DeleteGroupsResponse::default().with_results(groups.collect())
    }

    async fn handle(cx: &RequestContext<'_>, request: DeleteGroupsRequest) -> DeleteGroupsResponse {
        let outcomes = send_to_each_group(cx, request.groups_names, GroupRequest::Delete);
        let results = outcomes
            .map(|(id, outcome)| DeletableGroupResult::default().with_group_id(id).with_error_code(code(&outcome)));
        DeleteGroupsResponse::default().with_results(results.collect().await)
    }
}
