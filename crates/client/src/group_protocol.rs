//! The bytes that consumers exchange through the coordinator: subscriptions and assignments.
//!
//! They come from other clients, so they are read here with every length checked against what is left.

use bytes::{Buf, Bytes};

use crate::error::Error;
use crate::partition::TopicPartition;

/// The protocol type of a group of consumers.
pub(crate) const CONSUMER: &str = "consumer";

/// Empty bytes are an empty assignment, which is what a member that the leader left out receives.
pub(crate) fn decode_assignment(mut bytes: Bytes) -> Result<Vec<TopicPartition>, Error> {
    if bytes.is_empty() {
        return Ok(Vec::new());
    }
    let assignment = bytes.try_get_i16().ok().and_then(|_version| get_partitions(&mut bytes));
    assignment.ok_or_else(|| Error::protocol("a group member's assignment is malformed"))
}

fn get_partitions(bytes: &mut Bytes) -> Option<Vec<TopicPartition>> {
    let mut partitions = Vec::new();
    for _ in 0..bytes.try_get_i32().ok()? {
        let topic = get_string(bytes)?;
        for _ in 0..bytes.try_get_i32().ok()? {
            partitions.push(TopicPartition::new(topic.clone(), bytes.try_get_i32().ok()?));
        }
    }
    Some(partitions)
}

fn get_string(bytes: &mut Bytes) -> Option<std::sync::Arc<str>> {
    let length = usize::try_from(bytes.try_get_i16().ok()?).ok()?;
    let string = std::str::from_utf8(bytes.get(..length)?).ok()?.into();
    bytes.advance(length);
    Some(string)
}
