//! Reads the checker's records while the faults go on. Like librdkafka at its defaults, it does not check CRCs.
//!
//! One consumer follows the end of each partition. Another starts from the beginning again and again, as a new group
//! would, because damage on a disk seldom hits the newest records. If the brokers have racks, each consumer is in one, and
//! so also reads from followers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use highwater_client::consumer::{ConsumeError, OffsetReset};
use highwater_client::{Consumer, IsolationLevel, OffsetSpec, TopicPartition};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::ledger::Ledger;
use super::verdict::{Finding, Reads, UNREADABLE};
use crate::client_relay::CHECKER_CLIENT_ID;
use crate::{Cluster, Error};

const POLL_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// The pause between two full reads grows with the log, so that they take a bounded share of the CPU.
const REST: Duration = Duration::from_secs(1);
const REST_FOR_EACH_RECORD: Duration = Duration::from_micros(50);
/// One is enough to fail the verdict, and the rest would only take memory.
const MAX_DIFFERING_READINGS: usize = 16;
/// At the end, the reader may stall for this long before the records that it lacks count as missing.
const WAIT_LIMIT: Duration = Duration::from_secs(30);

/// The live reader. Dropping it stops the reading at once.
#[derive(Debug)]
pub(super) struct Reader {
    reads: Arc<Mutex<Reads>>,
    _tasks: [AbortOnDropHandle<()>; 2],
}

/// A consumer of the ledger's records.
struct Source {
    consumer: Consumer,
    ledger: Arc<Ledger>,
    /// Where each partition ended before the first write.
    starts: BTreeMap<TopicPartition, i64>,
}

impl Reader {
    /// Starts the reader. Call this before the ledger's first write.
    pub async fn start(
        cluster: &Cluster,
        ledger: Arc<Ledger>,
        partitions: i32,
        isolation: IsolationLevel,
    ) -> Result<Self, Error> {
        let partitions: Vec<_> = (0..partitions).map(|index| TopicPartition::new(&*ledger.topic, index)).collect();
        let ends = cluster.admin().list_offsets(&partitions, OffsetSpec::Latest).await;
        // A partition that has no leader now is read from its beginning.
        let starts: BTreeMap<_, _> = ends.into_iter().map(|(partition, end)| (partition, end.unwrap_or(0))).collect();
        let reads = Arc::<Mutex<Reads>>::default();
        let source = |rack| Source::new(&cluster.bootstrap_servers(), rack, ledger.clone(), starts.clone(), isolation);
        let racks = cluster.racks();
        let following = AbortOnDropHandle::new(tokio::spawn(follow(source(racks.first().copied())?, reads.clone())));
        let rereading = AbortOnDropHandle::new(tokio::spawn(reread(source(racks.last().copied())?, reads.clone())));
        Ok(Self { reads, _tasks: [following, rereading] })
    }

    /// Waits until it has come to the last of the `stored` records in each partition, or gets no further.
    pub async fn finish(self, stored: &[Finding]) -> Reads {
        let ends: BTreeMap<_, _> = stored.iter().map(|record| (record.partition, record.offset)).collect();
        let mut reached = BTreeMap::new();
        let mut deadline = Instant::now() + WAIT_LIMIT;
        while Instant::now() < deadline && !has_reached(&reached, &ends) {
            sleep(RETRY_PAUSE).await;
            let now_reached = last_offsets(&self.reads.lock().live);
            if now_reached != reached {
                reached = now_reached;
                deadline = Instant::now() + WAIT_LIMIT;
            }
        }
        std::mem::take(&mut self.reads.lock())
    }
}

impl Source {
    fn new(
        servers: &str,
        rack: Option<&str>,
        ledger: Arc<Ledger>,
        starts: BTreeMap<TopicPartition, i64>,
        isolation: IsolationLevel,
    ) -> Result<Self, Error> {
        let builder = Consumer::builder(servers).client_id(CHECKER_CLIENT_ID).offset_reset(OffsetReset::Earliest);
        let builder = rack.into_iter().fold(builder, |builder, rack| builder.rack(rack));
        let consumer =
            builder.isolation_level(isolation).set("check.crcs", "false").and_then(|builder| builder.build());
        let mut consumer = consumer.map_err(|error| Error::Invalid(error.to_string()))?;
        consumer.assign(starts.keys().cloned()).expect("the consumer has no subscription");
        let source = Self { consumer, ledger, starts };
        source.rewind();
        Ok(source)
    }

    fn rewind(&self) {
        for (partition, &start) in &self.starts {
            self.consumer.seek(partition, start.max(0)).expect("the partition is assigned");
        }
    }

    /// Polls for records, and returns none after a timeout.
    async fn poll(&mut self) -> Vec<Finding> {
        let error = match self.consumer.poll(POLL_TIMEOUT).await {
            Ok(records) => {
                let recognized = records.iter().filter_map(|record| {
                    let headers = record.headers.iter().map(|header| (&header.name[..], header.value.as_deref()));
                    let write = self.ledger.recognize(headers, record.value.as_deref())?;
                    Some(Finding { write, partition: record.partition.partition(), offset: Some(record.offset) })
                });
                return recognized.collect();
            }
            Err(error) => error,
        };
        sleep(RETRY_PAUSE).await;
        match error {
            ConsumeError::Corrupt { partition, offset, .. } => {
                // The corrupt batch is skipped, or it would be fetched again for as long as the broker serves it.
                let _ = self.consumer.seek(&partition, offset.saturating_add(1));
                vec![Finding { write: UNREADABLE, partition: partition.partition(), offset: Some(offset) }]
            }
            // Any other error is ignored, because its effect shows in the records that arrive or do not.
            _ => Vec::new(),
        }
    }
}

async fn follow(mut source: Source, reads: Arc<Mutex<Reads>>) {
    loop {
        let records = source.poll().await;
        add_to(&mut reads.lock().live, records);
    }
}

async fn reread(mut source: Source, reads: Arc<Mutex<Reads>>) {
    loop {
        let ends = last_offsets(&reads.lock().live);
        let mut readings = BTreeMap::new();
        let mut count = 0_u32;
        source.rewind();
        // A partition without a leader must not keep the others from their next reading.
        while !has_reached(&last_offsets(&readings), &ends) {
            let records = source.poll().await;
            if records.is_empty() {
                break;
            }
            count = count.saturating_add(records.len() as u32);
            add_to(&mut readings, records);
        }
        keep_differing(&mut reads.lock(), readings);
        sleep(REST + REST_FOR_EACH_RECORD * count).await;
    }
}

fn keep_differing(reads: &mut Reads, readings: BTreeMap<i32, Vec<Finding>>) {
    for (partition, reading) in readings {
        let differs = reads.live.get(&partition).is_some_and(|live| live.iter().zip(&reading).any(|(a, b)| a != b));
        if differs && reads.differing.len() < MAX_DIFFERING_READINGS {
            reads.differing.push(reading);
        }
    }
}

fn add_to(readings: &mut BTreeMap<i32, Vec<Finding>>, records: Vec<Finding>) {
    for record in records {
        readings.entry(record.partition).or_default().push(record);
    }
}

fn last_offsets(readings: &BTreeMap<i32, Vec<Finding>>) -> BTreeMap<i32, Option<i64>> {
    readings.iter().map(|(&partition, reading)| (partition, reading.last().and_then(|last| last.offset))).collect()
}

fn has_reached(reached: &BTreeMap<i32, Option<i64>>, ends: &BTreeMap<i32, Option<i64>>) -> bool {
    ends.iter().all(|(partition, end)| reached.get(partition).is_some_and(|offset| offset >= end))
}
