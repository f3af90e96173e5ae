//! The private API: events, partitions, replicas and groups, for Highwater's own tools.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use highwater_log::{Log, SpanScan};
use highwater_metadata::access::{Operation, Resource};
use highwater_metadata::display::Excerpt;
use highwater_metadata::query::{
    Answer, EpochStart, EventsQuery, FollowerReport, GroupReport, Leading, MovesReport, OldestTransaction, OwnerQuery,
    OwnerSearch, Query, QueryError, ReplicaReport, Response, Rights, Source,
};
use highwater_metadata::{Event, LeaderEpoch, MonotonicTime, PartitionId, Reason, TRANSACTIONS_TOPIC};
use highwater_wire::WireError;
use kafka_protocol::ResponseError;
use tokio::time::timeout;

use super::groups::unexpected;
use super::inspect_views::{Views, read_log};
use super::moves;
use super::request::{ClientConnection, RequestContext};
use super::response_buffer::ResponseBuffer;
use super::services::ApiServices;
use crate::group::Command as GroupCommand;
use crate::group::state::{GroupRequest, GroupResponse};
use crate::replica::transactions::ProducerIdAndEpoch;
use crate::replication::{BrokerSnapshot, Partition, PartitionState};
use crate::transaction::Command;

const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// How many of a log's leader epochs are reported, from the latest back.
const EPOCHS: usize = 64;
/// How many of a log's latest offsets are searched for transactions. The page draws fewer than this as single records.
const SPAN_OFFSETS: u16 = 128;
/// A coordinator that takes longer is left out, so that the others' answers arrive before the caller gives up.
const COORDINATOR_TIMEOUT: Duration = Duration::from_millis(500);

pub async fn serve(cx: &RequestContext<'_>, json: &[u8], out: &mut ResponseBuffer) -> Result<(), WireError> {
    let client = Some(cx.client);
    let listener = Some(&*cx.client.listener);
    let result = async { answer(cx.services, Query::from_json(json)?, listener, client).await }.await;
    let json = Response::new(result).to_json();
    highwater_wire::private::encode_response(&mut out.buffer, cx.header.correlation_id, &json)
}

/// Without a `client`, no ACLs apply.
pub async fn answer(
    services: &ApiServices,
    query: Query,
    listener: Option<&str>,
    client: Option<&ClientConnection>,
) -> Result<Answer, QueryError> {
    if let (Some(client), Some(topic)) = (client, query.topic()) {
        let refusal = |denied| QueryError::Denied { problem: format!("{denied} {}", Excerpt(topic)) };
        client.require(Operation::Describe, Resource::Topic(topic)).map_err(refusal)?;
    }
    if let Query::Events(query) = &query {
        await_events(services, query, client).await;
    }
    let moves = match query {
        Query::Moves => moves::serve(services, None, client).await?,
        Query::AlterMoves(alter) => moves::serve(services, Some(alter), client).await?,
        _ => MovesReport::default(),
    };
    let snapshot = services.snapshot();
    // The snapshot of a starting or stopped broker is incomplete, and must not be reported as the cluster's state.
    if !services.is_serving() {
        return Err(QueryError::NotReady);
    }
    let rights = &rights(client, &snapshot);
    let suspicions = &services.controller.link.suspicions();
    let source = Source {
        image: &snapshot.image,
        broker: services.node_id,
        time: services.env.wall_clock(),
        listener,
        rights,
        suspicions,
    };
    let views = Views { services, snapshot: &snapshot, source: &source, client };
    Ok(match query {
        Query::Log(query) => views.log(query).await?,
        Query::Trace(query) => views.trace(&query)?,
        Query::Rebalances(query) => views.rebalances(query).await?,
        Query::Voters => views.voters().await?,
        Query::Events(query) => {
            let mut page = source.events(&query);
            if client.is_some_and(|client| !client.permissions(&snapshot).may_describe_every_topic()) {
                page.events.iter_mut().for_each(hide_in_event);
            }
            Answer::Events(page)
        }
        Query::Group(query) => {
            let mut report = source.group(ask_group_coordinator(services, query.group, client).await?)?;
            if client.is_some_and(|client| !client.permissions(&snapshot).may_describe_every_topic()) {
                report.last_rebalance.iter_mut().for_each(hide_in_event);
                report.rebalancing = report.rebalancing.map(|cause| without_rejoin_reason(&cause).unwrap_or(cause));
            }
            Answer::Group(Box::new(report))
        }
        Query::WhatIf(query) => {
            Answer::WhatIf(Box::new(super::what_if::answer(services, query, &source, client).await?))
        }
        Query::Moves | Query::AlterMoves(_) => Answer::Moves(source.moves(moves)),
        Query::Overview(query) => Answer::Overview(source.overview(&query)),
        Query::Partitions(query) => Answer::Partitions(source.partitions(&query)?),
        Query::Partition(query) => {
            let mut report = Box::new(source.partition(&query)?);
            let id = PartitionId { topic: report.topic_id, index: report.index };
            if let Some(producer) = query.owner_of {
                report.owner_search = Some(search_owner(services, producer, id, rights).await);
            } else if let Some(replica) = snapshot.replica(id).cloned() {
                let lag_limit = services.config.lag_limit;
                let now = services.env.clock.now();
                let gap_scan = query.with_spans.then(|| replica.inspect(|it| it.log.begin_gap_scan(SPAN_OFFSETS)));
                // A truncation holds the replica's lock while it waits for the disk.
                let look = move || look_at(&replica, query.with_spans, lag_limit, now);
                let mut replica = services.env.blocking(look).await;
                if let Some(scan) = gap_scan.flatten() {
                    replica.gaps = read_log(services, move || scan.run()).await.flatten().unwrap_or_default();
                }
                if let Some(oldest) = replica.leading.as_mut().and_then(|leading| leading.oldest_transaction.as_mut()) {
                    (oldest.coordinators, oldest.coordinator_brokers) = source.transaction_coordinators();
                }
                report.replica = Some(replica);
            }
            Answer::Partition(report)
        }
    })
}

async fn ask_group_coordinator(
    services: &ApiServices,
    group: String,
    client: Option<&ClientConnection>,
) -> Result<GroupReport, QueryError> {
    let refusal = |denied| QueryError::Denied { problem: format!("{denied} {}", Excerpt(&group)) };
    client.map_or(Ok(()), |client| client.require(Operation::Describe, Resource::Group(&group))).map_err(refusal)?;
    let shard = services.groups.runtime.shard_for(&group).ok_or(QueryError::NotReady)?;
    let command = |reply| GroupCommand::Request { group: group.as_str().into(), request: GroupRequest::Explain, reply };
    match shard.request(command).await {
        Ok(GroupResponse::Explained(report)) => Ok(*report),
        Ok(other) => unexpected(&other),
        Err(ResponseError::GroupIdNotFound) => Err(QueryError::UnknownGroup { group }),
        Err(_) => Err(QueryError::NotReady),
    }
}

fn hide_in_event(event: &mut Arc<Event>) {
    if let Some(reason) = without_rejoin_reason(&event.reason) {
        Arc::make_mut(event).reason = reason;
    }
}

/// Java's consumer names topics when it says why it joins again. This returns `None` if there is nothing to hide.
fn without_rejoin_reason(reason: &Reason) -> Option<Reason> {
    let Reason::MemberRejoined { member, detail: Some(_) } = reason else { return None };
    Some(Reason::MemberRejoined { member: member.clone(), detail: None })
}

fn rights<'a>(
    client: Option<&'a ClientConnection>,
    snapshot: &'a BrokerSnapshot,
) -> impl Fn(Operation, Resource<'_>) -> bool + Sync {
    move |operation, resource| client.is_none_or(|client| client.permissions(snapshot).allows(operation, resource))
}

/// An event that the client may not see does not end the wait.
async fn await_events(services: &ApiServices, query: &EventsQuery, client: Option<&ClientConnection>) {
    let mut seen = query.after;
    let has_news = |snapshot: &BrokerSnapshot| {
        let history = &snapshot.image.history;
        let found = history.since(seen).into_iter().any(|event| query.matches(event, &rights(client, snapshot)));
        seen = seen.max(history.latest());
        found
    };
    if query.wait_ms > 0 {
        _ = timeout(
            Duration::from_millis(query.wait_ms.into()).min(LONGEST_WAIT),
            services.snapshots.wait_for(has_news),
        )
        .await;
    }
}

/// Asks this broker's transaction coordinators whether they will end what a producer has open in a partition.
async fn search_owner(
    services: &ApiServices,
    producer: OwnerQuery,
    partition: PartitionId,
    rights: Rights<'_>,
) -> OwnerSearch {
    let producer = ProducerIdAndEpoch { id: producer.producer_id, epoch: producer.producer_epoch };
    let shards = services.snapshot().image.topic_named(TRANSACTIONS_TOPIC).map_or(0, |topic| topic.partitions.len());
    let questions = (0..).take(shards).map(|index| async move {
        let shard = services.transactions.runtime.shard_at(index)?;
        let owner = shard.request(|reply| Command::FindOwner(producer, partition, reply));
        Some((index, timeout(COORDINATOR_TIMEOUT, owner).await.ok()?.ok()?))
    });
    let (searched, owners): (Vec<_>, Vec<_>) = join_all(questions).await.into_iter().flatten().unzip();
    let owner = owners.into_iter().flatten().next();
    OwnerSearch {
        searched,
        is_owned: owner.is_some(),
        owner: owner.filter(|owner| rights(Operation::Describe, Resource::TransactionalId(&owner.transactional_id))),
    }
}

/// Describes a replica. This blocks, and reads the log only after it has released the replica's lock.
fn look_at(replica: &Partition, with_spans: bool, lag_limit: Duration, now: MonotonicTime) -> ReplicaReport {
    let (report, scan) = replica.inspect(|state| {
        let scan = if with_spans { state.log.begin_span_scan(SPAN_OFFSETS) } else { None };
        (describe(state, lag_limit, now), scan)
    });
    ReplicaReport { spans: scan.and_then(SpanScan::run).unwrap_or_default(), ..report }
}

fn describe(state: &PartitionState, lag_limit: Duration, now: MonotonicTime) -> ReplicaReport {
    let log = &state.log;
    let replica = &state.replica;
    let millis = |duration: Duration| u64::try_from(duration.as_millis()).unwrap_or(u64::MAX);
    let followers = replica.followers().map(|follower| FollowerReport {
        id: follower.id,
        subscribed: follower.subscribed,
        stored: follower.progress.map(|progress| progress.written),
        late_ms: follower.late_since.map(|since| millis(now - since)),
    });
    ReplicaReport {
        log_start: log.start(),
        log_end: log.log_end(),
        high_watermark: replica.high_watermark(),
        flushed: log.flushed(),
        size_bytes: log.size(),
        fault: state.fault.clone(),
        epochs: epoch_starts(log),
        leading: (replica.leads()).map(|epoch| Leading {
            epoch,
            lag_limit_ms: millis(lag_limit),
            followers: followers.collect(),
            last_stable_offset: Some(log.stable_offset(replica.high_watermark())),
            oldest_transaction: oldest_transaction(log),
            takeover: state.takeover,
        }),
        spans: Vec::new(),
        gaps: Vec::new(),
    }
}

/// Returns the transaction that the last stable offset waits for, without its coordinators.
fn oldest_transaction(log: &Log) -> Option<OldestTransaction> {
    let oldest = log.oldest_unstable_transaction()?;
    Some(OldestTransaction {
        producer_id: oldest.producer_id,
        producer_epoch: oldest.producer_epoch,
        first_offset: oldest.first_offset,
        began: oldest.began,
        has_marker: log.open_transactions().next() != Some(oldest),
        others_open: log.open_transactions().filter(|open| *open != oldest).count(),
        coordinators: Vec::new(),
        coordinator_brokers: Vec::new(),
    })
}

fn epoch_starts(log: &Log) -> Vec<EpochStart> {
    let mut starts = Vec::new();
    let mut end = log.log_end();
    while let Some(epoch) = end.epoch.filter(|_| end.offset > log.start() && starts.len() < EPOCHS) {
        end = log.epoch_end(LeaderEpoch(epoch.0 - 1));
        starts.push(EpochStart { epoch, start: end.offset.max(log.start()) });
    }
    starts.reverse();
    starts
}
