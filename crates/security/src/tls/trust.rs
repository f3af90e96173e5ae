//! Decides whether the other side's certificate is to be believed.
//!
//! rustls decides, except on three kinds that it refuses, Kafka accepts, and the usual `openssl` commands make:
//!
//! - a certificate that is itself among the trusted ones, as a self-signed one is;
//! - a version 1 certificate, if a trusted authority has signed it directly;
//! - a server's certificate that names its host only in its common name.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, RootCertStore, SignatureScheme};

use super::certificate::{self, Certificate};

#[derive(Debug)]
pub struct Trust {
    trusted: Vec<CertificateDer<'static>>,
    /// The trusted certificates that may sign others.
    authorities: Vec<Certificate>,
    roots: Arc<RootCertStore>,
    /// `None` without an authority.
    client_chains: Option<Arc<dyn ClientCertVerifier>>,
    /// Tells a client which of its certificates to show.
    subjects: Vec<DistinguishedName>,
    algorithms: WebPkiSupportedAlgorithms,
    any_host: bool,
    certificate_required: bool,
}

impl Trust {
    pub fn new(trusted: Vec<CertificateDer<'static>>, provider: &Arc<CryptoProvider>) -> Self {
        let mut all = RootCertStore::empty();
        let mut roots = RootCertStore::empty();
        all.add_parsable_certificates(trusted.iter().cloned());
        // rustls would let any trusted certificate sign, and so whoever holds a pinned one could be anybody.
        let parsed = trusted.iter().filter_map(|der| Some((der.clone(), certificate::parse(der).ok()?)));
        let (signers, authorities): (Vec<_>, _) = parsed.filter(|(_, parsed)| parsed.is_authority()).unzip();
        roots.add_parsable_certificates(signers);
        let roots = Arc::new(roots);
        let client_chains = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone()).build();
        Self {
            trusted,
            authorities,
            roots,
            client_chains: client_chains.ok(),
            subjects: all.subjects(),
            algorithms: provider.signature_verification_algorithms,
            any_host: false,
            certificate_required: true,
        }
    }

    pub fn of_servers(self, any_host: bool) -> Arc<dyn ServerCertVerifier> {
        Arc::new(Self { any_host, ..self })
    }

    pub fn of_clients(self, certificate_required: bool) -> Arc<dyn ClientCertVerifier> {
        Arc::new(Self { certificate_required, ..self })
    }

    fn check_issuer(
        &self,
        der: &CertificateDer<'_>,
        now: UnixTime,
        check_chain: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let shown = certificate::parse(der)?;
        if self.trusted.contains(der) {
            return shown.check_dates(now);
        }
        if !shown.is_version_1() {
            return check_chain();
        }
        if self.authorities.iter().any(|it| !it.limits_names() && it.has_issued(&shown, self.algorithms.all)) {
            shown.check_dates(now)
        } else {
            Err(CertificateError::UnknownIssuer.into())
        }
    }

    fn check_host(
        &self,
        der: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        host: &ServerName<'_>,
    ) -> Result<(), Error> {
        let shown = certificate::parse(der)?;
        // An authority's limits on names are not applied to common names, so there they must not count.
        let is_limited = |der| certificate::parse(der).map_or(true, |it| it.limits_names());
        let limits_apply = || self.authorities.iter().any(Certificate::limits_names) || chain.iter().any(is_limited);
        if self.any_host || shown.is_named_only(&host.to_str()) && !limits_apply() {
            Ok(())
        } else if shown.is_version_1() {
            Err(CertificateError::NotValidForName.into())
        } else {
            verify_server_name(&ParsedCertificate::try_from(der)?, host)
        }
    }

    fn check_tls12_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Signed {
        let shown = certificate::parse(der)?;
        let fitting = self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        let mut algorithms = fitting.flat_map(|(_, algorithms)| *algorithms);
        let is_genuine = algorithms.any(|algorithm| shown.has_signed(*algorithm, message, signed.signature()));
        is_genuine.then(HandshakeSignatureValid::assertion).ok_or(CertificateError::BadSignature.into())
    }
}

type Signed = Result<HandshakeSignatureValid, Error>;

/// The methods that the two verifiers have in common.
macro_rules! signature_checks {
    () => {
        fn verify_tls12_signature(&self, message: &[u8], der: &CertificateDer, with: &DigitallySignedStruct) -> Signed {
            self.check_tls12_signature(message, der, with)
        }

        fn verify_tls13_signature(&self, message: &[u8], der: &CertificateDer, with: &DigitallySignedStruct) -> Signed {
            verify_tls13_signature_with_raw_key(message, &certificate::parse(der)?.public_key(), with, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.algorithms.supported_schemes()
        }
    };
}

impl ServerCertVerifier for Trust {
    signature_checks!();

    fn verify_server_cert(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check_issuer(der, now, || {
            let parsed = ParsedCertificate::try_from(der)?;
            verify_server_cert_signed_by_trust_anchor(&parsed, &self.roots, intermediates, now, self.algorithms.all)
        })?;
        self.check_host(der, intermediates, host).map(|()| ServerCertVerified::assertion())
    }
}

impl ClientCertVerifier for Trust {
    signature_checks!();

    fn client_auth_mandatory(&self) -> bool {
        self.certificate_required
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.subjects
    }

    fn verify_client_cert(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check_issuer(der, now, || {
            let chains = self.client_chains.as_ref().ok_or(CertificateError::UnknownIssuer)?;
            chains.verify_client_cert(der, intermediates, now).map(drop)
        })?;
        Ok(ClientCertVerified::assertion())
    }
}
