//! Sets up the gRPC connections between nodes, on both the client and the server side.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use highwater_metadata::{Address, LogRateLimiter};
use highwater_security::{Credentials, ListenerSecurity, Stream};
use hyper_util::rt::TokioIo;
use rustix::io::Errno;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::{sleep, timeout};
pub use tonic::transport::Channel;
use tonic::transport::{Endpoint, Server};

use crate::peer_auth::{LoginError, log_in};

/// The `max_decoding_message_size` of every client and service. The largest messages are whole metadata images.
pub const MAX_MESSAGE_BYTES: usize = 256 << 20;

const STREAM_WINDOW_BYTES: u32 = 16 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 32 << 20;
const FRAME_BYTES: u32 = 1 << 20;
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(5);
/// This is long enough for one lost SYN to be retransmitted.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);
/// This covers the TLS handshake and the login together. A starting broker delays a login by up to two seconds.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(3);
/// The delay between connection attempts to the different addresses of one host name.
const ADDRESS_STAGGER: Duration = Duration::from_millis(25);
/// TCP keepalive only frees the sockets of vanished peers. Each protocol has its own, much shorter timeouts.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(60));

static REFUSALS: LogRateLimiter = LogRateLimiter::new();
static HANDSHAKES: LogRateLimiter = LogRateLimiter::new();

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
pub async fn connect(address: &Address, credentials: &Credentials) -> Result<Channel, DialError> {
    let mut first = Some(connect_and_authenticate(address, credentials).await?);
    let target = address.clone();
    let credentials = credentials.clone();
    let connector = tower::service_fn(move |_| {
        let first = first.take();
        let target = target.clone();
        let credentials = credentials.clone();
        async move {
            match first {
                Some(socket) => Ok(TokioIo::new(socket)),
                None => connect_and_authenticate(&target, &credentials).await.map(TokioIo::new),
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
        .map_err(|error| DialError::Unreachable { address: address.clone(), source: io::Error::other(error) })
}

/// Returns a server for sockets that have passed [`accept`] and a
/// [`PeerAuthenticator`](crate::peer_auth::PeerAuthenticator). Its requests must go through
/// [`whole_messages`](crate::whole_messages::whole_messages).
pub fn server() -> Server {
    Server::builder()
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
}

/// Configures an accepted socket, and runs the TLS handshake if the listener has TLS. Returns the stream and the user
/// name from the handshake.
pub async fn accept(socket: TcpStream, address: SocketAddr, guard: &ListenerSecurity) -> Option<(Stream, String)> {
    tune(&socket).ok()?;
    let outcome = guard.accept(socket).await;
    // A health check that only opens the port is not logged.
    if let Err(error) = &outcome
        && matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::Other)
        && let Some(left_out) = HANDSHAKES.allow()
    {
        tracing::warn!("the TLS handshake with {address} has failed: {error}{left_out}");
    }
    outcome.ok()
}

fn tune(socket: &TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    SockRef::from(socket).set_tcp_keepalive(&KEEPALIVE)
}

async fn connect_and_authenticate(address: &Address, credentials: &Credentials) -> Result<Stream, DialError> {
    let socket = dial(address).await?;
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
            if let Some(left_out) = REFUSALS.allow() {
                tracing::warn!("{error}{left_out}");
            }
            Err(error)
        }
    }
}

async fn dial(address: &Address) -> Result<TcpStream, DialError> {
    let unreachable = |source| DialError::Unreachable { address: address.clone(), source };
    let resolved = within(RESOLVE_TIMEOUT, lookup_host((address.host.as_str(), address.port))).await;
    let mut waiting = resolved.map_err(unreachable)?.collect::<Vec<_>>().into_iter();
    let mut attempts = FuturesUnordered::new();
    let mut refused = false;
    let mut failure = io::Error::other("the name has no address");
    loop {
        attempts.extend(waiting.next().map(attempt));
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

async fn attempt(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = within(CONNECT_TIMEOUT, TcpStream::connect(address)).await?;
    // Repeated connects to a free local port eventually give a socket that is connected to itself, which occupies the
    // port.
    if socket.local_addr()? == address {
        SockRef::from(&socket).set_linger(Some(Duration::ZERO))?;
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    tune(&socket)?;
    Ok(socket)
}

async fn within<T>(limit: Duration, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(limit, work).await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
}
