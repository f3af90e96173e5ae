//! `highwater explain`: who leads a partition and why, how its replicas stand, and what becomes of writes.

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use clap::Args;
use highwater_client::inspect::Inspector;
use highwater_metadata::explain::{Explanation, TransactionStanding};

use crate::failure::Failure;
use crate::options::{Options, Selector};
use crate::output::{cell, show, table};

const EXAMPLES: &str = "Examples:
  highwater explain orders/0
  highwater explain orders/0 --json";
const WIDTH: usize = 100;

/// Say who leads a partition and why, how each replica stands, and what holds back writes or reads
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    #[arg(value_name = "TOPIC/PARTITION", value_parser = partition)]
    partition: (String, i32),
    #[command(flatten)]
    options: Options,
}

pub async fn run(Arguments { partition: (topic, index), options }: Arguments) -> Result<ExitCode, Failure> {
    let explanation = Inspector::new(&options.admin()?).explain(&topic, index).await?;
    show(options.json, &explanation, render)?;
    Ok(ExitCode::SUCCESS)
}

fn partition(text: &str) -> Result<(String, i32), &'static str> {
    match text.parse() {
        Ok(Selector { topic, partition: Some(index) }) => Ok((topic, index)),
        _ => Err("expected TOPIC/PARTITION, such as orders/0"),
    }
}

fn render(explanation: &Explanation) -> String {
    let Explanation { topic, partition, summary, paragraphs, replicas, .. } = explanation;
    // In a pipe a sentence stays on one line, for grep.
    let width = if io::stdout().is_terminal() { WIDTH } else { usize::MAX };
    let mut blocks: Vec<_> = [summary].into_iter().chain(paragraphs).map(|text| wrap(text, width, "")).collect();
    let rows = replicas.iter().map(|replica| {
        [replica.broker.to_string(), replica.standing.to_string(), cell(replica.log_end), cell(replica.lag)]
    });
    blocks.push(table(["BROKER", "STANDING", "LOG END", "LAG"], rows));
    let details: Vec<_> = replicas.iter().map(|replica| wrap(&format!("- {}", replica.text), width, "  ")).collect();
    blocks.push(details.join("\n"));
    if explanation.forced_election.is_some() {
        blocks.push(format!("To force an election, at that risk: highwater topic elect {topic}/{partition} --unclean"));
    }
    if let Some(hanging) = explanation.transaction.as_ref().filter(|it| it.standing == TransactionStanding::Hanging) {
        let target = format!("--topic {topic}/{partition} --producer-id {}", hanging.producer_id);
        blocks.push(format!("To abort it now: highwater transaction abort {target}"));
    }
    blocks.join("\n\n")
}

fn wrap(text: &str, width: usize, indent: &str) -> String {
    let mut lines = Vec::<String>::new();
    for word in text.split(' ') {
        match lines.last_mut() {
            Some(line) if line.len() + word.len() < width => line.extend([" ", word]),
            Some(_) => lines.push(format!("{indent}{word}")),
            None => lines.push(word.to_owned()),
        }
    }
    lines.join("\n")
}
