//! The checker, which writes records, remembers the acknowledgements, and verifies them against the log.

mod audit;
mod fetch;
mod ledger;
mod load;
mod reader;
mod transactions;
mod verdict;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use highwater_client::admin::NewTopic;
use highwater_client::producer::Acks;
use highwater_client::{Admin, ErrorCode, IsolationLevel, TopicPartition};
use tokio::time::{Instant, sleep};

pub(crate) use self::fetch::{View, read, stable_offset};
pub(crate) use self::ledger::{HEADER, Ledger};
pub(crate) use self::load::{Load, Shape};
use self::reader::Reader;
pub use self::transactions::{
    StuckPartition, TornTransaction, TransactionChecker, TransactionCheckerBuilder, TransactionVerdict,
};
pub(crate) use self::transactions::{coordinator_targets, copy_topic};
pub(crate) use self::verdict::Outcome;
pub use self::verdict::{Divergence, Finding, Verdict};
use crate::client_relay::{CHECKER_CLIENT_ID, LAB_CLIENT_ID};
use crate::{Cluster, Error, Node};

pub(crate) const MAX_RATE: u32 = 100_000;
const WAIT_LIMIT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Writes numbered records to every partition of a topic, in the background, until it is asked for a [`Verdict`].
/// Meanwhile it reads them, as a consumer that does not check CRCs.
///
/// Others may write to the topic too. It must keep its records meanwhile: what retention or compaction removes counts
/// as lost.
#[derive(Debug)]
pub struct Checker<'a> {
    cluster: &'a Cluster,
    ledger: Arc<Ledger>,
    load: Load,
    reader: Reader,
}

/// How a [`Checker`] writes. Unless told otherwise: 200 records a second, with `acks=all` and idempotence.
#[derive(Clone, Debug)]
#[must_use]
pub struct CheckerBuilder<'a> {
    cluster: &'a Cluster,
    topic: String,
    acks: Acks,
    rate: u32,
}

impl Cluster {
    /// Begins to describe a checker for a topic, which is created with the cluster's defaults if it does not exist.
    pub fn checker(&self, topic: &str) -> CheckerBuilder<'_> {
        CheckerBuilder { cluster: self, topic: topic.to_owned(), acks: Acks::All, rate: 200 }
    }

    pub(crate) fn admin(&self) -> Admin {
        admin_at(self.bootstrap_servers())
    }

    /// Returns a client that begins with a broker that reaches the active controller, if there is one. Any other would
    /// keep a request for the controller waiting until it times out.
    pub(crate) async fn controller_admin(&self) -> Admin {
        admin_at(self.broker_with_controller().await.map_or_else(|| self.bootstrap_servers(), Node::address))
    }

    /// Creates a topic unless it exists, and returns its number of partitions once every broker has heard of it.
    pub(crate) async fn ensure_topic(&self, name: &str, topic: &NewTopic) -> Result<i32, Error> {
        let admin = self.admin();
        if let Err(error) = admin.create_topic(topic).await
            && error.code() != Some(ErrorCode::TOPIC_ALREADY_EXISTS)
        {
            return Err(Error::Unavailable(error.to_string()));
        }
        self.await_partition(&TopicPartition::new(name, 0)).await;
        let described = admin.describe_topic(name).await.map_err(|error| Error::Unavailable(error.to_string()))?;
        Ok(described.partitions.len() as i32)
    }

    /// Waits until the brokers know of a new partition. An isolated one never does, so the wait has a deadline.
    pub(crate) async fn await_partition(&self, partition: &TopicPartition) {
        let deadline = Instant::now() + Duration::from_secs(2);
        while Instant::now() < deadline && self.reports(partition).await.iter().any(Result::is_err) {
            sleep(POLL_INTERVAL).await;
        }
    }
}

fn admin_at(servers: String) -> Admin {
    let builder = Admin::builder(servers).client_id(LAB_CLIENT_ID);
    builder.api_timeout(Duration::from_secs(20)).build().expect("the addresses and the timeout are valid")
}

impl<'a> CheckerBuilder<'a> {
    /// Sets who must have a record before it counts as acknowledged.
    pub fn acks(self, acks: Acks) -> Self {
        Self { acks, ..self }
    }

    /// Records a second, from 1 to 100,000.
    pub fn rate(self, rate: u32) -> Self {
        Self { rate, ..self }
    }

    /// Starts to write, and waits for the first acknowledgement.
    pub fn start(self) -> BoxFuture<'a, Result<Checker<'a>, Error>> {
        Box::pin(async move {
            let Self { cluster, topic, acks, rate } = self;
            check_rate(rate)?;
            let partitions = cluster.ensure_topic(&topic, &NewTopic::new(&topic)).await?;
            let ledger = Arc::new(Ledger::new(&topic));
            let reader = Reader::start(cluster, ledger.clone(), partitions, IsolationLevel::ReadUncommitted).await?;
            let load = Load::start(
                &cluster.bootstrap_servers(),
                CHECKER_CLIENT_ID,
                ledger.clone(),
                0,
                Shape { acks, rate, partitions },
            )?;
            let checker = Checker { cluster, ledger, load, reader };
            checker.wait_for(1).await?;
            Ok(checker)
        })
    }
}

impl<'a> Checker<'a> {
    /// Waits until `count` writes that are sent from now on have been acknowledged. It fails after a minute without
    /// one.
    pub async fn wait_for(&self, count: usize) -> Result<(), Error> {
        let first = self.ledger.len();
        let mut progress = (0, Instant::now());
        while progress.0 < count {
            sleep(POLL_INTERVAL).await;
            let acknowledged = self.ledger.acknowledged_since(first);
            if acknowledged > progress.0 {
                progress = (acknowledged, Instant::now());
            } else if progress.1.elapsed() > WAIT_LIMIT {
                let topic = &self.ledger.topic;
                return Err(Error::Unavailable(format!("no write to {topic} was acknowledged for a minute")));
            }
        }
        Ok(())
    }

    /// Stops writing, reads the topic back, and compares it with what was read live and with the in-sync replicas'
    /// files.
    ///
    /// This heals no fault. It waits for up to a minute until each partition has a leader whose whole log is committed.
    pub fn finish(self) -> BoxFuture<'a, Result<Verdict, Error>> {
        Box::pin(async move {
            self.load.finish().await;
            let (mut verdict, stored) = self.ledger.audit_with_records(self.cluster).await?;
            verdict.judge_reads(&self.reader.finish(&stored).await, &stored);
            Ok(verdict)
        })
    }
}

fn check_rate(rate: u32) -> Result<(), Error> {
    match (1..=MAX_RATE).contains(&rate) {
        true => Ok(()),
        false => Err(Error::Invalid(format!("a checker writes 1 to {MAX_RATE} records a second, not {rate}"))),
    }
}
