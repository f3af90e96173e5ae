//! The errors of a local cluster.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use crate::Exit;

/// Why a cluster did not do what was asked. Each message is one line.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A cluster's shape, a fault or a target makes no sense.
    #[error("{0}")]
    Invalid(String),
    /// Another cluster is running in the directory.
    #[error("a cluster is already running in {0}; stop it, or choose another data directory and port")]
    DirectoryInUse(PathBuf),
    /// Another program has a port that a broker needs.
    #[error("the port {0} is in use; stop the program that has it, or choose another first port")]
    PortInUse(u16),
    /// The cluster has no node with this id.
    #[error("the cluster has no node {0}")]
    UnknownNode(i32),
    /// The node has no process to act on.
    #[error("node {0} is not running")]
    NotRunning(i32),
    /// The node already has a process.
    #[error("node {0} is already running")]
    AlreadyRunning(i32),
    /// A node ended by itself, or did not stop cleanly.
    #[error("{0}")]
    Exited(Exit),
    /// A node did not get ready, or did not stop, in time.
    #[error("node {node} did not {action} within {} s; see {log}", waited.as_secs())]
    #[non_exhaustive]
    TimedOut {
        /// The node's id.
        node: i32,
        /// What it was expected to do.
        action: &'static str,
        /// How long it was given.
        waited: Duration,
        /// The file with its output.
        log: PathBuf,
    },
    /// The cluster is in no state to do this: a role has no holder, say, or a partition cannot be read.
    #[error("{0}")]
    Unavailable(String),
    /// The operating system refused something.
    #[error("cannot {action}: {source}")]
    #[non_exhaustive]
    Io {
        /// What was tried.
        action: String,
        /// Why it failed.
        source: io::Error,
    },
}

impl Error {
    /// For `map_err`.
    pub(crate) fn io(action: impl Into<String>) -> impl FnOnce(io::Error) -> Self {
        |source| Self::Io { action: action.into(), source }
    }
}
