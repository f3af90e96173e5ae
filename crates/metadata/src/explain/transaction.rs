//! Finds out who owns the transaction that holds the last stable offset, and what will end it.
//!
//! The leader names a producer, and then the coordinators are asked. If none owns the transaction, it either hangs or
//! has ended meanwhile, so the leader is asked once more.

use serde::Serialize;

use super::Evidence;
use crate::query::{
    AbortedByElection, BrokerSummary, OldestTransaction, Owner, OwnerQuery, PartitionQuery, PartitionReport,
};
use crate::{NodeId, Offset, ProducerId, Timestamp};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct TransactionFacts {
    /// This is unknown unless its coordinator answers, and the caller may describe it.
    pub transactional_id: Option<String>,
    pub producer_id: ProducerId,
    pub producer_epoch: i16,
    pub first_offset: Offset,
    /// When it began by its coordinator's word, or else when the leader first saw it.
    pub since_ms: Timestamp,
    pub age_ms: u64,
    pub standing: TransactionStanding,
    pub timeout_ms: Option<u64>,
    /// The time until the coordinator aborts it, while it is ongoing.
    pub times_out_in_ms: Option<u64>,
    /// How many other transactions are open in the partition.
    pub others_open: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TransactionStanding {
    /// Its producer has not ended it.
    Ongoing,
    /// The outcome is decided, and the coordinator is delivering the markers.
    Committing,
    Aborting,
    /// Its marker is in the leader's log, and above the high watermark.
    MarkerWritten,
    /// A coordinator owns it, under an id that the caller may not describe.
    Hidden,
    /// Every coordinator has answered, and none will end it.
    Hanging,
    /// It ended while the brokers were being asked.
    Ended,
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct AbortFacts {
    pub transactional_id: Option<String>,
    pub producer_id: ProducerId,
    pub producer_epoch: i16,
}

/// A query for some brokers, whose answers go to [`Evidence::add_answers`].
#[derive(Clone, Debug, PartialEq)]
pub struct Question {
    pub brokers: Vec<BrokerSummary>,
    pub query: PartitionQuery,
}

/// What has been found out about the owner of the leader's oldest transaction.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Ownership {
    NotAsked,
    /// The owner is `None` if it is hidden from the caller.
    Owned(Option<Owner>),
    /// Every coordinator has disowned it, and the leader has yet to say whether it is still open.
    Disowned,
    Hanging,
    Ended,
    Unanswered,
}

impl Evidence {
    /// Returns what to ask next about the oldest transaction, if there is one. Call this once every replica's report is
    /// in. There are at most two questions.
    pub fn next_question(&self) -> Option<Question> {
        let oldest = self.oldest_transaction()?;
        let query =
            PartitionQuery { topic: self.report.topic.to_string(), index: self.report.index, ..Default::default() };
        match self.ownership {
            Ownership::NotAsked => {
                // A broker that has just failed to answer is not waited for again.
                let is_silent = |id| self.state().replicas.contains(&id) && !self.replicas.contains_key(&id);
                let brokers = oldest.coordinator_brokers.iter().filter(|broker| !is_silent(broker.id));
                let owner_of = OwnerQuery { producer_id: oldest.producer_id, producer_epoch: oldest.producer_epoch };
                Some(Question {
                    brokers: brokers.cloned().collect(),
                    query: PartitionQuery { owner_of: Some(owner_of), ..query },
                })
            }
            Ownership::Disowned => Some(Question { brokers: vec![self.broker(self.state().leader?)?.clone()], query }),
            Ownership::Owned(_) | Ownership::Hanging | Ownership::Ended | Ownership::Unanswered => None,
        }
    }

    /// Adds the answers to the latest question, of those brokers that gave one.
    pub fn add_answers(&mut self, mut answers: Vec<PartitionReport>) {
        let Some(oldest) = self.oldest_transaction() else { return };
        answers.retain(|answer| answer.topic_id == self.report.topic_id);
        let ownership = match self.ownership {
            Ownership::NotAsked => from_coordinators(oldest, &answers),
            _ => from_leader(oldest, &answers),
        };
        // A deposed leader still has a transaction that its successor has ended.
        let is_deposed = answers.iter().any(|answer| answer.state.leader_epoch > self.state().leader_epoch);
        self.ownership = match ownership {
            Ownership::Disowned | Ownership::Hanging if is_deposed => Ownership::Unanswered,
            ownership => ownership,
        };
    }

    pub(super) fn transaction_facts(&self) -> Option<TransactionFacts> {
        let oldest = self.oldest_transaction()?;
        let owner = if let Ownership::Owned(owner) = &self.ownership { owner.as_ref() } else { None };
        let standing = match &self.ownership {
            Ownership::Ended => TransactionStanding::Ended,
            _ if oldest.has_marker => TransactionStanding::MarkerWritten,
            Ownership::Owned(Some(Owner { commits: None, .. })) => TransactionStanding::Ongoing,
            Ownership::Owned(Some(Owner { commits: Some(true), .. })) => TransactionStanding::Committing,
            Ownership::Owned(Some(Owner { commits: Some(false), .. })) => TransactionStanding::Aborting,
            Ownership::Owned(None) => TransactionStanding::Hidden,
            Ownership::Hanging => TransactionStanding::Hanging,
            Ownership::NotAsked | Ownership::Disowned | Ownership::Unanswered => TransactionStanding::Unknown,
        };
        let elapsed = |time| u64::try_from((self.report.origin.time - time).as_millis()).unwrap_or(u64::MAX);
        let since = owner.map_or(oldest.began, |owner| owner.started.min(oldest.began));
        let ongoing = owner.filter(|_| standing == TransactionStanding::Ongoing);
        Some(TransactionFacts {
            transactional_id: owner.map(|owner| owner.transactional_id.clone()),
            producer_id: oldest.producer_id,
            producer_epoch: oldest.producer_epoch,
            first_offset: oldest.first_offset,
            since_ms: since,
            age_ms: elapsed(since),
            standing,
            timeout_ms: owner.map(|owner| owner.timeout_ms),
            times_out_in_ms: ongoing.map(|owner| owner.timeout_ms.saturating_sub(elapsed(owner.started))),
            others_open: oldest.others_open,
        })
    }

    fn oldest_transaction(&self) -> Option<&OldestTransaction> {
        self.leader()?.1.oldest_transaction.as_ref()
    }
}

impl From<&AbortedByElection> for AbortFacts {
    fn from(aborted: &AbortedByElection) -> Self {
        Self {
            transactional_id: aborted.transactional_id.clone(),
            producer_id: aborted.producer_id,
            producer_epoch: aborted.producer_epoch,
        }
    }
}

fn from_coordinators(oldest: &OldestTransaction, answers: &[PartitionReport]) -> Ownership {
    let searches = || answers.iter().filter_map(|answer| Some((answer.origin.broker, answer.owner_search.as_ref()?)));
    if let Some((_, search)) = searches().find(|(_, search)| search.is_owned) {
        return Ownership::Owned(search.owner.clone());
    }
    let has_answered = |(index, leader): (i32, &Option<NodeId>)| {
        searches().any(|(broker, search)| Some(broker) == *leader && search.searched.contains(&index))
    };
    if !oldest.coordinators.is_empty() && (0..).zip(&oldest.coordinators).all(has_answered) {
        Ownership::Disowned
    } else {
        Ownership::Unanswered
    }
}

fn from_leader(before: &OldestTransaction, answers: &[PartitionReport]) -> Ownership {
    let Some(leading) = answers.iter().find_map(|answer| answer.replica.as_ref()?.leading.as_ref()) else {
        return Ownership::Unanswered;
    };
    match &leading.oldest_transaction {
        Some(now) if now.first_offset == before.first_offset && now.has_marker == before.has_marker => {
            Ownership::Hanging
        }
        _ => Ownership::Ended,
    }
}
