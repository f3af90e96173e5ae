//! What the group APIs share.
//!
//! A decoded request shares its connection's buffer, so the handlers copy whatever the coordinator may keep.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::{Stream, StreamExt, stream};
use highwater_metadata::TopicId;
use highwater_metadata::access::{Operation, Resource};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::GroupId;
use tokio::sync::SemaphorePermit;

use super::catch_up::{Freshness, LONG_CATCH_UP};
use super::coordinator_routing::{RequestKind, send_to_coordinator};
use super::request::RequestContext;
use crate::error::PartitionError;
use crate::group::Command;
use crate::group::state::{ClientIdentity, GroupRequest, GroupResponse, GroupResult, MemberIdentity, TopicName};

/// A response about several groups takes no more of them once it has this many bytes.
pub const FULL_RESPONSE_BYTES: usize = 16 << 20;
/// The remaining groups get this error, so that clients ask again for only those.
pub const RESPONSE_FULL: ResponseError = ResponseError::CoordinatorLoadInProgress;
/// How many groups of one request are at their coordinators at once.
const IN_FLIGHT: usize = 256;

/// Checks the ACL that the request needs on the group, and sends the request to the group's coordinator.
pub async fn send_to_group(cx: &RequestContext<'_>, group: &str, request: GroupRequest) -> GroupResult {
    let operation = match request {
        GroupRequest::Join(_)
        | GroupRequest::Sync(_)
        | GroupRequest::Heartbeat { .. }
        | GroupRequest::Leave(_)
        | GroupRequest::ConsumerHeartbeat(_)
        | GroupRequest::Commit(_) => Operation::Read,
        GroupRequest::Fetch { .. } | GroupRequest::Describe | GroupRequest::Explain => Operation::Describe,
        GroupRequest::DeleteOffsets(_) | GroupRequest::Delete => Operation::Delete,
    };
    cx.client.require(operation, Resource::Group(group))?;
    let kind = match request {
        GroupRequest::Fetch { stable: false, .. } => RequestKind::PlainOffsetFetch,
        GroupRequest::Heartbeat { .. } | GroupRequest::ConsumerHeartbeat(_) => RequestKind::Heartbeat,
        _ => RequestKind::Other,
    };
    let command = |reply| Command::Request { group: group.into(), request, reply };
    send_to_coordinator(cx, &cx.services.groups.runtime, group, kind, command).await
}

/// Sends the request to each group. A group that is named twice is answered once, so that a small request cannot make a
/// huge response.
pub fn send_to_each_group(
    cx: &RequestContext<'_>,
    mut groups: Vec<GroupId>,
    request: GroupRequest,
) -> impl Stream<Item = (GroupId, GroupResult)> {
    let mut seen = BTreeSet::new();
    groups.retain(|group| seen.insert(group.clone()));
    let asks = stream::iter(groups).map(move |group| {
        let request = request.clone();
        async move {
            let outcome = send_to_group(cx, &group, request).await;
            (group, outcome)
        }
    });
    asks.buffered(IN_FLIGHT)
}

pub fn code<T>(result: &Result<T, ResponseError>) -> i16 {
    result.as_ref().err().map_or(0, ResponseError::code)
}

/// Returns a function that yields the error code of each item in turn. If the whole request failed, every item gets its
/// code.
pub fn item_codes(outcome: GroupResult) -> impl FnMut() -> i16 {
    let whole = code(&outcome);
    let mut items = if let Ok(GroupResponse::Each(items)) = outcome { items } else { Vec::new() }.into_iter();
    move || items.next().map_or(whole, |item| code(&item))
}

/// Returns whether the client may read each topic. Only the readable topics are passed to the coordinator.
pub fn readable<'a>(cx: &RequestContext<'_>, topics: impl Iterator<Item = &'a str>) -> Vec<bool> {
    topics.map(|topic| cx.client.require(Operation::Read, Resource::Topic(topic)).is_ok()).collect()
}

/// Returns a function that yields the error code of each partition, given whether its topic is [`readable`].
pub fn partition_codes(outcome: GroupResult) -> impl FnMut(bool) -> i16 {
    let group_denied = matches!(outcome, Err(ResponseError::GroupAuthorizationFailed));
    let mut next_code = item_codes(outcome);
    move |readable| if readable || group_denied { next_code() } else { ResponseError::TopicAuthorizationFailed.code() }
}

pub fn identity(member_id: &str, instance: Option<&str>) -> MemberIdentity {
    MemberIdentity { id: member_id.into(), instance: instance.map(Arc::from) }
}

pub fn client_identity(cx: &RequestContext<'_>) -> ClientIdentity {
    let id = cx.header.client_id.as_deref().unwrap_or_default();
    ClientIdentity {
        // The client id is stored in a protocol string, and replacing invalid UTF-8 may have made it too long for one.
        id: id[..id.floor_char_boundary(i16::MAX as usize)].into(),
        host: format!("/{}", cx.client.peer.ip().to_canonical()).into(),
        principal: cx.client.principal.clone(),
    }
}

/// Returns the name of each topic that a request gives by id, or the error for its partitions.
pub async fn topic_names(
    cx: &RequestContext<'_>,
    operation: Operation,
    ids: Vec<TopicId>,
) -> Vec<Result<TopicName, ResponseError>> {
    let look_up = |unknown| {
        let snapshot = cx.services.snapshot();
        let names = ids.iter().map(|id| match cx.client.permissions(&snapshot).topic(operation, *id) {
            Ok(local) => Ok(local.topic.name.clone()),
            Err(PartitionError::UnknownTopicId) => Err(unknown),
            Err(error) => Err(error.response_error()),
        });
        names.collect::<Vec<_>>()
    };
    let names = look_up(ResponseError::UnknownTopicId);
    if !names.contains(&Err(ResponseError::UnknownTopicId)) {
        return names;
    }
    match cx.catch_up(LONG_CATCH_UP).await {
        Freshness::Behind => look_up(ResponseError::CoordinatorLoadInProgress),
        Freshness::Current | Freshness::Unknown => look_up(ResponseError::UnknownTopicId),
    }
}

pub fn unexpected(answer: &impl std::fmt::Debug) -> ! {
    unreachable!("the coordinator gave the answer to another kind of request: {answer:?}")
}

/// A response about several groups grows while it waits for their shards, and is charged to its connection only when it
/// is complete. So only a few are built at a time.
pub async fn permit_for<'a>(cx: &RequestContext<'a>, groups: usize) -> Option<SemaphorePermit<'a>> {
    if groups > 1 { cx.services.multi_group_responses.acquire().await.ok() } else { None }
}
