//! Who can reach whom, and the replication streams, which keep their order for as long as they last.

use std::collections::VecDeque;
use std::fmt;
use std::time::Duration;

use highwater_broker::replica::messages::{LeaderOffsets, Mismatch, ReplicaOffsets, Subscribe, SubscriptionId};
use highwater_metadata::{NodeId, Offset};

use super::agenda::{Agenda, Event};
use super::log::Batch;
use super::plan::Plan;

#[derive(Clone, Copy, PartialEq)]
pub enum Host {
    Broker(NodeId),
    Voter(usize),
}

pub type StreamId = usize;

#[derive(Clone, Copy, PartialEq)]
pub enum End {
    Leader,
    Follower,
}

pub enum Message {
    Subscribe(Subscribe),
    Acknowledge(SubscriptionId, ReplicaOffsets),
    Records { subscription: SubscriptionId, from: Offset, batches: Vec<Batch>, leader_offsets: LeaderOffsets },
    Mismatch(SubscriptionId, Mismatch),
    Closed,
}

/// One end of a stream.
pub struct Socket {
    pub broker: NodeId,
    /// The run of that broker's process that has it.
    pub incarnation: u64,
    pub inbox: VecDeque<Message>,
}

pub struct Network {
    /// Whether messages are lost, repeated and held up.
    pub mishaps: u32,
    pub latency_millis: u64,
    /// From and to. A pair is here once for each fault that cuts it.
    cuts: Vec<(Host, Host)>,
    streams: Vec<[Socket; 2]>,
}

impl End {
    pub fn other(self) -> Self {
        if self == Self::Leader { Self::Follower } else { Self::Leader }
    }
}

impl Network {
    pub fn new(plan: &Plan) -> Self {
        Self { mishaps: plan.mishaps, latency_millis: plan.latency_millis, cuts: Vec::new(), streams: Vec::new() }
    }

    pub fn reaches(&self, from: Host, to: Host) -> bool {
        !self.cuts.contains(&(from, to))
    }

    pub fn cut(&mut self, from: Host, to: Host, lasting: Duration, agenda: &mut Agenda) {
        self.cuts.push((from, to));
        agenda.after(lasting, Event::Reconnect(from, to));
    }

    pub fn reconnect(&mut self, from: Host, to: Host, agenda: &mut Agenda) {
        if let Some(index) = self.cuts.iter().position(|cut| *cut == (from, to)) {
            self.cuts.swap_remove(index);
        }
        if let Host::Broker(id) = to {
            self.redeliver(id, agenda);
        }
    }

    /// Tries again to deliver what has piled up for a broker.
    pub fn redeliver(&self, to: NodeId, agenda: &mut Agenda) {
        for stream in 0..self.streams.len() {
            for end in [End::Leader, End::Follower].into_iter().filter(|end| self.socket(stream, *end).broker == to) {
                for _ in &self.socket(stream, end).inbox {
                    agenda.within(0, self.latency_millis, Event::Deliver(stream, end));
                }
            }
        }
    }

    pub fn delay(&self, agenda: &mut Agenda) -> Duration {
        if agenda.chance(self.mishaps) { agenda.span(20, 3000) } else { agenda.span(0, self.latency_millis) }
    }

    pub fn open(&mut self, leader: (NodeId, u64), follower: (NodeId, u64)) -> StreamId {
        let socket = |(broker, incarnation)| Socket { broker, incarnation, inbox: VecDeque::new() };
        self.streams.push([leader, follower].map(socket));
        self.streams.len() - 1
    }

    pub fn socket(&self, stream: StreamId, end: End) -> &Socket {
        &self.streams[stream][end as usize]
    }

    pub fn inbox(&mut self, stream: StreamId, end: End) -> &mut VecDeque<Message> {
        &mut self.streams[stream][end as usize].inbox
    }

    pub fn flows(&self, stream: StreamId, to: End) -> bool {
        let [from, to] = [to.other(), to].map(|end| Host::Broker(self.socket(stream, end).broker));
        self.reaches(from, to)
    }

    pub fn send(&mut self, stream: StreamId, to: End, message: Message, agenda: &mut Agenda) {
        self.inbox(stream, to).push_back(message);
        let delay = self.delay(agenda);
        agenda.after(delay, Event::Deliver(stream, to));
    }

    /// Some of what is under way to this end still arrives, and then it learns that the stream is over.
    pub fn close(&mut self, stream: StreamId, to: End, agenda: &mut Agenda) {
        let inbox = self.inbox(stream, to);
        inbox.truncate(agenda.rng.usize(0..=inbox.len()));
        self.send(stream, to, Message::Closed, agenda);
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Broker(id) => write!(f, "broker {id}"),
            Self::Voter(index) => write!(f, "controller {}", super::controller::voter_id(*index)),
        }
    }
}
