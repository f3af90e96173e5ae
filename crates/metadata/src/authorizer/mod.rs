//! Authorizes operations from a node's settings and the cluster's ACLs. The results match Kafka's StandardAuthorizer.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::net::IpAddr;

use crate::MetadataImage;
use crate::access::{
    Acl, EVERYONE, Operation, Pattern, Permission, Resource, ResourceType, Section, WILDCARD, applying_to, covering,
    covering_all_that_start_with, named,
};
use crate::settings::{Settings, keys};

/// The authorizer of one node. The default value allows everything.
#[derive(Clone, Debug, Default)]
pub struct Authorizer {
    enabled: bool,
    super_users: BTreeSet<String>,
    /// The value of `allow.everyone.if.no.acl.found`.
    open_without_rules: bool,
}

/// An operation that a principal wants to perform from a host.
#[derive(Clone, Copy)]
struct Action<'a> {
    principal: &'a str,
    host: IpAddr,
    operation: Operation,
}

impl Authorizer {
    /// Creates the authorizer. Any value of `authorizer.class.name` enables it, because a node refuses to start with an
    /// unsupported class.
    pub fn new(settings: &Settings) -> Self {
        let super_users = settings.get(keys::SUPER_USERS).unwrap_or_default();
        let super_users = super_users.split(';').map(str::trim).filter(|name| !name.is_empty());
        Self {
            enabled: settings.get(keys::AUTHORIZER_CLASS_NAME).is_some(),
            super_users: super_users.map(str::to_owned).collect(),
            open_without_rules: settings.get(keys::ALLOW_EVERYONE_IF_NO_ACL_FOUND),
        }
    }

    pub fn is_enabled(&self) -> bool {
        self.enabled
    }

    pub fn is_super_user(&self, principal: &str) -> bool {
        self.super_users.contains(principal)
    }

    /// Returns whether the operation is allowed. This takes a few binary searches, and does not allocate.
    #[inline]
    pub fn allows(
        &self,
        image: &MetadataImage,
        principal: &str,
        host: IpAddr,
        operation: Operation,
        resource: Resource<'_>,
    ) -> bool {
        !self.enabled
            || self.by_rules(image, principal, || {
                let rules = image.rules.of_type(resource.resource_type());
                self.decide(Action::new(principal, host, operation), covering(rules, resource.name()))
            })
    }

    /// Returns whether the operation is allowed on some resource of the type, which need not exist. This scans all ACLs
    /// of the type.
    pub fn allows_on_some(
        &self,
        image: &MetadataImage,
        principal: &str,
        host: IpAddr,
        operation: Operation,
        resource_type: ResourceType,
    ) -> bool {
        let action = Action::new(principal, host, operation);
        let rules = image.rules.of_type(resource_type);
        let granted = |rule: &Acl| rule.permission == Permission::Allow && action.is_matched_by(rule);
        !self.enabled
            || self.by_rules(image, principal, || {
                self.allows_unnamed(action, rules)
                    || rules.iter().any(|rule| granted(rule) && self.allows_within(action, rules, rule))
            })
    }

    /// Returns whether Describe is allowed on the cluster, and on every topic and group that could exist. This scans
    /// all ACLs.
    pub fn may_describe_everything(&self, image: &MetadataImage, principal: &str, host: IpAddr) -> bool {
        self.allows(image, principal, host, Operation::Describe, Resource::Cluster)
            && self.may_describe_every(image, principal, host, ResourceType::Topic)
            && self.may_describe_every(image, principal, host, ResourceType::Group)
    }

    /// Returns whether Describe is allowed on every resource of the type that could exist. This scans all ACLs of the
    /// type.
    pub fn may_describe_every(
        &self,
        image: &MetadataImage,
        principal: &str,
        host: IpAddr,
        of_type: ResourceType,
    ) -> bool {
        let action = Action::new(principal, host, Operation::Describe);
        let on_every = || {
            let rules = image.rules.of_type(of_type);
            let mut patterns = rules.chunk_by(|a, b| a.pattern == b.pattern && a.name == b.name);
            self.allows_unnamed(action, rules) && patterns.all(|same| self.allows_within(action, rules, &same[0]))
        };
        !self.enabled || self.by_rules(image, principal, on_every)
    }

    /// Allows super users, and otherwise calls `allowed`. Before the metadata is loaded everyone else is denied,
    /// because an empty image must not be mistaken for a cluster without ACLs.
    fn by_rules(&self, image: &MetadataImage, principal: &str, allowed: impl FnOnce() -> bool) -> bool {
        self.is_super_user(principal) || (image.cluster_id.is_some() && allowed())
    }

    /// Returns the result for a resource that no ACL names, in full or by a prefix.
    fn allows_unnamed(&self, action: Action<'_>, rules: Section<'_>) -> bool {
        self.decide(action, [named(rules, Pattern::Literal, WILDCARD)])
    }

    /// Returns the result for a resource that matches the pattern of `rule` and no narrower pattern.
    fn allows_within(&self, action: Action<'_>, rules: Section<'_>, rule: &Acl) -> bool {
        match rule.pattern {
            _ if rule.is_wildcard() => self.allows_unnamed(action, rules),
            Pattern::Literal => self.decide(action, covering(rules, &rule.name)),
            Pattern::Prefixed => self.decide(action, covering_all_that_start_with(rules, &rule.name)),
        }
    }

    /// Evaluates all the ACLs of a resource. ACLs for other principals matter too, because they turn off
    /// `allow.everyone.if.no.acl.found`.
    fn decide<'a>(&self, action: Action<'a>, patterns: impl IntoIterator<Item = Section<'a>>) -> bool {
        let mut has_rules = false;
        let mut allowed = false;
        for rules in patterns.into_iter().filter(|rules| !rules.is_empty()) {
            has_rules = true;
            for rule in
                applying_to(rules, action.principal, action.host).filter(|rule| rule.covers_operation(action.operation))
            {
                match rule.permission {
                    Permission::Deny => return false,
                    Permission::Allow => allowed = true,
                }
            }
        }
        allowed || (self.open_without_rules && !has_rules)
    }
}

impl<'a> Action<'a> {
    fn new(principal: &'a str, host: IpAddr, operation: Operation) -> Self {
        // A listener on an IPv6 socket sees an IPv4 caller under a mapped address.
        Self { principal, host: host.to_canonical(), operation }
    }

    fn is_matched_by(&self, rule: &Acl) -> bool {
        rule.covers_operation(self.operation)
            && [self.principal, EVERYONE].contains(&&*rule.principal)
            && rule.host.address().is_none_or(|address| address == self.host)
    }
}
