//! The records of `__transaction_state`, in Kafka's formats, so that tools which read the topic keep working.
//!
//! What those formats lack travels in record headers, which such tools ignore.

use std::collections::BTreeMap;

use bytes::BufMut;
use highwater_metadata::{LeaderEpoch, PartitionId, ProducerId, Timestamp, TopicId};
use highwater_wire::batch::{BatchBuilder, RecordRef};
use uuid::Uuid;

use super::TransactionalId;
use super::metadata::{AddedPartition, PreviousProducer, RaisedBy, TransactionMetadata, TransactionState};
use crate::coordinator::codec::{Reader, header, put_string};
use crate::replica::transactions::ProducerIdAndEpoch;

const KEY_VERSION: i16 = 0;
const VALUE_VERSION: i16 = 0;
/// For each topic of the value, its id and then the leader epoch of each partition.
const PARTITIONS_HEADER: &[u8] = b"partitions";
/// A producer id, an epoch, and what raised it.
const PREVIOUS_PRODUCER_HEADER: &[u8] = b"previous-producer";
const NEXT_PRODUCER_ID_HEADER: &[u8] = b"next-producer-id";

/// Appends the record of a transactional id. `None` is a tombstone.
pub fn append(batch: &mut BatchBuilder, id: &str, metadata: Option<&TransactionMetadata>, time: Timestamp) {
    let mut key = Vec::new();
    key.put_i16(KEY_VERSION);
    put_string(&mut key, Some(id));
    let Some(metadata) = metadata else { return batch.append(time.0, Some(&key), None, []) };

    let mut value = Vec::new();
    value.put_i16(VALUE_VERSION);
    put_producer(&mut value, metadata.producer);
    value.put_i32(metadata.timeout.as_millis() as i32);
    value.put_i8(metadata.state as i8);
    let mut partitions_header = Vec::new();
    put_partitions(&mut value, &mut partitions_header, &metadata.partitions);
    value.put_i64(metadata.updated.0);
    value.put_i64(metadata.started.map_or(-1, |started| started.0));

    let mut previous_header = Vec::new();
    if let Some(previous) = metadata.previous {
        put_producer(&mut previous_header, previous.producer);
        previous_header.put_i8(previous.raised_by as i8);
    }
    let next_header = metadata.next_producer_id.map(|id| id.0.to_be_bytes().to_vec()).unwrap_or_default();
    let headers = [
        (PARTITIONS_HEADER, &partitions_header),
        (PREVIOUS_PRODUCER_HEADER, &previous_header),
        (NEXT_PRODUCER_ID_HEADER, &next_header),
    ];
    let headers = headers.into_iter().filter(|(_, value)| !value.is_empty());
    batch.append(time.0, Some(&key), Some(&value), headers.map(|(name, value)| (name, Some(&value[..]))));
}

/// Returns `None` if the record is not in the format that [`append`] writes.
pub fn decode(record: &RecordRef<'_>) -> Option<(TransactionalId, Option<TransactionMetadata>)> {
    let mut key = Reader(record.key?);
    key.i16().filter(|&version| version == KEY_VERSION)?;
    let id = key.string()?;
    let Some(mut value) = record.value.map(Reader) else { return Some((id, None)) };
    value.i16().filter(|&version| version == VALUE_VERSION)?;
    let metadata = TransactionMetadata {
        producer: read_producer(&mut value)?,
        timeout: value.millis()?,
        state: value.i8().and_then(|code| TransactionState::ALL.into_iter().find(|&state| state as i8 == code))?,
        partitions: read_partitions(&mut value, Reader(header(record, PARTITIONS_HEADER).unwrap_or_default()))?,
        updated: Timestamp(value.i64()?),
        started: Some(Timestamp(value.i64()?)).filter(|started| started.0 >= 0),
        previous: match header(record, PREVIOUS_PRODUCER_HEADER) {
            Some(previous) => Some(read_previous(Reader(previous))?),
            None => None,
        },
        next_producer_id: match header(record, NEXT_PRODUCER_ID_HEADER) {
            Some(next) => Some(ProducerId(Reader(next).i64()?)),
            None => None,
        },
    };
    Some((id, Some(metadata)))
}

fn put_producer(out: &mut Vec<u8>, producer: ProducerIdAndEpoch) {
    out.put_i64(producer.id.0);
    out.put_i16(producer.epoch);
}

fn read_producer(input: &mut Reader<'_>) -> Option<ProducerIdAndEpoch> {
    Some(ProducerIdAndEpoch { id: ProducerId(input.i64()?), epoch: input.i16()? })
}

fn read_previous(mut input: Reader<'_>) -> Option<PreviousProducer> {
    let producer = read_producer(&mut input)?;
    let code = input.i8()?;
    let raised_by =
        [RaisedBy::InitProducerId, RaisedBy::EndTxn, RaisedBy::Coordinator].into_iter().find(|&it| it as i8 == code)?;
    Some(PreviousProducer { producer, raised_by })
}

fn put_partitions(value: &mut Vec<u8>, header: &mut Vec<u8>, partitions: &BTreeMap<PartitionId, AddedPartition>) {
    let partitions = Vec::from_iter(partitions);
    let topics = partitions.chunk_by(|(one, _), (next, _)| one.topic == next.topic);
    value.put_i32(topics.clone().count() as i32);
    for topic in topics {
        let (first, added) = topic[0];
        put_string(value, Some(&added.topic));
        value.put_i32(topic.len() as i32);
        header.put_slice(first.topic.0.as_bytes());
        for (id, added) in topic {
            value.put_i32(id.index);
            header.put_i32(added.leader_epoch.0);
        }
    }
}

fn read_partitions(value: &mut Reader<'_>, mut header: Reader<'_>) -> Option<BTreeMap<PartitionId, AddedPartition>> {
    let mut partitions = BTreeMap::new();
    for _ in 0..value.i32()? {
        let name = value.string()?;
        let topic = TopicId(Uuid::from_slice(header.0.split_off(..size_of::<Uuid>())?).ok()?);
        for _ in 0..value.i32()? {
            let added = AddedPartition { topic: name.clone(), leader_epoch: LeaderEpoch(header.i32()?) };
            partitions.insert(PartitionId { topic, index: value.i32()? }, added);
        }
    }
    Some(partitions)
}
