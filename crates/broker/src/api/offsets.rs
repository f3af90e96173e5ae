//! ListOffsets and OffsetForLeaderEpoch: where a partition, a time or an epoch begins or ends.

use highwater_log::TimeQuery;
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
    let mut topics = Vec::new();
    for topic in request.topics {
        let mut listed = Vec::new();
        for wanted in &topic.partitions {
            listed.push(list_offset(&view, &topic.name, wanted, version).await);
        }
        topics.push(ListOffsetsTopicResponse::default().with_partitions(listed).with_name(topic.name));
    }
    ListOffsetsResponse::default().with_topics(topics)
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

async fn list_offset(
    view: &View,
    topic: &str,
    wanted: &ListOffsetsPartition,
    version: i16,
) -> ListOffsetsPartitionResponse {
    let response = ListOffsetsPartitionResponse::default().with_partition_index(wanted.partition_index);
    match find_offset(view, topic, wanted).await {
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
    view: &View,
    topic: &str,
    wanted: &ListOffsetsPartition,
) -> Result<Option<Listed>, PartitionError> {
    let partition = view.topic_named(topic)?.serving(wanted.partition_index)?;
    let leader_epoch = known_epoch(wanted.current_leader_epoch);
    let query = match wanted.timestamp {
        MAX_TIMESTAMP => Some(TimeQuery::Newest),
        time => (time >= 0).then_some(TimeQuery::Since(Timestamp(time))),
    };
    if let Some(query) = query {
        let found = partition.search(leader_epoch, query).await?;
        return Ok(found.map(|found| (found.offset, Some(found.timestamp), Some(found.epoch))));
    }
    partition.inspect(|state| {
        let epoch = state.check_leader(leader_epoch)?;
        Ok(match wanted.timestamp {
            LATEST => Some((state.latest_offset()?, None, Some(epoch))),
            EARLIEST | EARLIEST_LOCAL => {
                let start = state.log.start();
                Some((start, None, state.log.epoch_at(start).or(Some(epoch))))
            }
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
