//! The batches that one fetch returned for one partition. They are verified on arrival, and decoded as they are polled.

use std::cmp::Reverse;
use std::collections::VecDeque;

use bytes::{Buf, Bytes};
use highwater_wire::batch::{self, Batch, BatchError, Record, Records};
use kafka_protocol::messages::fetch_response::AbortedTransaction;
use rustc_hash::FxHashSet;

use super::error::ConsumeError;
use crate::coordinator::Position;
use crate::metadata::known;

/// This limit guards against decompression bombs. Real batches are a thousand times smaller.
const MAX_DECOMPRESSED_BYTES: usize = 1 << 30;

/// Whole batches, with good checksums unless `check.crcs` is off.
pub(super) struct CompletedFetch {
    pub reader: Reader,
    /// Where the next fetch begins.
    pub end: Position,
    /// Each leader epoch among the batches, and its first offset there.
    pub epochs: Vec<(i32, i64)>,
}

/// Iterates over the records of one completed fetch.
pub(super) struct Reader {
    rest: Bytes,
    /// The base offsets of the aborted batches in `rest`, in order.
    aborted: VecDeque<i64>,
    /// The batch being read, and the position after it.
    open: Option<(Records, Position)>,
    /// A record's error that waits until the records before it have been returned, and the position after it.
    pub held: Option<(ConsumeError, Position)>,
}

/// Follows a response's list of aborted transactions through its batches.
struct AbortedTransactions<'a> {
    /// Those that have not begun yet, with the earliest last.
    ahead: Vec<&'a AbortedTransaction>,
    /// The producers of those that have begun, and whose marker has not come yet.
    open: FxHashSet<i64>,
}

impl<'a> AbortedTransactions<'a> {
    fn new(listed: &'a [AbortedTransaction]) -> Self {
        let mut ahead = Vec::from_iter(listed);
        ahead.sort_unstable_by_key(|transaction| Reverse(transaction.first_offset));
        Self { ahead, open: FxHashSet::default() }
    }

    /// Returns whether a batch holds aborted records. It must see every batch, in order.
    fn includes(&mut self, batch: Batch<'_>) -> bool {
        if !batch.is_transactional() {
            return false;
        }
        while let Some(begun) = self.ahead.pop_if(|next| next.first_offset <= batch.last_offset()) {
            self.open.insert(begun.producer_id.0);
        }
        if batch.is_control() {
            self.open.remove(&batch.producer_id());
        }
        self.open.contains(&batch.producer_id())
    }
}

impl CompletedFetch {
    /// Takes the valid batches at the start of `records`. A corrupt batch is an error only if it is the first. The
    /// reader skips the records of the `aborted` transactions.
    pub fn check(
        records: &Bytes,
        from: i64,
        check_crcs: bool,
        aborted: &[AbortedTransaction],
    ) -> Result<Option<Self>, BatchError> {
        let mut transactions = AbortedTransactions::new(aborted);
        let mut aborted = VecDeque::new();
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
            if transactions.includes(batch) {
                aborted.push_back(batch.base_offset());
            }
            if batch.next_offset() > from {
                let epoch = known(batch.leader_epoch());
                end = Some(Position { offset: batch.next_offset(), epoch });
                let is_new = |epoch: &i32| epochs.last().is_none_or(|(last, _)| last != epoch);
                epochs.extend(epoch.filter(is_new).map(|epoch| (epoch, batch.base_offset())));
            }
        }
        let reader = Reader { rest: records.slice(..length), aborted, open: None, held: None };
        Ok(end.map(|end| Self { reader, end, epochs }))
    }
}

impl Reader {
    /// Returns the size of the batches that have not been opened.
    pub fn size(&self) -> usize {
        self.rest.len()
    }

    /// Returns the next record at or after `position`, and advances `position` past it. At the end, `position` also
    /// skips trailing markers, aborted records and compaction gaps.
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
            let is_aborted = self.aborted.front() == Some(&batch.base_offset());
            if is_aborted {
                self.aborted.pop_front();
            }
            if is_aborted || batch.is_control() {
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

    use highwater_wire::batch::{BatchBuilder, Marker, Producer};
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
        let chunk = CompletedFetch::check(&records.slice(..records.len() - 1), 2, true, &[]).unwrap().unwrap();
        assert_eq!((chunk.end.offset, &chunk.epochs[..]), (9, &[(1, 0), (2, 7)][..]));
        let mut reader = chunk.reader;
        let mut position = Position::at(2);
        let offsets: Vec<_> =
            std::iter::from_fn(|| reader.next(&mut position).unwrap()).map(|each| each.offset).collect();
        assert_eq!((offsets, position), (vec![2, 7, 8], chunk.end));
    }

    #[test]
    fn aborted_batches_and_markers_are_skipped_and_the_position_passes_them() {
        let data = |id, transactional| {
            let mut builder = BatchBuilder::new();
            if transactional {
                builder.set_transactional();
            }
            builder.append(0, None, Some(b"value"), []);
            builder.finish(Codec::None, Producer { id, epoch: 0, base_sequence: 0 }).to_vec()
        };
        let marker = |producer_id, committed| {
            let marker = Marker { producer_id, producer_epoch: 0, committed, coordinator_epoch: 0, first_offset: None };
            marker.encode(0, None).stamp(0, 0).to_vec()
        };
        let mut log = [
            data(1, true),
            data(2, true),
            data(3, false),
            marker(1, false),
            data(1, true),
            marker(2, true),
            marker(1, true),
            data(1, true),
            data(2, true),
            marker(1, false),
        ];
        for (batch, offset) in log.iter_mut().zip(0_i64..) {
            batch[..8].copy_from_slice(&offset.to_be_bytes());
        }
        let read = |aborted: &[(i64, i64)]| {
            let listed = |&(id, first): &(i64, i64)| {
                AbortedTransaction::default().with_producer_id(id.into()).with_first_offset(first)
            };
            let aborted: Vec<_> = aborted.iter().map(listed).collect();
            let mut reader = CompletedFetch::check(&log.concat().into(), 0, true, &aborted).unwrap().unwrap().reader;
            let mut position = Position::at(0);
            let offsets: Vec<_> =
                std::iter::from_fn(|| reader.next(&mut position).unwrap()).map(|each| each.offset).collect();
            (offsets, position.offset)
        };
        assert_eq!(read(&[(1, 7), (2, 8), (1, 0)]), (vec![1, 2, 4], 10));
        assert_eq!(read(&[]), (vec![0, 1, 2, 4, 7, 8], 10));
    }

    #[test]
    fn damage_is_reported_once_the_batches_before_it_are_taken() {
        let mut records = batches(&[(0, 0..1), (0, 1..2)]).to_vec();
        *records.last_mut().unwrap() ^= 1;
        let records = Bytes::from(records);
        let chunk = CompletedFetch::check(&records, 0, true, &[]).unwrap().unwrap();
        assert_eq!(chunk.end.offset, 1);
        assert!(matches!(
            CompletedFetch::check(&records.slice(chunk.reader.size()..), 1, true, &[]),
            Err(BatchError::Checksum { .. })
        ));
        assert_eq!(CompletedFetch::check(&records, 0, false, &[]).unwrap().unwrap().end.offset, 2);
    }
}
