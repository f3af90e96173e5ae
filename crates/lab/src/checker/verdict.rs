//! Compares a history of writes with what the log holds. This module does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use highwater_metadata::display::{Count, Seconds};

use crate::values::millis;

/// A shorter wait for an acknowledgement is latency, and does not count as time unavailable.
const STALL: Duration = Duration::from_millis(250);
/// How many runs of records a verdict names of each kind, when it is displayed.
pub(super) const NAMED_RUNS: usize = 10;

/// The write number of a record whose value cannot be parsed. No real write has this number.
pub(super) const UNREADABLE: u64 = u64::MAX;

/// What became of a [`Checker`](crate::Checker)'s writes. It displays as a short report.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verdict {
    /// How many writes the cluster acknowledged.
    pub acknowledged: u64,
    /// How many it certainly did not store.
    pub failed: u64,
    /// How many got no answer that tells. The log may or may not have these.
    pub unknown: u64,
    /// Acknowledged, and not in the log.
    pub lost: Vec<Finding>,
    /// The second and later copies of a write.
    pub duplicated: Vec<Finding>,
    /// Acknowledged, and stored after a later write or at another offset than the acknowledgement said.
    pub reordered: Vec<Finding>,
    /// In the log, although the write had failed.
    pub unexpected: Vec<Finding>,
    /// How many records the live reader got as they were written. `None` if there was no such reader.
    pub read: Option<u64>,
    /// Given to the live reader, and not what the log holds at that offset.
    pub read_wrong: Vec<Finding>,
    /// In the log, and passed over by the live reader.
    pub read_missing: Vec<Finding>,
    /// Given to the live reader more than once.
    pub read_repeated: Vec<Finding>,
    /// Given to the live reader after a later record.
    pub read_reordered: Vec<Finding>,
    /// In-sync replicas whose files differ from the leader's below the high watermark.
    pub diverged: Vec<Divergence>,
    /// For how long some partition kept a write waiting, counting only waits of 250 ms or more.
    pub unavailable: Duration,
    /// The longest time from a write to its partition's next acknowledgement.
    pub longest_wait: Duration,
}

/// One record that is not as it should be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// The number of the write, from 0. The record's value is `write N`. It is `u64::MAX` if the record cannot be read.
    pub write: u64,
    /// The partition's index.
    pub partition: i32,
    /// Where the record is or, if it is lost, where it was acknowledged.
    pub offset: Option<i64>,
}

/// A replica that differs from its leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Divergence {
    /// The partition's index.
    pub partition: i32,
    /// The broker with the replica.
    pub broker: i32,
    /// The first offset of the first batch that differs.
    pub offset: i64,
}

/// One write. Its number is its index in the history, and its times count from the history's start.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Write {
    /// Order is promised only among the writes of one writer.
    pub writer: u32,
    pub partition: i32,
    pub sent: Duration,
    pub ended: Duration,
    pub outcome: Outcome,
}

/// What the live reader got, in the order in which it came.
#[derive(Clone, Debug, Default)]
pub(super) struct Reads {
    /// For each partition, every record that was read as it was written.
    pub live: BTreeMap<i32, Vec<Finding>>,
    /// Later readings of one partition from its start, which differed from the live one. They may stop anywhere.
    pub differing: Vec<Vec<Finding>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Acknowledged(Option<i64>),
    Failed,
    Unknown,
}

impl Verdict {
    /// Returns whether something was acknowledged, and nothing is lost, duplicated, reordered, unexpected, misread or
    /// diverged.
    pub fn is_clean(&self) -> bool {
        let mut findings = self.findings().into_iter().chain(self.read_findings());
        self.acknowledged > 0 && findings.all(|(_, found)| found.is_empty()) && self.diverged.is_empty()
    }

    /// Compares the writes with `stored`, which has each partition's records in log order.
    pub(crate) fn judge(writes: &[Write], stored: &[Finding], diverged: Vec<Divergence>) -> Self {
        let mut verdict = Self { diverged, ..Self::default() };
        let (mut seen, mut latest) = (vec![false; writes.len()], BTreeMap::new());
        for &record in stored {
            let known = writes.get(record.write as usize).filter(|write| write.partition == record.partition);
            let Some(write) = known.filter(|write| write.outcome != Outcome::Failed) else {
                verdict.unexpected.push(record);
                continue;
            };
            if std::mem::replace(&mut seen[record.write as usize], true) {
                verdict.duplicated.push(record);
            } else if let Outcome::Acknowledged(offset) = write.outcome {
                let latest = latest.entry((write.writer, write.partition)).or_insert(record.write);
                // A retry is acknowledged at the offset of its own copy.
                let is_there = |offset| stored.contains(&Finding { offset: Some(offset), ..record });
                if *latest > record.write || offset.is_some_and(|it| Some(it) != record.offset && !is_there(it)) {
                    verdict.reordered.push(record);
                }
                *latest = record.write.max(*latest);
            }
        }
        for ((number, write), seen) in (0..).zip(writes).zip(seen) {
            match write.outcome {
                Outcome::Acknowledged(offset) => {
                    verdict.acknowledged += 1;
                    verdict.lost.extend((!seen).then_some(Finding {
                        write: number,
                        partition: write.partition,
                        offset,
                    }));
                }
                Outcome::Failed => verdict.failed += 1,
                Outcome::Unknown => verdict.unknown += 1,
            }
        }
        verdict.lost.sort_by_key(|finding| finding.partition);
        verdict.measure_waits(writes);
        verdict
    }

    /// Compares what the live reader got with `stored`, which has each partition's records in log order.
    pub(super) fn judge_reads(&mut self, reads: &Reads, stored: &[Finding]) {
        self.read = Some(reads.live.values().map(|reading| reading.len() as u64).sum());
        let logs: BTreeMap<_, _> =
            stored.chunk_by(|a, b| a.partition == b.partition).map(|log| (log[0].partition, log)).collect();
        let log_of = |partition| logs.get(&partition).copied().unwrap_or_default();
        for partition in BTreeSet::from_iter(logs.keys().chain(reads.live.keys()).copied()) {
            self.judge_reading(reads.live.get(&partition).map_or(&[], Vec::as_slice), log_of(partition));
        }
        for reading in &reads.differing {
            let Some(furthest) = reading.iter().max_by_key(|record| record.offset) else { continue };
            let log = log_of(furthest.partition);
            self.judge_reading(reading, &log[..log.partition_point(|record| record.offset <= furthest.offset)]);
        }
        for found in [&mut self.read_wrong, &mut self.read_missing, &mut self.read_repeated, &mut self.read_reordered] {
            found.sort_by_key(|record| (record.partition, record.offset));
            found.dedup();
        }
    }

    fn judge_reading(&mut self, reading: &[Finding], log: &[Finding]) {
        let mut seen = vec![false; log.len()];
        let mut furthest = 0;
        for &record in reading {
            let Ok(index) = log.binary_search_by_key(&record.offset, |held| held.offset) else {
                self.read_wrong.push(record);
                continue;
            };
            if log[index] != record {
                self.read_wrong.push(record);
            } else if seen[index] {
                self.read_repeated.push(record);
            } else if index < furthest {
                self.read_reordered.push(record);
            }
            seen[index] = true;
            furthest = furthest.max(index);
        }
        self.read_missing.extend(log.iter().zip(seen).filter(|(_, seen)| !seen).map(|(record, _)| *record));
    }

    fn measure_waits(&mut self, writes: &[Write]) {
        // For each partition: since when a write has waited, and until when the last one did.
        let mut partitions = BTreeMap::<i32, (Option<Duration>, Duration)>::new();
        let mut waits = Vec::new();
        for write in writes {
            let (since, until) = partitions.entry(write.partition).or_default();
            let began = since.take().unwrap_or(write.sent);
            *until = write.ended.max(*until);
            match write.outcome {
                Outcome::Acknowledged(_) => waits.push((began, write.ended)),
                _ => *since = Some(began),
            }
        }
        waits.extend(partitions.into_values().filter_map(|(since, until)| Some((since?, until))));
        waits.sort_unstable();
        let mut covered = Duration::ZERO;
        for (from, to) in waits {
            self.longest_wait = self.longest_wait.max(to - from);
            if to - from >= STALL {
                self.unavailable += to.saturating_sub(from.max(covered));
                covered = covered.max(to);
            }
        }
    }

    fn findings(&self) -> [(&'static str, &[Finding]); 4] {
        let Self { lost, duplicated, reordered, unexpected, .. } = self;
        [("lost", lost), ("duplicated", duplicated), ("reordered", reordered), ("unexpected", unexpected)]
    }

    fn read_findings(&self) -> [(&'static str, &[Finding]); 4] {
        [
            ("read wrong", &self.read_wrong),
            ("not read", &self.read_missing),
            ("read twice", &self.read_repeated),
            ("read late", &self.read_reordered),
        ]
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { acknowledged, failed, unknown, .. } = self;
        writeln!(f, "writes       {acknowledged} acknowledged, {failed} failed, {unknown} unknown")?;
        self.findings().into_iter().try_for_each(|(name, found)| list_findings(f, name, found))?;
        if let Some(read) = self.read {
            writeln!(f, "read live    {}", Count(read as i64, "record"))?;
            self.read_findings().into_iter().try_for_each(|(name, found)| list_findings(f, name, found))?;
        }
        list_divergences(f, "diverged", &self.diverged)?;
        let [unavailable, longest] = [self.unavailable, self.longest_wait].map(|time| Seconds(millis(time)));
        writeln!(f, "unavailable  {unavailable} in all; the longest wait was {longest}")?;
        write!(f, "verdict      {}", if self.is_clean() { "clean" } else { "NOT CLEAN" })?;
        if *acknowledged == 0 { write!(f, ": no write was acknowledged") } else { Ok(()) }
    }
}

pub(super) fn list_findings(f: &mut fmt::Formatter<'_>, name: &str, found: &[Finding]) -> fmt::Result {
    writeln!(f, "{name:<13}{}", found.len())?;
    let follows = |a: &Finding, b: &Finding| {
        a.partition == b.partition
            && a.offset.map(|it| it + 1) == b.offset
            && (a.write == UNREADABLE) == (b.write == UNREADABLE)
    };
    let mut runs = found.chunk_by(follows);
    runs.by_ref().take(NAMED_RUNS).try_for_each(|run| name_run(f, run))?;
    match runs.flatten().count() {
        0 => Ok(()),
        more => writeln!(f, "  and {more} more"),
    }
}

pub(super) fn list_divergences(f: &mut fmt::Formatter<'_>, name: &str, diverged: &[Divergence]) -> fmt::Result {
    writeln!(f, "{name:<13}{}", Count(diverged.len() as i64, "replica"))?;
    for Divergence { partition, broker, offset } in diverged {
        writeln!(f, "  partition {partition} on broker {broker}, from offset {offset}")?;
    }
    Ok(())
}

fn name_run(f: &mut fmt::Formatter<'_>, run: &[Finding]) -> fmt::Result {
    let (first, last) = (run[0], run[run.len() - 1]);
    let span = |noun, from: i64, to: i64| match from == to {
        true => format!("{noun} {from}"),
        false => format!("{noun}s {from} to {to}"),
    };
    let offsets = first.offset.zip(last.offset).map(|(from, to)| format!(", {}", span("offset", from, to)));
    let writes = match first.write {
        UNREADABLE => "unreadable".to_owned(),
        _ => span("write", first.write as i64, last.write as i64),
    };
    writeln!(f, "  partition {}{}: {writes}", first.partition, offsets.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::Outcome::{Acknowledged, Failed, Unknown};
    use super::*;

    fn write(partition: i32, sent: u64, ended: u64, outcome: Outcome) -> Write {
        Write { writer: 0, partition, sent: Duration::from_millis(sent), ended: Duration::from_millis(ended), outcome }
    }

    fn judge(outcomes: &[Outcome], log: &[u64]) -> Verdict {
        let writes: Vec<_> = outcomes.iter().map(|&outcome| write(0, 0, 0, outcome)).collect();
        let stored = (0..).zip(log).map(|(offset, &write)| Finding { write, partition: 0, offset: Some(offset) });
        Verdict::judge(&writes, &stored.collect::<Vec<_>>(), Vec::new())
    }

    #[test]
    fn an_unknown_write_may_be_anywhere_or_nowhere() {
        let outcomes = [Unknown, Acknowledged(None), Failed];
        assert!([&[0, 1][..], &[1, 0], &[1]].iter().all(|log| judge(&outcomes, log).is_clean()));
    }

    #[test]
    fn each_kind_of_damage_is_found_and_no_other() {
        let anywhere = [Acknowledged(None); 3];
        for (outcomes, log, expected) in [
            (anywhere, &[0, 2][..], [1, 0, 0, 0]),
            (anywhere, &[0, 1, 1, 2], [0, 1, 0, 0]),
            (anywhere, &[0, 2, 1], [0, 0, 1, 0]),
            (anywhere, &[0, 1, 2, 3], [0, 0, 0, 1]),
            ([Acknowledged(Some(0)), Failed, Unknown], &[0, 1], [0, 0, 0, 1]),
            ([Acknowledged(Some(0)), Unknown, Acknowledged(Some(2))], &[0, 2], [0, 0, 1, 0]),
            ([Acknowledged(Some(1)), Unknown, Unknown], &[0, 0], [0, 1, 0, 0]),
        ] {
            let verdict = judge(&outcomes, log);
            let counts = verdict.findings().map(|(_, found)| found.len());
            assert_eq!((counts, verdict.is_clean()), (expected, false), "{log:?}");
        }
    }

    /// Returns the counts of wrong, missing, repeated and reordered records, for a log that has write N at offset N.
    fn misreads(live: &[(i64, u64)], again: &[(i64, u64)]) -> [usize; 4] {
        let records = |pairs: &[(i64, u64)]| {
            Vec::from_iter(pairs.iter().map(|&(offset, write)| Finding { write, partition: 0, offset: Some(offset) }))
        };
        let mut verdict = judge(&[Acknowledged(None); 3], &[0, 1, 2]);
        let reads = Reads { live: [(0, records(live))].into(), differing: vec![records(again)] };
        verdict.judge_reads(&reads, &records(&[(0, 0), (1, 1), (2, 2)]));
        let counts = verdict.read_findings().map(|(_, found)| found.len());
        assert_eq!(verdict.is_clean(), counts == [0; 4]);
        counts
    }

    #[test]
    fn each_kind_of_misreading_is_found_and_no_other() {
        let whole = [(0, 0), (1, 1), (2, 2)];
        assert_eq!(misreads(&whole, &whole[..1]), [0, 0, 0, 0]);
        assert_eq!(misreads(&[(0, 0), (1, UNREADABLE), (2, 2)], &[]), [1, 0, 0, 0]);
        assert_eq!(misreads(&[(0, 0), (1, 1), (2, 2), (3, 3)], &[]), [1, 0, 0, 0]);
        assert_eq!(misreads(&whole[..2], &[]), [0, 1, 0, 0]);
        assert_eq!(misreads(&[(0, 0), (1, 1), (1, 1), (2, 2)], &[]), [0, 0, 1, 0]);
        assert_eq!(misreads(&[(0, 0), (2, 2), (1, 1)], &[]), [0, 0, 0, 1]);
        assert_eq!(misreads(&whole, &[(0, 7)]), [1, 0, 0, 0]);
        assert_eq!(misreads(&whole, &[(1, 1)]), [0, 1, 0, 0]);
    }

    #[test]
    fn lost_records_are_named() {
        let text = judge(&[0, 1, 2, 3, 4].map(|offset| Acknowledged(Some(offset))), &[0]).to_string();
        assert!(text.contains("lost         4\n  partition 0, offsets 1 to 4: writes 1 to 4\n"), "{text}");
    }

    #[test]
    fn a_history_without_an_acknowledgement_proves_nothing() {
        assert!(!judge(&[Failed], &[]).is_clean());
    }

    #[test]
    fn stalls_that_overlap_count_once_and_last_until_the_next_acknowledgement() {
        let done = Acknowledged(None);
        let writes = [
            write(0, 0, 100, done),
            write(0, 1000, 1100, Failed),
            write(1, 1500, 3500, done),
            write(0, 2000, 3000, done),
            write(0, 2500, 3000, done),
            write(1, 9000, 9400, Unknown),
        ];
        let verdict = Verdict::judge(&writes, &[], Vec::new());
        assert_eq!((millis(verdict.unavailable), millis(verdict.longest_wait)), (2900, 2000));
    }
}
