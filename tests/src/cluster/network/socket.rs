//! The network as one process sees it.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use std::{fmt, future};

use bytes::Buf;
use futures_util::future::BoxFuture;
use highwater_env::net::{Listener, Net, Socket};
use highwater_metadata::Address;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::mpsc;
use tokio::time::sleep;

use super::connection::Connection;
use super::{Incoming, LinkFault, Links, Network, State};
use crate::cluster::host::Halt;

/// An attempt to connect that gets no answer is repeated this often.
const CONNECT_INTERVAL: Duration = Duration::from_secs(1);
const FIRST_LOCAL_PORT: u16 = 32768;

/// Host names must be IP addresses.
pub struct Interface {
    pub network: Network,
    pub ip: IpAddr,
    pub halt: Halt,
}

struct Port {
    address: SocketAddr,
    incoming: mpsc::UnboundedReceiver<Incoming>,
    halt: Halt,
}

pub struct Endpoint {
    network: Network,
    connection: u64,
    side: usize,
    halt: Halt,
}

impl Interface {
    /// Returns how long the handshake takes, or nothing if it gets no answer.
    fn handshake_time(&self, peer: IpAddr) -> Option<Duration> {
        let links = &mut self.network.0.lock().links;
        let is_answered = links.carries(self.ip, peer) && links.carries(peer, self.ip);
        is_answered.then(|| links.draw_arrival(self.ip, peer) + links.draw_arrival(peer, self.ip) - 2 * links.now)
    }

    fn open(&self, address: SocketAddr) -> io::Result<Box<dyn Socket>> {
        let mut state = self.network.0.lock();
        let is_refused = state.links.has(self.ip, address.ip(), LinkFault::Refuse);
        let listener = state.listeners.get(&address).filter(|_| !is_refused).cloned();
        let listener = listener.ok_or(ErrorKind::ConnectionRefused)?;
        state.connections_opened += 1;
        let connection = state.connections_opened;
        state.connections.insert(connection, Connection::new([self.ip, address.ip()]));
        drop(state);

        let endpoint = |side, halt| Endpoint { network: self.network.clone(), connection, side, halt };
        let near = Box::new(endpoint(0, self.halt.clone()));
        let own = SocketAddr::new(self.ip, FIRST_LOCAL_PORT | connection as u16);
        listener.send((endpoint(1, Halt::default()), own)).map_err(|_| ErrorKind::ConnectionRefused)?;
        Ok(near)
    }
}

impl Net for Interface {
    fn resolve<'a>(&'a self, address: &'a Address) -> BoxFuture<'a, io::Result<Vec<SocketAddr>>> {
        Box::pin(async { Ok(vec![SocketAddr::new(address.host.parse().map_err(io::Error::other)?, address.port)]) })
    }

    fn connect(&self, address: SocketAddr) -> BoxFuture<'_, io::Result<Box<dyn Socket>>> {
        Box::pin(async move {
            loop {
                let time = self.handshake_time(address.ip());
                if time != Some(Duration::ZERO) {
                    sleep(time.unwrap_or(CONNECT_INTERVAL)).await;
                }
                if self.halt.is_set() {
                    return future::pending().await;
                }
                if time.is_some() && self.handshake_time(address.ip()).is_some() {
                    return self.open(address);
                }
            }
        })
    }

    fn bind(&self, Address { host, port }: &Address) -> io::Result<Box<dyn Listener>> {
        if !host.is_empty() && host.parse() != Ok(self.ip) {
            return Err(ErrorKind::AddrNotAvailable.into());
        }
        let address = SocketAddr::new(self.ip, *port);
        let listeners = &mut self.network.0.lock().listeners;
        if listeners.get(&address).is_some_and(|listener| !listener.is_closed()) {
            return Err(ErrorKind::AddrInUse.into());
        }
        let (listener, incoming) = mpsc::unbounded_channel();
        listeners.insert(address, listener);
        Ok(Box::new(Port { address, incoming, halt: self.halt.clone() }))
    }
}

impl Listener for Port {
    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.address)
    }

    fn poll_accept(&mut self, task: &mut Context<'_>) -> Poll<io::Result<(Box<dyn Socket>, SocketAddr)>> {
        let Some((mut endpoint, peer)) = ready!(self.incoming.poll_recv(task)) else {
            return Poll::Ready(Err(ErrorKind::NetworkDown.into()));
        };
        endpoint.halt = self.halt.clone();
        Poll::Ready(Ok((Box::new(endpoint), peer)))
    }
}

impl Endpoint {
    /// Works on the connection. A process that has halted waits for ever instead.
    fn poll<T>(&self, work: impl FnOnce(&mut Connection, &mut Links) -> Poll<T>) -> Poll<T> {
        let State { connections, links, .. } = &mut *self.network.0.lock();
        match connections.get_mut(&self.connection) {
            Some(connection) if !self.halt.is_set() => work(connection, links),
            _ => Poll::Pending,
        }
    }
}

impl Socket for Endpoint {
    fn poll_readable(&mut self, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_peek(task).map(|_| Ok(()))
    }

    fn poll_peek(&mut self, task: &mut Context<'_>) -> Poll<io::Result<Option<u8>>> {
        self.poll(|connection, _| connection.poll_received(self.side, task).map_ok(|bytes| bytes.first().copied()))
    }

    fn as_tcp(&self) -> Option<&tokio::net::TcpStream> {
        None
    }
}

impl AsyncRead for Endpoint {
    fn poll_read(self: Pin<&mut Self>, task: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.poll(|connection, _| {
            let received = ready!(connection.poll_received(self.side, task))?;
            let length = received.len().min(buffer.remaining());
            buffer.put_slice(&received[..length]);
            received.advance(length);
            connection.wake_writer(1 - self.side);
            Poll::Ready(Ok(()))
        })
    }
}

impl AsyncWrite for Endpoint {
    fn poll_write(self: Pin<&mut Self>, task: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let length = ready!(self.poll(|connection, links| connection.poll_write(self.side, task, bytes, links)))?;
        let mut state = self.network.0.lock();
        let context = (state.links.now.as_millis() as u64) << 24 ^ self.connection;
        state.checksum = crc32c::crc32c_append(state.checksum, &context.to_le_bytes());
        state.checksum = crc32c::crc32c_append(state.checksum, &bytes[..length]);
        Poll::Ready(Ok(length))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(|connection, links| {
            connection.shut_down(self.side, links);
            Poll::Ready(Ok(()))
        })
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let State { connections, links, .. } = &mut *self.network.0.lock();
        if let Some(connection) = connections.get_mut(&self.connection).filter(|_| !self.halt.is_set()) {
            connection.close(self.side, links);
        }
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "side {} of connection {}", self.side, self.connection)
    }
}
