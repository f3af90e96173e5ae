//! What the private API says about the transactions of a partition.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{BrokerSummary, EventsQuery, Source};
use crate::{Change, NodeId, Offset, ProducerId, Reason, Subject, TRANSACTIONS_TOPIC, Timestamp, Topic};

/// The transaction that a leader's last stable offset waits for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OldestTransaction {
    pub producer_id: ProducerId,
    pub producer_epoch: i16,
    pub first_offset: Offset,
    /// When the leader first saw it.
    pub began: Timestamp,
    /// Whether its marker is in the log, and waits for the high watermark.
    pub has_marker: bool,
    /// How many other transactions are open in the partition.
    pub others_open: usize,
    /// The leader of each partition of `__transaction_state`. A log knows only producer ids, so any of them may own the
    /// transaction.
    pub coordinators: Vec<Option<NodeId>>,
    /// The brokers of those coordinators.
    pub coordinator_brokers: Vec<BrokerSummary>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct OwnerQuery {
    pub producer_id: ProducerId,
    pub producer_epoch: i16,
}

/// What the coordinators on one broker know of a transaction.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OwnerSearch {
    /// The partitions of `__transaction_state` whose coordinator has answered.
    pub searched: Vec<i32>,
    /// Whether one of them will end the transaction.
    pub is_owned: bool,
    /// This is left out if the caller may not describe the transactional id.
    pub owner: Option<Owner>,
}

/// A transaction as its coordinator knows it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    pub transactional_id: String,
    /// Whether it commits, once that is decided.
    pub commits: Option<bool>,
    pub started: Timestamp,
    pub timeout_ms: u64,
}

/// The offsets from `from` up to `to`, which are one marker, or adjacent records of one transaction.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TransactionSpan {
    pub from: Offset,
    pub to: Offset,
    pub producer_id: ProducerId,
    pub kind: SpanKind,
}

/// The outcome of records is that of the marker in the same replica, whether or not the high watermark has passed it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SpanKind {
    Open,
    Committed,
    Aborted,
    CommitMarker,
    AbortMarker,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AbortedByElection {
    /// This is `None` if only the leader's abort is known, or the caller may not describe the id.
    pub transactional_id: Option<String>,
    pub producer_id: ProducerId,
    pub producer_epoch: i16,
}

impl Source<'_> {
    /// Returns the leader of each partition of `__transaction_state`, and the brokers of those leaders.
    pub fn transaction_coordinators(&self) -> (Vec<Option<NodeId>>, Vec<BrokerSummary>) {
        let partitions = self.image.topic_named(TRANSACTIONS_TOPIC).into_iter().flat_map(|topic| &topic.partitions);
        let leaders: Vec<_> = partitions.map(|partition| partition.leader).collect();
        let ids: BTreeSet<_> = leaders.iter().flatten().collect();
        let brokers = ids.into_iter().filter_map(|id| Some(self.summary(self.image.brokers.get(id)?))).collect();
        (leaders, brokers)
    }

    /// Returns one entry for each transaction, although its coordinator and the leader each report their abort.
    pub(super) fn aborted_by_election(&self, topic: &Topic, index: i32) -> Vec<AbortedByElection> {
        let Some(loss) = topic.partition(index).and_then(|partition| partition.loss()) else { return Vec::new() };
        let subject = Subject::Partition { topic: topic.name.clone(), index };
        let reason = Reason::UncleanElection { leader_epoch: loss.leader_epoch };
        let mut aborted = BTreeMap::new();
        for event in self.image.history.since(0) {
            match &event.change {
                Change::TopicCreated { .. } if event.subject.topic() == subject.topic() => aborted.clear(),
                Change::TransactionAborted { transactional_id, producer_id, producer_epoch }
                    if event.subject == subject
                        && event.reason == reason
                        && EventsQuery::default().matches(event, self.rights) =>
                {
                    let known: &mut Option<String> = aborted.entry((*producer_id, *producer_epoch)).or_default();
                    *known = known.take().or_else(|| transactional_id.clone());
                }
                _ => {}
            }
        }
        let entry = |((producer_id, producer_epoch), transactional_id)| AbortedByElection {
            transactional_id,
            producer_id,
            producer_epoch,
        };
        aborted.into_iter().map(entry).collect()
    }
}
