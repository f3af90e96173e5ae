//! Transactional producers of both protocols, which behave as real clients do.
//!
//! A producer has one request under way. It repeats an unanswered one on a new connection, while the first copy may
//! still arrive. After a write that has failed or that it has given up on, it goes on only in a new epoch.

use std::collections::VecDeque;
use std::time::Duration;

use highwater_broker::ConnectionId;
use highwater_broker::replica::transactions::ProducerIdAndEpoch;
use highwater_metadata::{BrokerEpoch, LeaderEpoch};
use kafka_protocol::ResponseError;

use super::cluster::{BROKERS, MOST_PARTITIONS, Partition};
use super::leader::Writer;
use super::ledger::{Outcome, Record};
use super::replicas::ReplicaId;
use super::requests::{DISCONNECTED, Request, Response};
use super::world::World;

/// The request timeout once the faults have ended.
const PATIENT_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Producer {
    /// The number of its transactional id.
    pub id: usize,
    /// It sends nothing before this time.
    pub paused_until: Duration,
    /// Whether it takes a new epoch for each transaction, and adds partitions by writing to them.
    has_new_protocol: bool,
    current: Option<ProducerIdAndEpoch>,
    sequences: [i32; MOST_PARTITIONS],
    /// What it will do, beginning with what it is doing. This is empty once it has stopped.
    steps: VecDeque<Step>,
    /// The number of its latest transaction.
    transaction: usize,
    /// Whether that began after the faults had ended.
    is_last_transaction: bool,
    /// The number of the request that it waits for.
    awaited: Option<u64>,
    /// Whether the step has been tried before.
    is_repeating: bool,
    leaders: [Option<(ReplicaId, LeaderEpoch)>; MOST_PARTITIONS],
    /// Its connection to each broker, with the run of that broker which accepted it.
    connections: [Option<(ConnectionId, BrokerEpoch)>; BROKERS],
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Init,
    Begin,
    Add(Partition),
    Write(Partition, Record),
    CommitOffset { input: usize },
    End { commit: bool },
}

impl Producer {
    pub fn is_running(&self) -> bool {
        !self.steps.is_empty()
    }

    pub fn stop(&mut self) {
        self.steps.clear();
        self.awaited = None;
    }

    /// Returns the request for a step, and the partition whose leader gets it.
    fn request(&self, step: Step) -> (Partition, Request) {
        let coordinator = Partition::coordinator_of(self.id);
        let writer = || {
            let producer = self.current.expect("a producer begins with InitProducerId");
            Writer { id: self.id, producer, adds: self.has_new_protocol }
        };
        match step {
            Step::Init => (coordinator, Request::InitProducerId { id: self.id, current: self.current }),
            Step::Begin => unreachable!("beginning a transaction takes no request"),
            Step::Add(partition) => (coordinator, Request::AddPartition { writer: writer(), partition }),
            Step::Write(partition, record) => {
                (partition, Request::Produce { writer: writer(), sequence: self.sequences[partition.0], record })
            }
            Step::CommitOffset { input } => {
                (Partition::OFFSETS, Request::CommitOffset { writer: writer(), input, transaction: self.transaction })
            }
            Step::End { commit } => (coordinator, Request::End { writer: writer(), commit }),
        }
    }
}

impl World {
    /// Starts a producer, which fences the earlier ones of its transactional id.
    pub fn start_producer(&mut self, id: usize) {
        let index = self.producers.len();
        trace!(self, "producer {index} starts for id-{id}");
        self.producers.push(Producer {
            id,
            paused_until: Duration::ZERO,
            has_new_protocol: self.agenda.chance(self.plan.new_protocol),
            current: None,
            sequences: Default::default(),
            steps: [Step::Init, Step::Begin].into(),
            transaction: 0,
            is_last_transaction: false,
            awaited: None,
            is_repeating: false,
            leaders: Default::default(),
            connections: Default::default(),
        });
        self.within(0, 20, move |world| world.take_step(index));
    }

    fn take_step(&mut self, index: usize) {
        let producer = &self.producers[index];
        let pause = producer.paused_until.saturating_sub(self.agenda.now());
        match producer.steps.front() {
            None => {}
            Some(_) if !pause.is_zero() => self.after(pause, move |world| world.take_step(index)),
            Some(Step::Begin) => {
                self.begin_transaction(index);
                self.take_step(index);
            }
            Some(&step) => self.send(index, step),
        }
    }

    fn begin_transaction(&mut self, index: usize) {
        let producer = &mut self.producers[index];
        let transaction = self.ledger.begin(producer.id);
        let mut writes = Vec::new();
        for _ in 0..self.agenda.rng.usize(1..=3) {
            let partition = Partition::data(self.agenda.rng.usize(..self.plan.data_partitions));
            writes.push((partition, Step::Write(partition, self.ledger.add_record(transaction, partition))));
        }
        if self.agenda.chance(self.plan.offsets) {
            let input = producer.id * 2 + self.agenda.rng.usize(..2);
            self.ledger.add_offset(transaction, input);
            writes.insert(self.agenda.rng.usize(..=writes.len()), (Partition::OFFSETS, Step::CommitOffset { input }));
        }
        producer.steps.clear();
        for (position, &(partition, write)) in writes.iter().enumerate() {
            if !producer.has_new_protocol && writes[..position].iter().all(|(earlier, _)| *earlier != partition) {
                producer.steps.push_back(Step::Add(partition));
            }
            producer.steps.push_back(write);
        }
        producer.steps.push_back(Step::End { commit: self.is_calm || self.agenda.chance(65) });
        producer.steps.push_back(Step::Begin);
        producer.transaction = transaction;
        producer.is_last_transaction = self.is_calm;
        trace!(self, "producer {index} begins transaction {transaction}");
    }

    fn send(&mut self, index: usize, step: Step) {
        let (partition, request) = self.producers[index].request(step);
        if let Step::End { commit: true } = step {
            self.ledger.note_commit_sent(self.producers[index].transaction);
        }
        let at = self.find_leader(index, partition);
        let broker = at.broker();
        let (connection, broker_epoch) = self.producers[index].connections[broker]
            .unwrap_or_else(|| (self.next_connection(), self.cluster.brokers[broker].epoch));
        let number = self.next_number();
        let producer = &mut self.producers[index];
        producer.connections[broker] = Some((connection, broker_epoch));
        producer.awaited = Some(number);
        trace!(self, "request {number} from producer {index} to {at} on connection {}: {request:?}", connection.0);
        let timeout = if self.is_calm { PATIENT_TIMEOUT } else { self.plan.request_timeout };
        self.after(timeout, move |world| world.receive(index, number, broker, Err(DISCONNECTED)));
        let respond = move |world: &mut Self, result| {
            world.transmit(move |world| world.receive(index, number, broker, result));
        };
        self.transmit(move |world| {
            if world.cluster.brokers[broker].epoch != broker_epoch {
                return respond(world, Err(DISCONNECTED));
            }
            if world.producers[index].awaited != Some(number) {
                trace!(world, "request {number} arrives late");
                world.count("requests that arrived late");
            }
            world.handle_request(at, connection, request, Box::new(respond));
        });
    }

    /// Asks any broker who leads, unless the producer knows and has had no error. It never returns to an older leader.
    fn find_leader(&mut self, index: usize, partition: Partition) -> ReplicaId {
        let producer = &mut self.producers[index];
        let told = partition.leader_in(&self.cluster.brokers[self.agenda.rng.usize(..BROKERS)].image);
        let known = producer.leaders[partition.0].get_or_insert(told);
        if producer.is_repeating && told.1 > known.1 {
            *known = told;
        }
        known.0
    }

    /// Carries a message between a client and a broker.
    fn transmit(&mut self, arrive: impl FnOnce(&mut Self) + 'static) {
        let mut delay = self.latency();
        if self.mishap(self.plan.client_mishaps) {
            if self.agenda.chance(20) {
                return;
            }
            delay = self.plan.request_timeout + self.outage();
        }
        self.after(delay, arrive);
    }

    fn receive(&mut self, index: usize, number: u64, broker: usize, result: Result<Response, ResponseError>) {
        let producer = &mut self.producers[index];
        if producer.awaited.take_if(|awaited| *awaited == number).is_none() {
            return;
        }
        trace!(self, "request {number} from producer {index} gets {result:?}");
        if result == Err(DISCONNECTED) {
            producer.connections[broker] = None;
        }
        let step = producer.steps[0];
        let is_write = matches!(step, Step::Write(..) | Step::CommitOffset { .. });
        let was_repeated = std::mem::take(&mut producer.is_repeating);
        match result {
            Ok(response) => self.finish_step(index, step, response),
            Err(error) if !error.is_retriable() && error != ResponseError::ConcurrentTransactions => {
                self.fail_step(index, step, error, was_repeated);
            }
            Err(_) if is_write && self.mishap(25) => {
                self.count("writes given up");
                self.abandon_transaction(index);
            }
            Err(_) => {
                self.producers[index].is_repeating = true;
                return self.within(10, 200, move |world| world.take_step(index));
            }
        }
        self.within(5, self.plan.pause_millis, move |world| world.take_step(index));
    }

    fn finish_step(&mut self, index: usize, step: Step, response: Response) {
        let producer = &mut self.producers[index];
        producer.steps.pop_front();
        // The old protocol's EndTxn returns no epoch.
        if matches!(step, Step::Init) || (producer.has_new_protocol && response.is_some()) {
            producer.current = response;
            producer.sequences = Default::default();
        }
        let transaction = producer.transaction;
        match step {
            Step::Write(partition, _) => producer.sequences[partition.0] += 1,
            Step::End { commit: true } => {
                if producer.is_last_transaction {
                    producer.stop();
                }
                self.count("commits");
                let checked = self.ledger.conclude(transaction, Outcome::Committed);
                self.require(checked);
            }
            Step::End { commit: false } => self.count("aborts"),
            _ => {}
        }
    }

    fn fail_step(&mut self, index: usize, step: Step, error: ResponseError, was_repeated: bool) {
        let Producer { id, transaction, .. } = self.producers[index];
        match step {
            Step::Init => {
                self.count("fenced producers");
                self.producers[index].stop();
                if self.producers[index + 1..].iter().all(|later| later.id != id) {
                    self.start_producer(id);
                }
            }
            Step::End { commit } => {
                // Once a later producer has taken the id, the coordinator no longer knows what an earlier try did.
                let is_fenced =
                    matches!(error, ResponseError::ProducerFenced | ResponseError::InvalidProducerIdMapping);
                let is_unknown = is_fenced && was_repeated && self.ledger.has_rival(transaction);
                if commit && is_unknown {
                    self.count("commits fenced while their outcome was unknown");
                } else if commit {
                    self.count("commits that failed");
                    let checked = self.ledger.conclude(transaction, Outcome::Failed(error));
                    self.require(checked);
                }
                self.producers[index].steps = [Step::Init, Step::Begin].into();
            }
            _ => self.abandon_transaction(index),
        }
    }

    /// Clients of the old protocol differ in whether they abort before they ask for a new epoch.
    fn abandon_transaction(&mut self, index: usize) {
        let producer = &mut self.producers[index];
        let abort = Step::End { commit: false };
        producer.steps = if producer.has_new_protocol {
            [abort, Step::Begin].into()
        } else if self.agenda.chance(70) {
            [abort, Step::Init, Step::Begin].into()
        } else {
            [Step::Init, Step::Begin].into()
        };
    }
}
