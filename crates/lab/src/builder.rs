//! Describes a local cluster, and starts it.

use std::collections::BTreeMap;
use std::env;
use std::path::PathBuf;
use std::time::Duration;

use futures_util::future::BoxFuture;
use highwater_metadata::settings::{Settings, keys};

use crate::client_relay::ClientRelays;
use crate::cluster_dir::ClusterDir;
use crate::membership::{Membership, Relays};
use crate::network::Network;
use crate::node_config::{LAG_LIMIT_MS, Template, check_setting};
use crate::node_ids::{FIRST_CONTROLLER, MAX_BROKERS, MAX_CONTROLLERS, NodeIds};
use crate::{Cluster, Error, Node, Role};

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

    /// Sets the number of controllers, from 1 to 9. Once the directory has data, only
    /// [`Cluster::add_controller`] and [`Cluster::remove`] change it.
    pub fn controllers(self, controllers: usize) -> Self {
        Self { controllers, ..self }
    }

    /// Puts the brokers in these racks, in turn: with `["a", "b"]`, brokers 1 and 3 are in `a`. A consumer that sets
    /// `client.rack` then reads from a replica in its own rack, and `rack:NAME` is a target of faults.
    pub fn racks(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { racks: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// Keeps the cluster's data here, and goes on from what an earlier cluster left. The start fails if a node's folder
    /// holds files of something else. If nodes were added or removed there, the cluster starts with the nodes that it had,
    /// whatever numbers are set.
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
            let ids = NodeIds::new(self.brokers, self.controllers);
            let cluster_dir = ClusterDir::open(self.directory.as_deref(), &ids)?;
            let ids = match cluster_dir.recorded_nodes()? {
                Some(recorded) => recorded,
                None => self.check_quorum(&cluster_dir).map(|()| ids)?,
            };
            let detection_time = self.detection_time();
            let program = self.program.or_else(|| env::var_os("HIGHWATER").map(PathBuf::from));
            let program = program.unwrap_or_else(|| "highwater".into());
            let brokers = ids.with_role(Role::Broker).count();
            let template = Template { brokers, racks: self.racks, settings: self.settings };

            let network = Network::start()?;
            let (client_relays, relay_thread) = ClientRelays::start(&[])?;
            let relays = Relays { network: &network, clients: &client_relays };
            let membership = Membership::new(ids, template, program, self.first_port, cluster_dir, relays)?;
            let cluster = Cluster::new(membership, network, client_relays, relay_thread, detection_time);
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

    /// Refuses a changed set of voters, because new ones could outvote those that hold the cluster's metadata.
    fn check_quorum(&self, cluster_dir: &ClusterDir) -> Result<(), Error> {
        let ids = (FIRST_CONTROLLER..).take(MAX_CONTROLLERS);
        let earlier = ids.filter(|&id| cluster_dir.folder(Role::Controller, id).exists()).last();
        match earlier.map(|id| (id - FIRST_CONTROLLER + 1) as usize) {
            Some(earlier) if earlier != self.controllers => Err(Error::Invalid(format!(
                "the number of controllers of the cluster in {} is {earlier}, and cannot change at a start; \
                 keep it and use `highwater fault add controller`, or choose another data directory",
                cluster_dir.path.display()
            ))),
            _ => Ok(()),
        }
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
