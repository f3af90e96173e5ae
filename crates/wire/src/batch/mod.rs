//! Record batches in Kafka's v2 format, which is the same in requests, in responses and on disk.
//!
//! [`Header`] and [`batches`] read batches in place. [`validate`] checks a producer's batch on the leader. [`records`]
//! and [`Payload`] read records, [`BatchBuilder`] writes them, and [`retain`] removes some. A [`Marker`]
//! ends a transaction.

mod build;
mod error;
mod header;
mod marker;
mod record;
#[cfg(test)]
mod tests;
mod validate;
mod varint;

pub use build::{BatchBuilder, retain, stamp_producer};
pub use error::BatchError;
pub use header::{Batch, Batches, CRC_START, HEADER_BYTES, Header, NO_SEQUENCE, NO_TIMESTAMP, Producer, batches};
pub use marker::{MAX_MARKER_BYTES, Marker};
pub use record::{Headers, Payload, Record, RecordHeader, RecordRef, RecordRefs, Records, records};
pub use validate::{DEFAULT_MAX_DECOMPRESSED_BYTES, ValidBatch, ValidationConfig, validate, validate_in};

pub use crate::compression::{Codec, Compression};
