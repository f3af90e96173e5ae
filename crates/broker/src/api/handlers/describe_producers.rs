//! DescribeProducers lists the producers that a partition's leader knows, with their open transactions.

use highwater_log::ProducerSummary;
use highwater_metadata::access::Operation;
use kafka_protocol::messages::describe_producers_response::{PartitionResponse, ProducerState, TopicResponse};
use kafka_protocol::messages::{DescribeProducersRequest, DescribeProducersResponse};

use crate::api::convert::by_topic;
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::limits::check_name_count;
use crate::api::request::RequestContext;
use crate::error::AdminError;

pub struct DescribeProducers;

impl Api for DescribeProducers {
    type Request = DescribeProducersRequest;

    const VERSIONS: Versions = Versions::new(0, 0);
    const ACCESS: Access = Access::PerResource("Read on the topic");

    fn check_limits(_: &RequestContext<'_>, request: &DescribeProducersRequest) -> Result<(), AdminError> {
        check_name_count(request.topics.iter().map(|topic| topic.partition_indexes.len()).sum(), "partitions")
    }

    fn error_response(request: &DescribeProducersRequest, _: i16, error: &mut ApiError) -> DescribeProducersResponse {
        let topics = request.topics.iter().map(|topic| {
            let partitions = topic.partition_indexes.iter().map(|&index| {
                let response = PartitionResponse::default().with_partition_index(index);
                response.with_error_code(error.code).with_error_message(error.message())
            });
            TopicResponse::default().with_name(topic.name.clone()).with_partitions(partitions.collect())
        });
        DescribeProducersResponse::default().with_topics(topics.collect())
    }

    async fn handle(cx: &RequestContext<'_>, request: DescribeProducersRequest) -> DescribeProducersResponse {
        let snapshot = cx.services.snapshot();
        let wanted = by_topic(request.topics.iter().map(|topic| (&topic.name, &topic.partition_indexes)));
        let topics = wanted.into_iter().map(|(name, indexes)| {
            let topic = cx.client.permissions(&snapshot).topic_named(Operation::Read, name);
            let partitions = indexes.into_iter().map(|index| {
                let producers = topic.clone().and_then(|topic| {
                    let partition = topic.leader_partition(index)?;
                    partition.inspect(|state| {
                        state.check_leader(None).map(|_| state.log.producers().map(describe).collect())
                    })
                });
                let response = PartitionResponse::default().with_partition_index(index);
                match producers {
                    Ok(producers) => response.with_active_producers(producers),
                    Err(error) => response.with_error_code(error.code()),
                }
            });
            TopicResponse::default().with_name(name.clone()).with_partitions(partitions.collect())
        });
        DescribeProducersResponse::default().with_topics(topics.collect())
    }
}

fn describe(producer: ProducerSummary) -> ProducerState {
    ProducerState::default()
        .with_producer_id(producer.id.0.into())
        .with_producer_epoch(producer.epoch.into())
        .with_last_sequence(producer.last_sequence)
        .with_last_timestamp(producer.last_write.0)
        .with_coordinator_epoch(producer.last_marker.map_or(-1, |marker| marker.coordinator_epoch))
        .with_current_txn_start_offset(producer.transaction.map_or(-1, |open| open.first_offset.0))
}
