//! What a node does about ZooKeeper before it starts, and while it runs.

use std::sync::Arc;
use std::{future, mem};

use highwater_env::Env;
use highwater_env::directory::{DataDirectory, Owner};
use highwater_env::net::Listener;
use tracing::{info, warn};

use super::claim::Claim;
use super::error::ZooKeeperError;
use super::locate::{Found, locate};
use super::server::{answer_as_lone_broker, wait_for_call};
use crate::Config;
use crate::config::{Connect, ZooKeeper};
use crate::roles::Roles;

const UNUSED: &str = "ZooKeeper is unused: this broker is its own controller, for as long as it is the only broker";

/// The outcome of [`settle`].
pub(crate) enum Settled {
    /// The broker has yet to make its claim, for which it needs its data directory.
    Unclaimed {
        connect: Connect,
        is_new: bool,
    },
    Done(Watch),
}

/// What a node attends to at ZooKeeper's address while it runs.
pub(crate) enum Watch {
    Nothing,
    Claim(Box<Claim>),
    OwnPort(Box<dyn Listener>),
    /// The node takes on this configuration if it is called at that port.
    Call(Box<dyn Listener>, Box<Config>),
}

/// Settles the node's roles, where they depend on ZooKeeper, and changes `config` to fit.
pub(crate) async fn settle(env: &Env, config: &mut Config) -> Result<Settled, ZooKeeperError> {
    let watch = match mem::take(&mut config.zookeeper) {
        ZooKeeper::Connect(connect) => match locate(env, config, &connect).await? {
            Found::ZooKeeper { is_new } => return Ok(Settled::Unclaimed { connect, is_new }),
            Found::FreePort(listener) => {
                warn!("{UNUSED}");
                Watch::OwnPort(listener)
            }
            Found::StandIn if config.security.guarded => {
                warn!(
                    "the controller that stands in for ZooKeeper does not ask who is calling: whoever can reach it can \
                     act as a node, so keep it on a private network"
                );
                Watch::Nothing
            }
            Found::StandIn => Watch::Nothing,
        },
        ZooKeeper::Undecided(other) if has_run(env, &other) => {
            log_way_back(&other);
            *config = *other;
            Watch::Nothing
        }
        // If the port is taken, as it can be on the host's network, this is not the ZooKeeper service.
        ZooKeeper::Undecided(other) => match other.listeners.controller.as_ref().map(|it| env.net.bind(it)) {
            Some(Ok(listener)) => Watch::Call(listener, other),
            _ => Watch::Nothing,
        },
        settled => {
            config.zookeeper = settled;
            Watch::Nothing
        }
    };
    Ok(Settled::Done(watch))
}

impl Settled {
    pub async fn into_watch(
        self,
        env: &Env,
        config: &Config,
        directory: &DataDirectory,
    ) -> Result<Watch, ZooKeeperError> {
        match self {
            Self::Unclaimed { connect, is_new } => {
                let claim = Claim::make(env, config, connect, directory, is_new).await?;
                warn!("{UNUSED}");
                Ok(Watch::Claim(Box::new(claim)))
            }
            Self::Done(watch) => Ok(watch),
        }
    }
}

impl Watch {
    /// Returns when the node has to stop: with the reason, or with the configuration to go on with.
    pub async fn run(self, env: &Env, roles: &Arc<Roles>) -> Result<Config, ZooKeeperError> {
        match self {
            Self::Nothing => future::pending().await,
            Self::Claim(claim) => Err(claim.lost().await),
            Self::OwnPort(listener) => match answer_as_lone_broker(env.clone(), roles.clone(), listener).await {},
            Self::Call(listener, other) => {
                wait_for_call(env.clone(), roles.clone(), listener).await;
                info!("this node has no topics and a broker calls it as ZooKeeper, so it starts again in that role");
                log_way_back(&other);
                Ok(*other)
            }
        }
    }
}

fn log_way_back(stand_in: &Config) {
    info!("to make this node a broker again, and lose its cluster, delete {}", stand_in.directory.display());
}

fn has_run(env: &Env, config: &Config) -> bool {
    Owner::of(&*env.fs, &config.directory).is_some_and(|owner| owner.node_id == config.node_id)
}
