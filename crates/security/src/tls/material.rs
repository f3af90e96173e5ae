//! Reading keys and certificates.

use std::path::PathBuf;
use std::{fmt, fs, io};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use pkcs8::EncryptedPrivateKeyInfoRef;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

use super::{TlsSettings, certificate};
use crate::Secret;

const CONVERT: &str = "convert it with `openssl pkcs12 -in STORE -nodes -out FILE.pem`, \
    after `keytool -importkeystore -deststoretype PKCS12` if it is JKS";

/// PEM text, or where it is.
#[derive(Clone, Debug)]
pub enum Pem {
    File(PathBuf),
    /// The value of the setting that is named.
    Text(&'static str, Secret),
}

/// An error in the TLS settings. No message contains any part of a key.
#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("cannot read {path}: {source}")]
    Unreadable { path: PathBuf, source: io::Error },
    #[error("{0} is not PEM; {CONVERT}")]
    NotPem(Pem),
    #[error("{0} has a PEM block that is damaged, or encrypted in the old way; write it with `openssl pkcs8 -topk8`")]
    Damaged(Pem),
    #[error("{0} has no {1}")]
    Lacks(Pem, &'static str),
    #[error("the key in {0} is encrypted; set ssl.key.password")]
    NoPassword(Pem),
    #[error(
        "the key in {0} cannot be decrypted; check ssl.key.password, \
         and convert a key with older encryption by `openssl pkcs8 -topk8 -v2 aes-256-cbc`"
    )]
    WrongPassword(Pem),
    #[error("the key in {0} is of no usable kind; use RSA of 2048 to 4096 bits, ECDSA on P-256 or P-384, or Ed25519")]
    UnusableKey(Pem),
    #[error("no certificate in {0} belongs to the private key")]
    Mismatch(Pem),
    #[error("a private key and its certificate are both needed; set ssl.keystore.location to a PEM file with the two")]
    NoIdentity,
    #[error("no certificates are trusted; set ssl.truststore.location to a PEM file with the authority's")]
    NoTrust,
    #[error("ssl.enabled.protocols and ssl.cipher.suites leave nothing that is supported; allow TLSv1.2 or TLSv1.3")]
    NothingEnabled,
    #[error(transparent)]
    Other(#[from] rustls::Error),
}

struct Block {
    label: String,
    der: Vec<u8>,
}

pub(super) fn certificates(pem: &Pem) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let blocks = pem.blocks()?.into_iter();
    let found: Vec<_> = blocks.filter(|block| block.label == "CERTIFICATE").map(|block| block.der.into()).collect();
    if found.is_empty() { Err(TlsError::Lacks(pem.clone(), "certificate")) } else { Ok(found) }
}

pub(super) fn system_roots() -> Result<Vec<CertificateDer<'static>>, TlsError> {
    Some(rustls_native_certs::load_native_certs().certs).filter(|roots| !roots.is_empty()).ok_or(TlsError::NoTrust)
}

/// Returns the key with its chain, if the settings give them.
pub(super) fn identity(settings: &TlsSettings, provider: &CryptoProvider) -> Result<Option<CertifiedKey>, TlsError> {
    let (key_pem, chain_pem) = match (&settings.key, &settings.chain) {
        (Some(key), Some(chain)) => (key, chain),
        (None, None) => return Ok(None),
        _ => return Err(TlsError::NoIdentity),
    };
    let key = provider.key_provider.load_private_key(private_key(key_pem, settings.key_password.as_ref())?);
    let key = key.map_err(|_| TlsError::UnusableKey(key_pem.clone()))?;
    let mut chain = certificates(chain_pem)?;
    let public = key.public_key();
    let is_own = |der: &CertificateDer| certificate::parse(der).is_ok_and(|it| Some(it.public_key()) == public);
    let own = chain.iter().position(is_own).ok_or_else(|| TlsError::Mismatch(chain_pem.clone()))?;
    chain[..=own].rotate_right(1);
    Ok(Some(CertifiedKey::new(chain, key)))
}

fn private_key(pem: &Pem, password: Option<&Secret>) -> Result<PrivateKeyDer<'static>, TlsError> {
    let block = pem.blocks()?.into_iter().find(|block| block.label.ends_with("PRIVATE KEY"));
    let Block { label, mut der } = block.ok_or_else(|| TlsError::Lacks(pem.clone(), "private key"))?;
    if label.starts_with("ENCRYPTED") {
        let password = password.ok_or_else(|| TlsError::NoPassword(pem.clone()))?;
        let decrypted = EncryptedPrivateKeyInfoRef::try_from(&der[..]).and_then(|it| it.decrypt(password.expose()));
        der = decrypted.map_err(|_| TlsError::WrongPassword(pem.clone()))?.as_bytes().to_vec();
    }
    der.try_into().map_err(|_| TlsError::UnusableKey(pem.clone()))
}

impl Pem {
    /// Parses the PEM blocks. A PEM library would need line breaks, which a value in a properties file has lost.
    fn blocks(&self) -> Result<Vec<Block>, TlsError> {
        let text = match self {
            Self::Text(_, text) => text.expose().replace("\\n", "\n"),
            Self::File(path) => {
                let bytes = fs::read(path).map_err(|source| TlsError::Unreadable { path: path.clone(), source })?;
                String::from_utf8_lossy(&bytes).into_owned()
            }
        };
        let blocks = text.split("-----BEGIN ").skip(1).map(|block| {
            let (label, rest) = block.split_once("-----")?;
            let body: String = rest.split_once("-----END ")?.0.split_whitespace().collect();
            Some(Block { label: label.to_owned(), der: STANDARD.decode(body).ok()? })
        });
        let blocks: Vec<_> = blocks.collect::<Option<_>>().ok_or_else(|| TlsError::Damaged(self.clone()))?;
        if blocks.is_empty() { Err(TlsError::NotPem(self.clone())) } else { Ok(blocks) }
    }
}

impl fmt::Display for Pem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Text(setting, _) => f.write_str(setting),
        }
    }
}
