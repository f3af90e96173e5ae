//! What is stored about one transactional id, and the transitions between its states.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::{LeaderEpoch, PartitionId, ProducerId, Timestamp};

use crate::replica::transactions::ProducerIdAndEpoch;

/// This epoch is never handed out, so that there is always a higher one to fence a producer with.
pub const EXHAUSTED_EPOCH: i16 = i16::MAX;

#[derive(Clone, Debug, PartialEq)]
pub struct TransactionMetadata {
    /// The id and epoch that the markers carry.
    pub producer: ProducerIdAndEpoch,
    /// The id that replaces an exhausted one, once the markers are written.
    pub next_producer_id: Option<ProducerId>,
    /// What the producer had before its epoch was last raised. A repeat of the request that raised it names this.
    pub previous: Option<PreviousProducer>,
    pub timeout: Duration,
    pub state: TransactionState,
    pub partitions: BTreeMap<PartitionId, AddedPartition>,
    /// When the latest transaction began, if there has been one in this epoch.
    pub started: Option<Timestamp>,
    pub updated: Timestamp,
}

/// The discriminants are those of Kafka's records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransactionState {
    Empty = 0,
    Ongoing = 1,
    PrepareCommit = 2,
    PrepareAbort = 3,
    CompleteCommit = 4,
    CompleteAbort = 5,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PreviousProducer {
    pub producer: ProducerIdAndEpoch,
    pub raised_by: RaisedBy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RaisedBy {
    InitProducerId = 0,
    EndTxn = 1,
    /// The coordinator aborted the transaction, and no other producer has started.
    Coordinator = 2,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AddedPartition {
    pub topic: Arc<str>,
    /// The partition's leader epoch when it was added. An unclean election after that aborts the transaction.
    pub leader_epoch: LeaderEpoch,
}

impl TransactionState {
    pub const ALL: [Self; 6] = [
        Self::Empty,
        Self::Ongoing,
        Self::PrepareCommit,
        Self::PrepareAbort,
        Self::CompleteCommit,
        Self::CompleteAbort,
    ];

    /// Returns Kafka's name for the state.
    pub fn name(self) -> &'static str {
        match self {
            Self::Empty => "Empty",
            Self::Ongoing => "Ongoing",
            Self::PrepareCommit => "PrepareCommit",
            Self::PrepareAbort => "PrepareAbort",
            Self::CompleteCommit => "CompleteCommit",
            Self::CompleteAbort => "CompleteAbort",
        }
    }

    /// Returns whether the latest transaction commits, once that is decided.
    pub fn outcome(self) -> Option<bool> {
        match self {
            Self::Empty | Self::Ongoing => None,
            Self::PrepareCommit | Self::CompleteCommit => Some(true),
            Self::PrepareAbort | Self::CompleteAbort => Some(false),
        }
    }

    /// Returns whether the outcome is decided, and the markers are being written.
    pub fn is_prepared(self) -> bool {
        matches!(self, Self::PrepareCommit | Self::PrepareAbort)
    }

    /// Returns whether a transaction has begun and is not complete.
    pub fn is_active(self) -> bool {
        self == Self::Ongoing || self.is_prepared()
    }
}

impl TransactionMetadata {
    pub(super) fn empty(producer: ProducerIdAndEpoch, timeout: Duration, now: Timestamp) -> Self {
        Self {
            producer,
            next_producer_id: None,
            previous: None,
            timeout,
            state: TransactionState::Empty,
            partitions: BTreeMap::new(),
            started: None,
            updated: now,
        }
    }

    /// Returns the id and epoch that the producer must name.
    pub fn current_producer(&self) -> ProducerIdAndEpoch {
        self.next_producer_id.map_or(self.producer, |id| ProducerIdAndEpoch { id, epoch: 0 })
    }

    /// Returns the lowest epoch that a batch of the ongoing or prepared transaction can have.
    pub(super) fn transaction_epoch(&self) -> i16 {
        // The abort for a new producer raises the epoch too, and leaves no other trace of that.
        let may_be_raised = self.previous.is_some() || self.state == TransactionState::PrepareAbort;
        self.producer.epoch - i16::from(self.state.is_prepared() && may_be_raised)
    }

    /// Returns the state with a transaction that is ongoing, since now or since earlier.
    pub(super) fn ongoing(&self, now: Timestamp) -> Self {
        let started = if self.state == TransactionState::Ongoing { self.started } else { Some(now) };
        Self { state: TransactionState::Ongoing, previous: None, started, updated: now, ..self.clone() }
    }

    pub(super) fn prepared(&self, commit: bool, now: Timestamp) -> Self {
        let state = if commit { TransactionState::PrepareCommit } else { TransactionState::PrepareAbort };
        Self { state, updated: now, ..self.clone() }
    }

    /// Returns the state in which the markers carry a higher epoch, and so fence the producer in its partitions.
    pub(super) fn with_raised_epoch(mut self) -> Self {
        self.producer.epoch += 1;
        self
    }

    pub(super) fn completed(&self, now: Timestamp) -> Self {
        let commit = self.state == TransactionState::PrepareCommit;
        Self {
            previous: self.previous,
            state: if commit { TransactionState::CompleteCommit } else { TransactionState::CompleteAbort },
            started: self.started,
            ..Self::empty(self.current_producer(), self.timeout, now)
        }
    }
}
