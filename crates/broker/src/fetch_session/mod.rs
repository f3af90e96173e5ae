//! Fetch sessions (KIP-227), which remember what a client wants of each partition and what it was last told.
//!
//! A partition of a session is either pending or idle. Every fetch reads the pending ones, and only those. One becomes
//! idle when a response has told the client all that there is. It is pending again once the client wants something else
//! of it, or the shell says that it has changed.
//!
//! Every fetch runs on a [`FetchSession`], also that of a client which knows no sessions. Such a client sends and gets
//! the whole list each time, but its idle partitions are not read either.

mod cache;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::collections::HashMap;
use std::ops::Range;

use bytes::BytesMut;
use highwater_wire::fetch::{
    self, Offsets, PartitionRequest, PartitionResponse, ResponseHeader, Row, TopicList, TopicRef,
};
use highwater_wire::{Endpoint, WireError};
use slab::Slab;

pub use self::cache::{CacheLimits, CacheUsage, SessionCache, SessionError, SessionOwner, SessionSize};

/// What a session is charged for itself, for each topic besides its name, and for each partition. These cover the
/// indexes, and what the shell attaches.
const SESSION_BYTES: usize = 1024;
const TOPIC_BYTES: usize = 256;
const PARTITION_BYTES: usize = 192;

/// Where a session keeps a partition. A slot is used again after its partition has left.
pub type Slot = u32;
type TopicSlot = u32;

/// The shell attaches a `T` to each topic, and a `P` to each partition.
#[derive(Default)]
pub struct FetchSession<T, P> {
    topics: Slab<CachedTopic<T>>,
    topic_slots: HashMap<TopicRef, TopicSlot>,
    partitions: Slab<CachedPartition<P>>,
    slots: HashMap<(TopicSlot, i32), Slot>,
    pending: Vec<Slot>,
    next_turn: u64,
    name_bytes: usize,
    /// Whether the current request is a full one, whose response has every partition.
    is_full: bool,
    listing: Listing,
}

/// A partition that must be read.
pub struct Pending<'a, P> {
    pub topic: &'a TopicRef,
    pub wanted: PartitionRequest,
    pub attachment: &'a mut P,
}

/// What reading a pending partition gave.
pub struct Answer {
    pub slot: Slot,
    pub response: PartitionResponse,
    /// Whether there is nothing to read at the client's offset. A response without records does not show that, because
    /// other partitions may have filled it.
    pub is_at_end: bool,
}

struct CachedTopic<T> {
    key: TopicRef,
    partitions: usize,
    attachment: T,
}

struct CachedPartition<P> {
    topic: TopicSlot,
    wanted: PartitionRequest,
    /// The offsets that the client was last told.
    told: Offsets,
    /// Pending partitions are read in this order.
    turn: u64,
    /// The partition that followed this one in the last full request. Clients keep their order, though they may start
    /// anywhere in it, so this guess spares nearly every lookup.
    successor: Slot,
    is_pending: bool,
    attachment: P,
}

/// The partitions of a response, in order.
#[derive(Default)]
struct Listing {
    slots: Vec<Slot>,
    /// Each run of partitions of one topic.
    topics: Vec<(TopicSlot, Range<usize>)>,
}

impl<T: Default, P: Default> FetchSession<T, P> {
    /// Applies a full request, which replaces the session's partitions. One that is named twice counts once.
    pub fn on_full_request(&mut self, topics: &TopicList<PartitionRequest>) {
        self.is_full = true;
        self.listing.clear();
        let first_turn = self.next_turn;
        let mut guess = 0;
        for (key, partitions) in topics.iter().filter(|(_, partitions)| !partitions.is_empty()) {
            let topic = match self.partitions.get(guess as usize) {
                Some(guessed) if self.topics[guessed.topic as usize].key == *key => guessed.topic,
                _ => self.find_or_add_topic(key),
            };
            for wanted in partitions {
                let slot = match self.partitions.get(guess as usize) {
                    Some(guessed) if (guessed.topic, guessed.wanted.index) == (topic, wanted.index) => guess,
                    _ => self.find_or_add_successor(topic, wanted),
                };
                let partition = &mut self.partitions[slot as usize];
                guess = partition.successor;
                if partition.wanted != *wanted {
                    partition.wanted = *wanted;
                    partition.mark_pending(slot, &mut self.pending);
                }
                // A partition that has just been added has the next turn already.
                if partition.turn < first_turn || partition.turn == self.next_turn {
                    partition.turn = self.next_turn;
                    self.next_turn += 1;
                    self.listing.slots.push(slot);
                }
            }
            self.listing.end_run(topic);
        }
        if self.listing.slots.len() < self.partitions.len() {
            let left_out = self.partitions.iter().filter(|(_, partition)| partition.turn < first_turn);
            let left_out: Vec<_> = left_out.map(|(slot, _)| slot as Slot).collect();
            self.remove(left_out);
        }
    }

    /// Applies an incremental request, which names only the partitions that it adds, changes or forgets.
    pub fn on_incremental_request(&mut self, topics: &TopicList<PartitionRequest>, forgotten: &TopicList<i32>) {
        self.is_full = false;
        for (key, partitions) in topics.iter().filter(|(_, partitions)| !partitions.is_empty()) {
            let topic = self.find_or_add_topic(key);
            for wanted in partitions {
                let slot = self.find_or_add(topic, wanted);
                self.next_turn += 1;
                let partition = &mut self.partitions[slot as usize];
                partition.wanted = *wanted;
                partition.mark_pending(slot, &mut self.pending);
            }
        }
        let mut leaving = Vec::new();
        for (key, indexes) in forgotten.iter() {
            if let Some(&topic) = self.topic_slots.get(key) {
                leaving.extend(indexes.iter().filter_map(|&index| self.slots.get(&(topic, index))));
            }
        }
        self.remove(leaving);
    }

    /// Call this when reading a partition may give something else than it last did.
    pub fn on_partition_changed(&mut self, slot: Slot) {
        if let Some(partition) = self.partitions.get_mut(slot as usize) {
            partition.mark_pending(slot, &mut self.pending);
        }
    }

    /// Makes all partitions of the topics that have changed pending, and resets their attachments.
    pub fn check_topics(&mut self, mut has_changed: impl FnMut(&TopicRef, &mut T) -> bool) {
        let topics = self.topics.iter_mut();
        let changed = topics.filter_map(|(slot, topic)| has_changed(&topic.key, &mut topic.attachment).then_some(slot));
        let changed: Vec<_> = changed.collect();
        if changed.is_empty() {
            return;
        }
        for (slot, partition) in &mut self.partitions {
            if changed.binary_search(&(partition.topic as usize)).is_ok() {
                partition.attachment = P::default();
                partition.mark_pending(slot as Slot, &mut self.pending);
            }
        }
    }

    /// Returns the partitions to read, in the order in which they may fill the response.
    pub fn pending_slots(&mut self) -> Vec<Slot> {
        self.pending.sort_unstable_by_key(|&slot| self.partitions[slot as usize].turn);
        self.pending.clone()
    }

    pub fn pending(&mut self, slot: Slot) -> Pending<'_, P> {
        let CachedPartition { topic, wanted, attachment, .. } = &mut self.partitions[slot as usize];
        Pending { topic: &self.topics[*topic as usize].key, wanted: *wanted, attachment }
    }

    /// Appends the response to `out`, and from then on takes the client to know it. `answers` has one entry for each of
    /// the latest [`pending_slots`](Self::pending_slots), in that order.
    ///
    /// Returns where records belong: a position in `out`, and the place of their answer in `answers`.
    pub fn respond(
        &mut self,
        out: &mut BytesMut,
        header: ResponseHeader,
        answers: &[Answer],
        endpoints: &[Endpoint],
    ) -> Result<Vec<(usize, usize)>, WireError> {
        assert!(answers.iter().map(|answer| &answer.slot).eq(&self.pending), "a pending partition was not read");
        self.pending.clear();
        let mut listed: Vec<_> =
            (0..answers.len()).filter(|&place| self.on_answer(&answers[place]) || self.is_full).collect();
        if !self.is_full {
            // Each topic is named once, or a short request could draw a long name for each of many partitions.
            let topic_of = |place: &usize| self.partitions[answers[*place].slot as usize].topic;
            listed.sort_by_key(topic_of);
            self.listing.clear();
            for run in listed.chunk_by(|one, next| topic_of(one) == topic_of(next)) {
                self.listing.slots.extend(run.iter().map(|&place| answers[place].slot));
                self.listing.end_run(topic_of(&run[0]));
            }
        }
        // The listed answers come in the order of the listing.
        let unwritten = Cell::new(&listed[..]);
        let row = |&slot: &Slot| match unwritten.get() {
            [place, later @ ..] if answers[*place].slot == slot => {
                unwritten.set(later);
                Row::Full(&answers[*place].response)
            }
            _ => {
                let partition = &self.partitions[slot as usize];
                Row::Idle { index: partition.wanted.index, offsets: &partition.told }
            }
        };
        let Listing { slots, topics } = &self.listing;
        let topics =
            topics.iter().map(|(topic, run)| (&self.topics[*topic as usize].key, slots[run.clone()].iter().map(row)));
        let positions = fetch::write_response(out, header, topics, endpoints)?;
        let with_records = listed.iter().copied().filter(|&place| answers[place].response.records_len > 0);
        Ok(positions.into_iter().zip(with_records).collect())
    }

    pub fn has_several(&self) -> bool {
        self.partitions.len() > 1
    }

    pub fn is_empty(&self) -> bool {
        self.partitions.is_empty()
    }

    /// Returns whether most of the session's memory is left over from partitions that it no longer has.
    pub fn is_sparse(&self) -> bool {
        self.partitions.capacity() > 64 + 8 * self.partitions.len()
    }

    pub fn size(&self) -> SessionSize {
        let topic_bytes = self.topics.capacity() * TOPIC_BYTES + self.name_bytes;
        let bytes = SESSION_BYTES + topic_bytes + self.partitions.capacity() * PARTITION_BYTES;
        SessionSize { partitions: self.partitions.len(), bytes }
    }

    /// Returns whether the answer tells the client anything new.
    fn on_answer(&mut self, answer: &Answer) -> bool {
        let Answer { slot, response, is_at_end } = answer;
        let partition = &mut self.partitions[*slot as usize];
        let has_failed = response.error_code != 0;
        // Nothing tells a session when one of these has passed, so the partition is read again by every fetch.
        let is_refused = has_failed || response.preferred_read_replica.is_some() || response.diverging_epoch.is_some();
        let is_news = is_refused || response.records_len > 0 || response.offsets != partition.told;
        // After an error the partition is listed once more, to show that the error has passed.
        partition.told = if has_failed { Offsets::UNKNOWN } else { response.offsets };
        if response.records_len > 0 {
            partition.turn = self.next_turn;
            self.next_turn += 1;
        }
        partition.is_pending = false;
        if is_refused || !is_at_end {
            partition.mark_pending(*slot, &mut self.pending);
        }
        is_news
    }

    fn find_or_add_topic(&mut self, key: &TopicRef) -> TopicSlot {
        if let Some(&topic) = self.topic_slots.get(key) {
            return topic;
        }
        // A name is copied, because it would keep the whole request alive.
        let key = match key {
            TopicRef::Name(name) => TopicRef::Name(name.to_string().into()),
            TopicRef::Id(id) => TopicRef::Id(*id),
        };
        self.name_bytes += name_length(&key);
        let topic = self.topics.insert(CachedTopic { key: key.clone(), partitions: 0, attachment: T::default() });
        self.topic_slots.insert(key, topic as TopicSlot);
        topic as TopicSlot
    }

    /// Finds the partition that a full request names next, and corrects the guess that missed it.
    #[cold]
    fn find_or_add_successor(&mut self, topic: TopicSlot, wanted: &PartitionRequest) -> Slot {
        let slot = self.find_or_add(topic, wanted);
        if let Some(&previous) = self.listing.slots.last() {
            self.partitions[previous as usize].successor = slot;
        }
        slot
    }

    /// A new partition is pending, and has the next turn. The caller must then advance that.
    fn find_or_add(&mut self, topic: TopicSlot, wanted: &PartitionRequest) -> Slot {
        *self.slots.entry((topic, wanted.index)).or_insert_with(|| {
            let slot = self.partitions.insert(CachedPartition {
                topic,
                wanted: *wanted,
                told: Offsets::UNKNOWN,
                turn: self.next_turn,
                successor: 0,
                is_pending: true,
                attachment: P::default(),
            }) as Slot;
            self.topics[topic as usize].partitions += 1;
            self.pending.push(slot);
            slot
        })
    }

    fn remove(&mut self, slots: Vec<Slot>) {
        if slots.is_empty() {
            return;
        }
        for slot in slots {
            let Some(partition) = self.partitions.try_remove(slot as usize) else { continue };
            self.slots.remove(&(partition.topic, partition.wanted.index));
            let topic = &mut self.topics[partition.topic as usize];
            topic.partitions -= 1;
            if topic.partitions == 0 {
                let key = self.topics.remove(partition.topic as usize).key;
                self.name_bytes -= name_length(&key);
                self.topic_slots.remove(&key);
            }
        }
        self.pending.retain(|&slot| self.partitions.contains(slot as usize));
    }
}

impl<P> CachedPartition<P> {
    fn mark_pending(&mut self, slot: Slot, pending: &mut Vec<Slot>) {
        if !std::mem::replace(&mut self.is_pending, true) {
            pending.push(slot);
        }
    }
}

impl Listing {
    fn clear(&mut self) {
        self.slots.clear();
        self.topics.clear();
    }

    /// Lists the slots that were added since the last run under this topic.
    fn end_run(&mut self, topic: TopicSlot) {
        let run = self.topics.last().map_or(0, |(_, run)| run.end)..self.slots.len();
        match self.topics.last_mut() {
            Some((last, earlier)) if *last == topic => earlier.end = run.end,
            _ if run.is_empty() => {}
            _ => self.topics.push((topic, run)),
        }
    }
}

fn name_length(key: &TopicRef) -> usize {
    match key {
        TopicRef::Name(name) => name.len(),
        TopicRef::Id(_) => 0,
    }
}
