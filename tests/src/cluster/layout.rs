//! The roles of a cluster's nodes, their addresses and their configurations.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use highwater_node::{Config, Sources};

/// Every node's `log.dirs`.
pub const DATA_DIRECTORY: &str = "/data";

#[derive(Clone, Debug)]
pub struct Layout {
    pub brokers: Vec<u8>,
    pub controllers: Vec<u8>,
    /// The controllers that form the cluster. The others begin as observers.
    pub voters: Vec<u8>,
}

impl Layout {
    pub fn nodes(&self) -> Vec<u8> {
        Vec::from_iter(BTreeSet::from_iter(self.brokers.iter().chain(&self.controllers).copied()))
    }

    pub(super) fn config(&self, id: u8, settings: &[String]) -> Config {
        let (mut roles, mut listeners) = (Vec::new(), Vec::new());
        if self.brokers.contains(&id) {
            roles.push("broker");
            listeners.push(format!("PLAINTEXT://{}", broker_address(id)));
        }
        if self.controllers.contains(&id) {
            roles.push("controller");
            listeners.push(format!("CONTROLLER://{}", controller_address(id)));
        }
        let voters = Vec::from_iter(self.voters.iter().map(|&id| format!("{id}@{}", controller_address(id))));
        let own = [
            format!("node.id={id}"),
            format!("process.roles={}", roles.join(",")),
            format!("listeners={}", listeners.join(",")),
            "controller.listener.names=CONTROLLER".to_owned(),
            format!("controller.quorum.voters={}", voters.join(",")),
            format!("log.dirs={DATA_DIRECTORY}"),
        ];
        let sources = Sources { overrides: [&own[..], settings].concat(), ..Sources::default() };
        Config::load(&sources).unwrap_or_else(|error| panic!("{error}"))
    }
}

/// The addresses exist only in the cluster's network in memory.
pub fn ip(id: u8) -> IpAddr {
    IpAddr::from([192, 0, 2, id])
}

pub fn broker_address(id: u8) -> SocketAddr {
    SocketAddr::new(ip(id), 9092)
}

pub fn controller_address(id: u8) -> SocketAddr {
    SocketAddr::new(ip(id), 9093)
}
