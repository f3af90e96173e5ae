//! OffsetCommit stores a group's offsets.

use std::time::Duration;

use highwater_metadata::TopicId;
use highwater_metadata::access::{Operation, Resource};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_commit_response::{OffsetCommitResponsePartition, OffsetCommitResponseTopic};
use kafka_protocol::messages::{OffsetCommitRequest, OffsetCommitResponse};

use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::groups::{identity, topic_names};
use crate::api::offset_commits::{self, position};
use crate::api::request::RequestContext;
use crate::group::state::Commit;

const MEMBER_EPOCHS_SINCE: i16 = 9;
const TOPIC_IDS_SINCE: i16 = 10;

pub struct OffsetCommit;

impl Api for OffsetCommit {
    type Request = OffsetCommitRequest;

    const VERSIONS: Versions = Versions::new(1, 10);
    const ACCESS: Access = Access::PerResource("Read on the group, and Read on the topic");

    fn error_response(request: &OffsetCommitRequest, _: i16, error: &mut ApiError) -> OffsetCommitResponse {
        respond(request, || error.code)
    }

    async fn handle(cx: &RequestContext<'_>, request: OffsetCommitRequest) -> OffsetCommitResponse {
        // A client that may not use the group learns nothing about the topics.
        if let Err(denied) = cx.client.require(Operation::Read, Resource::Group(&request.group_id)) {
            return respond(&request, || ResponseError::from(denied).code());
        }
        let ids = (cx.version >= TOPIC_IDS_SINCE).then(|| request.topics.iter().map(|topic| TopicId(topic.topic_id)));
        let names = match ids.clone() {
            Some(ids) => topic_names(cx, Operation::Read, ids.collect()).await,
            None => request.topics.iter().map(|topic| Ok(topic.name.as_str().into())).collect(),
        };
        let topics = request.topics.iter().zip(&names).filter_map(|(topic, name)| {
            let positions = topic.partitions.iter().map(|it| {
                (
                    it.partition_index,
                    position(it.committed_offset, it.committed_leader_epoch, it.committed_metadata.as_deref()),
                )
            });
            Some((name.clone().ok()?, positions.collect()))
        });
        let commit = Commit {
            member: identity(&request.member_id, request.group_instance_id.as_deref()),
            generation: request.generation_id_or_member_epoch,
            knows_member_epochs: cx.version >= MEMBER_EPOCHS_SINCE,
            retention: request.retention_time_ms.try_into().ok().map(Duration::from_millis),
            topics: topics.collect(),
            topic_ids: ids.map(Iterator::collect),
            transaction: None,
        };
        let mut next_code = offset_commits::commit(cx, &request.group_id, commit).await;
        let topics = request.topics.iter().zip(names);
        let mut errors = topics.flat_map(|(topic, name)| std::iter::repeat_n(name.err(), topic.partitions.len()));
        respond(&request, || errors.next().flatten().map_or_else(&mut next_code, |error| error.code()))
    }
}

fn respond(request: &OffsetCommitRequest, mut next_code: impl FnMut() -> i16) -> OffsetCommitResponse {
    let topics = request.topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|it| {
            OffsetCommitResponsePartition::default()
                .with_partition_index(it.partition_index)
                .with_error_code(next_code())
        });
        OffsetCommitResponseTopic::default()
            .with_name(topic.name.clone())
            .with_topic_id(topic.topic_id)
            .with_partitions(partitions.collect())
    });
    OffsetCommitResponse::default().with_topics(topics.collect())
}
