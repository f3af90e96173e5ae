//! Reading a node's configuration, as it would be written for Apache Kafka or for one of its container images.

mod error;
mod image;
mod initial_topics;
mod listener_security;
mod listeners;
mod prefixed;
mod properties;
mod quorum;
mod security;
#[cfg(test)]
mod security_tests;
mod sources;
mod stand_in;
#[cfg(test)]
mod tests;
mod unknown_keys;
mod zookeeper;
#[cfg(test)]
mod zookeeper_tests;

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

pub use error::{ConfigError, Problem};
use highwater_broker::InitialTopic;
use highwater_metadata::settings::{self, Settings, keys};
use highwater_metadata::{Address, ConfigMap, NodeId, Voters};
use highwater_rpc::known_voters::QuorumConfig;
use highwater_security::Credentials;
pub(crate) use listeners::Listeners;
use prefixed::Prefixed;
pub use properties::{Property, parse_properties};
pub(crate) use quorum::parse_voters;
pub(crate) use security::Security;
pub use sources::{Origin, Sources};
pub(crate) use zookeeper::Connect;

/// A configuration that is valid as a whole.
#[derive(Debug)]
pub struct Config {
    pub(crate) settings: Settings,
    pub(crate) node_id: NodeId,
    pub(crate) directory: PathBuf,
    /// Where the controller keeps its store, if the node has one and names a place for it.
    pub(crate) metadata_directory: Option<PathBuf>,
    pub(crate) listeners: Listeners,
    /// This is empty for a node that has to ask for them, or that is the only voter and does not configure its address.
    pub(crate) voters: Voters,
    /// Where the node asks for the voters, if it has to.
    pub(crate) bootstrap_servers: Vec<Address>,
    /// Where the node dials controllers that need not be voters.
    pub(crate) controller_addresses: Voters,
    pub(crate) zookeeper: ZooKeeper,
    pub(crate) initial_topics: Vec<InitialTopic>,
    pub(crate) in_image: bool,
    pub(crate) http: Option<Address>,
    pub(crate) security: Security,
    /// The per-listener settings, with their values unless those are secret.
    prefixed: Vec<(String, Option<String>)>,
    notes: Vec<Note>,
}

/// What a node has to do with ZooKeeper.
#[derive(Debug, Default)]
pub(crate) enum ZooKeeper {
    #[default]
    Unused,
    /// The node is a broker that asks there for its controllers. Until it has, it is set up to be its own.
    Connect(Connect),
    /// The node is a controller that stands in for a ZooKeeper server.
    StandIn { client_port: u16 },
    /// The node is an image's default one. But a ZooKeeper service may have no variables either, so it takes on this
    /// other configuration if a broker calls it as one before it has a topic.
    Undecided(Box<Config>),
}

/// A remark about a valid configuration.
#[derive(Clone, Debug, PartialEq)]
pub enum Note {
    /// Probably a mistake.
    Warning(String),
    /// Names that mean something to Kafka, to Java or to an image, and nothing here.
    Ignored(Vec<String>),
}

impl Config {
    pub fn load(sources: &Sources) -> Result<Self, ConfigError> {
        let given = sources.read()?;
        if let Some(server) = stand_in::Server::described(sources, &given)? {
            return Self::of_stand_in(&server, sources, &given);
        }
        let mut notes = Vec::new();
        let is_from_file = |entry: &sources::Entry| matches!(entry.origin, Origin::File { .. });
        if let Some(path) = sources.file.as_ref().filter(|_| !given.values().any(is_from_file)) {
            notes.push(Note::Warning(format!("no setting comes from {}", path.display())));
        }
        let (mut known, prefixed) = unknown_keys::classify(&given, &mut notes)?;
        let uses_zookeeper = zookeeper::is_used(&mut known, &mut notes);
        let [host, port] = [zookeeper::HOST_NAME, zookeeper::PORT].map(|name| given.get(name).map(|it| &*it.value));
        let is_public = uses_zookeeper && (sources.in_image() || host.is_some() || port.is_some());
        if uses_zookeeper || zookeeper::old_address_applies(&known, sources.in_image(), &mut notes) {
            zookeeper::translate_addresses(&mut known, host, port, is_public);
        }
        if sources.in_image() && [keys::LOG_DIR.name(), keys::LOG_DIRS.name()].iter().all(|it| !known.contains_key(*it))
        {
            known.insert(keys::LOG_DIR.name().to_owned(), image::data_directory(sources, uses_zookeeper)?.to_owned());
        }
        let mut config = Self::check(&known, &prefixed, sources.in_image(), notes).map_err(|problem| ConfigError {
            origin: problem.setting().and_then(|name| given.get(name)).map(|entry| entry.origin.clone()),
            problem,
        })?;
        if let ZooKeeper::Connect(connect) = &mut config.zookeeper {
            let is_on = |name: &&str| given.get(*name).is_some_and(|it| it.value.eq_ignore_ascii_case("true"));
            connect.protection = [Connect::TLS, Connect::ACLS].into_iter().find(is_on);
        }
        let is_default =
            stand_in::may_be_zookeeper(sources, &given) && config.http.is_none() && !config.security.guarded;
        if is_default && !image::holds_topic(&config.directory) {
            let other = Self::of_stand_in(&stand_in::Server::of_variables(sources)?, sources, &given)?;
            config.zookeeper = ZooKeeper::Undecided(Box::new(other));
        }
        Ok(config)
    }

    fn of_stand_in(
        server: &stand_in::Server,
        sources: &Sources,
        given: &BTreeMap<String, sources::Entry>,
    ) -> Result<Self, ConfigError> {
        // A server that is started with a file may share its container, and so the variables, with a broker.
        let applies = |name: &str| name.starts_with("logging.") || name.starts_with("http.") && sources.file.is_none();
        let own = given.iter().filter(|(name, _)| applies(name) && settings::Setting::of_node(name).is_ok());
        let known = own.map(|(name, entry)| (name.clone(), entry.value.clone())).chain(server.settings()).collect();
        let config = Self::check(&known, &Prefixed::default(), sources.in_image(), Vec::new())?;
        Ok(Self { zookeeper: ZooKeeper::StandIn { client_port: server.client_port }, ..config })
    }

    pub(crate) fn set_node_id(&mut self, id: NodeId) {
        self.node_id = id;
        self.set(keys::NODE_ID.name(), id.to_string());
    }

    /// Settles that a broker with `zookeeper.connect` is its own controller.
    pub(crate) fn become_own_controller(&mut self) {
        self.set(keys::PROCESS_ROLES.name(), "broker,controller".to_owned());
    }

    /// Settles that a broker with `zookeeper.connect` joins the controllers that stand in for ZooKeeper.
    pub(crate) fn join(&mut self, voters: Voters) {
        self.voters = voters;
        self.listeners.controller = None;
        self.metadata_directory = None;
        self.security.to_controllers = Credentials::default();
    }

    fn set(&mut self, name: &str, value: String) {
        self.settings = self.settings.with(&[(name.to_owned(), value)].into());
    }

    pub fn node_id(&self) -> NodeId {
        self.node_id
    }

    /// Returns where other machines reach this node's controller, if it has one with a fixed port.
    pub fn advertised_controller(&self) -> Option<&Address> {
        self.listeners.advertised_controller.as_ref()
    }

    pub fn controller_listener_name(&self) -> &str {
        &self.listeners.quorum
    }

    pub(crate) fn quorum(&self) -> QuorumConfig {
        QuorumConfig {
            voters: self.voters.clone(),
            bootstrap_servers: self.bootstrap_servers.clone(),
            addresses: self.controller_addresses.clone(),
            advertised: self.listeners.advertised_controller.clone(),
            is_private: self.listeners.controller.as_ref().is_some_and(|bind| bind.port == 0),
        }
    }

    pub fn notes(&self) -> &[Note] {
        &self.notes
    }

    /// Returns every setting that has a value, as the lines of a properties file. Secrets are hidden.
    pub fn effective(&self) -> String {
        let is_synonym = |name| keys::ALL.iter().any(|row| row.synonyms.iter().any(|&(other, _)| other == name));
        // Once this is written out, the map of protocols has to name it.
        let names = keys::CONTROLLER_LISTENER_NAMES;
        let is_implied = !self.settings.is_set(names) && self.settings.is_set(keys::LISTENER_SECURITY_PROTOCOL_MAP);
        let found =
            settings::describe_broker(settings::BrokerLayers::of_node(&self.settings)).into_iter().filter(|found| {
                let is_given = found.source == settings::Source::Node;
                // An empty value has a meaning only for this setting.
                let may_be_empty = is_given && found.name == keys::SSL_ENDPOINT_IDENTIFICATION_ALGORITHM.name();
                let has_value = found.value.as_ref().is_some_and(|value| may_be_empty || !value.is_empty());
                let is_left_out = is_synonym(found.name) || (is_implied && found.name == names.name());
                !is_left_out && (has_value || found.secret && is_given)
            });
        let all = found.map(|found| (found.name.to_owned(), found.value)).chain(self.prefixed.iter().cloned());
        let lines = all.map(|(name, value)| match value {
            Some(value) => format!("{}={}\n", name.escape_debug(), properties::escape(&value)),
            None => format!("# {} is set, and hidden\n", name.escape_debug()),
        });
        lines.collect()
    }

    fn check(known: &ConfigMap, prefixed: &Prefixed, in_image: bool, mut notes: Vec<Note>) -> Result<Self, Problem> {
        let settings = Settings::new(known)?;
        let roles = Roles::of(&settings)?;
        let mut node_id = quorum::node_id(&settings)?;
        let connect = Connect::of(&settings)?;
        let mut bootstrap_servers = quorum::bootstrap_servers(&settings)?;
        let voters = quorum::voters(&settings, node_id, roles, &bootstrap_servers)?;
        if !voters.is_empty() {
            bootstrap_servers.clear();
        }
        let addresses = keys::CONTROLLER_QUORUM_ADDRESSES;
        let controller_addresses = quorum::parse_voters(addresses.name(), settings.get(addresses))?;
        let listeners = Listeners::of(&settings, roles, voters.get(&node_id), in_image, &mut notes)?;
        if listeners.controller_is_private && !(bootstrap_servers.is_empty() && voters.is_empty()) {
            return Err(Problem::NoControllerListener(listeners.quorum));
        }
        if connect.as_ref().is_some_and(|connect| connect.generated_id) {
            node_id = zookeeper::generated_id(&listeners);
        }
        let is_alone = roles.broker && voters.is_empty() && bootstrap_servers.is_empty() && connect.is_none();
        if let Some(setting) = zookeeper::needs_peers(&settings).filter(|_| is_alone) {
            notes.push(Note::Warning(format!(
                "{setting} asks for more than one broker, but this node is a cluster of its own; if it is one of \
                 several, set controller.quorum.voters on each"
            )));
        }
        let http = settings.get(keys::HTTP_LISTENER).map(|text| listeners::http_address(&text)).transpose()?;
        let (http, https) = http.unzip();
        listeners.check_ports(http.as_ref())?;
        let security = Security::of(&settings, prefixed, &listeners, https == Some(true), &mut notes)?;
        let heartbeat = keys::BROKER_HEARTBEAT_INTERVAL_MS;
        let session = keys::BROKER_SESSION_TIMEOUT_MS;
        if roles.broker && settings.get(heartbeat) >= settings.get(session) {
            return Err(Problem::SlowHeartbeat { session: settings.get(session).as_millis() });
        }

        let mut derived = listeners.as_settings(connect.is_none());
        derived.insert(keys::NODE_ID.name().to_owned(), node_id.to_string());
        let settled_roles = Roles { controller: roles.controller && connect.is_none(), ..roles };
        derived.insert(keys::PROCESS_ROLES.name().to_owned(), settled_roles.to_string());
        if !voters.is_empty() {
            let spelled: Vec<_> = voters.iter().map(|(id, address)| format!("{id}@{address}")).collect();
            derived.insert(keys::CONTROLLER_QUORUM_VOTERS.name().to_owned(), spelled.join(","));
        }
        let directory = directory(&settings)?;
        derived.insert(keys::LOG_DIRS.name().to_owned(), directory.clone());
        let metadata_directory = settings.get(keys::METADATA_LOG_DIR).filter(|_| roles.controller);
        let metadata_directory =
            metadata_directory.map(|path| local_path(keys::METADATA_LOG_DIR.name(), &path)).transpose()?;
        let settings = settings.with(&derived);
        Ok(Self {
            initial_topics: initial_topics::parse(&settings)?,
            settings,
            node_id,
            directory: directory.into(),
            metadata_directory: metadata_directory.map(PathBuf::from),
            listeners,
            voters,
            bootstrap_servers,
            controller_addresses,
            zookeeper: connect.map_or(ZooKeeper::Unused, ZooKeeper::Connect),
            in_image,
            http,
            security,
            prefixed: prefixed.shown(),
            notes,
        })
    }
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Warning(text) => f.write_str(&properties::printable(text)),
            Self::Ignored(names) => write!(f, "ignored, since Highwater has no use for them: {}", names.join(", ")),
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Roles {
    broker: bool,
    controller: bool,
}

impl Roles {
    fn of(settings: &Settings) -> Result<Self, Problem> {
        let names = settings.get(keys::PROCESS_ROLES);
        let has = |role| names.iter().any(|name| name == role);
        if names.is_empty() {
            Err(Problem::NoRole)
        } else {
            Ok(Self { broker: has("broker"), controller: has("controller") })
        }
    }
}

impl fmt::Display for Roles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match (self.broker, self.controller) {
            (true, true) => "broker,controller",
            (true, false) => "broker",
            (false, _) => "controller",
        })
    }
}

fn directory(settings: &Settings) -> Result<String, Problem> {
    let list = settings.get(keys::LOG_DIRS);
    let paths: Vec<_> = list.split(',').map(str::trim).filter(|path| !path.is_empty()).collect();
    let [path] = paths[..] else { return Err(Problem::SeveralDirectories(paths.len())) };
    local_path(keys::LOG_DIRS.name(), path)
}

fn local_path(setting: &'static str, path: &str) -> Result<String, Problem> {
    match path.as_bytes() {
        [drive, b':', ..] if drive.is_ascii_alphabetic() => Err(Problem::WindowsPath(setting)),
        _ => Ok(path.to_owned()),
    }
}
