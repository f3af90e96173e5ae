//! Another broker's connection, in the form that the gRPC server takes.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use highwater_rpc::node_connections::{Activity, ConnectionSlot};
use highwater_security::Stream;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tonic::transport::server::Connected;

pub struct NodeSocket {
    stream: Stream,
    place: ConnectionSlot,
}

impl NodeSocket {
    pub fn new(stream: Stream, place: ConnectionSlot) -> Self {
        Self { stream, place }
    }

    /// Fails an operation that would wait, once the connection has been evicted.
    fn poll<T>(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        operation: impl FnOnce(Pin<&mut Stream>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let Self { stream, place } = self.get_mut();
        match operation(Pin::new(stream), context) {
            Poll::Pending if place.is_revoked(context) => Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into())),
            outcome => outcome,
        }
    }
}

impl Connected for NodeSocket {
    type ConnectInfo = Arc<Activity>;

    fn connect_info(&self) -> Arc<Activity> {
        self.place.activity()
    }
}

impl AsyncRead for NodeSocket {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.poll(context, |stream, context| stream.poll_read(context, buffer))
    }
}

impl AsyncWrite for NodeSocket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll(context, |stream, context| stream.poll_write(context, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll(context, |stream, context| stream.poll_write_vectored(context, slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(context, |stream, context| stream.poll_flush(context))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(context, |stream, context| stream.poll_shutdown(context))
    }
}
