//! Every record that was sent, where clients were told that it is, and what they read or passed over.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use highwater_client::{IsolationLevel, TopicPartition};

use super::Violation;
use crate::whole_nodes::plan::{Cleanup, RETENTION};

/// A record's place in the order of sending. Each record carries its id in a header.
pub type RecordId = usize;
pub type TransactionId = usize;

#[derive(Default)]
pub struct Records {
    sent: Vec<Entry>,
    logs: BTreeMap<TopicPartition, Log>,
    transactions: Vec<Transaction>,
    /// These are judged at the end, when the most is known about what was in them.
    gaps: Vec<Gap>,
    clock_ahead: Duration,
}

#[derive(Clone, Debug)]
pub struct Sent {
    pub partition: TopicPartition,
    pub key: Vec<u8>,
    pub value: Option<Vec<u8>>,
    pub time: Duration,
    /// The idempotent producer that sent it. Without one, the record may be stored more than once.
    pub producer: Option<u64>,
    pub transaction: Option<TransactionId>,
}

/// A record as a consumer got it.
pub struct Read<'a> {
    pub offset: i64,
    pub id: Option<RecordId>,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
}

/// One pass of one reader over a partition.
pub struct Cursor {
    pub reader: String,
    pub partition: TopicPartition,
    pub isolation: IsolationLevel,
    /// The offset after the last record read. It is unknown before a group member's first record.
    pub next: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transaction {
    /// Its producer has not asked to commit it.
    Open,
    CommitRequested,
    /// Its commit was acknowledged, or a part of it was read as committed.
    Committed,
    /// Its producer was told that it never commits.
    Aborted,
}

struct Entry {
    sent: Sent,
    offset: Option<i64>,
    is_acknowledged: bool,
    /// Its producer was told that it is not stored.
    is_refused: bool,
}

struct Log {
    cleanup: Cleanup,
    /// The records that were acknowledged or read.
    known: BTreeMap<i64, RecordId>,
}

/// Offsets at which a reader found no record.
struct Gap {
    reader: String,
    partition: TopicPartition,
    isolation: IsolationLevel,
    offsets: Range<i64>,
    time: Duration,
}

impl Records {
    pub fn add_partition(&mut self, partition: TopicPartition, cleanup: Cleanup) {
        self.logs.insert(partition, Log { cleanup, known: BTreeMap::new() });
    }

    /// A broker whose clock is ahead applies retention that much earlier.
    pub fn allow_clock_ahead(&mut self, ahead: Duration) {
        self.clock_ahead = self.clock_ahead.max(ahead);
    }

    pub fn send(&mut self, sent: Sent) -> RecordId {
        self.sent.push(Entry { sent, offset: None, is_acknowledged: false, is_refused: false });
        self.sent.len() - 1
    }

    pub fn acknowledge(&mut self, id: RecordId, offset: i64) -> Result<(), Violation> {
        self.sent[id].is_acknowledged = true;
        self.place(id, offset)
    }

    pub fn refuse(&mut self, id: RecordId) -> Result<(), Violation> {
        self.sent[id].is_refused = true;
        self.check_not_refused(id)
    }

    pub fn acknowledged(&self) -> usize {
        self.sent.iter().filter(|entry| entry.is_acknowledged).count()
    }

    /// Returns the offset after the last record that was acknowledged or read.
    pub fn known_end(&self, partition: &TopicPartition) -> i64 {
        self.logs[partition].known.last_key_value().map_or(0, |(offset, _)| offset + 1)
    }

    pub fn begin_transaction(&mut self) -> TransactionId {
        self.transactions.push(Transaction::Open);
        self.transactions.len() - 1
    }

    pub fn advance_transaction(&mut self, id: TransactionId, next: Transaction) -> Result<(), Violation> {
        use Transaction::{Aborted, CommitRequested, Committed, Open};
        match (std::mem::replace(&mut self.transactions[id], next), next) {
            (before @ (Open | Aborted), Committed) => Err(Violation::new(
                "an aborted read",
                format!("a part of transaction {id} was read, which is {before:?}"),
            )),
            (Committed, Open | CommitRequested | Aborted) => {
                Err(Violation::new("an aborted read", format!("transaction {id} was read, and its commit has failed")))
            }
            _ => Ok(()),
        }
    }

    pub fn read(&mut self, cursor: &mut Cursor, read: Read<'_>, now: Duration) -> Result<(), Violation> {
        let Read { offset, id, key, value } = read;
        let is_as_sent = |&id: &RecordId| {
            let sent = self.sent.get(id).map(|entry| &entry.sent);
            sent.is_some_and(|sent| {
                sent.partition == cursor.partition && key == Some(&sent.key) && value == sent.value.as_deref()
            })
        };
        let place = || format!("{} got record {id:?} at offset {offset} of {}", cursor.reader, cursor.partition);
        let id = id.filter(is_as_sent).ok_or_else(|| Violation::new("a record was changed", place()))?;
        if cursor.next.is_some_and(|next| offset < next) {
            return Err(Violation::new("a reader went back", place()));
        }
        self.pass_over(cursor, offset, now);
        cursor.next = Some(offset + 1);
        self.place(id, offset)?;
        match self.sent[id].sent.transaction {
            Some(transaction) if cursor.isolation == IsolationLevel::ReadCommitted => {
                self.advance_transaction(transaction, Transaction::Committed)
            }
            _ => Ok(()),
        }
    }

    /// Notes that a reader has found no further record below `offset`.
    pub fn pass_over(&mut self, cursor: &Cursor, offset: i64, time: Duration) {
        if let Some(next) = cursor.next.filter(|&next| next < offset) {
            let (reader, partition) = (cursor.reader.clone(), cursor.partition.clone());
            self.gaps.push(Gap { reader, partition, isolation: cursor.isolation, offsets: next..offset, time });
        }
    }

    /// Checks that no reader has missed a record, and that each producer's acknowledged records are in order.
    pub fn check_log(&self, partition: &TopicPartition) -> Result<(), Violation> {
        let known = &self.logs[partition].known;
        for gap in self.gaps.iter().filter(|gap| gap.partition == *partition) {
            for (&offset, &id) in known.range(gap.offsets.clone()) {
                if !self.may_be_missing(id, offset, gap) {
                    let Gap { reader, time, .. } = gap;
                    let detail =
                        format!("at {time:?}, {reader} did not get record {id} at offset {offset} of {partition}");
                    return Err(Violation::loss(partition, "a record was lost", detail));
                }
            }
        }
        let mut latest = BTreeMap::new();
        for &id in known.values().filter(|&&id| self.sent[id].is_acknowledged) {
            if let Some(later) = latest.insert(self.sent[id].sent.producer, id).filter(|&before| before > id) {
                let detail = format!("{partition} has {later} before {id}");
                return Err(Violation::loss(partition, "records were reordered", detail));
            }
        }
        Ok(())
    }

    /// Checks the result of reading a whole compacted partition: the offset of the last record of each key.
    pub fn check_deleted_keys(&self, partition: &TopicPartition, last_read: &[i64]) -> Result<(), Violation> {
        let known = &self.logs[partition].known;
        for offset in last_read {
            let read = &self.sent[known[offset]].sent;
            let is_newer = |id: RecordId| self.sent[id].sent.key == read.key && self.is_committed(id);
            if let Some((later, _)) = known.range(offset + 1..).find(|(_, id)| is_newer(**id))
                && read.value.is_some()
            {
                let detail = format!("{partition} has the value at offset {offset}, and not the one at {later}");
                return Err(Violation::loss(partition, "a deleted key came back", detail));
            }
        }
        Ok(())
    }

    fn place(&mut self, id: RecordId, offset: i64) -> Result<(), Violation> {
        let Entry { sent, offset: known_offset, .. } = &mut self.sent[id];
        let partition = &sent.partition;
        let other = *self.logs.get_mut(partition).expect("the partition is known").known.entry(offset).or_insert(id);
        if other != id {
            let detail = format!("offset {offset} of {partition} had record {other}, and now has {id}");
            return Err(Violation::loss(partition, "a record was replaced", detail));
        }
        let first = *known_offset.get_or_insert(offset);
        if first != offset && sent.producer.is_some() {
            let detail = format!("record {id} is at offsets {first} and {offset} of {partition}");
            return Err(Violation::loss(partition, "a record was repeated", detail));
        }
        self.check_not_refused(id)
    }

    fn check_not_refused(&self, id: RecordId) -> Result<(), Violation> {
        let Entry { sent, offset: Some(offset), is_refused: true, .. } = &self.sent[id] else { return Ok(()) };
        let detail = format!("record {id} is at offset {offset} of {}", sent.partition);
        Err(Violation::new("a refused record was stored", detail))
    }

    fn is_committed(&self, id: RecordId) -> bool {
        self.sent[id].sent.transaction.is_none_or(|id| self.transactions[id] == Transaction::Committed)
    }

    fn may_be_committed(&self, id: RecordId) -> bool {
        self.is_committed(id)
            || self.sent[id].sent.transaction.is_some_and(|id| self.transactions[id] == Transaction::CommitRequested)
    }

    fn may_be_missing(&self, id: RecordId, offset: i64, gap: &Gap) -> bool {
        let log = &self.logs[&gap.partition];
        let sent = &self.sent[id].sent;
        if !self.is_committed(id) && gap.isolation == IsolationLevel::ReadCommitted {
            return true;
        }
        match log.cleanup {
            Cleanup::None => false,
            Cleanup::Retention => gap.time + self.clock_ahead >= sent.time + RETENTION,
            Cleanup::Compaction => {
                let replaces = |other: RecordId| self.sent[other].sent.key == sent.key && self.may_be_committed(other);
                // A tombstone can be stored, and removed again, without anybody learning its offset.
                let is_unplaced_tombstone = |(other, entry): (RecordId, &Entry)| {
                    let is_unplaced = entry.offset.is_none() || entry.sent.producer.is_none();
                    is_unplaced
                        && entry.sent.value.is_none()
                        && entry.sent.partition == gap.partition
                        && replaces(other)
                };
                sent.value.is_none()
                    || !self.is_committed(id)
                    || log.known.range(offset + 1..).any(|(_, &other)| replaces(other))
                    || self.sent.iter().enumerate().any(is_unplaced_tombstone)
            }
        }
    }
}

#[cfg(test)]
mod tests;
