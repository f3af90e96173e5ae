//! The accumulator against a model of a broker's sequence checks, with no network.

use std::collections::VecDeque;
use std::time::Duration;

use highwater_wire::batch::{Batch, records};
use highwater_wire::compression::Codec;
use tokio::time::Instant;

use super::accumulator::{Accumulator, Appended, LinkState, Outgoing};
use super::batch::Entry;
use super::config::{ProducerConfig, REMEMBERED_BATCHES};
use super::queue::{Answer, ProducerIdAndEpoch};
use super::{DefaultPartitioner, Delivery, SendCause};
use crate::config::CommonConfig;
use crate::error::{Error, ErrorCode};
use crate::metadata::tests::led_by;

const SECOND: Duration = Duration::from_secs(1);

struct Harness {
    accumulator: Accumulator,
    now: Instant,
}

/// One partition of a broker, as far as producer state goes.
#[derive(Default)]
struct Log {
    values: Vec<u32>,
    epoch: i16,
    /// The first sequence number, the next, and the offset of the latest batches.
    recent: VecDeque<(i32, i32, i64)>,
}

impl Harness {
    fn new(partitions: usize, adjust: impl FnOnce(&mut ProducerConfig)) -> Self {
        let mut config = ProducerConfig::new(&CommonConfig::new(String::new()));
        adjust(&mut config);
        let mut accumulator = Accumulator::new(config, Box::new(DefaultPartitioner::default()));
        let now = Instant::now();
        accumulator.add_topic(&"t".into(), &led_by(&vec![(1, 0); partitions]), now);
        accumulator.identity = Some(ProducerIdAndEpoch { id: 7, epoch: 0 });
        Self { accumulator, now }
    }

    fn try_send(&mut self, value: &[u8]) -> Result<Appended, SendCause> {
        let entry = Entry { timestamp: 0, key: None, value: Some(value), headers: &[], transaction: None };
        self.accumulator.append("t", None, &entry, || self.now)
    }

    fn send(&mut self, value: &[u8]) -> Delivery {
        let Ok(Appended::Accepted { delivery, .. }) = self.try_send(value) else { panic!("not accepted") };
        delivery
    }

    fn drain(&mut self) -> Vec<Outgoing> {
        self.accumulator.drain(self.now, |_| LinkState::Free).requests.into_values().flatten().collect()
    }

    fn answer_next(&mut self, answer: Answer) {
        let outgoing = self.drain().pop().expect("a batch is ready");
        self.accumulator.answer(outgoing, answer, self.now);
    }
}

impl Log {
    fn append(&mut self, outgoing: &mut Outgoing) -> Answer {
        let bytes = outgoing.batch.encode(Codec::None);
        let batch = Batch::parse(&bytes).unwrap();
        batch.verify_crc().unwrap();
        let epoch = batch.producer_epoch();
        let first = batch.base_sequence();
        assert!(epoch >= self.epoch);
        if let Some((.., offset)) = self.recent.iter().find(|recent| epoch == self.epoch && recent.0 == first) {
            return Answer::Stored(Some(*offset));
        }
        let expected = self.recent.back().map(|recent| if epoch == self.epoch { recent.1 } else { 0 });
        if expected.is_some_and(|expected| expected != first) {
            return refusal(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER);
        }
        if std::mem::replace(&mut self.epoch, epoch) != epoch {
            self.recent.clear();
        }
        let offset = self.values.len() as i64;
        self.recent.push_back((first, first + batch.record_count(), offset));
        self.recent.drain(..self.recent.len().saturating_sub(REMEMBERED_BATCHES));
        let values = records(&bytes, usize::MAX).unwrap().map(|record| record.unwrap().value.unwrap());
        self.values.extend(values.map(|value| u32::from_be_bytes(value[..].try_into().unwrap())));
        Answer::Stored(Some(offset))
    }
}

fn refusal(code: ErrorCode) -> Answer {
    Answer::Failed(Error::refused(code, "t/0"))
}

#[test]
fn random_failures_never_duplicate_reorder_or_misreport_a_record() {
    let mut delivered = 0;
    let mut uncertain = 0;
    let mut certain = 0;
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut harness = Harness::new(1, |config| (config.batch_size, config.delivery_timeout) = (90, 3 * SECOND));
        let mut log = Log::default();
        let mut deliveries = Vec::new();
        let mut in_flight = VecDeque::new();
        for step in 0.. {
            if step < 300 && random.bool() {
                deliveries.push(harness.send(&(deliveries.len() as u32).to_be_bytes()));
            } else if step >= 300 && harness.accumulator.is_idle() {
                break;
            }
            assert!(step < 5000, "seed {seed} does not finish");
            harness.now += Duration::from_millis(if random.u8(..100) == 0 { 2500 } else { 30 });
            if random.u8(..50) == 0 {
                harness.accumulator.update(&led_by(&[(random.i32(1..=3), step)]));
            }
            in_flight.extend(harness.drain());
            let Some(mut outgoing) = random.bool().then(|| in_flight.pop_front()).flatten() else { continue };
            let answer = match random.u8(..20) {
                0 => refusal(ErrorCode::NOT_ENOUGH_REPLICAS),
                1 => refusal(ErrorCode::NOT_LEADER_OR_FOLLOWER),
                2 => refusal(ErrorCode::INVALID_RECORD),
                3 | 4 => {
                    log.append(&mut outgoing);
                    refusal(ErrorCode::REQUEST_TIMED_OUT)
                }
                _ => log.append(&mut outgoing),
            };
            harness.accumulator.answer(outgoing, answer, harness.now);
        }
        assert!(log.values.is_sorted_by(|left, right| left < right), "seed {seed}: {:?}", log.values);
        assert_eq!(harness.accumulator.stats.buffered_bytes, 0);
        for (delivery, value) in deliveries.iter().zip(0..) {
            let stored_at = log.values.binary_search(&value).ok().map(|offset| offset as i64);
            match delivery.result().expect("every record has an outcome") {
                Ok(receipt) => {
                    assert_eq!(receipt.offset, stored_at, "seed {seed}");
                    delivered += 1;
                }
                Err(error) if error.may_be_stored() => uncertain += 1,
                Err(error) => {
                    assert_eq!(stored_at, None, "seed {seed}: {error}");
                    certain += 1;
                }
            }
        }
    }
    assert!(delivered > certain && certain > 0 && uncertain > 0, "{delivered} {certain} {uncertain}");
}

#[test]
fn five_batches_are_in_flight_once_the_broker_knows_the_producer() {
    let mut harness = Harness::new(1, |config| config.batch_size = 0);
    (0..10).for_each(|_| drop(harness.send(b"x")));
    let mut first = harness.drain();
    assert!(harness.drain().is_empty());
    harness.accumulator.answer(first.remove(0), Answer::Stored(Some(0)), harness.now);
    assert_eq!((0..10).flat_map(|_| harness.drain()).count(), 5);
}

#[test]
fn a_batch_lingers_until_it_is_due_full_or_flushed() {
    let mut harness = Harness::new(2, |config| (config.linger, config.batch_size) = (SECOND, 200));
    harness.send(b"due");
    assert!(harness.drain().is_empty());
    harness.now += SECOND;
    harness.answer_next(Answer::Stored(None));

    harness.send(&[0; 100]);
    harness.send(&[0; 100]);
    harness.answer_next(Answer::Stored(None));
    assert!(harness.drain().is_empty());
    assert_eq!(harness.accumulator.flush().len(), 1);
    assert_eq!(harness.drain().len(), 1);
}

#[test]
fn a_retry_backs_off_unless_the_leader_has_changed() {
    let mut harness = Harness::new(1, |_| {});
    harness.send(b"x");
    for epoch in 1..=2 {
        harness.answer_next(refusal(ErrorCode::NOT_LEADER_OR_FOLLOWER));
        assert!(harness.drain().is_empty());
        harness.accumulator.update(&led_by(&[(2, epoch)]));
    }
    assert_eq!(harness.drain().len(), 1);
}

#[test]
fn a_full_buffer_has_room_again_once_a_batch_is_answered() {
    let mut harness = Harness::new(1, |config| config.buffer_memory = 1000);
    harness.send(&[0; 600]);
    assert!(matches!(harness.try_send(&[0; 600]), Ok(Appended::NeedsRoom)));
    assert!(matches!(harness.try_send(&[0; 1000]), Err(SendCause::TooLarge { setting: "buffer.memory", .. })));
    harness.answer_next(Answer::Stored(Some(0)));
    harness.send(&[0; 600]);
}

#[test]
fn a_producer_that_runs_out_of_epochs_asks_for_a_new_id() {
    let mut harness = Harness::new(1, |_| {});
    harness.accumulator.identity = Some(ProducerIdAndEpoch { id: 7, epoch: i16::MAX });
    harness.send(b"refused");
    harness.answer_next(refusal(ErrorCode::INVALID_RECORD));
    harness.send(b"next");
    assert!(harness.accumulator.drain(harness.now, |_| LinkState::Free).needs_identity);
    harness.accumulator.identity = Some(ProducerIdAndEpoch { id: 8, epoch: 0 });
    let sequence = harness.drain()[0].batch.sequence.unwrap();
    assert_eq!((sequence.id, sequence.epoch, sequence.base_sequence), (8, 0, 0));
}

#[test]
fn a_denied_topic_fails_at_once_and_is_asked_about_again() {
    let mut harness = Harness::new(1, |_| {});
    let mut metadata = led_by(&[(1, 0)]);
    metadata.topics.insert("t".into(), Err(Error::refused(ErrorCode::TOPIC_AUTHORIZATION_FAILED, "topic t")));
    harness.accumulator.update(&metadata);
    let delivery = harness.send(b"x");
    let work = harness.accumulator.drain(harness.now, |_| LinkState::Free);
    assert!(!delivery.result().unwrap().unwrap_err().may_be_stored());
    assert!(work.stale_topics.contains("t"));
}
