//! The calls between coordinators and leaders, on streams that keep their order, stall and break. What was sent on a
//! stream may still arrive long after its sender has given the stream up.

use std::collections::BTreeMap;
use std::time::Duration;

use highwater_broker::replica::transactions::{CallStreamId, MarkerRequest, ProducerIdAndEpoch};
use highwater_broker::transaction_state::{Inquiry, PartitionToVerify, TransactionRequest, TransactionResponse};
use highwater_metadata::{BrokerEpoch, LeaderEpoch};
use kafka_protocol::ResponseError;

use super::cluster::{BROKERS, Partition};
use super::coordinator::Command;
use super::replicas::ReplicaId;
use super::world::{Then, World};

#[derive(Clone, Copy, Debug)]
pub enum Call {
    /// This succeeds once the marker is committed.
    WriteMarker(MarkerRequest),
    /// The answer is whether the partition is in the ongoing transaction.
    Verify { id: usize, producer: ProducerIdAndEpoch, partition: PartitionToVerify, add: bool },
    /// The answer is whether the coordinator will end the transaction.
    Inquire(Inquiry),
}

#[derive(Default)]
pub struct Calls {
    streams: Vec<Stream>,
    /// The stream in use, by sender and receiver.
    links: [[Option<usize>; BROKERS]; BROKERS],
    /// The latest stream that has delivered a call, by receiver and sender.
    latest: [[CallStreamId; BROKERS]; BROKERS],
    pending: BTreeMap<u64, PendingCall>,
}

struct Stream {
    id: CallStreamId,
    sender: usize,
    receiver: usize,
    receiver_epoch: BrokerEpoch,
    /// When the last call arrives. It is `None` once one is lost, and with it all that follow.
    last_arrival: Option<Duration>,
}

struct PendingCall {
    sender: usize,
    partition: Partition,
    leader_epoch: LeaderEpoch,
    stream: Option<usize>,
    then: Then<bool>,
}

impl World {
    /// Calls the broker that leads a partition, as far as the sender knows.
    pub fn call_leader(&mut self, sender: usize, partition: Partition, call: Call, then: Then<bool>) {
        let (at, leader_epoch) = partition.leader_in(&self.cluster.brokers[sender].image);
        let stream = (at.broker() != sender).then(|| self.stream_between(sender, at.broker()));
        let number = self.next_number();
        trace!(self, "call {number} from broker {sender} to {at}: {call:?}");
        self.calls.pending.insert(number, PendingCall { sender, partition, leader_epoch, stream, then });
        let Some(stream) = stream else {
            return self.serve(
                at,
                leader_epoch,
                call,
                Box::new(move |world, result| world.finish_call(number, result)),
            );
        };
        let mut delay = self.latency();
        if self.mishap(self.plan.broker_mishaps) {
            delay = self.outage();
            if self.agenda.chance(15) {
                self.calls.streams[stream].last_arrival = None;
            }
            if self.calls.streams[stream].last_arrival.is_none() || self.agenda.chance(60) {
                self.within(5, 200, move |world| world.break_stream(stream));
            }
            trace!(self, "FAULT call {number} is held up or lost");
            self.ambush(partition);
        }
        let now = self.agenda.now();
        if let Some(arrival) = &mut self.calls.streams[stream].last_arrival {
            *arrival = (now + delay).max(*arrival);
            let delay = *arrival - now;
            self.after(delay, move |world| world.receive_call(stream, number, at, leader_epoch, call));
        }
    }

    /// Fails a broker's calls to partitions that now have another leader epoch.
    pub fn give_up_outdated_calls(&mut self, broker: usize) {
        let image = self.cluster.brokers[broker].image.clone();
        self.fail_calls(ResponseError::NotLeaderOrFollower, |call| {
            call.sender == broker && call.partition.leader_in(&image).1 != call.leader_epoch
        });
    }

    /// Ends the streams of a broker that has stopped.
    pub fn drop_streams(&mut self, broker: usize) {
        self.calls.latest[broker] = Default::default();
        for other in 0..BROKERS {
            let streams = [self.calls.links[broker][other], self.calls.links[other][broker]];
            streams.into_iter().flatten().for_each(|stream| self.break_stream(stream));
        }
    }

    fn stream_between(&mut self, sender: usize, receiver: usize) -> usize {
        let Calls { streams, links, .. } = &mut self.calls;
        *links[sender][receiver].get_or_insert_with(|| {
            let id = CallStreamId { broker_epoch: self.cluster.brokers[sender].epoch, number: streams.len() as u64 };
            let receiver_epoch = self.cluster.brokers[receiver].epoch;
            streams.push(Stream { id, sender, receiver, receiver_epoch, last_arrival: Some(Duration::ZERO) });
            streams.len() - 1
        })
    }

    fn break_stream(&mut self, stream: usize) {
        let Stream { sender, receiver, .. } = self.calls.streams[stream];
        if self.calls.links[sender][receiver].take_if(|link| *link == stream).is_some() {
            trace!(self, "broker {sender} gives up its stream to broker {receiver}");
            self.fail_calls(ResponseError::NetworkException, |call| call.stream == Some(stream));
        }
    }

    fn receive_call(&mut self, stream: usize, number: u64, at: ReplicaId, leader_epoch: LeaderEpoch, call: Call) {
        let Stream { id, sender, receiver, receiver_epoch, .. } = self.calls.streams[stream];
        if self.cluster.brokers[receiver].epoch != receiver_epoch {
            return;
        }
        if !self.calls.latest[receiver][sender].advance_to(id) {
            trace!(self, "call {number} is refused, since its sender has a later stream");
            return self.count("calls refused on an old stream");
        }
        trace!(self, "call {number} arrives");
        let respond = move |world: &mut Self, result| {
            let mut delay = world.latency();
            if world.mishap(world.plan.broker_mishaps) {
                if world.agenda.chance(30) {
                    return world.within(5, 200, move |world| world.break_stream(stream));
                }
                delay = world.outage();
            }
            world.after(delay, move |world| world.finish_call(number, result));
        };
        self.serve(at, leader_epoch, call, Box::new(respond));
    }

    fn serve(&mut self, at: ReplicaId, leader_epoch: LeaderEpoch, call: Call, then: Then<bool>) {
        let command = match call {
            Call::WriteMarker(request) => {
                let appended = self.append_marker(at, leader_epoch, &request);
                return self.when_committed(at, appended, Box::new(|world, result| then(world, result.map(|()| true))));
            }
            Call::Verify { id, producer, partition, add } => {
                if self.partitions[at].leads().is_some() && !self.is_current(at) {
                    self.ledger.excuse_hanging(Partition::with_id(partition.id), producer.id);
                }
                Command::Request(id, TransactionRequest::Verify { producer, partitions: vec![partition], add })
            }
            Call::Inquire(inquiry) => Command::Inquire(inquiry),
        };
        let answer = |response| match response {
            TransactionResponse::Verified(included) => included[0],
            TransactionResponse::Owned(is_owned) => is_owned,
            other => panic!("a call was answered with {other:?}"),
        };
        self.command(at, command, Box::new(move |world, result| then(world, result.map(answer))));
    }

    fn finish_call(&mut self, number: u64, result: Result<bool, ResponseError>) {
        if let Some(call) = self.calls.pending.remove(&number) {
            trace!(self, "call {number} returns {result:?}");
            (call.then)(self, result);
        }
    }

    fn fail_calls(&mut self, error: ResponseError, fails: impl Fn(&PendingCall) -> bool) {
        let failed: Vec<_> = self.calls.pending.extract_if(.., |_, call| fails(call)).collect();
        failed.into_iter().for_each(|(_, call)| self.resolve(call.then, Err(error)));
    }
}
