//! Configuration errors. Each message is one line that names the setting and the fix.

use std::path::PathBuf;
use std::{fmt, io};

use highwater_metadata::NodeId;
use highwater_metadata::settings::{SettingError, keys};
use highwater_security::Protocol;

use super::Origin;
use super::listener_security::ListenerSecurityError;
use super::properties::printable;

/// A problem, and where the setting at fault was given.
#[derive(Debug, thiserror::Error)]
pub struct ConfigError {
    pub origin: Option<Origin>,
    pub problem: Problem,
}

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("cannot read the configuration file {path}: {source}")]
    Unreadable { path: PathBuf, source: io::Error },
    #[error("this is not UTF-8 text; save the file as UTF-8")]
    NotText,
    #[error("\\u is not followed by the four hex digits of a character; write a backslash as \\\\")]
    BadEscape,
    #[error(
        "{0} is followed by a comment, which would be part of its value; put it on a line of its own, or write \\#"
    )]
    TrailingComment(String),
    #[error("{0} has no value; write {0}=VALUE")]
    NoValue(String),
    #[error("no line of {0} is a node setting; write one name=value a line, such as node.id=1")]
    NoSettings(PathBuf),
    #[error(transparent)]
    Setting(#[from] SettingError),
    #[error("{name} {advice}")]
    Unsupported { name: String, advice: &'static str },
    #[error("{setting} has the entry {entry:?}; write {form}")]
    Malformed { setting: &'static str, entry: String, form: &'static str },
    #[error("{setting} has {what} twice; give each entry its own")]
    Repeated { setting: &'static str, what: String },

    #[error("process.roles is empty; write broker, controller or broker,controller")]
    NoRole,
    #[error("broker.id is {broker} and node.id is {node}, but they are one setting; remove broker.id")]
    TwoIds { node: i32, broker: i32 },
    #[error("node.id is not set; give each node of the cluster its own")]
    NoId,
    #[error("log.dirs names {0} directories; give one, and join several disks below it with RAID or LVM")]
    SeveralDirectories(usize),
    #[error("{0} each hold a node's data; set log.dirs to the one to use")]
    SeveralUsedDirectories(String),
    #[error("{0} is a Windows path; write one such as /var/lib/kafka/data")]
    WindowsPath(&'static str),
    #[error("broker.heartbeat.interval.ms must be less than broker.session.timeout.ms, which is {session}")]
    SlowHeartbeat { session: u128 },

    #[error("controller.quorum.voters is not set; list every controller in it, as id@host:port")]
    NoVoters,
    #[error("the list of ZooKeeper servers lacks this one's id; set ZOO_MY_ID or its like, or write the file myid")]
    NotInEnsemble,
    #[error(
        "this is ZooKeeper server {0}, but nothing lists the others, so each would be a cluster of its own; list them \
         in ZOO_SERVERS, or give a single server the id 1"
    )]
    NoEnsemble(u16),
    #[error(
        "controller.quorum.voters has node {0}, which is only a broker; \
         set process.roles=broker,controller, or give it another node.id"
    )]
    BrokerIsVoter(NodeId),

    #[error("listeners has none for clients; add one such as PLAINTEXT://:9092")]
    NoBrokerListener,
    #[error("listeners lacks the controller's; add {0}://:PORT, or correct controller.listener.names")]
    NoControllerListener(String),
    #[error("advertised.listeners has {0}, which listeners lacks; add {0}://:PORT to listeners")]
    NotListening(String),
    #[error(
        "advertised.listeners gives {name} the host {host}, which clients cannot connect to; \
         write a name or address that reaches this node, such as localhost"
    )]
    AdvertisesEverywhere { name: String, host: String },
    #[error("inter.broker.listener.name must be one of {choices}; the listener {name} is not among them")]
    NoInterBrokerListener { name: String, choices: String },
    #[error("listener.security.protocol.map lacks the listener {0}; add {0}:PLAINTEXT")]
    Unmapped(String),

    #[error("the listener {name} cannot have {protocol}: {source}")]
    ListenerSecurityConfig { name: String, protocol: Protocol, source: Box<ListenerSecurityError> },
    #[error("http.listener cannot have TLS: {0}")]
    Https(Box<ListenerSecurityError>),
    #[error("cannot read the JAAS file {path}: {cause}")]
    JaasFile { path: PathBuf, cause: String },
    #[error("authorizer.class.name names a Java class, which Highwater cannot run; write {0}")]
    Authorizer(&'static str),
    #[error(
        "the listener {0} does not ask who is calling, so the authorizer would turn every node away; give it SASL or \
         ssl.client.auth=required, or add User:ANONYMOUS to super.users and keep it on a private network"
    )]
    AnonymousNodes(String),
}

impl Problem {
    /// Returns the setting to correct, where the problem arose from settings together.
    pub(super) fn setting(&self) -> Option<&'static str> {
        Some(match self {
            Self::Malformed { setting, .. } | Self::Repeated { setting, .. } => setting,
            Self::NoRole => keys::PROCESS_ROLES.name(),
            Self::TwoIds { .. } => keys::BROKER_ID.name(),
            Self::SeveralDirectories(_) => keys::LOG_DIRS.name(),
            Self::WindowsPath(setting) => setting,
            Self::SlowHeartbeat { .. } => keys::BROKER_HEARTBEAT_INTERVAL_MS.name(),
            Self::BrokerIsVoter(_) => keys::CONTROLLER_QUORUM_VOTERS.name(),
            Self::NoBrokerListener | Self::NoControllerListener(_) => keys::LISTENERS.name(),
            Self::NotListening(_) | Self::AdvertisesEverywhere { .. } => keys::ADVERTISED_LISTENERS.name(),
            Self::NoInterBrokerListener { .. } => keys::INTER_BROKER_LISTENER_NAME.name(),
            Self::Unmapped(_) | Self::AnonymousNodes(_) => keys::LISTENER_SECURITY_PROTOCOL_MAP.name(),
            Self::JaasFile { .. } => keys::JAVA_SECURITY_AUTH_LOGIN_CONFIG.name(),
            Self::Authorizer(_) => keys::AUTHORIZER_CLASS_NAME.name(),
            _ => return None,
        })
    }

    pub(super) fn at(self, origin: &Origin) -> ConfigError {
        ConfigError { origin: Some(origin.clone()), problem: self }
    }
}

impl From<Problem> for ConfigError {
    fn from(problem: Problem) -> Self {
        Self { origin: None, problem }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = self.origin.as_ref().map(|origin| format!("{origin}: ")).unwrap_or_default();
        f.write_str(&printable(&format!("{place}{}", self.problem)))
    }
}
