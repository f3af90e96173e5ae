//! Groups of the consumer protocol (KIP-848), in which the coordinator assigns and each member moves at its own pace.
//!
//! No partition has two owners, because a member is given only a partition that is in no other member's
//! [current assignment](member::CurrentAssignment). That does not depend on the target assignment being right.
//!
//! Whatever is stored changes only through [`ConsumerGroup::change`], which applies a record and queues it for the log.
//! Members hear of a change once it is [committed](super::changes).

mod assignor;
mod classic_members;
mod config;
mod explain;
mod heartbeat;
mod load;
mod member;
mod messages;
mod migration;
mod patterns;
mod record;
mod requests;
mod subscriptions;
mod target;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::settings::GroupTiming;
use highwater_metadata::{MonotonicTime, PartitionId, Reason, Timestamp};
use kafka_protocol::ResponseError;

pub use self::assignor::Assignor;
pub use self::classic_members::{ClassicSubscription, encode_assignment, parse_assignment};
pub use self::config::ConsumerGroupConfig;
pub use self::load::StoredConsumerGroup;
use self::member::{Awaited, Consumer, CurrentAssignment};
pub use self::messages::*;
use self::patterns::Patterns;
pub use self::patterns::{MATCHING_STEP_INTERVAL, MATCHING_STEP_WORK, check_pattern};
pub use self::record::ConsumerRecord;
pub use self::target::TopicChanges;
use super::group::truncate_255;
use super::memory::{BLOCK, Budget, entry, node, protocols_bytes, text};
use super::{GroupId, MemberId, MemberIdentity, ShardContext, TopicName};

/// The memory of a partition: in a target, in a current assignment, and among the holders.
const PARTITION_BYTES: usize = size_of::<PartitionId>() + size_of::<member::Held>() + entry::<PartitionId, u32>();

#[derive(Debug, Default)]
pub struct ConsumerGroup {
    id: GroupId,
    pub epoch: i32,
    /// The group epoch for which the members' targets were computed.
    target_epoch: i32,
    /// When they were computed. For an empty group, that is when its last member left.
    pub assigned_at: Timestamp,
    members: BTreeMap<MemberId, Box<Consumer>>,
    instances: BTreeMap<Arc<str>, MemberId>,
    /// How many members have each partition. Only a classic assignor can have given one to several.
    holders: BTreeMap<PartitionId, u32>,
    /// One copy of each list of topics, and how many members subscribe to it.
    topic_lists: BTreeMap<Arc<[TopicName]>, usize>,
    patterns: Patterns,
    classic_members: usize,
    target_partitions: usize,
    /// The memory of the members and of the lists of topics.
    member_bytes: usize,
    /// No member's deadline is earlier than this.
    earliest_deadline: Option<MonotonicTime>,
    /// When to check that the target still fits the topics.
    check_target_at: Option<MonotonicTime>,
    /// The assignor does not run again before this time.
    assign_after: MonotonicTime,
    /// The pause after an assignment. It begins at the next reading of the clock, which is after that work.
    pause: Option<Duration>,
    /// The records that were applied, and that the group has yet to queue for the log.
    pub unwritten: Vec<ConsumerRecord>,
}

impl ConsumerGroup {
    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn state_name(&self) -> &'static str {
        if self.is_empty() {
            "Empty"
        } else if self.epoch != self.target_epoch {
            "Assigning"
        } else if self.members.values().all(|member| member.is_reconciled(self.target_epoch)) {
            "Stable"
        } else {
            "Reconciling"
        }
    }

    pub fn describe(&self, config: &ConsumerGroupConfig) -> ConsumerGroupDescription {
        let members = self.members.iter().map(|(id, member)| ConsumerDescription {
            id: id.clone(),
            epoch: member.current.epoch,
            metadata: member.metadata.clone(),
            assigned: member.current.assigned_partitions(),
            target: member.target.clone(),
        });
        ConsumerGroupDescription {
            state: self.state_name(),
            epoch: self.epoch,
            target_epoch: self.target_epoch,
            assignor: self.preferred_assignor(config),
            members: members.collect(),
        }
    }

    /// Returns the topics that some member names or matches, or `None` while that is not known yet.
    pub fn subscribed(&self) -> Option<impl Iterator<Item = &TopicName>> {
        let named = self.topic_lists.keys().flat_map(|list| list.iter());
        self.patterns.is_settled().then(|| named.chain(self.patterns.all_matches()))
    }

    pub fn deadline(&self) -> Option<MonotonicTime> {
        self.earliest_deadline.into_iter().chain(self.assignment_due()).min()
    }

    /// Returns the memory of the members, with their subscriptions and partitions.
    pub fn bytes(&self) -> usize {
        const FIRST_MEMBER: usize = node::<MemberId, Box<Consumer>>()
            + node::<Arc<str>, MemberId>()
            + node::<PartitionId, u32>()
            + node::<Arc<[TopicName]>, usize>();
        if self.is_empty() {
            return 0;
        }
        let partitions = self.target_partitions.max(self.holders.len());
        FIRST_MEMBER + self.member_bytes + self.patterns.bytes() + partitions * PARTITION_BYTES
    }

    /// Starts every session and rebalance timeout afresh, after a time in which no coordinator served the members.
    pub fn restart_timers(&mut self, context: &ShardContext) {
        let now = context.now.moment;
        let session_timeout = self.timing(context).session_timeout;
        for member in self.members.values_mut() {
            let must_revoke = !member.current.revoking.is_empty() && !member.is_classic();
            member.last_heartbeat = now;
            member.group_session_timeout = session_timeout;
            member.awaited = must_revoke.then_some((Awaited::Revocation, now));
        }
        self.find_earliest_deadline();
    }

    /// Removes the members whose time is up, and returns why.
    fn remove_overdue(&mut self, context: &ShardContext) -> Vec<Reason> {
        let now = context.now.moment;
        if self.earliest_deadline.is_none_or(|earliest| now < earliest) {
            return Vec::new();
        }
        let overdue = self.members.iter().filter(|(_, member)| member.deadline() <= now);
        let (ids, causes): (Vec<_>, Vec<_>) =
            overdue.map(|(id, member)| (id.clone(), why_overdue(id, member, now))).unzip();
        ids.iter().for_each(|id| self.remove_member(id));
        self.find_earliest_deadline();
        causes
    }

    fn timing(&self, context: &ShardContext) -> GroupTiming {
        timing_of(&self.id, context)
    }

    fn find_earliest_deadline(&mut self) {
        self.earliest_deadline = self.members.values().map(|member| member.deadline()).min();
    }

    /// Returns the member, unless it is unknown or its instance id has been fenced.
    fn identify(&self, who: &MemberIdentity) -> Result<&Consumer, ResponseError> {
        if let Some(instance) = &who.instance
            && *self.instances.get(instance).ok_or(ResponseError::UnknownMemberId)? != who.id
        {
            return Err(ResponseError::FencedInstanceId);
        }
        self.members.get(&who.id).map(Box::as_ref).ok_or(ResponseError::UnknownMemberId)
    }

    /// Counts a request as a sign of life, and sets what the member has to do next.
    fn touch(&mut self, id: &str, awaited: Option<Awaited>, context: &ShardContext) {
        let session_timeout = self.timing(context).session_timeout;
        let Some(member) = self.members.get_mut(id) else { return };
        let now = context.now.moment;
        member.last_heartbeat = now;
        member.group_session_timeout = session_timeout;
        if member.awaited.map(|(before, _)| before) != awaited {
            member.awaited = awaited.map(|awaited| (awaited, now));
        }
        let deadline = member.deadline();
        self.earliest_deadline = Some(self.earliest_deadline.map_or(deadline, |earliest| earliest.min(deadline)));
    }

    /// Takes the member one step towards its target, and returns whether its partitions changed.
    fn reconcile(&mut self, id: &MemberId, owned: Option<&[PartitionId]>) -> bool {
        let member = &self.members[id];
        let holders = |partition| self.holders.get(&partition).map_or(0, |count| *count as usize);
        let Some(next) = member.reconcile(self.target_epoch, owned, holders) else { return false };
        let has_changed = next.assigned != member.current.assigned;
        self.change(ConsumerRecord::Current(id.clone(), Some(Arc::new(next))));
        has_changed
    }

    /// A member exists as long as its metadata record does, so that one goes first.
    fn remove_member(&mut self, id: &MemberId) {
        ConsumerRecord::member_tombstones(id).into_iter().for_each(|tombstone| self.change(tombstone));
    }

    fn change(&mut self, record: ConsumerRecord) {
        self.apply(&record);
        self.unwritten.push(record);
    }

    fn apply(&mut self, record: &ConsumerRecord) {
        match record {
            ConsumerRecord::Epoch(epoch) => self.epoch = epoch.unwrap_or_default(),
            ConsumerRecord::TargetEpoch(target) => (self.target_epoch, self.assigned_at) = target.unwrap_or_default(),
            ConsumerRecord::Member(id, metadata) => self.set_metadata(id, metadata.as_deref().cloned()),
            ConsumerRecord::Target(id, target) => self.set_target(id, target.clone().unwrap_or_default()),
            ConsumerRecord::Current(id, current) => self.set_current(id, current.clone().unwrap_or_default()),
        }
    }

    fn set_metadata(&mut self, id: &MemberId, metadata: Option<ConsumerMetadata>) {
        let old = self.members.get(id).map(|member| member.metadata.clone());
        if let Some(instance) = old.as_ref().and_then(|old| old.instance.as_ref())
            && self.instances.get(instance) == Some(id)
        {
            self.instances.remove(instance);
        }
        // The new subscription is counted before the old one is dropped, so that a pattern keeps its matches.
        if let Some(mut metadata) = metadata {
            self.add_subscriber(id, &mut metadata);
            self.members.entry(id.clone()).or_default().metadata = metadata;
        } else {
            self.set_target(id, Arc::default());
            self.set_current(id, Arc::default());
            self.members.remove(id);
        }
        if let Some(old) = old {
            self.remove_subscriber(id, &old);
        }
        if self.members.is_empty() {
            // A map keeps its last node when it is emptied.
            let unwritten = std::mem::take(&mut self.unwritten);
            let Self { epoch, target_epoch, assigned_at, .. } = *self;
            *self = Self { id: self.id.clone(), epoch, target_epoch, assigned_at, unwritten, ..Self::default() };
        }
    }

    fn add_subscriber(&mut self, id: &MemberId, metadata: &mut ConsumerMetadata) {
        let list = self.topic_lists.entry(metadata.topics.clone());
        metadata.topics = list.key().clone();
        let subscribers = list.or_default();
        if *subscribers == 0 {
            self.member_bytes += topic_list_bytes(&metadata.topics);
        }
        *subscribers += 1;
        self.instances.extend(metadata.instance.clone().map(|instance| (instance, id.clone())));
        metadata.pattern.iter().for_each(|pattern| self.patterns.add_subscriber(pattern));
        self.classic_members += usize::from(metadata.classic.is_some());
        self.member_bytes += consumer_bytes(id, metadata);
    }

    fn remove_subscriber(&mut self, id: &MemberId, metadata: &ConsumerMetadata) {
        if let Entry::Occupied(mut list) = self.topic_lists.entry(metadata.topics.clone()) {
            *list.get_mut() -= 1;
            if *list.get() == 0 {
                self.member_bytes -= topic_list_bytes(&list.remove_entry().0);
            }
        }
        metadata.pattern.iter().for_each(|pattern| self.patterns.remove_subscriber(pattern));
        self.classic_members -= usize::from(metadata.classic.is_some());
        self.member_bytes -= consumer_bytes(id, metadata);
    }

    fn set_target(&mut self, id: &MemberId, target: Arc<[PartitionId]>) {
        if let Some(member) = self.members.get_mut(id) {
            self.target_partitions = self.target_partitions + target.len() - member.target.len();
            member.target = target;
        }
    }

    fn set_current(&mut self, id: &MemberId, current: Arc<CurrentAssignment>) {
        let Some(member) = self.members.get_mut(id) else { return };
        let old = std::mem::replace(&mut member.current, current);
        if old.held().eq(member.current.held()) {
            return;
        }
        member.current.held().for_each(|partition| *self.holders.entry(partition).or_default() += 1);
        for partition in old.held() {
            let Entry::Occupied(mut holders) = self.holders.entry(partition) else { continue };
            *holders.get_mut() -= 1;
            if *holders.get() == 0 {
                holders.remove();
            }
        }
    }

    /// Returns whether the group may take this much more memory for its members.
    fn may_grow(&self, more: usize, budget: &Budget, context: &mut ShardContext) -> bool {
        more == 0 || budget.allows_members(self.bytes() + more, context)
    }
}

fn timing_of(group: &str, context: &ShardContext) -> GroupTiming {
    context.config.consumer.timing.resolve(context.image.group_settings.get(group))
}

fn why_overdue(id: &str, overdue: &Consumer, now: MonotonicTime) -> Reason {
    let member = truncate_255(id);
    let silence = now - overdue.last_heartbeat;
    let millis = overdue.metadata.rebalance_timeout.as_millis() as u64;
    match overdue.awaited.filter(|_| silence < overdue.session_timeout()) {
        Some((Awaited::Revocation, _)) => Reason::MemberDidNotRevoke { member, millis },
        Some((Awaited::Join, _)) => Reason::MemberDidNotRejoin { member, millis },
        Some((Awaited::Sync, _)) => Reason::MemberDidNotSync { member, millis },
        None if overdue.current.epoch == STATIC_LEAVE_EPOCH => {
            Reason::MemberDidNotReturn { member, millis: silence.as_millis() as u64 }
        }
        None => Reason::MemberSilent { member, millis: silence.as_millis() as u64 },
    }
}

/// Returns the memory of a member without its topics and partitions. It is at least a fixed amount, so that a member
/// can change in ordinary ways at the limit.
fn consumer_bytes(id: &str, metadata: &ConsumerMetadata) -> usize {
    const PREPAID_TEXTS: usize = 512;
    let ConsumerMetadata { instance, rack, client, pattern, classic, .. } = metadata;
    let own = BLOCK + size_of::<Consumer>() + BLOCK + size_of::<CurrentAssignment>() + 3 * BLOCK;
    let texts = [instance, rack, pattern].into_iter().flatten().chain([&client.id, &client.host, &client.principal]);
    let texts =
        texts.map(|it| text(it)).sum::<usize>() + classic.as_ref().map_or(0, |it| protocols_bytes(&it.protocols));
    entry::<MemberId, Box<Consumer>>() + entry::<Arc<str>, MemberId>() + text(id) + own + texts.max(PREPAID_TEXTS)
}

fn topic_list_bytes(topics: &[TopicName]) -> usize {
    entry::<Arc<[TopicName]>, usize>() + BLOCK + size_of_val(topics) + topics.iter().map(|it| text(it)).sum::<usize>()
}
