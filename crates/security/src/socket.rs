//! The connection below a [`Stream`](crate::Stream).

use std::fmt::Debug;
use std::io;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

/// A TCP connection, or anything that behaves like one.
pub trait Socket: AsyncRead + AsyncWrite + Debug + Send + Sync + Unpin {
    /// Polls until a read is likely to give something.
    fn poll_readable(&mut self, task: &mut Context<'_>) -> Poll<io::Result<()>>;

    /// Polls for the next byte without consuming it. Gives `None` at the end of the stream.
    fn poll_peek(&mut self, task: &mut Context<'_>) -> Poll<io::Result<Option<u8>>>;

    /// Returns the operating system's socket, if there is one, for `sendfile` and socket options.
    fn as_tcp(&self) -> Option<&TcpStream>;
}

impl Socket for TcpStream {
    fn poll_readable(&mut self, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_read_ready(task)
    }

    fn poll_peek(&mut self, task: &mut Context<'_>) -> Poll<io::Result<Option<u8>>> {
        let mut first = [0];
        let peeked = TcpStream::poll_peek(self, task, &mut ReadBuf::new(&mut first));
        peeked.map_ok(|length| (length == 1).then_some(first[0]))
    }

    fn as_tcp(&self) -> Option<&TcpStream> {
        Some(self)
    }
}
