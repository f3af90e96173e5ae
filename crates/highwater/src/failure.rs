//! Why a command on a cluster failed.

use std::io;

use highwater_client::ConfigError;
use highwater_client::consumer::ConsumeError;
use highwater_client::inspect::InspectError;
use highwater_metadata::words::Text;

/// Brokers' messages may quote what other users wrote, so they are escaped.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error("{}", Text(&.0.to_string()))]
    Cluster(#[from] highwater_client::Error),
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
