//! Connects the Rust client to the network in memory.

use std::net::SocketAddr;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::{fmt, io};

use futures_util::future::BoxFuture;
use highwater_client::Dialer;
use highwater_env::net::{Net, Socket};

struct SimulatedDialer(AssertUnwindSafe<Arc<dyn Net>>);

pub fn dialer(net: Arc<dyn Net>) -> Arc<dyn Dialer> {
    Arc::new(SimulatedDialer(AssertUnwindSafe(net)))
}

impl Dialer for SimulatedDialer {
    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Socket>>> {
        Box::pin(async move { self.0.connect(address.parse::<SocketAddr>().map_err(io::Error::other)?).await })
    }
}

impl fmt::Debug for SimulatedDialer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SimulatedDialer").finish_non_exhaustive()
    }
}
