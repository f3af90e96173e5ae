//! Gives the in-flight batches of an idempotent producer the same error as a rejected batch before them.
//!
//! A batch may be rejected just before this broker becomes able to accept it. The next batch then leaves a gap in the
//! sequence numbers, and the log handles that badly either way. If the log knows the producer, it returns
//! OUT_OF_ORDER_SEQUENCE_NUMBER, on which librdkafka bumps its epoch and resends unanswered batches as new ones. If it
//! does not, it stores the batch, and the retry of the first batch is out of order for good.

use std::collections::HashMap;
use std::time::Duration;

use highwater_log::SequenceError;
use highwater_metadata::{ProducerId, Topic};
use highwater_wire::batch::Producer;
use tokio::time::Instant;

use crate::error::PartitionError;

/// By the end of this time, the batches that were in flight have arrived.
const REMEMBERED_FOR: Duration = Duration::from_secs(30);
const MAX_REMEMBERED: usize = 4096;
/// The size of an entry whose topic name has the greatest length.
const ENTRY_BYTES: usize = 400;

/// The batches of one connection that got a retriable error, and have not been retried yet.
#[derive(Default)]
pub struct RejectedBatches {
    by_stream: HashMap<ProducerPartition, Rejection>,
    /// The latest rejection that did not fit in the map. It applies to every producer and partition that has no entry.
    overflow: Option<Rejection>,
    next_expiry: Option<Instant>,
}

/// Names one batch.
#[derive(Clone, Copy)]
pub struct BatchId<'a> {
    pub producer: Producer,
    /// The topic's name or its id, whichever the request has.
    pub topic: &'a [u8],
    pub index: i32,
}

/// The batches that share a run of sequence numbers.
#[derive(PartialEq, Eq, Hash)]
struct ProducerPartition {
    producer: i64,
    epoch: i16,
    topic: Vec<u8>,
    index: i32,
}

struct Rejection {
    /// The base sequence of the first rejected batch.
    sequence: i32,
    error: PartitionError,
    expires: Instant,
}

impl RejectedBatches {
    pub fn bytes(&self) -> usize {
        self.by_stream.capacity() * ENTRY_BYTES
    }

    /// Forgets old rejections. Each is kept for at least [`REMEMBERED_FOR`], and at most twice that.
    pub fn expire(&mut self, now: Instant) {
        if self.next_expiry.is_some_and(|due| due <= now) {
            self.by_stream.retain(|_, rejection| rejection.expires > now);
            self.by_stream.shrink_to_fit();
            self.overflow.take_if(|rejection| rejection.expires <= now);
            self.next_expiry = (!self.by_stream.is_empty() || self.overflow.is_some()).then(|| now + REMEMBERED_FOR);
        }
    }

    /// Decides whether a batch may go to the log. A batch that follows a rejected one may, if the log knows its
    /// producer and so would detect a gap. There may be no gap, because the rejected batch may have been written
    /// through another leader.
    pub fn admit(
        &mut self,
        batch: BatchId<'_>,
        log_knows: impl FnOnce(ProducerId) -> bool,
    ) -> Result<(), PartitionError> {
        if self.by_stream.is_empty() {
            return Ok(());
        }
        let stream = batch.stream();
        match self.by_stream.get(&stream) {
            Some(rejection) if !batch.is_behind(rejection) => _ = self.by_stream.remove(&stream),
            Some(rejection) if !log_knows(ProducerId(batch.producer.id)) => return Err(rejection.error.clone()),
            _ => {}
        }
        Ok(())
    }

    /// Records a rejection that did not come from [`Self::admit`], and returns the error to respond with.
    pub fn on_rejected(&mut self, batch: BatchId<'_>, error: PartitionError, now: Instant) -> PartitionError {
        if batch.topic.len() > Topic::LONGEST_NAME {
            return error;
        }
        let stream = batch.stream();
        let earlier = self.by_stream.get(&stream).filter(|rejection| batch.is_behind(rejection));
        if let PartitionError::Sequence(SequenceError::OutOfOrder { .. } | SequenceError::NotFirst { .. }) = error {
            return earlier.or(self.overflow.as_ref()).map_or(error, |rejection| rejection.error.clone());
        }
        if !error.is_retriable() {
            // The gap will not be filled, and the producer has to hear of that.
            self.by_stream.remove(&stream);
            return error;
        }
        let sequence = earlier.map_or(batch.producer.base_sequence, |rejection| rejection.sequence);
        let rejection = Rejection { sequence, error: error.clone(), expires: now + REMEMBERED_FOR };
        self.next_expiry.get_or_insert(rejection.expires);
        if self.by_stream.len() < MAX_REMEMBERED || self.by_stream.contains_key(&stream) {
            self.by_stream.insert(stream, rejection);
        } else {
            self.overflow = Some(rejection);
        }
        error
    }
}

impl BatchId<'_> {
    fn stream(self) -> ProducerPartition {
        ProducerPartition {
            producer: self.producer.id,
            epoch: self.producer.epoch,
            topic: self.topic.into(),
            index: self.index,
        }
    }

    /// Sequence numbers wrap from the largest to zero.
    fn is_behind(self, rejection: &Rejection) -> bool {
        let distance = self.producer.base_sequence.wrapping_sub(rejection.sequence) & i32::MAX;
        (1..i32::MAX / 2).contains(&distance)
    }
}

#[cfg(test)]
mod tests {
    use highwater_wire::batch::BatchError;

    use super::*;

    const OUT_OF_ORDER: PartitionError =
        PartitionError::Sequence(SequenceError::OutOfOrder { producer: ProducerId(1), found: 0, expected: 0 });

    fn batch(base_sequence: i32) -> BatchId<'static> {
        BatchId { producer: Producer { id: 1, epoch: 0, base_sequence }, topic: b"orders", index: 0 }
    }

    /// Returns the code for a batch that the log finds out of order.
    fn answer_to_gap(rejected: &mut RejectedBatches, batch: BatchId<'_>) -> i16 {
        rejected.admit(batch, |_| true).unwrap();
        rejected.on_rejected(batch, OUT_OF_ORDER, Instant::now()).code()
    }

    #[test]
    fn every_retriable_refusal_extends_to_the_batches_behind_until_the_first_comes_again() {
        let errors = [
            PartitionError::UnknownTopicOrPartition,
            PartitionError::NotLeader,
            PartitionError::NotEnoughReplicas,
            PartitionError::storage("the disk is full"),
            BatchError::Checksum { stored: 0, computed: 1 }.into(),
        ];
        for error in errors {
            for (first, second, third) in [(0, 1, 2), (70, 80, 90), (i32::MAX - 1, 0, 5)] {
                let mut rejected = RejectedBatches::default();
                rejected.on_rejected(batch(first), error.clone(), Instant::now());
                rejected.on_rejected(batch(third), error.clone(), Instant::now());
                assert_eq!(answer_to_gap(&mut rejected, batch(second)), error.code());
                assert_eq!(rejected.admit(batch(second), |_| false).unwrap_err().code(), error.code());
                assert_eq!(answer_to_gap(&mut rejected, BatchId { index: 1, ..batch(second) }), OUT_OF_ORDER.code());

                rejected.admit(batch(first), |_| false).unwrap();
                assert_eq!(answer_to_gap(&mut rejected, batch(third)), OUT_OF_ORDER.code());
            }
        }
    }

    #[test]
    fn a_gap_is_reported_after_a_final_refusal_and_after_a_while() {
        let mut rejected = RejectedBatches::default();
        let now = Instant::now();
        rejected.on_rejected(batch(5), PartitionError::NotLeader, now);
        rejected.on_rejected(batch(5), BatchError::NoKey(0).into(), now);
        assert_eq!(answer_to_gap(&mut rejected, batch(6)), OUT_OF_ORDER.code());

        rejected.on_rejected(batch(5), PartitionError::NotLeader, now);
        rejected.expire(now + REMEMBERED_FOR);
        assert_eq!(answer_to_gap(&mut rejected, batch(6)), OUT_OF_ORDER.code());
        assert_eq!(rejected.bytes(), 0);
    }

    #[test]
    fn more_refusals_than_are_remembered_still_extend_to_the_batches_behind() {
        let mut rejected = RejectedBatches::default();
        for index in 0..10_000 {
            rejected.on_rejected(BatchId { index, ..batch(5) }, PartitionError::NotLeader, Instant::now());
        }
        assert_eq!(rejected.by_stream.len(), MAX_REMEMBERED);
        assert_eq!(answer_to_gap(&mut rejected, BatchId { index: 9999, ..batch(6) }), PartitionError::NotLeader.code());
    }
}
