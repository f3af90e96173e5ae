//! Sets up the gRPC connections between nodes, on both the client and the server side.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use highwater_env::Host;
use highwater_env::net::{Net, Socket};
use highwater_metadata::Address;
use highwater_security::{Credentials, ListenerSecurity, Stream};
use hyper_util::rt::TokioIo;
use rustix::io::Errno;
use tokio::time::{sleep, timeout};
pub use tonic::transport::Channel;
use tonic::transport::Endpoint;

use crate::peer_auth::{LoginError, log_in};

/// The `max_decoding_message_size` of every client and service. The largest messages are whole metadata images.
pub const MAX_MESSAGE_BYTES: usize = 256 << 20;

pub(crate) const STREAM_WINDOW_BYTES: u32 = 16 << 20;
pub(crate) const CONNECTION_WINDOW_BYTES: u32 = 32 << 20;
pub(crate) const FRAME_BYTES: u32 = 1 << 20;
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(5);
/// This is long enough for one lost SYN to be retransmitted.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);
/// This covers the TLS handshake and the login together. A starting broker delays a login by up to two seconds.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(3);
/// The delay between connection attempts to the different addresses of one host name.
const ADDRESS_STAGGER: Duration = Duration::from_millis(25);

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    /// The host is up, but nothing listens on the port.
    #[error("{0} refuses connections")]
    Refused(Address),
    /// The name does not resolve, or the host does not answer. The process may still be running.
    #[error("cannot reach {address}: {source}")]
    Unreachable { address: Address, source: io::Error },
    #[error("cannot log in at {address}: {source}")]
    Login { address: Address, source: LoginError },
}

/// Opens a connection, whose tasks run on the current runtime. If it breaks, the channel's next call reconnects. Every
/// attempt resolves the host name again.
///
/// The future is boxed so that HTTP/2's client is compiled in this crate, and not again in each that awaits it.
pub fn connect(
    host: &Arc<Host>,
    address: &Address,
    credentials: &Credentials,
) -> BoxFuture<'static, Result<Channel, DialError>> {
    Box::pin(open_channel(Arc::new(Target {
        host: host.clone(),
        address: address.clone(),
        credentials: credentials.clone(),
    })))
}

/// What a channel needs in order to connect again.
struct Target {
    host: Arc<Host>,
    address: Address,
    credentials: Credentials,
}

async fn open_channel(target: Arc<Target>) -> Result<Channel, DialError> {
    let mut first = Some(connect_and_authenticate(&target).await?);
    let address = target.address.clone();
    let connector = tower::service_fn(move |_| {
        let first = first.take();
        let target = target.clone();
        async move {
            match first {
                Some(socket) => Ok(TokioIo::new(socket)),
                None => connect_and_authenticate(&target).await.map(TokioIo::new),
            }
        }
    });
    // The connector ignores the URI, and not every host name would be valid in one.
    Endpoint::from_static("http://highwater")
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .connect_with_connector(connector)
        .await
        .map_err(|error| DialError::Unreachable { address, source: io::Error::other(error) })
}

/// Runs the TLS handshake on an accepted socket, if the listener has TLS. Returns the stream and the user name from the
/// handshake.
pub async fn accept(
    host: &Host,
    socket: Box<dyn Socket>,
    address: SocketAddr,
    guard: &ListenerSecurity,
) -> Option<(Stream, String)> {
    let outcome = guard.accept(socket).await;
    // A health check that only opens the port is not logged.
    if let Err(error) = &outcome
        && matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::Other)
        && let Some(left_out) = host.log_limits.allow("failed handshake")
    {
        tracing::warn!("the TLS handshake with {address} has failed: {error}{left_out}");
    }
    outcome.ok()
}

async fn connect_and_authenticate(Target { host, address, credentials }: &Target) -> Result<Stream, DialError> {
    let socket = dial(&*host.net, address).await?;
    let login = Box::pin(async {
        let mut stream = credentials.encrypt(&address.host, socket).await?;
        log_in(&mut stream, credentials).await.map(|()| stream)
    });
    let outcome = timeout(LOGIN_TIMEOUT, login).await;
    match outcome.unwrap_or_else(|_| Err(io::Error::from(io::ErrorKind::TimedOut).into())) {
        Ok(stream) => Ok(stream),
        Err(LoginError::Io(source)) if source.kind() != io::ErrorKind::InvalidData => {
            Err(DialError::Unreachable { address: address.clone(), source })
        }
        Err(source) => {
            // Callers do not log unreachable peers, but a failed login needs an operator's attention.
            let error = DialError::Login { address: address.clone(), source };
            if let Some(left_out) = host.log_limits.allow("failed login at a node") {
                tracing::warn!("{error}{left_out}");
            }
            Err(error)
        }
    }
}

/// Opens a plain connection to whichever address of the host answers first.
pub async fn dial(net: &dyn Net, address: &Address) -> Result<Box<dyn Socket>, DialError> {
    let unreachable = |source| DialError::Unreachable { address: address.clone(), source };
    let resolved = within(RESOLVE_TIMEOUT, net.resolve(address)).await;
    let mut waiting = resolved.map_err(unreachable)?.into_iter();
    let mut attempts = FuturesUnordered::new();
    let mut refused = false;
    let mut failure = io::Error::other("the name has no address");
    loop {
        attempts.extend(waiting.next().map(|address| within(CONNECT_TIMEOUT, net.connect(address))));
        tokio::select! {
            outcome = attempts.next() => match outcome {
                Some(Ok(socket)) => return Ok(socket),
                Some(Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused => refused = true,
                Some(Err(error)) => failure = error,
                None if refused && !is_inconclusive(&failure) => {
                    return Err(DialError::Refused(address.clone()));
                }
                None => return Err(unreachable(failure)),
            },
            () = sleep(ADDRESS_STAGGER), if waiting.len() > 0 => {}
        }
    }
}

/// Returns whether a process may be listening at the address despite this connection error.
fn is_inconclusive(error: &io::Error) -> bool {
    let is_shortage =
        matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM));
    is_shortage || error.kind() == io::ErrorKind::TimedOut
}

async fn within<T>(limit: Duration, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(limit, work).await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
}
