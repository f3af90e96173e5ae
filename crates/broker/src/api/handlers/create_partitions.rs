//! CreatePartitions adds partitions to topics.

use highwater_metadata::access::{Operation, Resource};
use highwater_metadata::protocol::{AdminRequest, NewPartitions};
use highwater_metadata::{MetadataImage, NodeId};
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::{CreatePartitionsRequest, CreatePartitionsResponse};

use crate::api::admin::{AdminOperation, distinct, status};
use crate::api::convert::millis;
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::limits::check_change_count;
use crate::api::request::RequestContext;
use crate::error::AdminError;

pub struct CreatePartitions;

impl Api for CreatePartitions {
    type Request = CreatePartitionsRequest;

    const VERSIONS: Versions = Versions::new(0, 3);
    const ACCESS: Access = Access::PerResource("Alter on the topic");

    fn check_limits(cx: &RequestContext<'_>, request: &CreatePartitionsRequest) -> Result<(), AdminError> {
        check_change_count(cx, request.topics.len(), "topics")
    }

    fn error_response(request: &CreatePartitionsRequest, _: i16, error: &mut ApiError) -> CreatePartitionsResponse {
        let topics = request.topics.iter().map(|topic| {
            let result = CreatePartitionsTopicResult::default().with_name(topic.name.clone());
            result.with_error_code(error.code).with_error_message(error.message())
        });
        CreatePartitionsResponse::default().with_results(topics.collect())
    }

    async fn handle(cx: &RequestContext<'_>, request: CreatePartitionsRequest) -> CreatePartitionsResponse {
        let admin = AdminOperation::begin(cx.services, millis(request.timeout_ms)).await;
        let wanted = distinct(request.topics, |topic| topic.name.clone());
        let additions = wanted.iter().map(|(topic, once)| {
            once.clone()?;
            let assignment = topic.assignments.as_ref().map(|assignments| {
                assignments.iter().map(|it| it.broker_ids.iter().map(|id| NodeId(id.0)).collect()).collect()
            });
            let right = cx.client.require(Operation::Alter, Resource::Topic(&topic.name));
            Ok(NewPartitions { topic: admin.topic(right, &topic.name)?.id, total: topic.count, assignment })
        });
        let has_grown = |new: &NewPartitions, before: &MetadataImage, after: &MetadataImage| {
            let count = |image: &MetadataImage| image.topics.get(&new.topic).map(|topic| topic.partitions.len());
            count(after) == usize::try_from(new.total).ok() && count(before) < count(after)
        };
        let outcomes =
            admin.decide(additions.collect(), request.validate_only, AdminRequest::CreatePartitions, has_grown);
        let results = wanted.iter().zip(outcomes.await).map(|((topic, _), outcome)| {
            let (code, message) = status(outcome);
            let result = CreatePartitionsTopicResult::default().with_name(topic.name.clone());
            result.with_error_code(code).with_error_message(message)
        });
        CreatePartitionsResponse::default().with_results(results.collect())
    }
}
