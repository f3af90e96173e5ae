//! Resolves the members' subscriptions to sets of topics, with work in proportion to the sets that differ.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use highwater_metadata::TopicId;
use highwater_metadata::access::{Operation, Resource, ResourceType};

use super::member::Consumer;
use super::{ClientIdentity, ConsumerGroup, ConsumerMetadata, PARTITION_BYTES};
use crate::group::state::ShardContext;

/// The existing topics that each member names, or that it matches and may describe.
#[derive(Debug, Default)]
pub struct Subscriptions {
    /// Each set is sorted, and no two are equal.
    pub sets: Vec<Rc<[TopicId]>>,
    pub set_of_member: Vec<usize>,
    /// How many topics were looked at.
    pub work: usize,
    /// Whether the work reached its limit, so that some members match no more than the topics that they have.
    pub is_cut: bool,
    places: BTreeMap<Rc<[TopicId]>, usize>,
}

impl Subscriptions {
    pub fn resolve(group: &ConsumerGroup, context: &ShardContext) -> Self {
        let image = &context.image;
        let is_restricted = context.config.consumer.authorizer.is_enabled() && !group.patterns.is_empty();
        let rules = image.rules.of_type(ResourceType::Topic).iter().take_while(|_| is_restricted);
        let named_hosts: BTreeSet<_> = rules.filter_map(|rule| rule.host.address()).collect();
        // Lists of names are charged to the members, but what a pattern gives each of them is not.
        let max_work = context.config.memory.members / PARTITION_BYTES;

        let mut this = Self::default();
        let mut by_subscription = BTreeMap::new();
        let mut by_pattern = BTreeMap::new();
        let mut by_parts = BTreeMap::new();
        for member in group.members.values() {
            let ConsumerMetadata { topics, pattern, client, .. } = &member.metadata;
            // The hosts that no rule names may all describe the same.
            let host = || client.address().map(|it| named_hosts.get(&it.to_canonical()));
            let asked = pattern.as_ref().map(|it| (it, is_restricted.then(|| (&client.principal, host()))));
            // Equal lists of topics are one allocation.
            let key = (topics.as_ptr(), asked);
            if let Some(&set) = by_subscription.get(&key) {
                this.set_of_member.push(set);
                continue;
            }
            let has_room = this.work <= max_work;
            let mut named: Vec<_> = topics.iter().filter_map(|name| image.topic_ids.get(name).copied()).collect();
            this.work += topics.len();
            let set = match pattern {
                None => Some(this.intern(named.clone())),
                Some(pattern) => {
                    if has_room && !by_pattern.contains_key(&asked) {
                        let matches = group.patterns.matches(pattern).inspect(|_| this.work += 1);
                        let allowed = matches.filter(|name| may_describe(client, name, context));
                        let ids = allowed.filter_map(|name| image.topic_ids.get(name).copied()).collect();
                        by_pattern.insert(asked, this.intern(ids));
                    }
                    by_pattern.get(&asked).and_then(|&matched| {
                        let mut more = named.clone();
                        more.retain(|id| this.sets[matched].binary_search(id).is_err());
                        if more.is_empty() {
                            return Some(matched);
                        }
                        let parts = (matched, more);
                        if has_room && !by_parts.contains_key(&parts) {
                            let all = [&this.sets[matched][..], &parts.1[..]].concat();
                            this.work += all.len();
                            by_parts.insert(parts.clone(), this.intern(all));
                        }
                        by_parts.get(&parts).copied()
                    })
                }
            };
            by_subscription.extend(set.map(|set| (key, set)));
            let set = set.unwrap_or_else(|| {
                this.is_cut = true;
                named.extend(matches_in_target(group, member, context));
                this.intern(named)
            });
            this.set_of_member.push(set);
        }
        this
    }

    /// Returns the place of the set of these topics.
    fn intern(&mut self, mut topics: Vec<TopicId>) -> usize {
        topics.sort_unstable();
        topics.dedup();
        *self.places.entry(topics.into()).or_insert_with_key(|set| {
            self.sets.push(set.clone());
            self.sets.len() - 1
        })
    }
}

/// Returns the topics of a member's target that its pattern still gives it.
fn matches_in_target(group: &ConsumerGroup, member: &Consumer, context: &ShardContext) -> Vec<TopicId> {
    let ConsumerMetadata { pattern, client, .. } = &member.metadata;
    let is_match = |name: &str| pattern.as_ref().is_some_and(|pattern| group.patterns.is_match(pattern, name));
    let topics =
        member.target.chunk_by(|a, b| a.topic == b.topic).filter_map(|it| context.image.topics.get(&it[0].topic));
    topics.filter(|it| is_match(&it.name) && may_describe(client, &it.name, context)).map(|it| it.id).collect()
}

fn may_describe(client: &ClientIdentity, topic: &str, context: &ShardContext) -> bool {
    let authorizer = &context.config.consumer.authorizer;
    let allows =
        |host| authorizer.allows(&context.image, &client.principal, host, Operation::Describe, Resource::Topic(topic));
    !authorizer.is_enabled() || client.address().is_some_and(allows)
}
