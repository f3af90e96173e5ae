//! The read-process-write copier. It copies each record to the same partition of another topic, and commits its offsets
//! in the same transaction.
//!
//! After any transaction that did not certainly commit, it goes on from the offsets that its group has, as an
//! application does after a crash. So each record is copied once only if offsets and records share their outcome.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use highwater_client::consumer::{GroupProtocol, OffsetReset};
use highwater_client::{BoxError, Consumer, ConsumerRecord, IsolationLevel, Producer, Record, TopicPartition};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::names::{copier_id, copy_topic};
use super::producer::{RETRY_PAUSE, alternate_protocol, take_over};
use super::worker::WorkerStatus;
use crate::Error;
use crate::checker::ledger::{HEADER, Ledger};
use crate::checker::load::{DELIVERY_TIMEOUT, REQUEST_TIMEOUT};
use crate::checker::verdict::Finding;
use crate::client_relay::CHECKER_CLIENT_ID;

const POLL_TIMEOUT: Duration = Duration::from_millis(200);
/// The pause between two transactions, in which the next one's records arrive.
const PAUSE: Duration = Duration::from_millis(50);
/// This is the least that brokers allow a classic member by default, so that the longest faults cost it its place.
const SESSION_TIMEOUT: Duration = Duration::from_secs(6);
const MAX_RECORDS: usize = 20_000;
/// One transaction in this many is aborted, after its records and offsets are stored.
const ABORT_PERIOD: u64 = 5;
/// One in this many is left open at that point, for a successor to fence.
const CRASH_PERIOD: u64 = 13;
/// At the end, the copier may stall for this long before the records that it lacks count as not copied.
const WAIT_LIMIT: Duration = Duration::from_secs(30);

type Offsets = BTreeMap<TopicPartition, i64>;

pub(super) struct Copier {
    servers: String,
    ledger: Arc<Ledger>,
    consumer: Consumer,
    partitions: Vec<TopicPartition>,
    /// The offsets that the group is known to have.
    committed: watch::Sender<Offsets>,
    transactions: u64,
}

/// Shows how far the copier has come.
#[derive(Debug)]
pub(super) struct CopierOffsets(watch::Receiver<Offsets>);

impl Copier {
    /// With a protocol, it joins its group. Without one, it assigns itself the partitions.
    pub fn new(
        servers: &str,
        ledger: Arc<Ledger>,
        partitions: i32,
        isolation: IsolationLevel,
        protocol: Option<GroupProtocol>,
    ) -> Result<Self, Error> {
        let builder = Consumer::builder(servers)
            .client_id(CHECKER_CLIENT_ID)
            .group(copier_id(&ledger.topic))
            .auto_commit(false)
            .isolation_level(isolation)
            .offset_reset(OffsetReset::Earliest)
            .max_poll_records(MAX_RECORDS)
            .request_timeout(REQUEST_TIMEOUT)
            .api_timeout(DELIVERY_TIMEOUT);
        let builder = match protocol {
            Some(GroupProtocol::Classic) => {
                builder.session_timeout(SESSION_TIMEOUT).heartbeat_interval(SESSION_TIMEOUT / 6)
            }
            Some(protocol) => builder.group_protocol(protocol),
            None => builder,
        };
        let mut consumer = builder.build().map_err(|error| Error::Invalid(error.to_string()))?;
        let partitions: Vec<_> = (0..partitions).map(|index| TopicPartition::new(&*ledger.topic, index)).collect();
        let started = match protocol {
            Some(_) => consumer.subscribe([&ledger.topic]),
            None => consumer.assign(partitions.clone()),
        };
        started.expect("the consumer is new, and has a group");
        let committed = watch::Sender::default();
        Ok(Self { servers: servers.to_owned(), ledger, consumer, partitions, committed, transactions: 0 })
    }

    pub fn offsets(&self) -> CopierOffsets {
        CopierOffsets(self.committed.subscribe())
    }

    pub async fn run(mut self, status: Arc<WorkerStatus>) {
        let id = copier_id(&self.ledger.topic);
        for start in 0.. {
            let Some(producer) = take_over(&self.servers, &id, alternate_protocol(start), &status).await else {
                return;
            };
            if let Err(error) = self.copy_with(&producer, &status).await {
                status.note(&error);
                sleep(RETRY_PAUSE).await;
            }
        }
    }

    /// Copies until a call fails, a crash is due, or the worker is stopped.
    async fn copy_with(&mut self, producer: &Producer, status: &WorkerStatus) -> Result<(), BoxError> {
        self.rewind().await?;
        while !status.stop.is_cancelled() {
            sleep(PAUSE).await;
            let records = self.consumer.poll(POLL_TIMEOUT).await?;
            if records.is_empty() {
                continue;
            }
            self.transactions += 1;
            producer.begin_transaction()?;
            let offsets = self.send(producer, &records).await?;
            producer.send_offsets_to_transaction(offsets.clone(), self.consumer.group_metadata()?).await?;
            if self.transactions.is_multiple_of(CRASH_PERIOD) && !status.stop.is_cancelled() {
                producer.flush().await;
                break;
            } else if self.transactions.is_multiple_of(ABORT_PERIOD) {
                producer.flush().await;
                producer.abort_transaction().await?;
                self.rewind().await?;
            } else {
                producer.commit_transaction().await?;
                self.committed.send_modify(|committed| committed.extend(offsets));
                status.count_commit();
            }
        }
        Ok(())
    }

    /// Sends a copy of each of the ledger's records, and returns the offsets after the records.
    async fn send(&self, producer: &Producer, records: &[ConsumerRecord]) -> Result<Offsets, BoxError> {
        let topic = copy_topic(&self.ledger.topic);
        let mut offsets = Offsets::new();
        for record in records {
            offsets.insert(record.partition.clone(), record.offset + 1);
            let headers = record.headers.iter().map(|header| (&header.name[..], header.value.as_deref()));
            if self.ledger.recognize(headers, record.value.as_deref()).is_some() {
                let copy = Record::new(&topic).partition(record.partition.partition()).header(HEADER, &self.ledger.tag);
                producer.send(copy.value(&record.value.clone().unwrap_or_default())).await?;
            }
        }
        Ok(offsets)
    }

    /// Seeks to the group's offsets.
    async fn rewind(&self) -> Result<(), BoxError> {
        let committed = self.consumer.committed(&self.partitions).await?;
        for partition in &self.consumer.assignment() {
            self.consumer.seek(partition, committed.get(partition).copied().unwrap_or(0))?;
        }
        self.committed.send_if_modified(|known| std::mem::replace(known, committed) != *known);
        Ok(())
    }
}

impl CopierOffsets {
    /// Waits until the copier has committed offsets past all these records, or gets no further.
    pub async fn wait_until_past(mut self, records: &[Finding]) {
        let last: BTreeMap<_, _> = records.iter().map(|record| (record.partition, record.offset)).collect();
        let is_past = |committed: &Offsets| {
            let committed = BTreeMap::from_iter(committed.iter().map(|(it, &offset)| (it.partition(), offset)));
            last.iter().all(|(partition, &offset)| committed.get(partition).copied() > offset)
        };
        while !is_past(&self.0.borrow_and_update()) {
            if !matches!(timeout(WAIT_LIMIT, self.0.changed()).await, Ok(Ok(()))) {
                return;
            }
        }
    }
}
