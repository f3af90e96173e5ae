//! `highwater consume`: a line of standard output for each record.

use std::collections::BTreeMap;
use std::io;
use std::process::ExitCode;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use clap::{Args, ValueEnum};
use highwater_client::consumer::{ConsumeError, Control, OffsetReset, RebalanceListener};
use highwater_client::{
    Admin, BoxError, Consumer, ConsumerRecord, ErrorCode, IsolationLevel, OffsetSpec, TopicPartition,
};
use tokio::io::AsyncWriteExt;

use crate::failure::Failure;
use crate::options::{Options, Selector, moment, short_name};
use crate::output::remark;
use crate::reach::{all_found, offsets, readable_ends};
use crate::record_json::JsonRecord;
use crate::signals::interruption;

const EXAMPLES: &str = "Examples:
  highwater consume orders --from-beginning --exit
  highwater consume orders/0 --offset -10 --key-separator :
  highwater consume orders --since 15m --json | jq .value
  highwater consume orders --from-beginning --isolation read_committed
  highwater consume orders --group billing
  highwater consume orders --group billing --group-protocol consumer --rack east";
/// While no records arrive, `--exit` checks this often whether the end is reached.
const POLL_TIMEOUT: Duration = Duration::from_millis(100);
/// The `max.poll.records` without a group. It is high because each poll's output costs two thread switches. A group
/// member keeps the usual 500, so that a slow reader does not make it miss its poll interval.
const LONE_POLL_RECORDS: usize = 10_000;

/// Print a topic's records, a value per line; by default those that are written from now on
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    #[arg(value_name = "TOPIC[/PARTITION]")]
    target: Selector,
    /// Start at the first record, unless the group has an offset
    #[arg(long, group = "start")]
    from_beginning: bool,
    /// Start at this offset in each partition; if negative, that far before the end
    #[arg(long, group = "start", conflicts_with = "group", allow_negative_numbers = true)]
    offset: Option<i64>,
    /// Start at a time: 10m, 2h or 2030-01-31T12:00:00Z
    #[arg(long, group = "start", conflicts_with = "group", value_name = "TIME", value_parser = moment)]
    since: Option<i64>,
    /// Share the topic with this group, and commit what is printed
    #[arg(short, long, value_parser = short_name)]
    group: Option<String>,
    /// How the group shares the topic [default: classic]
    #[arg(long, requires = "group", value_name = "PROTOCOL")]
    group_protocol: Option<Protocol>,
    /// Read from a replica in this rack, if the cluster selects replicas by rack
    #[arg(long, value_name = "NAME", value_parser = short_name)]
    rack: Option<String>,
    /// Which records of transactions to print [default: read_uncommitted]
    #[arg(long, value_name = "LEVEL")]
    isolation: Option<Isolation>,
    /// Stop at the end that the topic had at the start; under read_committed, where its oldest open transaction began
    #[arg(short, long)]
    exit: bool,
    /// Stop after this many records
    #[arg(short = 'n', long, value_name = "N")]
    max_records: Option<usize>,
    /// Print the key, then this, then the value
    #[arg(long, value_name = "TEXT", conflicts_with = "json")]
    key_separator: Option<String>,
    #[command(flatten)]
    options: Options,
}

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Isolation {
    /// Only those of committed transactions
    #[value(alias = "read-committed")]
    ReadCommitted,
    /// Also those of open and of aborted transactions
    #[value(alias = "read-uncommitted")]
    ReadUncommitted,
}

#[derive(Clone, Copy, ValueEnum)]
enum Protocol {
    /// Every member joins each rebalance
    Classic,
    /// The coordinator moves partitions while the other members go on reading (KIP-848)
    Consumer,
}

/// The time of the consumer's current assignment. It is `None` from a revocation to the end of its rebalance.
#[derive(Clone, Default)]
struct Assigned(Arc<Mutex<Option<Instant>>>);

pub async fn run(mut arguments: Arguments) -> Result<ExitCode, Failure> {
    if let Some(level) = arguments.isolation.and_then(|level| level.to_possible_value()) {
        arguments.options.set_by_flag("isolation.level", level.get_name());
    }
    if let Some(protocol) = arguments.group_protocol.and_then(|protocol| protocol.to_possible_value()) {
        arguments.options.set_by_flag("group.protocol", protocol.get_name());
    }
    if let Some(rack) = &arguments.rack {
        arguments.options.set_by_flag("client.rack", rack);
    }
    let Arguments { target, group, options, .. } = &arguments;
    let reset = if group.is_none() || arguments.from_beginning { OffsetReset::Earliest } else { OffsetReset::Latest };
    let mut consumer = options.consumer(|consumer| {
        let consumer = consumer.offset_reset(reset);
        if let Some(group) = group { consumer.group(group) } else { consumer.max_poll_records(LONE_POLL_RECORDS) }
    })?;
    let admin = options.helper_admin()?;
    let partitions = target.resolve(&admin).await?;
    let isolation = consumer.isolation_level();
    let ends = arguments.ends(&admin, &partitions, isolation).await?;
    let assigned = Assigned::default();
    if group.is_some() && target.partition.is_none() {
        consumer.subscribe_with([&target.topic], assigned.clone())?;
    } else {
        consumer.assign(partitions.clone())?;
        assigned.set(Some(Instant::now()));
        for (partition, offset) in arguments.starts(&admin, &partitions, &ends, isolation).await? {
            consumer.seek(&partition, offset)?;
        }
    }

    let is_done = async |consumer: &Control| {
        let at_end = |partition| ends.get(&partition).is_none_or(|end| consumer.position(&partition) >= Some(*end));
        arguments.exit
            && assigned.since().is_some()
            && consumer.assignment().into_iter().all(at_end)
            && !arguments.awaits_partitions(&admin, consumer, &assigned).await
    };
    let mut unprinted = Vec::new();
    let printed = tokio::select! {
        printed = arguments.print(&mut consumer, &mut unprinted, &assigned, is_done) => printed,
        interrupted = interruption() => interrupted.map_err(|error| Failure::Io("listen for signals", error)),
    };
    // Closing commits the positions, which must not be past a record that nobody saw.
    for record in unprinted.iter().rev() {
        let _ = consumer.seek(&record.partition, record.offset);
    }
    tokio::select! {
        closed = consumer.close() => printed.and(closed.map_err(Failure::from)).map(|()| ExitCode::SUCCESS),
        _ = interruption() => Ok(ExitCode::FAILURE),
    }
}

impl Arguments {
    /// Returns the end offsets. An offline partition has none, which matters only if the command must stop there.
    async fn ends(
        &self,
        admin: &Admin,
        partitions: &[TopicPartition],
        isolation: IsolationLevel,
    ) -> Result<BTreeMap<TopicPartition, i64>, Failure> {
        let mut ends = BTreeMap::new();
        for (partition, end) in readable_ends(admin, partitions, isolation).await {
            match end {
                Err(error) if !self.exit && error.code() == Some(ErrorCode::LEADER_NOT_AVAILABLE) => {
                    remark(format_args!("{partition} is offline, and will be read once it has a leader"));
                }
                end => _ = ends.insert(partition, end?),
            }
        }
        Ok(ends)
    }

    /// Returns the start offsets. A partition that is left out starts at the group's offset, or at its beginning.
    async fn starts(
        &self,
        admin: &Admin,
        partitions: &[TopicPartition],
        ends: &BTreeMap<TopicPartition, i64>,
        isolation: IsolationLevel,
    ) -> Result<BTreeMap<TopicPartition, i64>, Failure> {
        if self.from_beginning || self.group.is_some() {
            return Ok(BTreeMap::new());
        }
        if let Some(time) = self.since {
            return offsets(admin, partitions, OffsetSpec::Timestamp(time)).await;
        }
        let mut starts = if ends.len() == partitions.len() {
            ends.clone()
        } else {
            all_found(readable_ends(admin, partitions, isolation).await)?
        };
        let Some(offset) = self.offset else { return Ok(starts) };
        let firsts = offsets(admin, partitions, OffsetSpec::Earliest).await?;
        for (partition, start) in &mut starts {
            let first = firsts[partition];
            let end = *start;
            *start = if offset < 0 { end + offset } else { offset }.min(end).max(first);
            if offset >= 0 && *start != offset {
                remark(format_args!("{partition} begins at offset {first} and ends at {end}: starting at {start}"));
            }
        }
        Ok(starts)
    }

    /// Returns whether more partitions are on their way to this member. In a group of the type `consumer` they come as the
    /// other members give them up, and only the coordinator knows when that is over.
    async fn awaits_partitions(&self, admin: &Admin, consumer: &Control, assigned: &Assigned) -> bool {
        let Some(id) = self.group.as_ref().filter(|_| self.target.partition.is_none()) else { return false };
        // A caller that may not describe the group reads the partitions that it has.
        let group = admin.describe_group_members(id).await.ok().filter(|group| group.epoch.is_some());
        let (Some(group), Ok(metadata)) = (group, consumer.group_metadata()) else { return false };
        let member = group.members.iter().find(|member| Some(member.id.as_str()) == metadata.member_id());
        let has_its_share = member.is_some_and(|member| {
            member.epoch == group.epoch && member.target.as_ref() == Some(&consumer.assignment())
        });
        if !has_its_share {
            // Waiting for another member is no sign that the records have stopped coming.
            assigned.set(Some(Instant::now()));
        }
        !has_its_share
    }

    async fn print(
        &self,
        consumer: &mut Consumer,
        unprinted: &mut Vec<ConsumerRecord>,
        assigned: &Assigned,
        is_done: impl AsyncFn(&Control) -> bool,
    ) -> Result<(), Failure> {
        // This uses Tokio's stdout, so that a slow reader does not stop the heartbeats.
        let mut output = tokio::io::stdout();
        let mut lines = Vec::new();
        let mut remaining = self.max_records.unwrap_or(usize::MAX);
        let mut last_progress = Instant::now();
        let is_skipping = consumer.isolation_level() == IsolationLevel::ReadCommitted;
        let mut positions = consumer.positions();
        while remaining > 0 && !is_done(consumer).await {
            match consumer.poll(POLL_TIMEOUT).await {
                Ok(records) if records.is_empty() => {
                    if last_progress.elapsed() > self.options.timeout {
                        // Passing over aborted records is progress too.
                        let before = std::mem::replace(&mut positions, consumer.positions());
                        if !is_skipping || before == positions {
                            self.on_silence(assigned)?;
                        }
                        last_progress = Instant::now();
                    }
                    continue;
                }
                Ok(records) => *unprinted = records,
                Err(error @ (ConsumeError::Truncated { .. } | ConsumeError::PollIntervalExceeded { .. })) => {
                    remark(format_args!("warning: {error}"));
                    continue;
                }
                Err(error) => return Err(error.into()),
            }
            let count = unprinted.len().min(remaining);
            lines.clear();
            unprinted[..count].iter().for_each(|record| self.format(record, &mut lines));
            match async { output.write_all(&lines).await.and(output.flush().await) }.await {
                Ok(()) => drop(unprinted.drain(..count)),
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
                Err(error) => return Err(Failure::Io("write the output", error)),
            }
            remaining -= count;
            last_progress = Instant::now();
        }
        Ok(())
    }

    /// Fails if no records have arrived for too long. A consumer retries for ever, but a script that waits for the end
    /// must not hang.
    fn on_silence(&self, assigned: &Assigned) -> Result<(), Failure> {
        if assigned.since().is_none() {
            remark("still waiting to join the group");
        } else if self.exit && assigned.since().is_some_and(|time| time.elapsed() > self.options.timeout) {
            let waited = self.options.timeout;
            return Err(Failure::Refused(format!("the end was not reached: no record came for {waited:?}")));
        }
        Ok(())
    }

    fn format(&self, record: &ConsumerRecord, line: &mut Vec<u8>) {
        if self.options.json {
            serde_json::to_writer(&mut *line, &JsonRecord::from(record)).expect("writing to memory cannot fail");
        } else {
            if let Some(separator) = &self.key_separator {
                line.extend_from_slice(record.key.as_deref().unwrap_or_default());
                line.extend_from_slice(separator.as_bytes());
            }
            line.extend_from_slice(record.value.as_deref().unwrap_or_default());
        }
        line.push(b'\n');
    }
}

impl Assigned {
    fn since(&self) -> Option<Instant> {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn set(&self, since: Option<Instant>) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = since;
    }
}

impl RebalanceListener for Assigned {
    async fn on_assigned(&mut self, _: &Control, _: &[TopicPartition]) -> Result<(), BoxError> {
        self.set(Some(Instant::now()));
        Ok(())
    }

    async fn on_revoked(&mut self, _: &Control, _: &[TopicPartition]) -> Result<(), BoxError> {
        self.set(None);
        Ok(())
    }

    async fn on_lost(&mut self, consumer: &Control, partitions: &[TopicPartition]) -> Result<(), BoxError> {
        self.on_revoked(consumer, partitions).await
    }
}
