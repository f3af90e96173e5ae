//! Topics: listing, describing, creating, growing and deleting them, and their offsets.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_topics_request::{
    CreatableReplicaAssignment, CreatableTopic, CreatableTopicConfig,
};
use kafka_protocol::messages::{BrokerId, CreatePartitionsRequest, CreateTopicsRequest, DeleteTopicsRequest};
use tokio::time::{sleep, timeout};

use super::{Admin, only};
use crate::cluster::Topics;
use crate::error::{Error, check_explained};
use crate::metadata::TopicDescription;
use crate::offsets::{self, IsolationLevel, OffsetSpec};
use crate::partition::{TopicPartition, topic_name};

/// The longest wait for a successful change to show in the metadata.
const METADATA_WAIT: Duration = Duration::from_secs(2);

/// A topic to create. What is not set takes the cluster's default.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct NewTopic {
    name: String,
    partitions: Option<i32>,
    replication_factor: Option<i16>,
    replicas: Vec<Vec<i32>>,
    settings: BTreeMap<String, String>,
}

impl NewTopic {
    /// Returns a topic with this name.
    pub fn new(name: impl Into<String>) -> Self {
        let name = name.into();
        Self { name, partitions: None, replication_factor: None, replicas: Vec::new(), settings: BTreeMap::new() }
    }

    /// Sets the number of partitions.
    pub fn partitions(mut self, count: i32) -> Self {
        self.partitions = Some(count);
        self
    }

    /// Sets the number of replicas of each partition.
    pub fn replication_factor(mut self, factor: i16) -> Self {
        self.replication_factor = Some(factor);
        self
    }

    /// Sets the brokers of each partition, preferred leader first, in place of a partition count and replication
    /// factor.
    pub fn replicas(mut self, replicas: Vec<Vec<i32>>) -> Self {
        self.replicas = replicas;
        self
    }

    /// Overrides a setting, such as `min.insync.replicas`.
    pub fn setting(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.settings.insert(name.into(), value.into());
        self
    }

    fn to_wire(&self) -> CreatableTopic {
        let assignments = self.replicas.iter().zip(0..).map(|(replicas, index)| {
            CreatableReplicaAssignment::default()
                .with_partition_index(index)
                .with_broker_ids(replicas.iter().copied().map(BrokerId).collect())
        });
        let settings = self.settings.iter().map(|(name, value)| {
            CreatableTopicConfig::default().with_name(name.clone().into()).with_value(Some(value.clone().into()))
        });
        CreatableTopic::default()
            .with_name(topic_name(&self.name))
            .with_num_partitions(self.partitions.unwrap_or(-1))
            .with_replication_factor(self.replication_factor.unwrap_or(-1))
            .with_assignments(assignments.collect())
            .with_configs(settings.collect())
    }
}

impl Admin {
    /// Describes every topic, internal ones included, in order of name.
    pub async fn list_topics(&self) -> Result<Vec<TopicDescription>, Error> {
        let metadata = self.cluster.retry("listing topics", || self.cluster.refresh(Topics::All)).await?;
        let mut topics: Vec<_> = metadata.topics.values().flatten().map(|topic| (**topic).clone()).collect();
        topics.sort_unstable_by(|left, right| left.name.cmp(&right.name));
        Ok(topics)
    }

    /// Describes one topic. It never creates it.
    pub async fn describe_topic(&self, name: &str) -> Result<TopicDescription, Error> {
        let names = [Arc::from(name)];
        let attempt = || async { Ok((**self.cluster.refresh(Topics::existing(&names)).await?.topic(name)?).clone()) };
        self.cluster.retry("describing a topic", attempt).await
    }

    /// Creates a topic.
    pub async fn create_topic(&self, topic: &NewTopic) -> Result<(), Error> {
        let request = CreateTopicsRequest::default()
            .with_topics(vec![topic.to_wire()])
            .with_timeout_ms(self.controller_timeout());
        let subject = format!("topic {}", topic.name);
        self.ask_controller("creating a topic", &request, |response| {
            let result = only(response.topics, &subject)?;
            check_explained(result.error_code, &result.error_message, &subject)
        })
        .await?;
        self.wait_for_metadata(&topic.name, |partitions| partitions > 0).await;
        Ok(())
    }

    /// Deletes a topic and its records.
    pub async fn delete_topic(&self, name: &str) -> Result<(), Error> {
        let request = DeleteTopicsRequest::default()
            .with_topic_names(vec![topic_name(name)])
            .with_timeout_ms(self.controller_timeout());
        let subject = format!("topic {name}");
        self.ask_controller("deleting a topic", &request, |response| {
            let result = only(response.responses, &subject)?;
            check_explained(result.error_code, &result.error_message, &subject)
        })
        .await?;
        self.wait_for_metadata(name, |partitions| partitions == 0).await;
        Ok(())
    }

    /// Adds partitions until the topic has `total`. Keys then map to different partitions than before.
    pub async fn grow_topic(&self, name: &str, total: i32) -> Result<(), Error> {
        let topic =
            CreatePartitionsTopic::default().with_name(topic_name(name)).with_count(total).with_assignments(None);
        let request =
            CreatePartitionsRequest::default().with_topics(vec![topic]).with_timeout_ms(self.controller_timeout());
        let subject = format!("topic {name}");
        self.ask_controller("adding partitions", &request, |response| {
            let result = only(response.results, &subject)?;
            check_explained(result.error_code, &result.error_message, &subject)
        })
        .await?;
        self.wait_for_metadata(name, |partitions| partitions >= total as usize).await;
        Ok(())
    }

    /// Looks up an offset in each partition. One that is offline fails at once, and alone.
    pub async fn list_offsets(
        &self,
        partitions: &[TopicPartition],
        spec: OffsetSpec,
    ) -> BTreeMap<TopicPartition, Result<i64, Error>> {
        offsets::look_up(&self.cluster, partitions, spec, IsolationLevel::ReadUncommitted, false).await
    }

    /// Looks up each partition's last stable offset: where its oldest open transaction begins, or else the high watermark.
    pub async fn last_stable_offsets(
        &self,
        partitions: &[TopicPartition],
    ) -> BTreeMap<TopicPartition, Result<i64, Error>> {
        offsets::look_up(&self.cluster, partitions, OffsetSpec::Latest, IsolationLevel::ReadCommitted, false).await
    }

    /// Waits until the metadata shows a change. A broker may reply before it has applied the change, and the caller's
    /// next call should see it.
    async fn wait_for_metadata(&self, name: &str, partition_count_shows_change: impl Fn(usize) -> bool) {
        let names = [Arc::from(name)];
        let shown = async {
            while let Ok(metadata) = self.cluster.refresh(Topics::existing(&names)).await
                && !partition_count_shows_change(metadata.topic(name).map_or(0, |topic| topic.partitions.len()))
            {
                sleep(self.cluster.config.retry_backoff).await;
            }
        };
        let _ = timeout(METADATA_WAIT, shown).await;
    }
}
