//! Ports that stay reserved for a node while it is down.

use std::io;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::ops::Range;

use crate::Error;

/// This range is below the ephemeral ports of outgoing connections.
const FREE_RANGE: Range<u16> = 10_000..19_000;
const ATTEMPTS: usize = 1000;

/// A TCP port on loopback. The UDP port of the same number is held meanwhile, which is how the clusters of all
/// processes keep out of each other's way.
#[derive(Debug)]
pub(crate) struct Port {
    pub number: u16,
    _claim: UdpSocket,
}

impl Port {
    pub fn fixed(number: u16) -> Result<Self, Error> {
        Self::claim(number).map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => Error::PortInUse(number),
            _ => Error::io(format!("listen on port {number}"))(error),
        })
    }

    pub fn free() -> Result<Self, Error> {
        let mut claimed = Self::claim(fastrand::u16(FREE_RANGE));
        for _ in 0..ATTEMPTS {
            claimed = claimed.or_else(|_| Self::claim(fastrand::u16(FREE_RANGE)));
        }
        claimed.map_err(Error::io("find a free port"))
    }

    /// Listens on the port. The listening socket reserves the port by itself, so this releases the UDP claim.
    pub fn listen(self) -> Result<TcpListener, Error> {
        self.listen_for_now()
    }

    /// Listens on the port, which stays reserved when the listener is closed.
    pub fn listen_for_now(&self) -> Result<TcpListener, Error> {
        let bound = TcpListener::bind((Ipv4Addr::LOCALHOST, self.number));
        let bound = bound.and_then(|listener| listener.set_nonblocking(true).map(|()| listener));
        bound.map_err(Error::io(format!("listen on port {}", self.number)))
    }

    fn claim(number: u16) -> io::Result<Self> {
        let claim = UdpSocket::bind((Ipv4Addr::LOCALHOST, number))?;
        let probe = TcpListener::bind((Ipv4Addr::LOCALHOST, number))?;
        // A child that another thread is starting shares this socket for a moment, and must not keep it listening.
        // Only Linux can do this to a listening socket.
        let _ = rustix::net::shutdown(&probe, rustix::net::Shutdown::Both);
        Ok(Self { number, _claim: claim })
    }
}
