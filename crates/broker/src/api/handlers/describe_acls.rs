//! DescribeAcls lists the ACLs that match a filter.

use highwater_metadata::access::Operation;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::describe_acls_response::{AclDescription, DescribeAclsResource};
use kafka_protocol::messages::{DescribeAclsRequest, DescribeAclsResponse};

use crate::api::acls::{enabled, parse_filter};
use crate::api::admin::{recent_snapshot, status};
use crate::api::convert::text;
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::request::RequestContext;

pub struct DescribeAcls;

impl Api for DescribeAcls {
    type Request = DescribeAclsRequest;

    const VERSIONS: Versions = Versions::new(0, 3);
    const ACCESS: Access = Access::Cluster(Operation::Describe);

    fn error_response(_: &DescribeAclsRequest, _: i16, error: &mut ApiError) -> DescribeAclsResponse {
        DescribeAclsResponse::default().with_error_code(error.code).with_error_message(error.message())
    }

    async fn handle(cx: &RequestContext<'_>, request: DescribeAclsRequest) -> DescribeAclsResponse {
        let filter = DeleteAclsFilter::default()
            .with_resource_type_filter(request.resource_type_filter)
            .with_resource_name_filter(request.resource_name_filter)
            .with_pattern_type_filter(request.pattern_type_filter)
            .with_principal_filter(request.principal_filter)
            .with_host_filter(request.host_filter)
            .with_operation(request.operation)
            .with_permission_type(request.permission_type);
        let filter = match enabled(cx).and_then(|()| parse_filter(&filter)) {
            Ok(filter) => filter,
            Err(refused) => {
                let (code, message) = status(Err(refused));
                return DescribeAclsResponse::default().with_error_code(code).with_error_message(message);
            }
        };
        let snapshot = recent_snapshot(cx.services).await;
        let rules: Vec<_> = snapshot.image.rules.selected_by(&filter).collect();
        let patterns =
            rules.chunk_by(|a, b| (a.resource_type, a.pattern, &a.name) == (b.resource_type, b.pattern, &b.name));
        let resources = patterns.map(|rules| {
            let entries = rules.iter().map(|rule| {
                AclDescription::default()
                    .with_principal(text(&*rule.principal))
                    .with_host(text(rule.host.as_str()))
                    .with_operation(rule.operation.code())
                    .with_permission_type(rule.permission.code())
            });
            DescribeAclsResource::default()
                .with_resource_type(rules[0].resource_type.code())
                .with_resource_name(text(&*rules[0].name))
                .with_pattern_type(rules[0].pattern.code())
                .with_acls(entries.collect())
        });
        DescribeAclsResponse::default().with_error_message(None).with_resources(resources.collect())
    }
}
