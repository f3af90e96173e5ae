//! The coordinator of the groups in one partition of `__consumer_offsets`, for one leader epoch. It does no I/O.
//!
//! Requests, the time and the log's progress go in; replies, batches to append, reports and the next deadline come
//! out. A group's offsets change only when their record is committed, so nobody reads one that could still be lost.
//! Its members live in memory, and are stored before any of them learns its assignment.
//!
//! When the epoch ends the coordinator is dropped, with every request that it has not answered.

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
mod writes;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use highwater_metadata::protocol::Report;
use highwater_metadata::settings::{Settings, keys};
use highwater_metadata::{Image, Moment, Offset};
use highwater_wire::batch::{BatchBuilder, Codec, Producer, RecordRef};
use kafka_protocol::ResponseError;

use self::group::Group;
pub use self::memory::Usage;
pub use self::messages::*;
use self::record::Record;
pub use self::record::{CONSUMER, Reader};
use self::writes::{Waiter, Write, Writes};
use crate::coordinator::Now;

#[derive(Clone, Debug)]
pub struct Config {
    pub initial_rebalance_delay: Duration,
    pub session_timeouts: std::ops::RangeInclusive<Duration>,
    pub max_members: usize,
    pub max_metadata_bytes: usize,
    /// For all the coordinators of a broker together.
    pub memory: Usage,
    pub write_timeout: Duration,
    pub retention: Duration,
    pub retention_check_interval: Duration,
}

/// The groups in a log, while it is being read.
#[derive(Debug, Default)]
pub struct Loader {
    groups: BTreeMap<GroupId, Box<Group>>,
    /// One copy of each name, which its offsets share.
    topics: BTreeSet<TopicName>,
}

#[derive(Debug)]
pub struct Coordinator {
    groups: BTreeMap<GroupId, Box<Group>>,
    /// When to look at each group again. It may be too early, since a heartbeat does not move it.
    alarms: BTreeSet<(Moment, GroupId)>,
    next_sweep: Moment,
    /// While a sweep is under way, the time of its next step and the last group that it has looked at.
    sweeping: Option<(Moment, GroupId)>,
    leadership: Leadership,
    /// When it last ceased to be sure.
    doubt_began: Moment,
    context: Context,
}

/// What every group works with.
#[derive(Debug)]
struct Context {
    config: Config,
    now: Now,
    image: Arc<Image>,
    rng: fastrand::Rng,
    writes: Writes,
    replies: Vec<(Ticket, Outcome)>,
    reports: Vec<Report>,
    /// The memory of this coordinator's groups, and of the broker's others.
    used: Usage,
    elsewhere: Usage,
    /// The settings that have refused something, each with the latest group that it happened to.
    limits_met: BTreeMap<&'static str, GroupId>,
}

/// Whether the coordinator may assume that no other broker has taken over.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Leadership {
    Sure,
    /// It will append a record at this time.
    InDoubt {
        retry: Moment,
    },
    /// The shell holds a batch with that record.
    Offered,
    /// It is sure again when the high watermark reaches the end of that batch.
    Confirming {
        end: Offset,
    },
}

/// How soon a record that is to confirm the leadership is offered again, if the log refused it.
const CONFIRMATION_RETRY: Duration = Duration::from_millis(500);

/// For so long, a coordinator in doubt has clients wait. It is less than any session that a successor would restart.
const LONGEST_DOUBT: Duration = Duration::from_secs(3);

/// A sweep looks at so many groups at a time, so that requests go between and its tombstones do not crowd them out.
const SWEEP_STEP_GROUPS: usize = 256;
const SWEEP_STEP_INTERVAL: Duration = Duration::from_millis(20);
/// How soon a sweep is repeated if its tombstones were refused.
const SWEEP_RETRY: Duration = Duration::from_secs(10);

/// `None` while the request waits for something.
type Handled = Result<Option<Answer>, ResponseError>;

impl Config {
    pub fn new(settings: &Settings) -> Self {
        Self {
            initial_rebalance_delay: settings.get(keys::GROUP_INITIAL_REBALANCE_DELAY_MS),
            session_timeouts: settings.get(keys::GROUP_MIN_SESSION_TIMEOUT_MS)
                ..=settings.get(keys::GROUP_MAX_SESSION_TIMEOUT_MS),
            max_members: settings.get(keys::GROUP_MAX_SIZE),
            max_metadata_bytes: settings.get(keys::OFFSET_METADATA_MAX_BYTES),
            memory: Usage::shares_of(settings.get(keys::GROUP_MEMORY_MAX_BYTES)),
            write_timeout: settings.get(keys::OFFSETS_COMMIT_TIMEOUT_MS),
            retention: settings.get(keys::OFFSETS_RETENTION_MINUTES),
            retention_check_interval: settings.get(keys::OFFSETS_RETENTION_CHECK_INTERVAL_MS),
        }
    }
}

impl Loader {
    /// Applies the log's next record, and says whether it was in a known format.
    pub fn replay(&mut self, record: &RecordRef<'_>) -> bool {
        let Some((id, record)) = Record::decode(record) else { return false };
        let group = self.groups.entry(id.clone()).or_insert_with(|| Box::new(Group::new(id.clone())));
        match record {
            Record::Offset { topic, partition, committed } => {
                let topic = self.topics.get(&topic).cloned().unwrap_or(topic);
                self.topics.insert(topic.clone());
                group.set_offset(topic, partition, committed);
            }
            Record::Roster(roster) => group.restore(roster.unwrap_or_default()),
        }
        if group.is_vacant() {
            self.groups.remove(&id);
        }
        true
    }

    /// Starts coordinating, with a fresh session for every member. All that was replayed must be committed by now.
    pub fn finish(self, config: Config, image: Arc<Image>, seed: u64, now: Now) -> Coordinator {
        let rng = fastrand::Rng::with_seed(seed);
        let (writes, replies, reports, used, elsewhere, limits_met) = Default::default();
        let context = Context { config, now, image, rng, writes, replies, reports, used, elsewhere, limits_met };
        let mut coordinator = Coordinator {
            groups: self.groups,
            alarms: BTreeSet::new(),
            next_sweep: now.moment,
            sweeping: None,
            leadership: Leadership::Sure,
            doubt_began: now.moment,
            context,
        };
        coordinator.each_group(Group::resume);
        coordinator
    }
}

impl Coordinator {
    /// Takes a request. Its ticket gets exactly one reply, now or later.
    pub fn handle(&mut self, ticket: Ticket, id: &GroupId, request: Request, now: Now) {
        self.context.now = now;
        if !self.is_sure() {
            let is_brief = now.moment < self.doubt_began + LONGEST_DOUBT;
            let error = if is_brief { ResponseError::CoordinatorLoadInProgress } else { ResponseError::NotCoordinator };
            return self.context.reply(ticket, Err(error));
        }
        // These are nearly all requests, and they never bring a deadline forward.
        let keeps_deadlines = matches!(request, Request::Heartbeat { .. } | Request::Commit(_) | Request::Fetch { .. });
        let group = self.groups.entry(id.clone()).or_insert_with(|| Box::new(Group::new(id.clone())));
        if let Some(outcome) = group.handle(ticket, request, &mut self.context).transpose() {
            self.context.reply(ticket, outcome);
        }
        group.charge_offsets(&mut self.context);
        if !keeps_deadlines || group.is_vacant() {
            self.tidy(id);
        }
    }

    pub fn list(&self) -> Vec<Listing> {
        self.groups.values().map(|group| group.listing()).collect()
    }

    /// The committed offsets in the topics that exist, of as many subscriptions as there is `room` for.
    pub fn offsets(&self, mut room: SubscriptionCount) -> OffsetSample {
        let image = &self.context.image;
        let mut sample = OffsetSample::default();
        for group in self.groups.values() {
            let (room, left_out) = if group.members.is_empty() {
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

    /// Follows the cluster's topics. A deleted topic's offsets are hidden at once, and deleted by a sweep.
    pub fn set_image(&mut self, image: Arc<Image>) {
        // Most images change no topic's name, and are told apart by a pointer.
        let before = &self.context.image;
        if !Arc::ptr_eq(&before.topic_ids, &image.topic_ids) && before.deleted_topics != image.deleted_topics {
            self.next_sweep = self.context.now.moment;
        }
        self.context.image = image;
    }

    /// Says that another broker may have taken over without this one hearing of it. The coordinator then answers nothing
    /// until a new write of its own commits, which none can once its followers have another leader.
    pub fn doubt(&mut self, now: Now) {
        self.context.now = now;
        if self.is_sure() {
            self.doubt_began = now.moment;
        }
        self.leadership = Leadership::InDoubt { retry: now.moment };
    }

    pub fn is_sure(&self) -> bool {
        self.leadership == Leadership::Sure
    }

    pub fn usage(&self) -> Usage {
        Usage { writes: self.context.writes.appended_bytes(), ..self.context.used }
    }

    /// Says how much memory the broker's other coordinators take.
    pub fn set_usage_elsewhere(&mut self, usage: Usage) {
        self.context.elsewhere = usage;
    }

    /// When [`poll`](Self::poll) next has something to do.
    pub fn deadline(&self) -> Option<Moment> {
        let sweep = self.sweep_due();
        let own = match self.leadership {
            Leadership::Sure => Some(self.alarms.first().map_or(sweep, |(at, _)| sweep.min(*at))),
            Leadership::InDoubt { retry } => Some(retry),
            Leadership::Offered | Leadership::Confirming { .. } => None,
        };
        own.into_iter().chain(self.context.writes.deadline()).min()
    }

    /// Does whatever is due.
    pub fn poll(&mut self, now: Now) {
        self.context.now = now;
        while let Some((id, waiter)) = self.context.writes.take_overdue(now.moment) {
            self.notify(&id, waiter, Err(ResponseError::CoordinatorNotAvailable));
        }
        if !self.is_sure() {
            return;
        }
        let due = self.alarms.iter().take_while(|(at, _)| *at <= now.moment);
        for id in due.map(|(_, id)| id.clone()).collect::<Vec<_>>() {
            self.with_group(&id, Group::poll);
        }
        if self.sweep_due() <= now.moment {
            self.sweep_some();
        }
    }

    /// The next batch to append. The caller then says [`appended`](Self::appended) or [`refused`](Self::refused).
    pub fn poll_batch(&mut self) -> Option<BytesMut> {
        let now = self.context.now;
        if matches!(self.leadership, Leadership::InDoubt { retry } if retry <= now.moment) {
            self.leadership = Leadership::Offered;
            // No group with the empty id ever has members, so this tombstone deletes nothing.
            let mut batch = BatchBuilder::new();
            Record::Roster(None).append_to(&mut batch, "", now.wall);
            return Some(batch.finish(Codec::None, Producer::NONE));
        }
        let crowded_out = self.context.writes.next().filter(|write| !self.context.has_room_for(write));
        let crowded_out = crowded_out.map(|write| write.group.clone());
        if let Some(group) = &crowded_out {
            self.context.refuse_for(keys::GROUP_MEMORY_MAX_BYTES.name(), group);
        }
        if crowded_out.is_some() || self.context.writes.is_backed_up() {
            self.refused();
            return None;
        }
        self.context.writes.offer(now.wall)
    }

    /// The batch is in the log, which now ends at `end`.
    pub fn appended(&mut self, end: Offset) {
        match self.leadership {
            Leadership::Offered => self.leadership = Leadership::Confirming { end },
            _ => self.context.writes.appended(end),
        }
    }

    /// The batch is not in the log. The writes behind it fail too, so that none takes effect ahead of an earlier one.
    pub fn refused(&mut self) {
        if self.leadership == Leadership::Offered {
            self.leadership = Leadership::InDoubt { retry: self.context.now.moment + CONFIRMATION_RETRY };
        }
        for write in self.context.writes.take_unsent() {
            if write.waiter.is_none() {
                self.next_sweep = self.next_sweep.min(self.context.now.moment + SWEEP_RETRY);
            }
            self.settle(write, Err(ResponseError::CoordinatorNotAvailable));
        }
    }

    /// The high watermark has reached this offset, in this leader epoch.
    pub fn committed(&mut self, high_watermark: Offset, now: Now) {
        self.context.now = now;
        if matches!(self.leadership, Leadership::Confirming { end } if end <= high_watermark) {
            self.leadership = Leadership::Sure;
            // The members could not be heard meanwhile.
            self.each_group(Group::resume);
        }
        while let Some(write) = self.context.writes.take_committed(high_watermark) {
            self.settle(write, Ok(()));
        }
    }

    pub fn take_replies(&mut self) -> Vec<(Ticket, Outcome)> {
        std::mem::take(&mut self.context.replies)
    }

    pub fn take_reports(&mut self) -> Vec<Report> {
        std::mem::take(&mut self.context.reports)
    }

    /// The names of the settings that have refused something, each with the latest group that it happened to.
    pub fn take_limits_met(&mut self) -> BTreeMap<&'static str, GroupId> {
        std::mem::take(&mut self.context.limits_met)
    }

    fn sweep_due(&self) -> Moment {
        self.sweeping.as_ref().map_or(self.next_sweep, |(due, _)| *due)
    }

    /// Begins a sweep, or takes the one under way a step further.
    fn sweep_some(&mut self) {
        let now = self.context.now.moment;
        let from = self.sweeping.take().map_or(Bound::Unbounded, |(_, last)| Bound::Excluded(last));
        if from == Bound::Unbounded {
            self.next_sweep = now + self.context.config.retention_check_interval;
        }
        let groups = self.groups.range((from, Bound::Unbounded)).take(SWEEP_STEP_GROUPS);
        let ids: Vec<_> = groups.map(|(id, _)| id.clone()).collect();
        ids.iter().for_each(|id| self.with_group(id, Group::sweep));
        self.sweeping = ids.get(SWEEP_STEP_GROUPS - 1).map(|last| (now + SWEEP_STEP_INTERVAL, last.clone()));
    }

    fn settle(&mut self, write: Write, result: Result<(), ResponseError>) {
        let group = self.groups.get_mut(&write.group).expect("a group outlives its writes");
        let ends_group = write.records.contains(&Record::Roster(None));
        group.offset_bytes -= write.reserved;
        group.settle(write.records, result.is_ok());
        group.charge_offsets(&mut self.context);
        let vacant = group.is_vacant();
        self.notify(&write.group, write.waiter, result);
        if vacant || ends_group {
            self.tidy(&write.group);
        }
    }

    fn notify(&mut self, id: &GroupId, waiter: Option<Waiter>, result: Result<(), ResponseError>) {
        match waiter {
            None => {}
            Some(Waiter::Client(ticket, answer)) => self.context.reply(ticket, result.map(|()| answer)),
            Some(Waiter::Assignments { generation }) => {
                self.with_group(id, |group, context| group.assignments_stored(generation, result, context));
            }
            Some(Waiter::Successor(ticket, joined)) => {
                self.with_group(id, |group, context| group.successor_stored(ticket, *joined, result, context));
            }
        }
    }

    fn with_group(&mut self, id: &GroupId, act: impl FnOnce(&mut Group, &mut Context)) {
        if let Some(group) = self.groups.get_mut(id) {
            act(group, &mut self.context);
            self.tidy(id);
        }
    }

    fn each_group(&mut self, act: fn(&mut Group, &mut Context)) {
        for id in self.groups.keys().cloned().collect::<Vec<_>>() {
            self.with_group(&id, act);
        }
    }

    /// Sets the group's alarm, counts its memory, and forgets a group of which nothing is left.
    fn tidy(&mut self, id: &GroupId) {
        let Some(group) = self.groups.get_mut(id) else { return };
        let deadline = group.deadline();
        if let Some(old) = std::mem::replace(&mut group.alarm, deadline) {
            self.alarms.remove(&(old, id.clone()));
        }
        self.alarms.extend(deadline.map(|at| (at, group.id.clone())));
        group.charge_offsets(&mut self.context);
        group.charge_members(&mut self.context);
        if group.is_vacant() {
            self.groups.remove(id);
        }
    }
}

impl Context {
    fn reply(&mut self, ticket: Ticket, outcome: Outcome) {
        self.replies.push((ticket, outcome));
    }

    fn refuse_for(&mut self, setting: &'static str, group: &GroupId) {
        self.limits_met.insert(setting, group.clone());
    }
}
