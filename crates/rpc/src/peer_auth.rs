//! Authentication between nodes on a secured listener. It runs after TLS and before gRPC.
//!
//! The client sends [`GREETING`] and one byte: the code of a SCRAM hash, or 0 if it has no password. SCRAM's messages
//! follow, each after a status byte and a 16-bit length. The server's last message, which is empty without SCRAM,
//! accepts the client. A plaintext listener skips all of this.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use highwater_env::directory::DataDirectory;
use highwater_metadata::access::{Operation, Resource};
use highwater_metadata::settings::{Settings, keys};
use highwater_metadata::{Authorizer, MetadataImage};
use highwater_security::sasl::{AuthenticationError, ClientError, Hash, Login, Mechanism, Server, Step};
use highwater_security::{ANONYMOUS, Credentials, ListenerSecurity, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;
use tracing::warn;

/// HTTP/2's preface and [`GREETING`] both start with this byte. A Kafka request cannot, because its size would be over
/// a gigabyte.
pub const FIRST_BYTE: u8 = b'P';
/// The last character is the version.
const GREETING: &[u8; 6] = b"PEER/1";
const NO_PASSWORD: u8 = 0;
const CONTINUE: u8 = 0;
const REFUSED: u8 = 1;
const MAX_MESSAGE_BYTES: usize = 4096;

#[derive(Debug, thiserror::Error)]
pub enum LoginError {
    #[error("it refuses this node: {0:?}")]
    Refused(String),
    #[error("it does not use the same security protocol on this listener")]
    OtherProtocol,
    #[error("{}{}", .0, wrong_user(.0))]
    Sasl(#[from] AuthenticationError),
    #[error(transparent)]
    Scram(#[from] ClientError),
    #[error("{0:?} may not act as a node; add it to super.users, or allow it ClusterAction on the cluster")]
    NotAllowed(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Authenticates peers, and decides which may act as a node: replicate, register or vote.
pub struct PeerAuthenticator {
    authorizer: Authorizer,
    is_open_by_default: bool,
    failure_delay: Duration,
    directory: Arc<DataDirectory>,
}

/// Runs the client side of the login.
pub(crate) async fn log_in(stream: &mut Stream, credentials: &Credentials) -> Result<(), LoginError> {
    let Some(login) = &credentials.login else {
        if credentials.tls.is_some() {
            greet(stream, NO_PASSWORD).await?;
            receive(stream).await?;
        }
        return Ok(());
    };
    let hash = if let Mechanism::Scram(hash) = login.mechanism { hash } else { Hash::Sha256 };
    let login = Login { mechanism: Mechanism::Scram(hash), ..login.clone() };
    greet(stream, hash.code() as u8).await?;
    let (mut client, mut message) = login.start();
    loop {
        send(stream, CONTINUE, &message).await?;
        let Some(next) = client.step(&receive(stream).await?)? else { return Ok(()) };
        message = next;
    }
}

impl PeerAuthenticator {
    pub fn new(settings: &Settings, directory: Arc<DataDirectory>) -> Self {
        let is_open_by_default = settings.get(keys::ALLOW_EVERYONE_IF_NO_ACL_FOUND);
        let failure_delay = settings.get(keys::CONNECTION_FAILED_AUTHENTICATION_DELAY_MS);
        Self { authorizer: Authorizer::new(settings), is_open_by_default, failure_delay, directory }
    }

    /// Runs the server side of the login, and returns whether the peer may act as a node. A refusal is logged.
    pub async fn admits(&self, caller: IncomingPeer<'_>, guard: &ListenerSecurity, image: &MetadataImage) -> bool {
        let IncomingPeer { stream, user, address } = caller;
        let outcome = async {
            let (user, final_message) = identify(stream, user, guard, image, &self.directory).await?;
            self.check(&user, address, guard, image)?;
            if !guard.is_plaintext() {
                send(stream, CONTINUE, &final_message).await?;
            }
            Ok(())
        };
        match outcome.await {
            Ok(()) => return true,
            Err(LoginError::Io(_)) => {}
            Err(error) => {
                if let Some(left_out) = self.directory.host().log_limits.allow("refused node") {
                    warn!("refusing {address} as a node: {error}{left_out}");
                }
                sleep(self.failure_delay).await;
                _ = send(stream, REFUSED, error.to_string().as_bytes()).await;
            }
        }
        false
    }

    fn check(
        &self,
        user: &str,
        address: SocketAddr,
        guard: &ListenerSecurity,
        image: &MetadataImage,
    ) -> Result<(), LoginError> {
        let principal = format!("User:{user}");
        // A peer with this node's own credential is always allowed.
        let is_own = user != ANONYMOUS && guard.own_user().as_deref() == Some(user);
        // ACLs are stored by the quorum, so there are none before it has formed.
        let is_forming = image.cluster_id.is_none() && self.is_open_by_default && !guard.authenticates();
        let operation = Operation::ClusterAction;
        let resource = Resource::Cluster;
        if is_own || is_forming || self.authorizer.allows(image, &principal, address.ip(), operation, resource) {
            Ok(())
        } else {
            Err(LoginError::NotAllowed(principal))
        }
    }
}

/// An incoming connection that has completed its TLS handshake, if the listener has TLS.
pub struct IncomingPeer<'a> {
    pub stream: &'a mut Stream,
    pub user: String,
    pub address: SocketAddr,
}

/// Authenticates the peer. Returns its user name, and the message that completes the login.
async fn identify(
    stream: &mut Stream,
    user: String,
    guard: &ListenerSecurity,
    image: &MetadataImage,
    directory: &DataDirectory,
) -> Result<(String, Vec<u8>), LoginError> {
    if guard.is_plaintext() {
        return Ok((user, Vec::new()));
    }
    let mut greeting = [0; GREETING.len() + 1];
    stream.read_exact(&mut greeting).await?;
    let [greeting @ .., code] = greeting;
    let (logins, hash) = match (&guard.sasl, Hash::from_code(code as i8)) {
        (None, _) if greeting == *GREETING && code == NO_PASSWORD => return Ok((user, Vec::new())),
        (Some(logins), Some(hash)) if greeting == *GREETING => (logins, hash),
        _ => return Err(LoginError::OtherProtocol),
    };
    let mut server = Server::new(Mechanism::Scram(hash));
    loop {
        let message = receive(stream).await?;
        let step = server.step(&logins.of_nodes(&image.users, directory.quorum_id()), &message)?;
        match step {
            Step::LoggedIn { user, reply } => return Ok((user, reply)),
            Step::Challenge(next, challenge) => {
                send(stream, CONTINUE, &challenge).await?;
                server = next;
            }
        }
    }
}

async fn greet(stream: &mut Stream, code: u8) -> io::Result<()> {
    stream.write_all(&[&GREETING[..], &[code]].concat()).await?;
    stream.flush().await
}

async fn send(stream: &mut Stream, status: u8, message: &[u8]) -> io::Result<()> {
    let message = &message[..message.len().min(MAX_MESSAGE_BYTES)];
    stream.write_all(&[&[status][..], &(message.len() as u16).to_be_bytes(), message].concat()).await?;
    stream.flush().await
}

async fn receive(stream: &mut Stream) -> Result<Vec<u8>, LoginError> {
    let mut header = [0; 3];
    stream.read_exact(&mut header).await?;
    let [status, length @ ..] = header;
    let length = usize::from(u16::from_be_bytes(length));
    if status > REFUSED || length > MAX_MESSAGE_BYTES {
        return Err(LoginError::OtherProtocol);
    }
    let mut message = vec![0; length];
    stream.read_exact(&mut message).await?;
    if status == CONTINUE { Ok(message) } else { Err(LoginError::Refused(String::from_utf8_lossy(&message).into())) }
}

fn wrong_user(refusal: &AuthenticationError) -> String {
    refusal.user().map(|user| format!(" for {user:?}")).unwrap_or_default()
}
