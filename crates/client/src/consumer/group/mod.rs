//! Group membership: joining, heartbeats and leaving. It runs in its own task, so that a slow caller stays a member.
//!
//! Each protocol has its own member. This module has what they share.

mod classic;
mod consumer_protocol;
mod member_state;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use self::classic::ClassicMember;
use self::consumer_protocol::ConsumerProtocolMember;
use super::config::GroupProtocol;
use super::error::ConsumeError;
use super::state::Shared;
use super::subscription::Subscribed;
use crate::error::Error;

/// Leaving only saves the other members a session timeout, so it is not worth a long wait.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(5);
/// The delay after an error that a retry is unlikely to fix.
const FAILURE_PAUSE: Duration = Duration::from_secs(1);

/// Returns the task that keeps the consumer in its group until `stop`, and then leaves.
pub(super) fn run(
    shared: Arc<Shared>,
    group: &str,
    subscribed: Subscribed,
    stop: CancellationToken,
) -> BoxFuture<'static, ()> {
    match shared.config.protocol {
        GroupProtocol::Classic => Box::pin(ClassicMember::new(shared, group, subscribed).run(stop)),
        GroupProtocol::Consumer => Box::pin(ConsumerProtocolMember::new(shared, group, subscribed).run(stop)),
    }
}

/// Waits until the caller polls and has heard of any lost partitions. A caller that does not poll would hold up the others.
async fn await_poll(shared: &Shared) {
    let is_polling = || {
        let state = shared.state.lock();
        state.last_poll.is_some() && state.is_settled()
    };
    while !is_polling() {
        shared.wake_group.notified().await;
    }
}

/// Returns the time by which the caller must poll again.
fn poll_deadline(shared: &Shared, now: Instant) -> Instant {
    shared.state.lock().last_poll.unwrap_or(now) + shared.config.max_poll_interval
}

/// Tells the caller that it did not poll in time. The member then waits for its next poll.
fn report_missed_poll(shared: &Shared) {
    let mut state = shared.state.lock();
    state.last_poll = None;
    state.report(ConsumeError::PollIntervalExceeded { limit: shared.config.max_poll_interval });
}

async fn report_and_pause(shared: &Shared, error: impl Into<ConsumeError>) {
    shared.state.lock().report(error);
    sleep(FAILURE_PAUSE).await;
}

/// Reports that another consumer has taken the instance id, and never returns. If the member joined again, the two would
/// take the id from each other in turns.
async fn stay_fenced(shared: &Shared, error: Error) {
    loop {
        report_and_pause(shared, error.clone()).await;
    }
}

async fn try_to_leave<F: Future<Output = Result<(), Error>>>(shared: &Shared, attempt: impl FnMut() -> F) {
    if let Ok(Err(error)) = timeout(LEAVE_TIMEOUT, shared.cluster.retry("leaving the group", attempt)).await {
        tracing::debug!(%error, "cannot leave the group");
    }
}
