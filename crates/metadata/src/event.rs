//! An event in the cluster's history: what changed, from what to what, and why.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::access::Acl;
use crate::display::{Count, List, Text};
use crate::quota::{QuotaEntity, QuotaKind};
use crate::{
    BrokerEpoch, BrokerState, Election, FeatureLevel, LeaderEpoch, MoveGoal, MoveState, NodeId, Offset,
    PartitionRegistration, ProducerId, Reason, Timestamp, TruncationCause,
};

/// An event. It displays as one line, without its sequence number and time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// The sequence number starts at 1, and is the same on every node.
    pub sequence: u64,
    pub time: Timestamp,
    pub subject: Subject,
    pub change: Change,
    pub reason: Reason,
}

impl Event {
    /// Returns the lowest level at which a program can read it. Every new kind of subject, change or reason belongs
    /// here.
    pub fn required_level(&self) -> FeatureLevel {
        let of_change = match &self.change {
            Change::FeatureLevel { .. } => FeatureLevel::FEATURE_LEVELS,
            Change::Voters { .. } => FeatureLevel::OPERATIONS,
            Change::Partition { also, .. } => also.iter().map(Reason::required_level).max().unwrap_or_default(),
            Change::Unregistered | Change::Moves { .. } | Change::Quota { .. } => FeatureLevel::OPERATIONS,
            Change::TransactionAborted { .. } => FeatureLevel::TRANSACTIONS,
            _ => FeatureLevel::INITIAL,
        };
        of_change.max(self.reason.required_level())
    }

    /// Returns whether a replica truncated records that it knew to be committed, other than to copy them again.
    pub fn cuts_committed_records(&self) -> bool {
        matches!(self.change, Change::Truncated { committed: 1.., .. })
            && !matches!(self.reason, Reason::Diverged { cause: TruncationCause::FullCopy, .. })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Subject {
    Cluster,
    Controller { id: NodeId },
    Broker { id: NodeId },
    Topic { topic: Arc<str> },
    Partition { topic: Arc<str>, index: i32 },
    Group { group: String },
    Transaction { transactional_id: String },
}

impl Subject {
    /// Returns the topic, if the subject is a topic or a partition.
    pub fn topic(&self) -> Option<&str> {
        match self {
            Self::Topic { topic } | Self::Partition { topic, .. } => Some(topic),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Change {
    ClusterCreated {
        cluster_id: String,
    },
    FeatureLevel {
        before: FeatureLevel,
        after: FeatureLevel,
    },
    ControllerActive {
        previous: Option<NodeId>,
        term: u64,
    },
    /// `before` is empty if the earlier voters were never recorded.
    Voters {
        before: Vec<NodeId>,
        after: Vec<NodeId>,
    },
    Registered {
        epoch: BrokerEpoch,
    },
    BrokerState {
        before: BrokerState,
        after: BrokerState,
    },
    Unregistered,
    /// A drain or a rebalance started, got another throttle, or ended.
    Moves {
        goal: MoveGoal,
        state: MoveState,
        throttle: Option<u64>,
        partitions: usize,
        moved: usize,
    },
    TopicCreated {
        partitions: usize,
        replication_factor: usize,
    },
    TopicDeleted,
    PartitionsAdded {
        before: usize,
        after: usize,
    },
    /// A setting changed. `None` stands for the default.
    Setting {
        name: String,
        before: Option<String>,
        after: Option<String>,
    },
    Partition {
        before: Box<ReplicaSets>,
        after: Box<ReplicaSets>,
        election: Option<Election>,
        /// Further reasons, when several things happened at once.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        also: Vec<Reason>,
    },
    /// Summarizes partitions that changed for one cause, in place of an event for each. The reason is that of the first.
    MorePartitions {
        count: usize,
        new_leaders: usize,
        offline: usize,
    },
    /// A replica truncated the records from `from` up to `to`, and knew that `committed` of them were committed.
    Truncated {
        broker: NodeId,
        from: Offset,
        to: Offset,
        epoch: Option<LeaderEpoch>,
        committed: i64,
        kept_at: Option<String>,
    },
    Repaired {
        broker: NodeId,
        from: Offset,
        to: Offset,
        peer: NodeId,
    },
    Rebalanced {
        generation: i32,
        members: u32,
    },
    /// Without a transactional id, the leader of the subject partition aborted the transaction there alone.
    TransactionAborted {
        transactional_id: Option<String>,
        producer_id: ProducerId,
        producer_epoch: i16,
    },
    RuleAdded {
        rule: Arc<Acl>,
    },
    RuleRemoved {
        rule: Arc<Acl>,
    },
    CredentialSet {
        user: String,
        mechanism: String,
    },
    CredentialRemoved {
        user: String,
        mechanism: String,
    },
    Quota {
        entity: QuotaEntity,
        quota: QuotaKind,
        before: Option<f64>,
        after: Option<f64>,
    },
    /// Summarizes the ACLs, credentials and quotas that changed in one decision and got no event of their own.
    MoreAccessChanges {
        count: usize,
    },
}

impl Change {
    /// Returns whether the change is about ACLs, users or quotas.
    pub fn is_of_access(&self) -> bool {
        matches!(
            self,
            Self::RuleAdded { .. }
                | Self::RuleRemoved { .. }
                | Self::CredentialSet { .. }
                | Self::CredentialRemoved { .. }
                | Self::Quota { .. }
                | Self::MoreAccessChanges { .. }
        )
    }
}

/// A partition's leader, ISR and other replica sets at one time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReplicaSets {
    pub leader: Option<NodeId>,
    pub leader_epoch: LeaderEpoch,
    pub replicas: Vec<NodeId>,
    pub isr: Vec<NodeId>,
    pub min_isr: u16,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub eligible: Vec<NodeId>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unverified: Vec<NodeId>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub faulty: Vec<NodeId>,
    /// The target replicas of a reassignment.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub target: Vec<NodeId>,
}

impl From<&PartitionRegistration> for ReplicaSets {
    fn from(partition: &PartitionRegistration) -> Self {
        Self {
            leader: partition.leader,
            leader_epoch: partition.leader_epoch,
            replicas: partition.replicas.clone(),
            isr: partition.isr.clone(),
            min_isr: partition.min_isr,
            eligible: partition.eligible.clone(),
            unverified: partition.unverified.clone(),
            faulty: partition.faults.iter().map(|(id, _)| *id).collect(),
            target: partition.reassignment.as_ref().map(|it| it.target.clone()).unwrap_or_default(),
        }
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Each partition of a summary caught up at an offset of its own.
        if let (Change::MorePartitions { .. }, Reason::CaughtUp { follower, .. }) = (&self.change, &self.reason) {
            return write!(f, "{}: {}, because broker {follower} caught up", self.subject, self.change);
        }
        write!(f, "{}: {}, because {}", self.subject, self.change, self.reason)?;
        let Change::Partition { after, election, also, .. } = &self.change else { return Ok(()) };
        also.iter().try_for_each(|reason| write!(f, " and {reason}"))?;
        match (after.leader, election) {
            (Some(leader), Some(election)) => write!(f, "; broker {leader} leads as {election}"),
            _ => Ok(()),
        }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cluster => write!(f, "cluster"),
            Self::Controller { id } => write!(f, "controller {id}"),
            Self::Broker { id } => write!(f, "broker {id}"),
            Self::Topic { topic } => write!(f, "topic {topic}"),
            Self::Partition { topic, index } => write!(f, "{topic}/{index}"),
            Self::Group { group } => write!(f, "group {}", Text(group)),
            Self::Transaction { transactional_id } => write!(f, "transactional id {}", Text(transactional_id)),
        }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = |count: &usize, noun| Count(i64::try_from(*count).unwrap_or(i64::MAX), noun);
        match self {
            Self::ClusterCreated { cluster_id } => write!(f, "created with id {}", Text(cluster_id)),
            Self::FeatureLevel { before, after } => write!(f, "feature level {before} -> {after}"),
            Self::ControllerActive { term, .. } => write!(f, "active in term {term}"),
            Self::Voters { before, after } if before.is_empty() => write!(f, "voters are now [{}]", List(after)),
            Self::Voters { before, after } => write!(f, "voters [{}] -> [{}]", List(before), List(after)),
            Self::Registered { epoch } => write!(f, "registered with epoch {epoch}"),
            Self::BrokerState { before, after } => write!(f, "{before} -> {after}"),
            Self::Unregistered => write!(f, "removed from the cluster"),
            Self::Moves { goal, state, throttle, partitions, moved } => {
                let partitions = count(partitions, "partition");
                match (state, goal) {
                    (MoveState::Running, MoveGoal::Drain { .. }) => write!(f, "draining {partitions}")?,
                    (MoveState::Running, MoveGoal::Rebalance) => write!(f, "rebalancing {partitions}")?,
                    (MoveState::Done, MoveGoal::Drain { .. }) => write!(f, "drained, with {partitions} moved")?,
                    (MoveState::Done, MoveGoal::Rebalance) => write!(f, "rebalanced, with {partitions} moved")?,
                    (MoveState::Cancelled, MoveGoal::Drain { .. }) => {
                        write!(f, "open to replicas again, with {moved} of {partitions} moved")?;
                    }
                    (MoveState::Cancelled, MoveGoal::Rebalance) => {
                        write!(f, "rebalance cancelled, with {moved} of {partitions} moved")?;
                    }
                }
                let throttle = throttle.filter(|_| *state == MoveState::Running);
                throttle.iter().try_for_each(|rate| write!(f, " at {rate} bytes/s"))
            }
            Self::TopicCreated { partitions, replication_factor } => {
                write!(f, "created with {} of {}", count(partitions, "partition"), count(replication_factor, "replica"))
            }
            Self::TopicDeleted => write!(f, "deleted"),
            Self::PartitionsAdded { before, after } => write!(f, "partitions {before} -> {after}"),
            Self::Setting { name, before, after } => {
                let [before, after] = [before, after].map(|value| Text(value.as_deref().unwrap_or("default")));
                write!(f, "{} {before} -> {after}", Text(name))
            }
            Self::Partition { before, after, .. } => write!(f, "{}", List(&differences(before, after))),
            Self::MorePartitions { count: more, new_leaders, offline } => {
                write!(f, "{} changed ({new_leaders} with a new leader, {offline} offline)", count(more, "partition"))
            }
            Self::Truncated { broker, from, to, epoch, committed, kept_at } => {
                write!(f, "broker {broker} cut offsets {from} to {} (", *to + -1)?;
                epoch.iter().try_for_each(|epoch| write!(f, "up to epoch {epoch}, "))?;
                write!(f, "{committed} known to be committed, ")?;
                match kept_at {
                    Some(path) => write!(f, "kept at {})", Text(path)),
                    None => write!(f, "not kept)"),
                }
            }
            Self::Repaired { broker, from, to, peer } => {
                write!(f, "broker {broker} replaced offsets {from} to {} with those of broker {peer}", *to + -1)
            }
            Self::Rebalanced { generation, members } => {
                write!(f, "rebalanced to generation {generation} with {}", Count(i64::from(*members), "member"))
            }
            Self::TransactionAborted { transactional_id, producer_id, producer_epoch } => {
                match transactional_id {
                    Some(id) => write!(f, "the coordinator aborted the transaction of {}", Text(id))?,
                    None => write!(f, "the leader aborted its part of a transaction")?,
                }
                write!(f, " (producer {producer_id}, epoch {producer_epoch})")
            }
            Self::RuleAdded { rule } => write!(f, "added the rule to {rule}"),
            Self::RuleRemoved { rule } => write!(f, "removed the rule to {rule}"),
            Self::CredentialSet { user, mechanism } => write!(f, "set the {mechanism} password of user {}", Text(user)),
            Self::CredentialRemoved { user, mechanism } => {
                write!(f, "removed the {mechanism} password of user {}", Text(user))
            }
            Self::Quota { entity, quota, before, after } => {
                let [before, after] = [before, after].map(|value| value.map_or("none".to_owned(), |it| it.to_string()));
                write!(f, "{} of {entity} {before} -> {after}", quota.name())
            }
            Self::MoreAccessChanges { count: more } => {
                write!(f, "made {} to the rules, users or quotas", count(more, "more change"))
            }
        }
    }
}

fn differences(before: &ReplicaSets, after: &ReplicaSets) -> Vec<String> {
    let mut parts = Vec::new();
    if before.leader != after.leader {
        let [old, new] = [before, after].map(|it| it.leader.map_or("none".to_owned(), |id| id.to_string()));
        parts.push(format!("leader {old} -> {new} in epoch {}", after.leader_epoch));
    } else if before.leader_epoch != after.leader_epoch {
        parts.push(format!("leader epoch {} -> {}", before.leader_epoch, after.leader_epoch));
    }
    let sets = [
        ("replicas", &before.replicas, &after.replicas),
        ("target", &before.target, &after.target),
        ("ISR", &before.isr, &after.isr),
        ("eligible", &before.eligible, &after.eligible),
        ("unverified", &before.unverified, &after.unverified),
        ("faulty", &before.faulty, &after.faulty),
    ];
    let changed = sets.into_iter().filter(|(_, old, new)| old != new);
    parts.extend(changed.map(|(name, old, new)| format!("{name} [{}] -> [{}]", List(old), List(new))));
    if before.min_isr != after.min_isr {
        parts.push(format!("minimum ISR {} -> {}", before.min_isr, after.min_isr));
    }
    parts
}
