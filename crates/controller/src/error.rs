//! The errors that stop a controller.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use highwater_env::directory::DirectoryError;
use highwater_metadata::NodeId;
use rustix::io::Errno;
use tokio::sync::SetOnce;

#[derive(Clone, Debug, thiserror::Error)]
pub enum ControllerError {
    #[error("the controller cannot use {path}, and neither votes nor leads: {source}; {}", advice(source))]
    Storage { path: PathBuf, source: Arc<io::Error> },
    #[error(transparent)]
    Directory(Arc<DirectoryError>),
    #[error("controller {voter} is in {found}, but this node is in {own}; correct the cluster id or the voters")]
    OtherCluster { voter: NodeId, found: String, own: String },
    #[error(
        "controller.quorum.voters names the nodes {}, but this quorum was formed by {}; list those, and change the \
         voters with `highwater controller add` and `remove`",
        ids(configured),
        ids(stored)
    )]
    VotersChanged { stored: Vec<NodeId>, configured: Vec<NodeId> },
    #[error(
        "{0} is empty although this node belongs to a cluster, and no other voter has a copy; \
         restore it, correct metadata.log.dir, or empty the node's data directories to start a new cluster"
    )]
    StoreLost(PathBuf),
    #[error(
        "the controller does not trust {path}, and no other voter has a copy: {cause}. Put the latest copy of that \
         folder back, or {}",
        how_to_accept_older_store(record)
    )]
    StoreUntrusted { path: PathBuf, cause: String, record: PathBuf },
    #[error("the controller has failed: {0}")]
    Broken(String),
}

impl ControllerError {
    /// Returns whether a broker in the same process can keep running with the other voters.
    pub fn broker_can_continue(&self) -> bool {
        use io::ErrorKind::{InvalidData, Unsupported};
        matches!(self, Self::Storage { source, .. } if !matches!(source.kind(), InvalidData | Unsupported))
    }

    pub(crate) fn storage(path: &Path, source: io::Error) -> Self {
        Self::Storage { path: path.to_owned(), source: source.into() }
    }

    pub(crate) fn is_full_disk(&self) -> bool {
        matches!(self, Self::Storage { source, .. } if is_full(source))
    }

    /// Returns whether the error is a temporary lack of resources.
    pub(crate) fn is_shortage(&self) -> bool {
        matches!(self, Self::Storage { source, .. } if is_shortage(source))
    }

    /// Returns the cause if the store is damaged or was rolled back.
    pub(crate) fn damage(&self) -> Option<String> {
        match self {
            Self::Storage { source, .. } if is_damage(source) => Some(source.to_string()),
            _ => None,
        }
    }
}

/// Holds the first error of a voter's storage, because openraft passes on only its text.
#[derive(Clone, Default)]
pub(crate) struct Failure(Arc<SetOnce<ControllerError>>);

impl Failure {
    /// Records the error, and returns an I/O error that stops openraft.
    pub fn report(&self, error: ControllerError) -> io::Error {
        let description = io::Error::other(error.to_string());
        let _ = self.0.set(error);
        description
    }

    /// Returns the recorded error, which is the root cause, or else `other`.
    pub fn or(&self, other: ControllerError) -> ControllerError {
        self.0.get().cloned().unwrap_or(other)
    }

    pub async fn wait(&self) -> ControllerError {
        self.0.wait().await.clone()
    }
}

/// Returns the error for a damaged store.
pub(crate) fn damage(what: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what.into())
}

pub(crate) fn is_damage(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::InvalidData
}

/// Returns whether the error is a lack of disk space, file descriptors, memory or threads.
pub(crate) fn is_shortage(error: &io::Error) -> bool {
    use io::ErrorKind::{Interrupted, OutOfMemory, WouldBlock};
    is_full(error)
        || matches!(error.kind(), OutOfMemory | WouldBlock | Interrupted)
        || matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
}

pub(crate) fn how_to_accept_older_store(record: &Path) -> String {
    format!(
        "accept an older store that is intact, and lose the changes that it lacks: stop the node, delete {}, and \
         start it again",
        record.display()
    )
}

fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

fn advice(error: &io::Error) -> &'static str {
    match error.kind() {
        _ if is_full(error) => "it resumes when there is room",
        _ if is_shortage(error) => "it resumes when that passes",
        io::ErrorKind::Unsupported => "run the release that wrote it, or a later one",
        io::ErrorKind::InvalidData => "it copies the log of the other voters, if there are any",
        _ => "mend the disk and restart the node",
    }
}

fn ids(ids: &[NodeId]) -> String {
    Vec::from_iter(ids.iter().map(NodeId::to_string)).join(", ")
}
