//! Identifies the caller from the first bytes of a replication stream: HTTP/2, gRPC, and the `Hello` message.

use prost::Message;

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const FRAME_HEADER_BYTES: usize = 9;
const DATA_FRAME: u8 = 0;
const GRPC_PREFIX_BYTES: usize = 5;
/// The key of `FollowerMessage.hello`. The rest of that message can be too long to wait for.
const HELLO_KEY: u8 = 0x0a;

/// The part of `Hello` in `proto/replication.proto` that names the caller.
#[derive(Message)]
struct Hello {
    #[prost(int32, tag = "2")]
    follower: i32,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum CallerKind {
    Follower(i32),
    /// Any other caller is a client, and faults do not affect clients.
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
    let (&HELLO_KEY, mut rest) = data.get(GRPC_PREFIX_BYTES..)?.split_first()? else { return Some(CallerKind::Client) };
    let length = prost::decode_length_delimiter(&mut rest).ok()?;
    // The request for a repair begins with the same key, but its first field is no `Hello`.
    Some(Hello::decode(rest.get(..length)?).map_or(CallerKind::Client, |hello| CallerKind::Follower(hello.follower)))
}
