//! DeleteTopics deletes topics by name or by id.

use std::collections::HashSet;
use std::sync::Arc;

use highwater_metadata::access::{Operation, Resource};
use highwater_metadata::protocol::AdminRequest;
use highwater_metadata::{MetadataImage, Topic, TopicId};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{DeleteTopicsRequest, DeleteTopicsResponse, TopicName};
use uuid::Uuid;

use crate::api::admin::{AdminOperation, distinct, invalid_request, status};
use crate::api::convert::{millis, text};
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::limits::check_change_count;
use crate::api::permissions::Permissions;
use crate::api::request::RequestContext;
use crate::error::AdminError;

const DELETION_DISABLED_SINCE: i16 = 3;

pub struct DeleteTopics;

impl Api for DeleteTopics {
    type Request = DeleteTopicsRequest;

    const VERSIONS: Versions = Versions::new(0, 6);
    const ACCESS: Access = Access::PerResource("Delete on the topic or the cluster");

    fn check_limits(cx: &RequestContext<'_>, request: &DeleteTopicsRequest) -> Result<(), AdminError> {
        check_change_count(cx, request.topics.len() + request.topic_names.len(), "topics")
    }

    fn error_response(request: &DeleteTopicsRequest, _: i16, error: &mut ApiError) -> DeleteTopicsResponse {
        let named = request.topic_names.iter().map(|name| (Some(name), Uuid::nil()));
        let topics = named.chain(request.topics.iter().map(|it| (it.name.as_ref(), it.topic_id))).map(|(name, id)| {
            let result = DeletableTopicResult::default().with_name(name.cloned()).with_topic_id(id);
            result.with_error_code(error.code).with_error_message(error.message())
        });
        DeleteTopicsResponse::default().with_responses(topics.collect())
    }

    async fn handle(cx: &RequestContext<'_>, request: DeleteTopicsRequest) -> DeleteTopicsResponse {
        let admin = AdminOperation::begin(cx.services, millis(request.timeout_ms)).await;
        let named = request.topic_names.into_iter().map(|name| (Some(name), Uuid::nil()));
        let wanted = distinct(named.chain(request.topics.into_iter().map(|it| (it.name, it.topic_id))), Clone::clone);
        let by_id: HashSet<_> = wanted.iter().map(|((_, id), _)| TopicId(*id)).collect();
        let by_name: HashSet<_> = wanted.iter().filter_map(|((name, _), _)| Some(name.as_ref()?.as_str())).collect();
        let find = |name: &Option<TopicName>, id: &Uuid| {
            let snapshot = cx.services.snapshot();
            let topic = deletable(cx.client.permissions(&snapshot), &admin, name.as_ref(), TopicId(*id))?;
            if by_id.contains(&topic.id) && by_name.contains(&*topic.name) {
                return Err(invalid_request("the request names this topic both by its name and by its id"));
            }
            Ok(topic)
        };
        let found: Vec<_> =
            wanted.iter().map(|((name, id), once)| once.clone().and_then(|()| find(name, id))).collect();
        let ids = found.iter().map(|topic| topic.clone().map(|topic| topic.id)).collect();
        let is_gone = |id: &TopicId, _: &MetadataImage, after: &MetadataImage| !after.topics.contains_key(id);
        let outcomes = admin.decide(ids, false, AdminRequest::DeleteTopics, is_gone).await;

        let responses = wanted.iter().zip(found).zip(outcomes).map(|((((name, id), _), topic), outcome)| {
            let (code, message) = status(outcome.map_err(|refused| match refused.error {
                ResponseError::TopicDeletionDisabled if cx.version < DELETION_DISABLED_SINCE => {
                    invalid_request(refused.message)
                }
                ResponseError::UnknownTopicOrPartition if name.is_none() => {
                    AdminError::new(ResponseError::UnknownTopicId, refused.message)
                }
                _ => refused,
            }));
            let (name, id) = topic.map_or((name.clone(), *id), |topic| (Some(text(&*topic.name).into()), topic.id.0));
            let result = DeletableTopicResult::default().with_name(name).with_topic_id(id);
            result.with_error_code(code).with_error_message(message)
        });
        DeleteTopicsResponse::default().with_responses(responses.collect())
    }
}

fn deletable<'a>(
    permissions: Permissions<'_>,
    admin: &'a AdminOperation<'_>,
    name: Option<&TopicName>,
    id: TopicId,
) -> Result<&'a Arc<Topic>, AdminError> {
    match (name, id.0.is_nil()) {
        (Some(name), true) => {
            let describable = || permissions.require(Operation::Describe, Resource::Topic(name));
            let right = permissions.require_on_cluster_or_topic(Operation::Delete, name).and_then(|()| {
                // Delete implies Describe, unless an ACL denies that.
                if permissions.allows(Operation::Delete, Resource::Cluster) { Ok(()) } else { describable() }
            });
            admin.topic(right, name)
        }
        (None, false) => {
            let unknown = || AdminError::new(ResponseError::UnknownTopicId, format!("no topic has the id {id}"));
            let topic = admin.image()?.topics.get(&id).ok_or_else(unknown)?;
            match permissions.require_on_cluster_or_topic(Operation::Delete, &topic.name) {
                Ok(())
                    if permissions.may_describe(&topic.name)
                        || permissions.allows(Operation::Delete, Resource::Cluster) =>
                {
                    Ok(topic)
                }
                Err(denied) if permissions.may_describe(&topic.name) => Err(denied.into()),
                _ => Err(unknown()),
            }
        }
        _ => Err(invalid_request("give either a topic's name or its id")),
    }
}
