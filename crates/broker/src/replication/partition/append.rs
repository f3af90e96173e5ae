//! A leader's appends, and the producers that wait for them.

use std::collections::VecDeque;
use std::sync::Arc;

use highwater_metadata::{Fault, LeaderEpoch, MonotonicTime, Offset};
use highwater_wire::batch::{NO_TIMESTAMP, ValidBatch};
use tokio::sync::oneshot;
use tokio::sync::oneshot::error::TryRecvError;

use super::disk::check_writable;
use super::{Partition, PartitionState};
use crate::error::PartitionError;
use crate::replica::transactions::Verification;
use crate::replica::{AckResult, ReplicaState};
use crate::replication::disk_waits::DiskCall;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acks {
    None,
    Leader,
    All,
}

/// A batch that is in the leader's log, since now or since an earlier attempt.
#[derive(Debug)]
pub struct PendingAppend {
    pub base: Offset,
    pub max_timestamp: i64,
    pub log_start: Offset,
    /// This receives a result when the write may be acknowledged. It is `None` if there is nothing to wait for.
    confirmation: Option<oneshot::Receiver<Result<(), PartitionError>>>,
}

/// The writes that wait for the leader's own flush, and for the high watermark. Each queue is in order of offset.
#[derive(Default)]
pub(super) struct ProducePurgatory {
    leader: VecDeque<Waiter>,
    all: VecDeque<Waiter>,
}

struct Waiter {
    epoch: LeaderEpoch,
    end: Offset,
    sender: oneshot::Sender<Result<(), PartitionError>>,
}

impl Partition {
    /// Appends the batches in order, with one system call, and sends them to the followers that are not lagging.
    /// Returns a result for each batch.
    ///
    /// The batches are either all outside transactions, or all of one producer epoch's transaction. If they begin that
    /// transaction, they need a `verification`.
    pub fn append(
        self: &Arc<Self>,
        batches: Vec<ValidBatch>,
        acks: Acks,
        verification: Option<Verification>,
    ) -> Vec<Result<PendingAppend, PartitionError>> {
        let count = batches.len();
        let mut results = Vec::with_capacity(count);
        let appended = self.update(|state, now| {
            self.admit_transactional(state, &batches, verification, now)?;
            self.append_locked(state, batches, acks, now, &mut results)
        });
        if let Err(error) = appended {
            results.resize_with(count, || Err(error.clone()));
        }
        results
    }

    /// Pushes a result for each batch that reached the log. An error applies to all the remaining batches.
    pub(super) fn append_locked(
        self: &Arc<Self>,
        state: &mut PartitionState,
        batches: Vec<ValidBatch>,
        acks: Acks,
        now: MonotonicTime,
        results: &mut Vec<Result<PendingAppend, PartitionError>>,
    ) -> Result<(), PartitionError> {
        let epoch = state.replica.check_append(acks == Acks::All)?;
        check_writable(state.fault.as_ref())?;
        let from = state.log.end();
        let mut appended = Vec::with_capacity(batches.len());
        let call = self.shared.disk_waits.begin(self.id, DiskCall::Write, std::time::Duration::ZERO);
        let written = state.log.append_as_leader(batches, epoch, self.shared.env.wall_clock(), &mut appended);
        drop(call);
        if state.log.end() > from {
            state.replica.on_append(state.log.end(), now);
            self.update_progress(state, now);
            let chunks = appended.iter_mut().filter_map(|result| result.as_mut().ok()?.bytes.take()).collect();
            self.send_to_followers(state, from, chunks);
        }
        results.extend(appended.into_iter().map(|result| {
            let appended = result?;
            let pending = state.await_offset(epoch, appended.end, acks);
            Ok(PendingAppend { base: appended.base, max_timestamp: appended.max_timestamp.0, ..pending })
        }));
        written.map_err(|error| self.on_disk_error(state, &error))
    }

    pub(super) fn append_one(
        self: &Arc<Self>,
        state: &mut PartitionState,
        batch: ValidBatch,
        acks: Acks,
        now: MonotonicTime,
    ) -> Result<PendingAppend, PartitionError> {
        let mut results = Vec::new();
        self.append_locked(state, vec![batch], acks, now, &mut results)?;
        results.pop().expect("each batch has a result")
    }
}

impl PartitionState {
    /// Returns an append of nothing, which is confirmed when the records below `end` may be acknowledged.
    pub(super) fn await_offset(&mut self, epoch: LeaderEpoch, end: Offset, acks: Acks) -> PendingAppend {
        let confirmation = self.purgatory.register(&self.replica, epoch, end, acks);
        PendingAppend { base: end, max_timestamp: NO_TIMESTAMP, log_start: self.log.start(), confirmation }
    }
}

impl PendingAppend {
    /// Returns the result of [`Self::confirmed`], if that is known already.
    pub fn try_confirmed(&mut self) -> Option<Result<(), PartitionError>> {
        let result = match self.confirmation.as_mut().map(oneshot::Receiver::try_recv) {
            None => Ok(()),
            Some(Ok(result)) => result,
            Some(Err(TryRecvError::Closed)) => Err(PartitionError::NotLeader),
            Some(Err(TryRecvError::Empty)) => return None,
        };
        self.confirmation = None;
        Some(result)
    }

    /// Waits until the write may be acknowledged. A failure is returned only once.
    pub async fn confirmed(&mut self) -> Result<(), PartitionError> {
        let Some(confirmation) = &mut self.confirmation else { return Ok(()) };
        let result = confirmation.await.unwrap_or(Err(PartitionError::NotLeader));
        self.confirmation = None;
        result
    }
}

impl ProducePurgatory {
    fn register(
        &mut self,
        replica: &ReplicaState,
        epoch: LeaderEpoch,
        end: Offset,
        acks: Acks,
    ) -> Option<oneshot::Receiver<Result<(), PartitionError>>> {
        let queue = match acks {
            Acks::None => return None,
            Acks::Leader => &mut self.leader,
            Acks::All => &mut self.all,
        };
        if replica.ack_result(epoch, end, acks == Acks::All) == Some(AckResult::Acknowledged) {
            return None;
        }
        // While the high watermark is stuck, waiters that have timed out must not pile up.
        if queue.len() == queue.capacity() {
            queue.retain(|waiter| !waiter.sender.is_closed());
        }
        let (sender, receiver) = oneshot::channel();
        // A duplicate batch waits for the offset of its original, which may not be the last.
        queue.insert(queue.partition_point(|waiter| waiter.end <= end), Waiter { epoch, end, sender });
        Some(receiver)
    }

    pub fn release(&mut self, replica: &ReplicaState, fault: Option<&Fault>) {
        for (queue, acks_all) in [(&mut self.leader, false), (&mut self.all, true)] {
            while let Some(waiter) = queue.front() {
                let result = match replica.ack_result(waiter.epoch, waiter.end, acks_all) {
                    Some(AckResult::Acknowledged) => Ok(()),
                    Some(AckResult::LeadershipLost) => Err(PartitionError::NotLeader),
                    Some(AckResult::NotEnoughReplicas) => Err(PartitionError::NotEnoughReplicasAfterAppend),
                    None => match check_writable(fault) {
                        // The flush that this write waits for will never happen.
                        Err(error) if waiter.end > replica.progress().written => Err(error),
                        _ => break,
                    },
                };
                if let Some(waiter) = queue.pop_front() {
                    _ = waiter.sender.send(result);
                }
            }
        }
    }
}
