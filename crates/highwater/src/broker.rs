//! `highwater broker`: what each broker holds, and how one is retired.

use std::process::ExitCode;

use clap::Subcommand;
use highwater_metadata::query::{BrokerHoldings, MovesReport};
use highwater_metadata::{BrokerState, MoveGoal, MoveState, NodeId};
use serde_json::{Value, json};

use crate::failure::Failure;
use crate::moves::{self, MoveOptions};
use crate::options::{Actions, broker_id};
use crate::output::{cell, remark, show, table};

const EXAMPLES: &str = "Examples:
  highwater broker list
  highwater broker drain 3 --throttle 50MB
  highwater broker remove 3";
const DRAIN_EXAMPLES: &str =
    "The controller goes on if this command ends. Run it again to wait, or to change the throttle.

Examples:
  highwater broker drain 3 --dry-run
  highwater broker drain 3 --throttle 50MB
  highwater broker drain 3 --undo";

/// List, drain and remove brokers
#[derive(Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Action {
    /// Show what each broker holds, and the drains and the rebalance that are under way
    #[command(after_help = "Example:\n  highwater broker list --json | jq '.brokers[].replicas'")]
    List,
    /// Move every replica off a broker, running or not, and keep new ones away from it
    #[command(after_help = DRAIN_EXAMPLES)]
    Drain {
        #[arg(value_name = "BROKER", value_parser = broker_id())]
        id: i32,
        #[command(flatten)]
        moves: MoveOptions,
    },
    /// Forget a broker that has stopped and holds nothing
    #[command(after_help = "Example:\n  highwater broker remove 3")]
    Remove {
        #[arg(value_name = "BROKER", value_parser = broker_id())]
        id: i32,
    },
}

pub async fn run(Actions { action, options }: Actions<Action>) -> Result<ExitCode, Failure> {
    let admin = options.admin()?;
    match action {
        Action::List => {
            let report = admin.describe_moves().await?;
            if !report.is_current {
                remark("No controller has confirmed this, so it may be out of date.");
            }
            show(options.json, &list_json(&report), |_| list_text(&report))?;
        }
        Action::Drain { id, moves } => moves.run(&admin, MoveGoal::Drain { broker: NodeId(id) }, options.json).await?,
        Action::Remove { id } => {
            admin.unregister_broker(id).await?;
            show(options.json, &json!({ "removed": id }), |_| format!("Removed broker {id}."))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn list_json(report: &MovesReport) -> Value {
    let brokers = report.brokers.iter().map(|broker| {
        json!({
            "id": broker.id, "address": broker.address.as_ref().map(ToString::to_string), "rack": broker.rack,
            "state": state(broker), "drain": drain(broker), "leaders": broker.leaders, "replicas": broker.replicas,
            "incoming": broker.incoming, "outgoing": broker.outgoing,
        })
    });
    let running = report.operations.iter().filter(|operation| operation.state == MoveState::Running);
    json!({ "brokers": Vec::from_iter(brokers), "operations": Vec::from_iter(running.map(moves::to_json)) })
}

fn list_text(report: &MovesReport) -> String {
    let rows = report.brokers.iter().map(|broker| {
        [
            broker.id.to_string(),
            cell(&broker.address),
            cell(&broker.rack),
            state(broker).to_owned(),
            cell(drain(broker)),
            broker.leaders.to_string(),
            broker.replicas.to_string(),
            broker.incoming.to_string(),
            broker.outgoing.to_string(),
        ]
    });
    let header = ["BROKER", "ADDRESS", "RACK", "STATE", "DRAIN", "LEADERS", "REPLICAS", "INCOMING", "OUTGOING"];
    let mut text = table(header, rows) + "\n";
    for operation in report.operations.iter().filter(|operation| operation.state == MoveState::Running) {
        let throttle = operation.throttle.map(|rate| format!(", at {rate} bytes/s")).unwrap_or_default();
        text += &format!("\nUnder way is {}{throttle}: {}", operation.goal, moves::progress_text(operation));
    }
    text
}

fn state(broker: &BrokerHoldings) -> &'static str {
    match broker.state {
        BrokerState::Active => "up",
        BrokerState::Stopping => "stopping",
        BrokerState::Fenced => "down",
    }
}

fn drain(broker: &BrokerHoldings) -> Option<&'static str> {
    broker.is_drained.then_some(if broker.replicas > 0 { "draining" } else { "drained" })
}
