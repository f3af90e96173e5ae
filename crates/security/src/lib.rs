//! Encryption and authentication: TLS, the SASL mechanisms, and JAAS entries. Brokers, controllers and the
//! client share this crate.
//!
//! This crate is internal to Highwater: its items may change in any release.

pub mod jaas;
mod listener;
#[cfg(test)]
mod mutation_tests;
mod protocol;
pub mod sasl;
mod secret;
mod socket;
mod stream;
pub mod tls;

use std::io;

pub use listener::{ListenerSecurity, Password, SaslConfig, StoredUsers};
pub use protocol::Protocol;
pub use secret::Secret;
pub use socket::Socket;
pub use stream::Stream;

/// The user name of a caller who has shown neither a password nor a certificate.
pub const ANONYMOUS: &str = "ANONYMOUS";

/// A client's TLS and SASL credentials. The default suits a plaintext listener.
#[derive(Clone, Debug, Default)]
pub struct Credentials {
    pub tls: Option<tls::Connector>,
    pub login: Option<sasl::Login>,
}

impl Credentials {
    /// Starts TLS, if it is configured, on a socket that is connected to `host`. SASL is the caller's next
    /// step.
    pub async fn encrypt(&self, host: &str, socket: Box<dyn Socket>) -> io::Result<Stream> {
        match &self.tls {
            Some(connector) => connector.connect(host, socket).await,
            None => Ok(Stream::Plain(socket)),
        }
    }
}
