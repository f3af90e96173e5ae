//! The errors of record batches, and Kafka's error code for each.

use kafka_protocol::ResponseError;

use crate::compression::DecompressError;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BatchError {
    #[error("there is no record batch, and each partition needs exactly one")]
    Missing,
    #[error("there is more than one record batch, and each partition needs exactly one")]
    Several,
    #[error("the batch is cut off after {0} bytes")]
    CutOff(usize),
    #[error("the batch declares a length of {0} bytes, which is less than its header")]
    Length(i32),
    #[error("the batch is in message format {0}, and only format 2 is supported")]
    Magic(i8),
    #[error("the batch has {size} bytes, and max.message.bytes is {limit}")]
    TooLarge { size: usize, limit: usize },
    #[error("the batch has {size} bytes in the topic's compression.type, and max.message.bytes is {limit}")]
    TooLargeRecompressed { size: usize, limit: usize },
    #[error("the batch's checksum is {stored:#010x}, but its contents give {computed:#010x}")]
    Checksum { stored: u32, computed: u32 },
    #[error("the batch names the unknown codec {0}")]
    UnknownCodec(u8),
    #[error("zstd needs version 7 or later of the Produce request")]
    ZstdNotAllowed,
    #[error(transparent)]
    Decompress(#[from] DecompressError),
    #[error("the request's batches together take more than {0} bytes when decompressed; send fewer at once")]
    RequestTooLarge(usize),
    #[error("a transactional batch must have a producer id")]
    TransactionWithoutProducer,
    #[error("a client may not write a control batch")]
    Control,
    #[error("a produced batch must have base offset 0, not {0}")]
    BaseOffset(i64),
    #[error("the batch declares {count} records and a last offset delta of {last_offset_delta}")]
    Count { count: i32, last_offset_delta: i32 },
    #[error("producer {id} has the invalid epoch {epoch} or sequence number {sequence}")]
    Producer { id: i64, epoch: i16, sequence: i32 },
    #[error("record {0} of the batch is malformed or missing")]
    Record(i32),
    #[error("bytes follow the {0} records that the batch declares")]
    Surplus(i32),
    #[error("record {index} of the batch has offset delta {delta}")]
    OffsetDelta { index: i32, delta: i32 },
    #[error("record {0} of the batch has no key, which a compacted topic needs")]
    NoKey(i32),
    #[error("record {index} of the batch has timestamp {timestamp}, and the topic accepts {earliest} to {latest}")]
    Timestamp { index: i32, timestamp: i64, earliest: i64, latest: i64 },
    #[error("a producer may not set the timestamp type to LogAppendTime")]
    TimestampType,
    /// Several records are invalid. This holds the errors of the first ones, in order.
    #[error("{}, and more records are at fault", .0[0])]
    Records(Vec<BatchError>),
}

impl BatchError {
    /// Returns the error code that Kafka sends to the producer.
    pub fn code(&self) -> ResponseError {
        match self {
            Self::CutOff(_) | Self::Length(_) | Self::Checksum { .. } => ResponseError::CorruptMessage,
            Self::TooLarge { .. }
            | Self::TooLargeRecompressed { .. }
            | Self::RequestTooLarge(_)
            | Self::Decompress(DecompressError::TooLarge { .. }) => ResponseError::MessageTooLarge,
            Self::UnknownCodec(_) | Self::ZstdNotAllowed => ResponseError::UnsupportedCompressionType,
            Self::Timestamp { .. } | Self::TimestampType => ResponseError::InvalidTimestamp,
            Self::Records(faults) if faults.iter().any(|fault| matches!(fault, Self::Timestamp { .. })) => {
                ResponseError::InvalidTimestamp
            }
            Self::Missing
            | Self::Records(_)
            | Self::Several
            | Self::Magic(_)
            | Self::Decompress(DecompressError::Malformed { .. })
            | Self::TransactionWithoutProducer
            | Self::Control
            | Self::BaseOffset(_)
            | Self::Count { .. }
            | Self::Producer { .. }
            | Self::Record(_)
            | Self::Surplus(_)
            | Self::OffsetDelta { .. }
            | Self::NoKey(_) => ResponseError::InvalidRecord,
        }
    }

    /// Returns whether the batch may be valid, and only exceeded the decompression limit.
    pub fn exceeds_decompression_limit(&self) -> bool {
        matches!(self, Self::Decompress(DecompressError::TooLarge { .. }))
    }

    /// Returns the errors of single records, each with the record's index in the batch.
    pub fn record_faults(&self) -> impl Iterator<Item = (i32, &Self)> {
        let faults = if let Self::Records(faults) = self { faults } else { std::slice::from_ref(self) };
        faults.iter().filter_map(|fault| Some((fault.record_index()?, fault)))
    }

    /// Returns the index of the invalid record, if the error is about a single one.
    fn record_index(&self) -> Option<i32> {
        match *self {
            Self::Record(index)
            | Self::NoKey(index)
            | Self::OffsetDelta { index, .. }
            | Self::Timestamp { index, .. } => Some(index),
            _ => None,
        }
    }
}
