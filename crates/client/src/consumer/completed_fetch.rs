//! The batches that one fetch returned for one partition. They are verified on arrival, and decoded as they are polled.

use bytes::{Buf, Bytes};
use highwater_wire::batch::{self, Batch, BatchError, Record, Records};

use super::error::ConsumeError;
use crate::coordinator::Position;
use crate::metadata::known;

/// This limit guards against decompression bombs. Real batches are a thousand times smaller.
const MAX_DECOMPRESSED_BYTES: usize = 1 << 30;

/// Whole batches, with good checksums unless `check.crcs` is off.
pub(super) struct CompletedFetch {
    pub bytes: Bytes,
    /// Where the next fetch begins.
    pub end: Position,
    /// Each leader epoch among the batches, and its first offset there.
    pub epochs: Vec<(i32, i64)>,
}

/// Iterates over the records of one completed fetch.
pub(super) struct Reader {
    rest: Bytes,
    /// The batch being read, and the position after it.
    open: Option<(Records, Position)>,
    /// A record's error that waits until the records before it have been returned, and the position after it.
    pub held: Option<(ConsumeError, Position)>,
}

impl CompletedFetch {
    /// Takes the valid batches at the start of `records`. A corrupt batch is an error only if it is the first.
    pub fn check(records: &Bytes, from: i64, check_crcs: bool) -> Result<Option<Self>, BatchError> {
        let mut length = 0;
        let mut end = None;
        let mut epochs = Vec::<(i32, i64)>::new();
        for batch in batch::batches(records) {
            let batch =
                match batch.and_then(|batch| if check_crcs { batch.verify_crc().map(|()| batch) } else { Ok(batch) }) {
                    Ok(batch) => batch,
                    Err(error) if end.is_none() => return Err(error),
                    Err(_) => break,
                };
            length += batch.size();
            if batch.next_offset() > from {
                let epoch = known(batch.leader_epoch());
                end = Some(Position { offset: batch.next_offset(), epoch });
                let is_new = |epoch: &i32| epochs.last().is_none_or(|(last, _)| last != epoch);
                epochs.extend(epoch.filter(is_new).map(|epoch| (epoch, batch.base_offset())));
            }
        }
        Ok(end.map(|end| Self { bytes: records.slice(..length), end, epochs }))
    }
}

impl Reader {
    pub fn new(bytes: Bytes) -> Self {
        Self { rest: bytes, open: None, held: None }
    }

    /// Returns the next record at or after `position`, and advances `position` past it. At the end, `position` also
    /// skips trailing compaction gaps.
    #[inline]
    pub fn next(&mut self, position: &mut Position) -> Result<Option<Record>, BatchError> {
        loop {
            if let Some((records, end)) = &mut self.open {
                // A fetch from the middle of a batch brings all of it.
                while let Some(record) = records.next().transpose()? {
                    if record.offset >= position.offset {
                        *position = Position { offset: record.offset.saturating_add(1), epoch: end.epoch };
                        return Ok(Some(record));
                    }
                }
                position.advance_to(*end);
                self.open = None;
            }
            if self.rest.is_empty() {
                return Ok(None);
            }
            let batch = Batch::parse(&self.rest)?;
            let size = batch.size();
            let end = Position { offset: batch.next_offset(), epoch: known(batch.leader_epoch()) };
            if batch.is_control() {
                position.advance_to(end);
            } else {
                self.open = Some((batch::records(&self.rest, MAX_DECOMPRESSED_BYTES)?, end));
            }
            self.rest.advance(size);
        }
    }
}

impl Position {
    fn advance_to(&mut self, end: Self) {
        if end.offset > self.offset {
            *self = end;
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use std::ops::Range;

    use highwater_wire::batch::{BatchBuilder, Producer};
    use highwater_wire::compression::Codec;

    use super::*;

    pub fn batches(parts: &[(i32, Range<i64>)]) -> Bytes {
        let mut bytes = Vec::new();
        for (epoch, offsets) in parts {
            let mut builder = BatchBuilder::new();
            offsets.clone().for_each(|_| builder.append(0, None, Some(b"value"), []));
            let mut batch = builder.finish(Codec::None, Producer::NONE);
            batch[..8].copy_from_slice(&offsets.start.to_be_bytes());
            batch[12..16].copy_from_slice(&epoch.to_be_bytes());
            bytes.extend(batch);
        }
        bytes.into()
    }

    #[test]
    fn reading_starts_inside_a_batch_crosses_gaps_and_ignores_a_cut_off_tail() {
        let records = batches(&[(1, 0..3), (2, 7..9), (2, 9..12)]);
        let chunk = CompletedFetch::check(&records.slice(..records.len() - 1), 2, true).unwrap().unwrap();
        assert_eq!((chunk.end.offset, &chunk.epochs[..]), (9, &[(1, 0), (2, 7)][..]));
        let mut reader = Reader::new(chunk.bytes);
        let mut position = Position::at(2);
        let offsets: Vec<_> =
            std::iter::from_fn(|| reader.next(&mut position).unwrap()).map(|each| each.offset).collect();
        assert_eq!((offsets, position), (vec![2, 7, 8], chunk.end));
    }

    #[test]
    fn damage_is_reported_once_the_batches_before_it_are_taken() {
        let mut records = batches(&[(0, 0..1), (0, 1..2)]).to_vec();
        *records.last_mut().unwrap() ^= 1;
        let records = Bytes::from(records);
        let chunk = CompletedFetch::check(&records, 0, true).unwrap().unwrap();
        assert_eq!(chunk.end.offset, 1);
        assert!(matches!(
            CompletedFetch::check(&records.slice(chunk.bytes.len()..), 1, true),
            Err(BatchError::Checksum { .. })
        ));
        assert_eq!(CompletedFetch::check(&records, 0, false).unwrap().unwrap().end.offset, 2);
    }
}
