//! OffsetCommit stores a group's offsets.

use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::Offset;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_commit_response::{OffsetCommitResponsePartition, OffsetCommitResponseTopic};
use kafka_protocol::messages::{OffsetCommitRequest, OffsetCommitResponse};

use crate::api::catch_up::{Freshness, LONG_CATCH_UP};
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::groups::{identity, partition_codes, readable, send_to_group};
use crate::api::request::RequestContext;
use crate::group::state::{Commit, GroupRequest, GroupResponse, OffsetAndMetadata};

pub struct OffsetCommit;

impl Api for OffsetCommit {
    type Request = OffsetCommitRequest;

    const VERSIONS: Versions = Versions::new(1, 9);
    const ACCESS: Access = Access::PerResource("Read on the group, and Read on the topic");

    fn error_response(request: &OffsetCommitRequest, _: i16, error: &mut ApiError) -> OffsetCommitResponse {
        let failed = OffsetCommitResponsePartition::default().with_error_code(error.code);
        let topics = request.topics.iter().map(|topic| {
            let partitions = topic.partitions.iter().map(|it| failed.clone().with_partition_index(it.partition_index));
            OffsetCommitResponseTopic::default().with_name(topic.name.clone()).with_partitions(partitions.collect())
        });
        OffsetCommitResponse::default().with_topics(topics.collect())
    }

    async fn handle(cx: &RequestContext<'_>, request: OffsetCommitRequest) -> OffsetCommitResponse {
        let readable = readable(cx, request.topics.iter().map(|topic| topic.name.as_str()));
        let is_behind =
            names_unknown_partition(cx, &request, &readable) && cx.catch_up(LONG_CATCH_UP).await == Freshness::Behind;
        let topics = request.topics.iter().zip(&readable).filter(|(_, readable)| **readable).map(|(topic, _)| {
            let positions = topic.partitions.iter().map(|partition| {
                let metadata = partition.committed_metadata.as_deref().filter(|metadata| !metadata.is_empty());
                let position = OffsetAndMetadata {
                    offset: Offset(partition.committed_offset),
                    leader_epoch: partition.committed_leader_epoch,
                    metadata: metadata.map(Arc::from).unwrap_or_default(),
                };
                (partition.partition_index, position)
            });
            (topic.name.as_str().into(), positions.collect())
        });
        let commit = Commit {
            member: identity(&request.member_id, request.group_instance_id.as_deref()),
            generation: request.generation_id_or_member_epoch,
            retention: request.retention_time_ms.try_into().ok().map(Duration::from_millis),
            topics: topics.collect(),
        };
        let mut outcome = send_to_group(cx, &request.group_id, GroupRequest::Commit(commit)).await;
        if is_behind && let Ok(GroupResponse::Each(results)) = &mut outcome {
            // Java's consumer treats an unknown topic as a fatal error.
            let unknown = results.iter_mut().filter(|result| **result == Err(ResponseError::UnknownTopicOrPartition));
            unknown.for_each(|result| *result = Err(ResponseError::CoordinatorLoadInProgress));
        }
        let mut next_code = partition_codes(outcome);
        let topics = request.topics.into_iter().zip(readable).map(|(topic, readable)| {
            let partitions = topic.partitions.iter().map(|it| {
                OffsetCommitResponsePartition::default()
                    .with_partition_index(it.partition_index)
                    .with_error_code(next_code(readable))
            });
            OffsetCommitResponseTopic::default().with_partitions(partitions.collect()).with_name(topic.name)
        });
        OffsetCommitResponse::default().with_topics(topics.collect())
    }
}

fn names_unknown_partition(cx: &RequestContext<'_>, request: &OffsetCommitRequest, readable: &[bool]) -> bool {
    let snapshot = cx.services.snapshot();
    request.topics.iter().zip(readable).filter(|(_, readable)| **readable).any(|(wanted, _)| {
        let topic = snapshot.image.topic_named(&wanted.name);
        topic.is_none_or(|topic| wanted.partitions.iter().any(|it| topic.partition(it.partition_index).is_none()))
    })
}
