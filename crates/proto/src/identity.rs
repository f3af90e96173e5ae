//! Comparing the clusters that two nodes belong to.

use std::fmt;

use crate::controller::v1::Identity;

impl Identity {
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
