//! ListPartitionReassignments lists the reassignments that are under way.

use highwater_metadata::access::Operation;
use kafka_protocol::messages::list_partition_reassignments_response::{
    OngoingPartitionReassignment, OngoingTopicReassignment,
};
use kafka_protocol::messages::{ListPartitionReassignmentsRequest, ListPartitionReassignmentsResponse};

use crate::api::admin::recent_snapshot;
use crate::api::convert::{broker_ids, by_topic, text};
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::request::RequestContext;

pub struct ListPartitionReassignments;

impl Api for ListPartitionReassignments {
    type Request = ListPartitionReassignmentsRequest;

    const VERSIONS: Versions = Versions::new(0, 0);
    const ACCESS: Access = Access::Cluster(Operation::Describe);

    fn error_response(
        _: &ListPartitionReassignmentsRequest,
        _: i16,
        error: &mut ApiError,
    ) -> ListPartitionReassignmentsResponse {
        let response = ListPartitionReassignmentsResponse::default();
        response.with_error_code(error.code).with_error_message(error.message())
    }

    async fn handle(
        cx: &RequestContext<'_>,
        request: ListPartitionReassignmentsRequest,
    ) -> ListPartitionReassignmentsResponse {
        let snapshot = recent_snapshot(cx.services).await;
        let wanted = request.topics.as_ref();
        let wanted = wanted.map(|all| by_topic(all.iter().map(|it| (it.name.as_str(), &it.partition_indexes))));
        // Kafka lists every topic. Here a right on the cluster does not reveal the topics that the ACLs hide.
        let visible =
            snapshot.image.topics.values().filter(|topic| cx.client.permissions(&snapshot).may_describe(&topic.name));
        let topics = visible.filter_map(|topic| {
            let wanted = if let Some(wanted) = &wanted { Some(wanted.get(&*topic.name)?) } else { None };
            let moving = (0..).zip(&topic.partitions).filter(|(index, state)| {
                state.reassignment.is_some() && wanted.is_none_or(|wanted| wanted.contains(index))
            });
            let partitions = moving.map(|(index, state)| {
                OngoingPartitionReassignment::default()
                    .with_partition_index(index)
                    .with_replicas(broker_ids(state.replicas.iter().copied()))
                    .with_adding_replicas(broker_ids(state.adding()))
                    .with_removing_replicas(broker_ids(state.removing()))
            });
            let listed = OngoingTopicReassignment::default().with_partitions(partitions.collect());
            (!listed.partitions.is_empty()).then(|| listed.with_name(text(&*topic.name).into()))
        });
        ListPartitionReassignmentsResponse::default().with_error_message(None).with_topics(topics.collect())
    }
}
