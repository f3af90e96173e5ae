//! What OffsetCommit and TxnOffsetCommit share.

use std::sync::Arc;

use highwater_metadata::Offset;
use kafka_protocol::ResponseError;

use super::catch_up::{Freshness, LONG_CATCH_UP};
use super::groups::{partition_codes, readable, send_to_group};
use super::request::RequestContext;
use super::transactions::close_abandoned;
use crate::group::state::{Commit, GroupRequest, GroupResponse, OffsetAndMetadata};

pub fn position(offset: i64, leader_epoch: i32, metadata: Option<&str>) -> OffsetAndMetadata {
    let metadata = metadata.filter(|metadata| !metadata.is_empty()).map(Arc::from).unwrap_or_default();
    OffsetAndMetadata { offset: Offset(offset), leader_epoch, metadata }
}

/// Commits the offsets of the topics that the client may read. Returns the error code of each partition in turn.
pub async fn commit(cx: &RequestContext<'_>, group: &str, mut commit: Commit) -> impl FnMut() -> i16 + use<> {
    let readable = readable(cx, commit.topics.iter().map(|(topic, _)| &**topic));
    let counts = commit.topics.iter().map(|(_, positions)| positions.len());
    let per_partition = counts.zip(&readable).flat_map(|(count, &readable)| std::iter::repeat_n(readable, count));
    let mut per_partition = per_partition.collect::<Vec<_>>().into_iter();
    let mut readable = readable.into_iter();
    commit.topics.retain(|_| readable.next() == Some(true));

    let is_behind = names_unknown_partition(cx, &commit) && cx.catch_up(LONG_CATCH_UP).await == Freshness::Behind;
    let mut outcome = send_to_group(cx, group, GroupRequest::Commit(commit)).await;
    match &mut outcome {
        Ok(GroupResponse::Each(results)) if is_behind => {
            // Java's consumer treats an unknown topic as a fatal error.
            let unknown = results.iter_mut().filter(|result| **result == Err(ResponseError::UnknownTopicOrPartition));
            unknown.for_each(|result| *result = Err(ResponseError::CoordinatorLoadInProgress));
        }
        Ok(GroupResponse::AbandonedConnection) => outcome = Err(close_abandoned(cx)),
        _ => {}
    }
    let mut next_code = partition_codes(outcome);
    move || next_code(per_partition.next() == Some(true))
}

fn names_unknown_partition(cx: &RequestContext<'_>, commit: &Commit) -> bool {
    let snapshot = cx.services.snapshot();
    commit.topics.iter().any(|(name, positions)| {
        let topic = snapshot.image.topic_named(name);
        topic.is_none_or(|topic| positions.iter().any(|(index, _)| topic.partition(*index).is_none()))
    })
}
