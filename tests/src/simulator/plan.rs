//! The kind of cluster and of trouble that one seed has.
//!
//! Each seed leaves out most kinds of fault. With all of them at once, the partition would seldom be up for long
//! enough to get into a delicate state.

use std::time::Duration;

use fastrand::Rng;
use highwater_metadata::NodeId;

use super::faults::FaultKind;
use super::trial::GreyFailure;

pub const MOST_BROKERS: usize = 5;

#[derive(Debug)]
pub struct Plan {
    pub brokers: usize,
    /// The number of racks, or 0 if the brokers have none.
    pub racks: i32,
    pub replication_factor: usize,
    pub min_isr: usize,
    pub unclean: bool,
    /// `flush.messages=1`.
    pub flush_each: bool,
    pub compact: bool,
    /// The brokers that get round to compacting. The others keep what these remove.
    pub cleaners: Vec<NodeId>,
    pub expire: bool,
    /// The longest pause between two clean-ups.
    pub clean_up_millis: u64,
    /// The longest that a flush, or a read for a follower, takes.
    pub disk_millis: u64,
    pub lag_limit: Duration,
    pub session_millis: u64,
    pub rebalance_seconds: u64,
    /// The longest that a message usually takes.
    pub latency_millis: u64,
    /// How many in a hundred messages are lost, repeated or held up.
    pub mishaps: u32,
    /// How many in a hundred delicate moments get a fault of their own.
    pub ambushes: u32,
    /// How many more ambushes there may be.
    pub ambush_limit: u32,
    /// The longest pause between two faults.
    pub respite_millis: u64,
    /// The longest that a fault lasts.
    pub outage_millis: u64,
    pub faults: Vec<FaultKind>,
    /// The fault that follows the others by itself, until it has begun.
    pub trial: Option<GreyFailure>,
}

impl Plan {
    pub fn draw(rng: &mut Rng) -> Self {
        let replication_factor = pick(rng, &[1, 2, 2, 3, 3, 3, 3, 3, 3, 4, 4, 5]);
        let mut faults = Vec::new();
        while faults.is_empty() {
            for &(kind, percent, weight) in FaultKind::MIX {
                if rng.u32(0..100) < percent {
                    faults.extend(std::iter::repeat_n(kind, rng.usize(1..=weight)));
                }
            }
        }
        Self {
            brokers: (replication_factor + rng.usize(0..=1)).clamp(3, MOST_BROKERS),
            racks: pick(rng, &[0, 2, 3]),
            replication_factor,
            min_isr: pick(rng, &[1, 2, 2, 2, 2, 3]),
            unclean: rng.u32(0..6) == 0,
            flush_each: rng.u32(0..8) == 0,
            compact: rng.u32(0..3) == 0,
            cleaners: (1..).map(NodeId).take(MOST_BROKERS).filter(|_| rng.u32(0..5) < 3).collect(),
            expire: rng.u32(0..3) == 0,
            clean_up_millis: pick(rng, &[300, 1000, 3000]),
            disk_millis: pick(rng, &[10, 100, 1500]),
            lag_limit: Duration::from_millis(pick(rng, &[1000, 1000, 2000, 4000])),
            session_millis: pick(rng, &[1500, 3000, 3000, 8000]),
            rebalance_seconds: pick(rng, &[1, 3, 300]),
            latency_millis: pick(rng, &[1, 5, 20, 100]),
            mishaps: pick(rng, &[0, 2, 10, 25]),
            ambushes: pick(rng, &[0, 5, 15, 30]),
            ambush_limit: 20,
            respite_millis: pick(rng, &[1500, 3000, 6000]),
            outage_millis: pick(rng, &[500, 3000, 8000]),
            faults,
            trial: rng.bool().then(|| pick(rng, GreyFailure::ALL)),
        }
    }

    /// Returns how long a fault, or a request that was held up, may outlast the last one's start.
    pub fn aftermath(&self) -> Duration {
        Duration::from_millis((2 * self.outage_millis).max(6000) + 2000)
    }

    pub fn rack(&self, broker: NodeId) -> Option<i32> {
        broker.0.checked_rem(self.racks)
    }

    pub fn broker_ids(&self) -> impl Iterator<Item = NodeId> + use<> {
        (1..).map(NodeId).take(self.brokers)
    }
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}
