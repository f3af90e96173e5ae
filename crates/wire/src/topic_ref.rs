//! How Produce and Fetch messages refer to a topic.

use bytes::{BufMut, BytesMut};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use crate::primitives::Encoding;

/// From this version of both APIs on, topics go by their ids.
pub const TOPIC_IDS_SINCE: i16 = 13;

/// A topic as a request refers to it. The response refers to it in the same way.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum TopicRef {
    Name(StrBytes),
    Id(Uuid),
}

impl TopicRef {
    /// Takes whichever of the two a message in `version` has.
    pub fn new(version: i16, name: &StrBytes, id: Uuid) -> Self {
        if version >= TOPIC_IDS_SINCE { Self::Id(id) } else { Self::Name(name.clone()) }
    }

    pub(crate) fn put(&self, out: &mut BytesMut, encoding: Encoding) {
        match self {
            Self::Name(name) => encoding.put_string(out, Some(name)),
            Self::Id(id) => out.put_slice(id.as_bytes()),
        }
    }
}
