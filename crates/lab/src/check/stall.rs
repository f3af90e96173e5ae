//! How long a fault kept the service from any output, and what set that time.

use std::time::{Duration, Instant};

use highwater_metadata::display::Seconds;
use serde::Serialize;

use super::journal::{EventKind, Journal};
use super::trial::{Trial, TrialRun};
use crate::values::millis;

/// A part of a library's name or default client id, and its setting for how long a write may go unanswered.
const WRITE_TIMEOUTS: [(&str, &str); 8] = [
    ("rdkafka", "socket.timeout.ms"),
    ("confluent-kafka", "socket.timeout.ms"),
    ("kafka-python", "request_timeout_ms"),
    ("aiokafka", "request_timeout_ms"),
    ("sarama", "Net.ReadTimeout"),
    ("kgo", "ProduceRequestTimeout"),
    ("kafka-go", "WriteTimeout"),
    ("kafkajs", "requestTimeout"),
];
/// A client that is no later than this after a failover has not waited for a timeout.
const FAILOVER_MARGIN: Duration = Duration::from_millis(700);

#[derive(Clone, Debug, Serialize)]
pub struct Stall {
    pub trial: &'static str,
    pub milliseconds: u64,
    /// Whether the stall was cut short, and would have lasted longer.
    pub at_least: bool,
    /// The setting that set it, if one did.
    pub setting: Option<&'static str>,
    pub explanation: String,
}

/// Finds the longest time after the fault in which a record was waiting and none came out.
pub(super) fn measure(journal: &Journal, run: &TrialRun) -> Option<Stall> {
    let fault_at = run.fault_at?;
    let records = journal.records_since(run.began).iter().filter(|record| record.fed_at <= run.ended);
    let mut arrivals: Vec<_> = records.filter_map(|it| Some((it.copies.first()?.seen_at, it.fed_at))).collect();
    arrivals.sort_unstable();
    let mut previous = fault_at;
    let mut longest = Duration::ZERO;
    for (seen_at, fed_at) in arrivals.into_iter().filter(|&(seen_at, _)| seen_at <= run.ended) {
        // After a kill, the next records are fed only when the service reads again. It has stalled since the kill.
        let since = if run.trial.kills_service() { previous } else { previous.max(fed_at) };
        longest = longest.max(seen_at.saturating_duration_since(since));
        previous = previous.max(seen_at);
    }
    let length = run.stall_cut_at.unwrap_or(longest);
    let (setting, explanation) = explain(journal, run, fault_at, length);
    let at_least = run.stall_cut_at.is_some();
    Some(Stall { trial: run.trial.name(), milliseconds: millis(length), at_least, setting, explanation })
}

fn explain(journal: &Journal, run: &TrialRun, fault_at: Instant, length: Duration) -> (Option<&'static str>, String) {
    if run.stuck.is_some() || run.restarted_idle {
        return (None, "The service was stuck until it was restarted.".to_owned());
    }
    let (heartbeat_setting, session_setting) = match journal.client.has_consumer_protocol {
        true => ("group.consumer.heartbeat.interval.ms", "group.consumer.session.timeout.ms"),
        false => ("heartbeat.interval.ms", "session.timeout.ms"),
    };
    match run.trial {
        Trial::FrozenLeader => return explain_frozen_leader(journal, run.failover, length),
        Trial::Rebalance => {
            return (Some(heartbeat_setting), "A member learns of a rebalance by its next heartbeat.".to_owned());
        }
        _ => {}
    }
    // A stall that was cut short after the start would have gone on, however slow that start was.
    let outlasted_start = run.start_time < length / 2 || (run.had_started && run.stall_cut_at.is_some());
    let was_waiting = run.trial == Trial::KillAfterWrite && outlasted_start;
    let session = journal.client.session_timeout;
    if let Some(timeout) = run.transaction_left_open.filter(|&timeout| was_waiting && Some(timeout) > session) {
        let explanation = format!(
            "The new process has another transactional.id, so readers wait for the old one's transaction to time out \
             after {}.",
            Seconds(millis(timeout))
        );
        return (Some("transaction.timeout.ms"), explanation);
    }
    let events = journal.events_since(fault_at);
    if !events.iter().any(|event| event.at <= run.ended && matches!(event.kind, EventKind::Start)) {
        return (Some("retry.backoff.ms"), "The client pauses before each retry and each new connection.".to_owned());
    }
    match session {
        Some(session) if was_waiting && (run.stall_cut_at.is_some() || length > session / 2) => {
            let session = Seconds(millis(session));
            (Some(session_setting), format!("The group waits for a killed member until its session of {session} ends."))
        }
        _ => (None, "That is the time that the service takes to start again.".to_owned()),
    }
}

fn explain_frozen_leader(
    journal: &Journal,
    failover: Option<Duration>,
    length: Duration,
) -> (Option<&'static str>, String) {
    let Some(failover) = failover.filter(|&failover| length > failover + FAILOVER_MARGIN) else {
        return (None, "That is the time that the cluster takes to replace a frozen leader.".to_owned());
    };
    let writer = journal.client.writer.clone().unwrap_or_default();
    let library = journal.client.libraries.get(&writer);
    let name = library.map_or(&*writer, String::as_str).to_lowercase();
    let setting = WRITE_TIMEOUTS.iter().find(|(part, _)| name.contains(part)).map_or("request.timeout.ms", |it| it.1);
    let explanation = format!(
        "A new leader was there after {}, but {} waits for the old one until its request times out.",
        Seconds(millis(failover)),
        library.map_or("the producer", String::as_str)
    );
    (Some(setting), explanation)
}
