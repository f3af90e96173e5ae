//! Finds a group's coordinator, sends requests to it, and fetches and commits offsets.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::{FindCoordinatorRequest, GroupId, OffsetCommitRequest, OffsetFetchRequest};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::cluster::{Cluster, SLOW_RESPONSE};
use crate::connection::{AnyRequest, Call, Connection, RawResponse, Target};
use crate::error::{Error, ErrorCode, check, check_explained};
use crate::metadata::{Broker, known};
use crate::partition::{TopicPartition, by_topic};

/// A client for one group's coordinator, whichever broker that is. It displays as the group.
pub(crate) struct Coordinator {
    cluster: Arc<Cluster>,
    group: GroupId,
    /// A call takes the connection out, so a cancelled call drops it and leaves no request in the next call's way.
    idle: Mutex<Option<(Target, Connection)>>,
}

/// The next offset to read, and the leader epoch of the record before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Position {
    pub offset: i64,
    pub epoch: Option<i32>,
}

/// The member id and the generation of a commit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Membership {
    pub member_id: String,
    pub generation: i32,
}

impl Membership {
    pub const NONE: Self = Self { member_id: String::new(), generation: -1 };
}

impl Position {
    pub fn at(offset: i64) -> Self {
        Self { offset, epoch: None }
    }
}

impl Coordinator {
    pub fn new(cluster: Arc<Cluster>, group: &str) -> Self {
        Self { cluster, group: GroupId(group.to_owned().into()), idle: Mutex::default() }
    }

    pub fn group(&self) -> GroupId {
        self.group.clone()
    }

    pub async fn call<R: Call>(&self, request: &R) -> Result<R::Response, Error> {
        self.call_waiting(request, Duration::ZERO).await
    }

    /// Sends a request that the coordinator may hold for `wait`. Gives up early if another broker takes over the group.
    pub async fn call_waiting<R: Call>(&self, request: &R, wait: Duration) -> Result<R::Response, Error> {
        self.call_raw(request, wait).await?.decode::<R>()
    }

    fn call_raw<'a>(
        &'a self,
        request: &'a dyn AnyRequest,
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
                let response = connection.call_raw(request, wait).await?;
                *self.idle.lock() = Some((target.clone(), connection));
                Ok(response)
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

    pub fn find(&self) -> BoxFuture<'_, Result<Broker, Error>> {
        Box::pin(async move {
            let request = &FindCoordinatorRequest::default().with_key(self.group.0.clone());
            let found = self.cluster.ask_any(|connection| async move { connection.call(request).await }).await?;
            check_explained(found.error_code, &found.error_message, self)?;
            Ok(Broker::new(found.node_id, &found.host, found.port, None))
        })
    }

    /// Returns the committed offsets of some partitions, or of all. One that has none is left out.
    pub fn committed<'a>(
        &'a self,
        partitions: Option<&'a [TopicPartition]>,
    ) -> BoxFuture<'a, Result<BTreeMap<TopicPartition, Position>, Error>> {
        Box::pin(async move {
            let topics = partitions.map(|partitions| {
                by_topic(partitions.iter().map(|each| (each, each.partition)), |name, indexes| {
                    OffsetFetchRequestTopic::default().with_name(name).with_partition_indexes(indexes)
                })
            });
            let response =
                self.call(&OffsetFetchRequest::default().with_group_id(self.group()).with_topics(topics)).await?;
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
        })
    }

    pub fn commit<'a>(
        &'a self,
        member: &'a Membership,
        offsets: &'a BTreeMap<TopicPartition, Position>,
    ) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(async move {
            let entries = offsets.iter().map(|(partition, position)| {
                let entry = OffsetCommitRequestPartition::default()
                    .with_partition_index(partition.partition)
                    .with_committed_offset(position.offset)
                    .with_committed_leader_epoch(position.epoch.unwrap_or(-1));
                (partition, entry)
            });
            let request = OffsetCommitRequest::default()
                .with_group_id(self.group())
                .with_member_id(member.member_id.clone().into())
                .with_generation_id_or_member_epoch(member.generation)
                .with_topics(by_topic(entries, |name, each| {
                    OffsetCommitRequestTopic::default().with_name(name).with_partitions(each)
                }));
            for topic in self.call(&request).await?.topics {
                for entry in &topic.partitions {
                    let name = topic.name.as_str();
                    self.check_about(entry.error_code, format_args!("{self}, {name}/{}", entry.partition_index))?;
                }
            }
            Ok(())
        })
    }

    fn check_about(&self, code: i16, subject: impl fmt::Display) -> Result<(), Error> {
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
        write!(formatter, "group {}", self.group.as_str())
    }
}
