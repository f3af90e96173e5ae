//! The member under `group.protocol=consumer`. It sends the heartbeats of [`MemberState`], and hands its events to the caller.

use std::convert::Infallible;
use std::sync::Arc;

use kafka_protocol::messages::{ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::member_state::{MemberConfig, MemberState, MembershipLost};
use super::{await_poll, poll_deadline, report_and_pause, report_missed_poll, stay_fenced, try_to_leave};
use crate::consumer::error::ConsumeError;
use crate::consumer::listener::RebalanceEvent;
use crate::consumer::state::Shared;
use crate::consumer::subscription::Subscribed;
use crate::coordinator::Coordinator;
use crate::error::{Error, ErrorCode};
use crate::metadata::Metadata;

/// The version of ConsumerGroupHeartbeat since Kafka 4.0. Only previews of the protocol lack it.
const HEARTBEAT_VERSION: i16 = 1;

pub(super) struct ConsumerProtocolMember {
    shared: Arc<Shared>,
    coordinator: Coordinator,
    member: MemberState,
}

impl ConsumerProtocolMember {
    pub fn new(shared: Arc<Shared>, group: &str, subscribed: Subscribed) -> Self {
        let coordinator = Coordinator::new(shared.cluster.clone(), group);
        let config = MemberConfig {
            group: coordinator.group(),
            instance_id: shared.config.instance_id.clone(),
            rack: shared.config.rack.clone(),
            assignor: shared.config.remote_assignor.clone(),
            rebalance_timeout: shared.config.max_poll_interval,
            retry_backoff: shared.cluster.config.retry_backoff,
        };
        let member = MemberState::new(config, Uuid::new_v4().to_string(), subscribed, Instant::now());
        Self { shared, coordinator, member }
    }

    pub async fn run(mut self, stop: CancellationToken) {
        stop.run_until_cancelled(self.participate()).await;
        self.leave().await;
    }

    async fn participate(&mut self) {
        loop {
            await_poll(&self.shared).await;
            let Err(lost) = self.stay_member().await;
            self.shared.lose_partitions();
            self.member.handle_loss(Instant::now());
            match lost {
                MembershipLost::Fenced => tracing::info!("{} has removed this member", self.coordinator),
                MembershipLost::SessionExpired => {
                    tracing::warn!("{} is out of reach, or a revocation took too long", self.coordinator);
                }
                MembershipLost::MustRelease => self.leave().await,
                MembershipLost::NotPolled => {
                    report_missed_poll(&self.shared);
                    self.leave().await;
                }
                MembershipLost::Replaced(error) => stay_fenced(&self.shared, error).await,
                MembershipLost::Refused(error) => {
                    self.leave().await;
                    report_and_pause(&self.shared, explain(error)).await;
                }
            }
        }
    }

    /// Joins, and follows the coordinator's assignments until the membership ends.
    async fn stay_member(&mut self) -> Result<Infallible, MembershipLost> {
        let mut metadata = self.shared.cluster.watch();
        self.request_metadata();
        loop {
            let now = Instant::now();
            let poll_by = poll_deadline(&self.shared, now);
            if now >= poll_by {
                return Err(MembershipLost::NotPolled);
            }
            let session_end = self.member.session_end();
            if session_end.is_some_and(|end| now >= end) {
                return Err(MembershipLost::SessionExpired);
            }
            let subscribed = self.shared.state.lock().subscription.clone();
            if subscribed.is_some_and(|subscribed| self.member.handle_subscription(&subscribed, now)) {
                self.request_metadata();
            }
            let known = metadata.borrow_and_update().clone();
            self.hand_over(&known, now);
            if let Some(request) = self.member.poll_heartbeat(now) {
                self.heartbeat(&request).await?;
                continue;
            }
            let deadline = session_end.map_or(poll_by, |end| end.min(poll_by));
            tokio::select! {
                () = sleep_until(self.member.poll_timeout().min(deadline)) => {}
                () = self.shared.wake_group.notified() => {}
                _ = metadata.changed(), if self.member.has_partitions_to_assign() => {}
            }
        }
    }

    /// Gives the caller the next change of its partitions, if it has handled the last.
    fn hand_over(&mut self, metadata: &Metadata, now: Instant) {
        let mut state = self.shared.state.lock();
        if !state.is_settled() {
            return;
        }
        let mut event = self.member.poll_event(|id| metadata.topic_name(id), now);
        match &mut event {
            // A caller that is unsubscribing has given up its partitions already.
            Some(RebalanceEvent::Revoked(revoked)) => revoked.retain(|it| state.cursors.contains_key(it)),
            _ if self.member.has_partitions_to_assign() => self.request_metadata(),
            _ => {}
        }
        if matches!(&event, Some(RebalanceEvent::Revoked(revoked)) if revoked.is_empty()) {
            self.shared.wake_group.notify_one();
        } else if event.is_some() {
            state.event = event;
            state.wake_poller();
        }
    }

    async fn heartbeat(&mut self, request: &ConsumerGroupHeartbeatRequest) -> Result<(), MembershipLost> {
        let session_end = self.member.session_end();
        let response = tokio::select! {
            biased;
            response = self.call(request) => response,
            Some(()) = async { sleep_until(session_end?).await; Some(()) } => {
                return Err(MembershipLost::SessionExpired);
            }
            () = poll_is_missed(&self.shared) => return Err(MembershipLost::NotPolled),
        };
        self.member.handle_response(response, Instant::now())?;
        self.shared.state.lock().membership = self.member.membership();
        Ok(())
    }

    /// Asks for the ids of the subscribed topics. This also creates those that are missing, if the settings allow it.
    fn request_metadata(&self) {
        match self.member.subscribed() {
            Subscribed::Topics(names) => names.iter().for_each(|name| self.shared.refresher.request(name)),
            Subscribed::Pattern(_) => self.shared.refresher.request_all(),
        }
    }

    async fn leave(&mut self) {
        if let Some(request) = self.member.leave(Instant::now()) {
            try_to_leave(&self.shared, || async { self.call(&request).await.map(drop) }).await;
        }
    }

    async fn call(&self, request: &ConsumerGroupHeartbeatRequest) -> Result<ConsumerGroupHeartbeatResponse, Error> {
        let response = self.coordinator.call_in(request, HEARTBEAT_VERSION..=HEARTBEAT_VERSION).await?;
        self.coordinator.check_explained(response.error_code, &response.error_message)?;
        Ok(response)
    }
}

async fn poll_is_missed(shared: &Shared) {
    loop {
        let now = Instant::now();
        let deadline = poll_deadline(shared, now);
        if now >= deadline {
            return;
        }
        sleep_until(deadline).await;
    }
}

fn explain(error: Error) -> ConsumeError {
    if matches!(error, Error::Unsupported { .. }) || error.code() == Some(ErrorCode::UNSUPPORTED_VERSION) {
        return ConsumeError::GroupProtocolUnsupported { cause: error };
    }
    error.into()
}
