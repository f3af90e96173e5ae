//! Creates topics, for CreateTopics and for the requests that create a topic on first use.

use std::time::Duration;

use highwater_metadata::protocol::{AdminRequest, CreatedTopic, NewTopic, Reply};
use highwater_metadata::{ConfigMap, INTERNAL_TOPICS, TopicId};
use kafka_protocol::ResponseError;

use super::admin::forward;
use super::services::ApiServices;
use crate::error::AdminError;

/// Returns a new topic with this broker's defaults. The controller's defaults apply where this broker sets none.
pub fn default_topic(services: &ApiServices, name: &str, automatic: bool) -> NewTopic {
    // An internal topic has settings of its own for both.
    let ordinary = !INTERNAL_TOPICS.contains(&name);
    NewTopic {
        id: TopicId(services.env.random.uuid()),
        name: name.to_owned(),
        partitions: services.config.num_partitions.filter(|_| ordinary),
        replication_factor: services.config.default_replication_factor.filter(|_| ordinary),
        assignment: Vec::new(),
        overrides: ConfigMap::new(),
        automatic,
    }
}

/// Creates an internal topic, unless it exists.
pub async fn ensure_internal_topic(services: &ApiServices, name: &str) -> Result<(), AdminError> {
    if services.snapshot().image.topic_named(name).is_some() {
        return Ok(());
    }
    match create(services, vec![default_topic(services, name, true)], false, Duration::ZERO).await.pop() {
        Some(Err(refusal)) if refusal.error != ResponseError::TopicAlreadyExists => {
            Err(AdminError::new(ResponseError::CoordinatorNotAvailable, format!("cannot create {name}: {refusal}")))
        }
        _ => Ok(()),
    }
}

/// Returns a result for each topic.
pub async fn create(
    services: &ApiServices,
    topics: Vec<NewTopic>,
    validate_only: bool,
    timeout: Duration,
) -> Vec<Result<CreatedTopic, AdminError>> {
    let count = topics.len();
    if count == 0 {
        return Vec::new();
    }
    match forward(services, AdminRequest::CreateTopics(topics), validate_only, timeout).await {
        Ok(Reply::Created(results)) => results.into_iter().map(|result| Ok(result?)).collect(),
        Ok(other) => vec![Err(AdminError::unexpected(&other)); count],
        Err(error) => vec![Err(error); count],
    }
}
