//! Queues the uncommitted writes in log order, each with whoever waits for it.

use std::collections::{BTreeSet, VecDeque};

use highwater_metadata::{MonotonicTime, Offset, Timestamp};
use highwater_wire::batch::{BatchBuilder, NO_SEQUENCE, Producer};

use super::record::Record;
use super::{CommitTransaction, GroupId, GroupResponse, Joined, RequestId, TopicName};
use crate::coordinator::ShardBatch;

/// One commit or one group metadata record may take at most this many bytes.
pub const MAX_WRITE_BYTES: usize = 8 << 20;

/// Small writes share a batch up to this size, and tombstones are split at it.
pub const BATCH_BYTES: usize = 512 << 10;

/// While this much waits for its replicas, further writes are refused.
const MAX_UNCOMMITTED_BYTES: usize = 16 << 20;

#[derive(Debug, Default)]
pub struct Writes {
    /// These writes have not been appended yet.
    unsent: VecDeque<Write>,
    /// How many of `unsent` are in the batch that the shell holds.
    offered: usize,
    /// These writes are in the log. Each is listed with the end offset of its batch.
    appended: VecDeque<(Offset, Write)>,
    appended_bytes: usize,
    /// How many of `appended` are past their deadline.
    overdue: usize,
}

#[derive(Debug)]
pub struct Write {
    pub group: GroupId,
    pub records: Vec<Record>,
    pub size: usize,
    /// The memory that its group has been charged in advance, for the offsets that it adds.
    pub reserved: usize,
    /// Whether its records have taken effect already, as a [change](super::changes) of a consumer group.
    pub is_change: bool,
    /// A write in a transaction has a batch of its own.
    pub transaction: Option<CommitTransaction>,
    /// The waiter is notified once: of the commit, of a failure, or of the timeout. The write may still commit after a
    /// timeout.
    pub waiter: Option<Waiter>,
    pub deadline: MonotonicTime,
}

#[derive(Debug)]
pub enum Waiter {
    /// A client, which gets this answer.
    Client(RequestId, GroupResponse),
    /// The members, for their assignments in this generation.
    Assignments { generation: i32 },
    /// A static member that took over its instance without a rebalance.
    StaticReplacement(RequestId, Box<Joined>),
    /// The answers that wait for a consumer group's changes.
    Change,
}

impl Writes {
    pub fn push(&mut self, write: Write) {
        self.unsent.push_back(write);
    }

    /// Gives the latest write a waiter, which it must not have yet.
    pub fn await_latest(&mut self, waiter: Waiter) {
        assert!(self.latest().waiter.replace(waiter).is_none(), "a write has one waiter");
    }

    /// Returns the write that was just made.
    pub fn latest(&mut self) -> &mut Write {
        self.unsent.back_mut().expect("a write was just made")
    }

    /// Returns the first write that has not been appended yet.
    pub fn next(&self) -> Option<&Write> {
        self.unsent.front()
    }

    pub fn appended_bytes(&self) -> usize {
        self.appended_bytes
    }

    pub fn is_backed_up(&self) -> bool {
        self.appended_bytes >= MAX_UNCOMMITTED_BYTES
    }

    pub fn offer(&mut self, time: Timestamp) -> Option<ShardBatch> {
        let transaction = self.unsent.front()?.transaction;
        let mut batch = BatchBuilder::new();
        self.offered = 0;
        for write in &self.unsent {
            let is_transactional = transaction.is_some() || write.transaction.is_some();
            if self.offered > 0 && (is_transactional || batch.size() + write.size > BATCH_BYTES) {
                break;
            }
            write.records.iter().for_each(|record| record.append_to(&mut batch, &write.group, time));
            self.offered += 1;
        }
        let Some(CommitTransaction { producer, verification, .. }) = transaction else {
            return Some(ShardBatch { batch: batch.finish_valid(Producer::NONE), verification: None });
        };
        batch.set_transactional();
        let producer = Producer { id: producer.id.0, epoch: producer.epoch, base_sequence: NO_SEQUENCE };
        Some(ShardBatch { batch: batch.finish_valid(producer), verification })
    }

    pub fn take_offered(&mut self) -> Vec<Write> {
        self.unsent.drain(..std::mem::take(&mut self.offered)).collect()
    }

    pub fn appended(&mut self, end: Offset) {
        for write in self.unsent.drain(..std::mem::take(&mut self.offered)) {
            self.appended_bytes += write.size;
            self.appended.push_back((end, write));
        }
    }

    pub fn take_unsent(&mut self) -> VecDeque<Write> {
        self.offered = 0;
        std::mem::take(&mut self.unsent)
    }

    pub fn take_committed(&mut self, high_watermark: Offset) -> Option<Write> {
        let (_, write) = self.appended.pop_front_if(|(end, _)| *end <= high_watermark)?;
        self.appended_bytes -= write.size;
        self.overdue = self.overdue.saturating_sub(1);
        Some(write)
    }

    pub fn deadline(&self) -> Option<MonotonicTime> {
        self.appended.get(self.overdue).map(|(_, write)| write.deadline)
    }

    pub fn take_overdue(&mut self, now: MonotonicTime) -> Option<(GroupId, Option<Waiter>)> {
        let (_, write) = self.appended.get_mut(self.overdue).filter(|(_, write)| write.deadline <= now)?;
        self.overdue += 1;
        Some((write.group.clone(), write.waiter.take()))
    }

    /// Returns the partitions for which the group has a commit on its way.
    pub fn committing(&self, group: &GroupId) -> BTreeSet<(TopicName, i32)> {
        let writes = self.appended.iter().map(|(_, write)| write).chain(&self.unsent);
        let records = writes.filter(|write| write.group == *group).flat_map(|write| &write.records);
        let commits = records.filter_map(|record| match record {
            Record::Offset { topic, partition, committed: Some(_) } => Some((topic.clone(), *partition)),
            _ => None,
        });
        commits.collect()
    }
}
