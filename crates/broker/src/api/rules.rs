//! CreateAcls, DescribeAcls and DeleteAcls.

use std::collections::BTreeSet;
use std::sync::Arc;

use highwater_metadata::access::{Filter, Host, Names, Operation, Pattern, Permission, ResourceType, Rule};
use highwater_metadata::protocol::{AdminRequest, Reply};
use highwater_metadata::words::Excerpt;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::delete_acls_response::{DeleteAclsFilterResult, DeleteAclsMatchingAcl};
use kafka_protocol::messages::describe_acls_response::{AclDescription, DescribeAclsResource};
use kafka_protocol::messages::{
    CreateAclsRequest, CreateAclsResponse, DeleteAclsRequest, DeleteAclsResponse, DescribeAclsRequest,
    DescribeAclsResponse,
};
use kafka_protocol::protocol::StrBytes;

use super::admin::{Errand, Outcome, TIMEOUT, invalid_request, recent_view, status};
use super::{Call, text};
use crate::error::AdminError;

/// In a filter, the code for every value.
const ANY: i8 = 1;
const MATCH: i8 = 2;

type Deleted = Result<Vec<Arc<Rule>>, AdminError>;

pub async fn create_acls(call: &Call<'_>, request: CreateAclsRequest) -> CreateAclsResponse {
    let rules = request.creations.iter().map(|creation| enabled(call).and_then(|()| parse_rule(creation))).collect();
    let create = |rules| AdminRequest::CreateRules { rules, by: call.caller.requester() };
    // Creating a rule twice is no error.
    let outcomes = Errand::begin(call.context, TIMEOUT).await.decide(rules, false, create, |_, _, _| false).await;
    let results = outcomes.into_iter().map(status);
    let results =
        results.map(|(code, message)| AclCreationResult::default().with_error_code(code).with_error_message(message));
    CreateAclsResponse::default().with_results(results.collect())
}

pub async fn describe_acls(call: &Call<'_>, request: DescribeAclsRequest) -> DescribeAclsResponse {
    let filter = DeleteAclsFilter::default()
        .with_resource_type_filter(request.resource_type_filter)
        .with_resource_name_filter(request.resource_name_filter)
        .with_pattern_type_filter(request.pattern_type_filter)
        .with_principal_filter(request.principal_filter)
        .with_host_filter(request.host_filter)
        .with_operation(request.operation)
        .with_permission_type(request.permission_type);
    let filter = match enabled(call).and_then(|()| parse_filter(&filter)) {
        Ok(filter) => filter,
        Err(refused) => {
            let (code, message) = status(Err(refused));
            return DescribeAclsResponse::default().with_error_code(code).with_error_message(message);
        }
    };
    let view = recent_view(call.context).await;
    let rules: Vec<_> = view.image.rules.selected_by(&filter).collect();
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

pub async fn delete_acls(call: &Call<'_>, request: DeleteAclsRequest) -> DeleteAclsResponse {
    let filters: Vec<_> = request.filters.iter().map(|it| enabled(call).and_then(|()| parse_filter(it))).collect();
    let valid: Vec<_> = filters.iter().flatten().cloned().collect();
    let mut decided = if valid.is_empty() { Ok(Vec::new()) } else { delete(call, valid).await }.map(Vec::into_iter);
    let results = filters.into_iter().map(|filter| {
        let deleted = filter.and_then(|_| match &mut decided {
            Ok(results) => results.next().expect("there is a result for each valid filter"),
            Err(refused) => Err(refused.clone()),
        });
        let rules = deleted.iter().flatten().map(|rule| matching(rule)).collect();
        let (code, message) = status(deleted.map(drop));
        DeleteAclsFilterResult::default().with_error_code(code).with_error_message(message).with_matching_acls(rules)
    });
    DeleteAclsResponse::default().with_filter_results(results.collect())
}

async fn delete(call: &Call<'_>, filters: Vec<Filter>) -> Result<Vec<Deleted>, AdminError> {
    let errand = Errand::begin(call.context, TIMEOUT).await;
    let before = &errand.image()?.rules;
    let request = AdminRequest::DeleteRules { filters: filters.clone(), by: call.caller.requester() };
    let answer = errand.consult(request).await?;
    let mut results: Vec<Deleted> = match answer.reply {
        Reply::RulesDeleted(results) if results.len() == filters.len() => {
            results.into_iter().map(|result| Ok(result?)).collect()
        }
        other => return Err(AdminError::unexpected(&other)),
    };
    // The first copy of a request that was sent again may have been applied, and have left the second nothing to find.
    if answer.repeated {
        let after = call.context.view().image.rules.clone();
        let everything = Filter::default();
        let gone: Vec<_> = before.selected_by(&everything).filter(|rule| !after.contains(rule)).collect();
        // Each goes to one filter, so that the response stays as bounded as the controller's.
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

/// Rules that nothing enforces would be a false comfort.
fn enabled(call: &Call<'_>) -> Outcome {
    let message = "this broker applies no access rules; set authorizer.class.name";
    let disabled = || AdminError::new(ResponseError::SecurityDisabled, message);
    call.context.authorizer.is_enabled().then_some(()).ok_or_else(disabled)
}

fn parse_rule(creation: &AclCreation) -> Result<Arc<Rule>, AdminError> {
    let rule = Rule {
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

fn parse_filter(filter: &DeleteAclsFilter) -> Result<Filter, AdminError> {
    fn optional<T>(noun: &str, code: i8, from_code: fn(i8) -> Option<T>) -> Result<Option<T>, AdminError> {
        (code != ANY).then(|| coded(noun, code, from_code)).transpose()
    }
    let bounded = |text: &Option<StrBytes>| match text.as_deref() {
        Some(text) if text.len() > Rule::LONGEST_TEXT => {
            Err(invalid_request(format!("a name or principal can have {} bytes at most", Rule::LONGEST_TEXT)))
        }
        text => Ok(text.map(str::to_owned)),
    };
    Ok(Filter {
        resource_type: optional("resource type", filter.resource_type_filter, ResourceType::from_code)?,
        names: match filter.pattern_type_filter {
            ANY => Names::Any,
            MATCH => Names::Covering,
            code => Names::Only(coded("pattern type", code, Pattern::from_code)?),
        },
        name: bounded(&filter.resource_name_filter)?,
        principal: bounded(&filter.principal_filter)?,
        host: filter.host_filter.as_deref().map(parse_host).transpose()?,
        operation: optional("operation", filter.operation, Operation::from_code)?,
        permission: optional("permission type", filter.permission_type, Permission::from_code)?,
    })
}

/// Kafka stores a host name or a subnet too, and never applies the rule, even if it denies.
fn parse_host(host: &str) -> Result<Host, AdminError> {
    Host::parse(host)
        .ok_or_else(|| invalid_request(format!("a host is one IP address or *, not \"{}\"", Excerpt(host))))
}

fn coded<T>(noun: &str, code: i8, from_code: fn(i8) -> Option<T>) -> Result<T, AdminError> {
    from_code(code).ok_or_else(|| invalid_request(format!("no rule can have the {noun} {code}")))
}

fn matching(rule: &Rule) -> DeleteAclsMatchingAcl {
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
