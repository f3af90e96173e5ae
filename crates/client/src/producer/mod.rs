//! Sending records.
//!
//! A [`Record`] passes a [`Serializer`] and a [`Partitioner`], and is copied into its partition's open batch. A
//! background task sends the batches, retries them, and resolves each record's [`Delivery`].

mod accumulator;
mod batch;
mod config;
mod delivery;
mod link;
mod partitioner;
mod queue;
mod record;
mod sender;
#[cfg(test)]
mod tests;
mod transaction;
mod transaction_error;
mod transaction_requests;
mod transaction_state;

use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

pub use config::{Acks, Compression, ProducerBuilder, TransactionProtocol};
pub use delivery::{Delivery, Receipt, SendCause, SendError};
pub use partitioner::{DefaultPartitioner, Partitioner, Placement, RoundRobin, UniformSticky, murmur2};
pub use record::{Field, Null, Record, Serializer};
pub use transaction_error::{TransactionCause, TransactionError};

use self::accumulator::{Accumulator, Appended};
use self::batch::Entry;
use self::config::ProducerConfig;
use self::record::Envelope;
use self::sender::Sender;
use self::transaction::{PendingSend, Transactions};
use crate::Raw;
use crate::cluster::Cluster;
use crate::error::Error;
use crate::refresher::Refresher;

/// Sends records in batches. By default each is stored once, on every in-sync replica, in the order of the calls.
///
/// To share it between tasks, put it in an [`Arc`]. When it is dropped, it goes on delivering what it has accepted for as
/// long as the runtime lives; [`close`](Self::close) waits for that.
///
/// ```no_run
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// use highwater_client::{Producer, Record};
///
/// let producer = Producer::builder("localhost:9092").build()?;
/// let delivery = producer.send(Record::new("orders").key("customer-7").value("3 apples")).await?;
/// let receipt = delivery.await?;
/// println!("partition {}, offset {:?}", receipt.partition, receipt.offset);
/// producer.close().await;
/// # Ok(()) }
/// ```
pub struct Producer<KS = Raw, VS = Raw> {
    shared: Arc<Shared>,
    serializers: (KS, VS),
}

/// What a producer has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProducerStats {
    /// Records that were delivered.
    pub records: u64,
    /// The batches that held them.
    pub batches: u64,
    /// The size of those batches, before compression.
    pub bytes: u64,
    /// Records that were accepted and then failed.
    pub failed_records: u64,
    /// Attempts at a batch that failed and were retried.
    pub retries: u64,
    /// How much of `buffer.memory` is in use.
    pub buffered_bytes: usize,
}

struct Shared {
    cluster: Arc<Cluster>,
    config: ProducerConfig,
    refresher: Refresher,
    accumulator: Mutex<Accumulator>,
    /// This is `None` without a transactional id.
    transactions: Option<Transactions>,
    wake_sender: Notify,
    /// Callers that wait for memory queue on this lock, in order of arrival.
    line: tokio::sync::Mutex<()>,
    /// Tells the caller at the head of the line that memory was freed.
    room: Notify,
}

/// Counts a caller as blocked for as long as it waits, however the wait ends.
struct Blocked<'a>(&'a Shared);

impl Producer {
    /// Starts from `bootstrap.servers`: one or more `HOST:PORT`, separated by commas.
    pub fn builder(bootstrap_servers: impl Into<String>) -> ProducerBuilder {
        ProducerBuilder::new(bootstrap_servers.into())
    }
}

impl<KS, VS> Producer<KS, VS> {
    /// Accepts a record, and returns the future of its partition and offset.
    ///
    /// This waits only for a new topic's metadata and for room in the buffer, for at most `max.block.ms`. Await it for
    /// each record, but await the [`Delivery`] later, or batches will hold one record each.
    ///
    /// If this call fails or is cancelled, the record is certainly not stored.
    ///
    /// A transactional producer accepts records only in an open transaction. If one fails, here or in its delivery, that
    /// transaction can only be aborted.
    pub async fn send<K: Field<KS>, V: Field<VS>>(&self, record: Record<'_, K, V>) -> Result<Delivery, SendError> {
        // A loop of sends that never waits must still let the sender run on this thread.
        tokio::task::coop::consume_budget().await;
        let pending = PendingSend::begin(&self.shared)?;
        let result = self.accept(record, pending.as_ref().map(PendingSend::transaction)).await;
        if let (Some(pending), Err(error)) = (&pending, &result) {
            pending.fail(error);
        }
        result
    }

    /// Serializes and appends a record. `transaction` is the number of the transaction that it must be part of.
    #[inline]
    async fn accept<K: Field<KS>, V: Field<VS>>(
        &self,
        record: Record<'_, K, V>,
        transaction: Option<u64>,
    ) -> Result<Delivery, SendError> {
        let Record { envelope, key, value } = record;
        let unserializable = |error: crate::BoxError| SendError::not_stored(SendCause::Serialize(error.into()));
        let key = key.to_bytes(&self.serializers.0, envelope.topic).map_err(unserializable)?;
        let value = value.to_bytes(&self.serializers.1, envelope.topic).map_err(unserializable)?;
        let timestamp = envelope.timestamp.unwrap_or_else(wall_clock);
        let entry =
            Entry { timestamp, key: key.as_deref(), value: value.as_deref(), headers: &envelope.headers, transaction };
        let accepted = match self.shared.try_append(&envelope, &entry, false) {
            Ok(Appended::Accepted { delivery, .. }) => Ok(delivery),
            Err(cause) if !matches!(cause, SendCause::NoSuchPartition { .. }) => Err(cause),
            // Boxed, so that the rare wait does not enlarge every call's future.
            _ => Box::pin(self.shared.append_waiting(&envelope, &entry)).await,
        };
        accepted.map_err(SendError::not_stored)
    }

    /// Sends every record accepted so far without lingering, and waits until each is delivered or has failed.
    ///
    /// Failures are reported by each [`Delivery`], and counted in [`stats`](Self::stats).
    pub async fn flush(&self) {
        self.shared.flush().await;
    }

    /// Refuses further records, flushes, and closes the connections. It does not end an open transaction, which then
    /// holds back `read_committed` consumers until it times out.
    pub async fn close(&self) {
        self.shared.close();
        self.flush().await;
    }

    /// Returns the counts so far.
    pub fn stats(&self) -> ProducerStats {
        self.shared.accumulator.lock().stats
    }

    fn start(
        runtime: &tokio::runtime::Handle,
        cluster: Arc<Cluster>,
        config: ProducerConfig,
        partitioner: Box<dyn Partitioner>,
        serializers: (KS, VS),
    ) -> Self {
        let shared = Arc::new(Shared {
            refresher: Refresher::new(cluster.clone(), true),
            accumulator: Mutex::new(Accumulator::new(config.clone(), partitioner)),
            transactions: config.transactional_id.as_deref().map(|id| Transactions::new(&cluster, id)),
            cluster,
            config,
            wake_sender: Notify::new(),
            line: tokio::sync::Mutex::new(()),
            room: Notify::new(),
        });
        let sender = Sender::new(shared.clone());
        let background = shared.clone();
        runtime.spawn(async move {
            tokio::select! {
                () = sender.run() => {}
                () = background.refresher.run() => {}
                () = transaction::add_partitions(&background) => {}
            }
            background.cluster.disconnect();
        });
        Self { shared, serializers }
    }
}

impl<KS, VS> Drop for Producer<KS, VS> {
    fn drop(&mut self) {
        self.shared.close();
    }
}

impl<KS, VS> fmt::Debug for Producer<KS, VS> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Producer").field("stats", &self.stats()).finish_non_exhaustive()
    }
}

impl Shared {
    fn try_append(
        &self,
        envelope: &Envelope<'_>,
        entry: &Entry<'_>,
        first_in_line: bool,
    ) -> Result<Appended, SendCause> {
        let mut accumulator = self.accumulator.lock();
        if accumulator.blocked_senders > 0 && !first_in_line {
            return Ok(Appended::NeedsRoom);
        }
        let appended = accumulator.append(envelope.topic, envelope.partition, entry, Instant::now);
        drop(accumulator);
        if let Ok(Appended::Accepted { wake: true, .. }) = appended {
            self.wake_sender.notify_one();
        }
        appended
    }

    async fn append_waiting(&self, envelope: &Envelope<'_>, entry: &Entry<'_>) -> Result<Delivery, SendCause> {
        let start = Instant::now();
        let allowed = self.config.max_block;
        let remaining = || allowed.saturating_sub(start.elapsed());
        let topic = Arc::from(envelope.topic);
        let mut refreshed = false;
        loop {
            let appended = match self.try_append(envelope, entry, false) {
                Ok(Appended::NeedsRoom) => (timeout(remaining(), self.append_in_line(envelope, entry)).await)
                    .unwrap_or(Err(SendCause::BufferFull { waited: allowed })),
                appended => appended,
            };
            match appended {
                Ok(Appended::Accepted { delivery, .. }) => return Ok(delivery),
                // The partition may have been added since the last refresh.
                Err(SendCause::NoSuchPartition { .. }) if !refreshed => {}
                Err(cause) => return Err(cause),
                Ok(_) => {}
            }
            let late =
                |_| Error::timed_out("waiting for the topic", allowed, self.cluster.metadata().topic(&topic).err());
            timeout(remaining(), self.learn(&topic)).await.map_err(late)??;
            refreshed = true;
        }
    }

    async fn append_in_line(&self, envelope: &Envelope<'_>, entry: &Entry<'_>) -> Result<Appended, SendCause> {
        let _blocked = Blocked::new(self);
        let _turn = self.line.lock().await;
        loop {
            match self.try_append(envelope, entry, true)? {
                Appended::NeedsRoom => self.room.notified().await,
                appended => return Ok(appended),
            }
        }
    }

    /// Refreshes until the topic is described.
    async fn learn(&self, topic: &Arc<str>) -> Result<(), Error> {
        let mut changes = self.cluster.watch();
        loop {
            self.refresher.request(topic);
            let _ = changes.changed().await;
            // Read under the lock, so that it cannot be older than what the sender has applied.
            let mut accumulator = self.accumulator.lock();
            let metadata = self.cluster.metadata();
            match metadata.topic(topic) {
                _ if accumulator.closed => return Ok(()),
                Ok(_) => {
                    accumulator.add_topic(topic, &metadata, Instant::now());
                    return Ok(());
                }
                Err(error) if !error.is_retriable() => return Err(error),
                Err(_) => {}
            }
        }
    }

    async fn flush(&self) {
        let outcomes = self.accumulator.lock().flush();
        self.wake_sender.notify_one();
        for outcome in outcomes {
            let _ = Delivery::new(outcome, 0).await;
        }
    }

    fn close(&self) {
        self.accumulator.lock().closed = true;
        self.wake_sender.notify_one();
        self.room.notify_one();
    }
}

impl<'a> Blocked<'a> {
    fn new(shared: &'a Shared) -> Self {
        shared.accumulator.lock().blocked_senders += 1;
        // Lingering batches hold memory, and must be sent now.
        shared.wake_sender.notify_one();
        Self(shared)
    }
}

impl Drop for Blocked<'_> {
    fn drop(&mut self) {
        self.0.accumulator.lock().blocked_senders -= 1;
    }
}

fn wall_clock() -> i64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .map_or(0, |elapsed| elapsed.as_secs() as i64 * 1000 + i64::from(elapsed.subsec_millis()))
}
