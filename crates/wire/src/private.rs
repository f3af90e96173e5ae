//! Frames of the private API: version 0 of [`PRIVATE_KEY`], with classic headers, and JSON as the whole body.
//!
//! A server reads the request with [`crate::RequestHeader::parse`]; what that leaves of the frame is the JSON.

use bytes::{Buf, BufMut, Bytes, BytesMut};

use crate::WireError;
use crate::api::PRIVATE_KEY;
use crate::frame::put_request_header;
use crate::primitives::write_frame;

/// Appends a request frame to `out`.
pub fn encode_request(out: &mut BytesMut, correlation_id: i32, client_id: &str, json: &[u8]) -> Result<(), WireError> {
    write_frame(out, |out| {
        put_request_header(out, PRIVATE_KEY, 0, correlation_id, client_id);
        out.put_slice(json);
        Ok(0)
    })
}

/// Appends a response frame to `out`.
pub fn encode_response(out: &mut BytesMut, correlation_id: i32, json: &[u8]) -> Result<(), WireError> {
    write_frame(out, |out| {
        out.put_i32(correlation_id);
        out.put_slice(json);
        Ok(0)
    })
}

/// Splits a response frame, without its size prefix, into the correlation id and the JSON.
pub fn decode_response(mut frame: Bytes) -> Result<(i32, Bytes), WireError> {
    Ok((frame.try_get_i32()?, frame))
}
