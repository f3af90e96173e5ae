//! The lab's HTTP server, on loopback: the fault API, and the page with its buttons.

mod api;
mod bench;
mod demo;
mod guard;
mod lesson;

use std::sync::Arc;

use axum::middleware::from_fn;
use highwater_metadata::NodeId;
use tokio_util::task::AbortOnDropHandle;

use self::bench::Bench;
use crate::ports::Port;
use crate::{Cluster, Error, Role};

/// A port for a [`Server`]. Taking it first means that a clash shows before any node has started.
pub struct Door(std::net::TcpListener);

/// Dropping it kills the cluster's nodes.
pub struct Server {
    address: String,
    bench: Arc<Bench>,
    _task: AbortOnDropHandle<()>,
}

impl Door {
    /// Port 0 is any free one.
    pub fn open(port: u16) -> Result<Self, Error> {
        let claimed = if port == 0 { Port::free() } else { Port::fixed(port) };
        claimed.and_then(Port::listen).map(Self)
    }
}

impl Server {
    pub fn start(cluster: Cluster, Door(listener): Door) -> Result<Self, Error> {
        let refused = || Error::io("serve the lab");
        let address = format!("localhost:{}", listener.local_addr().map_err(refused())?.port());
        let listener = tokio::net::TcpListener::from_std(listener).map_err(refused())?;
        let bench = Arc::new(Bench::new(cluster));
        let watched = bench.clone();
        let page = highwater_page::routes(Default::default(), move || {
            watched.shown().with_role(Role::Broker).map(|node| (NodeId(node.id()), node.address())).collect()
        });
        let routes = page.merge(api::routes(bench.home.clone())).merge(bench.routes()).layer(from_fn(guard::admit));
        // It retries every error of the listener, and so never returns.
        let task = tokio::spawn(async move { drop(axum::serve(listener, routes).await) });
        Ok(Self { address, bench, _task: AbortOnDropHandle::new(task) })
    }

    /// Its `host:port`.
    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn cluster(&self) -> &Cluster {
        &self.bench.home
    }

    /// Stops the nodes cleanly.
    pub async fn shutdown(self) -> Result<(), Error> {
        self._task.abort();
        self.bench.clear();
        self.bench.home.stop_all().await
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // An open connection may keep the cluster itself from being dropped.
        self.bench.clear();
        self.bench.home.abandon();
    }
}
