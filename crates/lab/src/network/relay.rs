//! One relay, and the connections through it.
//!
//! Nodes treat a closed connection as a sign that the peer has died, so a cut must never close one. A cut holds bytes
//! back, as TCP does when a cable is pulled. A close travels like any byte: at once, late, or after the link has
//! healed.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::Ipv4Addr;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use rustix::net::{Shutdown, shutdown};
use rustix::process::Pid;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use super::hello::{self, CallerKind};
use super::{Caller, LinkFault, Links};
use crate::ports::Port;

/// What one direction holds at most, like a TCP window. Beyond it, the sender has to wait.
const HELD_BYTES: usize = 4 << 20;
/// Each read counts this much on top of its bytes, so that the limit also bounds the number of reads.
const OVERHEAD_BYTES: usize = 64;
const READ_BYTES: usize = 128 << 10;
const SMALLEST_READ_BYTES: usize = 16 << 10;
/// After a failed accept, such as for lack of file descriptors, an immediate retry would fail too.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(super) struct Relay {
    pub caller: Caller,
    pub callee: i32,
    pub port: u16,
    pub links: watch::Receiver<Links>,
}

/// One direction of a connection.
struct Pump {
    /// The sender and the receiver. A client's connection is on no link.
    link: Option<(i32, i32)>,
    links: watch::Receiver<Links>,
    /// The bytes that were read, with their time. An empty entry stands for the close.
    held: VecDeque<(Instant, Bytes)>,
    held_bytes: usize,
}

impl Relay {
    pub async fn run(self, listener: TcpListener) {
        self.accept(&listener).await;
    }

    /// Listens on the port only while the callee has a process.
    pub async fn run_while_callee_runs(self, own: Port, mut process: watch::Receiver<Option<Pid>>) {
        while process.wait_for(Option::is_some).await.is_ok() {
            let Some(listener) = own.listen_for_now().ok().and_then(|it| TcpListener::from_std(it).ok()) else {
                sleep(ACCEPT_PAUSE).await;
                continue;
            };
            tokio::select! {
                biased;
                _ = process.wait_for(Option::is_none) => {}
                () = self.accept(&listener) => {}
            }
            // A child that another thread is starting shares this socket for a moment, and must not keep it listening.
            let _ = shutdown(&listener, Shutdown::Both);
        }
    }

    async fn accept(&self, listener: &TcpListener) {
        loop {
            match listener.accept().await {
                Ok((socket, _)) => drop(tokio::spawn(self.clone().connect(socket))),
                Err(_) => sleep(ACCEPT_PAUSE).await,
            }
        }
    }

    async fn connect(mut self, mut near: TcpStream) -> Option<()> {
        let mut early = BytesMut::new();
        let caller = self.wait_until_connectable(&mut near, &mut early).await?;
        let mut far = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).await.ok()?;
        // Repeated connects to a free local port eventually give a socket that is connected to itself.
        (far.local_addr().ok()?.port() != self.port).then_some(())?;
        near.set_nodelay(true).and_then(|()| far.set_nodelay(true)).ok()?;

        let pump = |link| Pump { link, links: self.links.clone(), held: VecDeque::new(), held_bytes: 0 };
        let mut out = pump(caller.map(|caller| (caller, self.callee)));
        let back = pump(caller.map(|caller| (self.callee, caller)));
        if !early.is_empty() {
            out.hold(early.freeze());
        }
        let ((from_near, to_near), (from_far, to_far)) = (near.split(), far.split());
        tokio::join!(out.run(from_near, to_far), back.run(from_far, to_near));
        Some(())
    }

    /// Waits until a TCP handshake could pass both ways, and returns the calling node, if it is one. If the caller
    /// gives up before that, the callee never sees the connection.
    async fn wait_until_connectable(&mut self, near: &mut TcpStream, early: &mut BytesMut) -> Option<Option<i32>> {
        let mut caller = match self.caller {
            Caller::Node(id) => Some(id),
            Caller::Broker => None,
        };
        loop {
            if caller.is_none() {
                match hello::read(early) {
                    Some(CallerKind::Broker(id)) => caller = Some(id),
                    None if early.len() < READ_BYTES => {}
                    _ => return Some(None),
                }
            }
            if let Some(id) = caller {
                let links = self.links.borrow_and_update();
                if [(id, self.callee), (self.callee, id)].iter().all(|link| links.get(link) != Some(&LinkFault::Cut)) {
                    return Some(caller);
                }
            }
            early.reserve(SMALLEST_READ_BYTES);
            tokio::select! {
                biased;
                read = near.read_buf(early), if early.len() < HELD_BYTES => drop(read.ok().filter(|&count| count > 0)?),
                changed = self.links.changed() => changed.ok()?,
            }
        }
    }
}

impl Pump {
    /// Forwards bytes, until it has passed on the close.
    async fn run(mut self, mut from: ReadHalf<'_>, mut to: WriteHalf<'_>) {
        let mut buffer = BytesMut::new();
        let mut closed = false;
        loop {
            let fault = self.link.and_then(|link| self.links.borrow_and_update().get(&link).copied());
            let mut due = None;
            let mut blocked = false;
            while let Some((read_at, bytes)) = self.held.front_mut() {
                match fault {
                    Some(LinkFault::Cut) => break,
                    Some(LinkFault::Slow(delay)) if read_at.elapsed() < delay => {
                        due = Some(*read_at + delay);
                        break;
                    }
                    _ if bytes.is_empty() => return drop(to.shutdown().await),
                    _ => {}
                }
                let count = match to.try_write(bytes) {
                    Ok(count) => count,
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {
                        blocked = true;
                        break;
                    }
                    // The receiver is gone. The other direction reports that when its link allows.
                    Err(_) => bytes.len(),
                };
                bytes.advance(count);
                self.held_bytes -= count;
                if bytes.is_empty() {
                    self.held.pop_front();
                    self.held_bytes -= OVERHEAD_BYTES;
                }
            }
            if buffer.capacity() < SMALLEST_READ_BYTES {
                buffer.reserve(READ_BYTES);
            }
            tokio::select! {
                read = from.read_buf(&mut buffer), if !closed && self.held_bytes < HELD_BYTES => {
                    closed = !read.is_ok_and(|count| count > 0);
                    if closed && fault == Some(LinkFault::Cut) {
                        // The sender is gone, so these bytes would never be retransmitted.
                        self.held.clear();
                    }
                    self.hold(buffer.split().freeze());
                }
                _ = to.writable(), if blocked => {}
                () = async { sleep_until(due.unwrap_or_else(Instant::now)).await }, if due.is_some() => {}
                changed = self.links.changed() => if changed.is_err() { return },
            }
        }
    }

    fn hold(&mut self, bytes: Bytes) {
        self.held_bytes += bytes.len() + OVERHEAD_BYTES;
        self.held.push_back((Instant::now(), bytes));
    }
}
