//! The controller's listener. It accepts connections, and passes on those that authenticate as nodes.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use highwater_env::net::{Listener, Socket};
use highwater_metadata::settings::keys;
use highwater_rpc::channel;
use highwater_rpc::descriptors::DescriptorShares;
use highwater_rpc::handshake_limiter::HandshakeLimiter;
use highwater_rpc::node_connections::NodeConnections;
use highwater_rpc::peer_auth::{IncomingPeer, PeerAuthenticator};
use highwater_rpc::server::NodeSocket;
use highwater_security::ListenerSecurity;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use crate::context::Context;

/// After a failed accept, such as for lack of file descriptors, an immediate retry would fail too.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// This allows several for each broker of a large cluster, because they all connect at once when a voter starts.
const MAX_UNAUTHENTICATED: usize = 512;

pub(crate) struct Acceptor {
    context: Arc<Context>,
    guard: Arc<ListenerSecurity>,
    unauthenticated: HandshakeLimiter,
    authenticator: PeerAuthenticator,
    nodes: NodeConnections,
    admitted: mpsc::Sender<NodeSocket>,
    closed: CancellationToken,
}

impl Acceptor {
    pub fn new(context: Arc<Context>, guard: Arc<ListenerSecurity>, admitted: mpsc::Sender<NodeSocket>) -> Arc<Self> {
        let share = DescriptorShares::new(&context.settings).controller;
        let login_limit = context.settings.get(keys::CONNECTIONS_MAX_LOGIN_MS);
        Arc::new(Self {
            unauthenticated: HandshakeLimiter::within(MAX_UNAUTHENTICATED, share.unauthenticated, login_limit),
            authenticator: PeerAuthenticator::new(&context.settings, context.directory.clone()),
            nodes: NodeConnections::new(share.admitted, login_limit),
            context,
            guard,
            admitted,
            closed: CancellationToken::new(),
        })
    }

    /// Accepts connections.
    pub async fn run(self: &Arc<Self>, listener: &mut Box<dyn Listener>) -> std::convert::Infallible {
        // A shortage of threads is no reason to stop a node.
        let logins = self.login_runtime().await.unwrap_or_else(|_| Handle::current());
        let mut logged = false;
        loop {
            let ticket = self.unauthenticated.acquire_permit().await;
            let (socket, address) = match listener.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    if !std::mem::replace(&mut logged, true) {
                        tracing::warn!("the controller cannot accept connections: {error}");
                    }
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                    continue;
                }
            };
            logged = false;
            let this = self.clone();
            logins.spawn(self.closed.clone().run_until_cancelled_owned(async move {
                let _ticket = ticket;
                this.admit(socket, address).await
            }));
        }
    }

    /// Aborts every connection, because a graceful shutdown would wait for streams that never end.
    pub fn close(&self) {
        self.closed.cancel();
        self.nodes.close_all();
    }

    /// Returns where logins run. With TLS they get a thread, because each handshake costs a signature before the peer
    /// is authenticated, and a flood of them must not delay Raft.
    async fn login_runtime(&self) -> io::Result<Handle> {
        if self.guard.tls.is_none() {
            return Ok(Handle::current());
        }
        let (started, runtime) = oneshot::channel();
        let closed = self.closed.clone();
        let stay_open = async move {
            _ = started.send(Handle::current());
            closed.cancelled().await;
        };
        self.context.env.threads.spawn_thread("handshakes", Box::pin(stay_open))?;
        runtime.await.map_err(io::Error::other)
    }

    async fn admit(&self, socket: Box<dyn Socket>, address: SocketAddr) -> Option<()> {
        let env = &self.context.env;
        let image = self.context.committed.borrow().image.clone();
        let entering = async {
            let (mut stream, user) = channel::accept(env, socket, address, &self.guard).await?;
            stream.peek().await.ok()??;
            let peer = IncomingPeer { stream: &mut stream, user, address };
            self.authenticator.admits(peer, &self.guard, &image).await.then_some(stream)
        };
        let stream = self.unauthenticated.run_handshake(entering).await??;
        let Some(slot) = self.nodes.admit() else {
            let left_out = env.log_limits.allow("too many nodes")?;
            let count = self.nodes.capacity();
            tracing::warn!(
                "refusing {address}: {count} nodes are connected to the controller, which is all that its share of the \
                 limit on open files allows{left_out}"
            );
            return None;
        };
        self.admitted.send(NodeSocket::new(stream, slot)).await.ok()
    }
}
