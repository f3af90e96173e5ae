//! The private API, through which Highwater's own tools ask a broker what Kafka's protocol cannot say.
//!
//! A [`Request`] and its [`Response`] travel as JSON. Within one [`VERSION`] they only ever gain fields with defaults.

mod events;
mod groups;
mod log;
mod moves;
mod overview;
mod partition;
mod source;
mod trace;
mod transactions;
mod voters;
pub mod what_if;

use serde::{Deserialize, Serialize};

pub use self::events::{EventPage, EventsQuery};
pub use self::groups::{
    GroupProtocol, GroupQuery, GroupReport, GroupStep, GroupWait, MemberReport, MemberStep, PartitionsByTopic,
};
pub use self::log::{
    BatchReport, BytesPrefix, CompactionReport, IndexReport, LogQuery, LogReport, LogWindow, RecordReport,
    RecordStanding, RetentionReport, SegmentCompaction, SegmentReport,
};
pub use self::moves::{AlterMoves, BrokerHoldings, MovesReport};
pub use self::overview::{
    Health, HealthCounts, LARGEST_PAGE, Overview, OverviewQuery, PartitionPage, PartitionSummary, PartitionsQuery,
    TopicSummary,
};
pub use self::partition::{
    EpochStart, FollowerReport, Leading, PartitionQuery, PartitionReport, ReplicaReport, Takeover,
};
pub use self::source::{BrokerSummary, Origin, Rights, Source};
pub use self::trace::{BatchTrace, ReaderReport, TraceQuery, TraceReport};
pub use self::transactions::{
    AbortedByElection, OldestTransaction, Owner, OwnerQuery, OwnerSearch, SpanKind, TransactionSpan,
};
pub use self::voters::{EntrySummary, HeartbeatReport, VoteChange, VoterReport, VoterRole};
use crate::NodeId;
use crate::display::{Excerpt, Text};

pub const VERSION: u32 = 1;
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
