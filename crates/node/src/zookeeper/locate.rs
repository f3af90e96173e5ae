//! Settles who the controller of a broker with `zookeeper.connect` is.

use std::time::Duration;

use highwater_controller::{ask_for_voters, holds_store};
use highwater_env::Env;
use highwater_env::directory::Owner;
use highwater_env::net::Listener;
use highwater_metadata::Address;
use highwater_security::Credentials;
use tokio::time::{Instant, sleep};
use tracing::info;

use super::error::{ZooKeeperError, advice};
use super::probe::{Server, call, probe};
use crate::Config;
use crate::config::Connect;

const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// A server that was started together with the broker has this long to open its port on loopback.
const LOOPBACK_GRACE: Duration = Duration::from_secs(2);
const LOG_AFTER: Duration = Duration::from_secs(3);
/// How long a new broker waits for a name that does not resolve, or for a peer that is no ZooKeeper.
const SILENCE_WAIT: Duration = Duration::from_secs(6);
/// How long it waits for a server that is probably starting. Kafka gives up after as long.
const START_WAIT: Duration = Duration::from_secs(18);
/// How long a broker that cannot be alone waits before it gives up, unless it has joined a controller there before.
const PEERS_WAIT: Duration = Duration::from_secs(30);

pub(crate) enum Found {
    StandIn,
    /// The broker may be its own controller, if its claim holds. `is_new` says that it has not been that before.
    ZooKeeper {
        is_new: bool,
    },
    /// The broker is its own controller, and has taken ZooKeeper's port.
    FreePort(Box<dyn Listener>),
}

/// What the data directory says about the broker's earlier starts.
#[derive(Clone, Copy, Debug, PartialEq)]
enum History {
    New,
    OwnController,
    Joined,
}

#[derive(Debug, PartialEq)]
enum Step {
    Join,
    Claim,
    TakePort,
    Wait,
    Stop(Obstacle),
}

#[derive(Debug, PartialEq)]
enum Obstacle {
    WasAlone,
    WasJoined,
    OtherBroker,
    NeedsPeers(&'static str),
    Unprotected(&'static str),
}

/// Asks at `zookeeper.connect` until there is an answer, and changes `config` to fit it.
pub(crate) async fn locate(env: &Env, config: &mut Config, connect: &Connect) -> Result<Found, ZooKeeperError> {
    let directory = config.directory.clone();
    let owner = Owner::of(&*env.fs, &directory);
    if let Some(owner) = owner.as_ref().filter(|_| connect.generated_id) {
        config.set_node_id(owner.node_id);
    }
    let has_store =
        config.metadata_directory.iter().chain([&directory]).any(|it| holds_store(&*env.fs, it).unwrap_or(false));
    let history = match owner.and_then(|owner| owner.quorum_id) {
        Some(_) if has_store => History::OwnController,
        Some(_) => History::Joined,
        None => History::New,
    };
    let servers = Vec::from_iter(connect.servers.iter().map(Address::to_string)).join(", ");
    let started = Instant::now();
    let mut log_at = Some(started + LOG_AFTER);
    loop {
        let (server, address) = probe(env, &connect.servers).await.into_iter().next().unzip();
        let address = address.unwrap_or_else(|| connect.servers[0].clone());
        match next_step(server, history, connect, started.elapsed()) {
            Step::Join => {
                call(env, &address).await;
                if let Some(voters) = ask_for_voters(env, &connect.servers, &Credentials::default()).await {
                    if voters.contains_key(&config.node_id) {
                        return Err(ZooKeeperError::IdOfController(config.node_id.0));
                    }
                    config.join(voters);
                    return Ok(Found::StandIn);
                }
            }
            Step::Claim => {
                config.become_own_controller();
                return Ok(Found::ZooKeeper { is_new: history == History::New });
            }
            Step::TakePort => {
                if let Ok(listener) = env.net.bind(&address) {
                    config.become_own_controller();
                    return Ok(Found::FreePort(listener));
                }
            }
            Step::Wait => {}
            Step::Stop(obstacle) => {
                let advice = advice(config);
                return Err(match obstacle {
                    Obstacle::WasAlone => ZooKeeperError::WasAlone { address, directory },
                    Obstacle::WasJoined => ZooKeeperError::WasJoined { address, directory },
                    Obstacle::Unprotected(setting) => ZooKeeperError::Unprotected { setting, address },
                    Obstacle::OtherBroker => {
                        ZooKeeperError::SeveralBrokers { evidence: format!("another one answers at {address}"), advice }
                    }
                    Obstacle::NeedsPeers(setting) => {
                        let evidence =
                            format!("its {setting} asks for more than one, but nothing answers at {servers}");
                        ZooKeeperError::SeveralBrokers { evidence, advice }
                    }
                });
            }
        }
        if log_at.take_if(|at| *at <= Instant::now()).is_some() {
            info!("waiting for ZooKeeper, or a controller in its place, at {servers}");
        }
        sleep(RETRY_PAUSE).await;
    }
}

fn next_step(server: Option<Server>, history: History, connect: &Connect, waited: Duration) -> Step {
    match (server, history, connect.needs_peers) {
        (Some(Server::StandIn), History::OwnController, _) => Step::Stop(Obstacle::WasAlone),
        (Some(Server::StandIn), ..) => {
            connect.protection.map_or(Step::Join, |it| Step::Stop(Obstacle::Unprotected(it)))
        }
        (Some(Server::LoneBroker | Server::ZooKeeper), History::Joined, _) => Step::Stop(Obstacle::WasJoined),
        (Some(Server::LoneBroker), ..) => Step::Stop(Obstacle::OtherBroker),
        (Some(Server::ZooKeeper), ..) => Step::Claim,
        (_, History::Joined, _) => Step::Wait,
        (.., Some(setting)) if waited >= PEERS_WAIT => Step::Stop(Obstacle::NeedsPeers(setting)),
        (.., Some(_)) => Step::Wait,
        (Some(Server::Refusing), ..) if waited < START_WAIT && connect.servers.iter().all(Address::is_loopback) => {
            if waited >= LOOPBACK_GRACE {
                Step::TakePort
            } else {
                Step::Wait
            }
        }
        (_, History::OwnController, _) => Step::Claim,
        (None, ..) if waited >= SILENCE_WAIT => Step::Claim,
        _ if waited >= START_WAIT => Step::Claim,
        _ => Step::Wait,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NO_ANSWER: [Option<Server>; 3] = [None, Some(Server::Refusing), Some(Server::NotServing)];

    fn step(server: Option<Server>, history: History, host: &str, needs_peers: bool, seconds: u64) -> Step {
        let servers = vec![Address { host: host.to_owned(), port: 2181 }];
        let needs_peers = needs_peers.then_some("min.insync.replicas");
        let connect = Connect { servers, chroot: String::new(), needs_peers, generated_id: false, protection: None };
        next_step(server, history, &connect, Duration::from_secs(seconds))
    }

    #[test]
    fn a_broker_that_asks_for_protection_does_not_join_an_open_controller() {
        let protection = Some(Connect::ACLS);
        let connect =
            Connect { servers: Vec::new(), chroot: String::new(), needs_peers: None, generated_id: false, protection };
        let step = next_step(Some(Server::StandIn), History::New, &connect, Duration::ZERO);
        assert_eq!(step, Step::Stop(Obstacle::Unprotected(Connect::ACLS)));
    }

    #[test]
    fn a_single_broker_waits_longer_for_a_server_that_is_starting_than_for_none() {
        let start = |server, host| (0..60).find(|&at| step(server, History::New, host, false, at) != Step::Wait);
        assert_eq!(NO_ANSWER.map(|server| start(server, "zk")), [Some(6), Some(18), Some(18)]);
        assert_eq!(step(Some(Server::Refusing), History::New, "localhost", false, 2), Step::TakePort);
        assert_eq!(step(None, History::OwnController, "zk", false, 0), Step::Claim);
    }

    #[test]
    fn a_broker_that_has_or_needs_peers_never_starts_alone_for_want_of_an_answer() {
        for (history, needs_peers) in [(History::New, true), (History::OwnController, true), (History::Joined, false)] {
            for (server, host) in NO_ANSWER.into_iter().flat_map(|server| [(server, "zk"), (server, "localhost")]) {
                for seconds in 0..60 {
                    let step = step(server, history, host, needs_peers, seconds);
                    assert!(
                        matches!(step, Step::Wait | Step::Stop(_)),
                        "{history:?}, {server:?}, {seconds} s: {step:?}"
                    );
                }
            }
        }
    }
}
