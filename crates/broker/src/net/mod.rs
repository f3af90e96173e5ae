//! Client connections: accepting them, and moving frames in and out.

mod connection;
mod gate;
mod input;
mod output;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use highwater_proto::channel;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, warn};

use self::connection::Connection;
pub use self::gate::Gate;
pub use self::output::Output;
use crate::api::Caller;
use crate::context::Context;

/// How long a connection waits for a starting broker. Then it is closed, so that the client tries another.
const START_PATIENCE: Duration = Duration::from_secs(2);
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(60);
/// HTTP/2's preface begins with this. As the first byte of a Kafka frame it would declare more than a gigabyte.
const HTTP2_FIRST_BYTE: u8 = b'P';

/// Accepts connections for ever. Those that speak gRPC go to `grpc`, if this listener has that.
pub async fn listen(
    context: Arc<Context>,
    gate: Arc<Gate>,
    name: Arc<str>,
    listener: TcpListener,
    grpc: Option<mpsc::Sender<TcpStream>>,
) {
    let mut quiet_until = Instant::now();
    loop {
        match listener.accept().await {
            Ok((socket, peer)) => {
                context.spawn(serve(context.clone(), gate.clone(), name.clone(), socket, peer, grpc.clone()));
            }
            Err(error) => {
                // Most likely the process is out of descriptors, and open segments can give some up.
                context.storage.release_files();
                if Instant::now() >= quiet_until {
                    quiet_until = Instant::now() + COMPLAINT_INTERVAL;
                    warn!("listener {name} cannot accept a connection: {error}");
                }
                sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

async fn serve(
    context: Arc<Context>,
    gate: Arc<Gate>,
    listener: Arc<str>,
    mut socket: TcpStream,
    peer: SocketAddr,
    grpc: Option<mpsc::Sender<TcpStream>>,
) {
    if channel::tune(&socket).is_err() || timeout(START_PATIENCE, context.ready.cancelled()).await.is_err() {
        return;
    }
    if let Some(grpc) = grpc {
        let mut first = [0];
        match timeout(gate.idle_limit, socket.peek(&mut first)).await {
            Ok(Ok(1)) if first == [HTTP2_FIRST_BYTE] => return grpc.send(socket).await.unwrap_or(()),
            Ok(Ok(1)) => {}
            _ => return,
        }
    }
    // Replication is not counted: clients must not be able to crowd it out.
    let Some(_pass) = gate.admit(peer.ip()) else {
        return debug!("refusing {peer}: max.connections or max.connections.per.ip is reached");
    };
    let Err(closed) = Connection::new(Caller { context, listener, peer, principal: "User:ANONYMOUS".into() }, &gate)
        .run(&mut socket)
        .await;
    debug!("closing the connection from {peer}: {closed}");
}
