//! A relay's port. It is open only while the broker's is, so a dead broker refuses connections as it would without a
//! relay. Clients treat a connection that is accepted and then closed differently: some take the broker for an old one.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

use super::{Relay, connection};

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// Only a port whose backlog is full takes this long. Its broker is paused, and not dead.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(100);
/// After a failed accept, such as for lack of file descriptors, an immediate retry would fail too.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A request to see whether the broker still listens. It is dropped once the relay's port does as the broker's.
pub(super) type PortCheck = oneshot::Sender<()>;

pub(super) async fn run(relay: Arc<Relay>, mut checks: mpsc::UnboundedReceiver<PortCheck>) {
    loop {
        if is_listening(relay.route.broker_port).await
            && let Ok(listener) = TcpListener::bind((Ipv4Addr::LOCALHOST, relay.route.port)).await
        {
            serve(&relay, listener, &mut checks).await;
        }
        tokio::select! {
            () = sleep(POLL_INTERVAL) => {}
            _ = checks.recv() => {}
        }
    }
}

/// Accepts connections until the broker is found to be gone.
async fn serve(relay: &Arc<Relay>, listener: TcpListener, checks: &mut mpsc::UnboundedReceiver<PortCheck>) {
    loop {
        tokio::select! {
            biased;
            _check = checks.recv() => if !is_listening(relay.route.broker_port).await {
                // A child that another thread is starting shares this socket for a moment, and must not keep it open.
                let _ = rustix::net::shutdown(&listener, rustix::net::Shutdown::Both);
                return drop(listener);
            },
            accepted = listener.accept() => match accepted {
                Ok((client, _)) => drop(tokio::spawn(connect(relay.clone(), client))),
                Err(_) => sleep(ACCEPT_PAUSE).await,
            },
        }
    }
}

async fn connect(relay: Arc<Relay>, client: TcpStream) {
    match dial(relay.route.broker_port).await {
        Some(broker) => connection::run(relay, client, broker).await,
        None => relay.check_port().await,
    }
}

async fn is_listening(port: u16) -> bool {
    !matches!(timeout(CONNECT_TIMEOUT, dial(port)).await, Ok(None))
}

async fn dial(port: u16) -> Option<TcpStream> {
    let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.ok()?;
    // Repeated connects to a free local port eventually give a socket that is connected to itself.
    (socket.local_addr().ok()?.port() != port).then_some(socket)
}
