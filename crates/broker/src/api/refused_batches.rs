//! Gives an idempotent producer's batches that were under way behind a refused one the same refusal.
//!
//! A batch may be turned away just before this broker becomes able to take it. The next one then leaves a gap in the
//! sequence numbers, and neither of the log's answers to that will do. If the log knows the producer, it says
//! OUT_OF_ORDER_SEQUENCE_NUMBER, on which librdkafka raises its epoch and sends unanswered batches again as new ones. If
//! it does not, it stores the batch, and the retry of the first is out of order for good.

use std::collections::HashMap;
use std::time::Duration;

use highwater_log::SequenceError;
use highwater_metadata::{ProducerId, Topic};
use highwater_wire::batch::Producer;
use tokio::time::Instant;

use crate::error::PartitionError;

/// By then the batches that were under way have arrived.
const REMEMBERED_FOR: Duration = Duration::from_secs(30);
const MAX_REMEMBERED: usize = 4096;
/// With a topic's name of the greatest length.
const ENTRY_BYTES: usize = 400;

/// The batches that one connection has had turned away for a passing cause, and has not sent again yet.
#[derive(Default)]
pub struct RefusedBatches {
    by_stream: HashMap<Stream, Refusal>,
    /// The latest refusal for which there was no room. It stands for every stream that has none of its own.
    overflow: Option<Refusal>,
    next_expiry: Option<Instant>,
}

/// Names one batch.
#[derive(Clone, Copy)]
pub struct BatchId<'a> {
    pub producer: Producer,
    pub topic: &'a str,
    pub index: i32,
}

/// The batches that share a run of sequence numbers.
#[derive(PartialEq, Eq, Hash)]
struct Stream {
    producer: i64,
    epoch: i16,
    topic: String,
    index: i32,
}

struct Refusal {
    /// Of the first batch that was refused.
    sequence: i32,
    error: PartitionError,
    expires: Instant,
}

impl RefusedBatches {
    pub fn bytes(&self) -> usize {
        self.by_stream.capacity() * ENTRY_BYTES
    }

    /// Forgets old refusals. Each is kept for at least [`REMEMBERED_FOR`], and at most twice that.
    pub fn expire(&mut self, now: Instant) {
        if self.next_expiry.is_some_and(|due| due <= now) {
            self.by_stream.retain(|_, refusal| refusal.expires > now);
            self.by_stream.shrink_to_fit();
            self.overflow.take_if(|refusal| refusal.expires <= now);
            self.next_expiry = (!self.by_stream.is_empty() || self.overflow.is_some()).then(|| now + REMEMBERED_FOR);
        }
    }

    /// Decides whether a batch may go to the log. One that is behind a refused batch may, if the log knows its producer
    /// and so would notice a gap. There need not be one: the refused batch may have come by way of another leader.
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
            Some(refusal) if !batch.is_behind(refusal) => _ = self.by_stream.remove(&stream),
            Some(refusal) if !log_knows(ProducerId(batch.producer.id)) => return Err(refusal.error.clone()),
            _ => {}
        }
        Ok(())
    }

    /// Takes note of a refusal that [`Self::admit`] did not give, and returns the error to answer with.
    pub fn on_refused(&mut self, batch: BatchId<'_>, error: PartitionError, now: Instant) -> PartitionError {
        if batch.topic.len() > Topic::LONGEST_NAME {
            return error;
        }
        let stream = batch.stream();
        let earlier = self.by_stream.get(&stream).filter(|refusal| batch.is_behind(refusal));
        if let PartitionError::Sequence(SequenceError::OutOfOrder { .. } | SequenceError::NotFirst { .. }) = error {
            return earlier.or(self.overflow.as_ref()).map_or(error, |refusal| refusal.error.clone());
        }
        if !error.is_retriable() {
            // The gap will not be filled, and the producer has to hear of that.
            self.by_stream.remove(&stream);
            return error;
        }
        let sequence = earlier.map_or(batch.producer.base_sequence, |refusal| refusal.sequence);
        let refusal = Refusal { sequence, error: error.clone(), expires: now + REMEMBERED_FOR };
        self.next_expiry.get_or_insert(refusal.expires);
        if self.by_stream.len() < MAX_REMEMBERED || self.by_stream.contains_key(&stream) {
            self.by_stream.insert(stream, refusal);
        } else {
            self.overflow = Some(refusal);
        }
        error
    }
}

impl BatchId<'_> {
    fn stream(self) -> Stream {
        Stream { producer: self.producer.id, epoch: self.producer.epoch, topic: self.topic.into(), index: self.index }
    }

    /// Sequence numbers wrap from the largest to zero.
    fn is_behind(self, refusal: &Refusal) -> bool {
        let distance = self.producer.base_sequence.wrapping_sub(refusal.sequence) & i32::MAX;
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
        BatchId { producer: Producer { id: 1, epoch: 0, base_sequence }, topic: "orders", index: 0 }
    }

    /// The code for a batch that the log finds out of order.
    fn answer_to_gap(refused: &mut RefusedBatches, batch: BatchId<'_>) -> i16 {
        refused.admit(batch, |_| true).unwrap();
        refused.on_refused(batch, OUT_OF_ORDER, Instant::now()).code()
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
                let mut refused = RefusedBatches::default();
                refused.on_refused(batch(first), error.clone(), Instant::now());
                refused.on_refused(batch(third), error.clone(), Instant::now());
                assert_eq!(answer_to_gap(&mut refused, batch(second)), error.code());
                assert_eq!(refused.admit(batch(second), |_| false).unwrap_err().code(), error.code());
                assert_eq!(answer_to_gap(&mut refused, BatchId { index: 1, ..batch(second) }), OUT_OF_ORDER.code());

                refused.admit(batch(first), |_| false).unwrap();
                assert_eq!(answer_to_gap(&mut refused, batch(third)), OUT_OF_ORDER.code());
            }
        }
    }

    #[test]
    fn a_gap_is_reported_after_a_final_refusal_and_after_a_while() {
        let (mut refused, now) = (RefusedBatches::default(), Instant::now());
        refused.on_refused(batch(5), PartitionError::NotLeader, now);
        refused.on_refused(batch(5), BatchError::NoKey(0).into(), now);
        assert_eq!(answer_to_gap(&mut refused, batch(6)), OUT_OF_ORDER.code());

        refused.on_refused(batch(5), PartitionError::NotLeader, now);
        refused.expire(now + REMEMBERED_FOR);
        assert_eq!(answer_to_gap(&mut refused, batch(6)), OUT_OF_ORDER.code());
        assert_eq!(refused.bytes(), 0);
    }

    #[test]
    fn more_refusals_than_are_remembered_still_extend_to_the_batches_behind() {
        let mut refused = RefusedBatches::default();
        for index in 0..10_000 {
            refused.on_refused(BatchId { index, ..batch(5) }, PartitionError::NotLeader, Instant::now());
        }
        assert_eq!(refused.by_stream.len(), MAX_REMEMBERED);
        assert_eq!(answer_to_gap(&mut refused, BatchId { index: 9999, ..batch(6) }), PartitionError::NotLeader.code());
    }
}
