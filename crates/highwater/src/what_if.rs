//! `highwater what-if`: what a fault would do to a cluster. It changes nothing.

use std::process::ExitCode;

use clap::Args;
use highwater_client::inspect::Inspector;
use highwater_lab::internal::what_if_query;
use highwater_metadata::display::{Count, List};
use highwater_metadata::query::what_if::{Forecast, WhatIfQuery};

use crate::failure::Failure;
use crate::options::Options;
use crate::output::show;

const EXAMPLES: &str = "\
Faults:
  kill, stop, start, restart, pause, resume, isolate, power-cut, wipe, disk-full, disk-error, disk-hang TARGET...
  cut A B

Targets:
  a node's id, leader:TOPIC/N, follower:TOPIC/N, controller (the active one), coordinator:GROUP,
  transaction-coordinator:ID, rack:NAME, brokers, controllers, all

Examples:
  highwater what-if kill 1 2
  highwater what-if isolate rack:east --topic orders
  highwater what-if stop 3 --json | jq .totals";

/// Say what a fault would do to each partition and to the controllers, without doing it
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// The fault, and its targets
    #[arg(required = true, value_name = "FAULT")]
    words: Vec<String>,
    /// Only the partitions of this topic
    #[arg(long)]
    topic: Option<String>,
    #[command(flatten)]
    options: Options,
}

pub async fn run(Arguments { words, topic, options }: Arguments) -> Result<ExitCode, Failure> {
    let query = WhatIfQuery { topic, ..what_if_query(&words.join(" ")).map_err(Failure::Usage)? };
    let forecast = Inspector::new(&options.admin()?).what_if(query).await?;
    show(options.json, &forecast, |forecast| render(&words[0], forecast))?;
    Ok(ExitCode::SUCCESS)
}

fn render(verb: &str, forecast: &Forecast) -> String {
    let Forecast { nodes, quorum, totals, summary, partitions, notes, .. } = forecast;
    let noun = if nodes.len() == 1 { "node" } else { "nodes" };
    let verb = verb.split_whitespace().next().unwrap_or_default();
    let heading = format!("What if: {verb} {noun} {}. Nothing has been changed.", List(nodes));
    let names: Vec<_> = partitions.iter().map(|it| format!("{}/{}", it.topic, it.partition)).collect();
    let width = names.iter().map(String::len).max().unwrap_or(0);
    let mut lines: Vec<_> =
        names.iter().zip(partitions).map(|(name, it)| format!("{name:<width$}  {}", it.text)).collect();
    if totals.affected > partitions.len() {
        let more = Count((totals.affected - partitions.len()) as i64, "more partition");
        lines.push(format!("and {more}, none of them worse off; --topic narrows the list"));
    }
    let blocks = [heading, lines.join("\n"), format!("{summary}\n{}", quorum.text), notes.join("\n")];
    blocks.into_iter().filter(|block| !block.is_empty()).collect::<Vec<_>>().join("\n\n")
}
