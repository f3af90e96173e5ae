//! Counts records, bytes and latencies in constant memory, and shows progress.

use std::time::{Duration, Instant};

use serde::Serialize;

use crate::output::Progress;

const REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// Each doubling of latency has 2 to this power of buckets, so a percentile is right to within 1%.
const PRECISION_BITS: u32 = 7;

pub struct Meter {
    start: Instant,
    total: u64,
    pub records: u64,
    bytes: u64,
    /// Counts by [`bucket`] of microseconds.
    latencies: Vec<u64>,
    progress: Progress,
    /// When progress was last shown, and the records until then.
    reported: (Instant, u64),
}

#[derive(Serialize)]
pub struct Figures {
    pub records: u64,
    pub bytes: u64,
    pub seconds: f64,
    pub records_per_second: f64,
    pub mib_per_second: f64,
    pub latency_ms: Percentiles,
}

#[derive(Serialize)]
pub struct Percentiles {
    p50: f64,
    p95: f64,
    p99: f64,
    p999: f64,
    max: f64,
}

impl Meter {
    pub fn new(total: u64, start: Instant) -> Self {
        let latencies = vec![0; bucket(u64::MAX) + 1];
        Self { start, total, records: 0, bytes: 0, latencies, progress: Progress::new(total), reported: (start, 0) }
    }

    pub fn count(&mut self, bytes: usize, latency: Duration) {
        self.records += 1;
        self.bytes += bytes as u64;
        self.latencies[bucket(latency.as_micros().try_into().unwrap_or(u64::MAX))] += 1;
    }

    pub fn report(&mut self, now: Instant) {
        let (then, before) = self.reported;
        if now >= then + REPORT_INTERVAL {
            let rate = (self.records - before) as f64 / (now - then).as_secs_f64();
            let records = self.records;
            let total = self.total;
            let p99 = self.percentile(0.99);
            self.progress
                .report(records, format!("{records} of {total} records, {rate:.0} records/s, p99 {p99:.2} ms"));
            self.reported = (now, records);
        }
    }

    pub fn finish(self) -> Figures {
        let seconds = self.start.elapsed().as_secs_f64().max(1e-6);
        let [p50, p95, p99, p999, max] = [0.5, 0.95, 0.99, 0.999, 1.0].map(|share| self.percentile(share));
        Figures {
            records: self.records,
            bytes: self.bytes,
            seconds,
            records_per_second: self.records as f64 / seconds,
            mib_per_second: self.bytes as f64 / f64::from(1 << 20) / seconds,
            latency_ms: Percentiles { p50, p95, p99, p999, max },
        }
    }

    fn percentile(&self, share: f64) -> f64 {
        let rank = (self.records as f64 * share).ceil() as u64;
        let mut seen = 0;
        let reaches_rank = |count: &u64| {
            seen += count;
            seen >= rank
        };
        self.latencies.iter().position(reaches_rank).map_or(0, lower_bound) as f64 / 1000.0
    }
}

impl Figures {
    pub fn text(&self, latency: &str) -> String {
        let Self { records, seconds, records_per_second, mib_per_second, .. } = self;
        let Percentiles { p50, p95, p99, p999, max } = self.latency_ms;
        format!(
            "{records} records in {seconds:.2} s: {records_per_second:.0} records/s, {mib_per_second:.1} MiB/s\n\
             {latency}, ms: p50 {p50:.2}, p95 {p95:.2}, p99 {p99:.2}, p99.9 {p999:.2}, max {max:.2}\n"
        )
    }
}

fn bucket(value: u64) -> usize {
    let shift = (value | 1).ilog2().saturating_sub(PRECISION_BITS);
    ((shift as usize) << PRECISION_BITS) + (value >> shift) as usize
}

fn lower_bound(bucket: usize) -> u64 {
    let shift = (bucket >> PRECISION_BITS).saturating_sub(1);
    ((bucket - (shift << PRECISION_BITS)) as u64) << shift
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_right_to_within_a_hundredth() {
        let mut meter = Meter::new(1000, Instant::now());
        (1..=1000).for_each(|milliseconds| meter.count(1, Duration::from_millis(milliseconds)));
        let Percentiles { p50, p99, max, .. } = meter.finish().latency_ms;
        for (found, exact) in [(p50, 500.0), (p99, 990.0), (max, 1000.0)] {
            assert!(found <= exact && found >= exact * 0.99, "{found} for {exact}");
        }
    }
}
