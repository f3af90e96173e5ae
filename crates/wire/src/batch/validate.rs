//! Validates a producer's batch before the leader appends it, like Kafka's `LogValidator`.

use bytes::{Bytes, BytesMut};

use super::header::{at, flag, put, seal};
use super::{Batch, BatchError, Codec, Compression, HEADER_BYTES, Header, NO_TIMESTAMP, Producer};

/// A compressed batch of the default size limit may grow a hundredfold and more, but cannot exhaust the memory.
pub const DEFAULT_MAX_DECOMPRESSED_BYTES: usize = 128 << 20;

/// Validation of a batch stops after this many invalid records.
const MAX_RECORD_FAULTS: usize = 1000;

/// The limits that a topic and a request set on a batch. The default allows every well-formed batch.
#[derive(Clone, Copy, Debug)]
pub struct ValidationConfig {
    /// `max.message.bytes`.
    pub max_bytes: usize,
    pub max_decompressed_bytes: usize,
    /// Whether the topic is compacted.
    pub keys_required: bool,
    /// False before version 7 of Produce.
    pub zstd_allowed: bool,
    /// How the topic stores its batches, or `None` for as they come. A batch that has the codec already is left alone.
    pub compression: Option<Compression>,
    /// Whether `now` replaces the producer's timestamps.
    pub log_append_time: bool,
    /// The leader's clock, in milliseconds since the Unix epoch.
    pub now: i64,
    /// `message.timestamp.before.max.ms`.
    pub timestamp_before_max_ms: i64,
    /// `message.timestamp.after.max.ms`.
    pub timestamp_after_max_ms: i64,
}

/// A single batch that passed [`validate`], or that the broker has built itself.
#[derive(Clone, Debug)]
pub struct ValidBatch(pub(super) BytesMut);

/// Checks one partition's data from a Produce request, in place. A wrong max timestamp is corrected. The batch is copied
/// only if it has to be recompressed.
pub fn validate(mut records: BytesMut, rules: &ValidationConfig) -> Result<ValidBatch, BatchError> {
    validate_in(&mut records, rules, &mut Vec::new())
}

/// Like [`validate`], but decompresses into `scratch`. After an error `records` is unchanged, so that it can be retried
/// with a higher limit.
pub fn validate_in(
    records: &mut BytesMut,
    rules: &ValidationConfig,
    scratch: &mut Vec<u8>,
) -> Result<ValidBatch, BatchError> {
    if records.is_empty() {
        return Err(BatchError::Missing);
    }
    let batch = Batch::parse(records)?;
    if batch.size() < records.len() {
        return Err(BatchError::Several);
    }
    if batch.size() > rules.max_bytes {
        return Err(BatchError::TooLarge { size: batch.size(), limit: rules.max_bytes });
    }
    batch.verify_crc()?;
    check_header(batch.header(), rules)?;
    let max_timestamp = check_records(batch, rules, scratch)?;
    let is_max_timestamp_wrong = max_timestamp != batch.max_timestamp();
    let codec = batch.codec()?;
    if let Some(compression) = rules.compression.filter(|compression| compression.codec != codec) {
        let plain = if codec == Codec::None { &records[HEADER_BYTES..] } else { &scratch[..] };
        *records = recompress(&records[..HEADER_BYTES], plain, compression, rules.max_bytes)?;
    }
    if rules.log_append_time {
        records[at::FLAGS] |= flag::LOG_APPEND_TIME;
        put(records, at::MAX_TIMESTAMP, rules.now.to_be_bytes());
        seal(records);
    } else if is_max_timestamp_wrong {
        put(records, at::MAX_TIMESTAMP, max_timestamp.to_be_bytes());
        seal(records);
    }
    Ok(ValidBatch(std::mem::take(records)))
}

impl Default for ValidationConfig {
    fn default() -> Self {
        Self {
            max_bytes: usize::MAX,
            max_decompressed_bytes: DEFAULT_MAX_DECOMPRESSED_BYTES,
            keys_required: false,
            zstd_allowed: true,
            compression: None,
            log_append_time: false,
            now: 0,
            timestamp_before_max_ms: i64::MAX,
            timestamp_after_max_ms: i64::MAX,
        }
    }
}

impl ValidBatch {
    #[inline]
    pub fn header(&self) -> Header<'_> {
        Header::trusted(&self.0)
    }

    #[inline]
    pub fn batch(&self) -> Batch<'_> {
        Batch::trusted(&self.0)
    }

    /// Sets the batch's base offset and leader epoch. The CRC does not cover these fields.
    #[inline]
    pub fn stamp(mut self, base_offset: i64, leader_epoch: i32) -> Bytes {
        put(&mut self.0, at::BASE_OFFSET, base_offset.to_be_bytes());
        put(&mut self.0, at::LEADER_EPOCH, leader_epoch.to_be_bytes());
        self.0.freeze()
    }
}

/// Returns a batch of the `plain` records. Of the header, only the codec, the length and the checksum change.
fn recompress(header: &[u8], plain: &[u8], compression: Compression, limit: usize) -> Result<BytesMut, BatchError> {
    let check = |size| if size > limit { Err(BatchError::TooLargeRecompressed { size, limit }) } else { Ok(()) };
    if compression.codec == Codec::None {
        check(header.len() + plain.len())?;
    }
    let mut bytes = header.to_vec();
    compression.compress(plain, &mut bytes);
    check(bytes.len())?;
    bytes[at::FLAGS] = bytes[at::FLAGS] & !flag::CODEC | compression.codec as u8;
    seal(&mut bytes);
    bytes.shrink_to_fit();
    Ok(Bytes::from(bytes).into())
}

fn check_header(header: Header<'_>, rules: &ValidationConfig) -> Result<(), BatchError> {
    let count = header.record_count();
    let last_offset_delta = header.last_offset_delta();
    if header.is_control() {
        return Err(BatchError::Control);
    }
    if header.is_transactional() && header.producer().is_none() {
        return Err(BatchError::TransactionWithoutProducer);
    }
    if header.is_log_append_time() {
        return Err(BatchError::TimestampType);
    }
    if header.codec()? == Codec::Zstd && !rules.zstd_allowed {
        return Err(BatchError::ZstdNotAllowed);
    }
    if header.base_offset() != 0 {
        return Err(BatchError::BaseOffset(header.base_offset()));
    }
    if count < 1 || last_offset_delta != count - 1 {
        return Err(BatchError::Count { count, last_offset_delta });
    }
    match header.producer() {
        Some(Producer { id, epoch, base_sequence }) if epoch < 0 || base_sequence < 0 => {
            Err(BatchError::Producer { id, epoch, sequence: base_sequence })
        }
        _ => Ok(()),
    }
}

/// Returns the largest timestamp.
fn check_records(batch: Batch<'_>, rules: &ValidationConfig, scratch: &mut Vec<u8>) -> Result<i64, BatchError> {
    let (earliest, latest) = if rules.log_append_time {
        (i64::MIN, i64::MAX)
    } else {
        (
            rules.now.saturating_sub(rules.timestamp_before_max_ms),
            rules.now.saturating_add(rules.timestamp_after_max_ms),
        )
    };
    let mut max_timestamp = NO_TIMESTAMP;
    let mut faults = Vec::new();
    for (index, record) in (0..).zip(batch.records_in(rules.max_decompressed_bytes, scratch)?) {
        let record = record?;
        let timestamp = record.timestamp;
        let fault = if record.offset_delta != index {
            BatchError::OffsetDelta { index, delta: record.offset_delta }
        } else if rules.keys_required && record.key.is_none() {
            BatchError::NoKey(index)
        } else if (timestamp < earliest || timestamp > latest) && timestamp != NO_TIMESTAMP {
            BatchError::Timestamp { index, timestamp, earliest, latest }
        } else {
            max_timestamp = max_timestamp.max(timestamp);
            continue;
        };
        faults.push(fault);
        if faults.len() == MAX_RECORD_FAULTS {
            break;
        }
    }
    match faults.len() {
        0 => Ok(max_timestamp),
        1 => Err(faults.remove(0)),
        _ => Err(BatchError::Records(faults)),
    }
}
