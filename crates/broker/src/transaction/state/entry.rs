//! One transactional id: its committed state, the one write that it may have under way, and the requests that wait.

use std::time::Duration;

use highwater_metadata::MonotonicTime;
use highwater_metadata::protocol::Report;
use kafka_protocol::ResponseError;

use super::messages::{End, MarkerDelivery, TransactionRequest, TransactionResponse, TransactionalId};
use super::metadata::{TransactionMetadata, TransactionState};
use super::rules::{Change, Decision, ForcedAbort};
use super::{ShardContext, memory};
use crate::coordinator::{ConnectionId, RequestId};
use crate::replica::transactions::MarkerRequest;

/// A request waits this long for an earlier write or transaction, before it gets CONCURRENT_TRANSACTIONS. Clients would
/// otherwise back off for far longer than those take.
const MAX_WAIT: Duration = Duration::from_millis(500);
/// A producer needs one waiting request for each broker at most.
const MAX_WAITING_REQUESTS: usize = 256;
/// A request waits this long for its own write. The write may still commit after that.
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);
/// How soon a change that no request has asked for is written again, if the log refused it.
const WRITE_RETRY: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub struct Entry {
    pub id: TransactionalId,
    /// This is `None` until the id's first record is committed.
    pub committed: Option<TransactionMetadata>,
    pending: Option<Box<PendingWrite>>,
    waiting: Vec<WaitingRequest>,
    /// The newest connection that the current producer epoch has used.
    connection: ConnectionId,
    markers: Markers,
    /// Whether the metadata has changed since the transaction was last checked for unclean elections.
    pub must_check_losses: bool,
    retry_at: MonotonicTime,
    /// The deadline under which the entry is listed in the manager's timers.
    pub timer: Option<MonotonicTime>,
    /// The entry's part of the shard's memory usage.
    pub charged: usize,
}

#[derive(Debug)]
struct PendingWrite {
    change: Change,
    reply: Option<(RequestId, TransactionResponse)>,
    deadline: MonotonicTime,
}

#[derive(Debug)]
struct WaitingRequest {
    id: RequestId,
    request: TransactionRequest,
    deadline: MonotonicTime,
}

/// How far the markers of a prepared transaction have got.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Markers {
    Unsent,
    Sent,
    Written,
}

impl Entry {
    /// Every connection before `connection` counts as abandoned.
    pub fn new(id: TransactionalId, committed: Option<TransactionMetadata>, connection: ConnectionId) -> Self {
        Self {
            id,
            committed,
            pending: None,
            waiting: Vec::new(),
            connection,
            markers: Markers::Unsent,
            must_check_losses: true,
            retry_at: MonotonicTime::default(),
            timer: None,
            charged: 0,
        }
    }

    /// Returns whether the entry is no different from one that never existed.
    pub fn is_dead(&self) -> bool {
        self.committed.is_none() && self.pending.is_none() && self.waiting.is_empty()
    }

    /// Returns the state that is being written. It is `None` for a tombstone, or if there is no write.
    pub fn next(&self) -> Option<&TransactionMetadata> {
        self.pending.as_ref()?.change.next.as_ref()
    }

    /// Queues a request for [`Self::advance`].
    pub fn enqueue(&mut self, id: RequestId, request: TransactionRequest, context: &mut ShardContext) {
        if self.waiting.len() < MAX_WAITING_REQUESTS {
            self.waiting.push(WaitingRequest { id, request, deadline: context.now.moment + MAX_WAIT });
        } else {
            context.replies.push((id, Err(ResponseError::ConcurrentTransactions)));
        }
    }

    /// Does whatever is due, and answers the requests that can be answered. Call this after every event.
    pub fn advance(&mut self, context: &mut ShardContext) {
        let now = context.now.moment;
        if let Some(pending) = self.pending.as_mut().filter(|pending| pending.deadline <= now) {
            let timed_out = pending.reply.take().map(|(id, _)| (id, Err(ResponseError::CoordinatorNotAvailable)));
            context.replies.extend(timed_out);
        }
        self.send_markers(context);
        let mut is_free = self.pending.is_none() && context.leadership.is_confirmed();
        // No request may get ahead of such a change, even while the log refuses it.
        if is_free && let Some(change) = self.due_change(context) {
            is_free = false;
            if self.retry_at <= now {
                self.write(change, None, context);
            }
        }
        for waiting in std::mem::take(&mut self.waiting) {
            let Some(waiting) = self.try_request(waiting, is_free && self.pending.is_none(), context) else { continue };
            if waiting.deadline <= now {
                context.replies.push((waiting.id, Err(ResponseError::ConcurrentTransactions)));
            } else {
                self.waiting.push(waiting);
            }
        }
    }

    /// Returns when [`Self::advance`] next has something to do.
    pub fn deadline(&self, context: &ShardContext) -> Option<MonotonicTime> {
        let now = context.now;
        let own = match &self.pending {
            Some(pending) => pending.reply.is_some().then_some(pending.deadline),
            None if self.committed.is_none() || !context.leadership.is_confirmed() => None,
            None if self.retry_at > now.moment => Some(self.retry_at),
            None => {
                let deadline = self.committed.as_ref().and_then(|state| context.rules().deadline(state));
                deadline.map(|deadline| now.moment + (deadline - now.wall))
            }
        };
        own.into_iter().chain(self.waiting.iter().map(|waiting| waiting.deadline)).min()
    }

    pub fn handle_markers_written(&mut self) {
        assert_eq!(self.markers, Markers::Sent, "markers were written that {:?} had not sent", self.id);
        self.markers = Markers::Written;
    }

    pub fn handle_write_committed(&mut self, context: &mut ShardContext) {
        let PendingWrite { change, reply, .. } = *self.pending.take().expect("a committed write was pending");
        let before = std::mem::replace(&mut self.committed, change.next);
        assert!(
            before.as_ref().zip(self.committed.as_ref()).is_none_or(|(before, after)| may_follow(before, after)),
            "{:?} went from {before:?} to {:?}",
            self.id,
            self.committed
        );
        let producer = |state: &Option<TransactionMetadata>| state.as_ref().map(TransactionMetadata::current_producer);
        if producer(&before) != producer(&self.committed) {
            self.connection = ConnectionId::default();
        }
        if before != self.committed {
            self.markers = Markers::Unsent;
        }
        self.must_check_losses = true;
        context.replies.extend(reply.map(|(id, response)| (id, Ok(response))));
        if let (Some(ForcedAbort { reason, partition }), Some(before)) = (change.forced_abort, before) {
            context.reports.push(Report::TransactionAborted {
                transactional_id: Some(super::reported_id(&self.id)),
                producer_id: before.producer.id,
                producer_epoch: before.producer.epoch,
                partition,
                reason,
            });
        }
    }

    /// Call this when the log has not taken the write, which therefore never takes effect.
    pub fn handle_write_failed(&mut self, context: &mut ShardContext) {
        let pending = self.pending.take().expect("a failed write was pending");
        let replies = pending.reply.map(|(id, _)| id).into_iter().chain(self.waiting.drain(..).map(|it| it.id));
        context.replies.extend(replies.map(|id| (id, Err(ResponseError::CoordinatorNotAvailable))));
        self.retry_at = context.now.moment + WRITE_RETRY;
    }

    /// A committed outcome is final, so its markers may be sent even while the leadership is in doubt.
    fn send_markers(&mut self, context: &mut ShardContext) {
        let Some(state) = self.committed.as_ref().filter(|state| state.state.is_prepared()) else { return };
        if self.markers == Markers::Unsent {
            self.markers = Markers::Sent;
            let request = MarkerRequest {
                producer: state.producer,
                transaction_epoch: state.transaction_epoch(),
                committed: state.state == TransactionState::PrepareCommit,
                coordinator_epoch: context.coordinator_epoch,
            };
            let partitions = state.partitions.keys().copied().collect();
            context.deliveries.push(MarkerDelivery { id: self.id.clone(), request, partitions });
        }
    }

    /// Returns the change that is due without any request.
    fn due_change(&mut self, context: &ShardContext) -> Option<Change> {
        let state = self.committed.as_ref()?;
        if self.markers == Markers::Written {
            return Some(Change { next: Some(state.completed(context.now.wall)), forced_abort: None });
        }
        let abort = self.must_check_losses.then(|| context.rules().abort_after_loss(state)).flatten();
        self.must_check_losses = abort.is_some();
        abort.or_else(|| context.rules().overdue_change(state))
    }

    /// Answers the request or starts its write. Returns it if it has to wait.
    fn try_request(
        &mut self,
        waiting: WaitingRequest,
        is_free: bool,
        context: &mut ShardContext,
    ) -> Option<WaitingRequest> {
        let decision = if !self.admit_connection(&waiting.request) {
            Ok(Decision::Reply(TransactionResponse::AbandonedConnection))
        } else if is_free || matches!(waiting.request, TransactionRequest::Describe | TransactionRequest::Verify { .. })
        {
            context.rules().decide(self.committed.as_ref(), &waiting.request)
        } else {
            return Some(waiting);
        };
        let result = match decision {
            Ok(Decision::Reply(response)) if is_free || self.outlasts_write(&response) => Ok(response),
            Err(error @ ResponseError::TransactionalIdNotFound) => Err(error),
            _ if !is_free => return Some(waiting),
            Ok(Decision::Reply(_) | Decision::Wait) => return Some(waiting),
            Ok(Decision::Write(change, _)) if !memory::may_write(self, &change, context) => Err(memory::OVER_LIMIT),
            Ok(Decision::Write(change, None)) => {
                self.write(change, None, context);
                return Some(waiting);
            }
            Ok(Decision::Write(change, Some(response))) => {
                self.write(change, Some((waiting.id, response)), context);
                return None;
            }
            Err(error) => Err(error),
        };
        context.replies.push((waiting.id, result));
        None
    }

    /// Returns whether a response may be given although the state is about to change.
    fn outlasts_write(&self, response: &TransactionResponse) -> bool {
        match response {
            TransactionResponse::Described(_) | TransactionResponse::AbandonedConnection => true,
            // A producer writes to some partitions while it adds others.
            TransactionResponse::Verified(included) => {
                self.next().is_some_and(|next| next.state == TransactionState::Ongoing) && !included.contains(&false)
            }
            _ => false,
        }
    }

    /// Records the connection of a request, and returns false if its producer has abandoned it.
    fn admit_connection(&mut self, request: &TransactionRequest) -> bool {
        let (TransactionRequest::AddPartitions { producer, connection, .. }
        | TransactionRequest::End(End { producer, connection, .. })) = *request
        else {
            return true;
        };
        self.committed.as_ref().is_none_or(|state| state.current_producer() != producer)
            || self.connection.advance_to(connection)
    }

    fn write(&mut self, change: Change, reply: Option<(RequestId, TransactionResponse)>, context: &mut ShardContext) {
        let write = PendingWrite { change, reply, deadline: context.now.moment + WRITE_TIMEOUT };
        assert!(self.pending.replace(Box::new(write)).is_none(), "{:?} has two writes under way", self.id);
        context.unsent.push_back(self.id.clone());
    }
}

/// Returns whether a transition keeps what was promised: an outcome is final, a transaction ends only through its
/// markers, and an epoch never goes back.
fn may_follow(before: &TransactionMetadata, after: &TransactionMetadata) -> bool {
    let keeps_partitions = || before.partitions.keys().all(|id| after.partitions.contains_key(id));
    let follows = match before.state {
        _ if before == after => true,
        TransactionState::Ongoing => after.state.is_active() && keeps_partitions(),
        TransactionState::PrepareCommit => after.state == TransactionState::CompleteCommit,
        TransactionState::PrepareAbort => after.state == TransactionState::CompleteAbort,
        _ => true,
    };
    follows && (before.producer.id != after.producer.id || before.producer.epoch <= after.producer.epoch)
}
