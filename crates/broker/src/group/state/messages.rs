//! The requests and responses of the group state machine, independent of protocol versions.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use highwater_metadata::query::GroupReport;
use highwater_metadata::{Offset, Timestamp, TopicId};
use kafka_protocol::ResponseError;

use super::consumer::{ConsumerGroupDescription, ConsumerHeartbeat, ConsumerHeartbeatAnswer};
use crate::coordinator::ConnectionId;
pub use crate::coordinator::RequestId;
use crate::replica::transactions::{ProducerIdAndEpoch, Verification};

pub type GroupId = Arc<str>;
pub type MemberId = Arc<str>;
pub type TopicName = Arc<str>;
pub type GroupResult = Result<GroupResponse, ResponseError>;

/// Kafka's name for the state of a group that does not exist.
pub const DEAD: &str = "Dead";

/// A request about one group.
#[derive(Clone, Debug)]
pub enum GroupRequest {
    /// This is answered by [`GroupResponse::Joined`] or [`GroupResponse::MemberIdRequired`].
    Join(Join),
    /// This is answered by [`GroupResponse::Synced`].
    Sync(Sync),
    /// This is answered by [`GroupResponse::Done`].
    Heartbeat { member: MemberIdentity, generation: i32 },
    /// This is answered by [`GroupResponse::Each`].
    Leave(Vec<Leaver>),
    /// This is answered by [`GroupResponse::ConsumerHeartbeat`], [`GroupResponse::CannotUpgrade`] or
    /// [`GroupResponse::AbandonedConnection`].
    ConsumerHeartbeat(Box<ConsumerHeartbeat>),
    /// This is answered by [`GroupResponse::Each`], with a result for each partition.
    Commit(Commit),
    /// This is answered by [`GroupResponse::Offsets`]. `None` asks for all; `stable` refuses an offset that is about to
    /// change. A consumer group checks the `member` and its epoch.
    Fetch { topics: Option<BTreeMap<TopicName, BTreeSet<i32>>>, stable: bool, member: Option<(MemberId, i32)> },
    /// This is answered by [`GroupResponse::Each`], with a result for each partition.
    DeleteOffsets(Vec<(TopicName, Vec<i32>)>),
    /// This is answered by [`GroupResponse::Described`] or [`GroupResponse::ConsumerGroupDescribed`].
    Describe,
    /// This is answered by [`GroupResponse::Explained`].
    Explain,
    /// This is answered by [`GroupResponse::Done`].
    Delete,
}

#[derive(Clone, Debug, PartialEq)]
pub enum GroupResponse {
    Done,
    Joined(Joined),
    /// The member is to join again, with this id.
    MemberIdRequired(MemberId),
    Synced(Synced),
    /// A result for each item of the request, in its order.
    Each(Vec<Result<(), ResponseError>>),
    Offsets(Vec<(TopicName, Vec<(i32, Fetched)>)>),
    Described(Description),
    Explained(Box<GroupReport>),
    ConsumerGroupDescribed(ConsumerGroupDescription),
    ConsumerHeartbeat(ConsumerHeartbeatAnswer),
    /// The classic group cannot take a member of the consumer protocol, for this reason.
    CannotUpgrade(&'static str),
    /// A transactional commit or a heartbeat came on a connection that its client has abandoned, and had no effect.
    AbandonedConnection,
}

/// A partition's committed offset, if it has one.
pub type Fetched = Result<Option<CommittedOffset>, ResponseError>;

/// Who a member claims to be.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MemberIdentity {
    /// This is empty if the member has not been given an id yet.
    pub id: MemberId,
    /// A static member's `group.instance.id`.
    pub instance: Option<Arc<str>>,
}

#[derive(Clone, Debug)]
pub struct Leaver {
    pub member: MemberIdentity,
    /// Whether the client says that it leaves because its application did not poll in time.
    pub poll_timed_out: bool,
}

/// What a member says about itself when it joins.
#[derive(Clone, Debug, PartialEq)]
pub struct MemberConfig {
    pub client_id: Arc<str>,
    pub client_host: Arc<str>,
    pub session_timeout: Duration,
    pub rebalance_timeout: Duration,
    /// The assignors that the member supports, in order of preference, each with its subscription.
    pub protocols: Vec<(Arc<str>, Bytes)>,
}

#[derive(Clone, Debug)]
pub struct Join {
    pub member: MemberIdentity,
    pub config: MemberConfig,
    pub protocol_type: Arc<str>,
    /// Why the client is joining, in its own words.
    pub reason: Option<String>,
    /// Whether the client understands [`GroupResponse::MemberIdRequired`].
    pub takes_id_first: bool,
    /// Whether the client understands [`Joined::skip_assignment`].
    pub can_skip_assignment: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Joined {
    pub generation: i32,
    pub protocol_type: Arc<str>,
    pub protocol: Arc<str>,
    pub leader: MemberId,
    pub member: MemberId,
    /// Every member's subscription. Only the leader gets them.
    pub members: Vec<(MemberIdentity, Bytes)>,
    /// This tells a restarted static leader that the current assignment stands.
    pub skip_assignment: bool,
}

#[derive(Clone, Debug)]
pub struct Sync {
    pub member: MemberIdentity,
    pub generation: i32,
    pub protocol_type: Option<Arc<str>>,
    pub protocol: Option<Arc<str>>,
    pub assignments: BTreeMap<MemberId, Bytes>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Synced {
    pub protocol_type: Arc<str>,
    pub protocol: Arc<str>,
    pub assignment: Bytes,
}

#[derive(Clone, Debug)]
pub struct Commit {
    pub member: MemberIdentity,
    /// The generation or the member epoch. It is negative for a consumer that uses the group only to keep offsets.
    pub generation: i32,
    /// Whether the client understands STALE_MEMBER_EPOCH.
    pub knows_member_epochs: bool,
    /// Old clients may ask for their own retention.
    pub retention: Option<Duration>,
    pub topics: Vec<(TopicName, Vec<(i32, OffsetAndMetadata)>)>,
    /// If the client gave ids, these are all of them. A topic that has another id by now is not the one that it means.
    pub topic_ids: Option<BTreeSet<TopicId>>,
    pub transaction: Option<CommitTransaction>,
}

/// The transaction that a commit is part of. Its offsets take effect when the transaction commits.
#[derive(Clone, Copy, Debug)]
pub struct CommitTransaction {
    pub producer: ProducerIdAndEpoch,
    pub connection: ConnectionId,
    /// This is `None` if the transaction was already open in the partition.
    pub verification: Option<Verification>,
}

/// Where a consumer is in a partition.
#[derive(Clone, Debug, PartialEq)]
pub struct OffsetAndMetadata {
    pub offset: Offset,
    /// This is -1 if the epoch is unknown.
    pub leader_epoch: i32,
    pub metadata: Arc<str>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct CommittedOffset {
    pub position: OffsetAndMetadata,
    /// The id of the topic at the time of the commit. The offset does not apply to a later topic of the same name.
    pub topic_id: TopicId,
    pub time: Timestamp,
    pub expires: Option<Timestamp>,
}

/// A group's members and their assignments, as stored and as described.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GroupMetadataValue {
    /// This is empty for a group that only keeps offsets.
    pub protocol_type: Arc<str>,
    pub generation: i32,
    pub protocol: Option<Arc<str>>,
    pub leader: Option<MemberId>,
    /// When the generation began.
    pub since: Timestamp,
    pub members: Vec<MemberMetadata>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct MemberMetadata {
    pub identity: MemberIdentity,
    pub client_id: Arc<str>,
    pub client_host: Arc<str>,
    pub session_timeout: Duration,
    pub rebalance_timeout: Duration,
    pub subscription: Bytes,
    pub assignment: Bytes,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Description {
    /// Kafka's name for the group's state.
    pub state: &'static str,
    /// Only a stable group shows its protocol, subscriptions and assignments.
    pub group_metadata: GroupMetadataValue,
}

impl Description {
    /// Returns whether the group does not exist.
    pub fn is_dead(&self) -> bool {
        self.state == DEAD
    }
}

/// One line in a list of groups.
#[derive(Clone, Debug, PartialEq)]
pub struct Listing {
    pub group: GroupId,
    pub protocol_type: Arc<str>,
    /// This is `classic` or `consumer`.
    pub group_type: &'static str,
    pub state: &'static str,
}

/// How far a group has read one partition.
#[derive(Clone, Debug, PartialEq)]
pub struct GroupOffset {
    pub group: GroupId,
    pub topic: TopicName,
    pub partition: i32,
    pub offset: Offset,
}

/// A number of subscriptions, each being one group's offsets in one topic.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SubscriptionCount {
    pub with_members: usize,
    pub without_members: usize,
}

/// The offsets of some subscriptions, each of them whole, and how many others there are.
#[derive(Debug, Default)]
pub struct OffsetSample {
    pub offsets: Vec<GroupOffset>,
    pub left_out: SubscriptionCount,
}
