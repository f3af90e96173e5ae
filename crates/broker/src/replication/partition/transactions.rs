//! A leader's part in transactions: it admits their batches, appends their markers, and aborts those that nobody else
//! would end. The [rules](crate::replica::transactions) decide.

use std::sync::Arc;

use highwater_log::OpenTransaction;
use highwater_metadata::protocol::Report;
use highwater_metadata::{INTERNAL_TOPICS, LeaderEpoch, MonotonicTime, Reason};
use highwater_wire::batch::{Marker, ValidBatch};
use tracing::warn;

use super::{Acks, Partition, PartitionState, PendingAppend};
use crate::error::PartitionError;
use crate::replica::transactions::{
    Admission, MarkerRequest, ProducerIdAndEpoch, Verification, check_batch, check_marker, may_abort_disowned,
    open_since_before_election,
};

/// A scan goes on with what was appended while it ran, this many times. Then it is left to the next round of repairs.
const SCAN_ROUNDS: usize = 100;

impl Partition {
    /// Appends a coordinator's marker with acks=all, if this replica leads in `leader_epoch`.
    pub fn append_marker(
        self: &Arc<Self>,
        leader_epoch: LeaderEpoch,
        request: &MarkerRequest,
    ) -> Result<PendingAppend, PartitionError> {
        self.update(|state, now| {
            state.check_leader(Some(leader_epoch))?;
            self.abort_after_unclean_election(state, now)?;
            match check_marker(state.log.producer(request.producer.id).as_ref(), request)? {
                Admission::Append => {}
                Admission::AbortEarlierFirst(open) => _ = self.abort(state, open, Reason::TransactionDisowned, now)?,
                Admission::Obsolete => return Ok(state.await_offset(leader_epoch, state.log.staged_end(), Acks::All)),
            }
            let MarkerRequest { producer, committed, coordinator_epoch, .. } = *request;
            self.write_marker(state, producer, committed, coordinator_epoch.0, Acks::All, now)
        })
    }

    /// Aborts a transaction that every coordinator has disowned since `asked`. Returns `None` if the transaction has
    /// ended or gone on meanwhile.
    pub fn abort_disowned(
        self: &Arc<Self>,
        open: OpenTransaction,
        asked: Verification,
        reason: Reason,
    ) -> Result<Option<PendingAppend>, PartitionError> {
        self.update(|state, now| {
            let leader_epoch = state.check_leader(Some(asked.leader_epoch))?;
            if !may_abort_disowned(state.log.producer(open.producer_id).as_ref(), open, asked) {
                return Ok(None);
            }
            self.abort(state, open, reason, now)?;
            Ok(Some(state.await_offset(leader_epoch, state.log.staged_end(), Acks::All)))
        })
    }

    /// Checks that batches which are about to be appended may begin or join their transaction, if they have one.
    #[inline]
    pub(super) fn admit_transactional(
        self: &Arc<Self>,
        state: &mut PartitionState,
        batches: &[ValidBatch],
        verification: Option<Verification>,
        now: MonotonicTime,
    ) -> Result<(), PartitionError> {
        let transaction = batches.first().and_then(ProducerIdAndEpoch::of_transaction);
        debug_assert!(batches.iter().all(|batch| ProducerIdAndEpoch::of_transaction(batch) == transaction));
        let Some(producer) = transaction else { return Ok(()) };
        let leader_epoch = state.check_leader(None)?;
        self.abort_after_unclean_election(state, now)?;
        let admission =
            check_batch(state.log.producer(producer.id).as_ref(), producer.epoch, verification, leader_epoch)?;
        if let Admission::AbortEarlierFirst(open) = admission {
            self.abort(state, open, Reason::TransactionDisowned, now)?;
        }
        Ok(())
    }

    /// Aborts the transactions that were open at the latest unclean election. It may have lost their markers, and the
    /// producer's next marker would then stand in for the lost one.
    ///
    /// This comes before every transactional write, so it also fails if the open transactions are not known.
    pub(super) fn abort_after_unclean_election(
        self: &Arc<Self>,
        state: &mut PartitionState,
        now: MonotonicTime,
    ) -> Result<(), PartitionError> {
        state.check_leader(None)?;
        state.log.check_transactions_known().map_err(PartitionError::storage)?;
        let Some(leader_epoch) = state.replica.state().unclean_epoch() else { return Ok(()) };
        open_since_before_election(&state.log, leader_epoch)
            .into_iter()
            .try_for_each(|open| self.abort(state, open, Reason::UncleanElection { leader_epoch }, now).map(drop))
    }

    /// Reads the log for its open transactions, if damage that is now repaired had hidden them. This blocks.
    pub(super) fn find_transactions_again(self: &Arc<Self>) {
        let mut next = self.inspect(|state| state.log.begin_transaction_scan());
        for _ in 0..SCAN_ROUNDS {
            let Some(scan) = next else { return };
            let scan = match scan.run(self.shared.env.wall_clock()) {
                Ok(scan) => scan,
                Err(error) => return warn!("{self} cannot find its open transactions yet: {error}"),
            };
            next = self.update(|state, now| {
                let rest = state.log.finish_transaction_scan(scan);
                _ = self.abort_after_unclean_election(state, now);
                state.wake_watchers();
                rest
            });
        }
    }

    /// Aborts a transaction in this partition alone, and reports that. The marker raises no epoch, since only a
    /// coordinator may, and is written however few replicas are in sync.
    fn abort(
        self: &Arc<Self>,
        state: &mut PartitionState,
        open: OpenTransaction,
        reason: Reason,
        now: MonotonicTime,
    ) -> Result<PendingAppend, PartitionError> {
        let known = state.log.producer(open.producer_id).expect("the producer of an open transaction is known");
        let producer = ProducerIdAndEpoch { id: known.id, epoch: known.epoch };
        let coordinator_epoch = known.last_marker.map_or(-1, |marker| marker.coordinator_epoch);
        let appended = self.write_marker(state, producer, false, coordinator_epoch, Acks::Leader, now)?;
        self.shared.aborts.push(Report::TransactionAborted {
            transactional_id: None,
            producer_id: open.producer_id,
            producer_epoch: open.producer_epoch,
            partition: Some(self.id),
            reason,
        });
        Ok(appended)
    }

    fn write_marker(
        self: &Arc<Self>,
        state: &mut PartitionState,
        producer: ProducerIdAndEpoch,
        committed: bool,
        coordinator_epoch: i32,
        acks: Acks,
        now: MonotonicTime,
    ) -> Result<PendingAppend, PartitionError> {
        let batch =
            state.log.marker(producer.id, producer.epoch, committed, coordinator_epoch, self.shared.env.wall_clock());
        let for_coordinator = INTERNAL_TOPICS.contains(&&*self.topic).then(|| Marker::parse(batch.batch())).flatten();
        let appended = self.append_one(state, batch, acks, now)?;
        let for_coordinator = for_coordinator.filter(|marker| marker.first_offset.is_some());
        state.markers.extend(for_coordinator.map(|marker| (appended.base, marker)));
        Ok(appended)
    }
}

impl PartitionState {
    /// Returns the present moment, for a question to a coordinator. What is staged counts as later than that.
    pub fn verification(&self) -> Result<Verification, PartitionError> {
        Ok(Verification { leader_epoch: self.check_leader(None)?, log_end: self.log.end() })
    }
}
