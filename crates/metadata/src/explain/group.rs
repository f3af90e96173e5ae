//! Explains a group: who owns what, what it waits for, and why it last rebalanced.

use std::fmt;

use serde::Serialize;

use crate::display::{Count, List, Seconds, Text};
use crate::query::{GroupProtocol, GroupReport, GroupWait, MemberReport, MemberStep, PartitionsByTopic};
use crate::{Change, NodeId};

/// What `highwater explain group:NAME --json` prints.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct GroupExplanation {
    pub group: String,
    pub coordinator: NodeId,
    pub protocol: GroupProtocol,
    pub state: String,
    /// The generation, or the group epoch.
    pub generation: i32,
    pub assignor: Option<String>,
    pub summary: String,
    /// Each item completes the words "It waits for".
    pub waits_for: Vec<String>,
    /// This is `None` if the history has no rebalance of the group.
    pub last_rebalance: Option<RebalanceFacts>,
    pub paragraphs: Vec<String>,
    pub members: Vec<MemberReport>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct RebalanceFacts {
    pub generation: i32,
    pub ago_ms: u64,
    /// Each item can follow "because".
    pub causes: Vec<String>,
}

/// Displays as `orders/0-2,5 payments/1`.
pub struct PartitionRanges<'a>(pub &'a PartitionsByTopic);

impl GroupReport {
    pub fn explain(self) -> GroupExplanation {
        let last_rebalance = self.rebalance_facts();
        let waits_for = self.wait.map(group_wait).into_iter().chain(self.members.iter().filter_map(member_wait));
        let mut paragraphs = Vec::new();
        paragraphs.extend(self.rebalancing.iter().map(|cause| format!("It is rebalancing now, because {cause}.")));
        paragraphs.extend(match &last_rebalance {
            Some(RebalanceFacts { generation, ago_ms, causes }) => Some(format!(
                "It last rebalanced {} ago, to {} {generation}, because {}.",
                Seconds(*ago_ms),
                self.generation_word(),
                causes.join(", and ")
            )),
            None if self.generation > 0 => Some("The cluster's history has none of its rebalances.".to_owned()),
            None => None,
        });
        GroupExplanation {
            summary: self.summary(),
            waits_for: waits_for.collect(),
            group: self.group,
            coordinator: self.origin.broker,
            protocol: self.protocol,
            state: self.state,
            generation: self.generation,
            assignor: self.assignor,
            last_rebalance,
            paragraphs,
            members: self.members,
        }
    }

    fn summary(&self) -> String {
        let group = Text(&self.group);
        let coordinator = format!("Broker {} is its coordinator.", self.origin.broker);
        if self.members.is_empty() {
            return format!("Group {group} is empty: it has no members, and only keeps offsets. {coordinator}");
        }
        let state = if self.state == "Stable" { "stable" } else { "rebalancing" };
        let members = Count(self.members.len() as i64, "member");
        let classic = self.members.iter().filter(|member| member.protocol == GroupProtocol::Classic).count();
        let protocol = match self.protocol {
            GroupProtocol::Classic => "the classic protocol".to_owned(),
            GroupProtocol::Consumer if classic == 0 => "the consumer protocol".to_owned(),
            GroupProtocol::Consumer => {
                format!("the consumer protocol, with {}", Count(classic as i64, "classic member"))
            }
        };
        let assignor = self.assignor.as_deref().map(|name| format!(" Its assignor is {}.", Text(name)));
        format!(
            "Group {group} is {state}, with {members} in {} {}. It uses {protocol}.{} {coordinator}",
            self.generation_word(),
            self.generation,
            assignor.unwrap_or_default()
        )
    }

    fn generation_word(&self) -> &'static str {
        if self.protocol == GroupProtocol::Classic { "generation" } else { "epoch" }
    }

    fn rebalance_facts(&self) -> Option<RebalanceFacts> {
        let event = self.last_rebalance.first()?;
        let Change::Rebalanced { generation, .. } = event.change else { return None };
        Some(RebalanceFacts {
            generation,
            ago_ms: u64::try_from(self.origin.time.0 - event.time.0).unwrap_or(0),
            causes: self.last_rebalance.iter().map(|event| event.reason.to_string()).collect(),
        })
    }
}

fn group_wait(wait: GroupWait) -> String {
    match wait {
        GroupWait::MoreMembers { millis } => format!("more members, for another {}", Seconds(millis)),
        GroupWait::Replicas => "its latest change to reach the replicas of __consumer_offsets".to_owned(),
        GroupWait::Assignor => "the coordinator to compute the next assignment".to_owned(),
    }
}

fn member_wait(member: &MemberReport) -> Option<String> {
    let id = Text(&member.id);
    let step = match member.awaited? {
        MemberStep::Heartbeat => format!("the next heartbeat of member {id}"),
        MemberStep::Revocation if member.gives_up.is_empty() => format!("member {id} to give up partitions"),
        MemberStep::Revocation => format!("member {id} to give up {}", PartitionRanges(&member.gives_up)),
        MemberStep::Join => format!("member {id} to poll and join again"),
        MemberStep::Sync => format!("member {id} to ask for its assignment"),
        MemberStep::Assignments => format!("its leader, member {id}, to send the assignments"),
        MemberStep::Successor => {
            format!("the static member {} to come back", Text(member.instance_id.as_deref().unwrap_or(&member.id)))
        }
    };
    Some(member.deadline_ms.map_or(step.clone(), |millis| format!("{step}, for up to {} more", Seconds(millis))))
}

impl fmt::Display for PartitionRanges<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let topics = self.0.iter().map(|(topic, indexes)| {
            let runs = indexes.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
                [first, .., last] => format!("{first}-{last}"),
                single => List(single).to_string(),
            });
            format!("{}/{}", Text(topic), runs.collect::<Vec<_>>().join(","))
        });
        f.write_str(&topics.collect::<Vec<_>>().join(" "))
    }
}
