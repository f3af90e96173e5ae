//! Group membership: joining, heartbeats and leaving. It runs in its own task, so that a slow caller stays a member.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    HeartbeatRequest, JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest, SyncGroupRequest,
};
use tokio::time::{sleep, sleep_until, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use super::assignor::PartitionCounts;
use super::error::ConsumeError;
use super::listener::RebalanceEvent;
use super::state::{Shared, State};
use crate::cluster::Topics;
use crate::config::wire_milliseconds;
use crate::coordinator::{Coordinator, Membership};
use crate::error::{Error, ErrorCode};
use crate::group_protocol::{CONSUMER, Subscription, decode_assignment, encode_assignment};
use crate::metadata::Metadata;
use crate::partition::TopicPartition;

/// LeaveGroup only saves the other members a session timeout, so it is not worth a long wait.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(5);
/// The delay after an error that a retry is unlikely to fix.
const FAILURE_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Member {
    shared: Arc<Shared>,
    coordinator: Coordinator,
    id: String,
    /// The topics of the last JoinGroup request.
    topics: Vec<Arc<str>>,
    /// The partition counts that this member assigned, if it leads the group. Only the leader has to notice new
    /// partitions.
    counts: PartitionCounts,
    must_rejoin: bool,
    /// The send time of the last request that the coordinator accepted.
    last_contact: Instant,
    next_heartbeat: Instant,
    next_refresh: Instant,
}

/// The reason why a generation ended without a rebalance. The member's partitions are then lost.
enum MembershipLost {
    NotPolled,
    SessionExpired,
    Refused(Error),
}

impl Member {
    pub fn new(shared: Arc<Shared>, group: &str) -> Self {
        let now = Instant::now();
        Self {
            coordinator: Coordinator::new(shared.cluster.clone(), group),
            shared,
            id: String::new(),
            topics: Vec::new(),
            counts: PartitionCounts::new(),
            must_rejoin: false,
            last_contact: now,
            next_heartbeat: now,
            next_refresh: now,
        }
    }

    pub fn run(mut self, stop: CancellationToken) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            stop.run_until_cancelled(self.participate()).await;
            self.leave().await;
        })
    }

    async fn participate(&mut self) {
        loop {
            // A caller that does not poll would hold up every rebalance.
            while !self.state(|state| state.last_poll.is_some() && is_settled(state)) {
                self.shared.wake_group.notified().await;
            }
            self.last_contact = Instant::now();
            let expulsion = loop {
                if let Err(expulsion) = self.generation().await {
                    break expulsion;
                }
            };
            self.lose_partitions();
            match expulsion {
                MembershipLost::NotPolled => {
                    let limit = self.shared.config.max_poll_interval;
                    self.state(|state| {
                        state.last_poll = None;
                        state.report(ConsumeError::PollIntervalExceeded { limit });
                    });
                    self.leave().await;
                }
                MembershipLost::SessionExpired => tracing::warn!("{} is out of reach", self.coordinator),
                MembershipLost::Refused(error) => match error.code() {
                    Some(ErrorCode::UNKNOWN_MEMBER_ID) => self.id.clear(),
                    Some(ErrorCode::ILLEGAL_GENERATION) => {}
                    _ => {
                        self.state(|state| state.report(error));
                        sleep(FAILURE_PAUSE).await;
                    }
                },
            }
        }
    }

    /// Joins the group, applies the assignment, and sends heartbeats until the next rebalance.
    async fn generation(&mut self) -> Result<(), MembershipLost> {
        self.topics = self.state(|state| state.subscription.clone());
        let cooperative = self.shared.config.is_cooperative();
        let (owned, given_up): (Vec<_>, Vec<_>) = (self.state(|state| state.assignment()).into_iter())
            .partition(|partition| cooperative && self.topics.contains(&partition.topic));
        if !given_up.is_empty() {
            self.hand_over(RebalanceEvent::Revoked(given_up)).await?;
        }

        self.state(|state| state.joining = true);
        let assigned = self.join(&owned).await;
        self.state(|state| state.joining = false);
        let assigned = BTreeSet::from_iter(assigned?);
        let owned = BTreeSet::from_iter(owned);
        let revoked: Vec<_> = owned.difference(&assigned).cloned().collect();
        // The partitions that are revoked now can be reassigned only by another rebalance.
        self.must_rejoin = !revoked.is_empty();
        if !revoked.is_empty() {
            self.hand_over(RebalanceEvent::Revoked(revoked)).await?;
        }
        self.hand_over(RebalanceEvent::Assigned(assigned.difference(&owned).cloned().collect())).await?;
        self.heartbeat_until(|member| {
            member.must_rejoin || member.state(|state| state.subscription != member.topics) || member.topics_changed()
        })
        .await
    }

    async fn hand_over(&mut self, event: RebalanceEvent) -> Result<(), MembershipLost> {
        self.state(|state| {
            state.event = Some(event);
            state.wake_poller();
        });
        self.heartbeat_until(|member| member.state(|state| is_settled(state))).await
    }

    async fn heartbeat_until(&mut self, done: impl Fn(&Self) -> bool) -> Result<(), MembershipLost> {
        let mut metadata = self.shared.cluster.watch();
        while !done(self) {
            let now = Instant::now();
            let poll_by = self.state(|state| state.last_poll).unwrap_or(now) + self.shared.config.max_poll_interval;
            if now >= poll_by {
                return Err(MembershipLost::NotPolled);
            }
            if now >= self.next_heartbeat {
                self.refresh_topics(now);
                self.heartbeat(now).await?;
                continue;
            }
            tokio::select! {
                () = sleep_until(self.next_heartbeat.min(poll_by).into()) => {}
                () = self.shared.wake_group.notified() => {}
                _ = metadata.changed() => {}
            }
        }
        Ok(())
    }

    async fn heartbeat(&mut self, now: Instant) -> Result<(), MembershipLost> {
        let request = HeartbeatRequest::default()
            .with_group_id(self.coordinator.group())
            .with_member_id(self.id.clone().into())
            .with_generation_id(self.state(|state| state.membership.generation));
        let response = timeout_at(self.session_end().into(), self.coordinator.call(&request)).await;
        let response = response.map_err(|_| MembershipLost::SessionExpired)?;
        match response.and_then(|response| self.coordinator.check(response.error_code)) {
            Ok(()) => {}
            Err(error) if error.code() == Some(ErrorCode::REBALANCE_IN_PROGRESS) => self.must_rejoin = true,
            Err(error) if error.is_retriable() => {
                self.next_heartbeat = Instant::now() + self.shared.cluster.config.retry_backoff;
                return if now < self.session_end() { Ok(()) } else { Err(MembershipLost::SessionExpired) };
            }
            Err(error) => return Err(MembershipLost::Refused(error)),
        }
        self.made_contact(now);
        Ok(())
    }

    async fn join(&mut self, owned: &[TopicPartition]) -> Result<Vec<TopicPartition>, MembershipLost> {
        loop {
            let error = match self.try_join(owned).await {
                Ok(assigned) => return Ok(assigned),
                Err(error) => error,
            };
            tracing::debug!(%error, "joining again");
            match error.code() {
                Some(ErrorCode::MEMBER_ID_REQUIRED) => continue,
                Some(ErrorCode::REBALANCE_IN_PROGRESS) => self.made_contact(Instant::now()),
                _ if !error.is_retriable() => return Err(MembershipLost::Refused(error)),
                _ if Instant::now() >= self.session_end() => return Err(MembershipLost::SessionExpired),
                _ => {}
            }
            sleep(self.shared.cluster.config.retry_backoff).await;
        }
    }

    async fn try_join(&mut self, owned: &[TopicPartition]) -> Result<Vec<TopicPartition>, Error> {
        // The leader skips a topic that it may not read, and only this member can tell its caller.
        let metadata = self.describe(&self.topics).await?;
        if let Some(error) =
            self.topics.iter().find_map(|topic| metadata.topic(topic).err().filter(|error| !error.is_retriable()))
        {
            self.state(|state| state.report(error));
        }

        let shared = self.shared.clone();
        let config = &shared.config;
        let generation = self.state(|state| state.membership.generation);
        let subscription = Subscription { topics: self.topics.clone(), owned: owned.to_vec(), generation }.encode();
        let protocols = config.assignors.iter().map(|assignor| {
            JoinGroupRequestProtocol::default().with_name(assignor.name().into()).with_metadata(subscription.clone())
        });
        let request = JoinGroupRequest::default()
            .with_group_id(self.coordinator.group())
            .with_member_id(self.id.clone().into())
            .with_session_timeout_ms(wire_milliseconds(config.session_timeout))
            .with_rebalance_timeout_ms(wire_milliseconds(config.max_poll_interval))
            .with_protocol_type(CONSUMER.into())
            .with_protocols(protocols.collect());
        let joined = self.coordinator.call_waiting(&request, config.max_poll_interval).await?;
        if matches!(ErrorCode::from_wire(joined.error_code), None | Some(ErrorCode::MEMBER_ID_REQUIRED)) {
            self.id = joined.member_id.to_string();
        }
        self.coordinator.check(joined.error_code)?;
        self.made_contact(Instant::now());

        self.counts.clear();
        let assignments = if joined.leader == joined.member_id { self.lead(&joined).await? } else { Vec::new() };
        let request = SyncGroupRequest::default()
            .with_group_id(self.coordinator.group())
            .with_member_id(joined.member_id)
            .with_generation_id(joined.generation_id)
            .with_assignments(assignments);
        let synced = self.coordinator.call_waiting(&request, config.max_poll_interval).await?;
        self.coordinator.check(synced.error_code)?;
        self.made_contact(Instant::now());
        let membership = Membership { member_id: self.id.clone(), generation: joined.generation_id };
        self.state(|state| state.membership = membership);
        decode_assignment(synced.assignment)
    }

    async fn lead(&mut self, joined: &JoinGroupResponse) -> Result<Vec<SyncGroupRequestAssignment>, Error> {
        let chosen = joined.protocol_name.as_deref().unwrap_or_default();
        let assignor =
            *(self.shared.config.assignors.iter().find(|assignor| assignor.name() == chosen)).ok_or_else(|| {
                Error::protocol(format_args!("the group chose the assignor {chosen:?}, which was not offered"))
            })?;
        let mut members: Vec<_> = joined.members.iter().collect();
        members.sort_unstable_by_key(|member| &member.member_id);
        // A member with a malformed subscription gets no partitions, and does not block the others.
        let nothing = || Subscription { topics: Vec::new(), owned: Vec::new(), generation: -1 };
        let subscriptions: Vec<_> = members
            .iter()
            .map(|member| Subscription::decode(member.metadata.clone()).unwrap_or_else(nothing))
            .collect();
        let topics: BTreeSet<_> = subscriptions.iter().flat_map(|member| &member.topics).cloned().collect();
        let topics = Vec::from_iter(topics);
        let metadata = self.describe(&topics).await?;
        self.counts = topics.into_iter().map(|topic| (topic.clone(), partition_count(&metadata, &topic))).collect();
        self.next_refresh = Instant::now() + self.shared.cluster.config.metadata_max_age;

        let assignments = members.iter().zip(assignor.assign(&subscriptions, &self.counts)).map(|(member, share)| {
            let assignment = SyncGroupRequestAssignment::default().with_member_id(member.member_id.clone());
            assignment.with_assignment(encode_assignment(&share))
        });
        Ok(assignments.collect())
    }

    async fn describe(&self, names: &[Arc<str>]) -> Result<Arc<Metadata>, Error> {
        self.shared.cluster.refresh(Topics::Named { names, create: self.shared.config.create_topics }).await
    }

    /// Refreshes the subscribed topics. A topic that does not exist yet is looked up with every heartbeat.
    fn refresh_topics(&mut self, now: Instant) {
        let all = now >= self.next_refresh;
        if all {
            self.next_refresh = now + self.shared.cluster.config.metadata_max_age;
        }
        let due = self.counts.iter().filter(|(_, count)| all || **count == 0);
        due.for_each(|(topic, _)| self.shared.refresher.request(topic));
    }

    fn topics_changed(&self) -> bool {
        let metadata = self.shared.cluster.metadata();
        self.counts.iter().any(|(topic, count)| partition_count(&metadata, topic) != *count)
    }

    fn lose_partitions(&self) {
        self.state(|state| {
            let lost = state.assignment();
            state.cursors.clear();
            state.ready.clear();
            state.membership = Membership::NONE;
            state.event = (!lost.is_empty()).then_some(RebalanceEvent::Lost(lost));
            state.wake_poller();
        });
    }

    async fn leave(&mut self) {
        let id = std::mem::take(&mut self.id);
        if id.is_empty() {
            return;
        }
        let request = LeaveGroupRequest::default().with_group_id(self.coordinator.group()).with_member_id(id.into());
        let attempt = || async { self.coordinator.check(self.coordinator.call(&request).await?.error_code) };
        if let Ok(Err(error)) = timeout(LEAVE_TIMEOUT, self.shared.cluster.retry("leaving the group", attempt)).await {
            tracing::debug!(%error, "cannot leave the group");
        }
    }

    fn made_contact(&mut self, time: Instant) {
        (self.last_contact, self.next_heartbeat) = (time, time + self.shared.config.heartbeat_interval);
    }

    /// Returns the time at which the session expires. After that, the coordinator may have reassigned the partitions.
    fn session_end(&self) -> Instant {
        self.last_contact + self.shared.config.session_timeout
    }

    fn state<T>(&self, with: impl FnOnce(&mut State) -> T) -> T {
        with(&mut self.shared.state.lock())
    }
}

fn is_settled(state: &State) -> bool {
    state.event.is_none() && !state.in_listener
}

fn partition_count(metadata: &Metadata, topic: &str) -> i32 {
    metadata.topic(topic).map_or(0, |topic| topic.partitions.len() as i32)
}
