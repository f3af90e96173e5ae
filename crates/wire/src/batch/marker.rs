//! Transaction markers, which are Kafka's control batches.
//!
//! The one record of a marker has Kafka's key and value. It also has a header with the offset at which the transaction
//! began, which clients ignore. So a segment's index of aborted transactions follows from that segment alone.

use bytes::Buf;

use super::header::flag;
use super::{Batch, BatchBuilder, NO_SEQUENCE, Producer, ValidBatch};

/// No marker is larger than this.
pub const MAX_MARKER_BYTES: usize = 128;

const VERSION: i16 = 0;
const ABORT: i16 = 0;
const COMMIT: i16 = 1;
const FIRST_OFFSET_HEADER: &[u8] = b"first-offset";

/// The end of one producer's transaction in one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marker {
    pub producer_id: i64,
    pub producer_epoch: i16,
    pub committed: bool,
    pub coordinator_epoch: i32,
    /// The transaction's first offset in this partition, if it has written anything there.
    pub first_offset: Option<i64>,
}

impl Marker {
    /// Returns the marker in a batch. A batch has none if it holds data, is malformed, or was emptied by compaction.
    pub fn parse(batch: Batch<'_>) -> Option<Self> {
        let producer = batch.producer().filter(|_| batch.is_control())?;
        let payload = batch.payload(MAX_MARKER_BYTES).ok()?;
        let record = payload.records().next()?.ok()?;
        let mut key = record.key?.get(size_of_val(&VERSION)..)?;
        let mut value = record.value?.get(size_of_val(&VERSION)..)?;
        let committed = match key.try_get_i16().ok()? {
            ABORT => false,
            COMMIT => true,
            _ => return None,
        };
        let first_offset = record.headers().find(|(name, _)| *name == FIRST_OFFSET_HEADER);
        Some(Self {
            producer_id: producer.id,
            producer_epoch: producer.epoch,
            committed,
            coordinator_epoch: value.try_get_i32().ok()?,
            first_offset: first_offset.and_then(|(_, offset)| offset?.try_get_i64().ok()),
        })
    }

    /// Returns the marker's batch. Compaction sets `delete_horizon` once the transaction has no other batch left.
    pub fn encode(&self, timestamp: i64, delete_horizon: Option<i64>) -> ValidBatch {
        let mut batch = BatchBuilder::with_capacity(MAX_MARKER_BYTES);
        batch.flags = flag::TRANSACTIONAL | flag::CONTROL;
        if let Some(horizon) = delete_horizon {
            batch.set_delete_horizon(horizon);
        }
        let key = [VERSION.to_be_bytes(), if self.committed { COMMIT } else { ABORT }.to_be_bytes()];
        let value = [&VERSION.to_be_bytes()[..], &self.coordinator_epoch.to_be_bytes()].concat();
        let first_offset = self.first_offset.map(i64::to_be_bytes);
        let header = first_offset.as_ref().map(|offset| (FIRST_OFFSET_HEADER, Some(&offset[..])));
        batch.append(timestamp, Some(key.as_flattened()), Some(&value), header);
        batch.finish_valid(Producer { id: self.producer_id, epoch: self.producer_epoch, base_sequence: NO_SEQUENCE })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::batch::{records, retain};

    const MARKER: Marker =
        Marker { producer_id: 7, producer_epoch: 2, committed: true, coordinator_epoch: 5, first_offset: Some(40) };

    #[test]
    fn a_marker_has_kafkas_key_and_value_and_keeps_its_time_under_a_delete_horizon() {
        for horizon in [None, Some(i64::MAX)] {
            let bytes = MARKER.encode(1000, horizon).stamp(50, 1);
            let batch = Batch::parse(&bytes).unwrap();
            batch.verify_crc().unwrap();
            assert!(batch.is_control() && batch.is_transactional() && bytes.len() <= MAX_MARKER_BYTES);
            assert_eq!((Marker::parse(batch), batch.delete_horizon()), (Some(MARKER), horizon));
            let record = records(&bytes, 0).unwrap().next().unwrap().unwrap();
            assert_eq!((record.offset, record.timestamp), (50, 1000));
            assert_eq!(record.key.unwrap(), [0, 0, 0, 1][..]);
            assert_eq!(record.value.unwrap(), [0, 0, 0, 0, 0, 5][..]);
        }
    }

    #[test]
    fn an_emptied_marker_is_none_and_a_damaged_one_never_panics() {
        let abort = Marker { committed: false, first_offset: None, ..MARKER };
        assert_eq!(Marker::parse(abort.encode(0, None).batch()), Some(abort));
        let bytes = MARKER.encode(0, None).stamp(0, 0);
        let emptied = retain(Batch::parse(&bytes).unwrap(), 0, |_| false).unwrap().unwrap();
        assert_eq!(Marker::parse(Batch::parse(&emptied).unwrap()), None);
        for bit in 0..bytes.len() * 8 {
            let mut damaged = bytes.to_vec();
            damaged[bit / 8] ^= 1 << (bit % 8);
            _ = Batch::parse(&damaged).map(Marker::parse);
        }
    }
}
