//! Creates topics, for CreateTopics and for the requests that create a topic on first use.

use std::time::Duration;

use highwater_metadata::protocol::{AdminRequest, CreatedTopic, NewTopic, Reply};
use highwater_metadata::{ConfigMap, OFFSETS_TOPIC, TopicId};

use super::admin::forward;
use super::services::ApiServices;
use crate::error::AdminError;

/// Returns a new topic with this broker's defaults. The controller's defaults apply where this broker sets none.
pub fn default_topic(services: &ApiServices, name: &str, automatic: bool) -> NewTopic {
    // The offsets topic has settings of its own for both.
    let ordinary = name != OFFSETS_TOPIC;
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
