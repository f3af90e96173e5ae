//! What a group's coordinator says about the group.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Origin, QueryError, Source};
use crate::access::{Operation, Resource};
use crate::{Change, Event, Reason, Subject, Timestamp};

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

impl Source<'_> {
    /// Adds the origin and the latest rebalance to what a coordinator has said about a group.
    pub fn group(&self, report: GroupReport) -> Result<GroupReport, QueryError> {
        let mut topics = report.members.iter().flat_map(|member| member.owns.keys().chain(member.gains.keys()));
        if !topics.all(|topic| (self.rights)(Operation::Describe, Resource::Topic(topic))) {
            let problem = "the group reads a topic that the caller may not describe".to_owned();
            return Err(QueryError::Denied { problem });
        }
        // An event has at most this much of a group's id.
        let subject = Subject::Group { group: report.group[..report.group.floor_char_boundary(255)].to_owned() };
        let mut events = self.image.history.since(0);
        events.retain(|event| event.subject == subject && matches!(event.change, Change::Rebalanced { .. }));
        let latest = events.chunk_by(|a, b| a.change == b.change).next_back().unwrap_or_default();
        Ok(GroupReport { origin: self.origin(), last_rebalance: latest.iter().copied().cloned().collect(), ..report })
    }
}
