//! Fetch finds committed records, waits if there are fewer than `min_bytes`, verifies them, and leaves the sending to
//! the kernel.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use bytes::Bytes;
use highwater_log::{CheckedSlice, Slice};
use highwater_metadata::access::{Operation, Resource, ResourceType};
use highwater_metadata::{Offset, TopicId};
use highwater_wire::fetch::{self, AbortedTransaction, EpochEnd, PartitionResponse, TOPIC_IDS_SINCE};
use highwater_wire::{Endpoint, WireError, decode_request};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::FetchTopic;
use kafka_protocol::messages::{ApiKey, FetchRequest};
use tokio::sync::Notify;
use tokio::task::yield_now;
use tokio::time::{Instant, timeout_at};

use crate::api::convert::{isolation, known_epoch, millis};
use crate::api::definition::{Access, RawApi, Route, Versions};
use crate::api::request::RequestContext;
use crate::api::response_buffer::ResponseBuffer;
use crate::error::{Denied, PartitionError};
use crate::replication::ReadRequest;

const STORAGE_ERRORS_SINCE: i16 = 6;
/// A request with no more partitions than this costs little even if they are all the same one.
const FEW_PARTITIONS: usize = 64;
/// A fetch yields to other connections after it has verified this many bytes.
const TURN_BYTES: usize = 2 << 20;

pub struct Fetch;

impl RawApi for Fetch {
    const KEY: i16 = ApiKey::Fetch as i16;
    const VERSIONS: Versions = Versions::new(4, 17);
    const ACCESS: Access =
        Access::PerResource("Read on the topic. With a replica id, ClusterAction on the cluster instead.");
    const ROUTE: Route = Route::Dispatch;

    async fn serve(cx: &RequestContext<'_>, body: Bytes, out: &mut ResponseBuffer) -> Result<(), WireError> {
        handle(cx, decode_request(body, cx.version)?, out).await
    }
}

/// The result of reading every partition of a request once.
#[derive(Default)]
struct FetchResult {
    partitions: Vec<PartitionResponse>,
    records: Vec<Option<Slice>>,
    endpoints: Vec<Endpoint>,
    bytes: usize,
    /// Whether the response must be sent without waiting, because it has an error or because more is committed than
    /// fits.
    complete: bool,
}

async fn handle(cx: &RequestContext<'_>, mut request: FetchRequest, out: &mut ResponseBuffer) -> Result<(), WireError> {
    let correlation_id = cx.header.correlation_id;
    // This broker never creates a fetch session, so a session id must be another broker's. The error makes the client
    // go back to full requests.
    if request.session_id != 0 && request.session_epoch > 0 {
        let error = ResponseError::FetchSessionIdNotFound.code();
        return fetch::write_response(&mut out.buffer, correlation_id, cx.version, error, &[], &[]).map(drop);
    }
    if request.topics.iter().map(|topic| topic.partitions.len().max(1)).sum::<usize>() > FEW_PARTITIONS {
        drop_repetitions(&mut request.topics);
    }
    let deadline = Instant::now() + millis(request.max_wait_ms);
    let min_bytes = size(request.min_bytes);
    let mut may_wait = request.max_wait_ms > 0 && min_bytes > 0 && !request.topics.is_empty();
    let mut result = loop {
        // Each attempt has a new watcher, so that the partitions drop the previous one.
        let watcher = may_wait.then(|| Arc::new(Notify::new()));
        let result = read_partitions(cx, &request, watcher.as_ref());
        match watcher {
            Some(watcher) if !result.complete && result.bytes < min_bytes => {
                if timeout_at(deadline, watcher.notified()).await.is_ok() {
                    may_wait = Instant::now() < deadline;
                    continue;
                }
                // Nothing has changed, but retention or compaction may have removed the records that were found before
                // the wait.
                may_wait = false;
                if result.bytes == 0 {
                    break result;
                }
            }
            _ => break result,
        }
    };
    let mut records = check_records(&mut result, cx.version).await;
    let splices =
        fetch::write_response(&mut out.buffer, correlation_id, cx.version, 0, &result.partitions, &result.endpoints)?;
    out.splices
        .extend(splices.into_iter().filter_map(|splice| Some((splice.position, records[splice.partition].take()?))));
    Ok(())
}

/// Ends each partition's records before the first damaged batch. If that is the very first batch, the client gets a
/// retriable error, and a repair has already been started.
async fn check_records(result: &mut FetchResult, version: i16) -> Vec<Option<CheckedSlice>> {
    let mut checked = Vec::with_capacity(result.records.len());
    let mut in_this_turn = 0;
    for (response, records) in result.partitions.iter_mut().zip(result.records.drain(..)) {
        if in_this_turn >= TURN_BYTES {
            in_this_turn = 0;
            yield_now().await;
        }
        in_this_turn += response.records_len;
        let records = records.map(Slice::check).transpose().unwrap_or_else(|error| {
            response.error_code = PartitionError::storage(error).code_for(version >= STORAGE_ERRORS_SINCE);
            None
        });
        response.records_len = records.as_ref().map_or(0, CheckedSlice::len);
        checked.push(records);
    }
    checked
}

/// Removes repeated partitions. Otherwise one append would make a waiting request read the same partition once for each
/// of its elements.
fn drop_repetitions(topics: &mut Vec<FetchTopic>) {
    let mut seen = HashMap::<_, HashSet<_>>::new();
    topics.retain_mut(|topic| {
        let seen = seen.entry((topic.topic.clone(), topic.topic_id)).or_default();
        topic.partitions.retain(|partition| seen.insert(partition.partition));
        !topic.partitions.is_empty()
    });
}

/// Reads every partition once. The ACLs are checked each time, so a waiting request gets nothing after its right is
/// revoked.
fn read_partitions(cx: &RequestContext<'_>, request: &FetchRequest, watcher: Option<&Arc<Notify>>) -> FetchResult {
    let snapshot = cx.services.snapshot();
    let max_bytes = size(request.max_bytes).min(cx.services.config.max_fetch_bytes);
    let permissions = cx.client.permissions(&snapshot);
    // As in Kafka, a client that sends a replica id needs ClusterAction and no other right. It is served like any
    // consumer.
    let as_broker = (request.replica_id.0 >= 0 || request.replica_state.replica_id.0 >= 0)
        .then(|| permissions.require(Operation::ClusterAction, Resource::Cluster));
    let mut result = FetchResult::default();
    for wanted in &request.topics {
        let by_id = cx.version >= TOPIC_IDS_SINCE;
        let topic = match as_broker {
            None if by_id => permissions.topic(Operation::Read, TopicId(wanted.topic_id)),
            None => permissions.topic_named(Operation::Read, &wanted.topic),
            Some(Ok(())) if by_id => snapshot.topic(TopicId(wanted.topic_id)),
            Some(Ok(())) => snapshot.topic_named(&wanted.topic),
            Some(Err(denied)) => Err(Denied { resource_type: ResourceType::Topic, ..denied }.into()),
        };
        for partition in &wanted.partitions {
            let index = partition.partition;
            let read = ReadRequest {
                isolation: isolation(request.isolation_level),
                leader_epoch: known_epoch(partition.current_leader_epoch),
                from: Offset(partition.fetch_offset),
                last_epoch: known_epoch(partition.last_fetched_epoch),
                max_bytes: size(partition.partition_max_bytes).min(max_bytes.saturating_sub(result.bytes)),
                whole_first: result.bytes == 0,
            };
            let mut response = PartitionResponse::new(wanted.topic.0.clone(), wanted.topic_id, index, 0);
            let mut records = None;
            match topic.clone().and_then(|topic| topic.leader_partition(index)?.read(&read, watcher)) {
                Ok(found) => {
                    response.high_watermark = found.high_watermark.0;
                    response.last_stable_offset = found.stable_offset.0;
                    response.aborted_transactions.extend(found.aborted.iter().map(|aborted| AbortedTransaction {
                        producer_id: aborted.producer_id.0,
                        first_offset: aborted.first_offset.0,
                    }));
                    response.log_start_offset = found.log_start.0;
                    response.diverging_epoch = found
                        .diverged
                        .map(|end| EpochEnd { epoch: end.epoch.map_or(-1, |epoch| epoch.0), end_offset: end.offset.0 });
                    response.records_len = found.records.as_ref().map_or(0, Slice::len);
                    result.complete |= found.is_cut_short || found.diverged.is_some();
                    records = found.records;
                }
                Err(error) => {
                    let state = topic.as_ref().ok().and_then(|topic| topic.topic.partition(index));
                    response.error_code = error.code_for(cx.version >= STORAGE_ERRORS_SINCE);
                    response.current_leader = state
                        .filter(|_| error.wants_leader_hint())
                        .and_then(|state| cx.client.leader_hint(&snapshot, state, &mut result.endpoints));
                    result.complete = true;
                }
            }
            result.bytes += response.records_len;
            result.partitions.push(response);
            result.records.push(records);
        }
    }
    result
}

fn size(bytes: i32) -> usize {
    bytes.try_into().unwrap_or(0)
}
