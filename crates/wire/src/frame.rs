//! Headers, and whole requests and responses by way of `kafka-protocol`.
//!
//! Writers append a frame with its size prefix. Readers take a frame without it. Decoded strings and bytes share the
//! frame's buffer, so whatever outlives the request should be copied.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use kafka_protocol::messages::ApiKey;
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Message, Request, StrBytes};

use crate::bounds_check::{self, MAX_REQUEST_ELEMENTS, MAX_RESPONSE_ELEMENTS};
use crate::primitives::{Encoding, write_frame};
use crate::{HasLayout, WireError, api, old_versions};

/// Kafka defines none. They share the body's buffer, and a request is charged for its body.
const MAX_HEADER_TAG_BYTES: usize = 1024;

/// What precedes every request's body.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RequestHeader {
    pub api_key: i16,
    pub version: i16,
    pub correlation_id: i32,
    pub client_id: Option<StrBytes>,
}

impl RequestHeader {
    /// Takes the header of any supported request off the front of `frame`, leaving the body.
    pub fn parse(frame: &mut BytesMut) -> Result<Self, WireError> {
        Self::parse_among(api::SUPPORTED, frame)
    }

    /// Refuses an API or version that is not in `served`. ApiVersions passes in any version, since it must be answered.
    pub fn parse_among(served: &[api::VersionRange], frame: &mut BytesMut) -> Result<Self, WireError> {
        let api_key = frame.try_get_i16()?;
        let version = frame.try_get_i16()?;
        let correlation_id = frame.try_get_i32()?;
        let encoding = match api::check_among(served, api_key, version) {
            Ok(api) => api.encoding(version),
            Err(_) if api_key == ApiKey::ApiVersions as i16 || (api_key, version) == (api::PRIVATE_KEY, 0) => {
                Encoding::CLASSIC
            }
            Err(error) => return Err(error),
        };
        let client_id = Encoding::CLASSIC.string_length(frame)?.map(|length| {
            // The id is only ever displayed, so like Kafka this tolerates one that is not UTF-8.
            let id = frame.split_to(length).freeze();
            StrBytes::from_utf8(id.clone()).unwrap_or_else(|_| String::from_utf8_lossy(&id).into_owned().into())
        });
        let before_tags = frame.len();
        encoding.skip_tagged_fields(frame)?;
        if before_tags - frame.len() > MAX_HEADER_TAG_BYTES {
            return Err(WireError::malformed(format_args!("the header has over {MAX_HEADER_TAG_BYTES} bytes of tags")));
        }
        Ok(Self { api_key, version, correlation_id, client_id })
    }
}

/// Decodes a request's body, after checking every count in it. Like Kafka, it ignores bytes after the message.
pub fn decode_request<R: Request + HasLayout>(body: Bytes, version: i16) -> Result<R, WireError> {
    decode_guarded(body, R::KEY, version, MAX_REQUEST_ELEMENTS)
}

/// Appends a response frame to `out`, or nothing if the response sets a field that `version` cannot leave out.
pub fn encode_response<R: Encodable + HeaderVersion + Message + HasLayout>(
    out: &mut BytesMut,
    correlation_id: i32,
    version: i16,
    response: &R,
) -> Result<(), WireError> {
    write_frame(out, |out| {
        out.put_i32(correlation_id);
        response_header_encoding::<R>(version).put_tag_count(out, 0);
        encode_body(out, version, response)?;
        Ok(0)
    })
}

/// Appends a request frame to `out`, or nothing if the request sets a field that `version` cannot leave out.
pub fn encode_request<R: Request + HasLayout>(
    out: &mut BytesMut,
    correlation_id: i32,
    client_id: &str,
    version: i16,
    request: &R,
) -> Result<(), WireError> {
    write_frame(out, |out| {
        put_request_header(out, R::KEY, version, correlation_id, client_id);
        Encoding { flexible: R::header_version(version) >= 2 }.put_tag_count(out, 0);
        encode_body(out, version, request)?;
        Ok(0)
    })
}

/// Decodes the response to a request of type `R`, after checking every count in it. Returns the correlation id too.
///
/// A server that finds an ApiVersions request too new answers in version 0, and this reads it so.
pub fn decode_response<R>(mut frame: Bytes, mut version: i16) -> Result<(i32, R::Response), WireError>
where
    R: Request<Response: HasLayout>,
{
    let correlation_id = frame.try_get_i32()?;
    response_header_encoding::<R::Response>(version).skip_tagged_fields(&mut frame)?;
    let too_new = kafka_protocol::ResponseError::UnsupportedVersion.code().to_be_bytes();
    if R::KEY == ApiKey::ApiVersions as i16 && frame.starts_with(&too_new) {
        version = 0;
    }
    Ok((correlation_id, decode_guarded(frame, R::KEY, version, MAX_RESPONSE_ELEMENTS)?))
}

pub(crate) fn put_request_header(out: &mut BytesMut, key: i16, version: i16, correlation_id: i32, client_id: &str) {
    out.put_i16(key);
    out.put_i16(version);
    out.put_i32(correlation_id);
    Encoding::CLASSIC.put_string(out, Some(client_id));
}

fn encode_body<M: Encodable + Message + HasLayout>(
    out: &mut BytesMut,
    version: i16,
    message: &M,
) -> Result<(), WireError> {
    if version >= M::VERSIONS.min {
        return message.encode(out, version).map_err(WireError::unencodable);
    }
    let mut newer = BytesMut::new();
    message.encode(&mut newer, M::VERSIONS.min).map_err(WireError::unencodable)?;
    old_versions::convert(&newer, M::LAYOUT, M::VERSIONS.min, version, out)
}

fn decode_guarded<M: Decodable + Message + HasLayout>(
    mut body: Bytes,
    key: i16,
    version: i16,
    limit: usize,
) -> Result<M, WireError> {
    let encoding = api::check(key, version)?.encoding(version);
    body.truncate(bounds_check::check(&body, M::LAYOUT, version, encoding, limit)?);
    if version < M::VERSIONS.min {
        let mut newer = BytesMut::with_capacity(body.len());
        old_versions::convert(&body, M::LAYOUT, version, M::VERSIONS.min, &mut newer)?;
        body = newer.freeze();
    }
    M::decode(&mut body, version.max(M::VERSIONS.min)).map_err(WireError::malformed)
}

fn response_header_encoding<R: HeaderVersion>(version: i16) -> Encoding {
    Encoding { flexible: R::header_version(version) >= 1 }
}
