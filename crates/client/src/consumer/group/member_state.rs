//! The rules of a member under `group.protocol=consumer` (KIP-848). This module uses no I/O and no clock.
//!
//! The coordinator gives a partition to another member as soon as a heartbeat no longer claims it. So every heartbeat
//! claims each partition that the caller has, and also each that it may still get from the last known assignment. A
//! member that cannot tell whether it is still in the group gives up everything.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use kafka_protocol::messages::{ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse, GroupId};
use kafka_protocol::protocol::StrBytes;
use tokio::time::Instant;
use uuid::Uuid;

use crate::config::wire_milliseconds;
use crate::consumer::listener::RebalanceEvent;
use crate::consumer::subscription::Subscribed;
use crate::coordinator::Membership;
use crate::error::{Error, ErrorCode};
use crate::partition::{TopicPartition, topic_name};

const JOIN_EPOCH: i32 = 0;
const LEAVE_EPOCH: i32 = -1;
/// With this epoch, a static member's partitions are reserved for its successor.
const STATIC_LEAVE_EPOCH: i32 = -2;
/// The protocol does not tell a member its session timeout. This is the default of `group.consumer.session.timeout.ms`,
/// and also the least that a broker allows by default.
const ASSUMED_SESSION_TIMEOUT: Duration = Duration::from_secs(45);
/// A session is taken to last for at least this many heartbeat intervals.
const INTERVALS_PER_SESSION: u32 = 3;
const MIN_HEARTBEAT_INTERVAL: Duration = Duration::from_millis(10);

/// A topic's id, and the index of a partition. A topic that is created again has another id.
type PartitionId = (Uuid, i32);

pub(super) struct MemberConfig {
    pub group: GroupId,
    pub instance_id: Option<String>,
    pub rack: Option<String>,
    pub assignor: Option<String>,
    pub rebalance_timeout: Duration,
    pub retry_backoff: Duration,
}

pub(super) struct MemberState {
    config: MemberConfig,
    id: String,
    epoch: i32,
    subscribed: Subscribed,
    /// Whether the next heartbeat has every field. The answer to such a heartbeat always has the assignment.
    must_send_all: bool,
    /// Whether the coordinator may have registered this member's id.
    may_be_registered: bool,
    /// The send time of the heartbeat that is in flight.
    in_flight: Option<Instant>,
    /// The coordinator's last assignment.
    assigned: BTreeSet<PartitionId>,
    /// The partitions that were handed to the caller, until it has finished giving them up.
    owned: BTreeMap<PartitionId, TopicPartition>,
    /// Those of `owned` that the caller is giving up.
    revoking: Vec<PartitionId>,
    /// Whether the caller has yet to hear that the assignment has changed.
    must_announce: bool,
    interval: Duration,
    /// The send time of the last heartbeat that the coordinator accepted.
    last_contact: Instant,
    /// The send time of the first heartbeat after that one. It may have started a revocation, whose answer was lost.
    unanswered_since: Option<Instant>,
    /// The earliest time at which the revocation that the coordinator waits for can have started.
    revoking_since: Option<Instant>,
    next_heartbeat: Instant,
}

/// Why a membership has ended. The member's partitions are then lost.
#[derive(Debug)]
pub(super) enum MembershipLost {
    /// The coordinator has removed the member, or refuses its epoch. It may join again at once.
    Fenced,
    /// The coordinator has been out of reach, or has waited for a revocation, for so long that it may have removed the member.
    SessionExpired,
    NotPolled,
    /// The member's own earlier registration may hold its instance id, so it must leave before it joins again.
    MustRelease,
    /// Another consumer has taken the instance id.
    Replaced(Error),
    /// The caller must hear of this error.
    Refused(Error),
}

impl MemberState {
    pub fn new(config: MemberConfig, id: String, subscribed: Subscribed, now: Instant) -> Self {
        Self {
            config,
            id,
            epoch: JOIN_EPOCH,
            subscribed,
            must_send_all: true,
            may_be_registered: false,
            in_flight: None,
            assigned: BTreeSet::new(),
            owned: BTreeMap::new(),
            revoking: Vec::new(),
            must_announce: false,
            interval: Duration::ZERO,
            last_contact: now,
            unanswered_since: None,
            revoking_since: None,
            next_heartbeat: now,
        }
    }

    pub fn subscribed(&self) -> &Subscribed {
        &self.subscribed
    }

    /// Returns what a commit must carry.
    pub fn membership(&self) -> Membership {
        if self.epoch == JOIN_EPOCH {
            return Membership::NONE;
        }
        let instance_id = self.config.instance_id.clone();
        Membership { member_id: self.id.clone(), generation: self.epoch, instance_id, has_member_epoch: true }
    }

    /// Returns the time after which the coordinator may have given the partitions to others.
    ///
    /// It removes a member that is silent for a session, or that has not confirmed a revocation within its rebalance
    /// timeout. A revocation starts only when the coordinator handles one of the member's heartbeats.
    pub fn session_end(&self) -> Option<Instant> {
        let session = ASSUMED_SESSION_TIMEOUT.max(self.interval * INTERVALS_PER_SESSION);
        let silent_until = self.last_contact + session;
        let revoke_by =
            self.revoking_since.or(self.unanswered_since).map(|since| since + self.config.rebalance_timeout);
        (self.epoch != JOIN_EPOCH).then(|| revoke_by.map_or(silent_until, |revoke_by| revoke_by.min(silent_until)))
    }

    /// Returns whether the assignment has partitions that the caller has not been given.
    pub fn has_partitions_to_assign(&self) -> bool {
        self.assigned.iter().any(|partition| !self.owned.contains_key(partition))
    }

    /// Takes the caller's subscription. Returns whether it has changed.
    pub fn handle_subscription(&mut self, subscribed: &Subscribed, now: Instant) -> bool {
        let has_changed = self.subscribed != *subscribed;
        if has_changed {
            self.subscribed = subscribed.clone();
            self.must_send_all = true;
            self.next_heartbeat = now;
        }
        has_changed
    }

    /// Returns the time of the next heartbeat.
    pub fn poll_timeout(&self) -> Instant {
        self.next_heartbeat
    }

    /// Returns a heartbeat, if one is due. Its outcome must go to [`Self::handle_response`] before any other call, unless
    /// the membership ends.
    pub fn poll_heartbeat(&mut self, now: Instant) -> Option<ConsumerGroupHeartbeatRequest> {
        if now < self.next_heartbeat {
            return None;
        }
        self.in_flight = Some(now);
        self.unanswered_since.get_or_insert(now);
        let mut claimed = BTreeMap::<Uuid, Vec<i32>>::new();
        self.claimed().into_iter().for_each(|(topic, index)| claimed.entry(topic).or_default().push(index));
        let claimed = (claimed.into_iter())
            .map(|(topic, indexes)| TopicPartitions::default().with_topic_id(topic).with_partitions(indexes));
        // The claim goes with every heartbeat. After a lost answer, the coordinator may wait for the revocation of a
        // partition that this member never heard of.
        let request = self.request(self.epoch).with_topic_partitions(Some(claimed.collect()));
        if !self.must_send_all {
            return Some(request);
        }
        // An empty pattern removes an earlier one. librdkafka's mock cluster also aborts on names without a pattern.
        let pattern = match &self.subscribed {
            Subscribed::Pattern(pattern) => pattern.to_string(),
            Subscribed::Topics(_) => String::new(),
        };
        Some(
            request
                .with_rack_id(self.config.rack.clone().map(StrBytes::from))
                .with_rebalance_timeout_ms(wire_milliseconds(self.config.rebalance_timeout))
                .with_subscribed_topic_names(Some(self.subscribed.names().iter().map(|it| topic_name(it)).collect()))
                .with_subscribed_topic_regex(Some(pattern.into()))
                .with_server_assignor(self.config.assignor.clone().map(StrBytes::from)),
        )
    }

    /// Takes the outcome of the heartbeat in flight. A response's error code comes as an error.
    pub fn handle_response(
        &mut self,
        response: Result<ConsumerGroupHeartbeatResponse, Error>,
        now: Instant,
    ) -> Result<(), MembershipLost> {
        let sent = self.in_flight.take().expect("a heartbeat is in flight");
        let response = match response {
            Ok(response) if response.member_epoch > JOIN_EPOCH => response,
            Ok(response) => {
                let problem = format_args!("the coordinator gave the member epoch {}", response.member_epoch);
                return Err(MembershipLost::Refused(Error::protocol(problem)));
            }
            Err(error) => return self.handle_error(error, now),
        };
        // The id in the answer is the one that counts, should a coordinator choose its own.
        if let Some(id) = response.member_id.filter(|id| !id.is_empty()) {
            self.id = id.to_string();
        }
        self.must_announce |= self.epoch == JOIN_EPOCH;
        self.epoch = response.member_epoch;
        self.must_send_all = false;
        self.may_be_registered = true;
        self.interval = Duration::from_millis(response.heartbeat_interval_ms.max(0) as u64).max(MIN_HEARTBEAT_INTERVAL);
        self.last_contact = sent;
        self.next_heartbeat = sent + self.interval;
        let claimed = self.claimed();
        // A heartbeat that confirms one revocation may start the next, which has the whole timeout again.
        let unconfirmed_since = self.revoking_since.filter(|_| !claimed.is_subset(&self.assigned));
        if let Some(assignment) = response.assignment {
            let topics = assignment.topic_partitions.iter();
            let assigned: BTreeSet<_> =
                topics.flat_map(|topic| topic.partitions.iter().map(|index| (topic.topic_id, *index))).collect();
            // A partition that the caller never had needs no revocation, and its next owner is waiting.
            if self.assigned.difference(&assigned).any(|partition| !self.owned.contains_key(partition)) {
                self.next_heartbeat = now;
            }
            self.must_announce |= assigned != self.assigned;
            self.assigned = assigned;
        }
        let since = unconfirmed_since.or(self.unanswered_since.take());
        self.revoking_since = since.filter(|_| !claimed.is_subset(&self.assigned));
        Ok(())
    }

    /// Returns the next change for the caller. Call this only when it has handled the last one.
    ///
    /// Revocations come first. A partition waits for as long as `name_of` does not know its topic.
    pub fn poll_event(&mut self, name_of: impl Fn(Uuid) -> Option<Arc<str>>, now: Instant) -> Option<RebalanceEvent> {
        for partition in std::mem::take(&mut self.revoking) {
            self.owned.remove(&partition);
            self.next_heartbeat = now;
        }
        self.revoking = self.owned.keys().filter(|partition| !self.assigned.contains(partition)).copied().collect();
        if !self.revoking.is_empty() {
            let mut revoked: Vec<_> = self.revoking.iter().map(|partition| self.owned[partition].clone()).collect();
            revoked.sort_unstable();
            return Some(RebalanceEvent::Revoked(revoked));
        }
        let mut names = BTreeMap::new();
        let mut added = BTreeMap::new();
        for &(topic, index) in &self.assigned {
            if !self.owned.contains_key(&(topic, index))
                && let Some(name) = names.entry(topic).or_insert_with(|| name_of(topic))
            {
                let partition = TopicPartition::new(name.clone(), index);
                self.owned.insert((topic, index), partition.clone());
                added.insert(partition, Some(topic));
            }
        }
        // An empty event says that the rebalance is over, so it must not come while partitions wait for a name.
        if added.is_empty() && (!self.must_announce || self.has_partitions_to_assign()) {
            return None;
        }
        self.must_announce = false;
        Some(RebalanceEvent::Assigned(added))
    }

    /// Forgets the epoch and the partitions, which the caller has lost. The next heartbeat joins again, with the same id.
    pub fn handle_loss(&mut self, now: Instant) {
        self.may_be_registered |= self.in_flight.take().is_some();
        self.epoch = JOIN_EPOCH;
        self.must_send_all = true;
        self.must_announce = false;
        self.assigned.clear();
        self.owned.clear();
        self.revoking.clear();
        self.unanswered_since = None;
        self.revoking_since = None;
        self.next_heartbeat = now;
    }

    /// Ends the membership. Returns the heartbeat that says so, unless the coordinator cannot know this member.
    pub fn leave(&mut self, now: Instant) -> Option<ConsumerGroupHeartbeatRequest> {
        self.handle_loss(now);
        let epoch = if self.config.instance_id.is_some() { STATIC_LEAVE_EPOCH } else { LEAVE_EPOCH };
        std::mem::take(&mut self.may_be_registered).then(|| self.request(epoch))
    }

    fn handle_error(&mut self, error: Error, now: Instant) -> Result<(), MembershipLost> {
        self.must_send_all = true;
        match error.code() {
            // A group that has lost its last such member may be gone, or be a classic group again.
            Some(ErrorCode::FENCED_MEMBER_EPOCH | ErrorCode::UNKNOWN_MEMBER_ID | ErrorCode::GROUP_ID_NOT_FOUND)
                if self.epoch != JOIN_EPOCH =>
            {
                Err(MembershipLost::Fenced)
            }
            Some(ErrorCode::UNRELEASED_INSTANCE_ID) if self.may_be_registered => Err(MembershipLost::MustRelease),
            Some(ErrorCode::FENCED_INSTANCE_ID) => {
                self.may_be_registered = false;
                Err(MembershipLost::Replaced(error))
            }
            _ if error.is_retriable() => {
                self.may_be_registered = true;
                self.next_heartbeat = now + self.config.retry_backoff;
                if self.session_end().is_some_and(|end| now >= end) {
                    return Err(MembershipLost::SessionExpired);
                }
                Ok(())
            }
            _ => Err(MembershipLost::Refused(error)),
        }
    }

    fn claimed(&self) -> BTreeSet<PartitionId> {
        self.assigned.iter().chain(self.owned.keys()).copied().collect()
    }

    fn request(&self, epoch: i32) -> ConsumerGroupHeartbeatRequest {
        ConsumerGroupHeartbeatRequest::default()
            .with_group_id(self.config.group.clone())
            .with_member_id(self.id.clone().into())
            .with_member_epoch(epoch)
            .with_instance_id(self.config.instance_id.clone().map(StrBytes::from))
    }
}

#[cfg(test)]
mod tests;
