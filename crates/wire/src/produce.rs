//! A hand-written codec for Produce. Records stay in the buffer that they arrived in, and can be changed there.

use bytes::{Buf, BufMut, BytesMut};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use crate::bounds_check::{Budget, MAX_REQUEST_ELEMENTS};
use crate::hint::put_endpoints;
use crate::primitives::{Encoding, write_frame};
pub use crate::topic_ref::{TOPIC_IDS_SINCE, TopicRef};
use crate::{Endpoint, LeaderHint, WireError};

/// A Produce request, with its topics flattened.
#[derive(Debug, PartialEq, Eq)]
pub struct Request {
    pub acks: i16,
    pub timeout_ms: i32,
    pub transactional_id: Option<StrBytes>,
    pub partitions: Vec<PartitionData>,
}

/// What a request writes to one partition.
#[derive(Debug, PartialEq, Eq)]
pub struct PartitionData {
    pub topic: TopicRef,
    pub index: i32,
    pub records: Option<BytesMut>,
}

/// The outcome for one partition.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PartitionResponse {
    pub topic: TopicRef,
    pub index: i32,
    pub error_code: i16,
    pub error_message: Option<String>,
    /// The records at fault, each with its position in the batch and a message.
    pub record_errors: Vec<(i32, String)>,
    pub base_offset: i64,
    /// This is -1 unless the topic uses LogAppendTime.
    pub log_append_time_ms: i64,
    pub log_start_offset: i64,
    pub current_leader: Option<LeaderHint>,
}

impl Request {
    /// Parses the body that [`crate::RequestHeader::parse`] left, copying nothing.
    pub fn parse(mut body: BytesMut, version: i16) -> Result<Self, WireError> {
        let encoding = encoding(version);
        let mut budget = Budget::new(MAX_REQUEST_ELEMENTS);
        let mut count = |body: &mut BytesMut, field| {
            let count = encoding.count(body, field)?.ok_or_else(|| WireError::null(field))?;
            budget.spend(count).map(|()| count)
        };

        let transactional_id = take_string(&mut body, encoding)?;
        let acks = body.try_get_i16()?;
        let timeout_ms = body.try_get_i32()?;
        let mut partitions = Vec::new();
        for _ in 0..count(&mut body, "topic_data")? {
            let topic = if version >= TOPIC_IDS_SINCE {
                TopicRef::Id(Uuid::from_u128(body.try_get_u128()?))
            } else {
                TopicRef::Name(take_string(&mut body, encoding)?.ok_or_else(|| WireError::null("a topic's name"))?)
            };
            for _ in 0..count(&mut body, "partition_data")? {
                let index = body.try_get_i32()?;
                let records = encoding.bytes_length(&mut body)?.map(|length| body.split_to(length));
                encoding.skip_tagged_fields(&mut body)?;
                partitions.push(PartitionData { topic: topic.clone(), index, records });
            }
            encoding.skip_tagged_fields(&mut body)?;
        }
        encoding.skip_tagged_fields(&mut body)?;
        Ok(Self { acks, timeout_ms, transactional_id, partitions })
    }
}

impl PartitionResponse {
    /// Returns a response with this error code, and everything else unknown.
    pub fn new(topic: TopicRef, index: i32, error_code: i16) -> Self {
        Self {
            topic,
            index,
            error_code,
            error_message: None,
            record_errors: Vec::new(),
            base_offset: -1,
            log_append_time_ms: -1,
            log_start_offset: -1,
            current_leader: None,
        }
    }
}

/// Appends a response frame to `out`, leaving out what `version` lacks. Neighbours with one topic are listed under it.
pub fn write_response(
    out: &mut BytesMut,
    correlation_id: i32,
    version: i16,
    partitions: &[PartitionResponse],
    endpoints: &[Endpoint],
) -> Result<(), WireError> {
    let encoding = encoding(version);
    let topics = partitions.chunk_by(|one, next| one.topic == next.topic);
    write_frame(out, |out| {
        out.put_i32(correlation_id);
        encoding.put_tag_count(out, 0);
        encoding.put_length(out, topics.clone().count());
        for topic in topics {
            topic[0].topic.put(out, encoding);
            encoding.put_length(out, topic.len());
            for partition in topic {
                put_partition(out, version, partition);
            }
            encoding.put_tag_count(out, 0);
        }
        out.put_i32(0); // Throttle time.
        put_endpoints(out, encoding, if version >= HINTS_SINCE { endpoints } else { &[] });
        Ok(0)
    })
}

const HINTS_SINCE: i16 = 10;

fn put_partition(out: &mut BytesMut, version: i16, partition: &PartitionResponse) {
    let encoding = encoding(version);
    out.put_i32(partition.index);
    out.put_i16(partition.error_code);
    out.put_i64(partition.base_offset);
    out.put_i64(partition.log_append_time_ms);
    if version >= 5 {
        out.put_i64(partition.log_start_offset);
    }
    if version >= 8 {
        encoding.put_length(out, partition.record_errors.len());
        for (index, message) in &partition.record_errors {
            out.put_i32(*index);
            encoding.put_string(out, Some(message));
            encoding.put_tag_count(out, 0);
        }
        encoding.put_string(out, partition.error_message.as_deref());
    }
    let leader = partition.current_leader.filter(|_| version >= HINTS_SINCE);
    encoding.put_tag_count(out, usize::from(leader.is_some()));
    if let Some(leader) = leader {
        leader.put_tagged(out, 0);
    }
}

fn take_string(body: &mut BytesMut, encoding: Encoding) -> Result<Option<StrBytes>, WireError> {
    let Some(length) = encoding.string_length(body)? else { return Ok(None) };
    StrBytes::from_utf8(body.split_to(length).freeze()).map(Some).map_err(WireError::malformed)
}

fn encoding(version: i16) -> Encoding {
    Encoding { flexible: version >= 9 }
}
