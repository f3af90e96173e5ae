//! The steps `produce` and `consume`, which run an ordinary client from its start to its end.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use highwater_client::consumer::OffsetReset;
use highwater_client::producer::{RoundRobin, UniformSticky};
use highwater_client::{Consumer, Producer, Record, TopicPartition};
use highwater_metadata::display::{Count, List};
use tokio::time::{Instant, sleep};

use super::WRITER_ID;
use crate::Error;

const CALL_TIMEOUT: Duration = Duration::from_secs(15);
const POLL_TIMEOUT: Duration = Duration::from_millis(100);
/// A longer list of records is shown by its ends.
const LISTED_RECORDS: usize = 40;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Produce {
    pub topic: String,
    pub count: usize,
    /// The keys that the records take turns with.
    pub keys: Vec<String>,
    pub partitioner: Partitioner,
    pub linger: Duration,
    /// The pause between two records.
    pub every: Duration,
    /// Whether each record is acknowledged before the next is sent.
    pub one_by_one: bool,
    pub is_tombstone: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Partitioner {
    Hash,
    Sticky,
    RoundRobin,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Consume {
    pub group: String,
    pub partition: TopicPartition,
    pub count: usize,
    /// After how many of its records it commits. With 0 it never does.
    pub commit_after: usize,
}

impl Produce {
    /// Sends records whose values count up from `first`. Returns the number of batches, and describes the outcome.
    pub async fn run(&self, servers: &str, first: usize) -> Result<(u64, String), Error> {
        let builder = Producer::builder(servers).client_id(WRITER_ID).linger(self.linger).max_block(CALL_TIMEOUT);
        let builder = match self.partitioner {
            Partitioner::Hash => builder,
            Partitioner::Sticky => builder.partitioner(UniformSticky::default()),
            Partitioner::RoundRobin => builder.partitioner(RoundRobin::default()),
        };
        let producer = builder.build().map_err(|error| Error::Invalid(error.to_string()))?;
        let mut deliveries = Vec::new();
        let mut receipts = Vec::new();
        for index in 0..self.count {
            let key = self.keys.get(index % self.keys.len().max(1));
            let value = (!self.is_tombstone).then(|| (first + index).to_string());
            let record = Record::new(&self.topic).key(key).value(value.as_ref());
            let delivery = producer.send(record).await.map_err(unavailable)?;
            if self.one_by_one {
                receipts.push(delivery.await.map_err(unavailable)?);
            } else {
                deliveries.push(delivery);
            }
            if !self.every.is_zero() {
                sleep(self.every).await;
            }
        }
        for delivery in deliveries {
            receipts.push(delivery.await.map_err(unavailable)?);
        }
        producer.close().await;
        let mut spread = BTreeMap::<i32, usize>::new();
        receipts.iter().for_each(|receipt| *spread.entry(receipt.partition).or_default() += 1);
        let spread = spread.iter().map(|(partition, count)| format!("{count} to partition {partition}"));
        let batches = producer.stats().batches;
        let noun = if batches == 1 { "batch" } else { "batches" };
        Ok((batches, format!("sent {} in {batches} {noun}: {}", Count(self.count as i64, "record"), List(spread))))
    }
}

impl Consume {
    /// Reads on from the group's committed offset, and describes what it got and what it committed.
    pub async fn run(&self, servers: &str) -> Result<String, Error> {
        let builder = Consumer::builder(servers).client_id(&self.group).group(&self.group).auto_commit(false);
        let builder = builder.offset_reset(OffsetReset::Earliest).max_poll_records(1).api_timeout(CALL_TIMEOUT);
        let mut consumer = builder.build().map_err(|error| Error::Invalid(error.to_string()))?;
        consumer.assign([self.partition.clone()]).map_err(unavailable)?;
        let mut got = Vec::new();
        let mut ending = "committed nothing".to_owned();
        let mut deadline = Instant::now() + CALL_TIMEOUT;
        while got.len() < self.count {
            if Instant::now() > deadline {
                return Err(unavailable(format!("it got only {}", Count(got.len() as i64, "record"))));
            }
            for record in consumer.poll(POLL_TIMEOUT).await.map_err(unavailable)? {
                got.push(record_text(record.key.as_deref(), record.value.as_deref()));
                deadline = Instant::now() + CALL_TIMEOUT;
                if got.len() == self.commit_after {
                    consumer.commit_sync().await.map_err(unavailable)?;
                    ending = format!("committed offset {}", record.offset + 1);
                }
            }
        }
        consumer.close().await.map_err(unavailable)?;
        Ok(format!("got {}, and {ending}", records_text(&got)))
    }
}

/// Returns a record as `KEY=VALUE`, or as its value if it has no key.
pub(super) fn record_text(key: Option<&[u8]>, value: Option<&[u8]>) -> String {
    let text = |bytes| String::from_utf8_lossy(bytes).escape_debug().to_string();
    let value = value.map_or("null".to_owned(), text);
    key.map_or(value.clone(), |key| format!("{}={value}", text(key)))
}

pub(super) fn records_text(records: &[String]) -> String {
    if records.len() <= LISTED_RECORDS {
        return format!("[{}]", List(records));
    }
    format!("[{}, ..., {}]", List(&records[..LISTED_RECORDS / 2]), List(&records[records.len() - LISTED_RECORDS / 2..]))
}

fn unavailable(error: impl Display) -> Error {
    Error::Unavailable(error.to_string())
}
