//! Parses Fetch requests.

use bytes::{Buf, Bytes};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::{RACKS_SINCE, TOPIC_IDS_SINCE, TopicRef, encoding};
use crate::WireError;
use crate::bounds_check::{Budget, MAX_REQUEST_ELEMENTS};
use crate::primitives::{Encoding, get_tag, get_varint};

/// The tag of the replica's id and epoch, from version 15.
const REPLICA_STATE_TAG: u32 = 1;

/// The fields of a Fetch request that a broker acts on. The others serve Kafka's own replication. Strings share the
/// request's buffer.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Request {
    /// This is negative for a consumer.
    pub replica_id: i32,
    pub max_wait_ms: i32,
    pub min_bytes: i32,
    pub max_bytes: i32,
    pub isolation_level: i8,
    pub session_id: i32,
    pub session_epoch: i32,
    pub topics: TopicList<PartitionRequest>,
    /// The indexes of the partitions that leave the session.
    pub forgotten: TopicList<i32>,
    pub rack: StrBytes,
}

/// What a request wants of one partition. An epoch is negative if the client does not know it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PartitionRequest {
    pub index: i32,
    pub current_leader_epoch: i32,
    pub fetch_offset: i64,
    pub last_fetched_epoch: i32,
    pub max_bytes: i32,
}

/// Topics with their partitions, in the order of the request. A topic may come more than once.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TopicList<P> {
    /// Each topic, with the position in `partitions` at which its own end.
    topics: Vec<(TopicRef, usize)>,
    partitions: Vec<P>,
}

struct Parser<'a> {
    body: &'a Bytes,
    rest: &'a [u8],
    version: i16,
    encoding: Encoding,
    budget: Budget,
}

impl Request {
    /// Parses the body that [`crate::RequestHeader::parse`] left.
    pub fn parse(body: &Bytes, version: i16) -> Result<Self, WireError> {
        let budget = Budget::new(MAX_REQUEST_ELEMENTS);
        Parser { body, rest: body, version, encoding: encoding(version), budget }.request()
    }
}

impl<P> TopicList<P> {
    pub fn iter(&self) -> impl Iterator<Item = (&TopicRef, &[P])> {
        let mut start = 0;
        self.topics.iter().map(move |(key, end)| (key, &self.partitions[std::mem::replace(&mut start, *end)..*end]))
    }
}

impl<P> Default for TopicList<P> {
    fn default() -> Self {
        Self { topics: Vec::new(), partitions: Vec::new() }
    }
}

impl<P, I: IntoIterator<Item = P>> FromIterator<(TopicRef, I)> for TopicList<P> {
    fn from_iter<T: IntoIterator<Item = (TopicRef, I)>>(topics: T) -> Self {
        let mut list = Self::default();
        for (key, partitions) in topics {
            list.partitions.extend(partitions);
            list.topics.push((key, list.partitions.len()));
        }
        list
    }
}

impl Parser<'_> {
    fn request(mut self) -> Result<Request, WireError> {
        let version = self.version;
        let mut request = Request {
            replica_id: if version < 15 { self.rest.try_get_i32()? } else { -1 },
            max_wait_ms: self.rest.try_get_i32()?,
            min_bytes: self.rest.try_get_i32()?,
            max_bytes: self.rest.try_get_i32()?,
            isolation_level: self.rest.try_get_i8()?,
            session_id: if version >= 7 { self.rest.try_get_i32()? } else { 0 },
            session_epoch: if version >= 7 { self.rest.try_get_i32()? } else { -1 },
            topics: self.topics("topics", |rest| partition(rest, version))?,
            ..Request::default()
        };
        if version >= 7 {
            request.forgotten = self.topics("forgotten_topics_data", |rest| Ok(rest.try_get_i32()?))?;
        }
        if version >= RACKS_SINCE {
            request.rack = self.string("rack_id")?;
        }
        if self.encoding.flexible {
            for _ in 0..get_varint(&mut self.rest)? {
                let (tag, size) = get_tag(&mut self.rest)?;
                if tag == REPLICA_STATE_TAG && version >= 15 {
                    request.replica_id = (&self.rest[..size]).try_get_i32()?;
                }
                self.rest.advance(size);
            }
        }
        Ok(request)
    }

    fn topics<P>(
        &mut self,
        field: &'static str,
        partition: impl Fn(&mut &[u8]) -> Result<P, WireError>,
    ) -> Result<TopicList<P>, WireError> {
        let mut list = TopicList::default();
        for _ in 0..self.count(field)? {
            let key = if self.version >= TOPIC_IDS_SINCE {
                TopicRef::Id(Uuid::from_u128(self.rest.try_get_u128()?))
            } else {
                TopicRef::Name(self.string("a topic's name")?)
            };
            let count = self.count("partitions")?;
            list.partitions.reserve(count);
            let mut rest = self.rest;
            for _ in 0..count {
                list.partitions.push(partition(&mut rest)?);
            }
            self.rest = rest;
            self.encoding.skip_tagged_fields(&mut self.rest)?;
            list.topics.push((key, list.partitions.len()));
        }
        Ok(list)
    }

    fn count(&mut self, field: &'static str) -> Result<usize, WireError> {
        let count = self.encoding.count(&mut self.rest, field)?.ok_or_else(|| WireError::null(field))?;
        self.budget.spend(count).map(|()| count)
    }

    fn string(&mut self, field: &str) -> Result<StrBytes, WireError> {
        let length = self.encoding.string_length(&mut self.rest)?.ok_or_else(|| WireError::null(field))?;
        let text = self.body.slice_ref(&self.rest[..length]);
        self.rest.advance(length);
        StrBytes::from_utf8(text).map_err(WireError::malformed)
    }
}

#[inline]
fn partition(rest: &mut &[u8], version: i16) -> Result<PartitionRequest, WireError> {
    let index = i32::from_be_bytes(take(rest)?);
    let current_leader_epoch = if version >= 9 { i32::from_be_bytes(take(rest)?) } else { -1 };
    let fetch_offset = i64::from_be_bytes(take(rest)?);
    let last_fetched_epoch = if version >= 12 { i32::from_be_bytes(take(rest)?) } else { -1 };
    if version >= 5 {
        take::<8>(rest)?; // A follower's log start offset.
    }
    let max_bytes = i32::from_be_bytes(take(rest)?);
    match *rest {
        _ if !encoding(version).flexible => {}
        [0, after_no_tags @ ..] => *rest = after_no_tags,
        _ => encoding(version).skip_tagged_fields(rest)?,
    }
    Ok(PartitionRequest { index, current_leader_epoch, fetch_offset, last_fetched_epoch, max_bytes })
}

#[inline]
fn take<const N: usize>(rest: &mut &[u8]) -> Result<[u8; N], WireError> {
    let Some((taken, after)) = rest.split_first_chunk() else { return Err(WireError::Truncated) };
    *rest = after;
    Ok(*taken)
}
