//! Why something changed, with the evidence.

use serde::{Deserialize, Serialize};

use crate::{NodeId, Timestamp};

/// A reason, and when it took effect.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cause {
    pub time: Timestamp,
    pub reason: Reason,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Reason {
    /// An append has waited for the follower for too long.
    Lagging { follower: NodeId, records: i64, millis: u64 },
}
