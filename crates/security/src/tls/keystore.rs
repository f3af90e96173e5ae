//! Reads Java's key and trust stores, in the JKS and PKCS #12 formats.

use jks::common::{MAGIC, PRIVATE_KEY_TAG, VERSION_01, WHITENER_MESSAGE};
use jks::{KeyStoreError, KeyStoreOptions};
use p12_keystore::{Pkcs12Archive, Pkcs12ImportPolicy};
use pkcs8::AlgorithmIdentifierRef;
use pkcs8::der::{AnyRef, Decode};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA1_OUTPUT_LEN, digest};
use rustls::pki_types::CertificateDer;

use crate::Secret;

const KEYSTORE_PASSWORD: &str = "ssl.keystore.password";
const TRUSTSTORE_PASSWORD: &str = "ssl.truststore.password";

#[derive(Debug, thiserror::Error)]
pub enum KeystoreError {
    #[error("it needs a password; set {0}")]
    NoPassword(&'static str),
    #[error("{0} is wrong, or the file is damaged")]
    WrongPassword(&'static str),
    #[error("its key has a password of its own; check ssl.key.password")]
    WrongKeyPassword,
    #[error("it is damaged, or no store that `keytool` or `openssl pkcs12` writes: {0}")]
    Malformed(String),
}

#[derive(Clone, Copy)]
pub(super) enum Format {
    Jks,
    Pkcs12,
}

pub(super) struct Keystore {
    pub format: Format,
    pub bytes: Vec<u8>,
}

pub(super) struct KeyEntry {
    /// The key, in PKCS #8.
    pub key: Vec<u8>,
    pub chain: Vec<CertificateDer<'static>>,
}

pub(super) fn format_of(bytes: &[u8]) -> Option<Format> {
    match bytes {
        _ if bytes.starts_with(&MAGIC.to_be_bytes()) => Some(Format::Jks),
        // This starts a long ASN.1 sequence, and no UTF-8 text.
        [0x30, 0x80..=0x84, ..] => Some(Format::Pkcs12),
        _ => None,
    }
}

impl Keystore {
    /// Returns the key entry whose alias sorts first. Either password stands in for the other.
    pub fn key_entry(
        &self,
        store_password: Option<&Secret>,
        key_password: Option<&Secret>,
    ) -> Result<Option<KeyEntry>, KeystoreError> {
        let password = store_password.or(key_password);
        match self.format {
            Format::Jks => {
                let password = password.ok_or(KeystoreError::NoPassword(KEYSTORE_PASSWORD))?;
                let store = self.open_jks(Some(password), KEYSTORE_PASSWORD)?;
                let mut entries = store.aliases().into_iter().map(|alias| store.get_raw_private_key_entry(&alias));
                let Some(entry) = entries.find_map(Result::ok) else { return Ok(None) };
                if !is_protected_key(&entry.private_key) {
                    return Err(KeystoreError::Malformed("its key is not well-formed ASN.1".to_owned()));
                }
                let password = utf16(key_password.unwrap_or(password));
                let key = jks::keyprotector::decrypt(&entry.private_key, &password, <[u8]>::to_vec);
                let chain = entry.certificate_chain.into_iter().map(|certificate| certificate.content.into());
                Ok(Some(KeyEntry { key: key.map_err(|_| KeystoreError::WrongKeyPassword)?, chain: chain.collect() }))
            }
            Format::Pkcs12 => {
                let text = password.map_or("", Secret::expose);
                let store = p12_keystore::KeyStore::from_pkcs12(&self.bytes, text, Pkcs12ImportPolicy::Strict);
                let store = store.map_err(|error| pkcs12_error(error, password, KEYSTORE_PASSWORD))?;
                Ok(store.private_key_chain().map(|(_, entry)| KeyEntry {
                    key: entry.key().as_der().to_vec(),
                    chain: entry.certs().iter().map(|certificate| certificate.as_der().to_vec().into()).collect(),
                }))
            }
        }
    }

    /// Returns what Java trusts in a store: its certificate entries, and each key's own certificate but not the rest of
    /// its chain.
    pub fn trusted(&self, password: Option<&Secret>) -> Result<Vec<CertificateDer<'static>>, KeystoreError> {
        match self.format {
            Format::Jks => {
                let store = self.open_jks(password, TRUSTSTORE_PASSWORD)?;
                let certificates = store.aliases().into_iter().filter_map(|alias| {
                    let own = || store.get_private_key_entry_certificate_chain(&alias).ok()?.into_iter().next();
                    store.get_trusted_certificate_entry(&alias).ok().map(|entry| entry.certificate).or_else(own)
                });
                Ok(certificates.map(|certificate| certificate.content.into()).collect())
            }
            Format::Pkcs12 => {
                let archive = Pkcs12Archive::from_pkcs12(&self.bytes, password.map_or("", Secret::expose));
                let archive = archive.map_err(|error| pkcs12_error(error, password, TRUSTSTORE_PASSWORD))?;
                // OpenSSL does not mark certificates as trusted. Without a key, they can be there for nothing else.
                let bags = archive.certs.iter();
                let bags = bags.filter(|bag| bag.trusted || bag.local_key_id.is_some() || archive.keys.is_empty());
                Ok(bags.map(|bag| bag.cert.as_der().to_vec().into()).collect())
            }
        }
    }

    /// As in Java, a store can be read without its password, and is then not checked.
    fn open_jks(&self, password: Option<&Secret>, setting: &'static str) -> Result<jks::KeyStore, KeystoreError> {
        // The library checks the digest last, and only for a password in ASCII. So the digest is checked here first.
        if let Some(password) = password {
            let (body, stored) = self.bytes.split_at(self.bytes.len().saturating_sub(SHA1_OUTPUT_LEN));
            if digest(&SHA1_FOR_LEGACY_USE_ONLY, &[&utf16(password), WHITENER_MESSAGE, body].concat()).as_ref()
                != stored
            {
                return Err(KeystoreError::WrongPassword(setting));
            }
        }
        if JksLengths(&self.bytes).check().is_none() {
            return Err(KeystoreError::Malformed("an entry reaches beyond the end of the file".to_owned()));
        }
        let options = KeyStoreOptions { ordered_aliases: true, case_exact_aliases: true, ..KeyStoreOptions::default() };
        let mut store = jks::KeyStore::with_options(options);
        match store.load(&self.bytes[..], b"") {
            Ok(()) | Err(KeyStoreError::InvalidDigest) => Ok(store),
            Err(error) => Err(KeystoreError::Malformed(error.to_string())),
        }
    }
}

/// The rest of a JKS file. The library allocates memory for each length and count before it reads that much, so a damaged
/// one could abort the process.
struct JksLengths<'a>(&'a [u8]);

impl JksLengths<'_> {
    /// Steps over the entries, and returns `None` if they do not fit in the file.
    fn check(&mut self) -> Option<()> {
        const TIMESTAMP_BYTES: usize = 8;
        let _magic = self.number()?;
        let version = self.number()?;
        for _ in 0..self.number()? {
            let tag = self.number()?;
            self.skip_text()?;
            self.skip(TIMESTAMP_BYTES)?;
            let mut certificates = 1;
            if tag == PRIVATE_KEY_TAG {
                self.skip_bytes()?;
                certificates = self.number()?;
            }
            for _ in 0..certificates {
                if version != VERSION_01 {
                    self.skip_text()?;
                }
                self.skip_bytes()?;
            }
        }
        Some(())
    }

    fn number(&mut self) -> Option<u32> {
        self.take().map(u32::from_be_bytes)
    }

    fn skip_text(&mut self) -> Option<()> {
        let length = u16::from_be_bytes(self.take()?);
        self.skip(length.into())
    }

    fn skip_bytes(&mut self) -> Option<()> {
        let length = self.number()?;
        self.skip(usize::try_from(length).ok()?)
    }

    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (bytes, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*bytes)
    }

    fn skip(&mut self, bytes: usize) -> Option<()> {
        self.0 = self.0.get(bytes..)?;
        Some(())
    }
}

/// Returns whether this is an algorithm and one more value. The library panics if a length in them is wrong.
fn is_protected_key(der: &[u8]) -> bool {
    let parts = Vec::<AnyRef<'_>>::from_der(der).unwrap_or_default();
    matches!(parts[..], [algorithm, _] if algorithm.decode_as::<AlgorithmIdentifierRef<'_>>().is_ok())
}

fn utf16(password: &Secret) -> Vec<u8> {
    password.expose().encode_utf16().flat_map(u16::to_be_bytes).collect()
}

fn pkcs12_error(error: p12_keystore::error::Error, password: Option<&Secret>, setting: &'static str) -> KeystoreError {
    match error {
        p12_keystore::error::Error::MacError(_) if password.is_none() => KeystoreError::NoPassword(setting),
        p12_keystore::error::Error::MacError(_) => KeystoreError::WrongPassword(setting),
        other => KeystoreError::Malformed(other.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_length_in_a_store_without_a_password_is_an_error() {
        let number = |value: u32| value.to_be_bytes().to_vec();
        let certificate = [b"\0\x05X.509".to_vec(), number(3), b"der".to_vec()].concat();
        let key = [number(1), b"\0\x01k".to_vec(), vec![0; 8], number(3), b"key".to_vec(), number(1)].concat();
        let trusted = [number(2), b"\0\x01t".to_vec(), vec![0; 8]].concat();
        let header = [number(MAGIC), number(2), number(2)].concat();
        let whole = [header, key, certificate.clone(), trusted, certificate, vec![0; SHA1_OUTPUT_LEN]].concat();
        let open = |bytes| Keystore { format: Format::Jks, bytes }.trusted(None);
        assert_eq!(open(whole.clone()).unwrap().len(), 2);

        let outcomes = (0..whole.len()).map(|at| {
            let mut damaged = whole.clone();
            damaged[at] = 0xff;
            open(damaged)
        });
        let errors: Vec<_> = outcomes.map(|outcome| outcome.err().map(|error| error.to_string())).collect();
        // These are the first bytes of the count of entries, the key's length, its count of certificates, and the
        // length of its certificate.
        for at in [8, 27, 34, 45] {
            assert!(errors[at].as_ref().is_some_and(|error| error.contains("beyond the end")), "{at}: {errors:?}");
        }
    }

    #[test]
    fn a_malformed_key_in_a_sound_store_is_an_error() {
        let password = Secret::from("secret");
        let open = |key: &[u8]| {
            let start = [MAGIC, 2, 1, PRIVATE_KEY_TAG].map(u32::to_be_bytes).concat();
            let body = [&start[..], b"\0\x01k", &[0; 8], &(key.len() as u32).to_be_bytes(), key, &[0; 4]].concat();
            let seal = digest(&SHA1_FOR_LEGACY_USE_ONLY, &[&utf16(&password), WHITENER_MESSAGE, &body].concat());
            let store = Keystore { format: Format::Jks, bytes: [&body, seal.as_ref()].concat() };
            store.key_entry(Some(&password), None).err()
        };
        let algorithm = b"\x30\x0e\x06\x0a\x2b\x06\x01\x04\x01\x2a\x02\x11\x01\x01\x05\0";
        let key = |length: u8| [&[0x30, 60], &algorithm[..], &[4, length], &[0; 42]].concat();
        assert!(matches!(open(&key(42)), Some(KeystoreError::WrongKeyPassword)));
        assert!(matches!(open(&key(43)), Some(KeystoreError::Malformed(_))));
        assert!(matches!(open(&[0x30, 0]), Some(KeystoreError::Malformed(_))));
    }
}
