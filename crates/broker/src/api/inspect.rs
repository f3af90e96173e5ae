//! The private API: events, partitions and replicas, for Highwater's own tools.

use std::sync::Arc;
use std::time::Duration;

use highwater_log::Log;
use highwater_metadata::access::{Operation, Resource};
use highwater_metadata::display::Excerpt;
use highwater_metadata::query::{
    Answer, EpochStart, EventsQuery, FollowerReport, Leading, Query, QueryError, ReplicaReport, Response, Source,
};
use highwater_metadata::{Event, LeaderEpoch, MonotonicTime, PartitionId, Reason};
use highwater_wire::WireError;
use tokio::time::timeout;

use super::request::{ClientConnection, RequestContext};
use super::response_buffer::ResponseBuffer;
use super::services::ApiServices;
use crate::replication::{BrokerSnapshot, PartitionState};

const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// How many of a log's leader epochs are reported, from the latest back.
const EPOCHS: usize = 64;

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
    let snapshot = services.snapshot();
    // The snapshot of a starting or stopped broker is incomplete, and must not be reported as the cluster's state.
    if !services.is_serving() {
        return Err(QueryError::NotReady);
    }
    let rights = &rights(client, &snapshot);
    let source =
        Source { image: &snapshot.image, broker: services.node_id, time: services.env.wall_clock(), listener, rights };
    Ok(match query {
        Query::Events(query) => {
            let mut page = source.events(&query);
            if client.is_some_and(|client| !client.permissions(&snapshot).may_describe_every_topic()) {
                page.events.iter_mut().for_each(hide_rejoin_reason);
            }
            Answer::Events(page)
        }
        Query::Overview(query) => Answer::Overview(source.overview(&query)),
        Query::Partitions(query) => Answer::Partitions(source.partitions(&query)?),
        Query::Partition(query) => {
            let mut report = Box::new(source.partition(&query)?);
            // A truncation holds the replica's lock while it waits for the disk.
            if let Some(replica) =
                snapshot.replica(PartitionId { topic: report.topic_id, index: report.index }).cloned()
            {
                let lag_limit = services.config.lag_limit;
                let now = services.env.clock.now();
                let look = move || replica.inspect(|state| describe(state, lag_limit, now));
                report.replica = Some(services.env.blocking(look).await);
            }
            Answer::Partition(report)
        }
    })
}

/// Java's consumer names topics when it says why it joins again.
fn hide_rejoin_reason(event: &mut Arc<Event>) {
    if let Reason::MemberRejoined { member, detail: Some(_) } = &event.reason {
        Arc::make_mut(event).reason = Reason::MemberRejoined { member: member.clone(), detail: None };
    }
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
        }),
    }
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
