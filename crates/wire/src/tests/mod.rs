//! Checks framing, the guard and the hand-written messages against `kafka-protocol`.

mod frames;
mod hot_paths;
mod layouts;
mod sample;

use bytes::{Buf, BytesMut};
use kafka_protocol::messages::ApiKey;

fn versions(key: i16) -> std::ops::RangeInclusive<i16> {
    let api = crate::api::find(key).unwrap();
    api.min..=api.max
}

fn versions_of(key: ApiKey) -> std::ops::RangeInclusive<i16> {
    versions(key as i16)
}

/// Returns the one frame in `out`, without its size prefix.
fn unframed(mut out: BytesMut) -> BytesMut {
    assert_eq!(out.get_i32() as usize, out.len(), "the size prefix");
    out
}
