//! Serves gRPC to other nodes. Each connection records how it ended, because a close by the peer suggests that the
//! peer's process is gone.

use std::convert::Infallible;
use std::io;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use futures_util::stream;
use highwater_security::Stream;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tonic::body::Body;
use tonic::codegen::http::{Request, Response};
use tonic::transport::server::Connected;
use tonic::transport::{Error, Server};
use tower::util::BoxCloneService;

use crate::channel::{CONNECTION_WINDOW_BYTES, FRAME_BYTES, STREAM_WINDOW_BYTES};
use crate::node_connections::{Activity, ConnectionSlot};

/// A handler of requests. It must pass each through [`whole_messages`](crate::whole_messages::whole_messages).
pub type Service = BoxCloneService<Request<Body>, Response<Body>, Infallible>;

/// A connection that a [`PeerAuthenticator`](crate::peer_auth::PeerAuthenticator) has admitted. It fails once its slot
/// is revoked.
pub struct NodeSocket {
    stream: Stream,
    connection: Connection,
    slot: ConnectionSlot,
    _high_descriptor: Option<OwnedFd>,
}

/// The state of a connection, which is among the extensions of each of its requests.
#[derive(Clone, Default)]
pub struct Connection {
    /// This is cancelled when the peer closes the connection, but not when this side abandons it.
    pub closed: CancellationToken,
    given_up: Arc<AtomicBool>,
    pub(crate) activity: Option<Arc<Activity>>,
}

/// Serves the connections that arrive through `sockets`, with at most `max_streams` requests at a time on each.
///
/// Nothing here is generic, so that HTTP/2's server is compiled once for all services.
pub fn serve(
    service: Service,
    max_streams: u32,
    mut sockets: mpsc::Receiver<NodeSocket>,
) -> BoxFuture<'static, Result<(), Error>> {
    let incoming = stream::poll_fn(move |task| sockets.poll_recv(task).map(|socket| socket.map(Ok::<_, Infallible>)));
    let server = Server::builder()
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .max_concurrent_streams(max_streams);
    Box::pin(server.serve_with_incoming(service, incoming))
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

impl NodeSocket {
    pub fn new(stream: Stream, slot: ConnectionSlot) -> Self {
        let connection = Connection { activity: Some(slot.activity()), ..Connection::default() };
        Self { stream, connection, slot, _high_descriptor: None }
    }

    /// Has this connection closed before those of the clients if the process is killed.
    pub fn closed_first(mut self) -> Self {
        self._high_descriptor = self.stream.socket().as_tcp().and_then(highwater_env::os::high_descriptor);
        self
    }

    fn poll<T>(
        &mut self,
        context: &mut Context<'_>,
        operation: impl FnOnce(Pin<&mut Stream>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset};
        if self.connection.was_given_up() || self.slot.is_revoked(context) {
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

impl Drop for NodeSocket {
    fn drop(&mut self) {
        if !self.connection.was_given_up() {
            self.connection.closed.cancel();
        }
    }
}

impl Connected for NodeSocket {
    type ConnectInfo = Connection;

    fn connect_info(&self) -> Connection {
        self.connection.clone()
    }
}

impl AsyncRead for NodeSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll(context, |stream, context| stream.poll_read(context, buffer))
    }
}

impl AsyncWrite for NodeSocket {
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
        match Pin::new(&mut self.stream).poll_shutdown(context) {
            Poll::Pending if self.slot.is_revoked(context) => Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into())),
            outcome => outcome,
        }
    }
}
