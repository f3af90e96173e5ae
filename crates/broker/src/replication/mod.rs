//! The gRPC streams that carry records from leaders to followers: one for each pair of brokers and direction.

mod convert;
mod outbox;
mod serve;
mod uplink;
mod upstream;

use bytes::Bytes;
use highwater_metadata::Offset;

pub use self::convert::{decode_partition, encode_partition};
pub use self::outbox::{Lane, Outbox};
pub use self::serve::serve;
pub use self::uplink::Uplink;
pub use self::upstream::Upstreams;
use crate::replica::messages::{Marks, Mismatch};

/// What a leader sends under one subscription.
pub enum Update {
    /// `chunks` hold whole batches, and go on from `from`.
    Records {
        from: Offset,
        chunks: Vec<Bytes>,
        marks: Marks,
    },
    Mismatch(Mismatch),
    /// Why the leader cannot read what the follower needs. It ends the subscription.
    Unavailable(String),
}
