//! A connection, with or without TLS.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::TlsStream;

use crate::Socket;

/// A plaintext or TLS stream. Written bytes may stay in a buffer until the stream is flushed.
#[derive(Debug)]
pub enum Stream {
    Plain(Box<dyn Socket>),
    Tls(Box<TlsStream<Box<dyn Socket>>>),
}

impl Stream {
    /// Returns the socket, for setting options. Bytes must go through the stream.
    pub fn socket(&self) -> &dyn Socket {
        match self {
            Self::Plain(socket) => &**socket,
            Self::Tls(stream) => &**stream.get_ref().0,
        }
    }

    /// Waits until a read is likely to give something.
    pub async fn readable(&mut self) -> io::Result<()> {
        match self {
            Self::Plain(socket) => poll_fn(|task| socket.poll_readable(task)).await,
            Self::Tls(_) => self.peek().await.map(drop),
        }
    }

    /// Waits for the next byte without consuming it. Returns `None` at the end of the stream.
    pub async fn peek(&mut self) -> io::Result<Option<u8>> {
        match self {
            Self::Plain(socket) => poll_fn(|task| socket.poll_peek(task)).await,
            Self::Tls(stream) => match stream.fill_buf().await {
                Err(error) if is_abrupt_end(&error) => Ok(None),
                bytes => Ok(bytes?.first().copied()),
            },
        }
    }
}

/// Returns whether the peer closed without TLS's `close_notify`, as many clients and killed processes do. That is
/// harmless, because every protocol here frames its messages.
fn is_abrupt_end(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::UnexpectedEof
}

macro_rules! either {
    ($stream:expr, $method:ident($($argument:expr),*)) => {
        match $stream.get_mut() {
            Stream::Plain(socket) => Pin::new(socket).$method($($argument),*),
            Stream::Tls(stream) => Pin::new(stream).$method($($argument),*),
        }
    };
}

impl AsyncRead for Stream {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        match either!(self, poll_read(context, buffer)) {
            Poll::Ready(Err(error)) if is_abrupt_end(&error) => Poll::Ready(Ok(())),
            outcome => outcome,
        }
    }
}

impl AsyncWrite for Stream {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        either!(self, poll_write(context, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match slices {
            // The kernel takes a shorter way for `send` than for `writev`.
            [bytes] => either!(self, poll_write(context, bytes)),
            _ => either!(self, poll_write_vectored(context, slices)),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        either!(self, poll_flush(context))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        either!(self, poll_shutdown(context))
    }
}
