//! The page's request and response types. `assets/types.d.ts` declares the same for the scripts.

use std::collections::BTreeMap;

use highwater_metadata::explain::Explanation;
use highwater_metadata::query::{HealthCounts, PartitionPage, ReplicaReport, TopicSummary};
use highwater_metadata::{BrokerState, Change, Event, LeaderEpoch, NodeId, Offset, Reason, Subject, Timestamp};
use serde::{Deserialize, Serialize};

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Selection {
    /// If it does not exist, another is shown.
    pub topic: String,
    pub index: i32,
    /// Only topics whose name contains this are listed.
    pub(crate) search: String,
    /// The first of the topic's partitions to list.
    pub(crate) from: i32,
    /// Whether to list only partitions in trouble.
    pub(crate) troubled: bool,
    /// The sequence number of the last event that the page's timeline has.
    pub(crate) after: Option<u64>,
}

#[derive(Serialize)]
pub(crate) struct Picture {
    /// When it was complete, by this process's clock.
    pub time: Timestamp,
    #[serde(flatten)]
    pub cluster: ClusterPicture,
    pub partitions: Option<PartitionPage>,
    pub partition: Option<Partition>,
    /// Whether the metadata stood still meanwhile, so that `sequence` also holds for the partitions.
    pub is_consistent: bool,
    /// Newest first.
    pub events: Vec<Line>,
    /// The events after the one that the request names, oldest first.
    pub changes: Vec<RecordedChange>,
}

/// The part of a picture that is the same whichever partition is selected.
#[derive(Serialize)]
pub(crate) struct ClusterPicture {
    pub cluster_id: Option<String>,
    /// The sequence number of the latest event in the metadata that this shows.
    pub sequence: u64,
    pub brokers: Vec<Broker>,
    /// The active controller and its term, by the latest metadata.
    pub controller: Option<(NodeId, u64)>,
    pub tally: HealthCounts,
    pub matching: usize,
    pub topics: Vec<TopicSummary>,
    #[serde(flatten)]
    pub survey: PolledState,
}

#[derive(Serialize)]
pub(crate) struct Broker {
    pub id: NodeId,
    pub state: BrokerState,
    pub reason: String,
    pub answers: bool,
    /// Signs that it is alive but cannot serve.
    pub suspicions: Vec<String>,
}

#[derive(Serialize)]
pub(crate) struct Partition {
    pub explanation: Explanation,
    /// The replicas whose broker has answered.
    pub replicas: BTreeMap<NodeId, ReplicaReport>,
    /// The latest truncation of each replica.
    pub cuts: BTreeMap<NodeId, Cut>,
}

#[derive(Serialize)]
pub(crate) struct Cut {
    pub from: Offset,
    pub to: Offset,
    pub epoch: Option<LeaderEpoch>,
}

/// An event, in words.
#[derive(Serialize)]
pub(crate) struct Line {
    sequence: u64,
    time: Timestamp,
    subject: String,
    /// The partition that it is about, if it is about one.
    partition: Option<(String, i32)>,
    change: String,
    reason: String,
    tone: Tone,
}

/// An event in words, with the data from which the timeline works out the state before and after it.
#[derive(Serialize)]
pub(crate) struct RecordedChange {
    #[serde(flatten)]
    line: Line,
    about: Subject,
    /// This is `None` for a change that the page does not draw.
    detail: Option<Change>,
    /// The follower whose catching up is the reason, and its log end then.
    caught_up: Option<(NodeId, Offset)>,
}

/// Whether a line is good or bad news.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Tone {
    #[default]
    Plain,
    Good,
    Warning,
    Bad,
    Election,
}

/// The state that is polled in the background, and so may be slightly out of date.
#[derive(Clone, Default, Serialize)]
pub(crate) struct PolledState {
    pub voters: Vec<Voter>,
    /// Whether an active controller has answered the last question. Unknown before the first.
    pub quorum: Option<bool>,
    pub groups: Vec<Group>,
    /// How many groups there are, listed or not.
    pub group_count: usize,
    /// Whether the last question about groups went unanswered.
    pub groups_stale: bool,
}

#[derive(Clone, Serialize)]
pub(crate) struct Voter {
    pub id: i32,
    pub heard: bool,
}

#[derive(Clone, Serialize)]
pub(crate) struct Group {
    pub id: String,
    pub state: Option<String>,
    pub members: Option<usize>,
    pub lag: Option<i64>,
}

impl From<&Event> for Line {
    fn from(event: &Event) -> Self {
        let subject = event.subject.to_string();
        let change = event.change.to_string();
        let whole = event.to_string();
        let reason = whole.strip_prefix(&format!("{subject}: {change}, ")).unwrap_or(&whole).to_owned();
        let partition = match &event.subject {
            Subject::Partition { topic, index } => Some((topic.to_string(), *index)),
            _ => None,
        };
        Self { sequence: event.sequence, time: event.time, subject, partition, change, reason, tone: tone(event) }
    }
}

impl From<&Event> for RecordedChange {
    fn from(event: &Event) -> Self {
        let is_drawn = matches!(
            event.change,
            Change::ControllerActive { .. }
                | Change::Registered { .. }
                | Change::BrokerState { .. }
                | Change::Unregistered
                | Change::TopicCreated { .. }
                | Change::TopicDeleted
                | Change::PartitionsAdded { .. }
                | Change::Partition { .. }
                | Change::MorePartitions { .. }
                | Change::Truncated { .. }
        );
        let caught_up = match event.reason {
            Reason::CaughtUp { follower, log_end } => Some((follower, log_end)),
            _ => None,
        };
        let detail = is_drawn.then(|| event.change.clone());
        Self { line: event.into(), about: event.subject.clone(), detail, caught_up }
    }
}

fn tone(event: &Event) -> Tone {
    match &event.change {
        Change::Partition { after, election, .. }
            if after.leader.is_none() || election.as_ref().is_some_and(|election| election.is_unclean()) =>
        {
            Tone::Bad
        }
        Change::Partition { before, after, .. } if before.leader != after.leader => Tone::Election,
        Change::Partition { before, after, .. } if before.isr.len() > after.isr.len() => Tone::Warning,
        Change::Partition { before, after, .. } if before.isr.len() < after.isr.len() => Tone::Good,
        Change::MorePartitions { offline: 1.., .. } => Tone::Bad,
        Change::ControllerActive { .. } | Change::MorePartitions { new_leaders: 1.., .. } => Tone::Election,
        Change::BrokerState { after: BrokerState::Active, .. } | Change::Repaired { .. } => Tone::Good,
        Change::BrokerState { .. } => Tone::Warning,
        Change::Truncated { .. } => Tone::Bad,
        Change::TransactionAborted { .. } if matches!(event.reason, Reason::UncleanElection { .. }) => Tone::Bad,
        Change::TransactionAborted { .. } => Tone::Warning,
        _ => Tone::Plain,
    }
}
