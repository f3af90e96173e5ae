//! The state machine of the groups in one partition of `__consumer_offsets`, for one leader epoch. It does no I/O.
//!
//! Requests, the time and the high watermark go in. Responses, batches to append, reports and the next deadline come
//! out. A group's offsets change only when their record is committed, so nobody reads an offset that could still be
//! lost. The members of a classic group live in memory, and are stored before any of them learns its assignment. A
//! [`consumer`] group stores every change.
//!
//! When the epoch ends the state is dropped, with every request that has not been answered.

mod changes;
mod consumer;
mod group;
mod join;
mod memory;
mod messages;
mod offsets;
mod rebalance;
mod record;
mod small_map;
#[cfg(test)]
mod tests;
mod transactions;
mod writes;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::protocol::Report;
use highwater_metadata::settings::{Settings, keys};
use highwater_metadata::{MetadataImage, MonotonicTime, Offset};
use highwater_wire::batch::{BatchBuilder, Marker, Producer, RecordRef};
use kafka_protocol::ResponseError;

pub use self::consumer::{
    Assignor, ClientIdentity, ConsumerDescription, ConsumerGroupConfig, ConsumerGroupDescription, ConsumerHeartbeat,
    ConsumerHeartbeatAnswer, JOIN_EPOCH, STATIC_LEAVE_EPOCH, check_pattern,
};
use self::consumer::{MATCHING_STEP_INTERVAL, MATCHING_STEP_WORK, StoredConsumerGroup, TopicChanges};
use self::group::Group;
pub use self::memory::MemoryUsage;
pub use self::messages::*;
pub use self::record::CONSUMER;
use self::record::Record;
use self::transactions::TransactionalProducers;
use self::writes::{Waiter, Write, Writes};
use crate::coordinator::{ConnectionId, LeadershipCheck, Now, ShardBatch};
use crate::replica::transactions::ProducerIdAndEpoch;

/// The parsers, for the fuzz targets.
#[doc(hidden)]
pub mod internal {
    pub use super::consumer::{ClassicSubscription, encode_assignment, parse_assignment};
    pub use super::record::{Record, subscribed_topics};
}

#[derive(Clone, Debug)]
pub struct GroupConfig {
    pub initial_rebalance_delay: Duration,
    pub session_timeouts: std::ops::RangeInclusive<Duration>,
    pub max_members: usize,
    pub max_metadata_bytes: usize,
    /// This limit is for all the shards of a broker together.
    pub memory: MemoryUsage,
    pub write_timeout: Duration,
    pub retention: Duration,
    pub retention_check_interval: Duration,
    pub consumer: ConsumerGroupConfig,
}

/// The groups in a log, while it is being read.
#[derive(Debug, Default)]
pub struct Loader {
    groups: BTreeMap<GroupId, Box<Group>>,
    consumer_groups: BTreeMap<GroupId, StoredConsumerGroup>,
    /// One copy of each name, which its offsets share.
    topics: BTreeSet<TopicName>,
    producers: TransactionalProducers,
}

#[derive(Debug)]
pub struct GroupMetadataManager {
    groups: BTreeMap<GroupId, Box<Group>>,
    /// When to check each group again. A timer may fire too early, because a heartbeat does not move it.
    timers: BTreeSet<(MonotonicTime, GroupId)>,
    /// The timers ask for no poll before this time. The groups that got no share of a step of matching stay due, and
    /// so come first in the next.
    timers_after: MonotonicTime,
    next_expiry: MonotonicTime,
    /// While an expiry pass is under way, this has the time of its next step and the last group that it has checked.
    expiry_cursor: Option<(MonotonicTime, GroupId)>,
    leadership: LeadershipCheck,
    context: ShardContext,
}

/// What every group works with.
#[derive(Debug)]
struct ShardContext {
    config: GroupConfig,
    now: Now,
    image: Arc<MetadataImage>,
    rng: fastrand::Rng,
    /// How much work is left for matching patterns until the end of the next poll.
    matching_work: usize,
    writes: Writes,
    producers: TransactionalProducers,
    replies: Vec<(RequestId, GroupResult)>,
    reports: Vec<Report>,
    /// The memory of this shard's groups, and of the groups in the broker's other shards.
    used: MemoryUsage,
    elsewhere: MemoryUsage,
    /// The settings that have rejected a request, each with the latest group that this happened to.
    limits_exceeded: BTreeMap<&'static str, GroupId>,
}

/// An expiry pass checks this many groups at a time, so that requests are served in between and its tombstones do not
/// crowd them out.
const EXPIRY_STEP_GROUPS: usize = 256;
const EXPIRY_STEP_INTERVAL: Duration = Duration::from_millis(20);
/// An expiry pass is repeated this soon if its tombstones could not be written.
const EXPIRY_RETRY: Duration = Duration::from_secs(10);

/// This is `Ok(None)` while the request is pending.
type Handled = Result<Option<GroupResponse>, ResponseError>;

impl GroupConfig {
    pub fn new(settings: &Settings) -> Self {
        Self {
            initial_rebalance_delay: settings.get(keys::GROUP_INITIAL_REBALANCE_DELAY_MS),
            session_timeouts: settings.get(keys::GROUP_MIN_SESSION_TIMEOUT_MS)
                ..=settings.get(keys::GROUP_MAX_SESSION_TIMEOUT_MS),
            max_members: settings.get(keys::GROUP_MAX_SIZE),
            max_metadata_bytes: settings.get(keys::OFFSET_METADATA_MAX_BYTES),
            memory: MemoryUsage::shares_of(settings.get(keys::GROUP_MEMORY_MAX_BYTES)),
            write_timeout: settings.get(keys::OFFSETS_COMMIT_TIMEOUT_MS),
            retention: settings.get(keys::OFFSETS_RETENTION_MINUTES),
            retention_check_interval: settings.get(keys::OFFSETS_RETENTION_CHECK_INTERVAL_MS),
            consumer: ConsumerGroupConfig::new(settings),
        }
    }
}

impl Loader {
    /// Applies the log's next record, and says whether it was in a known format.
    pub fn replay(&mut self, record: &RecordRef<'_>, transaction: Option<Producer>) -> bool {
        let Some((id, record)) = Record::decode(record) else { return false };
        let group = self.groups.entry(id.clone()).or_insert_with(|| Box::new(Group::new(id.clone())));
        match record {
            Record::Offset { topic, partition, committed } => {
                let topic = self.topics.get(&topic).cloned().unwrap_or(topic);
                self.topics.insert(topic.clone());
                let producer = transaction.map(ProducerIdAndEpoch::from);
                producer.inspect(|&producer| self.producers.add_group(producer, &group.id));
                group.apply_offset((topic, partition), committed, producer.map(|producer| producer.id));
            }
            Record::GroupMetadata(group_metadata) => group.restore(group_metadata.unwrap_or_default()),
            Record::Consumer(record) => {
                let stored = self.consumer_groups.entry(id.clone()).or_default();
                stored.replay(record);
                if stored.is_empty() {
                    self.consumer_groups.remove(&id);
                }
            }
        }
        if group.is_dead() {
            self.groups.remove(&id);
        }
        true
    }

    pub fn replay_marker(&mut self, marker: &Marker) {
        for id in self.producers.take_groups(marker) {
            if let Some(group) = self.groups.get_mut(&id) {
                group.end_transaction(marker);
                if group.is_dead() {
                    self.groups.remove(&id);
                }
            }
        }
    }

    /// Starts coordinating, with a fresh session for every member. All that was replayed must be committed by now.
    /// Connections that the broker accepts from now on have ids from `first_connection` up.
    pub fn finish(
        mut self,
        config: GroupConfig,
        image: Arc<MetadataImage>,
        seed: u64,
        first_connection: ConnectionId,
        now: Now,
    ) -> GroupMetadataManager {
        self.producers.take_over(first_connection, now.moment);
        let rng = fastrand::Rng::with_seed(seed);
        let context = ShardContext {
            config,
            now,
            image,
            rng,
            matching_work: MATCHING_STEP_WORK,
            writes: Writes::default(),
            producers: self.producers,
            replies: Vec::new(),
            reports: Vec::new(),
            used: MemoryUsage::default(),
            elsewhere: MemoryUsage::default(),
            limits_exceeded: BTreeMap::new(),
        };
        let mut manager = GroupMetadataManager {
            groups: self.groups,
            timers: BTreeSet::new(),
            timers_after: now.moment,
            next_expiry: now.moment,
            expiry_cursor: None,
            leadership: LeadershipCheck::default(),
            context,
        };
        for (id, stored) in self.consumer_groups {
            let group = manager.groups.entry(id.clone()).or_insert_with(|| Box::new(Group::new(id)));
            group.restore_consumer_group(stored, &mut manager.context);
        }
        manager.each_group(Group::resume);
        manager
    }
}

impl GroupMetadataManager {
    /// Handles a request. Its id gets exactly one reply, now or later.
    pub fn handle(&mut self, request_id: RequestId, id: &GroupId, request: GroupRequest, now: Now) {
        self.context.now = now;
        if let Err(error) = self.leadership.admit(now.moment) {
            return self.context.reply(request_id, Err(error));
        }
        // These are nearly all requests, and in a classic group they never bring a deadline forward.
        let keeps_deadlines =
            matches!(request, GroupRequest::Heartbeat { .. } | GroupRequest::Commit(_) | GroupRequest::Fetch { .. });
        let group = self.groups.entry(id.clone()).or_insert_with(|| Box::new(Group::new(id.clone())));
        if let Some(outcome) = group.handle(request_id, request, &mut self.context).transpose() {
            self.context.reply(request_id, outcome);
        }
        group.charge_offsets(&mut self.context);
        if !keeps_deadlines || group.consumer.is_some() || group.is_dead() {
            self.reschedule(id);
        }
    }

    pub fn list(&self) -> Vec<Listing> {
        self.groups.values().map(|group| group.listing()).collect()
    }

    /// Returns the committed offsets in the topics that exist, of as many subscriptions as there is `room` for.
    pub fn offsets(&self, mut room: SubscriptionCount) -> OffsetSample {
        let image = &self.context.image;
        let mut sample = OffsetSample::default();
        for group in self.groups.values() {
            let (room, left_out) = if !group.has_members() {
                (&mut room.without_members, &mut sample.left_out.without_members)
            } else {
                (&mut room.with_members, &mut sample.left_out.with_members)
            };
            let mut previous_topic = None;
            let mut is_taken = false;
            let offsets = group.current_offsets(image).filter(|(topic, ..)| image.topic_ids.contains_key(*topic));
            for (topic, partition, committed) in offsets {
                if previous_topic.replace(topic) != Some(topic) {
                    is_taken = *room > 0;
                    if is_taken {
                        *room -= 1;
                    } else {
                        *left_out += 1;
                    }
                }
                if is_taken {
                    let offset = committed.position.offset;
                    sample.offsets.push(GroupOffset {
                        group: group.id.clone(),
                        topic: topic.clone(),
                        partition,
                        offset,
                    });
                }
            }
        }
        sample
    }

    /// Applies new metadata. A deleted topic's offsets are hidden at once, and deleted by the next expiry pass.
    pub fn handle_metadata(&mut self, image: Arc<MetadataImage>) {
        if Arc::ptr_eq(&self.context.image, &image) {
            return;
        }
        let before = std::mem::replace(&mut self.context.image, image.clone());
        if before.deleted_topics != image.deleted_topics {
            self.next_expiry = self.context.now.moment;
        }
        if self.context.used.members == 0 {
            return;
        }
        let Some(changes) = TopicChanges::between(&before, &image) else { return };
        let now = self.context.now.moment;
        let concerned = self
            .groups
            .values_mut()
            .filter_map(|group| group.consumer.as_mut()?.handle_topic_changes(&changes, now).then(|| group.id.clone()));
        concerned.collect::<Vec<_>>().iter().for_each(|id| self.reschedule(id));
    }

    /// Says that another broker may have taken over without this one hearing of it. The coordinator then answers
    /// nothing until a new write of its own commits, which none can once its followers have another leader.
    pub fn require_leadership_check(&mut self, now: Now) {
        self.context.now = now;
        self.leadership.require(now.moment);
    }

    pub fn is_confirmed(&self) -> bool {
        self.leadership.is_confirmed()
    }

    pub fn usage(&self) -> MemoryUsage {
        MemoryUsage { writes: self.context.writes.appended_bytes(), ..self.context.used }
    }

    /// Says how much memory the broker's other coordinators take.
    pub fn set_usage_elsewhere(&mut self, usage: MemoryUsage) {
        self.context.elsewhere = usage;
    }

    /// Returns when [`poll`](Self::poll) next has something to do.
    pub fn poll_timeout(&self) -> Option<MonotonicTime> {
        let expiry = self.expiry_due();
        let own = if self.is_confirmed() {
            Some(self.timers.first().map_or(expiry, |(at, _)| expiry.min(self.timers_after.max(*at))))
        } else {
            self.leadership.poll_timeout()
        };
        own.into_iter().chain(self.context.writes.deadline()).min()
    }

    /// Does whatever is due.
    pub fn poll(&mut self, now: Now) {
        self.context.now = now;
        while let Some((id, waiter)) = self.context.writes.take_overdue(now.moment) {
            self.notify(&id, waiter, Err(ResponseError::CoordinatorNotAvailable));
        }
        if !self.is_confirmed() {
            return;
        }
        let due = self.timers.iter().take_while(|(at, _)| *at <= now.moment);
        for id in due.map(|(_, id)| id.clone()).collect::<Vec<_>>() {
            self.with_group(&id, Group::poll);
        }
        if std::mem::replace(&mut self.context.matching_work, MATCHING_STEP_WORK) == 0 {
            self.timers_after = now.moment + MATCHING_STEP_INTERVAL;
        }
        if self.expiry_due() <= now.moment {
            self.expire_some();
        }
    }

    /// Returns the next batch to append. The caller must then call [`handle_appended`](Self::handle_appended),
    /// [`handle_append_failed`](Self::handle_append_failed) or [`handle_append_rejected`](Self::handle_append_rejected).
    pub fn poll_batch(&mut self) -> Option<ShardBatch> {
        let now = self.context.now;
        if self.leadership.poll_write(now.moment) {
            // No group with the empty id ever has members, so this tombstone deletes nothing.
            let mut batch = BatchBuilder::new();
            Record::GroupMetadata(None).append_to(&mut batch, "", now.wall);
            return Some(ShardBatch { batch: batch.finish_valid(Producer::NONE), verification: None });
        }
        let crowded_out = self.context.writes.next().filter(|write| !self.context.has_room_for(write));
        let crowded_out = crowded_out.map(|write| write.group.clone());
        if let Some(group) = &crowded_out {
            self.context.note_limit_exceeded(keys::GROUP_MEMORY_MAX_BYTES.name(), group);
        }
        if crowded_out.is_some() || self.context.writes.is_backed_up() {
            self.handle_append_failed();
            return None;
        }
        self.context.writes.offer(now.wall)
    }

    /// Call this when the batch is in the log, which now ends at `end`.
    pub fn handle_appended(&mut self, end: Offset) {
        if !self.leadership.handle_appended(end) {
            self.context.writes.appended(end);
        }
    }

    /// Call this when the log has refused a transactional batch because of its producer. Other writes go on.
    pub fn handle_append_rejected(&mut self, error: ResponseError) {
        for write in self.context.writes.take_offered() {
            self.complete_write(write, Err(error));
        }
    }

    /// Call this when the log has not taken the batch. The later writes fail too, so that none takes effect ahead of an
    /// earlier one.
    pub fn handle_append_failed(&mut self) {
        self.leadership.handle_append_failed(self.context.now.moment);
        for write in self.context.writes.take_unsent() {
            if write.waiter.is_none() {
                self.next_expiry = self.next_expiry.min(self.context.now.moment + EXPIRY_RETRY);
            }
            self.complete_write(write, Err(ResponseError::CoordinatorNotAvailable));
        }
    }

    /// Call this when the high watermark has reached this offset, in this leader epoch.
    pub fn handle_high_watermark(&mut self, high_watermark: Offset, now: Now) {
        self.context.now = now;
        if self.leadership.handle_high_watermark(high_watermark) {
            // The members' heartbeats were not served meanwhile, so their sessions restart.
            self.each_group(Group::resume);
        }
        while let Some(write) = self.context.writes.take_committed(high_watermark) {
            self.complete_write(write, Ok(()));
        }
    }

    /// Call this when a marker is committed, after the writes before it and before those after it.
    pub fn handle_marker(&mut self, marker: &Marker) {
        for id in self.context.producers.take_groups(marker) {
            self.with_group(&id, |group, _| group.end_transaction(marker));
        }
    }

    pub fn take_replies(&mut self) -> Vec<(RequestId, GroupResult)> {
        std::mem::take(&mut self.context.replies)
    }

    pub fn take_reports(&mut self) -> Vec<Report> {
        std::mem::take(&mut self.context.reports)
    }

    /// Returns the settings that have rejected a request, each with the latest group that this happened to.
    pub fn take_limits_exceeded(&mut self) -> BTreeMap<&'static str, GroupId> {
        std::mem::take(&mut self.context.limits_exceeded)
    }

    fn expiry_due(&self) -> MonotonicTime {
        self.expiry_cursor.as_ref().map_or(self.next_expiry, |(due, _)| *due)
    }

    /// Begins an expiry pass, or runs the next step of the current one.
    fn expire_some(&mut self) {
        let now = self.context.now.moment;
        let from = self.expiry_cursor.take().map_or(Bound::Unbounded, |(_, last)| Bound::Excluded(last));
        if from == Bound::Unbounded {
            self.next_expiry = now + self.context.config.retention_check_interval;
            self.context.producers.expire(now);
        }
        let groups = self.groups.range((from, Bound::Unbounded)).take(EXPIRY_STEP_GROUPS);
        let ids: Vec<_> = groups.map(|(id, _)| id.clone()).collect();
        ids.iter().for_each(|id| self.with_group(id, Group::expire_offsets));
        self.expiry_cursor = ids.get(EXPIRY_STEP_GROUPS - 1).map(|last| (now + EXPIRY_STEP_INTERVAL, last.clone()));
    }

    fn complete_write(&mut self, write: Write, result: Result<(), ResponseError>) {
        let group = self.groups.get_mut(&write.group).expect("a group outlives its writes");
        if write.is_change {
            group.complete_change(write.records, result.is_ok(), &mut self.context);
            return self.reschedule(&write.group);
        }
        let ends_group = write.records.contains(&Record::GroupMetadata(None));
        group.offset_bytes -= write.reserved;
        let producer = write.transaction.map(|transaction| transaction.producer).filter(|_| result.is_ok());
        producer.inspect(|&producer| self.context.producers.add_group(producer, &group.id));
        group.complete_write(write.records, producer.map(|producer| producer.id), result.is_ok());
        group.charge_offsets(&mut self.context);
        let is_dead = group.is_dead();
        self.notify(&write.group, write.waiter, result);
        if is_dead || ends_group {
            self.reschedule(&write.group);
        }
    }

    fn notify(&mut self, id: &GroupId, waiter: Option<Waiter>, result: Result<(), ResponseError>) {
        match waiter {
            None => {}
            // This has timed out. Its commit or refusal is handled with its records.
            Some(Waiter::Change) => self.with_group(id, Group::stall),
            Some(Waiter::Client(request_id, answer)) => self.context.reply(request_id, result.map(|()| answer)),
            Some(Waiter::Assignments { generation }) => {
                self.with_group(id, |group, context| group.on_assignments_stored(generation, result, context));
            }
            Some(Waiter::StaticReplacement(request_id, joined)) => {
                self.with_group(id, |group, context| group.on_replacement_stored(request_id, *joined, result, context));
            }
        }
    }

    fn with_group(&mut self, id: &GroupId, act: impl FnOnce(&mut Group, &mut ShardContext)) {
        if let Some(group) = self.groups.get_mut(id) {
            act(group, &mut self.context);
            self.reschedule(id);
        }
    }

    fn each_group(&mut self, act: fn(&mut Group, &mut ShardContext)) {
        for id in self.groups.keys().cloned().collect::<Vec<_>>() {
            self.with_group(&id, act);
        }
    }

    /// Sets the group's timer, updates its memory usage, and removes the group if it is dead.
    fn reschedule(&mut self, id: &GroupId) {
        let Some(group) = self.groups.get_mut(id) else { return };
        let deadline = group.deadline();
        if let Some(old) = std::mem::replace(&mut group.timer, deadline) {
            self.timers.remove(&(old, id.clone()));
        }
        self.timers.extend(deadline.map(|at| (at, group.id.clone())));
        group.charge_offsets(&mut self.context);
        group.charge_members(&mut self.context);
        if group.is_dead() {
            self.groups.remove(id);
        }
    }
}

impl ShardContext {
    fn reply(&mut self, request_id: RequestId, outcome: GroupResult) {
        self.replies.push((request_id, outcome));
    }

    fn note_limit_exceeded(&mut self, setting: &'static str, group: &GroupId) {
        self.limits_exceeded.insert(setting, group.clone());
    }
}
