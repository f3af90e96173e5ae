//! Identifies the caller from the first bytes of a stream between brokers: HTTP/2, gRPC, and the `Hello` message.
//!
//! There are two such streams, for replication and for transactions. Each begins with a `Hello` in field 1, which has
//! the calling broker in field 2. The request for a repair has its caller in a field of its own.

use prost::Message;

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const FRAME_HEADER_BYTES: usize = 9;
const DATA_FRAME: u8 = 0;
const GRPC_PREFIX_BYTES: usize = 5;
/// The key of `FollowerMessage.hello` and of `Calls.hello`. The rest of the message can be too long to wait for.
const HELLO_KEY: u8 = 0x0a;

/// What the `Hello` of `proto/replication.proto` and that of `proto/transaction.proto` have in common.
#[derive(Message)]
struct Hello {
    #[prost(int32, tag = "2")]
    caller: i32,
}

/// The part of `CopyRequest` in `proto/replication.proto` that a relay needs.
#[derive(Message)]
struct CopyRequest {
    #[prost(int32, optional, tag = "5")]
    caller: Option<i32>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum CallerKind {
    Broker(i32),
    /// Any other caller is on no link between nodes.
    Client,
}

/// Returns `None` until there are enough bytes to tell.
pub(super) fn read(bytes: &[u8]) -> Option<CallerKind> {
    let Some(mut frames) = bytes.strip_prefix(PREFACE) else {
        return (!PREFACE.starts_with(bytes)).then_some(CallerKind::Client);
    };
    let mut data = Vec::new();
    while let Some((header, rest)) = frames.split_first_chunk::<FRAME_HEADER_BYTES>() {
        let length = u32::from_be_bytes([0, header[0], header[1], header[2]]) as usize;
        let (payload, rest) = rest.split_at(length.min(rest.len()));
        if header[3] == DATA_FRAME {
            data.extend_from_slice(payload);
        }
        frames = rest;
    }
    let (&[_, length @ ..], message) = data.split_first_chunk::<GRPC_PREFIX_BYTES>()?;
    let (&HELLO_KEY, mut rest) = message.split_first()? else { return Some(CallerKind::Client) };
    let hello_length = prost::decode_length_delimiter(&mut rest).ok()?;
    if let Ok(hello) = Hello::decode(rest.get(..hello_length)?) {
        return Some(CallerKind::Broker(hello.caller));
    }
    // The request for a repair begins with the same key, but its first field is no `Hello`.
    let request = CopyRequest::decode(message.get(..u32::from_be_bytes(length) as usize)?);
    Some(request.ok().and_then(|request| request.caller).map_or(CallerKind::Client, CallerKind::Broker))
}
