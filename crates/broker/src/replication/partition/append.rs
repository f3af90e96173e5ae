//! A leader's appends, and the producers that wait for them.

use std::collections::VecDeque;
use std::sync::Arc;

use highwater_metadata::{Fault, LeaderEpoch, MonotonicTime, Offset};
use highwater_wire::batch::{NO_TIMESTAMP, ValidBatch};
use tokio::sync::oneshot;
use tokio::sync::oneshot::error::TryRecvError;
use tokio::time::Instant;

use super::disk::check_writable;
use super::{Partition, PartitionState};
use crate::error::PartitionError;
use crate::replica::transactions::Verification;
use crate::replica::{AckResult, ReplicaState};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acks {
    /// A write with acks=0 waits like this too, so that its producer cannot outrun the disk.
    Leader,
    All,
}

/// A batch that has its place in the leader's log, since now or since an earlier attempt.
#[derive(Debug)]
pub struct PendingAppend {
    pub base: Offset,
    pub max_timestamp: i64,
    pub log_start: Offset,
    /// This receives a result when the write may be acknowledged. It is `None` if there is nothing to wait for.
    confirmation: Option<oneshot::Receiver<Result<(), PartitionError>>>,
}

/// The writes that wait for the leader's own write or flush, and for the high watermark. Each queue is in order of offset.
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
    /// Stages the batches in order, and returns a result for each. They are then written with one system call, and sent
    /// to the followers that are not lagging.
    ///
    /// The batches are either all outside transactions, or all of one producer epoch's transaction. If they begin that
    /// transaction, they need a `verification`.
    pub fn append(
        self: &Arc<Self>,
        batches: Vec<ValidBatch>,
        acks: Acks,
        verification: Option<Verification>,
    ) -> Vec<Result<PendingAppend, PartitionError>> {
        self.update_and_write(|state, now| {
            let admitted = self.admit_transactional(state, &batches, verification, now);
            match admitted.and_then(|()| self.check_append(state, acks, now)) {
                Ok(epoch) => batches.into_iter().map(|batch| self.stage(state, batch, epoch, acks)).collect(),
                Err(error) => batches.iter().map(|_| Err(error.clone())).collect(),
            }
        })
    }

    pub(super) fn append_one(
        &self,
        state: &mut PartitionState,
        batch: ValidBatch,
        acks: Acks,
        now: MonotonicTime,
    ) -> Result<PendingAppend, PartitionError> {
        let epoch = self.check_append(state, acks, now)?;
        self.stage(state, batch, epoch, acks)
    }

    fn check_append(
        &self,
        state: &PartitionState,
        acks: Acks,
        now: MonotonicTime,
    ) -> Result<LeaderEpoch, PartitionError> {
        let epoch = state.replica.check_append(acks == Acks::All)?;
        check_writable(state.fault.as_ref())?;
        self.check_backlog(state, now)?;
        Ok(epoch)
    }

    fn stage(
        &self,
        state: &mut PartitionState,
        batch: ValidBatch,
        epoch: LeaderEpoch,
        acks: Acks,
    ) -> Result<PendingAppend, PartitionError> {
        let time = self.shared.env.wall_clock();
        let appended = state.log.stage_as_leader(batch, epoch, time)?;
        if let Some(trace) = state.trace.as_mut().filter(|_| !appended.is_duplicate) {
            trace.on_append(appended.base, appended.end, acks == Acks::All, time, Instant::now());
        }
        let pending = state.await_offset(epoch, appended.end, acks);
        Ok(PendingAppend { base: appended.base, max_timestamp: appended.max_timestamp.0, ..pending })
    }
}

impl PartitionState {
    /// Returns an append of nothing, which is confirmed when the records below `end` may be acknowledged.
    pub(super) fn await_offset(&mut self, epoch: LeaderEpoch, end: Offset, acks: Acks) -> PendingAppend {
        let confirmation = self.purgatory.get_or_insert_default().register(&self.replica, epoch, end, acks);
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

    /// Fails the writes that reach past `end`, whose batches have been dropped.
    pub fn fail_after(&mut self, end: Offset, error: &PartitionError) {
        for queue in [&mut self.leader, &mut self.all] {
            while let Some(waiter) = queue.pop_back_if(|waiter| waiter.end > end) {
                _ = waiter.sender.send(Err(error.clone()));
            }
        }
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
