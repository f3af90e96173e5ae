//! The member under `group.protocol=classic`: JoinGroup, SyncGroup, Heartbeat and LeaveGroup.

use std::collections::BTreeSet;
use std::sync::Arc;

use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    HeartbeatRequest, JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest, SyncGroupRequest,
};
use kafka_protocol::protocol::StrBytes;
use regex_lite::Regex;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use tokio_util::sync::CancellationToken;

use super::{await_poll, poll_deadline, report_and_pause, report_missed_poll, stay_fenced, try_to_leave};
use crate::cluster::Topics;
use crate::config::wire_milliseconds;
use crate::consumer::assignor::PartitionCounts;
use crate::consumer::listener::RebalanceEvent;
use crate::consumer::state::{Shared, State};
use crate::consumer::subscription::Subscribed;
use crate::coordinator::{Coordinator, Membership};
use crate::error::{Error, ErrorCode};
use crate::group_protocol::{CONSUMER, Subscription, decode_assignment, encode_assignment};
use crate::metadata::Metadata;
use crate::partition::TopicPartition;

/// The first version of LeaveGroup that says why the member leaves.
const LEAVE_WITH_REASON: i16 = 5;
/// The reasons for leaving, in the words of Kafka's Java client, which operators search their logs for.
const CLOSING: &str = "the consumer is being closed";
const NOT_POLLED: &str = "consumer poll timeout has expired.";

pub(super) struct ClassicMember {
    shared: Arc<Shared>,
    coordinator: Coordinator,
    id: String,
    /// The subscription of the last JoinGroup request, and its pattern if it has one.
    subscribed: Subscribed,
    pattern: Option<Regex>,
    /// The topics of the last JoinGroup request.
    topics: Vec<Arc<str>>,
    /// The partition counts that this member assigned, if it leads the group. Only the leader has to notice new
    /// partitions. A static member that has restarted is not told that it leads, so it keeps those of its own topics.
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

impl ClassicMember {
    pub fn new(shared: Arc<Shared>, group: &str, subscribed: Subscribed) -> Self {
        let now = Instant::now();
        Self {
            coordinator: Coordinator::new(shared.cluster.clone(), group),
            shared,
            id: String::new(),
            subscribed,
            pattern: None,
            topics: Vec::new(),
            counts: PartitionCounts::new(),
            must_rejoin: false,
            last_contact: now,
            next_heartbeat: now,
            next_refresh: now,
        }
    }

    pub async fn run(mut self, stop: CancellationToken) {
        stop.run_until_cancelled(self.participate()).await;
        self.leave(CLOSING).await;
    }

    async fn participate(&mut self) {
        loop {
            await_poll(&self.shared).await;
            self.last_contact = Instant::now();
            let expulsion = loop {
                if let Err(expulsion) = self.generation().await {
                    break expulsion;
                }
            };
            self.shared.lose_partitions();
            match expulsion {
                MembershipLost::NotPolled => {
                    report_missed_poll(&self.shared);
                    self.leave(NOT_POLLED).await;
                }
                MembershipLost::SessionExpired => tracing::warn!("{} is out of reach", self.coordinator),
                MembershipLost::Refused(error) => match error.code() {
                    Some(ErrorCode::UNKNOWN_MEMBER_ID) => self.id.clear(),
                    Some(ErrorCode::ILLEGAL_GENERATION) => {}
                    Some(ErrorCode::FENCED_INSTANCE_ID) => stay_fenced(&self.shared, error).await,
                    _ => report_and_pause(&self.shared, error).await,
                },
            }
        }
    }

    /// Joins the group, applies the assignment, and sends heartbeats until the next rebalance.
    async fn generation(&mut self) -> Result<(), MembershipLost> {
        if let Some(subscribed) = self.state(|state| state.subscription.clone()) {
            self.pattern = subscribed.compile().expect("subscribing has checked the pattern");
            self.subscribed = subscribed;
        }
        self.topics = self.subscribed.names().to_vec();
        let cooperative = self.shared.config.is_cooperative();
        let (owned, given_up): (Vec<_>, Vec<_>) = (self.state(|state| state.assignment()).into_iter())
            .partition(|partition| cooperative && self.wants(&partition.topic));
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
        let added = assigned.difference(&owned).map(|partition| (partition.clone(), None)).collect();
        self.hand_over(RebalanceEvent::Assigned(added)).await?;
        self.heartbeat_until(|member| {
            let is_resubscribed = member.state(|state| state.subscription.as_ref() != Some(&member.subscribed));
            member.must_rejoin || is_resubscribed || member.topics_changed()
        })
        .await
    }

    async fn hand_over(&mut self, event: RebalanceEvent) -> Result<(), MembershipLost> {
        self.state(|state| {
            state.event = Some(event);
            state.wake_poller();
        });
        self.heartbeat_until(|member| member.state(|state| state.is_settled())).await
    }

    async fn heartbeat_until(&mut self, done: impl Fn(&Self) -> bool) -> Result<(), MembershipLost> {
        let mut metadata = self.shared.cluster.watch();
        while !done(self) {
            let now = Instant::now();
            let poll_by = poll_deadline(&self.shared, now);
            if now >= poll_by {
                return Err(MembershipLost::NotPolled);
            }
            if now >= self.next_heartbeat {
                self.refresh_topics(now);
                self.heartbeat(now).await?;
                continue;
            }
            tokio::select! {
                () = sleep_until(self.next_heartbeat.min(poll_by)) => {}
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
            .with_group_instance_id(self.instance_id())
            .with_generation_id(self.state(|state| state.membership.generation));
        let response = timeout_at(self.session_end(), self.coordinator.call(&request)).await;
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
        let metadata = match &self.pattern {
            Some(pattern) => {
                let metadata = self.shared.cluster.refresh(Topics::All).await?;
                self.topics = matching_topics(&metadata, pattern);
                metadata
            }
            None => self.describe(&self.topics).await?,
        };
        // The leader skips a topic that it may not read, and only this member can tell its caller.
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
            .with_group_instance_id(self.instance_id())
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
        if config.instance_id.is_some() {
            self.counts.extend(self.topics.iter().map(|topic| (topic.clone(), partition_count(&metadata, topic))));
        }
        self.next_refresh = Instant::now() + shared.cluster.config.metadata_max_age;
        let assignments = if joined.leader == joined.member_id { self.lead(&joined).await? } else { Vec::new() };
        let request = SyncGroupRequest::default()
            .with_group_id(self.coordinator.group())
            .with_member_id(joined.member_id)
            .with_group_instance_id(self.instance_id())
            .with_generation_id(joined.generation_id)
            .with_assignments(assignments);
        let synced = self.coordinator.call_waiting(&request, config.max_poll_interval).await?;
        self.coordinator.check(synced.error_code)?;
        self.made_contact(Instant::now());
        let membership = Membership {
            member_id: self.id.clone(),
            generation: joined.generation_id,
            instance_id: config.instance_id.clone(),
            has_member_epoch: false,
        };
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
        // Static members come first, by instance id, so that they keep their partitions when their member ids change.
        members.sort_unstable_by_key(|it| (it.group_instance_id.is_none(), &it.group_instance_id, &it.member_id));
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

        let assignments = members.iter().zip(assignor.assign(&subscriptions, &self.counts)).map(|(member, share)| {
            let assignment = SyncGroupRequestAssignment::default().with_member_id(member.member_id.clone());
            assignment.with_assignment(encode_assignment(&share))
        });
        Ok(assignments.collect())
    }

    async fn describe(&self, names: &[Arc<str>]) -> Result<Arc<Metadata>, Error> {
        let create = self.shared.config.create_topics && self.pattern.is_none();
        self.shared.cluster.refresh(Topics::Named { names, create }).await
    }

    /// Refreshes the subscribed topics. A topic that does not exist yet is looked up with every heartbeat.
    fn refresh_topics(&mut self, now: Instant) {
        let all = now >= self.next_refresh;
        if all {
            self.next_refresh = now + self.shared.cluster.config.metadata_max_age;
            if self.pattern.is_some() {
                self.shared.refresher.request_all();
            }
        }
        let due = self.counts.iter().filter(|(_, count)| all || **count == 0);
        due.for_each(|(topic, _)| self.shared.refresher.request(topic));
    }

    fn topics_changed(&self) -> bool {
        let metadata = self.shared.cluster.metadata();
        self.counts.iter().any(|(topic, count)| partition_count(&metadata, topic) != *count)
            || self.pattern.as_ref().is_some_and(|pattern| matching_topics(&metadata, pattern) != self.topics)
    }

    fn wants(&self, topic: &Arc<str>) -> bool {
        self.pattern.as_ref().map_or_else(|| self.topics.contains(topic), |pattern| pattern.is_match(topic))
    }

    /// Leaves the group. A static member does not, so that its partitions wait for its successor.
    async fn leave(&mut self, reason: &'static str) {
        if self.id.is_empty() || self.shared.config.instance_id.is_some() {
            return;
        }
        let id = StrBytes::from(std::mem::take(&mut self.id));
        let request = LeaveGroupRequest::default().with_group_id(self.coordinator.group());
        let member = MemberIdentity::default().with_member_id(id.clone()).with_reason(Some(reason.into()));
        let with_reason = request.clone().with_members(vec![member]);
        let without_reason = request.with_member_id(id);
        let attempt = || async {
            let response = match self.coordinator.call_in(&with_reason, LEAVE_WITH_REASON..=LEAVE_WITH_REASON).await {
                Err(Error::Unsupported { .. }) => self.coordinator.call(&without_reason).await?,
                response => response?,
            };
            self.coordinator.check(response.error_code)
        };
        try_to_leave(&self.shared, attempt).await;
    }

    fn instance_id(&self) -> Option<StrBytes> {
        self.shared.config.instance_id.clone().map(StrBytes::from)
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

/// Returns the known topics that match, in order, without the internal ones.
fn matching_topics(metadata: &Metadata, pattern: &Regex) -> Vec<Arc<str>> {
    let described = metadata.topics.iter().filter(|(_, topic)| topic.as_ref().is_ok_and(|topic| !topic.internal));
    let mut names: Vec<_> = described.map(|(name, _)| name).filter(|name| pattern.is_match(name)).cloned().collect();
    names.sort_unstable();
    names
}

fn partition_count(metadata: &Metadata, topic: &str) -> i32 {
    metadata.topic(topic).map_or(0, |topic| topic.partitions.len() as i32)
}
