//! The seam through which a client opens its connections.

use std::fmt::Debug;
use std::io;
use std::panic::RefUnwindSafe;

use futures_util::future::BoxFuture;
use highwater_security::Socket;
use tokio::net::TcpStream;

/// Opens connections. Highwater's simulator has its own. This is no part of the public API.
pub trait Dialer: Debug + Send + Sync + RefUnwindSafe {
    /// Connects to `HOST:PORT`. The caller sets the time limit.
    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Socket>>>;
}

#[derive(Debug)]
pub(crate) struct TcpDialer;

impl Dialer for TcpDialer {
    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Socket>>> {
        Box::pin(async move {
            let unresolved = |error| io::Error::new(io::ErrorKind::NotFound, error);
            let resolved: Vec<_> = tokio::net::lookup_host(address).await.map_err(unresolved)?.collect();
            let socket = TcpStream::connect(&resolved[..]).await?;
            socket.set_nodelay(true)?;
            Ok(Box::new(socket) as _)
        })
    }
}
