//! The latest faults of a cluster, so that a finding can name its cause.

use std::collections::VecDeque;
use std::time::{Instant, SystemTime};

use parking_lot::Mutex;

const CAPACITY: usize = 4096;

/// A fault that was applied, or one firing of a request fault.
#[derive(Clone, Debug)]
pub(crate) struct FaultRecord {
    /// When the fault began to take effect.
    pub at: Instant,
    pub wall_time: SystemTime,
    /// The fault as `highwater fault` spells it, such as `kill leader:orders/0`.
    pub fault: String,
    /// What it did, such as "killed broker 2".
    pub message: String,
    /// The nodes that it hit. For a firing, this is the broker that the request was sent to.
    pub nodes: Vec<i32>,
    /// The client whose request a request fault hit. It is `None` for every other record.
    pub client: Option<String>,
}

#[derive(Debug, Default)]
pub(crate) struct FaultHistory {
    applied: Mutex<VecDeque<FaultRecord>>,
    /// These are kept apart, so that a fault that hits every request does not push out the kill that came before it.
    fired: Mutex<VecDeque<FaultRecord>>,
}

impl FaultRecord {
    pub fn new(at: Instant, fault: String, message: String, nodes: Vec<i32>) -> Self {
        Self { at, wall_time: SystemTime::now() - at.elapsed(), fault, message, nodes, client: None }
    }
}

impl FaultHistory {
    pub fn add(&self, record: FaultRecord) {
        let mut records = if record.client.is_some() { self.fired.lock() } else { self.applied.lock() };
        if records.len() == CAPACITY {
            records.pop_front();
        }
        records.push_back(record);
    }

    /// Returns the records, oldest first.
    pub fn records(&self) -> Vec<FaultRecord> {
        let mut records = Vec::from(self.applied.lock().clone());
        records.extend(self.fired.lock().iter().cloned());
        records.sort_by_key(|record| record.at);
        records
    }
}
