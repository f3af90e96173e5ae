//! The controller's listener. Its connections tell how they ended, which is evidence about the process at the far end.

use std::convert::Infallible;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use highwater_metadata::Hush;
use highwater_metadata::settings::keys;
use highwater_proto::channel;
use highwater_proto::descriptors::DescriptorShares;
use highwater_proto::lobby::Lobby;
use highwater_proto::login::{Doorkeeper, Visitor};
use highwater_proto::node_connections::{Activity, NodeConnections, Place};
use highwater_proto::whole_messages::whole_messages;
use highwater_security::{Guard, Stream};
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

/// What a request's handler knows of its connection.
#[derive(Clone, Default)]
pub(crate) struct Connection {
    /// Cancelled when the connection has ended, unless this side gave it up.
    pub closed: CancellationToken,
    given_up: Arc<AtomicBool>,
    activity: Option<Arc<Activity>>,
}

pub(crate) struct Socket {
    stream: Stream,
    connection: Connection,
    place: Place,
    stopping: Pin<Box<WaitForCancellationFutureOwned>>,
}

/// An accept that fails, for want of file descriptors say, would fail again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Several for each broker of a large cluster, since they all dial at once when a voter starts.
const LOBBY_PLACES: usize = 512;
/// A broker has its heartbeats, the metadata and each of its requests on one connection.
const MAX_STREAMS: u32 = 1024;

static REFUSALS: Hush = Hush::new();

type RequestFilter = MapRequestLayer<fn(Request<Body>) -> Request<Body>>;

/// The gRPC server for the sockets that [`accept`] passes on.
pub(crate) fn server() -> Server<Stack<RequestFilter, Identity>> {
    channel::server().max_concurrent_streams(MAX_STREAMS).layer(RequestFilter::new(|request| {
        let activity = request.extensions().get::<Connection>().and_then(|connection| connection.activity.clone());
        whole_messages(request, channel::MAX_MESSAGE_BYTES, activity)
    }))
}

/// Passes on the connections of those who may act as nodes. They break when `stopping` is cancelled: a graceful end
/// would wait for streams that never finish.
pub(crate) async fn accept(
    context: &Arc<crate::context::Context>,
    listener: TcpListener,
    guard: Arc<Guard>,
    stopping: &CancellationToken,
    admitted: mpsc::Sender<Socket>,
) -> Infallible {
    let share = DescriptorShares::new(&context.settings).controller;
    let login_limit = context.settings.get(keys::CONNECTIONS_MAX_LOGIN_MS);
    let lobby = Arc::new(Lobby::within(LOBBY_PLACES, share.lobby, login_limit));
    let nodes = NodeConnections::new(share.admitted, login_limit);
    let logins = if guard.tls.is_some() { handshake_thread(stopping) } else { Handle::current() };
    let shared = Arc::new((
        lobby.clone(),
        nodes,
        Doorkeeper::new(&context.settings, context.directory.clone()),
        guard,
        admitted,
    ));
    let mut logged = false;
    loop {
        let ticket = lobby.ticket().await;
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
        let (shared, image) = (shared.clone(), context.committed.borrow().image.clone());
        let end = Box::pin(stopping.clone().cancelled_owned());
        logins.spawn(stopping.clone().run_until_cancelled_owned(async move {
            let _ticket = ticket;
            let (lobby, nodes, doorkeeper, guard, admitted) = &*shared;
            let entering = async {
                let (mut stream, user) = channel::accept(socket, address, guard).await?;
                stream.peek().await.ok()??;
                doorkeeper.admits(Visitor { stream: &mut stream, user, address }, guard, &image).await.then_some(stream)
            };
            let stream = lobby.host(entering).await??;
            let Some(place) = nodes.admit() else {
                let (left_out, count) = (REFUSALS.allow()?, nodes.capacity());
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

/// A handshake costs a signature before the caller has proved anything, and a flood of them must not delay Raft.
fn handshake_thread(stopping: &CancellationToken) -> Handle {
    let started = Builder::new_current_thread().enable_time().build().and_then(|runtime| {
        let (handle, stopped) = (runtime.handle().clone(), stopping.clone().cancelled_owned());
        std::thread::Builder::new().name("handshakes".into()).spawn(move || runtime.block_on(stopped)).map(|_| handle)
    });
    started.unwrap_or_else(|_| Handle::current())
}

impl Connection {
    pub fn of<T>(request: &tonic::Request<T>) -> Option<Self> {
        request.extensions().get().cloned()
    }

    /// Whether it ended by a timeout or a shutdown on this side, which says nothing of the peer's process.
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
