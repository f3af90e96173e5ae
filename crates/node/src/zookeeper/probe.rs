//! Asks what listens at ZooKeeper's address, with the one command that every ZooKeeper allows by default.

use std::time::Duration;

use futures_util::future::join_all;
use highwater_env::Env;
use highwater_metadata::Address;
use highwater_rpc::channel::{self, DialError};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

/// Our own answers to `srvr` hold one of these.
pub(super) const STAND_IN: &str = "a Highwater controller stands in for ZooKeeper";
pub(super) const LONE_BROKER: &str = "a Highwater broker that is its own controller";
/// Only our brokers send this command. It makes a node that may be the ZooKeeper service take on that role.
pub(super) const CALL: &[u8; 4] = b"hwzk";
pub(super) const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_ANSWER_BYTES: u64 = 4096;

/// What is at an address. Among several, the first of these counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Server {
    StandIn,
    LoneBroker,
    ZooKeeper,
    /// A ZooKeeper that has no quorum yet.
    NotServing,
    /// The machine is there, and nothing listens yet.
    Refusing,
}

/// Returns what is at the addresses, in the order in which it counts. Silence, and any other program, are left out.
pub(super) async fn probe(env: &Env, servers: &[Address]) -> Vec<(Server, Address)> {
    let questions = servers
        .iter()
        .map(|address| async move { Some((timeout(ANSWER_TIMEOUT, ask(env, address)).await.ok()??, address.clone())) });
    let mut found: Vec<_> = join_all(questions).await.into_iter().flatten().collect();
    found.sort_by_key(|(server, _)| *server);
    found
}

/// Tells the node at `address`, which has answered as a stand-in, that a broker wants to join it. If this fails, so
/// does the joining, and the broker tries both again.
pub(super) async fn call(env: &Env, address: &Address) {
    let calling = async {
        let mut socket = channel::dial(&*env.net, address).await.ok()?;
        socket.write_all(CALL).await.ok()?;
        // The node closes the connection when it has read the command.
        socket.read_u8().await.ok()
    };
    _ = timeout(ANSWER_TIMEOUT, calling).await;
}

async fn ask(env: &Env, address: &Address) -> Option<Server> {
    let mut socket = match channel::dial(&*env.net, address).await {
        Err(DialError::Refused(_)) => return Some(Server::Refusing),
        socket => socket.ok()?,
    };
    socket.write_all(b"srvr").await.ok()?;
    let mut answer = Vec::new();
    socket.take(MAX_ANSWER_BYTES).read_to_end(&mut answer).await.ok()?;
    recognize(&String::from_utf8_lossy(&answer))
}

fn recognize(answer: &str) -> Option<Server> {
    let marks = [
        (STAND_IN, Server::StandIn),
        (LONE_BROKER, Server::LoneBroker),
        ("Zookeeper version", Server::ZooKeeper),
        ("srvr is not executed", Server::ZooKeeper),
        ("not currently serving", Server::NotServing),
    ];
    marks.into_iter().find(|(mark, _)| answer.contains(mark)).map(|(_, server)| server)
}
