//! What is remembered of the clients' traffic, within a fixed amount of memory.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use highwater_client::TopicPartition;
use highwater_wire::batch::{Batch, Codec, HEADER_BYTES, RecordRef};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::ApiKey;

use super::advice::Library;
use super::consumers::Consumers;

/// The memory for the history of writes. The oldest are forgotten first.
const MAX_HISTORY_BYTES: usize = 64 << 20;
const MAX_CLOSED_CONNECTIONS: usize = 4096;
/// A batch that is larger when decompressed is judged only as a whole, since all clients wait while it is decoded.
pub(super) const MAX_DECOMPRESSED_BYTES: usize = 16 << 20;

#[derive(Clone, Debug)]
pub(crate) struct Observations {
    /// In the order in which they were observed.
    pub(super) history: VecDeque<Entry>,
    pub(super) consumers: Consumers,
    pub(super) open_connections: HashMap<u64, Connection>,
    /// The latest connections that have ended, and when they did.
    pub(super) closed_connections: VecDeque<(Connection, Instant)>,
    pub(super) forgotten_records: u64,
    /// The requests and batches that could not be decoded.
    pub(super) undecoded: u64,
    history_bytes: usize,
    max_history_bytes: usize,
}

/// The part of a partition's log that a verdict needs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WantedLog {
    pub from: i64,
    /// How many observed batches may be there.
    pub batches: usize,
}

#[derive(Clone, Debug)]
pub(super) enum Entry {
    Attempt(Arc<Attempt>),
    TransactionEnd(Arc<TransactionEnd>),
    TopicDeleted(Arc<str>, Instant),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Client {
    /// Several processes may share it.
    pub id: Arc<str>,
    pub library: Library,
}

#[derive(Clone, Debug)]
pub(super) struct Connection {
    pub client: Client,
    pub broker: i32,
    /// The requests that wait for an answer and that may hold up a retry, each with the time of its arrival.
    pub unanswered: VecDeque<(ApiKey, Instant)>,
    /// Whether a fault kept its latest request from being answered.
    pub is_broken: bool,
}

/// Who sent a request, where to, and when.
#[derive(Clone, Debug)]
pub(super) struct Request {
    pub client: Client,
    pub connection: u64,
    pub broker: i32,
    pub sent: Instant,
    /// When the client was answered, or when it became certain that it would not be.
    pub ended: Instant,
    /// A record whose timestamp has these low bits or later ones may have been made after the client knew the outcome.
    pub ended_timestamp: u32,
    /// The fault that touched this very request.
    pub fault: Option<Arc<str>>,
}

/// One batch of one Produce request.
#[derive(Debug)]
pub(super) struct Attempt {
    pub request: Request,
    pub partition: TopicPartition,
    pub acks: i16,
    pub batch: BatchId,
    pub is_transactional: bool,
    /// This is empty if the batch could not be decoded.
    pub records: Box<[Fingerprint]>,
    /// The start of the first record's key. It is kept only if the batch was not acknowledged.
    pub first_key: Option<Box<str>>,
    pub answer: Answer,
    /// Where the broker said that it put the batch, whether or not the client heard that.
    pub offset: Option<i64>,
}

/// What the client learned about an attempt.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Answer {
    Acknowledged,
    /// An error from the broker.
    Error(ResponseError),
    /// An error from a fault. The broker never saw the request.
    Injected(ResponseError),
    /// The connection ended first.
    Missing,
    /// The client sent it with `acks=0`.
    NotExpected,
}

/// An EndTxn request that the coordinator may have carried out.
#[derive(Debug)]
pub(super) struct TransactionEnd {
    pub request: Request,
    pub producer: (i64, i16),
    pub commits: bool,
    /// Whether the coordinator reported success, even if the client did not hear that.
    pub succeeded: bool,
    pub is_acknowledged: bool,
}

/// Identifies a batch in a request and in the log. A broker changes none of this, except by compaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct BatchId {
    checksum: u32,
    base_timestamp: i64,
    pub count: i32,
    /// The producer id and epoch, if the producer is idempotent.
    pub producer: Option<(i64, i16)>,
    pub sequence: i32,
}

/// Identifies a record, however it is batched and compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Fingerprint {
    /// A hash of the key and the value.
    pub content: u64,
    pub headers: u32,
    /// The low bits of the timestamp.
    pub timestamp: u32,
}

impl Default for Observations {
    fn default() -> Self {
        Self::with_limit(MAX_HISTORY_BYTES)
    }
}

impl Observations {
    pub(super) fn with_limit(max_history_bytes: usize) -> Self {
        Self {
            history: VecDeque::new(),
            consumers: Consumers::default(),
            open_connections: HashMap::new(),
            closed_connections: VecDeque::new(),
            forgotten_records: 0,
            undecoded: 0,
            history_bytes: 0,
            max_history_bytes,
        }
    }

    /// Returns the logs that have to be read to judge these observations.
    pub fn wanted_logs(&self) -> BTreeMap<TopicPartition, WantedLog> {
        let written = self.attempts().map(|attempt| (&attempt.partition, attempt.offset.unwrap_or(0)));
        let skipped = self.consumers.skips().map(|(partition, skip)| (partition, skip.offsets.start));
        let mut wanted = BTreeMap::new();
        for (partition, from) in written.chain(skipped) {
            let log = wanted.entry(partition.clone()).or_insert(WantedLog { from, batches: 0 });
            log.from = log.from.min(from);
            log.batches += 1;
        }
        wanted
    }

    pub(super) fn add(&mut self, entry: Entry) {
        if let Entry::TopicDeleted(topic, _) = &entry {
            self.consumers.forget_topic(topic);
        }
        self.history_bytes += entry.bytes();
        self.history.push_back(entry);
        while self.history_bytes > self.max_history_bytes
            && let Some(oldest) = self.history.pop_front()
        {
            self.history_bytes -= oldest.bytes();
            if let Entry::Attempt(attempt) = oldest {
                self.forgotten_records += attempt.count() as u64;
            }
        }
    }

    pub(super) fn close_connection(&mut self, number: u64, now: Instant) {
        let Some(connection) = self.open_connections.remove(&number) else { return };
        if self.closed_connections.len() == MAX_CLOSED_CONNECTIONS {
            self.closed_connections.pop_front();
        }
        self.closed_connections.push_back((connection, now));
    }

    pub(super) fn attempts(&self) -> impl Iterator<Item = &Attempt> {
        self.history.iter().filter_map(|entry| match entry {
            Entry::Attempt(attempt) => Some(&**attempt),
            _ => None,
        })
    }
}

impl Entry {
    /// Estimates its memory, with what the allocator and the queue add.
    fn bytes(&self) -> usize {
        const OVERHEAD: usize = 160;
        OVERHEAD
            + match self {
                Self::Attempt(attempt) => {
                    let names = attempt.partition.topic().len() + attempt.request.client.id.len();
                    size_of::<Attempt>() + size_of_val(&*attempt.records) + names
                }
                Self::TransactionEnd(end) => size_of::<TransactionEnd>() + end.request.client.id.len(),
                Self::TopicDeleted(topic, _) => topic.len(),
            }
    }
}

impl Attempt {
    /// Returns how many records it has.
    pub fn count(&self) -> i64 {
        self.batch.count.max(0).into()
    }
}

impl Answer {
    /// Returns whether the client has a reason to send the batch again.
    pub fn is_failure(self) -> bool {
        !matches!(self, Self::Acknowledged | Self::NotExpected)
    }

    pub fn error(self) -> Option<ResponseError> {
        match self {
            Self::Error(error) | Self::Injected(error) => Some(error),
            _ => None,
        }
    }

    /// Returns whether the answer alone proves that the batch was not appended.
    pub fn rules_out_append(self) -> bool {
        use ResponseError::*;
        match self {
            Self::Injected(_) => true,
            Self::Error(error) => !matches!(
                error,
                NotLeaderOrFollower
                    | RequestTimedOut
                    | NotEnoughReplicasAfterAppend
                    | KafkaStorageError
                    | UnknownServerError
            ),
            _ => false,
        }
    }
}

impl BatchId {
    pub fn of(batch: Batch<'_>) -> Self {
        let codec = batch.codec().ok().filter(|codec| *codec != Codec::None);
        let records =
            codec.and_then(|codec| codec.decompress(&batch.bytes()[HEADER_BYTES..], MAX_DECOMPRESSED_BYTES).ok());
        Self::of_decompressed(batch, &records.unwrap_or_default())
    }

    /// Like [`Self::of`], for a caller who has the records of a compressed batch already.
    pub fn of_decompressed(batch: Batch<'_>, decompressed: &[u8]) -> Self {
        let records = if batch.codec() == Ok(Codec::None) { &batch.bytes()[HEADER_BYTES..] } else { decompressed };
        Self {
            // The batch's own checksum covers the greatest timestamp and the codec, which a broker may replace.
            checksum: if records.len() <= MAX_DECOMPRESSED_BYTES { crc32c::crc32c(records) } else { 0 },
            base_timestamp: batch.base_timestamp(),
            count: batch.record_count(),
            producer: batch.producer().map(|producer| (producer.id, producer.epoch)),
            sequence: batch.base_sequence(),
        }
    }
}

impl Fingerprint {
    pub fn of(record: &RecordRef<'_>) -> Self {
        // Two checksums with different polynomials make 64 bits, and both run in hardware. With 32 bits, some of
        // millions of records would be equal by chance.
        let (mut high, mut low) = (0, 0);
        for field in [record.key, record.value] {
            high = append_field(high, field);
            let mut hasher = crc32fast::Hasher::new_with_initial(low);
            hasher.update(field.unwrap_or_default());
            low = hasher.finalize();
        }
        let headers = record.headers().fold(0, |sum, (name, value)| append_field(append_field(sum, Some(name)), value));
        Self { content: (u64::from(high) << 32) | u64::from(low), headers, timestamp: record.timestamp as u32 }
    }
}

/// Adds a field to a checksum. Its length is mixed in, so that null, empty and shifted fields all differ.
fn append_field(checksum: u32, field: Option<&[u8]>) -> u32 {
    match field {
        Some(bytes) => crc32c::crc32c_append(checksum.wrapping_add(bytes.len() as u32 + 1), bytes),
        None => !checksum.rotate_left(1),
    }
}
