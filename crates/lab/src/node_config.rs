//! The `server.properties` of a local cluster's nodes.

use std::collections::BTreeMap;

use crate::network::{Caller, Network};
use crate::node_ids::NodeIds;
use crate::{Error, Node, Role};

pub(crate) const LAG_LIMIT_MS: &str = "5000";
const PROTOCOLS: &str = "PLAINTEXT:PLAINTEXT,REPLICATION:PLAINTEXT,CONTROLLER:PLAINTEXT";
const RACK_SELECTOR: &str = "org.apache.kafka.common.replica.RackAwareReplicaSelector";
/// The settings that the lab sets itself, because they identify the nodes and their addresses.
const RESERVED: [&str; 13] = [
    "node.id",
    "broker.id",
    "process.roles",
    "listeners",
    "advertised.listeners",
    "listener.security.protocol.map",
    "inter.broker.listener.name",
    "controller.listener.names",
    "controller.quorum.voters",
    "controller.quorum.addresses",
    "http.listener",
    "log.dirs",
    "log.dir",
];

/// What all the nodes of a cluster are configured from.
#[derive(Debug)]
pub(crate) struct Template {
    /// How many brokers the cluster starts with.
    pub brokers: usize,
    pub racks: Vec<String>,
    pub settings: BTreeMap<String, String>,
}

/// The addresses of the relays between one node and the others.
#[derive(Debug)]
pub(crate) struct NodeRelays {
    /// Where it dials each controller that the cluster has or may get.
    controllers: BTreeMap<i32, String>,
    /// Where the other brokers dial a broker.
    replication: Option<String>,
}

impl NodeRelays {
    pub fn open(node: &Node, controllers: &[Node], network: &Network) -> Result<Self, Error> {
        let to_controller = |controller: &Node| match controller.id() {
            id if id == node.id() => Ok((id, controller.address())),
            id => Ok((id, network.relay(Caller::Node(node.id()), id, controller.port())?)),
        };
        let to_broker = |port| network.broker_relay(node.id(), port, node.watch_process());
        Ok(Self {
            controllers: controllers.iter().map(to_controller).collect::<Result<_, Error>>()?,
            replication: node.replication_port().map(to_broker).transpose()?,
        })
    }

    fn list(&self, ids: impl Iterator<Item = i32>) -> String {
        ids.map(|id| format!("{id}@{}", self.controllers[&id])).collect::<Vec<_>>().join(",")
    }
}

impl Template {
    pub fn rack_of(&self, broker: i32) -> Option<String> {
        let in_turn = self.racks.iter().cycle().nth(broker as usize - 1);
        in_turn.or(self.settings.get("broker.rack")).map(|name| name.trim().to_owned()).filter(|name| !name.is_empty())
    }

    /// Returns a node's settings. They name the controllers among `voters` as the voters.
    pub fn settings_of(&self, node: &Node, relays: &NodeRelays, voters: &NodeIds) -> BTreeMap<String, String> {
        let mut own = vec![
            ("node.id", node.id().to_string()),
            ("process.roles", node.role().to_string()),
            ("controller.listener.names", "CONTROLLER".to_owned()),
            ("controller.quorum.voters", relays.list(voters.with_role(Role::Controller))),
            // A controller that is added while this node runs must be reached through a relay too.
            ("controller.quorum.addresses", relays.list(relays.controllers.keys().copied())),
            ("http.listener", node.http_address()),
            ("log.dirs", node.data_directory().display().to_string()),
            ("default.replication.factor", self.brokers.min(3).to_string()),
            ("min.insync.replicas", self.brokers.min(2).to_string()),
            ("replica.lag.time.max.ms", LAG_LIMIT_MS.to_owned()),
        ];
        if let Some(rack) = node.rack().filter(|_| !self.racks.is_empty()) {
            own.extend([("broker.rack", rack.to_owned()), ("replica.selector.class", RACK_SELECTOR.to_owned())]);
        }
        let address = node.address();
        match node.replication_port().zip(relays.replication.as_ref()) {
            Some((port, relay)) => own.extend([
                ("listeners", format!("PLAINTEXT://127.0.0.1:{},REPLICATION://127.0.0.1:{port}", node.port())),
                ("advertised.listeners", format!("PLAINTEXT://{address},REPLICATION://{relay}")),
                ("listener.security.protocol.map", PROTOCOLS.to_owned()),
                ("inter.broker.listener.name", "REPLICATION".to_owned()),
            ]),
            None => own.push(("listeners", format!("CONTROLLER://{address}"))),
        }
        own.into_iter().map(|(name, value)| (name.to_owned(), value)).chain(self.settings.clone()).collect()
    }
}

pub(crate) fn check_setting(name: &str) -> Result<(), String> {
    match RESERVED.contains(&name) {
        true => Err(format!("a local cluster sets {name} itself; to choose it, run each node with `highwater server`")),
        false => Ok(()),
    }
}
