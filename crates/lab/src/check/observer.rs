//! Writes the service's requests into the journal.

use std::time::{Duration, Instant};

use highwater_metadata::TopicId;
use highwater_wire::batch::{batches, records};
use kafka_protocol::messages::{
    ApiKey, ApiVersionsRequest, ConsumerGroupHeartbeatRequest, EndTxnRequest, FetchRequest, InitProducerIdRequest,
    JoinGroupRequest, OffsetCommitRequest, ProduceRequest, SyncGroupRequest, TxnOffsetCommitRequest,
};

use super::journal::{EventKind, Journal, Member, Offsets, Reply, SharedJournal, TransactionalId, Write};
use super::output_key::RecordParts;
use crate::client_relay::{Exchange, ExchangeObserver, FetchPosition, Outcome};

const MAX_DECOMPRESSED_BYTES: usize = 64 << 20;
/// This is the default of `group.consumer.session.timeout.ms`, which a check's brokers keep.
const CONSUMER_SESSION_TIMEOUT: Duration = Duration::from_secs(45);

pub(super) struct ServiceObserver {
    pub journal: SharedJournal,
    pub input: String,
    pub input_id: TopicId,
    pub output: String,
    pub partitions: i32,
}

impl ExchangeObserver for ServiceObserver {
    fn observe(&self, exchange: &Exchange) {
        if exchange.is_from_lab() {
            return;
        }
        let journal = &mut *self.journal.lock();
        if exchange.arrived_at >= journal.fetched_since {
            journal.client.connected_at.get_or_insert(exchange.arrived_at);
        }
        // Each of these gives up on a request or a response that it cannot decode.
        let _ = match ApiKey::try_from(exchange.api_key) {
            Ok(ApiKey::ApiVersions) => api_versions(journal, exchange),
            Ok(ApiKey::Fetch) => self.fetch(journal, exchange),
            Ok(ApiKey::Produce) => self.produce(journal, exchange),
            Ok(ApiKey::OffsetCommit) => self.offset_commit(journal, exchange),
            Ok(ApiKey::TxnOffsetCommit) => self.txn_offset_commit(journal, exchange),
            Ok(ApiKey::EndTxn) => end_txn(journal, exchange),
            Ok(ApiKey::InitProducerId) => init_producer_id(journal, exchange),
            Ok(ApiKey::JoinGroup) => join_group(journal, exchange),
            Ok(ApiKey::SyncGroup) => sync_group(journal, exchange),
            Ok(ApiKey::ConsumerGroupHeartbeat) => self.consumer_group_heartbeat(journal, exchange),
            _ => None,
        };
    }
}

impl ServiceObserver {
    fn fetch(&self, journal: &mut Journal, exchange: &Exchange) -> Option<()> {
        let is_input = |name: &str, id| name == self.input || TopicId(id) == self.input_id;
        let request = exchange.decode_request::<FetchRequest>()?;
        let positions = FetchPosition::fetched_by(&request, exchange.fetch_session.as_deref()).into_iter();
        let wanted: Offsets =
            positions.filter(|it| is_input(it.topic, it.topic_id)).map(|it| (it.partition, it.offset)).collect();
        for (&partition, &offset) in &wanted {
            if exchange.arrived_at >= journal.fetched_since && journal.fetched.insert(partition) {
                journal.add_event(exchange.arrived_at, EventKind::Resume { partition, offset });
            }
        }
        let response = exchange.decode_response::<FetchRequest>().filter(|_| exchange.outcome == Outcome::Answered)?;
        // A topic can have several entries.
        let topics = response.responses.iter().filter(|topic| is_input(&topic.topic, topic.topic_id));
        for each in topics.flat_map(|topic| &topic.partitions) {
            let partition = each.partition_index;
            let Some(last) = batches(each.records.as_deref().unwrap_or_default()).flatten().last() else { continue };
            let offsets = *wanted.get(&partition)?..last.header().next_offset();
            journal.add_event(exchange.ended_at, EventKind::Read { partition, offsets });
        }
        Some(())
    }

    fn consumer_group_heartbeat(&self, journal: &mut Journal, exchange: &Exchange) -> Option<()> {
        let request = exchange.decode_request::<ConsumerGroupHeartbeatRequest>()?;
        let response = exchange.decode_response::<ConsumerGroupHeartbeatRequest>().filter(|it| it.error_code == 0);
        journal.client.has_consumer_protocol = true;
        journal.client.session_timeout = Some(CONSUMER_SESSION_TIMEOUT);
        // In version 0 the coordinator chooses the member's id.
        let id = response.as_ref().and_then(|response| response.member_id.as_ref()).unwrap_or(&request.member_id);
        if request.member_epoch == 0 && !id.is_empty() {
            let member = Member { group: request.group_id.to_string(), process: journal.process, assigned_at: None };
            journal.members.entry(id.to_string()).or_insert(member);
        }
        let member = journal.members.get_mut(id.as_str())?;
        // A new member's first assignment is empty, until the others have released its partitions. A second member
        // never gets more if there is only one partition.
        let topics = response?.assignment?.topic_partitions;
        if self.partitions == 1 || topics.iter().any(|topic| !topic.partitions.is_empty()) {
            member.assigned_at = Some(exchange.ended_at);
        }
        Some(())
    }

    fn produce(&self, journal: &mut Journal, exchange: &Exchange) -> Option<()> {
        let request = exchange.decode_request::<ProduceRequest>()?;
        let response = exchange.decode_response::<ProduceRequest>().unwrap_or_default();
        for topic in &request.topic_data {
            let Some(name) = exchange.topic_name(&topic.name, topic.topic_id) else { continue };
            if *name != *self.output {
                journal.client.other_topics_written.insert(name.to_string());
                continue;
            }
            let answers = response.responses.iter().find(|it| it.name == topic.name && it.topic_id == topic.topic_id);
            journal.active_at = Instant::now();
            journal.client.writer = Some(exchange.client_id.clone());
            for each in &topic.partition_data {
                let bytes = each.records.as_ref()?;
                let header = batches(bytes).next()?.ok()?.header();
                let written = records(bytes, MAX_DECOMPRESSED_BYTES).ok()?.map_while(Result::ok).filter_map(|record| {
                    let headers = record.headers.iter().map(|it| (&it.key[..], it.value.as_deref())).collect();
                    let (key, value) = (record.key.as_deref(), record.value.as_deref());
                    journal.record_of(&RecordParts { key, value, headers })
                });
                let answer = answers.and_then(|it| it.partition_responses.iter().find(|it| it.index == each.index));
                let write = Write {
                    records: written.collect(),
                    acks: request.acks,
                    is_idempotent: header.producer().is_some(),
                    is_transactional: header.is_transactional(),
                    reply: reply(exchange, answer.map(|answer| answer.error_code)),
                    ended_at: exchange.ended_at,
                };
                journal.client.is_transactional |= write.is_transactional;
                journal.add_event(sent_at(exchange), EventKind::Write(write));
            }
        }
        Some(())
    }

    fn offset_commit(&self, journal: &mut Journal, exchange: &Exchange) -> Option<()> {
        let request = exchange.decode_request::<OffsetCommitRequest>()?;
        let is_input = |name: &str, id| name == self.input || TopicId(id) == self.input_id;
        let partitions = &request.topics.iter().find(|topic| is_input(&topic.name, topic.topic_id))?.partitions;
        let offsets: Offsets = partitions.iter().map(|it| (it.partition_index, it.committed_offset)).collect();
        let error = exchange.decode_response::<OffsetCommitRequest>().map(|response| {
            first_error(response.topics.iter().flat_map(|topic| &topic.partitions).map(|it| it.error_code))
        });
        let committed = journal.committed.entry(request.group_id.to_string()).or_default();
        // Some clients commit the same offsets again and again.
        if offsets.iter().all(|(partition, offset)| committed.get(partition) == Some(offset)) {
            return None;
        }
        if error == Some(0) {
            committed.extend(&offsets);
        }
        let commit = EventKind::Commit { offsets, in_transaction: false, reply: reply(exchange, error) };
        journal.add_event(sent_at(exchange), commit);
        Some(())
    }

    fn txn_offset_commit(&self, journal: &mut Journal, exchange: &Exchange) -> Option<()> {
        let request = exchange.decode_request::<TxnOffsetCommitRequest>()?;
        let partitions = &request.topics.iter().find(|topic| topic.name.as_str() == self.input)?.partitions;
        let offsets: Offsets = partitions.iter().map(|it| (it.partition_index, it.committed_offset)).collect();
        let error = exchange.decode_response::<TxnOffsetCommitRequest>().map(|response| {
            first_error(response.topics.iter().flat_map(|topic| &topic.partitions).map(|it| it.error_code))
        });
        journal.client.is_transactional = true;
        if let (Some(0), Some(id)) = (error, journal.transactional_ids.get_mut(request.transactional_id.as_str())) {
            id.pending.get_or_insert_with(|| (request.group_id.to_string(), Offsets::new())).1.extend(&offsets);
        }
        let commit = EventKind::Commit { offsets, in_transaction: true, reply: reply(exchange, error) };
        journal.add_event(sent_at(exchange), commit);
        Some(())
    }
}

fn api_versions(journal: &mut Journal, exchange: &Exchange) -> Option<()> {
    let library = exchange.decode_request::<ApiVersionsRequest>()?.client_software_name;
    if !library.is_empty() {
        journal.client.libraries.insert(exchange.client_id.clone(), library.to_string());
    }
    Some(())
}

fn end_txn(journal: &mut Journal, exchange: &Exchange) -> Option<()> {
    let request = exchange.decode_request::<EndTxnRequest>()?;
    let error = exchange.decode_response::<EndTxnRequest>().map(|response| response.error_code);
    let end = EventKind::EndTransaction { commit: request.committed, reply: reply(exchange, error) };
    journal.add_event(sent_at(exchange), end);
    if error == Some(0) {
        let pending = journal.transactional_ids.get_mut(request.transactional_id.as_str())?.pending.take();
        let (group, offsets) = pending.filter(|_| request.committed)?;
        journal.committed.entry(group).or_default().extend(offsets);
    }
    Some(())
}

fn init_producer_id(journal: &mut Journal, exchange: &Exchange) -> Option<()> {
    let request = exchange.decode_request::<InitProducerIdRequest>()?;
    let timeout = milliseconds(request.transaction_timeout_ms);
    let id = TransactionalId { process: journal.process, timeout, pending: None };
    journal.transactional_ids.insert(request.transactional_id?.to_string(), id);
    Some(())
}

fn join_group(journal: &mut Journal, exchange: &Exchange) -> Option<()> {
    let request = exchange.decode_request::<JoinGroupRequest>()?;
    journal.client.has_consumer_protocol = false;
    journal.client.session_timeout = Some(milliseconds(request.session_timeout_ms));
    let id = exchange.decode_response::<JoinGroupRequest>()?.member_id;
    // A member's id is new in the answer that hands it out.
    if !id.is_empty() && id != request.member_id {
        let member = Member { group: request.group_id.to_string(), process: journal.process, assigned_at: None };
        journal.members.insert(id.to_string(), member);
    }
    Some(())
}

fn sync_group(journal: &mut Journal, exchange: &Exchange) -> Option<()> {
    let member = journal.members.get_mut(exchange.decode_request::<SyncGroupRequest>()?.member_id.as_str())?;
    if exchange.decode_response::<SyncGroupRequest>()?.error_code == 0 {
        member.assigned_at = Some(exchange.ended_at);
    }
    Some(())
}

fn reply(exchange: &Exchange, error: Option<i16>) -> Reply {
    match (exchange.outcome, error) {
        (Outcome::Answered | Outcome::Injected, Some(0)) => Reply::Success,
        (Outcome::Answered | Outcome::Injected, Some(code)) => Reply::Error(code),
        _ if exchange.delivered_at.is_none() => Reply::NotDelivered,
        (Outcome::NoAnswerExpected, _) => Reply::NotExpected,
        _ => Reply::Missing,
    }
}

fn sent_at(exchange: &Exchange) -> Instant {
    exchange.delivered_at.unwrap_or(exchange.arrived_at)
}

fn first_error(mut codes: impl Iterator<Item = i16>) -> i16 {
    codes.find(|&code| code != 0).unwrap_or(0)
}

fn milliseconds(value: i32) -> Duration {
    Duration::from_millis(value.try_into().unwrap_or(0))
}
