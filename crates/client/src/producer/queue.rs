//! One partition's batches, and the rules that keep them in order through retries. This module uses no I/O and no
//! clock.
//!
//! Batches are sent from the front, and are in flight to one broker at a time. After a failure, nothing more is sent
//! until all batches in flight are answered, and the failed ones then go first.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use highwater_wire::batch::Producer as Sequence;
use tokio::time::Instant;

use super::batch::{Batch, Entry};
use super::config::{ProducerConfig, REMEMBERED_BATCHES};
use super::delivery::{Delivery, Outcome};
use crate::error::{Error, ErrorCode};
use crate::metadata::Leader;
use crate::partition::TopicPartition;

/// For this long, an acknowledgement is taken as proof that the leader has this producer's state.
const REMEMBERED_FOR: Duration = Duration::from_secs(10);
const LEAST_TIME_FOR_RETRY: Duration = Duration::from_millis(150);

pub(super) struct Queue {
    pub partition: TopicPartition,
    pub leader: Result<Leader, Error>,
    /// Why the front batch has not been delivered yet.
    pub last_error: Option<Error>,
    /// Whether the accumulator's list of busy queues has it.
    pub listed: bool,
    waiting: VecDeque<Batch>,
    in_flight: VecDeque<(u64, Arc<Outcome>)>,
    /// Set from a failure or a change of leader until nothing is in flight.
    draining: bool,
    retry_at: Option<Instant>,
    next_serial: u64,
    last_batch_size: usize,
    next_sequence: Option<Sequence>,
    /// Whether a batch with a sequence number was abandoned, so that the broker may never accept the later sequence
    /// numbers.
    gap: bool,
    /// Whether the broker has shown that it has none of the waiting batches, and will not accept their sequence
    /// numbers.
    renumber: bool,
    /// The time of the last acknowledgement. A broker accepts any first sequence number from an unknown producer. Until
    /// it knows the producer, a second batch in flight could overtake a first that it refused.
    acknowledged_at: Option<Instant>,
}

/// A producer id from the cluster, and its first epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ProducerIdAndEpoch {
    pub id: i64,
    pub epoch: i16,
}

/// The result of one attempt.
pub(super) enum Answer {
    Stored(Option<i64>),
    /// The batch was sent, and was refused or not answered.
    Failed(Error),
    Unsent(Error),
}

/// When the front batch may leave.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Readiness {
    Now,
    At(Instant),
    /// A response must arrive first, or there is no batch.
    Blocked,
}

impl Queue {
    pub fn new(partition: TopicPartition, leader: Result<Leader, Error>) -> Self {
        Self {
            partition,
            leader,
            last_error: None,
            listed: false,
            waiting: VecDeque::new(),
            in_flight: VecDeque::new(),
            draining: false,
            retry_at: None,
            next_serial: 0,
            last_batch_size: 0,
            next_sequence: None,
            gap: false,
            renumber: false,
            acknowledged_at: None,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.in_flight.is_empty()
    }

    pub fn front(&self) -> Option<&Batch> {
        self.waiting.front()
    }

    pub fn back(&mut self) -> Option<&mut Batch> {
        self.waiting.back_mut()
    }

    /// Begins a batch with this record.
    pub fn open(&mut self, entry: &Entry<'_>, batch_size: usize, now: Instant) -> (Delivery, usize) {
        // The buffer is sized by the last batch, so that a trickle to many partitions does not hold a full buffer for
        // each.
        let last = self.waiting.back().map_or(self.last_batch_size, |batch| batch.size);
        let mut batch = Batch::new(self.next_serial, (last * 2).max(256).min(batch_size), now);
        self.next_serial += 1;
        let delivery = batch.try_append(entry, batch_size).expect("an empty batch takes any record");
        let size = batch.size;
        self.waiting.push_back(batch);
        (delivery, size)
    }

    pub fn set_leader(&mut self, leader: Result<Leader, Error>) {
        if leader.as_ref().ok() != self.leader.as_ref().ok() {
            self.draining = true;
            self.acknowledged_at = None;
            // The backoff applies to the broker that failed, and not to the new leader.
            self.retry_at = None;
        }
        self.leader = leader;
    }

    /// Marks everything so far as urgent, and lists what a flush must wait for.
    pub fn flush(&mut self, outcomes: &mut Vec<Arc<Outcome>>) {
        self.waiting.iter_mut().for_each(|batch| batch.urgent = true);
        outcomes.extend(self.in_flight.iter().map(|(_, outcome)| outcome.clone()));
        outcomes.extend(self.waiting.iter().map(|batch| batch.outcome.clone()));
    }

    /// Returns when the front batch may be sent. With `hurry`, no batch lingers.
    pub fn readiness(&self, config: &ProducerConfig, hurry: bool, now: Instant) -> Readiness {
        let Some(front) = self.waiting.front() else { return Readiness::Blocked };
        if let Some((oldest, _)) = self.in_flight.front() {
            let remembered = self.acknowledged_at.is_some_and(|time| now < time + REMEMBERED_FOR)
                && front.serial < oldest + REMEMBERED_BATCHES as u64;
            if self.draining || (config.idempotent && (!remembered || (self.gap && front.sequence.is_none()))) {
                return Readiness::Blocked;
            }
        }
        // A retry with no time left for its answer would turn a sure refusal into an unknown outcome.
        let expiry = front.created + config.delivery_timeout;
        if self.retry_at.is_some() && front.attempts > 0 && now < expiry && expiry < now + LEAST_TIME_FOR_RETRY {
            return Readiness::At(expiry);
        }
        let closed = self.waiting.len() > 1 || front.size >= config.batch_size || front.attempts > 0;
        let due = if hurry || closed || front.urgent { now } else { front.created + config.linger };
        match due.max(self.retry_at.unwrap_or(now)) {
            time if time > now => Readiness::At(time),
            _ => Readiness::Now,
        }
    }

    /// Takes the front batch, which must be ready. Returns `None` if it needs a producer id, and clears one that is
    /// used up.
    pub fn take(&mut self, config: &ProducerConfig, identity: &mut Option<ProducerIdAndEpoch>) -> Option<Batch> {
        if std::mem::take(&mut self.renumber) {
            self.waiting.iter_mut().for_each(|batch| batch.sequence = None);
            self.gap = true;
        }
        let front = self.waiting.front()?;
        if config.idempotent && front.sequence.is_none() {
            let sequence = if config.transactional_id.is_some() {
                let records = front.records;
                self.waiting[0].set_transactional();
                self.number_in_transaction(records, (*identity)?)
            } else {
                self.number(front.records, identity)?
            };
            self.waiting[0].sequence = Some(sequence);
        }
        let mut batch = self.waiting.pop_front()?;
        batch.attempts += 1;
        self.last_batch_size = batch.size;
        self.draining = false;
        self.in_flight.push_back((batch.serial, batch.outcome.clone()));
        Some(batch)
    }

    /// Removes the front batch, which the caller fails.
    pub fn give_up_front(&mut self) -> Option<Batch> {
        self.waiting.pop_front().inspect(|batch| self.gap |= batch.sequence.is_some())
    }

    /// Takes the answer to a batch in flight. Returns the batch and its result, unless it will be tried again.
    pub fn answer(
        &mut self,
        mut batch: Batch,
        answer: Answer,
        config: &ProducerConfig,
        now: Instant,
    ) -> Option<(Batch, Result<Option<i64>, Error>)> {
        self.in_flight.retain(|(serial, _)| *serial != batch.serial);
        let error = match answer {
            Answer::Failed(error) if error.code() == Some(ErrorCode::DUPLICATE_SEQUENCE_NUMBER) => {
                return Some((batch, Ok(None)));
            }
            Answer::Stored(offset) => {
                if !self.draining {
                    self.acknowledged_at = Some(now);
                    self.last_error = None;
                }
                return Some((batch, Ok(offset)));
            }
            Answer::Failed(error) => {
                batch.may_be_stored |= !proves_not_appended(&error);
                error
            }
            Answer::Unsent(error) => error,
        };
        let was_draining = std::mem::replace(&mut self.draining, true);
        self.acknowledged_at = None;

        let misnumbered = batch.sequence.is_some()
            && matches!(error.code(), Some(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER | ErrorCode::UNKNOWN_PRODUCER_ID));
        let place = self.waiting.partition_point(|waiting| waiting.serial < batch.serial);
        // Only its coordinator can give a transactional producer the new epoch that renumbering takes.
        let can_recover = misnumbered && (place > 0 || config.transactional_id.is_none());
        if !(can_recover || error.is_retriable()) || batch.attempts > config.retries {
            self.gap |= batch.sequence.is_some();
            return Some((batch, Err(error)));
        }
        // After an earlier batch has failed, an out-of-order sequence number is expected.
        if place == 0 {
            self.renumber |= misnumbered;
            self.last_error = Some(error);
        }
        if !was_draining {
            self.retry_at = Some(now + config.retry_backoff);
        }
        self.waiting.insert(place, batch);
        None
    }

    /// Assigns the next sequence number. Brokers track producer epochs per partition, so a producer can restart one
    /// partition's sequence by bumping its epoch. That also fences the old epoch's batches that are still in flight.
    fn number(&mut self, records: i32, identity: &mut Option<ProducerIdAndEpoch>) -> Option<Sequence> {
        let sequence = match self.next_sequence {
            Some(next) if !self.gap => next,
            last => {
                let ProducerIdAndEpoch { id, epoch } = (*identity)?;
                let next_epoch =
                    last.filter(|last| last.id == id).map_or(Some(epoch), |last| last.epoch.checked_add(1));
                let Some(epoch) = next_epoch else {
                    *identity = None;
                    return None;
                };
                self.gap = false;
                self.acknowledged_at = None;
                Sequence { id, epoch, base_sequence: 0 }
            }
        };
        Some(self.advance(sequence, records))
    }

    /// Assigns the next sequence number of a transactional producer, which restarts with each epoch that it is given. A
    /// gap fails its transaction, and the abort brings a new epoch.
    fn number_in_transaction(
        &mut self,
        records: i32,
        ProducerIdAndEpoch { id, epoch }: ProducerIdAndEpoch,
    ) -> Sequence {
        let next = self.next_sequence.filter(|next| next.id == id && next.epoch == epoch);
        if next.is_none() {
            self.gap = false;
            self.acknowledged_at = None;
        }
        self.advance(next.unwrap_or(Sequence { id, epoch, base_sequence: 0 }), records)
    }

    fn advance(&mut self, sequence: Sequence, records: i32) -> Sequence {
        let base_sequence = sequence.base_sequence.wrapping_add(records) & i32::MAX;
        self.next_sequence = Some(Sequence { base_sequence, ..sequence });
        sequence
    }
}

/// Returns whether this error proves that the batch was not appended. NOT_LEADER_OR_FOLLOWER does not, because a leader
/// also sends it when it is deposed while waiting for its followers.
fn proves_not_appended(error: &Error) -> bool {
    matches!(
        error.code(),
        Some(
            ErrorCode::CORRUPT_MESSAGE
                | ErrorCode::MESSAGE_TOO_LARGE
                | ErrorCode::RECORD_LIST_TOO_LARGE
                | ErrorCode::INVALID_RECORD
                | ErrorCode::INVALID_TIMESTAMP
                | ErrorCode::INVALID_TOPIC_EXCEPTION
                | ErrorCode::INVALID_REQUIRED_ACKS
                | ErrorCode::UNSUPPORTED_COMPRESSION_TYPE
                | ErrorCode::NOT_ENOUGH_REPLICAS
                | ErrorCode::TOPIC_AUTHORIZATION_FAILED
                | ErrorCode::CLUSTER_AUTHORIZATION_FAILED
                | ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER
                | ErrorCode::INVALID_PRODUCER_EPOCH
                | ErrorCode::UNKNOWN_PRODUCER_ID
                | ErrorCode::PRODUCER_FENCED
                | ErrorCode::INVALID_TXN_STATE
                | ErrorCode::INVALID_PRODUCER_ID_MAPPING
                | ErrorCode::CONCURRENT_TRANSACTIONS
                | ErrorCode::TRANSACTION_ABORTABLE
                | ErrorCode::TRANSACTIONAL_ID_AUTHORIZATION_FAILED
        )
    )
}
