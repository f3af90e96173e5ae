//! ListOffsets finds the first or last offset of a partition, or the offset at a timestamp.

use std::collections::HashMap;
use std::sync::Arc;

use highwater_log::{SearchStep, TimeQuery, TimedOffset};
use highwater_metadata::access::Operation;
use highwater_metadata::{LeaderEpoch, Offset, Timestamp};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_offsets_request::ListOffsetsPartition;
use kafka_protocol::messages::list_offsets_response::{ListOffsetsPartitionResponse, ListOffsetsTopicResponse};
use kafka_protocol::messages::{ListOffsetsRequest, ListOffsetsResponse};

use crate::api::catch_up::SHORT_CATCH_UP;
use crate::api::convert::{isolation, known_epoch};
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::permissions::TopicLookup;
use crate::api::request::RequestContext;
use crate::api::services::ApiServices;
use crate::decompression::Purpose;
use crate::error::PartitionError;
use crate::replication::{Isolation, Partition};

const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
const MAX_TIMESTAMP: i64 = -3;
const EARLIEST_LOCAL: i64 = -4;
/// Below [`EARLIEST_LOCAL`] and down to this, the values concern tiered storage, which does not exist here.
const EARLIEST_PENDING_UPLOAD: i64 = -6;
const EPOCHS_SINCE: i16 = 4;
const OFFSET_NOT_AVAILABLE_SINCE: i16 = 5;

/// An offset, with the time and the leader epoch of its record where those apply.
type Listed = (Offset, Option<Timestamp>, Option<LeaderEpoch>);

pub struct ListOffsets;

impl Api for ListOffsets {
    type Request = ListOffsetsRequest;

    const VERSIONS: Versions = Versions::new(1, 11);
    const ACCESS: Access = Access::PerResource("Describe on the topic");

    fn error_response(request: &ListOffsetsRequest, _: i16, error: &mut ApiError) -> ListOffsetsResponse {
        let failed = ListOffsetsPartitionResponse::default().with_error_code(error.code);
        let topics = request.topics.iter().map(|topic| {
            let partitions = topic.partitions.iter().map(|it| failed.clone().with_partition_index(it.partition_index));
            ListOffsetsTopicResponse::default().with_name(topic.name.clone()).with_partitions(partitions.collect())
        });
        ListOffsetsResponse::default().with_topics(topics.collect())
    }

    async fn handle(cx: &RequestContext<'_>, request: ListOffsetsRequest) -> ListOffsetsResponse {
        let epochs = request.topics.iter().map(|topic| {
            (topic.name.as_str(), topic.partitions.iter().map(|it| (it.partition_index, it.current_leader_epoch)))
        });
        if cx.names_later_epoch(epochs) {
            cx.catch_up(SHORT_CATCH_UP).await;
        }
        let snapshot = cx.services.snapshot();
        let version = cx.version;
        let isolation = isolation(request.isolation_level);
        // A search by time reads records. As in Kafka, a partition that is named twice gets no answer.
        let mut repeated = HashMap::<_, HashMap<_, bool>>::new();
        for topic in &request.topics {
            let repeated = repeated.entry(&topic.name).or_default();
            for wanted in &topic.partitions {
                repeated.entry(wanted.partition_index).and_modify(|repeated| *repeated = true).or_default();
            }
        }
        let mut topics = Vec::new();
        for topic in &request.topics {
            let found = cx.client.permissions(&snapshot).topic_named(Operation::Describe, &topic.name);
            let repeated = &repeated[&topic.name];
            let mut listed = Vec::new();
            for wanted in &topic.partitions {
                let once =
                    |found| if repeated[&wanted.partition_index] { Err(PartitionError::Repeated) } else { Ok(found) };
                listed.push(list_offset(cx.services, found.clone().and_then(once), wanted, isolation, version).await);
            }
            topics.push(ListOffsetsTopicResponse::default().with_partitions(listed).with_name(topic.name.clone()));
        }
        ListOffsetsResponse::default().with_topics(topics)
    }
}

async fn list_offset(
    services: &ApiServices,
    topic: TopicLookup<'_>,
    wanted: &ListOffsetsPartition,
    isolation: Isolation,
    version: i16,
) -> ListOffsetsPartitionResponse {
    let response = ListOffsetsPartitionResponse::default().with_partition_index(wanted.partition_index);
    if wanted.timestamp < EARLIEST_PENDING_UPLOAD {
        return response.with_error_code(ResponseError::UnsupportedVersion.code());
    }
    match find_offset(services, topic, wanted, isolation).await {
        Ok(None) => response,
        Ok(Some((offset, time, epoch))) => response
            .with_offset(offset.0)
            .with_timestamp(time.map_or(-1, |time| time.0))
            .with_leader_epoch(epoch.filter(|_| version >= EPOCHS_SINCE).map_or(-1, |epoch| epoch.0)),
        Err(PartitionError::OffsetNotAvailable) if version < OFFSET_NOT_AVAILABLE_SINCE => {
            response.with_error_code(ResponseError::LeaderNotAvailable.code())
        }
        Err(error) => response.with_error_code(error.code()),
    }
}

async fn find_offset(
    services: &ApiServices,
    topic: TopicLookup<'_>,
    wanted: &ListOffsetsPartition,
    isolation: Isolation,
) -> Result<Option<Listed>, PartitionError> {
    let partition = topic?.leader_partition(wanted.partition_index)?;
    let leader_epoch = known_epoch(wanted.current_leader_epoch);
    let query = match wanted.timestamp {
        MAX_TIMESTAMP => Some(TimeQuery::Newest),
        time => (time >= 0).then_some(TimeQuery::Since(Timestamp(time))),
    };
    if let Some(query) = query {
        let found = search(services, partition, leader_epoch, isolation, query).await?;
        return Ok(found.map(|found| (found.offset, Some(found.timestamp), Some(found.epoch))));
    }
    partition.inspect(|state| {
        let epoch = state.check_leader(leader_epoch)?;
        Ok(match wanted.timestamp {
            LATEST => Some((state.latest_offset(isolation)?, None, Some(epoch))),
            EARLIEST | EARLIEST_LOCAL => {
                let start = state.log.start();
                Some((start, None, state.log.epoch_at(start).or(Some(epoch))))
            }
            _ => None,
        })
    })
}

/// Looks for a committed record by its time. Batches are read and decompressed without the partition's lock.
async fn search(
    services: &ApiServices,
    partition: &Arc<Partition>,
    leader_epoch: Option<LeaderEpoch>,
    isolation: Isolation,
    query: TimeQuery,
) -> Result<Option<TimedOffset>, PartitionError> {
    // These values are fixed for the whole search. Otherwise a busy partition would always have a newer batch to scan.
    let (epoch, below, latest) = partition.inspect(|state| {
        state
            .check_leader(leader_epoch)
            .map(|epoch| (epoch, state.readable_end(isolation), state.latest_offset(isolation)))
    })?;
    if query == TimeQuery::Newest {
        latest.clone()?;
    }
    let mut scans = Vec::new();
    loop {
        let reader = partition.clone();
        let step = move || (reader.read_snapshot(epoch, Offset(0), |log| log.search(query, below, &scans)), scans);
        let searched;
        (searched, scans) = partition.read_unless_held_up(step).await?;
        match searched? {
            // A new leader may not know yet that such a record is committed.
            SearchStep::Done(None) => return latest.map(|_| None),
            SearchStep::Done(found) => return Ok(found),
            SearchStep::Needs(job) => {
                // The batch met the decompression limit that applied when it was written, so today's limit does not
                // apply.
                let work = move |limit, buffer: &mut _| job.run_within(limit, buffer);
                let scan = services.decompression.run(Purpose::Search, i32::MAX as usize, work).await;
                scans.push(scan.ok_or_else(|| PartitionError::storage("a stored batch has over 2 GiB of records"))?);
            }
        }
    }
}
