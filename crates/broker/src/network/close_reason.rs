//! Why a client's connection ends. Kafka's protocol has no way to tell the client, so the log does.

use std::io;
use std::net::SocketAddr;

use highwater_env::Host;
use highwater_wire::WireError;
use tracing::{debug, warn};

use crate::error::PartitionError;

#[derive(Debug, thiserror::Error)]
pub enum CloseReason {
    #[error("the client has closed it")]
    ByClient,
    #[error("it has made no progress for connections.max.idle.ms")]
    Idle,
    /// Such a producer reads no response, so this is the only way to make it look up the leader again.
    #[error("a write with acks=0 has failed: {0}")]
    UnacknowledgedWrite(PartitionError),
    #[error("it looks for a coordinator, and this broker is cut off from the cluster")]
    StaleCoordinator,
    #[error("its producer or consumer has used a newer connection since")]
    Abandoned,
    #[error(transparent)]
    Io(#[from] io::Error),

    #[error("there are {count} connections, which is all that {limit} allows")]
    TooMany { count: usize, limit: &'static str },
    #[error("a request declares {declared} bytes, and {setting} is {limit}")]
    FrameSize { declared: i32, setting: &'static str, limit: usize },
    #[error("it begins a TLS handshake, and this listener has no TLS")]
    UnexpectedTls,
    #[error("a request has not arrived within socket.request.max.ms")]
    SlowRequest,
    #[error("it is stalled, and its memory is needed: queued.max.request.bytes is used up")]
    Memory,
    #[error(transparent)]
    Wire(#[from] WireError),

    #[error("it has not logged in within connections.max.login.ms")]
    SlowLogin,
    #[error("it sends a request without logging in; the client needs SASL")]
    NoLogin,
    #[error("its login has failed: {0}")]
    Login(String),
    #[error("it has not logged in again within connections.max.reauth.ms")]
    LoginExpired,
    #[error("its user has been removed")]
    UserRemoved,
}

impl CloseReason {
    pub fn log(&self, host: &Host, peer: SocketAddr, listener: &str) {
        // There are two rate limits, so that a flood of one kind of message hides none of the other.
        let left_out = match self {
            Self::ByClient | Self::Idle | Self::UnacknowledgedWrite(_) | Self::StaleCoordinator | Self::Io(_) => None,
            Self::NoLogin | Self::Login(_) | Self::LoginExpired | Self::UserRemoved => {
                host.log_limits.allow("client login")
            }
            _ => host.log_limits.allow("client limit"),
        };
        match left_out {
            Some(left_out) => warn!("closing the connection from {peer} to {listener}: {self}{left_out}"),
            None => debug!("closing the connection from {peer} to {listener}: {self}"),
        }
    }
}
