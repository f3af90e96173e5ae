//! What a node reads from other servers: ZooKeeper's replies, and the framing of gRPC messages. No socket is opened.
//!
//! The input is a byte that picks the parser, a byte that says how much arrives at a time, and the stream.

#![no_main]

use std::convert::Infallible;
use std::io;
use std::pin::Pin;
use std::sync::LazyLock;
use std::task::{Context, Poll};

use bytes::{Buf, Bytes};
use futures_util::{FutureExt, stream};
use highwater_fuzz::{Hints, assert_one_line, hints, within};
use highwater_node::internal::ZooKeeperSession;
use highwater_rpc::whole_messages::whole_messages;
use highwater_security::Socket;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Runtime};
use tonic::body::Body;
use tonic::codegen::http::Request;

const MAX_ZOOKEEPER_FRAME_BYTES: usize = 1 << 20;
const MAX_MESSAGE_BYTES: usize = 16 << 20;

const SEEDS: [&[u8]; 3] = [
    b"\0\x40\0\0\0\x01s\0\0\0\x1f-id--change-\0\0\0\0\0\0\0\x02\0\0\0\x031@a\0\0\0\0\
      \0\0\0\x10-id--change-\xff\xff\xff\x92\0\0\0\x10-id--change-\0\0\0\0",
    b"\0\x02\0\0\0\0\0\0\0\x10-id--change-\xff\xff\xff\x9b",
    b"\x01\x03\0\0\0\0\x03one\0\0\0\0\0\x01\0\0\0\x05three",
];
const WORDS: [&[u8]; 6] =
    [b"\x7f\xff\xff\xff", b"\xff\xff\xff\xff", b"\0\x10\0\0", b"\x01\0\0\0", b"\0\0\0\0\0", b"\0\0\0\x01"];

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Builder::new_current_thread().enable_time().build().unwrap());

hints!(Hints::new(SEEDS, WORDS));

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [parser, piece, bytes @ ..] = data else { return };
    let piece = usize::from(*piece) + 1;
    if parser % 2 == 0 { read_zookeeper(bytes, piece) } else { read_messages(bytes, piece) }
});

/// The children are those that the reply lists, however it is cut up.
fn read_zookeeper(bytes: &[u8], piece: usize) {
    let runtime = &*RUNTIME;
    let talk = async {
        let mut session = ZooKeeperSession::start(Box::new(Replies { bytes: bytes.to_vec().into(), piece })).await?;
        let children = session.children("/a").await?;
        for result in [session.create("/a").await, session.delete("/a").await] {
            result.unwrap_or_else(|error| assert_one_line(&error.to_string()));
        }
        io::Result::Ok(children)
    };
    let children = within(MAX_ZOOKEEPER_FRAME_BYTES + (16 << 10) + 64 * bytes.len(), || runtime.block_on(talk));
    assert_eq!(children.inspect_err(|error| assert_one_line(&error.to_string())).ok(), listed_children(bytes));
}

/// Reads the second reply, as that to a request for children.
fn listed_children(mut bytes: &[u8]) -> Option<Vec<String>> {
    const NO_NODE: i32 = -101;
    const ID_AND_TRANSACTION_BYTES: usize = 12;
    let _session = sized(&mut bytes)?;
    let mut reply = sized(&mut bytes)?.get(ID_AND_TRANSACTION_BYTES..)?;
    match reply.try_get_i32().ok()? {
        0 => (0..reply.try_get_i32().ok()?).map(|_| Some(String::from_utf8_lossy(sized(&mut reply)?).into())).collect(),
        NO_NODE => Some(Vec::new()),
        _ => None,
    }
}

/// Only whole messages pass, none is lost, and a declared size allocates nothing.
fn read_messages(bytes: &[u8], piece: usize) {
    let mut boundaries = vec![0];
    let mut rest = bytes;
    while rest.try_get_u8().is_ok() && sized(&mut rest).is_some() {
        boundaries.push(bytes.len() - rest.len());
    }
    let pieces = bytes.chunks(piece).map(|piece| Ok::<_, Infallible>(Frame::data(Bytes::copy_from_slice(piece))));
    let body = Body::new(StreamBody::new(stream::iter(Vec::from_iter(pieces))));
    let mut body = whole_messages(Request::new(body), MAX_MESSAGE_BYTES).into_body();
    let mut passed = Vec::new();
    let outcome = within((16 << 10) + 8 * bytes.len(), || {
        while let Some(frame) = body.frame().now_or_never().expect("every piece is there") {
            passed.extend(frame?.into_data().unwrap());
            assert!(boundaries.contains(&passed.len()), "a part of a message has passed");
        }
        Ok::<_, tonic::Status>(())
    });
    assert!(bytes.starts_with(&passed));
    assert_eq!(outcome.is_ok(), boundaries.contains(&bytes.len()));
    match outcome {
        Ok(()) => assert_eq!(passed, bytes),
        Err(status) => assert_one_line(status.message()),
    }
}

fn sized<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = bytes.try_get_u32().ok()?;
    bytes.split_off(..length as usize)
}

/// A server that sends these bytes in pieces, whatever it is asked.
#[derive(Debug)]
struct Replies {
    bytes: Bytes,
    piece: usize,
}

impl AsyncRead for Replies {
    fn poll_read(mut self: Pin<&mut Self>, _: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let length = self.piece.min(self.bytes.len()).min(buffer.remaining());
        buffer.put_slice(&self.bytes.split_to(length));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Replies {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

impl Socket for Replies {
    fn poll_readable(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_peek(&mut self, _: &mut Context<'_>) -> Poll<io::Result<Option<u8>>> {
        Poll::Ready(Ok(self.bytes.first().copied()))
    }

    fn as_tcp(&self) -> Option<&TcpStream> {
        None
    }
}
