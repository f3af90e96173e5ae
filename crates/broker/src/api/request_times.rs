//! The histograms of request durations. Recording a request costs two atomic additions.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{array, fmt};

use kafka_protocol::messages::ApiKey;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;

use super::handlers::APIS;

/// The upper bounds of the buckets, in microseconds.
const BOUNDS: [u64; 16] = [
    100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000, 2_500_000,
    10_000_000, 30_000_000,
];

/// One more than the highest served key.
const API_KEYS: usize = APIS[APIS.len() - 1].key as usize + 1;

/// How long requests have taken, by API key. The library's histogram would take a lock for each.
pub struct RequestTimes(Box<[Times; API_KEYS]>);

#[derive(Default)]
struct Times {
    /// The last bucket counts the durations above every bound.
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

/// For each API that has been used: the seconds in total, and the count of each bucket.
#[derive(Debug)]
pub struct Histograms(Vec<(ApiKey, f64, Buckets)>);

type Buckets = Vec<(f64, u64)>;

impl Histograms {
    pub fn of(all: &RequestTimes) -> Self {
        let seconds = |micros| micros as f64 / 1e6;
        let used = APIS.iter().filter_map(|api| {
            let times = &all.0[api.key as usize];
            let bounds = BOUNDS.into_iter().map(seconds).chain([f64::INFINITY]);
            let buckets: Vec<_> = bounds.zip(times.buckets.iter().map(|count| count.load(Ordering::Relaxed))).collect();
            let total = seconds(times.total_micros.load(Ordering::Relaxed));
            buckets.iter().any(|&(_, count)| count > 0).then_some((api.key, total, buckets))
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
