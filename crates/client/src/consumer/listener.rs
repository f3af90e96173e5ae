//! The caller's part in a rebalance.

use futures_util::future::BoxFuture;

use super::control::Control;
use super::error::ConsumeError;
use crate::BoxError;
use crate::partition::TopicPartition;

/// Hears of changes to a subscribed consumer's partitions. Implement the methods that you need, as `async fn`.
///
/// They run inside a poll, and no record is returned meanwhile. If that poll is cancelled, the next one resumes them.
pub trait RebalanceListener: Send + 'static {
    /// These partitions were added, and none of their records has been returned yet: the moment to seek. It is called
    /// after every rebalance, even with none.
    fn on_assigned(
        &mut self,
        consumer: &Control,
        partitions: &[TopicPartition],
    ) -> impl Future<Output = Result<(), BoxError>> + Send {
        let _ = (consumer, partitions);
        async { Ok(()) }
    }

    /// These partitions are about to go. No other member gets them until this returns: the moment to commit.
    fn on_revoked(
        &mut self,
        consumer: &Control,
        partitions: &[TopicPartition],
    ) -> impl Future<Output = Result<(), BoxError>> + Send {
        let _ = (consumer, partitions);
        async { Ok(()) }
    }

    /// These partitions are already gone, because the group has given this member up. It is too late to commit.
    fn on_lost(
        &mut self,
        consumer: &Control,
        partitions: &[TopicPartition],
    ) -> impl Future<Output = Result<(), BoxError>> + Send {
        let _ = (consumer, partitions);
        async { Ok(()) }
    }
}

pub(super) enum Notice {
    Assigned(Vec<TopicPartition>),
    Revoked(Vec<TopicPartition>),
    Lost(Vec<TopicPartition>),
}

/// A listener of any type.
pub(super) trait Listener: Send {
    /// Carries out the change. The future owns the listener, so that it can outlive a cancelled poll.
    fn take_up(self: Box<Self>, consumer: Control, notice: Notice) -> Hearing;
}

pub(super) type Hearing = BoxFuture<'static, (Box<dyn Listener>, Result<(), ConsumeError>)>;

pub(super) struct Silent;

impl RebalanceListener for Silent {}

impl<L: RebalanceListener> Listener for L {
    fn take_up(mut self: Box<Self>, consumer: Control, notice: Notice) -> Hearing {
        Box::pin(async move {
            let shared = &consumer.shared;
            let result = match &notice {
                Notice::Assigned(partitions) => self.on_assigned(&consumer, partitions).await,
                Notice::Revoked(partitions) => {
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
                Notice::Lost(partitions) => self.on_lost(&consumer, partitions).await,
            };
            (self as Box<dyn Listener>, result.map_err(|error| ConsumeError::Listener(error.into())))
        })
    }
}
