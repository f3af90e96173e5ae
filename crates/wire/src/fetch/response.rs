//! Writes everything of a Fetch response but the records, which go from the log's files to the socket.

use bytes::{BufMut, BytesMut};

use super::{RACKS_SINCE, TopicRef, encoding};
use crate::hint::put_endpoints;
use crate::primitives::{put_tag, write_frame};
use crate::{Endpoint, LeaderHint, WireError};

/// The size of a [`Row::Idle`] in flexible versions.
const IDLE_ROW_BYTES: usize = 37;

/// What a response has before its topics.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ResponseHeader {
    pub correlation_id: i32,
    pub version: i16,
    pub error_code: i16,
    pub session_id: i32,
}

/// One partition of a response.
#[derive(Debug, Clone, Copy)]
pub enum Row<'a> {
    /// A partition that has nothing to tell but its offsets.
    Idle {
        index: i32,
        offsets: &'a Offsets,
    },
    Full(&'a PartitionResponse),
}

/// The outcome for one partition.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PartitionResponse {
    pub index: i32,
    pub error_code: i16,
    pub offsets: Offsets,
    /// The aborted transactions that overlap the records. Only a `read_committed` consumer gets them.
    pub aborted_transactions: Vec<AbortedTransaction>,
    /// The broker that the consumer should read from instead.
    pub preferred_read_replica: Option<i32>,
    pub diverging_epoch: Option<EpochEnd>,
    pub current_leader: Option<LeaderHint>,
    /// How many bytes of records the caller will splice in.
    pub records_len: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Offsets {
    pub high_watermark: i64,
    pub last_stable: i64,
    pub log_start: i64,
}

/// A consumer skips this producer's transactional batches from `first_offset` up to its next abort marker.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AbortedTransaction {
    pub producer_id: i64,
    pub first_offset: i64,
}

/// The diverging epoch: the last that the fetcher's log shares with the leader's, and its end offset.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct EpochEnd {
    pub epoch: i32,
    pub end_offset: i64,
}

impl Offsets {
    pub const UNKNOWN: Self = Self { high_watermark: -1, last_stable: -1, log_start: -1 };
}

impl PartitionResponse {
    /// Returns a response with this error code, no records, and everything else unknown.
    pub fn new(index: i32, error_code: i16) -> Self {
        Self {
            index,
            error_code,
            offsets: Offsets::UNKNOWN,
            aborted_transactions: Vec::new(),
            preferred_read_replica: None,
            diverging_epoch: None,
            current_leader: None,
            records_len: 0,
        }
    }
}

/// Appends a response frame without its records to `out`, leaving out what its version lacks.
///
/// The size prefix counts the records. For each row that has any, this returns the position in `out` that they go
/// before.
pub fn write_response<'a>(
    out: &mut BytesMut,
    header: ResponseHeader,
    topics: impl ExactSizeIterator<Item = (&'a TopicRef, impl ExactSizeIterator<Item = Row<'a>>)>,
    endpoints: &[Endpoint],
) -> Result<Vec<usize>, WireError> {
    let version = header.version;
    let encoding = encoding(version);
    let mut positions = Vec::new();
    write_frame(out, |out| {
        out.put_i32(header.correlation_id);
        encoding.put_tag_count(out, 0);
        out.put_i32(0); // Throttle time.
        if version >= 7 {
            out.put_i16(header.error_code);
            out.put_i32(header.session_id);
        }
        encoding.put_length(out, topics.len());
        let mut spliced = 0;
        for (key, rows) in topics {
            key.put(out, encoding);
            encoding.put_length(out, rows.len());
            out.reserve(rows.len() * IDLE_ROW_BYTES);
            for row in rows {
                match row {
                    Row::Idle { index, offsets } if encoding.flexible => {
                        out.extend_from_slice(&flexible_idle_row(index, offsets));
                    }
                    Row::Idle { index, offsets } => {
                        let partition = PartitionResponse { offsets: *offsets, ..PartitionResponse::new(index, 0) };
                        put_before_records(out, version, &partition);
                    }
                    Row::Full(partition) => {
                        put_before_records(out, version, partition);
                        if partition.records_len > 0 {
                            positions.push(out.len());
                            spliced += partition.records_len;
                        }
                        if encoding.flexible {
                            put_tagged_fields(out, version, partition);
                        }
                    }
                }
            }
            encoding.put_tag_count(out, 0);
        }
        put_endpoints(out, encoding, if version >= 16 { endpoints } else { &[] });
        Ok(spliced)
    })?;
    Ok(positions)
}

#[inline]
fn flexible_idle_row(index: i32, offsets: &Offsets) -> [u8; IDLE_ROW_BYTES] {
    let mut row = [0; IDLE_ROW_BYTES];
    row[..4].copy_from_slice(&index.to_be_bytes());
    row[6..14].copy_from_slice(&offsets.high_watermark.to_be_bytes());
    row[14..22].copy_from_slice(&offsets.last_stable.to_be_bytes());
    row[22..30].copy_from_slice(&offsets.log_start.to_be_bytes());
    // No aborted transactions, no preferred read replica, no records and no tagged fields.
    row[30..].copy_from_slice(&[1, 0xff, 0xff, 0xff, 0xff, 1, 0]);
    row
}

fn put_before_records(out: &mut BytesMut, version: i16, partition: &PartitionResponse) {
    let encoding = encoding(version);
    out.put_i32(partition.index);
    out.put_i16(partition.error_code);
    out.put_i64(partition.offsets.high_watermark);
    out.put_i64(partition.offsets.last_stable);
    if version >= 5 {
        out.put_i64(partition.offsets.log_start);
    }
    encoding.put_length(out, partition.aborted_transactions.len());
    for aborted in &partition.aborted_transactions {
        out.put_i64(aborted.producer_id);
        out.put_i64(aborted.first_offset);
        encoding.put_tag_count(out, 0);
    }
    if version >= RACKS_SINCE {
        out.put_i32(partition.preferred_read_replica.unwrap_or(-1));
    }
    encoding.put_length(out, partition.records_len);
}

fn put_tagged_fields(out: &mut BytesMut, version: i16, partition: &PartitionResponse) {
    let encoding = encoding(version);
    let count = usize::from(partition.diverging_epoch.is_some()) + usize::from(partition.current_leader.is_some());
    encoding.put_tag_count(out, count);
    if let Some(diverging) = partition.diverging_epoch {
        put_tag(out, 0, 13);
        out.put_i32(diverging.epoch);
        out.put_i64(diverging.end_offset);
        encoding.put_tag_count(out, 0);
    }
    if let Some(leader) = partition.current_leader {
        leader.put_tagged(out, 1);
    }
}
