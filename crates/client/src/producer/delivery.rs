//! The result of sending a record: its future, its receipt and its errors. The records of a batch share one outcome.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;

use super::transaction_error::TransactionError;
use crate::error::Error;

/// The future of a record that the producer has accepted. The record is sent whether or not this is awaited.
#[derive(Debug)]
pub struct Delivery {
    outcome: Arc<Outcome>,
    index: i32,
    /// This future's place among the outcome's wakers.
    slot: Option<usize>,
}

/// Where a record was stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Receipt {
    /// Its partition.
    pub partition: i32,
    /// The offset. This is `None` with [`Acks::None`](super::Acks::None), or if the broker reported a duplicate without
    /// its offset.
    pub offset: Option<i64>,
}

/// A record that was not acknowledged.
#[derive(Clone, Debug)]
pub struct SendError {
    cause: SendCause,
    may_be_stored: bool,
}

/// Why a record was not acknowledged.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SendCause {
    /// The cluster refused it, or did not acknowledge it in time.
    #[error(transparent)]
    Cluster(#[from] Error),
    /// The record's key or value could not be serialized.
    #[error("cannot serialize: {0}")]
    Serialize(Arc<dyn std::error::Error + Send + Sync>),
    /// The record is larger than the producer can send.
    #[error("{size} bytes are more than {setting}, which is {limit}")]
    #[non_exhaustive]
    TooLarge {
        /// The record's size as a batch of one, before compression.
        size: usize,
        /// `max.request.size` or `buffer.memory`.
        setting: &'static str,
        /// That setting's value.
        limit: usize,
    },
    /// The record, or the partitioner, named a partition that the topic does not have.
    #[error("topic {topic} has no partition {partition}, only 0 to {}", count - 1)]
    #[non_exhaustive]
    NoSuchPartition {
        /// The record's topic.
        topic: String,
        /// The partition that was named.
        partition: i32,
        /// How many the topic has.
        count: i32,
    },
    /// The buffer stayed full for `max.block.ms`.
    #[error("buffer.memory stayed full for {waited:?}: the cluster takes records more slowly than they are sent")]
    #[non_exhaustive]
    BufferFull {
        /// The time that was allowed.
        waited: Duration,
    },
    /// No transaction is open, or the open one has failed.
    #[error(transparent)]
    Transaction(Box<TransactionError>),
    /// Its transaction was aborted first.
    #[error("its transaction was aborted")]
    Aborted,
    /// The producer was closed, or its runtime was shut down.
    #[error("the producer is closed")]
    Closed,
}

#[derive(Debug)]
pub(super) struct Outcome {
    /// The receipt of the batch's first record.
    result: OnceLock<Result<Receipt, SendError>>,
    wakers: Mutex<Vec<Waker>>,
}

impl SendError {
    /// Returns `false` if the record is certainly not in the log, and never will be, so that sending it again cannot
    /// duplicate it. `true` if a broker may have stored it.
    pub fn may_be_stored(&self) -> bool {
        self.may_be_stored
    }

    /// Returns what went wrong.
    pub fn cause(&self) -> &SendCause {
        &self.cause
    }

    pub(super) fn new(cause: impl Into<SendCause>, may_be_stored: bool) -> Self {
        Self { cause: cause.into(), may_be_stored }
    }

    pub(super) fn not_stored(cause: impl Into<SendCause>) -> Self {
        Self::new(cause, false)
    }
}

impl fmt::Display for SendError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fate = if self.may_be_stored { "may or may not be stored" } else { "was not stored" };
        write!(formatter, "the record {fate}: {}", self.cause)
    }
}

impl std::error::Error for SendError {}

impl Delivery {
    /// Returns the result, if there is one yet. This never waits.
    pub fn result(&self) -> Option<Result<Receipt, SendError>> {
        let own = |first: Receipt| Receipt {
            offset: first.offset.map(|base| base.saturating_add(self.index.into())),
            ..first
        };
        Some(self.outcome.result.get()?.clone().map(own))
    }

    pub(super) fn new(outcome: Arc<Outcome>, index: i32) -> Self {
        Self { outcome, index, slot: None }
    }
}

impl Future for Delivery {
    type Output = Result<Receipt, SendError>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        if let Some(result) = this.result() {
            return Poll::Ready(result);
        }
        let mut wakers = this.outcome.wakers.lock();
        // The result is set before the wakers are taken, so looking again under the lock misses nothing.
        if let Some(result) = this.result() {
            return Poll::Ready(result);
        }
        match this.slot {
            Some(slot) => wakers[slot].clone_from(context.waker()),
            None => {
                this.slot = Some(wakers.len());
                wakers.push(context.waker().clone());
            }
        }
        Poll::Pending
    }
}

impl Outcome {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { result: OnceLock::new(), wakers: Mutex::default() })
    }

    /// Sets the result. Later calls have no effect.
    pub fn resolve(&self, result: Result<Receipt, SendError>) {
        if self.result.set(result).is_ok() {
            let wakers = std::mem::take(&mut *self.wakers.lock());
            wakers.into_iter().for_each(Waker::wake);
        }
    }
}
