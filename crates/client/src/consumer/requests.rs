//! The consumer's requests to a leader: Fetch and OffsetForLeaderEpoch.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::offset_for_leader_epoch_request::{OffsetForLeaderPartition, OffsetForLeaderTopic};
use kafka_protocol::messages::{BrokerId, FetchRequest, OffsetForLeaderEpochRequest};
use rustc_hash::FxHashMap;
use uuid::Uuid;

use super::completed_fetch::CompletedFetch;
use super::config::ConsumerConfig;
use super::cursor::CursorVersion;
use super::error::ConsumeError;
use crate::config::wire_milliseconds;
use crate::connection::{Connection, LAST_FETCH_BY_NAME};
use crate::coordinator::Position;
use crate::error::{Error, check};
use crate::metadata::{Broker, Leader, LeaderHints, known};
use crate::offsets::IsolationLevel;
use crate::partition::{TopicPartition, by_topic};

/// One partition of a request, as it stood when the request was planned.
pub(super) struct PartitionRequest {
    pub partition: TopicPartition,
    pub version: CursorVersion,
    pub topic_id: Uuid,
    pub leader: Option<Leader>,
    pub position: Position,
}

pub(super) enum Answer {
    /// The starting position, or `None` if the group has committed nothing.
    Start(Option<Position>),
    /// The end of the epoch in the leader's log, or `None` if the leader does not know such a late epoch.
    EpochEnd(Option<Position>),
    /// The leader is too old to support OffsetForLeaderEpoch.
    Unverifiable,
    Records {
        chunk: Option<Box<CompletedFetch>>,
        /// The high watermark, or under `read_committed` the last stable offset.
        end: i64,
    },
    Failed(ConsumeError),
}

impl PartitionRequest {
    pub fn leader_epoch(&self) -> i32 {
        self.leader.map_or(-1, |leader| leader.epoch)
    }
}

impl From<Result<Answer, Error>> for Answer {
    fn from(result: Result<Answer, Error>) -> Self {
        result.unwrap_or_else(|error| Self::Failed(error.into()))
    }
}

/// Sends a Fetch request. The results are in the order of the requested partitions.
pub(super) async fn fetch(
    connection: &Connection,
    config: &ConsumerConfig,
    questions: &[PartitionRequest],
    wait: Duration,
    hints: &mut LeaderHints,
) -> Result<Vec<Answer>, Error> {
    let mut version = connection.version::<FetchRequest>()?;
    if questions.iter().any(|question| question.topic_id.is_nil()) {
        version = version.min(LAST_FETCH_BY_NAME);
    }
    let response = connection.call_waiting(&fetch_request(config, questions, wait), version, wait).await?;
    check(response.error_code, connection.address())?;
    let endpoints = response.node_endpoints.iter();
    hints.brokers.extend(endpoints.map(|node| Broker::new(node.node_id, &node.host, node.port, node.rack.as_deref())));

    // A response has the name or the id, and leaves the other empty.
    let mut results = FxHashMap::default();
    for topic in &response.responses {
        let key = |index| (topic.topic.as_str(), topic.topic_id, index);
        results.extend(topic.partitions.iter().map(|each| (key(each.partition_index), each)));
    }
    let answer = |question: &PartitionRequest| {
        let PartitionRequest { partition, position, .. } = question;
        let key = match version {
            ..=LAST_FETCH_BY_NAME => (partition.topic(), Uuid::nil(), partition.partition),
            _ => ("", question.topic_id, partition.partition),
        };
        let Some(result) = results.get(&key) else { return Answer::Records { chunk: None, end: -1 } };
        if let Some(id) = known(result.current_leader.leader_id.0) {
            hints.leaders.push((partition.clone(), Leader { id, epoch: result.current_leader.leader_epoch }));
        }
        if let Err(error) = check(result.error_code, partition) {
            return Answer::Failed(error.into());
        }
        let (end, aborted) = match config.isolation {
            IsolationLevel::ReadUncommitted => (result.high_watermark, &[][..]),
            IsolationLevel::ReadCommitted => {
                (result.last_stable_offset, result.aborted_transactions.as_deref().unwrap_or_default())
            }
        };
        match CompletedFetch::check(
            result.records.as_ref().unwrap_or(&Bytes::new()),
            position.offset,
            config.check_crcs,
            aborted,
        ) {
            Ok(chunk) => Answer::Records { chunk: chunk.map(Box::new), end },
            Err(error) => {
                let partition = partition.clone();
                let problem = error.to_string();
                Answer::Failed(ConsumeError::Corrupt { partition, offset: position.offset, problem })
            }
        }
    };
    Ok(questions.iter().map(answer).collect())
}

pub(super) async fn epoch_ends(connection: &Connection, questions: &[PartitionRequest]) -> Result<Vec<Answer>, Error> {
    if connection.version::<OffsetForLeaderEpochRequest>().is_err() {
        return Ok(questions.iter().map(|_| Answer::Unverifiable).collect());
    }
    let entries = questions.iter().map(|question| {
        let entry = OffsetForLeaderPartition::default()
            .with_partition(question.partition.partition)
            .with_current_leader_epoch(question.leader_epoch())
            .with_leader_epoch(question.position.epoch.unwrap_or(-1));
        (&question.partition, entry)
    });
    let topics = by_topic(entries, |name, each| OffsetForLeaderTopic::default().with_topic(name).with_partitions(each));
    let request = OffsetForLeaderEpochRequest::default().with_replica_id(BrokerId(-1)).with_topics(topics);
    let response = connection.call(&request).await?;
    let mut results = FxHashMap::default();
    for topic in &response.topics {
        results.extend(topic.partitions.iter().map(|each| ((topic.topic.as_str(), each.partition), each)));
    }
    let answer = |PartitionRequest { partition, .. }: &PartitionRequest| {
        let result =
            results.get(&(partition.topic(), partition.partition)).ok_or_else(|| Error::left_out(partition))?;
        check(result.error_code, partition)?;
        Ok(Answer::EpochEnd(
            known(result.end_offset).map(|offset| Position { offset, epoch: known(result.leader_epoch) }),
        ))
    };
    Ok(questions.iter().map(|question| answer(question).into()).collect())
}

fn fetch_request(config: &ConsumerConfig, questions: &[PartitionRequest], wait: Duration) -> FetchRequest {
    let ids: BTreeMap<_, _> =
        questions.iter().map(|question| (question.partition.topic(), question.topic_id)).collect();
    let entries = questions.iter().map(|question| {
        let entry = FetchPartition::default()
            .with_partition(question.partition.partition)
            .with_current_leader_epoch(question.leader_epoch())
            .with_fetch_offset(question.position.offset)
            .with_partition_max_bytes(config.partition_fetch_bytes as i32);
        (&question.partition, entry)
    });
    // A broker fills its response in the order of the request, so a fixed order would starve the last.
    let mut topics = by_topic(entries, |name, mut partitions| {
        fastrand::shuffle(&mut partitions);
        FetchTopic::default().with_topic_id(ids[name.as_str()]).with_topic(name).with_partitions(partitions)
    });
    fastrand::shuffle(&mut topics);
    FetchRequest::default()
        .with_max_wait_ms(wire_milliseconds(wait))
        .with_isolation_level(config.isolation as i8)
        .with_min_bytes(config.fetch_min_bytes as i32)
        .with_max_bytes(config.fetch_max_bytes as i32)
        .with_topics(topics)
}
