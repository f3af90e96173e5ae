//! Decides what a request, or the passing of time, does to one transactional id. Nothing here changes any state.

use highwater_metadata::{MetadataImage, PartitionId, ProducerId, Reason, Timestamp};
use kafka_protocol::ResponseError;

use super::TransactionConfig;
use super::messages::{End, PartitionToVerify, TransactionRequest, TransactionResponse};
use super::metadata::{
    AddedPartition, EXHAUSTED_EPOCH, PreviousProducer, RaisedBy, TransactionMetadata, TransactionState,
};
use crate::replica::transactions::ProducerIdAndEpoch;

#[expect(clippy::large_enum_variant, reason = "a decision is used at once, and never stored")]
pub enum Decision {
    Reply(TransactionResponse),
    /// The change is written. Once it is committed the request gets the response, or without one is decided again.
    Write(Change, Option<TransactionResponse>),
    /// The request is decided again once the markers of the last transaction are written.
    Wait,
}

#[derive(Debug)]
pub struct Change {
    /// `None` deletes the transactional id.
    pub next: Option<TransactionMetadata>,
    /// This is set for an abort that the producer did not ask for.
    pub forced_abort: Option<ForcedAbort>,
}

#[derive(Debug)]
pub struct ForcedAbort {
    pub reason: Reason,
    /// The partition that caused it, if one did.
    pub partition: Option<PartitionId>,
}

/// What the decisions depend on, besides the id's own committed state.
pub struct Rules<'a> {
    pub config: &'a TransactionConfig,
    pub image: &'a MetadataImage,
    pub now: Timestamp,
}

type Decided = Result<Decision, ResponseError>;

impl Rules<'_> {
    pub fn decide(&self, state: Option<&TransactionMetadata>, request: &TransactionRequest) -> Decided {
        let known = || state.ok_or(ResponseError::InvalidProducerIdMapping);
        match *request {
            TransactionRequest::InitProducer { timeout, current, unused_id } => {
                if timeout.is_zero() || timeout > self.config.max_timeout {
                    return Err(ResponseError::InvalidTransactionTimeout);
                }
                self.init_producer(state, timeout, current, unused_id)
            }
            TransactionRequest::AddPartitions { producer, ref partitions, .. } => {
                let partitions = partitions.iter().map(|&id| PartitionToVerify { id, unclean_epoch: None });
                self.add_partitions(known()?, producer, partitions, TransactionResponse::Done)
            }
            TransactionRequest::Verify { producer, ref partitions, add } => {
                self.verify(known()?, producer, partitions, add)
            }
            TransactionRequest::End(end) => self.end(known()?, end),
            TransactionRequest::Abort { producer, partition } => match state {
                Some(state) if owns(state, producer, partition) => self.abort_for_operator(state),
                _ => Ok(Decision::Reply(TransactionResponse::Owned(false))),
            },
            TransactionRequest::Describe => {
                let state = state.ok_or(ResponseError::TransactionalIdNotFound)?;
                Ok(Decision::Reply(TransactionResponse::Described(Box::new(state.clone()))))
            }
        }
    }

    /// Returns when an ongoing transaction times out, or an idle id expires.
    pub fn deadline(&self, state: &TransactionMetadata) -> Option<Timestamp> {
        match state.state {
            TransactionState::Ongoing => Some(state.started.unwrap_or(state.updated) + state.timeout),
            TransactionState::PrepareCommit | TransactionState::PrepareAbort => None,
            _ => Some(state.updated + self.config.id_expiration),
        }
    }

    /// Returns the abort or the expiry that the deadline calls for, if that has passed.
    pub fn overdue_change(&self, state: &TransactionMetadata) -> Option<Change> {
        self.deadline(state).filter(|&deadline| deadline <= self.now)?;
        Some(if state.state == TransactionState::Ongoing {
            self.forced_abort(state, Reason::TransactionTimedOut { millis: state.timeout.as_millis() as u64 }, None)
        } else {
            Change { next: None, forced_abort: None }
        })
    }

    /// Returns the abort of an ongoing transaction that an unclean election may have taken records from.
    pub fn abort_after_loss(&self, state: &TransactionMetadata) -> Option<Change> {
        let partitions = state.partitions.keys().filter(|_| state.state == TransactionState::Ongoing);
        self.abort_if_lost(state, partitions.map(|&id| PartitionToVerify { id, unclean_epoch: None }))
    }

    fn abort_if_lost(
        &self,
        state: &TransactionMetadata,
        mut partitions: impl Iterator<Item = PartitionToVerify>,
    ) -> Option<Change> {
        partitions.find_map(|PartitionToVerify { id, unclean_epoch }| {
            let known = self.image.partition(id).and_then(|partition| partition.unclean_epoch());
            let leader_epoch = known.max(unclean_epoch)?;
            let is_lost = state.partitions.get(&id)?.leader_epoch < leader_epoch;
            is_lost.then(|| self.forced_abort(state, Reason::UncleanElection { leader_epoch }, Some(id)))
        })
    }

    fn init_producer(
        &self,
        state: Option<&TransactionMetadata>,
        timeout: std::time::Duration,
        current: Option<ProducerIdAndEpoch>,
        unused_id: Option<ProducerId>,
    ) -> Decided {
        let previous = current.map(|producer| PreviousProducer { producer, raised_by: RaisedBy::InitProducerId });
        if let Some(state) = state {
            if let Some(current) = current {
                if state.state == TransactionState::Empty && state.previous == previous {
                    return Ok(Decision::Reply(TransactionResponse::Producer(state.producer)));
                }
                // The producer may have missed the answer that raised its epoch, and no other producer has started since.
                let asked_for = state.previous.filter(|it| it.raised_by != RaisedBy::Coordinator);
                if current != state.current_producer() && asked_for.is_none_or(|it| it.producer != current) {
                    return Err(ResponseError::ProducerFenced);
                }
            }
            if state.state.is_prepared() {
                return Ok(Decision::Wait);
            }
            if state.state == TransactionState::Ongoing {
                let mut change = self.forced_abort(state, Reason::ProducerReplaced, None);
                change.next.iter_mut().for_each(|next| next.previous = previous);
                change.forced_abort.take_if(|_| current.is_some());
                return Ok(Decision::Write(change, None));
            }
        }
        let producer = match (state.map(|state| state.producer).filter(|it| it.epoch < EXHAUSTED_EPOCH - 1), unused_id)
        {
            (Some(producer), _) => ProducerIdAndEpoch { epoch: producer.epoch + 1, ..producer },
            (None, Some(id)) => ProducerIdAndEpoch { id, epoch: 0 },
            (None, None) => return Ok(Decision::Reply(TransactionResponse::NeedsProducerId)),
        };
        let next = TransactionMetadata { previous, ..TransactionMetadata::empty(producer, timeout, self.now) };
        Ok(write(next, TransactionResponse::Producer(producer)))
    }

    fn add_partitions(
        &self,
        state: &TransactionMetadata,
        producer: ProducerIdAndEpoch,
        partitions: impl Iterator<Item = PartitionToVerify>,
        response: TransactionResponse,
    ) -> Decided {
        check_producer(state, producer)?;
        if state.state.is_prepared() {
            return Ok(Decision::Wait);
        }
        let mut new = partitions.filter(|partition| !state.partitions.contains_key(&partition.id)).peekable();
        if new.peek().is_none() {
            return Ok(Decision::Reply(response));
        }
        let mut next = state.ongoing(self.now);
        for PartitionToVerify { id, unclean_epoch } in new {
            let topic = self.image.topics.get(&id.topic).ok_or(ResponseError::UnknownTopicOrPartition)?;
            let partition = topic.partition(id.index).ok_or(ResponseError::UnknownTopicOrPartition)?;
            let leader_epoch = partition.leader_epoch.max(unclean_epoch.unwrap_or_default());
            next.partitions.insert(id, AddedPartition { topic: topic.name.clone(), leader_epoch });
        }
        Ok(write(next, response))
    }

    fn verify(
        &self,
        state: &TransactionMetadata,
        producer: ProducerIdAndEpoch,
        partitions: &[PartitionToVerify],
        add: bool,
    ) -> Decided {
        check_producer(state, producer)?;
        // A leader that has missed an unclean election would acknowledge records that the marker never follows.
        let latest_loss = |id| self.image.partition(id).and_then(|partition| partition.unclean_epoch());
        if partitions.iter().any(|asked| asked.unclean_epoch < latest_loss(asked.id)) {
            return Err(ResponseError::FencedLeaderEpoch);
        }
        let is_ongoing = state.state == TransactionState::Ongoing;
        if is_ongoing && let Some(abort) = self.abort_if_lost(state, partitions.iter().copied()) {
            return Ok(Decision::Write(abort, None));
        }
        let included = partitions.iter().map(|it| add || (is_ongoing && state.partitions.contains_key(&it.id)));
        let response = TransactionResponse::Verified(included.collect());
        if add {
            self.add_partitions(state, producer, partitions.iter().copied(), response)
        } else {
            Ok(Decision::Reply(response))
        }
    }

    fn end(&self, state: &TransactionMetadata, end: End) -> Decided {
        let previous = Some(PreviousProducer { producer: end.producer, raised_by: RaisedBy::EndTxn });
        // After an abort by the coordinator, a producer that aborts too learns its next epoch, and can go on.
        let is_told = state.previous
            == Some(PreviousProducer { producer: end.producer, raised_by: RaisedBy::Coordinator })
            && end.raises_epoch
            && !end.commit
            && state.producer.epoch < EXHAUSTED_EPOCH;
        // Flink repeats a commit in an older version than it first used.
        let is_repeat = state.previous == previous
            || is_told
            || (!end.raises_epoch
                && check_producer(state, end.producer).is_ok()
                && state.state != TransactionState::Ongoing);
        if is_repeat {
            if state.state.outcome() != Some(end.commit) {
                return Err(ResponseError::InvalidTxnState);
            }
            let repeated = TransactionResponse::Producer(state.current_producer());
            // In the same epoch, it may be the end of a later transaction that only this coordinator's successor knows.
            // A write that commits shows that there is no successor.
            let is_ambiguous = end.producer == state.current_producer();
            return Ok(if is_ambiguous { write(state.clone(), repeated) } else { Decision::Reply(repeated) });
        }
        check_producer(state, end.producer)?;
        if state.state.is_prepared() {
            return Ok(Decision::Wait);
        }
        // A producer that adds partitions by writing to them cannot know whether its transaction has begun. So it may
        // abort one that has not.
        if state.state != TransactionState::Ongoing && end.commit {
            return Err(ResponseError::InvalidTxnState);
        }
        let mut next = state.prepared(end.commit, self.now);
        if end.raises_epoch {
            next = TransactionMetadata { previous, ..next.with_raised_epoch() };
            if next.producer.epoch == EXHAUSTED_EPOCH {
                let Some(id) = end.unused_id else { return Ok(Decision::Reply(TransactionResponse::NeedsProducerId)) };
                next.next_producer_id = Some(id);
            }
        }
        let response = TransactionResponse::Producer(next.current_producer());
        Ok(write(next, response))
    }

    fn abort_for_operator(&self, state: &TransactionMetadata) -> Decided {
        let owned = TransactionResponse::Owned(true);
        match state.state.outcome() {
            None => Ok(Decision::Write(self.forced_abort(state, Reason::Operator, None), Some(owned))),
            Some(false) => Ok(Decision::Reply(owned)),
            Some(true) => Err(ResponseError::InvalidTxnState),
        }
    }

    fn forced_abort(&self, state: &TransactionMetadata, reason: Reason, partition: Option<PartitionId>) -> Change {
        let previous = Some(PreviousProducer { producer: state.producer, raised_by: RaisedBy::Coordinator });
        let next = TransactionMetadata { previous, ..state.prepared(false, self.now).with_raised_epoch() };
        Change { next: Some(next), forced_abort: Some(ForcedAbort { reason, partition }) }
    }
}

/// Returns whether this state leads to a marker for what `producer` has open in `partition`.
pub fn owns(state: &TransactionMetadata, producer: ProducerIdAndEpoch, partition: PartitionId) -> bool {
    state.producer.id == producer.id
        && state.partitions.contains_key(&partition)
        && (state.transaction_epoch()..=state.producer.epoch).contains(&producer.epoch)
}

fn check_producer(state: &TransactionMetadata, producer: ProducerIdAndEpoch) -> Result<(), ResponseError> {
    let current = state.current_producer();
    if producer == current && producer.epoch < EXHAUSTED_EPOCH {
        Ok(())
    } else if producer.id == current.id || state.previous.is_some_and(|it| it.producer.id == producer.id) {
        Err(ResponseError::ProducerFenced)
    } else {
        Err(ResponseError::InvalidProducerIdMapping)
    }
}

fn write(next: TransactionMetadata, response: TransactionResponse) -> Decision {
    Decision::Write(Change { next: Some(next), forced_abort: None }, Some(response))
}
