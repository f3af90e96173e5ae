//! Offset commits. They are sent one at a time, so that a retry never overwrites a later commit. Waiting commits are
//! merged.

use std::collections::BTreeMap;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use uuid::Uuid;

use super::error::ConsumeError;
use super::state::Shared;
use crate::coordinator::Position;
use crate::error::{Error, ErrorCode};
use crate::partition::TopicPartition;

/// The future of a commit. The commit is made whether or not this is awaited.
pub struct Commit(BoxFuture<'static, Result<(), ConsumeError>>);

type Outcome = Option<Result<(), ConsumeError>>;

pub(super) type Offsets = BTreeMap<TopicPartition, PendingOffset>;

/// A position to commit.
pub(super) struct PendingOffset {
    pub position: Position,
    /// The topic in which it was reached, or nil if that is not known.
    pub topic_id: Uuid,
    /// For a group member, the assignment under which it was reached.
    pub assignment_id: Option<u64>,
}

#[derive(Default)]
pub(super) struct Commits {
    waiting: Option<(Offsets, watch::Sender<Outcome>)>,
    latest: Option<watch::Receiver<Outcome>>,
}

impl Commit {
    pub(super) fn ready(result: Result<(), ConsumeError>) -> Self {
        Self(std::future::ready(result).boxed())
    }
}

impl Future for Commit {
    type Output = Result<(), ConsumeError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll_unpin(context)
    }
}

impl fmt::Debug for Commit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Commit").finish_non_exhaustive()
    }
}

impl Commits {
    pub fn push(&mut self, offsets: Offsets) -> Commit {
        let (waiting, outcome) = self.waiting.get_or_insert_with(|| (Offsets::new(), watch::Sender::new(None)));
        waiting.extend(offsets);
        self.latest = Some(outcome.subscribe());
        self.latest()
    }

    /// Resolves once every commit so far has been answered.
    pub fn latest(&self) -> Commit {
        let Some(mut outcome) = self.latest.clone() else { return Commit::ready(Ok(())) };
        Commit(Box::pin(async move {
            let resolved = outcome.wait_for(Option::is_some).await;
            resolved.ok().and_then(|result| result.clone()).unwrap_or(Err(ConsumeError::Closed))
        }))
    }
}

/// Sends the queued commits. This never returns.
pub(super) async fn run(shared: &Shared) {
    loop {
        shared.wake_committer.notified().await;
        let Some((offsets, outcome)) = shared.state.lock().commits.waiting.take() else { continue };
        let allowed = shared.cluster.config.api_timeout;
        let mut last = None;
        let result = timeout(allowed, commit(shared, &offsets, &mut last)).await;
        let result = result.unwrap_or_else(|_| Err(Error::timed_out("committing", allowed, last).into()));
        if let Err(error) = &result {
            tracing::warn!(%error, "a commit failed");
        }
        outcome.send_replace(Some(result));
    }
}

async fn commit(shared: &Shared, offsets: &Offsets, last: &mut Option<Error>) -> Result<(), ConsumeError> {
    let coordinator = shared.coordinator()?;
    loop {
        // Another member may have read further in a partition that was revoked meanwhile, and its commit must not be
        // overwritten.
        let mut positions = BTreeMap::new();
        let mut gone = None;
        let membership = {
            let state = shared.state.lock();
            for (partition, PendingOffset { position, topic_id, assignment_id }) in offsets {
                let cursor = state.cursors.get(partition).filter(|cursor| !cursor.is_replaced);
                if assignment_id.is_none() || *assignment_id == cursor.map(|cursor| cursor.assignment_id) {
                    positions.insert(partition.clone(), (*position, *topic_id));
                } else {
                    gone = Some(ConsumeError::NotAssigned(partition.clone()));
                }
            }
            state.membership.clone()
        };
        let result = if positions.is_empty() { Ok(()) } else { coordinator.commit(&membership, &positions).await };
        let Err(error) = result else { return gone.map_or(Ok(()), Err) };
        if error.code() == Some(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION) {
            // A paused partition has no other way to learn that its topic was created again.
            let read = positions.iter().filter(|(_, (_, topic_id))| !topic_id.is_nil());
            read.for_each(|(partition, _)| shared.refresher.request(&partition.topic));
        }
        let is_worth_retrying = match error.code() {
            Some(ErrorCode::REBALANCE_IN_PROGRESS | ErrorCode::ILLEGAL_GENERATION) => {
                let state = shared.state.lock();
                state.joining || state.membership != membership
            }
            // The heartbeat that raised the epoch is still in flight, or its answer was lost and it is being repeated.
            Some(ErrorCode::STALE_MEMBER_EPOCH) => true,
            code => error.is_retriable() && code != Some(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION),
        };
        if !is_worth_retrying {
            return Err(error.into());
        }
        *last = Some(error);
        sleep(shared.cluster.config.retry_backoff).await;
    }
}
