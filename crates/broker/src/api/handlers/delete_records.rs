//! DeleteRecords raises a partition's log start offset, so that no clean election can lower it again.

use highwater_metadata::Offset;
use highwater_metadata::access::Operation;
use kafka_protocol::messages::delete_records_request::DeleteRecordsPartition;
use kafka_protocol::messages::delete_records_response::{DeleteRecordsPartitionResult, DeleteRecordsTopicResult};
use kafka_protocol::messages::{DeleteRecordsRequest, DeleteRecordsResponse};
use tokio::time::Instant;

use crate::api::admin::MIN_ADMIN_TIMEOUT;
use crate::api::convert::millis;
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::request::RequestContext;
use crate::error::PartitionError;
use crate::replication::{Deletion, LocalTopic};

const HIGH_WATERMARK: i64 = -1;

pub struct DeleteRecords;

impl Api for DeleteRecords {
    type Request = DeleteRecordsRequest;

    const VERSIONS: Versions = Versions::new(0, 2);
    const ACCESS: Access = Access::PerResource("Delete on the topic");

    fn error_response(request: &DeleteRecordsRequest, _: i16, error: &mut ApiError) -> DeleteRecordsResponse {
        let failed = DeleteRecordsPartitionResult::default().with_error_code(error.code).with_low_watermark(-1);
        let topics = request.topics.iter().map(|topic| {
            let partitions = topic.partitions.iter().map(|it| failed.clone().with_partition_index(it.partition_index));
            DeleteRecordsTopicResult::default().with_name(topic.name.clone()).with_partitions(partitions.collect())
        });
        DeleteRecordsResponse::default().with_topics(topics.collect())
    }

    async fn handle(cx: &RequestContext<'_>, request: DeleteRecordsRequest) -> DeleteRecordsResponse {
        let deadline = Instant::now() + millis(request.timeout_ms).max(MIN_ADMIN_TIMEOUT);
        let snapshot = cx.services.snapshot();
        // All deletions start before any is awaited, so that their flushes overlap.
        let begun = request.topics.iter().map(|topic| {
            let found = cx.client.permissions(&snapshot).topic_named(Operation::Delete, &topic.name);
            topic.partitions.iter().map(|wanted| begin(found.clone()?, wanted)).collect::<Vec<_>>()
        });
        let begun: Vec<_> = begun.collect();
        drop(snapshot);
        let mut topics = Vec::new();
        for (topic, deletions) in request.topics.into_iter().zip(begun) {
            let mut partitions = Vec::new();
            for (wanted, deletion) in topic.partitions.iter().zip(deletions) {
                let result = DeleteRecordsPartitionResult::default().with_partition_index(wanted.partition_index);
                partitions.push(match async { deletion?.finish(deadline).await }.await {
                    Ok(low_watermark) => result.with_low_watermark(low_watermark.0),
                    Err(error) => result.with_low_watermark(-1).with_error_code(error.code()),
                });
            }
            topics.push(DeleteRecordsTopicResult::default().with_name(topic.name).with_partitions(partitions));
        }
        DeleteRecordsResponse::default().with_topics(topics)
    }
}

fn begin(topic: &LocalTopic, wanted: &DeleteRecordsPartition) -> Result<Deletion, PartitionError> {
    if topic.topic.is_internal() {
        return Err(PartitionError::InternalTopic);
    }
    let before = (wanted.offset != HIGH_WATERMARK).then_some(Offset(wanted.offset));
    topic.leader_partition(wanted.partition_index)?.delete_records(before, topic.settings.delete)
}
