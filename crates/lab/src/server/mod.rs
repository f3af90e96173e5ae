//! The lab's HTTP server, on loopback: the fault API, and the page with its buttons.

mod api;
mod demo;
mod lesson;
mod origin_check;
mod page_controller;
mod timeline;

use std::sync::Arc;

use axum::middleware::from_fn;
use highwater_page::Records;
use tokio_util::task::AbortOnDropHandle;

use self::page_controller::PageController;
use crate::description::brokers;
use crate::ports::Port;
use crate::{Cluster, Error};

/// A bound port for a [`Server`]. Binding it first reveals a clash before any node has started.
pub struct BoundPort(std::net::TcpListener);

/// The lab's HTTP server. Dropping it kills the cluster's nodes.
pub struct Server {
    address: String,
    page_controller: Arc<PageController>,
    _task: AbortOnDropHandle<()>,
}

impl BoundPort {
    /// Binds the port. Port 0 picks a free one.
    pub fn open(port: u16) -> Result<Self, Error> {
        let claimed = if port == 0 { Port::free() } else { Port::fixed(port) };
        claimed.and_then(Port::listen).map(Self)
    }
}

impl Server {
    pub fn start(cluster: Cluster, BoundPort(listener): BoundPort) -> Result<Self, Error> {
        let refused = || Error::io("serve the lab");
        let address = format!("localhost:{}", listener.local_addr().map_err(refused())?.port());
        let listener = tokio::net::TcpListener::from_std(listener).map_err(refused())?;
        let page_controller = Arc::new(PageController::new(cluster));
        let watched = page_controller.clone();
        let locate = move || brokers(&watched.shown());
        let routes = highwater_page::routes(Default::default(), locate.clone())
            .merge(highwater_page::view_routes(Default::default(), Records::Shown, locate))
            .merge(api::routes(page_controller.main_cluster.clone()))
            .merge(page_controller.routes())
            .layer(from_fn(origin_check::admit));
        // axum retries every error of the listener, and so never returns.
        let task = tokio::spawn(async move { drop(axum::serve(listener, routes).await) });
        Ok(Self { address, page_controller, _task: AbortOnDropHandle::new(task) })
    }

    /// Its `host:port`.
    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn cluster(&self) -> &Cluster {
        &self.page_controller.main_cluster
    }

    /// Stops the nodes cleanly.
    pub async fn shutdown(self) -> Result<(), Error> {
        self._task.abort();
        self.page_controller.clear();
        self.page_controller.main_cluster.stop_all().await
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // An open connection may keep the cluster itself from being dropped.
        self.page_controller.clear();
        self.page_controller.main_cluster.kill_now();
    }
}
