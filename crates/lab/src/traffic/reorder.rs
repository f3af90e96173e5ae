//! Finds the retried records that a later record of the same producer overtook.

use std::collections::HashMap;

use super::retries::{Chain, Send};
use super::writes::{Place, Writes};

/// How many writes between a record's first send and its retry are examined.
const MAX_WRITES_BETWEEN: usize = 1000;

pub(super) struct Overtaken<'a> {
    pub chain: &'a Chain,
    /// The offset of the record's first copy.
    pub offset: i64,
    /// The offset of a record that was sent later, and is stored earlier.
    pub overtaker: i64,
}

pub(super) fn overtaken<'a>(writes: &Writes<'_>, chains: &'a [Chain]) -> Vec<Overtaken<'a>> {
    let retried = Vec::from_iter(chains.iter().filter_map(|chain| Some((chain, first_copy(writes, chain)?))));
    // The records that went together in the same writes have the same candidates.
    let key = |chain: &Chain, stored: Send| (chain.sends[0].write, stored.write, chain.last().write);
    let mut candidates = HashMap::new();
    for (chain, (stored, offset)) in &retried {
        candidates.entry(key(chain, *stored)).or_insert_with(|| stored_between(writes, chain, *offset));
    }
    // A write has not overtaken anything if it repeats an older record, as it does when a service starts over.
    let last_record =
        |index: usize| (&writes.all[index].partition, writes.all[index].records.last().map(|it| it.content));
    let mut first_sent: HashMap<_, Option<Send>> =
        candidates.values().flatten().map(|&(index, _)| (last_record(index), None)).collect();
    if first_sent.is_empty() {
        return Vec::new();
    }
    for (index, write) in writes.all.iter().enumerate() {
        for (record, print) in write.records.iter().enumerate() {
            if let Some(first) = first_sent.get_mut(&(&write.partition, Some(print.content))) {
                first.get_or_insert(Send { write: index, record });
            }
        }
    }
    let newest = candidates.into_iter().map(|(key, between)| {
        (key, between.into_iter().map(|(index, offset)| (first_sent[&last_record(index)], offset)).max())
    });
    let newest: HashMap<_, _> = newest.collect();
    let found = retried.into_iter().filter_map(|(chain, (stored, offset))| {
        let (sent, overtaker) = newest[&key(chain, stored)]?;
        let offset = offset + stored.record as i64;
        (sent > Some(chain.sends[0])).then_some(Overtaken { chain, offset, overtaker })
    });
    found.collect()
}

/// Returns the send that stored a retried record first, and the offset of its batch. An aborted transaction is sent again as
/// a whole, and another partition has another order, so neither counts.
fn first_copy(writes: &Writes<'_>, chain: &Chain) -> Option<(Send, i64)> {
    let first = &writes.all[chain.sends[0].write];
    let mut copies = Vec::new();
    for &send in &chain.sends {
        let write = &writes.all[send.write];
        match write.place {
            _ if write.is_transactional || write.partition != first.partition => return None,
            Place::Unknown => return None,
            Place::Stored { offset, .. } => copies.push((send, offset)),
            Place::Absent => {}
        }
    }
    copies.into_iter().min_by_key(|&(_, offset)| offset).filter(|_| chain.is_certain && chain.sends.len() > 1)
}

/// Returns the writes that the chain's connections carried between its first send and its last, and that are
/// stored below `limit`. Each comes with the offset of its last record.
fn stored_between(writes: &Writes<'_>, chain: &Chain, limit: i64) -> Vec<(usize, i64)> {
    let connections = Vec::from_iter(chain.sends.iter().map(|send| writes.all[send.write].request.connection));
    let between = writes.after(chain.sends[0].write).iter().take_while(|&&index| index < chain.last().write);
    let stored = between.take(MAX_WRITES_BETWEEN).filter_map(|&index| {
        let write = &writes.all[index];
        let Place::Stored { offset, is_visible: true } = write.place else { return None };
        let is_own = connections.contains(&write.request.connection) && !write.records.is_empty();
        (is_own && offset < limit).then(|| (index, offset + write.count() - 1))
    });
    stored.collect()
}
