//! Runs a client's SASL authentication, before which nothing else is answered, and its re-authentications.

use std::sync::Arc;

use bytes::{BufMut, Bytes, BytesMut};
use highwater_security::sasl::{AuthenticationError, Mechanism, Server, Step};
use highwater_security::{ListenerSecurity, SaslConfig};
use highwater_wire::{RequestHeader, decode_request, encode_response};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    ApiKey, SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};
use tokio::time::{Instant, sleep, timeout_at};

use super::config::Limit;
use super::{CloseReason, Transport};
use crate::api::{self, ClientConnection, text};

const HANDSHAKE: i16 = ApiKey::SaslHandshake as i16;
const AUTHENTICATE: i16 = ApiKey::SaslAuthenticate as i16;
const API_VERSIONS: i16 = ApiKey::ApiVersions as i16;

pub struct SaslSession<'a> {
    /// This is `None` on a listener without SASL.
    logins: Option<&'a SaslConfig>,
    is_logged_in: bool,
    expires: Option<Instant>,
    /// The user, if the login was checked against a stored credential.
    stored_user: Option<String>,
}

impl<'a> SaslSession<'a> {
    pub fn new(guard: &'a ListenerSecurity) -> Self {
        Self { logins: guard.sasl.as_ref(), is_logged_in: false, expires: None, stored_user: None }
    }

    /// Returns once `client` has the principal that it keeps for the rest of the connection.
    pub async fn log_in(
        &mut self,
        client: &mut ClientConnection,
        io: &mut Transport<'_>,
        deadline: Instant,
    ) -> Result<(), CloseReason> {
        let Some(logins) = self.logins else { return Ok(()) };
        io.reader.input.max_frame = io.limits.config.max_login_bytes;
        let exchange = async {
            loop {
                match next_request(io).await? {
                    (header, body) if header.api_key == HANDSHAKE => {
                        return self.handshake(logins, client, io, header, body).await;
                    }
                    (header, body) if header.api_key == API_VERSIONS => {
                        api::dispatch(client, &header, body, &mut io.output).await?;
                        io.flush().await?;
                    }
                    _ => return Err(CloseReason::NoLogin),
                }
            }
        };
        // The future is boxed, so that a connection does not carry room for it all its life.
        Box::pin(timeout_at(deadline, exchange)).await.map_err(|_| CloseReason::SlowLogin)??;
        io.reader.input.max_frame = io.limits.config.max_request_bytes;
        Ok(())
    }

    /// Checks that the SASL session is still valid for a request that has just arrived.
    pub fn check(&self, header: &RequestHeader, client: &ClientConnection) -> Result<(), CloseReason> {
        if self.stored_user.as_ref().is_some_and(|user| client.services.snapshot().image.users.get(user).is_none()) {
            return Err(CloseReason::UserRemoved);
        }
        let is_expired = self.expires.is_some_and(|end| Instant::now() >= end);
        if is_expired && header.api_key != HANDSHAKE { Err(CloseReason::LoginExpired) } else { Ok(()) }
    }

    /// Answers a SASL request that comes after the first login, or on a listener that has none.
    pub async fn answer(
        &mut self,
        client: &mut ClientConnection,
        io: &mut Transport<'_>,
        header: RequestHeader,
        body: Bytes,
    ) -> Result<(), CloseReason> {
        let RequestHeader { api_key, version, correlation_id, .. } = header;
        let out = &mut io.output.buffer;
        let error = ResponseError::IllegalSaslState.code();
        match self.logins {
            Some(logins) if api_key == HANDSHAKE => {
                let deadline = Instant::now() + io.limits.config.login_limit;
                io.reader.input.max_frame = io.limits.config.max_login_bytes;
                let renewal = Box::pin(timeout_at(deadline, self.handshake(logins, client, io, header, body)));
                renewal.await.map_err(|_| CloseReason::SlowLogin)??;
                io.reader.input.max_frame = io.limits.config.max_request_bytes;
            }
            _ if api_key == HANDSHAKE => {
                encode_response(
                    out,
                    correlation_id,
                    version,
                    &SaslHandshakeResponse::default().with_error_code(error),
                )?;
            }
            _ => {
                let response = SaslAuthenticateResponse::default().with_error_code(error);
                let response = response.with_error_message(Some(text("no login is under way")));
                encode_response(out, correlation_id, version, &response)?;
            }
        }
        io.flush().await
    }

    async fn handshake(
        &mut self,
        logins: &SaslConfig,
        client: &mut ClientConnection,
        io: &mut Transport<'_>,
        header: RequestHeader,
        body: Bytes,
    ) -> Result<(), CloseReason> {
        let RequestHeader { version, correlation_id, .. } = header;
        // A renewal was read under the limit for ordinary requests, and is not charged from here on.
        if let Limit { value: limit, setting } = io.limits.config.max_login_bytes
            && body.len() > limit
        {
            return Err(CloseReason::FrameSize { declared: body.len() as i32, setting, limit });
        }
        let asked = decode_request::<SaslHandshakeRequest>(body, version)?.mechanism;
        let mechanism = logins.mechanisms.iter().copied().find(|mechanism| mechanism.name() == asked.as_str());
        let asked: String = asked.chars().take(40).collect();
        drop(header);
        let response = SaslHandshakeResponse::default()
            .with_error_code(mechanism.map_or(ResponseError::UnsupportedSaslMechanism.code(), |_| 0))
            .with_mechanisms(logins.mechanisms.iter().map(|mechanism| text(mechanism.name())).collect());
        encode_response(&mut io.output.buffer, correlation_id, version, &response)?;
        io.flush().await?;
        let mechanism =
            mechanism.ok_or_else(|| CloseReason::Login(format!("{asked:?} is not in sasl.enabled.mechanisms")))?;
        self.authenticate(logins, mechanism, client, io, version == 0).await
    }

    /// After version 0 of the handshake, the messages are bare frames instead of requests.
    async fn authenticate(
        &mut self,
        logins: &SaslConfig,
        mechanism: Mechanism,
        client: &mut ClientConnection,
        io: &mut Transport<'_>,
        is_bare: bool,
    ) -> Result<(), CloseReason> {
        let mut server = Server::new(mechanism);
        loop {
            let (header, message) = next_message(io, is_bare).await?;
            let image = client.services.snapshot().image.clone();
            let step = server.step(&logins.of_clients(&image.users, client.services.directory.quorum_id()), &message);
            let response = SaslAuthenticateResponse::default();
            let refusal = match step {
                Ok(Step::Challenge(next, challenge)) => {
                    respond(io, header, response.with_auth_bytes(challenge.into())).await?;
                    server = next;
                    continue;
                }
                Ok(Step::LoggedIn { user, reply }) => {
                    let principal = Arc::from(format!("User:{user}"));
                    if !self.is_logged_in || principal == client.principal {
                        client.principal = principal;
                        self.is_logged_in = true;
                        let is_stored =
                            matches!(mechanism, Mechanism::Scram(hash) if image.credential(&user, hash).is_some());
                        self.stored_user = is_stored.then_some(user);
                        self.expires = logins.lifetime.and_then(|lifetime| Instant::now().checked_add(lifetime));
                        let lifetime = logins.lifetime.map_or(0, |lifetime| lifetime.as_millis() as i64);
                        let response = response.with_auth_bytes(reply.into()).with_session_lifetime_ms(lifetime);
                        return respond(io, header, response).await;
                    }
                    AuthenticationError::Impersonation
                }
                Err(refusal) => refusal,
            };
            sleep(io.limits.config.failed_login_delay).await;
            if !is_bare {
                let response = response.with_error_code(ResponseError::SaslAuthenticationFailed.code());
                let message = text(format!("Authentication failed: {refusal}"));
                _ = respond(io, header, response.with_error_message(Some(message))).await;
            }
            let user = refusal.user().map(|user| format!(" for {user:?}")).unwrap_or_default();
            return Err(CloseReason::Login(format!("{refusal}{user}, with {mechanism}")));
        }
    }
}

async fn next_frame(io: &mut Transport<'_>) -> Result<BytesMut, CloseReason> {
    loop {
        if let Some(frame) = io.next_frame()? {
            return Ok(frame);
        }
        io.account_before_wait(Instant::now());
        io.fill().await?;
    }
}

async fn next_request(io: &mut Transport<'_>) -> Result<(RequestHeader, Bytes), CloseReason> {
    let mut frame = next_frame(io).await?;
    Ok((api::parse_header(&mut frame)?, frame.freeze()))
}

async fn next_message(io: &mut Transport<'_>, is_bare: bool) -> Result<(Option<RequestHeader>, Bytes), CloseReason> {
    if is_bare {
        return Ok((None, next_frame(io).await?.freeze()));
    }
    let (header, body) = next_request(io).await?;
    if header.api_key != AUTHENTICATE {
        return Err(CloseReason::NoLogin);
    }
    let message = decode_request::<SaslAuthenticateRequest>(body, header.version)?.auth_bytes;
    Ok((Some(header), message))
}

async fn respond(
    io: &mut Transport<'_>,
    header: Option<RequestHeader>,
    response: SaslAuthenticateResponse,
) -> Result<(), CloseReason> {
    let out = &mut io.output.buffer;
    match header {
        Some(header) => encode_response(out, header.correlation_id, header.version, &response)?,
        None => {
            out.put_u32(response.auth_bytes.len() as u32);
            out.put(response.auth_bytes);
        }
    }
    io.flush().await
}
