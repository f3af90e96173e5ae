//! A leader's rules for transactions: which batch may begin or join one, and which marker may end one.
//!
//! A marker ends whatever its producer has open in the partition. So these rules keep out every batch that no marker
//! would follow, and every marker that is not meant for the open transaction.

use highwater_log::{Log, OpenTransaction, ProducerSummary};
use highwater_metadata::{BrokerEpoch, LeaderEpoch, Offset, ProducerId};
use highwater_wire::batch::{Producer, ValidBatch};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ProducerIdAndEpoch {
    pub id: ProducerId,
    pub epoch: i16,
}

/// The moment at which a leader asked a coordinator about a producer's transaction. The answer holds only as long as the
/// leader epoch lasts and the log gets no marker of that producer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Verification {
    pub leader_epoch: LeaderEpoch,
    pub log_end: Offset,
}

/// A coordinator's order to end a transaction in one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MarkerRequest {
    /// The epoch is above `transaction_epoch` if the marker also fences the producer.
    pub producer: ProducerIdAndEpoch,
    /// No batch of the transaction has a lower epoch than this.
    pub transaction_epoch: i16,
    pub committed: bool,
    pub coordinator_epoch: LeaderEpoch,
}

/// Names a stream of calls from one broker. A stream that the broker opened later has a higher id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallStreamId {
    pub broker_epoch: BrokerEpoch,
    pub number: u64,
}

/// What a leader does with a batch or a marker that it has not rejected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    Append,
    /// The producer has an earlier transaction open, which its coordinator no longer knows. That one is aborted first,
    /// or it would share the outcome of this one.
    AbortEarlierFirst(OpenTransaction),
    /// The producer has a later epoch in this log, so the marker has nothing to end.
    Obsolete,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TransactionError {
    #[error("the transaction's coordinator has not confirmed that this partition is part of it; nothing was written")]
    Unverified,
    #[error("this partition is not part of an ongoing transaction of the producer")]
    NotInTransaction,
    #[error("the producer's epoch is not the current one of its transactional id")]
    Fenced,
    #[error("the producer id does not belong to the transactional id")]
    WrongProducerId,
    #[error("a transactional batch needs a request with a transactional id")]
    NoTransactionalId,
    #[error("the transaction would exceed a limit of its coordinator")]
    OverLimit,
    #[error("a later coordinator has written a marker for this producer")]
    CoordinatorFenced,
}

impl From<Producer> for ProducerIdAndEpoch {
    fn from(producer: Producer) -> Self {
        Self { id: ProducerId(producer.id), epoch: producer.epoch }
    }
}

impl ProducerIdAndEpoch {
    /// Returns the producer of a batch, if the batch is part of a transaction.
    #[inline]
    pub fn of_transaction(batch: &ValidBatch) -> Option<Self> {
        batch.header().is_transactional().then(|| batch.header().producer())?.map(Self::from)
    }
}

impl Verification {
    /// Returns whether the answer still holds. `known` is the producer as the log knows it now.
    pub fn holds(self, known: Option<&ProducerSummary>, leader_epoch: LeaderEpoch) -> bool {
        let last_marker = known.and_then(|known| known.last_marker);
        self.leader_epoch == leader_epoch && last_marker.is_none_or(|marker| marker.offset < self.log_end)
    }
}

impl CallStreamId {
    /// Records that a sender, whose latest stream so far is `self`, has used `stream`. Returns false if the sender has
    /// given that stream up. It has then repeated its markers, and the first copies could end a later transaction.
    pub fn advance_to(&mut self, stream: Self) -> bool {
        *self = stream.max(*self);
        *self == stream
    }
}

/// Returns whether a batch of this epoch would begin a transaction in the log, and so needs a [`Verification`].
pub fn begins_transaction(known: Option<&ProducerSummary>, epoch: i16) -> bool {
    known.and_then(|known| known.transaction).is_none_or(|open| open.producer_epoch != epoch)
}

/// Checks a transactional batch of the producer epoch `epoch`. The log then checks its epoch and sequence number.
pub fn check_batch(
    known: Option<&ProducerSummary>,
    epoch: i16,
    verification: Option<Verification>,
    leader_epoch: LeaderEpoch,
) -> Result<Admission, TransactionError> {
    let is_fenced = known.is_some_and(|known| epoch < known.epoch);
    if is_fenced || !begins_transaction(known, epoch) {
        return Ok(Admission::Append);
    }
    if !verification.is_some_and(|verification| verification.holds(known, leader_epoch)) {
        return Err(TransactionError::Unverified);
    }
    Ok(known.and_then(|known| known.transaction).map_or(Admission::Append, Admission::AbortEarlierFirst))
}

pub fn check_marker(known: Option<&ProducerSummary>, request: &MarkerRequest) -> Result<Admission, TransactionError> {
    let Some(known) = known else { return Ok(Admission::Append) };
    // A commit that raised the epoch has no batch of the new one, so such a batch belongs to the next transaction.
    let is_overtaken =
        request.committed && known.transaction.is_some_and(|open| open.producer_epoch > request.transaction_epoch);
    if request.producer.epoch < known.epoch || is_overtaken {
        return Ok(Admission::Obsolete);
    }
    if known.last_marker.is_some_and(|last| request.coordinator_epoch.0 < last.coordinator_epoch) {
        return Err(TransactionError::CoordinatorFenced);
    }
    let earlier = known.transaction.filter(|open| open.producer_epoch < request.transaction_epoch);
    Ok(earlier.map_or(Admission::Append, Admission::AbortEarlierFirst))
}

/// Returns whether a leader may abort `open`, which every coordinator has disowned since `asked`. A later batch may be
/// part of a new transaction of the same epoch, which the abort would tear.
pub fn may_abort_disowned(known: Option<&ProducerSummary>, open: OpenTransaction, asked: Verification) -> bool {
    known.is_some_and(|known| {
        known.transaction == Some(open) && known.written_up_to.is_none_or(|end| end <= asked.log_end)
    })
}

/// Returns the transactions that have been open since before the unclean election that began `unclean_epoch`.
pub fn open_since_before_election(log: &Log, unclean_epoch: LeaderEpoch) -> Vec<OpenTransaction> {
    let before = log.epoch_end(LeaderEpoch(unclean_epoch.0 - 1));
    // Once retention has removed every earlier epoch, the offset is that of some later one.
    log.open_transactions().take_while(|open| before.epoch.is_some() && open.first_offset < before.offset).collect()
}
