//! The record accumulator, which partitions records, accounts for their memory, and selects the batches to send. This
//! module uses no I/O and no clock.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use highwater_wire::batch::HEADER_BYTES;
use rustc_hash::FxHashMap;
use tokio::time::Instant;

use super::ProducerStats;
use super::batch::{Batch, Entry};
use super::config::ProducerConfig;
use super::delivery::{Delivery, Outcome, Receipt, SendCause, SendError};
use super::partitioner::{Partitioner, Placement};
use super::queue::{Answer, ProducerIdAndEpoch, Queue, Readiness};
use super::transaction_state::{Protocol, TransactionState};
use crate::error::{Error, ErrorCode};
use crate::metadata::Metadata;
use crate::partition::TopicPartition;

pub(super) struct Accumulator {
    config: ProducerConfig,
    partitioner: Box<dyn Partitioner>,
    topics: FxHashMap<Arc<str>, Topic>,
    /// This never shrinks, so that an index stays valid and a partition's sequence numbers are never lost.
    queues: Vec<Queue>,
    /// The queues that have batches, so that idle partitions cost nothing.
    busy: Vec<usize>,
    stale_topics: BTreeSet<Arc<str>>,
    /// The id of a producer that is not transactional.
    pub identity: Option<ProducerIdAndEpoch>,
    /// This is `None` without a transactional id.
    pub transaction: Option<TransactionState>,
    /// The number of callers that wait for memory. New callers queue behind them, or a large record would starve.
    pub blocked_senders: usize,
    pub closed: bool,
    pub stats: ProducerStats,
}

pub(super) enum Appended {
    /// The record was appended. With `wake`, the sender has new work.
    Accepted {
        delivery: Delivery,
        wake: bool,
    },
    NeedsMetadata,
    NeedsRoom,
}

/// Whether the connection to a broker can take a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LinkState {
    Free,
    Busy,
    /// The connection has failed or is slow to open, so the broker may have been replaced.
    Troubled,
}

/// A batch in flight, and the queue that gets its result.
pub(super) struct Outgoing {
    pub queue: usize,
    pub partition: TopicPartition,
    pub batch: Batch,
}

/// The sender's next actions.
#[derive(Default)]
pub(super) struct Work {
    /// At most one request for each broker, with at most one batch for each partition.
    pub requests: BTreeMap<i32, Vec<Outgoing>>,
    pub stale_topics: BTreeSet<Arc<str>>,
    pub needs_identity: bool,
    /// Whether batches wait for their partitions to be added to the transaction.
    pub needs_partitions_added: bool,
    /// The protocol of the transaction that the requests belong to.
    pub protocol: Option<Protocol>,
    pub wake_at: Option<Instant>,
}

struct Topic {
    name: Arc<str>,
    partition_count: i32,
    available: Vec<i32>,
    /// The index of each partition's queue.
    queues: Vec<usize>,
    refresh_at: Instant,
}

impl Work {
    pub fn wake_by(&mut self, time: Instant) {
        self.wake_at = Some(self.wake_at.map_or(time, |earlier| earlier.min(time)));
    }
}

impl Accumulator {
    pub fn new(config: ProducerConfig, partitioner: Box<dyn Partitioner>) -> Self {
        Self {
            transaction: config.transactional_id.is_some().then(TransactionState::default),
            config,
            partitioner,
            topics: FxHashMap::default(),
            queues: Vec::new(),
            busy: Vec::new(),
            stale_topics: BTreeSet::new(),
            identity: None,
            blocked_senders: 0,
            closed: false,
            stats: ProducerStats::default(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.busy.is_empty()
    }

    /// Starts to accept records for a topic that the metadata describes.
    pub fn add_topic(&mut self, name: &Arc<str>, metadata: &Metadata, now: Instant) {
        let topic = self.topics.entry(name.clone()).or_insert_with(|| Topic {
            name: name.clone(),
            partition_count: 0,
            available: Vec::new(),
            queues: Vec::new(),
            refresh_at: now + self.config.metadata_max_age,
        });
        topic.update(&mut self.queues, metadata);
    }

    pub fn update(&mut self, metadata: &Metadata) {
        self.topics.values_mut().for_each(|topic| topic.update(&mut self.queues, metadata));
    }

    /// Appends a record to its partition's open batch. `now` is called only when a new batch starts.
    pub fn append(
        &mut self,
        topic: &str,
        partition: Option<i32>,
        entry: &Entry<'_>,
        now: impl FnOnce() -> Instant,
    ) -> Result<Appended, SendCause> {
        if self.closed {
            return Err(SendCause::Closed);
        }
        if let Some((transaction, number)) = self.transaction.as_ref().zip(entry.transaction) {
            transaction.check_append(number)?;
        }
        let config = &self.config;
        let size = HEADER_BYTES + entry.size_bound();
        for (setting, limit) in [("max.request.size", config.max_request_size), ("buffer.memory", config.buffer_memory)]
        {
            if size > limit {
                return Err(SendCause::TooLarge { size, setting, limit });
            }
        }
        let Some(topic) = self.topics.get_mut(topic) else { return Ok(Appended::NeedsMetadata) };
        // This check comes before the partitioner, which must see each record only once.
        if self.stats.buffered_bytes + size > config.buffer_memory {
            return Ok(Appended::NeedsRoom);
        }
        let placement = Placement {
            topic: &topic.name,
            key: entry.key,
            value: entry.value,
            partition_count: topic.partition_count,
            available: &topic.available,
        };
        let mut chosen = partition.unwrap_or_else(|| self.partitioner.partition(&placement));
        let mut may_move = partition.is_none();
        let index = loop {
            let index = topic.queue(chosen)?;
            if let Some(batch) = self.queues[index].back() {
                let before = batch.size;
                if let Some(delivery) = batch.try_append(entry, config.batch_size) {
                    self.stats.buffered_bytes += batch.size - before;
                    return Ok(Appended::Accepted { delivery, wake: batch.size >= config.batch_size });
                }
                // The batch is full, and need not linger even if the next batch starts in another partition.
                batch.urgent = true;
            }
            if !std::mem::take(&mut may_move) {
                break index;
            }
            chosen = self.partitioner.on_new_batch(&placement, chosen);
        };

        let now = now();
        let queue = &mut self.queues[index];
        let (delivery, size) = queue.open(entry, config.batch_size, now);
        self.stats.buffered_bytes += size;
        if !std::mem::replace(&mut queue.listed, true) {
            self.busy.push(index);
        }
        if now >= topic.refresh_at {
            topic.refresh_at = now + config.metadata_max_age;
            self.stale_topics.insert(topic.name.clone());
        }
        Ok(Appended::Accepted { delivery, wake: true })
    }

    /// Makes every batch so far skip its linger, and returns their outcomes.
    pub fn flush(&mut self) -> Vec<Arc<Outcome>> {
        let mut outcomes = Vec::new();
        self.busy.iter().for_each(|index| self.queues[*index].flush(&mut outcomes));
        outcomes
    }

    /// Fails the batches whose time is up, and takes those that can be sent.
    pub fn drain(&mut self, now: Instant, mut room: impl FnMut(i32) -> LinkState) -> Work {
        let mut work = Work::default();
        let mut request_sizes = BTreeMap::<i32, usize>::new();
        let hurry = self.closed || self.blocked_senders > 0;
        let mut busy = std::mem::take(&mut self.busy);
        let mut first_left_out = None;
        for (place, &index) in busy.iter().enumerate() {
            self.expire(index, now);
            let queue = &mut self.queues[index];
            let Some(front) = queue.front() else { continue };
            let size = front.size;
            work.wake_by(front.created + self.config.delivery_timeout);
            let broker = queue.leader.as_ref().ok().map(|leader| leader.id);
            let room = broker.map_or(LinkState::Troubled, &mut room);
            if room == LinkState::Troubled || queue.last_error.is_some() {
                work.stale_topics.insert(queue.partition.topic.clone());
            }
            let mut in_transaction;
            let identity = match &mut self.transaction {
                Some(transaction) => {
                    in_transaction = transaction.admit(&queue.partition);
                    if in_transaction.is_none() {
                        work.needs_partitions_added = true;
                        continue;
                    }
                    &mut in_transaction
                }
                None => &mut self.identity,
            };
            work.needs_identity |= self.config.idempotent && identity.is_none();
            match (queue.readiness(&self.config, hurry, now), broker) {
                (Readiness::At(time), _) => work.wake_by(time),
                (Readiness::Now, Some(broker)) if room == LinkState::Free => {
                    let request_size = request_sizes.entry(broker).or_default();
                    if *request_size + size > self.config.max_request_size {
                        first_left_out.get_or_insert(place);
                    } else if let Some(batch) = queue.take(&self.config, identity) {
                        *request_size += size;
                        let outgoing = Outgoing { queue: index, partition: queue.partition.clone(), batch };
                        work.requests.entry(broker).or_default().push(outgoing);
                    } else {
                        work.needs_identity = true;
                    }
                }
                _ => {}
            }
        }
        if let Some(transaction) = &self.transaction {
            work.protocol = Some(transaction.protocol());
            // A batch that has just expired takes with it those of the queues before its own.
            if transaction.is_doomed() && busy.iter().any(|index| self.queues[*index].front().is_some()) {
                work.wake_by(now);
            }
        }
        // What did not fit into a request goes first in the next.
        busy.rotate_left(first_left_out.unwrap_or(0));
        busy.retain(|index| {
            let queue = &mut self.queues[*index];
            queue.listed = !queue.is_idle();
            queue.listed
        });
        self.busy = busy;
        work.stale_topics.append(&mut self.stale_topics);
        work
    }

    pub fn answer(&mut self, outgoing: Outgoing, answer: Answer, now: Instant) {
        match self.queues[outgoing.queue].answer(outgoing.batch, answer, &self.config, now) {
            Some((batch, result)) => self.finish(outgoing.queue, batch, result.map_err(SendCause::from)),
            None => self.stats.retries += 1,
        }
    }

    /// Records why the batches for one broker, or for all, cannot be sent. If the error is not retriable, they fail.
    pub fn report_send_error(&mut self, broker: Option<i32>, error: &Error) {
        for index in self.busy.clone() {
            let queue = &mut self.queues[index];
            if broker.is_some() && queue.leader.as_ref().ok().map(|leader| leader.id) != broker {
                continue;
            }
            queue.last_error = Some(error.clone());
            while !error.is_retriable()
                && let Some(batch) = self.queues[index].give_up_front()
            {
                let error = match error.code() {
                    // InitProducerId is denied to a principal that may write to no topic, so the error is reported for
                    // this topic.
                    Some(code @ ErrorCode::CLUSTER_AUTHORIZATION_FAILED) => Error::Refused {
                        code,
                        subject: format!("topic {}", self.queues[index].partition.topic()),
                        message: Some("a producer id is denied, since this user may write to no topic".to_owned()),
                    },
                    _ => error.clone(),
                };
                self.finish(index, batch, Err(error.into()));
            }
        }
    }

    /// Fails every waiting batch as closed, because the sender is gone.
    pub fn abandon(&mut self) {
        self.closed = true;
        self.transaction.iter_mut().for_each(TransactionState::close);
        self.busy.clear();
        self.topics.clear();
        self.queues.clear();
    }

    fn expire(&mut self, index: usize, now: Instant) {
        let timeout = self.config.delivery_timeout;
        loop {
            let queue = &mut self.queues[index];
            let leaderless = queue.leader.as_ref().err();
            let doomed = self.transaction.as_ref().and_then(TransactionState::reason_to_drop_batches);
            let error = match (queue.front(), leaderless, doomed) {
                (Some(_), _, Some(cause)) => cause,
                (Some(_), Some(error), _) if !error.is_retriable() => {
                    // Access may have been granted since.
                    self.stale_topics.insert(queue.partition.topic.clone());
                    error.clone().into()
                }
                (Some(front), ..) if now >= front.created + timeout => {
                    Error::timed_out("delivering", timeout, leaderless.or(queue.last_error.as_ref()).cloned()).into()
                }
                _ => return,
            };
            if let Some(batch) = queue.give_up_front() {
                self.finish(index, batch, Err(error));
            }
        }
    }

    fn finish(&mut self, index: usize, batch: Batch, result: Result<Option<i64>, SendCause>) {
        self.stats.buffered_bytes -= batch.size;
        if result.is_ok() {
            self.stats.records += batch.records as u64;
            self.stats.batches += 1;
            self.stats.bytes += batch.size as u64;
        } else {
            self.stats.failed_records += batch.records as u64;
        }
        let partition = self.queues[index].partition.partition;
        let result = result.map(|offset| Receipt { partition, offset });
        let result = result.map_err(|cause| SendError::new(cause, batch.may_be_stored));
        if let (Some(transaction), Err(error)) = (&mut self.transaction, &result) {
            transaction.fail(error.clone().into());
        }
        batch.outcome.resolve(result);
    }
}

impl Topic {
    fn queue(&self, partition: i32) -> Result<usize, SendCause> {
        if (0..self.partition_count).contains(&partition) {
            return Ok(self.queues[partition as usize]);
        }
        Err(SendCause::NoSuchPartition { topic: self.name.to_string(), partition, count: self.partition_count })
    }

    fn update(&mut self, queues: &mut Vec<Queue>, metadata: &Metadata) {
        // While a topic's metadata is unavailable, records are partitioned by the last known partition count.
        if let Ok(described) = metadata.topic(&self.name) {
            self.partition_count = described.partitions.len() as i32;
        }
        for index in self.queues.len() as i32..self.partition_count {
            let partition = TopicPartition::new(self.name.clone(), index);
            let leader = metadata.leader(&partition);
            self.queues.push(queues.len());
            queues.push(Queue::new(partition, leader));
        }
        for index in &self.queues {
            let queue = &mut queues[*index];
            queue.set_leader(metadata.leader(&queue.partition));
        }
        let all = 0..self.partition_count;
        self.available = all.clone().filter(|index| queues[self.queues[*index as usize]].leader.is_ok()).collect();
        if self.available.is_empty() {
            self.available = all.collect();
        }
    }
}
