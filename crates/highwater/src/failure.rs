//! Why a command on a cluster failed.

use std::io;

use highwater_client::consumer::ConsumeError;
use highwater_client::inspect::InspectError;
use highwater_client::{ConfigError, Error, ErrorCode};
use highwater_metadata::words::Text;

/// Brokers' messages may quote what other users wrote, so they are escaped.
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
    #[error("cannot {0}: {1}")]
    Io(&'static str, io::Error),
    /// What was asked for cannot be done, or was done only in part.
    #[error("{}", Text(.0))]
    Refused(String),
}

/// Whether the caller is not let in, or may not do what it asked.
pub fn is_denial(error: &Error) -> bool {
    matches!(error, Error::Tls { .. } | Error::Login { .. } | Error::SecurityMismatch { .. })
        || matches!(
            error.code(),
            Some(
                ErrorCode::TOPIC_AUTHORIZATION_FAILED
                    | ErrorCode::GROUP_AUTHORIZATION_FAILED
                    | ErrorCode::CLUSTER_AUTHORIZATION_FAILED
            )
        )
}

/// `false` if the request failed with the code that is excused.
pub fn happened(result: Result<(), Error>, excused: Option<ErrorCode>) -> Result<bool, Error> {
    match result {
        Err(error) if excused.is_some() && error.code() == excused => Ok(false),
        result => result.map(|()| true),
    }
}
