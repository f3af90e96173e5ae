//! Reads the segment files of every replica at the end of a run, since clients see only the leader's.

use std::path::Path;

use bytes::Bytes;
use highwater_client::{IsolationLevel, TopicPartition};
use highwater_wire::batch::{self, Batch, BatchError};

use super::history::records::{Cursor, Read};
use super::history::{History, Violation};
use super::workload::decode_id;
use crate::cluster::{Cluster, DATA_DIRECTORY};

const LARGEST_BATCH_BYTES: usize = 1 << 20;

/// Checks one replica as if a consumer had read it, from its first record to `end`.
pub fn check(
    cluster: &Cluster,
    history: &History,
    broker: u8,
    partition: &TopicPartition,
    end: i64,
) -> Result<(), Violation> {
    let reader = format!("the disk of node {broker}");
    let isolation = IsolationLevel::ReadUncommitted;
    let mut cursor = Cursor { reader, partition: partition.clone(), isolation, next: Some(0) };
    let mut records = history.records.lock();
    for record in stored(cluster, broker, partition)? {
        let id = record.headers.first().and_then(|header| decode_id(header.value.as_deref()?));
        let read = Read { offset: record.offset, id, key: record.key.as_deref(), value: record.value.as_deref() };
        records.read(&mut cursor, read, history.now())?;
    }
    records.pass_over(&cursor, end, history.now());
    Ok(())
}

/// Checks that the replicas hold the same records, which they must even after a loss.
pub fn compare(cluster: &Cluster, brokers: &[u8], partition: &TopicPartition) -> Result<(), Violation> {
    let first = stored(cluster, brokers[0], partition)?;
    for &broker in &brokers[1..] {
        if stored(cluster, broker, partition)? != first {
            return Err(Violation::new("replicas differ", format!("{partition} on nodes {} and {broker}", brokers[0])));
        }
    }
    Ok(())
}

fn stored(cluster: &Cluster, broker: u8, partition: &TopicPartition) -> Result<Vec<batch::Record>, Violation> {
    let folder = Path::new(DATA_DIRECTORY).join(format!("{}-{}", partition.topic(), partition.partition()));
    let mut records = Vec::new();
    for (path, bytes) in cluster.simulated_disk(broker).files(&folder) {
        if path.extension().is_some_and(|extension| extension == "log") {
            let damaged = |error| Violation::new("a replica is damaged", format!("node {broker}, {path:?}: {error}"));
            records.extend(parse(bytes.into()).map_err(damaged)?);
        }
    }
    Ok(records)
}

fn parse(mut segment: Bytes) -> Result<Vec<batch::Record>, BatchError> {
    let mut records = Vec::new();
    while !segment.is_empty() {
        let batch = Batch::parse(&segment)?;
        batch.verify_crc()?;
        let is_control = batch.header().is_control();
        let bytes = segment.split_to(batch.header().size());
        if !is_control {
            records.extend(batch::records(&bytes, LARGEST_BATCH_BYTES)?.collect::<Result<Vec<_>, _>>()?);
        }
    }
    Ok(records)
}
