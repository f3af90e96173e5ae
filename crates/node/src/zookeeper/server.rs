//! Serves ZooKeeper's client port. That answers the four-letter commands of health checks and of brokers, and passes
//! the connections of nodes on to the controller. It has no sessions and no znodes.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use highwater_env::Env;
use highwater_env::net::{Listener, Socket};
use highwater_metadata::BrokerState;
use highwater_rpc::handshake_limiter::HandshakeLimiter;
use highwater_rpc::peer_auth::FIRST_BYTE;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::probe::{CALL, LONE_BROKER, STAND_IN};
use crate::roles::Roles;

/// The most connections that have not said what they want yet, or are being answered.
const MAX_CONNECTIONS: usize = 32;
const TIME_LIMIT: Duration = Duration::from_secs(5);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// What a caller may send after its command, such as the end of the line.
const MAX_TRAILING_BYTES: u64 = 1024;

type Accepted = (Box<dyn Socket>, SocketAddr);

enum Role {
    StandIn {
        is_ensemble: bool,
        controller: mpsc::Sender<Accepted>,
    },
    LoneBroker,
    /// The token is cancelled when a broker wants to join the node. Health checks change nothing.
    Undecided(CancellationToken),
}

/// The connections of nodes, from all ports.
struct NodeConnections {
    accepted: mpsc::Receiver<Accepted>,
    address: SocketAddr,
}

/// Serves the controller's own port and, in an ensemble, the separate one for clients. Returns the listener to give to
/// the controller.
pub(crate) fn stand_in(
    env: &Env,
    roles: &Arc<Roles>,
    own: Box<dyn Listener>,
    for_clients: Option<Box<dyn Listener>>,
) -> io::Result<Box<dyn Listener>> {
    let (controller, accepted) = mpsc::channel(MAX_CONNECTIONS);
    let address = own.local_addr()?;
    let is_ensemble = for_clients.is_some();
    for listener in [own].into_iter().chain(for_clients) {
        let serving =
            serve(env.clone(), roles.clone(), listener, Role::StandIn { is_ensemble, controller: controller.clone() });
        env.spawn(async move { match serving.await {} });
    }
    Ok(Box::new(NodeConnections { accepted, address }))
}

pub(crate) async fn answer_as_lone_broker(env: Env, roles: Arc<Roles>, listener: Box<dyn Listener>) -> Infallible {
    serve(env, roles, listener, Role::LoneBroker).await
}

/// Returns when a broker has called the node as its ZooKeeper while it has no topic.
pub(crate) async fn wait_for_call(env: Env, roles: Arc<Roles>, listener: Box<dyn Listener>) {
    // Until then, the node does not know its topics.
    if let Some(broker) = roles.broker.get() {
        broker.wait_until_ready().await;
    }
    let called = CancellationToken::new();
    called.run_until_cancelled(serve(env, roles, listener, Role::Undecided(called.clone()))).await;
}

async fn serve(env: Env, roles: Arc<Roles>, mut listener: Box<dyn Listener>, role: Role) -> Infallible {
    let limiter = Arc::new(HandshakeLimiter::within(MAX_CONNECTIONS, 2 * MAX_CONNECTIONS, TIME_LIMIT));
    let role = Arc::new(role);
    loop {
        let permit = limiter.acquire_permit().await;
        let Ok(accepted) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let (limiter, roles, role) = (limiter.clone(), roles.clone(), role.clone());
        env.spawn(async move {
            limiter.run_handshake(handle(accepted, &roles, &role)).await;
            drop(permit);
        });
    }
}

async fn handle((mut socket, address): Accepted, roles: &Roles, role: &Role) -> io::Result<()> {
    let first = std::future::poll_fn(|task| socket.poll_peek(task)).await?;
    if let (Some(FIRST_BYTE), Role::StandIn { controller, .. }) = (first, role) {
        _ = controller.send((socket, address)).await;
        return Ok(());
    }
    let mut command = [0; 4];
    socket.read_exact(&mut command).await?;
    let is_lone_broker = match role {
        Role::StandIn { .. } => false,
        Role::LoneBroker => true,
        Role::Undecided(_) => !roles.image().topics.is_empty(),
    };
    if let (Role::Undecided(called), false) = (role, is_lone_broker) {
        if &command == CALL {
            called.cancel();
        }
        // A job that found this node's own broker in the list would create its topics there.
        if &command == b"dump" {
            return finish(socket, "").await;
        }
    }
    let status = roles.controller.get().map(|controller| controller.status()).filter(|status| status.ready);
    let mode = status.map(|status| match role {
        Role::StandIn { is_ensemble: true, .. } if status.active => "leader",
        Role::StandIn { is_ensemble: true, .. } => "follower",
        _ => "standalone",
    });
    let Some(answer) = answer(&command, if is_lone_broker { LONE_BROKER } else { STAND_IN }, mode, roles) else {
        return Ok(());
    };
    finish(socket, &answer).await
}

async fn finish(mut socket: Box<dyn Socket>, answer: &str) -> io::Result<()> {
    socket.write_all(answer.as_bytes()).await?;
    socket.shutdown().await?;
    // Closing a socket with unread bytes would reset the connection, and could lose the answer.
    tokio::io::copy(&mut socket.take(MAX_TRAILING_BYTES), &mut tokio::io::sink()).await.map(drop)
}

/// Answers a command, with the words that scripts look for in ZooKeeper's answer. There is no `mode` without a quorum.
fn answer(command: &[u8; 4], identity: &str, mode: Option<&str>, roles: &Roles) -> Option<String> {
    let version = format!("{}, {identity}", env!("CARGO_PKG_VERSION"));
    Some(match (command, mode) {
        (b"ruok", _) => "imok".to_owned(),
        (b"srvr" | b"stat", Some(mode)) => format!("Zookeeper version: {version}\nMode: {mode}\n"),
        (b"mntr", Some(mode)) => format!("zk_version\t{version}\nzk_server_state\t{mode}\n"),
        (b"isro", Some(_)) => "rw".to_owned(),
        (b"dump", Some(_)) => {
            let image = roles.image();
            let live = image.brokers.values().filter(|broker| broker.state == BrokerState::Active);
            let lines = live.filter_map(|broker| {
                let address = broker.profile.listeners.get(&broker.profile.inter_broker_listener)?;
                Some(format!("/brokers/ids/{} {address}\n", broker.id))
            });
            lines.collect()
        }
        (b"srvr" | b"stat" | b"mntr" | b"isro" | b"dump", None) => {
            format!(
                "This ZooKeeper instance is not currently serving requests\nHere {identity}, and waits for a quorum\n"
            )
        }
        _ => return None,
    })
}

impl Listener for NodeConnections {
    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.address)
    }

    fn poll_accept(&mut self, task: &mut Context<'_>) -> Poll<io::Result<Accepted>> {
        self.accepted.poll_recv(task).map(|accepted| accepted.ok_or_else(|| io::ErrorKind::NotConnected.into()))
    }
}
