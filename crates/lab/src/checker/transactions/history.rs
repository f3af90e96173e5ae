//! What the transaction checker records. Its verdict depends on nothing else.

use crate::checker::verdict::{Divergence, Finding, Reads, Write};

#[derive(Debug, Default)]
pub(super) struct History {
    /// How many transactions the writers would have begun, had nothing held them up.
    pub planned: u64,
    pub transactions: Vec<Transaction>,
    /// Every record that was sent. Its outcome here is that of the send, whatever became of its transaction.
    pub writes: Vec<Write>,
    /// What the live readers got from the writers' topic.
    pub reads: Reads,
    /// The writers' topic at the end.
    pub source: FinalRead,
    /// The copier's topic at the end. A copy has the write number and the partition of its original.
    pub copy: FinalRead,
}

/// One transaction of a writer. Its number is its index in the history.
#[derive(Clone, Debug)]
pub(super) struct Transaction {
    /// The numbers of its writes.
    pub writes: Vec<u64>,
    pub outcome: TransactionOutcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TransactionOutcome {
    /// The commit was acknowledged.
    Committed,
    /// No commit was asked for, or it was refused for certain.
    Aborted,
    /// It was left open, for its timeout to abort.
    Abandoned,
    /// A successor took over the transactional id while it was open. Its commit then failed.
    Fenced,
    /// A successor took over the transactional id while it was open, and yet its commit was acknowledged.
    NotFenced,
    /// The commit got no answer that tells.
    Unknown,
}

/// A topic, as a `read_committed` reader finds it once nobody writes to it.
#[derive(Debug, Default)]
pub(super) struct FinalRead {
    pub topic: String,
    /// The checker's records, with each partition's in log order.
    pub records: Vec<Finding>,
    /// Each partition's offsets, by its index.
    pub ends: Vec<PartitionEnd>,
    pub diverged: Vec<Divergence>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct PartitionEnd {
    /// The high watermark when the writing had stopped.
    pub high_watermark: i64,
    /// The last stable offset, once it had reached that or had stood still for much longer than a transaction may last.
    pub stable_offset: i64,
}

impl TransactionOutcome {
    /// Returns whether no `read_committed` reader may get the transaction's records.
    pub fn is_aborted(self) -> bool {
        matches!(self, Self::Aborted | Self::Abandoned | Self::Fenced | Self::NotFenced)
    }
}

impl FinalRead {
    /// Returns whether a stuck stable offset may hide a record. Such a record is neither readable nor lost.
    pub fn may_hide(&self, partition: i32, offset: Option<i64>) -> bool {
        let end = self.ends.get(partition as usize);
        end.is_some_and(|end| end.is_stuck() && offset.is_none_or(|offset| offset >= end.stable_offset))
    }
}

impl PartitionEnd {
    pub fn is_stuck(self) -> bool {
        self.stable_offset < self.high_watermark
    }
}
