//! The first trial, which has no fault. It also finds out whether the service can be tested at all.

use std::time::Duration;

use highwater_metadata::display::{Count, List};

use super::CheckError;
use super::feed::TRIAL_RECORDS;
use super::journal::{FedRecord, Journal};
use super::runner::Runner;
use super::settle::AUTO_COMMIT_WAIT;

/// How long an output in which no key is found must have been quiet.
const QUIET: Duration = Duration::from_secs(3);

impl Runner<'_> {
    pub(super) async fn play_baseline(&mut self) -> Result<(), CheckError> {
        // A consumer that starts at the end would miss records that were fed before it had looked that up.
        let has_started =
            |runner: &Self, journal: &Journal| runner.is_reading(journal) || !runner.exit_codes.is_empty();
        self.wait_until(self.check.timeout, has_started).await?;
        if let Some(reason) = self.start_problem(&self.journal.lock()) {
            return Err(self.cannot_test(reason));
        }
        let own = self.check.feed.own_records();
        let least = 4 * self.check.partitions as usize;
        // If the trials will need copies of the user's records, the baseline must show that the service takes those.
        let count = if own < TRIAL_RECORDS { own + least } else { least.max(own - TRIAL_RECORDS) };
        self.feed(count).await?;
        let is_decided = |_: &Self, journal: &Journal| has_output(journal) || is_hopeless(journal);
        self.wait_until(self.check.timeout, is_decided).await?;
        if let Some(reason) = self.output_problem(&self.journal.lock()) {
            return Err(self.cannot_test(reason));
        }
        if (1..TRIAL_RECORDS).contains(&own) {
            self.check_copies(own).await?;
        }
        self.settle().await?;
        self.commits_when_idle = self.wait_for_commits(AUTO_COMMIT_WAIT).await?;
        Ok(())
    }

    /// Fails if the service passes on the user's records, and drops all copies of them.
    async fn check_copies(&mut self, own: usize) -> Result<(), CheckError> {
        let has_copy = |journal: &Journal| journal.records[own..].iter().any(FedRecord::is_out);
        let has_dropped = |journal: &Journal| is_all_committed(journal) && journal.active_at.elapsed() > QUIET;
        self.wait_until(self.check.timeout, |_, journal| has_copy(journal) || has_dropped(journal)).await?;
        let journal = self.journal.lock();
        if has_copy(&journal) || !journal.records[..own].iter().all(FedRecord::is_out) {
            return Ok(());
        }
        Err(self.cannot_test(format!(
            "the service passed on the {} of --feed, but no copy of them under a new key, such as {}; \
             give it at least {} records",
            Count(own as i64, "record"),
            journal.records[own].name(),
            2 * TRIAL_RECORDS
        )))
    }

    fn start_problem(&self, journal: &Journal) -> Option<String> {
        let input = &self.check.input;
        let limit = self.timeout_text();
        if self.is_reading(journal) {
            None
        } else if let Some(code) = self.exit_codes.values().next() {
            Some(format!("the service ended with exit code {code} before it had read from {input}"))
        } else if journal.client.connected_at.is_none() {
            Some(format!(
                "the service did not connect within {limit}; it must take the brokers from $BOOTSTRAP_SERVERS, without \
                 TLS or a login, and if it is slow to start, raise --timeout"
            ))
        } else if journal.fetched.is_empty() {
            Some(format!("the service connected, but did not read from {input} within {limit}; is --input right?"))
        } else {
            Some(format!(
                "of the {} of {input}, the service reads only {}; set --partitions to as many as it expects",
                Count(self.check.partitions.into(), "partition"),
                List(&journal.fetched)
            ))
        }
    }

    fn output_problem(&self, journal: &Journal) -> Option<String> {
        let output = &self.check.output;
        let others = &journal.client.other_topics_written;
        if has_output(journal) {
            None
        } else if journal.unmatched > 0 {
            let advice = match &journal.key_seen_at {
                Some(place) => format!("pass --output-key {place}, which is where it is"),
                None => "say with --output-key where it is".to_owned(),
            };
            let records = Count(journal.unmatched as i64, "record");
            Some(format!("the service wrote {records} to {output}, but no key that was fed was found; {advice}"))
        } else if journal.client.writer.is_some() {
            Some(format!(
                "the service wrote to {output}, but nothing was committed there within {}",
                self.timeout_text()
            ))
        } else if !others.is_empty() {
            Some(format!("the service wrote to {}, but not to {output}; is --output right?", List(others)))
        } else {
            let exits = self.exit_codes.values().next_back().map(|code| format!(", and ended with exit code {code}"));
            Some(format!(
                "the service wrote nothing to {output}{}; if it needs records of its own kind, pass --feed",
                exits.unwrap_or_else(|| format!(" within {}", self.timeout_text()))
            ))
        }
    }
}

fn has_output(journal: &Journal) -> bool {
    journal.records.iter().any(FedRecord::is_out)
}

/// Returns whether it is clear that no key will show in the output, so that the timeout need not be waited out.
fn is_hopeless(journal: &Journal) -> bool {
    const HOPELESS_STARTS: u32 = 5;
    let has_moved_on = is_all_committed(journal) && !journal.client.other_topics_written.is_empty();
    let is_done = has_moved_on || journal.unmatched >= journal.records.len();
    let last_change = journal.events.last().map_or(journal.active_at, |event| event.at.max(journal.active_at));
    journal.process > HOPELESS_STARTS || is_done && last_change.elapsed() > QUIET
}

fn is_all_committed(journal: &Journal) -> bool {
    journal.records.iter().all(|record| journal.is_committed_past(record))
}
