//! The transactions that hold back a log's last stable offset: those that are open, and those whose marker is not
//! committed yet. They follow from the log's batches alone.

use std::collections::{BTreeMap, VecDeque};

use highwater_metadata::{Offset, ProducerId, Timestamp};
use serde::{Deserialize, Serialize};

use crate::cursor::{BatchInfo, BatchKind};
use crate::lazy_box::shared_default;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpenTransaction {
    pub producer_id: ProducerId,
    pub producer_epoch: i16,
    pub first_offset: Offset,
    /// When this replica first saw it, by the broker's clock.
    pub began: Timestamp,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct UnstableTransactions {
    /// All of them, by their first offset.
    by_first_offset: BTreeMap<Offset, OpenTransaction>,
    /// The first offset of each producer's open transaction.
    open: BTreeMap<ProducerId, Offset>,
    /// The marker offset and the first offset of each ended transaction, in the order of the markers.
    ended: VecDeque<(Offset, Offset)>,
    /// The offset after the last marker whose transaction was dropped from here.
    forgotten_below: Offset,
    /// Whether this was built from a damaged log, and so may lack a batch or a marker.
    pub is_incomplete: bool,
}

shared_default!(UnstableTransactions);

impl UnstableTransactions {
    pub fn unknown() -> Self {
        Self { is_incomplete: true, ..Self::default() }
    }

    pub fn is_unused(&self) -> bool {
        *self == Self::default()
    }

    #[inline]
    pub fn note_batch(&mut self, batch: &BatchInfo, now: Timestamp) {
        let Some(producer) = batch.producer.filter(|_| batch.kind != BatchKind::Plain) else { return };
        let producer_id = ProducerId(producer.id);
        if batch.is_control() {
            self.ended.extend(self.open.remove(&producer_id).map(|first_offset| (batch.base, first_offset)));
        } else if !self.open.contains_key(&producer_id) {
            self.insert(OpenTransaction {
                producer_id,
                producer_epoch: producer.epoch,
                first_offset: batch.base,
                began: now,
            });
        }
    }

    /// Drops the transactions whose markers lie below the high watermark.
    #[inline]
    pub fn forget_below(&mut self, high_watermark: Offset) {
        while let Some((marker, first_offset)) = self.ended.pop_front_if(|(marker, _)| *marker < high_watermark) {
            self.by_first_offset.remove(&first_offset);
            self.forgotten_below = marker + 1;
        }
    }

    pub fn forgotten_below(&self) -> Offset {
        self.forgotten_below
    }

    pub fn oldest(&self) -> Option<&OpenTransaction> {
        self.by_first_offset.values().next()
    }

    #[inline]
    pub fn open_of(&self, producer: ProducerId) -> Option<OpenTransaction> {
        self.open.get(&producer).map(|first_offset| self.by_first_offset[first_offset])
    }

    /// Returns the open transactions, oldest first.
    pub fn open(&self) -> impl Iterator<Item = OpenTransaction> {
        self.by_first_offset.values().copied().filter(|it| self.open.get(&it.producer_id) == Some(&it.first_offset))
    }

    /// Undoes the batches from `end` on, so that a cut marker reopens its transaction. That is impossible for a marker
    /// below [`Self::forgotten_below`].
    pub fn truncate(&mut self, end: Offset) {
        self.open.retain(|_, first_offset| *first_offset < end);
        self.by_first_offset.split_off(&end);
        while let Some((_, first_offset)) = self.ended.pop_back_if(|(marker, _)| *marker >= end) {
            if let Some(&reopened) = self.by_first_offset.get(&first_offset) {
                self.insert(reopened);
            }
        }
    }

    fn insert(&mut self, transaction: OpenTransaction) {
        self.open.insert(transaction.producer_id, transaction.first_offset);
        self.by_first_offset.insert(transaction.first_offset, transaction);
    }
}
