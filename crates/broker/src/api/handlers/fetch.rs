//! Fetch: finds committed records, waits for them if there are too few, checks them, and leaves the sending to the kernel.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use bytes::Bytes;
use highwater_log::{CheckedSlice, Slice};
use highwater_metadata::access::{Operation, Resource, ResourceType};
use highwater_metadata::{Offset, TopicId};
use highwater_wire::fetch::{self, EpochEnd, PartitionResponse, TOPIC_IDS_SINCE};
use highwater_wire::{Endpoint, WireError, decode_request};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::FetchTopic;
use kafka_protocol::messages::{ApiKey, FetchRequest};
use tokio::sync::Notify;
use tokio::task::yield_now;
use tokio::time::{Instant, timeout_at};

use crate::api::convert::{known_epoch, millis};
use crate::api::definition::{Access, RawApi, Route, Versions};
use crate::api::request::Call;
use crate::api::response_buffer::Output;
use crate::error::{Denied, PartitionError};
use crate::replication::ReadRequest;

const STORAGE_ERRORS_SINCE: i16 = 6;
/// A request with no more partitions than this costs little even if they are all the same one.
const FEW_PARTITIONS: usize = 64;
/// How much is checked before other connections get a turn.
const TURN_BYTES: usize = 2 << 20;

pub struct Fetch;

impl RawApi for Fetch {
    const KEY: i16 = ApiKey::Fetch as i16;
    const VERSIONS: Versions = Versions::new(4, 17);
    const ACCESS: Access =
        Access::PerResource("Read on the topic. With a replica id, ClusterAction on the cluster instead.");
    const ROUTE: Route = Route::Dispatch;

    async fn serve(call: &Call<'_>, body: Bytes, out: &mut Output) -> Result<(), WireError> {
        handle(call, decode_request(body, call.version)?, out).await
    }
}

/// One look at every partition of a request.
#[derive(Default)]
struct Round {
    partitions: Vec<PartitionResponse>,
    records: Vec<Option<Slice>>,
    endpoints: Vec<Endpoint>,
    bytes: usize,
    /// Whether waiting would be wrong or useless: there is an error to tell, or more is committed than fits.
    complete: bool,
}

async fn handle(call: &Call<'_>, mut request: FetchRequest, out: &mut Output) -> Result<(), WireError> {
    let correlation_id = call.header.correlation_id;
    // No session is ever handed out, so one that is named is another broker's. The client goes back to full requests.
    if request.session_id != 0 && request.session_epoch > 0 {
        let error = ResponseError::FetchSessionIdNotFound.code();
        return fetch::write_response(&mut out.buffer, correlation_id, call.version, error, &[], &[]).map(drop);
    }
    if request.topics.iter().map(|topic| topic.partitions.len().max(1)).sum::<usize>() > FEW_PARTITIONS {
        drop_repetitions(&mut request.topics);
    }
    let deadline = Instant::now() + millis(request.max_wait_ms);
    let min_bytes = size(request.min_bytes);
    let mut may_wait = request.max_wait_ms > 0 && min_bytes > 0 && !request.topics.is_empty();
    let mut round = loop {
        // A new one for each round, so that the partitions forget the last.
        let watcher = may_wait.then(|| Arc::new(Notify::new()));
        let round = look(call, &request, watcher.as_ref());
        match watcher {
            Some(watcher) if !round.complete && round.bytes < min_bytes => {
                if timeout_at(deadline, watcher.notified()).await.is_ok() {
                    may_wait = Instant::now() < deadline;
                    continue;
                }
                // Nothing has changed, but what was found so long ago may have been cleaned up.
                may_wait = false;
                if round.bytes == 0 {
                    break round;
                }
            }
            _ => break round,
        }
    };
    let mut records = check_records(&mut round, call.version).await;
    let splices =
        fetch::write_response(&mut out.buffer, correlation_id, call.version, 0, &round.partitions, &round.endpoints)?;
    out.splices
        .extend(splices.into_iter().filter_map(|splice| Some((splice.position, records[splice.partition].take()?))));
    Ok(())
}

/// Ends each partition's records before the first batch that is damaged. If that is the very first, the client gets an
/// error that makes it try again, and the repair has begun by then.
async fn check_records(round: &mut Round, version: i16) -> Vec<Option<CheckedSlice>> {
    let mut checked = Vec::with_capacity(round.records.len());
    let mut in_this_turn = 0;
    for (response, records) in round.partitions.iter_mut().zip(round.records.drain(..)) {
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

/// Otherwise one write would make a waiting request read the same partition as many times as it has elements.
fn drop_repetitions(topics: &mut Vec<FetchTopic>) {
    let mut seen = HashMap::<_, HashSet<_>>::new();
    topics.retain_mut(|topic| {
        let seen = seen.entry((topic.topic.clone(), topic.topic_id)).or_default();
        topic.partitions.retain(|partition| seen.insert(partition.partition));
        !topic.partitions.is_empty()
    });
}

/// Each look asks the rules again, so a request that has waited gets nothing once its right is withdrawn.
fn look(call: &Call<'_>, request: &FetchRequest, watcher: Option<&Arc<Notify>>) -> Round {
    let view = call.services.view();
    let max_bytes = size(request.max_bytes).min(call.services.config.max_fetch_bytes);
    let access = call.caller.access(&view);
    // As in Kafka, a caller who claims to be a broker needs that right and no other. It is served like any consumer.
    let as_broker = (request.replica_id.0 >= 0 || request.replica_state.replica_id.0 >= 0)
        .then(|| access.require(Operation::ClusterAction, Resource::Cluster));
    let mut round = Round::default();
    for wanted in &request.topics {
        let by_id = call.version >= TOPIC_IDS_SINCE;
        let topic = match as_broker {
            None if by_id => access.topic(Operation::Read, TopicId(wanted.topic_id)),
            None => access.topic_named(Operation::Read, &wanted.topic),
            Some(Ok(())) if by_id => view.topic(TopicId(wanted.topic_id)),
            Some(Ok(())) => view.topic_named(&wanted.topic),
            Some(Err(denied)) => Err(Denied { resource_type: ResourceType::Topic, ..denied }.into()),
        };
        for partition in &wanted.partitions {
            let index = partition.partition;
            let read = ReadRequest {
                leader_epoch: known_epoch(partition.current_leader_epoch),
                from: Offset(partition.fetch_offset),
                last_epoch: known_epoch(partition.last_fetched_epoch),
                max_bytes: size(partition.partition_max_bytes).min(max_bytes.saturating_sub(round.bytes)),
                whole_first: round.bytes == 0,
            };
            let mut response = PartitionResponse::new(wanted.topic.0.clone(), wanted.topic_id, index, 0);
            let mut records = None;
            match topic.clone().and_then(|topic| topic.serving(index)?.read(&read, watcher)) {
                Ok(found) => {
                    // Without transactions, everything that is committed is stable.
                    (response.high_watermark, response.last_stable_offset) =
                        (found.high_watermark.0, found.high_watermark.0);
                    response.log_start_offset = found.log_start.0;
                    response.diverging_epoch = found
                        .diverged
                        .map(|end| EpochEnd { epoch: end.epoch.map_or(-1, |epoch| epoch.0), end_offset: end.offset.0 });
                    response.records_len = found.records.as_ref().map_or(0, Slice::len);
                    let cut_short =
                        found.records.as_ref().is_some_and(|slice| slice.next_offset() < found.high_watermark);
                    round.complete |= cut_short || found.diverged.is_some();
                    records = found.records;
                }
                Err(error) => {
                    let state = topic.as_ref().ok().and_then(|topic| topic.topic.partition(index));
                    response.error_code = error.code_for(call.version >= STORAGE_ERRORS_SINCE);
                    response.current_leader = state
                        .filter(|_| error.wants_leader_hint())
                        .and_then(|state| call.caller.leader_hint(&view, state, &mut round.endpoints));
                    round.complete = true;
                }
            }
            round.bytes += response.records_len;
            round.partitions.push(response);
            round.records.push(records);
        }
    }
    round
}

fn size(bytes: i32) -> usize {
    bytes.try_into().unwrap_or(0)
}
