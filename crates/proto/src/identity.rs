//! Comparing the clusters that two nodes belong to.

use std::fmt;
use std::sync::Arc;

use highwater_metadata::directory::{DataDirectory, DirectoryError};

use crate::controller::v1::Identity;
use crate::json::aside;

impl Identity {
    /// What the directory is stamped with.
    pub fn of(directory: &DataDirectory) -> Self {
        Self {
            cluster_id: directory.cluster_id().unwrap_or_default(),
            quorum_id: directory.quorum_id().unwrap_or_default(),
        }
    }

    /// Stamps the directory with this identity, which must be complete and committed.
    pub async fn stamp(&self, directory: &Arc<DataDirectory>) -> Result<(), DirectoryError> {
        if Self::of(directory) == *self {
            return Ok(());
        }
        let (identity, target) = (self.clone(), directory.clone());
        aside(move || target.join_quorum(&identity.cluster_id, &identity.quorum_id)).await
    }

    /// Whether the two are known to be different clusters. A part that either does not know yet proves nothing.
    pub fn contradicts(&self, other: &Self) -> bool {
        let differ = |ours: &str, theirs: &str| !ours.is_empty() && !theirs.is_empty() && ours != theirs;
        differ(&self.cluster_id, &other.cluster_id) || differ(&self.quorum_id, &other.quorum_id)
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.cluster_id.as_str(), self.quorum_id.as_str()) {
            ("", _) => write!(f, "a cluster that has not formed yet"),
            (cluster, "") => write!(f, "cluster {cluster:?}"),
            (cluster, quorum) => write!(f, "cluster {cluster:?} (quorum {quorum:?})"),
        }
    }
}
