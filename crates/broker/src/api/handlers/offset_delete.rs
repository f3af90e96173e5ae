//! OffsetDelete deletes a group's offsets in topics that it does not subscribe to.

use kafka_protocol::messages::offset_delete_response::{OffsetDeleteResponsePartition, OffsetDeleteResponseTopic};
use kafka_protocol::messages::{OffsetDeleteRequest, OffsetDeleteResponse};

use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::groups::{code, partition_codes, readable, send_to_group};
use crate::api::request::RequestContext;
use crate::group::state::GroupRequest;

pub struct OffsetDelete;

impl Api for OffsetDelete {
    type Request = OffsetDeleteRequest;

    const VERSIONS: Versions = Versions::new(0, 0);
    const ACCESS: Access = Access::PerResource("Delete on the group, and Read on the topic");

    fn error_response(_: &OffsetDeleteRequest, _: i16, error: &mut ApiError) -> OffsetDeleteResponse {
        OffsetDeleteResponse::default().with_error_code(error.code)
    }

    async fn handle(cx: &RequestContext<'_>, request: OffsetDeleteRequest) -> OffsetDeleteResponse {
        let readable = readable(cx, request.topics.iter().map(|topic| topic.name.as_str()));
        let topics = request.topics.iter().zip(&readable).filter(|(_, readable)| **readable).map(|(topic, _)| {
            (topic.name.as_str().into(), topic.partitions.iter().map(|partition| partition.partition_index).collect())
        });
        let outcome = send_to_group(cx, &request.group_id, GroupRequest::DeleteOffsets(topics.collect())).await;
        if outcome.is_err() {
            return OffsetDeleteResponse::default().with_error_code(code(&outcome));
        }
        let mut next_code = partition_codes(outcome);
        let topics = request.topics.into_iter().zip(readable).map(|(topic, readable)| {
            let partitions = topic.partitions.iter().map(|it| {
                OffsetDeleteResponsePartition::default()
                    .with_partition_index(it.partition_index)
                    .with_error_code(next_code(readable))
            });
            OffsetDeleteResponseTopic::default().with_partitions(partitions.collect()).with_name(topic.name)
        });
        OffsetDeleteResponse::default().with_topics(topics.collect())
    }
}
