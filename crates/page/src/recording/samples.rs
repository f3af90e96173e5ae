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

    /// Drops every second sample until the rest fit. Each subject keeps its first and its last, so a long run stays
    /// covered from end to end, and its start more thinly.
    pub fn thin_to(&mut self, limit: usize) {
        while self.bytes > limit && self.by_key.values().any(|samples| samples.len() > 2) {
            for samples in self.by_key.values_mut() {
                let last = samples.len() - 1;
                let numbered = std::mem::take(samples).into_iter().enumerate();
                *samples = numbered.filter(|(place, _)| place % 2 == 0 || *place == last).map(|(_, it)| it).collect();
            }
            self.bytes = self.by_key.values().flatten().map(|sample| sample.data.get().len()).sum();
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
        assert!(busy.len() >= 100);
        assert_eq!(samples.by_key["quiet"].len(), 1);
    }
}
