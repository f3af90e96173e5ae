//! What a coordinator is asked and what it answers, free of protocol versions.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use highwater_metadata::{Offset, Timestamp, TopicId};
use kafka_protocol::ResponseError;

pub type GroupId = Arc<str>;
pub type MemberId = Arc<str>;
pub type TopicName = Arc<str>;
pub type Outcome = Result<Answer, ResponseError>;

/// Pairs a request with its one reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(pub u64);

/// A request about one group.
#[derive(Clone, Debug)]
pub enum Request {
    /// Answered by [`Answer::Joined`] or [`Answer::MemberIdRequired`].
    Join(Join),
    /// Answered by [`Answer::Synced`].
    Sync(Sync),
    /// Answered by [`Answer::Done`].
    Heartbeat { member: Identity, generation: i32 },
    /// Answered by [`Answer::Each`].
    Leave(Vec<Identity>),
    /// Answered by [`Answer::Each`], with a result for each partition.
    Commit(Commit),
    /// Answered by [`Answer::Offsets`]. `None` asks for all; `stable` refuses an offset that is about to change.
    Fetch { topics: Option<BTreeMap<TopicName, BTreeSet<i32>>>, stable: bool },
    /// Answered by [`Answer::Each`], with a result for each partition.
    DeleteOffsets(Vec<(TopicName, Vec<i32>)>),
    /// Answered by [`Answer::Described`].
    Describe,
    /// Answered by [`Answer::Done`].
    Delete,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    Done,
    Joined(Joined),
    /// The member is to join again, with this id.
    MemberIdRequired(MemberId),
    Synced(Synced),
    /// A result for each item of the request, in its order.
    Each(Vec<Result<(), ResponseError>>),
    Offsets(Vec<(TopicName, Vec<(i32, Fetched)>)>),
    Described(Description),
}

/// A partition's committed offset, if it has one.
pub type Fetched = Result<Option<Committed>, ResponseError>;

/// Who a member claims to be.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Identity {
    /// Empty if it has not been given one.
    pub id: MemberId,
    /// A static member's `group.instance.id`.
    pub instance: Option<Arc<str>>,
}

/// What a member says about itself when it joins.
#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    pub client_id: Arc<str>,
    pub client_host: Arc<str>,
    pub session_timeout: Duration,
    pub rebalance_timeout: Duration,
    /// The assignors that it knows, favourite first, each with its subscription.
    pub protocols: Vec<(Arc<str>, Bytes)>,
}

#[derive(Clone, Debug)]
pub struct Join {
    pub member: Identity,
    pub profile: Profile,
    pub protocol_type: Arc<str>,
    /// Why the client is joining, in its own words.
    pub reason: Option<String>,
    /// Whether the client understands [`Answer::MemberIdRequired`].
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
    pub members: Vec<(Identity, Bytes)>,
    /// Tells a static leader that came back that the assignment stands.
    pub skip_assignment: bool,
}

#[derive(Clone, Debug)]
pub struct Sync {
    pub member: Identity,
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
    pub member: Identity,
    /// Negative for a consumer that uses the group only to keep offsets.
    pub generation: i32,
    /// Old clients may ask for their own retention.
    pub retention: Option<Duration>,
    pub topics: Vec<(TopicName, Vec<(i32, Position)>)>,
}

/// Where a consumer is in a partition.
#[derive(Clone, Debug, PartialEq)]
pub struct Position {
    pub offset: Offset,
    /// -1 if unknown.
    pub leader_epoch: i32,
    pub metadata: Arc<str>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Committed {
    pub position: Position,
    /// The topic that had the name at the time. The offset means nothing in a later one.
    pub topic_id: TopicId,
    pub time: Timestamp,
    pub expires: Option<Timestamp>,
}

/// A group's members and their assignments, as stored and as described.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Roster {
    /// Empty for a group that only keeps offsets.
    pub protocol_type: Arc<str>,
    pub generation: i32,
    pub protocol: Option<Arc<str>>,
    pub leader: Option<MemberId>,
    /// When the generation began.
    pub since: Timestamp,
    pub members: Vec<RosterEntry>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RosterEntry {
    pub identity: Identity,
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
    pub roster: Roster,
}

/// One line in a list of groups.
#[derive(Clone, Debug, PartialEq)]
pub struct Listing {
    pub group: GroupId,
    pub protocol_type: Arc<str>,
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
