//! Who may do what, by a node's settings and the cluster's rules. The answers are those of Kafka's StandardAuthorizer.

use std::collections::BTreeSet;
use std::net::IpAddr;

use super::rules::{Section, applying_to, covering, covering_all_that_start_with, named};
use super::{EVERYONE, Operation, Pattern, Permission, Resource, ResourceType, Rule, WILDCARD};
use crate::Image;
use crate::settings::{Settings, keys};

/// The default allows everything.
#[derive(Clone, Debug, Default)]
pub struct Authorizer {
    enabled: bool,
    super_users: BTreeSet<String>,
    /// `allow.everyone.if.no.acl.found`.
    open_without_rules: bool,
}

/// A caller, and what they want to do.
#[derive(Clone, Copy)]
struct Wish<'a> {
    principal: &'a str,
    host: IpAddr,
    operation: Operation,
}

impl Authorizer {
    /// Any value of `authorizer.class.name` turns it on. A node refuses those that name another authorizer.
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

    /// It allocates nothing, and takes a few binary searches.
    #[inline]
    pub fn allows(
        &self,
        image: &Image,
        principal: &str,
        host: IpAddr,
        operation: Operation,
        resource: Resource<'_>,
    ) -> bool {
        !self.enabled
            || self.by_rules(image, principal, || {
                let rules = image.rules.of_type(resource.resource_type());
                self.decide(Wish::new(principal, host, operation), covering(rules, resource.name()))
            })
    }

    /// Whether the operation is allowed on some resource of the type, which need not exist. It reads all the type's rules.
    pub fn allows_on_some(
        &self,
        image: &Image,
        principal: &str,
        host: IpAddr,
        operation: Operation,
        resource_type: ResourceType,
    ) -> bool {
        let (wish, rules) = (Wish::new(principal, host, operation), image.rules.of_type(resource_type));
        let granted = |rule: &Rule| rule.permission == Permission::Allow && wish.is_subject_of(rule);
        !self.enabled
            || self.by_rules(image, principal, || {
                self.allows_unnamed(wish, rules)
                    || rules.iter().any(|rule| granted(rule) && self.allows_within(wish, rules, rule))
            })
    }

    /// Whether Describe is allowed on the cluster, and on every topic and group that could exist. It reads all the rules.
    pub fn may_describe_everything(&self, image: &Image, principal: &str, host: IpAddr) -> bool {
        self.allows(image, principal, host, Operation::Describe, Resource::Cluster)
            && self.may_describe_every(image, principal, host, ResourceType::Topic)
            && self.may_describe_every(image, principal, host, ResourceType::Group)
    }

    /// Whether Describe is allowed on every resource of the type that could exist. It reads all the rules of the type.
    pub fn may_describe_every(&self, image: &Image, principal: &str, host: IpAddr, of_type: ResourceType) -> bool {
        let wish = Wish::new(principal, host, Operation::Describe);
        let on_every = || {
            let rules = image.rules.of_type(of_type);
            let mut patterns = rules.chunk_by(|a, b| a.pattern == b.pattern && a.name == b.name);
            self.allows_unnamed(wish, rules) && patterns.all(|same| self.allows_within(wish, rules, &same[0]))
        };
        !self.enabled || self.by_rules(image, principal, on_every)
    }

    /// An image that was never loaded has no rules, which must not be taken for a cluster that has none.
    fn by_rules(&self, image: &Image, principal: &str, allowed: impl FnOnce() -> bool) -> bool {
        self.is_super_user(principal) || (image.cluster_id.is_some() && allowed())
    }

    /// The answer for a resource that no rule names, in full or by a prefix.
    fn allows_unnamed(&self, wish: Wish<'_>, rules: Section<'_>) -> bool {
        self.decide(wish, [named(rules, Pattern::Literal, WILDCARD)])
    }

    /// The answer for a resource that has the pattern of `rule`, and no narrower one.
    fn allows_within(&self, wish: Wish<'_>, rules: Section<'_>, rule: &Rule) -> bool {
        match rule.pattern {
            _ if rule.is_wildcard() => self.allows_unnamed(wish, rules),
            Pattern::Literal => self.decide(wish, covering(rules, &rule.name)),
            Pattern::Prefixed => self.decide(wish, covering_all_that_start_with(rules, &rule.name)),
        }
    }

    /// Weighs all the rules about a resource, whoever they are for.
    fn decide<'a>(&self, wish: Wish<'a>, patterns: impl IntoIterator<Item = Section<'a>>) -> bool {
        let (mut has_rules, mut allowed) = (false, false);
        for rules in patterns.into_iter().filter(|rules| !rules.is_empty()) {
            has_rules = true;
            for rule in applying_to(rules, wish.principal, wish.host).filter(|rule| rule.speaks_of(wish.operation)) {
                match rule.permission {
                    Permission::Deny => return false,
                    Permission::Allow => allowed = true,
                }
            }
        }
        allowed || (self.open_without_rules && !has_rules)
    }
}

impl<'a> Wish<'a> {
    fn new(principal: &'a str, host: IpAddr, operation: Operation) -> Self {
        // A listener on an IPv6 socket sees an IPv4 caller under a mapped address.
        Self { principal, host: host.to_canonical(), operation }
    }

    fn is_subject_of(&self, rule: &Rule) -> bool {
        rule.speaks_of(self.operation)
            && [self.principal, EVERYONE].contains(&&*rule.principal)
            && rule.host.address().is_none_or(|address| address == self.host)
    }
}
