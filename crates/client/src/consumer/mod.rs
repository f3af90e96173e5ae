//! The consumer, which reads records alone or in a group.
//!
//! A background task prefetches each partition into a bounded queue, which [`Consumer::poll`] drains. Another task
//! maintains the group membership, and passes each change of assignment to the next poll.

mod assignor;
mod commit;
mod completed_fetch;
mod config;
mod control;
mod cursor;
mod error;
mod fetch_session;
mod fetcher;
mod group;
mod listener;
mod poll;
mod read_replica;
mod record;
mod requests;
mod state;
mod subscription;

use std::collections::BTreeSet;
use std::fmt;
use std::future::poll_fn;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::Stream;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

pub use assignor::Assignor;
pub use commit::Commit;
pub use config::{ConsumerBuilder, GroupProtocol, OffsetReset};
pub use control::Control;
pub use error::ConsumeError;
pub use listener::RebalanceListener;
pub use record::{ConsumerRecord, Deserializer, Header, Utf8};

pub use crate::coordinator::GroupMetadata;
pub use crate::offsets::IsolationLevel;

use self::config::ConsumerConfig;
use self::fetcher::Fetcher;
use self::listener::{Listener, ListenerFuture, NoopListener, RebalanceEvent};
use self::state::Shared;
use self::subscription::Subscribed;
use crate::Raw;
use crate::cluster::Cluster;
use crate::coordinator::Membership;
use crate::partition::TopicPartition;

/// Reads records, by [`poll`](Self::poll) or as a [`Stream`] that never ends. Commits, seeks and pauses are the methods
/// of [`Control`].
///
/// It rides out broker failures by itself, so an unreachable cluster looks like a quiet one. Dropping it leaves the
/// group without committing; [`close`](Self::close) is the orderly way.
///
/// ```no_run
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// use std::time::Duration;
/// use highwater_client::Consumer;
///
/// let mut consumer = Consumer::builder("localhost:9092").group("billing").build()?;
/// consumer.subscribe(["orders"])?;
/// for record in consumer.poll(Duration::from_secs(10)).await? {
///     println!("{} at {}: {:?}", record.partition, record.offset, record.value);
/// }
/// consumer.close().await?;
/// # Ok(()) }
/// ```
pub struct Consumer<KD = Raw, VD = Raw> {
    control: Control,
    deserializers: (KD, VD),
    /// The lock is never contended, and only makes the consumer `Sync`.
    listening: Mutex<Listening>,
    next_auto_commit: Option<Instant>,
    member: Option<Task>,
    runtime: Handle,
    background: Task,
}

/// A task that cleans up after itself when it is told to stop, which dropping this does too.
struct Task {
    stop: CancellationToken,
    handle: JoinHandle<()>,
}

/// The listener, or the future that has it.
type Listening = (Option<Box<dyn Listener>>, Option<ListenerFuture>);

impl Consumer {
    /// Starts from `bootstrap.servers`: one or more `HOST:PORT`, separated by commas.
    pub fn builder(bootstrap_servers: impl Into<String>) -> ConsumerBuilder {
        ConsumerBuilder::new(bootstrap_servers.into())
    }
}

impl<KD, VD> Consumer<KD, VD> {
    /// Shares these topics with the rest of the group, in place of any earlier ones. The first poll joins the group.
    pub fn subscribe<T: AsRef<str>>(&mut self, topics: impl IntoIterator<Item = T>) -> Result<(), ConsumeError> {
        self.change_subscription(Subscribed::topics(topics)?)
    }

    /// Like [`subscribe`](Self::subscribe), for every topic whose whole name matches a regular expression in RE2's syntax.
    /// It creates no topics.
    ///
    /// Under [`GroupProtocol::Consumer`] the coordinator does the matching, and follows new topics. A classic member
    /// looks for them every `metadata.max.age.ms`, and leaves out internal topics.
    pub fn subscribe_pattern(&mut self, pattern: &str) -> Result<(), ConsumeError> {
        self.change_subscription(Subscribed::pattern(pattern)?)
    }

    /// Subscribes for the first time, with a listener. It stays through later subscriptions, until `unsubscribe`.
    pub fn subscribe_with<T: AsRef<str>>(
        &mut self,
        topics: impl IntoIterator<Item = T>,
        listener: impl RebalanceListener,
    ) -> Result<(), ConsumeError> {
        self.subscribe_first(Subscribed::topics(topics)?, Box::new(listener))
    }

    /// Like [`subscribe_with`](Self::subscribe_with), for a [pattern](Self::subscribe_pattern).
    pub fn subscribe_pattern_with(
        &mut self,
        pattern: &str,
        listener: impl RebalanceListener,
    ) -> Result<(), ConsumeError> {
        self.subscribe_first(Subscribed::pattern(pattern)?, Box::new(listener))
    }

    /// Reads exactly these partitions, without joining a group. One that is new starts at the group's committed offset
    /// if there is one, and otherwise by `auto.offset.reset`.
    pub fn assign(&mut self, partitions: impl IntoIterator<Item = TopicPartition>) -> Result<(), ConsumeError> {
        if self.member.is_some() {
            return Err(ConsumeError::Misuse("a subscribed consumer cannot also assign partitions"));
        }
        let wanted = BTreeSet::from_iter(partitions);
        let shared = &self.control.shared;
        let mut unwanted = self.assignment();
        unwanted.retain(|partition| !wanted.contains(partition));
        if shared.config.auto_commit && !unwanted.is_empty() {
            drop(self.commit_async());
        }
        shared.remove(&unwanted);
        shared.state.lock().add(wanted.into_iter().map(|partition| (partition, None)));
        shared.wake_fetcher.notify_one();
        Ok(())
    }

    /// Gives up every partition, after auto-commit and the listener's `on_revoked`, and leaves the group. The
    /// partitions of a static member stay reserved for a session timeout.
    ///
    /// It does all of that even if a step fails, and returns the first error.
    pub async fn unsubscribe(&mut self) -> Result<(), ConsumeError> {
        let shared = self.control.shared.clone();
        let mut result = Ok(());
        let mut committing = false;
        // The group task may deliver another event meanwhile, so this loops until none is left.
        loop {
            if let Err(error) = poll_fn(|context| self.poll_listener(context)).await {
                result = result.and(Err(error));
                continue;
            }
            let owned = self.assignment();
            if owned.is_empty() {
                break;
            }
            committing = shared.config.auto_commit;
            shared.state.lock().event.get_or_insert(RebalanceEvent::Revoked(owned));
        }
        let commits = shared.state.lock().commits.latest();
        let committed = commits.await;
        if committing {
            result = result.and(committed);
        }
        if let Some(member) = &mut self.member {
            member.finish().await;
        }
        self.member = None;
        self.listening.get_mut().0 = Some(Box::new(NoopListener));
        let mut state = shared.state.lock();
        shared.refresher.set_create_topics(shared.config.create_topics);
        state.subscription = None;
        state.event = None;
        state.error = None;
        state.joining = false;
        state.membership = Membership::NONE;
        result
    }

    /// Unsubscribes, and closes the fetch sessions and the connections.
    pub async fn close(mut self) -> Result<(), ConsumeError> {
        let result = self.unsubscribe().await;
        self.background.finish().await;
        result
    }

    fn subscribe_first(&mut self, subscribed: Subscribed, listener: Box<dyn Listener>) -> Result<(), ConsumeError> {
        if self.member.is_some() {
            return Err(ConsumeError::Misuse("the listener cannot change while the consumer is subscribed"));
        }
        self.change_subscription(subscribed)?;
        self.listening.get_mut().0 = Some(listener);
        Ok(())
    }

    fn change_subscription(&mut self, subscribed: Subscribed) -> Result<(), ConsumeError> {
        let shared = &self.control.shared;
        let group = shared.coordinator()?.group();
        if shared.config.protocol == GroupProtocol::Classic {
            subscribed.compile()?;
        }
        let mut state = shared.state.lock();
        if self.member.is_none() {
            if !state.cursors.is_empty() {
                return Err(ConsumeError::Misuse("a consumer with assigned partitions cannot also subscribe"));
            }
            state.last_poll = None;
            let stop = CancellationToken::new();
            let handle = self.runtime.spawn(group::run(shared.clone(), &group, subscribed.clone(), stop.clone()));
            self.member = Some(Task { stop, handle });
        }
        // A pattern must not bring back a topic that it matched and that has been deleted.
        let is_pattern = matches!(subscribed, Subscribed::Pattern(_));
        shared.refresher.set_create_topics(shared.config.create_topics && !is_pattern);
        state.subscription = Some(subscribed);
        shared.wake_group.notify_one();
        Ok(())
    }

    fn start(runtime: Handle, cluster: Arc<Cluster>, config: ConsumerConfig, deserializers: (KD, VD)) -> Self {
        let next_auto_commit = config.auto_commit.then(|| Instant::now() + config.auto_commit_interval);
        let shared = Shared::new(cluster, config);
        let control = Control { shared: shared.clone() };
        let stop = CancellationToken::new();
        let handle = runtime.spawn(run_background(shared, stop.clone()));
        Self {
            control,
            deserializers,
            listening: Mutex::new((Some(Box::new(NoopListener)), None)),
            next_auto_commit,
            member: None,
            runtime,
            background: Task { stop, handle },
        }
    }
}

impl<KD: Deserializer, VD: Deserializer> Consumer<KD, VD> {
    /// Returns up to `max.poll.records` records as soon as there are any, or none after `timeout`.
    ///
    /// It is cancel-safe: if the future is dropped, no record is lost and no position has moved.
    pub async fn poll(
        &mut self,
        timeout: Duration,
    ) -> Result<Vec<ConsumerRecord<KD::Output, VD::Output>>, ConsumeError> {
        let limit = self.control.shared.config.max_poll_records;
        let mut records = Vec::new();
        let polling = poll_fn(|context| self.poll_records(context, limit, &mut records));
        tokio::time::timeout(timeout, polling).await.unwrap_or(Ok(()))?;
        Ok(records)
    }
}

/// Each item is a poll of one record, so a commit covers exactly the records that were yielded.
impl<KD: Deserializer, VD: Deserializer> Stream for Consumer<KD, VD> {
    type Item = Result<ConsumerRecord<KD::Output, VD::Output>, ConsumeError>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let mut records = Vec::new();
        let result = ready!(self.get_mut().poll_records(context, 1, &mut records));
        Poll::Ready(result.map(|()| records.pop()).transpose())
    }
}

impl<KD, VD> Unpin for Consumer<KD, VD> {}

impl<KD, VD> Deref for Consumer<KD, VD> {
    type Target = Control;

    fn deref(&self) -> &Control {
        &self.control
    }
}

impl<KD, VD> fmt::Debug for Consumer<KD, VD> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Consumer").field("assignment", &self.assignment()).finish_non_exhaustive()
    }
}

impl Task {
    async fn finish(&mut self) {
        self.stop.cancel();
        let _ = (&mut self.handle).await;
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.stop.cancel();
    }
}

/// Fetches, refreshes metadata and commits until `stop`, and then closes the fetch sessions.
async fn run_background(shared: Arc<Shared>, stop: CancellationToken) {
    let mut fetcher = Fetcher::new(shared.clone());
    let running = async {
        tokio::join!(
            fetcher.run(),
            shared.refresher.run(),
            refresh_periodically(&shared),
            commit::run(&shared),
            wake_poller_periodically(&shared)
        )
    };
    tokio::select! {
        biased;
        () = stop.cancelled() => {}
        _ = running => {}
    }
    fetcher.close().await;
}

/// Refreshes the leaders every `metadata.max.age.ms`. A leader that is cut off from the controller does not learn that
/// it is replaced, so it answers with no records and no error.
async fn refresh_periodically(shared: &Shared) {
    loop {
        tokio::time::sleep(shared.cluster.config.metadata_max_age).await;
        shared.state.lock().cursors.keys().for_each(|partition| shared.refresher.request(&partition.topic));
    }
}

/// Periodically wakes a poll that waits for records, so that it counts as active and auto-commits. A cancelled poll
/// does neither.
async fn wake_poller_periodically(shared: &Shared) {
    let config = &shared.config;
    let interval = config.auto_commit_interval.min(config.max_poll_interval) / 4;
    while config.group.is_some() {
        tokio::time::sleep(interval.max(Duration::from_millis(10))).await;
        shared.state.lock().wake_poller();
    }
}
