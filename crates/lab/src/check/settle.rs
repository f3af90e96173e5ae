//! Waits until the fate of a trial's records is known.
//!
//! After the fault, one more record goes to each partition. A record is given up only when the service has gone on to
//! such later ones, has fallen quiet, and would not read it again. If none of that happens, the service is stuck.

use std::ops::Range;
use std::time::{Duration, Instant};

use highwater_metadata::display::Count;

use super::journal::{FedRecord, Journal};
use super::runner::Runner;
use crate::Error;

/// This is longer than the 5 s after which clients commit by default, also on a busy machine.
pub(super) const AUTO_COMMIT_WAIT: Duration = Duration::from_secs(8);
/// The output has settled when nothing has been written for this long.
const QUIET: Duration = Duration::from_secs(3);
const MAX_FOLLOW_UPS: usize = 6;

/// The records that were fed after the fault.
struct FollowUp {
    records: Range<usize>,
    process: u32,
    fed_at: Instant,
}

enum Step {
    Wait,
    FollowUp,
    /// A record was passed over but not committed, so a restart may bring it back.
    Restart,
    Done,
}

impl Runner<'_> {
    pub(super) async fn settle(&mut self) -> Result<(), Error> {
        let mut follow_ups = Vec::new();
        let mut has_restarted = false;
        let mut since = Instant::now();
        while !self.run.gave_up {
            let step = self.next_step(&self.journal.lock(), &follow_ups);
            match step {
                Step::Wait => {}
                Step::FollowUp => {
                    let process = self.journal.lock().process;
                    let records = self.feed(self.check.partitions as usize).await?;
                    follow_ups.push(FollowUp { records, process, fed_at: Instant::now() });
                }
                Step::Restart if !has_restarted => {
                    self.kill_service("The service was restarted, to see whether it would go back.", false).await;
                    has_restarted = true;
                    follow_ups.clear();
                }
                Step::Restart | Step::Done => break,
            }
            let idle = self.journal.lock().progress_at.max(since).elapsed();
            if idle > self.check.timeout && self.stall_cause.is_none() {
                self.handle_stuck().await;
                follow_ups.clear();
                since = Instant::now();
            }
            self.tick().await?;
        }
        Ok(())
    }

    /// Gives the service some time to commit what it has read. Returns whether it did.
    pub(super) async fn wait_for_commits(&mut self, limit: Duration) -> Result<bool, Error> {
        self.wait_until(limit, |runner, journal| {
            journal.records_since(runner.run.began).iter().all(|record| journal.is_committed_past(record))
        })
        .await
    }

    fn next_step(&self, journal: &Journal, follow_ups: &[FollowUp]) -> Step {
        let can_follow_up = self.is_reading(journal) && follow_ups.len() < MAX_FOLLOW_UPS;
        let Some(last) = follow_ups.last() else { return if can_follow_up { Step::FollowUp } else { Step::Wait } };
        let missing: Vec<_> = journal.records_since(self.run.began).iter().filter(|it| !it.is_out()).collect();
        if missing.is_empty() {
            return Step::Done;
        }
        let quiet = journal.active_at.max(last.fed_at).max(journal.fetched_since).elapsed();
        if quiet < QUIET {
            return Step::Wait;
        }
        let later = &journal.records[last.records.clone()];
        let is_passed = |record: &FedRecord| record.is_out() || journal.is_committed_past(record);
        match (later.iter().all(is_passed), later.iter().any(FedRecord::is_out)) {
            (true, true) if missing.into_iter().all(is_passed) => Step::Done,
            (true, true) if quiet >= AUTO_COMMIT_WAIT => Step::Restart,
            (true, false) if can_follow_up && self.stall_cause.is_none() => Step::FollowUp,
            // A process that starts at the end of the input never sees what was fed before.
            (false, _) if can_follow_up && last.process != journal.process => Step::FollowUp,
            _ => Step::Wait,
        }
    }

    /// Restarts a stuck service once, so that its records can still be judged.
    async fn handle_stuck(&mut self) {
        if self.run.stuck.is_some() {
            self.run.gave_up = true;
            return;
        }
        let waiting = self.journal.lock().records_since(self.run.began).iter().filter(|it| !it.is_out()).count();
        let waiting = Count(waiting as i64, "record");
        self.run.stuck = Some(format!("nothing came out for {}, with {waiting} waiting", self.timeout_text()));
        self.run.service_output = self.log.tail();
        self.kill_service("The service made no progress, and was restarted.", false).await;
    }
}
