//! Creates the topics that `create.topics` lists.

use std::time::Duration;

use highwater_metadata::Topic;
use highwater_metadata::protocol::NewTopic;
use kafka_protocol::ResponseError;
use tokio::time::{Instant, sleep};
use tracing::{error, warn};

use super::services::ApiServices;
use super::topic_creation::{create, default_topic};

const CREATE_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
const WARN_AFTER: Duration = Duration::from_secs(10);

/// A topic that the broker creates when it starts. What is `None` takes its default.
#[derive(Clone, Debug, PartialEq)]
pub struct InitialTopic {
    pub name: String,
    pub partitions: Option<i32>,
    pub replication_factor: Option<i16>,
    pub cleanup_policy: Option<String>,
}

impl InitialTopic {
    fn matches(&self, topic: &Topic) -> bool {
        let replicas = topic.partitions.first().map(|partition| partition.replicas.len());
        self.partitions.is_none_or(|count| count as usize == topic.partitions.len())
            && self.replication_factor.is_none_or(|count| Some(count as usize) == replicas)
            && self.cleanup_policy.as_ref().is_none_or(|policy| {
                let actual = topic.overrides.get("cleanup.policy").map_or("delete", String::as_str);
                ["compact", "delete"].into_iter().all(|word| policy.contains(word) == actual.contains(word))
            })
    }
}

/// Tries once to create those of `topics` that do not exist. Returns the ones to try again.
pub async fn create_missing(services: &ApiServices, mut topics: Vec<InitialTopic>) -> Vec<InitialTopic> {
    let image = services.snapshot().image.clone();
    let tried: Vec<_> = topics.iter().map(|topic| topic.name.clone()).collect();
    topics.retain(|topic| {
        let existing = image.topic_named(&topic.name);
        if existing.is_some_and(|existing| !topic.matches(existing)) {
            warn!(
                "the topic {} has other partitions, replicas or another cleanup policy than create.topics lists, and \
                 stays as it is",
                topic.name
            );
        }
        existing.is_none()
    });
    let requests = topics.iter().map(|topic| {
        let default = default_topic(services, &topic.name, false);
        NewTopic {
            partitions: topic.partitions.or(default.partitions),
            replication_factor: topic.replication_factor.or(default.replication_factor),
            overrides: topic
                .cleanup_policy
                .iter()
                .map(|policy| ("cleanup.policy".to_owned(), policy.clone()))
                .collect(),
            ..default
        }
    });
    let results = create(services, requests.collect(), false, CREATE_TIMEOUT).await;
    let mut waiting = Vec::new();
    for (topic, result) in topics.into_iter().zip(results) {
        let Err(refusal) = result else { continue };
        match refusal.error {
            ResponseError::TopicAlreadyExists => {}
            // The other brokers may not have started yet.
            ResponseError::InvalidReplicationFactor => waiting.push(topic),
            error if error.is_retriable() => waiting.push(topic),
            _ => error!("cannot create the topic {}, which create.topics lists: {refusal}", topic.name),
        }
    }
    services.pending_topics.send_modify(|pending| {
        pending.retain(|name| !tried.contains(name));
        pending.extend(waiting.iter().map(|topic| topic.name.clone()));
    });
    waiting
}

/// Goes on until `topics` exist.
pub async fn keep_creating(services: &ApiServices, mut topics: Vec<InitialTopic>) {
    let mut warn_at = Some(Instant::now() + WARN_AFTER);
    while let Some(InitialTopic { name, .. }) = topics.first() {
        if warn_at.take_if(|at| *at <= Instant::now()).is_some() {
            warn!("the topic {name}, which create.topics lists, is created once there is a broker for each replica");
        }
        sleep(RETRY_PAUSE).await;
        let image = services.snapshot().image.clone();
        let (mut waiting, possible): (Vec<_>, _) = topics.into_iter().partition(|topic| {
            image.topic_named(&topic.name).is_none()
                && topic.replication_factor.is_some_and(|it| it as usize > image.brokers.len())
        });
        waiting.extend(create_missing(services, possible).await);
        topics = waiting;
    }
}
