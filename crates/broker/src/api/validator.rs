//! Validates and recompresses one connection's batches, in a way that keeps them from holding up other connections.

use std::cell::RefCell;
use std::time::Duration;

use bytes::BytesMut;
use highwater_metadata::settings::CompressionType;
use highwater_wire::batch::{
    BatchError, Codec, Compression, Header, ValidBatch, ValidationConfig, validate, validate_in,
};
use highwater_wire::compression::DecompressError;
use tokio::time::Instant;

use super::services::ApiServices;
use crate::decompression::Purpose;

/// At most this much is decompressed on the thread that serves the socket. Stock clients send no more by default.
const INLINE_BYTES: usize = 1 << 20;
/// At most this much is compressed on that thread, and only at a codec's default level.
const INLINE_COMPRESSION_BYTES: usize = 64 << 10;
/// A connection yields to the others after it has decompressed for this long.
const TURN: Duration = Duration::from_micros(500);
/// When decompressed, the batches of one request may take this multiple of the limit for one batch, plus the next
/// multiple of the request's size.
const BATCHES_PER_REQUEST: usize = 4;
const RATIO_PER_REQUEST: usize = 32;

thread_local! {
    static BUFFER: RefCell<Vec<u8>> = RefCell::new(Vec::with_capacity(INLINE_BYTES + 1));
}

#[derive(Default)]
pub struct Validator {
    /// How much the current request's batches may take when decompressed, and how much they have taken.
    allowance: usize,
    spent: usize,
    /// The size of the current request's recompressed batches, which do not share the request's buffer.
    copied: usize,
    /// The time spent decompressing inline since the last yield.
    busy: Duration,
    /// Whether the last compressed batch was too large to be inline. The next is then likely to be so too.
    was_large: bool,
}

/// The result of a validation, and the number of bytes that it decompressed.
type Attempt = (Result<ValidBatch, BatchError>, usize);

impl Validator {
    pub fn begin_request(&mut self, services: &ApiServices, size: usize) {
        let for_size = size.saturating_mul(RATIO_PER_REQUEST);
        self.allowance =
            services.config.max_decompressed_bytes.saturating_mul(BATCHES_PER_REQUEST).saturating_add(for_size);
        self.spent = 0;
        self.copied = 0;
    }

    /// Returns the memory that recompression has added to the current request.
    pub fn copied_bytes(&self) -> usize {
        self.copied
    }

    /// A batch that comes and stays uncompressed never waits.
    pub async fn validate(
        &mut self,
        services: &ApiServices,
        mut records: BytesMut,
        rules: ValidationConfig,
    ) -> Result<ValidBatch, BatchError> {
        let Ok(codec) = Header::parse(&records).and_then(Header::codec) else { return validate(records, &rules) };
        let target = rules.compression.filter(|target| target.codec != codec);
        let inline_input = match codec {
            Codec::None if target.is_none() => return validate(records, &rules),
            Codec::None | Codec::Snappy | Codec::Lz4 => INLINE_BYTES,
            // These build tables for each block, which takes time even if the block is empty.
            Codec::Gzip | Codec::Zstd => 128 << 10,
        };
        let (purpose, inline_bytes) = match target.filter(|target| target.codec != Codec::None) {
            None => (Purpose::Write, INLINE_BYTES),
            Some(target) if target.has_default_level() => (Purpose::Recompression, INLINE_COMPRESSION_BYTES),
            Some(_) => (Purpose::Recompression, 0),
        };
        if self.spent >= self.allowance {
            return Err(BatchError::RequestTooLarge(self.allowance));
        }
        let limit = rules.max_decompressed_bytes;
        if target.is_some() && self.copied >= limit {
            return Err(BatchError::RequestTooLarge(limit));
        }
        let mut attempted = None;
        if !self.was_large && records.len() <= inline_input.min(inline_bytes) {
            if self.busy >= TURN {
                self.busy = Duration::ZERO;
                tokio::task::yield_now().await;
            }
            let began = Instant::now();
            attempted = BUFFER.with_borrow_mut(|buffer| attempt(&mut records, rules, limit.min(inline_bytes), buffer));
            self.busy += began.elapsed();
        }
        if attempted.is_none() {
            let work = move |limit, buffer: &mut _| attempt(&mut records, rules, limit, buffer);
            attempted = Box::pin(services.decompression.run(purpose, limit, work)).await;
        }
        let (result, size) = attempted.unwrap_or((Err(DecompressError::TooLarge { limit }.into()), limit));
        self.spent = self.spent.saturating_add(size);
        self.was_large = size > inline_bytes;
        if let (Some(_), Ok(batch)) = (target, &result) {
            self.copied += batch.header().size();
        }
        result
    }
}

/// Returns what a topic's batches are recompressed with, if anything.
pub fn compression(setting: CompressionType) -> Option<Compression> {
    let (codec, level) = match setting {
        CompressionType::Producer => return None,
        CompressionType::Uncompressed => (Codec::None, 0),
        CompressionType::Gzip(level) => (Codec::Gzip, level),
        CompressionType::Snappy => (Codec::Snappy, 0),
        CompressionType::Lz4(level) => (Codec::Lz4, level),
        CompressionType::Zstd(level) => (Codec::Zstd, level),
    };
    Some(Compression::new(codec, level))
}

/// Returns `None` if the records take more than `limit` bytes.
fn attempt(records: &mut BytesMut, rules: ValidationConfig, limit: usize, buffer: &mut Vec<u8>) -> Option<Attempt> {
    buffer.clear();
    match validate_in(records, &ValidationConfig { max_decompressed_bytes: limit, ..rules }, buffer) {
        Err(error) if error.exceeds_decompression_limit() => None,
        // A codec does not report how far it got before it failed, so the whole limit is charged.
        result @ Err(BatchError::Decompress(_)) => Some((result, limit)),
        result => Some((result, buffer.len())),
    }
}
