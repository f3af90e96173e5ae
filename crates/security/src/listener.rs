//! The server-side security of a listener.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use crate::sasl::{Credential, Hash, Mechanism, SaltShapes, Salting, Users};
use crate::tls::{Acceptor, ClientAuth};
use crate::{ANONYMOUS, Secret, Socket, Stream};

/// A listener's TLS and SASL configuration. The default is plaintext.
#[derive(Debug, Default)]
pub struct ListenerSecurity {
    pub tls: Option<Acceptor>,
    pub sasl: Option<SaslConfig>,
}

/// A listener's SASL configuration. The controller stores the SCRAM users.
#[derive(Debug, Default)]
pub struct SaslConfig {
    pub mechanisms: Vec<Mechanism>,
    /// The users for SASL/PLAIN.
    pub passwords: BTreeMap<String, Password>,
    /// This node's own login, on a listener that nodes use. A cluster could not form if the controller had to store it
    /// first.
    pub own: Option<(String, Password)>,
    /// The SASL session lifetime, after which a client must re-authenticate.
    pub lifetime: Option<Duration>,
}

/// A password from the configuration. It serves for SCRAM too.
#[derive(Debug)]
pub struct Password {
    text: Secret,
    /// The latest credential for each hash. It is cached because deriving one takes milliseconds.
    salted: [Mutex<Option<Credential>>; 2],
}

/// The SCRAM users that the controller keeps.
pub trait StoredUsers {
    fn credential(&self, user: &str, hash: Hash) -> Option<&Credential>;
    fn salt_shapes(&self) -> &SaltShapes;
}

impl ListenerSecurity {
    /// Runs the TLS handshake, if the listener has TLS. Returns the caller's user name, which a SASL login may then
    /// replace.
    pub async fn accept(&self, socket: Box<dyn Socket>) -> io::Result<(Stream, String)> {
        match &self.tls {
            // The future is boxed, or every plaintext connection would carry the memory of a TLS handshake.
            Some(acceptor) => Box::pin(acceptor.accept(socket)).await,
            None => Ok((Stream::Plain(socket), ANONYMOUS.to_owned())),
        }
    }

    pub fn is_plaintext(&self) -> bool {
        self.tls.is_none() && self.sasl.is_none()
    }

    /// Returns whether every caller must authenticate.
    pub fn authenticates(&self) -> bool {
        self.sasl.is_some() || self.tls.as_ref().is_some_and(|tls| tls.client_auth() == ClientAuth::Required)
    }

    /// Returns the user name that this node would have on this listener.
    pub fn own_user(&self) -> Option<String> {
        match &self.sasl {
            Some(logins) => logins.own.as_ref().map(|(user, _)| user.clone()),
            None => self.tls.as_ref()?.own_user(),
        }
    }
}

impl SaslConfig {
    /// Returns the users that a Kafka client can log in as. `cluster_key` is a secret that all nodes share, once this
    /// one has it.
    pub fn of_clients<'a>(&'a self, stored: &'a impl StoredUsers, cluster_key: Option<String>) -> impl Users {
        ListenerUsers { logins: self, stored, cluster_key, for_nodes: false }
    }

    /// Returns the users that another node can log in as. Nodes use SCRAM whatever their configured mechanism, so that
    /// no password is sent and both sides are authenticated.
    pub fn of_nodes<'a>(&'a self, stored: &'a impl StoredUsers, cluster_key: Option<String>) -> impl Users {
        ListenerUsers { logins: self, stored, cluster_key, for_nodes: true }
    }

    /// Returns the password that the configuration gives a user.
    pub fn password(&self, user: &str) -> Option<&Secret> {
        self.passwords.get(user).or_else(|| self.own_password(user)).map(|password| &password.text)
    }

    fn own_password(&self, user: &str) -> Option<&Password> {
        self.own.as_ref().filter(|(name, _)| name == user).map(|(_, password)| password)
    }
}

impl Password {
    pub fn new(text: Secret) -> Self {
        Self { text, salted: Default::default() }
    }

    fn credential(&self, hash: Hash, Salting { salt, iterations }: Salting) -> Credential {
        let mut latest = self.salted[hash as usize].lock().unwrap_or_else(PoisonError::into_inner);
        latest.take_if(|latest| latest.salt != salt || latest.iterations != iterations);
        let credential = latest.get_or_insert_with(|| {
            let salted_password = hash.salt_password(self.text.expose().as_bytes(), &salt, iterations);
            Credential::from_salted_password(hash, &salted_password, salt, iterations)
        });
        credential.clone()
    }
}

struct ListenerUsers<'a, S> {
    logins: &'a SaslConfig,
    stored: &'a S,
    cluster_key: Option<String>,
    for_nodes: bool,
}

impl<S: StoredUsers> Users for ListenerUsers<'_, S> {
    fn password(&self, user: &str) -> Option<&Secret> {
        self.logins.password(user)
    }

    fn credential(&self, user: &str, hash: Hash) -> Option<Credential> {
        let is_enabled = self.logins.mechanisms.contains(&Mechanism::Scram(hash));
        let stored = self.stored.credential(user, hash).filter(|_| is_enabled).cloned();
        let own = self.logins.own_password(user);
        let configured = if self.for_nodes {
            // The configuration comes first, so that no change to the stored users can lock the nodes out.
            own.or_else(|| self.logins.passwords.get(user))
        } else {
            own.filter(|_| stored.is_none())
        };
        // A configured user shows the salt that the name would show anyway, or comparing two answers would reveal it.
        let derived = self.derived_salting(user, hash);
        let salting =
            stored.as_ref().map_or(derived, |it| Salting { salt: it.salt.clone(), iterations: it.iterations });
        configured.map(|password| password.credential(hash, salting)).or(stored)
    }

    fn derived_salting(&self, user: &str, hash: Hash) -> Salting {
        self.stored.salt_shapes().derive(self.cluster_key.as_deref(), user, hash)
    }
}
