//! Real TCP.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::future::BoxFuture;
use highwater_metadata::Address;
use socket2::{Domain, SockRef, TcpKeepalive, Type};
use tokio::net::{TcpListener, TcpStream, lookup_host};

use super::Os;
use crate::net::{Listener, Net, Socket};

/// The backlog is large because all clients of a failed broker reconnect at once. The kernel lowers it to its own
/// limit.
const BACKLOG: i32 = 4096;
/// TCP keepalive only frees the sockets of vanished peers. Each protocol has its own, much shorter timeouts.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(60));
/// Few nodes have so many descriptors open, and a table of this size is still small.
const HIGH_DESCRIPTOR: RawFd = 4000;

/// Returns a second descriptor with a high number, unless the limit on open files is too low for one.
///
/// Linux closes the files of a killed process from the highest descriptor down. So the peer of a socket that has this
/// one hears of the death before the clients do.
pub fn high_descriptor(file: impl AsFd) -> Option<OwnedFd> {
    rustix::io::fcntl_dupfd_cloexec(file, HIGH_DESCRIPTOR).ok()
}

/// Limits what the kernel queues for a socket beyond what is on its way. Only Linux can do that.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub fn limit_unsent_bytes(socket: &dyn Socket, bytes: u32) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    if let Some(socket) = socket.as_tcp() {
        SockRef::from(socket).set_tcp_notsent_lowat(bytes)?;
    }
    Ok(())
}

impl Net for Os {
    fn resolve<'a>(&'a self, address: &'a Address) -> BoxFuture<'a, io::Result<Vec<SocketAddr>>> {
        Box::pin(async move { Ok(lookup_host((address.host.as_str(), address.port)).await?.collect()) })
    }

    fn connect(&self, address: SocketAddr) -> BoxFuture<'_, io::Result<Box<dyn Socket>>> {
        Box::pin(async move {
            let socket = TcpStream::connect(address).await?;
            // Repeated connects to a free local port eventually give a socket that is connected to itself, which
            // occupies the port.
            if socket.local_addr()? == address {
                SockRef::from(&socket).set_linger(Some(Duration::ZERO))?;
                return Err(io::ErrorKind::ConnectionRefused.into());
            }
            tune(socket)
        })
    }

    fn bind(&self, address: &Address) -> io::Result<Box<dyn Listener>> {
        let mut failure = io::Error::other("the name has no address");
        for candidate in candidates(address)? {
            match listen(candidate) {
                Ok(listener) => return Ok(Box::new(listener)),
                // Trying the next address would share the port with another program, each on one address of the name.
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => return Err(error),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }
}

impl Listener for TcpListener {
    fn local_addr(&self) -> io::Result<SocketAddr> {
        TcpListener::local_addr(self)
    }

    fn poll_accept(&mut self, task: &mut Context<'_>) -> Poll<io::Result<(Box<dyn Socket>, SocketAddr)>> {
        loop {
            let (socket, peer) = ready!(TcpListener::poll_accept(self, task))?;
            // This fails only if the peer has gone already, which is no failure of the listener.
            if let Ok(socket) = tune(socket) {
                return Poll::Ready(Ok((socket, peer)));
            }
        }
    }
}

fn tune(socket: TcpStream) -> io::Result<Box<dyn Socket>> {
    socket.set_nodelay(true)?;
    SockRef::from(&socket).set_tcp_keepalive(&KEEPALIVE)?;
    Ok(Box::new(socket))
}

fn candidates(Address { host, port }: &Address) -> io::Result<Vec<SocketAddr>> {
    if host.is_empty() {
        return Ok(vec![(Ipv6Addr::UNSPECIFIED, *port).into(), (Ipv4Addr::UNSPECIFIED, *port).into()]);
    }
    let mut resolved: Vec<_> = (host.as_str(), *port).to_socket_addrs()?.collect();
    // As in Kafka, and so as its clients expect, a name means its IPv4 address if it has one.
    resolved.sort_by_key(SocketAddr::is_ipv6);
    Ok(resolved)
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = socket2::Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}
