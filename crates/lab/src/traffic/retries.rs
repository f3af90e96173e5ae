//! Tells retries from equal records that were sent on purpose.
//!
//! A send can be a retry only of an earlier one that failed, and each failure explains one retry at most. A client
//! library keeps a record's timestamp when it retries. An application that sends it again gives it a new one, so that
//! is recognized only for a record that is not otherwise repeated, and that was made after the failure.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use super::observations::{Answer, Fingerprint};
use super::writes::{Place, Writes};

/// An equal record with a new timestamp is not taken for a retry if it comes later than this.
const MAX_RESEND_DELAY: Duration = Duration::from_secs(120);
/// How many failed equal records are considered as the origin of one send.
const MAX_CANDIDATES: usize = 64;

/// One record of one write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Send {
    pub write: usize,
    pub record: usize,
}

/// The sends of one record, in order. All but the last have failed.
#[derive(Debug)]
pub(super) struct Chain {
    pub sends: Vec<Send>,
    /// This is false if the later sends may also be equal records that were sent on purpose.
    pub is_certain: bool,
    /// Whether its key and value were sent again in some way that is not in the chain, such as to another topic.
    pub has_substitute: bool,
}

impl Chain {
    pub fn last(&self) -> Send {
        self.sends[self.sends.len() - 1]
    }
}

/// Returns a chain for each record that failed at some time, or that was sent with `acks=0` and is not in the log.
pub(super) fn chains(writes: &Writes<'_>) -> Vec<Chain> {
    let is_suspect = |index: usize| {
        let write = &writes.all[index];
        write.failure.is_some() || (write.answer == Answer::NotExpected && write.place == Place::Absent)
    };
    let suspects = (0..writes.all.len()).filter(|&index| is_suspect(index));
    let contents = suspects.flat_map(|index| writes.all[index].records.iter().map(|record| record.content));
    let mut last_sent: HashMap<u64, Option<Instant>> = contents.map(|content| (content, None)).collect();
    if last_sent.is_empty() {
        return Vec::new();
    }
    let mut equal_sends: BTreeMap<_, Vec<Send>> = BTreeMap::new();
    for (index, write) in writes.all.iter().enumerate() {
        for (record, print) in write.records.iter().enumerate() {
            let Some(last) = last_sent.get_mut(&print.content) else { continue };
            *last = Some(write.request.sent);
            let key = (print.content, print.headers, write.partition.topic());
            equal_sends.entry(key).or_default().push(Send { write: index, record });
        }
    }

    let groups = equal_sends.values().map(|sends| join_resends(writes, join_library_retries(writes, sends)));
    let groups = Vec::from_iter(groups);
    let retried_writes = wholly_retried_writes(writes, &groups);
    let mut chains = Vec::new();
    for group in groups {
        let is_unique = group.len() == 1;
        let acknowledged = group.iter().flatten().filter(|send| writes.all[send.write].answer == Answer::Acknowledged);
        let acknowledged: HashSet<_> = acknowledged.map(|&send| fingerprint(writes, send)).collect();
        for sends in group.into_iter().filter(|sends| is_suspect(sends[0].write)) {
            let (last, failed) = sends.split_last().expect("a chain has a send");
            let print = fingerprint(writes, *last);
            let is_sent_later = last_sent[&print.content] > Some(writes.all[last.write].request.sent);
            chains.push(Chain {
                is_certain: is_unique || failed.iter().all(|send| retried_writes.contains(&send.write)),
                has_substitute: is_sent_later || acknowledged.contains(&print),
                sends,
            });
        }
    }
    chains.sort_by_key(|chain| chain.sends[0]);
    chains
}

pub(super) fn fingerprint(writes: &Writes<'_>, send: Send) -> Fingerprint {
    writes.all[send.write].records[send.record]
}

/// Joins equal sends that also have one timestamp and one partition.
fn join_library_retries(writes: &Writes<'_>, sends: &[Send]) -> Vec<Vec<Send>> {
    let mut chains: Vec<Vec<Send>> = Vec::new();
    let mut failed: HashMap<_, VecDeque<usize>> = HashMap::new();
    for &send in sends {
        let write = &writes.all[send.write];
        let key = (fingerprint(writes, send).timestamp, write.partition.partition(), &*write.request.client.id);
        let retried = failed.get_mut(&key).and_then(|waiting| {
            let is_origin = |&chain: &usize| may_retry(writes, chains[chain][chains[chain].len() - 1], send);
            waiting.remove(waiting.iter().take(MAX_CANDIDATES).position(is_origin)?)
        });
        let chain = retried.unwrap_or_else(|| {
            chains.push(Vec::new());
            chains.len() - 1
        });
        chains[chain].push(send);
        if write.failure.is_some() {
            failed.entry(key).or_default().push_back(chain);
        }
    }
    chains
}

/// Joins the chains of equal records into one, if each began soon after the one before it had failed.
fn join_resends(writes: &Writes<'_>, chains: Vec<Vec<Send>>) -> Vec<Vec<Send>> {
    let is_resend = |pair: &[Vec<Send>]| {
        let (failed, next) = (pair[0][pair[0].len() - 1], pair[1][0]);
        let Some(failure) = writes.all[failed.write].failure else { return false };
        let timestamp = fingerprint(writes, next).timestamp;
        // A record that was made before the failure only waited behind it, so the application meant to send both.
        let was_waiting = timestamp != fingerprint(writes, failed).timestamp
            && timestamp.wrapping_sub(failure.ended_timestamp).cast_signed() < 0;
        let is_prompt = writes.all[next.write].request.sent < failure.ended + MAX_RESEND_DELAY;
        may_retry(writes, failed, next) && is_prompt && !was_waiting
    };
    if chains.windows(2).all(is_resend) { vec![chains.concat()] } else { chains }
}

fn may_retry(writes: &Writes<'_>, earlier: Send, later: Send) -> bool {
    let (earlier, later) = (&writes.all[earlier.write], &writes.all[later.write]);
    let Some(failure) = earlier.failure else { return false };
    // A relay may notice that a client has closed a connection only after the client has opened the next.
    let is_reconnected = earlier.answer == Answer::Missing
        && later.request.connection > failure.connection
        && later.request.sent > failure.sent;
    (later.request.sent >= failure.ended || is_reconnected) && writes.may_share_sender(earlier, later)
}

/// Returns the failed writes that were certainly retried, even though their records have equals.
///
/// All records of such a write came again with their timestamps, and new records cannot explain that. They could if
/// every record of the write has an equal that began in another write. They also could if the write lies within one
/// millisecond, and either that millisecond went on after it, or the client is known to spread equal records of one
/// millisecond over several writes.
fn wholly_retried_writes(writes: &Writes<'_>, groups: &[Vec<Vec<Send>>]) -> HashSet<usize> {
    #[derive(Default)]
    struct Retried {
        records: usize,
        last_retry: usize,
        has_distinctive_record: bool,
        has_record_never_spread: bool,
    }
    let mut retried: HashMap<usize, Retried> = HashMap::new();
    for group in groups {
        let mut origins: HashMap<u32, HashSet<usize>> = HashMap::new();
        for chain in group {
            origins.entry(fingerprint(writes, chain[0]).timestamp).or_default().insert(chain[0].write);
        }
        let is_never_spread = origins.values().all(|writes| writes.len() == 1);
        for chain in group {
            let is_distinctive = origins[&fingerprint(writes, chain[0]).timestamp].len() == 1;
            for pair in chain.windows(2).filter(|pair| fingerprint(writes, pair[0]) == fingerprint(writes, pair[1])) {
                let write = retried.entry(pair[0].write).or_default();
                write.records += 1;
                write.last_retry = write.last_retry.max(pair[1].write);
                write.has_distinctive_record |= is_distinctive;
                write.has_record_never_spread |= is_never_spread;
            }
        }
    }
    retried.retain(|&index, write| {
        let records = &writes.all[index].records;
        let timestamp = records[0].timestamp;
        let spans_time = timestamp != records[records.len() - 1].timestamp;
        let ends_its_millisecond = || {
            let until_retry = writes.after(index).iter().take_while(|&&later| later <= write.last_retry);
            let later = until_retry.flat_map(|&later| &writes.all[later].records);
            later.filter(|record| record.timestamp == timestamp).count() == records.len()
        };
        write.records == records.len()
            && write.has_distinctive_record
            && (spans_time || (write.has_record_never_spread && ends_its_millisecond()))
    });
    retried.into_keys().collect()
}
