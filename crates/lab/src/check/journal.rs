//! What was fed, what the service did, and what came out.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use highwater_metadata::display::Excerpt;
use parking_lot::Mutex;

use super::output_key::{OutputKey, RecordParts};

pub(super) type SharedJournal = Arc<Mutex<Journal>>;
/// An offset for each of some partitions.
pub(super) type Offsets = BTreeMap<i32, i64>;

#[derive(Debug)]
pub(super) struct Journal {
    output_key: OutputKey,
    /// The records in the order of feeding. Everything else names a record by its index here.
    pub records: Vec<FedRecord>,
    by_key: HashMap<Vec<u8>, usize>,
    pub events: Vec<Event>,
    /// The number of the service's latest process, from 1.
    pub process: u32,
    /// The partitions of the input that the service has fetched since `fetched_since`.
    pub fetched: BTreeSet<i32>,
    pub fetched_since: Instant,
    /// Each group's offsets in the input, as the coordinator has confirmed them.
    pub committed: BTreeMap<String, Offsets>,
    /// The group members by id, and the transactional ids, until their process has ended and they are removed.
    pub members: BTreeMap<String, Member>,
    pub transactional_ids: BTreeMap<String, TransactionalId>,
    pub client: ClientFacts,
    /// When the service last wrote to the output, or a record last came out.
    pub active_at: Instant,
    /// When a key last came out for the first time.
    pub progress_at: Instant,
    /// How far the output has been read.
    pub read_to: Offsets,
    /// How many records came out with no key that was fed.
    pub unmatched: usize,
    /// Where such a record did have one.
    pub key_seen_at: Option<OutputKey>,
}

#[derive(Debug)]
pub(super) struct FedRecord {
    pub key: Vec<u8>,
    pub partition: i32,
    /// This is `i64::MAX` until the feeding is acknowledged.
    pub offset: i64,
    pub fed_at: Instant,
    pub copies: Vec<OutputCopy>,
}

/// A committed record in the output.
#[derive(Clone, Copy, Debug)]
pub(super) struct OutputCopy {
    pub partition: i32,
    pub offset: i64,
    pub seen_at: Instant,
}

#[derive(Clone, Debug)]
pub(super) struct Member {
    pub group: String,
    /// The process that had been started last when the member first showed.
    pub process: u32,
    /// When it last got an assignment.
    pub assigned_at: Option<Instant>,
}

#[derive(Clone, Debug)]
pub(super) struct TransactionalId {
    pub process: u32,
    pub timeout: Duration,
    /// The group and the offsets that its open transaction would commit.
    pub pending: Option<(String, Offsets)>,
}

/// What the service's requests have told of its clients.
#[derive(Debug, Default)]
pub(super) struct ClientFacts {
    /// When the latest process sent its first request.
    pub connected_at: Option<Instant>,
    /// The library that ApiVersions named, for each client id.
    pub libraries: BTreeMap<Arc<str>, String>,
    /// The client id that last wrote to the output.
    pub writer: Option<Arc<str>>,
    pub session_timeout: Option<Duration>,
    /// Whether it joins with `group.protocol=consumer`, under which the brokers set the heartbeats and the session.
    pub has_consumer_protocol: bool,
    pub is_transactional: bool,
    pub other_topics_written: BTreeSet<String>,
}

#[derive(Clone, Debug)]
pub(super) struct Event {
    pub at: Instant,
    pub kind: EventKind,
}

#[derive(Clone, Debug)]
pub(super) enum EventKind {
    /// A process of the service was started.
    Start,
    /// A process fetched a partition of the input for the first time.
    Resume {
        partition: i32,
        offset: i64,
    },
    Read {
        partition: i32,
        offsets: Range<i64>,
    },
    Write(Write),
    Commit {
        offsets: Offsets,
        in_transaction: bool,
        reply: Reply,
    },
    EndTransaction {
        commit: bool,
        reply: Reply,
    },
    /// A sentence on a fault, or on the end of a process.
    Note(String),
}

/// One partition's part of a Produce request to the output.
#[derive(Clone, Debug)]
pub(super) struct Write {
    pub records: Vec<usize>,
    pub acks: i16,
    pub is_idempotent: bool,
    pub is_transactional: bool,
    pub reply: Reply,
    pub ended_at: Instant,
}

/// What the service learned of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reply {
    Success,
    Error(i16),
    /// The broker got the request, and the service got no answer.
    Missing,
    NotDelivered,
    NotExpected,
}

impl Journal {
    pub fn new(output_key: OutputKey) -> Self {
        let now = Instant::now();
        Self {
            output_key,
            records: Vec::new(),
            by_key: HashMap::new(),
            events: Vec::new(),
            process: 0,
            fetched: BTreeSet::new(),
            fetched_since: now,
            committed: BTreeMap::new(),
            members: BTreeMap::new(),
            transactional_ids: BTreeMap::new(),
            client: ClientFacts::default(),
            active_at: now,
            progress_at: now,
            read_to: Offsets::new(),
            unmatched: 0,
            key_seen_at: None,
        }
    }

    pub fn add_record(&mut self, key: Vec<u8>, partition: i32) {
        self.by_key.insert(key.clone(), self.records.len());
        self.records.push(FedRecord { key, partition, offset: i64::MAX, fed_at: Instant::now(), copies: Vec::new() });
    }

    pub fn add_output(&mut self, parts: &RecordParts<'_>, copy: OutputCopy) {
        self.active_at = copy.seen_at;
        let Some(index) = self.record_of(parts) else {
            self.unmatched += 1;
            if self.key_seen_at.is_none() {
                let has_key = |place: &OutputKey| place.find(parts).is_some_and(|key| self.by_key.contains_key(&key));
                self.key_seen_at = OutputKey::places_in(parts).into_iter().find(has_key);
            }
            return;
        };
        if !self.records[index].is_out() {
            self.progress_at = copy.seen_at;
        }
        self.records[index].copies.push(copy);
    }

    /// Adds an event, and keeps them in the order of time.
    pub fn add_event(&mut self, at: Instant, kind: EventKind) {
        let place = self.events.partition_point(|event| event.at <= at);
        self.events.insert(place, Event { at, kind });
    }

    pub fn note(&mut self, sentence: impl Into<String>) {
        self.add_event(Instant::now(), EventKind::Note(sentence.into()));
    }

    /// Notes that a process starts, and returns its number.
    pub fn add_process(&mut self) -> u32 {
        self.process += 1;
        self.client.connected_at = None;
        self.forget_fetches();
        self.add_event(Instant::now(), EventKind::Start);
        self.process
    }

    /// Forgets what has been fetched, because the partitions are about to change hands.
    pub fn forget_fetches(&mut self) {
        self.fetched.clear();
        self.fetched_since = Instant::now();
    }

    /// Returns the fed record that an output record came from.
    pub fn record_of(&self, parts: &RecordParts<'_>) -> Option<usize> {
        self.by_key.get(&self.output_key.find(parts)?).copied()
    }

    pub fn is_committed_past(&self, record: &FedRecord) -> bool {
        self.committed.values().any(|offsets| record.is_before(offsets))
    }

    pub fn events_since(&self, since: Instant) -> &[Event] {
        &self.events[self.events.partition_point(|event| event.at < since)..]
    }

    pub fn records_since(&self, since: Instant) -> &[FedRecord] {
        &self.records[self.records.partition_point(|record| record.fed_at < since)..]
    }
}

impl FedRecord {
    pub fn is_out(&self) -> bool {
        !self.copies.is_empty()
    }

    /// Returns whether a consumer that went on from these offsets would not read it.
    pub fn is_before(&self, offsets: &Offsets) -> bool {
        offsets.get(&self.partition).is_some_and(|&offset| offset > self.offset)
    }

    pub fn key_text(&self) -> String {
        String::from_utf8_lossy(&self.key).into_owned()
    }

    /// Returns the key as it goes into a sentence.
    pub fn name(&self) -> String {
        Excerpt(&self.key_text()).to_string()
    }
}
