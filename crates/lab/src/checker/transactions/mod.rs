//! The transaction checker: transactional writers, a read-process-write copier, and `read_committed` readers.

mod audit;
mod copier;
mod history;
mod names;
mod producer;
#[cfg(test)]
mod tests;
mod verdict;
mod worker;
mod writer;

use std::sync::Arc;

use futures_util::future::{BoxFuture, join_all};
use highwater_client::IsolationLevel;
use highwater_client::admin::NewTopic;
use highwater_client::consumer::GroupProtocol;
use tokio::time::Instant;

use self::copier::{Copier, CopierOffsets};
use self::history::History;
use self::names::{WRITERS, copier_id, writer_id};
pub(crate) use self::names::{coordinator_targets, copy_topic};
pub use self::verdict::{StuckPartition, TornTransaction, TransactionVerdict};
use self::worker::{Worker, wait_for_commits};
use self::writer::{TransactionLedger, Workload, Writer};
use super::check_rate;
use super::reader::Reader;
use crate::{Cluster, Error};

const DEFAULT_PARTITIONS: i32 = 3;

/// Writes transactions that span the partitions of a topic, in the background, until it is asked for a
/// [`TransactionVerdict`]. Meanwhile it reads them, and copies them to the topic `TOPIC-copy` with its offsets in
/// transactions.
///
/// The writers have the transactional ids `TOPIC-writer-1` to `TOPIC-writer-4`. The copier's transactional id and its
/// group are `TOPIC-copier`. Both topics must keep their records meanwhile.
#[derive(Debug)]
pub struct TransactionChecker<'a> {
    cluster: &'a Cluster,
    ledger: Arc<TransactionLedger>,
    workload: Workload,
    began: Instant,
    writers: Vec<Worker>,
    copier: Worker,
    copier_offsets: CopierOffsets,
    reader: Reader,
}

/// How a [`TransactionChecker`] works. Unless told otherwise: 200 records a second, and `read_committed`.
#[derive(Clone, Debug)]
#[must_use]
pub struct TransactionCheckerBuilder<'a> {
    cluster: &'a Cluster,
    topic: String,
    rate: u32,
    isolation: IsolationLevel,
    group_protocol: Option<GroupProtocol>,
}

impl Cluster {
    /// Begins to describe a transaction checker for a topic, which is created with three partitions if it does not
    /// exist.
    pub fn transaction_checker(&self, topic: &str) -> TransactionCheckerBuilder<'_> {
        let isolation = IsolationLevel::ReadCommitted;
        TransactionCheckerBuilder { cluster: self, topic: topic.to_owned(), rate: 200, isolation, group_protocol: None }
    }
}

impl<'a> TransactionCheckerBuilder<'a> {
    /// Records a second, from 1 to 100,000.
    pub fn rate(self, rate: u32) -> Self {
        Self { rate, ..self }
    }

    /// Sets what the live readers and the copier read. With `read_uncommitted`, the verdict has aborted reads.
    pub fn isolation(self, isolation: IsolationLevel) -> Self {
        Self { isolation, ..self }
    }

    /// Makes the copier a member of its group, under this protocol. Otherwise it assigns itself the partitions.
    pub fn group_protocol(self, protocol: GroupProtocol) -> Self {
        Self { group_protocol: Some(protocol), ..self }
    }

    /// Starts the clients, and waits until each writer has committed a transaction.
    pub fn start(self) -> BoxFuture<'a, Result<TransactionChecker<'a>, Error>> {
        Box::pin(async move {
            let Self { cluster, topic, rate, isolation, group_protocol } = self;
            check_rate(rate)?;
            let partitions =
                cluster.ensure_topic(&topic, &NewTopic::new(&topic).partitions(DEFAULT_PARTITIONS)).await?;
            if partitions < 2 {
                return Err(Error::Invalid(format!("transactions span partitions, but {topic} has only one")));
            }
            let copy = copy_topic(&topic);
            if cluster.ensure_topic(&copy, &NewTopic::new(&copy).partitions(partitions)).await? < partitions {
                return Err(Error::Invalid(format!("{copy} has fewer partitions than {topic}")));
            }

            let servers = cluster.bootstrap_servers();
            let ledger = Arc::new(TransactionLedger::new(&topic));
            let workload = Workload::new(rate, partitions);
            let reader = Reader::start(cluster, ledger.writes.clone(), partitions, isolation).await?;
            let copier = Copier::new(&servers, ledger.writes.clone(), partitions, isolation, group_protocol)?;
            let copier_offsets = copier.offsets();
            let copier = Worker::start(copier_id(&topic), |status| copier.run(status));
            let start_writer = |index| {
                let writer = Writer { servers: servers.clone(), ledger: ledger.clone(), workload, index };
                Worker::start(writer_id(&topic, index), |status| writer.run(status))
            };
            let writers: Vec<_> = (0..WRITERS).map(start_writer).collect();
            wait_for_commits(writers.iter().collect(), 1, workload.wait_limit()).await?;
            let began = Instant::now();
            Ok(TransactionChecker { cluster, ledger, workload, began, writers, copier, copier_offsets, reader })
        })
    }
}

impl<'a> TransactionChecker<'a> {
    /// Waits until each writer and the copier have committed `count` more transactions. It fails if one of them
    /// commits none for about a minute.
    pub async fn wait_for(&self, count: usize) -> Result<(), Error> {
        wait_for_commits(self.writers.iter().chain([&self.copier]).collect(), count, self.workload.wait_limit()).await
    }

    /// Stops writing, lets the copier catch up, and reads both topics back.
    ///
    /// This heals no fault. It waits for up to a minute until each partition has a leader whose whole log is committed.
    /// A stable offset is stuck if it then stands still below the high watermark for 20 seconds.
    pub fn finish(self) -> BoxFuture<'a, Result<TransactionVerdict, Error>> {
        Box::pin(async move {
            let planned = self.workload.planned(self.began.elapsed());
            join_all(self.writers.into_iter().map(Worker::finish).collect::<Vec<_>>()).await;
            let ledger = &self.ledger.writes;
            let partitions = self.workload.partitions;
            let source = audit::final_read(self.cluster, ledger, &ledger.topic, partitions).await?;
            self.copier_offsets.wait_until_past(&source.records).await;
            self.copier.finish().await;
            let copy = audit::final_read(self.cluster, ledger, &copy_topic(&ledger.topic), partitions).await?;
            let reads = self.reader.finish(&source.records).await;
            let transactions = self.ledger.transactions();
            let history = History { planned, transactions, writes: ledger.writes(), reads, source, copy };
            Ok(TransactionVerdict::judge(&history))
        })
    }

    /// Waits as [`wait_for`](Self::wait_for) does, but only for the writers. A stuck stable offset leaves the copier
    /// nothing to commit.
    pub(crate) async fn wait_for_writers(&self, count: usize) -> Result<(), Error> {
        wait_for_commits(self.writers.iter().collect(), count, self.workload.wait_limit()).await
    }
}
