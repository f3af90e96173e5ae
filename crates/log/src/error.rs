//! The errors of log operations.

use std::io;
use std::path::{Path, PathBuf};

use highwater_metadata::{Offset, ProducerId};
use kafka_protocol::ResponseError;
use rustix::io::Errno;

/// An I/O error, with the action and the path that caused it.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {path}: {source}")]
pub struct LogError {
    action: &'static str,
    path: PathBuf,
    source: io::Error,
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("offset {0} is outside the log")]
    OutOfRange(Offset),
    #[error("the records from offset {from} up to {to} are damaged")]
    Damaged { from: Offset, to: Offset },
    #[error("damage in the log may hide the end of a transaction")]
    UnknownTransactions,
    #[error(transparent)]
    Io(#[from] LogError),
}

/// The reason why replicated batches were not appended.
#[derive(Debug, thiserror::Error)]
pub enum FollowerAppendError {
    #[error("the peer's batches cannot be used: {0}")]
    Invalid(String),
    #[error(transparent)]
    Log(#[from] LogError),
}

/// The reason why an idempotent producer's batch was rejected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SequenceError {
    #[error("producer {producer} sent sequence number {found}, and the next one is {expected}")]
    OutOfOrder { producer: ProducerId, found: i32, expected: i32 },
    #[error("producer {producer} sent sequence number {found}, and a partition that was never written takes only 0")]
    NotFirst { producer: ProducerId, found: i32 },
    #[error("producer {producer} sent epoch {found}, which is older than its epoch {current}")]
    OldEpoch { producer: ProducerId, found: i16, current: i16 },
    #[error("producer {producer} has a transaction open, and sent a batch that is not transactional")]
    OutsideTransaction { producer: ProducerId },
}

impl LogError {
    /// Returns whether the disk or the quota is full. Stored data is intact, and the call may succeed once space is
    /// freed.
    pub fn is_full(&self) -> bool {
        matches!(self.source.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
    }

    /// Returns whether the process ran out of file descriptors. This does not mean that the disk has failed.
    pub fn is_out_of_descriptors(&self) -> bool {
        is_out_of_descriptors(&self.source)
    }

    /// Returns whether the call ran into damage that no scrub has recorded yet. A scrub has been requested, and the
    /// call may succeed after it.
    pub fn is_unmarked_damage(&self) -> bool {
        self.source.get_ref().is_some_and(|source| source.is::<ReadError>())
    }

    pub(crate) fn new(action: &'static str, path: &Path, source: io::Error) -> Self {
        Self { action, path: path.to_owned(), source }
    }
}

impl From<LogError> for io::Error {
    fn from(error: LogError) -> Self {
        Self::new(error.source.kind(), error)
    }
}

impl SequenceError {
    pub fn code(&self) -> ResponseError {
        match self {
            Self::OutOfOrder { .. } => ResponseError::OutOfOrderSequenceNumber,
            // A producer whose topic was created anew starts again at 0 on this error. OUT_OF_ORDER_SEQUENCE_NUMBER
            // would be fatal to librdkafka.
            Self::NotFirst { .. } => ResponseError::UnknownProducerId,
            Self::OldEpoch { .. } => ResponseError::InvalidProducerEpoch,
            Self::OutsideTransaction { .. } => ResponseError::InvalidTxnState,
        }
    }
}

pub(crate) trait Context<T> {
    /// Adds the action and the path, for the message "cannot `action` `path`".
    fn context(self, action: &'static str, path: &Path) -> Result<T, LogError>;
}

impl<T> Context<T> for io::Result<T> {
    fn context(self, action: &'static str, path: &Path) -> Result<T, LogError> {
        self.map_err(|source| LogError::new(action, path, source))
    }
}

pub(crate) fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
}
