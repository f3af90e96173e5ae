//! The client side of SASL.

use subtle::ConstantTimeEq;

use super::message::{attributes, decode, encode, escape, nonce};
use super::{Credential, Hash, Mechanism};
use crate::Secret;

/// The GS2 header: no channel binding, and no authorization id.
const HEADER: &str = "n,,";
/// This is far more than any Kafka allows, but too few for a server to tie up its client.
const MAX_ITERATIONS: u32 = 100_000;

#[derive(Clone, Debug)]
pub struct Login {
    pub mechanism: Mechanism,
    pub user: String,
    pub password: Secret,
}

/// The state of one SASL exchange.
pub struct Client<'a> {
    login: &'a Login,
    state: State,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ClientError {
    #[error("the server's answer is not valid SCRAM")]
    Malformed,
    #[error("the server asks for {0} iterations, which is too few to be safe or too many to be meant")]
    Iterations(u32),
    #[error("the server has not proved that it knows the password")]
    Impostor,
}

/// What the client sent last.
enum State {
    Password,
    Name { hash: Hash, nonce: String },
    Proof { server_signature: Vec<u8> },
}

impl Login {
    /// Starts an exchange, and returns its first message too.
    pub fn start(&self) -> (Client<'_>, Vec<u8>) {
        self.start_with(nonce())
    }

    pub(super) fn start_with(&self, nonce: String) -> (Client<'_>, Vec<u8>) {
        let (first, state) = match self.mechanism {
            Mechanism::Plain => (format!("\0{}\0{}", self.user, self.password.expose()), State::Password),
            Mechanism::Scram(hash) => {
                (format!("{HEADER}{}", self.client_first_bare(&nonce)), State::Name { hash, nonce })
            }
        };
        (Client { login: self, state }, first.into_bytes())
    }

    fn client_first_bare(&self, nonce: &str) -> String {
        format!("n={},r={nonce}", escape(&self.user))
    }
}

impl Client<'_> {
    /// Takes the server's answer. Returns the next message, or `None` when the login is complete.
    pub fn step(&mut self, answer: &[u8]) -> Result<Option<Vec<u8>>, ClientError> {
        let answer = str::from_utf8(answer).map_err(|_| ClientError::Malformed)?;
        match &self.state {
            State::Password => Ok(None),
            State::Name { hash, nonce } => {
                let (proof, server_signature) = self.prove(*hash, nonce, answer)?;
                self.state = State::Proof { server_signature };
                Ok(Some(proof.into_bytes()))
            }
            State::Proof { server_signature } => {
                let signature = attributes(answer, ["v"]).and_then(|[signature]| decode(signature));
                let is_genuine = signature.is_some_and(|signature| signature.ct_eq(server_signature).into());
                if is_genuine { Ok(None) } else { Err(ClientError::Impostor) }
            }
        }
    }

    fn prove(&self, hash: Hash, own_nonce: &str, challenge: &str) -> Result<(String, Vec<u8>), ClientError> {
        let [nonce, salt, iterations] = attributes(challenge, ["r", "s", "i"]).ok_or(ClientError::Malformed)?;
        let (Some(salt), Ok(iterations), true) = (decode(salt), iterations.parse(), nonce.starts_with(own_nonce))
        else {
            return Err(ClientError::Malformed);
        };
        if !(*Credential::ITERATIONS.start()..=MAX_ITERATIONS).contains(&iterations) {
            return Err(ClientError::Iterations(iterations));
        }
        let salted = hash.salt_password(self.login.password.expose().as_bytes(), &salt, iterations);
        let credential = Credential::from_salted_password(hash, &salted, salt, iterations);
        let reply = format!("c={},r={nonce}", encode(HEADER));
        let transcript = format!("{},{challenge},{reply}", self.login.client_first_bare(own_nonce));
        let proof = credential.mask(hash, &hash.client_key(&salted), &transcript);
        Ok((format!("{reply},p={}", encode(proof)), hash.sign(&credential.server_key, transcript.as_bytes())))
    }
}
