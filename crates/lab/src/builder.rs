//! Configures a local cluster, and writes its nodes' configurations.

use std::collections::BTreeMap;
use std::env;
use std::path::PathBuf;
use std::time::Duration;

use futures_util::future::BoxFuture;
use highwater_metadata::settings::{Settings, keys};

use crate::client_relay::{ClientRelays, Route};
use crate::cluster_dir::ClusterDir;
use crate::network::{Caller, Network};
use crate::ports::Port;
use crate::{Cluster, Error, Node, Role};

pub(crate) const FIRST_CONTROLLER: i32 = 101;
pub(crate) const MAX_BROKERS: usize = 100;
pub(crate) const MAX_CONTROLLERS: usize = 9;
const PROTOCOLS: &str = "PLAINTEXT:PLAINTEXT,REPLICATION:PLAINTEXT,CONTROLLER:PLAINTEXT";
const LAG_LIMIT_MS: &str = "5000";
const RACK_SELECTOR: &str = "org.apache.kafka.common.replica.RackAwareReplicaSelector";
/// The settings that the lab sets itself, because they identify the nodes and their addresses.
const RESERVED: [&str; 12] = [
    "node.id",
    "broker.id",
    "process.roles",
    "listeners",
    "advertised.listeners",
    "listener.security.protocol.map",
    "inter.broker.listener.name",
    "controller.listener.names",
    "controller.quorum.voters",
    "http.listener",
    "log.dirs",
    "log.dir",
];

/// The shape of a [`Cluster`]. Unless told otherwise, it has three brokers and three controllers, on free ports and in
/// a temporary directory.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    program: Option<PathBuf>,
    brokers: usize,
    controllers: usize,
    racks: Vec<String>,
    directory: Option<PathBuf>,
    first_port: Option<u16>,
    settings: BTreeMap<String, String>,
}

impl Cluster {
    /// Begins to describe a cluster.
    pub fn builder() -> Builder {
        Builder {
            program: None,
            brokers: 3,
            controllers: 3,
            racks: Vec::new(),
            directory: None,
            first_port: None,
            settings: BTreeMap::new(),
        }
    }
}

impl Builder {
    /// Sets the `highwater` program. By default it is what the variable `HIGHWATER` names, or else the one on the
    /// `PATH`.
    pub fn program(self, path: impl Into<PathBuf>) -> Self {
        Self { program: Some(path.into()), ..self }
    }

    /// Sets the number of brokers, from 1 to 100.
    pub fn brokers(self, brokers: usize) -> Self {
        Self { brokers, ..self }
    }

    /// Sets the number of controllers, from 1 to 9. It cannot change once the directory has data.
    pub fn controllers(self, controllers: usize) -> Self {
        Self { controllers, ..self }
    }

    /// Puts the brokers in these racks, in turn: with `["a", "b"]`, brokers 1 and 3 are in `a`. A consumer that sets
    /// `client.rack` then reads from a replica in its own rack, and `rack:NAME` is a target of faults.
    pub fn racks(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { racks: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// Keeps the cluster's data here, and goes on from what an earlier cluster left. The start fails if a node's folder
    /// holds files of something else.
    pub fn directory(self, path: impl Into<PathBuf>) -> Self {
        Self { directory: Some(path.into()), ..self }
    }

    /// Puts the brokers on this port and those after it.
    pub fn first_port(self, port: u16) -> Self {
        Self { first_port: Some(port), ..self }
    }

    /// Gives every node a setting, under its name in `server.properties`.
    ///
    /// Three differ from a node's defaults to begin with: `default.replication.factor` is 3 and `min.insync.replicas`
    /// is 2, or the number of brokers if that is lower, and `replica.lag.time.max.ms` is 5000.
    pub fn setting(mut self, name: &str, value: impl ToString) -> Self {
        self.settings.insert(name.trim().to_lowercase(), value.to_string());
        self
    }

    /// Starts the nodes, and waits until the cluster is [ready](Cluster::ready).
    pub fn start(self) -> BoxFuture<'static, Result<Cluster, Error>> {
        Box::pin(async move {
            self.validate()?;
            let brokers = (1..).take(self.brokers).map(|id| (Role::Broker, id));
            let controllers = (FIRST_CONTROLLER..).take(self.controllers).map(|id| (Role::Controller, id));
            let members: Vec<_> = brokers.chain(controllers).collect();
            let cluster_dir = ClusterDir::open(self.directory.as_deref(), &members)?;
            self.check_quorum(&cluster_dir)?;
            let program = self.program.clone().or_else(|| env::var_os("HIGHWATER").map(PathBuf::from));
            let program = program.unwrap_or_else(|| "highwater".into());

            // The fixed ports are claimed first, so that none of them is drawn as a free one.
            let broker_ports = (0..).take(self.brokers).map(|index| match self.first_port {
                Some(first) => Port::fixed(first + index),
                None => Port::free(),
            });
            let broker_ports = broker_ports.collect::<Result<Vec<_>, _>>()?;
            let mut nodes = Vec::new();
            let mut add = |role, id, port| {
                let rack = (role == Role::Broker).then(|| self.rack_of(id)).flatten();
                nodes.push(Node::new(id, role, rack, program.clone(), cluster_dir.folder(role, id), port)?);
                Ok::<_, Error>(())
            };
            (1..).zip(broker_ports).try_for_each(|(id, port)| add(Role::Broker, id, port))?;
            (FIRST_CONTROLLER..).take(self.controllers).try_for_each(|id| add(Role::Controller, id, Port::free()?))?;
            let network = Network::start()?;
            members.iter().try_for_each(|&(role, id)| cluster_dir.claim(role, id))?;
            for node in &nodes {
                node.configure(&self.configuration(node, &nodes, &network)?)?;
            }

            let brokers = nodes.iter().filter(|node| node.role() == Role::Broker);
            let route =
                |node: &Node| Route { broker: node.id(), port: node.advertised_port(), broker_port: node.port() };
            let (client_relays, relay_thread) = ClientRelays::start(&brokers.map(route).collect::<Vec<_>>())?;
            nodes.iter().for_each(|node| client_relays.follow_process(node.id(), node.watch_process()));

            let cluster = Cluster::new(nodes, network, client_relays, relay_thread, cluster_dir, self.detection_time());
            cluster.nodes().iter().rev().try_for_each(Node::spawn)?;
            cluster.ready().await?;
            Ok(cluster)
        })
    }

    fn validate(&self) -> Result<(), Error> {
        let Self { brokers, controllers, .. } = *self;
        let problem = if !(1..=MAX_BROKERS).contains(&brokers) {
            format!("a local cluster has 1 to {MAX_BROKERS} brokers, not {brokers}")
        } else if !(1..=MAX_CONTROLLERS).contains(&controllers) {
            format!("a local cluster has 1 to {MAX_CONTROLLERS} controllers, not {controllers}")
        } else if let Some(first) =
            self.first_port.filter(|&first| first == 0 || usize::from(first) + brokers > 1 << 16)
        {
            format!("{brokers} ports from {first} on are not all between 1 and 65535")
        } else if let Err(problem) = check_racks(&self.racks, brokers) {
            problem
        } else if !self.racks.is_empty() && self.settings.contains_key("broker.rack") {
            "the racks give each broker its broker.rack; leave out either them or that setting".to_owned()
        } else {
            return self.settings.keys().try_for_each(|name| check_setting(name)).map_err(Error::Invalid);
        };
        Err(Error::Invalid(problem))
    }

    /// Returns the longer of the replica lag limit and the broker session timeout.
    fn detection_time(&self) -> Duration {
        let given = |name| Some((name, self.settings.get(name)?.as_str()));
        let lag = given("replica.lag.time.max.ms").unwrap_or(("replica.lag.time.max.ms", LAG_LIMIT_MS));
        // With a bad value the nodes do not start, and say why.
        let settings = Settings::new([lag].into_iter().chain(given("broker.session.timeout.ms")));
        settings.map_or(Duration::ZERO, |it| {
            it.get(keys::REPLICA_LAG_TIME_MAX_MS).max(it.get(keys::BROKER_SESSION_TIMEOUT_MS))
        })
    }

    fn rack_of(&self, broker: i32) -> Option<String> {
        let in_turn = self.racks.iter().cycle().nth(broker as usize - 1);
        in_turn.or(self.settings.get("broker.rack")).map(|name| name.trim().to_owned()).filter(|name| !name.is_empty())
    }

    /// Refuses a changed set of voters, because new ones could outvote those that hold the cluster's metadata.
    fn check_quorum(&self, cluster_dir: &ClusterDir) -> Result<(), Error> {
        let ids = (FIRST_CONTROLLER..).take(MAX_CONTROLLERS);
        let earlier = ids.filter(|&id| cluster_dir.folder(Role::Controller, id).exists()).last();
        match earlier.map(|id| (id - FIRST_CONTROLLER + 1) as usize) {
            Some(earlier) if earlier != self.controllers => Err(Error::Invalid(format!(
                "the number of controllers of the cluster in {} is {earlier}, and cannot change; \
                 keep it, or choose another data directory",
                cluster_dir.path.display()
            ))),
            _ => Ok(()),
        }
    }

    /// Returns a node's settings. This opens the relays through which it reaches the controllers and the other
    /// brokers reach it.
    fn configuration(&self, node: &Node, all: &[Node], network: &Network) -> Result<BTreeMap<String, String>, Error> {
        let mut voters = Vec::new();
        for voter in all.iter().filter(|other| other.role() == Role::Controller) {
            let address = match voter.id() == node.id() {
                true => voter.address(),
                false => network.relay(Caller::Node(node.id()), voter.id(), voter.port())?,
            };
            voters.push(format!("{}@{address}", voter.id()));
        }
        let mut own = vec![
            ("node.id", node.id().to_string()),
            ("process.roles", node.role().to_string()),
            ("controller.listener.names", "CONTROLLER".to_owned()),
            ("controller.quorum.voters", voters.join(",")),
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
        match node.replication_port() {
            Some(port) => {
                let relay = network.broker_relay(node.id(), port, node.watch_process())?;
                own.extend([
                    ("listeners", format!("PLAINTEXT://127.0.0.1:{},REPLICATION://127.0.0.1:{port}", node.port())),
                    ("advertised.listeners", format!("PLAINTEXT://{address},REPLICATION://{relay}")),
                    ("listener.security.protocol.map", PROTOCOLS.to_owned()),
                    ("inter.broker.listener.name", "REPLICATION".to_owned()),
                ]);
            }
            None => own.push(("listeners", format!("CONTROLLER://{address}"))),
        }
        Ok(own.into_iter().map(|(name, value)| (name.to_owned(), value)).chain(self.settings.clone()).collect())
    }
}

/// Validates the builder, without looking at the directory or the ports.
pub fn check_shape(builder: &Builder) -> Result<(), Error> {
    builder.validate()
}

/// A rack's name must fit into a list, and into the text of a fault.
pub(crate) fn check_racks(names: &[String], brokers: usize) -> Result<(), String> {
    let is_allowed = |letter: char| letter.is_alphanumeric() || "._-/".contains(letter);
    if let Some(name) = names.iter().find(|name| name.is_empty() || !name.chars().all(is_allowed)) {
        return Err(format!("{name:?} is not a rack's name, which has letters, digits, '.', '_', '-' and '/'"));
    }
    match names.get(brokers) {
        Some(name) => Err(format!("no broker is left for the rack {name}; name fewer racks, or start more brokers")),
        None => Ok(()),
    }
}

pub(crate) fn check_setting(name: &str) -> Result<(), String> {
    match RESERVED.contains(&name) {
        true => Err(format!("a local cluster sets {name} itself; to choose it, run each node with `highwater server`")),
        false => Ok(()),
    }
}
