//! Both sides of SASL/PLAIN (RFC 4616) and SASL/SCRAM (RFC 5802). This module produces and consumes messages, and the
//! caller transports them.

mod client;
mod credential;
mod message;
mod salt;
mod server;
#[cfg(test)]
mod tests;

use std::fmt;

pub use client::{Client, ClientError, Login};
pub use credential::{Credential, Hash};
pub use salt::{SaltShapes, Salting};
pub use server::{AuthenticationError, Server, Step, Users};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mechanism {
    Plain,
    Scram(Hash),
}

impl Mechanism {
    pub const ALL: [Self; 3] = [Self::Plain, Self::Scram(Hash::Sha256), Self::Scram(Hash::Sha512)];

    /// Parses a mechanism's name, ignoring case.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|mechanism| mechanism.name().eq_ignore_ascii_case(name))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "PLAIN",
            Self::Scram(Hash::Sha256) => "SCRAM-SHA-256",
            Self::Scram(Hash::Sha512) => "SCRAM-SHA-512",
        }
    }
}

impl fmt::Display for Mechanism {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
