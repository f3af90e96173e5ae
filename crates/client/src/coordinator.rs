//! Finds the coordinator of a group or of a transactional id, sends requests to it, and fetches and commits offsets.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::{
    FindCoordinatorRequest, GroupId, OffsetCommitRequest, OffsetCommitResponse, OffsetFetchRequest,
    OffsetFetchResponse, TransactionalId,
};
use kafka_protocol::protocol::StrBytes;
use parking_lot::Mutex;
use tokio::time::sleep;
use uuid::Uuid;

use crate::cluster::{Cluster, SLOW_RESPONSE};
use crate::connection::{AnyRequest, Call, Connection, RawResponse, Target};
use crate::error::{Error, ErrorCode, check, check_explained};
use crate::metadata::{Broker, known};
use crate::partition::{TopicPartition, by_topic, topic_name};

/// The first version of OffsetFetch that can ask for stable offsets. Later ones change shape for batching.
const STABLE_OFFSET_FETCH: i16 = 7;
/// The first version of OffsetCommit that can carry a member epoch.
const COMMIT_WITH_MEMBER_EPOCH: i16 = 9;
/// The first version of OffsetCommit that names topics by id.
const COMMIT_BY_TOPIC_ID: i16 = 10;

/// A client for the coordinator of one group or transactional id, whichever broker that is. It displays as that.
///
/// As long as calls do not overlap, it never returns to a connection on which a request went unanswered.
pub(crate) struct Coordinator {
    cluster: Arc<Cluster>,
    kind: KeyType,
    key: StrBytes,
    /// A call takes the connection out, so a cancelled call drops it and leaves no request in the next call's way.
    idle: Mutex<Option<(Target, Connection)>>,
}

/// The discriminants are those of FindCoordinator.
#[derive(Clone, Copy)]
enum KeyType {
    Group = 0,
    Transaction = 1,
}

/// The group whose offsets a transaction commits, and who commits them.
///
/// Take it from [`Control::group_metadata`](crate::consumer::Control::group_metadata): the group then refuses the offsets
/// of a consumer that has lost its partitions. One that is made from a plain group id has no such check.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupMetadata {
    pub(crate) group: String,
    /// This is `None` for a subscribed consumer that is not a member now.
    pub(crate) membership: Option<Membership>,
}

/// The next offset to read, and the leader epoch of the record before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Position {
    pub offset: i64,
    pub epoch: Option<i32>,
}

/// Who makes a commit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Membership {
    pub member_id: String,
    pub generation: i32,
    pub instance_id: Option<String>,
    /// Whether `generation` is the member epoch of `group.protocol=consumer`.
    pub has_member_epoch: bool,
}

impl Membership {
    pub const NONE: Self =
        Self { member_id: String::new(), generation: -1, instance_id: None, has_member_epoch: false };
}

impl GroupMetadata {
    /// Returns the consumer's member id, unless it is not a member now.
    pub fn member_id(&self) -> Option<&str> {
        self.membership.as_ref().map(|membership| membership.member_id.as_str()).filter(|id| !id.is_empty())
    }

    /// Returns the generation, or the member epoch under `group.protocol=consumer`, unless it is not a member now.
    pub fn generation(&self) -> Option<i32> {
        self.membership.as_ref().map(|membership| membership.generation).filter(|&generation| generation >= 0)
    }
}

impl From<&str> for GroupMetadata {
    fn from(group: &str) -> Self {
        Self { group: group.to_owned(), membership: Some(Membership::NONE) }
    }
}

impl From<&Self> for GroupMetadata {
    fn from(metadata: &Self) -> Self {
        metadata.clone()
    }
}

impl Position {
    pub fn at(offset: i64) -> Self {
        Self { offset, epoch: None }
    }
}

impl Coordinator {
    pub fn new(cluster: Arc<Cluster>, group: &str) -> Self {
        Self { cluster, kind: KeyType::Group, key: group.to_owned().into(), idle: Mutex::default() }
    }

    pub fn of_transaction(cluster: Arc<Cluster>, transactional_id: &str) -> Self {
        Self { kind: KeyType::Transaction, ..Self::new(cluster, transactional_id) }
    }

    pub fn group(&self) -> GroupId {
        GroupId(self.key.clone())
    }

    pub fn transactional_id(&self) -> TransactionalId {
        TransactionalId(self.key.clone())
    }

    /// Sends a request in the highest of these versions that the coordinator speaks.
    pub async fn call_in<R: Call>(&self, request: &R, versions: RangeInclusive<i16>) -> Result<R::Response, Error> {
        self.call_raw(request, Some(versions), Duration::ZERO).await?.decode::<R>()
    }

    pub async fn call<R: Call>(&self, request: &R) -> Result<R::Response, Error> {
        self.call_waiting(request, Duration::ZERO).await
    }

    /// Sends a request that the coordinator may hold for `wait`. Gives up early if another broker takes over the group.
    pub async fn call_waiting<R: Call>(&self, request: &R, wait: Duration) -> Result<R::Response, Error> {
        self.call_raw(request, None, wait).await?.decode::<R>()
    }

    fn call_raw<'a>(
        &'a self,
        request: &'a dyn AnyRequest,
        versions: Option<RangeInclusive<i16>>,
        wait: Duration,
    ) -> BoxFuture<'a, Result<RawResponse, Error>> {
        Box::pin(async move {
            let idle = self.idle.lock().take().filter(|(_, connection)| connection.is_open());
            let (target, connection) = match idle {
                Some((target, connection)) => (target, Some(connection)),
                None => (self.find().await?.target(), None),
            };
            let exchange = async {
                let connection = match connection {
                    Some(connection) => connection,
                    None => self.cluster.connect(&target).await?,
                };
                let response = match versions {
                    Some(versions) => match connection.version_among(request.api_key(), versions) {
                        Ok(version) => Ok(connection.exchange(request, version, wait).await?),
                        // Nothing was sent, so the connection can serve a call in another version.
                        Err(error) => Err(error),
                    },
                    None => Ok(connection.call_raw(request, wait).await?),
                };
                *self.idle.lock() = Some((target.clone(), connection));
                response
            };
            tokio::select! {
                result = exchange => result,
                () = self.moves_from(&target) => Err(Error::refused(ErrorCode::NOT_COORDINATOR, self)),
            }
        })
    }

    /// Turns a response's error code into a result, and looks for the coordinator again if the code calls for that.
    pub fn check(&self, code: i16) -> Result<(), Error> {
        self.check_about(code, self)
    }

    /// Like [`Self::check`], with the broker's own message.
    pub fn check_explained(&self, code: i16, message: &Option<StrBytes>) -> Result<(), Error> {
        self.check(code).or_else(|_| check_explained(code, message, self))
    }

    pub fn find(&self) -> BoxFuture<'_, Result<Broker, Error>> {
        Box::pin(async move {
            let request = &FindCoordinatorRequest::default().with_key(self.key.clone()).with_key_type(self.kind as i8);
            let found = self.cluster.ask_any(|connection| async move { connection.call(request).await }).await?;
            check_explained(found.error_code, &found.error_message, self)?;
            Ok(Broker::new(found.node_id, &found.host, found.port, None))
        })
    }

    /// Returns the committed offsets of some partitions, or of all. One that has none is left out.
    ///
    /// With `stable`, an offset that an open transaction may replace is a retriable error.
    pub fn committed<'a>(
        &'a self,
        partitions: Option<&'a [TopicPartition]>,
        stable: bool,
    ) -> BoxFuture<'a, Result<BTreeMap<TopicPartition, Position>, Error>> {
        Box::pin(async move {
            let topics = partitions.map(|partitions| {
                by_topic(partitions.iter().map(|each| (each, each.partition)), |name, indexes| {
                    OffsetFetchRequestTopic::default().with_name(name).with_partition_indexes(indexes)
                })
            });
            let request = OffsetFetchRequest::default().with_group_id(self.group()).with_topics(topics);
            let response = if stable { self.fetch_stable(request).await? } else { self.call(&request).await? };
            self.read_committed(&response)
        })
    }

    /// Returns the offsets in a response to OffsetFetch.
    pub fn read_committed(&self, response: &OffsetFetchResponse) -> Result<BTreeMap<TopicPartition, Position>, Error> {
        self.check(response.error_code)?;
        let mut committed = BTreeMap::new();
        for topic in &response.topics {
            for entry in &topic.partitions {
                let partition = TopicPartition::new(topic.name.as_str(), entry.partition_index);
                self.check_about(entry.error_code, format_args!("{self}, {partition}"))?;
                if let Some(offset) = known(entry.committed_offset) {
                    committed.insert(partition, Position { offset, epoch: known(entry.committed_leader_epoch) });
                }
            }
        }
        Ok(committed)
    }

    /// Commits positions. Each comes with the id of the topic that it was reached in, or with nil if that is not known.
    ///
    /// Where the coordinator takes ids, a position in a deleted topic never becomes that of a new one with its name.
    pub fn commit<'a>(
        &'a self,
        member: &'a Membership,
        offsets: &'a BTreeMap<TopicPartition, (Position, Uuid)>,
    ) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(async move {
            let mut topics = BTreeMap::<_, Vec<_>>::new();
            for (partition, (position, topic_id)) in offsets {
                let entry = OffsetCommitRequestPartition::default()
                    .with_partition_index(partition.partition)
                    .with_committed_offset(position.offset)
                    .with_committed_leader_epoch(position.epoch.unwrap_or(-1));
                topics.entry((partition.topic(), *topic_id)).or_default().push(entry);
            }
            let topics = topics.into_iter().map(|((name, id), each)| {
                OffsetCommitRequestTopic::default().with_name(topic_name(name)).with_topic_id(id).with_partitions(each)
            });
            let request = OffsetCommitRequest::default()
                .with_group_id(self.group())
                .with_member_id(member.member_id.clone().into())
                .with_generation_id_or_member_epoch(member.generation)
                .with_group_instance_id(member.instance_id.clone().map(StrBytes::from))
                .with_topics(topics.collect());
            for topic in self.send_commit(&request, member).await?.topics {
                let asked = request.topics.iter().find(|it| !it.topic_id.is_nil() && it.topic_id == topic.topic_id);
                let name = asked.map_or(&topic.name, |asked| &asked.name).as_str();
                for entry in &topic.partitions {
                    // A deleted topic is the same error to the caller, however the request named it.
                    let code = match ErrorCode::from_wire(entry.error_code) {
                        Some(ErrorCode::UNKNOWN_TOPIC_ID) => ErrorCode::UNKNOWN_TOPIC_OR_PARTITION.number(),
                        _ => entry.error_code,
                    };
                    self.check_about(code, format_args!("{self}, {name}/{}", entry.partition_index))?;
                }
            }
            Ok(())
        })
    }

    async fn send_commit(
        &self,
        request: &OffsetCommitRequest,
        member: &Membership,
    ) -> Result<OffsetCommitResponse, Error> {
        if request.topics.iter().all(|topic| !topic.topic_id.is_nil()) {
            match self.call_in(request, COMMIT_BY_TOPIC_ID..=COMMIT_BY_TOPIC_ID).await {
                Err(Error::Unsupported { .. }) => {}
                result => return result,
            }
        }
        if member.has_member_epoch {
            self.call_in(request, COMMIT_WITH_MEMBER_EPOCH..=COMMIT_WITH_MEMBER_EPOCH).await
        } else {
            self.call(request).await
        }
    }

    async fn fetch_stable(&self, request: OffsetFetchRequest) -> Result<OffsetFetchResponse, Error> {
        let stable = request.clone().with_require_stable(true);
        match self.call_in(&stable, STABLE_OFFSET_FETCH..=STABLE_OFFSET_FETCH).await {
            Err(Error::Unsupported { .. }) => self.call(&request).await,
            result => result,
        }
    }

    /// Like [`Self::check`], for an error about one part of a request.
    pub fn check_about(&self, code: i16, subject: impl fmt::Display) -> Result<(), Error> {
        if let Some(ErrorCode::NOT_COORDINATOR | ErrorCode::COORDINATOR_NOT_AVAILABLE) = ErrorCode::from_wire(code) {
            self.idle.lock().take();
            self.cluster.rotate();
        }
        check(code, subject)
    }

    async fn moves_from(&self, target: &Target) {
        // A JoinGroup can be held for a whole rebalance, so the checks become less frequent.
        for round in 1.. {
            sleep(SLOW_RESPONSE * (1 + round / 20).min(10)).await;
            self.cluster.rotate();
            if self.find().await.is_ok_and(|found| found.target() != *target) {
                return;
            }
        }
    }
}

impl fmt::Display for Coordinator {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            KeyType::Group => write!(formatter, "group {}", self.key.as_str()),
            KeyType::Transaction => write!(formatter, "transactional id {}", self.key.as_str()),
        }
    }
}
