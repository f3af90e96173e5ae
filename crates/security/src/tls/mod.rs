//! TLS, under the meanings of Kafka's `ssl.*` settings.

mod certificate;
mod keystore;
mod material;
mod principal;
mod trust;

use std::sync::Arc;
use std::{fmt, io};

pub use keystore::KeystoreError;
pub use material::{Store, TlsError};
pub use principal::{PrincipalRules, RuleError};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::ServerName;
use rustls::sign::SingleCertAndKey;
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, ServerConfig, SupportedProtocolVersion};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use self::trust::Trust;
use crate::{ANONYMOUS, Secret, Socket, Stream};

/// The values of `ssl.keystore.type` and `ssl.truststore.type`. A file's contents decide which it is read as.
pub const STORE_TYPES: [&str; 3] = ["PEM", "JKS", "PKCS12"];

/// One side's key and trust store. The default has no key, and uses the system's trust store.
#[derive(Clone, Debug, Default)]
pub struct TlsSettings {
    /// This and `chain` may be the same file.
    pub key: Option<Store>,
    pub chain: Option<Store>,
    pub key_password: Option<Secret>,
    /// The password of `key` and `chain`, if they are a JKS or PKCS #12 store.
    pub keystore_password: Option<Secret>,
    pub trusted: Option<Store>,
    pub truststore_password: Option<Secret>,
    /// Whether a server's certificate may name another host than the one that was dialled.
    pub any_host: bool,
    /// The allowed versions, such as `TLSv1.3`. An empty list allows all.
    pub versions: Vec<String>,
    /// The allowed cipher suites, by their standard names. An empty list allows all.
    pub cipher_suites: Vec<String>,
}

/// Whether a listener asks its callers for a certificate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientAuth {
    None,
    Requested,
    Required,
}

#[derive(Clone)]
pub struct Connector(TlsConnector);

#[derive(Clone)]
pub struct Acceptor {
    inner: TlsAcceptor,
    rules: PrincipalRules,
    client_auth: ClientAuth,
    own_subject: String,
}

impl TlsSettings {
    /// Reads the files, and builds the client side.
    pub fn connector(&self) -> Result<Connector, TlsError> {
        let provider = self.provider()?;
        let trusted = match &self.trusted {
            Some(store) => material::trusted(store, self)?,
            None => material::system_roots()?,
        };
        let trust = Trust::new(trusted, &provider).of_servers(self.any_host);
        let builder = ClientConfig::builder_with_provider(provider.clone()).with_protocol_versions(&self.versions())?;
        let builder = builder.dangerous().with_custom_certificate_verifier(trust);
        let config = match material::identity(self, &provider)? {
            Some(identity) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity))),
            None => builder.with_no_client_auth(),
        };
        Ok(Connector(Arc::new(config).into()))
    }

    /// Reads the files, and builds the server side.
    pub fn acceptor(&self, client_auth: ClientAuth, rules: PrincipalRules) -> Result<Acceptor, TlsError> {
        let provider = self.provider()?;
        let identity = material::identity(self, &provider)?.ok_or(TlsError::NoIdentity)?;
        let own_subject = certificate::parse(identity.end_entity_cert()?)?.subject();
        let builder = ServerConfig::builder_with_provider(provider.clone()).with_protocol_versions(&self.versions())?;
        let builder = match (client_auth, &self.trusted) {
            (ClientAuth::None, _) => builder.with_no_client_auth(),
            // The system's authorities would let in whoever has bought a certificate.
            (_, None) => return Err(TlsError::NoTrust),
            (_, Some(trusted)) => {
                let trust = Trust::new(material::trusted(trusted, self)?, &provider);
                builder.with_client_cert_verifier(trust.of_clients(client_auth == ClientAuth::Required))
            }
        };
        let config = builder.with_cert_resolver(Arc::new(SingleCertAndKey::from(identity)));
        Ok(Acceptor { inner: Arc::new(config).into(), rules, client_auth, own_subject })
    }

    fn provider(&self) -> Result<Arc<CryptoProvider>, TlsError> {
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds with a C compiler alone")]
        let mut provider = ring::default_provider();
        provider.cipher_suites.retain(|suite| {
            let name = suite.suite().as_str().unwrap_or_default().replace("TLS13_", "TLS_");
            (self.cipher_suites.is_empty() || self.cipher_suites.iter().any(|it| it.eq_ignore_ascii_case(&name)))
                && self.versions().contains(&suite.version())
        });
        if provider.cipher_suites.is_empty() { Err(TlsError::NothingEnabled) } else { Ok(Arc::new(provider)) }
    }

    fn versions(&self) -> Vec<&'static SupportedProtocolVersion> {
        let is_enabled =
            |name| self.versions.is_empty() || self.versions.iter().any(|it| it.eq_ignore_ascii_case(name));
        let known = [("TLSv1.3", &TLS13), ("TLSv1.2", &TLS12)].into_iter();
        known.filter_map(|(name, version)| is_enabled(name).then_some(version)).collect()
    }
}

impl Connector {
    /// Runs the handshake. An `InvalidData` error means that one side rejected the other, which a retry will not fix.
    pub async fn connect(&self, host: &str, socket: Box<dyn Socket>) -> io::Result<Stream> {
        let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned());
        let name = name.map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
        Ok(Stream::Tls(Box::new(self.0.connect(name, socket).await?.into())))
    }
}

impl Acceptor {
    /// Runs the handshake. Returns the client's user name too, which is [`ANONYMOUS`] without a certificate.
    pub async fn accept(&self, socket: Box<dyn Socket>) -> io::Result<(Stream, String)> {
        let stream = self.inner.accept(socket).await?;
        let user = match stream.get_ref().1.peer_certificates() {
            Some([certificate, ..]) => {
                let subject = certificate::parse(certificate).map_err(io::Error::other)?.subject();
                let unmapped = || io::Error::other(format!("no rule of ssl.principal.mapping.rules fits {subject:?}"));
                self.rules.apply(&subject).ok_or_else(unmapped)?
            }
            _ => ANONYMOUS.to_owned(),
        };
        Ok((Stream::Tls(Box::new(stream.into())), user))
    }

    pub fn client_auth(&self) -> ClientAuth {
        self.client_auth
    }

    /// Returns the user name of a client that presents this listener's own certificate.
    pub fn own_user(&self) -> Option<String> {
        if self.client_auth == ClientAuth::None { None } else { self.rules.apply(&self.own_subject) }
    }
}

impl fmt::Debug for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connector").finish_non_exhaustive()
    }
}

impl fmt::Debug for Acceptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Acceptor").field("client_auth", &self.client_auth).finish_non_exhaustive()
    }
}
