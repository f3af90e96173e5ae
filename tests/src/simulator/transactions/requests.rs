//! A producer's requests, and a broker's handler for each.

use highwater_broker::ConnectionId;
use highwater_broker::group_state::{CommitTransaction, GroupResponse};
use highwater_broker::replica::transactions::ProducerIdAndEpoch;
use highwater_broker::transaction_state::{End, TransactionRequest, TransactionResponse};
use highwater_wire::batch::{BatchBuilder, Producer};
use kafka_protocol::ResponseError;

use super::cluster::Partition;
use super::coordinator::Command;
use super::leader::Writer;
use super::ledger::Record;
use super::replicas::ReplicaId;
use super::world::{Then, World};

/// A client sees this when the broker closes its connection.
pub const DISCONNECTED: ResponseError = ResponseError::NetworkException;

#[derive(Clone, Copy, Debug)]
pub enum Request {
    InitProducerId { id: usize, current: Option<ProducerIdAndEpoch> },
    AddPartition { writer: Writer, partition: Partition },
    Produce { writer: Writer, sequence: i32, record: Record },
    CommitOffset { writer: Writer, input: usize, transaction: usize },
    End { writer: Writer, commit: bool },
}

/// A response has the producer's next id and epoch, if the request can change them.
pub type Response = Option<ProducerIdAndEpoch>;

impl World {
    pub fn handle_request(&mut self, at: ReplicaId, connection: ConnectionId, request: Request, then: Then<Response>) {
        match request {
            Request::InitProducerId { id, current } => {
                self.ledger.note_init(id);
                let timeout = self.plan.transaction_timeout;
                self.coordinate(at, id, TransactionRequest::InitProducer { timeout, current, unused_id: None }, then);
            }
            Request::AddPartition { writer: Writer { id, producer, .. }, partition } => {
                let partitions = vec![partition.id()];
                self.coordinate(at, id, TransactionRequest::AddPartitions { producer, partitions, connection }, then);
            }
            Request::End { writer: Writer { id, producer, adds }, commit } => {
                let end = End { producer, commit, raises_epoch: adds, connection, unused_id: None };
                self.coordinate(at, id, TransactionRequest::End(end), then);
            }
            Request::Produce { writer, sequence, record } => self.produce(at, writer, sequence, record, then),
            Request::CommitOffset { writer, input, transaction } => {
                let commit = move |world: &mut Self, verified| match verified {
                    Ok(verification) => {
                        let part = CommitTransaction { producer: writer.producer, connection, verification };
                        world.commit_offset(at, input, transaction, part, respond_to_commit(then));
                    }
                    Err(error) => then(world, Err(error)),
                };
                self.verify(at, writer, Box::new(commit));
            }
        }
    }

    fn coordinate(&mut self, at: ReplicaId, id: usize, mut request: TransactionRequest, then: Then<Response>) {
        let command = Command::Request(id, request.clone());
        let respond = move |world: &mut Self, result| match result {
            Ok(TransactionResponse::NeedsProducerId) => {
                let (TransactionRequest::InitProducer { unused_id, .. }
                | TransactionRequest::End(End { unused_id, .. })) = &mut request
                else {
                    panic!("{request:?} cannot need a producer id");
                };
                *unused_id = Some(world.unused_producer_id());
                if matches!(request, TransactionRequest::End(_)) {
                    world.count("ends of a transaction in the last epoch");
                }
                world.coordinate(at, id, request, then);
            }
            Ok(TransactionResponse::AbandonedConnection) => {
                world.count("requests ignored on an abandoned connection");
                then(world, Err(DISCONNECTED));
            }
            Ok(TransactionResponse::Producer(next)) => then(world, Ok(Some(next))),
            other => then(world, other.map(|_| None)),
        };
        self.command(at, command, Box::new(respond));
    }

    fn produce(&mut self, at: ReplicaId, writer: Writer, base_sequence: i32, record: Record, then: Then<Response>) {
        let append = move |world: &mut Self, verified: Result<_, _>| {
            let mut batch = BatchBuilder::new();
            batch.set_transactional();
            batch.append(world.now().wall.0, None, Some(&record.encode()), []);
            let ProducerIdAndEpoch { id, epoch } = writer.producer;
            let batch = batch.finish_valid(Producer { id: id.0, epoch, base_sequence });
            let appended = verified.and_then(|verification| world.append_checked(at, batch, verification));
            if let Ok(end) = appended {
                trace!(world, "{at} has {record} at offset {}", end + -1);
            }
            world.when_committed(at, appended, Box::new(|world, result| then(world, result.map(|()| None))));
        };
        self.verify(at, writer, Box::new(append));
    }
}

fn respond_to_commit(then: Then<Response>) -> Then<GroupResponse> {
    Box::new(|world, result| match result {
        Ok(GroupResponse::AbandonedConnection) => {
            world.count("offsets ignored on an abandoned connection");
            then(world, Err(DISCONNECTED));
        }
        Ok(GroupResponse::Each(results)) => then(world, results[0].map(|()| None)),
        Ok(other) => panic!("a commit was answered with {other:?}"),
        Err(error) => then(world, Err(error)),
    })
}
