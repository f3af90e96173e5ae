//! The server side of SASL.

use std::sync::LazyLock;

use super::message::{attributes, decode, encode, nonce, unescape};
use super::{Credential, Hash, Mechanism, SaltShapes, Salting};
use crate::Secret;

/// The users that a listener knows.
pub trait Users {
    /// Returns the user's password, for PLAIN.
    fn password(&self, user: &str) -> Option<&Secret>;
    /// Returns the user's credential, for SCRAM.
    fn credential(&self, user: &str, hash: Hash) -> Option<Credential>;
    /// Returns what SCRAM shows for a name that has no stored credential.
    fn derived_salting(&self, user: &str, hash: Hash) -> Salting {
        SaltShapes::default().derive(None, user, hash)
    }
}

/// The state of one SASL exchange.
pub struct Server {
    mechanism: Mechanism,
    challenge: Option<Challenge>,
}

pub enum Step {
    /// Send this challenge, and call the server again with the response.
    Challenge(Server, Vec<u8>),
    LoggedIn {
        user: String,
        reply: Vec<u8>,
    },
}

/// An authentication failure. The client sees it, so it does not say whether the user exists.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AuthenticationError {
    #[error("the message is not valid {0}")]
    Malformed(Mechanism),
    #[error("the user name or the password is wrong")]
    Wrong { user: String },
    #[error("a user cannot act for another")]
    Impersonation,
}

struct Challenge {
    user: String,
    credential: Credential,
    header: String,
    nonce: String,
    /// The two messages so far.
    transcript: String,
}

/// Stands in for the password of a user who does not exist, so that the login goes the same way and fails at the end.
static DECOY: LazyLock<Secret> = LazyLock::new(Secret::random);

impl AuthenticationError {
    /// Returns the start of the name that the caller gave, for the log.
    pub fn user(&self) -> Option<String> {
        if let Self::Wrong { user } = self { Some(user.chars().take(100).collect()) } else { None }
    }
}

impl Server {
    pub fn new(mechanism: Mechanism) -> Self {
        Self { mechanism, challenge: None }
    }

    /// Takes the caller's next message.
    pub fn step(self, users: &impl Users, message: &[u8]) -> Result<Step, AuthenticationError> {
        let malformed = AuthenticationError::Malformed(self.mechanism);
        let step = str::from_utf8(message).ok().and_then(|message| match (self.mechanism, self.challenge) {
            (Mechanism::Plain, _) => check_password(users, message),
            (Mechanism::Scram(hash), None) => challenge(users, hash, message),
            (Mechanism::Scram(hash), Some(challenge)) => check_proof(challenge, hash, message),
        });
        step.unwrap_or(Err(malformed))
    }
}

// Each of these gives `None` for a malformed message.

fn check_password(users: &impl Users, message: &str) -> Option<Result<Step, AuthenticationError>> {
    let [acting_for, user, password] = message.splitn(4, '\0').collect::<Vec<_>>().try_into().ok()?;
    let is_right = users.password(user).unwrap_or(&DECOY).matches(password.as_bytes());
    Some(match user.to_owned() {
        user if !is_right || user.is_empty() || password.is_empty() => Err(AuthenticationError::Wrong { user }),
        user if !acting_for.is_empty() && acting_for != user => Err(AuthenticationError::Impersonation),
        user => Ok(Step::LoggedIn { user, reply: Vec::new() }),
    })
}

fn challenge(users: &impl Users, hash: Hash, message: &str) -> Option<Result<Step, AuthenticationError>> {
    let (acting_for, client_first_bare) = message.strip_prefix(['n', 'y'])?.strip_prefix(',')?.split_once(',')?;
    let [name, client_nonce] = attributes(client_first_bare, ["n", "r"])?;
    if !acting_for.is_empty() && acting_for.strip_prefix("a=")? != name {
        return Some(Err(AuthenticationError::Impersonation));
    }
    let user = unescape(name)?;
    // The decoy is made for every name, so that the answer takes as long for one that exists.
    let decoy = decoy(hash, users.derived_salting(&user, hash));
    let credential = users.credential(&user, hash).unwrap_or(decoy);
    let nonce = format!("{client_nonce}{}", nonce());
    let reply = format!("r={nonce},s={},i={}", encode(&credential.salt), credential.iterations);
    let header = encode(&message[..message.len() - client_first_bare.len()]);
    let challenge = Challenge { user, credential, header, nonce, transcript: format!("{client_first_bare},{reply}") };
    let server = Server { mechanism: Mechanism::Scram(hash), challenge: Some(challenge) };
    Some(Ok(Step::Challenge(server, reply.into_bytes())))
}

fn check_proof(challenge: Challenge, hash: Hash, message: &str) -> Option<Result<Step, AuthenticationError>> {
    let Challenge { user, credential, header, nonce, transcript } = challenge;
    let (reply, proof) = message.rsplit_once(",p=")?;
    // librdkafka before 2.6.1 puts its own nonce in front once more.
    attributes(reply, ["c", "r"]).filter(|[bound, echoed]| *bound == header && echoed.ends_with(&nonce))?;
    let proof = decode(proof).filter(|proof| proof.len() == hash.output_len())?;
    let transcript = format!("{transcript},{reply}");
    if !credential.accepts_key(hash, &credential.mask(hash, &proof, &transcript)) {
        return Some(Err(AuthenticationError::Wrong { user }));
    }
    let reply = format!("v={}", encode(hash.sign(&credential.server_key, transcript.as_bytes())));
    Some(Ok(Step::LoggedIn { user, reply: reply.into_bytes() }))
}

fn decoy(hash: Hash, Salting { salt, iterations }: Salting) -> Credential {
    Credential::from_salted_password(hash, DECOY.expose().as_bytes(), salt, iterations)
}
