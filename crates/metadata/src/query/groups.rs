//! What a group's coordinator says about the group.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Origin;
use crate::{Event, Reason, Timestamp};

/// Partition indexes by topic.
pub type PartitionsByTopic = BTreeMap<String, Vec<i32>>;

/// Only the group's coordinator answers this.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GroupQuery {
    pub group: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GroupReport {
    pub origin: Origin,
    pub group: String,
    pub protocol: GroupProtocol,
    /// Kafka's name for the group's state.
    pub state: String,
    /// The generation, or the group epoch.
    pub generation: i32,
    pub assignor: Option<String>,
    pub members: Vec<MemberReport>,
    /// What the group waits for, apart from its members.
    pub wait: Option<GroupWait>,
    /// The cause of a classic rebalance that is still collecting its members, and so is no event yet.
    pub rebalancing: Option<Reason>,
    /// The events of the latest rebalance that the history has.
    pub last_rebalance: Vec<Arc<Event>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GroupProtocol {
    #[default]
    Classic,
    Consumer,
}

/// This is also part of what `highwater explain --json` prints.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MemberReport {
    pub id: String,
    pub instance_id: Option<String>,
    pub client_id: String,
    pub host: String,
    pub protocol: GroupProtocol,
    /// The member's generation or epoch.
    pub generation: i32,
    pub owns: PartitionsByTopic,
    /// The part of what it owns that it has to give up.
    pub gives_up: PartitionsByTopic,
    /// What it is to get, and does not own yet.
    pub gains: PartitionsByTopic,
    /// What the group needs from it.
    pub awaited: Option<MemberStep>,
    /// The group goes on without it after this time, or sooner if it falls silent.
    pub deadline_ms: Option<u64>,
    pub last_heard_ms: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MemberStep {
    /// Its next heartbeat tells it of a change.
    Heartbeat,
    Revocation,
    Join,
    Sync,
    /// It leads a classic group, and has to send the assignments.
    Assignments,
    /// It is a static member that has left.
    Successor,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GroupWait {
    /// A classic group that was empty waits for this much longer.
    MoreMembers { millis: u64 },
    /// A change is not on enough replicas yet.
    Replicas,
    /// The coordinator has yet to compute the target assignment.
    Assignor,
}

/// A group after one step of a rebalance. A coordinator notes these only while somebody asks for them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GroupStep {
    pub time: Timestamp,
    pub protocol: GroupProtocol,
    pub state: String,
    pub generation: i32,
    /// Why a classic group is collecting its members. It can follow "because".
    pub cause: Option<String>,
    /// These have no times.
    pub members: Vec<MemberReport>,
}
