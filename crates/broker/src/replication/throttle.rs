//! Replication throttles, which limit the catch-up reads for followers outside the ISR.
//!
//! A leader holds its own rate by waiting between reads. A follower cannot do that, because its leaders push, and know
//! nothing of each other. So each leader keeps only a little throttled traffic without a receipt, and the follower
//! gives the receipts of all its streams at its one rate.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use highwater_metadata::settings::{Settings, TopicSettings, keys};
use highwater_metadata::{MonotonicTime, NodeId, PartitionRegistration};
use parking_lot::Mutex;

use crate::token_bucket::{Rate, Ticket, TokenBucket};

/// A wait is computed again after this long, because the rate may have changed.
pub const LONGEST_WAIT: Duration = Duration::from_millis(250);
/// A throttle that was not used for this long makes up for it, so that slow reads and round trips cost no throughput.
const BURST: Duration = Duration::from_millis(200);
/// A second's bytes are sent in this many reads, if the batches are small enough.
const READS_PER_SECOND: u64 = 20;

/// One broker's throttles, which all its streams share.
#[derive(Default)]
pub struct ReplicationThrottles {
    pub leader_rate: SharedRate,
    pub follower_rate: SharedRate,
    pub sent: Mutex<TokenBucket>,
    pub received: Mutex<TokenBucket>,
}

/// An optional number of bytes per second that is read without a lock. It holds the rate plus one, or zero for none.
#[derive(Default)]
pub struct SharedRate(AtomicU64);

/// The bytes per second at which a leader may send, and at which its follower may receive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rates {
    pub send: Option<u64>,
    pub receive: Option<u64>,
}

/// The receipts that a follower still owes one leader for throttled traffic. The leader's window bounds them.
#[derive(Default)]
pub struct DelayedReceipts {
    rate: u64,
    /// The leader's running total, as of its last message.
    total: u64,
    waiting: VecDeque<(Ticket, u64)>,
}

impl ReplicationThrottles {
    pub fn configure(&self, settings: &Settings) {
        self.leader_rate.set(settings.get(keys::LEADER_REPLICATION_THROTTLED_RATE));
        self.follower_rate.set(settings.get(keys::FOLLOWER_REPLICATION_THROTTLED_RATE));
    }
}

impl SharedRate {
    pub fn get(&self) -> Option<u64> {
        self.0.load(Ordering::Relaxed).checked_sub(1)
    }

    pub fn set(&self, rate: Option<u64>) {
        self.0.store(rate.map_or(0, |rate| rate.saturating_add(1)), Ordering::Relaxed);
    }
}

impl Rates {
    /// Returns the rates for one follower of a partition, if any applies. `self` has the settings of the two brokers.
    pub fn for_replica(
        self,
        topic: &TopicSettings,
        index: i32,
        partition: &PartitionRegistration,
        follower: NodeId,
    ) -> Option<Self> {
        let of_move = partition.reassignment.as_ref().and_then(|it| it.throttle);
        let of_move = of_move.filter(|_| partition.adding().any(|id| id == follower));
        let leader = partition.leader?;
        let send = self.send.filter(|_| topic.leader_throttled_replicas.contains(index, leader));
        let receive = self.receive.filter(|_| topic.follower_throttled_replicas.contains(index, follower));
        let rates = Self { send: lower(send, of_move), receive: lower(receive, of_move) };
        (rates != Self::default()).then_some(rates)
    }

    /// Returns the size of one read. A read always has at least one batch.
    pub fn read_bytes(self) -> usize {
        let bytes = lower(self.send, self.receive).map(|rate| rate / READS_PER_SECOND);
        bytes.and_then(|bytes| usize::try_from(bytes).ok()).unwrap_or(usize::MAX)
    }

    /// Returns how many bytes may be without a receipt before a follower with this rate is sent no more.
    pub fn window(rate: u64) -> u64 {
        (rate / READS_PER_SECOND * 2).max(rate.min(1))
    }
}

impl DelayedReceipts {
    /// Takes the running total and the rate from a leader's message.
    pub fn on_message(&mut self, total: u64, rate: u64, bucket: &Mutex<TokenBucket>, now: MonotonicTime) {
        self.rate = rate;
        if total > self.total {
            self.waiting.push_back((charge(&mut bucket.lock(), total - self.total, rate, now), total));
            self.total = total;
        }
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Passes each running total that is due to `give`, and returns how long to wait for the next.
    pub fn release(
        &mut self,
        bucket: &mut TokenBucket,
        now: MonotonicTime,
        mut give: impl FnMut(u64),
    ) -> Option<Duration> {
        while let Some(&(ticket, total)) = self.waiting.front() {
            if let Some(wait) = wait(bucket, ticket, self.rate, now) {
                return Some(wait);
            }
            self.waiting.pop_front();
            give(total);
        }
        None
    }
}

pub fn charge(bucket: &mut TokenBucket, bytes: u64, rate: u64, now: MonotonicTime) -> Ticket {
    bucket.charge(bytes, Rate { per_second: rate as f64, burst: BURST }, now)
}

/// Returns how long to wait before asking again, or `None` if everything up to `ticket` has been paid for.
pub fn wait(bucket: &mut TokenBucket, ticket: Ticket, rate: u64, now: MonotonicTime) -> Option<Duration> {
    let delay = bucket.delay(ticket, Rate { per_second: rate as f64, burst: BURST }, now);
    (delay > Duration::from_micros(1)).then(|| delay.min(LONGEST_WAIT))
}

fn lower(one: Option<u64>, other: Option<u64>) -> Option<u64> {
    one.into_iter().chain(other).min()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use highwater_metadata::Reassignment;
    use highwater_metadata::settings::ThrottledReplicas;

    use super::*;

    #[test]
    fn several_leaders_share_the_rate_of_a_follower_evenly() {
        const RATE: u64 = 1_000_000;
        let bucket = Mutex::new(TokenBucket::default());
        let mut streams: [(DelayedReceipts, u64, u64); 3] = Default::default();
        for millis in 0..60_000 {
            let now = MonotonicTime::from_millis(millis);
            for (receipts, sent, received) in &mut streams {
                if *sent - *received < Rates::window(RATE) {
                    *sent += 50_000;
                    receipts.on_message(*sent, RATE, &bucket, now);
                }
                receipts.release(&mut bucket.lock(), now, |total| *received = total);
            }
        }
        for (_, sent, _) in streams {
            assert!(sent.abs_diff(20 * RATE) <= RATE / 5, "{sent}");
        }
    }

    #[test]
    fn a_rate_applies_to_listed_replicas_and_a_move_to_those_that_it_adds() {
        let [one, two, three] = [1, 2, 3].map(NodeId);
        let brokers = Rates { send: Some(100), receive: Some(300) };
        let mut partition =
            PartitionRegistration { replicas: vec![one, two, three], leader: Some(one), ..Default::default() };
        let topic = TopicSettings {
            leader_throttled_replicas: ThrottledReplicas::Listed([(0, one), (1, two)].into()),
            follower_throttled_replicas: ThrottledReplicas::Listed([(0, three)].into()),
            ..TopicSettings::default()
        };
        assert_eq!(brokers.for_replica(&topic, 0, &partition, three), Some(brokers));
        assert_eq!(brokers.for_replica(&topic, 0, &partition, two), Some(Rates { receive: None, ..brokers }));
        assert_eq!(brokers.for_replica(&topic, 1, &partition, two), None);
        assert_eq!(Rates::default().for_replica(&topic, 0, &partition, three), None);

        let moving =
            Reassignment { original: vec![one, two], target: vec![one, three], throttle: Some(200), goal: None };
        partition.reassignment = Some(Arc::new(moving));
        assert_eq!(brokers.for_replica(&topic, 0, &partition, three), Some(Rates { receive: Some(200), ..brokers }));
        assert_eq!(brokers.for_replica(&topic, 1, &partition, two), None);
    }
}
