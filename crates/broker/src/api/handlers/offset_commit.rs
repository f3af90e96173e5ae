//! OffsetCommit stores a group's offsets.

use std::time::Duration;

use kafka_protocol::messages::offset_commit_response::{OffsetCommitResponsePartition, OffsetCommitResponseTopic};
use kafka_protocol::messages::{OffsetCommitRequest, OffsetCommitResponse};

use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::groups::identity;
use crate::api::offset_commits::{self, position};
use crate::api::request::RequestContext;
use crate::group::state::Commit;

pub struct OffsetCommit;

impl Api for OffsetCommit {
    type Request = OffsetCommitRequest;

    const VERSIONS: Versions = Versions::new(1, 9);
    const ACCESS: Access = Access::PerResource("Read on the group, and Read on the topic");

    fn error_response(request: &OffsetCommitRequest, _: i16, error: &mut ApiError) -> OffsetCommitResponse {
        respond(request, || error.code)
    }

    async fn handle(cx: &RequestContext<'_>, request: OffsetCommitRequest) -> OffsetCommitResponse {
        let topics = request.topics.iter().map(|topic| {
            let positions = topic.partitions.iter().map(|it| {
                (
                    it.partition_index,
                    position(it.committed_offset, it.committed_leader_epoch, it.committed_metadata.as_deref()),
                )
            });
            (topic.name.as_str().into(), positions.collect())
        });
        let commit = Commit {
            member: identity(&request.member_id, request.group_instance_id.as_deref()),
            generation: request.generation_id_or_member_epoch,
            retention: request.retention_time_ms.try_into().ok().map(Duration::from_millis),
            topics: topics.collect(),
            transaction: None,
        };
        respond(&request, offset_commits::commit(cx, &request.group_id, commit).await)
    }
}

fn respond(request: &OffsetCommitRequest, mut next_code: impl FnMut() -> i16) -> OffsetCommitResponse {
    let topics = request.topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|it| {
            OffsetCommitResponsePartition::default()
                .with_partition_index(it.partition_index)
                .with_error_code(next_code())
        });
        OffsetCommitResponseTopic::default().with_name(topic.name.clone()).with_partitions(partitions.collect())
    });
    OffsetCommitResponse::default().with_topics(topics.collect())
}
