//! The settings of a broker that was configured for ZooKeeper, or for a Kafka of that time.

use highwater_metadata::settings::{Key, Settings, Value, keys};
use highwater_metadata::{Address, ConfigMap, NodeId};

use super::listeners::{DEFAULT_PORT, Listeners, is_everywhere, parse_address};
use super::{Note, Problem, initial_topics};

const DEFAULT_ZOOKEEPER_PORT: u16 = 2181;
/// Kafka starts here too.
const FIRST_GENERATED_ID: u32 = 1001;
const GENERATED_IDS: u32 = 1_000_000;
/// The old settings for the address to listen at. They are not in the table, because Kubernetes sets `KAFKA_PORT` to a
/// URL.
pub(super) const HOST_NAME: &str = "host.name";
pub(super) const PORT: &str = "port";

/// What `zookeeper.connect` says, and what else a broker needs to know in order to act on it.
#[derive(Clone, Debug)]
pub(crate) struct Connect {
    pub servers: Vec<Address>,
    /// The path that follows the servers. It is empty, or starts with a slash.
    pub chroot: String,
    /// A setting that makes sense only with more brokers.
    pub needs_peers: Option<&'static str>,
    /// Whether the node's id was generated, so that one in its data directory takes its place.
    pub generated_id: bool,
    /// A setting that asks for a protected ZooKeeper. Of the two, TLS comes first.
    pub protection: Option<&'static str>,
}

/// Returns whether the broker has to ask at `zookeeper.connect` for its controllers, and removes from `known` what has
/// no effect in either case.
pub(super) fn is_used(known: &mut ConfigMap, notes: &mut Vec<Note>) -> bool {
    if !known.contains_key(keys::ZOOKEEPER_CONNECT.name()) {
        return false;
    }
    if has_quorum(known) || known.get(keys::PROCESS_ROLES.name()).is_some_and(|roles| roles.contains("controller")) {
        known.remove(keys::ZOOKEEPER_CONNECT.name());
        notes.push(Note::Warning("ZooKeeper is unused, since other settings say who the controllers are".to_owned()));
        return false;
    }
    // Kafka ignores these too, when it runs with ZooKeeper.
    for name in [keys::CLUSTER_ID.name(), keys::PROCESS_ROLES.name()] {
        known.remove(name);
    }
    if known.get(keys::BROKER_ID.name()).is_some_and(|id| id == "-1") {
        known.remove(keys::BROKER_ID.name());
    }
    true
}

fn has_quorum(known: &ConfigMap) -> bool {
    let quorum = [keys::CONTROLLER_QUORUM_VOTERS, keys::CONTROLLER_QUORUM_BOOTSTRAP_SERVERS];
    quorum.iter().any(|key| known.contains_key(key.name()))
}

impl Connect {
    pub const TLS: &str = "zookeeper.ssl.client.enable";
    pub const ACLS: &str = "zookeeper.set.acl";

    pub(super) fn of(settings: &Settings) -> Result<Option<Self>, Problem> {
        let Some(text) = settings.get(keys::ZOOKEEPER_CONNECT) else { return Ok(None) };
        let (servers, path) = text.split_once('/').unwrap_or((&text, ""));
        let server = |entry: &str| {
            let mut address =
                parse_address(entry).or_else(|| parse_address(&format!("{entry}:{DEFAULT_ZOOKEEPER_PORT}")))?;
            if is_everywhere(&address.host) {
                address.host = "localhost".to_owned();
            }
            Some(address)
        };
        let entries = servers.split(',').map(str::trim).filter(|entry| !entry.is_empty());
        let servers: Option<Vec<_>> = entries.map(server).collect();
        let path = path.trim_end_matches('/');
        let Some(servers) = servers.filter(|servers| !servers.is_empty() && !path.starts_with('/')) else {
            let form = "host:port with commas between entries, and at most one /path at the end";
            return Err(Problem::Malformed { setting: keys::ZOOKEEPER_CONNECT.name(), entry: text, form });
        };
        Ok(Some(Self {
            servers,
            chroot: if path.is_empty() { String::new() } else { format!("/{path}") },
            needs_peers: needs_peers(settings),
            generated_id: !settings.is_set(keys::NODE_ID),
            protection: None,
        }))
    }
}

/// Returns a setting that is given, and makes sense only with several brokers.
pub(super) fn needs_peers(settings: &Settings) -> Option<&'static str> {
    fn above_one<T: Value + PartialOrd + From<u8>>(settings: &Settings, key: Key<T>) -> Option<&'static str> {
        (settings.is_set(key) && settings.get(key) > T::from(1)).then(|| key.name())
    }
    let topics = initial_topics::parse(settings).unwrap_or_default();
    above_one(settings, keys::DEFAULT_REPLICATION_FACTOR)
        .or(above_one(settings, keys::MIN_INSYNC_REPLICAS))
        .or(above_one(settings, keys::OFFSETS_TOPIC_REPLICATION_FACTOR))
        .or(above_one(settings, keys::TRANSACTION_STATE_LOG_REPLICATION_FACTOR))
        .or(above_one(settings, keys::TRANSACTION_STATE_LOG_MIN_ISR))
        .or(topics.iter().any(|topic| topic.replication_factor > Some(1)).then(|| keys::CREATE_TOPICS.name()))
}

/// Returns an id for a broker that would have asked ZooKeeper for one. No two brokers advertise the same addresses, and
/// should two get the same id all the same, the controller refuses the second.
pub(super) fn generated_id(listeners: &Listeners) -> NodeId {
    let addresses: String = listeners.broker.iter().map(|listener| format!("{},", listener.advertised)).collect();
    NodeId((FIRST_GENERATED_ID + crc32c::crc32c(addresses.as_bytes()) % GENERATED_IDS).cast_signed())
}

/// Returns whether `advertised.host.name` and `advertised.port` have an effect without ZooKeeper, and warns of those
/// that have none. They are often left over, so they must not stop a node or make it listen more widely.
pub(super) fn old_address_applies(known: &ConfigMap, in_image: bool, notes: &mut Vec<Note>) -> bool {
    let applies = match known.get(keys::LISTENERS.name()) {
        Some(listeners) => listeners.split(',').any(|entry| entry.trim().starts_with("PLAINTEXT://")),
        None => in_image && !has_quorum(known),
    };
    for name in [keys::ADVERTISED_HOST_NAME.name(), keys::ADVERTISED_PORT.name()] {
        if !applies && known.contains_key(name) && !known.contains_key(keys::ADVERTISED_LISTENERS.name()) {
            notes.push(Note::Warning(format!(
                "{name} is ignored, since listeners names no PLAINTEXT listener; set advertised.listeners instead"
            )));
        }
    }
    applies
}

/// Writes the addresses that are given as a host and a port as listeners. With `is_public`, a broker that names no
/// address at all listens on every interface and advertises its machine's name, as Kafka does.
pub(super) fn translate_addresses(known: &mut ConfigMap, host: Option<&str>, port: Option<&str>, is_public: bool) {
    let told_host = known.get(keys::ADVERTISED_HOST_NAME.name()).cloned();
    let told_port = known.get(keys::ADVERTISED_PORT.name()).cloned();
    let is_told = told_host.is_some() || told_port.is_some();
    if known.contains_key(keys::ADVERTISED_LISTENERS.name()) || !(is_told || is_public) {
        return;
    }
    let port = port.and_then(|port| port.parse().ok()).unwrap_or(DEFAULT_PORT);
    let bound = Address { host: host.unwrap_or_default().to_owned(), port };
    let listeners = known.entry(keys::LISTENERS.name().to_owned()).or_insert_with(|| format!("PLAINTEXT://{bound}"));
    let plaintext = listeners.split(',').find_map(|entry| parse_address(entry.trim().strip_prefix("PLAINTEXT://")?));
    if is_told {
        let bound = plaintext.unwrap_or(bound);
        let host = told_host.unwrap_or_else(|| if is_everywhere(&bound.host) { String::new() } else { bound.host });
        let told = Address { host, port: told_port.and_then(|port| port.parse().ok()).unwrap_or(bound.port) };
        known.insert(keys::ADVERTISED_LISTENERS.name().to_owned(), format!("PLAINTEXT://{told}"));
    }
}
