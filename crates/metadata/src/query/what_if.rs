//! The question of what a fault would do, and the forecast that answers it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{ConfigMap, MetadataImage, NodeId, TopicId};

/// A forecast lists at most this many partitions, and counts the rest.
pub const LONGEST_FORECAST: usize = 10_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WhatIfQuery {
    pub fault: NodeFault,
    pub targets: Vec<NodeTarget>,
    /// The other end of a [`NodeFault::Cut`].
    #[serde(default)]
    pub peer: Option<NodeTarget>,
    /// Only the partitions of this topic.
    #[serde(default)]
    pub topic: Option<String>,
    /// How many partitions to list.
    pub limit: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum NodeFault {
    Kill,
    Stop,
    Start,
    Restart,
    Pause,
    Resume,
    Isolate,
    Cut,
    PowerCut,
    Wipe,
    DiskFull,
    DiskError,
    DiskHang,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeTarget {
    Node(NodeId),
    Leader { topic: String, index: i32 },
    Follower { topic: String, index: i32 },
    Controller,
    GroupCoordinator(String),
    TransactionCoordinator(String),
    Rack(String),
    Brokers,
    Controllers,
    All,
}

/// The controller's function that makes a forecast. It takes time in proportion to the partitions. An error says why
/// the outcome cannot be told.
pub type Forecaster = fn(&Situation, &Hypothesis) -> Result<Forecast, String>;

/// The cluster as one broker knows it.
#[derive(Clone, Debug, Default)]
pub struct Situation {
    pub image: Arc<MetadataImage>,
    /// Each voter, and whether it is up.
    pub voters: BTreeMap<NodeId, bool>,
    pub active_controller: Option<NodeId>,
    /// The settings in the active controller's own configuration.
    pub controller_settings: ConfigMap,
    /// The brokers that do not answer, and are unfenced only because no controller is active.
    pub silent_brokers: BTreeSet<NodeId>,
    pub suspects: BTreeSet<NodeId>,
}

/// A query whose targets are resolved.
#[derive(Clone, Debug)]
pub struct Hypothesis {
    pub fault: NodeFault,
    pub nodes: BTreeSet<NodeId>,
    /// The links that it cuts, each in one of its two directions.
    pub cut_links: BTreeSet<(NodeId, NodeId)>,
    /// The topics to report on.
    pub topics: Vec<TopicId>,
    pub limit: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Forecast {
    pub fault: NodeFault,
    pub nodes: Vec<NodeId>,
    pub quorum: QuorumForecast,
    pub totals: ForecastTotals,
    /// The totals, as a sentence.
    pub summary: String,
    /// The partitions that it affects. The worst come first.
    pub partitions: Vec<PartitionForecast>,
    /// Whether it covers every topic of the cluster.
    pub covers_all_topics: bool,
    /// What the forecast assumes or leaves out.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QuorumForecast {
    /// Whether a controller is active now.
    pub before: bool,
    /// Whether one would be.
    pub after: bool,
    pub voters: Vec<NodeId>,
    /// The voters that would be up.
    pub up: Vec<NodeId>,
    pub text: String,
}

/// Each count includes the partitions of which it is only possibly true.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ForecastTotals {
    pub affected: usize,
    pub new_leader: usize,
    pub offline: usize,
    /// The offline partitions are not counted again.
    pub refusing_acks_all: usize,
    pub could_lose_records: usize,
    pub uncertain: usize,
}

/// Where there are several possible outcomes, `isr`, `acks_all` and `could_lose_records` are those of the worst.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PartitionForecast {
    pub topic: Arc<str>,
    pub partition: i32,
    pub leader_before: Option<NodeId>,
    /// Each leader that it may end up with. `None` means that it is offline.
    pub leaders: Vec<Option<NodeId>>,
    pub isr: Vec<NodeId>,
    pub min_isr: u16,
    /// The live replicas outside the ISR, which join it once they have caught up.
    pub catching_up: Vec<NodeId>,
    pub acks_all: Writability,
    /// If it is offline, the replicas that may have every committed record.
    pub waits_for: Vec<NodeId>,
    /// Whether it is offline until the nodes of a restart are back.
    pub interrupted: bool,
    pub could_lose_records: Option<LossRisk>,
    /// What the outcome depends on that the metadata does not show. This is empty if it is certain.
    pub depends_on: Vec<Unknown>,
    pub text: String,
}

/// What becomes of writes with `acks=all`, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Writability {
    Accepted,
    AfterCatchUp,
    /// They wait for a replica that cannot store them, and that nobody can replace.
    TimedOut,
    Refused,
}

/// How committed records could be lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LossRisk {
    /// Every complete replica loses what it has not flushed.
    Unflushed,
    UncleanElection,
    /// Every complete replica loses its disk.
    Wiped,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unknown {
    /// Which of several nodes is quickest.
    Order,
    /// What the replicas' logs hold.
    Logs,
    /// Whether a broker that is down has stopped cleanly.
    Shutdown,
    /// Whether a live replica joins the ISR before the fault.
    CatchUp,
    /// What becomes of a broker that is suspect now.
    Suspect,
}

impl Hypothesis {
    pub fn cuts(&self, one: NodeId, other: NodeId) -> bool {
        self.cut_links.contains(&(one, other)) || self.cut_links.contains(&(other, one))
    }
}
