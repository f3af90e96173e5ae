//! The state machine of the transactional ids in one partition of `__transaction_state`, for one leader epoch. It does no
//! I/O.
//!
//! Requests, the time, the metadata and the high watermark go in. Responses, batches to append, markers to deliver,
//! reports and the next deadline come out. An id's state changes only when its record is committed, and an id has one
//! record under way at a time. So nobody is told of an outcome that could still be lost.
//!
//! When the epoch ends the state is dropped, with every request that has not been answered.

mod entry;
mod memory;
mod messages;
mod metadata;
mod owner;
mod record;
mod rules;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::protocol::Report;
use highwater_metadata::settings::{Settings, keys};
use highwater_metadata::{LeaderEpoch, MetadataImage, MonotonicTime, Offset};
use highwater_wire::batch::{BatchBuilder, Producer, RecordRef, ValidBatch};

use self::entry::Entry;
pub use self::memory::{Limit, MAX_PARTITIONS, OVER_LIMIT};
pub use self::messages::*;
pub use self::metadata::{TransactionMetadata, TransactionState};
use self::rules::Rules;
use crate::coordinator::{ConnectionId, LeadershipCheck, Now, RequestId};

/// The parser, for the fuzz targets.
#[doc(hidden)]
pub mod internal {
    pub use super::record::{append, decode};
}

/// Records share a batch up to this size.
const BATCH_BYTES: usize = 512 << 10;

#[derive(Clone, Debug)]
pub struct TransactionConfig {
    /// `transaction.max.timeout.ms`.
    pub max_timeout: Duration,
    /// `transactional.id.expiration.ms`.
    pub id_expiration: Duration,
    /// `transaction.memory.max.bytes`, which is for all the shards of a broker together.
    pub memory: usize,
}

/// The transactional ids in a log, while it is being read.
#[derive(Debug, Default)]
pub struct Loader(BTreeMap<TransactionalId, TransactionMetadata>);

#[derive(Debug)]
pub struct TransactionStateManager {
    entries: BTreeMap<TransactionalId, Box<Entry>>,
    /// The ids whose transaction is ongoing or prepared.
    active: BTreeSet<TransactionalId>,
    timers: BTreeSet<(MonotonicTime, TransactionalId)>,
    /// The ids whose records are in the batch that the shell holds.
    offered: Vec<TransactionalId>,
    /// The ids whose records are in the log, each with the end offset of its batch.
    appended: VecDeque<(Offset, TransactionalId)>,
    context: ShardContext,
}

/// What every entry works with.
#[derive(Debug)]
struct ShardContext {
    config: TransactionConfig,
    coordinator_epoch: LeaderEpoch,
    now: Now,
    image: Arc<MetadataImage>,
    leadership: LeadershipCheck,
    /// The ids whose records have not been offered yet.
    unsent: VecDeque<TransactionalId>,
    replies: Vec<(RequestId, TransactionResult)>,
    deliveries: Vec<MarkerDelivery>,
    reports: Vec<Report>,
    /// The memory of this shard's ids, and of the ids in the broker's other shards.
    used: usize,
    elsewhere: usize,
    /// The latest refusal by a limit.
    exceeded: Option<(Limit, TransactionalId)>,
}

impl TransactionConfig {
    pub fn new(settings: &Settings) -> Self {
        Self {
            max_timeout: settings.get(keys::TRANSACTION_MAX_TIMEOUT_MS),
            id_expiration: settings.get(keys::TRANSACTIONAL_ID_EXPIRATION_MS),
            memory: settings.get(keys::TRANSACTION_MEMORY_MAX_BYTES),
        }
    }
}

impl Loader {
    /// Applies the log's next record, and says whether it was in a known format.
    pub fn replay(&mut self, record: &RecordRef<'_>) -> bool {
        match record::decode(record) {
            Some((id, Some(metadata))) => self.0.insert(id, metadata),
            Some((id, None)) => self.0.remove(&id),
            None => return false,
        };
        true
    }

    /// Starts coordinating: prepared transactions are finished, and ongoing ones go on. All that was replayed must be
    /// committed by now. Connections that the broker accepts from now on have ids from `first_connection` up.
    pub fn finish(
        self,
        config: TransactionConfig,
        coordinator_epoch: LeaderEpoch,
        image: Arc<MetadataImage>,
        first_connection: ConnectionId,
        now: Now,
    ) -> TransactionStateManager {
        let entries =
            self.0.into_iter().map(|(id, state)| (id.clone(), Box::new(Entry::new(id, Some(state), first_connection))));
        let mut manager = TransactionStateManager {
            entries: entries.collect(),
            active: BTreeSet::new(),
            timers: BTreeSet::new(),
            offered: Vec::new(),
            appended: VecDeque::new(),
            context: ShardContext {
                config,
                coordinator_epoch,
                now,
                image,
                leadership: LeadershipCheck::default(),
                unsent: VecDeque::new(),
                replies: Vec::new(),
                deliveries: Vec::new(),
                reports: Vec::new(),
                used: 0,
                elsewhere: 0,
                exceeded: None,
            },
        };
        manager.advance_all();
        manager
    }
}

impl TransactionStateManager {
    /// Handles a request. Its id gets exactly one reply, now or later.
    pub fn handle(&mut self, request_id: RequestId, id: &TransactionalId, request: TransactionRequest, now: Now) {
        self.context.now = now;
        if let Err(error) = self.context.leadership.admit(now.moment) {
            return self.context.replies.push((request_id, Err(error)));
        }
        let new = || Box::new(Entry::new(id.clone(), None, ConnectionId::default()));
        self.entries.entry(id.clone()).or_insert_with(new);
        self.update(id, |entry, context| entry.enqueue(request_id, request, context));
    }

    /// Handles an inquiry, which is answered by [`TransactionResponse::Owned`].
    pub fn handle_inquiry(&mut self, request_id: RequestId, inquiry: Inquiry, now: Now) {
        let Inquiry { producer, partition, abort } = inquiry;
        let owner = self.active_states().find(|(_, state)| rules::owns(state, producer, partition));
        match owner.map(|(id, _)| id.clone()) {
            Some(id) if abort => self.handle(request_id, &id, TransactionRequest::Abort { producer, partition }, now),
            owner => {
                let result = self.context.leadership.admit(now.moment);
                self.context.replies.push((request_id, result.map(|()| TransactionResponse::Owned(owner.is_some()))));
            }
        }
    }

    /// Call this when every partition of a [`MarkerDelivery`] has committed its marker, or is gone.
    pub fn handle_markers_written(&mut self, id: &TransactionalId, now: Now) {
        self.context.now = now;
        self.update(id, |entry, _| entry.handle_markers_written());
    }

    /// Applies new metadata, which aborts the ongoing transactions in partitions that had an unclean election.
    pub fn handle_metadata(&mut self, image: Arc<MetadataImage>) {
        if !Arc::ptr_eq(&self.context.image, &image) {
            self.context.image = image;
            for id in self.active.clone() {
                self.update(&id, |entry, _| entry.must_check_losses = true);
            }
        }
    }

    /// Says that another broker may have taken over without this one hearing of it. The coordinator then answers
    /// nothing until a new write of its own commits.
    pub fn require_leadership_check(&mut self, now: Now) {
        self.context.now = now;
        self.context.leadership.require(now.moment);
    }

    pub fn is_confirmed(&self) -> bool {
        self.context.leadership.is_confirmed()
    }

    pub fn list(&self) -> Vec<Listing> {
        let states = self.entries.iter().filter_map(|(id, entry)| Some((id, entry.committed.as_ref()?)));
        states.map(listing).collect()
    }

    /// Returns the estimated memory of this shard's ids, in bytes.
    pub fn usage(&self) -> usize {
        self.context.used
    }

    /// Says how much memory the broker's other shards take.
    pub fn set_usage_elsewhere(&mut self, bytes: usize) {
        self.context.elsewhere = bytes;
    }

    /// Returns when [`poll`](Self::poll) next has something to do.
    pub fn poll_timeout(&self) -> Option<MonotonicTime> {
        self.timers.first().map(|(at, _)| *at).into_iter().chain(self.context.leadership.poll_timeout()).min()
    }

    /// Does whatever is due.
    pub fn poll(&mut self, now: Now) {
        self.context.now = now;
        let due = self.timers.iter().take_while(|(at, _)| *at <= now.moment);
        for id in due.map(|(_, id)| id.clone()).collect::<Vec<_>>() {
            self.update(&id, |_, _| {});
        }
    }

    /// Returns the next batch to append. The caller must then call [`handle_appended`](Self::handle_appended) or
    /// [`handle_append_failed`](Self::handle_append_failed).
    pub fn poll_batch(&mut self) -> Option<ValidBatch> {
        let now = self.context.now;
        let mut batch = BatchBuilder::new();
        if self.context.leadership.poll_write(now.moment) {
            // No producer has the empty id, so this tombstone deletes nothing.
            record::append(&mut batch, "", None, now.wall);
            return Some(batch.finish_valid(Producer::NONE));
        }
        while batch.size() < BATCH_BYTES
            && let Some(id) = self.context.unsent.pop_front()
        {
            record::append(&mut batch, &id, self.entries[&id].next(), now.wall);
            self.offered.push(id);
        }
        (!batch.is_empty()).then(|| batch.finish_valid(Producer::NONE))
    }

    /// Call this when the batch is in the log, which now ends at `end`.
    pub fn handle_appended(&mut self, end: Offset) {
        self.context.leadership.handle_appended(end);
        self.appended.extend(self.offered.drain(..).map(|id| (end, id)));
    }

    /// Call this when the log has not taken the batch.
    pub fn handle_append_failed(&mut self) {
        self.context.leadership.handle_append_failed(self.context.now.moment);
        for id in std::mem::take(&mut self.offered) {
            self.update(&id, Entry::handle_write_failed);
        }
    }

    /// Call this when the high watermark has reached this offset, in this leader epoch.
    pub fn handle_high_watermark(&mut self, high_watermark: Offset, now: Now) {
        self.context.now = now;
        if self.context.leadership.handle_high_watermark(high_watermark) {
            self.advance_all();
        }
        while let Some((_, id)) = self.appended.pop_front_if(|(end, _)| *end <= high_watermark) {
            self.update(&id, Entry::handle_write_committed);
        }
    }

    pub fn take_replies(&mut self) -> Vec<(RequestId, TransactionResult)> {
        std::mem::take(&mut self.context.replies)
    }

    pub fn take_deliveries(&mut self) -> Vec<MarkerDelivery> {
        std::mem::take(&mut self.context.deliveries)
    }

    /// Returns the aborts that no producer has asked for.
    pub fn take_reports(&mut self) -> Vec<Report> {
        std::mem::take(&mut self.context.reports)
    }

    /// Returns the latest refusal by a limit, and the id that it happened to.
    pub fn take_limit_exceeded(&mut self) -> Option<(Limit, TransactionalId)> {
        self.context.exceeded.take()
    }

    fn active_states(&self) -> impl Iterator<Item = (&TransactionalId, &TransactionMetadata)> {
        self.active.iter().filter_map(|id| Some((id, self.entries[id].committed.as_ref()?)))
    }

    fn advance_all(&mut self) {
        for id in self.entries.keys().cloned().collect::<Vec<_>>() {
            self.update(&id, |_, _| {});
        }
    }

    /// Applies an event to an entry and advances it. Then it updates the entry's timer and memory, and removes the entry
    /// if it is dead.
    fn update(&mut self, id: &TransactionalId, event: impl FnOnce(&mut Entry, &mut ShardContext)) {
        let entry = self.entries.get_mut(id).expect("an id outlives its writes, markers and timers");
        let id = entry.id.clone();
        event(entry, &mut self.context);
        entry.advance(&mut self.context);

        let deadline = entry.deadline(&self.context);
        if let Some(old) = std::mem::replace(&mut entry.timer, deadline) {
            self.timers.remove(&(old, id.clone()));
        }
        self.timers.extend(deadline.map(|at| (at, id.clone())));
        let bytes = memory::entry_bytes(entry);
        self.context.used = self.context.used + bytes - std::mem::replace(&mut entry.charged, bytes);
        if entry.committed.as_ref().is_some_and(|state| state.state.is_active()) {
            self.active.insert(id);
        } else {
            self.active.remove(&id);
            if entry.is_dead() {
                self.entries.remove(&id);
            }
        }
    }
}

impl ShardContext {
    fn rules(&self) -> Rules<'_> {
        Rules { config: &self.config, image: &self.image, now: self.now.wall }
    }
}

fn listing((id, state): (&TransactionalId, &TransactionMetadata)) -> Listing {
    let started = state.started.filter(|_| state.state.is_active());
    Listing { id: id.clone(), producer_id: state.current_producer().id, state: state.state, started }
}

/// Shortens an id for the cluster's history. It stays longer than the name in any ACL, so that the same ones apply.
fn reported_id(id: &str) -> String {
    id[..id.floor_char_boundary(520)].to_owned()
}
