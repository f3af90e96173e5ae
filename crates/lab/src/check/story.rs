//! Tells what happened to one record, from the service's own requests.

use kafka_protocol::ResponseError;

use super::Check;
use super::journal::{Event, EventKind, Journal, Reply, Write};
use super::trial::TrialRun;
use crate::client_relay::error_name;

/// A longer story loses its middle.
const MAX_LINES: usize = 16;

/// Returns the events that bear on a record, up to the end of a trial.
pub(super) fn events_of<'a>(journal: &'a Journal, index: usize, run: &TrialRun) -> Vec<&'a Event> {
    let record = &journal.records[index];
    let mut is_committed = false;
    let mut is_in_transaction = false;
    let mut has_started = false;
    let mut bears_on_it = |event: &Event| match &event.kind {
        EventKind::Note(_) => event.at >= run.began,
        EventKind::Start => {
            has_started |= event.at >= run.began;
            event.at >= run.began
        }
        EventKind::Resume { partition, offset } => {
            has_started && !record.is_out() && *partition == record.partition && *offset > record.offset
        }
        EventKind::Read { partition, offsets } => *partition == record.partition && offsets.contains(&record.offset),
        EventKind::Write(write) => {
            is_in_transaction |= write.is_transactional && write.records.contains(&index);
            write.records.contains(&index)
        }
        EventKind::Commit { offsets, in_transaction, reply } => {
            let covers = !is_committed && record.is_before(offsets);
            is_committed |= covers && *reply == Reply::Success && (!in_transaction || !record.is_out());
            is_in_transaction |= covers && *in_transaction;
            covers || record.is_out() && offsets.get(&record.partition) == Some(&record.offset)
        }
        EventKind::EndTransaction { reply, .. } => {
            let was_open = is_in_transaction;
            is_in_transaction &= *reply != Reply::Success;
            was_open
        }
    };
    let last_copy = record.copies.iter().map(|copy| copy.seen_at).max();
    let end = last_copy.filter(|&at| at < run.ended).unwrap_or(run.ended);
    let events = journal.events_since(record.fed_at).iter().take_while(|event| event.at <= end);
    events.filter(|event| bears_on_it(event)).collect()
}

pub(super) fn tell(check: &Check, journal: &Journal, index: usize, events: &[&Event]) -> Vec<String> {
    let record = &journal.records[index];
    let key = record.name();
    let input = format!("{}/{}", check.input, record.partition);
    let mut has_read = false;
    let mut lines = Vec::new();
    for event in events {
        lines.push(match &event.kind {
            EventKind::Start => "A new process of the service started.".to_owned(),
            EventKind::Note(sentence) => sentence.clone(),
            EventKind::Resume { offset, .. } => format!("It went on from offset {offset} of {input}, past {key}."),
            EventKind::Read { .. } if std::mem::replace(&mut has_read, true) => format!("It read {key} again."),
            EventKind::Read { .. } => format!("The service read {key} at offset {} of {input}.", record.offset),
            EventKind::Write(write) => {
                format!("It sent {key} to {}{}{}.", check.output, manner(write), outcome(write.reply))
            }
            EventKind::Commit { offsets, in_transaction, reply } => {
                let offset = offsets[&record.partition];
                let verb = if *in_transaction { "added to its transaction" } else { "committed" };
                let place = if offset > record.offset { "past" } else { "not past" };
                format!("It {verb} offset {offset}, which is {place} {key}{}.", outcome(*reply))
            }
            EventKind::EndTransaction { commit, reply } => {
                format!("It {} its transaction{}.", if *commit { "committed" } else { "aborted" }, outcome(*reply))
            }
        });
    }
    let mut lines: Vec<_> = lines.chunk_by(PartialEq::eq).map(once_with_count).collect();
    if lines.len() >= MAX_LINES {
        lines.splice(MAX_LINES / 2..lines.len() + 2 - MAX_LINES / 2, ["...".to_owned()]);
    }
    let place =
        |at: usize| format!("offset {} of {}/{}", record.copies[at].offset, check.output, record.copies[at].partition);
    lines.push(match record.copies.len() {
        0 => format!("{key} is not in {}.", check.output),
        1 => format!("{key} is at {}.", place(0)),
        2 => format!("{key} is at {}, and again at {}.", place(0), place(1)),
        copies => format!("{key} is in {} {copies} times, first at {}.", check.output, place(0)),
    });
    lines
}

fn manner(write: &Write) -> String {
    match write.acks {
        _ if write.is_transactional => " in a transaction".to_owned(),
        -1 => String::new(),
        1 if write.reply == Reply::Success => " with acks=1, and the leader alone acknowledged it".to_owned(),
        acks => format!(" with acks={acks}"),
    }
}

fn outcome(reply: Reply) -> String {
    match reply {
        Reply::Success | Reply::NotExpected => String::new(),
        Reply::Error(code) => {
            let error = ResponseError::try_from_code(code).unwrap_or(ResponseError::Unknown(code));
            format!(", and was refused with {}", error_name(error))
        }
        Reply::Missing => ", and got no reply".to_owned(),
        Reply::NotDelivered => ", but the request never reached the broker".to_owned(),
    }
}

fn once_with_count(equal: &[String]) -> String {
    match equal.len() {
        1 => equal[0].clone(),
        times => format!("{} ({times} times)", equal[0]),
    }
}
