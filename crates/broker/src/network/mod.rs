//! Accepts client connections, authenticates them, and moves frames in and out.

mod close_reason;
mod config;
mod connection;
mod input;
mod limits;
mod memory_pool;
mod memory_state;
mod sasl;
#[cfg(test)]
mod tests;
mod transport;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use highwater_env::WhenWoken;
use highwater_env::net::{Listener, Socket};
use highwater_log::LogManager;
use highwater_rpc::channel;
use highwater_rpc::peer_auth::{self as node_login, IncomingPeer};
use highwater_rpc::server::NodeSocket;
use highwater_security::{ListenerSecurity, Stream};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

use self::close_reason::CloseReason;
pub use self::config::NetworkConfig;
use self::connection::Connection;
pub use self::limits::ConnectionLimits;
use self::limits::ConnectionPermit;
use self::transport::Transport;
use crate::api::{ApiServices, ClientConnection};
use crate::coordinator::ConnectionId;
use crate::quota::ConnectionQuota;

/// How long a connection waits for a starting broker. Then it is closed, so that the client tries another.
const START_TIMEOUT: Duration = Duration::from_secs(2);
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// Accepts the connections of one listener.
pub struct Acceptor {
    pub services: Arc<ApiServices>,
    /// Its open segments give up their file descriptors when the process runs out.
    pub storage: LogManager,
    pub limits: Arc<ConnectionLimits>,
    pub name: Arc<str>,
    pub guard: Arc<ListenerSecurity>,
    /// Where the connections of other brokers go, if this is their listener.
    pub nodes: Option<mpsc::Sender<NodeSocket>>,
}

/// A connection past its TLS handshake, if it had one.
enum AcceptedConnection {
    Client {
        stream: Stream,
        user: String,
    },
    /// The peer has been authenticated as a node, and speaks gRPC from here on.
    Node(Stream),
}

impl Acceptor {
    /// Accepts connections for ever.
    pub async fn listen(self, mut listener: Box<dyn Listener>) {
        let this = Arc::new(self);
        let mut quiet_until = Instant::now();
        loop {
            match listener.accept().await {
                Ok((socket, peer)) => this.admit(socket, peer).await,
                Err(error) => {
                    // Most likely the process is out of descriptors, and open segments can give some up.
                    this.storage.release_files();
                    if Instant::now() >= quiet_until {
                        quiet_until = Instant::now() + WARNING_INTERVAL;
                        warn!("listener {} cannot accept a connection: {error}", this.name);
                    }
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }

    /// Counts the socket before the next is accepted, so that a burst cannot go beyond the limits.
    async fn admit(self: &Arc<Self>, socket: Box<dyn Socket>, peer: SocketAddr) {
        let permit = self.limits.admit(peer.ip());
        let ticket = match &permit {
            Ok(_) => None,
            Err(_) if self.nodes.is_some() => Some(self.limits.over_limit.acquire_permit().await),
            Err(reason) => return reason.log(&self.services.env, peer, &self.name),
        };
        let this = self.clone();
        let id = self.services.connections.next();
        self.services.env.spawn(async move {
            if let Err(reason) = this.run(socket, peer, id, permit).await {
                reason.log(&this.services.env, peer, &this.name);
            }
            drop(ticket);
        });
    }

    async fn run(
        &self,
        socket: Box<dyn Socket>,
        peer: SocketAddr,
        id: ConnectionId,
        permit: Result<ConnectionPermit, CloseReason>,
    ) -> Result<(), CloseReason> {
        let limits = &self.limits;
        let opened = Instant::now();
        // This future is boxed, like the connection below, so that the task is never as large as the two together.
        let handshake = Box::pin(self.handshake(socket, peer));
        let accepted = match &permit {
            Ok(_) if self.guard.is_plaintext() => {
                timeout(limits.config.idle_limit, handshake).await.map_err(|_| CloseReason::Idle)?
            }
            Ok(_) if self.guard.tls.is_some() => {
                limits.tls_handshakes.run_handshake(handshake).await.ok_or(CloseReason::SlowLogin)?
            }
            Ok(_) => timeout(limits.config.login_limit, handshake).await.map_err(|_| CloseReason::SlowLogin)?,
            // Clients must not be able to crowd out replication, so a connection over the limit gets a moment to show
            // that it is a broker's.
            Err(_) => limits.over_limit.run_handshake(handshake).await.flatten(),
        };
        match (accepted, &self.nodes) {
            (Some(AcceptedConnection::Node(stream)), Some(nodes)) => {
                _ = nodes.send(NodeSocket::new(stream, limits.admit_node()?).closed_first()).await;
                Ok(())
            }
            (Some(AcceptedConnection::Client { stream, user }), _) => {
                let _permit = permit?;
                let services = self.services.clone();
                let listener = self.name.clone();
                let principal = format!("User:{user}").into();
                let quota = ConnectionQuota::new(services.quotas.clone());
                let client = ClientConnection {
                    quota: quota.clone(),
                    services,
                    listener,
                    peer,
                    principal,
                    known_topics: Default::default(),
                    last_fetch: Default::default(),
                    id,
                    disconnect: Default::default(),
                };
                let lease = limits.memory.lease();
                let transport = Transport::new(stream, &self.services.env, limits, &lease)?;
                let connection = Connection::new(client, &self.guard, transport);
                tokio::select! {
                    biased;
                    reason = quota.time(Box::pin(connection.run(opened + limits.config.login_limit))) => Err(reason),
                    () = WhenWoken::new(lease.evicted()) => Err(CloseReason::Memory),
                }
            }
            _ => permit.map(drop),
        }
    }

    async fn handshake(&self, socket: Box<dyn Socket>, address: SocketAddr) -> Option<AcceptedConnection> {
        // A starting broker has no users and no ACLs yet, so it lets nobody in.
        timeout(START_TIMEOUT, self.services.wait_until_ready()).await.ok()?;
        let (mut stream, user) = channel::accept(&self.services.env, socket, address, &self.guard).await?;
        if self.nodes.is_none() || stream.peek().await.ok()?? != node_login::FIRST_BYTE {
            return Some(AcceptedConnection::Client { stream, user });
        }
        let visitor = IncomingPeer { stream: &mut stream, user, address };
        let image = self.services.snapshot().image.clone();
        self.limits.authenticator.admits(visitor, &self.guard, &image).await.then_some(AcceptedConnection::Node(stream))
    }
}
