//! `highwater perf`: throughput and latency with dummy data, against any Kafka cluster.

mod meter;

use std::collections::VecDeque;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::{Args, Subcommand, value_parser};
use highwater_client::consumer::OffsetReset;
use highwater_client::producer::{Delivery, SendError};
use highwater_client::{OffsetSpec, Record};
use highwater_metadata::display::Count;
use serde::Serialize;

use self::meter::{Figures, Meter};
use crate::failure::Failure;
use crate::options::{Actions, Options, Selector};
use crate::output::show;
use crate::produce::{TOPIC_WAIT, send_waiting};
use crate::reach::{all_found, check_writable, offsets, readable_ends};

const EXAMPLES: &str = "Examples:
  highwater perf produce load --records 1000000 --record-size 100 -X linger.ms=5 -X batch.size=262144
  highwater perf produce load --records 50000 --rate 5000
  highwater perf consume load --producer-rate 2000000";
/// Values are cut from this much random text, so that they do not compress to nothing.
const TEXT_BYTES: usize = 1 << 20;
const MAX_UNSETTLED: usize = 1 << 20;

/// Measure throughput and latency with dummy records
#[derive(Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Action {
    Produce(Produce),
    Consume(Consume),
}

/// Write dummy records, and time each until it is acknowledged
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Produce {
    #[arg(value_name = "TOPIC[/PARTITION]")]
    target: Selector,
    /// How many to write
    #[arg(short = 'n', long, value_name = "N", default_value_t = 1_000_000, value_parser = value_parser!(u64).range(1..))]
    records: u64,
    /// The size of each value
    #[arg(long, value_name = "BYTES", default_value_t = 100, value_parser = value_parser!(u32).range(..=1 << 28))]
    record_size: u32,
    /// Write at most this many a second. Without it, latency is mostly time in the producer's buffer
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    rate: Option<u64>,
}

/// Read a topic with one consumer
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Consume {
    #[arg(value_name = "TOPIC[/PARTITION]")]
    target: Selector,
    /// How many to read [default: all that the topic has now]
    #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    records: Option<u64>,
    /// Start at the end, so that the age of the records is the latency from their producer
    #[arg(long, requires = "records", conflicts_with = "producer_rate")]
    live: bool,
    /// Say how many partitions consumers like this one need to outrun this many records a second
    #[arg(long, value_name = "N")]
    producer_rate: Option<u64>,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    figures: Figures,
    #[serde(skip_serializing_if = "Option::is_none")]
    records_per_batch: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    partitions_needed: Option<u64>,
}

pub async fn run(Actions { action, options }: Actions<Action>) -> Result<ExitCode, Failure> {
    match action {
        Action::Produce(produce) => produce.run(&options).await,
        Action::Consume(consume) => consume.run(&options).await,
    }?;
    Ok(ExitCode::SUCCESS)
}

impl Produce {
    async fn run(&self, options: &Options) -> Result<(), Failure> {
        let producer = options.producer(|producer| producer.max_block(TOPIC_WAIT))?;
        check_writable(&options.helper_admin()?, &self.target).await?;
        let size = self.record_size as usize;
        let text: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(b'a'..=b'z')).take(TEXT_BYTES + size).collect();
        let failed = |error: SendError| Failure::Refused(error.to_string());

        let start = Instant::now();
        let mut meter = Meter::new(self.records, start);
        let mut unsettled = VecDeque::<(Instant, Delivery)>::new();
        let mut sent = 0;
        while meter.records < self.records {
            let now = Instant::now();
            while let Some((sent_at, Some(result))) = unsettled.front().map(|(time, front)| (*time, front.result())) {
                result.map_err(failed)?;
                meter.count(size, now - sent_at);
                unsettled.pop_front();
            }
            meter.report(now);
            let due = self.rate.map_or(now, |rate| start + Duration::from_secs_f64(sent as f64 / rate as f64));
            let may_send = sent < self.records && unsettled.len() < MAX_UNSETTLED;
            if may_send && due <= now {
                let value = &text[fastrand::usize(..TEXT_BYTES)..][..size];
                let mut record = Record::new(&self.target.topic).key(None).value(Some(value));
                if let Some(partition) = self.target.partition {
                    record = record.partition(partition);
                }
                unsettled.push_back((now, send_waiting(&producer, record).await.map_err(failed)?));
                sent += 1;
            } else if may_send || !unsettled.is_empty() {
                tokio::select! {
                    Some(_) = async { Some((&mut unsettled.front_mut()?.1).await) } => {}
                    () = tokio::time::sleep_until(due.into()), if may_send => {}
                }
            }
        }
        let stats = producer.stats();
        let per_batch = stats.records as f64 / stats.batches as f64;
        let report = Report { figures: meter.finish(), records_per_batch: Some(per_batch), partitions_needed: None };
        show(options.json, &report, |report| {
            format!("{}{per_batch:.1} records per batch", report.figures.text("Time to acknowledgement"))
        })
    }
}

impl Consume {
    async fn run(&self, options: &Options) -> Result<(), Failure> {
        let mut consumer = options.consumer(|consumer| consumer.offset_reset(OffsetReset::Earliest))?;
        let admin = options.helper_admin()?;
        let partitions = self.target.resolve(&admin).await?;
        let ends = all_found(readable_ends(&admin, &partitions, consumer.isolation_level()).await)?;
        let starts = if self.live { ends.clone() } else { offsets(&admin, &partitions, OffsetSpec::Earliest).await? };
        let present: i64 = ends.iter().map(|(partition, end)| (end - starts[partition]).max(0)).sum();
        let total = self.records.unwrap_or(present as u64);
        if total == 0 {
            let target = &self.target;
            return Err(Failure::Refused(format!("{target} is empty: fill it with `highwater perf produce {target}`")));
        }
        consumer.assign(partitions)?;
        starts.iter().try_for_each(|(partition, offset)| consumer.seek(partition, *offset))?;

        let mut meter = Meter::new(total, Instant::now());
        let mut last_record = Instant::now();
        // Compaction and transactions leave fewer records than offsets.
        let at_end = |consumer: &highwater_client::Consumer| {
            ends.iter().all(|(each, end)| consumer.position(each) >= Some(*end))
        };
        while meter.records < total && (self.records.is_some() || !at_end(&consumer)) {
            let records = consumer.poll(Duration::from_millis(100)).await?;
            let (now, wall) = (Instant::now(), jiff::Timestamp::now().as_millisecond());
            if !records.is_empty() {
                last_record = now;
            } else if now > last_record + options.timeout {
                let read = meter.records;
                let waited = options.timeout;
                return Err(Failure::Refused(format!(
                    "only {read} of {total} records came, and then none for {waited:?}"
                )));
            }
            for record in records.iter().take((total - meter.records) as usize) {
                let size = record.key.iter().chain(&record.value).map(|bytes| bytes.len()).sum();
                meter.count(size, Duration::from_millis(wall.saturating_sub(record.timestamp).max(0) as u64));
            }
            meter.report(now);
        }
        let figures = meter.finish();
        let needed = self.producer_rate.map(|rate| partitions_needed(rate, figures.records_per_second));
        let report = Report { figures, records_per_batch: None, partitions_needed: needed };
        show(options.json, &report, |report| {
            let advice = self.producer_rate.zip(needed).map(|(rate, needed)| {
                let needed = Count(needed.try_into().unwrap_or(i64::MAX), "partition");
                format!("To outrun {rate} records/s, use at least {needed}, each with a consumer as fast as this one.")
            });
            report.figures.text("Age of the records when read") + &advice.unwrap_or_default()
        })
    }
}

/// Returns the least count for which the producer's rate is below one consumer's rate times the count.
fn partitions_needed(producer_rate: u64, consumer_rate: f64) -> u64 {
    ((producer_rate as f64 / consumer_rate) as u64).saturating_add(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn consumers_must_be_faster_than_the_producer_and_not_just_as_fast() {
        assert_eq!([0, 99, 100, 250].map(|rate| partitions_needed(rate, 100.0)), [1, 1, 2, 3]);
    }
}
