//! DeleteRecords raises a partition's log start offset, so that no clean election can lower it again.

use std::sync::Arc;

use highwater_metadata::access::Operation;
use highwater_metadata::{LeaderEpoch, Offset};
use kafka_protocol::messages::delete_records_request::DeleteRecordsPartition;
use kafka_protocol::messages::delete_records_response::{DeleteRecordsPartitionResult, DeleteRecordsTopicResult};
use kafka_protocol::messages::{DeleteRecordsRequest, DeleteRecordsResponse};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use crate::api::admin::LEAST_ADMIN_TIMEOUT;
use crate::api::convert::millis;
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::request::Call;
use crate::error::PartitionError;
use crate::partition::{Partition, State};
use crate::view::LocalTopic;

const HIGH_WATERMARK: i64 = -1;

/// A log start that the leader of `epoch` has raised, and that the ISR has yet to make durable.
struct Deletion {
    partition: Arc<Partition>,
    epoch: LeaderEpoch,
    start: Offset,
}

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

    async fn handle(call: &Call<'_>, request: DeleteRecordsRequest) -> DeleteRecordsResponse {
        let deadline = Instant::now() + millis(request.timeout_ms).max(LEAST_ADMIN_TIMEOUT);
        let view = call.context.view();
        // All begin before any is waited for, so that their flushes overlap.
        let begun = request.topics.iter().map(|topic| {
            let found = call.caller.access(&view).topic_named(Operation::Delete, &topic.name);
            topic.partitions.iter().map(|wanted| Deletion::begin(found.clone()?, wanted)).collect::<Vec<_>>()
        });
        let begun: Vec<_> = begun.collect();
        drop(view);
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

impl Deletion {
    fn begin(topic: &LocalTopic, wanted: &DeleteRecordsPartition) -> Result<Self, PartitionError> {
        if topic.topic.is_internal() {
            return Err(PartitionError::InternalTopic);
        }
        let partition = topic.serving(wanted.partition_index)?;
        partition.update(|state, _| {
            let epoch = state.check_leader(None)?;
            if !topic.settings.delete {
                return Err(PartitionError::CompactedOnly);
            }
            let start = match Offset(wanted.offset) {
                Offset(HIGH_WATERMARK) => state.latest_offset()?,
                start if (Offset(0)..=state.replica.high_watermark()).contains(&start) => start,
                // A new leader cannot tell yet whether the offset is committed.
                _ => return state.latest_offset().and(Err(PartitionError::OffsetOutOfRange)),
            };
            state.log.advance_start(start);
            // Deleting records is one way out of a full disk.
            partition.start_flush_on_full_disk(state);
            Ok(Self { partition: partition.clone(), epoch, start })
        })
    }

    async fn finish(self, deadline: Instant) -> Result<Offset, PartitionError> {
        let watcher = Arc::new(Notify::new());
        loop {
            let outcome = self.partition.update(|state, _| {
                state.watch(&watcher);
                self.outcome(state)
            });
            match outcome {
                Some(outcome) => return outcome,
                None => timeout_at(deadline, watcher.notified()).await.map_err(|_| PartitionError::TimedOut)?,
            }
        }
    }

    fn outcome(&self, state: &State) -> Option<Result<Offset, PartitionError>> {
        if state.replica.leads() != Some(self.epoch) {
            return Some(Err(PartitionError::NotLeader));
        }
        let low_watermark = state.replica.low_watermark().filter(|reached| *reached >= self.start)?;
        // Below the minimum, replicas outside the ISR may be elected too, and they still have the records.
        let is_final = state.replica.state().has_min_isr();
        Some(if is_final { Ok(low_watermark) } else { Err(PartitionError::NotEnoughReplicasAfterAppend) })
    }
}
