//! The seam for the network.

use std::io;
use std::net::SocketAddr;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use highwater_metadata::Address;
pub use highwater_security::Socket;

/// Errors are those of the operating system. Failover depends on telling a refused connection from a silent host.
pub trait Net: Send + Sync {
    fn resolve<'a>(&'a self, address: &'a Address) -> BoxFuture<'a, io::Result<Vec<SocketAddr>>>;

    /// Opens a connection. The caller sets the time limit.
    fn connect(&self, address: SocketAddr) -> BoxFuture<'_, io::Result<Box<dyn Socket>>>;

    /// Starts to listen, for the current runtime. An empty host means every interface. This may block.
    fn bind(&self, address: &Address) -> io::Result<Box<dyn Listener>>;
}

pub trait Listener: Send + Sync {
    fn local_addr(&self) -> io::Result<SocketAddr>;

    /// Polls for a connection and the address of its peer.
    fn poll_accept(&mut self, task: &mut Context<'_>) -> Poll<io::Result<(Box<dyn Socket>, SocketAddr)>>;
}

impl dyn Listener {
    /// This is safe to cancel.
    pub async fn accept(&mut self) -> io::Result<(Box<dyn Socket>, SocketAddr)> {
        std::future::poll_fn(|task| self.poll_accept(task)).await
    }
}
