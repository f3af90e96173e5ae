//! What a relay reads of every request: its header, and whether it will be answered.

use std::sync::Arc;

use bytes::{Buf, Bytes, BytesMut};
use highwater_wire::{HasLayout, RequestHeader};
use kafka_protocol::messages::ApiKey;

use super::fetch_sessions::FetchSession;
use super::frames::SIZE_BYTES;

/// The client id's length follows the API key, the version and the correlation id.
const CLIENT_ID_AT: usize = 8;
/// This is more than a broker accepts of a header besides the client id.
const HEADER_ROOM: usize = 1100;
const FIRST_FLEXIBLE_PRODUCE: i16 = 9;

#[derive(Clone, Debug)]
pub(super) struct Request {
    pub api_key: i16,
    pub version: i16,
    pub correlation_id: i32,
    pub client_id: Arc<str>,
    pub body: Bytes,
    pub expects_answer: bool,
    /// The session of a fetch, with the changes that this request makes.
    pub fetch_session: Option<Arc<FetchSession>>,
}

impl Request {
    /// Reads a frame with its size. Returns `None` unless it is a request of an API and a version that brokers serve.
    pub fn parse(frame: &Bytes) -> Option<Self> {
        let message = &frame[SIZE_BYTES..];
        let id_bytes = message.get(CLIENT_ID_AT..)?.try_get_i16().ok()?.max(0) as usize;
        // The parser consumes what it reads, so it gets a copy of the start.
        let copied = message.len().min(id_bytes + HEADER_ROOM);
        let mut start = BytesMut::from(&message[..copied]);
        let header = RequestHeader::parse(&mut start).ok()?;
        let body = frame.slice(SIZE_BYTES + copied - start.len()..);
        let is_unanswered = header.api_key == ApiKey::Produce as i16 && acks(&body, header.version) == Some(0);
        Some(Self {
            api_key: header.api_key,
            version: header.version,
            correlation_id: header.correlation_id,
            client_id: header.client_id.as_deref().unwrap_or_default().into(),
            body,
            expects_answer: !is_unanswered,
            fetch_session: None,
        })
    }

    pub fn api(&self) -> Option<ApiKey> {
        ApiKey::try_from(self.api_key).ok()
    }

    /// Decodes the body. Record batches are not copied.
    pub fn decode<R: kafka_protocol::protocol::Request + HasLayout>(&self) -> Option<R> {
        (self.api_key == R::KEY).then(|| highwater_wire::decode_request(self.body.clone(), self.version).ok())?
    }
}

/// Returns the body that a relay finds in a frame, and whether it expects an answer. This is for the fuzz targets.
pub fn read_request(frame: &Bytes) -> Option<(Bytes, bool)> {
    Request::parse(frame).map(|request| (request.body, request.expects_answer))
}

/// Reads the `acks` of a Produce request, which follow its transactional id.
fn acks(mut body: &[u8], version: i16) -> Option<i16> {
    let id_bytes = match version >= FIRST_FLEXIBLE_PRODUCE {
        true => prost::decode_length_delimiter(&mut body).ok()?.saturating_sub(1),
        false => body.try_get_i16().ok()?.max(0) as usize,
    };
    body.get(id_bytes..)?.try_get_i16().ok()
}
