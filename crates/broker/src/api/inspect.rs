//! The private API: events, partitions and replicas, for Highwater's own tools.

use std::sync::Arc;
use std::time::Duration;

use highwater_log::Log;
use highwater_metadata::access::{Operation, Resource};
use highwater_metadata::query::{
    Answer, EpochStart, EventsQuery, FollowerReport, Leading, Query, QueryError, ReplicaReport, Response, Source,
};
use highwater_metadata::words::Excerpt;
use highwater_metadata::{Event, LeaderEpoch, Moment, PartitionId, Reason};
use highwater_wire::WireError;
use tokio::time::timeout;

use super::request::{Call, Caller};
use super::response_buffer::Output;
use super::services::ApiServices;
use crate::env::wall_clock;
use crate::replication::{State, View};

const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// How many of a log's leader epochs are reported, from the latest back.
const EPOCHS: usize = 64;

pub async fn serve(call: &Call<'_>, json: &[u8], out: &mut Output) -> Result<(), WireError> {
    let (caller, listener) = (Some(call.caller), Some(&*call.caller.listener));
    let result = async { answer(call.services, Query::from_json(json)?, listener, caller).await }.await;
    let json = Response::new(result).to_json();
    highwater_wire::private::encode_response(&mut out.buffer, call.header.correlation_id, &json)
}

/// Without a `caller`, no ACLs apply.
pub async fn answer(
    services: &ApiServices,
    query: Query,
    listener: Option<&str>,
    caller: Option<&Caller>,
) -> Result<Answer, QueryError> {
    if let (Some(caller), Some(topic)) = (caller, query.topic()) {
        let refusal = |denied| QueryError::Denied { problem: format!("{denied} {}", Excerpt(topic)) };
        caller.require(Operation::Describe, Resource::Topic(topic)).map_err(refusal)?;
    }
    if let Query::Events(query) = &query {
        await_events(services, query, caller).await;
    }
    let view = services.view();
    // Before and after its run, a broker's view is empty, which must not be taken for the cluster's state.
    if !services.is_serving() {
        return Err(QueryError::NotReady);
    }
    let rights = &rights(caller, &view);
    let source = Source { image: &view.image, broker: services.node_id, time: wall_clock(), listener, rights };
    Ok(match query {
        Query::Events(query) => {
            let mut page = source.events(&query);
            if caller.is_some_and(|caller| !caller.access(&view).may_describe_every_topic()) {
                page.events.iter_mut().for_each(hide_clients_words);
            }
            Answer::Events(page)
        }
        Query::Overview(query) => Answer::Overview(source.overview(&query)),
        Query::Partitions(query) => Answer::Partitions(source.partitions(&query)?),
        Query::Partition(query) => {
            let mut report = Box::new(source.partition(&query)?);
            // A truncation holds the replica's lock while it waits for the disk.
            if let Some(replica) = view.replica(PartitionId { topic: report.topic_id, index: report.index }).cloned() {
                let (lag_limit, now) = (services.config.lag_limit, services.env.clock.now());
                let look = move || replica.inspect(|state| describe(state, lag_limit, now));
                report.replica = Some(services.env.blocking(look).await);
            }
            Answer::Partition(report)
        }
    })
}

/// Java's consumer names topics when it says why it joins again.
fn hide_clients_words(event: &mut Arc<Event>) {
    if let Reason::MemberRejoined { member, detail: Some(_) } = &event.reason {
        Arc::make_mut(event).reason = Reason::MemberRejoined { member: member.clone(), detail: None };
    }
}

fn rights<'a>(caller: Option<&'a Caller>, view: &'a View) -> impl Fn(Operation, Resource<'_>) -> bool + Sync {
    move |operation, resource| caller.is_none_or(|caller| caller.access(view).allows(operation, resource))
}

/// An event that the caller may not see does not end the wait.
async fn await_events(services: &ApiServices, query: &EventsQuery, caller: Option<&Caller>) {
    let mut seen = query.after;
    let has_news = |view: &View| {
        let history = &view.image.history;
        let found = history.since(seen).into_iter().any(|event| query.matches(event, &rights(caller, view)));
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

fn describe(state: &State, lag_limit: Duration, now: Moment) -> ReplicaReport {
    let (log, replica) = (&state.log, &state.replica);
    let millis = |duration: Duration| u64::try_from(duration.as_millis()).unwrap_or(u64::MAX);
    let followers = replica.peers().map(|peer| FollowerReport {
        id: peer.id,
        subscribed: peer.subscribed,
        stored: peer.progress.map(|progress| progress.stored),
        late_ms: peer.late_since.map(|since| millis(now - since)),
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
    let (mut starts, mut end) = (Vec::new(), log.log_end());
    while let Some(epoch) = end.epoch.filter(|_| end.offset > log.start() && starts.len() < EPOCHS) {
        end = log.epoch_end(LeaderEpoch(epoch.0 - 1));
        starts.push(EpochStart { epoch, start: end.offset.max(log.start()) });
    }
    starts.reverse();
    starts
}
