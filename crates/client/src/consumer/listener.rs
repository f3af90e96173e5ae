//! The rebalance listener.

use std::collections::BTreeMap;

use futures_util::future::BoxFuture;
use uuid::Uuid;

use super::control::Control;
use super::error::ConsumeError;
use crate::BoxError;
use crate::partition::TopicPartition;

/// Is notified of changes to a subscribed consumer's partitions. Implement the methods that you need, as `async fn`.
///
/// They run inside a poll, and no record is returned meanwhile. If that poll is cancelled, the next one resumes them.
pub trait RebalanceListener: Send + 'static {
    /// Called after these partitions were assigned, before any of their records is returned. This is the place to seek.
    /// It is called after every rebalance, even with no partitions. Under `group.protocol=consumer` those are the
    /// member's joining and each change of its own partitions.
    fn on_assigned(
        &mut self,
        consumer: &Control,
        partitions: &[TopicPartition],
    ) -> impl Future<Output = Result<(), BoxError>> + Send {
        let _ = (consumer, partitions);
        async { Ok(()) }
    }

    /// Called before these partitions are revoked. No other member gets them until this returns, so this is the place
    /// to commit.
    fn on_revoked(
        &mut self,
        consumer: &Control,
        partitions: &[TopicPartition],
    ) -> impl Future<Output = Result<(), BoxError>> + Send {
        let _ = (consumer, partitions);
        async { Ok(()) }
    }

    /// Called after these partitions were lost, because the group has removed this member. It is too late to commit.
    fn on_lost(
        &mut self,
        consumer: &Control,
        partitions: &[TopicPartition],
    ) -> impl Future<Output = Result<(), BoxError>> + Send {
        let _ = (consumer, partitions);
        async { Ok(()) }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum RebalanceEvent {
    /// Each partition comes with the id of its topic, if the group assigns by id.
    Assigned(BTreeMap<TopicPartition, Option<Uuid>>),
    Revoked(Vec<TopicPartition>),
    Lost(Vec<TopicPartition>),
}

/// A type-erased rebalance listener.
pub(super) trait Listener: Send {
    /// Handles the event. The future owns the listener, so that it can outlive a cancelled poll.
    fn handle(self: Box<Self>, consumer: Control, event: RebalanceEvent) -> ListenerFuture;
}

pub(super) type ListenerFuture = BoxFuture<'static, (Box<dyn Listener>, Result<(), ConsumeError>)>;

pub(super) struct NoopListener;

impl RebalanceListener for NoopListener {}

impl<L: RebalanceListener> Listener for L {
    fn handle(mut self: Box<Self>, consumer: Control, event: RebalanceEvent) -> ListenerFuture {
        Box::pin(async move {
            let shared = &consumer.shared;
            let result = match &event {
                RebalanceEvent::Assigned(partitions) => {
                    let partitions = Vec::from_iter(partitions.keys().cloned());
                    self.on_assigned(&consumer, &partitions).await
                }
                RebalanceEvent::Revoked(partitions) => {
                    if shared.config.auto_commit {
                        // A failure is logged, and means only that the next owner reads some records again.
                        let _ = consumer.commit_sync().await;
                    }
                    let result = self.on_revoked(&consumer, partitions).await;
                    let commits = shared.state.lock().commits.latest();
                    let _ = commits.await;
                    shared.remove(partitions);
                    result
                }
                RebalanceEvent::Lost(partitions) => self.on_lost(&consumer, partitions).await,
            };
            (self as Box<dyn Listener>, result.map_err(|error| ConsumeError::Listener(error.into())))
        })
    }
}
