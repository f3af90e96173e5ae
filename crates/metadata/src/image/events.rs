//! How records become the events of the image's history.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use highwater_security::sasl::Mechanism;

use super::MetadataImage;
use crate::report::{Report, Truncation};
use crate::{
    Change, ConfigMap, Election, Event, History, MoveGoal, MoveOperation, MoveState, NodeId, PartitionChange,
    PartitionId, Reason, Record, ReplicaSets, Subject, Timestamp, Topic, Totals, TruncationCause,
};

/// In one decision, this many partitions get their own event. The rest share one event for each topic.
const DETAILED_PARTITIONS: usize = 256;
/// In one decision, this many ACLs and credentials get their own event. The rest share one.
const DETAILED_ACCESS_CHANGES: usize = 256;

impl MetadataImage {
    /// Returns whether a report is about something that exists, and does not repeat an event in the history.
    pub fn is_new_report(&self, broker: NodeId, report: &Report) -> bool {
        let mut builder = EventBuilder::new(Timestamp::default());
        builder.report(self, broker, report);
        builder.events.first().is_some_and(|event| !self.history.has_same(event))
    }
}

/// Collects the events of one entry.
pub(super) struct EventBuilder {
    time: Timestamp,
    events: Vec<Event>,
    detailed: usize,
    totals: Totals,
    summaries: BTreeMap<Arc<str>, Summary>,
    access_changes: usize,
}

struct Summary {
    reason: Reason,
    count: usize,
    new_leaders: usize,
    offline: usize,
}

impl EventBuilder {
    pub(super) fn new(time: Timestamp) -> Self {
        Self {
            time,
            events: Vec::new(),
            detailed: 0,
            totals: Totals::default(),
            summaries: BTreeMap::new(),
            access_changes: 0,
        }
    }

    /// Adds the events for `record`, which has not been applied to `image` yet.
    pub(super) fn observe(&mut self, image: &MetadataImage, record: &Record) {
        let topic_subject = |id| Subject::Topic { topic: image.topics[id].name.clone() };
        match record {
            Record::ClusterCreated { cluster_id } => {
                self.add(Subject::Cluster, Change::ClusterCreated { cluster_id: cluster_id.clone() }, &Reason::Started);
            }
            Record::FeatureLevelRaised { level } => {
                let change = Change::FeatureLevel { before: image.feature_level, after: *level };
                self.add(Subject::Cluster, change, &Reason::SupportedByAll);
            }
            Record::ControllerChanged { id, term, reason } => {
                let previous = image.controller.as_ref().map(|controller| controller.id);
                self.add(Subject::Controller { id: *id }, Change::ControllerActive { previous, term: *term }, reason);
            }
            Record::VotersChanged { voters, generation } => {
                let change = Change::Voters { before: image.voters.clone(), after: voters.clone() };
                if *generation != image.quorum_generation.unwrap_or_default() {
                    self.add(Subject::Cluster, change, &Reason::QuorumRecovered);
                } else if !image.voters.is_empty() {
                    self.add(Subject::Cluster, change, &Reason::Operator);
                }
            }
            Record::BrokerRegistered { id, epoch, reason, .. } => {
                self.add(Subject::Broker { id: *id }, Change::Registered { epoch: *epoch }, reason);
            }
            Record::BrokerChanged { id, state, reason } => {
                let change = Change::BrokerState { before: image.brokers[id].state, after: *state };
                self.add(Subject::Broker { id: *id }, change, reason);
            }
            Record::BrokerUnregistered { id } => {
                self.add(Subject::Broker { id: *id }, Change::Unregistered, &Reason::Operator);
            }
            Record::MovesChanged { operation } => self.moves(image, operation),
            Record::TopicCreated { name, partitions, reason, .. } => {
                let replication_factor = partitions.states().first().map_or(0, |partition| partition.replicas.len());
                let change = Change::TopicCreated { partitions: partitions.partition_count(), replication_factor };
                self.add(Subject::Topic { topic: name.clone() }, change, reason);
            }
            Record::PartitionsAdded { topic, partitions } => {
                let before = image.topics[topic].partitions.len();
                let change = Change::PartitionsAdded { before, after: before + partitions.partition_count() };
                self.add(topic_subject(topic), change, &Reason::Operator);
            }
            Record::TopicDeleted { id } => self.add(topic_subject(id), Change::TopicDeleted, &Reason::Operator),
            Record::SettingsChanged { topic: None, overrides } => {
                self.settings(&Subject::Cluster, &image.defaults, overrides);
            }
            Record::SettingsChanged { topic: Some(topic), overrides } => {
                self.settings(&topic_subject(topic), &image.topics[topic].overrides, overrides);
            }
            Record::BrokerSettingsChanged { id, overrides } => {
                let before = image.broker_settings.get(id).cloned().unwrap_or_default();
                self.settings(&Subject::Broker { id: *id }, &before, overrides);
            }
            Record::GroupSettingsChanged { group, overrides } => {
                let before = image.group_settings.get(group).cloned().unwrap_or_default();
                self.settings(&Subject::Group { group: group.clone() }, &before, overrides);
            }
            Record::PartitionsChanged { topic, reason, changes } => {
                self.partitions(&image.topics[topic], changes, reason);
            }
            Record::ProducerIdsAllocated { .. } => {}
            Record::Reported { broker, report } => self.report(image, *broker, report),
            Record::RulesAdded { rules, reason } => {
                rules.iter().for_each(|rule| self.access(Change::RuleAdded { rule: rule.clone() }, reason));
            }
            Record::RulesRemoved { rules, reason } => {
                rules.iter().for_each(|rule| self.access(Change::RuleRemoved { rule: rule.clone() }, reason));
            }
            Record::QuotasChanged { change, reason } => {
                for (&quota, &after) in &change.values {
                    let before = image.quotas.get(&change.entity, quota);
                    self.access(Change::Quota { entity: change.entity.clone(), quota, before, after }, reason);
                }
            }
            Record::CredentialChanged { change, reason } => {
                let user = change.user.clone();
                let mechanism = Mechanism::Scram(change.hash).to_string();
                match change.credential {
                    Some(_) => self.access(Change::CredentialSet { user, mechanism }, reason),
                    None => self.access(Change::CredentialRemoved { user, mechanism }, reason),
                }
            }
        }
    }

    pub(super) fn write(mut self, history: &mut History) {
        for (topic, Summary { reason, count, new_leaders, offline }) in std::mem::take(&mut self.summaries) {
            self.add(Subject::Topic { topic }, Change::MorePartitions { count, new_leaders, offline }, &reason);
        }
        history.extend(self.events, self.totals);
    }

    fn add(&mut self, subject: Subject, change: Change, reason: &Reason) {
        self.events.push(Event { sequence: 0, time: self.time, subject, change, reason: reason.clone() });
    }

    /// Progress alone is no event.
    fn moves(&mut self, image: &MetadataImage, operation: &MoveOperation) {
        let MoveOperation { goal, state, throttle, .. } = *operation;
        if image.move_operation(goal).is_some_and(|before| (before.state, before.throttle) == (state, throttle)) {
            return;
        }
        let subject = match goal {
            MoveGoal::Drain { broker } => Subject::Broker { id: broker },
            MoveGoal::Rebalance => Subject::Cluster,
        };
        let change = Change::Moves { goal, state, throttle, partitions: operation.total, moved: operation.moved() };
        self.add(subject, change, if state == MoveState::Done { &Reason::MovesComplete } else { &Reason::Operator });
    }

    fn access(&mut self, change: Change, reason: &Reason) {
        self.access_changes += 1;
        match self.events.last_mut().map(|event| &mut event.change) {
            Some(Change::MoreAccessChanges { count }) => *count += 1,
            _ if self.access_changes <= DETAILED_ACCESS_CHANGES => self.add(Subject::Cluster, change, reason),
            _ => self.add(Subject::Cluster, Change::MoreAccessChanges { count: 1 }, reason),
        }
    }

    fn settings(&mut self, subject: &Subject, before: &ConfigMap, after: &ConfigMap) {
        for name in before.keys().chain(after.keys()).collect::<BTreeSet<_>>() {
            let (before, after) = (before.get(name).cloned(), after.get(name).cloned());
            if before != after {
                self.add(subject.clone(), Change::Setting { name: name.clone(), before, after }, &Reason::Operator);
            }
        }
    }

    fn partitions(&mut self, topic: &Topic, changes: &[PartitionChange], reason: &Reason) {
        let mut one_by_one = Vec::new();
        for change in changes {
            let Some(before) = topic.partition(change.index) else { continue };
            let count = 1 + change.alike.len();
            self.totals += Totals::of(before, change, count);
            if self.gets_own_event(change) {
                one_by_one.extend(change.indexes().map(|index| (index, before, change)));
            } else {
                self.add_to_summary(topic, change, count, reason);
            }
        }
        one_by_one.sort_by_key(|(index, ..)| *index);
        for (index, before, change) in one_by_one {
            if !self.gets_own_event(change) {
                self.add_to_summary(topic, change, 1, reason);
                continue;
            }
            let (before, after) = (Box::new(ReplicaSets::from(&**before)), Box::new(ReplicaSets::from(&change.state)));
            if before != after {
                self.detailed += 1;
                let subject = Subject::Partition { topic: topic.name.clone(), index };
                let election = change.election.clone();
                let also = change.also.clone();
                self.add(subject, Change::Partition { before, after, election, also }, reason);
            }
        }
    }

    fn gets_own_event(&self, change: &PartitionChange) -> bool {
        self.detailed < DETAILED_PARTITIONS || change.election.as_ref().is_some_and(Election::is_unclean)
    }

    fn add_to_summary(&mut self, topic: &Topic, change: &PartitionChange, count: usize, reason: &Reason) {
        let summary = self.summaries.entry(topic.name.clone());
        let summary =
            summary.or_insert_with(|| Summary { reason: reason.clone(), count: 0, new_leaders: 0, offline: 0 });
        summary.count += count;
        summary.new_leaders += count * usize::from(change.election.is_some());
        summary.offline += count * usize::from(change.state.leader.is_none());
    }

    fn report(&mut self, image: &MetadataImage, broker: NodeId, report: &Report) {
        let subject = |id: PartitionId| {
            let topic = image.topics.get(&id.topic).filter(|topic| topic.partition(id.index).is_some())?;
            Some(Subject::Partition { topic: topic.name.clone(), index: id.index })
        };
        let (subject, change, reason) = match report.clone() {
            Report::Truncated(Truncation { partition, from, to, epoch, leader_epoch, committed, kept_at, cause }) => {
                let change = Change::Truncated { broker, from, to, epoch, committed, kept_at };
                let subject = match &cause {
                    TruncationCause::NotInMetadata { topic } => {
                        Some(Subject::Partition { topic: topic.clone(), index: partition.index })
                    }
                    _ => subject(partition),
                };
                (subject, change, Reason::Diverged { leader_epoch, cause })
            }
            Report::Repaired { partition, from, to, peer } => {
                (subject(partition), Change::Repaired { broker, from, to, peer }, Reason::ChecksumMismatch)
            }
            Report::Rebalanced { group, generation, members, reason } => {
                (Some(Subject::Group { group }), Change::Rebalanced { generation, members }, reason)
            }
            Report::TransactionAborted { transactional_id, producer_id, producer_epoch, partition, reason } => {
                let by_id =
                    || transactional_id.clone().map(|transactional_id| Subject::Transaction { transactional_id });
                let subject = partition.and_then(subject).or_else(by_id);
                (subject, Change::TransactionAborted { transactional_id, producer_id, producer_epoch }, reason)
            }
        };
        if let Some(subject) = subject {
            self.add(subject, change, &reason);
        }
    }
}
