//! Both sides of a login by password: PLAIN (RFC 4616) and SCRAM (RFC 5802). Messages go in and out; carrying them is
//! the caller's job.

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
pub use server::{Refusal, Server, Step, Users};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mechanism {
    Plain,
    Scram(Hash),
}

impl Mechanism {
    pub const ALL: [Self; 3] = [Self::Plain, Self::Scram(Hash::Sha256), Self::Scram(Hash::Sha512)];

    /// In any case.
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
