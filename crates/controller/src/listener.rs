//! The controller's listener. Each connection records how it ended, because a close by the peer suggests that the
//! peer's process is gone.

use std::convert::Infallible;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use highwater_metadata::LogRateLimiter;
use highwater_metadata::settings::keys;
use highwater_rpc::channel;
use highwater_rpc::descriptors::DescriptorShares;
use highwater_rpc::handshake_limiter::HandshakeLimiter;
use highwater_rpc::node_connections::{Activity, ConnectionSlot, NodeConnections};
use highwater_rpc::peer_auth::{IncomingPeer, PeerAuthenticator};
use highwater_rpc::whole_messages::whole_messages;
use highwater_security::{ListenerSecurity, Stream};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Handle};
use tokio::sync::mpsc;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};
use tonic::body::Body;
use tonic::codegen::http::Request;
use tonic::transport::Server;
use tonic::transport::server::Connected;
use tower::layer::util::{Identity, Stack};
use tower::util::MapRequestLayer;

/// The state of a connection that its request handlers can see.
#[derive(Clone, Default)]
pub(crate) struct Connection {
    /// This is cancelled when the peer closes the connection, but not when this side abandons it.
    pub closed: CancellationToken,
    given_up: Arc<AtomicBool>,
    activity: Option<Arc<Activity>>,
}

pub(crate) struct Socket {
    stream: Stream,
    connection: Connection,
    place: ConnectionSlot,
    stopping: Pin<Box<WaitForCancellationFutureOwned>>,
}

/// After a failed accept, such as for lack of file descriptors, an immediate retry would fail too.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// This allows several for each broker of a large cluster, because they all connect at once when a voter starts.
const MAX_UNAUTHENTICATED: usize = 512;
/// A broker uses one connection for its heartbeats, its metadata stream and all its requests.
const MAX_STREAMS: u32 = 1024;

static REFUSALS: LogRateLimiter = LogRateLimiter::new();

type RequestFilter = MapRequestLayer<fn(Request<Body>) -> Request<Body>>;

/// Returns the gRPC server for the sockets that [`accept`] passes on.
pub(crate) fn server() -> Server<Stack<RequestFilter, Identity>> {
    channel::server().max_concurrent_streams(MAX_STREAMS).layer(RequestFilter::new(|request| {
        let activity = request.extensions().get::<Connection>().and_then(|connection| connection.activity.clone());
        whole_messages(request, channel::MAX_MESSAGE_BYTES, activity)
    }))
}

/// Accepts connections, and passes on those that authenticate as nodes. They are aborted when `stopping` is cancelled,
/// because a graceful shutdown would wait for streams that never end.
pub(crate) async fn accept(
    context: &Arc<crate::context::Context>,
    listener: TcpListener,
    guard: Arc<ListenerSecurity>,
    stopping: &CancellationToken,
    admitted: mpsc::Sender<Socket>,
) -> Infallible {
    let share = DescriptorShares::new(&context.settings).controller;
    let login_limit = context.settings.get(keys::CONNECTIONS_MAX_LOGIN_MS);
    let unauthenticated = Arc::new(HandshakeLimiter::within(MAX_UNAUTHENTICATED, share.unauthenticated, login_limit));
    let nodes = NodeConnections::new(share.admitted, login_limit);
    let logins = if guard.tls.is_some() { handshake_thread(stopping) } else { Handle::current() };
    let shared = Arc::new((
        unauthenticated.clone(),
        nodes,
        PeerAuthenticator::new(&context.settings, context.directory.clone()),
        guard,
        admitted,
    ));
    let mut logged = false;
    loop {
        let ticket = unauthenticated.acquire_permit().await;
        let (socket, address) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                if !std::mem::replace(&mut logged, true) {
                    tracing::warn!("the controller cannot accept connections: {error}");
                }
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            }
        };
        logged = false;
        let shared = shared.clone();
        let image = context.committed.borrow().image.clone();
        let end = Box::pin(stopping.clone().cancelled_owned());
        logins.spawn(stopping.clone().run_until_cancelled_owned(async move {
            let _ticket = ticket;
            let (unauthenticated, nodes, authenticator, guard, admitted) = &*shared;
            let entering = async {
                let (mut stream, user) = channel::accept(socket, address, guard).await?;
                stream.peek().await.ok()??;
                authenticator
                    .admits(IncomingPeer { stream: &mut stream, user, address }, guard, &image)
                    .await
                    .then_some(stream)
            };
            let stream = unauthenticated.run_handshake(entering).await??;
            let Some(place) = nodes.admit() else {
                let left_out = REFUSALS.allow()?;
                let count = nodes.capacity();
                tracing::warn!(
                    "refusing {address}: {count} nodes are connected to the controller, which is all that its share of \
                     the limit on open files allows{left_out}"
                );
                return None;
            };
            let connection = Connection { activity: Some(place.activity()), ..Connection::default() };
            admitted.send(Socket { stream, connection, place, stopping: end }).await.ok()
        }));
    }
}

/// Starts a thread for TLS handshakes. Each costs a signature before the peer is authenticated, and a flood of them
/// must not delay Raft.
fn handshake_thread(stopping: &CancellationToken) -> Handle {
    let started = Builder::new_current_thread().enable_time().build().and_then(|runtime| {
        let handle = runtime.handle().clone();
        let stopped = stopping.clone().cancelled_owned();
        std::thread::Builder::new().name("handshakes".into()).spawn(move || runtime.block_on(stopped)).map(|_| handle)
    });
    started.unwrap_or_else(|_| Handle::current())
}

impl Connection {
    pub fn of<T>(request: &tonic::Request<T>) -> Option<Self> {
        request.extensions().get().cloned()
    }

    /// Returns whether this side ended the connection by a timeout or a shutdown, which says nothing about the peer's
    /// process.
    pub fn was_given_up(&self) -> bool {
        self.given_up.load(Ordering::Relaxed)
    }
}

impl Socket {
    fn poll<T>(
        &mut self,
        context: &mut Context<'_>,
        operation: impl FnOnce(Pin<&mut Stream>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset};
        if self.connection.was_given_up()
            || self.place.is_revoked(context)
            || self.stopping.as_mut().poll(context).is_ready()
        {
            self.connection.given_up.store(true, Ordering::Relaxed);
            return Poll::Ready(Err(ConnectionAborted.into()));
        }
        let outcome = operation(Pin::new(&mut self.stream), context);
        if let Poll::Ready(Err(error)) = &outcome
            && !matches!(error.kind(), ConnectionReset | BrokenPipe)
        {
            self.connection.given_up.store(true, Ordering::Relaxed);
        }
        outcome
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if !self.connection.was_given_up() {
            self.connection.closed.cancel();
        }
    }
}

impl Connected for Socket {
    type ConnectInfo = Connection;

    fn connect_info(&self) -> Connection {
        self.connection.clone()
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll(context, |stream, context| stream.poll_read(context, buffer))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll(context, |stream, context| stream.poll_write(context, bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll(context, |stream, context| stream.poll_write_vectored(context, slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(context, |stream, context| stream.poll_flush(context))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
