//! What the group APIs share.
//!
//! A decoded request shares its connection's buffer, so the handlers copy whatever the coordinator may keep.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::{Stream, StreamExt, stream};
use highwater_metadata::access::{Operation, Resource};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::GroupId;
use tokio::sync::SemaphorePermit;

use super::group_routing::send_to_coordinator;
use super::request::Call;
use crate::group::state::{Answer, Identity, Outcome, Request};

/// A response about several groups takes no more of them once it has this many bytes.
pub const FULL_RESPONSE_BYTES: usize = 16 << 20;
/// What the rest get. Clients then ask again for just those.
pub const RESPONSE_FULL: ResponseError = ResponseError::CoordinatorLoadInProgress;
/// How many groups of one request are at their coordinators at once.
const IN_FLIGHT: usize = 256;

/// The way to a coordinator, for those who have the right that the request takes.
pub async fn ask(call: &Call<'_>, group: &str, request: Request) -> Outcome {
    let operation = match request {
        Request::Join(_) | Request::Sync(_) | Request::Heartbeat { .. } | Request::Leave(_) | Request::Commit(_) => {
            Operation::Read
        }
        Request::Fetch { .. } | Request::Describe => Operation::Describe,
        Request::DeleteOffsets(_) | Request::Delete => Operation::Delete,
    };
    call.caller.require(operation, Resource::Group(group))?;
    send_to_coordinator(call, group, request).await
}

/// A group that is named twice is answered once, so that a small request cannot make a huge response.
pub fn ask_each(call: &Call<'_>, mut groups: Vec<GroupId>, request: Request) -> impl Stream<Item = (GroupId, Outcome)> {
    let mut seen = BTreeSet::new();
    groups.retain(|group| seen.insert(group.clone()));
    let asks = stream::iter(groups).map(move |group| {
        let request = request.clone();
        async move {
            let outcome = ask(call, &group, request).await;
            (group, outcome)
        }
    });
    asks.buffered(IN_FLIGHT)
}

pub fn code<T>(result: &Result<T, ResponseError>) -> i16 {
    result.as_ref().err().map_or(0, ResponseError::code)
}

/// The error code of each item of a request, which is the request's own if that failed as a whole.
pub fn item_codes(outcome: Outcome) -> impl FnMut() -> i16 {
    let whole = code(&outcome);
    let mut items = if let Ok(Answer::Each(items)) = outcome { items } else { Vec::new() }.into_iter();
    move || items.next().map_or(whole, |item| code(&item))
}

/// Whether the caller may read each topic. The coordinator hears only of those that it may.
pub fn readable<'a>(call: &Call<'_>, topics: impl Iterator<Item = &'a str>) -> Vec<bool> {
    topics.map(|topic| call.caller.require(Operation::Read, Resource::Topic(topic)).is_ok()).collect()
}

/// The error code of each partition, given whether its topic is [`readable`].
pub fn partition_codes(outcome: Outcome) -> impl FnMut(bool) -> i16 {
    let group_denied = matches!(outcome, Err(ResponseError::GroupAuthorizationFailed));
    let mut next_code = item_codes(outcome);
    move |readable| if readable || group_denied { next_code() } else { ResponseError::TopicAuthorizationFailed.code() }
}

pub fn identity(member_id: &str, instance: Option<&str>) -> Identity {
    Identity { id: member_id.into(), instance: instance.map(Arc::from) }
}

pub fn unexpected(answer: &Answer) -> ! {
    unreachable!("the coordinator gave the answer to another kind of request: {answer:?}")
}

/// An answer about several groups grows while it waits for their coordinators, and is charged to its connection only
/// once it is complete. So only a few are made at a time.
pub async fn turn_for<'a>(call: &Call<'a>, groups: usize) -> Option<SemaphorePermit<'a>> {
    if groups > 1 { call.services.multi_group_responses.acquire().await.ok() } else { None }
}
