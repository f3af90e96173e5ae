//! Authenticates and authorizes HTTP requests. The page shows the whole cluster, so it requires Describe on all of it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use highwater_env::Env;
use highwater_metadata::Authorizer;
use highwater_metadata::MetadataImage;
use highwater_metadata::settings::{Settings, keys};
use highwater_security::sasl::Hash;
use highwater_security::{ListenerSecurity, StoredUsers};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until};
use tracing::warn;

use super::hosts::AllowedHosts;
use crate::config::Security;

const CHALLENGE: &str = "Basic realm=\"Highwater\", charset=\"UTF-8\"";

pub(crate) struct HttpAuth {
    guarded: bool,
    /// This is `None` with TLS, because no browser accepts this node's certificate for another site's name.
    hosts: Option<AllowedHosts>,
    /// A controller without an authorizer cannot tell what the brokers' authorizers would allow.
    can_authorize: bool,
    guards: Vec<Arc<ListenerSecurity>>,
    authorizer: Authorizer,
    failure_delay: Duration,
    /// Checking a password against a SCRAM user takes milliseconds, so guesses get one core at most.
    hashing: Arc<Semaphore>,
}

pub(super) enum Denied {
    UnknownHost,
    NoLogin,
    WrongLogin,
    NotAllowed,
    Starting,
}

impl HttpAuth {
    pub fn new(settings: &Settings, security: &Security, is_broker: bool) -> Self {
        let authorizer = Authorizer::new(settings);
        Self {
            guarded: security.guarded,
            hosts: security.https.is_none().then(|| AllowedHosts::new(settings)),
            guards: security.guards.values().cloned().collect(),
            can_authorize: is_broker || authorizer.is_enabled(),
            authorizer,
            failure_delay: settings.get(keys::CONNECTION_FAILED_AUTHENTICATION_DELAY_MS),
            hashing: Arc::new(Semaphore::new(1)),
        }
    }

    pub(super) async fn check(
        &self,
        env: &Env,
        image: Arc<MetadataImage>,
        headers: &HeaderMap,
        from: SocketAddr,
    ) -> Result<(), Denied> {
        // This node may be a controller, whose own configuration says nothing of the brokers' listeners.
        if !self.guarded && !image.brokers.values().any(|broker| broker.profile.guarded) {
            let is_known = self.hosts.as_ref().is_none_or(|hosts| hosts.admit(headers, &image));
            return if is_known { Ok(()) } else { Err(Denied::UnknownHost) };
        }
        // A browser keeps a login for one site, so from here on any host name will do.
        let (user, password) = basic(headers).ok_or(Denied::NoLogin)?;
        if image.cluster_id.is_none() {
            return Err(Denied::Starting);
        }
        // The delay counts from before the check, which also hides whether the user exists.
        let answer_at = Instant::now() + self.failure_delay;
        if !self.knows(env, &image, &user, password).await {
            if let Some(left_out) = env.log_limits.allow("failed HTTP login") {
                let user: String = user.chars().take(100).collect();
                warn!("an HTTP login from {from} has failed for {user:?}{left_out}");
            }
            sleep_until(answer_at).await;
            return Err(Denied::WrongLogin);
        }
        let may =
            self.can_authorize && self.authorizer.may_describe_everything(&image, &format!("User:{user}"), from.ip());
        if may { Ok(()) } else { Err(Denied::NotAllowed) }
    }

    async fn knows(&self, env: &Env, image: &MetadataImage, user: &str, password: Vec<u8>) -> bool {
        let mut configured = self.guards.iter().filter_map(|guard| guard.sasl.as_ref()?.password(user));
        if !password.is_empty() && configured.any(|known| known.matches(&password)) {
            return true;
        }
        let stored = Hash::ALL.map(|hash| Some((hash, image.credential(user, hash)?.clone())));
        let lacking = Hash::ALL.map(|hash| {
            let decoy = image.users.salt_shapes().derive(None, user, hash);
            image.credential(user, hash).is_none().then_some((hash, decoy))
        });
        let turn = self.hashing.clone().acquire_owned().await;
        let check = env.blocking(move || {
            let _turn = turn;
            if stored.iter().flatten().any(|(hash, credential)| credential.accepts_password(*hash, &password)) {
                return true;
            }
            // Every failure costs the same, or the time that a queue of guesses takes would show who exists.
            for (hash, decoy) in lacking.iter().flatten() {
                std::hint::black_box(hash.salt_password(&password, &decoy.salt, decoy.iterations));
            }
            false
        });
        check.await
    }
}

impl IntoResponse for Denied {
    fn into_response(self) -> Response {
        let challenge =
            |text| (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, CHALLENGE)], text).into_response();
        match self {
            Self::UnknownHost => {
                let text =
                    "this node does not know that host name; use its address, or add the name to http.allowed.hosts\n";
                (StatusCode::FORBIDDEN, text).into_response()
            }
            Self::NoLogin => challenge("log in as a PLAIN or SCRAM user of this cluster\n"),
            Self::WrongLogin => challenge("the user name or the password is wrong\n"),
            Self::NotAllowed => {
                let text = "this needs Describe on the cluster, and on every topic and group\n";
                (StatusCode::FORBIDDEN, text).into_response()
            }
            Self::Starting => {
                (StatusCode::SERVICE_UNAVAILABLE, "the users and rules are not loaded yet\n").into_response()
            }
        }
    }
}

fn basic(headers: &HeaderMap) -> Option<(String, Vec<u8>)> {
    let (scheme, encoded) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let pair = STANDARD.decode(encoded.trim()).ok().filter(|_| scheme.eq_ignore_ascii_case("Basic"))?;
    let colon = pair.iter().position(|byte| *byte == b':')?;
    Some((str::from_utf8(&pair[..colon]).ok()?.to_owned(), pair[colon + 1..].to_vec()))
}
