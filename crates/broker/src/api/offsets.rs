//! ListOffsets and OffsetForLeaderEpoch: where a partition, a time or an epoch begins or ends.

use std::collections::HashMap;

use highwater_log::TimeQuery;
use highwater_metadata::access::{Operation, Resource};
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
use crate::view::LocalTopic;

const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
const MAX_TIMESTAMP: i64 = -3;
const EARLIEST_LOCAL: i64 = -4;
const EPOCHS_SINCE: i16 = 4;
const OFFSET_NOT_AVAILABLE_SINCE: i16 = 5;

/// A topic of a request, or the error for all its partitions.
type Found<'a> = Result<&'a LocalTopic, PartitionError>;
/// An offset, with the time and the leader epoch of its record where those apply.
type Listed = (Offset, Option<Timestamp>, Option<LeaderEpoch>);

pub async fn list_offsets(call: &Call<'_>, request: ListOffsetsRequest) -> ListOffsetsResponse {
    let (view, version) = (call.context.view(), call.version);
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
        let found = call.caller.access(&view).topic_named(Operation::Describe, &topic.name);
        let (repeated, mut listed) = (&repeated[&topic.name], Vec::new());
        for wanted in &topic.partitions {
            let once =
                |found| if repeated[&wanted.partition_index] { Err(PartitionError::Repeated) } else { Ok(found) };
            listed.push(list_offset(found.clone().and_then(once), wanted, version).await);
        }
        topics.push(ListOffsetsTopicResponse::default().with_partitions(listed).with_name(topic.name.clone()));
    }
    ListOffsetsResponse::default().with_topics(topics)
}

pub async fn offset_for_leader_epoch(
    call: &Call<'_>,
    request: OffsetForLeaderEpochRequest,
) -> OffsetForLeaderEpochResponse {
    let view = call.context.view();
    let access = call.caller.access(&view);
    let as_broker = access.allows(Operation::ClusterAction, Resource::Cluster);
    let topics = request.topics.into_iter().map(|topic| {
        let name = &topic.topic;
        let found = if as_broker { view.topic_named(name) } else { access.topic_named(Operation::Describe, name) };
        let ends = topic.partitions.iter().map(|wanted| epoch_end(found.clone(), wanted));
        OffsetForLeaderTopicResult::default().with_partitions(ends.collect()).with_topic(topic.topic)
    });
    OffsetForLeaderEpochResponse::default().with_topics(topics.collect())
}

async fn list_offset(topic: Found<'_>, wanted: &ListOffsetsPartition, version: i16) -> ListOffsetsPartitionResponse {
    let response = ListOffsetsPartitionResponse::default().with_partition_index(wanted.partition_index);
    match find_offset(topic, wanted).await {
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

async fn find_offset(topic: Found<'_>, wanted: &ListOffsetsPartition) -> Result<Option<Listed>, PartitionError> {
    let partition = topic?.serving(wanted.partition_index)?;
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

fn epoch_end(topic: Found<'_>, wanted: &OffsetForLeaderPartition) -> EpochEndOffset {
    let response = EpochEndOffset::default().with_partition(wanted.partition);
    let found = topic.and_then(|topic| {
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
