//! The result of a check. A lost record counts towards the trial that fed it, and a repeat towards the trial in which
//! it came out.

use std::time::Instant;

use serde::Serialize;

use super::journal::{FedRecord, Journal};
use super::stall::{self, Stall};
use super::trial::{Trial, TrialRun};
use super::{Check, Promise, cause, story};
use crate::values::millis;

#[derive(Debug, Serialize)]
pub struct CheckReport {
    pub promise: Promise,
    pub trials: Vec<TrialReport>,
    pub longest_stall: Option<Stall>,
    /// How many records came out with no key that was fed. They are ignored.
    pub unmatched: usize,
}

#[derive(Debug, Serialize)]
pub struct TrialReport {
    pub name: &'static str,
    pub description: &'static str,
    pub result: TrialResult,
    /// Why it was not tried, how the service was stuck, or why it needed another restart.
    pub reason: Option<String>,
    pub records: usize,
    /// The keys that are not in the output.
    pub lost: Vec<String>,
    /// The keys that came out again. They break only the promise of exactly-once.
    pub duplicated: Vec<String>,
    /// What happened to the first key that broke the promise.
    pub story: Vec<String>,
    pub cause: Option<&'static str>,
    /// The last lines that a stuck service printed.
    pub service_output: Vec<String>,
    /// The command that plays a failed trial again. The caller fills it in.
    pub repeat: Option<String>,
    pub milliseconds: u64,
    pub stall: Option<Stall>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum TrialResult {
    Held,
    Broken,
    Stuck,
    NotTried,
}

impl CheckReport {
    /// `obstacle` says why the trials after `runs` were not played.
    pub(super) fn new(check: &Check, journal: &Journal, runs: &[TrialRun], obstacle: Option<&str>) -> Self {
        let mut trials = Vec::new();
        for (place, trial) in check.planned().into_iter().enumerate() {
            trials.push(match runs.get(place) {
                Some(run) => judge(check, journal, run, runs.get(place + 1).map(|next| next.began)),
                None => TrialReport::not_tried(trial, obstacle.map(str::to_owned)),
            });
        }
        let stalls = trials.iter().filter_map(|trial| trial.stall.as_ref());
        let longest_stall = stalls.max_by_key(|stall| stall.milliseconds).cloned();
        Self { promise: check.promise, trials, longest_stall, unmatched: journal.unmatched }
    }

    pub fn count(&self, result: TrialResult) -> usize {
        self.trials.iter().filter(|trial| trial.result == result).count()
    }
}

impl TrialResult {
    pub fn is_failure(self) -> bool {
        matches!(self, Self::Broken | Self::Stuck)
    }
}

impl TrialReport {
    fn not_tried(trial: Trial, reason: Option<String>) -> Self {
        Self {
            name: trial.name(),
            description: trial.description(),
            result: TrialResult::NotTried,
            reason,
            records: 0,
            lost: Vec::new(),
            duplicated: Vec::new(),
            story: Vec::new(),
            cause: None,
            service_output: Vec::new(),
            repeat: None,
            milliseconds: 0,
            stall: None,
        }
    }
}

fn judge(check: &Check, journal: &Journal, run: &TrialRun, next_began: Option<Instant>) -> TrialReport {
    let is_within = |at: Instant| at >= run.began && next_began.is_none_or(|next| at < next);
    let select = |is_wanted: &dyn Fn(&FedRecord) -> bool| -> Vec<usize> {
        (0..journal.records.len()).filter(|&index| is_wanted(&journal.records[index])).collect()
    };
    // What a stuck service has not committed may still come out.
    let is_given_up = |record: &FedRecord| !run.gave_up || journal.is_committed_past(record);
    let lost = select(&|record| is_within(record.fed_at) && !record.is_out() && is_given_up(record));
    let duplicated = select(&|record| record.copies.iter().skip(1).any(|copy| is_within(copy.seen_at)));
    let keys = |indexes: &[usize]| indexes.iter().map(|&index| journal.records[index].key_text()).collect();

    let restart = run.restarted_idle.then(|| "restarted once, as it joined its group and read nothing".to_owned());
    let mut report = TrialReport {
        records: select(&|record| is_within(record.fed_at)).len(),
        lost: keys(&lost),
        duplicated: keys(&duplicated),
        service_output: run.service_output.clone(),
        milliseconds: millis(run.ended - run.began),
        stall: stall::measure(journal, run).filter(|_| !run.gave_up),
        ..TrialReport::not_tried(run.trial, run.stuck.clone().or_else(|| run.not_tried.clone()).or(restart))
    };
    if let Some(&index) = lost.first().or(duplicated.first().filter(|_| check.promise == Promise::ExactlyOnce)) {
        let events = story::events_of(journal, index, run);
        report.result = TrialResult::Broken;
        report.story = story::tell(check, journal, index, &events);
        report.cause = Some(match lost.is_empty() {
            true => cause::of_repeat(journal, &journal.records[index], &events),
            false => cause::of_loss(journal, run.trial, &events),
        });
    } else if run.stuck.is_some() {
        report.result = TrialResult::Stuck;
        report.cause = Some(match run.gave_up {
            true => "The service does not get on even after a restart. It may fail on the same record each time.",
            false => {
                "The service neither recovers nor exits after an error, and only a restart helped. Exit on errors \
                      that the client calls fatal. If it is only slow, raise --timeout."
            }
        });
    } else if run.not_tried.is_none() {
        report.result = TrialResult::Held;
    }
    report
}
