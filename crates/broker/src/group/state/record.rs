//! The records of `__consumer_offsets`, in Kafka's formats, so that tools which read the topic keep working.
//!
//! An offset's topic id travels in a record header, which those tools ignore.

use std::sync::Arc;

use bytes::BufMut;
use highwater_metadata::{Offset, Timestamp, TopicId};
use highwater_wire::batch::{BatchBuilder, RecordRef};
use uuid::Uuid;

use super::consumer::ConsumerRecord;
use super::{
    CommittedOffset, GroupId, GroupMetadataValue, MemberIdentity, MemberMetadata, OffsetAndMetadata, TopicName,
};
use crate::coordinator::codec::{Reader, header, put_string};

/// One change to a group. `None` is a tombstone.
#[derive(Clone, Debug, PartialEq)]
pub enum Record {
    Offset { topic: TopicName, partition: i32, committed: Option<CommittedOffset> },
    GroupMetadata(Option<GroupMetadataValue>),
    Consumer(ConsumerRecord),
}

/// The protocol type whose subscriptions the coordinator can read.
pub const CONSUMER: &str = "consumer";

const OFFSET_KEY: i16 = 1;
const GROUP_METADATA_KEY: i16 = 2;
/// The only version of an offset's value that has an expiry time. It has no leader epoch.
const EXPIRING_OFFSET_VALUE: i16 = 1;
const OFFSET_VALUE: i16 = 3;
const GROUP_METADATA_VALUE: i16 = 3;
const TOPIC_ID_HEADER: &[u8] = b"topic-id";

impl Record {
    /// Returns an upper bound of the record's size in a batch.
    pub fn size(&self, group: &str) -> usize {
        const FIXED_FIELDS: usize = 96;
        let length = |text: &Option<Arc<str>>| text.as_deref().map_or(0, str::len);
        let variable = match self {
            Self::Offset { topic, committed, .. } => {
                topic.len() + committed.as_ref().map_or(0, |committed| committed.position.metadata.len())
            }
            Self::Consumer(record) => record.size(),
            Self::GroupMetadata(None) => 0,
            Self::GroupMetadata(Some(group_metadata)) => {
                let members = group_metadata.members.iter().map(|member| {
                    let names = member.identity.id.len() + length(&member.identity.instance);
                    let client = member.client_id.len() + member.client_host.len();
                    FIXED_FIELDS + names + client + member.subscription.len() + member.assignment.len()
                });
                group_metadata.protocol_type.len()
                    + length(&group_metadata.protocol)
                    + length(&group_metadata.leader)
                    + members.sum::<usize>()
            }
        };
        FIXED_FIELDS + group.len() + variable
    }

    pub fn append_to(&self, batch: &mut BatchBuilder, group: &str, time: Timestamp) {
        let mut key = Vec::new();
        key.put_i16(if matches!(self, Self::Offset { .. }) { OFFSET_KEY } else { GROUP_METADATA_KEY });
        put_string(&mut key, Some(group));
        let (value, topic_id) = match self {
            Self::Consumer(record) => return record.append_to(batch, group, time),
            Self::Offset { topic, partition, committed } => {
                put_string(&mut key, Some(topic));
                key.put_i32(*partition);
                (committed.as_ref().map(encode_offset), committed.as_ref().map(|committed| committed.topic_id.0))
            }
            Self::GroupMetadata(group_metadata) => (group_metadata.as_ref().map(encode_group_metadata), None),
        };
        let header = topic_id.as_ref().map(|id| (TOPIC_ID_HEADER, Some(&id.as_bytes()[..])));
        batch.append(time.0, Some(&key), value.as_deref(), header);
    }

    /// Returns `None` if the record is not in one of the formats that [`append_to`](Self::append_to) writes.
    pub fn decode(record: &RecordRef<'_>) -> Option<(GroupId, Self)> {
        let mut key = Reader(record.key?);
        let kind = key.i16()?;
        let group = key.string()?;
        let decoded = match (kind, record.value) {
            (OFFSET_KEY, value) => {
                let committed = match value {
                    Some(value) => Some(decode_offset(Reader(value), topic_id(record)?)?),
                    None => None,
                };
                Self::Offset { topic: key.string()?, partition: key.i32()?, committed }
            }
            (GROUP_METADATA_KEY, Some(value)) => Self::GroupMetadata(Some(decode_group_metadata(Reader(value))?)),
            (GROUP_METADATA_KEY, None) => Self::GroupMetadata(None),
            _ => Self::Consumer(ConsumerRecord::decode(kind, key, record)?),
        };
        Some((group, decoded))
    }
}

/// Returns the topics in a consumer's subscription, which begins with them in every version. Either `None` means that
/// the subscription is malformed.
pub fn subscribed_topics(subscription: &[u8]) -> Option<impl Iterator<Item = Option<&str>>> {
    let mut reader = Reader(subscription);
    reader.i16()?;
    Some((0..reader.i32()?).map(move |_| reader.nullable_str()?))
}

fn encode_offset(committed: &CommittedOffset) -> Vec<u8> {
    let mut out = Vec::new();
    out.put_i16(if committed.expires.is_some() { EXPIRING_OFFSET_VALUE } else { OFFSET_VALUE });
    out.put_i64(committed.position.offset.0);
    if committed.expires.is_none() {
        out.put_i32(committed.position.leader_epoch);
    }
    put_string(&mut out, Some(&committed.position.metadata));
    out.put_i64(committed.time.0);
    if let Some(expires) = committed.expires {
        out.put_i64(expires.0);
    }
    out
}

fn decode_offset(mut value: Reader<'_>, topic_id: TopicId) -> Option<CommittedOffset> {
    let expiring = match value.i16()? {
        EXPIRING_OFFSET_VALUE => true,
        OFFSET_VALUE => false,
        _ => return None,
    };
    let position = OffsetAndMetadata {
        offset: Offset(value.i64()?),
        leader_epoch: if expiring { -1 } else { value.i32()? },
        metadata: value.string()?,
    };
    let time = Timestamp(value.i64()?);
    let expires = if expiring { Some(Timestamp(value.i64()?)) } else { None };
    Some(CommittedOffset { position, topic_id, time, expires })
}

fn topic_id(record: &RecordRef<'_>) -> Option<TopicId> {
    Uuid::from_slice(header(record, TOPIC_ID_HEADER)?).ok().map(TopicId)
}

fn encode_group_metadata(group_metadata: &GroupMetadataValue) -> Vec<u8> {
    let mut out = Vec::new();
    out.put_i16(GROUP_METADATA_VALUE);
    put_string(&mut out, Some(&group_metadata.protocol_type));
    out.put_i32(group_metadata.generation);
    put_string(&mut out, group_metadata.protocol.as_deref());
    put_string(&mut out, group_metadata.leader.as_deref());
    out.put_i64(group_metadata.since.0);
    out.put_i32(group_metadata.members.len() as i32);
    for member in &group_metadata.members {
        put_string(&mut out, Some(&member.identity.id));
        put_string(&mut out, member.identity.instance.as_deref());
        put_string(&mut out, Some(&member.client_id));
        put_string(&mut out, Some(&member.client_host));
        out.put_i32(member.rebalance_timeout.as_millis() as i32);
        out.put_i32(member.session_timeout.as_millis() as i32);
        for bytes in [&member.subscription, &member.assignment] {
            out.put_i32(bytes.len() as i32);
            out.put_slice(bytes);
        }
    }
    out
}

fn decode_group_metadata(mut value: Reader<'_>) -> Option<GroupMetadataValue> {
    if value.i16()? != GROUP_METADATA_VALUE {
        return None;
    }
    let member = |value: &mut Reader<'_>| {
        Some(MemberMetadata {
            identity: MemberIdentity { id: value.string()?, instance: value.nullable_string()? },
            client_id: value.string()?,
            client_host: value.string()?,
            rebalance_timeout: value.millis()?,
            session_timeout: value.millis()?,
            subscription: value.bytes()?,
            assignment: value.bytes()?,
        })
    };
    Some(GroupMetadataValue {
        protocol_type: value.string()?,
        generation: value.i32()?,
        protocol: value.nullable_string()?,
        leader: value.nullable_string()?,
        since: Timestamp(value.i64()?),
        members: (0..value.i32()?).map(|_| member(&mut value)).collect::<Option<_>>()?,
    })
}
