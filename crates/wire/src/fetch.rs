//! A hand-written encoder for Fetch responses. It writes everything but the records, which go from the log's files to
//! the socket.

use bytes::{BufMut, BytesMut};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use crate::hint::put_endpoints;
use crate::primitives::{Encoding, put_tag, write_frame};
use crate::{Endpoint, LeaderHint, WireError};

/// The first version that names topics by id.
pub const TOPIC_IDS_SINCE: i16 = 13;

/// The outcome for one partition.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PartitionResponse {
    /// Used before [`TOPIC_IDS_SINCE`].
    pub topic: StrBytes,
    /// Used from [`TOPIC_IDS_SINCE`] on.
    pub topic_id: Uuid,
    pub index: i32,
    pub error_code: i16,
    pub high_watermark: i64,
    pub last_stable_offset: i64,
    pub log_start_offset: i64,
    /// The aborted transactions that overlap the records. Only a `read_committed` consumer gets them.
    pub aborted_transactions: Vec<AbortedTransaction>,
    pub diverging_epoch: Option<EpochEnd>,
    pub current_leader: Option<LeaderHint>,
    /// How many bytes of records the caller will splice in.
    pub records_len: usize,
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

/// Where one partition's records belong.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Splice {
    /// The records go before this byte of the output buffer.
    pub position: usize,
    /// The partition's place in the list that was written.
    pub partition: usize,
}

impl PartitionResponse {
    /// Returns a response with this error code, no records, and everything else unknown.
    pub fn new(topic: StrBytes, topic_id: Uuid, index: i32, error_code: i16) -> Self {
        Self {
            topic,
            topic_id,
            index,
            error_code,
            high_watermark: -1,
            last_stable_offset: -1,
            log_start_offset: -1,
            aborted_transactions: Vec::new(),
            diverging_epoch: None,
            current_leader: None,
            records_len: 0,
        }
    }
}

/// Appends a response frame without its records to `out`, leaving out what `version` lacks.
///
/// The size prefix counts the records. Returns, in order, a splice for each partition that has any. The session id is
/// 0, so `partitions` must list all that were requested; neighbours with one topic are listed under it.
pub fn write_response(
    out: &mut BytesMut,
    correlation_id: i32,
    version: i16,
    error_code: i16,
    partitions: &[PartitionResponse],
    endpoints: &[Endpoint],
) -> Result<Vec<Splice>, WireError> {
    let encoding = Encoding { flexible: version >= 12 };
    let by_id = version >= TOPIC_IDS_SINCE;
    let topics =
        partitions.chunk_by(|one, next| if by_id { one.topic_id == next.topic_id } else { one.topic == next.topic });
    let mut splices = Vec::new();
    write_frame(out, |out| {
        out.put_i32(correlation_id);
        encoding.put_tag_count(out, 0);
        out.put_i32(0); // Throttle time.
        if version >= 7 {
            out.put_i16(error_code);
            out.put_i32(0); // Session id.
        }
        encoding.put_length(out, topics.clone().count());
        let mut place = 0;
        for topic in topics {
            if by_id {
                out.put_slice(topic[0].topic_id.as_bytes());
            } else {
                encoding.put_string(out, Some(&topic[0].topic));
            }
            encoding.put_length(out, topic.len());
            for partition in topic {
                put_before_records(out, version, encoding, partition);
                if partition.records_len > 0 {
                    splices.push(Splice { position: out.len(), partition: place });
                }
                if encoding.flexible {
                    put_tagged_fields(out, encoding, partition);
                }
                place += 1;
            }
            encoding.put_tag_count(out, 0);
        }
        put_endpoints(out, encoding, if version >= 16 { endpoints } else { &[] });
        Ok(partitions.iter().map(|partition| partition.records_len).sum())
    })?;
    Ok(splices)
}

fn put_before_records(out: &mut BytesMut, version: i16, encoding: Encoding, partition: &PartitionResponse) {
    out.put_i32(partition.index);
    out.put_i16(partition.error_code);
    out.put_i64(partition.high_watermark);
    out.put_i64(partition.last_stable_offset);
    if version >= 5 {
        out.put_i64(partition.log_start_offset);
    }
    encoding.put_length(out, partition.aborted_transactions.len());
    for aborted in &partition.aborted_transactions {
        out.put_i64(aborted.producer_id);
        out.put_i64(aborted.first_offset);
        encoding.put_tag_count(out, 0);
    }
    if version >= 11 {
        out.put_i32(-1); // Preferred read replica.
    }
    encoding.put_length(out, partition.records_len);
}

fn put_tagged_fields(out: &mut BytesMut, encoding: Encoding, partition: &PartitionResponse) {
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
