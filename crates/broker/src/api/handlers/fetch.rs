//! Fetch finds committed records, waits if there are fewer than `min_bytes`, verifies them, and leaves the sending to
//! the kernel. It reads only the pending partitions of its [session](crate::fetch_session).

use std::iter;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use highwater_log::{CheckedSlice, Slice};
use highwater_metadata::access::{Operation, Resource, ResourceType};
use highwater_metadata::{NodeId, Offset, TopicId};
use highwater_wire::fetch::{
    self, AbortedTransaction, EpochEnd, Offsets, PartitionResponse, RACKS_SINCE, Request, ResponseHeader, Row, TopicRef,
};
use highwater_wire::{Endpoint, WireError};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::ApiKey;
use tokio::time::Instant;

use crate::api::catch_up::SHORT_CATCH_UP;
use crate::api::convert::{isolation, known_epoch, millis};
use crate::api::definition::{Access, RawApi, Route, Versions};
use crate::api::failover::is_client_ahead;
use crate::api::fetch_sessions::{ActiveSession, WatchedSession};
use crate::api::permissions::TopicLookup;
use crate::api::request::RequestContext;
use crate::api::response_buffer::ResponseBuffer;
use crate::error::{Denied, PartitionError};
use crate::fetch_session::{Answer, Pending};
use crate::quota::FetchLimit;
use crate::replica::trace::Reader;
use crate::replication::{BrokerSnapshot, FetchWatcher, LocalTopic, Partition, Read, ReadRequest};

const STORAGE_ERRORS_SINCE: i16 = 6;
/// A fetch yields to other connections after it has verified this many bytes.
const TURN_BYTES: usize = 2 << 20;
/// A fetch of several partitions goes on without one whose read takes longer than this.
const READ_PATIENCE: Duration = Duration::from_secs(1);
/// A fetch of one partition waits longer, but not for good: its client may have others to add to its next fetch.
const SOLE_READ_PATIENCE: Duration = Duration::from_secs(5);

pub struct Fetch;

impl RawApi for Fetch {
    const KEY: i16 = ApiKey::Fetch as i16;
    const VERSIONS: Versions = Versions::new(4, 18);
    const ACCESS: Access =
        Access::PerResource("Read on the topic. With a replica id, ClusterAction on the cluster instead.");
    const ROUTE: Route = Route::Dispatch;

    async fn serve(cx: &RequestContext<'_>, body: Bytes, out: &mut ResponseBuffer) -> Result<(), WireError> {
        handle(cx, &Request::parse(&body, cx.version)?, out).await
    }
}

/// The result of reading every pending partition once.
#[derive(Default)]
struct FetchResult {
    answers: Vec<Answer>,
    /// The records of each answer.
    records: Vec<Option<Records>>,
    endpoints: Vec<Endpoint>,
    bytes: usize,
    /// Whether the response must be sent without waiting: it has an error, it sends the client elsewhere, or more is
    /// committed than fits.
    complete: bool,
    /// Whether a partition was refused because the client knows of an election that this broker does not.
    is_client_ahead: bool,
}

/// Records that have yet to be verified.
struct Records {
    slice: Slice,
    partition: Arc<Partition>,
    /// The partition's topic, if this broker follows the partition.
    followed: Option<Arc<LocalTopic>>,
}

async fn handle(cx: &RequestContext<'_>, request: &Request, out: &mut ResponseBuffer) -> Result<(), WireError> {
    let header =
        ResponseHeader { correlation_id: cx.header.correlation_id, version: cx.version, error_code: 0, session_id: 0 };
    let mut session = match ActiveSession::begin(cx, request) {
        Ok(session) => session,
        Err(error) => {
            let header = ResponseHeader { error_code: ResponseError::from(error).code(), ..header };
            let no_topics = iter::empty::<(&TopicRef, iter::Empty<Row<'_>>)>();
            return fetch::write_response(&mut out.buffer, header, no_topics, &[]).map(drop);
        }
    };
    let header = ResponseHeader { session_id: session.id(), ..header };
    let watched = &mut *session.watched;
    let deadline = cx.arrived + millis(request.max_wait_ms);
    let limit = cx.client.quota.fetch_limit(&cx.client.principal, cx.header.client_id.as_deref());
    let mut may_wait = request.max_wait_ms > 0 && !watched.partitions.is_empty() && limit != FetchLimit::Nothing;
    let patience = if watched.partitions.has_several() { READ_PATIENCE } else { SOLE_READ_PATIENCE };
    let mut result = loop {
        let result = read_pending(cx, request, watched, limit, patience).await;
        if result.is_client_ahead && may_wait && !cx.freshness.initialized() {
            drop(result);
            Box::pin(cx.catch_up(SHORT_CATCH_UP.min(deadline - Instant::now()))).await;
            continue;
        }
        if !may_wait || result.complete || result.bytes >= size(request.min_bytes) {
            break result;
        }
        // What was found is read again even after a timeout, because the ACLs may have changed, and retention or
        // compaction may have removed the records.
        drop(result);
        may_wait = cx.await_records(watched.changed.wait(), deadline).await;
    };
    let mut records = check_records(cx, &mut result, patience).await;
    let splices = watched.partitions.respond(&mut out.buffer, header, &result.answers, &result.endpoints)?;
    out.splices.extend(splices.into_iter().filter_map(|(position, place)| Some((position, records[place].take()?))));
    session.finish();
    Ok(())
}

/// Reads every pending partition once. The ACLs apply each time, so a waiting request gets nothing after its right is
/// revoked.
async fn read_pending(
    cx: &RequestContext<'_>,
    request: &Request,
    session: &mut WatchedSession,
    limit: FetchLimit,
    patience: Duration,
) -> FetchResult {
    let snapshot = cx.services.snapshot();
    session.catch_up(&snapshot, |key| find_topic(cx, &snapshot, request, key));
    let max_bytes = size(request.max_bytes).min(cx.services.config.max_fetch_bytes);
    let max_bytes = match limit {
        FetchLimit::Unlimited => max_bytes,
        FetchLimit::Bytes(bytes) => max_bytes.min(bytes),
        FetchLimit::Nothing => 0,
    };
    let follower_may_serve = cx.version >= RACKS_SINCE && request.replica_id < 0;
    let nearer_brokers = if follower_may_serve { nearer_brokers(cx, &snapshot, &request.rack) } else { Vec::new() };
    let mut result = FetchResult::default();
    let mut last_topic: Option<(TopicRef, TopicLookup<'_>)> = None;
    for slot in session.partitions.pending_slots() {
        let Pending { topic: key, wanted, attachment } = session.partitions.pending(slot);
        last_topic.take_if(|(last, _)| last != key);
        let (_, topic) = last_topic.get_or_insert_with(|| (key.clone(), find_topic(cx, &snapshot, request, key)));
        let read = ReadRequest {
            isolation: isolation(request.isolation_level),
            leader_epoch: known_epoch(wanted.current_leader_epoch),
            from: Offset(wanted.fetch_offset),
            last_epoch: known_epoch(wanted.last_fetched_epoch),
            max_bytes: size(wanted.max_bytes).min(max_bytes.saturating_sub(result.bytes)),
            whole_first: result.bytes == 0 && limit != FetchLimit::Nothing,
            follower_may_serve,
            nearer_brokers: &nearer_brokers,
        };
        let watcher = attachment.get_or_insert_with(|| FetchWatcher::new(&session.changed, slot));
        let mut answer = Answer { slot, response: PartitionResponse::new(wanted.index, 0), is_at_end: false };
        let mut records = None;
        let found = async {
            let topic = topic.clone()?;
            let index = wanted.index;
            let partition =
                if follower_may_serve { topic.readable_partition(index) } else { topic.leader_partition(index) }?;
            Ok::<_, PartitionError>((topic, partition, partition.read(&read, watcher, patience).await?))
        };
        match found.await {
            Ok((topic, partition, found)) => {
                describe(&found, &mut answer);
                trace_fetch(cx, partition, read.from, read.from);
                result.complete |= found.is_cut_short || found.diverged.is_some() || found.preferred_replica.is_some();
                let followed = found.is_from_follower.then(|| snapshot.topics[&topic.topic.id].clone());
                records = found.records.map(|slice| Records { slice, partition: partition.clone(), followed });
            }
            Err(error) => {
                refuse(cx, &snapshot, topic.as_deref().ok(), &error, &mut answer.response, &mut result.endpoints);
                result.complete = true;
                result.is_client_ahead |= topic
                    .as_ref()
                    .is_ok_and(|it| is_client_ahead(&it.topic, wanted.index, wanted.current_leader_epoch));
            }
        }
        result.bytes += answer.response.records_len;
        result.answers.push(answer);
        result.records.push(records);
    }
    result
}

fn find_topic<'a>(
    cx: &RequestContext<'a>,
    snapshot: &'a BrokerSnapshot,
    request: &Request,
    key: &TopicRef,
) -> TopicLookup<'a> {
    let permissions = cx.client.permissions(snapshot);
    if request.replica_id < 0 {
        return match key {
            TopicRef::Id(id) => permissions.topic(Operation::Read, TopicId(*id)),
            TopicRef::Name(name) => permissions.topic_named(Operation::Read, name),
        };
    }
    // As in Kafka, a client that sends a replica id needs ClusterAction and no other right. It is served like a consumer
    // of the leader.
    let allowed = permissions.require(Operation::ClusterAction, Resource::Cluster);
    allowed.map_err(|denied| Denied { resource_type: ResourceType::Topic, ..denied })?;
    match key {
        TopicRef::Id(id) => snapshot.topic(TopicId(*id)),
        TopicRef::Name(name) => snapshot.topic_named(name),
    }
}

/// Returns the brokers in the consumer's rack that it can reach, unless this broker is in that rack too.
fn nearer_brokers(cx: &RequestContext<'_>, snapshot: &BrokerSnapshot, rack: &str) -> Vec<NodeId> {
    if rack.is_empty() || !cx.services.config.selects_replicas_by_rack {
        return Vec::new();
    }
    let image = &snapshot.image;
    let in_rack = image.brokers.values().filter(|broker| broker.profile.rack.as_deref() == Some(rack));
    if in_rack.clone().any(|broker| broker.id == cx.services.node_id) {
        return Vec::new();
    }
    let reachable =
        in_rack.filter(|broker| image.active_epoch(broker.id).is_some() && cx.client.address_of(broker).is_some());
    reachable.map(|broker| broker.id).collect()
}

/// Tells a partition that somebody watches which records this consumer gets.
fn trace_fetch(cx: &RequestContext<'_>, partition: &Partition, from: Offset, to: Offset) {
    if partition.is_traced() {
        let client_id = cx.header.client_id.as_deref().unwrap_or_default();
        partition.trace_fetch(Reader { connection: cx.client.id.0, client_id, host: cx.client.peer.ip() }, from, to);
    }
}

fn describe(found: &Read, answer: &mut Answer) {
    answer.is_at_end = found.is_at_end;
    let response = &mut answer.response;
    response.offsets = Offsets {
        high_watermark: found.offsets.high_watermark.0,
        last_stable: found.offsets.stable.0,
        log_start: found.offsets.log_start.0,
    };
    response.aborted_transactions.extend(
        found
            .aborted
            .iter()
            .map(|it| AbortedTransaction { producer_id: it.producer_id.0, first_offset: it.first_offset.0 }),
    );
    response.preferred_read_replica = found.preferred_replica.map(|id| id.0);
    response.diverging_epoch =
        found.diverged.map(|end| EpochEnd { epoch: end.epoch.map_or(-1, |epoch| epoch.0), end_offset: end.offset.0 });
    response.records_len = found.records.as_ref().map_or(0, Slice::len);
}

/// Puts an error into a partition's response, and names the leader if the client should go there.
fn refuse(
    cx: &RequestContext<'_>,
    snapshot: &BrokerSnapshot,
    topic: Option<&LocalTopic>,
    error: &PartitionError,
    response: &mut PartitionResponse,
    endpoints: &mut Vec<Endpoint>,
) {
    response.error_code = error.code_for(cx.version >= STORAGE_ERRORS_SINCE);
    response.current_leader =
        topic.and_then(|it| cx.client.leader_hint(snapshot, it, response.index, error, endpoints));
}

/// Ends each partition's records before the first damaged batch. If that is the very first batch, a repair has already
/// been started. A leader then gives a retriable error, and a follower sends the client to the leader.
async fn check_records(
    cx: &RequestContext<'_>,
    result: &mut FetchResult,
    patience: Duration,
) -> Vec<Option<CheckedSlice>> {
    let mut checked: Vec<_> = iter::repeat_with(|| None).take(result.records.len()).collect();
    let mut unchecked = result.records.drain(..).enumerate().filter_map(|(place, records)| Some((place, records?)));
    let mut kept_bytes = 0;
    let mut jobs = Vec::new();
    loop {
        let mut in_this_turn = 0;
        while in_this_turn < TURN_BYTES
            && let Some((place, Records { slice, partition, followed })) = unchecked.next()
        {
            in_this_turn += slice.len();
            trace_fetch(cx, &partition, slice.first_offset(), slice.next_offset());
            let keeps_bytes = ResponseBuffer::should_keep(slice.len(), &mut kept_bytes);
            jobs.push((place, followed, partition.read_job(move || slice.check(keeps_bytes))));
        }
        if jobs.is_empty() {
            return checked;
        }
        let deadline = Instant::now() + patience;
        for (place, followed, job) in jobs.drain(..) {
            let response = &mut result.answers[place].response;
            match job.result_by(deadline).await {
                Some(Ok(records)) => checked[place] = Some(records),
                Some(Err(cause)) => {
                    let error =
                        if followed.is_some() { PartitionError::NotLeader } else { PartitionError::storage(cause) };
                    refuse(cx, &cx.services.snapshot(), followed.as_deref(), &error, response, &mut result.endpoints);
                }
                None => response.aborted_transactions.clear(),
            }
            response.records_len = checked[place].as_ref().map_or(0, CheckedSlice::len);
        }
    }
}

fn size(bytes: i32) -> usize {
    bytes.try_into().unwrap_or(0)
}
