//! A transactional writer, which records each transaction and its outcome.

use std::sync::Arc;
use std::time::Duration;

use highwater_client::producer::Delivery;
use highwater_client::{Producer, Record};
use parking_lot::Mutex;
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::history::{Transaction, TransactionOutcome};
use super::names::{WRITERS, writer_id};
use super::producer::{alternate_protocol, take_over};
use super::worker::WorkerStatus;
use crate::checker::WAIT_LIMIT;
use crate::checker::ledger::{HEADER, Ledger};
use crate::checker::load::outcome;

/// Above this many transactions a second, a higher rate makes them larger.
const MAX_TRANSACTION_RATE: u32 = 40;
const SMALLEST_MEAN_RECORDS: u32 = 5;
/// This is about as long as a record takes, so that an abort meets records at every stage.
const LONGEST_PAUSE_BEFORE_ABORT_MS: u64 = 15;

/// The transactions of all writers, and their writes.
#[derive(Debug)]
pub(super) struct TransactionLedger {
    pub writes: Arc<Ledger>,
    transactions: Mutex<Vec<Transaction>>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Workload {
    pub partitions: i32,
    mean_records: u32,
    /// The time between the starts of one writer's transactions.
    interval: Duration,
}

pub(super) struct Writer {
    pub servers: String,
    pub ledger: Arc<TransactionLedger>,
    pub workload: Workload,
    pub index: u32,
}

/// How a transaction is meant to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Plan {
    Commit,
    /// It is aborted once its records are stored.
    Abort,
    /// It is aborted while its records are on their way.
    AbortAtOnce,
    /// It is left open under an id that is never used again, so that only its timeout can end it.
    Abandon,
    /// A successor takes over the id. The old producer then tries to commit, at once or after one more write.
    Fence {
        writes_again: bool,
    },
}

/// A transaction that has begun.
struct Open<'a> {
    writer: &'a Writer,
    producer: &'a Producer,
    number: usize,
    /// The writes whose outcome is not recorded yet.
    deliveries: Vec<(u64, Delivery)>,
    /// Whether a record was refused or has failed.
    has_failed: bool,
}

impl TransactionLedger {
    pub fn new(topic: &str) -> Self {
        Self { writes: Arc::new(Ledger::new(topic)), transactions: Mutex::default() }
    }

    pub fn transactions(&self) -> Vec<Transaction> {
        self.transactions.lock().clone()
    }

    /// Records a transaction before it begins, and returns its number. It counts as aborted until a commit is tried.
    fn open(&self) -> usize {
        let mut transactions = self.transactions.lock();
        transactions.push(Transaction { writes: Vec::new(), outcome: TransactionOutcome::Aborted });
        transactions.len() - 1
    }

    fn close(&self, number: usize, outcome: TransactionOutcome) {
        self.transactions.lock()[number].outcome = outcome;
    }
}

impl Workload {
    /// `rate` is in records a second, over all writers.
    pub fn new(rate: u32, partitions: i32) -> Self {
        let mean_records = SMALLEST_MEAN_RECORDS.max(rate / MAX_TRANSACTION_RATE);
        Self { partitions, mean_records, interval: Duration::from_secs((mean_records * WRITERS).into()) / rate }
    }

    /// Returns for how long a writer may commit nothing. At a low rate, a few planned aborts alone take a minute.
    pub fn wait_limit(self) -> Duration {
        WAIT_LIMIT + 5 * self.interval
    }

    /// Returns how many transactions all writers begin in this time, if nothing holds them up.
    pub fn planned(self, time: Duration) -> u64 {
        (time.div_duration_f64(self.interval) * f64::from(WRITERS)) as u64
    }
}

impl Plan {
    /// The periods are fixed, so that even a short run has every kind. They are prime, so that every writer gets each.
    fn of(number: usize) -> Self {
        match number {
            _ if number % 401 == 20 => Self::Abandon,
            _ if number % 23 == 9 => Self::Fence { writes_again: number.is_multiple_of(2) },
            _ if number % 7 == 5 => Self::Abort,
            _ if number % 11 == 7 => Self::AbortAtOnce,
            _ => Self::Commit,
        }
    }
}

impl Writer {
    pub async fn run(self, status: Arc<WorkerStatus>) {
        let mut ticks = interval(self.workload.interval);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut producer = None;
        while status.stop.run_until_cancelled(ticks.tick()).await.is_some() && !status.stop.is_cancelled() {
            if producer.is_none() {
                producer = self.take_over(&status).await;
            }
            if let Some(current) = producer {
                producer = self.transact(current, &status).await;
            }
        }
    }

    async fn take_over(&self, status: &WorkerStatus) -> Option<Producer> {
        let id = writer_id(&self.ledger.writes.topic, self.index);
        take_over(&self.servers, &id, alternate_protocol(self.index.into()), status).await
    }

    /// Runs one transaction. Returns the producer for the next, or `None` if a new one must take over.
    async fn transact(&self, producer: Producer, status: &WorkerStatus) -> Option<Producer> {
        let number = self.ledger.open();
        let plan = Plan::of(number);
        if plan == Plan::Abandon {
            self.abandon(number, status).await;
            return Some(producer);
        }
        let mut open = self.begin(&producer, number, status).await?;
        let is_usable = match plan {
            Plan::Commit if !open.has_failed => open.commit(status).await,
            Plan::Fence { writes_again } => {
                open.flush(status).await;
                if !open.has_failed {
                    let successor = self.take_over(status).await?;
                    open.commit_as_zombie(writes_again, status).await;
                    return Some(successor);
                }
                open.abort(status).await
            }
            Plan::Abort => {
                open.flush(status).await;
                open.abort(status).await
            }
            Plan::AbortAtOnce => {
                sleep(Duration::from_millis(fastrand::u64(..LONGEST_PAUSE_BEFORE_ABORT_MS))).await;
                open.abort(status).await
            }
            Plan::Commit | Plan::Abandon => open.abort(status).await,
        };
        is_usable.then_some(producer)
    }

    async fn abandon(&self, number: usize, status: &WorkerStatus) -> Option<()> {
        let id = format!("{}-abandoned-{number}", self.ledger.writes.topic);
        let producer = take_over(&self.servers, &id, alternate_protocol(number as u64), status).await?;
        self.begin(&producer, number, status).await?.flush(status).await;
        self.ledger.close(number, TransactionOutcome::Abandoned);
        Some(())
    }

    /// Begins a transaction, and sends its records to the partitions in turn.
    async fn begin<'a>(&'a self, producer: &'a Producer, number: usize, status: &WorkerStatus) -> Option<Open<'a>> {
        producer.begin_transaction().inspect_err(|error| status.note(error)).ok()?;
        let mut open = Open { writer: self, producer, number, deliveries: Vec::new(), has_failed: false };
        let Workload { partitions, mean_records, .. } = self.workload;
        let first = fastrand::i32(0..partitions);
        for partition in
            (first..partitions).chain(0..first).cycle().take(fastrand::u32(2..2 * mean_records - 1) as usize)
        {
            if !open.has_failed {
                open.send(partition, status).await;
            }
        }
        Some(open)
    }
}

impl Open<'_> {
    async fn send(&mut self, partition: i32, status: &WorkerStatus) {
        let ledger = &self.writer.ledger;
        let (write, value) = ledger.writes.open(self.writer.index, partition);
        ledger.transactions.lock()[self.number].writes.push(write);
        let record = Record::new(&ledger.writes.topic).partition(partition).header(HEADER, &ledger.writes.tag);
        match self.producer.send(record.value(&value)).await {
            Ok(delivery) => self.deliveries.push((write, delivery)),
            Err(error) => {
                status.note(&error);
                ledger.writes.close(write, outcome(Err(error)));
                self.has_failed = true;
            }
        }
    }

    /// Waits for the outcome of each record, and records it.
    async fn flush(&mut self, status: &WorkerStatus) {
        for (write, delivery) in self.deliveries.drain(..) {
            let result = delivery.await.inspect_err(|error| status.note(error));
            self.has_failed |= result.is_err();
            self.writer.ledger.writes.close(write, outcome(result));
        }
    }

    /// Returns whether the producer can begin another transaction.
    async fn commit(mut self, status: &WorkerStatus) -> bool {
        let result = self.producer.commit_transaction().await.inspect_err(|error| status.note(error));
        let outcome = match &result {
            Ok(()) => TransactionOutcome::Committed,
            Err(error) if error.may_be_committed() => TransactionOutcome::Unknown,
            Err(_) => TransactionOutcome::Aborted,
        };
        self.writer.ledger.close(self.number, outcome);
        self.flush(status).await;
        match outcome {
            TransactionOutcome::Committed => {
                status.count_commit();
                true
            }
            TransactionOutcome::Unknown => false,
            _ => self.abort(status).await,
        }
    }

    /// Returns whether the producer can begin another transaction.
    async fn abort(mut self, status: &WorkerStatus) -> bool {
        let result = self.producer.abort_transaction().await.inspect_err(|error| status.note(error));
        self.flush(status).await;
        result.is_ok()
    }

    async fn commit_as_zombie(mut self, writes_again: bool, status: &WorkerStatus) {
        if writes_again {
            self.send(fastrand::i32(0..self.writer.workload.partitions), status).await;
        }
        let outcome = match self.producer.commit_transaction().await {
            Ok(()) => TransactionOutcome::NotFenced,
            Err(_) => TransactionOutcome::Fenced,
        };
        self.writer.ledger.close(self.number, outcome);
        self.flush(status).await;
    }
}
