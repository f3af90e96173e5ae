//! A record that was read, and the deserializers that give its key and value their types.

use bytes::Bytes;

use crate::partition::TopicPartition;
use crate::{BoxError, Raw};

/// A record from a partition's log.
///
/// As [`Bytes`], its key and value share the memory of the whole fetch. Copy the few that you keep for long.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConsumerRecord<K = Bytes, V = Bytes> {
    /// The record's topic and partition.
    pub partition: TopicPartition,
    /// The record's offset.
    pub offset: i64,
    /// The timestamp in milliseconds since 1970, or -1 if there is none.
    pub timestamp: i64,
    /// The key. A null key differs from an empty one.
    pub key: Option<K>,
    /// The value. A null value is a tombstone.
    pub value: Option<V>,
    /// The headers, in order. Names may repeat.
    pub headers: Vec<Header>,
}

/// One header of a record.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Header {
    /// The header's name. It should be UTF-8, but brokers do not enforce that.
    pub name: Bytes,
    /// The header's value.
    pub value: Option<Bytes>,
}

/// Turns the bytes of a key or value into a type. It is not called for a null.
pub trait Deserializer {
    /// The type that it makes.
    type Output;

    /// Reads one key or value.
    fn deserialize(&self, topic: &str, bytes: Bytes) -> Result<Self::Output, BoxError>;
}

/// Deserializes UTF-8 into a [`String`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Utf8;

impl Deserializer for Raw {
    type Output = Bytes;

    fn deserialize(&self, _: &str, bytes: Bytes) -> Result<Bytes, BoxError> {
        Ok(bytes)
    }
}

impl Deserializer for Utf8 {
    type Output = String;

    fn deserialize(&self, _: &str, bytes: Bytes) -> Result<String, BoxError> {
        Ok(std::str::from_utf8(&bytes)?.to_owned())
    }
}
