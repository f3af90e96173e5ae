//! ACLs, which Highwater's messages call access rules.

use std::fmt;

use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::{CreateAclsRequest, DeleteAclsRequest, DescribeAclsRequest};
use kafka_protocol::protocol::StrBytes;

use super::Admin;
use crate::error::{Error, check_explained};

const SUBJECT: &str = "the access rules";
/// The filter code that matches any resource type, pattern type, operation or permission.
const ANY: i8 = 1;
const MATCH: i8 = 2;
const LITERAL: i8 = 3;
const PREFIXED: i8 = 4;

/// One access rule.
///
/// ```
/// use highwater_client::admin::{Acl, Operation, ResourcePattern};
///
/// let rule = Acl::allow("User:alice", Operation::Write, ResourcePattern::topic("shop.").prefixed());
/// ```
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Acl {
    /// The principal that the rule applies to, such as `User:alice`. `User:*` matches everyone.
    pub principal: String,
    /// The resources that the rule applies to.
    pub resource: ResourcePattern,
    /// What is allowed or denied.
    pub operation: Operation,
    /// A rule that denies beats every rule that allows.
    pub permission: Permission,
    /// The IP address that it applies to, or `*` for all.
    pub host: String,
}

/// The resources that a rule is about.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct ResourcePattern {
    /// Their kind.
    pub kind: ResourceKind,
    /// Their name, or `*` for all.
    pub name: String,
    /// Whether it covers every name that begins with this one.
    pub prefixed: bool,
}

/// Chooses rules. Each method narrows the choice, and one made from an [`Acl`] chooses exactly that rule.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct AclFilter(DeleteAclsFilter);

macro_rules! coded {
    ($(#[$about:meta])* $name:ident { $($variant:ident = $code:literal, $text:literal;)* }) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum $name {
            $(#[doc = concat!("Displays as `", $text, "`.")] $variant,)*
            /// One that this client does not know.
            Other,
        }

        impl $name {
            fn code(self) -> i8 {
                match self {
                    $(Self::$variant => $code,)*
                    Self::Other => 0,
                }
            }

            fn from_code(code: i8) -> Self {
                match code {
                    $($code => Self::$variant,)*
                    _ => Self::Other,
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str(match self {
                    $(Self::$variant => $text,)*
                    Self::Other => "other",
                })
            }
        }
    };
}

coded! {
    /// A kind of thing that rules protect.
    ResourceKind {
        Topic = 2, "topic";
        Group = 3, "group";
        Cluster = 4, "cluster";
        TransactionalId = 5, "transactional-id";
    }
}

coded! {
    /// What a caller does to a resource. Allowing `Read`, `Write`, `Delete` or `Alter` allows `Describe` too.
    Operation {
        All = 2, "all";
        Read = 3, "read";
        Write = 4, "write";
        Create = 5, "create";
        Delete = 6, "delete";
        Alter = 7, "alter";
        Describe = 8, "describe";
        ClusterAction = 9, "cluster-action";
        DescribeConfigs = 10, "describe-configs";
        AlterConfigs = 11, "alter-configs";
        IdempotentWrite = 12, "idempotent-write";
    }
}

coded! {
    /// Whether a rule allows or denies.
    Permission {
        Deny = 2, "deny";
        Allow = 3, "allow";
    }
}

impl Acl {
    /// Returns a rule that allows, from any host.
    pub fn allow(principal: impl Into<String>, operation: Operation, resource: ResourcePattern) -> Self {
        Self { principal: principal.into(), resource, operation, permission: Permission::Allow, host: "*".to_owned() }
    }

    /// Returns a rule that denies, from any host.
    pub fn deny(principal: impl Into<String>, operation: Operation, resource: ResourcePattern) -> Self {
        Self { permission: Permission::Deny, ..Self::allow(principal, operation, resource) }
    }

    /// Limits the rule to callers from one IP address.
    #[must_use]
    pub fn host(self, host: impl Into<String>) -> Self {
        Self { host: host.into(), ..self }
    }

    fn from_wire(resource: ResourcePattern, principal: &str, host: &str, operation: i8, permission: i8) -> Self {
        let rule = Self::allow(principal, Operation::from_code(operation), resource).host(host);
        Self { permission: Permission::from_code(permission), ..rule }
    }
}

impl ResourcePattern {
    /// Returns one topic, or with `*` all.
    pub fn topic(name: impl Into<String>) -> Self {
        Self { kind: ResourceKind::Topic, name: name.into(), prefixed: false }
    }

    /// Returns one group, or with `*` all.
    pub fn group(name: impl Into<String>) -> Self {
        Self { kind: ResourceKind::Group, name: name.into(), prefixed: false }
    }

    /// Returns one transactional id, or with `*` all.
    pub fn transactional_id(name: impl Into<String>) -> Self {
        Self { kind: ResourceKind::TransactionalId, name: name.into(), prefixed: false }
    }

    /// Returns the cluster itself.
    pub fn cluster() -> Self {
        Self { kind: ResourceKind::Cluster, name: "kafka-cluster".to_owned(), prefixed: false }
    }

    /// Makes it cover every name that begins with this one.
    #[must_use]
    pub fn prefixed(self) -> Self {
        Self { prefixed: true, ..self }
    }

    fn pattern_code(&self) -> i8 {
        if self.prefixed { PREFIXED } else { LITERAL }
    }

    fn from_wire(kind: i8, name: &str, pattern: i8) -> Self {
        Self { kind: ResourceKind::from_code(kind), name: name.to_owned(), prefixed: pattern == PREFIXED }
    }
}

impl fmt::Display for ResourcePattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self { kind: ResourceKind::Cluster, .. } => formatter.write_str("the cluster"),
            Self { kind, name, prefixed: true } => write!(formatter, "every {kind} that begins with {name}"),
            Self { kind, name, prefixed: false } => write!(formatter, "{kind} {name}"),
        }
    }
}

impl AclFilter {
    /// Chooses every rule.
    pub fn all() -> Self {
        let names = DeleteAclsFilter::default().with_resource_name_filter(None);
        let names = names.with_principal_filter(None).with_host_filter(None);
        Self(
            names
                .with_resource_type_filter(ANY)
                .with_pattern_type_filter(ANY)
                .with_operation(ANY)
                .with_permission_type(ANY),
        )
    }

    /// Only the rules with exactly this principal.
    pub fn principal(self, principal: &str) -> Self {
        Self(self.0.with_principal_filter(Some(text(principal))))
    }

    /// Only the rules with exactly this pattern.
    pub fn resource(self, resource: &ResourcePattern) -> Self {
        Self(self.covering(resource.kind, &resource.name).0.with_pattern_type_filter(resource.pattern_code()))
    }

    /// Only the rules that apply to this resource: by its name, by a prefix of it, or by `*`.
    pub fn covering(self, kind: ResourceKind, name: &str) -> Self {
        let named = self.0.with_resource_type_filter(kind.code()).with_resource_name_filter(Some(text(name)));
        Self(named.with_pattern_type_filter(MATCH))
    }
}

impl From<&Acl> for AclFilter {
    fn from(rule: &Acl) -> Self {
        let filter = Self::all().principal(&rule.principal).resource(&rule.resource).0;
        let filter = filter.with_host_filter(Some(text(&rule.host)));
        Self(filter.with_operation(rule.operation.code()).with_permission_type(rule.permission.code()))
    }
}

impl Admin {
    /// Adds rules. One that exists is no error. If one is refused, the others may still have been added.
    pub async fn create_acls(&self, rules: &[Acl]) -> Result<(), Error> {
        let creations = rules.iter().map(|rule| {
            AclCreation::default()
                .with_resource_type(rule.resource.kind.code())
                .with_resource_name(text(&rule.resource.name))
                .with_resource_pattern_type(rule.resource.pattern_code())
                .with_principal(text(&rule.principal))
                .with_host(text(&rule.host))
                .with_operation(rule.operation.code())
                .with_permission_type(rule.permission.code())
        });
        let request = CreateAclsRequest::default().with_creations(creations.collect());
        self.ask_controller("adding access rules", &request, |response| {
            rules.iter().enumerate().try_for_each(|(index, rule)| {
                let subject = format!("a rule for {} on {}", rule.principal, rule.resource);
                let result = response.results.get(index).ok_or_else(|| Error::left_out(&subject))?;
                check_explained(result.error_code, &result.error_message, subject)
            })
        })
        .await
    }

    /// Lists the rules that a filter chooses, in order.
    pub async fn list_acls(&self, AclFilter(filter): &AclFilter) -> Result<Vec<Acl>, Error> {
        let request = DescribeAclsRequest::default()
            .with_resource_type_filter(filter.resource_type_filter)
            .with_resource_name_filter(filter.resource_name_filter.clone())
            .with_pattern_type_filter(filter.pattern_type_filter)
            .with_principal_filter(filter.principal_filter.clone())
            .with_host_filter(filter.host_filter.clone())
            .with_operation(filter.operation)
            .with_permission_type(filter.permission_type);
        self.ask_controller("listing access rules", &request, |response| {
            check_explained(response.error_code, &response.error_message, SUBJECT)?;
            let rules = response.resources.iter().flat_map(|of| {
                let resource = ResourcePattern::from_wire(of.resource_type, &of.resource_name, of.pattern_type);
                of.acls.iter().map(move |it| {
                    Acl::from_wire(resource.clone(), &it.principal, &it.host, it.operation, it.permission_type)
                })
            });
            Ok(in_order(rules.collect()))
        })
        .await
    }

    /// Deletes the rules that any of the filters chooses, and returns them in order.
    pub async fn delete_acls(&self, filters: &[AclFilter]) -> Result<Vec<Acl>, Error> {
        let request = DeleteAclsRequest::default().with_filters(filters.iter().map(|each| each.0.clone()).collect());
        self.ask_controller("deleting access rules", &request, |response| {
            let mut rules = Vec::new();
            for result in &response.filter_results {
                check_explained(result.error_code, &result.error_message, SUBJECT)?;
                for it in &result.matching_acls {
                    check_explained(it.error_code, &it.error_message, SUBJECT)?;
                    let resource = ResourcePattern::from_wire(it.resource_type, &it.resource_name, it.pattern_type);
                    rules.push(Acl::from_wire(resource, &it.principal, &it.host, it.operation, it.permission_type));
                }
            }
            Ok(in_order(rules))
        })
        .await
    }
}

fn in_order(mut rules: Vec<Acl>) -> Vec<Acl> {
    rules.sort_unstable();
    rules.dedup();
    rules
}

fn text(text: &str) -> StrBytes {
    text.to_owned().into()
}
