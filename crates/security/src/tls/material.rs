//! Reading keys and certificates.

use std::path::PathBuf;
use std::{fmt, fs, io};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use pkcs8::EncryptedPrivateKeyInfoRef;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

use super::keystore::{self, Keystore, KeystoreError};
use super::{TlsSettings, certificate};
use crate::Secret;

/// Where keys or certificates are: in a PEM, JKS or PKCS #12 file, or in PEM text.
#[derive(Clone, Debug)]
pub enum Store {
    File(PathBuf),
    /// The value of the setting that is named.
    Text(&'static str, Secret),
}

/// An error in the TLS settings. No message contains any part of a key.
#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("cannot read {path}: {source}")]
    Unreadable { path: PathBuf, source: io::Error },
    #[error("{0} is not PEM, JKS or PKCS #12")]
    UnknownFormat(Store),
    #[error("cannot open {0}: {1}")]
    Keystore(Store, KeystoreError),
    #[error("{0} has a PEM block that is damaged, or encrypted in the old way; write it with `openssl pkcs8 -topk8`")]
    Damaged(Store),
    #[error("{0} has no {1}")]
    Lacks(Store, &'static str),
    #[error("the key in {0} is encrypted; set ssl.key.password")]
    NoPassword(Store),
    #[error(
        "the key in {0} cannot be decrypted; check ssl.key.password, \
         and convert a key with older encryption by `openssl pkcs8 -topk8 -v2 aes-256-cbc`"
    )]
    WrongPassword(Store),
    #[error("the key in {0} is of no usable kind; use RSA of 2048 to 4096 bits, ECDSA on P-256 or P-384, or Ed25519")]
    UnusableKey(Store),
    #[error("no certificate in {0} belongs to the private key")]
    Mismatch(Store),
    #[error("a private key and its certificate are both needed; set ssl.keystore.location to a file with the two")]
    NoIdentity,
    #[error("no certificates are trusted; set ssl.truststore.location to a file with the authority's")]
    NoTrust,
    #[error("ssl.enabled.protocols and ssl.cipher.suites leave nothing that is supported; allow TLSv1.2 or TLSv1.3")]
    NothingEnabled,
    #[error(transparent)]
    Other(#[from] rustls::Error),
}

enum Contents {
    Pem(Vec<Block>),
    Keystore(Keystore),
}

struct Block {
    label: String,
    der: Vec<u8>,
}

/// Returns the certificates of a truststore.
pub(super) fn trusted(store: &Store, settings: &TlsSettings) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let found = match store.read()? {
        Contents::Pem(blocks) => certificates(blocks),
        Contents::Keystore(keystore) => {
            let trusted = keystore.trusted(settings.truststore_password.as_ref());
            trusted.map_err(|error| TlsError::Keystore(store.clone(), error))?
        }
    };
    if found.is_empty() { Err(TlsError::Lacks(store.clone(), "certificate")) } else { Ok(found) }
}

pub(super) fn system_roots() -> Result<Vec<CertificateDer<'static>>, TlsError> {
    Some(rustls_native_certs::load_native_certs().certs).filter(|roots| !roots.is_empty()).ok_or(TlsError::NoTrust)
}

/// Returns the key with its chain, if the settings give them.
pub(super) fn identity(settings: &TlsSettings, provider: &CryptoProvider) -> Result<Option<CertifiedKey>, TlsError> {
    let (key_store, chain_store) = match (&settings.key, &settings.chain) {
        (Some(key), Some(chain)) => (key, chain),
        (None, None) => return Ok(None),
        _ => return Err(TlsError::NoIdentity),
    };
    let (key, own_chain) = match key_store.read()? {
        Contents::Pem(blocks) => (private_key(key_store, blocks, settings.key_password.as_ref())?, None),
        Contents::Keystore(keystore) => {
            let entry = keystore.key_entry(settings.keystore_password.as_ref(), settings.key_password.as_ref());
            let entry = entry.map_err(|error| TlsError::Keystore(key_store.clone(), error))?;
            let entry = entry.ok_or_else(|| TlsError::Lacks(key_store.clone(), "private key"))?;
            (entry.key, Some(entry.chain))
        }
    };
    let key = PrivateKeyDer::try_from(key).ok().and_then(|key| provider.key_provider.load_private_key(key).ok());
    let key = key.ok_or_else(|| TlsError::UnusableKey(key_store.clone()))?;
    let mut chain = match chain_store.read()? {
        Contents::Pem(blocks) => certificates(blocks),
        Contents::Keystore(_) => own_chain.unwrap_or_default(),
    };
    if chain.is_empty() {
        return Err(TlsError::Lacks(chain_store.clone(), "certificate"));
    }
    let public = key.public_key();
    let is_own = |der: &CertificateDer| certificate::parse(der).is_ok_and(|it| Some(it.public_key()) == public);
    let own = chain.iter().position(is_own).ok_or_else(|| TlsError::Mismatch(chain_store.clone()))?;
    chain[..=own].rotate_right(1);
    Ok(Some(CertifiedKey::new(chain, key)))
}

fn certificates(blocks: Vec<Block>) -> Vec<CertificateDer<'static>> {
    blocks.into_iter().filter(|block| block.label == "CERTIFICATE").map(|block| block.der.into()).collect()
}

fn private_key(store: &Store, blocks: Vec<Block>, password: Option<&Secret>) -> Result<Vec<u8>, TlsError> {
    let block = blocks.into_iter().find(|block| block.label.ends_with("PRIVATE KEY"));
    let Block { label, mut der } = block.ok_or_else(|| TlsError::Lacks(store.clone(), "private key"))?;
    if label.starts_with("ENCRYPTED") {
        let password = password.ok_or_else(|| TlsError::NoPassword(store.clone()))?;
        let decrypted = EncryptedPrivateKeyInfoRef::try_from(&der[..]).and_then(|it| it.decrypt(password.expose()));
        der = decrypted.map_err(|_| TlsError::WrongPassword(store.clone()))?.as_bytes().to_vec();
    }
    Ok(der)
}

impl Store {
    /// Tells the format by the contents. Java does so too, and many a `.jks` file is really PKCS #12.
    fn read(&self) -> Result<Contents, TlsError> {
        let bytes = match self {
            Self::Text(_, text) => return self.blocks(&text.expose().replace("\\n", "\n")).map(Contents::Pem),
            Self::File(path) => fs::read(path).map_err(|source| TlsError::Unreadable { path: path.clone(), source })?,
        };
        match keystore::format_of(&bytes) {
            Some(format) => Ok(Contents::Keystore(Keystore { format, bytes })),
            None => self.blocks(&String::from_utf8_lossy(&bytes)).map(Contents::Pem),
        }
    }

    /// Parses the PEM blocks. A PEM library would need line breaks, which a value in a properties file has lost.
    fn blocks(&self, text: &str) -> Result<Vec<Block>, TlsError> {
        let blocks = text.split("-----BEGIN ").skip(1).map(|block| {
            let (label, rest) = block.split_once("-----")?;
            let body: String = rest.split_once("-----END ")?.0.split_whitespace().collect();
            Some(Block { label: label.to_owned(), der: STANDARD.decode(body).ok()? })
        });
        let blocks: Vec<_> = blocks.collect::<Option<_>>().ok_or_else(|| TlsError::Damaged(self.clone()))?;
        if blocks.is_empty() { Err(TlsError::UnknownFormat(self.clone())) } else { Ok(blocks) }
    }
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Text(setting, _) => f.write_str(setting),
        }
    }
}
