//! What the runtime needs from one kind of coordinator.

use std::collections::BTreeMap;
use std::sync::Arc;

use highwater_metadata::{LeaderEpoch, MetadataImage, MonotonicTime, Offset, PartitionId, Timestamp};
use highwater_wire::batch::{Marker, Producer, RecordRef, ValidBatch};
use kafka_protocol::ResponseError;
use tokio::sync::{mpsc, oneshot};

use crate::error::PartitionError;
use crate::replica::transactions::Verification;

/// When this many commands are queued, further ones get COORDINATOR_LOAD_IN_PROGRESS.
const MAX_QUEUED_COMMANDS: usize = 8192;

/// The state of a coordinator in one partition of its internal topic, for one leader epoch. A shard does no I/O.
///
/// The runtime replays the log into a [`Self::Loader`], waits until all of it is committed, and then starts the shard.
/// When the epoch ends the shard is dropped, with every command that it has not answered.
pub trait Shard: Sized + Send + 'static {
    /// The internal topic that holds the state.
    const TOPIC: &str;
    /// What the topic holds, in the plural, for log messages.
    const CONTENTS: &str;

    /// What all the shards of one broker share.
    type Shared: Send + Sync + 'static;
    type Loader: Default + Send + 'static;
    /// A request, with the channel for its reply.
    type Command: Send + 'static;

    /// Applies the next record of the log, and returns whether its format is known. `transaction` is set if the record
    /// was written in a producer's transaction.
    fn replay(loader: &mut Self::Loader, record: &RecordRef<'_>, transaction: Option<Producer>) -> bool;

    /// Applies the next marker of the log. The default suits a shard that writes nothing in transactions.
    fn replay_marker(_: &mut Self::Loader, _: &Marker) {}

    fn start(
        loader: Self::Loader,
        shared: Arc<Self::Shared>,
        handle: ShardHandle<Self>,
        image: Arc<MetadataImage>,
        now: Now,
    ) -> Self;

    /// Answers a command that no shard will see.
    fn reject(command: Self::Command, error: ResponseError);

    fn handle_command(&mut self, command: Self::Command, now: Now);

    fn handle_high_watermark(&mut self, high_watermark: Offset, now: Now);

    /// Applies a committed marker. The shard has seen the high watermark reach it, and go no further.
    fn handle_marker(&mut self, _: &Marker) {}

    fn handle_metadata(&mut self, image: Arc<MetadataImage>);

    /// Says that another broker may have taken over. The shard must serve nothing until a new write of its own commits.
    fn require_leadership_check(&mut self, now: Now);

    /// Returns whether no leadership check is outstanding.
    fn is_confirmed(&self) -> bool;

    /// Does what is due, and writes its batches. `append` returns the new log end, or why the log took nothing.
    fn poll(&mut self, now: Now, append: impl FnMut(ShardBatch) -> Result<Offset, PartitionError>);

    /// Returns when [`Self::poll`] next has something to do.
    fn poll_timeout(&self) -> Option<MonotonicTime>;
}

/// The way to a running shard.
pub struct ShardHandle<S: Shard> {
    partition: PartitionId,
    /// The leader epoch in which the shard runs. Kafka calls it the coordinator epoch.
    pub epoch: LeaderEpoch,
    commands: mpsc::Sender<S::Command>,
}

/// A batch that a shard appends to its partition.
#[derive(Debug)]
pub struct ShardBatch {
    pub batch: ValidBatch,
    /// A batch that begins a producer's transaction in this partition needs this.
    pub verification: Option<Verification>,
}

/// Pairs a request with its one reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

/// The channels of the requests that a shard's state machine has yet to answer.
pub struct PendingReplies<T> {
    last_id: u64,
    waiting: BTreeMap<RequestId, Reply<T>>,
}

/// The channel on which a shard answers one command.
pub type Reply<T> = oneshot::Sender<Result<T, ResponseError>>;

/// The current time. Sessions use the monotonic clock. Stored timestamps, and so retention, use the wall clock.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub moment: MonotonicTime,
    pub wall: Timestamp,
}

impl<S: Shard> ShardHandle<S> {
    pub(super) fn new(partition: PartitionId, epoch: LeaderEpoch) -> (Self, mpsc::Receiver<S::Command>) {
        let (commands, receiver) = mpsc::channel(MAX_QUEUED_COMMANDS);
        (Self { partition, epoch, commands }, receiver)
    }

    pub(super) fn serves(&self, partition: PartitionId, epoch: LeaderEpoch) -> bool {
        self.partition == partition && self.epoch == epoch && !self.commands.is_closed()
    }

    /// A shard whose epoch ends drops its reply channels, which gives NOT_COORDINATOR.
    pub async fn request<T>(&self, command: impl FnOnce(Reply<T>) -> S::Command) -> Result<T, ResponseError> {
        let (reply, answer) = oneshot::channel();
        if let Err(mpsc::error::TrySendError::Full(_)) = self.commands.try_send(command(reply)) {
            return Err(ResponseError::CoordinatorLoadInProgress);
        }
        answer.await.unwrap_or(Err(ResponseError::NotCoordinator))
    }

    /// Sends a command that has no reply, and waits for room in the queue. It is lost only if the epoch ends.
    pub async fn send(&self, command: S::Command) {
        _ = self.commands.send(command).await;
    }

    /// Waits until the shard's epoch has ended.
    pub async fn closed(&self) {
        self.commands.closed().await;
    }
}

impl<S: Shard> Clone for ShardHandle<S> {
    fn clone(&self) -> Self {
        Self { partition: self.partition, epoch: self.epoch, commands: self.commands.clone() }
    }
}

impl<T> PendingReplies<T> {
    pub fn new() -> Self {
        Self { last_id: 0, waiting: BTreeMap::new() }
    }

    pub fn register(&mut self, reply: Reply<T>) -> RequestId {
        self.last_id += 1;
        self.waiting.insert(RequestId(self.last_id), reply);
        RequestId(self.last_id)
    }

    pub fn send(&mut self, replies: Vec<(RequestId, Result<T, ResponseError>)>) {
        for (id, result) in replies {
            _ = self.waiting.remove(&id).expect("a request is answered once").send(result);
        }
    }
}
