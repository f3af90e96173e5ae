//! The requests and responses of the consumer protocol, and what is stored about a member.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use highwater_metadata::PartitionId;

use super::assignor::Assignor;
use crate::coordinator::ConnectionId;
use crate::group::state::{MemberId, MemberIdentity, TopicName};

/// With this epoch a member joins, or joins again.
pub const JOIN_EPOCH: i32 = 0;
pub const LEAVE_EPOCH: i32 = -1;
/// With this epoch a static member leaves, and keeps its partitions for its successor.
pub const STATIC_LEAVE_EPOCH: i32 = -2;

/// A ConsumerGroupHeartbeat. A field that is `None` is unchanged.
#[derive(Clone, Debug)]
pub struct ConsumerHeartbeat {
    /// An empty id asks the coordinator to choose one.
    pub member: MemberIdentity,
    pub epoch: i32,
    pub connection: ConnectionId,
    pub client: ClientIdentity,
    pub rack: Option<Arc<str>>,
    pub rebalance_timeout: Option<Duration>,
    /// These are sorted, and each is named once.
    pub topics: Option<Arc<[TopicName]>>,
    /// An empty pattern ends the subscription by pattern.
    pub pattern: Option<Arc<str>>,
    pub assignor: Option<Assignor>,
    /// The partitions that the member has now, sorted.
    pub owned: Option<Vec<PartitionId>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ConsumerHeartbeatAnswer {
    pub member: MemberId,
    pub epoch: i32,
    pub interval: Duration,
    /// The partitions that the member may have. This is `None` if the member knows them.
    pub assignment: Option<Vec<PartitionId>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClientIdentity {
    pub id: Arc<str>,
    /// The address, after a slash, as Kafka shows it.
    pub host: Arc<str>,
    /// A pattern matches only the topics that this principal may describe. It is stored only with a pattern.
    pub principal: Arc<str>,
}

/// What a member has said about itself.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ConsumerMetadata {
    pub instance: Option<Arc<str>>,
    pub rack: Option<Arc<str>>,
    pub client: ClientIdentity,
    pub topics: Arc<[TopicName]>,
    pub pattern: Option<Arc<str>>,
    pub rebalance_timeout: Duration,
    pub assignor: Option<Assignor>,
    /// This is set for a member that speaks the classic protocol.
    pub classic: Option<ClassicMetadata>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ClassicMetadata {
    pub session_timeout: Duration,
    pub protocols: Vec<(Arc<str>, Bytes)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ConsumerGroupDescription {
    pub state: &'static str,
    pub epoch: i32,
    pub target_epoch: i32,
    pub assignor: Assignor,
    pub members: Vec<ConsumerDescription>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ConsumerDescription {
    pub id: MemberId,
    pub epoch: i32,
    pub metadata: ConsumerMetadata,
    pub assigned: Vec<PartitionId>,
    pub target: Arc<[PartitionId]>,
}

impl ClientIdentity {
    pub fn address(&self) -> Option<IpAddr> {
        self.host.trim_start_matches('/').parse().ok()
    }
}

impl ConsumerMetadata {
    /// Returns whether both ask the same of the assignor.
    pub fn has_same_subscription(&self, other: &Self) -> bool {
        (&self.topics, &self.pattern, self.assignor) == (&other.topics, &other.pattern, other.assignor)
    }
}
