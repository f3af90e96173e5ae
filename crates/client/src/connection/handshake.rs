//! The handshake before a connection's first request: TLS, ApiVersions and SASL.
//!
//! This module also tells a security mismatch from a broker that is merely down.

use std::collections::HashMap;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use highwater_security::sasl::Login;
use highwater_security::{Credentials, Stream};
use kafka_protocol::messages::{ApiVersionsRequest, SaslAuthenticateRequest, SaslHandshakeRequest};
use kafka_protocol::protocol::{Request, StrBytes};
use rustls::{AlertDescription, CertificateError};
use tokio::io::{AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::{Call, HANDSHAKE_ID, Shared, Target};
use crate::dialer::Dialer;
use crate::error::{Error, ErrorCode, check};

/// The fraction of a SASL session's lifetime after which the client re-authenticates. The rest is a margin for requests
/// in flight.
const RENEW_AFTER: f32 = 0.75;
/// The first SaslHandshake version that wraps the SASL messages in SaslAuthenticate requests.
const HANDSHAKE_VERSION: i16 = 1;

/// The broker's lowest and highest version, by API key.
pub(super) type Versions = HashMap<i16, (i16, i16)>;

/// The write half of a connection, with the state that is needed to authenticate on it.
pub(super) struct Session {
    pub shared: Arc<Shared>,
    pub writer: WriteHalf<Stream>,
    pub versions: Versions,
    client_id: String,
    credentials: Credentials,
    dialer: Arc<dyn Dialer>,
    renew_at: Option<Instant>,
}

/// The answer to a plaintext request was a TLS alert.
#[derive(Debug, thiserror::Error)]
#[error("the listener expects TLS; set security.protocol to SSL or SASL_SSL")]
pub(super) struct ExpectsTls;

impl Session {
    /// Connects, and logs in if the credentials have a login.
    pub async fn open(
        target: &Target,
        client_id: &str,
        credentials: &Credentials,
        dialer: &Arc<dyn Dialer>,
    ) -> Result<Opened, Error> {
        let (mut session, mut reader) = Self::connect(target, client_id, credentials, dialer).await?;
        let shared = session.shared.clone();
        let handshake = async {
            session.list_versions().await?;
            session.log_in().await
        };
        while_reading(target, &shared, &mut reader, handshake).await?;
        Ok((session, reader))
    }

    /// Re-authenticates if the SASL session is about to expire. Requests wait meanwhile.
    pub async fn renew(&mut self) -> io::Result<()> {
        if self.renew_at.is_some_and(|time| time <= Instant::now()) {
            self.log_in().await.map_err(io::Error::other)?;
        }
        Ok(())
    }

    /// Checks on a new connection whether the listener requires SASL. Such a listener closes the connection on any
    /// other request, without an error.
    pub async fn missing_login(&self, target: &Target) -> Option<Error> {
        if self.credentials.login.is_some() || !self.versions.contains_key(&SaslHandshakeRequest::KEY) {
            return None;
        }
        let (mut probe, mut reader) =
            Self::connect(target, &self.client_id, &self.credentials, &self.dialer).await.ok()?;
        let shared = probe.shared.clone();
        let request = SaslHandshakeRequest::default();
        let answer = while_reading(target, &shared, &mut reader, probe.exchange(&request, HANDSHAKE_VERSION)).await;
        let offered = answer.ok().filter(|it| it.error_code == ErrorCode::UNSUPPORTED_SASL_MECHANISM.number())?;
        let protocol = if self.credentials.tls.is_some() { "SASL_SSL" } else { "SASL_PLAINTEXT" };
        Some(self.mismatch(format!(
            "the listener expects a SASL login with {}; set security.protocol to {protocol}, and give a user and a \
             password",
            either(&offered.mechanisms)
        )))
    }

    async fn connect(
        target: &Target,
        client_id: &str,
        credentials: &Credentials,
        dialer: &Arc<dyn Dialer>,
    ) -> Result<Opened, Error> {
        let socket = dialer.dial(&target.address).await.map_err(|error| target.unreachable(&error))?;
        let host = target.address.rsplit_once(':').map_or(&*target.address, |(host, _)| host);
        let stream = credentials.encrypt(host, socket).await.map_err(|error| match error.kind() {
            io::ErrorKind::InvalidData => tls_failure(target, &error),
            // A plaintext listener does this, but so does a broker that is stopping, so the error is retriable.
            kind => target.unreachable(&io::Error::new(kind, "the other side hung up during the TLS handshake")),
        })?;
        let (reader, writer) = tokio::io::split(stream);
        let session = Self {
            shared: Shared::new(&target.address),
            writer,
            versions: Versions::new(),
            client_id: client_id.to_owned(),
            credentials: credentials.clone(),
            dialer: dialer.clone(),
            renew_at: None,
        };
        Ok((session, reader))
    }

    async fn list_versions(&mut self) -> Result<(), Error> {
        // Every broker answers version 0, and later ones add nothing that a connection needs.
        let listed = self.exchange(&ApiVersionsRequest::default(), 0).await?;
        check(listed.error_code, "ApiVersions")?;
        self.versions = listed.api_keys.iter().map(|api| (api.api_key, (api.min_version, api.max_version))).collect();
        Ok(())
    }

    async fn log_in(&mut self) -> Result<(), Error> {
        let Some(login) = self.credentials.login.clone() else { return Ok(()) };
        let version = super::common_version(SaslAuthenticateRequest::KEY, &self.versions, &self.shared.address)?;
        self.agree_on_mechanism(&login).await?;
        let (mut client, mut message) = login.start();
        loop {
            let sent = Instant::now();
            let request = SaslAuthenticateRequest::default().with_auth_bytes(message.into());
            let answer = self.exchange(&request, version).await?;
            if let Some(code) = ErrorCode::from_wire(answer.error_code) {
                let reason = answer.error_message.as_deref().filter(|reason| !reason.is_empty());
                return Err(self.refused(&login, reason.unwrap_or(code.meaning())));
            }
            match client.step(&answer.auth_bytes).map_err(|error| self.refused(&login, &error.to_string()))? {
                Some(next) => message = next,
                None => {
                    let lifetime = u64::try_from(answer.session_lifetime_ms).ok().filter(|lifetime| *lifetime > 0);
                    self.renew_at =
                        lifetime.and_then(|it| sent.checked_add(Duration::from_millis(it).mul_f32(RENEW_AFTER)));
                    return Ok(());
                }
            }
        }
    }

    async fn agree_on_mechanism(&mut self, login: &Login) -> Result<(), Error> {
        let request = SaslHandshakeRequest::default().with_mechanism(login.mechanism.name().into());
        let answer = self.exchange(&request, HANDSHAKE_VERSION).await?;
        match ErrorCode::from_wire(answer.error_code) {
            None => Ok(()),
            Some(ErrorCode::UNSUPPORTED_SASL_MECHANISM) => Err(self.mismatch(format!(
                "the listener does not take {}; set sasl.mechanism to {}",
                login.mechanism,
                either(&answer.mechanisms)
            ))),
            Some(ErrorCode::ILLEGAL_SASL_STATE) => {
                let protocol = if self.credentials.tls.is_some() { "SSL" } else { "PLAINTEXT" };
                Err(self.mismatch(format!("the listener takes no SASL login; its security.protocol is {protocol}")))
            }
            Some(code) => Err(self.refused(login, code.meaning())),
        }
    }

    /// Sends a request ahead of those that are queued, and waits for its response.
    async fn exchange<R: Call>(&mut self, request: &R, version: i16) -> Result<R::Response, Error> {
        let (mut bytes, (sender, receiver)) = (BytesMut::new(), oneshot::channel());
        highwater_wire::encode_request(&mut bytes, HANDSHAKE_ID, &self.client_id, version, request)
            .map_err(Error::protocol)?;
        self.shared.open_queues()?.awaiting_handshake = Some(sender);
        // If the write fails, the reader fails too, and may have a better error.
        if self.writer.write_all(&bytes).await.is_ok() {
            let _ = self.writer.flush().await;
        }
        let frame = receiver.await.map_err(|_| self.shared.failure())?;
        self.shared.decode::<R>(frame, version)
    }

    fn mismatch(&self, cause: String) -> Error {
        Error::SecurityMismatch { address: self.shared.address.clone(), cause }
    }

    fn refused(&self, login: &Login, cause: &str) -> Error {
        Error::Login { address: self.shared.address.clone(), user: login.user.clone(), cause: printable(cause) }
    }
}

type Opened = (Session, ReadHalf<Stream>);

/// Runs a new connection's handshake requests, before the connection has a task that reads.
async fn while_reading<T>(
    target: &Target,
    shared: &Shared,
    reader: &mut ReadHalf<Stream>,
    exchanges: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let mut exchanges = pin!(exchanges);
    let Err(error) = tokio::select! {
        biased;
        result = &mut exchanges => return result,
        result = shared.read_responses(reader, true) => result,
    };
    shared.fail(match error.get_ref() {
        Some(inner) if inner.is::<ExpectsTls>() => {
            Error::SecurityMismatch { address: target.address.clone(), cause: inner.to_string() }
        }
        // In TLS 1.3, a client learns only at this point that its certificate was refused.
        Some(inner) if inner.is::<rustls::Error>() => tls_failure(target, &error),
        _ => target.unreachable(&error),
    });
    // The last response before the end may give the reason for it.
    exchanges.await
}

fn tls_failure(target: &Target, error: &io::Error) -> Error {
    use AlertDescription::{BadCertificate, CertificateExpired, CertificateRequired, CertificateUnknown, UnknownCA};
    use CertificateError::{BadSignature, NotValidForName, NotValidForNameContext, UnknownIssuer};
    use rustls::Error::{AlertReceived, InvalidCertificate, InvalidMessage};

    let address = target.address.clone();
    let cause = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(InvalidMessage(_)) => {
            let cause = "the listener does not speak TLS; its security.protocol may be PLAINTEXT or SASL_PLAINTEXT";
            return Error::SecurityMismatch { address, cause: cause.to_owned() };
        }
        Some(InvalidCertificate(UnknownIssuer | BadSignature)) => {
            "the broker's certificate is not signed by a trusted authority; give that authority's certificate as \
             ssl.truststore.location"
                .to_owned()
        }
        Some(InvalidCertificate(problem @ (NotValidForName | NotValidForNameContext { .. }))) => {
            format!("the broker's certificate is for another host ({problem})")
        }
        Some(AlertReceived(CertificateRequired)) => {
            "the listener requires a client certificate; give a key and its certificate as ssl.keystore.location"
                .to_owned()
        }
        Some(AlertReceived(
            alert @ (BadCertificate
            | CertificateExpired
            | CertificateUnknown
            | UnknownCA
            | AlertDescription::DecryptError),
        )) => format!("the listener does not accept this client's certificate ({alert:?})"),
        _ => error.to_string(),
    };
    Error::Tls { address, cause: printable(&cause) }
}

fn either(mechanisms: &[StrBytes]) -> String {
    printable(&mechanisms.iter().map(StrBytes::as_str).collect::<Vec<_>>().join(" or "))
}

/// Sanitizes text from a server that is not authenticated yet.
fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}
