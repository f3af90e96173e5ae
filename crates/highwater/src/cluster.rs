//! `highwater cluster`: the brokers and controllers, and whether all is well.

use std::process::ExitCode;

use clap::Subcommand;
use highwater_metadata::MoveGoal;
use highwater_metadata::display::{Count, List, Text};
use serde::Serialize;
use serde_json::json;

use crate::failure::Failure;
use crate::health::{ClusterState, State};
use crate::moves::MoveOptions;
use crate::options::Actions;
use crate::output::{cell, show, table};

const EXAMPLES: &str = "Examples:
  highwater cluster status -b broker-1:9092
  highwater cluster health || echo 'something is wrong'";
const REBALANCE_EXAMPLES: &str =
    "The controller goes on if this command ends. Run it again to wait, or to change the throttle.

Examples:
  highwater cluster rebalance --dry-run
  highwater cluster rebalance --throttle 50MB
  highwater cluster rebalance --cancel";

/// Show the cluster's nodes and health, or rebalance it
#[derive(Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Action {
    /// Show the controllers, the brokers and how many partitions each holds
    #[command(after_help = "Example:\n  highwater cluster status --json | jq '.brokers[].address'")]
    Status,
    /// List what is wrong, and exit with 1 if anything is
    #[command(after_help = "Example:\n  highwater cluster health || echo 'something is wrong'")]
    Health,
    /// Even out replicas and leaders over the brokers, with the fewest moves and with regard to racks
    #[command(after_help = REBALANCE_EXAMPLES)]
    Rebalance(MoveOptions),
}

#[derive(Serialize)]
struct Status<'a> {
    cluster_id: Option<&'a str>,
    active_controller: Option<i32>,
    controllers: Vec<i32>,
    brokers: Vec<BrokerStatus<'a>>,
    topics: usize,
    partitions: usize,
    unhealthy_partitions: usize,
    problems: Vec<String>,
}

#[derive(Serialize)]
struct BrokerStatus<'a> {
    id: i32,
    address: Option<&'a str>,
    rack: Option<&'a str>,
    state: &'static str,
    leaders: usize,
    replicas: usize,
}

pub async fn run(Actions { action, options }: Actions<Action>) -> Result<ExitCode, Failure> {
    let admin = options.admin()?;
    match action {
        Action::Status => {
            show(options.json, &status(&ClusterState::read(&admin).await?), status_text).map(|()| ExitCode::SUCCESS)
        }
        Action::Rebalance(moves) => {
            moves.run(&admin, MoveGoal::Rebalance, options.json).await.map(|()| ExitCode::SUCCESS)
        }
        Action::Health => {
            let problems = ClusterState::read(&admin).await?.problems();
            let healthy = problems.is_empty();
            show(options.json, &json!({ "healthy": healthy, "problems": problems }), |_| {
                format!("{}\n{}", if healthy { "healthy" } else { "not healthy" }, indented(&problems))
            })?;
            Ok(if healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
        }
    }
}

fn status(cluster: &ClusterState) -> Status<'_> {
    let broker = |id, address, rack, state| BrokerStatus {
        id,
        address,
        rack,
        state,
        leaders: cluster.partitions().filter(|partition| partition.leader == Some(id)).count(),
        replicas: cluster.partitions().filter(|partition| partition.replicas.contains(&id)).count(),
    };
    let live = cluster.brokers.iter().map(|(live, answer)| {
        broker(live.id, Some(&*live.address), live.rack.as_deref(), if answer.is_ok() { "up" } else { "unreachable" })
    });
    let mut brokers: Vec<_> =
        live.chain(cluster.missing_brokers().into_iter().map(|id| broker(id, None, None, "down"))).collect();
    brokers.sort_by_key(|broker| broker.id);
    let quorum = cluster.quorum.iter().flatten().next();
    Status {
        cluster_id: cluster.id.as_deref(),
        active_controller: quorum.and_then(|quorum| quorum.leader),
        controllers: quorum.iter().flat_map(|quorum| &quorum.voters).map(|voter| voter.id).collect(),
        brokers,
        topics: cluster.topics.len(),
        partitions: cluster.partitions().count(),
        unhealthy_partitions: cluster.partitions().filter(|partition| partition.state != State::Healthy).count(),
        problems: cluster.problems(),
    }
}

fn status_text(status: &Status<'_>) -> String {
    let mut text = format!(
        "Cluster {}: {}, {}\n",
        Text(&cell(status.cluster_id)),
        Count(status.topics as i64, "topic"),
        Count(status.partitions as i64, "partition")
    );
    if let Some(active) = status.active_controller {
        text += &format!("Controllers: {}; {active} is active\n", List(&status.controllers));
    }
    let rows = status.brokers.iter().map(|broker| {
        let BrokerStatus { id, address, rack, state, leaders, replicas } = *broker;
        [id.to_string(), cell(address), cell(rack), state.to_owned(), leaders.to_string(), replicas.to_string()]
    });
    text += &format!("\n{}\n", table(["BROKER", "ADDRESS", "RACK", "STATE", "LEADERS", "REPLICAS"], rows));
    if !status.problems.is_empty() {
        text += &format!("\nProblems:\n{}", indented(&status.problems));
    }
    text
}

fn indented(lines: &[String]) -> String {
    lines.iter().map(|line| format!("  {}\n", Text(line))).collect()
}
