//! Judges a history of transactions. This module does no I/O.

use std::collections::BTreeSet;
use std::fmt;

use highwater_metadata::display::Count;

use super::history::{FinalRead, History, Transaction, TransactionOutcome};
use crate::checker::verdict::{
    Divergence, Finding, NAMED_RUNS, Outcome, Verdict, Write, list_divergences, list_findings,
};

/// A run with fewer commits than this proves too little, however short it was.
const FEWEST_COMMITS: u64 = 10;
/// At least one in this many of the planned transactions must commit.
const PLANNED_FOR_EACH_COMMIT: u64 = 50;

/// What became of a [`TransactionChecker`](crate::TransactionChecker)'s transactions. It displays as a short report.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TransactionVerdict {
    /// How many of the writers' commits the cluster acknowledged.
    pub committed: u64,
    /// How many transactions certainly did not commit. This includes the abandoned and the fenced.
    pub aborted: u64,
    /// How many commits got no answer that tells. Each may have gone either way, but wholly.
    pub unknown: u64,
    /// How many transactions were left open, for their timeout to abort.
    pub abandoned: u64,
    /// How many were open when a successor took over their transactional id.
    pub fenced: u64,
    /// How many records of aborted transactions the cluster had acknowledged, and so had to keep from readers.
    pub aborted_records: u64,
    /// The fewest commits with which a run of this length and rate can be clean.
    pub required_commits: u64,
    /// Part of an aborted transaction, and given to a reader.
    pub aborted_reads: Vec<Finding>,
    /// Part of a committed transaction, and not readable at the end.
    pub lost: Vec<Finding>,
    /// Transactions of which only a part is readable at the end.
    pub torn: Vec<TornTransaction>,
    /// Partitions whose last stable offset stays below the high watermark.
    pub stuck: Vec<StuckPartition>,
    /// The numbers of the transactions whose commit was acknowledged after a successor had taken over.
    pub not_fenced: Vec<u64>,
    /// The second and later copies of a write, in the writers' topic.
    pub duplicated: Vec<Finding>,
    /// Committed, and stored after a later write or at another offset than the acknowledgement said.
    pub reordered: Vec<Finding>,
    /// Readable, although no transaction sent it to that partition.
    pub unexpected: Vec<Finding>,
    /// How many records the live reader got as they were committed.
    pub read: u64,
    /// Given to the live reader, and not what is readable at that offset at the end.
    pub read_wrong: Vec<Finding>,
    /// Readable at the end, and passed over by the live reader.
    pub read_missing: Vec<Finding>,
    /// Given to the live reader more than once.
    pub read_repeated: Vec<Finding>,
    /// Given to the live reader after a later record.
    pub read_reordered: Vec<Finding>,
    /// How many records are readable in the copier's topic.
    pub copied: u64,
    /// The second and later copies of a record, at their offsets in the copier's topic.
    pub copied_twice: Vec<Finding>,
    /// Readable in the writers' topic, and not in the copier's.
    pub not_copied: Vec<Finding>,
    /// Readable in the copier's topic, and not in that partition of the writers'.
    pub copied_wrong: Vec<Finding>,
    /// In-sync replicas of the writers' topic whose files differ from the leader's below the high watermark.
    pub diverged: Vec<Divergence>,
    /// The same for the copier's topic.
    pub copy_diverged: Vec<Divergence>,
}

/// A transaction that is neither wholly readable nor wholly absent.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TornTransaction {
    /// The number of the transaction, from 0.
    pub transaction: u64,
    /// How many of its records are readable.
    pub readable: usize,
    /// Its records that are not.
    pub missing: Vec<Finding>,
}

/// A partition in which a transaction stays open, and holds back every `read_committed` reader.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StuckPartition {
    /// The topic's name.
    pub topic: String,
    /// The partition's index.
    pub partition: i32,
    /// Where the last stable offset stays.
    pub stable_offset: i64,
    /// The high watermark that it should have reached.
    pub high_watermark: i64,
}

impl TransactionVerdict {
    /// Returns whether the run made enough progress, and nothing at all was found.
    pub fn is_clean(&self) -> bool {
        self.lack_of_progress().is_none() && self.counts().all(|(_, count)| count == 0)
    }

    pub(super) fn judge(history: &History) -> Self {
        let mut verdict = Self {
            required_commits: FEWEST_COMMITS.max(history.planned / PLANNED_FOR_EACH_COMMIT),
            stuck: stuck_partitions(&history.source).chain(stuck_partitions(&history.copy)).collect(),
            diverged: history.source.diverged.clone(),
            copy_diverged: history.copy.diverged.clone(),
            ..Self::default()
        };
        let readable = BTreeSet::from_iter(history.source.records.iter().map(|record| record.write));
        for (number, transaction) in (0..).zip(&history.transactions) {
            verdict.count(number, transaction, &history.writes);
            verdict.torn.extend(torn(number, transaction, history, &readable));
        }
        let committed = verdict.judge_records(history);
        verdict.judge_copies(&committed, &history.copy);
        verdict
    }

    /// Returns each kind of finding, and how many there are of it.
    pub(super) fn counts(&self) -> impl Iterator<Item = (&'static str, usize)> {
        let lists = self.transaction_findings().into_iter().chain(self.log_findings());
        let lists = lists.chain(self.read_findings()).chain(self.copy_findings());
        lists.map(|(name, found)| (name, found.len())).chain([
            ("torn", self.torn.len()),
            ("stuck", self.stuck.len()),
            ("not fenced", self.not_fenced.len()),
            ("diverged", self.diverged.len()),
            ("copy differs", self.copy_diverged.len()),
        ])
    }

    fn count(&mut self, number: u64, transaction: &Transaction, writes: &[Write]) {
        match transaction.outcome {
            TransactionOutcome::Committed => self.committed += 1,
            TransactionOutcome::Unknown => self.unknown += 1,
            TransactionOutcome::Aborted => {}
            TransactionOutcome::Abandoned => self.abandoned += 1,
            TransactionOutcome::Fenced => self.fenced += 1,
            TransactionOutcome::NotFenced => self.not_fenced.push(number),
        }
        if transaction.outcome.is_aborted() {
            let is_stored = |write: &&u64| matches!(writes[**write as usize].outcome, Outcome::Acknowledged(_));
            self.aborted += 1;
            self.aborted_records += transaction.writes.iter().filter(is_stored).count() as u64;
        }
    }

    /// Finds the aborted reads, and judges the rest as plain writes that have the outcome of their transaction. Returns
    /// the records of the final read that are not aborted.
    fn judge_records(&mut self, history: &History) -> Vec<Finding> {
        let writes = decided_writes(history);
        let is_aborted = |record: &mut Finding| {
            let write = writes.get(record.write as usize);
            write.is_some_and(|write| write.partition == record.partition && write.outcome == Outcome::Failed)
        };
        let mut committed = history.source.records.clone();
        let mut reads = history.reads.clone();
        for reading in reads.live.values_mut().chain(&mut reads.differing).chain([&mut committed]) {
            self.aborted_reads.extend(reading.extract_if(.., is_aborted));
        }
        self.aborted_reads.sort_by_key(|record| (record.partition, record.offset));
        self.aborted_reads.dedup();

        let mut plain = Verdict::judge(&writes, &committed, Vec::new());
        plain.judge_reads(&reads, &committed);
        self.lost = plain.lost;
        self.duplicated = plain.duplicated;
        self.reordered = plain.reordered;
        self.unexpected = plain.unexpected;
        self.read = plain.read.unwrap_or_default();
        self.read_wrong = plain.read_wrong;
        self.read_missing = plain.read_missing;
        self.read_repeated = plain.read_repeated;
        self.read_reordered = plain.read_reordered;
        committed
    }

    fn judge_copies(&mut self, originals: &[Finding], copy: &FinalRead) {
        let key = |record: &Finding| (record.partition, record.write);
        let expected = BTreeSet::from_iter(originals.iter().map(key));
        let mut seen = BTreeSet::new();
        for record in &copy.records {
            if !expected.contains(&key(record)) {
                self.copied_wrong.push(*record);
            } else if !seen.insert(key(record)) {
                self.copied_twice.push(*record);
            }
        }
        let is_missing = |record: &&Finding| !seen.contains(&key(record)) && !copy.may_hide(record.partition, None);
        self.not_copied = originals.iter().filter(is_missing).copied().collect();
        self.copied = copy.records.len() as u64;
    }

    /// Says why the run proves too little, if it does.
    fn lack_of_progress(&self) -> Option<String> {
        if self.committed < self.required_commits.max(FEWEST_COMMITS) {
            Some(format!("too few transactions committed; this run needs {}", self.required_commits))
        } else if self.aborted_records == 0 {
            Some("no aborted record was stored, so none could be read".to_owned())
        } else {
            None
        }
    }

    fn transaction_findings(&self) -> [(&'static str, &[Finding]); 2] {
        [("aborted read", &self.aborted_reads), ("lost", &self.lost)]
    }

    fn log_findings(&self) -> [(&'static str, &[Finding]); 3] {
        [("duplicated", &self.duplicated), ("reordered", &self.reordered), ("unexpected", &self.unexpected)]
    }

    fn read_findings(&self) -> [(&'static str, &[Finding]); 4] {
        [
            ("read wrong", &self.read_wrong),
            ("not read", &self.read_missing),
            ("read twice", &self.read_repeated),
            ("read late", &self.read_reordered),
        ]
    }

    fn copy_findings(&self) -> [(&'static str, &[Finding]); 3] {
        [("copied twice", &self.copied_twice), ("not copied", &self.not_copied), ("copied wrong", &self.copied_wrong)]
    }
}

impl fmt::Display for TransactionVerdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { committed, aborted, unknown, abandoned, fenced, .. } = self;
        writeln!(f, "transactions {committed} committed, {aborted} aborted, {unknown} unknown")?;
        let stored = Count(self.aborted_records as i64, "record");
        writeln!(f, "aborts       {abandoned} left to time out, {fenced} fenced; {stored} stored in all")?;
        self.transaction_findings().into_iter().try_for_each(|(name, found)| list_findings(f, name, found))?;
        list(f, "torn", &self.torn)?;
        list(f, "stuck", &self.stuck)?;
        list(f, "not fenced", &Vec::from_iter(self.not_fenced.iter().map(|number| format!("transaction {number}"))))?;
        self.log_findings().into_iter().try_for_each(|(name, found)| list_findings(f, name, found))?;
        list_divergences(f, "diverged", &self.diverged)?;
        writeln!(f, "read live    {}", Count(self.read as i64, "record"))?;
        self.read_findings().into_iter().try_for_each(|(name, found)| list_findings(f, name, found))?;
        writeln!(f, "copied       {}", Count(self.copied as i64, "record"))?;
        self.copy_findings().into_iter().try_for_each(|(name, found)| list_findings(f, name, found))?;
        list_divergences(f, "copy differs", &self.copy_diverged)?;
        write!(f, "verdict      {}", if self.is_clean() { "clean" } else { "NOT CLEAN" })?;
        self.lack_of_progress().map_or(Ok(()), |reason| write!(f, ": {reason}"))
    }
}

impl fmt::Display for TornTransaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let total = self.readable + self.missing.len();
        write!(f, "transaction {}: {} of {total} records readable", self.transaction, self.readable)?;
        let Some(Finding { write, partition, .. }) = self.missing.first() else { return Ok(()) };
        write!(f, "; the first that is missing is write {write}, in partition {partition}")
    }
}

impl fmt::Display for StuckPartition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { topic, partition, stable_offset, high_watermark } = self;
        write!(f, "{topic}/{partition}: the stable offset stays at {stable_offset}")?;
        write!(f, ", below the high watermark of {high_watermark}")
    }
}

/// Returns the writes, each with the outcome that its transaction gives it.
fn decided_writes(history: &History) -> Vec<Write> {
    let mut writes = history.writes.clone();
    for transaction in &history.transactions {
        for &number in &transaction.writes {
            let write = &mut writes[number as usize];
            let offset = acknowledged_offset(write);
            write.outcome = match transaction.outcome {
                outcome if outcome.is_aborted() => Outcome::Failed,
                TransactionOutcome::Committed if !history.source.may_hide(write.partition, offset) => {
                    Outcome::Acknowledged(offset)
                }
                _ => Outcome::Unknown,
            };
        }
    }
    writes
}

/// An aborted transaction is never called torn, because each of its records that is readable is an aborted read.
fn torn(
    number: u64,
    transaction: &Transaction,
    history: &History,
    readable: &BTreeSet<u64>,
) -> Option<TornTransaction> {
    let (present, absent): (Vec<u64>, Vec<u64>) = transaction.writes.iter().partition(|write| readable.contains(write));
    let locate = |number: u64| {
        let write = &history.writes[number as usize];
        Finding { write: number, partition: write.partition, offset: acknowledged_offset(write) }
    };
    let missing = absent.into_iter().map(locate).filter(|it| !history.source.may_hide(it.partition, it.offset));
    let missing = Vec::from_iter(missing);
    let is_torn = !transaction.outcome.is_aborted() && !present.is_empty() && !missing.is_empty();
    is_torn.then_some(TornTransaction { transaction: number, readable: present.len(), missing })
}

fn stuck_partitions(read: &FinalRead) -> impl Iterator<Item = StuckPartition> {
    (0..).zip(&read.ends).filter(|(_, end)| end.is_stuck()).map(|(partition, end)| StuckPartition {
        topic: read.topic.clone(),
        partition,
        stable_offset: end.stable_offset,
        high_watermark: end.high_watermark,
    })
}

fn acknowledged_offset(write: &Write) -> Option<i64> {
    match write.outcome {
        Outcome::Acknowledged(offset) => offset,
        Outcome::Failed | Outcome::Unknown => None,
    }
}

fn list(f: &mut fmt::Formatter<'_>, name: &str, found: &[impl fmt::Display]) -> fmt::Result {
    writeln!(f, "{name:<13}{}", found.len())?;
    found.iter().take(NAMED_RUNS).try_for_each(|item| writeln!(f, "  {item}"))?;
    match found.len().saturating_sub(NAMED_RUNS) {
        0 => Ok(()),
        more => writeln!(f, "  and {more} more"),
    }
}
