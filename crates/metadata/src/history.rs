//! The bounded history that every image carries, and how records become its events.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use highwater_security::sasl::Mechanism;
use serde::{Deserialize, Serialize};

use crate::protocol::{Report, Truncation};
use crate::{
    Change, ConfigMap, Election, Event, MetadataImage, NodeId, PartitionChange, PartitionId, Reason, Record,
    ReplicaSets, Subject, Timestamp, Topic, Totals, TruncationCause,
};

/// A category is compacted when it has more events than this.
const CATEGORY_LIMIT: usize = 2048;
/// Compaction keeps this many of the newest events, whatever their subject.
const RECENT: usize = 768;
/// Of the older events, compaction keeps this many for each topic, group or node.
const FAIR_SHARE: usize = 48;
/// Compaction keeps at most this many events in total.
const COMPACTED_LIMIT: usize = 1536;
/// In one decision, this many partitions get their own event. The rest share one event for each topic.
const DETAILED_PARTITIONS: usize = 256;
/// In one decision, this many ACLs and credentials get their own event. The rest share one.
const DETAILED_ACCESS_CHANGES: usize = 256;

/// The latest events. Each category is bounded separately, and within one a busy topic or group evicts only its own
/// events.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    latest: u64,
    #[serde(default)]
    totals: Totals,
    shelves: BTreeMap<EventCategory, Arc<Vec<Arc<Event>>>>,
}

impl History {
    /// Returns the sequence number of the latest event, or 0.
    pub fn latest(&self) -> u64 {
        self.latest
    }

    pub fn totals(&self) -> Totals {
        self.totals
    }

    /// Returns the events after this sequence number that are still kept, oldest first.
    pub fn since(&self, sequence: u64) -> Vec<&Arc<Event>> {
        let newer = self.shelves.values().flat_map(|all| &all[all.partition_point(|it| it.sequence <= sequence)..]);
        let mut events: Vec<_> = newer.collect();
        events.sort_by_key(|event| event.sequence);
        events
    }

    fn push(&mut self, mut event: Event) {
        self.latest += 1;
        event.sequence = self.latest;
        let category = Arc::make_mut(self.shelves.entry(EventCategory::of(&event)).or_default());
        category.push(Arc::new(event));
        if category.len() > CATEGORY_LIMIT {
            *category = compacted(category);
        }
    }
}

impl MetadataImage {
    /// Returns whether a report is about something that exists, and does not repeat an event in the history.
    pub fn is_new_report(&self, broker: NodeId, report: &Report) -> bool {
        let mut builder = EventBuilder::new(Timestamp::default());
        builder.report(self, broker, report);
        builder.events.first().is_some_and(|new| {
            let mut category =
                self.history.shelves.get(&EventCategory::of(new)).into_iter().flat_map(|category| category.iter());
            !category.any(|old| old.subject == new.subject && old.change == new.change && old.reason == new.reason)
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum EventCategory {
    Nodes,
    Topics,
    Partitions,
    /// Events that lost, or may have lost, committed records.
    Losses,
    Groups,
    /// Changes to ACLs and users.
    Access,
}

impl EventCategory {
    fn of(event: &Event) -> Self {
        match (&event.subject, &event.change) {
            (_, Change::Partition { election: Some(election), .. }) if election.is_unclean() => Self::Losses,
            (_, Change::Truncated { .. }) if event.cuts_committed_records() => Self::Losses,
            (_, Change::Repaired { .. }) => Self::Losses,
            (_, change) if change.is_of_access() => Self::Access,
            (Subject::Partition { .. }, _) | (_, Change::MorePartitions { .. }) => Self::Partitions,
            (Subject::Topic { .. }, _) => Self::Topics,
            (Subject::Group { .. }, _) => Self::Groups,
            (Subject::Cluster | Subject::Controller { .. } | Subject::Broker { .. }, _) => Self::Nodes,
        }
    }
}

fn compacted(category: &[Arc<Event>]) -> Vec<Arc<Event>> {
    let (older, recent) = category.split_at(category.len() - RECENT);
    let mut shares = BTreeMap::new();
    let within_share = older.iter().rev().filter(|event| {
        let share = shares.entry(event.subject.topic().ok_or(&event.subject)).or_insert(0);
        *share += 1;
        *share <= FAIR_SHARE
    });
    let mut kept: Vec<_> = within_share.take(COMPACTED_LIMIT - RECENT).cloned().collect();
    kept.reverse();
    kept.extend_from_slice(recent);
    kept
}

/// Collects the events of one entry.
pub(crate) struct EventBuilder {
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
    pub(crate) fn new(time: Timestamp) -> Self {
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
    pub(crate) fn observe(&mut self, image: &MetadataImage, record: &Record) {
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
            Record::BrokerRegistered { id, epoch, reason, .. } => {
                self.add(Subject::Broker { id: *id }, Change::Registered { epoch: *epoch }, reason);
            }
            Record::BrokerChanged { id, state, reason } => {
                let change = Change::BrokerState { before: image.brokers[id].state, after: *state };
                self.add(Subject::Broker { id: *id }, change, reason);
            }
            Record::TopicCreated { name, partitions, reason, .. } => {
                let replication_factor = partitions.first().map_or(0, |partition| partition.replicas.len());
                let change = Change::TopicCreated { partitions: partitions.len(), replication_factor };
                self.add(Subject::Topic { topic: name.clone() }, change, reason);
            }
            Record::PartitionsAdded { topic, partitions } => {
                let before = image.topics[topic].partitions.len();
                let change = Change::PartitionsAdded { before, after: before + partitions.len() };
                self.add(topic_subject(topic), change, &Reason::Operator);
            }
            Record::TopicDeleted { id } => self.add(topic_subject(id), Change::TopicDeleted, &Reason::Operator),
            Record::SettingsChanged { topic: None, overrides } => {
                self.settings(&Subject::Cluster, &image.defaults, overrides);
            }
            Record::SettingsChanged { topic: Some(topic), overrides } => {
                self.settings(&topic_subject(topic), &image.topics[topic].overrides, overrides);
            }
            Record::PartitionsChanged { topic, reason, changes } => {
                let topic = &image.topics[topic];
                changes.iter().for_each(|change| self.partition(topic, change, reason));
            }
            Record::ProducerIdsAllocated { .. } => {}
            Record::Reported { broker, report } => self.report(image, *broker, report),
            Record::RulesAdded { rules, reason } => {
                rules.iter().for_each(|rule| self.access(Change::RuleAdded { rule: rule.clone() }, reason));
            }
            Record::RulesRemoved { rules, reason } => {
                rules.iter().for_each(|rule| self.access(Change::RuleRemoved { rule: rule.clone() }, reason));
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

    pub(crate) fn write(mut self, history: &mut History) {
        for (topic, Summary { reason, count, new_leaders, offline }) in std::mem::take(&mut self.summaries) {
            self.add(Subject::Topic { topic }, Change::MorePartitions { count, new_leaders, offline }, &reason);
        }
        history.totals += self.totals;
        self.events.into_iter().for_each(|event| history.push(event));
    }

    fn add(&mut self, subject: Subject, change: Change, reason: &Reason) {
        self.events.push(Event { sequence: 0, time: self.time, subject, change, reason: reason.clone() });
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

    fn partition(&mut self, topic: &Topic, change: &PartitionChange, reason: &Reason) {
        let Some(before) = topic.partition(change.index) else { return };
        self.totals += Totals::of(before, change);
        if self.detailed < DETAILED_PARTITIONS || change.election.as_ref().is_some_and(Election::is_unclean) {
            let (before, after) = (Box::new(ReplicaSets::from(&**before)), Box::new(ReplicaSets::from(&change.state)));
            if before != after {
                self.detailed += 1;
                let subject = Subject::Partition { topic: topic.name.clone(), index: change.index };
                let election = change.election.clone();
                let also = change.also.clone();
                self.add(subject, Change::Partition { before, after, election, also }, reason);
            }
        } else {
            let summary = self.summaries.entry(topic.name.clone());
            let summary =
                summary.or_insert_with(|| Summary { reason: reason.clone(), count: 0, new_leaders: 0, offline: 0 });
            summary.count += 1;
            summary.new_leaders += usize::from(change.election.is_some());
            summary.offline += usize::from(change.state.leader.is_none());
        }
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
        };
        if let Some(subject) = subject {
            self.add(subject, change, &reason);
        }
    }
}
