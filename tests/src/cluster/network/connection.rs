//! One TCP connection. Its two sides have the numbers 0 and 1.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::BytesMut;

use super::Links;

pub const BUFFER_BYTES: usize = 64 << 10;

pub struct Connection {
    sides: [Side; 2],
    is_reset: bool,
}

struct Side {
    ip: IpAddr,
    state: SideState,
    /// The packets on their way to this side, each with the time of its arrival.
    incoming: VecDeque<(Duration, Packet)>,
    incoming_bytes: usize,
    received: BytesMut,
    has_received_end: bool,
    knows_peer_is_closed: bool,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

#[derive(PartialEq)]
enum SideState {
    Open,
    Closed,
    /// Its machine lost power, and did not tell the other side.
    Forgotten,
}

enum Packet {
    Data(Vec<u8>),
    /// The sender writes no more.
    End,
    /// The sender reads no more either.
    Close,
}

impl Connection {
    pub fn new(ips: [IpAddr; 2]) -> Self {
        let side = |ip| Side {
            ip,
            state: SideState::Open,
            incoming: VecDeque::new(),
            incoming_bytes: 0,
            received: BytesMut::new(),
            has_received_end: false,
            knows_peer_is_closed: false,
            reader: None,
            writer: None,
        };
        Self { sides: ips.map(side), is_reset: false }
    }

    pub fn ips(&self) -> [IpAddr; 2] {
        [self.sides[0].ip, self.sides[1].ip]
    }

    pub fn sides_at(&self, ip: IpAddr) -> impl Iterator<Item = usize> + use<> {
        let ips = self.ips();
        (0..2).filter(move |&side| ips[side] == ip)
    }

    pub fn is_in_use(&self) -> bool {
        self.sides[0].state == SideState::Open || self.sides[1].state == SideState::Open
    }

    /// Polls for the bytes that have arrived. There are none only at the end of the stream.
    pub fn poll_received(&mut self, side: usize, task: &Context<'_>) -> Poll<io::Result<&mut BytesMut>> {
        let own = &mut self.sides[side];
        if !own.received.is_empty() || own.has_received_end {
            return Poll::Ready(Ok(&mut own.received));
        }
        if self.is_reset {
            return Poll::Ready(Err(ErrorKind::ConnectionReset.into()));
        }
        own.reader = Some(task.waker().clone());
        Poll::Pending
    }

    pub fn wake_writer(&mut self, side: usize) {
        wake(&mut self.sides[side].writer);
    }

    pub fn poll_write(
        &mut self,
        side: usize,
        task: &Context<'_>,
        bytes: &[u8],
        links: &mut Links,
    ) -> Poll<io::Result<usize>> {
        if self.is_reset || self.sides[side].knows_peer_is_closed {
            return Poll::Ready(Err(ErrorKind::BrokenPipe.into()));
        }
        let peer = &mut self.sides[1 - side];
        let free = BUFFER_BYTES - peer.incoming_bytes - peer.received.len();
        if free == 0 {
            self.sides[side].writer = Some(task.waker().clone());
            return Poll::Pending;
        }
        let mut length = bytes.len().min(free);
        // A short write lets a message arrive in parts, or only in part.
        if length > 1 && !links.latency.is_zero() && links.random.u8(..16) == 0 {
            length = links.random.usize(1..length);
        }
        peer.incoming_bytes += length;
        self.send(side, Packet::Data(bytes[..length].to_vec()), links);
        Poll::Ready(Ok(length))
    }

    pub fn shut_down(&mut self, side: usize, links: &mut Links) {
        self.send(side, Packet::End, links);
    }

    pub fn close(&mut self, side: usize, links: &mut Links) {
        if self.sides[side].state == SideState::Open {
            self.sides[side].state = SideState::Closed;
            self.send(side, Packet::Close, links);
        }
    }

    pub fn forget(&mut self, side: usize) {
        self.sides[side].state = SideState::Forgotten;
        self.sides[1 - side].incoming.clear();
    }

    pub fn reset(&mut self) {
        self.is_reset = true;
        for side in &mut self.sides {
            side.incoming.clear();
            wake(&mut side.reader);
            wake(&mut side.writer);
        }
    }

    pub fn deliver(&mut self, links: &Links) {
        for side in 0..2 {
            let sender = self.sides[1 - side].ip;
            let own = &mut self.sides[side];
            if own.incoming.is_empty() || !links.carries(sender, own.ip) {
                continue;
            }
            if own.state == SideState::Forgotten {
                if links.carries(own.ip, sender) {
                    self.reset();
                }
                continue;
            }
            while let Some((_, packet)) = own.incoming.pop_front_if(|(arrival, _)| *arrival <= links.now) {
                own.receive(packet);
            }
        }
    }

    fn send(&mut self, side: usize, packet: Packet, links: &mut Links) {
        if !self.is_reset {
            let arrival = links.draw_arrival(self.sides[side].ip, self.sides[1 - side].ip);
            self.sides[1 - side].incoming.push_back((arrival, packet));
            self.deliver(links);
        }
    }
}

impl Side {
    fn receive(&mut self, packet: Packet) {
        match packet {
            Packet::Data(bytes) => {
                self.incoming_bytes -= bytes.len();
                self.received.extend_from_slice(&bytes);
            }
            Packet::End => self.has_received_end = true,
            Packet::Close => {
                self.has_received_end = true;
                self.knows_peer_is_closed = true;
                wake(&mut self.writer);
            }
        }
        wake(&mut self.reader);
    }
}

fn wake(waker: &mut Option<Waker>) {
    if let Some(waker) = waker.take() {
        waker.wake();
    }
}
