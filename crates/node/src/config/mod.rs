//! Reading a node's configuration, as it would be written for Apache Kafka or for one of its container images.

mod error;
mod listener_security;
mod listeners;
mod prefixed;
mod properties;
mod quorum;
mod security;
#[cfg(test)]
mod security_tests;
mod sources;
#[cfg(test)]
mod tests;
mod unknown_keys;

use std::fmt;
use std::path::PathBuf;

pub use error::{ConfigError, Problem};
use highwater_metadata::settings::{self, Settings, keys};
use highwater_metadata::{Address, ConfigMap, NodeId, Voters};
pub(crate) use listeners::Listeners;
use prefixed::Prefixed;
pub use properties::{Property, parse_properties};
pub(crate) use security::Security;
pub use sources::{Origin, Sources};

/// A configuration that is valid as a whole.
#[derive(Debug)]
pub struct Config {
    pub(crate) settings: Settings,
    pub(crate) node_id: NodeId,
    pub(crate) directory: PathBuf,
    /// Where the controller keeps its store, if the node has one and names a place for it.
    pub(crate) metadata_directory: Option<PathBuf>,
    pub(crate) listeners: Listeners,
    /// This is empty for a node that is the only voter and does not configure its address.
    pub(crate) voters: Voters,
    pub(crate) http: Option<Address>,
    pub(crate) security: Security,
    /// The per-listener settings, with their values unless those are secret.
    prefixed: Vec<(String, Option<String>)>,
    notes: Vec<Note>,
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
        let mut notes = Vec::new();
        let is_from_file = |entry: &sources::Entry| matches!(entry.origin, Origin::File { .. });
        if let Some(path) = sources.file.as_ref().filter(|_| !given.values().any(is_from_file)) {
            notes.push(Note::Warning(format!("no setting comes from {}", path.display())));
        }
        let (mut known, prefixed) = unknown_keys::classify(&given, &mut notes)?;
        if let Some(directory) = sources.image_directory() {
            known.entry(keys::LOG_DIR.name().to_owned()).or_insert_with(|| directory.to_owned());
        }
        let bootstrap_servers = given.get(quorum::BOOTSTRAP_SERVERS).map(|entry| entry.value.as_str());
        Self::check(&known, &prefixed, bootstrap_servers, sources.in_image(), notes).map_err(|problem| ConfigError {
            origin: problem.setting().and_then(|name| given.get(name)).map(|entry| entry.origin.clone()),
            problem,
        })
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
        let found = settings::describe_broker(&ConfigMap::new(), &self.settings).into_iter().filter(|found| {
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

    fn check(
        known: &ConfigMap,
        prefixed: &Prefixed,
        bootstrap_servers: Option<&str>,
        in_image: bool,
        mut notes: Vec<Note>,
    ) -> Result<Self, Problem> {
        let settings = Settings::new(known)?;
        let roles = Roles::of(&settings)?;
        let node_id = quorum::node_id(&settings)?;
        let voters = quorum::voters(&settings, node_id, roles, bootstrap_servers)?;
        let listeners = Listeners::of(&settings, roles, voters.get(&node_id), in_image, &mut notes)?;
        let http = settings.get(keys::HTTP_LISTENER).map(|text| listeners::http_address(&text)).transpose()?;
        let (http, https) = http.unzip();
        listeners.check_ports(http.as_ref())?;
        let security = Security::of(&settings, prefixed, &listeners, https == Some(true), &mut notes)?;
        let heartbeat = keys::BROKER_HEARTBEAT_INTERVAL_MS;
        let session = keys::BROKER_SESSION_TIMEOUT_MS;
        if roles.broker && settings.get(heartbeat) >= settings.get(session) {
            return Err(Problem::SlowHeartbeat { session: settings.get(session).as_millis() });
        }

        let mut derived = listeners.as_settings();
        derived.insert(keys::NODE_ID.name().to_owned(), node_id.to_string());
        derived.insert(keys::PROCESS_ROLES.name().to_owned(), roles.to_string());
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
            settings,
            node_id,
            directory: directory.into(),
            metadata_directory: metadata_directory.map(PathBuf::from),
            listeners,
            voters,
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
