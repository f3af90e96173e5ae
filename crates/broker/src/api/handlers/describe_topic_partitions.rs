//! DescribeTopicPartitions describes topics a page at a time, in order of name, with each partition's eligible replicas.

use std::collections::BTreeSet;

use highwater_metadata::access::{Operation, Resource};
use highwater_metadata::{MetadataImage, PartitionRegistration};
use kafka_protocol::messages::describe_topic_partitions_response::{
    Cursor, DescribeTopicPartitionsResponsePartition, DescribeTopicPartitionsResponseTopic,
};
use kafka_protocol::messages::{DescribeTopicPartitionsRequest, DescribeTopicPartitionsResponse};

use super::metadata::unknown_topic_error;
use crate::api::admin::invalid_request;
use crate::api::catch_up::SHORT_CATCH_UP;
use crate::api::convert::{broker_ids, text};
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::request::RequestContext;
use crate::error::{AdminError, PartitionError};

pub struct DescribeTopicPartitions;

impl Api for DescribeTopicPartitions {
    type Request = DescribeTopicPartitionsRequest;

    const VERSIONS: Versions = Versions::new(0, 0);
    const ACCESS: Access = Access::PerResource("Describe on the topic");

    fn check_limits(_: &RequestContext<'_>, request: &DescribeTopicPartitionsRequest) -> Result<(), AdminError> {
        let Some(cursor) = &request.cursor else { return Ok(()) };
        let is_asked_for = request.topics.is_empty() || request.topics.iter().any(|it| it.name == cursor.topic_name);
        if !is_asked_for || cursor.partition_index < 0 {
            return Err(invalid_request("the cursor must name a partition of one of the request's topics"));
        }
        Ok(())
    }

    fn error_response(
        request: &DescribeTopicPartitionsRequest,
        _: i16,
        error: &mut ApiError,
    ) -> DescribeTopicPartitionsResponse {
        let topics = request.topics.iter().map(|topic| {
            let response = DescribeTopicPartitionsResponseTopic::default().with_name(Some(topic.name.clone()));
            response.with_error_code(error.code)
        });
        DescribeTopicPartitionsResponse::default().with_topics(topics.collect())
    }

    async fn handle(
        cx: &RequestContext<'_>,
        request: DescribeTopicPartitionsRequest,
    ) -> DescribeTopicPartitionsResponse {
        let named: BTreeSet<&str> = request.topics.iter().map(|topic| topic.name.as_str()).collect();
        if names_unknown_topic(cx, &named) {
            cx.catch_up(SHORT_CATCH_UP).await;
        }
        let snapshot = cx.services.snapshot();
        let permissions = cx.client.permissions(&snapshot);
        let (first_topic, first_index) =
            request.cursor.as_ref().map_or(("", 0), |cursor| (cursor.topic_name.as_str(), cursor.partition_index));
        // A request that names no topic asks for all that the client may see.
        let all = named.is_empty().then(|| snapshot.image.topic_ids.keys().map(|name| &**name)).into_iter().flatten();
        let all = all.skip_while(|name| *name < first_topic).filter(|name| permissions.may_describe(name));

        let mut room =
            cx.services.config.max_described_partitions.min(request.response_partition_limit).max(1) as usize;
        let mut response = DescribeTopicPartitionsResponse::default();
        let cursor =
            |name: &str, index| Cursor::default().with_topic_name(text(name).into()).with_partition_index(index);
        for name in named.range(first_topic..).copied().chain(all) {
            if room == 0 {
                return response.with_next_cursor(Some(cursor(name, 0)));
            }
            let described = DescribeTopicPartitionsResponseTopic::default().with_name(Some(text(name).into()));
            let topic = match permissions.topic_named(Operation::Describe, name) {
                Ok(local) => &local.topic,
                Err(error) => {
                    let is_unknown = matches!(error, PartitionError::UnknownTopicOrPartition);
                    let code = if is_unknown { unknown_topic_error(name).code() } else { error.code() };
                    response.topics.push(described.with_error_code(code));
                    continue;
                }
            };
            let mut rest =
                (0..).zip(&topic.partitions).skip(if name == first_topic { first_index as usize } else { 0 });
            let page = rest.by_ref().take(room).map(|(index, state)| describe(cx, &snapshot.image, index, state));
            let described = described
                .with_topic_id(topic.id.0)
                .with_is_internal(topic.is_internal())
                .with_topic_authorized_operations(permissions.operations(Resource::Topic(name)))
                .with_partitions(page.collect());
            room -= described.partitions.len();
            response.topics.push(described);
            if let Some((index, _)) = rest.next() {
                return response.with_next_cursor(Some(cursor(name, index)));
            }
        }
        response
    }
}

fn names_unknown_topic(cx: &RequestContext<'_>, names: &BTreeSet<&str>) -> bool {
    let snapshot = cx.services.snapshot();
    let permissions = cx.client.permissions(&snapshot);
    names.iter().any(|name| permissions.may_describe(name) && snapshot.image.topic_named(name).is_none())
}

fn describe(
    cx: &RequestContext<'_>,
    image: &MetadataImage,
    index: i32,
    state: &PartitionRegistration,
) -> DescribeTopicPartitionsResponsePartition {
    DescribeTopicPartitionsResponsePartition::default()
        .with_partition_index(index)
        .with_leader_id(cx.client.reachable_leader(image, state).map_or(-1, |id| id.0).into())
        .with_leader_epoch(state.leader_epoch.0)
        .with_replica_nodes(broker_ids(state.replicas.iter().copied()))
        .with_isr_nodes(broker_ids(state.isr.iter().copied()))
        .with_eligible_leader_replicas(Some(broker_ids(state.eligible.iter().copied())))
        .with_last_known_elr(Some(broker_ids(state.unverified.iter().copied())))
        .with_offline_replicas(broker_ids(cx.client.offline_replicas(image, state)))
}
