//! Client connections: accepting them, finding out who is calling, and moving frames in and out.

mod closed;
mod config;
mod connection;
mod gate;
mod input;
mod ledger;
mod login;
mod memory;
mod transport;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use highwater_log::Storage;
use highwater_proto::channel;
use highwater_proto::login::{self as node_login, Visitor};
use highwater_security::{Guard, Stream};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

use self::closed::Closed;
pub use self::config::NetworkConfig;
use self::connection::Connection;
pub use self::gate::Gate;
use self::gate::Pass;
use self::transport::Transport;
use crate::api::{ApiServices, Caller};
use crate::replication::NodeSocket;

/// How long a connection waits for a starting broker. Then it is closed, so that the client tries another.
const START_PATIENCE: Duration = Duration::from_secs(2);
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(60);

/// One listener.
pub struct Entrance {
    pub services: Arc<ApiServices>,
    /// Its open segments give up their file descriptors when the process runs out.
    pub storage: Storage,
    pub gate: Arc<Gate>,
    pub name: Arc<str>,
    pub guard: Arc<Guard>,
    /// Where the connections of other brokers go, if this is their listener.
    pub nodes: Option<mpsc::Sender<NodeSocket>>,
}

/// A connection past its TLS handshake, if it had one.
enum Arrival {
    Client {
        stream: Stream,
        user: String,
    },
    /// It has been let in as a node, and speaks gRPC from here on.
    Node(Stream),
}

impl Entrance {
    /// Accepts connections for ever.
    pub async fn listen(self, listener: TcpListener) {
        let (this, mut quiet_until) = (Arc::new(self), Instant::now());
        loop {
            match listener.accept().await {
                Ok((socket, peer)) => this.take_in(socket, peer).await,
                Err(error) => {
                    // Most likely the process is out of descriptors, and open segments can give some up.
                    this.storage.release_files();
                    if Instant::now() >= quiet_until {
                        quiet_until = Instant::now() + COMPLAINT_INTERVAL;
                        warn!("listener {} cannot accept a connection: {error}", this.name);
                    }
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }

    /// Counts the socket before the next is accepted, so that a burst cannot go beyond the limits.
    async fn take_in(self: &Arc<Self>, socket: TcpStream, peer: SocketAddr) {
        let pass = self.gate.admit(peer.ip());
        let ticket = match &pass {
            Ok(_) => None,
            Err(_) if self.nodes.is_some() => Some(self.gate.lobby.ticket().await),
            Err(closed) => return closed.log(peer, &self.name),
        };
        let this = self.clone();
        self.services.env.spawn(async move {
            if let Err(closed) = this.run(socket, peer, pass).await {
                closed.log(peer, &this.name);
            }
            drop(ticket);
        });
    }

    async fn run(&self, socket: TcpStream, peer: SocketAddr, pass: Result<Pass, Closed>) -> Result<(), Closed> {
        let (gate, opened) = (&self.gate, Instant::now());
        // Boxed, like the connection below, so that the task is never as large as the two together.
        let arriving = Box::pin(self.arrive(socket, peer));
        let arrival = match &pass {
            Ok(_) if self.guard.is_plaintext() => {
                timeout(gate.config.idle_limit, arriving).await.map_err(|_| Closed::Idle)?
            }
            Ok(_) if self.guard.tls.is_some() => gate.handshakes.host(arriving).await.ok_or(Closed::SlowLogin)?,
            Ok(_) => timeout(gate.config.login_limit, arriving).await.map_err(|_| Closed::SlowLogin)?,
            // Clients must not be able to crowd out replication, so it gets a moment to show that it is a broker.
            Err(_) => gate.lobby.host(arriving).await.flatten(),
        };
        match (arrival, &self.nodes) {
            (Some(Arrival::Node(stream)), Some(nodes)) => {
                _ = nodes.send(NodeSocket::new(stream, gate.admit_node()?)).await;
                Ok(())
            }
            (Some(Arrival::Client { stream, user }), _) => {
                let _pass = pass?;
                let (services, listener) = (self.services.clone(), self.name.clone());
                let principal = format!("User:{user}").into();
                let caller = Caller { services, listener, peer, principal, known_topics: Default::default() };
                let account = gate.memory.account();
                let transport = Transport::new(stream, gate, &account)?;
                let connection = Connection::new(caller, &self.guard, transport);
                tokio::select! {
                    biased;
                    closed = Box::pin(connection.run(opened + gate.config.login_limit)) => Err(closed),
                    () = account.evicted() => Err(Closed::Memory),
                }
            }
            _ => pass.map(drop),
        }
    }

    async fn arrive(&self, socket: TcpStream, address: SocketAddr) -> Option<Arrival> {
        // Until then the broker has no users and no rules, and so it lets nobody in.
        timeout(START_PATIENCE, self.services.wait_until_ready()).await.ok()?;
        let (mut stream, user) = channel::accept(socket, address, &self.guard).await?;
        if self.nodes.is_none() || stream.peek().await.ok()?? != node_login::FIRST_BYTE {
            return Some(Arrival::Client { stream, user });
        }
        let (visitor, image) = (Visitor { stream: &mut stream, user, address }, self.services.view().image.clone());
        self.gate.doorkeeper.admits(visitor, &self.guard, &image).await.then_some(Arrival::Node(stream))
    }
}
