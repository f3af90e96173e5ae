//! The controller's listener. Its connections tell how they ended, which is evidence about the process at the far end.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::{Stream, stream};
use highwater_proto::channel;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};
use tonic::transport::server::Connected;

/// What a request's handler knows of its connection.
#[derive(Clone, Default)]
pub(crate) struct Connection {
    /// Cancelled when the connection has ended, unless this side gave it up.
    pub closed: CancellationToken,
    given_up: Arc<AtomicBool>,
}

pub(crate) struct Socket {
    stream: TcpStream,
    connection: Connection,
    stopping: Pin<Box<WaitForCancellationFutureOwned>>,
}

/// An accept that fails, for want of file descriptors say, would fail again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The sockets break when `stopping` is cancelled. A graceful end would wait for streams that never finish.
pub(crate) fn incoming(listener: TcpListener, stopping: CancellationToken) -> impl Stream<Item = io::Result<Socket>> {
    stream::unfold((listener, stopping), |(listener, stopping)| async move {
        let mut logged = false;
        let stream = loop {
            match listener.accept().await {
                Ok((stream, _)) if channel::tune(&stream).is_ok() => break stream,
                Ok(_) => {}
                Err(error) => {
                    if !std::mem::replace(&mut logged, true) {
                        tracing::warn!("the controller cannot accept connections: {error}");
                    }
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        };
        let socket = Socket {
            stream,
            connection: Connection::default(),
            stopping: Box::pin(stopping.clone().cancelled_owned()),
        };
        Some((Ok(socket), (listener, stopping)))
    })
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
        operation: impl FnOnce(Pin<&mut TcpStream>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset};
        if self.connection.was_given_up() || self.stopping.as_mut().poll(context).is_ready() {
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
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
