//! DeleteAcls deletes the ACLs that match each filter, and returns them.

use std::collections::BTreeSet;
use std::sync::Arc;

use highwater_metadata::access::{Acl, AclFilter, Operation};
use highwater_metadata::protocol::{AdminRequest, Reply};
use kafka_protocol::messages::delete_acls_response::{DeleteAclsFilterResult, DeleteAclsMatchingAcl};
use kafka_protocol::messages::{DeleteAclsRequest, DeleteAclsResponse};

use crate::api::acls::{enabled, parse_filter};
use crate::api::admin::{AdminOperation, TIMEOUT, status};
use crate::api::convert::text;
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::limits::check_change_count;
use crate::api::request::RequestContext;
use crate::error::AdminError;

type Deleted = Result<Vec<Arc<Acl>>, AdminError>;

pub struct DeleteAcls;

impl Api for DeleteAcls {
    type Request = DeleteAclsRequest;

    const VERSIONS: Versions = Versions::new(0, 3);
    const ACCESS: Access = Access::Cluster(Operation::Alter);

    fn check_limits(cx: &RequestContext<'_>, request: &DeleteAclsRequest) -> Result<(), AdminError> {
        check_change_count(cx, request.filters.len(), "filters")
    }

    fn error_response(request: &DeleteAclsRequest, _: i16, error: &mut ApiError) -> DeleteAclsResponse {
        let results = request
            .filters
            .iter()
            .map(|_| DeleteAclsFilterResult::default().with_error_code(error.code).with_error_message(error.message()));
        DeleteAclsResponse::default().with_filter_results(results.collect())
    }

    async fn handle(cx: &RequestContext<'_>, request: DeleteAclsRequest) -> DeleteAclsResponse {
        let filters: Vec<_> = request.filters.iter().map(|it| enabled(cx).and_then(|()| parse_filter(it))).collect();
        let valid: Vec<_> = filters.iter().flatten().cloned().collect();
        let mut decided = if valid.is_empty() { Ok(Vec::new()) } else { delete(cx, valid).await }.map(Vec::into_iter);
        let results = filters.into_iter().map(|filter| {
            let deleted = filter.and_then(|_| match &mut decided {
                Ok(results) => results.next().expect("there is a result for each valid filter"),
                Err(refused) => Err(refused.clone()),
            });
            let rules = deleted.iter().flatten().map(|rule| matching(rule)).collect();
            let (code, message) = status(deleted.map(drop));
            DeleteAclsFilterResult::default()
                .with_error_code(code)
                .with_error_message(message)
                .with_matching_acls(rules)
        });
        DeleteAclsResponse::default().with_filter_results(results.collect())
    }
}

async fn delete(cx: &RequestContext<'_>, filters: Vec<AclFilter>) -> Result<Vec<Deleted>, AdminError> {
    let admin = AdminOperation::begin(cx.services, TIMEOUT).await;
    let before = &admin.image()?.rules;
    let request = AdminRequest::DeleteRules { filters: filters.clone(), by: cx.client.requester() };
    let answer = admin.send_to_controller(request).await?;
    let mut results: Vec<Deleted> = match answer.reply {
        Reply::RulesDeleted(results) if results.len() == filters.len() => {
            results.into_iter().map(|result| Ok(result?)).collect()
        }
        other => return Err(AdminError::unexpected(&other)),
    };
    // The first copy of a request that was sent again may have been applied, and have left the second nothing to find.
    if answer.repeated {
        let after = cx.services.snapshot().image.rules.clone();
        let everything = AclFilter::default();
        let gone: Vec<_> = before.selected_by(&everything).filter(|rule| !after.contains(rule)).collect();
        // Each ACL is attributed to one filter, so that the response is no larger than the controller's could be.
        let mut unclaimed: BTreeSet<_> = gone.into_iter().collect();
        results.iter().flatten().flatten().for_each(|rule| _ = unclaimed.remove(rule));
        for (filter, result) in filters.iter().zip(&mut results) {
            if let Ok(deleted) = result {
                deleted.extend(unclaimed.extract_if(.., |rule| filter.selects(rule)).cloned());
            }
        }
    }
    Ok(results)
}

fn matching(rule: &Acl) -> DeleteAclsMatchingAcl {
    DeleteAclsMatchingAcl::default()
        .with_error_message(None)
        .with_resource_type(rule.resource_type.code())
        .with_resource_name(text(&*rule.name))
        .with_pattern_type(rule.pattern.code())
        .with_principal(text(&*rule.principal))
        .with_host(text(rule.host.as_str()))
        .with_operation(rule.operation.code())
        .with_permission_type(rule.permission.code())
}
