//! Compares the observations with the logs, and words the findings.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::Range;
use std::time::{Duration, Instant};

use highwater_client::TopicPartition;
use highwater_metadata::display::{Count, Excerpt, List};
use kafka_protocol::messages::ApiKey;

use super::cause::{self, AppliedFault};
use super::log::LogState;
use super::observations::{Answer, Client, Observations};
use super::report::{FindingKind, TrafficFinding, TrafficVerdict};
use super::retries::{self, Chain, Send, fingerprint};
use super::writes::{Place, Write, Writes};
use super::{advice, patience, reorder};
use crate::client_relay::error_name;

const MAX_FINDINGS: usize = 100;
const MAX_GAPS: usize = 100;
const MAX_RUNS: usize = 100;
/// How many runs of offsets a message names.
const NAMED_RUNS: usize = 5;
/// A consumer that is still connected is given this long to fetch what its commit has passed.
const FETCH_DELAY: Duration = Duration::from_secs(2);

pub(crate) struct Evidence<'a> {
    pub observations: &'a Observations,
    /// The logs that the observations want. They were read after the observations were taken.
    pub logs: &'a BTreeMap<TopicPartition, LogState>,
    /// Oldest first.
    pub faults: &'a [AppliedFault],
    /// When the verdict was asked for.
    pub asked_at: Instant,
    /// When the observations were taken.
    pub now: Instant,
}

pub(crate) struct Judgement {
    pub verdict: TrafficVerdict,
    /// The earliest time at which something that is open now can be decided.
    pub decidable_at: Option<Instant>,
}

struct Judge<'a> {
    evidence: &'a Evidence<'a>,
    writes: &'a Writes<'a>,
    findings: BTreeMap<Subject, Records>,
    /// How many records of each client and partition may yet be sent again.
    undecided: BTreeMap<(&'a str, &'a TopicPartition), i64>,
    gaps: Vec<String>,
    decidable_at: Option<Instant>,
}

/// What the records of one finding have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Subject {
    kind: FindingKind,
    partition: TopicPartition,
    client: Client,
    cause: String,
    advice: String,
    /// The part of the message that says how it came about.
    circumstance: String,
}

#[derive(Default)]
struct Records {
    count: i64,
    offsets: Vec<Range<i64>>,
    /// The first copies of duplicates, or the records that overtook.
    related: Vec<Range<i64>>,
    first_key: Option<String>,
}

pub(crate) fn judge(evidence: &Evidence<'_>) -> Judgement {
    let writes = &Writes::new(evidence.observations, evidence.logs);
    let chains = retries::chains(writes);
    let mut judge = Judge {
        evidence,
        writes,
        findings: BTreeMap::new(),
        undecided: BTreeMap::new(),
        gaps: Vec::new(),
        decidable_at: None,
    };
    judge.find_lost(&chains);
    judge.find_duplicated(&chains);
    judge.find_reordered(&chains);
    judge.find_refused(&chains);
    judge.find_skipped();
    judge.find_gaps();
    judge.finish()
}

impl<'a> Judge<'a> {
    fn find_lost(&mut self, chains: &[Chain]) {
        let writes = self.writes;
        let surviving = chains.iter().filter(|chain| !is_absent(writes, chain));
        let surviving: HashSet<_> = surviving.flat_map(|chain| &chain.sends).collect();
        for (index, write) in writes.all.iter().enumerate() {
            let is_lost = write.answer == Answer::Acknowledged && write.place == Place::Absent && write.is_final;
            let Some(offset) = write.offset.filter(|_| is_lost) else { continue };
            let lost =
                (0..write.count()).filter(|&at| !surviving.contains(&Send { write: index, record: at as usize }));
            let acks = if write.acks == -1 { "all" } else { "1" };
            let circumstance = format!("broker {} acknowledged with acks={acks}", write.request.broker);
            let cause = cause::of_loss(&write.request, self.evidence.faults);
            let records = self.records(FindingKind::Lost, write, cause, advice::for_lost(write), circumstance);
            lost.for_each(|at| records.add(offset + at..offset + at + 1));
        }
    }

    fn find_duplicated(&mut self, chains: &[Chain]) {
        let writes = self.writes;
        for chain in chains.iter().filter(|chain| chain.is_certain) {
            let mut copies: Vec<(Send, i64)> = Vec::new();
            for &send in &chain.sends {
                let write = &writes.all[send.write];
                let Place::Stored { offset, is_visible: true } = write.place else { continue };
                let offset = offset + send.record as i64;
                // The broker answers an idempotent retry with the offset of the first copy.
                if !copies
                    .iter()
                    .any(|(other, at)| *at == offset && writes.all[other.write].partition == write.partition)
                {
                    copies.push((send, offset));
                }
            }
            let Some((&(first, first_offset), repeats)) = copies.split_first() else { continue };
            let failed = &writes.all[first.write];
            for &(send, offset) in repeats {
                let write = &writes.all[send.write];
                let is_resend = fingerprint(writes, first) != fingerprint(writes, send);
                let advice = advice::for_duplicated(write, is_resend);
                let cause = self.cause(failed);
                let records = self.records(FindingKind::Duplicated, write, cause, advice, retry(failed, is_resend));
                records.add(offset..offset + 1);
                if failed.partition == write.partition {
                    extend(&mut records.related, first_offset..first_offset + 1);
                }
            }
        }
    }

    fn find_reordered(&mut self, chains: &[Chain]) {
        let writes = self.writes;
        for reorder::Overtaken { chain, offset, overtaker } in reorder::overtaken(writes, chains) {
            let failed = &writes.all[chain.sends[0].write];
            let is_resend = fingerprint(writes, chain.sends[0]) != fingerprint(writes, chain.last());
            let advice = advice::for_reordered(failed, is_resend);
            let cause = self.cause(failed);
            let records = self.records(FindingKind::Reordered, failed, cause, advice, retry(failed, is_resend));
            records.add(offset..offset + 1);
            extend(&mut records.related, overtaker..overtaker + 1);
        }
    }

    fn find_refused(&mut self, chains: &[Chain]) {
        let writes = self.writes;
        let Evidence { observations, logs, faults, now, .. } = *self.evidence;
        let mut given_up_at = HashMap::new();
        for chain in chains.iter().filter(|chain| !chain.has_substitute && is_absent(writes, chain)) {
            let last = chain.last();
            let write = &writes.all[last.write];
            if write.answer == Answer::Acknowledged || !write.is_final {
                continue;
            }
            let (client, partition) = (&*write.attempt.request.client.id, &write.attempt.partition);
            let at = *given_up_at
                .entry(last.write)
                .or_insert_with(|| patience::given_up_at(chain, writes, observations, logs.get(partition), faults));
            if at.is_none_or(|at| at > now) {
                *self.undecided.entry((client, partition)).or_default() += 1;
                self.wait_until(at.unwrap_or(now));
                continue;
            }
            let circumstance = match write.answer {
                Answer::NotExpected => "was sent with acks=0".to_owned(),
                _ => failure(write),
            };
            let cause = self.cause(write);
            let records = self.records(FindingKind::Refused, write, cause, advice::for_refused(write), circumstance);
            if records.count == 0 && last.record == 0 {
                records.first_key = write.first_key.as_deref().map(str::to_owned);
            }
            records.count += 1;
        }
    }

    fn find_skipped(&mut self) {
        let Evidence { observations, logs, asked_at, now, .. } = *self.evidence;
        let consumers = &observations.consumers;
        for (partition, skip) in consumers.skips() {
            let Some(LogState::Read(log)) = logs.get(partition) else { continue };
            let never_fetched = consumers.never_fetched(partition, skip);
            let skipped = Vec::from_iter(never_fetched.into_iter().flat_map(|range| log.visible_offsets(range)));
            if skipped.is_empty() {
                continue;
            }
            let group = Excerpt(&skip.group);
            let is_fetching =
                consumers.connections(partition, skip).any(|it| observations.open_connections.contains_key(&it));
            let decidable_at = skip.request.ended.max(asked_at) + FETCH_DELAY;
            if is_fetching && now < decidable_at {
                self.gaps
                    .push(format!("Group {group} may be about to fetch records of {partition} that it has passed."));
                self.wait_until(decidable_at);
                continue;
            }
            let subject = Subject {
                kind: FindingKind::Skipped,
                partition: partition.clone(),
                client: skip.request.client.clone(),
                cause: cause::NO_FAULT.to_owned(),
                advice: advice::for_skipped(skip.request.client.library, skip.is_reset),
                circumstance: match skip.is_reset {
                    true => format!("Group {group} found its position out of range, jumped ahead and"),
                    false => format!("Group {group}"),
                },
            };
            let records = self.findings.entry(subject).or_default();
            skipped.into_iter().for_each(|offsets| records.add(offsets));
        }
    }

    fn find_gaps(&mut self) {
        let Evidence { observations, logs, asked_at, now, .. } = *self.evidence;
        let records = |count| Count(count, "record");
        let writing = observations.open_connections.values().filter(|connection| {
            connection.unanswered.iter().any(|&(api, arrived_at)| api == ApiKey::Produce && arrived_at <= asked_at)
        });
        for client in BTreeSet::from_iter(writing.map(|connection| &connection.client.id)) {
            self.gaps.push(format!("A write of client {} is still under way.", Excerpt(client)));
            self.wait_until(now);
        }
        for (partition, log) in logs {
            match log {
                LogState::Unreadable(reason) => self.gaps.push(format!("{partition} cannot be read. {reason}")),
                LogState::Read(log) if log.read_end < log.end => {
                    self.gaps.push(format!("{partition} is not committed from offset {} on.", log.read_end));
                }
                _ => {}
            }
        }
        for (&(client, partition), &count) in &self.undecided {
            self.gaps.push(format!(
                "Client {} may still be retrying {} for {partition}. Close it, or ask again later.",
                Excerpt(client),
                records(count)
            ));
        }
        let mut removed = self.writes.deleted.clone();
        for write in self.writes.all.iter().filter(|write| write.place == Place::Unknown && !write.answer.is_failure())
        {
            if logs.get(&write.partition).is_some_and(is_readable) {
                *removed.entry(write.partition.topic()).or_default() += write.count();
            }
        }
        for (topic, count) in removed {
            let (count, topic) = (records(count), Excerpt(topic));
            self.gaps.push(format!("Retention, compaction or a deletion has removed up to {count} of {topic}."));
        }
        if observations.forgotten_records > 0 {
            let count = records(observations.forgotten_records as i64);
            self.gaps.push(format!("The oldest writes, with {count}, were forgotten to keep the memory bounded."));
        }
        if observations.undecoded > 0 {
            self.gaps.push(format!("{} could not be decoded.", Count(observations.undecoded as i64, "request")));
        }
        if observations.consumers.is_incomplete {
            self.gaps.push("No commit was judged, because not every fetch could be recorded.".to_owned());
        }
        if observations.consumers.forgotten_skips > 0 {
            let count = Count(observations.consumers.forgotten_skips as i64, "further commit");
            self.gaps
                .push(format!("{count} passed offsets that had not been fetched, and there was no room to follow up."));
        }
    }

    fn finish(self) -> Judgement {
        let Self { evidence, findings, mut gaps, decidable_at, .. } = self;
        let observations = evidence.observations;
        let mut findings = Vec::from_iter(findings.into_iter().filter(|(_, records)| records.count > 0));
        if gaps.len() > MAX_GAPS {
            let more = gaps.split_off(MAX_GAPS).len();
            gaps.push(format!("The list leaves out {}.", Count(more as i64, "further gap")));
        }
        if findings.len() > MAX_FINDINGS {
            let more = findings.split_off(MAX_FINDINGS).len();
            gaps.push(format!("The list leaves out {}.", Count(more as i64, "further finding")));
        }
        let remembered: i64 = observations.attempts().map(|attempt| attempt.count()).sum();
        let records = observations.forgotten_records + remembered as u64;
        let commits = observations.consumers.commits;
        if records == 0 && commits == 0 {
            gaps.push("No client has sent a record or committed an offset since the cluster started.".to_owned());
        }
        let clean = findings.is_empty() && evidence.logs.values().all(is_readable);
        let findings = findings.into_iter().map(|(subject, records)| finding(subject, records)).collect();
        Judgement { verdict: TrafficVerdict { clean, findings, gaps, records, commits }, decidable_at }
    }

    fn records(
        &mut self,
        kind: FindingKind,
        write: &Write<'_>,
        cause: String,
        advice: String,
        circumstance: String,
    ) -> &mut Records {
        let (partition, client) = (write.partition.clone(), write.request.client.clone());
        self.findings.entry(Subject { kind, partition, client, cause, advice, circumstance }).or_default()
    }

    fn cause(&self, write: &Write<'_>) -> String {
        match write.failure {
            Some(request) => cause::of_failure(request, self.evidence.faults),
            None if write.request.fault.is_some() => cause::of_failure(&write.request, self.evidence.faults),
            None => cause::of_loss(&write.request, self.evidence.faults),
        }
    }

    fn wait_until(&mut self, at: Instant) {
        self.decidable_at = Some(self.decidable_at.map_or(at, |earlier| earlier.min(at)));
    }
}

impl Records {
    fn add(&mut self, offsets: Range<i64>) {
        self.count += offsets.end - offsets.start;
        extend(&mut self.offsets, offsets);
    }
}

fn is_absent(writes: &Writes<'_>, chain: &Chain) -> bool {
    chain.sends.iter().all(|send| writes.all[send.write].place == Place::Absent)
}

fn is_readable(log: &LogState) -> bool {
    match log {
        LogState::Read(log) => log.read_end >= log.end,
        LogState::Missing => true,
        LogState::Unreadable(_) => false,
    }
}

/// Says what the client learned of a write, as the rest of a sentence about it.
fn failure(write: &Write<'_>) -> String {
    match write.answer.error() {
        Some(error) => format!("failed with {}", error_name(error)),
        None if write.answer == Answer::Missing => "got no answer".to_owned(),
        None => "was in a transaction whose commit was never confirmed".to_owned(),
    }
}

fn retry(failed: &Write<'_>, is_resend: bool) -> String {
    let sender = if is_resend { "application" } else { "client" };
    format!("The first write {}, and the {sender} sent it again.", failure(failed))
}

fn finding(subject: Subject, records: Records) -> TrafficFinding {
    let Subject { kind, partition, client, cause, advice, circumstance } = subject;
    let (mut offsets, related) = (runs(records.offsets), runs(records.related));
    let (count, at, others) = (Count(records.count, "record"), name_runs(&offsets), name_runs(&related));
    let message = match kind {
        FindingKind::Lost => format!("The log lacks {count} that {circumstance}, at {at}."),
        FindingKind::Duplicated if related.is_empty() => {
            format!("A retry repeated {count} of another partition, at {at}. {circumstance}")
        }
        FindingKind::Duplicated => format!("A retry repeated {count} of {others} at {at}. {circumstance}"),
        FindingKind::Reordered => {
            format!("A retry stored {count} at {at}, behind {others}, which was sent later. {circumstance}")
        }
        FindingKind::Refused => {
            let key = records.first_key.map(|key| format!(" The first key is \"{key}\".")).unwrap_or_default();
            format!("The log lacks {count} whose write {circumstance}, and that the client never sent again.{key}")
        }
        FindingKind::Skipped => format!("{circumstance} committed past {count} that it never fetched, at {at}."),
    };
    offsets.truncate(MAX_RUNS);
    TrafficFinding {
        kind,
        client: Excerpt(&client.id).to_string(),
        library: client.library.name().map(str::to_owned),
        topic: Excerpt(partition.topic()).to_string(),
        partition: partition.partition(),
        records: records.count as u64,
        offsets,
        cause,
        advice,
        message,
    }
}

/// Appends a range, as a part of the last one if it begins within that or at its end.
fn extend(ranges: &mut Vec<Range<i64>>, range: Range<i64>) {
    match ranges.last_mut() {
        Some(last) if (last.start..=last.end).contains(&range.start) => last.end = last.end.max(range.end),
        _ => ranges.push(range),
    }
}

/// Returns the first and last offset of each run, in order.
fn runs(mut ranges: Vec<Range<i64>>) -> Vec<(i64, i64)> {
    ranges.sort_by_key(|range| range.start);
    let mut joined = Vec::new();
    ranges.into_iter().for_each(|range| extend(&mut joined, range));
    joined.into_iter().map(|range| (range.start, range.end - 1)).collect()
}

fn name_runs(runs: &[(i64, i64)]) -> String {
    let name =
        |&(first, last): &(i64, i64)| if first == last { first.to_string() } else { format!("{first} to {last}") };
    let noun = if matches!(runs, [(first, last)] if first == last) { "offset" } else { "offsets" };
    let more = if runs.len() > NAMED_RUNS { " and more" } else { "" };
    format!("{noun} {}{more}", List(runs.iter().take(NAMED_RUNS).map(name)))
}
