//! A hand-written codec for Fetch, whose messages may list thousands of partitions many times a second.

mod request;
mod response;

pub use self::request::{PartitionRequest, Request, TopicList};
pub use self::response::{
    AbortedTransaction, EpochEnd, Offsets, PartitionResponse, ResponseHeader, Row, write_response,
};
use crate::primitives::Encoding;
pub use crate::topic_ref::{TOPIC_IDS_SINCE, TopicRef};

/// The first version that has the consumer's rack and the preferred read replica.
pub const RACKS_SINCE: i16 = 11;

fn encoding(version: i16) -> Encoding {
    Encoding { flexible: version >= 12 }
}
