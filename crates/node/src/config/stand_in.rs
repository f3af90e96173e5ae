//! Reads the configuration of a ZooKeeper server, from its file or from the variables of its images, as that of a
//! controller which stands in for it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use highwater_metadata::settings::keys;
use highwater_metadata::{Address, ConfigMap};

use super::listeners::{is_everywhere, parse_address};
use super::sources::{Entry, Origin, Sources, unquote};
use super::{ConfigError, Problem, image, parse_properties};

/// A server's id is added to this, since ZooKeeper's ids and brokers' ids are often the same numbers.
const FIRST_NODE_ID: u32 = 2_181_000;
const DEFAULT_PORT: u16 = 2181;
/// The controller's folder, beside whatever ZooKeeper has left in its own.
const FOLDER: &str = "highwater";
/// Where the official image has its file.
const IMAGE_FILE: &str = "/conf/zoo.cfg";
/// This key tells ZooKeeper's file from Kafka's.
pub(super) const CLIENT_PORT: &str = "clientport";

const PORT_VARIABLES: [&str; 3] = ["ZOOKEEPER_CLIENT_PORT", "ZOO_PORT", "ZOO_PORT_NUMBER"];
const ID_VARIABLES: [&str; 3] = ["ZOOKEEPER_SERVER_ID", "ZOO_MY_ID", "ZOO_SERVER_ID"];
const SERVERS_VARIABLES: [&str; 2] = ["ZOOKEEPER_SERVERS", "ZOO_SERVERS"];
/// Parts of the names that ask for TLS or a login, without separators and in lower case.
const PROTECTIONS: [&str; 6] = [
    "secureclientport",
    "requireclientauth",
    "requireclientsasl",
    "enforceauthenabled",
    "enableauth",
    "tlsclientenable",
];
const NO_PROTECTION: &str = "asks for a protected ZooKeeper, and the controller that stands in for one has neither TLS \
    nor logins; remove it, or give the brokers controller.quorum.voters and a protected controller listener";

/// A ZooKeeper server.
pub(super) struct Server {
    id: u32,
    pub client_port: u16,
    /// Every member's address for the other members. This is empty for a server that is alone.
    ensemble: BTreeMap<u32, Address>,
    directory: PathBuf,
}

impl Server {
    /// Returns the server that the sources describe, unless they describe a Kafka node.
    pub fn described(sources: &Sources, given: &BTreeMap<String, Entry>) -> Result<Option<Self>, ConfigError> {
        if given.get(CLIENT_PORT).is_some_and(|entry| matches!(entry.origin, Origin::File { .. })) {
            return Self::of_file(given).map(Some);
        }
        let is_zookeepers = |name: &String| {
            name.starts_with("ZOO_")
                || name == "ALLOW_ANONYMOUS_LOGIN"
                || name.starts_with("ZOOKEEPER_") && !name.starts_with("ZOOKEEPER_PORT")
        };
        let is_server = may_be_zookeeper(sources, given)
            && (variables(sources).keys().any(is_zookeepers) || Path::new(IMAGE_FILE).exists())
            && !image::holds_topic(Path::new(image::new_directory(sources, false)));
        is_server.then(|| Self::of_variables(sources)).transpose()
    }

    /// Reads the variables of the Confluent, official and Bitnami images.
    pub fn of_variables(sources: &Sources) -> Result<Self, ConfigError> {
        Self::of_container(sources, Path::new(IMAGE_FILE))
    }

    /// Reads the variables, and takes what they leave open from `file`, if that exists.
    pub fn of_container(sources: &Sources, file: &Path) -> Result<Self, ConfigError> {
        let variables = variables(sources);
        let mut settings = options(&variables);
        if file.exists() {
            let bytes = fs::read(file).map_err(|source| Problem::Unreadable { path: file.to_owned(), source })?;
            let origin = |line| Origin::File { path: file.to_owned(), line };
            for parsed in parse_properties(&String::from_utf8_lossy(&bytes)) {
                let property = parsed.map_err(|line| Problem::BadEscape.at(&origin(line)))?;
                let entry = Entry { value: property.value.trim().to_owned(), origin: origin(property.line_number) };
                settings.insert(property.name.to_lowercase(), entry);
            }
        }
        refuse_protection(variables.iter().filter(|(name, _)| name.starts_with("ZOO")).chain(&settings))?;
        let first = |names: &[&str]| names.iter().find_map(|name| variables.get(*name));
        let mut members = Vec::new();
        if let Some(entry) = first(&SERVERS_VARIABLES) {
            let words = entry.value.split(|letter: char| letter.is_whitespace() || ",;".contains(letter));
            for word in words.filter(|word| !word.is_empty()) {
                add_member(&mut members, word).ok_or_else(|| malformed_member(word, entry))?;
            }
        }
        if members.is_empty() {
            members = listed_members(&settings)?;
        }
        let directory = image::zookeeper_directory(sources);
        let id = first(&ID_VARIABLES).map(number).transpose()?;
        if let Some(id) = id.filter(|&id| id > 1 && members.is_empty()) {
            return Err(Problem::NoEnsemble(id).into());
        }
        let port = first(&PORT_VARIABLES).or(settings.get(CLIENT_PORT)).map(number).transpose()?;
        Self::new(id.or_else(|| stored_id(&directory)), port, members, directory)
    }

    /// Reads a `zoo.cfg` or `zookeeper.properties`.
    fn of_file(given: &BTreeMap<String, Entry>) -> Result<Self, ConfigError> {
        refuse_protection(given.iter().filter(|(_, entry)| matches!(entry.origin, Origin::File { .. })))?;
        let directory = Path::new(&given.get("datadir").ok_or(Problem::NoValue("dataDir".to_owned()))?.value);
        Self::new(
            stored_id(directory),
            Some(number(&given[CLIENT_PORT])?),
            listed_members(given)?,
            directory.to_owned(),
        )
    }

    fn new(id: Option<u16>, port: Option<u16>, members: Vec<Member>, directory: PathBuf) -> Result<Self, ConfigError> {
        let own = members.iter().find(|member| Some(member.id) == id || members.len() == 1);
        let client_port = port.or(own.and_then(|member| member.client_port)).unwrap_or(DEFAULT_PORT);
        if members.len() <= 1 {
            return Ok(Self { id: 1, client_port, ensemble: BTreeMap::new(), directory });
        }
        let id = own.ok_or(Problem::NotInEnsemble)?.id.into();
        let ensemble = members.into_iter().map(|member| (member.id.into(), member.address)).collect();
        Ok(Self { id, client_port, ensemble, directory })
    }

    /// Returns the settings of the controller. In an ensemble its listener has the port for the other members, since a
    /// server does not know their client ports.
    pub fn settings(&self) -> ConfigMap {
        let alone = BTreeMap::from([(self.id, Address { host: String::new(), port: self.client_port })]);
        let members = if self.ensemble.is_empty() { &alone } else { &self.ensemble };
        let voters = members.iter().map(|(id, address)| {
            let host = if is_everywhere(&address.host) { "localhost" } else { &address.host };
            format!("{}@{}", FIRST_NODE_ID + id, Address { host: host.to_owned(), port: address.port })
        });
        let values = [
            (keys::PROCESS_ROLES.name(), "controller".to_owned()),
            (keys::NODE_ID.name(), (FIRST_NODE_ID + self.id).to_string()),
            (keys::LISTENERS.name(), format!("CONTROLLER://:{}", members[&self.id].port)),
            (keys::CONTROLLER_QUORUM_VOTERS.name(), voters.collect::<Vec<_>>().join(",")),
            (keys::LOG_DIRS.name(), self.directory.join(FOLDER).to_string_lossy().into_owned()),
        ];
        values.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }
}

/// Returns whether this is a container in which nothing says what kind of Kafka node it is.
pub(super) fn may_be_zookeeper(sources: &Sources, given: &BTreeMap<String, Entry>) -> bool {
    let of_kafka = [
        keys::ZOOKEEPER_CONNECT.name(),
        keys::PROCESS_ROLES.name(),
        keys::NODE_ID.name(),
        keys::CONTROLLER_QUORUM_VOTERS.name(),
        keys::CONTROLLER_QUORUM_BOOTSTRAP_SERVERS.name(),
        keys::LISTENERS.name(),
        keys::ADVERTISED_LISTENERS.name(),
        keys::ADVERTISED_HOST_NAME.name(),
        keys::ADVERTISED_PORT.name(),
        keys::BROKER_ID.name(),
        keys::CLUSTER_ID.name(),
        keys::LOG_DIR.name(),
        keys::LOG_DIRS.name(),
        keys::CREATE_TOPICS.name(),
        keys::AUTHORIZER_CLASS_NAME.name(),
    ];
    let is_kafkas = |(name, entry): (&String, &Entry)| {
        of_kafka.contains(&name.as_str()) || !matches!(entry.origin, Origin::Variable(_))
    };
    sources.in_image() && sources.file.is_none() && !given.iter().any(is_kafkas)
}

/// Returns the variables that have a value, without those that Kubernetes sets in every container for each service.
fn variables(sources: &Sources) -> BTreeMap<String, Entry> {
    let all = sources.environment.iter().map(|(name, value)| (name, unquote(value)));
    let own = all.filter(|(name, value)| {
        !(value.is_empty() || value.starts_with("tcp://") || name.contains("_SERVICE_") || name.contains("_TCP_"))
    });
    own.map(|(name, value)| (name.clone(), Entry { value: value.to_owned(), origin: Origin::Variable(name.clone()) }))
        .collect()
}

/// Returns ZooKeeper's settings that are inside the values of variables: Java's options, and lines for its file.
fn options(variables: &BTreeMap<String, Entry>) -> BTreeMap<String, Entry> {
    let mut found = BTreeMap::new();
    for (variable, Entry { value, origin }) in variables {
        let prefix = match variable.as_str() {
            "ZOO_CFG_EXTRA" => "",
            name if ["OPTS", "JVMFLAGS", "EXTRA_ARGS"].iter().any(|end| name.ends_with(end)) => "-Dzookeeper.",
            _ => continue,
        };
        for (name, value) in value.split_whitespace().filter_map(|it| unquote(it).strip_prefix(prefix)?.split_once('='))
        {
            found.insert(name.to_lowercase(), Entry { value: unquote(value).to_owned(), origin: origin.clone() });
        }
    }
    found
}

fn stored_id(directory: &Path) -> Option<u16> {
    fs::read_to_string(directory.join("myid")).ok()?.trim().parse().ok()
}

/// Returns the members that the `server.ID` settings list.
fn listed_members(settings: &BTreeMap<String, Entry>) -> Result<Vec<Member>, ConfigError> {
    let mut members = Vec::new();
    for (name, entry) in settings.iter().filter(|(name, _)| name.starts_with("server.")) {
        for word in format!("{name}={}", entry.value).split(';') {
            add_member(&mut members, word).ok_or_else(|| malformed_member(word, entry))?;
        }
    }
    Ok(members)
}

struct Member {
    id: u16,
    address: Address,
    client_port: Option<u16>,
}

/// Parses one word of a list of servers. That is `[server.ID=]host:port:port[:role][::ID]`, or the `[host:]port` for
/// clients that follows it after a semicolon. A member without an id is numbered by its place.
fn add_member(members: &mut Vec<Member>, word: &str) -> Option<()> {
    if word.matches(':').count() < 2 {
        members.last_mut()?.client_port = Some(word.rsplit(':').next()?.parse().ok()?);
        return Some(());
    }
    let (id, rest) = match (word.split_once('='), word.rsplit_once("::")) {
        (Some((name, rest)), _) => (name.strip_prefix("server.")?.parse().ok()?, rest),
        (None, Some((rest, id))) => (id.parse().ok()?, rest),
        (None, None) => (u16::try_from(members.len() + 1).ok()?, word),
    };
    let (address, _election_port) =
        rest.trim_end_matches(":participant").trim_end_matches(":observer").rsplit_once(':')?;
    members.push(Member { id, address: parse_address(address)?, client_port: None });
    Some(())
}

fn malformed_member(word: &str, entry: &Entry) -> ConfigError {
    let form = "host:port:port for each, such as server.1=zoo1:2888:3888";
    Problem::Malformed { setting: "the list of servers", entry: word.to_owned(), form }.at(&entry.origin)
}

fn number(entry: &Entry) -> Result<u16, ConfigError> {
    let malformed = || Problem::Malformed { setting: "it", entry: entry.value.clone(), form: "a number up to 65535" };
    entry.value.parse().map_err(|_| malformed().at(&entry.origin))
}

fn refuse_protection<'a>(mut given: impl Iterator<Item = (&'a String, &'a Entry)>) -> Result<(), ConfigError> {
    let asks = |(name, entry): &(&String, &Entry)| {
        let name = name.to_lowercase().replace(['_', '.'], "");
        let is_off = ["no", "false", "0"].contains(&&*entry.value.to_lowercase());
        !is_off && PROTECTIONS.iter().any(|part| name.contains(part))
    };
    given.find(asks).map_or(Ok(()), |(name, entry)| {
        Err(Problem::Unsupported { name: name.escape_debug().to_string(), advice: NO_PROTECTION }.at(&entry.origin))
    })
}
