//! `kafka-topics`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use clap::{ArgGroup, Args, value_parser};
use highwater_client::admin::{NewTopic, Resource, Setting, SettingChange, SettingSource};
use highwater_client::{Admin, ErrorCode, TopicDescription};
use highwater_metadata::display::Text;
use regex_lite::Regex;
use tokio::time::sleep;

use super::RETRY_INTERVAL;
use super::connection::Connection;
use crate::failure::Failure;
use crate::health::{PartitionState, State, assess};
use crate::options::name_and_value;
use crate::output::print;

/// A job that starts with the brokers may reach the first before the others have joined. Kafka's tool is spared that by
/// its own slow start.
const WAIT_FOR_MORE_BROKERS: Duration = Duration::from_secs(10);
/// These actions would ignore a filter, or a setting. Whoever gives one expects less to be deleted or changed.
const NOT_DESCRIBE: [&str; 4] = ["list", "create", "alter", "delete"];
const NO_SETTINGS: [&str; 3] = ["list", "describe", "delete"];

/// Create, list, describe, alter and delete topics
#[derive(Args)]
#[command(group = ArgGroup::new("action").required(true))]
pub struct Arguments {
    #[command(flatten)]
    connection: Connection,
    #[arg(long, group = "action")]
    list: bool,
    #[arg(long, group = "action")]
    describe: bool,
    #[arg(long, group = "action", requires = "topic")]
    create: bool,
    #[arg(long, group = "action", requires = "topic")]
    alter: bool,
    #[arg(long, group = "action", requires = "topic")]
    delete: bool,
    /// A name for --create, and otherwise a regular expression
    #[arg(long)]
    topic: Option<String>,
    #[arg(long, value_name = "N", value_parser = value_parser!(i32).range(1..))]
    #[arg(conflicts_with_all = NO_SETTINGS)]
    partitions: Option<i32>,
    #[arg(long, value_name = "N", value_parser = value_parser!(i16).range(1..), conflicts_with = "alter")]
    #[arg(conflicts_with_all = NO_SETTINGS)]
    replication_factor: Option<i16>,
    /// The brokers of each partition, as in 1:2,2:3
    #[arg(long, value_name = "LIST", value_parser = replica_list, value_delimiter = ',')]
    #[arg(conflicts_with_all = ["alter", "partitions", "replication_factor"])]
    #[arg(conflicts_with_all = NO_SETTINGS)]
    replica_assignment: Vec<Replicas>,
    #[arg(long, value_name = "NAME=VALUE", value_parser = name_and_value)]
    #[arg(conflicts_with_all = NO_SETTINGS)]
    config: Vec<(String, String)>,
    #[arg(long)]
    if_not_exists: bool,
    #[arg(long)]
    if_exists: bool,
    #[arg(long)]
    exclude_internal: bool,
    #[arg(long, conflicts_with_all = NOT_DESCRIBE)]
    under_replicated_partitions: bool,
    #[arg(long, conflicts_with_all = NOT_DESCRIBE)]
    under_min_isr_partitions: bool,
    #[arg(long, conflicts_with_all = NOT_DESCRIBE)]
    at_min_isr_partitions: bool,
    #[arg(long, conflicts_with_all = NOT_DESCRIBE)]
    unavailable_partitions: bool,
    #[arg(long, conflicts_with_all = NOT_DESCRIBE)]
    topics_with_overrides: bool,
}

#[derive(Clone)]
struct Replicas(Vec<i32>);

impl Arguments {
    pub async fn run(self) -> Result<(), Failure> {
        if self.alter && self.partitions.is_none() && self.config.is_empty() {
            return Err(Failure::usage("--alter needs --partitions or --config"));
        }
        let admin = &self.connection.admin().await?;
        if let Some(name) = self.topic.as_ref().filter(|_| self.create) {
            return self.create(admin, name).await;
        }
        let pattern = pattern(self.topic.as_deref().unwrap_or(".*"))?;
        let mut topics = admin.list_topics().await?;
        topics.retain(|topic| pattern.is_match(&topic.name) && !(self.exclude_internal && topic.internal));
        if self.list {
            return topics.iter().try_for_each(|topic| print(&Text(&topic.name).to_string()));
        }
        if let Some(name) = self.topic.as_ref().filter(|_| topics.is_empty() && !self.if_exists) {
            return fail(format!("Topic '{name}' does not exist as expected"), "IllegalArgumentException");
        }
        if self.describe {
            return self.describe(admin, topics).await;
        }
        for topic in &topics {
            if self.delete { admin.delete_topic(&topic.name).await? } else { self.alter(admin, &topic.name).await? }
        }
        Ok(())
    }

    async fn create(&self, admin: &Admin, name: &str) -> Result<(), Failure> {
        let topic = NewTopic::new(name).replicas(self.replica_assignment.iter().map(|each| each.0.clone()).collect());
        let topic = self.partitions.into_iter().fold(topic, NewTopic::partitions);
        let topic = self.replication_factor.into_iter().fold(topic, NewTopic::replication_factor);
        let topic = self.config.iter().fold(topic, |topic, (name, value)| topic.setting(name.trim(), value.trim()));
        let start = Instant::now();
        loop {
            let Err(error) = admin.create_topic(&topic).await else { return print(&format!("Created topic {name}.")) };
            match error.code() {
                Some(ErrorCode::TOPIC_ALREADY_EXISTS) if self.if_not_exists => return Ok(()),
                Some(ErrorCode::TOPIC_ALREADY_EXISTS) => {
                    return fail(format!("Topic '{name}' already exists."), "TopicExistsException");
                }
                Some(ErrorCode::INVALID_REPLICATION_FACTOR | ErrorCode::INVALID_REPLICA_ASSIGNMENT)
                    if start.elapsed() < WAIT_FOR_MORE_BROKERS =>
                {
                    sleep(RETRY_INTERVAL).await;
                }
                _ => return Err(error.into()),
            }
        }
    }

    async fn alter(&self, admin: &Admin, name: &str) -> Result<(), Failure> {
        let changes: Vec<_> = self.config.iter().map(|(name, value)| SettingChange::set(name, value)).collect();
        if !changes.is_empty() {
            admin.alter_settings(&Resource::Topic(name.to_owned()), &changes).await?;
        }
        if let Some(total) = self.partitions {
            admin.grow_topic(name, total).await?;
        }
        Ok(())
    }

    async fn describe(&self, admin: &Admin, topics: Vec<TopicDescription>) -> Result<(), Failure> {
        let ids: BTreeMap<_, _> = topics.iter().map(|topic| (topic.name.clone(), topic.id())).collect();
        let settings = admin.topic_settings(&Vec::from_iter(topics.iter().map(|topic| topic.name.as_str()))).await?;
        let is_filtered = self.under_replicated_partitions
            || self.under_min_isr_partitions
            || self.at_min_isr_partitions
            || self.unavailable_partitions;
        let mut lines = Vec::new();
        for (topic, settings) in assess(admin, topics).await?.into_iter().zip(settings) {
            let name = Text(&topic.name);
            let overrides = overrides(&settings?);
            if !is_filtered && (!self.topics_with_overrides || !overrides.is_empty()) {
                let id = ids[&topic.name].map(|id| format!("\tTopicId: {}", URL_SAFE_NO_PAD.encode(id)));
                lines.push(format!(
                    "Topic: {name}{}\tPartitionCount: {}\tReplicationFactor: {}\tConfigs: {}",
                    id.unwrap_or_default(),
                    topic.partitions.len(),
                    topic.partitions.first().map_or(0, |partition| partition.replicas.len()),
                    Text(&overrides)
                ));
            }
            let is_shown = |each: &&PartitionState| !self.topics_with_overrides && (!is_filtered || self.selects(each));
            lines.extend(topic.partitions.iter().filter(is_shown).map(|partition| {
                format!(
                    "\tTopic: {name}\tPartition: {}\tLeader: {}\tReplicas: {}\tIsr: {}\tElr: N/A\tLastKnownElr: N/A",
                    partition.partition,
                    partition.leader.map_or("none".to_owned(), |leader| leader.to_string()),
                    ids_text(&partition.replicas),
                    ids_text(&partition.isr)
                )
            }));
        }
        print(&lines.join("\n"))
    }

    fn selects(&self, partition: &PartitionState) -> bool {
        (self.under_replicated_partitions && partition.state >= State::UnderReplicated)
            || (self.under_min_isr_partitions && partition.state >= State::UnderMinIsr)
            || (self.at_min_isr_partitions && partition.isr.len() == partition.min_isr)
            || (self.unavailable_partitions && partition.state == State::Offline)
    }
}

/// Parses a pattern of topics. It must match a whole name, and commas separate alternatives.
fn pattern(text: &str) -> Result<Regex, Failure> {
    let alternatives = text.replace(',', "|").replace(' ', "");
    Regex::new(&format!("^(?:{})$", alternatives.trim_matches(['"', '\''])))
        .map_err(|error| Failure::Usage(format!("{text} is not a regular expression: {error}")))
}

/// Fails with the words that scripts look for. Kafka prints the message as output, and the exception as an error.
fn fail(message: String, exception: &str) -> Result<(), Failure> {
    print(&format!("Error while executing topic command : {}", Text(&message)))?;
    Err(Failure::Refused(format!("{exception}: {message}")))
}

fn overrides(settings: &[Setting]) -> String {
    let overrides = settings.iter().filter(|setting| setting.source != SettingSource::Default);
    let pairs = overrides.map(|setting| format!("{}={}", setting.name, setting.value.as_deref().unwrap_or("null")));
    pairs.collect::<Vec<_>>().join(",")
}

fn ids_text(ids: &[i32]) -> String {
    ids.iter().map(i32::to_string).collect::<Vec<_>>().join(",")
}

fn replica_list(text: &str) -> Result<Replicas, &'static str> {
    let ids = text.split(':').map(|id| id.trim().parse()).collect::<Result<_, _>>();
    ids.map(Replicas).map_err(|_| "expected the ids of brokers, as in 1:2,2:3")
}
