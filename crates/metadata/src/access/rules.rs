//! The cluster's ACLs, sorted so that binary search finds those for one resource and one principal.

use std::cmp::Ordering;
use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize};

use super::{Acl, AclFilter, EVERYONE, Names, Pattern, ResourceType, WILDCARD};

/// A set of ACLs. Clones share it until one of them changes.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(transparent)]
pub struct AclSet(Arc<Vec<Arc<Acl>>>);

/// A contiguous range of the sorted set.
pub(crate) type Section<'a> = &'a [Arc<Acl>];

impl AclSet {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, rule: &Acl) -> bool {
        self.0.binary_search_by(|it| (**it).cmp(rule)).is_ok()
    }

    /// Returns the rules that the filter selects, in order.
    pub fn selected_by<'a>(&'a self, filter: &'a AclFilter) -> impl Iterator<Item = &'a Arc<Acl>> {
        self.candidates(filter).flatten().filter(|rule| filter.selects(rule))
    }

    /// Returns how many rules [`selected_by`](Self::selected_by) has to look at.
    pub fn cost_of(&self, filter: &AclFilter) -> usize {
        self.candidates(filter).map(<[_]>::len).sum()
    }

    pub fn insert(&mut self, rules: &[Arc<Acl>]) {
        let all = Arc::make_mut(&mut self.0);
        all.extend_from_slice(rules);
        all.sort();
        all.dedup();
    }

    pub fn remove(&mut self, rules: &[Arc<Acl>]) {
        let mut removed: Vec<_> = rules.iter().collect();
        removed.sort();
        Arc::make_mut(&mut self.0).retain(|rule| removed.binary_search(&rule).is_err());
    }

    pub fn of_type(&self, resource_type: ResourceType) -> Section<'_> {
        section(&self.0, |rule| rule.resource_type.cmp(&resource_type))
    }

    fn candidates<'a>(&'a self, filter: &'a AclFilter) -> impl Iterator<Item = Section<'a>> {
        let types = ResourceType::ALL.iter().filter(|it| filter.resource_type.is_none_or(|wanted| wanted == **it));
        types.flat_map(move |resource_type| {
            let rules = self.of_type(*resource_type);
            match (&filter.name, filter.names) {
                (Some(name), Names::Any | Names::Only(_)) => {
                    [named(rules, Pattern::Literal, name), named(rules, Pattern::Prefixed, name)]
                }
                (None, _) | (_, Names::Covering) => [rules, &[]],
            }
        })
    }
}

impl<'de> Deserialize<'de> for AclSet {
    /// Sorts the ACLs again, so that their order is not part of the stored format.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut rules = Self::default();
        rules.insert(&Vec::deserialize(deserializer)?);
        Ok(rules)
    }
}

/// Returns the ACLs that match the resource `name`, as one section for each pattern. `rules` are those of one resource
/// type.
pub(crate) fn covering<'a>(rules: Section<'a>, name: &'a str) -> impl Iterator<Item = Section<'a>> {
    std::iter::once(named(rules, Pattern::Literal, name)).chain(covering_all_that_start_with(rules, name))
}

/// Returns the ACLs that match every resource whose name starts with `prefix`, as one section for each pattern. `rules`
/// are those of one resource type.
pub(crate) fn covering_all_that_start_with<'a>(
    rules: Section<'a>,
    prefix: &'a str,
) -> impl Iterator<Item = Section<'a>> {
    let mut rest = &rules[rules.partition_point(|rule| rule.pattern < Pattern::Prefixed)..];
    let mut prefix = prefix.as_bytes();
    // The last name that does not sort after `prefix` is either a prefix of it, or shows how long a matching name can
    // be.
    let prefixed = std::iter::from_fn(move || {
        loop {
            rest = &rest[..rest.partition_point(|rule| rule.name.as_bytes() <= prefix)];
            let name = rest.last()?.name.as_bytes();
            if prefix.starts_with(name) {
                let found;
                (rest, found) = rest.split_at(rest.partition_point(|rule| rule.name.as_bytes() < name));
                return Some(found);
            }
            prefix = &prefix[..prefix.iter().zip(name).take_while(|(a, b)| a == b).count()];
        }
    });
    std::iter::once(named(rules, Pattern::Literal, WILDCARD)).chain(prefixed)
}

/// Returns the ACLs of one pattern that apply to this principal and host. `host` must be in its canonical form.
pub(crate) fn applying_to<'a>(rules: Section<'a>, principal: &'a str, host: IpAddr) -> impl Iterator<Item = &'a Acl> {
    [principal, EVERYONE].into_iter().flat_map(move |principal| {
        let rules = section(rules, |rule| (*rule.principal).cmp(principal));
        let at = move |address| section(rules, |rule| rule.host.address().cmp(&address));
        at(None).iter().chain(at(Some(host))).map(Arc::as_ref)
    })
}

/// Returns the ACLs of one resource type that have exactly this pattern and name.
pub(crate) fn named<'a>(rules: Section<'a>, pattern: Pattern, name: &str) -> Section<'a> {
    section(rules, |rule| rule.pattern.cmp(&pattern).then_with(|| (*rule.name).cmp(name)))
}

fn section(rules: Section<'_>, compare: impl Fn(&Acl) -> Ordering) -> Section<'_> {
    let rest = &rules[rules.partition_point(|rule| compare(rule).is_lt())..];
    match rest.first() {
        Some(first) if compare(first).is_eq() => &rest[..rest.partition_point(|rule| compare(rule).is_eq())],
        _ => &[],
    }
}
