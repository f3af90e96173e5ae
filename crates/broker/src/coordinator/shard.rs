//! What the runtime needs from one kind of coordinator.

use std::sync::Arc;

use bytes::BytesMut;
use highwater_metadata::{MetadataImage, MonotonicTime, Offset, Timestamp};
use highwater_wire::batch::RecordRef;
use kafka_protocol::ResponseError;
use tokio::sync::oneshot;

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

    /// Applies the next record of the log, and returns whether its format is known.
    fn replay(loader: &mut Self::Loader, record: &RecordRef<'_>) -> bool;

    fn start(loader: Self::Loader, shared: Arc<Self::Shared>, image: Arc<MetadataImage>, now: Now) -> Self;

    /// Answers a command that no shard will see.
    fn reject(command: Self::Command, error: ResponseError);

    fn handle_command(&mut self, command: Self::Command, now: Now);

    fn handle_high_watermark(&mut self, high_watermark: Offset, now: Now);

    fn handle_metadata(&mut self, image: Arc<MetadataImage>);

    /// Says that another broker may have taken over. The shard must serve nothing until a new write of its own commits.
    fn require_leadership_check(&mut self, now: Now);

    /// Returns whether no leadership check is outstanding.
    fn is_confirmed(&self) -> bool;

    /// Does what is due, and writes its batches. `append` returns the new log end, or `None` if the log took nothing.
    fn poll(&mut self, now: Now, append: impl FnMut(BytesMut) -> Option<Offset>);

    /// Returns when [`Self::poll`] next has something to do.
    fn poll_timeout(&self) -> Option<MonotonicTime>;
}

/// The channel on which a shard answers one command.
pub type Reply<T> = oneshot::Sender<Result<T, ResponseError>>;

/// The current time. Sessions use the monotonic clock. Stored timestamps, and so retention, use the wall clock.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub moment: MonotonicTime,
    pub wall: Timestamp,
}
