//! Simulated time, chance, and what is to happen next.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use fastrand::Rng;
use highwater_metadata::protocol::{Heartbeat, Request};
use highwater_metadata::{MonotonicTime, NodeId};

use super::network::{End, Host, StreamId};
use super::trial::Step;

pub enum Event {
    /// Something happens to this run of a broker's process. It waits while that is paused, and is void once it has
    /// ended.
    Process(NodeId, u64, Chore),
    Start(NodeId),
    Resume(NodeId),
    /// The next message of a stream reaches this end.
    Deliver(StreamId, End),
    Reconnect(Host, Host),

    Heartbeat(Box<Heartbeat>),
    Call(Box<Request>),
    /// The decision that the controller of this term has made is committed.
    Commit(u64),
    Poll,
    TakeOffice(u64),

    Write,
    CleanUp,
    /// The next fault of the steady series.
    Fault,
    /// Faults that are timed to hit something in progress, most likely at this broker.
    Ambush(NodeId),
    Calm,
    Inspect,
    Trial(Step),
}

#[derive(Clone, Copy)]
pub enum Chore {
    Tick,
    Timer,
    /// The image at this position arrives.
    Metadata(usize),
    Flush,
    Follow,
    /// The leader reads from the disk for a lagging follower.
    Turn(StreamId),
    Exit,
    MendDisk,
    /// A disk that hung may work again.
    EndHang,
}

pub struct Agenda<E = Event> {
    pub rng: Rng,
    now: Duration,
    /// By microsecond, and then by place in `events`, which is the order in which they were planned.
    queue: BinaryHeap<Reverse<(u64, usize)>>,
    events: Vec<Option<E>>,
}

impl<E> Agenda<E> {
    pub fn new(rng: Rng) -> Self {
        Self { rng, now: Duration::ZERO, queue: BinaryHeap::new(), events: Vec::with_capacity(4096) }
    }

    pub fn now(&self) -> Duration {
        self.now
    }

    pub fn moment(&self) -> MonotonicTime {
        MonotonicTime(self.now)
    }

    pub fn after(&mut self, delay: Duration, event: E) {
        let micros = u64::try_from((self.now + delay).as_micros()).unwrap_or(u64::MAX);
        self.queue.push(Reverse((micros, self.events.len())));
        self.events.push(Some(event));
    }

    /// Plans an event for a [`span`](Self::span) from now.
    pub fn within(&mut self, least_millis: u64, most_millis: u64, event: E) {
        let delay = self.span(least_millis, most_millis);
        self.after(delay, event);
    }

    pub fn next(&mut self) -> Option<E> {
        let Reverse((micros, index)) = self.queue.pop()?;
        self.now = Duration::from_micros(micros);
        self.events[index].take()
    }

    /// A duration in this range, in which every order of magnitude is about as likely as another.
    pub fn span(&mut self, least_millis: u64, most_millis: u64) -> Duration {
        let (least, most) = ((least_millis * 1000).max(100), most_millis * 1000);
        let low = least << self.rng.u32(0..(most / least).ilog2().max(1));
        Duration::from_micros(self.rng.u64(low..=most.min(low * 3)))
    }

    pub fn chance(&mut self, percent: u32) -> bool {
        self.rng.u32(0..100) < percent
    }
}
