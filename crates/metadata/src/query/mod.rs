//! The private API, through which Highwater's own tools ask a broker what Kafka's protocol cannot say.
//!
//! A [`Request`] and its [`Response`] travel as JSON. Within one [`VERSION`] they only ever gain fields with defaults.

mod groups;
mod log;
mod moves;
mod trace;
mod transactions;
mod voters;
pub mod what_if;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::groups::{
    GroupProtocol, GroupQuery, GroupReport, GroupStep, GroupWait, MemberReport, MemberStep, PartitionsByTopic,
};
pub use self::log::{
    BatchReport, BytesPrefix, CompactionReport, IndexReport, LogQuery, LogReport, LogWindow, RecordReport,
    RecordStanding, RetentionReport, SegmentCompaction, SegmentReport,
};
pub use self::moves::{AlterMoves, BrokerHoldings, MovesReport};
pub use self::trace::{BatchTrace, ReaderReport, TraceQuery, TraceReport};
pub use self::transactions::{
    AbortedByElection, OldestTransaction, Owner, OwnerQuery, OwnerSearch, SpanKind, TransactionSpan,
};
pub use self::voters::{EntrySummary, HeartbeatReport, VoteChange, VoterReport, VoterRole};
use crate::access::{Operation, Resource};
use crate::display::{Excerpt, Text};
use crate::{
    Address, BrokerRegistration, BrokerState, Cause, Change, Controller, Event, Fault, FeatureLevel, LeaderEpoch,
    LogEnd, MetadataImage, MetadataOffset, NodeId, Offset, PartitionId, PartitionRegistration, Subject, Suspicion,
    Timestamp, Topic, TopicId, summarize,
};

pub const VERSION: u32 = 1;
/// A page of topics or partitions has at most this many, whatever was asked for.
pub const LARGEST_PAGE: usize = 1000;
/// No query has more than one name in it.
const LARGEST_REQUEST: usize = 16 << 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub version: u32,
    pub query: Query,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Response {
    pub version: u32,
    pub result: Result<Answer, QueryError>,
}

/// A query. Each is safe to retry, and only [`Query::AlterMoves`] changes anything.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Query {
    Events(EventsQuery),
    Partition(PartitionQuery),
    Overview(OverviewQuery),
    Partitions(PartitionsQuery),
    WhatIf(what_if::WhatIfQuery),
    Log(LogQuery),
    Trace(TraceQuery),
    Rebalances(GroupQuery),
    Voters,
    Group(GroupQuery),
    Moves,
    AlterMoves(AlterMoves),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Events(EventPage),
    Partition(Box<PartitionReport>),
    Overview(Overview),
    Partitions(PartitionPage),
    WhatIf(Box<what_if::Forecast>),
    /// This is `None` if the broker has no replica of the partition.
    Log(Option<Box<LogReport>>),
    /// This is `None` if the broker does not lead the partition.
    Trace(Option<TraceReport>),
    /// This is `None` if the group is too large for its steps to be noted.
    Rebalances(Option<Vec<GroupStep>>),
    /// Each voter, with its report if it has answered.
    Voters(Vec<(NodeId, Option<VoterReport>)>),
    Group(Box<GroupReport>),
    Moves(MovesReport),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum QueryError {
    #[error("there is no topic called {}", Text(topic))]
    UnknownTopic { topic: String },
    #[error("topic {} has no partition {index}; its last is {}", Text(topic), partitions.saturating_sub(1))]
    UnknownPartition { topic: String, index: i32, partitions: usize },
    #[error("there is no group called {}", Text(group))]
    UnknownGroup { group: String },
    #[error("version {asked} of the query API was asked for, and the broker has {served}; use a matching highwater")]
    Version { asked: u32, served: u32 },
    #[error("the broker cannot read the query: {}", Text(problem))]
    Malformed { problem: String },
    /// A target of a what-if names no node, or the outcome cannot be told.
    #[error("{}", Text(problem))]
    Unforeseeable { problem: String },
    /// A query about a group also gets this from a broker that cannot serve the group now.
    #[error("the broker is starting or stopping")]
    NotReady,
    /// The caller is not authorized. This does not reveal whether the topic exists.
    #[error("{}", Text(problem))]
    Denied { problem: String },
    /// A query about moves was refused, with this error code of Kafka's.
    #[error("{}", Text(problem))]
    Refused { code: i16, problem: String },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct EventsQuery {
    /// The sequence number of the last event that the caller has.
    pub after: u64,
    /// Only the events of this topic and its partitions. It need not exist.
    pub topic: Option<String>,
    /// Only this many, from the newest back.
    pub newest: Option<usize>,
    /// How long the broker may wait for there to be any.
    pub wait_ms: u32,
    /// Events of a higher level are left out, since the caller could not read them. A request that names none is
    /// taken for one of the first level.
    #[serde(default)]
    pub feature_level: FeatureLevel,
    /// Whether the many partition events of one cause are replaced by a summary.
    pub summarize: bool,
}

impl Default for EventsQuery {
    fn default() -> Self {
        Self { after: 0, topic: None, newest: None, wait_ms: 0, feature_level: FeatureLevel::LATEST, summarize: false }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EventPage {
    pub cluster_id: Option<String>,
    /// Oldest first.
    pub events: Vec<Arc<Event>>,
    /// The latest sequence number that this broker knows. It is below `after` if the broker is behind.
    pub latest: u64,
    /// How many events after `after`, of whatever topic, the bounded history no longer has.
    pub dropped: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PartitionQuery {
    pub topic: String,
    pub index: i32,
    /// Whether to read the end of the replica's log for its [`TransactionSpan`]s and its gaps.
    #[serde(default)]
    pub with_spans: bool,
    /// Asks the broker's transaction coordinators who owns this producer's transaction in the partition.
    #[serde(default)]
    pub owner_of: Option<OwnerQuery>,
}

/// One partition, as one broker knows it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PartitionReport {
    pub origin: Origin,
    pub topic: Arc<str>,
    pub topic_id: TopicId,
    pub index: i32,
    pub state: Arc<PartitionRegistration>,
    /// The brokers of its replicas.
    pub brokers: Vec<BrokerSummary>,
    /// The answering broker's own replica, if it has one.
    pub replica: Option<ReplicaReport>,
    /// The transactions that the latest unclean election aborted, as far as the history still has them.
    #[serde(default)]
    pub aborted_by_election: Vec<AbortedByElection>,
    /// The answer to [`PartitionQuery::owner_of`].
    #[serde(default)]
    pub owner_search: Option<OwnerSearch>,
}

/// Who answered, when, and from which image.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub broker: NodeId,
    pub time: Timestamp,
    pub position: MetadataOffset,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ReplicaReport {
    pub log_start: Offset,
    pub log_end: LogEnd,
    pub high_watermark: Offset,
    pub flushed: Offset,
    pub size_bytes: u64,
    pub fault: Option<Fault>,
    /// Where the log's latest leader epochs begin, oldest first.
    pub epochs: Vec<EpochStart>,
    /// This is set if the replica acts as the leader.
    pub leading: Option<Leading>,
    /// The transactional records and the markers among the latest offsets, oldest first, if they were asked for.
    #[serde(default)]
    pub spans: Vec<TransactionSpan>,
    /// The ranges among the same offsets in which compaction has left no record.
    #[serde(default)]
    pub gaps: Vec<(Offset, Offset)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct EpochStart {
    pub epoch: LeaderEpoch,
    pub start: Offset,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Leading {
    pub epoch: LeaderEpoch,
    /// `replica.lag.time.max.ms`. A member of the ISR is evicted when it has been late for this long.
    pub lag_limit_ms: u64,
    pub followers: Vec<FollowerReport>,
    /// A broker from before transactions does not report this.
    #[serde(default)]
    pub last_stable_offset: Option<Offset>,
    #[serde(default)]
    pub oldest_transaction: Option<OldestTransaction>,
    /// An older broker does not report this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub takeover: Option<Takeover>,
}

/// When a replica began to lead in its epoch, by its broker's clock, and where its log ended then.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Takeover {
    pub time: Timestamp,
    pub log_end: Offset,
}

/// A follower as its leader sees it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FollowerReport {
    pub id: NodeId,
    pub subscribed: bool,
    /// The log end offset that the follower has acknowledged in this leader epoch.
    pub stored: Option<Offset>,
    /// The time for which the follower has kept the leader waiting.
    pub late_ms: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BrokerSummary {
    pub id: NodeId,
    pub state: BrokerState,
    pub cause: Cause,
    /// The broker's address on the listener that received the query. A fenced broker has one too, because it may be
    /// alive.
    pub address: Option<Address>,
    pub rack: Option<String>,
    /// Signs that it is alive but cannot serve. In the report of a partition, these are only those that concern it.
    #[serde(default)]
    pub suspicions: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct OverviewQuery {
    /// Only the topics whose name contains this are listed.
    pub containing: String,
    /// How many topics to list.
    pub limit: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Overview {
    pub origin: Origin,
    pub cluster_id: Option<String>,
    pub controller: Option<Arc<Controller>>,
    pub brokers: Vec<BrokerSummary>,
    pub latest_event: u64,
    /// The counts over all the topics that the caller may describe.
    pub tally: HealthCounts,
    /// How many topics match, listed or not.
    pub matching: usize,
    /// The topics with the worst health come first, and then they are sorted by name.
    pub topics: Vec<TopicSummary>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TopicSummary {
    pub name: Arc<str>,
    pub tally: HealthCounts,
}

/// Partition counts by [`Health`]. Each partition is counted under one state only.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HealthCounts {
    pub partitions: usize,
    pub under_replicated: usize,
    pub under_min_isr: usize,
    pub offline: usize,
}

/// How a partition is doing, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    /// Every replica is in sync, apart from those that a reassignment is still adding.
    Healthy,
    UnderReplicated,
    UnderMinIsr,
    Offline,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PartitionsQuery {
    pub topic: String,
    /// The first index to consider.
    pub from: i32,
    pub limit: usize,
    /// Whether to leave out the healthy ones.
    pub troubled: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PartitionPage {
    pub origin: Origin,
    pub tally: HealthCounts,
    pub partitions: Vec<PartitionSummary>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PartitionSummary {
    pub index: i32,
    pub health: Health,
    pub leader: Option<NodeId>,
    pub leader_epoch: LeaderEpoch,
    pub replicas: Vec<NodeId>,
    pub isr: Vec<NodeId>,
}

/// Answers queries from one image.
pub struct Source<'a> {
    pub image: &'a MetadataImage,
    pub broker: NodeId,
    pub time: Timestamp,
    /// The listener whose addresses to give, or `None` for each broker's inter-broker listener.
    pub listener: Option<&'a str>,
    pub rights: Rights<'a>,
    pub suspicions: &'a [Suspicion],
}

/// What the caller may do. Lists leave out whatever the caller may not describe.
pub type Rights<'a> = &'a (dyn Fn(Operation, Resource<'_>) -> bool + Sync);

impl Query {
    /// Parses a [`Request`]. The version is checked first, so that another version is not reported as a malformed
    /// query.
    pub fn from_json(json: &[u8]) -> Result<Self, QueryError> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        if json.len() > LARGEST_REQUEST {
            let problem = format!("it has {} bytes, and the most is {LARGEST_REQUEST}", json.len());
            return Err(QueryError::Malformed { problem });
        }
        let malformed =
            |error: serde_json::Error| QueryError::Malformed { problem: Excerpt(&error.to_string()).to_string() };
        match serde_json::from_slice::<Versioned>(json).map_err(malformed)?.version {
            VERSION => Ok(serde_json::from_slice::<Request>(json).map_err(malformed)?.query),
            asked => Err(QueryError::Version { asked, served: VERSION }),
        }
    }

    /// Returns the topic that the query names, if any.
    pub fn topic(&self) -> Option<&str> {
        match self {
            Self::Events(query) => query.topic.as_deref(),
            Self::WhatIf(query) => query.topic.as_deref(),
            Self::Log(LogQuery { topic, .. }) | Self::Trace(TraceQuery { topic, .. }) => Some(topic),
            Self::Rebalances(_) | Self::Voters => None,
            Self::Partition(PartitionQuery { topic, .. }) | Self::Partitions(PartitionsQuery { topic, .. }) => {
                Some(topic)
            }
            Self::Overview(_) | Self::Group(_) | Self::Moves | Self::AlterMoves(_) => None,
        }
    }

    pub fn into_json(self) -> Vec<u8> {
        serde_json::to_vec(&Request { version: VERSION, query: self }).expect("every map has string keys")
    }
}

impl EventsQuery {
    /// Returns whether to show an event. The caller must be able to learn the same through Kafka's API. For ACLs, users
    /// and nodes, that takes Describe on the cluster.
    pub fn matches(&self, event: &Event, rights: Rights<'_>) -> bool {
        let resource = match &event.subject {
            Subject::Cluster | Subject::Controller { .. } | Subject::Broker { .. } => Resource::Cluster,
            Subject::Topic { topic } | Subject::Partition { topic, .. } => Resource::Topic(topic),
            Subject::Group { group } => Resource::Group(group),
            Subject::Transaction { transactional_id } => Resource::TransactionalId(transactional_id),
        };
        let may_see_change = || match &event.change {
            Change::Setting { .. } | Change::Quota { .. } => rights(Operation::DescribeConfigs, resource),
            Change::TransactionAborted { transactional_id: Some(id), .. } => {
                rights(Operation::Describe, Resource::TransactionalId(id))
            }
            _ => true,
        };
        event.required_level() <= self.feature_level
            && (self.topic.is_none() || event.subject.topic() == self.topic.as_deref())
            && rights(Operation::Describe, resource)
            && may_see_change()
    }
}

impl Response {
    pub fn new(result: Result<Answer, QueryError>) -> Self {
        Self { version: VERSION, result }
    }

    pub fn from_json(json: &[u8]) -> Result<Self, serde_json::Error> {
        serde_json::from_slice(json)
    }

    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("every map has string keys")
    }
}

impl Health {
    pub fn of(partition: &PartitionRegistration) -> Self {
        let is_missing = |id: &NodeId| !partition.isr.contains(id) && partition.adding().all(|added| added != *id);
        if partition.leader.is_none() {
            Self::Offline
        } else if !partition.has_min_isr() {
            Self::UnderMinIsr
        } else if partition.replicas.iter().any(is_missing) {
            Self::UnderReplicated
        } else {
            Self::Healthy
        }
    }
}

impl HealthCounts {
    fn of<'a>(partitions: impl IntoIterator<Item = &'a Arc<PartitionRegistration>>) -> Self {
        let mut tally = Self::default();
        for partition in partitions {
            tally.partitions += 1;
            match Health::of(partition) {
                Health::Healthy => {}
                Health::UnderReplicated => tally.under_replicated += 1,
                Health::UnderMinIsr => tally.under_min_isr += 1,
                Health::Offline => tally.offline += 1,
            }
        }
        tally
    }
}

impl Source<'_> {
    pub fn events(&self, query: &EventsQuery) -> EventPage {
        let latest = self.image.history.latest();
        let mut events = self.image.history.since(query.after);
        let dropped = latest.saturating_sub(query.after).saturating_sub(events.len() as u64);
        events.retain(|event| query.matches(event, self.rights));
        let mut events: Vec<_> = events.into_iter().cloned().collect();
        if query.summarize {
            events = summarize(&events);
        }
        events.drain(..events.len().saturating_sub(query.newest.unwrap_or(usize::MAX)));
        EventPage { cluster_id: self.image.cluster_id.clone(), events, latest, dropped }
    }

    /// Adds the brokers and the operations to a report, and takes the topics that the caller may not describe out of its plan.
    pub fn moves(&self, mut report: MovesReport) -> MovesReport {
        let holdings = |broker: &Arc<BrokerRegistration>| {
            let BrokerSummary { id, state, address, rack, .. } = self.summary(broker);
            let is_drained = self.image.is_drained(id);
            BrokerHoldings { id, state, address, rack, is_drained, replicas: 0, leaders: 0, incoming: 0, outgoing: 0 }
        };
        report.brokers = self.image.brokers.values().map(holdings).collect();
        for (_, partition) in self.image.partitions() {
            for id in &partition.replicas {
                let Ok(place) = report.brokers.binary_search_by_key(id, |broker| broker.id) else { continue };
                let broker = &mut report.brokers[place];
                broker.replicas += 1;
                broker.leaders += usize::from(partition.leader == Some(*id));
                broker.incoming += usize::from(partition.adding().any(|added| added == *id));
                broker.outgoing += usize::from(!partition.target().contains(id));
            }
        }
        report.operations = self.image.moves.to_vec();
        report.plan.retain(|step| (self.rights)(Operation::Describe, Resource::Topic(&step.topic)));
        report
    }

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

    /// Returns the report, without the broker's own replica and coordinators.
    pub fn partition(&self, query: &PartitionQuery) -> Result<PartitionReport, QueryError> {
        let topic = self.topic(&query.topic)?;
        let index = query.index;
        let partitions = topic.partitions.len();
        let unknown = || QueryError::UnknownPartition { topic: query.topic.clone(), index, partitions };
        let state = topic.partition(index).ok_or_else(unknown)?.clone();
        let id = PartitionId { topic: topic.id, index };
        let concerns = |suspicion: &&Suspicion| {
            suspicion.partition.is_none_or(|partition| partition == id)
                && suspicion.peer.is_none_or(|peer| state.replicas.contains(&peer))
        };
        let summary = |broker: &Arc<BrokerRegistration>| BrokerSummary {
            suspicions: self.suspicions_of(broker.id).filter(concerns).map(|it| it.text.clone()).collect(),
            ..self.summary(broker)
        };
        let brokers = state.replicas.iter().filter_map(|id| self.image.brokers.get(id)).map(summary).collect();
        Ok(PartitionReport {
            origin: self.origin(),
            topic: topic.name.clone(),
            topic_id: topic.id,
            index,
            aborted_by_election: self.aborted_by_election(topic, index),
            state,
            brokers,
            replica: None,
            owner_search: None,
        })
    }

    pub fn overview(&self, query: &OverviewQuery) -> Overview {
        let visible: Vec<_> = self.image.topics.values().filter(|topic| self.shows(topic)).collect();
        let matching = visible.iter().copied().filter(|topic| topic.name.contains(&query.containing));
        let summary =
            |topic: &Arc<Topic>| TopicSummary { name: topic.name.clone(), tally: HealthCounts::of(&topic.partitions) };
        let mut topics: Vec<_> = matching.map(summary).collect();
        let rank = |HealthCounts { offline, under_min_isr, under_replicated, .. }| {
            [offline, under_min_isr, under_replicated].iter().position(|count| *count > 0).unwrap_or(usize::MAX)
        };
        topics.sort_unstable_by(|one, other| (rank(one.tally), &one.name).cmp(&(rank(other.tally), &other.name)));
        let matching = topics.len();
        topics.truncate(query.limit.min(LARGEST_PAGE));
        let with_suspicions = |broker: &Arc<BrokerRegistration>| BrokerSummary {
            suspicions: self.suspicions_of(broker.id).map(|suspicion| self.describe(suspicion)).collect(),
            ..self.summary(broker)
        };
        Overview {
            origin: self.origin(),
            cluster_id: self.image.cluster_id.clone(),
            controller: self.image.controller.clone(),
            brokers: self.image.brokers.values().map(with_suspicions).collect(),
            latest_event: self.image.history.latest(),
            tally: HealthCounts::of(visible.iter().flat_map(|topic| &topic.partitions)),
            matching,
            topics,
        }
    }

    pub fn partitions(&self, query: &PartitionsQuery) -> Result<PartitionPage, QueryError> {
        let topic = self.topic(&query.topic)?;
        let wanted = (0..).zip(&topic.partitions).filter(|(index, partition)| {
            *index >= query.from && !(query.troubled && Health::of(partition) == Health::Healthy)
        });
        let partitions = wanted.take(query.limit.min(LARGEST_PAGE)).map(|(index, partition)| PartitionSummary {
            index,
            health: Health::of(partition),
            leader: partition.leader,
            leader_epoch: partition.leader_epoch,
            replicas: partition.replicas.clone(),
            isr: partition.isr.clone(),
        });
        Ok(PartitionPage {
            origin: self.origin(),
            tally: HealthCounts::of(&topic.partitions),
            partitions: partitions.collect(),
        })
    }

    fn origin(&self) -> Origin {
        Origin { broker: self.broker, time: self.time, position: self.image.position }
    }

    fn topic(&self, name: &str) -> Result<&Arc<Topic>, QueryError> {
        let topic = self.image.topic_named(name).filter(|topic| self.shows(topic));
        topic.ok_or_else(|| QueryError::UnknownTopic { topic: name.to_owned() })
    }

    fn shows(&self, topic: &Topic) -> bool {
        (self.rights)(Operation::Describe, Resource::Topic(&topic.name))
    }

    fn summary(&self, broker: &BrokerRegistration) -> BrokerSummary {
        let profile = &broker.profile;
        BrokerSummary {
            id: broker.id,
            state: broker.state,
            cause: broker.cause.clone(),
            address: profile.listeners.get(self.listener.unwrap_or(&profile.inter_broker_listener)).cloned(),
            rack: profile.rack.clone(),
            suspicions: Vec::new(),
        }
    }

    fn suspicions_of(&self, broker: NodeId) -> impl Iterator<Item = &Suspicion> {
        self.suspicions.iter().filter(move |suspicion| suspicion.broker == broker)
    }

    /// Adds the partition's name to the evidence, if the caller may know it.
    fn describe(&self, suspicion: &Suspicion) -> String {
        let named = suspicion.partition.and_then(|id| Some((self.image.topics.get(&id.topic)?, id.index)));
        match named.filter(|(topic, _)| self.shows(topic)) {
            Some((topic, index)) => format!("{} ({}/{index})", suspicion.text, topic.name),
            None => suspicion.text.clone(),
        }
    }
}
