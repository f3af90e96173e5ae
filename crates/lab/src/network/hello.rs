//! Identifies the caller from the first bytes of a replication stream: HTTP/2, gRPC, and the `Hello` message.

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const FRAME_HEADER_BYTES: usize = 9;
const DATA_FRAME: u8 = 0;
const GRPC_PREFIX_BYTES: usize = 5;
/// The keys of `FollowerMessage.hello`, `Hello.cluster_id` and `Hello.follower`.
const HELLO: u8 = 0x0a;
const CLUSTER_ID: u8 = 0x0a;
const FOLLOWER: u8 = 0x10;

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
    let mut message = data.get(GRPC_PREFIX_BYTES..)?;
    if take_byte(&mut message)? != HELLO {
        return Some(CallerKind::Client);
    }
    take_varint(&mut message)?;
    let mut key = take_byte(&mut message)?;
    if key == CLUSTER_ID {
        let length = take_varint(&mut message)?;
        message = message.get(length as usize..)?;
        key = take_byte(&mut message)?;
    }
    Some(if key == FOLLOWER { CallerKind::Follower(take_varint(&mut message)? as i32) } else { CallerKind::Client })
}

fn take_byte(bytes: &mut &[u8]) -> Option<u8> {
    bytes.split_off_first().copied()
}

fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = take_byte(bytes)?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            break;
        }
    }
    Some(value)
}
