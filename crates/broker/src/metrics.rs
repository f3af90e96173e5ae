//! A broker's own metrics. A request costs two atomic additions, and everything else is worked out for a scrape.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{array, fmt};

use kafka_protocol::messages::ApiKey;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use crate::Broker;

/// The upper bounds of the buckets, in microseconds.
const BOUNDS: [u64; 16] = [
    100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000, 2_500_000,
    10_000_000, 30_000_000,
];
/// More than the highest key of Kafka's.
const API_KEYS: usize = 128;

/// How long requests have taken, by API key. The library's histogram would take a lock for each.
pub struct RequestTimes(Box<[Times; API_KEYS]>);

#[derive(Default)]
struct Times {
    /// The last is for what is above every bound.
    buckets: [AtomicU64; BOUNDS.len() + 1],
    total_micros: AtomicU64,
}

impl RequestTimes {
    pub fn record(&self, api_key: i16, taken: Duration) {
        let Some(times) = usize::try_from(api_key).ok().and_then(|key| self.0.get(key)) else { return };
        let micros = taken.as_micros() as u64;
        times.buckets[BOUNDS.partition_point(|&bound| bound < micros)].fetch_add(1, Ordering::Relaxed);
        times.total_micros.fetch_add(micros, Ordering::Relaxed);
    }
}

impl Default for RequestTimes {
    fn default() -> Self {
        Self(Box::new(array::from_fn(|_| Times::default())))
    }
}

impl Broker {
    /// Adds this broker's metrics as they are now. It takes each replica's lock in turn, so call it off the workers.
    /// Without `with_names`, those that would name a topic are left out.
    pub fn register_metrics(&self, registry: &mut Registry, with_names: bool) {
        let (mut replicas, mut leaders) = (0_i64, 0_i64);
        let lag = Family::<_, Gauge>::default();
        for partition in self.context.view().replicas() {
            replicas += 1;
            partition.inspect(|state| {
                leaders += i64::from(state.replica.leads().is_some());
                for peer in state.replica.peers().filter(|_| with_names) {
                    // All that is known of a follower that has not been heard from is that it may have nothing.
                    let stored = peer.progress.map_or(state.log.start(), |progress| progress.stored);
                    let labels = [("topic", partition.topic.to_string()), ("follower", peer.id.to_string())];
                    lag.get_or_create(&labels).inc_by((state.log.log_end().offset - stored).max(0));
                }
            });
        }
        registry.register("replicas", "Partitions that this broker holds", ConstGauge::new(replicas));
        registry.register("leader_partitions", "Partitions that this broker leads", ConstGauge::new(leaders));
        registry.register("replica_lag_records", "Records of this leader that a follower lacks", lag);
        registry.register_collector(Box::new(Histograms::of(&self.context.request_times)));
    }
}

/// For each API that has been used: the seconds in total, and the count of each bucket.
#[derive(Debug)]
struct Histograms(Vec<(ApiKey, f64, Buckets)>);

type Buckets = Vec<(f64, u64)>;

impl Histograms {
    fn of(all: &RequestTimes) -> Self {
        let seconds = |micros| micros as f64 / 1e6;
        let used = (0_i16..).zip(all.0.iter()).filter_map(|(key, times)| {
            let bounds = BOUNDS.into_iter().map(seconds).chain([f64::INFINITY]);
            let buckets: Vec<_> = bounds.zip(times.buckets.iter().map(|count| count.load(Ordering::Relaxed))).collect();
            let total = seconds(times.total_micros.load(Ordering::Relaxed));
            buckets.iter().any(|&(_, count)| count > 0).then_some((ApiKey::try_from(key).ok()?, total, buckets))
        });
        Self(used.collect())
    }
}

impl Collector for Histograms {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let help = "The time from reading a request until its response is ready.";
        let mut family = encoder.encode_descriptor("request_duration_seconds", help, None, MetricType::Histogram)?;
        self.0.iter().try_for_each(|(api, total, buckets)| {
            let count = buckets.iter().map(|(_, count)| count).sum();
            let labels = [("api", format!("{api:?}"))];
            family.encode_family(&labels)?.encode_histogram::<NoLabelSet>(*total, count, buckets, None)
        })
    }
}
