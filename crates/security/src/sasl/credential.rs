//! The stored form of a SCRAM password. It can verify a login, but cannot be used to log in.
//!
//! The controller stores these types, so a field or variant is never renamed or removed.

use std::fmt;
use std::num::NonZero;
use std::ops::RangeInclusive;

use ring::{digest, hmac, pbkdf2};
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

use crate::secret::random;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Hash {
    Sha256,
    Sha512,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credential {
    pub salt: Vec<u8>,
    pub iterations: u32,
    pub(super) stored_key: Vec<u8>,
    pub(super) server_key: Vec<u8>,
}

impl Hash {
    pub const ALL: [Self; 2] = [Self::Sha256, Self::Sha512];

    /// Returns the mechanism's code in Kafka's protocol.
    pub fn code(self) -> i8 {
        match self {
            Self::Sha256 => 1,
            Self::Sha512 => 2,
        }
    }

    pub fn from_code(code: i8) -> Option<Self> {
        Self::ALL.into_iter().find(|hash| hash.code() == code)
    }

    /// Returns the length of a salted password.
    pub fn output_len(self) -> usize {
        self.hmac().digest_algorithm().output_len()
    }

    /// Computes the salted password, which a client sends to the cluster to set a password. This takes milliseconds.
    pub fn salt_password(self, password: &[u8], salt: &[u8], iterations: u32) -> Vec<u8> {
        let algorithm = match self {
            Self::Sha256 => pbkdf2::PBKDF2_HMAC_SHA256,
            Self::Sha512 => pbkdf2::PBKDF2_HMAC_SHA512,
        };
        let mut salted = vec![0; self.output_len()];
        pbkdf2::derive(algorithm, NonZero::new(iterations).unwrap_or(NonZero::<u32>::MIN), salt, password, &mut salted);
        salted
    }

    pub(super) fn sign(self, key: &[u8], message: &[u8]) -> Vec<u8> {
        hmac::sign(&hmac::Key::new(self.hmac(), key), message).as_ref().to_vec()
    }

    pub(super) fn client_key(self, salted_password: &[u8]) -> Vec<u8> {
        self.sign(salted_password, b"Client Key")
    }

    pub(super) fn digest(self, bytes: &[u8]) -> Vec<u8> {
        digest::digest(self.hmac().digest_algorithm(), bytes).as_ref().to_vec()
    }

    fn hmac(self) -> hmac::Algorithm {
        match self {
            Self::Sha256 => hmac::HMAC_SHA256,
            Self::Sha512 => hmac::HMAC_SHA512,
        }
    }
}

impl Credential {
    /// The range that Kafka allows. The minimum is the usual value.
    pub const ITERATIONS: RangeInclusive<u32> = 4096..=16384;
    pub(super) const SALT_BYTES: usize = 24;

    pub fn random_salt() -> Vec<u8> {
        random::<{ Self::SALT_BYTES }>().to_vec()
    }

    /// Derives a credential with a new salt.
    #[cfg(test)]
    pub(crate) fn from_password(hash: Hash, password: &[u8]) -> Self {
        let salt = Self::random_salt();
        let iterations = *Self::ITERATIONS.start();
        Self::from_salted_password(hash, &hash.salt_password(password, &salt, iterations), salt, iterations)
    }

    pub fn from_salted_password(hash: Hash, salted_password: &[u8], salt: Vec<u8>, iterations: u32) -> Self {
        let stored_key = hash.digest(&hash.client_key(salted_password));
        Self { salt, iterations, stored_key, server_key: hash.sign(salted_password, b"Server Key") }
    }

    /// Verifies a plaintext password. This takes milliseconds.
    pub fn accepts_password(&self, hash: Hash, password: &[u8]) -> bool {
        self.accepts_key(hash, &hash.client_key(&hash.salt_password(password, &self.salt, self.iterations)))
    }

    pub(super) fn accepts_key(&self, hash: Hash, client_key: &[u8]) -> bool {
        hash.digest(client_key).ct_eq(&self.stored_key).into()
    }

    /// Converts a client key to a client proof, or back. The operation is its own inverse.
    pub(super) fn mask(&self, hash: Hash, key: &[u8], transcript: &str) -> Vec<u8> {
        hash.sign(&self.stored_key, transcript.as_bytes()).iter().zip(key).map(|(mask, byte)| mask ^ byte).collect()
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credential").field("iterations", &self.iterations).finish_non_exhaustive()
    }
}
