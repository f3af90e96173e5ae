//! CreateAcls adds ACLs.

use std::sync::Arc;

use highwater_metadata::access::{Acl, Operation, Pattern, Permission, ResourceType};
use highwater_metadata::protocol::AdminRequest;
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::{CreateAclsRequest, CreateAclsResponse};

use crate::api::acls::{coded, enabled, parse_host};
use crate::api::admin::{AdminOperation, TIMEOUT, invalid_request, status};
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::limits::check_change_count;
use crate::api::request::RequestContext;
use crate::error::AdminError;

pub struct CreateAcls;

impl Api for CreateAcls {
    type Request = CreateAclsRequest;

    const VERSIONS: Versions = Versions::new(0, 3);
    const ACCESS: Access = Access::Cluster(Operation::Alter);

    fn check_limits(cx: &RequestContext<'_>, request: &CreateAclsRequest) -> Result<(), AdminError> {
        check_change_count(cx, request.creations.len(), "rules")
    }

    fn error_response(request: &CreateAclsRequest, _: i16, error: &mut ApiError) -> CreateAclsResponse {
        let results = request
            .creations
            .iter()
            .map(|_| AclCreationResult::default().with_error_code(error.code).with_error_message(error.message()));
        CreateAclsResponse::default().with_results(results.collect())
    }

    async fn handle(cx: &RequestContext<'_>, request: CreateAclsRequest) -> CreateAclsResponse {
        let rules = request.creations.iter().map(|creation| enabled(cx).and_then(|()| parse_rule(creation))).collect();
        let create = |rules| AdminRequest::CreateRules { rules, by: cx.client.requester() };
        // Creating an ACL twice is no error.
        let outcomes =
            AdminOperation::begin(cx.services, TIMEOUT).await.decide(rules, false, create, |_, _, _| false).await;
        let results = outcomes.into_iter().map(status);
        let results = results
            .map(|(code, message)| AclCreationResult::default().with_error_code(code).with_error_message(message));
        CreateAclsResponse::default().with_results(results.collect())
    }
}

fn parse_rule(creation: &AclCreation) -> Result<Arc<Acl>, AdminError> {
    let rule = Acl {
        resource_type: coded("resource type", creation.resource_type, ResourceType::from_code)?,
        pattern: coded("pattern type", creation.resource_pattern_type, Pattern::from_code)?,
        name: creation.resource_name.as_str().into(),
        principal: creation.principal.as_str().into(),
        host: parse_host(&creation.host)?,
        operation: coded("operation", creation.operation, Operation::from_code)?,
        permission: coded("permission type", creation.permission_type, Permission::from_code)?,
    };
    rule.check().map_err(invalid_request)?;
    Ok(Arc::new(rule))
}
