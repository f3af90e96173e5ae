//! Why a command on a cluster failed.

use std::fmt::Display;
use std::io;

use highwater_client::consumer::ConsumeError;
use highwater_client::inspect::InspectError;
use highwater_client::{ConfigError, Error, ErrorCode, TransactionError};
use highwater_metadata::display::Text;

/// An error that ends a command.
pub trait CommandError: Display {
    /// Returns whether the arguments are wrong in themselves, so that the command could succeed on no cluster.
    fn is_usage(&self) -> bool;
}

/// A command's error. Brokers' messages may quote other users' input, so they are escaped.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{}", Text(&.0.to_string()))]
    Config(#[from] ConfigError),
    #[error("{}", Text(&.0.to_string()))]
    Cluster(#[from] Error),
    #[error("{}", Text(&.0.to_string()))]
    Consume(#[from] ConsumeError),
    #[error("{}", Text(&.0.to_string()))]
    Inspect(#[from] InspectError),
    #[error("{}", Text(&.0.to_string()))]
    Transaction(#[from] TransactionError),
    #[error("cannot {0}: {1}")]
    Io(&'static str, io::Error),
    /// What was asked for cannot be done, or was done only in part.
    #[error("{}", Text(.0))]
    Refused(String),
    /// A mistake in the arguments that the argument parser cannot see.
    #[error("{}", Text(.0))]
    Usage(String),
}

impl Failure {
    pub fn usage(problem: impl Display) -> Self {
        Self::Usage(problem.to_string())
    }
}

impl CommandError for Failure {
    fn is_usage(&self) -> bool {
        match self {
            Self::Usage(_) | Self::Consume(ConsumeError::Misuse(_)) => true,
            // Only the cluster knows its settings and their values.
            Self::Cluster(error) => error.code() == Some(ErrorCode::INVALID_CONFIG),
            Self::Config(_)
            | Self::Consume(_)
            | Self::Inspect(_)
            | Self::Transaction(_)
            | Self::Io(..)
            | Self::Refused(_) => false,
        }
    }
}

impl CommandError for io::Error {
    fn is_usage(&self) -> bool {
        false
    }
}

/// Returns whether the error is an authentication or authorization failure.
pub fn is_denial(error: &Error) -> bool {
    matches!(error, Error::Tls { .. } | Error::Login { .. } | Error::SecurityMismatch { .. })
        || matches!(
            error.code(),
            Some(
                ErrorCode::TOPIC_AUTHORIZATION_FAILED
                    | ErrorCode::GROUP_AUTHORIZATION_FAILED
                    | ErrorCode::TRANSACTIONAL_ID_AUTHORIZATION_FAILED
                    | ErrorCode::CLUSTER_AUTHORIZATION_FAILED
            )
        )
}

/// Returns `false` if the request failed with the `excused` error code.
pub fn happened(result: Result<(), Error>, excused: Option<ErrorCode>) -> Result<bool, Error> {
    match result {
        Err(error) if excused.is_some() && error.code() == excused => Ok(false),
        result => result.map(|()| true),
    }
}
