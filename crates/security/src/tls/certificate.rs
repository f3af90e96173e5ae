//! Reads what rustls does not from a certificate: its subject, and the fields of a version 1 certificate.

use rustls::pki_types::{CertificateDer, SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer, UnixTime};
use rustls::{CertificateError, Error};
use x509_cert::attr::AttributeTypeAndValue;
use x509_cert::certificate::Version;
use x509_cert::der::{Decode, Encode, EncodeValue, Tag, Tagged};
use x509_cert::ext::pkix::{BasicConstraints, KeyUsage, NameConstraints, SubjectAltName};

/// The attributes that RFC 2253 has a keyword for.
const KEYWORDS: [(&str, &str); 9] = [
    ("2.5.4.3", "CN"),
    ("2.5.4.6", "C"),
    ("2.5.4.7", "L"),
    ("2.5.4.8", "ST"),
    ("2.5.4.9", "STREET"),
    ("2.5.4.10", "O"),
    ("2.5.4.11", "OU"),
    ("0.9.2342.19200300.100.1.1", "UID"),
    ("0.9.2342.19200300.100.1.25", "DC"),
];

#[derive(Debug)]
pub struct Certificate(x509_cert::Certificate);

pub fn parse(der: &CertificateDer<'_>) -> Result<Certificate, Error> {
    x509_cert::Certificate::from_der(der).map(Certificate).map_err(|_| CertificateError::BadEncoding.into())
}

impl Certificate {
    /// Returns the subject as Java prints it, because Kafka's principals use that form: `CN=app,OU=shop,O=Example`.
    pub fn subject(&self) -> String {
        let parts = self.0.tbs_certificate().subject().iter_rdn();
        let mut parts: Vec<_> = parts.map(|part| part.iter().map(attribute).collect::<Vec<_>>().join("+")).collect();
        parts.reverse();
        parts.join(",")
    }

    pub fn public_key(&self) -> SubjectPublicKeyInfoDer<'static> {
        self.0.tbs_certificate().subject_public_key_info().to_der().unwrap_or_default().into()
    }

    pub fn is_version_1(&self) -> bool {
        let fields = self.0.tbs_certificate();
        fields.version() == Version::V1 && fields.extensions().is_none()
    }

    /// Returns whether the certificate may sign others. A version 1 certificate cannot say, and old authorities have
    /// one.
    pub fn is_authority(&self) -> bool {
        let fields = self.0.tbs_certificate();
        let is_marked = matches!(fields.get_extension::<BasicConstraints>(), Ok(Some((_, limits))) if limits.ca);
        let may_sign = fields.get_extension::<KeyUsage>().is_ok_and(|it| it.is_none_or(|(_, it)| it.key_cert_sign()));
        (self.is_version_1() && fields.subject() == fields.issuer()) || (is_marked && may_sign)
    }

    /// Returns whether it has no alternative names, and `host` is its common name.
    pub fn is_named_only(&self, host: &str) -> bool {
        let fields = self.0.tbs_certificate();
        let name = fields.subject().iter().filter(|it| keyword(it) == Some("CN")).last().and_then(text);
        matches!(fields.get_extension::<SubjectAltName>(), Ok(None))
            && name.is_some_and(|name| name.eq_ignore_ascii_case(host))
    }

    pub fn limits_names(&self) -> bool {
        !matches!(self.0.tbs_certificate().get_extension::<NameConstraints>(), Ok(None))
    }

    pub fn check_dates(&self, now: UnixTime) -> Result<(), Error> {
        let validity = self.0.tbs_certificate().validity();
        match now.as_secs() {
            now if now < validity.not_before.to_unix_duration().as_secs() => Err(CertificateError::NotValidYet.into()),
            now if now > validity.not_after.to_unix_duration().as_secs() => Err(CertificateError::Expired.into()),
            _ => Ok(()),
        }
    }

    pub fn has_issued(&self, other: &Self, algorithms: &[&dyn SignatureVerificationAlgorithm]) -> bool {
        let fields = other.0.tbs_certificate();
        let (Ok(signed), Some(signature)) = (fields.to_der(), other.0.signature().as_bytes()) else { return false };
        let used = contents(fields.signature());
        let mut fitting = algorithms.iter().filter(|algorithm| *algorithm.signature_alg_id() == *used);
        fields.issuer() == self.0.tbs_certificate().subject()
            && fitting.any(|algorithm| self.has_signed(*algorithm, &signed, signature))
    }

    pub fn has_signed(&self, algorithm: &dyn SignatureVerificationAlgorithm, message: &[u8], signature: &[u8]) -> bool {
        let key = self.0.tbs_certificate().subject_public_key_info();
        *algorithm.public_key_alg_id() == *contents(&key.algorithm)
            && algorithm.verify_signature(key.subject_public_key.raw_bytes(), message, signature).is_ok()
    }
}

/// Returns the DER encoding, without tag and length.
fn contents(value: &impl EncodeValue) -> Vec<u8> {
    let mut bytes = Vec::new();
    value.encode_value(&mut bytes).map(|()| bytes).unwrap_or_default()
}

fn attribute(attribute: &AttributeTypeAndValue) -> String {
    match (keyword(attribute), text(attribute)) {
        (Some(keyword), Some(text)) => format!("{keyword}={}", escape(text)),
        (keyword, _) => {
            let hex: String = attribute.value.to_der().iter().flatten().map(|byte| format!("{byte:02x}")).collect();
            format!("{}=#{hex}", keyword.map_or_else(|| attribute.oid.to_string(), str::to_owned))
        }
    }
}

fn keyword(attribute: &AttributeTypeAndValue) -> Option<&'static str> {
    let oid = attribute.oid.to_string();
    KEYWORDS.iter().find(|(known, _)| *known == oid).map(|(_, keyword)| *keyword)
}

fn text(attribute: &AttributeTypeAndValue) -> Option<&str> {
    let is_text = [Tag::Utf8String, Tag::PrintableString, Tag::Ia5String, Tag::TeletexString];
    str::from_utf8(attribute.value.value()).ok().filter(|_| is_text.contains(&attribute.value.tag()))
}

/// Escapes an attribute's value. Otherwise a common name could pass for a longer subject.
fn escape(text: &str) -> String {
    let inner = text.len() - text.trim_start_matches(' ').len()..text.trim_end_matches(' ').len();
    let mut escaped = String::new();
    for (at, character) in text.char_indices() {
        if ",=+<>#;\"\\".contains(character) || !inner.contains(&at) {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    escaped
}
