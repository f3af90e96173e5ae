//! One batch, from its first record to its outcome.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use highwater_wire::batch::{BatchBuilder, Producer as Sequence, stamp_producer};
use highwater_wire::compression::Codec;
use tokio::time::Instant;

use super::delivery::{Delivery, Outcome, SendCause, SendError};

/// A serialized record.
#[derive(Clone, Copy)]
pub(super) struct Entry<'a> {
    pub timestamp: i64,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: &'a [(&'a [u8], Option<&'a [u8]>)],
    /// The number of the transaction that was open when it was sent.
    pub transaction: Option<u64>,
}

pub(super) struct Batch {
    /// The batch's position in its partition's send order.
    pub serial: u64,
    pub created: Instant,
    pub records: i32,
    /// The size before compression, which is what `buffer.memory` counts.
    pub size: usize,
    /// Whether a flush wants it sent without lingering.
    pub urgent: bool,
    pub attempts: usize,
    pub sequence: Option<Sequence>,
    /// Whether some attempt may have reached the log.
    pub may_be_stored: bool,
    pub outcome: Arc<Outcome>,
    body: Body,
}

enum Body {
    Open(BatchBuilder),
    Encoded(Bytes, Sequence),
}

impl Entry<'_> {
    /// Returns an upper bound on what the record adds to any batch.
    pub fn size_bound(&self) -> usize {
        // The longest varints: the record's length, attributes, two deltas, and the lengths of key, value and headers.
        const FRAMING: usize = 5 + 1 + 10 + 5 + 3 * 5;
        const HEADER_FRAMING: usize = 2 * 5;
        let length = |bytes: Option<&[u8]>| bytes.map_or(0, <[u8]>::len);
        let headers = self.headers.iter().map(|(name, value)| HEADER_FRAMING + name.len() + length(*value));
        FRAMING + length(self.key) + length(self.value) + headers.sum::<usize>()
    }
}

impl Batch {
    pub fn new(serial: u64, capacity: usize, now: Instant) -> Self {
        Self {
            serial,
            created: now,
            records: 0,
            size: 0,
            urgent: false,
            attempts: 0,
            sequence: None,
            may_be_stored: false,
            outcome: Outcome::new(),
            body: Body::Open(BatchBuilder::with_capacity(capacity)),
        }
    }

    /// Adds the record if the batch has never been sent and has space. An empty batch takes a record of any size.
    #[inline]
    pub fn try_append(&mut self, entry: &Entry<'_>, limit: usize) -> Option<Delivery> {
        let (Body::Open(builder), 0) = (&mut self.body, self.attempts) else { return None };
        let headers = entry.headers.iter().copied();
        let exact_size = || builder.record_size(entry.timestamp, entry.key, entry.value, headers.clone());
        if !builder.is_empty() && builder.size() + entry.size_bound() > limit && builder.size() + exact_size() > limit {
            return None;
        }
        builder.append(entry.timestamp, entry.key, entry.value, headers);
        self.size = builder.size();
        self.records += 1;
        Some(Delivery::new(self.outcome.clone(), self.records - 1))
    }

    /// Makes the batch part of its producer's transaction. This must come before it is first encoded.
    pub fn set_transactional(&mut self) {
        if let Body::Open(builder) = &mut self.body {
            builder.set_transactional();
        }
    }

    /// Closes the batch and returns its bytes. Compression happens here, once, and outside the producer's lock.
    pub fn encode(&mut self, codec: Codec) -> Bytes {
        let sequence = self.sequence.unwrap_or(Sequence::NONE);
        let bytes = match std::mem::replace(&mut self.body, Body::Encoded(Bytes::new(), sequence)) {
            Body::Open(builder) => builder.finish(codec, sequence).freeze(),
            Body::Encoded(bytes, encoded_with) if encoded_with == sequence => bytes,
            Body::Encoded(bytes, _) => {
                let mut bytes = BytesMut::from(bytes);
                stamp_producer(&mut bytes, sequence);
                bytes.freeze()
            }
        };
        self.body = Body::Encoded(bytes.clone(), sequence);
        bytes
    }
}

/// Resolves the batch's futures even if the runtime shuts down while it is unsent or in flight.
impl Drop for Batch {
    fn drop(&mut self) {
        self.outcome.resolve(Err(SendError::new(SendCause::Closed, self.attempts > 0)));
    }
}
