//! The zero-copy codec of the `Follow` call, which replicates every record.
//!
//! On the wire this is ordinary gRPC. But tonic would copy each batch into its buffer at the leader, and out of
//! HTTP/2's buffer at the follower, so the leader's messages are framed here instead.

use std::collections::VecDeque;
use std::convert::Infallible;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures_util::{Stream, StreamExt, stream};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};
use tonic::body::Body;
use tonic::codec::{Codec, EncodeBody};
use tonic::codegen::http::{HeaderMap, HeaderValue, Request, Response, header};
use tonic::metadata::GRPC_CONTENT_TYPE;
use tonic::{Status, Streaming};
use tonic_prost::ProstCodec;
use tower::ServiceExt;

use crate::channel::{Channel, MAX_MESSAGE_BYTES};
use crate::replication::v1::update::Kind;
use crate::replication::v1::{FollowerMessage, LeaderMessage};

pub const PATH: &str = "/highwater.replication.v1.Replication/Follow";

/// The gRPC message prefix is a compression flag and the length.
const PREFIX_BYTES: usize = 5;
/// Smaller chunks are copied. Sending a chunk without a copy takes an extra system call, which costs about as much as
/// copying this many bytes.
const COPY_BELOW: usize = 64 << 10;
/// The field numbers of `LeaderMessage.updates`, `Update.records` and `Records.chunks`.
const UPDATES: u32 = 1;
const RECORDS: u32 = 3;
const CHUNKS: u32 = 2;

/// The stream of leader messages that a follower receives.
pub struct Inbound {
    body: Body,
    arrived: Rope,
    /// The length of the next message, once its prefix has been read.
    length: Option<usize>,
}

/// Starts the call, on the follower's side.
pub async fn call(
    channel: Channel,
    messages: impl Stream<Item = FollowerMessage> + Send + 'static,
) -> Result<Inbound, Status> {
    let encoder = ProstCodec::<FollowerMessage, LeaderMessage>::default().encoder();
    let body = Body::new(EncodeBody::new_client(encoder, messages.map(Ok), None, None));
    let request = Request::post(PATH).header(header::CONTENT_TYPE, GRPC_CONTENT_TYPE).header(header::TE, "trailers");
    let request = request.body(body).map_err(|error| Status::from_error(error.into()))?;
    let response = channel.oneshot(request).await.map_err(|error| Status::from_error(error.into()))?;
    match Status::from_header_map(response.headers()) {
        Some(refusal) => Err(refusal),
        None => Ok(Inbound { body: response.into_body(), arrived: Rope::default(), length: None }),
    }
}

/// Decodes the follower's messages, on the leader's side.
pub fn read_request(request: Request<Body>, max_message_bytes: usize) -> Streaming<FollowerMessage> {
    let decoder = ProstCodec::<LeaderMessage, FollowerMessage>::default().decoder();
    Streaming::new_request(decoder, request.into_body(), None, Some(max_message_bytes))
}

/// Builds the streaming response, on the leader's side.
pub fn respond(messages: impl Stream<Item = LeaderMessage> + Send + 'static) -> Response<Body> {
    let trailers = HeaderMap::from_iter([(Status::GRPC_STATUS, HeaderValue::from(0))]);
    let frames = messages.flat_map(|message| stream::iter(encode(message))).map(Frame::data);
    let frames = frames.chain(stream::iter([Frame::trailers(trailers)])).map(Ok::<_, Infallible>);
    let mut response = Response::new(Body::new(StreamBody::new(frames)));
    response.headers_mut().insert(header::CONTENT_TYPE, GRPC_CONTENT_TYPE);
    response
}

impl Inbound {
    /// Returns the next message, or `None` at the end of the stream. This is cancel-safe.
    pub async fn message(&mut self) -> Result<Option<LeaderMessage>, Status> {
        loop {
            if let Some(message) = self.take_message()? {
                return Ok(Some(message));
            }
            match self.body.frame().await.transpose()?.map(Frame::into_data) {
                Some(Ok(bytes)) => self.arrived.push(bytes),
                _ => return Ok(None),
            }
        }
    }

    fn take_message(&mut self) -> Result<Option<LeaderMessage>, Status> {
        if self.length.is_none() && self.arrived.remaining() >= PREFIX_BYTES {
            match (self.arrived.get_u8(), self.arrived.get_u32() as usize) {
                (0, length @ ..=MAX_MESSAGE_BYTES) => self.length = Some(length),
                _ => return Err(Status::internal("it sent a message that is compressed or too large")),
            }
        }
        let Some(length) = self.length.take_if(|length| self.arrived.remaining() >= *length) else { return Ok(None) };
        let message = LeaderMessage::decode((&mut self.arrived).take(length));
        message.map(Some).map_err(|error| Status::internal(error.to_string()))
    }
}

/// Encodes a message and its prefix as a list of buffers. Each large chunk is its own buffer, and is not copied.
fn encode(mut message: LeaderMessage) -> Vec<Bytes> {
    let length = message.encoded_len();
    let chunks = message.updates.iter().flat_map(|update| match &update.kind {
        Some(Kind::Records(records)) => &records.chunks[..],
        _ => &[],
    });
    let shared: usize = chunks.map(Bytes::len).filter(|size| *size >= COPY_BELOW).sum();
    let mut parts = Vec::with_capacity(1);
    let mut out = BytesMut::with_capacity(PREFIX_BYTES + length - shared);
    out.put_u8(0);
    out.put_u32(length as u32);
    // Protobuf allows any field order. The chunks go last, so that no small buffer follows the last large one.
    let updates = std::mem::take(&mut message.updates);
    message.encode_raw(&mut out);
    for mut update in updates {
        begin(UPDATES, update.encoded_len(), &mut out);
        let records = update.kind.take_if(|kind| matches!(kind, Kind::Records(_)));
        update.encode_raw(&mut out);
        let Some(Kind::Records(mut records)) = records else { continue };
        begin(RECORDS, records.encoded_len(), &mut out);
        let chunks = std::mem::take(&mut records.chunks);
        records.encode_raw(&mut out);
        for chunk in chunks {
            begin(CHUNKS, chunk.len(), &mut out);
            if chunk.len() < COPY_BELOW {
                out.extend_from_slice(&chunk);
            } else {
                parts.extend([out.split().freeze(), chunk]);
            }
        }
    }
    parts.extend((!out.is_empty()).then(|| out.freeze()));
    parts
}

fn begin(field: u32, length: usize, out: &mut BytesMut) {
    encode_key(field, WireType::LengthDelimited, out);
    encode_varint(length as u64, out);
}

/// A byte queue that keeps the buffers in which the bytes arrived. A range within one buffer is taken out without a
/// copy.
#[derive(Default)]
struct Rope {
    /// None of these buffers is empty.
    pieces: VecDeque<Bytes>,
    remaining: usize,
}

impl Rope {
    fn push(&mut self, bytes: Bytes) {
        self.remaining += bytes.len();
        self.pieces.extend((!bytes.is_empty()).then_some(bytes));
    }
}

impl Buf for Rope {
    fn remaining(&self) -> usize {
        self.remaining
    }

    fn chunk(&self) -> &[u8] {
        self.pieces.front().map_or(&[], |piece| piece)
    }

    fn advance(&mut self, mut count: usize) {
        self.remaining -= count;
        while let Some(spent) = self.pieces.pop_front_if(|piece| piece.len() <= count) {
            count -= spent.len();
        }
        if let Some(piece) = self.pieces.front_mut() {
            piece.advance(count);
        }
    }

    fn copy_to_bytes(&mut self, count: usize) -> Bytes {
        if let Some(whole) = self.pieces.front().filter(|piece| piece.len() >= count).map(|it| it.slice(..count)) {
            self.advance(count);
            return whole;
        }
        let mut joined = BytesMut::with_capacity(count);
        joined.put(self.take(count));
        joined.freeze()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::replication::v1::{Partition, Records, Traffic, Update};

    fn sample(random: &mut fastrand::Rng) -> LeaderMessage {
        let updates = (0..random.usize(..4)).map(|_| {
            let chunks = (0..random.usize(..4)).map(|_| {
                let size = [0, 1, 300, COPY_BELOW - 1, COPY_BELOW, 3 * COPY_BELOW][random.usize(..6)];
                Bytes::from(vec![random.u8(..); size])
            });
            let records = Records { chunks: chunks.collect(), high_watermark: random.i64(..), ..Records::default() };
            let kind = if random.bool() { Kind::Records(records) } else { Kind::Unavailable("no".into()) };
            let partition = Some(Partition { index: random.i32(..), ..Partition::default() });
            Update { partition, subscription: random.u64(..3), kind: Some(kind) }
        });
        let updates = updates.collect();
        let sent = random.bool().then_some(Traffic { live: 7, catch_up: 0, throttled: 0 });
        LeaderMessage { updates, sent, ping: random.bool(), throttled_rate: random.u64(..2) }
    }

    #[test]
    fn messages_are_ordinary_protobuf_and_survive_any_cuts() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut inbound = Inbound { body: Body::empty(), arrived: Rope::default(), length: None };
            let sent: Vec<_> = (0..5).map(|_| sample(&mut random)).collect();
            let framed: Vec<_> = sent.iter().map(|message| encode(message.clone()).concat()).collect();
            for (message, bytes) in sent.iter().zip(&framed) {
                assert!(LeaderMessage::decode(&bytes[PREFIX_BYTES..]).as_ref() == Ok(message), "seed {seed}");
            }
            let mut rest = Bytes::from(framed.concat());
            let mut received = Vec::new();
            while !rest.is_empty() {
                inbound.arrived.push(rest.split_to((random.usize(..1 << 19) >> random.u32(..20)).min(rest.len())));
                received.extend(std::iter::from_fn(|| inbound.take_message().unwrap()));
            }
            assert!(received == sent && inbound.arrived.pieces.is_empty(), "seed {seed}");
        }
    }
}
