//! A running cluster, and the operations on its nodes.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use rustix::process::Signal;
use tokio::time::{Instant, sleep, timeout};

use crate::client_relay::{ClientRelays, RelayThread};
use crate::membership::Membership;
use crate::network::Network;
use crate::traffic::Recorder;
use crate::{Error, Exit, Node, Role, probe};

/// This is long enough to recover large logs on a busy machine.
pub(crate) const WAIT_LIMIT: Duration = Duration::from_secs(120);
const PROBE_TIMEOUT: Duration = Duration::from_millis(500);
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A kill is answered when its process has ended, so that is looked for often.
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// The polling interval of a watch that lasts as long as the cluster.
const WATCH_INTERVAL: Duration = Duration::from_millis(100);

/// A cluster of child processes on loopback. Dropping it kills them, and deletes its directory if that is temporary.
/// They also end if this process is killed.
#[derive(Debug)]
pub struct Cluster {
    /// This drops first, which ends every fault that a request has fired, and so every other handle to `shared`.
    _relay_thread: Option<RelayThread>,
    pub(crate) shared: Arc<Shared>,
}

/// A way back to a cluster that does not keep it running.
#[derive(Clone, Debug)]
pub(crate) struct WeakCluster(Weak<Shared>);

#[derive(Debug)]
pub(crate) struct Shared {
    pub membership: Membership,
    pub network: Network,
    pub client_relays: ClientRelays,
    pub recorder: Arc<Recorder>,
    pub throttles: crate::throttles::Throttles,
    /// How long the nodes' settings let a fault go unnoticed.
    pub detection_time: Duration,
    /// The `coordinator:` and `transaction-coordinator:` targets whose name a coordinator has confirmed, since one that
    /// is paused or hangs cannot be asked again.
    pub confirmed_targets: Mutex<BTreeSet<String>>,
}

impl Cluster {
    /// Returns every broker's address, as a client's `bootstrap.servers`.
    pub fn bootstrap_servers(&self) -> String {
        self.with_role(Role::Broker).map(Node::address).collect::<Vec<_>>().join(",")
    }

    /// Returns the brokers and then the controllers that it has now, by id.
    pub fn nodes(&self) -> &[Node] {
        self.shared.membership.nodes()
    }

    /// Returns the node with this id.
    pub fn node(&self, id: i32) -> Result<&Node, Error> {
        self.nodes().iter().find(|node| node.id() == id).ok_or(Error::UnknownNode(id))
    }

    /// Returns the directory that holds every node's files.
    pub fn directory(&self) -> &Path {
        &self.shared.membership.directory.path
    }

    /// Waits until each broker that runs and is not paused shows all those brokers to its clients. It fails if a node
    /// has ended by itself, and after two minutes.
    pub async fn ready(&self) -> Result<(), Error> {
        let deadline = Instant::now() + WAIT_LIMIT;
        loop {
            let unready = self.first_unready().await;
            if let Some(exit) = self.unexpected_exit() {
                return Err(Error::Exited(exit));
            }
            match unready {
                None => return Ok(()),
                Some(node) if Instant::now() > deadline => return Err(timed_out(node, "get ready")),
                Some(_) => sleep(POLL_INTERVAL).await,
            }
        }
    }

    /// Waits for a node to exit unexpectedly, meaning not through this value. Each exit is reported once. This is
    /// cancel-safe.
    pub async fn exited(&self) -> Exit {
        loop {
            if let Some(exit) = self.unexpected_exit() {
                return exit;
            }
            sleep(WATCH_INTERVAL).await;
        }
    }

    /// Stops every node cleanly: first the brokers, which need the controllers to do so.
    pub async fn shutdown(self) -> Result<(), Error> {
        self.stop_all().await
    }

    pub(crate) fn stop_all(&self) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(async move {
            self.heal().await?;
            // These fail only for nodes that do not run.
            self.nodes().iter().for_each(|node| drop(node.signal(Signal::CONT)));
            let mut outcome = Ok(());
            for role in [Role::Broker, Role::Controller] {
                let stopping: Vec<_> = self.with_role(role).filter(|node| ask_to_stop(node).is_ok()).collect();
                for node in stopping {
                    outcome = outcome.and(stopped(node).await);
                }
            }
            outcome
        })
    }

    pub(crate) fn new(
        membership: Membership,
        network: Network,
        client_relays: ClientRelays,
        relay_thread: RelayThread,
        detection_time: Duration,
    ) -> Self {
        let recorder = Arc::<Recorder>::default();
        client_relays.state.observers.write().push(recorder.clone());
        let shared = Shared {
            membership,
            network,
            client_relays,
            recorder,
            throttles: Default::default(),
            detection_time,
            confirmed_targets: Mutex::default(),
        };
        Self { _relay_thread: Some(relay_thread), shared: Arc::new(shared) }
    }

    pub(crate) fn downgrade(&self) -> WeakCluster {
        WeakCluster(Arc::downgrade(&self.shared))
    }

    /// Kills the nodes, as dropping the cluster does.
    pub(crate) fn kill_now(&self) {
        self.nodes().iter().for_each(Node::kill_now);
    }

    pub(crate) fn with_role(&self, role: Role) -> impl Iterator<Item = &Node> {
        self.nodes().iter().filter(move |node| node.role() == role)
    }

    /// Returns the names of the brokers' racks, in order.
    pub(crate) fn racks(&self) -> Vec<&str> {
        BTreeSet::from_iter(self.nodes().iter().filter_map(Node::rack)).into_iter().collect()
    }

    pub(crate) fn unexpected_exit(&self) -> Option<Exit> {
        self.nodes().iter().find_map(|node| node.take_exit(false))
    }

    fn first_unready(&self) -> BoxFuture<'_, Option<&Node>> {
        Box::pin(async move {
            let brokers: Vec<_> = self.with_role(Role::Broker).filter(|node| node.should_answer()).collect();
            for &broker in &brokers {
                let Ok(Some(listed)) = timeout(PROBE_TIMEOUT, probe::listed_brokers(broker.advertised_port())).await
                else {
                    return Some(broker);
                };
                broker.mark_answered();
                if let Some(missing) = brokers.iter().find(|other| !listed.contains(&other.id())) {
                    return Some(missing);
                }
            }
            None
        })
    }
}

impl WeakCluster {
    pub fn upgrade(&self) -> Option<Cluster> {
        Some(Cluster { _relay_thread: None, shared: self.0.upgrade()? })
    }
}

/// Stops a node with SIGTERM, and waits until it has ended.
pub(crate) async fn stop(node: &Node) -> Result<(), Error> {
    ask_to_stop(node)?;
    stopped(node).await
}

fn ask_to_stop(node: &Node) -> Result<(), Error> {
    node.signal(Signal::CONT)?;
    node.signal(Signal::TERM)
}

async fn stopped(node: &Node) -> Result<(), Error> {
    match ended(node).await? {
        // A node that had only just started dies of the signal itself.
        Some(exit) if exit.status().code().is_some_and(|code| code != 0) => Err(Error::Exited(exit)),
        _ => Ok(()),
    }
}

/// Returns `None` if another caller saw the end first.
pub(crate) async fn ended(node: &Node) -> Result<Option<Exit>, Error> {
    let deadline = Instant::now() + WAIT_LIMIT;
    let pid = node.pid();
    while pid.is_some() && node.pid() == pid {
        if Instant::now() > deadline {
            return Err(timed_out(node, "stop"));
        }
        sleep(EXIT_POLL_INTERVAL).await;
    }
    Ok(node.take_exit(true))
}

/// Waits until SIGSTOP has taken effect. On a busy machine, a node may answer requests for a while after it was sent.
pub(crate) async fn paused(node: &Node) -> Result<(), Error> {
    let deadline = Instant::now() + WAIT_LIMIT;
    while node.is_pausing() {
        if Instant::now() > deadline {
            return Err(timed_out(node, "pause"));
        }
        sleep(EXIT_POLL_INTERVAL).await;
    }
    Ok(())
}

fn timed_out(node: &Node, action: &'static str) -> Error {
    Error::TimedOut { node: node.id(), action, waited: WAIT_LIMIT, log: node.log_file() }
}
