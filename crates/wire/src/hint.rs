//! The leader hints in Produce and Fetch responses (KIP-951), which save a Metadata request after a leader change.

use bytes::{BufMut, BytesMut};

use crate::primitives::{Encoding, put_tag};

/// A partition's current leader.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LeaderHint {
    pub id: i32,
    pub epoch: i32,
}

/// The address of a hinted leader.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Endpoint {
    pub id: i32,
    pub host: String,
    pub port: u16,
    pub rack: Option<String>,
}

impl LeaderHint {
    pub(crate) fn put_tagged(self, out: &mut BytesMut, tag: usize) {
        put_tag(out, tag, 9);
        out.put_i32(self.id);
        out.put_i32(self.epoch);
        out.put_u8(0);
    }
}

/// Ends a response with its tagged fields, of which the endpoints are number 0.
pub(crate) fn put_endpoints(out: &mut BytesMut, encoding: Encoding, endpoints: &[Endpoint]) {
    encoding.put_tag_count(out, usize::from(!endpoints.is_empty()));
    if endpoints.is_empty() {
        return;
    }
    let mut value = BytesMut::new();
    encoding.put_length(&mut value, endpoints.len());
    for endpoint in endpoints {
        value.put_i32(endpoint.id);
        encoding.put_string(&mut value, Some(&endpoint.host));
        value.put_i32(endpoint.port.into());
        encoding.put_string(&mut value, endpoint.rack.as_deref());
        encoding.put_tag_count(&mut value, 0);
    }
    put_tag(out, 0, value.len());
    out.put_slice(&value);
}
