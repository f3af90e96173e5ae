//! CreateTopics creates topics, and returns their settings.

use std::cell::LazyCell;

use highwater_metadata::access::{Operation, Resource};
use highwater_metadata::display::Excerpt;
use highwater_metadata::protocol::{CreatedTopic, NewTopic};
use highwater_metadata::settings::describe_topic;
use highwater_metadata::{ConfigMap, NodeId, Topic};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::create_topics_response::{CreatableTopicConfigs, CreatableTopicResult};
use kafka_protocol::messages::{CreateTopicsRequest, CreateTopicsResponse};

use crate::api::admin::{UnknownConfigBudget, distinct, status};
use crate::api::configs::layers;
use crate::api::convert::{millis, text};
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::limits::check_change_count;
use crate::api::request::RequestContext;
use crate::api::services::ApiServices;
use crate::api::topic_creation::{create, default_topic};
use crate::error::AdminError;

/// A response includes the configs of this many new topics. A topic's configs take fifty times the space of its name.
const MAX_DESCRIBED: usize = 1000;

pub struct CreateTopics;

impl Api for CreateTopics {
    type Request = CreateTopicsRequest;

    const VERSIONS: Versions = Versions::new(0, 7);
    const ACCESS: Access = Access::PerResource(
        "Create on the topic or the cluster. \
         The response has the topic's settings only with DescribeConfigs on it.",
    );

    fn check_limits(cx: &RequestContext<'_>, request: &CreateTopicsRequest) -> Result<(), AdminError> {
        check_change_count(cx, request.topics.len(), "topics")
    }

    fn error_response(request: &CreateTopicsRequest, _: i16, error: &mut ApiError) -> CreateTopicsResponse {
        let topics = request.topics.iter().map(|topic| {
            let result = CreatableTopicResult::default().with_name(topic.name.clone());
            result.with_error_code(error.code).with_error_message(error.message())
        });
        CreateTopicsResponse::default().with_topics(topics.collect())
    }

    async fn handle(cx: &RequestContext<'_>, request: CreateTopicsRequest) -> CreateTopicsResponse {
        let wanted = distinct(&request.topics, |topic| &topic.name);
        let mut unknown_configs = UnknownConfigBudget::default();
        let parsed = wanted.iter().map(|(topic, once)| {
            once.clone()?;
            cx.client
                .permissions(&cx.services.snapshot())
                .require_on_cluster_or_topic(Operation::Create, &topic.name)?;
            Topic::check_name(&topic.name)
                .map_err(|problem| AdminError::new(ResponseError::InvalidTopicException, problem))?;
            unknown_configs.check(topic.configs.iter().map(|config| config.name.as_str()))?;
            parse(cx.services, topic)
        });
        let parsed: Vec<Result<_, AdminError>> = parsed.collect();
        let valid = parsed.iter().flatten().cloned().collect();
        let mut results =
            create(cx.services, valid, request.validate_only, millis(request.timeout_ms)).await.into_iter();

        let snapshot = cx.services.snapshot();
        let permissions = cx.client.permissions(&snapshot);
        let sees_all = LazyCell::new(|| permissions.may_describe_everything());
        let topics = wanted.into_iter().zip(parsed).enumerate().filter_map(|(place, ((topic, _), parsed))| {
            let created = match parsed {
                Ok(new) => match results.next()? {
                    // The name itself is valid, so the controller's message names the topic that it collides with.
                    Err(refused) if refused.error == ResponseError::InvalidTopicException && !*sees_all => {
                        Err(AdminError::new(
                            refused.error,
                            "the name is not available, since '.' and '_' count as the same",
                        ))
                    }
                    result => result.map(|created| (created, new.overrides)),
                },
                Err(error) => Err(error),
            };
            let result = match &created {
                Ok((created, _)) if !permissions.allows(Operation::DescribeConfigs, Resource::Topic(&topic.name)) => {
                    undescribed(*created, ResponseError::TopicAuthorizationFailed)
                }
                Ok((created, _)) if place >= MAX_DESCRIBED => undescribed(*created, ResponseError::PolicyViolation),
                Ok((created, overrides)) => describe(cx.services, *created, overrides),
                Err(_) => CreatableTopicResult::default(),
            };
            let (code, message) = status(created.map(drop));
            Some(result.with_name(topic.name.clone()).with_error_code(code).with_error_message(message))
        });
        CreateTopicsResponse::default().with_topics(topics.collect())
    }
}

fn parse(services: &ApiServices, topic: &CreatableTopic) -> Result<NewTopic, AdminError> {
    let mut new = default_topic(services, &topic.name, false);
    for config in &topic.configs {
        let null =
            || AdminError::new(ResponseError::InvalidConfig, format!("\"{}\" has no value", Excerpt(&config.name)));
        new.overrides.insert(config.name.to_string(), config.value.as_ref().ok_or_else(null)?.to_string());
    }
    let partitions = Some(topic.num_partitions).filter(|count| *count != -1);
    let replication_factor = Some(topic.replication_factor).filter(|factor| *factor != -1);
    if topic.assignments.is_empty() {
        new.partitions = partitions.or(new.partitions);
        new.replication_factor = replication_factor.or(new.replication_factor);
        return Ok(new);
    }
    if partitions.is_some() || replication_factor.is_some() {
        let message = "give either an assignment, or a number of partitions and a replication factor";
        return Err(AdminError::new(ResponseError::InvalidRequest, message));
    }
    let mut assignments: Vec<_> = topic.assignments.iter().collect();
    assignments.sort_by_key(|assignment| assignment.partition_index);
    if (0..).zip(&assignments).any(|(index, assignment)| assignment.partition_index != index) {
        let message = "an assignment must name each partition once, from 0 up and without gaps";
        return Err(AdminError::new(ResponseError::InvalidReplicaAssignment, message));
    }
    let assignment = assignments.iter().map(|it| it.broker_ids.iter().map(|id| NodeId(id.0)).collect()).collect();
    Ok(NewTopic { assignment, partitions: None, replication_factor: None, ..new })
}

fn describe(services: &ApiServices, created: CreatedTopic, overrides: &ConfigMap) -> CreatableTopicResult {
    let configs = describe_topic(overrides, layers(services, &services.snapshot().image)).into_iter().map(|setting| {
        CreatableTopicConfigs::default()
            .with_name(text(setting.name))
            .with_value(setting.value.map(text))
            .with_read_only(setting.read_only)
            .with_config_source(setting.source as i8)
    });
    CreatableTopicResult::default()
        .with_topic_id(created.id.0)
        .with_num_partitions(created.partitions)
        .with_replication_factor(created.replication_factor)
        .with_configs(Some(configs.collect()))
}

/// Clients report the error only if they are asked for the new topic's settings or size.
fn undescribed(created: CreatedTopic, error: ResponseError) -> CreatableTopicResult {
    CreatableTopicResult::default().with_topic_id(created.id.0).with_topic_config_error_code(error.code())
}
