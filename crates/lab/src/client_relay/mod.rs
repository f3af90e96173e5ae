//! The relays between clients and brokers. They understand Kafka's framing, so a fault can hit one chosen request.
//!
//! Each broker advertises its relay's port. With no fault in force, a relay passes every frame on as it is.

mod append_watch;
mod armed;
mod connection;
mod error_response;
mod exchange;
mod fetch_sessions;
mod frames;
mod links;
mod listener;
mod names;
mod open_exchanges;
mod request;
mod rule;
#[cfg(test)]
mod tests;
mod topics;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::{fmt, thread};

use parking_lot::RwLock;
use rustix::process::Pid;
use tokio::sync::{mpsc, oneshot, watch};

pub use self::armed::ArmedFault;
use self::armed::ArmedFaults;
pub use self::exchange::ADMIN_CLIENT_ID;
pub(crate) use self::exchange::{CHECKER_CLIENT_ID, Exchange, ExchangeObserver, LAB_CLIENT_ID, Outcome};
pub(crate) use self::fetch_sessions::FetchPosition;
use self::fetch_sessions::FetchSessions;
use self::frames::MemoryPool;
use self::links::ClientLinks;
pub(crate) use self::links::{ClientLink, Direction};
use self::listener::PortCheck;
pub(crate) use self::names::{api_name, error_name, parse_api, parse_error};
pub use self::request::read_request;
pub(crate) use self::rule::{Action, Callback, Filter};
pub use self::rule::{HeldRequest, Moment, Release, RequestRule};
pub(crate) use self::topics::APIS_WITH_TOPICS;
use self::topics::MetadataCache;
use crate::Error;
use crate::fault_history::FaultHistory;

/// The loopback ports of one relay.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// The broker's id.
    pub broker: i32,
    /// The port that clients connect to.
    pub port: u16,
    /// The port that the broker listens on.
    pub broker_port: u16,
}

/// The thread that runs the relays. It is not that of the relays between nodes, so no client's load delays a heartbeat.
/// Dropping it closes every port and connection.
#[derive(Debug)]
pub struct RelayThread {
    stop: Option<oneshot::Sender<()>>,
    thread: Option<thread::JoinHandle<()>>,
}

/// A cluster's relays.
#[derive(Debug)]
pub(crate) struct ClientRelays {
    pub state: Arc<RelayState>,
    relays: RwLock<Vec<Arc<Relay>>>,
    runtime: tokio::runtime::Handle,
}

/// What the relays have in common.
#[derive(Default)]
pub(crate) struct RelayState {
    pub faults: ArmedFaults,
    pub links: ClientLinks,
    pub history: FaultHistory,
    pub observers: RwLock<Vec<Arc<dyn ExchangeObserver>>>,
    metadata: Arc<MetadataCache>,
    /// How many connections there have been.
    connections: AtomicU64,
}

#[derive(Debug)]
struct Relay {
    route: Route,
    state: Arc<RelayState>,
    port_checks: mpsc::UnboundedSender<PortCheck>,
    request_memory: MemoryPool,
    response_memory: MemoryPool,
    fetch_sessions: FetchSessions,
}

/// Starts relays for brokers that no [`Cluster`](crate::Cluster) runs. They take no faults.
pub fn start_relays(routes: &[Route]) -> Result<RelayThread, Error> {
    Ok(ClientRelays::start(routes)?.1)
}

impl ClientRelays {
    pub fn start(routes: &[Route]) -> Result<(Self, RelayThread), Error> {
        let refused = || Error::io("start the relays");
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(refused())?;
        let relays = Self { state: Arc::default(), relays: RwLock::default(), runtime: runtime.handle().clone() };
        routes.iter().for_each(|&route| relays.add(route));
        let (stop, stopped) = oneshot::channel();
        let thread = thread::Builder::new().name("client-relays".into()).spawn(move || drop(runtime.block_on(stopped)));
        Ok((relays, RelayThread { stop: Some(stop), thread: Some(thread.map_err(refused())?) }))
    }

    pub fn add(&self, route: Route) {
        let (port_checks, checks) = mpsc::unbounded_channel();
        let relay = Arc::new(Relay {
            route,
            state: self.state.clone(),
            port_checks,
            request_memory: MemoryPool::default(),
            response_memory: MemoryPool::default(),
            fetch_sessions: FetchSessions::default(),
        });
        self.runtime.spawn(listener::run(relay.clone(), checks));
        self.relays.write().push(relay);
    }

    /// Closes the port of a broker's relay whenever its process ends, also if the lab did not end it.
    pub fn follow_process(&self, broker: i32, mut process: watch::Receiver<Option<Pid>>) {
        let Some(relay) = self.relay(broker) else { return };
        tokio::spawn(async move {
            while process.changed().await.is_ok() {
                relay.check_port().await;
            }
        });
    }

    /// Closes the port of a broker's relay, if the broker has closed its own.
    pub async fn check_port(&self, broker: i32) {
        if let Some(relay) = self.relay(broker) {
            relay.check_port().await;
        }
    }

    fn relay(&self, broker: i32) -> Option<Arc<Relay>> {
        self.relays.read().iter().find(|relay| relay.route.broker == broker).cloned()
    }
}

impl Relay {
    async fn check_port(&self) {
        let (check, done) = oneshot::channel();
        let _ = self.port_checks.send(check);
        let _ = done.await;
    }
}

impl Drop for RelayThread {
    fn drop(&mut self) {
        self.stop = None;
        // A callback that owns the cluster can drop it on the relays' thread, which cannot wait for itself.
        if let Some(thread) = self.thread.take().filter(|thread| thread.thread().id() != thread::current().id()) {
            let _ = thread.join();
        }
    }
}

impl fmt::Debug for RelayState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RelayState").field("faults", &self.faults).field("links", &self.links).finish_non_exhaustive()
    }
}
