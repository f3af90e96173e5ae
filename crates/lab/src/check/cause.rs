//! Names the mistake that most likely lost or repeated a record, from the events of its story.

use super::journal::{Event, EventKind, FedRecord, Journal, Reply, Write};
use super::trial::Trial;

pub(super) fn of_loss(journal: &Journal, trial: Trial, events: &[&Event]) -> &'static str {
    let plain_commit =
        events.iter().find(|event| matches!(event.kind, EventKind::Commit { in_transaction: false, .. }));
    let was_read = events.iter().any(|event| matches!(event.kind, EventKind::Read { .. }));
    let was_committed = events.iter().any(|event| matches!(event.kind, EventKind::Commit { .. }));
    let was_skipped = events.iter().any(|event| matches!(event.kind, EventKind::Resume { .. }));
    let commits_early = |write: &Write| plain_commit.is_some_and(|commit| commit.at < write.ended_at);
    let was_taken = |write: &Write| matches!(write.reply, Reply::Success | Reply::NotExpected);
    match writes(events).last() {
        _ if !was_read || was_skipped && !was_committed => match journal.committed.len() {
            0 | 1 => {
                "After a start, the service skips what arrived meanwhile. Commit offsets, set \
                      auto.offset.reset=earliest, and do not seek to the end."
            }
            _ => "The service starts at the end with a new group each time. Give it a fixed group.id.",
        },
        None if trial == Trial::Baseline => {
            "The service read the record and wrote nothing for it. If it filters on purpose, pass --feed with records \
             that it keeps."
        }
        Some(write) if write.acks != -1 && was_taken(write) => {
            "The producer does not wait until the followers have a record. Set acks=all."
        }
        Some(write) if write.is_transactional && plain_commit.is_some() => {
            "Offsets are committed outside the transaction, so they stand when it is aborted. Set \
             enable.auto.commit=false, and send the offsets to the transaction."
        }
        Some(write) if write.is_transactional => {
            "The service goes on after a transaction that did not commit. Seek back to the committed offsets after an \
             abort, or exit."
        }
        Some(write) if !commits_early(write) => {
            "The service commits although a write has failed. Check the result of every write before the commit, and \
             let the producer retry."
        }
        None if !was_skipped => {
            "The service commits a record for which it has sent no write. Look for an error that is caught and ignored."
        }
        _ => {
            "Offsets are committed before the writes are acknowledged. Set enable.auto.commit=false, and commit only \
              after a flush that has succeeded."
        }
    }
}

pub(super) fn of_repeat(journal: &Journal, record: &FedRecord, events: &[&Event]) -> &'static str {
    let reads = events.iter().filter(|event| matches!(event.kind, EventKind::Read { .. })).count();
    let writes: Vec<_> = writes(events).collect();
    let commits_its_offset = events.iter().any(|event| match &event.kind {
        EventKind::Commit { offsets, .. } => offsets.get(&record.partition) == Some(&record.offset),
        _ => false,
    });
    let sends_offsets =
        journal.events.iter().any(|it| matches!(it.kind, EventKind::Commit { in_transaction: true, .. }));
    if reads <= 1 {
        if writes.iter().any(|write| !write.is_idempotent && write.reply != Reply::Success) {
            "The producer repeats a write whose reply it did not get, and is not idempotent. Set enable.idempotence=true."
        } else {
            "The service itself writes the record more than once. Leave retries to an idempotent producer, and repeat \
             a transaction only after it has been aborted."
        }
    } else if journal.committed.len() > 1 {
        "Each start of the service has another group, which reads everything again. Give it a fixed group.id."
    } else if !writes.iter().any(|write| write.is_transactional) {
        "The write and the commit are two steps, and whatever comes between them repeats the write. Put both into one \
         transaction: set transactional.id, and send the offsets to the transaction."
    } else if !sends_offsets {
        "Offsets are not committed in the transaction, so it can commit without them. Send them to the transaction, \
         instead of committing them through the consumer."
    } else if commits_its_offset {
        "The service commits the offset of the last record that it has handled. Commit that offset plus one."
    } else {
        "The service read the record again although its transaction had committed. Go on from the committed offsets, \
         and set isolation.level=read_committed so that the consumer waits for them."
    }
}

fn writes<'a>(events: &[&'a Event]) -> impl Iterator<Item = &'a Write> {
    events.iter().filter_map(|event| match &event.kind {
        EventKind::Write(write) => Some(write),
        _ => None,
    })
}
