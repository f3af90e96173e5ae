//! OffsetForLeaderEpoch finds where a leader epoch ends, so that a consumer can detect truncation.

use highwater_metadata::access::{Operation, Resource};
use kafka_protocol::messages::offset_for_leader_epoch_request::OffsetForLeaderPartition;
use kafka_protocol::messages::offset_for_leader_epoch_response::{EpochEndOffset, OffsetForLeaderTopicResult};
use kafka_protocol::messages::{OffsetForLeaderEpochRequest, OffsetForLeaderEpochResponse};

use crate::api::catch_up::SHORT_CATCH_UP;
use crate::api::convert::known_epoch;
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::permissions::TopicLookup;
use crate::api::request::RequestContext;

pub struct OffsetForLeaderEpoch;

impl Api for OffsetForLeaderEpoch {
    type Request = OffsetForLeaderEpochRequest;

    const VERSIONS: Versions = Versions::new(0, 4);
    const ACCESS: Access = Access::PerResource("Describe on the topic, or ClusterAction on the cluster");

    fn error_response(
        request: &OffsetForLeaderEpochRequest,
        _: i16,
        error: &mut ApiError,
    ) -> OffsetForLeaderEpochResponse {
        let failed = EpochEndOffset::default().with_error_code(error.code);
        let topics = request.topics.iter().map(|topic| {
            let partitions = topic.partitions.iter().map(|it| failed.clone().with_partition(it.partition));
            OffsetForLeaderTopicResult::default().with_topic(topic.topic.clone()).with_partitions(partitions.collect())
        });
        OffsetForLeaderEpochResponse::default().with_topics(topics.collect())
    }

    async fn handle(cx: &RequestContext<'_>, request: OffsetForLeaderEpochRequest) -> OffsetForLeaderEpochResponse {
        let epochs = request.topics.iter().map(|topic| {
            (topic.topic.as_str(), topic.partitions.iter().map(|it| (it.partition, it.current_leader_epoch)))
        });
        if cx.names_later_epoch(epochs) {
            cx.catch_up(SHORT_CATCH_UP).await;
        }
        let snapshot = cx.services.snapshot();
        let permissions = cx.client.permissions(&snapshot);
        let as_broker = permissions.allows(Operation::ClusterAction, Resource::Cluster);
        let topics = request.topics.into_iter().map(|topic| {
            let name = &topic.topic;
            let found =
                if as_broker { snapshot.topic_named(name) } else { permissions.topic_named(Operation::Describe, name) };
            let ends = topic.partitions.iter().map(|wanted| epoch_end(found.clone(), wanted));
            OffsetForLeaderTopicResult::default().with_partitions(ends.collect()).with_topic(topic.topic)
        });
        OffsetForLeaderEpochResponse::default().with_topics(topics.collect())
    }
}

fn epoch_end(topic: TopicLookup<'_>, wanted: &OffsetForLeaderPartition) -> EpochEndOffset {
    let response = EpochEndOffset::default().with_partition(wanted.partition);
    let found = topic.and_then(|topic| {
        topic.leader_partition(wanted.partition)?.inspect(|state| {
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
