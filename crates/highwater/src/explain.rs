//! `highwater explain`: who leads a partition and why, how its replicas stand, and what becomes of writes. For a
//! group: who owns what, what it waits for, and why it last rebalanced.

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use clap::Args;
use highwater_client::inspect::Inspector;
use highwater_metadata::display::Text;
use highwater_metadata::explain::{Explanation, GroupExplanation, PartitionRanges, TransactionStanding};

use crate::failure::Failure;
use crate::options::{Options, Selector};
use crate::output::{cell, show, table};

const EXAMPLES: &str = "Examples:
  highwater explain orders/0
  highwater explain orders/0 --json
  highwater explain group:readers";
const WIDTH: usize = 100;
/// The text names this many of the things that a group waits for. The JSON has them all.
const WAITS: usize = 10;

/// Say who leads a partition and what holds it back, or who owns what in a group and why it rebalanced
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    #[arg(value_name = "TOPIC/PARTITION|group:NAME", value_parser = subject)]
    subject: Subject,
    #[command(flatten)]
    options: Options,
}

#[derive(Clone)]
enum Subject {
    Partition(String, i32),
    Group(String),
}

pub async fn run(Arguments { subject, options }: Arguments) -> Result<ExitCode, Failure> {
    let inspector = Inspector::new(&options.admin()?);
    match subject {
        Subject::Partition(topic, index) => show(options.json, &inspector.explain(&topic, index).await?, render)?,
        Subject::Group(group) => show(options.json, &inspector.explain_group(&group).await?, render_group)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn subject(text: &str) -> Result<Subject, &'static str> {
    match (text.strip_prefix("group:"), text.parse()) {
        (Some(group), _) if !group.is_empty() => Ok(Subject::Group(group.to_owned())),
        (None, Ok(Selector { topic, partition: Some(index) })) => Ok(Subject::Partition(topic, index)),
        _ => Err("expected TOPIC/PARTITION, such as orders/0, or group:NAME"),
    }
}

/// In a pipe a sentence stays on one line, for grep.
fn width() -> usize {
    if io::stdout().is_terminal() { WIDTH } else { usize::MAX }
}

fn render_group(explanation: &GroupExplanation) -> String {
    let GroupExplanation { summary, waits_for, paragraphs, members, .. } = explanation;
    let mut blocks: Vec<_> = [summary].into_iter().chain(paragraphs).map(|text| wrap(text, width(), "")).collect();
    if !waits_for.is_empty() {
        let more = (waits_for.len() > WAITS).then(|| format!("{} more, which --json lists", waits_for.len() - WAITS));
        let items = waits_for.iter().take(WAITS).chain(&more).map(|item| wrap(&format!("- {item}"), width(), "  "));
        blocks.push(format!("It waits for:\n{}", items.collect::<Vec<_>>().join("\n")));
    }
    let rows = members.iter().map(|member| {
        let [owns, gives_up, gains] = [&member.owns, &member.gives_up, &member.gains]
            .map(|partitions| cell((!partitions.is_empty()).then_some(PartitionRanges(partitions))));
        [Text(&member.id).to_string(), Text(&member.client_id).to_string(), member.host.clone(), owns, gives_up, gains]
    });
    if !members.is_empty() {
        blocks.push(table(["MEMBER", "CLIENT", "HOST", "OWNS", "GIVES UP", "GAINS"], rows));
    }
    blocks.join("\n\n")
}

fn render(explanation: &Explanation) -> String {
    let Explanation { topic, partition, summary, paragraphs, replicas, .. } = explanation;
    let width = width();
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
