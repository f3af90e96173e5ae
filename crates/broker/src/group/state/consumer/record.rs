//! The records of a consumer group, in Kafka's formats.
//!
//! The principal of a member with a pattern travels in a record header. The matches follow from it and the metadata,
//! so Kafka's record of them is not written.

use std::sync::Arc;

use bytes::BufMut;
use highwater_metadata::{PartitionId, Timestamp, TopicId};
use highwater_wire::batch::{BatchBuilder, RecordRef};

use super::member::{CurrentAssignment, Held, MemberState};
use super::{Assignor, ClassicMetadata, ClientIdentity, ConsumerMetadata};
use crate::coordinator::codec::{Reader, header, put_string};
use crate::coordinator::compact::{put_compact_array, put_compact_bytes, put_compact_string, put_first_tag};
use crate::group::state::MemberId;

const EPOCH_KEY: i16 = 3;
const MEMBER_KEY: i16 = 5;
const TARGET_EPOCH_KEY: i16 = 6;
const TARGET_KEY: i16 = 7;
const CURRENT_KEY: i16 = 8;
const VALUE_VERSION: i16 = 0;
const PRINCIPAL_HEADER: &[u8] = b"principal";

/// `None` is a tombstone.
#[derive(Clone, Debug, PartialEq)]
pub enum ConsumerRecord {
    /// The group epoch. A group is a consumer group exactly while it has this record.
    Epoch(Option<i32>),
    /// The epoch of the targets, and when they were computed.
    TargetEpoch(Option<(i32, Timestamp)>),
    Member(MemberId, Option<Box<ConsumerMetadata>>),
    Target(MemberId, Option<Arc<[PartitionId]>>),
    Current(MemberId, Option<Arc<CurrentAssignment>>),
}

impl ConsumerRecord {
    pub fn member_tombstones(id: &MemberId) -> [Self; 3] {
        [Self::Member(id.clone(), None), Self::Current(id.clone(), None), Self::Target(id.clone(), None)]
    }

    /// Returns an upper bound of the size of the fields that vary, without the group id.
    pub fn size(&self) -> usize {
        /// The length in front of a string or an array.
        const LENGTH: usize = 5;
        const TOPIC: usize = 16 + 5 * LENGTH;
        let variable = match self {
            Self::Member(_, Some(metadata)) => {
                let ConsumerMetadata { instance, rack, client, topics, pattern, classic, .. } = &**metadata;
                let texts = [instance, rack, pattern].into_iter().flatten().chain(topics.iter());
                let texts = texts.chain([&client.id, &client.host, &client.principal]).map(|it| LENGTH + it.len());
                let protocols = classic.iter().flat_map(|classic| &classic.protocols);
                texts.chain(protocols.map(|(name, data)| 3 * LENGTH + name.len() + data.len())).sum()
            }
            Self::Target(_, Some(target)) => {
                target.chunk_by(|a, b| a.topic == b.topic).count() * TOPIC + 4 * target.len()
            }
            Self::Current(_, Some(current)) => {
                let topics = by_topic(&current.assigned).chain(by_topic(&current.revoking));
                topics.map(|held| TOPIC + 8 * held.len()).sum()
            }
            _ => 0,
        };
        self.member().map_or(0, |id| id.len()) + variable
    }

    pub fn append_to(&self, batch: &mut BatchBuilder, group: &str, time: Timestamp) {
        let (kind, value) = match self {
            Self::Epoch(epoch) => (EPOCH_KEY, encode(epoch.as_ref(), put_epoch)),
            Self::TargetEpoch(target) => (TARGET_EPOCH_KEY, encode(target.as_ref(), put_target_epoch)),
            Self::Member(_, metadata) => (MEMBER_KEY, encode(metadata.as_deref(), put_metadata)),
            Self::Target(_, target) => (TARGET_KEY, encode(target.as_deref(), put_target)),
            Self::Current(_, current) => (CURRENT_KEY, encode(current.as_deref(), put_current)),
        };
        let mut key = Vec::new();
        key.put_i16(kind);
        put_string(&mut key, Some(group));
        self.member().into_iter().for_each(|id| put_string(&mut key, Some(id)));
        let header = match self {
            Self::Member(_, Some(metadata)) if metadata.pattern.is_some() => {
                Some((PRINCIPAL_HEADER, Some(metadata.client.principal.as_bytes())))
            }
            _ => None,
        };
        batch.append(time.0, Some(&key), value.as_deref(), header);
    }

    /// Decodes a record whose key has been read up to the group id. Returns `None` for another format.
    pub fn decode(kind: i16, mut key: Reader<'_>, record: &RecordRef<'_>) -> Option<Self> {
        Some(match kind {
            EPOCH_KEY => Self::Epoch(decode(record, read_epoch)?),
            TARGET_EPOCH_KEY => Self::TargetEpoch(decode(record, read_target_epoch)?),
            MEMBER_KEY => {
                let principal = str::from_utf8(header(record, PRINCIPAL_HEADER).unwrap_or_default()).ok()?;
                Self::Member(key.string()?, decode(record, |value| read_metadata(value, principal).map(Box::new))?)
            }
            TARGET_KEY => Self::Target(key.string()?, decode(record, read_target)?),
            CURRENT_KEY => Self::Current(key.string()?, decode(record, |value| read_current(value).map(Arc::new))?),
            _ => return None,
        })
    }

    fn member(&self) -> Option<&MemberId> {
        match self {
            Self::Epoch(_) | Self::TargetEpoch(_) => None,
            Self::Member(id, _) | Self::Target(id, _) | Self::Current(id, _) => Some(id),
        }
    }
}

fn encode<T: ?Sized>(value: Option<&T>, put: fn(&mut Vec<u8>, &T)) -> Option<Vec<u8>> {
    let mut out = VALUE_VERSION.to_be_bytes().to_vec();
    put(&mut out, value?);
    Some(out)
}

fn decode<T>(record: &RecordRef<'_>, read: impl FnOnce(&mut Reader<'_>) -> Option<T>) -> Option<Option<T>> {
    let Some(mut value) = record.value.map(Reader) else { return Some(None) };
    (value.i16()? == VALUE_VERSION).then(|| read(&mut value))?.map(Some)
}

fn put_epoch(out: &mut Vec<u8>, epoch: &i32) {
    out.put_i32(*epoch);
    put_first_tag(out, None);
}

fn read_epoch(value: &mut Reader<'_>) -> Option<i32> {
    let epoch = value.i32()?;
    value.first_tag().map(|_| epoch)
}

fn put_target_epoch(out: &mut Vec<u8>, (epoch, time): &(i32, Timestamp)) {
    out.put_i32(*epoch);
    put_first_tag(out, Some(&time.0.to_be_bytes()));
}

fn read_target_epoch(value: &mut Reader<'_>) -> Option<(i32, Timestamp)> {
    Some((value.i32()?, Timestamp(value.first_tag()?.map_or(Some(0), |mut time| time.i64())?)))
}

fn put_metadata(out: &mut Vec<u8>, metadata: &ConsumerMetadata) {
    put_compact_string(out, metadata.instance.as_deref());
    put_compact_string(out, metadata.rack.as_deref());
    put_compact_string(out, Some(&metadata.client.id));
    put_compact_string(out, Some(&metadata.client.host));
    put_compact_array(out, metadata.topics.iter(), |out, topic| put_compact_string(out, Some(topic)));
    put_compact_string(out, Some(metadata.pattern.as_deref().unwrap_or_default()));
    out.put_i32(metadata.rebalance_timeout.as_millis() as i32);
    put_compact_string(out, metadata.assignor.map(Assignor::name));
    let classic = metadata.classic.as_ref().map(|classic| {
        // A structure that may be null begins with a byte that says whether it is there.
        let mut field = vec![1];
        field.put_i32(classic.session_timeout.as_millis() as i32);
        put_compact_array(&mut field, classic.protocols.iter(), |out, (name, subscription)| {
            put_compact_string(out, Some(name));
            put_compact_bytes(out, subscription);
            put_first_tag(out, None);
        });
        put_first_tag(&mut field, None);
        field
    });
    put_first_tag(out, classic.as_deref());
}

fn read_metadata(value: &mut Reader<'_>, principal: &str) -> Option<ConsumerMetadata> {
    let protocol = |value: &mut Reader<'_>| {
        let protocol = (value.compact_string()??, value.compact_bytes()?);
        value.first_tag().map(|_| protocol)
    };
    Some(ConsumerMetadata {
        instance: value.compact_string()?,
        rack: value.compact_string()?,
        client: ClientIdentity {
            id: value.compact_string()??,
            host: value.compact_string()??,
            principal: principal.into(),
        },
        topics: value.compact_array(|value| value.compact_string()?)?.into(),
        pattern: value.compact_string()?.filter(|pattern| !pattern.is_empty()),
        rebalance_timeout: value.millis()?,
        assignor: value.compact_string()?.as_deref().and_then(Assignor::named),
        classic: match value.first_tag()? {
            Some(Reader([1, field @ ..])) => {
                let mut field = Reader(field);
                Some(ClassicMetadata { session_timeout: field.millis()?, protocols: field.compact_array(protocol)? })
            }
            _ => None,
        },
    })
}

fn put_target(out: &mut Vec<u8>, target: &[PartitionId]) {
    put_compact_array(out, target.chunk_by(|a, b| a.topic == b.topic), |out, partitions| {
        out.put_slice(partitions[0].topic.0.as_bytes());
        put_compact_array(out, partitions.iter(), |out, partition| out.put_i32(partition.index));
        put_first_tag(out, None);
    });
    put_first_tag(out, None);
}

fn read_target(value: &mut Reader<'_>) -> Option<Arc<[PartitionId]>> {
    let target = read_held(value)?.into_iter().map(|held| held.partition).collect();
    value.first_tag().map(|_| target)
}

fn put_current(out: &mut Vec<u8>, current: &CurrentAssignment) {
    out.put_i32(current.epoch);
    out.put_i32(current.previous_epoch);
    out.put_i8(current.state as i8);
    for list in [&current.assigned, &current.revoking] {
        put_compact_array(out, by_topic(list), |out, held| {
            out.put_slice(held[0].partition.topic.0.as_bytes());
            put_compact_array(out, held.iter(), |out, held| out.put_i32(held.partition.index));
            let mut epochs = Vec::new();
            put_compact_array(&mut epochs, held.iter(), |out, held| out.put_i32(held.since));
            put_first_tag(out, Some(&epochs));
        });
    }
    put_first_tag(out, None);
}

fn read_current(value: &mut Reader<'_>) -> Option<CurrentAssignment> {
    let states = [MemberState::Stable, MemberState::UnrevokedPartitions, MemberState::UnreleasedPartitions];
    let current = CurrentAssignment {
        epoch: value.i32()?,
        previous_epoch: value.i32()?,
        state: *states.get(usize::try_from(value.i8()?).ok()?)?,
        assigned: read_held(value)?,
        revoking: read_held(value)?,
    };
    value.first_tag().map(|_| current)
}

/// Reads partitions by topic. Those of a target have no epochs.
fn read_held(value: &mut Reader<'_>) -> Option<Vec<Held>> {
    let topics = value.compact_array(|value| {
        let topic = TopicId(value.uuid()?);
        let indexes = value.compact_array(Reader::i32)?;
        let epochs = value.first_tag()?.map_or(Some(Vec::new()), |mut field| field.compact_array(Reader::i32))?;
        let held = indexes.into_iter().zip(epochs.into_iter().chain(std::iter::repeat(0)));
        Some(held.map(|(index, since)| Held { partition: PartitionId { topic, index }, since }).collect::<Vec<_>>())
    })?;
    let mut held = topics.concat();
    held.sort_unstable();
    Some(held)
}

fn by_topic(held: &[Held]) -> impl Iterator<Item = &[Held]> + Clone {
    held.chunk_by(|a, b| a.partition.topic == b.partition.topic)
}
