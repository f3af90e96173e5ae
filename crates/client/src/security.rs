//! A client's TLS and SASL settings: their types, Kafka's properties for them, and their validation.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use highwater_security::sasl::{self, Hash, Login};
use highwater_security::tls::{STORE_TYPES, Store, TlsSettings};
use highwater_security::{Credentials, Protocol, Secret, jaas};

use crate::property::{ConfigError, Property};

/// Whom a client trusts, and the certificate that it shows. Files are PEM, JKS or PKCS #12, and are read when the
/// client is built.
///
/// ```no_run
/// # fn example() -> Result<(), highwater_client::ConfigError> {
/// use highwater_client::{Admin, Mechanism, Tls};
///
/// let admin = Admin::builder("broker-1:9092")
///     .tls(Tls::new().trust("ca.crt"))
///     .login(Mechanism::ScramSha256, "alice", "her password")
///     .build()?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Tls(TlsSettings);

/// A way to log in with a password. It displays as, and parses from, Kafka's name for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Mechanism {
    /// `PLAIN`, which sends the password itself.
    Plain,
    /// `SCRAM-SHA-256`.
    ScramSha256,
    /// `SCRAM-SHA-512`.
    ScramSha512,
}

/// The security settings that a builder has collected.
#[derive(Clone, Debug, Default)]
pub(crate) struct SecurityConfig {
    protocol: Option<Protocol>,
    /// Whether the builder's methods have turned TLS on. As in Kafka, `ssl.*` properties alone do not.
    wants_tls: bool,
    wants_login: bool,
    /// A setting that only TLS uses, and one that only SASL uses. An error names them if they would be unused.
    tls_setting: Option<String>,
    sasl_setting: Option<String>,
    tls: TlsSettings,
    mechanism: Option<Mechanism>,
    user: Option<String>,
    password: Option<Secret>,
}

impl Tls {
    /// Trusts the system's authorities, and shows no certificate.
    pub fn new() -> Self {
        Self::default()
    }

    /// `ssl.truststore.location`: trusts the certificates in this file instead of the system's.
    pub fn trust(mut self, certificates: impl Into<PathBuf>) -> Self {
        self.0.trusted = Some(Store::File(certificates.into()));
        self
    }

    /// `ssl.keystore.location`: shows this certificate chain, for mutual TLS. The two may be one file.
    pub fn identity(mut self, certificate: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        self.0.chain = Some(Store::File(certificate.into()));
        self.0.key = Some(Store::File(key.into()));
        self
    }

    /// `ssl.key.password`: the password of an encrypted PKCS #8 key, or of the key in a JKS store.
    pub fn key_password(mut self, password: impl Into<String>) -> Self {
        self.0.key_password = Some(password.into().into());
        self
    }

    /// `ssl.keystore.password`: the password of the JKS or PKCS #12 store that is given to
    /// [`identity`](Self::identity).
    pub fn keystore_password(mut self, password: impl Into<String>) -> Self {
        self.0.keystore_password = Some(password.into().into());
        self
    }

    /// `ssl.truststore.password`: the password of the JKS or PKCS #12 store that is given to [`trust`](Self::trust).
    pub fn truststore_password(mut self, password: impl Into<String>) -> Self {
        self.0.truststore_password = Some(password.into().into());
        self
    }
}

impl Mechanism {
    /// Those whose users the cluster stores.
    pub const SCRAM: &[Self] = &[Self::ScramSha256, Self::ScramSha512];

    pub(crate) fn internal(self) -> sasl::Mechanism {
        match self {
            Self::Plain => sasl::Mechanism::Plain,
            Self::ScramSha256 => sasl::Mechanism::Scram(Hash::Sha256),
            Self::ScramSha512 => sasl::Mechanism::Scram(Hash::Sha512),
        }
    }
}

impl fmt::Display for Mechanism {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.internal().fmt(formatter)
    }
}

impl FromStr for Mechanism {
    type Err = ConfigError;

    fn from_str(value: &str) -> Result<Self, ConfigError> {
        let choices = [Self::Plain, Self::ScramSha256, Self::ScramSha512].map(|each| (each.internal().name(), each));
        Property { name: "sasl.mechanism", value }.choice(&choices)
    }
}

impl SecurityConfig {
    /// Turns TLS on. Fields that `tls` does not set keep their values from the properties.
    pub fn use_tls(&mut self, Tls(tls): Tls) {
        self.wants_tls = true;
        self.tls.trusted = tls.trusted.or(self.tls.trusted.take());
        self.tls.chain = tls.chain.or(self.tls.chain.take());
        self.tls.key = tls.key.or(self.tls.key.take());
        self.tls.key_password = tls.key_password.or(self.tls.key_password.take());
        self.tls.keystore_password = tls.keystore_password.or(self.tls.keystore_password.take());
        self.tls.truststore_password = tls.truststore_password.or(self.tls.truststore_password.take());
    }

    pub fn use_login(&mut self, mechanism: Mechanism, user: String, password: String) {
        self.wants_login = true;
        self.mechanism = Some(mechanism);
        self.user = Some(user);
        self.password = Some(password.into());
    }

    /// Sets a property by its Java or librdkafka name.
    pub fn set(&mut self, property: Property<'_>) -> Result<(), ConfigError> {
        if property.name == "security.protocol" {
            self.protocol = Some(property.choice(&Protocol::ALL.map(|each| (each.name(), each)))?);
        } else if property.name.starts_with("ssl.") {
            self.set_tls(property)?;
            self.tls_setting = Some(property.name.to_owned());
        } else {
            self.set_sasl(property)?;
            self.sasl_setting = Some(property.name.to_owned());
        }
        Ok(())
    }

    pub fn protocol(&self) -> Protocol {
        self.protocol.unwrap_or(match (self.wants_tls, self.wants_login) {
            (false, false) => Protocol::Plaintext,
            (true, false) => Protocol::Ssl,
            (false, true) => Protocol::SaslPlaintext,
            (true, true) => Protocol::SaslSsl,
        })
    }

    /// Checks that nothing is missing and nothing would go unused, and reads the files.
    pub fn credentials(&self) -> Result<Credentials, ConfigError> {
        let protocol = self.protocol();
        let unused = |setting: &Option<String>, wanted: bool, what: &str, fitting: &str| {
            let Some(setting) = setting.as_deref().or(wanted.then_some(what)) else { return Ok(()) };
            let problem = format!("is {protocol}, which would leave {setting} unused; set it to {fitting}");
            Err(ConfigError::invalid("security.protocol", problem))
        };
        if !protocol.uses_tls() {
            unused(&self.tls_setting, self.wants_tls, "TLS", "SSL or SASL_SSL")?;
        }
        if !protocol.uses_sasl() {
            unused(&self.sasl_setting, self.wants_login, "the login", "SASL_SSL or SASL_PLAINTEXT")?;
        }
        let login = protocol.uses_sasl().then(|| self.login()).transpose()?;
        if self.tls.key_password.is_some() && self.tls.key.is_none() {
            return Err(ConfigError::invalid("ssl.key.password", "is set, but there is no key to use it on"));
        }
        if self.tls.keystore_password.is_some() && self.tls.key.is_none() {
            return Err(ConfigError::invalid("ssl.keystore.password", "is set, but there is no store to use it on"));
        }
        if self.tls.truststore_password.is_some() && self.tls.trusted.is_none() {
            return Err(ConfigError::invalid("ssl.truststore.password", "is set, but there is no store to use it on"));
        }
        let tls = protocol.uses_tls().then(|| self.tls.connector()).transpose();
        Ok(Credentials { tls: tls.map_err(|error| ConfigError::Tls { problem: error.to_string() })?, login })
    }

    fn login(&self) -> Result<Login, ConfigError> {
        let missing = |name, what| ConfigError::invalid(name, format!("is needed for a login{what}"));
        let mechanism = self.mechanism.ok_or_else(|| missing("sasl.mechanism", ", such as SCRAM-SHA-256"))?;
        let user = self.user.clone().ok_or_else(|| missing("sasl.username", ", or sasl.jaas.config"))?;
        let password = self.password.clone().ok_or_else(|| missing("sasl.password", ", or sasl.jaas.config"))?;
        for (name, text) in [("sasl.username", user.as_str()), ("sasl.password", password.expose())] {
            if text.is_empty() || text.contains('\0') {
                return Err(ConfigError::invalid(name, "must not be empty or have a NUL in it"));
            }
        }
        if mechanism == Mechanism::Plain && self.protocol.is_none() && !self.wants_tls {
            let problem = "is PLAIN, which would send the password unencrypted; \
                turn on TLS, or allow it with security.protocol=SASL_PLAINTEXT";
            return Err(ConfigError::invalid("sasl.mechanism", problem));
        }
        Ok(Login { mechanism: mechanism.internal(), user, password })
    }

    fn set_tls(&mut self, property: Property<'_>) -> Result<(), ConfigError> {
        let Property { name, value } = property;
        let file = || Some(Store::File(value.trim().into()));
        let text = |name| Some(Store::Text(name, value.into()));
        let list = || value.split(',').map(str::trim).filter(|each| !each.is_empty()).map(str::to_owned).collect();
        let tls = &mut self.tls;
        match name {
            // An error about a missing file quotes its path, which here would be a key.
            _ if name.ends_with(".location") && value.contains("-----BEGIN") => {
                return Err(ConfigError::invalid(name, "must be a file's path, not its text"));
            }
            "ssl.truststore.location" | "ssl.ca.location" => tls.trusted = file(),
            "ssl.keystore.location" => (tls.key, tls.chain) = (file(), file()),
            "ssl.key.location" => tls.key = file(),
            "ssl.certificate.location" => tls.chain = file(),
            "ssl.truststore.certificates" => tls.trusted = text("ssl.truststore.certificates"),
            "ssl.keystore.key" => tls.key = text("ssl.keystore.key"),
            "ssl.keystore.certificate.chain" => tls.chain = text("ssl.keystore.certificate.chain"),
            "ssl.key.password" => tls.key_password = Some(value.into()),
            "ssl.enabled.protocols" => tls.versions = list(),
            "ssl.cipher.suites" => tls.cipher_suites = list(),
            "ssl.endpoint.identification.algorithm" => {
                tls.any_host = value.trim().is_empty() || property.choice(&[("https", false), ("none", true)])?;
            }
            "ssl.truststore.type" | "ssl.keystore.type" => property.choice(&STORE_TYPES.map(|name| (name, ())))?,
            "ssl.keystore.password" => tls.keystore_password = Some(value.into()),
            "ssl.truststore.password" => tls.truststore_password = Some(value.into()),
            _ => return Err(property.unknown()),
        }
        Ok(())
    }

    fn set_sasl(&mut self, property: Property<'_>) -> Result<(), ConfigError> {
        let Property { name, value } = property;
        match name {
            "sasl.mechanism" | "sasl.mechanisms" => self.mechanism = Some(value.parse()?),
            "sasl.username" => self.user = Some(value.to_owned()),
            "sasl.password" => self.password = Some(value.into()),
            "sasl.jaas.config" => {
                let invalid = |problem: &str| ConfigError::invalid(name, problem);
                let module = jaas::parse_entry(value).map_err(|error| invalid(&format!("is not valid: {error}")))?;
                if !module.is_plain() && !module.is_scram() {
                    return Err(invalid("must name Kafka's PlainLoginModule or ScramLoginModule"));
                }
                let (user, password) = module.own_login().ok_or_else(|| invalid("needs a username and a password"))?;
                self.user = Some(user.to_owned());
                self.password = Some(password.clone());
            }
            _ => return Err(property.unknown()),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admin::AdminBuilder;
    use crate::{Admin, Consumer, Producer};

    const SCRAM: &str = "org.apache.kafka.common.security.scram.ScramLoginModule";

    fn with(properties: &[(&str, &str)]) -> Result<AdminBuilder, ConfigError> {
        properties.iter().try_fold(Admin::builder("a:1"), |builder, (name, value)| builder.set(name, value))
    }

    fn refusal(builder: Result<AdminBuilder, ConfigError>) -> String {
        builder.and_then(AdminBuilder::build).unwrap_err().to_string()
    }

    #[test]
    fn settings_that_would_go_unused_are_refused() {
        for name in ["ssl.ca.location", "ssl.keystore.location", "sasl.username", "sasl.password"] {
            assert!(refusal(with(&[(name, "x")])).contains(&format!("PLAINTEXT, which would leave {name} unused")));
        }
        let protocol = |name| with(&[("security.protocol", name)]).unwrap();
        assert!(refusal(Ok(protocol("SASL_PLAINTEXT").tls(Tls::new()))).contains("leave TLS unused"));
        assert!(refusal(Ok(protocol("SSL").login(Mechanism::Plain, "a", "b"))).contains("leave the login unused"));
        assert!(refusal(protocol("SSL").set("ssl.key.password", "x")).contains("no key"));
        assert!(refusal(protocol("SSL").set("ssl.truststore.type", "JCEKS")).contains("PKCS12"));
    }

    #[test]
    fn a_login_must_be_complete() {
        let mut given = vec![("security.protocol", "sasl_plaintext")];
        for property in [("sasl.mechanism", "plain"), ("sasl.username", "a"), ("sasl.password", "b")] {
            assert!(refusal(with(&given)).starts_with(&format!("{} is needed", property.0)));
            given.push(property);
        }
        with(&given).unwrap().build().unwrap();
    }

    #[test]
    fn a_password_goes_unencrypted_only_when_that_is_asked_for() {
        let builder = Admin::builder("a:1").login(Mechanism::Plain, "a", "b");
        assert!(refusal(Ok(builder.clone())).contains("unencrypted"));
        builder.set("security.protocol", "SASL_PLAINTEXT").unwrap().build().unwrap();
    }

    #[test]
    fn no_secret_is_in_debug_output_or_an_error() {
        let entry = format!("{SCRAM} required username=a password=hunter2");
        let key = "-----BEGIN X-----hunter2";
        let tls = Tls::new().key_password("hunter2");
        let shown = [
            format!("{:?}", with(&[("sasl.jaas.config", &format!("{entry};")), ("ssl.keystore.key", key)]).unwrap()),
            format!("{:?}", Producer::builder("a:1").login(Mechanism::Plain, "a", "hunter2").tls(tls)),
            format!("{:?}", Consumer::builder("a:1").set("sasl.password", "hunter2").unwrap()),
            refusal(with(&[("sasl.jaas.config", &entry)])),
            refusal(with(&[("ssl.keystore.password", "hunter2")])),
            refusal(with(&[("security.protocol", "SSL"), ("ssl.ca.location", key)])),
            refusal(with(&[("security.protocol", "SSL"), ("ssl.truststore.certificates", key)])),
        ];
        assert!(shown.iter().all(|text| !text.contains("hunter2")), "{shown:#?}");
    }
}
