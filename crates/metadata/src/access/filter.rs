//! Filters that select ACLs, for DescribeAcls and DeleteAcls.

use serde::{Deserialize, Serialize};

use super::{Acl, Host, Operation, Pattern, Permission, ResourceType};

/// An ACL filter, in which `None` matches any value. Wildcards are not expanded: the principal `User:*` matches only
/// the ACLs that say `User:*`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AclFilter {
    pub resource_type: Option<ResourceType>,
    pub names: Names,
    pub name: Option<String>,
    pub principal: Option<String>,
    /// Any spelling of an address selects the rules for that address.
    pub host: Option<Host>,
    pub operation: Option<Operation>,
    pub permission: Option<Permission>,
}

/// How a filter's name is compared with a rule's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Names {
    /// The same name, with any pattern.
    #[default]
    Any,
    /// The same name, with this pattern.
    Only(Pattern),
    /// The rules that apply to a resource of that name. Kafka calls this MATCH.
    Covering,
}

impl AclFilter {
    pub fn selects(&self, rule: &Acl) -> bool {
        let same_name = || self.name.as_ref().is_none_or(|name| **name == *rule.name);
        self.resource_type.is_none_or(|it| it == rule.resource_type)
            && self.operation.is_none_or(|it| it == rule.operation)
            && self.permission.is_none_or(|it| it == rule.permission)
            && self.host.as_ref().is_none_or(|it| it.address() == rule.host.address())
            && self.principal.as_ref().is_none_or(|it| **it == *rule.principal)
            && match self.names {
                Names::Any => same_name(),
                Names::Only(pattern) => pattern == rule.pattern && same_name(),
                Names::Covering => self.name.as_ref().is_none_or(|name| rule.covers(name)),
            }
    }
}
