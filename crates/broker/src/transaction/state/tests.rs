//! The coordinator on a log in memory, whose commits, refusals and failovers each test controls.

use bytes::Bytes;
use highwater_metadata::{
    Loss, PartitionHistory, PartitionId, PartitionRegistration, ProducerId, Reason, Timestamp, Topic, TopicId,
};
use highwater_wire::batch::{batches, records};
use kafka_protocol::ResponseError::{self, *};

use super::*;
use crate::replica::transactions::ProducerIdAndEpoch;

const TIMEOUT: u64 = 10_000;
const COMMIT: bool = true;
const ABORT: bool = false;

struct Rig {
    manager: TransactionStateManager,
    config: TransactionConfig,
    image: Arc<MetadataImage>,
    id: TransactionalId,
    millis: u64,
    /// One batch for each offset.
    log: Vec<Bytes>,
    replicas: Replicas,
    /// Whether partitions commit their markers at once.
    writes_markers: bool,
    undelivered: Vec<MarkerDelivery>,
    delivered: Vec<MarkerDelivery>,
    connection: ConnectionId,
    coordinator_epoch: LeaderEpoch,
    last_id: u64,
    replies: BTreeMap<RequestId, TransactionResult>,
    aborts: Vec<Reason>,
}

#[derive(Clone, Copy, PartialEq)]
enum Replicas {
    InStep,
    /// Appends succeed, and nothing commits.
    Stalled,
    TooFew,
}

impl Rig {
    fn new(settings: &[(&str, &str)]) -> Self {
        let config = TransactionConfig::new(&Settings::new(settings.iter().copied()).unwrap());
        let image = image(PartitionRegistration::default());
        Self {
            manager: Loader::default().finish(config.clone(), LeaderEpoch(0), image.clone(), ConnectionId(0), at(0)),
            config,
            image,
            id: "id".into(),
            millis: 0,
            log: Vec::new(),
            replicas: Replicas::InStep,
            writes_markers: true,
            undelivered: Vec::new(),
            delivered: Vec::new(),
            connection: ConnectionId(0),
            coordinator_epoch: LeaderEpoch(0),
            last_id: 0,
            replies: BTreeMap::new(),
            aborts: Vec::new(),
        }
    }

    /// Does what the shell does after every event.
    fn run(&mut self) {
        let now = at(self.millis);
        loop {
            let before = (self.log.len(), self.delivered.len());
            if self.replicas == Replicas::InStep {
                self.manager.handle_high_watermark(Offset(self.log.len() as i64), now);
            }
            self.manager.poll(now);
            self.undelivered.extend(self.manager.take_deliveries());
            for delivery in self.undelivered.extract_if(.., |_| self.writes_markers) {
                self.manager.handle_markers_written(&delivery.id, now);
                self.delivered.push(delivery);
            }
            while let Some(batch) = self.manager.poll_batch() {
                if self.replicas == Replicas::TooFew {
                    self.manager.handle_append_failed();
                } else {
                    self.log.push(batch.stamp(0, 0));
                    self.manager.handle_appended(Offset(self.log.len() as i64));
                }
            }
            if (self.log.len(), self.delivered.len()) == before {
                break;
            }
        }
        for (id, result) in self.manager.take_replies() {
            assert!(self.replies.insert(id, result).is_none(), "{id:?} was answered twice");
        }
        self.aborts.extend(self.manager.take_reports().into_iter().map(|report| match report {
            Report::TransactionAborted { reason, .. } => reason,
            other => panic!("unexpected {other:?}"),
        }));
    }

    /// Lets time pass, waking the coordinator only when it asks.
    fn pass(&mut self, millis: u64) {
        let end = self.millis + millis;
        while let Some(due) = self.manager.poll_timeout().filter(|due| *due <= MonotonicTime::from_millis(end)) {
            self.millis = self.millis.max(due.0.as_millis() as u64);
            self.run();
            assert!(self.manager.poll_timeout().is_none_or(|next| next > at(self.millis).moment), "it spins");
        }
        self.millis = end;
    }

    /// Replaces the coordinator with one that has read the log, and moves the producer to a new connection.
    fn fail_over(&mut self) {
        let mut loader = Loader::default();
        for batch in self.log.iter().flat_map(|bytes| batches(bytes)) {
            for record in batch.unwrap().payload(usize::MAX).unwrap().records() {
                assert!(loader.replay(&record.unwrap()));
            }
        }
        self.undelivered.clear();
        self.connection.0 += 100;
        self.coordinator_epoch = self.coordinator_epoch.next();
        let (config, image) = (self.config.clone(), self.image.clone());
        self.manager = loader.finish(config, self.coordinator_epoch, image, self.connection, at(self.millis));
        self.run();
    }

    fn send(&mut self, request: TransactionRequest) -> RequestId {
        self.last_id += 1;
        self.manager.handle(RequestId(self.last_id), &self.id, request, at(self.millis));
        self.run();
        RequestId(self.last_id)
    }

    fn ask(&mut self, request: TransactionRequest) -> TransactionResult {
        let id = self.send(request);
        self.replies.remove(&id).expect("the request does not wait")
    }

    fn init(&mut self, current: Option<ProducerIdAndEpoch>) -> Result<ProducerIdAndEpoch, ResponseError> {
        let unused_id = Some(ProducerId(self.last_id as i64));
        let timeout = Duration::from_millis(TIMEOUT);
        self.ask(TransactionRequest::InitProducer { timeout, current, unused_id }).map(producer_in)
    }

    fn addition(&self, producer: ProducerIdAndEpoch, indexes: &[i32]) -> TransactionRequest {
        let partitions = indexes.iter().copied().map(partition).collect();
        TransactionRequest::AddPartitions { producer, partitions, connection: self.connection }
    }

    fn add(&mut self, producer: ProducerIdAndEpoch, indexes: &[i32]) -> Result<(), ResponseError> {
        self.ask(self.addition(producer, indexes)).map(|response| assert_eq!(response, TransactionResponse::Done))
    }

    /// Starts a producer, and a transaction in partition 0.
    fn begin(&mut self) -> ProducerIdAndEpoch {
        let producer = self.init(None).unwrap();
        self.add(producer, &[0]).unwrap();
        producer
    }

    fn ending(&self, producer: ProducerIdAndEpoch, commit: bool) -> End {
        End { producer, commit, raises_epoch: false, connection: self.connection, unused_id: None }
    }

    fn end(&mut self, producer: ProducerIdAndEpoch, commit: bool) -> Result<(), ResponseError> {
        self.ask(TransactionRequest::End(self.ending(producer, commit))).map(|response| _ = producer_in(response))
    }

    fn end_and_raise(
        &mut self,
        producer: ProducerIdAndEpoch,
        commit: bool,
    ) -> Result<ProducerIdAndEpoch, ResponseError> {
        let end = End { raises_epoch: true, unused_id: Some(ProducerId(777)), ..self.ending(producer, commit) };
        self.ask(TransactionRequest::End(end)).map(producer_in)
    }

    fn verify(&mut self, producer: ProducerIdAndEpoch, index: i32, add: bool) -> Result<bool, ResponseError> {
        let partitions = vec![PartitionToVerify { id: partition(index), unclean_epoch: None }];
        let response = self.ask(TransactionRequest::Verify { producer, partitions, add })?;
        Ok(response == TransactionResponse::Verified(vec![true]))
    }

    fn inquire(&mut self, producer: ProducerIdAndEpoch, index: i32, abort: bool) -> Result<bool, ResponseError> {
        self.last_id += 1;
        let inquiry = Inquiry { producer, partition: partition(index), abort };
        self.manager.handle_inquiry(RequestId(self.last_id), inquiry, at(self.millis));
        self.run();
        Ok(self.replies.remove(&RequestId(self.last_id)).unwrap()? == TransactionResponse::Owned(true))
    }

    fn describe(&mut self) -> Result<TransactionMetadata, ResponseError> {
        match self.ask(TransactionRequest::Describe)? {
            TransactionResponse::Described(metadata) => Ok(*metadata),
            other => panic!("unexpected {other:?}"),
        }
    }

    fn state(&mut self) -> TransactionState {
        self.describe().unwrap().state
    }

    /// Returns the outcome and the producer epoch of the markers that were written since the last call.
    fn markers(&mut self) -> Vec<(bool, i16)> {
        self.delivered.drain(..).map(|it| (it.request.committed, it.request.producer.epoch)).collect()
    }

    /// Gives the id this epoch, as if it had come a long way.
    fn skip_to_epoch(&mut self, epoch: i16) -> ProducerIdAndEpoch {
        let mut state = self.describe().unwrap();
        state.producer.epoch = epoch;
        let mut batch = BatchBuilder::new();
        record::append(&mut batch, &self.id, Some(&state), Timestamp(0));
        self.log.push(batch.finish_valid(Producer::NONE).stamp(0, 0));
        self.fail_over();
        state.producer
    }
}

fn producer_in(response: TransactionResponse) -> ProducerIdAndEpoch {
    if let TransactionResponse::Producer(producer) = response { producer } else { panic!("unexpected {response:?}") }
}

fn raised(producer: ProducerIdAndEpoch, by: i16) -> ProducerIdAndEpoch {
    ProducerIdAndEpoch { epoch: producer.epoch + by, ..producer }
}

fn partition(index: i32) -> PartitionId {
    PartitionId { topic: TopicId::default(), index }
}

fn at(millis: u64) -> Now {
    Now { moment: MonotonicTime::from_millis(millis), wall: Timestamp(1000 + millis as i64) }
}

/// Returns an image with one topic, all of whose partitions are in this state.
fn image(state: PartitionRegistration) -> Arc<MetadataImage> {
    let state = Arc::new(state);
    let topic = Topic { name: "a".into(), partitions: vec![state; MAX_PARTITIONS + 1], ..Topic::default() };
    Arc::new(MetadataImage { topics: [(topic.id, Arc::new(topic))].into(), ..MetadataImage::default() })
}

#[test]
fn an_outcome_is_final_and_a_repeat_changes_nothing() {
    let mut rig = Rig::new(&[]);
    let producer = rig.init(None).unwrap();
    assert_eq!(rig.end(producer, ABORT), Err(InvalidTxnState));
    for outcome in [COMMIT, ABORT] {
        rig.add(producer, &[0, 1]).unwrap();
        rig.end(producer, outcome).unwrap();
        rig.fail_over();
        let before = rig.describe();
        assert_eq!((rig.end(producer, outcome), rig.end(producer, !outcome)), (Ok(()), Err(InvalidTxnState)));
        assert_eq!((rig.describe(), rig.delivered[0].partitions.len()), (before, 2));
        assert_eq!(rig.markers(), [(outcome, 0)]);
    }
    assert_eq!(rig.add(raised(producer, 1), &[0]), Err(ProducerFenced));
    assert_eq!(rig.add(ProducerIdAndEpoch { id: ProducerId(999), epoch: 0 }, &[0]), Err(InvalidProducerIdMapping));
    assert_eq!(rig.aborts, []);
}

#[test]
fn a_commit_that_looks_like_a_repeat_succeeds_only_where_a_write_still_commits() {
    for writes_markers in [true, false] {
        let mut rig = Rig::new(&[]);
        rig.writes_markers = writes_markers;
        let producer = rig.begin();
        rig.end(producer, COMMIT).unwrap();
        assert_eq!((rig.end(producer, COMMIT), rig.delivered.len() + rig.undelivered.len()), (Ok(()), 1));
        rig.replicas = Replicas::TooFew;
        assert_eq!(rig.end(producer, COMMIT), Err(ResponseError::CoordinatorNotAvailable));
    }
}

#[test]
fn nothing_shows_and_no_marker_leaves_before_its_record_is_committed() {
    let mut rig = Rig::new(&[]);
    let producer = rig.begin();
    rig.replicas = Replicas::Stalled;
    let commit = rig.send(TransactionRequest::End(rig.ending(producer, COMMIT)));
    rig.pass(5000);
    assert_eq!(rig.replies[&commit], Err(CoordinatorNotAvailable));
    // The write may still commit, so neither an abort nor the timeout may get ahead of it.
    let abort = rig.send(TransactionRequest::End(rig.ending(producer, ABORT)));
    rig.pass(2 * TIMEOUT);
    assert_eq!(rig.replies[&abort], Err(ConcurrentTransactions));
    assert_eq!((rig.state(), rig.markers()), (TransactionState::Ongoing, vec![]));
    rig.replicas = Replicas::InStep;
    rig.run();
    assert_eq!((rig.state(), rig.markers()), (TransactionState::CompleteCommit, vec![(COMMIT, 0)]));
}

#[test]
fn the_next_transaction_waits_briefly_for_the_markers_which_a_new_coordinator_sends_again() {
    let mut rig = Rig::new(&[]);
    let producer = rig.begin();
    rig.writes_markers = false;
    rig.end(producer, COMMIT).unwrap();
    assert_eq!(rig.verify(producer, 0, false), Ok(false));
    let too_early = rig.send(rig.addition(producer, &[1]));
    rig.pass(500);
    assert_eq!(rig.replies[&too_early], Err(ConcurrentTransactions));

    rig.fail_over();
    let in_time = rig.send(rig.addition(producer, &[1]));
    rig.pass(499);
    rig.writes_markers = true;
    rig.run();
    assert_eq!(rig.replies[&in_time], Ok(TransactionResponse::Done));
    assert_eq!(rig.delivered[0].request.coordinator_epoch, LeaderEpoch(1));
    assert_eq!((rig.verify(producer, 0, false), rig.verify(producer, 1, false)), (Ok(false), Ok(true)));
}

#[test]
fn a_transaction_times_out_at_its_deadline_whatever_happens_and_no_commit_gets_ahead_of_that() {
    let mut rig = Rig::new(&[]);
    let producer = rig.begin();
    rig.pass(TIMEOUT / 2);
    rig.add(producer, &[1]).unwrap();
    rig.fail_over();
    rig.pass(TIMEOUT / 2 - 1);
    assert_eq!(rig.state(), TransactionState::Ongoing);
    rig.replicas = Replicas::TooFew;
    rig.pass(1);
    rig.replicas = Replicas::InStep;
    let commit = rig.send(TransactionRequest::End(rig.ending(producer, COMMIT)));
    rig.pass(500);
    assert!(rig.replies[&commit].is_err());
    assert_eq!((rig.markers(), rig.end(producer, COMMIT)), (vec![(ABORT, 1)], Err(ProducerFenced)));
    assert_eq!(rig.aborts, [Reason::TransactionTimedOut { millis: TIMEOUT }]);
}

#[test]
fn a_new_producer_fences_the_old_one_and_a_producer_may_renew_its_own_epoch_once() {
    let mut rig = Rig::new(&[]);
    let zombie = rig.begin();
    let successor = rig.init(None).unwrap();
    assert_eq!((successor, rig.markers()), (raised(zombie, 2), vec![(ABORT, 1)]));
    assert_eq!((rig.init(Some(zombie)), rig.verify(zombie, 0, false)), (Err(ProducerFenced), Err(ProducerFenced)));

    rig.add(successor, &[0]).unwrap();
    let renewed = rig.init(Some(successor)).unwrap();
    rig.fail_over();
    assert_eq!((renewed, rig.init(Some(successor))), (raised(successor, 2), Ok(renewed)));
    rig.add(renewed, &[0]).unwrap();
    assert_eq!(rig.init(Some(successor)), Err(ProducerFenced));
    assert_eq!(rig.aborts, [Reason::ProducerReplaced]);
}

#[test]
fn the_last_epoch_is_never_handed_out() {
    let mut rig = Rig::new(&[]);
    rig.init(None).unwrap();
    let last = rig.skip_to_epoch(i16::MAX - 1);
    rig.add(last, &[0]).unwrap();
    let init =
        TransactionRequest::InitProducer { timeout: Duration::from_secs(1), current: Some(last), unused_id: None };
    assert_eq!(rig.ask(init), Ok(TransactionResponse::NeedsProducerId));
    assert_eq!((rig.markers(), rig.add(raised(last, 1), &[0])), (vec![(ABORT, i16::MAX)], Err(ProducerFenced)));
    let fresh = rig.init(Some(last)).unwrap();
    assert!(fresh.id != last.id && fresh.epoch == 0);

    let last = rig.skip_to_epoch(i16::MAX - 1);
    assert_eq!(rig.verify(last, 0, true), Ok(true));
    rig.writes_markers = false;
    let next = rig.end_and_raise(last, COMMIT).unwrap();
    rig.writes_markers = true;
    rig.fail_over();
    assert_eq!(rig.delivered[0].request.producer, raised(last, 1));
    assert_eq!(
        (next, rig.end_and_raise(last, COMMIT)),
        (ProducerIdAndEpoch { id: ProducerId(777), epoch: 0 }, Ok(next))
    );
    assert_eq!((rig.verify(last, 0, true), rig.verify(next, 0, true)), (Err(ProducerFenced), Ok(true)));
}

#[test]
fn with_an_epoch_for_each_transaction_a_repeat_succeeds_until_the_next_one_begins() {
    let mut rig = Rig::new(&[]);
    let first = rig.init(None).unwrap();
    assert_eq!(rig.end_and_raise(first, COMMIT), Err(InvalidTxnState));
    let second = rig.end_and_raise(first, ABORT).unwrap();
    assert_eq!((second, rig.verify(second, 0, true)), (raised(first, 1), Ok(true)));
    let third = rig.end_and_raise(second, COMMIT).unwrap();
    let request = rig.delivered.last().unwrap().request;
    assert_eq!((request.producer, request.transaction_epoch), (third, second.epoch));
    assert_eq!(
        (rig.end_and_raise(second, COMMIT), rig.end_and_raise(second, ABORT)),
        (Ok(third), Err(InvalidTxnState))
    );
    assert_eq!(rig.end(second, COMMIT), Ok(()), "in an older version");
    rig.verify(third, 0, true).unwrap();
    assert_eq!(rig.end_and_raise(second, COMMIT), Err(ProducerFenced));
}

#[test]
fn with_an_epoch_for_each_transaction_a_producer_outlives_a_timeout_but_not_a_successor() {
    let mut rig = Rig::new(&[]);
    let producer = rig.begin();
    rig.pass(TIMEOUT);
    rig.fail_over();
    assert_eq!(rig.end_and_raise(producer, COMMIT), Err(ProducerFenced));
    assert_eq!((rig.end(producer, ABORT), rig.init(Some(producer))), (Err(ProducerFenced), Err(ProducerFenced)));
    let next = rig.end_and_raise(producer, ABORT).unwrap();
    assert_eq!((next, rig.verify(next, 0, true)), (raised(producer, 1), Ok(true)));
    rig.pass(TIMEOUT);
    rig.init(None).unwrap();
    assert_eq!(rig.end_and_raise(next, ABORT), Err(ProducerFenced));
}

#[test]
fn a_request_on_an_abandoned_connection_has_no_effect_even_after_a_failover() {
    let mut rig = Rig::new(&[]);
    let producer = rig.begin();
    let delayed = TransactionRequest::End(rig.ending(producer, COMMIT));
    rig.connection.0 += 1;
    rig.end(producer, COMMIT).unwrap();
    rig.add(producer, &[0]).unwrap();
    assert_eq!(rig.ask(delayed.clone()), Ok(TransactionResponse::AbandonedConnection));
    rig.fail_over();
    assert_eq!(rig.ask(delayed), Ok(TransactionResponse::AbandonedConnection));
    assert_eq!(rig.state(), TransactionState::Ongoing);

    let successor = rig.init(None).unwrap();
    rig.connection = ConnectionId(0);
    assert_eq!(rig.add(successor, &[0]), Ok(()));
}

#[test]
fn an_unclean_election_aborts_the_transactions_that_had_the_partition_before_it() {
    let leader_epoch = LeaderEpoch(4);
    let loss = Loss { time: Timestamp(0), leader_epoch, kept: Offset(0), awaited: Vec::new(), cut: None };
    let story = Some(Arc::new(PartitionHistory { loss: Some(Box::new(loss)), ..PartitionHistory::default() }));
    let after = image(PartitionRegistration { leader_epoch, story, ..PartitionRegistration::default() });
    for learns_by in ["metadata", "failover", "leader"] {
        let mut rig = Rig::new(&[]);
        let producer = rig.begin();
        rig.image = after.clone();
        match learns_by {
            "metadata" => rig.manager.handle_metadata(after.clone()),
            "failover" => rig.fail_over(),
            _ => {
                let partitions = vec![PartitionToVerify { id: partition(0), unclean_epoch: Some(leader_epoch) }];
                assert_eq!(
                    rig.ask(TransactionRequest::Verify { producer, partitions, add: false }),
                    Err(ProducerFenced)
                );
            }
        }
        assert_eq!(rig.end(producer, COMMIT), Err(ProducerFenced));
        rig.fail_over();
        let successor = rig.begin();
        assert_eq!(rig.verify(successor, 0, false), Err(ResponseError::FencedLeaderEpoch), "the old leader asks");
        assert_eq!((rig.end(successor, COMMIT), rig.aborts), (Ok(()), vec![Reason::UncleanElection { leader_epoch }]));
    }
}

#[test]
fn a_coordinator_owns_what_it_will_send_a_marker_for_and_an_operator_cannot_undo_a_commit() {
    let mut rig = Rig::new(&[]);
    let producer = rig.begin();
    assert_eq!((rig.inquire(producer, 0, false), rig.inquire(producer, 1, true)), (Ok(true), Ok(false)));
    rig.writes_markers = false;
    rig.end(producer, COMMIT).unwrap();
    assert_eq!((rig.inquire(producer, 0, false), rig.inquire(producer, 0, true)), (Ok(true), Err(InvalidTxnState)));
    rig.writes_markers = true;
    rig.run();
    assert_eq!(rig.inquire(producer, 0, false), Ok(false));

    rig.add(producer, &[0, 1]).unwrap();
    assert_eq!((rig.inquire(producer, 1, true), rig.end(producer, COMMIT)), (Ok(true), Err(ProducerFenced)));
    assert_eq!((rig.markers(), rig.aborts), (vec![(COMMIT, 0), (ABORT, 1)], vec![Reason::Operator]));
}

#[test]
fn a_coordinator_that_may_be_deposed_answers_nothing_until_a_write_commits() {
    let mut rig = Rig::new(&[]);
    let producer = rig.begin();
    rig.replicas = Replicas::Stalled;
    rig.manager.require_leadership_check(at(0));
    assert_eq!(rig.verify(producer, 0, false), Err(CoordinatorLoadInProgress));
    rig.pass(TIMEOUT);
    assert_eq!(rig.inquire(producer, 1, false), Err(NotCoordinator));
    rig.replicas = Replicas::InStep;
    rig.run();
    assert_eq!(rig.markers(), [(ABORT, 1)]);
}

#[test]
fn limits_refuse_only_growth_and_an_idle_id_expires() {
    let mut rig = Rig::new(&[("transaction.memory.max.bytes", "40000"), ("transactional.id.expiration.ms", "60000")]);
    let producer = rig.init(None).unwrap();
    let refused = (0..100).find_map(|number| {
        rig.id = number.to_string().into();
        rig.init(None).err()
    });
    assert_eq!((refused, rig.describe()), (Some(OVER_LIMIT), Err(TransactionalIdNotFound)));
    rig.id = "id".into();
    assert_eq!(rig.add(producer, &Vec::from_iter(0..50)), Err(OVER_LIMIT));
    assert_eq!((rig.add(producer, &[0, 1]), rig.end(producer, COMMIT)), (Ok(()), Ok(())));
    rig.pass(60_000);
    assert_eq!((rig.manager.list(), rig.manager.usage(), rig.manager.poll_timeout()), (vec![], 0, None));
    rig.fail_over();
    assert_eq!(rig.add(producer, &[0]), Err(InvalidProducerIdMapping));

    let mut rig = Rig::new(&[]);
    let producer = rig.begin();
    assert_eq!(rig.add(producer, &Vec::from_iter(0..=MAX_PARTITIONS as i32)), Err(OVER_LIMIT));
    assert_eq!(rig.manager.take_limit_exceeded(), Some((Limit::Partitions, rig.id.clone())));
}

#[test]
fn records_have_kafkas_format_and_one_that_is_cut_off_is_skipped() {
    let mut rig = Rig::new(&[]);
    let producer = rig.init(None).unwrap();
    rig.add(producer, &[7]).unwrap();
    let record = records(&rig.log[1], usize::MAX).unwrap().next().unwrap().unwrap();
    let time = b"\0\0\0\0\0\0\x03\xe8";
    let partitions = b"\0\0\0\x01\0\x01a\0\0\0\x01\0\0\0\x07";
    let value = [&b"\0\0"[..], &[0; 8], b"\0\0", b"\0\0\x27\x10", b"\x01", partitions, time, time].concat();
    assert_eq!((record.key.unwrap(), record.value.unwrap()), (Bytes::from("\0\0\0\x02id"), value.into()));

    let payload = batches(&rig.log[1]).next().unwrap().unwrap().payload(usize::MAX).unwrap();
    let mut record = payload.records().next().unwrap().unwrap();
    while let Some([shorter @ .., _]) = record.value {
        record.value = Some(shorter);
        assert!(!Loader::default().replay(&record));
    }
}
