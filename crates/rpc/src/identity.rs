//! Compares and stores the identity of the cluster that a node belongs to.

use std::fmt;
use std::sync::Arc;

use highwater_env::Env;
use highwater_env::directory::{DataDirectory, DirectoryError};

use crate::controller::v1::Identity;

impl Identity {
    /// Returns the identity that is stored in the data directory.
    pub fn of(directory: &DataDirectory) -> Self {
        Self {
            cluster_id: directory.cluster_id().unwrap_or_default(),
            quorum_id: directory.quorum_id().unwrap_or_default(),
        }
    }

    /// Stores this identity in the data directory. The identity must be complete and committed.
    pub async fn save_to(&self, env: &Env, directory: &Arc<DataDirectory>) -> Result<(), DirectoryError> {
        if Self::of(directory) == *self {
            return Ok(());
        }
        let identity = self.clone();
        let target = directory.clone();
        env.blocking(move || target.join_quorum(&identity.cluster_id, &identity.quorum_id)).await
    }

    /// Returns whether the two are known to be different clusters. An id that either side does not know yet is not
    /// compared.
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
