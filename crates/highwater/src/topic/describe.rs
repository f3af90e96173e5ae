//! `highwater topic list` and `describe`.

use std::collections::BTreeMap;

use clap::Args;
use highwater_client::{Admin, OffsetSpec};
use highwater_metadata::display::{Count, Text};
use serde_json::json;
use tokio::time::timeout;

use crate::failure::Failure;
use crate::health::{REQUEST_TIMEOUT, State, TopicState, assess};
use crate::options::topic_name;
use crate::output::{cell, remark, show, table};

const EXAMPLES: &str = "Examples:
  highwater topic describe orders
  highwater topic describe --under-replicated";

/// List the topics, a name per line
#[derive(Args)]
#[command(after_help = "Example:\n  highwater topic list --internal")]
pub struct List {
    /// Include the cluster's own topics
    #[arg(long)]
    internal: bool,
}

/// Show each partition's leader, replicas, ISR and offsets
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Describe {
    /// [default: every topic]
    #[arg(value_parser = topic_name)]
    names: Vec<String>,
    /// Only partitions with a replica that is not in sync
    #[arg(long, alias = "under-replicated-partitions")]
    under_replicated: bool,
    /// Only partitions that refuse acks=all, with fewer in sync than min.insync.replicas
    #[arg(long, alias = "under-min-isr-partitions")]
    under_min_isr: bool,
    /// Only partitions without a leader
    #[arg(long, alias = "unavailable-partitions")]
    offline: bool,
}

impl List {
    pub async fn run(self, admin: &Admin, json: bool) -> Result<(), Failure> {
        let mut topics = admin.list_topics().await?;
        topics.retain(|topic| self.internal || !topic.internal);
        let entries = topics.iter().map(|topic| {
            let factor = topic.partitions.first().map(|partition| partition.replicas.len());
            json!({ "name": topic.name, "internal": topic.internal, "partitions": topic.partitions.len(), "replication_factor": factor })
        });
        show(json, &Vec::from_iter(entries), |_| {
            topics.iter().map(|topic| format!("{}\n", Text(&topic.name))).collect()
        })
    }
}

impl Describe {
    pub async fn run(self, admin: &Admin, json: bool) -> Result<(), Failure> {
        let mut described = if self.names.is_empty() { admin.list_topics().await? } else { Vec::new() };
        for name in &self.names {
            described.push(admin.describe_topic(name).await?);
        }
        let counts: BTreeMap<_, _> =
            described.iter().map(|topic| (topic.name.clone(), topic.partitions.len())).collect();
        let filters = [
            (self.under_replicated, State::UnderReplicated),
            (self.under_min_isr, State::UnderMinIsr),
            (self.offline, State::Offline),
        ];
        let least = filters.into_iter().find(|(wanted, _)| *wanted).map_or(State::Healthy, |(_, state)| state);
        let mut topics = assess(admin, described).await?;
        if let Some(error) = topics.iter().find_map(|topic| topic.settings_denied.as_ref()) {
            remark(format_args!("warning: settings are left out, and min.insync.replicas is taken to be 1: {error}"));
        }
        topics.iter_mut().for_each(|topic| topic.partitions.retain(|partition| partition.state >= least));
        topics.retain(|topic| !topic.partitions.is_empty());
        add_offsets(admin, &mut topics).await;
        show(json, &topics, |topics| {
            topics.iter().map(|topic| text(topic, counts[&topic.name])).collect::<Vec<_>>().join("\n\n")
        })
    }
}

/// Adds the offsets. A missing one is not an error, because the description is needed most when a leader does not
/// answer.
async fn add_offsets(admin: &Admin, topics: &mut [TopicState]) {
    let led = topics.iter().flat_map(|topic| &topic.partitions).filter(|partition| partition.leader.is_some());
    let names: Vec<_> = led.map(|partition| partition.name.clone()).collect();
    let look_up = async |spec| timeout(REQUEST_TIMEOUT, admin.list_offsets(&names, spec)).await;
    let (Ok(starts), Ok(ends)) = tokio::join!(look_up(OffsetSpec::Earliest), look_up(OffsetSpec::Latest)) else {
        return remark("warning: offsets are left out, because a leader does not answer");
    };
    if let Some(error) = ends.values().find_map(|end| end.as_ref().err()) {
        remark(format_args!("warning: some offsets are left out: {error}"));
    }
    for partition in topics.iter_mut().flat_map(|topic| &mut topic.partitions) {
        partition.start_offset = starts.get(&partition.name).and_then(|start| start.clone().ok());
        partition.end_offset = ends.get(&partition.name).and_then(|end| end.clone().ok());
    }
}

fn text(topic: &TopicState, partition_count: usize) -> String {
    let settings: String = topic.settings.iter().map(|(name, value)| format!(", {name}={}", cell(value))).collect();
    let heading = format!("Topic {}: {}{settings}", topic.name, Count(partition_count as i64, "partition"));
    let rows = topic.partitions.iter().map(|partition| {
        [
            partition.partition.to_string(),
            cell(partition.leader),
            cell(partition.preferred_leader),
            cell(&partition.replicas),
            cell(&partition.isr),
            cell(partition.start_offset),
            cell(partition.end_offset),
            partition.state.name().to_owned(),
        ]
    });
    let header = ["PARTITION", "LEADER", "PREFERRED", "REPLICAS", "ISR", "START", "END", "STATE"];
    format!("{}\n{}", Text(&heading), table(header, rows))
}
