//! Who is at the other end of a connection: TLS from PEM, the SASL mechanisms, and JAAS entries. Brokers, controllers
//! and the client share it.
//!
//! This crate is internal to Highwater: its items may change in any release.

mod guard;
pub mod jaas;
mod protocol;
pub mod sasl;
#[cfg(test)]
mod scrambled;
mod secret;
mod stream;
pub mod tls;

use std::io;

pub use guard::{Guard, Logins, Password, StoredUsers};
pub use protocol::Protocol;
pub use secret::Secret;
pub use stream::Stream;
use tokio::net::TcpStream;

/// The user name of a caller who has shown neither a password nor a certificate.
pub const ANONYMOUS: &str = "ANONYMOUS";

/// What a caller needs to get in at a listener. The default suits a plaintext one.
#[derive(Clone, Debug, Default)]
pub struct Credentials {
    pub tls: Option<tls::Connector>,
    pub login: Option<sasl::Login>,
}

impl Credentials {
    /// Starts TLS, if these have it, on a socket that was opened to `host`. The login is the caller's next step.
    pub async fn encrypt(&self, host: &str, socket: TcpStream) -> io::Result<Stream> {
        match &self.tls {
            Some(connector) => connector.connect(host, socket).await,
            None => Ok(Stream::Plain(socket)),
        }
    }
}
