//! Joins each attempt to write with its place in the log and the end of its transaction.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Deref;
use std::time::{Duration, Instant};

use highwater_client::TopicPartition;

use super::log::{LogState, PartitionLog, StoredBatch};
use super::observations::{Answer, Attempt, BatchId, Entry, Observations, Request, TransactionEnd};

/// For this long after a topic's deletion, a broker may still have appended to its old log.
const DELETION_DELAY: Duration = Duration::from_secs(5);

/// The attempts to write to topics that have not been deleted since, in the order in which they were sent.
pub(super) struct Writes<'a> {
    pub all: Vec<Write<'a>>,
    /// The indexes of each partition's writes, in order.
    pub by_partition: BTreeMap<&'a TopicPartition, Vec<usize>>,
    /// How many acknowledged records went with each deleted topic.
    pub deleted: BTreeMap<&'a str, i64>,
    first_use_of_connection: HashMap<u64, Instant>,
    first_use_of_producer: HashMap<i64, Instant>,
}

pub(super) struct Write<'a> {
    pub attempt: &'a Attempt,
    pub place: Place,
    /// Whether the client meant its records to stay. That is false in a transaction that it is not known to have
    /// committed.
    pub is_final: bool,
    /// The request whose failure gave the client a reason to send the records again: the write, or its commit.
    pub failure: Option<&'a Request>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    Stored {
        offset: i64,
        is_visible: bool,
    },
    Absent,
    /// Clean-up may have removed it, or that part of the log could not be read.
    Unknown,
}

impl<'a> Writes<'a> {
    pub fn new(observations: &'a Observations, logs: &BTreeMap<TopicPartition, LogState>) -> Self {
        let mut deletions = HashMap::new();
        let mut ends = Vec::new();
        for entry in &observations.history {
            match entry {
                Entry::TopicDeleted(topic, at) => _ = deletions.insert(&**topic, *at),
                Entry::TransactionEnd(end) => ends.push(&**end),
                Entry::Attempt(_) => {}
            }
        }
        let mut attempts = Vec::from_iter(observations.attempts());
        attempts.sort_by_key(|attempt| attempt.request.sent);
        let mut writes = Self {
            all: Vec::new(),
            by_partition: BTreeMap::new(),
            deleted: BTreeMap::new(),
            first_use_of_connection: HashMap::new(),
            first_use_of_producer: HashMap::new(),
        };
        for attempt in attempts {
            let topic = attempt.partition.topic();
            if deletions.get(topic).is_none_or(|&at| attempt.request.sent > at) {
                writes.push(attempt);
            } else if attempt.answer == Answer::Acknowledged {
                *writes.deleted.entry(topic).or_default() += attempt.count();
            }
        }
        for (&partition, indexes) in &writes.by_partition {
            let log = match logs.get(partition) {
                Some(LogState::Read(log)) => Some(log),
                _ => None,
            };
            place(&mut writes.all, indexes, log, deletions.get(partition.topic()).map(|&at| at + DELETION_DELAY));
        }
        writes.end_transactions(ends);
        writes
    }

    /// Returns whether one process may have sent both. A client id does not tell, since processes often share one. But
    /// a producer has one connection to a broker and one producer id at a time.
    pub fn may_share_sender(&self, earlier: &Attempt, later: &Attempt) -> bool {
        let (first, second) = (&earlier.request, &later.request);
        let had_other_connection = first.connection != second.connection
            && first.broker == second.broker
            && self.first_use_of_connection[&second.connection] < first.sent;
        let had_other_producer = match (earlier.batch.producer, later.batch.producer) {
            (Some((one, _)), Some((other, _))) => one != other && self.first_use_of_producer[&other] < first.sent,
            (one, other) => one.is_some() != other.is_some(),
        };
        first.client.id == second.client.id && !had_other_connection && !had_other_producer
    }

    /// Returns the indexes of the later writes to the same partition.
    pub fn after(&self, index: usize) -> &[usize] {
        let indexes = &self.by_partition[&self.all[index].partition];
        &indexes[indexes.partition_point(|&other| other <= index)..]
    }

    fn push(&mut self, attempt: &'a Attempt) {
        let request = &attempt.request;
        self.first_use_of_connection.entry(request.connection).or_insert(request.sent);
        if let Some((id, _)) = attempt.batch.producer {
            self.first_use_of_producer.entry(id).or_insert(request.sent);
        }
        self.by_partition.entry(&attempt.partition).or_default().push(self.all.len());
        let failure = attempt.answer.is_failure().then_some(request);
        self.all.push(Write { attempt, place: Place::Unknown, is_final: !attempt.is_transactional, failure });
    }

    /// A transaction ends with the EndTxn requests between its last write and the producer's next one.
    fn end_transactions(&mut self, mut ends: Vec<&'a TransactionEnd>) {
        ends.sort_by_key(|end| end.request.sent);
        let mut following: HashMap<(i64, i16), Vec<&TransactionEnd>> = HashMap::new();
        let mut has_later_write = HashSet::new();
        for write in self.all.iter_mut().rev().filter(|write| write.is_transactional) {
            while let Some(end) = ends.pop_if(|end| end.request.sent > write.request.sent) {
                let own = following.entry(end.producer).or_default();
                if has_later_write.remove(&end.producer) {
                    own.clear();
                }
                own.push(end);
            }
            let Some(producer) = write.batch.producer else { continue };
            has_later_write.insert(producer);
            let own = following.get(&producer).map_or(&[][..], Vec::as_slice);
            let Some(first) = own.last().filter(|first| first.commits) else { continue };
            write.is_final = own.iter().rev().find(|end| end.succeeded).is_some_and(|end| end.commits);
            if !own.iter().any(|end| end.is_acknowledged) {
                write.failure = write.failure.or(Some(&first.request));
            }
        }
    }
}

impl Deref for Write<'_> {
    type Target = Attempt;

    fn deref(&self) -> &Attempt {
        self.attempt
    }
}

/// Finds the writes of one partition in its log. Those sent before `old_log_until` may have gone to a deleted log.
fn place(all: &mut [Write<'_>], indexes: &[usize], log: Option<&PartitionLog>, old_log_until: Option<Instant>) {
    let mut claimed = HashSet::new();
    let mut unplaced = Vec::new();
    // When each write with a known offset had ended, and that offset.
    let mut placed = Vec::new();
    for &index in indexes {
        let write = &mut all[index];
        match (write.offset, log) {
            _ if write.answer.rules_out_append() => write.place = Place::Absent,
            (Some(offset), Some(log)) => {
                write.place = place_at(write, offset, log);
                if matches!(write.place, Place::Stored { .. }) {
                    claimed.insert(offset);
                    placed.push((write.request.ended, offset));
                }
            }
            (None, Some(_)) => unplaced.push(index),
            (_, None) => {}
        }
    }
    let Some(log) = log else { return };
    placed.sort();
    let mut unclaimed: HashMap<BatchId, Vec<&StoredBatch>> =
        unplaced.iter().map(|&index| (all[index].batch, Vec::new())).collect();
    for batch in log.batches.iter().rev().filter(|batch| !claimed.contains(&batch.offsets.start)) {
        unclaimed.entry(batch.id).and_modify(|copies| copies.push(batch));
    }
    // Of equal batches, one without an answer is likelier to be the stored one than one with an error.
    unplaced.sort_by_key(|&index| all[index].answer.error().is_some());
    for index in unplaced {
        let write = &mut all[index];
        // A write lies behind whatever was stored before it was sent.
        let floor = placed[..placed.partition_point(|&(ended, _)| ended <= write.request.sent)].last().map(|it| it.1);
        let is_retained = log.start == 0 || floor.is_some();
        let copy = unclaimed.get_mut(&write.batch).and_then(|copies| {
            let behind = copies.partition_point(|batch| Some(batch.offsets.start) > floor);
            Some(copies.remove(behind.checked_sub(1)?))
        });
        write.place = match copy {
            Some(batch) => stored(batch),
            None if is_retained && !log.is_compacted && log.read_end >= log.end => Place::Absent,
            None => Place::Unknown,
        };
    }
    for &index in indexes {
        let write = &mut all[index];
        let may_be_in_old_log = old_log_until.is_some_and(|until| write.request.sent < until);
        if may_be_in_old_log && write.place == Place::Absent && !write.answer.rules_out_append() {
            write.place = Place::Unknown;
        }
    }
}

fn place_at(attempt: &Attempt, offset: i64, log: &PartitionLog) -> Place {
    let id = attempt.batch;
    // A broker recognizes an idempotent retry by its sequence numbers alone.
    let is_same = |other: BatchId| {
        other == id || (id.producer.is_some() && (other.producer, other.sequence) == (id.producer, id.sequence))
    };
    match log.batch_at(offset) {
        Some(batch) if batch.is_rewritten => Place::Unknown,
        Some(batch) if batch.offsets.start == offset && is_same(batch.id) => stored(batch),
        Some(_) => Place::Absent,
        None if offset >= log.end => Place::Absent,
        None => Place::Unknown,
    }
}

fn stored(batch: &StoredBatch) -> Place {
    Place::Stored { offset: batch.offsets.start, is_visible: batch.is_visible }
}
