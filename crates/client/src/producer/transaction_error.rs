//! The errors of a transactional producer, each of which says what the caller may do next.

use super::delivery::{SendCause, SendError};
use crate::error::{Error, ErrorCode};

/// A step of a transaction that failed. The variant says what to do next.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TransactionError {
    /// The transaction will never commit. Call [`abort_transaction`](super::Producer::abort_transaction), and go on with
    /// the next one. An abort that returns this has not finished, and must be called again.
    #[error("the transaction must be aborted: {cause}")]
    #[non_exhaustive]
    Abortable {
        /// The first thing that went wrong.
        cause: TransactionCause,
    },
    /// The transaction may or may not be committed. Call [`commit_transaction`](super::Producer::commit_transaction)
    /// again to find out. Until then every other step, an abort included, returns this error and does nothing.
    #[error("the transaction may or may not be committed: {cause}")]
    #[non_exhaustive]
    CommitUnknown {
        /// Why the commit has no answer.
        cause: TransactionCause,
    },
    /// The producer can do nothing more, most often because it is [fenced](Self::is_fenced). Drop it.
    #[error("the producer cannot go on{}: {cause}", if *may_be_committed { ", and its last transaction may or may not be committed" } else { "" })]
    #[non_exhaustive]
    Fatal {
        /// What ended the producer.
        cause: TransactionCause,
        /// Whether an attempt to commit went unanswered before that. If not, the transaction never commits.
        may_be_committed: bool,
    },
    /// [`init_transactions`](super::Producer::init_transactions) got no answer in time, and can be called again.
    #[error("cannot initialize transactions: {cause}")]
    #[non_exhaustive]
    Unavailable {
        /// Why the coordinator did not answer.
        cause: TransactionCause,
    },
    /// The call does not fit the producer's state, and has changed nothing.
    #[error("{0}")]
    Misuse(&'static str),
}

/// What went wrong in a transaction.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TransactionCause {
    /// A coordinator refused a request, or did not answer it in time.
    #[error(transparent)]
    Cluster(#[from] Error),
    /// One of the transaction's records failed.
    #[error(transparent)]
    Record(#[from] SendError),
    /// The future of this method was dropped before it had an answer.
    #[error("{0} was cancelled")]
    Cancelled(&'static str),
    /// The producer was closed, or its runtime was shut down.
    #[error("the producer is closed")]
    Closed,
}

impl TransactionError {
    /// Returns whether the transaction may be committed in spite of this error.
    pub fn may_be_committed(&self) -> bool {
        matches!(self, Self::CommitUnknown { .. } | Self::Fatal { may_be_committed: true, .. })
    }

    /// Returns whether the producer's epoch is out of date: another producer has taken the transactional id, or the
    /// coordinator has aborted the transaction, as it does after `transaction.timeout.ms`.
    pub fn is_fenced(&self) -> bool {
        matches!(self.code(), Some(ErrorCode::PRODUCER_FENCED | ErrorCode::INVALID_PRODUCER_EPOCH))
    }

    /// Returns what went wrong, unless this is a misuse.
    pub fn cause(&self) -> Option<&TransactionCause> {
        match self {
            Self::Abortable { cause }
            | Self::CommitUnknown { cause }
            | Self::Fatal { cause, .. }
            | Self::Unavailable { cause } => Some(cause),
            Self::Misuse(_) => None,
        }
    }

    /// Returns the broker's error code, if there is one.
    pub fn code(&self) -> Option<ErrorCode> {
        self.cause()?.cluster_error()?.code()
    }
}

impl TransactionCause {
    /// Returns the failure of a request, whether that carried a record or went to a coordinator.
    pub fn cluster_error(&self) -> Option<&Error> {
        match self {
            Self::Cluster(error) => Some(error),
            Self::Record(error) => match error.cause() {
                SendCause::Cluster(error) => Some(error),
                _ => None,
            },
            Self::Cancelled(_) | Self::Closed => None,
        }
    }

    /// Returns whether an abort would be refused for the same reason.
    pub(super) fn is_fatal(&self) -> bool {
        matches!(
            self.cluster_error().and_then(Error::code),
            Some(
                ErrorCode::PRODUCER_FENCED
                    | ErrorCode::INVALID_PRODUCER_EPOCH
                    | ErrorCode::INVALID_PRODUCER_ID_MAPPING
                    | ErrorCode::TRANSACTIONAL_ID_AUTHORIZATION_FAILED
            )
        )
    }
}

impl From<TransactionError> for SendCause {
    fn from(error: TransactionError) -> Self {
        Self::Transaction(Box::new(error))
    }
}
