//! Builds record batches: new ones record by record, and compacted ones from the retained records of another.

use bytes::{Bytes, BytesMut};

use super::header::{MAGIC, at, flag, put, seal};
use super::{Batch, BatchError, Codec, HEADER_BYTES, NO_TIMESTAMP, Producer, RecordRef, ValidBatch, varint};

/// Collects records into a batch with base offset 0, as a producer sends it.
#[derive(Clone, Debug)]
pub struct BatchBuilder {
    /// Room for the header, then the records.
    bytes: Vec<u8>,
    count: i32,
    base_timestamp: i64,
    max_timestamp: i64,
    /// The attributes other than the codec.
    pub(super) flags: u8,
}

/// Gives a finished batch another producer id, epoch or sequence number.
///
/// # Panics
///
/// If `batch` is shorter than a header.
pub fn stamp_producer(batch: &mut [u8], producer: Producer) {
    put(batch, at::PRODUCER_ID, producer.id.to_be_bytes());
    put(batch, at::PRODUCER_EPOCH, producer.epoch.to_be_bytes());
    put(batch, at::BASE_SEQUENCE, producer.base_sequence.to_be_bytes());
    seal(batch);
}

/// Returns `batch` with only the records that `keep` accepts, or `None` if it accepts all. The result covers the same
/// offsets and has the same epoch, producer and codec, so the records keep their offsets and sequence numbers.
pub fn retain(
    batch: Batch<'_>,
    decompressed_limit: usize,
    mut keep: impl FnMut(&RecordRef<'_>) -> bool,
) -> Result<Option<Vec<u8>>, BatchError> {
    let mut count = 0_i32;
    let mut max_timestamp = NO_TIMESTAMP;
    let kept = batch.payload(decompressed_limit)?.retain(|record| {
        let stays = keep(record);
        if stays {
            count += 1;
            max_timestamp = max_timestamp.max(record.timestamp);
        }
        stays
    })?;
    if count == batch.record_count() {
        return Ok(None);
    }
    let mut bytes = batch.bytes()[..HEADER_BYTES].to_vec();
    put(&mut bytes, at::RECORD_COUNT, count.to_be_bytes());
    if count == 0 {
        bytes[at::FLAGS] &= !flag::CODEC;
    } else {
        put(&mut bytes, at::MAX_TIMESTAMP, max_timestamp.to_be_bytes());
        batch.codec()?.compress(&kept, &mut bytes);
    }
    seal(&mut bytes);
    Ok(Some(bytes))
}

impl BatchBuilder {
    pub fn new() -> Self {
        Self::with_capacity(HEADER_BYTES)
    }

    pub fn with_capacity(bytes: usize) -> Self {
        let mut bytes = Vec::with_capacity(bytes.max(HEADER_BYTES));
        bytes.resize(HEADER_BYTES, 0);
        Self { bytes, count: 0, base_timestamp: NO_TIMESTAMP, max_timestamp: NO_TIMESTAMP, flags: 0 }
    }

    /// Makes the batch part of its producer's transaction.
    pub fn set_transactional(&mut self) {
        self.flags |= flag::TRANSACTIONAL;
    }

    /// Gives a batch without records a delete horizon, which takes the place of the base timestamp.
    pub(super) fn set_delete_horizon(&mut self, horizon: i64) {
        self.flags |= flag::DELETE_HORIZON;
        self.base_timestamp = horizon;
    }

    pub fn record_count(&self) -> i32 {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Returns the size of the batch so far, before compression.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// Returns the number of bytes that [`append`](Self::append) with the same arguments would add to
    /// [`size`](Self::size).
    #[inline]
    pub fn record_size<'h>(
        &self,
        timestamp: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: impl IntoIterator<Item = (&'h [u8], Option<&'h [u8]>)>,
    ) -> usize {
        let (size, _) = self.measure(timestamp, key, value, headers.into_iter());
        varint::size(size as i64) + size
    }

    /// Adds a record. Pass `[]` for no headers.
    #[inline]
    pub fn append<'h>(
        &mut self,
        timestamp: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: impl IntoIterator<Item = (&'h [u8], Option<&'h [u8]>), IntoIter: Clone>,
    ) {
        self.base_timestamp = self.base_timestamp_for(timestamp);
        let headers = headers.into_iter();
        let (size, header_count) = self.measure(timestamp, key, value, headers.clone());
        let bytes = &mut self.bytes;
        bytes.reserve(varint::size(size as i64) + size);
        varint::put(bytes, size as i64);
        bytes.push(0);
        varint::put(bytes, timestamp.wrapping_sub(self.base_timestamp));
        varint::put(bytes, self.count.into());
        varint::put_bytes(bytes, key);
        varint::put_bytes(bytes, value);
        varint::put(bytes, header_count);
        for (key, value) in headers {
            varint::put_bytes(bytes, Some(key));
            varint::put_bytes(bytes, value);
        }
        self.count += 1;
        self.max_timestamp = self.max_timestamp.max(timestamp);
    }

    /// Compresses the records, and returns the finished batch.
    ///
    /// # Panics
    ///
    /// If the batch has grown to 2 GiB, which its length field cannot express.
    pub fn finish(self, codec: Codec, producer: Producer) -> BytesMut {
        let mut bytes = self.bytes;
        if codec != Codec::None {
            let mut compressed = vec![0; HEADER_BYTES];
            codec.compress(&bytes[HEADER_BYTES..], &mut compressed);
            bytes = compressed;
        }
        put(&mut bytes, at::LEADER_EPOCH, (-1_i32).to_be_bytes());
        bytes[at::MAGIC] = MAGIC;
        bytes[at::FLAGS] = codec as u8 | self.flags;
        put(&mut bytes, at::LAST_OFFSET_DELTA, (self.count - 1).to_be_bytes());
        put(&mut bytes, at::BASE_TIMESTAMP, self.base_timestamp.to_be_bytes());
        put(&mut bytes, at::MAX_TIMESTAMP, self.max_timestamp.to_be_bytes());
        put(&mut bytes, at::RECORD_COUNT, self.count.to_be_bytes());
        stamp_producer(&mut bytes, producer);
        Bytes::from(bytes).into()
    }

    /// Finishes a batch that a broker appends to its own log, where it needs no validation.
    ///
    /// # Panics
    ///
    /// If the batch has no record.
    pub fn finish_valid(self, producer: Producer) -> ValidBatch {
        assert!(!self.is_empty(), "a batch that is appended has a record");
        ValidBatch(self.finish(Codec::None, producer))
    }

    /// Returns the base timestamp that the batch has once a record with this timestamp is added.
    #[inline]
    fn base_timestamp_for(&self, timestamp: i64) -> i64 {
        if self.is_empty() && self.flags & flag::DELETE_HORIZON == 0 { timestamp } else { self.base_timestamp }
    }

    /// Returns the size of a record without its length field, and the number of its headers.
    #[inline]
    fn measure<'h>(
        &self,
        timestamp: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: impl Iterator<Item = (&'h [u8], Option<&'h [u8]>)>,
    ) -> (usize, i64) {
        let timestamp_delta = timestamp.wrapping_sub(self.base_timestamp_for(timestamp));
        let mut size = 1 + varint::size(timestamp_delta) + varint::size(self.count.into());
        let mut header_count = 0;
        size += varint::size_of_bytes(key) + varint::size_of_bytes(value);
        for (key, value) in headers {
            size += varint::size_of_bytes(Some(key)) + varint::size_of_bytes(value);
            header_count += 1;
        }
        (size + varint::size(header_count), header_count)
    }
}

impl Default for BatchBuilder {
    fn default() -> Self {
        Self::new()
    }
}
