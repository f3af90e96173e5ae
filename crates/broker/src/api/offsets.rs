//! ListOffsets and OffsetForLeaderEpoch: where a partition, a time or an epoch begins or ends.

use highwater_log::TimedOffset;
use highwater_metadata::{LeaderEpoch, Offset, Timestamp};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_offsets_request::ListOffsetsPartition;
use kafka_protocol::messages::list_offsets_response::{ListOffsetsPartitionResponse, ListOffsetsTopicResponse};
use kafka_protocol::messages::offset_for_leader_epoch_request::OffsetForLeaderPartition;
use kafka_protocol::messages::offset_for_leader_epoch_response::{EpochEndOffset, OffsetForLeaderTopicResult};
use kafka_protocol::messages::{
    ListOffsetsRequest, ListOffsetsResponse, OffsetForLeaderEpochRequest, OffsetForLeaderEpochResponse,
};

use super::{Call, known_epoch};
use crate::error::PartitionError;
use crate::view::View;

const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
const MAX_TIMESTAMP: i64 = -3;
const EARLIEST_LOCAL: i64 = -4;
const EPOCHS_SINCE: i16 = 4;
const OFFSET_NOT_AVAILABLE_SINCE: i16 = 5;

/// An offset, with the time and the leader epoch of its record where those apply.
type Listed = (Offset, Option<Timestamp>, Option<LeaderEpoch>);

pub async fn list_offsets(call: &Call<'_>, request: ListOffsetsRequest) -> ListOffsetsResponse {
    let (view, version) = (call.context.view(), call.version);
    let mut partitions = request.topics.iter().flat_map(|topic| &topic.partitions);
    let reads_records = partitions.any(|partition| !matches!(partition.timestamp, LATEST | EARLIEST | EARLIEST_LOCAL));
    let respond = move || {
        let topics = request.topics.into_iter().map(|topic| {
            let listed = topic.partitions.iter().map(|wanted| list_offset(&view, &topic.name, wanted, version));
            ListOffsetsTopicResponse::default().with_partitions(listed.collect()).with_name(topic.name)
        });
        ListOffsetsResponse::default().with_topics(topics.collect())
    };
    if reads_records { call.context.blocking(respond).await } else { respond() }
}

pub async fn offset_for_leader_epoch(
    call: &Call<'_>,
    request: OffsetForLeaderEpochRequest,
) -> OffsetForLeaderEpochResponse {
    let view = call.context.view();
    let topics = request.topics.into_iter().map(|topic| {
        let ends = topic.partitions.iter().map(|wanted| epoch_end(&view, &topic.topic, wanted));
        OffsetForLeaderTopicResult::default().with_partitions(ends.collect()).with_topic(topic.topic)
    });
    OffsetForLeaderEpochResponse::default().with_topics(topics.collect())
}

fn list_offset(view: &View, topic: &str, wanted: &ListOffsetsPartition, version: i16) -> ListOffsetsPartitionResponse {
    let response = ListOffsetsPartitionResponse::default().with_partition_index(wanted.partition_index);
    match find_offset(view, topic, wanted) {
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

fn find_offset(view: &View, topic: &str, wanted: &ListOffsetsPartition) -> Result<Option<Listed>, PartitionError> {
    let timed = |found: TimedOffset| (found.offset, Some(found.timestamp), Some(found.epoch));
    view.topic_named(topic)?.serving(wanted.partition_index)?.inspect(|state| {
        let epoch = state.check_leader(known_epoch(wanted.current_leader_epoch))?;
        Ok(match wanted.timestamp {
            LATEST => Some((state.latest_offset()?, None, Some(epoch))),
            EARLIEST | EARLIEST_LOCAL => {
                let start = state.log.start();
                Some((start, None, state.log.epoch_at(start).or(Some(epoch))))
            }
            MAX_TIMESTAMP => state.offset_of_max_timestamp()?.map(timed),
            time @ 0.. => state.offset_for_time(Timestamp(time))?.map(timed),
            // Such as the last offset in tiered storage, of which there is none.
            _ => None,
        })
    })
}

fn epoch_end(view: &View, topic: &str, wanted: &OffsetForLeaderPartition) -> EpochEndOffset {
    let response = EpochEndOffset::default().with_partition(wanted.partition);
    let found = view.topic_named(topic).and_then(|topic| {
        topic.serving(wanted.partition)?.inspect(|state| {
            state.check_leader(known_epoch(wanted.current_leader_epoch))?;
            Ok(known_epoch(wanted.leader_epoch).and_then(|epoch| state.epoch_end(epoch)))
        })
    });
    match found {
        Ok(Some(end)) => {
            response.with_leader_epoch(end.epoch.map_or(-1, |epoch| epoch.0)).with_end_offset(end.offset.0)
        }
        Ok(None) => response,
        Err(error) => response.with_error_code(error.code()),
    }
}
