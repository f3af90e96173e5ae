//! `highwater transaction`: transactional ids, and the transactions that are open in partitions.

use std::process::ExitCode;

use clap::{ArgGroup, Args, Subcommand, value_parser};
use futures_util::{StreamExt, TryStreamExt, stream};
use highwater_client::admin::{ProducerDescription, TransactionDescription};
use highwater_client::inspect::Inspector;
use highwater_client::{Admin, ErrorCode, TopicPartition};
use highwater_metadata::display::Text;
use highwater_metadata::query::OverviewQuery;
use serde_json::json;

use crate::failure::Failure;
use crate::options::{Actions, Selector, short_name};
use crate::output::{cell, show, table};

const EXAMPLES: &str = "Examples:
  highwater transaction list --open
  highwater transaction describe checkout
  highwater transaction abort checkout";
const DESCRIBE_EXAMPLES: &str = "Examples:
  highwater transaction describe checkout
  highwater transaction describe --topic orders/0";
const ABORT_EXAMPLES: &str = "\
A transaction that a coordinator owns is aborted in all its partitions, and its producer is fenced. One whose commit is
decided cannot be aborted.

Examples:
  highwater transaction abort checkout
  highwater transaction abort --topic orders/0 --producer-id 4000";
/// How many partitions are asked about at a time.
const CONCURRENT_PARTITIONS: usize = 16;

/// List, describe and abort transactions
#[derive(Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Action {
    /// List the transactional ids, and the state of each one's latest transaction
    #[command(after_help = "Example:\n  highwater transaction list --open --json")]
    List {
        /// Only those whose transaction has begun and is not complete
        #[arg(long)]
        open: bool,
    },
    /// Show the latest transaction of a transactional id, or the open transactions in a topic
    #[command(after_help = DESCRIBE_EXAMPLES)]
    Describe(Subject),
    /// Abort the open transaction of a transactional id, or one that hangs in a partition
    #[command(after_help = ABORT_EXAMPLES)]
    #[command(group = ArgGroup::new("hanging").arg("topic").requires("producer_id"))]
    Abort {
        #[command(flatten)]
        subject: Subject,
        /// The producer whose transaction is open in that partition, as `describe --topic` shows it
        #[arg(long, value_name = "N", conflicts_with = "id", value_parser = value_parser!(i64).range(0..))]
        producer_id: Option<i64>,
    },
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct Subject {
    /// A transactional id
    #[arg(value_parser = short_name)]
    id: Option<String>,
    /// Go by what partitions hold, whether or not a coordinator knows of it
    #[arg(long, value_name = "TOPIC[/PARTITION]")]
    topic: Option<Selector>,
}

pub async fn run(Actions { action, options }: Actions<Action>) -> Result<ExitCode, Failure> {
    let admin = &options.admin()?;
    let json = options.json;
    match action {
        Action::List { open } => list(admin, open, json).await,
        Action::Describe(Subject { id: Some(id), .. }) => describe(&admin.describe_transaction(&id).await?, json),
        Action::Describe(Subject { topic: Some(topic), .. }) => describe_topic(admin, &topic, json).await,
        Action::Abort { subject: Subject { id: Some(id), .. }, .. } => abort(admin, &id, json).await,
        Action::Abort { subject: Subject { topic: Some(topic), .. }, producer_id: Some(producer_id) } => {
            abort_in_partition(admin, &topic, producer_id, json).await
        }
        Action::Describe(_) | Action::Abort { .. } => unreachable!("the parser requires a subject"),
    }?;
    Ok(ExitCode::SUCCESS)
}

async fn list(admin: &Admin, only_open: bool, json: bool) -> Result<(), Failure> {
    let mut listings = admin.list_transactions().await?;
    listings.retain(|each| !only_open || each.state == "Ongoing" || each.state.starts_with("Prepare"));
    let entries = listings.iter().map(|each| {
        json!({
            "transactional_id": each.id, "state": each.state, "producer_id": each.producer_id,
            "coordinator": each.coordinator,
        })
    });
    let rows = listings
        .iter()
        .map(|each| [each.id.clone(), each.state.clone(), each.producer_id.to_string(), each.coordinator.to_string()]);
    show(json, &Vec::from_iter(entries), |_| table(["TRANSACTIONAL-ID", "STATE", "PRODUCER", "COORDINATOR"], rows))
}

fn describe(transaction: &TransactionDescription, json: bool) -> Result<(), Failure> {
    let TransactionDescription { id, state, producer_id, producer_epoch, coordinator, timeout, started, .. } =
        transaction;
    let partitions: Vec<_> = transaction.partitions.iter().map(ToString::to_string).collect();
    let result = json!({
        "transactional_id": id, "state": state, "producer_id": producer_id, "producer_epoch": producer_epoch,
        "coordinator": coordinator, "timeout_ms": timeout.as_millis() as u64, "started": started,
        "partitions": partitions,
    });
    show(json, &result, |_| {
        let heading = format!(
            "Transactional id {id}: {state}, producer {producer_id} epoch {producer_epoch}, coordinator {coordinator}"
        );
        let row = [time_cell(*started), format!("{timeout:?}"), cell(&partitions)];
        format!("{}\n\n{}", Text(&heading), table(["STARTED", "TIMEOUT", "PARTITIONS"], [row]))
    })
}

async fn describe_topic(admin: &Admin, topic: &Selector, json: bool) -> Result<(), Failure> {
    let partitions = topic.resolve(admin).await?;
    let describing = stream::iter(&partitions).map(|partition| admin.describe_producers(partition));
    let producers: Vec<_> = describing.buffered(CONCURRENT_PARTITIONS).try_collect().await?;
    let mut open = Vec::<(&TopicPartition, &ProducerDescription)>::new();
    for (partition, producers) in partitions.iter().zip(&producers) {
        open.extend(producers.iter().filter(|each| each.transaction_start.is_some()).map(|each| (partition, each)));
    }
    let entries = open.iter().map(|(partition, each)| {
        json!({
            "topic": partition.topic(), "partition": partition.partition(), "producer_id": each.producer_id,
            "producer_epoch": each.producer_epoch, "first_offset": each.transaction_start,
            "last_write": each.last_timestamp,
        })
    });
    let rows = open.iter().map(|(partition, each)| {
        [
            partition.topic().to_owned(),
            partition.partition().to_string(),
            each.producer_id.to_string(),
            each.producer_epoch.to_string(),
            cell(each.transaction_start),
            time_cell(each.last_timestamp),
        ]
    });
    show(json, &Vec::from_iter(entries), |_| {
        table(["TOPIC", "PARTITION", "PRODUCER", "EPOCH", "FIRST-OFFSET", "LAST-WRITE"], rows)
    })
}

async fn abort(admin: &Admin, id: &str, json: bool) -> Result<(), Failure> {
    let before = admin.describe_transaction(id).await?;
    if before.state != "Ongoing" {
        return Err(Failure::Refused(format!(
            "transactional id {id} has no ongoing transaction: its state is {}",
            before.state
        )));
    }
    // Another broker would abort the transaction in one partition only, and let it commit in the others.
    Inspector::new(admin).overview(OverviewQuery::default()).await.map_err(|error| {
        Failure::Refused(format!("only a Highwater cluster aborts by transactional id, and none has answered: {error}"))
    })?;
    // Any of the partitions will do, and one that answers now is neither offline nor hidden.
    let answers = admin.last_stable_offsets(&before.partitions).await;
    let usable = answers.iter().filter(|(_, answer)| answer.is_ok()).map(|(partition, _)| partition);
    let Some(partition) = usable.min_by_key(|partition| partition.topic().starts_with("__")) else {
        let cause = answers.into_values().find_map(Result::err);
        return Err(cause.map_or_else(
            || Failure::Refused(format!("no partition of the transaction of {id} may be described")),
            Failure::from,
        ));
    };
    send_abort(admin, partition, before.producer_id, before.producer_epoch).await?;
    let after = admin.describe_transaction(id).await?;
    if !after.state.ends_with("Abort") {
        return Err(Failure::Refused(format!(
            "the transaction of {id} has ended, but it may have committed first: its producer has gone on, and the state is now {}",
            after.state
        )));
    }
    let result = json!({ "transactional_id": id, "producer_id": before.producer_id, "aborted": true });
    show(json, &result, |_| format!("Aborted the transaction of {}.", Text(id)))
}

async fn abort_in_partition(admin: &Admin, target: &Selector, producer_id: i64, json: bool) -> Result<(), Failure> {
    let Some(index) = target.partition else {
        return Err(Failure::usage(format_args!("--topic must name one partition, such as {target}/0")));
    };
    let partition = TopicPartition::new(target.topic.as_str(), index);
    let producers = admin.describe_producers(&partition).await?;
    let open = producers.iter().find(|each| each.producer_id == producer_id && each.transaction_start.is_some());
    let Some(producer) = open else {
        return Err(Failure::Refused(format!(
            "producer {producer_id} has no open transaction in {partition}; see `highwater transaction describe --topic {partition}`"
        )));
    };
    send_abort(admin, &partition, producer_id, producer.producer_epoch).await?;
    let result = json!({
        "topic": partition.topic(), "partition": index, "producer_id": producer_id,
        "first_offset": producer.transaction_start, "aborted": true,
    });
    show(json, &result, |_| format!("Aborted the transaction of producer {producer_id} in {partition}."))
}

async fn send_abort(admin: &Admin, partition: &TopicPartition, producer_id: i64, epoch: i16) -> Result<(), Failure> {
    admin.abort_transaction(partition, producer_id, epoch).await.map_err(|error| match error.code() {
        Some(code @ ErrorCode::INVALID_TXN_STATE) => {
            Failure::Refused(format!("the transaction cannot be aborted, because its commit is decided ({code})"))
        }
        _ => error.into(),
    })
}

fn time_cell(millis: Option<i64>) -> String {
    cell(millis.and_then(|millis| jiff::Timestamp::from_millisecond(millis).ok()).map(|time| format!("{time:.3}")))
}
