//! Raises the group epoch, and keeps the target assignment in line with the members and their topics.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::access::{Operation, Resource};
use highwater_metadata::protocol::Report;
use highwater_metadata::{MetadataImage, MonotonicTime, PartitionId, Reason, TopicId};

use super::assignor::{Assignor, GroupSpec, MemberSpec};
use super::patterns::MATCH_BYTES;
use super::{ConsumerGroup, ConsumerGroupConfig, ConsumerMetadata, ConsumerRecord, PARTITION_BYTES};
use crate::group::state::group::truncate_255;
use crate::group::state::memory::Budget;
use crate::group::state::{ShardContext, TopicName};

/// After an assignment, a large group waits a millisecond for every so many members and partitions. The changes of that
/// time then share one assignment, so that a thousand members that start together do not cost a thousand.
const ITEMS_PER_MILLISECOND: usize = 100;
/// A group with fewer members and partitions than this does not wait.
const LARGE_GROUP: usize = 1000;
const MATCHING_STEP_INTERVAL: Duration = Duration::from_millis(2);
/// A group that had no memory for more partitions tries again after this time.
const MEMORY_RETRY: Duration = Duration::from_secs(10);

/// What differs between two images, as far as assignments depend on it.
#[derive(Debug)]
pub struct TopicChanges {
    /// These topics were created, deleted or given more partitions.
    names: BTreeSet<TopicName>,
    access_changed: bool,
}

impl TopicChanges {
    pub fn between(before: &MetadataImage, after: &MetadataImage) -> Option<Self> {
        let shape = |image: &'_ MetadataImage| image.topics.values().map(|it| it.partitions.len()).sum::<usize>();
        let mut names = BTreeSet::new();
        // A topic's partitions only ever grow.
        if !Arc::ptr_eq(&before.topic_ids, &after.topic_ids) || shape(before) != shape(after) {
            for (one, other) in [(before, after), (after, before)] {
                let differing = one.topics.values().filter(|topic| {
                    other.topics.get(&topic.id).is_none_or(|same| same.partitions.len() != topic.partitions.len())
                });
                names.extend(differing.map(|topic| topic.name.clone()));
            }
        }
        let access_changed = before.rules != after.rules;
        (access_changed || !names.is_empty()).then_some(Self { names, access_changed })
    }
}

impl ConsumerGroup {
    /// Returns whether the changes may concern the group, which then checks its target soon.
    pub fn handle_topic_changes(&mut self, changes: &TopicChanges, now: MonotonicTime) -> bool {
        self.patterns.handle_changed_topics(&changes.names);
        let names_one = |list: &Arc<[TopicName]>| list.iter().any(|name| changes.names.contains(name));
        let by_pattern = !self.patterns.is_empty() && (changes.access_changed || !changes.names.is_empty());
        let is_concerned = by_pattern || self.topic_lists.keys().any(names_one);
        if is_concerned {
            self.check_target_at = Some(now);
        }
        is_concerned
    }

    pub(super) fn begin_epoch(&mut self, reason: Reason, group: &str, context: &mut ShardContext) {
        // Epochs stay positive, since the others mean joining and leaving.
        let epoch = self.epoch.checked_add(1).unwrap_or(1);
        self.change(ConsumerRecord::Epoch(Some(epoch)));
        let members = self.members.len() as u32;
        context.reports.push(Report::Rebalanced { group: truncate_255(group), generation: epoch, members, reason });
    }

    /// Returns when [`update_target`](Self::update_target) has something to do.
    pub(super) fn assignment_due(&self) -> Option<MonotonicTime> {
        if self.epoch != self.target_epoch {
            return Some(self.assign_after);
        }
        self.check_target_at.map(|at| at.max(self.assign_after))
    }

    /// Computes the target of the group epoch, if that is due. Topics that changed begin a new epoch only if they change
    /// the target. So does a new coordinator's check, since an assignor leaves its own result as it is.
    pub(super) fn update_target(&mut self, budget: &Budget, context: &mut ShardContext) {
        let now = context.now.moment;
        // A member needs a positive epoch at once.
        let is_first = self.target_epoch == 0 && !self.is_empty();
        if !is_first && self.assignment_due().is_none_or(|due| now < due) {
            return;
        }
        self.check_target_at = None;
        if !self.match_patterns(budget, context) {
            self.check_target_at = Some(now);
            self.assign_after = now + MATCHING_STEP_INTERVAL;
            if !is_first {
                return;
            }
        }

        let (spec, topics) = self.spec(budget, context);
        let size = spec.members.len() + spec.partition_counts.iter().sum::<usize>();
        let targets = self.preferred_assignor(&context.config.consumer).assign(&spec);
        let changed = self.members.iter().zip(targets).filter_map(|((id, member), target)| {
            let target = target.into_iter().map(|(topic, index)| PartitionId { topic: topics[topic], index });
            let differs = !target.clone().eq(member.target.iter().copied());
            differs.then(|| ConsumerRecord::Target(id.clone(), Some(target.collect())))
        });
        let changed: Vec<_> = changed.collect();
        if size >= LARGE_GROUP {
            self.assign_after = now + Duration::from_millis((size / ITEMS_PER_MILLISECOND) as u64);
        }
        if self.epoch == self.target_epoch {
            if changed.is_empty() && !is_first {
                return;
            }
            self.begin_epoch(Reason::SubscribedTopicsChanged, &budget.group, context);
        }
        // The target's epoch comes last. A coordinator that finds only some of these records assigns again.
        changed.into_iter().for_each(|record| self.change(record));
        self.change(ConsumerRecord::TargetEpoch(Some((self.epoch, context.now.wall))));
    }

    /// Returns the assignor that most members ask for. A tie goes to the one that the settings name first.
    pub(super) fn preferred_assignor(&self, config: &ConsumerGroupConfig) -> Assignor {
        let votes =
            |it: &Assignor| self.members.values().filter(|member| member.metadata.assignor == Some(*it)).count();
        config.assignors.iter().copied().rev().max_by_key(votes).unwrap_or(Assignor::Uniform)
    }

    /// Does a step of matching, and returns false if the target should wait for more steps.
    fn match_patterns(&mut self, budget: &Budget, context: &mut ShardContext) -> bool {
        if self.patterns.is_settled() {
            return true;
        }
        // The topics that are assigned already must be found again after a failover, even at the limit.
        if self.patterns.match_count() > self.target_partitions && !self.may_grow(MATCH_BYTES, budget, context) {
            self.check_target_at = Some(context.now.moment + MEMORY_RETRY);
            return true;
        }
        self.patterns.advance(&context.image);
        self.patterns.is_settled()
    }

    /// Returns the assignor's input, and the id of each of its topics. They are in the order of their ids.
    fn spec(&mut self, budget: &Budget, context: &mut ShardContext) -> (GroupSpec, Vec<TopicId>) {
        let is_restricted = context.config.consumer.authorizer.is_enabled();
        let mut known = BTreeMap::new();
        let mut subscriptions = Vec::new();
        let mut subscription_of = Vec::new();
        for member in self.members.values() {
            let ConsumerMetadata { topics, pattern, client, .. } = &member.metadata;
            let asker = (is_restricted && pattern.is_some()).then_some((&client.principal, &client.host));
            // Equal lists of topics are one allocation.
            subscription_of.push(*known.entry((topics.as_ptr(), pattern, asker)).or_insert_with(|| {
                subscriptions.push(self.topics_of(&member.metadata, context));
                subscriptions.len() - 1
            }));
        }
        let topics: Vec<_> = subscriptions.iter().flatten().copied().collect::<BTreeSet<_>>().into_iter().collect();
        let place = |topic: &TopicId| topics.binary_search(topic).ok();
        let members = self.members.values().zip(subscription_of).map(|(member, subscription)| MemberSpec {
            instance: member.metadata.instance.clone(),
            subscription,
            previous: member.target.iter().filter_map(|it| Some((place(&it.topic)?, it.index))).collect(),
        });
        let mut spec = GroupSpec {
            partition_counts: topics.iter().map(|id| context.image.topics[id].partitions.len()).collect(),
            subscriptions: subscriptions.iter().map(|ids| ids.iter().filter_map(place).collect()).collect(),
            members: members.collect(),
        };
        let more = spec.partition_counts.iter().sum::<usize>().saturating_sub(self.target_partitions);
        if !self.may_grow(more * PARTITION_BYTES, budget, context) {
            // The partitions of a member that has just left are no longer in a target, but they are paid for.
            spec.limit_partitions(budget.charged_for_members().saturating_sub(self.member_bytes) / PARTITION_BYTES);
            self.check_target_at.get_or_insert(context.now.moment + MEMORY_RETRY);
        }
        (spec, topics)
    }

    /// Returns the existing topics that a member names, or that it matches and may describe.
    fn topics_of(&self, metadata: &ConsumerMetadata, context: &ShardContext) -> BTreeSet<TopicId> {
        let image = &context.image;
        let authorizer = &context.config.consumer.authorizer;
        let ConsumerMetadata { topics, pattern, client, .. } = metadata;
        let address = client.address();
        let may_describe = |topic: &&TopicName| {
            let allows =
                |host| authorizer.allows(image, &client.principal, host, Operation::Describe, Resource::Topic(topic));
            address.is_some_and(allows)
        };
        let matched = pattern.iter().flat_map(|pattern| self.patterns.matches(pattern)).filter(may_describe);
        topics.iter().chain(matched).filter_map(|name| image.topic_ids.get(name).copied()).collect()
    }
}
