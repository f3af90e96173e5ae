//! Validates one connection's batches, in a way that keeps compressed ones from holding up other connections.

use std::cell::RefCell;
use std::time::Duration;

use bytes::BytesMut;
use highwater_wire::batch::{BatchError, Codec, Header, ValidBatch, ValidationConfig, validate, validate_in};
use highwater_wire::compression::DecompressError;
use tokio::time::Instant;

use super::services::ApiServices;
use crate::decompression::Purpose;

/// At most this much is decompressed on the thread that serves the socket. Stock clients send no more by default.
const INLINE_BYTES: usize = 1 << 20;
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
    }

    /// An uncompressed batch never waits.
    pub async fn validate(
        &mut self,
        services: &ApiServices,
        mut records: BytesMut,
        rules: ValidationConfig,
    ) -> Result<ValidBatch, BatchError> {
        let inline_input = match Header::parse(&records).and_then(Header::codec) {
            Ok(Codec::None) | Err(_) => return validate(records, &rules),
            Ok(Codec::Snappy | Codec::Lz4) => INLINE_BYTES,
            // These build tables for each block, which takes time even if the block is empty.
            Ok(Codec::Gzip | Codec::Zstd) => 128 << 10,
        };
        if self.spent >= self.allowance {
            return Err(BatchError::RequestTooLarge(self.allowance));
        }
        let limit = rules.max_decompressed_bytes;
        let mut attempted = None;
        if !self.was_large && records.len() <= inline_input {
            if self.busy >= TURN {
                self.busy = Duration::ZERO;
                tokio::task::yield_now().await;
            }
            let began = Instant::now();
            attempted = BUFFER.with_borrow_mut(|buffer| attempt(&mut records, rules, limit.min(INLINE_BYTES), buffer));
            self.busy += began.elapsed();
        }
        if attempted.is_none() {
            let work = move |limit, buffer: &mut _| attempt(&mut records, rules, limit, buffer);
            attempted = Box::pin(services.decompression.run(Purpose::Write, limit, work)).await;
        }
        let (result, size) = attempted.unwrap_or((Err(DecompressError::TooLarge { limit }.into()), limit));
        self.spent = self.spent.saturating_add(size);
        self.was_large = size > INLINE_BYTES;
        result
    }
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
