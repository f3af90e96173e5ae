//! The state of a transactional producer, and which step it allows. This module uses no I/O and no clock.
//!
//! Each step changes the state before it sends a request, as if no answer will come. So a step that is cancelled leaves
//! the same state as one that has timed out.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use super::delivery::SendCause;
use super::queue::ProducerIdAndEpoch;
use super::transaction_error::{TransactionCause, TransactionError};
use crate::error::{Error, ErrorCode};
use crate::partition::TopicPartition;

#[derive(Default)]
pub(super) struct TransactionState {
    phase: Phase,
    session: Session,
    /// This counts the transactions, so that a slow `send` cannot join a later one.
    number: u64,
    current: Current,
}

/// What every transactional request names, and the versions that it is sent in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Session {
    pub producer: ProducerIdAndEpoch,
    pub protocol: Protocol,
}

/// A level of Kafka's feature `transaction.version`. Brokers tell them apart by the versions of the requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Protocol {
    V1,
    V2,
}

/// The request that an abort needs next.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum AbortStep {
    EndTransaction(Session),
    RaiseEpoch(Session),
    Done,
}

#[derive(Default)]
enum Phase {
    #[default]
    Uninitialized,
    Ready,
    Open,
    /// A commit waits for the records. It has sent nothing, so an abort is still possible.
    Flushing,
    /// The coordinator may have the commit. The cause says why there is no answer yet.
    Committing(TransactionCause),
    Aborting,
    Fatal(TransactionError),
}

/// The transaction between its beginning and its end.
#[derive(Default)]
struct Current {
    failure: Option<TransactionCause>,
    /// Whether the coordinator may know of the transaction.
    is_started: bool,
    pending_sends: usize,
    is_sending_offsets: bool,
    commit_attempts: usize,
    /// Whether the transaction is aborted, and the producer has yet to get a new epoch.
    needs_new_epoch: bool,
    /// The partitions that batches wait for, in version 1.
    wanted: BTreeSet<TopicPartition>,
    added: BTreeSet<TopicPartition>,
}

impl Default for Session {
    fn default() -> Self {
        Self { producer: ProducerIdAndEpoch { id: -1, epoch: -1 }, protocol: Protocol::V1 }
    }
}

impl Protocol {
    pub fn produce_versions(self) -> RangeInclusive<i16> {
        self.versions(12)
    }

    /// Returns the versions of EndTxn and of TxnOffsetCommit.
    pub fn coordinator_versions(self) -> RangeInclusive<i16> {
        self.versions(5)
    }

    fn versions(self, first_of_v2: i16) -> RangeInclusive<i16> {
        match self {
            Self::V1 => 0..=first_of_v2 - 1,
            Self::V2 => first_of_v2..=first_of_v2,
        }
    }
}

impl TransactionState {
    pub fn protocol(&self) -> Protocol {
        self.session.protocol
    }

    pub fn start_init(&self) -> Result<(), TransactionError> {
        match &self.phase {
            Phase::Uninitialized => Ok(()),
            Phase::Fatal(error) => Err(error.clone()),
            _ => Err(TransactionError::Misuse("init_transactions has already succeeded")),
        }
    }

    pub fn finish_init(&mut self, result: Result<Session, Error>) -> Result<(), TransactionError> {
        self.start_init()?;
        match result {
            Ok(session) => {
                self.session = session;
                self.phase = Phase::Ready;
                Ok(())
            }
            Err(error) if error.is_retriable() => Err(TransactionError::Unavailable { cause: error.into() }),
            Err(error) => Err(self.stop(error.into(), false)),
        }
    }

    pub fn begin(&mut self) -> Result<(), TransactionError> {
        if !matches!(self.phase, Phase::Ready) {
            return Err(self.refusal());
        }
        self.phase = Phase::Open;
        self.number += 1;
        self.current = Current::default();
        Ok(())
    }

    /// Notes a call of `send`, and returns the number of its transaction.
    pub fn start_send(&mut self) -> Result<u64, TransactionError> {
        self.check_open()?;
        self.current.pending_sends += 1;
        Ok(self.number)
    }

    pub fn check_append(&self, number: u64) -> Result<(), SendCause> {
        if number != self.number || matches!(self.phase, Phase::Ready | Phase::Aborting) {
            return Err(SendCause::Aborted);
        }
        Ok(self.check_open()?)
    }

    pub fn fail_send(&mut self, number: u64, cause: TransactionCause) {
        if number == self.number && matches!(self.phase, Phase::Open) {
            self.fail(cause);
        }
    }

    pub fn finish_send(&mut self, number: u64) {
        if number == self.number {
            self.current.pending_sends -= 1;
        }
    }

    /// Returns the id and epoch for a partition's batches, or `None` if the partition must first be added.
    pub fn admit(&mut self, partition: &TopicPartition) -> Option<ProducerIdAndEpoch> {
        if self.session.protocol == Protocol::V2 {
            self.current.is_started = true;
        } else if !self.current.added.contains(partition) {
            self.current.wanted.insert(partition.clone());
            return None;
        }
        Some(self.session.producer)
    }

    /// Returns the partitions to add to the transaction, if there are any.
    pub fn start_adding(&mut self) -> Option<(Session, Vec<TopicPartition>)> {
        if self.current.wanted.is_empty() || !matches!(self.phase, Phase::Open | Phase::Flushing) || self.is_doomed() {
            return None;
        }
        self.current.is_started = true;
        Some((self.session, self.current.wanted.iter().cloned().collect()))
    }

    pub fn finish_adding(&mut self, partitions: Vec<TopicPartition>) {
        for partition in partitions {
            self.current.wanted.remove(&partition);
            self.current.added.insert(partition);
        }
    }

    pub fn start_offsets(&mut self) -> Result<Session, TransactionError> {
        self.notice_cancelled_offsets();
        self.check_open()?;
        self.current.is_started = true;
        self.current.is_sending_offsets = true;
        Ok(self.session)
    }

    pub fn finish_offsets(&mut self, result: Result<(), Error>) -> Result<(), TransactionError> {
        self.current.is_sending_offsets = false;
        if let Err(error) = result {
            self.fail(error.into());
        }
        self.check_open()
    }

    /// Refuses further records. The caller then waits for the outcome of every batch.
    pub fn start_flush(&mut self) -> Result<(), TransactionError> {
        if matches!(self.phase, Phase::Flushing | Phase::Committing(_)) {
            return Ok(());
        }
        self.notice_cancelled_offsets();
        self.check_open()?;
        if self.current.pending_sends > 0 {
            return Err(TransactionError::Misuse(
                "a call of send has not returned yet, so its record would miss the commit",
            ));
        }
        self.phase = Phase::Flushing;
        Ok(())
    }

    /// Returns what to send the commit with, or `None` if the transaction was empty and is now over.
    pub fn start_commit(&mut self) -> Result<Option<Session>, TransactionError> {
        if self.is_doomed() {
            return Err(self.refusal());
        }
        if !self.current.is_started {
            self.phase = Phase::Ready;
            return Ok(None);
        }
        self.phase = Phase::Committing(TransactionCause::Cancelled("commit_transaction"));
        Ok(Some(self.session))
    }

    pub fn note_commit_attempt(&mut self) {
        self.current.commit_attempts += 1;
    }

    pub fn finish_commit(&mut self, result: Result<ProducerIdAndEpoch, Error>) -> Result<(), TransactionError> {
        let error = match result {
            Ok(producer) => {
                self.session.producer = producer;
                self.enter(Phase::Ready);
                return Ok(());
            }
            Err(error) => error,
        };
        let code = error.code();
        let is_retriable = error.is_retriable();
        let cause = TransactionCause::from(error);
        // A refusal says nothing about an earlier attempt, which may have committed before the producer was fenced.
        let is_refused = self.current.commit_attempts == 1
            && (cause.is_fatal()
                || matches!(code, Some(ErrorCode::INVALID_TXN_STATE | ErrorCode::TRANSACTION_ABORTABLE)));
        if is_retriable {
            self.enter(Phase::Committing(cause));
        } else if is_refused && code == Some(ErrorCode::TRANSACTION_ABORTABLE) {
            self.enter(Phase::Flushing);
            self.fail(cause);
        } else {
            self.stop(cause, !is_refused);
        }
        Err(self.refusal())
    }

    /// Drops the unsent batches. The caller then waits for those in flight, and follows [`Self::next_abort_step`].
    pub fn start_abort(&mut self) -> Result<(), TransactionError> {
        if !matches!(self.phase, Phase::Open | Phase::Flushing | Phase::Aborting) {
            return Err(self.refusal());
        }
        self.notice_cancelled_offsets();
        self.phase = Phase::Aborting;
        Ok(())
    }

    pub fn next_abort_step(&mut self) -> Result<AbortStep, TransactionError> {
        if !matches!(self.phase, Phase::Aborting) {
            return Err(self.refusal());
        }
        Ok(if self.current.is_started {
            AbortStep::EndTransaction(self.session)
        } else if self.current.needs_new_epoch {
            AbortStep::RaiseEpoch(self.session)
        } else {
            self.phase = Phase::Ready;
            AbortStep::Done
        })
    }

    pub fn finish_abort_step(&mut self, result: Result<ProducerIdAndEpoch, Error>) -> Result<(), TransactionError> {
        // A failure may have left a gap in the sequence numbers, or a request on its way. A new epoch voids both. In
        // version 2, the end of the transaction brings one.
        let needs_new_epoch =
            self.current.is_started && self.current.failure.is_some() && self.session.protocol == Protocol::V1;
        match result {
            Ok(producer) => self.session.producer = producer,
            // The request that would have started the transaction never took effect.
            Err(error) if needs_new_epoch && error.code() == Some(ErrorCode::INVALID_TXN_STATE) => {}
            Err(error) if error.is_retriable() => return Err(TransactionError::Abortable { cause: error.into() }),
            Err(error) => return Err(self.stop(error.into(), false)),
        }
        self.current.is_started = false;
        self.current.needs_new_epoch = needs_new_epoch;
        Ok(())
    }

    /// Makes sure that the transaction never commits.
    pub fn fail(&mut self, cause: TransactionCause) {
        if cause.is_fatal() {
            self.stop(cause, false);
        } else {
            self.current.failure.get_or_insert(cause);
        }
    }

    pub fn close(&mut self) {
        self.stop(TransactionCause::Closed, matches!(self.phase, Phase::Committing(_)));
    }

    /// Returns whether the transaction can no longer commit.
    pub fn is_doomed(&self) -> bool {
        self.current.failure.is_some() || matches!(self.phase, Phase::Aborting | Phase::Fatal(_))
    }

    /// Returns why batches are not worth sending, if they are not.
    pub fn reason_to_drop_batches(&self) -> Option<SendCause> {
        match self.phase {
            Phase::Aborting => Some(SendCause::Aborted),
            _ => self.is_doomed().then(|| self.refusal().into()),
        }
    }

    pub fn check_open(&self) -> Result<(), TransactionError> {
        if matches!(self.phase, Phase::Open) && !self.is_doomed() { Ok(()) } else { Err(self.refusal()) }
    }

    /// Steps run one at a time, so a step that finds offsets on their way knows that their call was cancelled.
    fn notice_cancelled_offsets(&mut self) {
        if std::mem::take(&mut self.current.is_sending_offsets) {
            self.fail(TransactionCause::Cancelled("send_offsets_to_transaction"));
        }
    }

    /// Returns the error for a step that this state does not allow.
    fn refusal(&self) -> TransactionError {
        match (&self.phase, &self.current.failure) {
            (Phase::Fatal(error), _) => error.clone(),
            (Phase::Committing(cause), _) => TransactionError::CommitUnknown { cause: cause.clone() },
            (Phase::Uninitialized, _) => TransactionError::Misuse("call init_transactions first"),
            (Phase::Ready, _) => TransactionError::Misuse("no transaction is open; call begin_transaction first"),
            (_, Some(cause)) => TransactionError::Abortable { cause: cause.clone() },
            (Phase::Aborting, None) => {
                TransactionError::Abortable { cause: TransactionCause::Cancelled("abort_transaction") }
            }
            (Phase::Open, None) => TransactionError::Misuse("a transaction is already open"),
            (Phase::Flushing, None) => TransactionError::Misuse("the transaction is being committed"),
        }
    }

    fn stop(&mut self, cause: TransactionCause, may_be_committed: bool) -> TransactionError {
        self.enter(Phase::Fatal(TransactionError::Fatal { cause, may_be_committed }));
        self.refusal()
    }

    /// Changes the phase, unless a fatal error has come first.
    fn enter(&mut self, phase: Phase) {
        if !matches!(self.phase, Phase::Fatal(_)) {
            self.phase = phase;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const FIRST: ProducerIdAndEpoch = ProducerIdAndEpoch { id: 7, epoch: 0 };
    const SECOND: ProducerIdAndEpoch = ProducerIdAndEpoch { id: 7, epoch: 1 };

    /// Returns an open transaction that has written to one partition.
    fn started(protocol: Protocol) -> TransactionState {
        let mut state = TransactionState::default();
        state.finish_init(Ok(Session { producer: FIRST, protocol })).unwrap();
        state.begin().unwrap();
        let partition = TopicPartition::new("t", 0);
        if state.admit(&partition).is_none() {
            let (_, partitions) = state.start_adding().unwrap();
            state.finish_adding(partitions);
        }
        assert_eq!(state.admit(&partition), Some(FIRST));
        state
    }

    fn commit(state: &mut TransactionState, result: Result<ProducerIdAndEpoch, Error>) -> Result<(), TransactionError> {
        state.start_flush()?;
        state.start_commit()?;
        state.note_commit_attempt();
        state.finish_commit(result)
    }

    fn timed_out() -> Error {
        Error::timed_out("waiting", Duration::ZERO, None)
    }

    fn refused(code: ErrorCode) -> Error {
        Error::refused(code, "transactional id a")
    }

    #[test]
    fn after_an_unanswered_or_cancelled_commit_only_the_commit_is_allowed() {
        let mut unanswered = started(Protocol::V2);
        assert!(matches!(commit(&mut unanswered, Err(timed_out())), Err(TransactionError::CommitUnknown { .. })));
        let mut cancelled = started(Protocol::V2);
        cancelled.start_flush().unwrap();
        cancelled.start_commit().unwrap();
        for mut state in [unanswered, cancelled] {
            for result in
                [state.start_abort(), state.begin(), state.start_send().map(drop), state.start_offsets().map(drop)]
            {
                assert!(matches!(result, Err(TransactionError::CommitUnknown { .. })), "{result:?}");
            }
            commit(&mut state, Ok(SECOND)).unwrap();
            state.begin().unwrap();
            assert_eq!(state.admit(&TopicPartition::new("t", 0)), Some(SECOND));
        }
    }

    #[test]
    fn fencing_rules_out_the_commit_only_if_no_attempt_went_unanswered() {
        let error = commit(&mut started(Protocol::V1), Err(refused(ErrorCode::PRODUCER_FENCED))).unwrap_err();
        assert!(error.is_fenced() && !error.may_be_committed(), "{error}");

        let mut state = started(Protocol::V1);
        commit(&mut state, Err(timed_out())).unwrap_err();
        let error = commit(&mut state, Err(refused(ErrorCode::PRODUCER_FENCED))).unwrap_err();
        assert!(matches!(error, TransactionError::Fatal { may_be_committed: true, .. }), "{error}");
        assert!(state.start_abort().unwrap_err().may_be_committed());
    }

    #[test]
    fn a_failure_during_the_flush_stops_the_commit() {
        let mut state = started(Protocol::V2);
        state.start_flush().unwrap();
        state.fail(timed_out().into());
        assert!(matches!(state.start_commit(), Err(TransactionError::Abortable { .. })));
    }

    #[test]
    fn cancelled_offsets_fail_the_transaction_and_version_1_then_takes_a_new_epoch() {
        let mut state = started(Protocol::V1);
        let session = state.start_offsets().unwrap();
        assert!(matches!(state.start_flush(), Err(TransactionError::Abortable { .. })));
        state.start_abort().unwrap();
        assert_eq!(state.next_abort_step().unwrap(), AbortStep::EndTransaction(session));
        state.finish_abort_step(Err(refused(ErrorCode::INVALID_TXN_STATE))).unwrap();
        assert_eq!(state.next_abort_step().unwrap(), AbortStep::RaiseEpoch(session));
        state.finish_abort_step(Err(timed_out())).unwrap_err();
        assert!(matches!(state.begin(), Err(TransactionError::Abortable { .. })));
        assert_eq!(state.next_abort_step().unwrap(), AbortStep::RaiseEpoch(session));
        state.finish_abort_step(Ok(SECOND)).unwrap();
        assert_eq!(state.next_abort_step().unwrap(), AbortStep::Done);
        state.begin().unwrap();
        assert_eq!(state.start_offsets().unwrap().producer, SECOND);
    }

    #[test]
    fn a_slow_send_holds_up_the_commit_and_has_no_part_in_the_next_transaction() {
        let mut state = started(Protocol::V2);
        let number = state.start_send().unwrap();
        assert!(matches!(state.start_flush(), Err(TransactionError::Misuse(_))));
        state.start_abort().unwrap();
        state.finish_abort_step(Ok(SECOND)).unwrap();
        assert_eq!(state.next_abort_step().unwrap(), AbortStep::Done);
        state.begin().unwrap();
        assert!(matches!(state.check_append(number), Err(SendCause::Aborted)));
        state.fail_send(number, timed_out().into());
        state.finish_send(number);
        state.start_flush().unwrap();
        assert_eq!(state.start_commit().unwrap(), None);
    }
}
