//! `highwater wait`: for scripts that must not go on until the cluster is in some state.

use std::process::ExitCode;
use std::time::Duration;

use clap::Subcommand;
use highwater_client::inspect::Inspector;
use highwater_client::{Admin, PartitionDescription, TopicPartition};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use crate::failure::{Failure, is_denial};
use crate::health::{ClusterState, REQUEST_TIMEOUT, State};
use crate::options::{Actions, Selector, broker_id};
use crate::output::{cell, remark, show};

const EXAMPLES: &str = "Examples:
  highwater wait healthy --brokers 3 --timeout 2m
  highwater wait leader orders/0 --not 1
  highwater wait isr orders --size 2";
const INTERVAL: Duration = Duration::from_millis(50);
/// How many partitions are explained after a timeout.
const EXPLAINED: usize = 3;

/// Wait for a leader, an ISR or health, and explain why if it does not come within --timeout
#[derive(Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Condition {
    /// Until a partition, or every partition of a topic, has a leader
    #[command(after_help = "Example:\n  highwater wait leader orders/0 --not 1")]
    Leader {
        #[arg(value_name = "TOPIC[/PARTITION]")]
        target: Selector,
        /// The leader must be this broker
        #[arg(long, value_name = "BROKER", value_parser = broker_id(), conflicts_with = "not")]
        is: Option<i32>,
        /// The leader must be another than this broker
        #[arg(long, value_name = "BROKER", value_parser = broker_id())]
        not: Option<i32>,
    },
    /// Until every replica is in sync
    #[command(after_help = "Example:\n  highwater wait isr orders --size 2")]
    Isr {
        #[arg(value_name = "TOPIC[/PARTITION]")]
        target: Selector,
        /// Exactly this many must be in sync instead
        #[arg(long, value_name = "N")]
        size: Option<usize>,
    },
    /// Until the cluster is up and `cluster health` finds nothing wrong
    #[command(visible_alias = "health", after_help = "Example:\n  highwater wait healthy --brokers 3 --timeout 2m")]
    Healthy {
        /// At least this many brokers must be live
        #[arg(long, value_name = "N", default_value_t = 1)]
        brokers: usize,
    },
}

/// The reasons why a condition does not hold yet.
#[derive(Default)]
struct Obstacles {
    problems: Vec<String>,
    partitions: Vec<TopicPartition>,
}

pub async fn run(Actions { action: condition, options }: Actions<Condition>) -> Result<ExitCode, Failure> {
    let admin = options.admin()?;
    let start = Instant::now();
    let mut obstacles = Obstacles::only(format!("{} does not answer", options.bootstrap_servers()?));
    let waiting = async {
        loop {
            // Each attempt uses a new client, so that one broker's stale metadata cannot persist, and no failure is
            // retried for long.
            let found = async { condition.check(&options.admin()?).await }.await;
            obstacles = match found {
                Err(Failure::Cluster(error)) if is_denial(&error) => return Err(error),
                found => found.unwrap_or_else(|error| Obstacles::only(error.to_string())),
            };
            if obstacles.problems.is_empty() {
                return Ok(());
            }
            sleep(INTERVAL.max(start.elapsed() / 50).min(INTERVAL * 10)).await;
        }
    };
    let met = timeout(options.timeout, waiting).await.ok().transpose()?.is_some();
    let waited_ms = start.elapsed().as_millis() as u64;

    let inspector = Inspector::new(&admin);
    let mut explanations = Vec::new();
    for partition in obstacles.partitions.iter().take(EXPLAINED) {
        // Only Highwater brokers serve the private API, so a failure is ignored.
        if let Ok(Ok(evidence)) =
            timeout(REQUEST_TIMEOUT, inspector.evidence(partition.topic(), partition.partition())).await
        {
            explanations.push(evidence.explain());
        }
    }
    if !met && !options.json {
        remark(format_args!("error: timed out after {:?}", options.timeout));
        obstacles.problems.iter().take(10).for_each(|problem| remark(format_args!("  {problem}")));
    }
    let result =
        json!({ "met": met, "waited_ms": waited_ms, "problems": obstacles.problems, "explanations": explanations });
    show(options.json, &result, |_| explanations.iter().map(|explanation| format!("\n{explanation}")).collect())?;
    Ok(if met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Obstacles {
    fn only(problem: String) -> Self {
        Self { problems: vec![problem], partitions: Vec::new() }
    }
}

impl Condition {
    async fn check(&self, admin: &Admin) -> Result<Obstacles, Failure> {
        match self {
            Self::Leader { target, is, not } => {
                let suits = |leader| is.is_none_or(|is| is == leader) && *not != Some(leader);
                check_partitions(admin, target, |partition| partition.leader.is_some_and(suits)).await
            }
            Self::Isr { target, size } => {
                check_partitions(admin, target, |partition| match size {
                    Some(size) => partition.isr.len() == *size,
                    None => partition.leader.is_some() && partition.isr.len() == partition.replicas.len(),
                })
                .await
            }
            Self::Healthy { brokers } => {
                let cluster = ClusterState::read(admin).await?;
                let mut problems = cluster.problems();
                if cluster.brokers.len() < *brokers {
                    problems.push(format!("{} of {brokers} brokers are live", cluster.brokers.len()));
                }
                let mut troubled: Vec<_> = cluster.partitions().filter(|each| each.state != State::Healthy).collect();
                troubled.sort_by_key(|partition| std::cmp::Reverse(partition.state));
                Ok(Obstacles { problems, partitions: troubled.iter().map(|each| each.name.clone()).collect() })
            }
        }
    }
}

async fn check_partitions(
    admin: &Admin,
    target: &Selector,
    holds: impl Fn(&PartitionDescription) -> bool,
) -> Result<Obstacles, Failure> {
    let topic = admin.describe_topic(&target.topic).await?;
    let mut obstacles = Obstacles::default();
    for name in target.select(&topic)? {
        let partition = &topic.partitions[name.partition() as usize];
        if !holds(partition) {
            let leader = partition.leader.map_or("no leader".to_owned(), |leader| format!("leader {leader}"));
            let isr = cell(&partition.isr);
            let replicas = cell(&partition.replicas);
            obstacles.problems.push(format!("{name} has {leader}, ISR {isr} and replicas {replicas}"));
            obstacles.partitions.push(name);
        }
    }
    Ok(obstacles)
}
