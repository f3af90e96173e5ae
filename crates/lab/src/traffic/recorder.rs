//! Decodes the exchanges that the relays report, and keeps what a verdict needs of them.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use highwater_client::TopicPartition;
use highwater_metadata::Timestamp;
use highwater_wire::batch::{Batch, BatchError, batches};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::messages::{
    ApiKey, ApiVersionsRequest, ConsumerGroupHeartbeatRequest, DeleteTopicsRequest, EndTxnRequest, FetchRequest,
    JoinGroupRequest, OffsetCommitRequest, OffsetFetchRequest, ProduceRequest, TopicName, TxnOffsetCommitRequest,
};
use parking_lot::Mutex;
use uuid::Uuid;

use super::advice::Library;
use super::consumers::{Commit, Fetched};
use super::observations::{
    Answer, Attempt, BatchId, Client, Connection, Entry, Fingerprint, MAX_DECOMPRESSED_BYTES, Observations, Request,
    TransactionEnd,
};
use crate::client_relay::{Exchange, ExchangeObserver, FetchPosition, Outcome};

/// A relay may notice this much later that a client has closed its connection.
const CLOSE_DELAY: Duration = Duration::from_millis(250);
const MAX_KEY_BYTES: usize = 40;
const MAX_OPEN_COMMITS: usize = 10_000;
/// A producer may need one of these answered before it can retry.
const PRODUCER_APIS: [ApiKey; 4] = [ApiKey::Produce, ApiKey::Metadata, ApiKey::ApiVersions, ApiKey::InitProducerId];

#[derive(Debug, Default)]
pub(crate) struct Recorder(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    observations: Observations,
    /// The offsets in open transactions, each with its producer's id and epoch.
    open_commits: VecDeque<((i64, i16), Commit)>,
    decompressed: Vec<u8>,
}

impl Recorder {
    /// Returns what has been observed so far. The copy shares the history's entries.
    pub fn observations(&self) -> Observations {
        self.0.lock().observations.clone()
    }
}

impl ExchangeObserver for Recorder {
    fn request_arrived(&self, exchange: &Exchange) {
        if !exchange.is_from_lab() {
            let mut state = self.0.lock();
            let connection = state.connection(exchange);
            let api = PRODUCER_APIS.into_iter().find(|&api| api as i16 == exchange.api_key);
            connection.unanswered.extend(api.map(|api| (api, exchange.arrived_at)));
        }
    }

    fn observe(&self, exchange: &Exchange) {
        let mut state = self.0.lock();
        if state.record(exchange).is_none() {
            state.observations.undecoded += 1;
            state.observations.consumers.is_incomplete |= exchange.api_key == ApiKey::Fetch as i16;
        }
    }

    fn connection_closed(&self, connection: u64) {
        self.0.lock().observations.close_connection(connection, Instant::now());
    }
}

impl State {
    /// Returns `None` if something that matters cannot be decoded.
    fn record(&mut self, exchange: &Exchange) -> Option<()> {
        let Ok(api) = ApiKey::try_from(exchange.api_key) else { return Some(()) };
        if api == ApiKey::DeleteTopics {
            return self.delete_topics(exchange);
        }
        if exchange.is_from_lab() {
            return Some(());
        }
        let connection = self.connection(exchange);
        connection.unanswered.pop_front_if(|(oldest, _)| *oldest == api);
        connection.is_broken = exchange.fault.is_some() && !is_answered(exchange);
        if let Some(versions) = exchange.decode_request::<ApiVersionsRequest>() {
            connection.client.library = match Library::recognize(&versions.client_software_name) {
                Library::Unknown => connection.client.library,
                library => library,
            };
        }
        let request = Request {
            client: Client { id: exchange.client_id.clone(), library: connection.client.library },
            connection: exchange.connection,
            broker: exchange.broker,
            sent: exchange.arrived_at,
            ended: exchange.ended_at,
            ended_timestamp: ended_timestamp(exchange),
            fault: exchange.fault.clone(),
        };
        match api {
            ApiKey::Produce => self.produce(exchange, &request)?,
            ApiKey::Fetch => self.fetch(exchange, &request)?,
            ApiKey::OffsetFetch => self.offset_fetch(exchange, &request)?,
            ApiKey::OffsetCommit => self.offset_commit(exchange, &request)?,
            ApiKey::TxnOffsetCommit => self.txn_offset_commit(exchange, &request)?,
            ApiKey::EndTxn => self.end_txn(exchange, request)?,
            ApiKey::JoinGroup => {
                let group = exchange.decode_request::<JoinGroupRequest>()?.group_id.as_str().into();
                self.observations.consumers.join(&request.client.id, &group, true);
            }
            ApiKey::ConsumerGroupHeartbeat => {
                let group = exchange.decode_request::<ConsumerGroupHeartbeatRequest>()?.group_id.as_str().into();
                self.observations.consumers.join(&request.client.id, &group, true);
            }
            _ => {}
        }
        Some(())
    }

    fn connection(&mut self, exchange: &Exchange) -> &mut Connection {
        let connection = self.observations.open_connections.entry(exchange.connection).or_insert_with(|| Connection {
            client: Client { id: exchange.client_id.clone(), library: Library::recognize(&exchange.client_id) },
            broker: exchange.broker,
            unanswered: VecDeque::new(),
            is_broken: false,
        });
        connection.client.id = exchange.client_id.clone();
        connection
    }

    fn produce(&mut self, exchange: &Exchange, request: &Request) -> Option<()> {
        let produce = exchange.decode_request::<ProduceRequest>()?;
        let response = exchange.decode_response::<ProduceRequest>().unwrap_or_default();
        let results = response.responses.iter().flat_map(|topic| {
            topic.partition_responses.iter().map(|result| ((&topic.name, topic.topic_id, result.index), result))
        });
        let results: HashMap<_, _> = results.collect();
        for topic in &produce.topic_data {
            let Some(name) = exchange.topic_name(&topic.name, topic.topic_id) else {
                self.observations.undecoded += 1;
                continue;
            };
            for data in &topic.partition_data {
                let result = results.get(&(&topic.name, topic.topic_id, data.index)).copied();
                let batch = Batch::parse(data.records.as_deref().unwrap_or_default()).ok();
                let Some((batch, answer)) = batch.zip(answer(exchange, result)) else {
                    self.observations.undecoded += 1;
                    continue;
                };
                let (records, first_key) = self.decode_records(batch).unwrap_or_else(|_| {
                    self.observations.undecoded += 1;
                    self.decompressed.clear();
                    Default::default()
                });
                self.observations.add(Entry::Attempt(Arc::new(Attempt {
                    request: request.clone(),
                    partition: TopicPartition::new(name.clone(), data.index),
                    acks: produce.acks,
                    batch: BatchId::of_decompressed(batch, &self.decompressed),
                    is_transactional: batch.is_transactional(),
                    records: records.into(),
                    first_key: first_key.filter(|_| answer != Answer::Acknowledged),
                    answer,
                    offset: result.filter(|it| it.error_code == 0 && it.base_offset >= 0).map(|it| it.base_offset),
                })));
            }
        }
        Some(())
    }

    /// Returns the fingerprints of a batch's records, and the start of the first one's key.
    fn decode_records(&mut self, batch: Batch<'_>) -> Result<(Vec<Fingerprint>, Option<Box<str>>), BatchError> {
        // The count is the client's claim, so the batch's size bounds what is reserved for it.
        let mut fingerprints = Vec::with_capacity((batch.record_count().max(0) as usize).min(batch.size()));
        let mut first_key = None;
        for record in batch.records_in(MAX_DECOMPRESSED_BYTES, &mut self.decompressed)? {
            let record = record?;
            if fingerprints.is_empty() {
                first_key = record.key.map(|key| String::from_utf8_lossy(&key[..key.len().min(MAX_KEY_BYTES)]).into());
            }
            fingerprints.push(Fingerprint::of(&record));
        }
        Ok((fingerprints, first_key))
    }

    fn fetch(&mut self, exchange: &Exchange, request: &Request) -> Option<()> {
        let fetch = exchange.decode_request::<FetchRequest>()?;
        let response =
            if is_answered(exchange) { exchange.decode_response::<FetchRequest>()? } else { Default::default() };
        let results = response.responses.iter().flat_map(|topic| {
            let key = (topic.topic.as_str(), topic.topic_id);
            topic.partitions.iter().map(move |result| ((key, result.partition_index), result))
        });
        let mut results: HashMap<_, _> = results.collect();
        let mut outcomes = Vec::new();
        for position in FetchPosition::named_in(&fetch) {
            outcomes
                .push((position, fetched(results.remove(&((position.topic, position.topic_id), position.partition)))));
        }
        // In a session, the response also has partitions that the request leaves out.
        for (((topic, topic_id), partition), result) in results {
            let fetched = fetched(Some(result));
            match exchange.fetch_session.as_ref().and_then(|session| session.offset(topic, topic_id, partition)) {
                Some(offset) => outcomes.push((FetchPosition { topic, topic_id, partition, offset }, fetched)),
                None => self.observations.consumers.is_incomplete |= matches!(fetched, Fetched::Until(_)),
            }
        }
        let consumers = &mut self.observations.consumers;
        for (FetchPosition { topic, topic_id, partition, offset }, fetched) in outcomes {
            match exchange.topic_name(topic, topic_id) {
                Some(name) => consumers.fetch(request, &TopicPartition::new(name, partition), offset, fetched),
                None => consumers.is_incomplete |= matches!(fetched, Fetched::Until(_)),
            }
        }
        Some(())
    }

    fn offset_fetch(&mut self, exchange: &Exchange, request: &Request) -> Option<()> {
        let asked = exchange.decode_request::<OffsetFetchRequest>()?;
        let response = exchange.decode_response::<OffsetFetchRequest>().unwrap_or_default();
        let mut read = |group: &str, topic: &str, index, offset: i64, error_code: i16| {
            if error_code == 0 {
                let (partition, offset) = (TopicPartition::new(topic, index), (offset >= 0).then_some(offset));
                self.observations.consumers.read_offset(request, &group.into(), &partition, offset);
            }
        };
        // From version 8 on, a request can name several groups, and has other fields for them.
        for topic in response.topics.iter().filter(|_| response.error_code == 0) {
            for it in &topic.partitions {
                read(&asked.group_id, &topic.name, it.partition_index, it.committed_offset, it.error_code);
            }
        }
        for group in response.groups.iter().filter(|group| group.error_code == 0) {
            for topic in &group.topics {
                let name = exchange.topic_name(&topic.name, topic.topic_id)?;
                for it in &topic.partitions {
                    read(&group.group_id, &name, it.partition_index, it.committed_offset, it.error_code);
                }
            }
        }
        Some(())
    }

    fn offset_commit(&mut self, exchange: &Exchange, request: &Request) -> Option<()> {
        let mut commit = exchange.decode_request::<OffsetCommitRequest>()?;
        let mut response = exchange.decode_response::<OffsetCommitRequest>().unwrap_or_default();
        let asked = commit.topics.iter_mut().map(|topic| (&mut topic.name, topic.topic_id));
        for (name, id) in asked.chain(response.topics.iter_mut().map(|topic| (&mut topic.name, topic.topic_id))) {
            *name = TopicName(exchange.topic_name(name, id)?.to_string().into());
        }
        let group: Arc<str> = commit.group_id.as_str().into();
        let is_member = commit.generation_id_or_member_epoch >= 0;
        self.observations.consumers.join(&request.client.id, &group, is_member);
        let offsets = commit.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|it| ((topic.name.as_str(), it.partition_index), it.committed_offset))
        });
        let errors = response.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|it| ((topic.name.as_str(), it.partition_index), it.error_code))
        });
        for (partition, offset) in accepted(offsets.collect(), errors.collect()) {
            let (request, group) = (request.clone(), group.clone());
            self.commit(Commit { request, group, partition, offset, is_from_consumer: is_member });
        }
        Some(())
    }

    fn txn_offset_commit(&mut self, exchange: &Exchange, request: &Request) -> Option<()> {
        let commit = exchange.decode_request::<TxnOffsetCommitRequest>()?;
        let response = exchange.decode_response::<TxnOffsetCommitRequest>().unwrap_or_default();
        let offsets = commit.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|it| ((topic.name.as_str(), it.partition_index), it.committed_offset))
        });
        let errors = response.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|it| ((topic.name.as_str(), it.partition_index), it.error_code))
        });
        let producer = (commit.producer_id.0, commit.producer_epoch);
        let group: Arc<str> = commit.group_id.as_str().into();
        for (partition, offset) in accepted(offsets.collect(), errors.collect()) {
            // Transactions that timed out leave theirs behind, so the oldest can go.
            if self.open_commits.len() == MAX_OPEN_COMMITS {
                self.open_commits.pop_front();
            }
            let (request, group) = (request.clone(), group.clone());
            self.open_commits
                .push_back((producer, Commit { request, group, partition, offset, is_from_consumer: true }));
        }
        Some(())
    }

    fn end_txn(&mut self, exchange: &Exchange, request: Request) -> Option<()> {
        let end = exchange.decode_request::<EndTxnRequest>()?;
        let producer = (end.producer_id.0, end.producer_epoch);
        let succeeded = exchange.decode_response::<EndTxnRequest>().is_some_and(|response| response.error_code == 0);
        if succeeded {
            let (ended, open) = self.open_commits.drain(..).partition(|(owner, _)| *owner == producer);
            self.open_commits = open;
            ended.into_iter().filter(|_| end.committed).for_each(|(_, commit)| self.commit(commit));
        }
        let is_acknowledged = succeeded && is_answered(exchange);
        let end = TransactionEnd { request, producer, commits: end.committed, succeeded, is_acknowledged };
        self.observations.add(Entry::TransactionEnd(Arc::new(end)));
        Some(())
    }

    fn commit(&mut self, commit: Commit) {
        let Observations { consumers, open_connections, .. } = &mut self.observations;
        consumers.commit(commit, |connection| open_connections.contains_key(&connection));
    }

    /// Notes the topics that are deleted or may be, since a new topic of the same name has other records.
    fn delete_topics(&mut self, exchange: &Exchange) -> Option<()> {
        let topic_name = |name: Option<TopicName>, id| match name {
            Some(name) => Some(name.as_str().into()),
            None => exchange.topic_name("", id),
        };
        let names: Vec<Arc<str>> = match exchange.decode_response::<DeleteTopicsRequest>() {
            _ if exchange.outcome == Outcome::Injected => Vec::new(),
            Some(response) => {
                let may_be_deleted = [0, ResponseError::RequestTimedOut.code()];
                let deleted = response.responses.into_iter().filter(|topic| may_be_deleted.contains(&topic.error_code));
                deleted.filter_map(|topic| topic_name(topic.name, topic.topic_id)).collect()
            }
            None => {
                let request = exchange.decode_request::<DeleteTopicsRequest>()?;
                let named = request.topic_names.into_iter().map(|name| (Some(name), Uuid::nil()));
                let topics = named.chain(request.topics.into_iter().map(|topic| (topic.name, topic.topic_id)));
                topics.filter_map(|(name, id)| topic_name(name, id)).collect()
            }
        };
        names.into_iter().for_each(|name| self.observations.add(Entry::TopicDeleted(name, exchange.arrived_at)));
        Some(())
    }
}

fn fetched(result: Option<&PartitionData>) -> Fetched {
    match result {
        Some(result) if result.error_code == ResponseError::OffsetOutOfRange.code() => Fetched::OutOfRange,
        Some(result) => {
            let last = batches(result.records.as_deref().unwrap_or_default()).flatten().last();
            last.map_or(Fetched::Nothing, |batch| Fetched::Until(batch.next_offset()))
        }
        None => Fetched::Nothing,
    }
}

/// Returns the time from which the client may have known how a request ended, as a record's timestamp would have it.
fn ended_timestamp(exchange: &Exchange) -> u32 {
    let ended_at = match exchange.outcome {
        Outcome::ClientClosed => exchange.arrived_at.max(exchange.ended_at - CLOSE_DELAY),
        _ => exchange.ended_at,
    };
    Timestamp::from(SystemTime::now() - ended_at.elapsed()).0 as u32
}

fn is_answered(exchange: &Exchange) -> bool {
    matches!(exchange.outcome, Outcome::Answered | Outcome::Injected)
}

/// Returns what the client learned about one partition of a write, or `None` if its answer leaves that out.
fn answer(exchange: &Exchange, result: Option<&PartitionProduceResponse>) -> Option<Answer> {
    Some(match exchange.outcome {
        Outcome::NoAnswerExpected => Answer::NotExpected,
        Outcome::ClientClosed | Outcome::BrokerClosed | Outcome::FaultClosed => Answer::Missing,
        Outcome::Answered | Outcome::Injected => match ResponseError::try_from_code(result?.error_code) {
            // Clients take this error for a success.
            None | Some(ResponseError::DuplicateSequenceNumber) => Answer::Acknowledged,
            Some(error) if exchange.outcome == Outcome::Injected => Answer::Injected(error),
            Some(error) => Answer::Error(error),
        },
    })
}

/// Returns the offsets of a commit that the coordinator accepted.
fn accepted(offsets: Vec<((&str, i32), i64)>, errors: HashMap<(&str, i32), i16>) -> Vec<(TopicPartition, i64)> {
    let accepted = offsets.into_iter().filter(|(partition, _)| errors.get(partition) == Some(&0));
    accepted.map(|((topic, index), offset)| (TopicPartition::new(topic, index), offset)).collect()
}
