//! What each voter of the controllers' quorum says about itself. It needs no majority for that.

use serde::{Deserialize, Serialize};

use crate::{MetadataOffset, NodeId, Timestamp};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VoterReport {
    pub role: VoterRole,
    pub term: u64,
    /// The last entry that it knows to be committed.
    pub committed: Option<MetadataOffset>,
    /// The end of its log, oldest first.
    pub entries: Vec<EntrySummary>,
    /// The latest changes of its vote since it started, oldest first.
    pub votes: Vec<VoteChange>,
    /// The brokers that have a heartbeat stream open to it.
    pub heartbeats: Vec<HeartbeatReport>,
    /// `broker.session.timeout.ms`.
    pub session_timeout_ms: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum VoterRole {
    Leader,
    /// It has not learnt of a successor, but no majority answers it.
    LeaderWithoutMajority,
    Follower,
    /// It hears from no leader.
    Leaderless,
    Candidate,
    /// It copies the log, and does not vote yet.
    Learner,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EntrySummary {
    pub index: MetadataOffset,
    pub term: u64,
    /// The kinds of its records, such as `topic_created`, each once. Raft's own entries are `new_term` and
    /// `membership`. An entry that is too large to read for this has none.
    pub kinds: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct VoteChange {
    pub time: Timestamp,
    pub term: u64,
    pub candidate: NodeId,
    /// Whether the candidate is known to have won.
    pub is_elected: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct HeartbeatReport {
    pub broker: NodeId,
    pub last_heard_ms: u64,
    /// The last entry that the broker has applied.
    pub applied: MetadataOffset,
}
