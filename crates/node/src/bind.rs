//! Opening a node's listening sockets.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};

use highwater_metadata::Address;
use socket2::{Domain, Socket, Type};

/// The backlog is large because all clients of a failed broker reconnect at once. The kernel lowers it to its own
/// limit.
const BACKLOG: i32 = 4096;

#[derive(Debug, thiserror::Error)]
pub enum BindError {
    #[error("cannot listen on {address}: the port is in use; stop the program that has it, or change {setting}")]
    InUse { setting: &'static str, address: Address },
    #[error(
        "cannot listen on {address}: {source}; in {setting}, give a host of this machine and a port that you may use"
    )]
    Other { setting: &'static str, address: Address, source: io::Error },
}

/// Binds a non-blocking socket at `address`, which comes from `setting`. An empty host means every interface.
pub(crate) fn bind(setting: &'static str, address: &Address) -> Result<TcpListener, BindError> {
    candidates(address).and_then(first_that_opens).map_err(|source| match source.kind() {
        io::ErrorKind::AddrInUse => BindError::InUse { setting, address: address.clone() },
        _ => BindError::Other { setting, address: address.clone(), source },
    })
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

fn first_that_opens(candidates: Vec<SocketAddr>) -> io::Result<TcpListener> {
    let mut failure = io::Error::other("the name has no address");
    for candidate in candidates {
        match open(candidate) {
            // Trying the next address would share the port with another program, each on one address of the same name.
            Err(error) if error.kind() != io::ErrorKind::AddrInUse => failure = error,
            outcome => return outcome,
        }
    }
    Err(failure)
}

fn open(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}
