//! What CreateAcls, DescribeAcls and DeleteAcls share.

use highwater_metadata::access::{Acl, AclFilter, Host, Names, Operation, Pattern, Permission, ResourceType};
use highwater_metadata::display::Excerpt;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::protocol::StrBytes;

use super::admin::{AdminResult, invalid_request};
use super::request::RequestContext;
use crate::error::AdminError;

/// In a filter, this code matches every value.
const ANY: i8 = 1;
const MATCH: i8 = 2;

/// Fails unless the authorizer is on, because ACLs that nothing enforces would give a false sense of security.
pub fn enabled(cx: &RequestContext<'_>) -> AdminResult {
    let message = "this broker applies no access rules; set authorizer.class.name";
    let disabled = || AdminError::new(ResponseError::SecurityDisabled, message);
    cx.services.config.authorizer.is_enabled().then_some(()).ok_or_else(disabled)
}

pub fn parse_filter(filter: &DeleteAclsFilter) -> Result<AclFilter, AdminError> {
    fn optional<T>(noun: &str, code: i8, from_code: fn(i8) -> Option<T>) -> Result<Option<T>, AdminError> {
        (code != ANY).then(|| coded(noun, code, from_code)).transpose()
    }
    let bounded = |text: &Option<StrBytes>| match text.as_deref() {
        Some(text) if text.len() > Acl::LONGEST_TEXT => {
            Err(invalid_request(format!("a name or principal can have {} bytes at most", Acl::LONGEST_TEXT)))
        }
        text => Ok(text.map(str::to_owned)),
    };
    Ok(AclFilter {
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

/// Kafka stores a host name or a subnet too, and never applies the ACL, even if it denies.
pub fn parse_host(host: &str) -> Result<Host, AdminError> {
    Host::parse(host)
        .ok_or_else(|| invalid_request(format!("a host is one IP address or *, not \"{}\"", Excerpt(host))))
}

pub fn coded<T>(noun: &str, code: i8, from_code: fn(i8) -> Option<T>) -> Result<T, AdminError> {
    from_code(code).ok_or_else(|| invalid_request(format!("no rule can have the {noun} {code}")))
}
