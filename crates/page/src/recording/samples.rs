//! The samples of a recording, within a number of bytes.

use std::collections::BTreeMap;

use highwater_metadata::Timestamp;
use serde::Serialize;
use serde_json::value::RawValue;

/// The samples of each subject, oldest first.
#[derive(Default, Serialize)]
#[serde(transparent)]
pub(super) struct Samples {
    by_key: BTreeMap<String, Vec<Sample>>,
    #[serde(skip)]
    bytes: usize,
    /// The milliseconds for which the last thinning kept one sample of each subject.
    #[serde(skip)]
    spacing: i64,
}

#[derive(Serialize)]
struct Sample {
    time: Timestamp,
    /// When the data was last seen to be the same.
    until: Timestamp,
    /// The latest event that the data takes into account, if that is known.
    sequence: Option<u64>,
    data: Box<RawValue>,
}

impl Samples {
    /// A sample that repeats the last one of its subject only prolongs that.
    pub fn add(&mut self, key: String, time: Timestamp, sequence: Option<u64>, data: Box<RawValue>) {
        let samples = self.by_key.entry(key).or_default();
        match samples.last_mut().filter(|last| last.sequence == sequence && last.data.get() == data.get()) {
            Some(last) => last.until = time,
            None => {
                self.bytes += data.get().len();
                samples.push(Sample { time, until: time, sequence, data });
            }
        }
    }

    /// Thins the samples evenly over time once they exceed the limit. Each subject keeps its first and its last.
    pub fn thin_to(&mut self, limit: usize) {
        if self.bytes <= limit {
            return;
        }
        self.spacing = self.spacing.max(1);
        loop {
            for samples in self.by_key.values_mut() {
                let (first, last) = (samples[0].time.0, samples.pop());
                samples.dedup_by_key(|sample| (sample.time.0 - first) / self.spacing);
                samples.extend(last);
            }
            self.bytes = self.by_key.values().flatten().map(|sample| sample.data.get().len()).sum();
            // A quarter is left free, so that the next sample does not cause another pass.
            if self.bytes <= limit / 4 * 3 || self.by_key.values().all(|samples| samples.len() <= 2) {
                return;
            }
            self.spacing = self.spacing.saturating_mul(2);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::value::to_raw_value;

    use super::*;

    #[test]
    fn a_repeated_sample_takes_no_room_unless_an_event_came_between() {
        let mut samples = Samples::default();
        for (time, sequence) in [(10, 1), (20, 1), (30, 2)] {
            samples.add("cluster".into(), Timestamp(time), Some(sequence), to_raw_value("same").unwrap());
        }
        let times: Vec<_> = samples.by_key["cluster"].iter().map(|it| (it.time.0, it.until.0)).collect();
        assert_eq!(times, [(10, 20), (30, 30)]);
    }

    #[test]
    fn a_long_run_stays_within_the_limit_and_keeps_both_ends_and_quiet_subjects() {
        let mut samples = Samples::default();
        samples.add("quiet".into(), Timestamp(0), None, to_raw_value(&0).unwrap());
        for time in 10_000..20_000 {
            samples.add("busy".into(), Timestamp(time), None, to_raw_value(&time).unwrap());
            samples.thin_to(1000);
            assert!(samples.by_key.values().flatten().map(|it| it.data.get().len()).sum::<usize>() <= 1000);
        }
        let busy = &samples.by_key["busy"];
        assert_eq!((busy[0].time.0, busy[busy.len() - 1].time.0), (10_000, 19_999));
        assert!(busy.windows(2).all(|pair| pair[1].time.0 - pair[0].time.0 <= 128), "no part of the run is left out");
        assert_eq!(samples.by_key["quiet"].len(), 1);
    }
}
