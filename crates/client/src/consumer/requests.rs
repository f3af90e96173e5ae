//! The consumer's requests to a replica: Fetch and OffsetForLeaderEpoch.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic, ForgottenTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::offset_for_leader_epoch_request::{OffsetForLeaderPartition, OffsetForLeaderTopic};
use kafka_protocol::messages::{BrokerId, FetchRequest, OffsetForLeaderEpochRequest};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use uuid::Uuid;

use super::completed_fetch::CompletedFetch;
use super::config::ConsumerConfig;
use super::cursor::CursorVersion;
use super::error::ConsumeError;
use super::fetch_session::{FINAL_EPOCH, FetchSession, SessionRequest, Shape, Wanted};
use crate::config::wire_milliseconds;
use crate::connection::{Connection, LAST_FETCH_BY_NAME};
use crate::coordinator::Position;
use crate::error::{Error, ErrorCode, check};
use crate::metadata::{Broker, Leader, LeaderHints, known};
use crate::offsets::IsolationLevel;
use crate::partition::{TopicPartition, by_topic, topic_name};

/// One partition of a request, as it stood when the request was planned.
pub(super) struct PartitionRequest {
    pub partition: TopicPartition,
    pub version: CursorVersion,
    pub topic_id: Uuid,
    pub leader: Option<Leader>,
    pub position: Position,
    /// Whether the leader must serve it, and not name a follower.
    pub is_leader_only: bool,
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
    /// The leader has named this broker as the replica to read from.
    ReadFrom(i32),
    Failed(ConsumeError),
}

impl PartitionRequest {
    pub fn leader_epoch(&self) -> i32 {
        self.leader.map_or(-1, |leader| leader.epoch)
    }

    fn wanted(&self) -> (&TopicPartition, Wanted) {
        let leader_epoch = self.leader_epoch();
        (&self.partition, Wanted { topic_id: self.topic_id, leader_epoch, offset: self.position.offset })
    }
}

impl From<Result<Answer, Error>> for Answer {
    fn from(result: Result<Answer, Error>) -> Self {
        result.unwrap_or_else(|error| Self::Failed(error.into()))
    }
}

/// Sends a Fetch request, in `session` if there is one. The results are in the order of the requested partitions.
pub(super) async fn fetch(
    connection: &Connection,
    session: Option<&Mutex<FetchSession>>,
    config: &ConsumerConfig,
    questions: &[PartitionRequest],
    wait: Duration,
    hints: &mut LeaderHints,
) -> Result<Vec<Answer>, Error> {
    let mut version = connection.version::<FetchRequest>()?;
    if questions.iter().any(|question| question.topic_id.is_nil()) {
        version = version.min(LAST_FETCH_BY_NAME);
    }
    let rack = config.rack.as_ref().filter(|_| !questions.iter().any(|question| question.is_leader_only));
    let shape = Shape { version, has_rack: rack.is_some() };
    let response = loop {
        let planned = match session {
            Some(session) => session.lock().next_request(shape, questions.iter().map(PartitionRequest::wanted)),
            None => SessionRequest::without_session(questions.len()),
        };
        // A session can be closed only once its id is known, so the broker should not hold this answer back.
        let wait = if planned.expects_new_id { Duration::ZERO } else { wait };
        let request = fetch_request(config, questions, &planned, wait);
        let request = request.with_rack_id(rack.cloned().unwrap_or_default().into());
        let response = connection.call_waiting(&request, version, wait).await?;
        match ErrorCode::from_wire(response.error_code) {
            None => break response,
            Some(code) if session.is_some_and(|session| session.lock().handle_error(code)) => {
                tracing::debug!(address = connection.address(), %code, "opening a new fetch session");
            }
            Some(code) => return Err(Error::refused(code, connection.address())),
        }
    };
    let mut session = session.map(Mutex::lock);
    if let Some(session) = &mut session {
        session.handle_response(response.session_id);
    }
    let endpoints = response.node_endpoints.iter();
    hints.brokers.extend(endpoints.map(|node| Broker::new(node.node_id, &node.host, node.port, node.rack.as_deref())));

    // A response has the name or the id, and leaves the other empty.
    let mut results = FxHashMap::default();
    for topic in &response.responses {
        let key = |index| (topic.topic.as_str(), topic.topic_id, index);
        results.extend(topic.partitions.iter().map(|each| (key(each.partition_index), each)));
    }
    let answer = |question: &PartitionRequest| {
        let partition = &question.partition;
        let key = match version {
            ..=LAST_FETCH_BY_NAME => (partition.topic(), Uuid::nil(), partition.partition),
            _ => ("", question.topic_id, partition.partition),
        };
        let Some(result) = results.get(&key) else {
            let end = session.as_ref().map_or(-1, |session| session.last_end(partition));
            return Answer::Records { chunk: None, end };
        };
        if let Some(id) = known(result.current_leader.leader_id.0) {
            hints.leaders.push((partition.clone(), Leader { id, epoch: result.current_leader.leader_epoch }));
        }
        if let Some(session) = &mut session {
            session.handle_listed(partition, readable_end(config, result));
        }
        read_partition(config, question, result)
    };
    Ok(questions.iter().map(answer).collect())
}

/// Closes a fetch session. It need not have been used on this connection.
pub(super) async fn close_session(connection: &Connection, id: i32) -> Result<(), Error> {
    connection.call(&FetchRequest::default().with_session_id(id).with_session_epoch(FINAL_EPOCH)).await.map(drop)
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

fn readable_end(config: &ConsumerConfig, result: &PartitionData) -> i64 {
    match config.isolation {
        IsolationLevel::ReadUncommitted => result.high_watermark,
        IsolationLevel::ReadCommitted => result.last_stable_offset,
    }
}

fn read_partition(config: &ConsumerConfig, question: &PartitionRequest, result: &PartitionData) -> Answer {
    let PartitionRequest { partition, position, leader, .. } = question;
    if let Err(error) = check(result.error_code, partition) {
        return Answer::Failed(error.into());
    }
    let aborted = match config.isolation {
        IsolationLevel::ReadUncommitted => &[],
        IsolationLevel::ReadCommitted => result.aborted_transactions.as_deref().unwrap_or_default(),
    };
    let no_records = Bytes::new();
    let records = result.records.as_ref().unwrap_or(&no_records);
    let follower = known(result.preferred_read_replica.0).filter(|id| leader.is_some_and(|leader| leader.id != *id));
    if let Some(follower) = follower.filter(|_| records.is_empty()) {
        return Answer::ReadFrom(follower);
    }
    match CompletedFetch::check(records, position.offset, config.check_crcs, aborted) {
        Ok(chunk) => Answer::Records { chunk: chunk.map(Box::new), end: readable_end(config, result) },
        Err(error) => {
            let partition = partition.clone();
            Answer::Failed(ConsumeError::Corrupt { partition, offset: position.offset, problem: error.to_string() })
        }
    }
}

fn fetch_request(
    config: &ConsumerConfig,
    questions: &[PartitionRequest],
    session: &SessionRequest,
    wait: Duration,
) -> FetchRequest {
    let named = || session.named.iter().map(|place| &questions[*place]);
    let ids: BTreeMap<_, _> = named().map(|question| (question.partition.topic(), question.topic_id)).collect();
    let entries = named().map(|question| {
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
    let mut forgotten = BTreeMap::<_, Vec<_>>::new();
    for (partition, topic_id) in &session.forgotten {
        forgotten.entry((partition.topic(), *topic_id)).or_default().push(partition.partition);
    }
    let forgotten = forgotten.into_iter().map(|((name, id), indexes)| {
        ForgottenTopic::default().with_topic(topic_name(name)).with_topic_id(id).with_partitions(indexes)
    });
    FetchRequest::default()
        .with_session_id(session.id)
        .with_session_epoch(session.epoch)
        .with_forgotten_topics_data(forgotten.collect())
        .with_max_wait_ms(wire_milliseconds(wait))
        .with_isolation_level(config.isolation as i8)
        .with_min_bytes(config.fetch_min_bytes as i32)
        .with_max_bytes(config.fetch_max_bytes as i32)
        .with_topics(topics)
}
