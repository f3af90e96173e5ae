//! What the clients did and saw, and the first check that has failed.

pub mod offsets;
pub mod owners;
pub mod records;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use highwater_client::TopicPartition;
use parking_lot::Mutex;
use tracing::{error, info};

use self::offsets::Offsets;
use self::owners::Owners;
use self::records::Records;
use crate::cluster::host::Clock;

/// A check that has failed.
#[derive(Clone, Debug)]
pub struct Violation {
    /// Two failures with the same text here count as the same when a run is shrunk.
    pub check: &'static str,
    pub detail: String,
    /// The partition whose loss of committed records would explain it.
    pub lost_in: Option<TopicPartition>,
}

pub struct History {
    clock: Arc<Clock>,
    pub records: Mutex<Records>,
    pub offsets: Mutex<Offsets>,
    pub owners: Mutex<Owners>,
    /// For everything that a healthy cluster lets the clients do, when the latest attempt that succeeded began.
    progress: Mutex<BTreeMap<String, Option<Duration>>>,
    /// For each broker, when it was last asked and said that every ISR is full.
    whole: Mutex<BTreeMap<u8, Duration>>,
    violation: Mutex<Option<Violation>>,
    /// In a run beyond the promise, the first sign of each partition's loss. The cluster must report its cause.
    losses: Option<Mutex<BTreeMap<TopicPartition, Violation>>>,
}

impl Violation {
    pub fn new(check: &'static str, detail: String) -> Self {
        Self { check, detail, lost_in: None }
    }

    pub fn loss(partition: &TopicPartition, check: &'static str, detail: String) -> Self {
        Self { check, detail, lost_in: Some(partition.clone()) }
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.check, self.detail)
    }
}

impl History {
    pub fn new(clock: Arc<Clock>, records: Records, may_lose_records: bool) -> Self {
        Self {
            clock,
            records: Mutex::new(records),
            offsets: Mutex::default(),
            owners: Mutex::default(),
            progress: Mutex::default(),
            whole: Mutex::default(),
            violation: Mutex::default(),
            losses: may_lose_records.then(Mutex::default),
        }
    }

    pub fn now(&self) -> Duration {
        self.clock.elapsed()
    }

    pub fn fail(&self, violation: Violation) {
        if let Some((losses, partition)) = self.losses.as_ref().zip(violation.lost_in.clone()) {
            losses.lock().entry(partition).or_insert_with(|| {
                info!("LOSS {violation}");
                violation
            });
            return;
        }
        error!("CHECK {violation}");
        self.violation.lock().get_or_insert(violation);
    }

    pub fn check(&self, outcome: Result<(), Violation>) {
        outcome.unwrap_or_else(|violation| self.fail(violation));
    }

    pub fn verdict(&self) -> Result<(), Violation> {
        self.violation.lock().clone().map_or(Ok(()), Err)
    }

    /// Checks that each loss is in one of the partitions for which the cluster has reported a cause.
    pub fn check_losses(&self, reported: &[TopicPartition]) -> Result<(), Violation> {
        let Some(losses) = &self.losses else { return Ok(()) };
        match losses.lock().iter().find(|(partition, _)| !reported.contains(partition)) {
            Some((_, loss)) => Err(Violation::new("a loss was not reported", loss.to_string())),
            None => Ok(()),
        }
    }

    pub fn expect_progress(&self, activity: String) {
        self.progress.lock().entry(activity).or_default();
    }

    pub fn note_progress(&self, activity: String, began: Duration) {
        let mut progress = self.progress.lock();
        let latest = progress.entry(activity).or_default();
        *latest = Some(began).max(*latest);
    }

    /// Returns the activities of which no attempt has succeeded that began at `since` or later.
    pub fn stalled_since(&self, since: Duration) -> Vec<String> {
        let progress = self.progress.lock();
        progress.iter().filter(|(_, latest)| **latest < Some(since)).map(|(activity, _)| activity.clone()).collect()
    }

    pub fn note_whole(&self, broker: u8, asked: Duration) {
        self.whole.lock().insert(broker, asked);
    }

    pub fn was_whole_after(&self, broker: u8, time: Duration) -> bool {
        self.whole.lock().get(&broker).is_some_and(|&asked| asked > time)
    }

    pub fn note_clock_skew(&self, millis: i64) {
        self.records.lock().allow_clock_ahead(Duration::from_millis(millis.max(0).cast_unsigned()));
    }
}
