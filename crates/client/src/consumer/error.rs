//! The consumer's errors.

use std::sync::Arc;
use std::time::Duration;

use crate::error::Error;
use crate::partition::TopicPartition;

/// An error from the consumer. None of these is fatal: the consumer can be polled again.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConsumeError {
    /// The cluster refused a request, or did not answer in time.
    #[error(transparent)]
    Cluster(#[from] Error),
    /// Records that were already read are no longer in the log: an unclean election has replaced them.
    ///
    /// Reading goes on from `diverged_at`. With [`OffsetReset::None`](super::OffsetReset::None) it waits for a seek.
    #[error("{partition} was truncated: the records read from offset {diverged_at} to {} are gone", position - 1)]
    #[non_exhaustive]
    Truncated {
        /// The partition.
        partition: TopicPartition,
        /// The first offset at which the log differs from what was read.
        diverged_at: i64,
        /// The offset that would have been read next.
        position: i64,
    },
    /// There is nowhere to start, and `auto.offset.reset` is `none`. The partition waits for a seek.
    #[error("{partition} has no committed offset, and auto.offset.reset is none")]
    #[non_exhaustive]
    NoOffset {
        /// The partition.
        partition: TopicPartition,
    },
    /// The offset is not in the log, and `auto.offset.reset` is `none`. The partition waits for a seek.
    #[error("offset {offset} is outside the log of {partition}")]
    #[non_exhaustive]
    OffsetOutOfRange {
        /// The partition.
        partition: TopicPartition,
        /// The offset that was asked for.
        offset: i64,
    },
    /// A batch is damaged. It is fetched again, unless the caller seeks past it.
    #[error("cannot read {partition} at offset {offset}: {problem}")]
    #[non_exhaustive]
    Corrupt {
        /// The partition.
        partition: TopicPartition,
        /// The first offset that could not be read.
        offset: i64,
        /// What is wrong with the batch.
        problem: String,
    },
    /// A deserializer refused a record. Reading goes on after it.
    #[error("cannot deserialize {partition} at offset {offset}: {cause}")]
    #[non_exhaustive]
    Deserialize {
        /// The partition.
        partition: TopicPartition,
        /// The record's offset.
        offset: i64,
        /// The deserializer's error.
        cause: Arc<dyn std::error::Error + Send + Sync>,
    },
    /// The rebalance listener failed. The rebalance went on regardless.
    #[error("the rebalance listener failed: {0}")]
    Listener(Arc<dyn std::error::Error + Send + Sync>),
    /// The consumer was not polled in time, so it left its group and lost its partitions. It now joins again.
    #[error("the consumer left its group, because it was not polled for {limit:?} (max.poll.interval.ms)")]
    #[non_exhaustive]
    PollIntervalExceeded {
        /// `max.poll.interval.ms`.
        limit: Duration,
    },
    /// The coordinator does not speak the protocol of KIP-848, or has it turned off. The consumer keeps trying.
    #[error("cannot join with group.protocol=consumer; use group.protocol=classic with this cluster: {cause}")]
    #[non_exhaustive]
    GroupProtocolUnsupported {
        /// What the coordinator lacks.
        cause: Error,
    },
    /// A pattern is not a regular expression. Under `group.protocol=consumer` the coordinator checks that, and a poll
    /// returns the code [`INVALID_REGULAR_EXPRESSION`](crate::ErrorCode::INVALID_REGULAR_EXPRESSION) instead.
    #[error("the pattern {pattern:?} is not valid: {problem}")]
    #[non_exhaustive]
    InvalidPattern {
        /// The pattern.
        pattern: String,
        /// What is wrong with it.
        problem: String,
    },
    /// The partition is not assigned to this consumer, or was assigned to another in the meantime.
    #[error("{0} is not assigned to this consumer")]
    NotAssigned(TopicPartition),
    /// The call does not suit this consumer, or one of its arguments is not valid.
    #[error("{0}")]
    Misuse(&'static str),
    /// The consumer was dropped before the operation finished.
    #[error("the consumer is closed")]
    Closed,
}
