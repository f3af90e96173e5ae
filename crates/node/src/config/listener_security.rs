//! One listener's TLS and SASL settings, both for accepting connections and for connecting to the same listener on
//! other nodes.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use highwater_metadata::settings::{Key, Settings, keys};
use highwater_security::jaas::{self, Module};
use highwater_security::sasl::{Login, Mechanism};
use highwater_security::tls::{Acceptor, ClientAuth, RuleError, STORE_TYPES, Store, TlsError, TlsSettings};
use highwater_security::{Credentials, ListenerSecurity, Password, Protocol, SaslConfig, Secret};

use super::prefixed::Prefixed;

/// Where the Apache and Confluent images look for stores, and for the files that hold their passwords.
const SECRETS_FOLDER: &str = "/etc/kafka/secrets";

/// The sections of a JAAS file.
pub(super) type JaasFile = BTreeMap<String, Vec<Module>>;

pub(super) struct ListenerSecurityConfig<'a> {
    name: &'a str,
    protocol: Protocol,
    /// The node's settings, with the listener's own on top.
    settings: Settings,
    prefixed: &'a Prefixed,
    jaas_file: &'a JaasFile,
}

/// Why a listener cannot have its protocol. No message has a secret in it.
#[derive(Debug, thiserror::Error)]
pub enum ListenerSecurityError {
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error("{0} is {1:?}; use PEM, JKS or PKCS12, to which `keytool -importkeystore` converts a store")]
    StoreType(&'static str, String),
    #[error("cannot read the file in {SECRETS_FOLDER} that {0} names: {1}")]
    PasswordFile(&'static str, io::Error),
    #[error("{0} and {1} are both set; remove one")]
    Both(&'static str, &'static str),
    #[error("ssl.principal.mapping.rules is wrong: {0}")]
    Rules(#[from] RuleError),
    #[error("{0} has {1:?}, which Highwater lacks; use PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512")]
    Mechanism(&'static str, String),
    #[error("it has no mechanism; set sasl.enabled.mechanisms")]
    NoMechanism,
    #[error("its sasl.jaas.config for {0} is malformed: {1}")]
    Jaas(Mechanism, jaas::SyntaxError),
    #[error("its login module for {0} is a Java class that Highwater lacks; use Kafka's {module}", module = class(*.0))]
    Module(Mechanism),
    #[error("PLAIN has no users; set {0} to Kafka's PlainLoginModule with a user_NAME=\"PASSWORD\" for each")]
    NoUsers(String),
    #[error("this node has no login for it; give the login module in {0} a username and a password")]
    NoLogin(String),
}

impl<'a> ListenerSecurityConfig<'a> {
    pub fn new(
        name: &'a str,
        protocol: Protocol,
        node: &Settings,
        prefixed: &'a Prefixed,
        jaas_file: &'a JaasFile,
    ) -> Self {
        Self { name, protocol, settings: node.with(&prefixed.of(name, None)), prefixed, jaas_file }
    }

    /// Builds the listener's server-side security. `own` is this node's login, on a listener that nodes use.
    pub fn guard(&self, own: Option<&Login>) -> Result<ListenerSecurity, ListenerSecurityError> {
        Ok(ListenerSecurity {
            tls: self.protocol.uses_tls().then(|| self.acceptor()).transpose()?,
            sasl: self.protocol.uses_sasl().then(|| self.logins(own)).transpose()?,
        })
    }

    /// Builds the client-side credentials. `chosen` is the setting that names the SASL mechanism.
    pub fn credentials(&self, chosen: Key<Option<String>>) -> Result<Credentials, ListenerSecurityError> {
        let connector = || Ok::<_, ListenerSecurityError>(self.tls()?.connector()?);
        Ok(Credentials {
            tls: self.protocol.uses_tls().then(connector).transpose()?,
            login: self.protocol.uses_sasl().then(|| self.own_login(chosen)).transpose()?,
        })
    }

    pub fn acceptor(&self) -> Result<Acceptor, ListenerSecurityError> {
        // With SASL, the certificate does not name the caller.
        let rules = (!self.protocol.uses_sasl()).then(|| self.settings.get(keys::SSL_PRINCIPAL_MAPPING_RULES).parse());
        Ok(self.tls()?.acceptor(self.client_auth(), rules.transpose()?.unwrap_or_default())?)
    }

    /// Returns whether the node's `ssl.client.auth` is ignored. Kafka does not apply it to a listener that also has
    /// SASL.
    pub fn ignores_client_auth(&self) -> bool {
        self.protocol == Protocol::SaslSsl
            && self.settings.get(keys::SSL_CLIENT_AUTH) != "none"
            && !self.prefixed.of(self.name, None).contains_key(keys::SSL_CLIENT_AUTH.name())
    }

    fn client_auth(&self) -> ClientAuth {
        match self.settings.get(keys::SSL_CLIENT_AUTH).as_str() {
            _ if self.ignores_client_auth() => ClientAuth::None,
            "required" => ClientAuth::Required,
            "requested" => ClientAuth::Requested,
            _ => ClientAuth::None,
        }
    }

    fn tls(&self) -> Result<TlsSettings, ListenerSecurityError> {
        let settings = &self.settings;
        let keystore =
            |text| self.store(keys::SSL_KEYSTORE_TYPE, keys::SSL_KEYSTORE_LOCATION, text, keys::SSL_KEYSTORE_FILENAME);
        Ok(TlsSettings {
            key: keystore(keys::SSL_KEYSTORE_KEY)?,
            chain: keystore(keys::SSL_KEYSTORE_CERTIFICATE_CHAIN)?,
            key_password: self.password(keys::SSL_KEY_PASSWORD, keys::SSL_KEY_CREDENTIALS)?,
            keystore_password: self.password(keys::SSL_KEYSTORE_PASSWORD, keys::SSL_KEYSTORE_CREDENTIALS)?,
            trusted: self.store(
                keys::SSL_TRUSTSTORE_TYPE,
                keys::SSL_TRUSTSTORE_LOCATION,
                keys::SSL_TRUSTSTORE_CERTIFICATES,
                keys::SSL_TRUSTSTORE_FILENAME,
            )?,
            truststore_password: self.password(keys::SSL_TRUSTSTORE_PASSWORD, keys::SSL_TRUSTSTORE_CREDENTIALS)?,
            any_host: settings.get(keys::SSL_ENDPOINT_IDENTIFICATION_ALGORITHM).is_none(),
            versions: settings.get(keys::SSL_ENABLED_PROTOCOLS),
            cipher_suites: settings.get(keys::SSL_CIPHER_SUITES),
        })
    }

    /// Returns a password, from its own setting or else from the file that `file` names.
    fn password(
        &self,
        text: Key<Option<String>>,
        file: Key<Option<String>>,
    ) -> Result<Option<Secret>, ListenerSecurityError> {
        match (self.settings.get(text), self.settings.get(file)) {
            (None, Some(name)) => match fs::read_to_string(Path::new(SECRETS_FOLDER).join(name)) {
                Ok(contents) => Ok(Some(contents.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).into())),
                Err(error) => Err(ListenerSecurityError::PasswordFile(file.name(), error)),
            },
            (password, _) => Ok(password.map(Into::into)),
        }
    }

    fn store(
        &self,
        format: Key<String>,
        file: Key<Option<String>>,
        text: Key<Option<String>>,
        file_name: Key<Option<String>>,
    ) -> Result<Option<Store>, ListenerSecurityError> {
        let own = self.prefixed.of(self.name, None);
        // A listener's own store replaces the node's, in whichever form that is given.
        let yields = |key: Key<_>, other: Key<_>| own.contains_key(other.name()) && !own.contains_key(key.name());
        let get = |key: Key<Option<String>>, other| self.settings.get(key).filter(|_| !yields(key, other));
        let store = match (get(file, text), get(text, file)) {
            (Some(_), Some(_)) => return Err(ListenerSecurityError::Both(file.name(), text.name())),
            (Some(path), None) => Store::File(path.into()),
            (None, Some(value)) => Store::Text(text.name(), value.into()),
            (None, None) => match self.settings.get(file_name) {
                Some(name) => Store::File(Path::new(SECRETS_FOLDER).join(name)),
                None => return Ok(None),
            },
        };
        match self.settings.get(format) {
            found if STORE_TYPES.contains(&&*found.to_uppercase()) => Ok(Some(store)),
            found => Err(ListenerSecurityError::StoreType(format.name(), found)),
        }
    }

    fn logins(&self, own: Option<&Login>) -> Result<SaslConfig, ListenerSecurityError> {
        let mechanisms = self.mechanisms()?;
        let mut passwords = BTreeMap::new();
        let mut lifetime = None;
        for &mechanism in &mechanisms {
            let module = self.module(mechanism)?;
            if mechanism == Mechanism::Plain {
                let module = module.ok_or_else(|| ListenerSecurityError::NoUsers(self.jaas_setting(mechanism)))?;
                passwords.extend(module.users().map(|(user, text)| (user.to_owned(), Password::new(text.clone()))));
            }
            // If the mechanisms differ in this, the shortest counts for all.
            let settings = self.settings.with(&self.prefixed.of(self.name, Some(mechanism)));
            let given = Some(settings.get(keys::CONNECTIONS_MAX_REAUTH_MS)).filter(|given| *given > Duration::ZERO);
            lifetime = lifetime.into_iter().chain(given).min();
        }
        let own = own.map(|login| (login.user.clone(), Password::new(login.password.clone())));
        Ok(SaslConfig { mechanisms, passwords, own, lifetime })
    }

    fn own_login(&self, chosen: Key<Option<String>>) -> Result<Login, ListenerSecurityError> {
        let candidates = match self.settings.get(chosen) {
            Some(name) => vec![mechanism(chosen.name(), name)?],
            None => self.mechanisms()?,
        };
        for &mechanism in &candidates {
            if let Some((user, password)) = self.module(mechanism)?.as_ref().and_then(Module::own_login) {
                return Ok(Login { mechanism, user: user.to_owned(), password: password.clone() });
            }
        }
        Err(ListenerSecurityError::NoLogin(self.jaas_setting(candidates[0])))
    }

    /// Returns the enabled SASL mechanisms. There is at least one.
    fn mechanisms(&self) -> Result<Vec<Mechanism>, ListenerSecurityError> {
        let named = self.settings.get(keys::SASL_ENABLED_MECHANISMS).into_iter();
        let named = named.map(|name| mechanism(keys::SASL_ENABLED_MECHANISMS.name(), name));
        let mut mechanisms = named.collect::<Result<Vec<_>, _>>()?;
        if mechanisms.is_empty() {
            for mechanism in Mechanism::ALL {
                mechanisms.extend(self.module(mechanism)?.map(|_| mechanism));
            }
        }
        if mechanisms.is_empty() { Err(ListenerSecurityError::NoMechanism) } else { Ok(mechanisms) }
    }

    /// Returns the mechanism's login module. The order of precedence is the mechanism's entry, the listener's, the
    /// node's, and the two sections of the JAAS file.
    fn module(&self, mechanism: Mechanism) -> Result<Option<Module>, ListenerSecurityError> {
        let parse =
            |text: &String| jaas::parse_entry(text).map_err(|error| ListenerSecurityError::Jaas(mechanism, error));
        let own = self.prefixed.of(self.name, Some(mechanism)).remove(keys::SASL_JAAS_CONFIG.name());
        let section = |name: &str| self.jaas_file.get(name).cloned();
        let modules = match own.clone().or_else(|| self.settings.get(keys::SASL_JAAS_CONFIG)) {
            Some(text) => vec![parse(&text)?],
            None => {
                let for_listener = section(&format!("{}.KafkaServer", self.name.to_lowercase()));
                for_listener.or_else(|| section("KafkaServer")).unwrap_or_default()
            }
        };
        // Another class may do checks of its own, which would be skipped.
        if modules.iter().any(|module| !module.is_plain() && !module.is_scram()) {
            return Err(ListenerSecurityError::Module(mechanism));
        }
        Ok(modules.into_iter().find(|module| own.is_some() || module.is_plain() == (mechanism == Mechanism::Plain)))
    }

    fn jaas_setting(&self, mechanism: Mechanism) -> String {
        format!("listener.name.{}.{mechanism}.{}", self.name, keys::SASL_JAAS_CONFIG.name()).to_lowercase()
    }
}

fn mechanism(setting: &'static str, name: String) -> Result<Mechanism, ListenerSecurityError> {
    Mechanism::named(&name).ok_or(ListenerSecurityError::Mechanism(setting, name))
}

fn class(mechanism: Mechanism) -> &'static str {
    if mechanism == Mechanism::Plain { "PlainLoginModule" } else { "ScramLoginModule" }
}
