//! The kind of cluster, of clients and of trouble that one seed has.

use std::time::Duration;

use fastrand::Rng;

use super::faults::FaultKind;
use crate::simulator::plan::pick;

#[derive(Debug)]
pub struct Plan {
    pub data_partitions: usize,
    pub transactional_ids: usize,
    /// How many in a hundred producers take a new epoch for each transaction.
    pub new_protocol: u32,
    /// Whether the transactional ids begin a few epochs before the last.
    pub late_epochs: bool,
    /// How many in a hundred transactions also commit an offset.
    pub offsets: u32,
    pub segment_bytes: u64,
    /// The timeout of every transaction, which is also `transaction.max.timeout.ms`.
    pub transaction_timeout: Duration,
    /// How long a producer waits for an answer.
    pub request_timeout: Duration,
    /// The longest that a producer pauses between two requests.
    pub pause_millis: u64,
    /// The longest that a message usually takes.
    pub latency_millis: u64,
    /// How many in a hundred messages between a client and a broker are lost or held up.
    pub client_mishaps: u32,
    /// The same, for messages between brokers.
    pub broker_mishaps: u32,
    /// How many in a hundred delicate moments get a change of leader.
    pub ambushes: u32,
    /// The longest pause between two faults.
    pub respite_millis: u64,
    /// The longest that a fault lasts, or a message is held up.
    pub outage_millis: u64,
    pub faults: Vec<FaultKind>,
}

impl Plan {
    pub fn draw(rng: &mut Rng) -> Self {
        let faults = FaultKind::MIX.iter().filter(|(_, percent)| rng.u32(0..100) < *percent);
        let faults = faults.map(|(kind, _)| *kind).collect();
        Self {
            data_partitions: pick(rng, &[2, 2, 3]),
            transactional_ids: pick(rng, &[2, 2, 3]),
            new_protocol: pick(rng, &[0, 0, 50, 100]),
            late_epochs: rng.u32(0..5) == 0,
            offsets: pick(rng, &[0, 30, 80]),
            segment_bytes: pick(rng, &[1000, 1 << 20, 1 << 20]),
            transaction_timeout: Duration::from_millis(pick(rng, &[1000, 2000, 4000])),
            request_timeout: Duration::from_millis(pick(rng, &[100, 200, 600])),
            pause_millis: pick(rng, &[100, 200, 400]),
            latency_millis: pick(rng, &[1, 5, 20]),
            client_mishaps: pick(rng, &[0, 3, 10, 20]),
            broker_mishaps: pick(rng, &[0, 3, 10, 25]),
            ambushes: pick(rng, &[0, 3, 10, 20]),
            respite_millis: pick(rng, &[400, 1000, 3000]),
            outage_millis: pick(rng, &[400, 1000, 3000]),
            faults,
        }
    }

    /// Returns how many partitions the input topic has. Each transactional id has two, and a transaction commits
    /// the offset of one, so that a stray offset is not always overwritten.
    pub fn inputs(&self) -> usize {
        self.transactional_ids * 2
    }
}
