//! Validates a node's security as a whole. A protection that is configured but unsupported stops the node, and an
//! unprotected listener gets a warning.

use std::collections::BTreeMap;
use std::fs;
use std::sync::Arc;

use highwater_metadata::Authorizer;
use highwater_metadata::settings::{Settings, keys};
use highwater_security::sasl::{Login, Mechanism};
use highwater_security::tls::Acceptor;
use highwater_security::{ANONYMOUS, Credentials, ListenerSecurity, Password, Protocol, SaslConfig, Secret, jaas};

use super::listener_security::{JaasFile, ListenerSecurityConfig, ListenerSecurityError};
use super::prefixed::Prefixed;
use super::{Listeners, Note, Problem};

const AUTHORIZER: &str = "org.apache.kafka.metadata.authorizer.StandardAuthorizer";
/// These apply the same rules, in a cluster with ZooKeeper.
const ZOOKEEPER_AUTHORIZERS: [&str; 2] =
    ["kafka.security.authorizer.AclAuthorizer", "kafka.security.auth.SimpleAclAuthorizer"];
/// The listener name of `http.listener` in per-listener settings.
const HTTP: &str = "HTTP";

#[derive(Debug, Default)]
pub(crate) struct Security {
    /// The security of each listener that the node opens, by name.
    pub guards: BTreeMap<String, Arc<ListenerSecurity>>,
    pub to_controllers: Credentials,
    pub to_brokers: Credentials,
    pub https: Option<Acceptor>,
    /// Whether the node authenticates its clients or applies access rules.
    pub guarded: bool,
}

impl Security {
    pub(super) fn of(
        settings: &Settings,
        prefixed: &Prefixed,
        listeners: &Listeners,
        wants_https: bool,
        notes: &mut Vec<Note>,
    ) -> Result<Self, Problem> {
        let authorizer = authorizer(settings)?;
        let protocol = |name: &str| listeners.protocols.of(name);
        let broker = listeners.broker.iter().map(|listener| listener.name.as_str());
        let in_use: Vec<_> = broker.clone().chain([listeners.quorum.as_str()]).map(protocol).collect();
        let jaas_file = if in_use.iter().any(|it| it.uses_sasl()) { jaas_file(settings)? } else { JaasFile::new() };
        let protection = |name| ListenerSecurityConfig::new(name, protocol(name), settings, prefixed, &jaas_file);
        let unable = |name: &str| {
            let (name, protocol) = (name.to_owned(), protocol(name));
            move |source: ListenerSecurityError| Problem::ListenerSecurityConfig {
                name,
                protocol,
                source: Box::new(source),
            }
        };
        let quorum = listeners.quorum.as_str();
        let inter_broker = listeners.inter_broker.as_str();

        let mut security = Self::default();
        let to_controllers = protection(quorum).credentials(keys::SASL_MECHANISM_CONTROLLER_PROTOCOL);
        security.to_controllers = to_controllers.map_err(unable(quorum))?;
        let to_brokers = |name| protection(name).credentials(keys::SASL_MECHANISM_INTER_BROKER_PROTOCOL);
        let named = settings.get(keys::INTER_BROKER_LISTENER_NAME);
        let named = named.unwrap_or_else(|| settings.get(keys::SECURITY_INTER_BROKER_PROTOCOL)).to_uppercase();
        security.to_brokers = match listeners.broker[..] {
            // A controller calls brokers only for its page, and need not be able to.
            [] => to_brokers(&named).unwrap_or_default(),
            _ => to_brokers(inter_broker).map_err(unable(inter_broker))?,
        };

        let opened: Vec<_> = broker.chain(listeners.controller.as_ref().map(|_| quorum)).collect();
        for &name in &opened {
            let for_nodes = [(quorum, &security.to_controllers), (inter_broker, &security.to_brokers)];
            let own = for_nodes.iter().find(|(other, _)| *other == name).and_then(|(_, it)| it.login.as_ref());
            let guard = protection(name).guard(own).map_err(unable(name))?;
            security.guarded |= guard.authenticates() && (name != quorum || listeners.broker.is_empty());
            security.guards.insert(name.to_owned(), guard.into());
            if protection(name).ignores_client_auth() {
                let prefix = format!("listener.name.{}.", name.to_lowercase());
                notes.push(Note::Warning(format!(
                    "ssl.client.auth does not apply to {name} without {prefix} before it"
                )));
            }
        }
        security.guarded |= authorizer.is_enabled();
        if wants_https {
            // As under SASL, the login names the caller, and a certificate is asked for only by the listener's own
            // setting.
            let acceptor =
                ListenerSecurityConfig::new(HTTP, Protocol::SaslSsl, settings, prefixed, &jaas_file).acceptor();
            security.https = Some(acceptor.map_err(|source| Problem::Https(Box::new(source)))?);
        }
        if security.guarded && listeners.controller_is_private && protocol(quorum) == Protocol::Plaintext {
            security.lock_private(quorum);
        }

        security.check_unprotected_listeners(settings, &authorizer, listeners, notes)?;
        warn_of_unused(settings, &in_use, wants_https, &authorizer, notes);
        let known: Vec<_> = listeners.protocols.names().chain(opened).chain([quorum, &named, HTTP]).collect();
        let unmatched = prefixed.unmatched(&known).map(|name| name.escape_debug());
        notes.extend(unmatched.map(|name| Note::Warning(format!("{name} has no effect: there is no such listener"))));
        Ok(security)
    }

    /// Protects the implicit controller listener of a single node. It is on loopback, where other users of the machine
    /// could reach it, so it gets a password that never leaves the process.
    fn lock_private(&mut self, name: &str) {
        let user = "highwater".to_owned();
        let password = Secret::random();
        let logins = SaslConfig { own: Some((user.clone(), Password::new(password.clone()))), ..SaslConfig::default() };
        self.guards.insert(name.to_owned(), ListenerSecurity { tls: None, sasl: Some(logins) }.into());
        self.to_controllers.login = Some(Login { mechanism: Mechanism::Plain, user, password });
    }

    fn check_unprotected_listeners(
        &self,
        settings: &Settings,
        authorizer: &Authorizer,
        listeners: &Listeners,
        notes: &mut Vec<Note>,
    ) -> Result<(), Problem> {
        let is_anyone_a_node = !authorizer.is_enabled()
            || authorizer.is_super_user(&format!("User:{ANONYMOUS}"))
            || settings.get(keys::ALLOW_EVERYONE_IF_NO_ACL_FOUND);
        for name in [&listeners.quorum, &listeners.inter_broker] {
            let Some(guard) = self.guards.get(name).filter(|guard| self.guarded && !guard.authenticates()) else {
                continue;
            };
            let warning = match guard.own_user() {
                _ if is_anyone_a_node => "whoever can reach it can act as a node, so keep it on a private network",
                Some(_) => continue,
                None if *name == listeners.quorum => return Err(Problem::AnonymousNodes(name.clone())),
                None => "other brokers cannot replicate from this one until User:ANONYMOUS has ClusterAction",
            };
            notes.push(Note::Warning(format!("the listener {name} does not ask who is calling: {warning}")));
        }
        let for_clients = listeners.broker.iter().map(|it| &it.name).filter(|name| **name != listeners.inter_broker);
        for name in for_clients.filter(|name| self.guarded && is_anyone_a_node && !self.guards[*name].authenticates()) {
            let warning = "and nothing keeps an anonymous caller from doing everything";
            notes.push(Note::Warning(format!("the listener {name} does not ask who is calling, {warning}")));
        }
        Ok(())
    }
}

fn authorizer(settings: &Settings) -> Result<Authorizer, Problem> {
    let is_unknown = |class: String| class != AUTHORIZER && !ZOOKEEPER_AUTHORIZERS.contains(&&*class);
    if settings.get(keys::AUTHORIZER_CLASS_NAME).is_some_and(is_unknown) {
        return Err(Problem::Authorizer(AUTHORIZER));
    }
    let super_users = settings.get(keys::SUPER_USERS).unwrap_or_default();
    let mut entries = super_users.split(';').map(str::trim).filter(|entry| !entry.is_empty());
    let is_malformed = |entry: &&str| !entry.contains(':') || entry.contains(",User:");
    match entries.find(is_malformed).filter(|_| settings.is_set(keys::AUTHORIZER_CLASS_NAME)) {
        None => Ok(Authorizer::new(settings)),
        Some(entry) => Err(Problem::Malformed {
            setting: keys::SUPER_USERS.name(),
            entry: entry.to_owned(),
            form: "User:NAME, with semicolons between entries",
        }),
    }
}

fn jaas_file(settings: &Settings) -> Result<JaasFile, Problem> {
    let Some(path) = settings.get(keys::JAVA_SECURITY_AUTH_LOGIN_CONFIG) else { return Ok(JaasFile::new()) };
    let text = fs::read_to_string(&path).map_err(|error| error.to_string());
    let sections = text.and_then(|text| jaas::parse_file(&text).map_err(|error| error.to_string()));
    // Java would substitute these placeholders. Taken literally, one would be a password that anybody can guess.
    let has_placeholder = |module: &jaas::Module| module.options.values().any(|value| value.expose().contains("${"));
    let sections = sections.and_then(|sections| match sections.values().flatten().any(has_placeholder) {
        true => Err("it has a ${placeholder}, which Highwater does not fill in".to_owned()),
        false => Ok(sections),
    });
    sections.map_err(|cause| Problem::JaasFile { path: path.into(), cause })
}

/// Warns about security settings that have no effect, because their author expects a protection that is not there.
fn warn_of_unused(
    settings: &Settings,
    in_use: &[Protocol],
    https: bool,
    authorizer: &Authorizer,
    notes: &mut Vec<Note>,
) {
    let key_settings = [keys::SSL_KEYSTORE_LOCATION, keys::SSL_KEYSTORE_KEY, keys::SSL_KEYSTORE_FILENAME];
    let has_key = key_settings.into_iter().any(|key| settings.is_set(key));
    let has_logins = settings.is_set(keys::SASL_ENABLED_MECHANISMS) || settings.is_set(keys::SASL_JAAS_CONFIG);
    let warnings = [
        (
            has_key && !https && !in_use.iter().any(|protocol| protocol.uses_tls()),
            "a keystore is set, but no listener uses TLS; see listener.security.protocol.map",
        ),
        (
            has_logins && !in_use.iter().any(|protocol| protocol.uses_sasl()),
            "SASL is set up, but no listener uses it; see listener.security.protocol.map",
        ),
        (
            settings.is_set(keys::SUPER_USERS) && !authorizer.is_enabled(),
            "super.users is set, but without authorizer.class.name everyone may do everything",
        ),
    ];
    notes.extend(warnings.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| Note::Warning(text.to_owned())));
}
