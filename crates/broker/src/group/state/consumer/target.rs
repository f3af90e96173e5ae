//! Raises the group epoch, and keeps the target assignment in line with the members and their topics.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::protocol::Report;
use highwater_metadata::settings::keys;
use highwater_metadata::{MetadataImage, MonotonicTime, PartitionId, Reason, Topic, TopicId};

use super::assignor::{Assignor, GroupSpec, MemberSpec};
use super::patterns::{MATCH_BYTES, MATCHING_STEP_INTERVAL};
use super::subscriptions::Subscriptions;
use super::{ConsumerGroup, ConsumerGroupConfig, ConsumerRecord, PARTITION_BYTES};
use crate::group::state::group::truncate_255;
use crate::group::state::memory::Budget;
use crate::group::state::{ShardContext, TopicName};

/// After an assignment, a large group waits a millisecond for every so many members and partitions. The changes of that
/// time then share one assignment, so that a thousand members that start together do not cost a thousand.
const ITEMS_PER_MILLISECOND: usize = 100;
/// This many topics of subscriptions count as one member or partition.
const TOPICS_PER_ITEM: usize = 5;
/// A group with fewer members and partitions than this does not wait.
const LARGE_GROUP: usize = 1000;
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
        let count = |topic: Option<&Arc<Topic>>| topic.map(|topic| topic.partitions.len());
        let changed = before.topics.differences(&after.topics).into_iter();
        let resized = changed.filter(|topic| count(topic.before) != count(topic.after));
        let names: BTreeSet<_> = resized.filter_map(|it| Some(it.before.or(it.after)?.name.clone())).collect();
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
        if self.epoch != self.target_epoch || self.pause.is_some() {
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
        if let Some(pause) = self.pause.take() {
            self.assign_after = now + pause;
            return;
        }
        let has_new_matches = self.match_patterns(budget, context);
        // A change of members does not wait for a rescan, but for the first scan, without which it would revoke.
        let has_new_members = self.epoch != self.target_epoch && self.patterns.is_scanned();
        if !is_first && !has_new_matches && !has_new_members {
            return;
        }

        let subscriptions = Subscriptions::resolve(self, context);
        let (spec, topics) = self.spec(&subscriptions, budget, context);
        let partitions: usize = spec.partition_counts.iter().sum();
        let size = spec.members.len() + partitions + subscriptions.work / TOPICS_PER_ITEM;
        let targets = self.preferred_assignor(&context.config.consumer).assign(&spec);
        let changed = self.members.iter().zip(targets).filter_map(|((id, member), target)| {
            let target = target.into_iter().map(|(topic, index)| PartitionId { topic: topics[topic], index });
            let differs = !target.clone().eq(member.target.iter().copied());
            differs.then(|| ConsumerRecord::Target(id.clone(), Some(target.collect())))
        });
        let changed: Vec<_> = changed.collect();
        if size >= LARGE_GROUP {
            self.assign_after = now + Duration::from_millis(1);
            self.pause = Some(Duration::from_millis((size / ITEMS_PER_MILLISECOND) as u64));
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

    /// Does a step of matching, and sets when to check the target again. Returns false if a check should wait for more
    /// steps.
    fn match_patterns(&mut self, budget: &Budget, context: &mut ShardContext) -> bool {
        let now = context.now.moment;
        let due = self.check_target_at.take();
        if self.patterns.is_settled() {
            return true;
        }
        // The topics that are assigned already must be found again after a failover, even at the limit.
        if self.patterns.match_count() > self.target_partitions && !self.may_grow(MATCH_BYTES, budget, context) {
            self.check_target_at = Some(now + MEMORY_RETRY);
            return true;
        }
        if context.matching_work == 0 {
            // The group keeps its place among the timers.
            self.check_target_at = due.or(Some(now));
            return false;
        }
        let has_ended = self.patterns.advance(&context.image, &mut context.matching_work);
        if !self.patterns.is_settled() {
            self.check_target_at = Some(now);
            self.assign_after = now + MATCHING_STEP_INTERVAL;
        }
        has_ended && self.patterns.is_scanned()
    }

    /// Returns the assignor's input, and the id of each of its topics. They are in the order of their ids.
    fn spec(
        &mut self,
        subscriptions: &Subscriptions,
        budget: &Budget,
        context: &mut ShardContext,
    ) -> (GroupSpec, Vec<TopicId>) {
        let Subscriptions { sets, set_of_member, is_cut, .. } = subscriptions;
        if *is_cut {
            context.note_limit_exceeded(keys::GROUP_MEMORY_MAX_BYTES.name(), &budget.group);
        }
        let mut topics = BTreeSet::new();
        topics.extend(sets.iter().flat_map(|set| set.iter().copied()));
        let topics: Vec<TopicId> = topics.into_iter().collect();
        let place = |topic: &TopicId| topics.binary_search(topic).ok();
        let members = self.members.values().zip(set_of_member).map(|(member, &subscription)| MemberSpec {
            instance: member.metadata.instance.clone(),
            subscription,
            previous: member.target.iter().filter_map(|it| Some((place(&it.topic)?, it.index))).collect(),
        });
        let mut spec = GroupSpec {
            partition_counts: topics.iter().map(|id| context.image.topics[id].partitions.len()).collect(),
            subscriptions: sets.iter().map(|ids| ids.iter().filter_map(place).collect()).collect(),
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
}
