//! Builds one decision: collects its records, and keeps the image that they would produce.

use std::borrow::Cow;
use std::sync::Arc;

use highwater_metadata::{
    MetadataImage, MonotonicTime, PartitionChange, PartitionId, PartitionRegistration, Reason, Record, Timestamp,
    Topic, TopicId,
};

use super::cluster_health::ClusterHealth;
use super::heartbeats::HeartbeatTracker;
use super::settings::{ControllerSettings, ElectionSettings, UNCLEAN};
use super::transition::{ChangeRequest, ElectionContext, transition};
use super::unclean_recovery::UncleanRecoveries;

pub struct DecisionBuilder<'a> {
    pub settings: Arc<ControllerSettings>,
    pub heartbeats: &'a HeartbeatTracker,
    pub now: MonotonicTime,
    recoveries: &'a mut UncleanRecoveries,
    wall: Timestamp,
    image: Cow<'a, MetadataImage>,
    records: Vec<Record>,
}

impl<'a> DecisionBuilder<'a> {
    pub fn new(
        image: &'a MetadataImage,
        settings: Arc<ControllerSettings>,
        heartbeats: &'a HeartbeatTracker,
        recoveries: &'a mut UncleanRecoveries,
        now: MonotonicTime,
        wall: Timestamp,
    ) -> Self {
        Self { settings, heartbeats, recoveries, now, wall, image: Cow::Borrowed(image), records: Vec::new() }
    }

    /// Returns a scratch builder that continues from this one, for `validate_only` requests.
    pub fn dry_run(&mut self) -> DecisionBuilder<'_> {
        DecisionBuilder::new(&self.image, self.settings.clone(), self.heartbeats, self.recoveries, self.now, self.wall)
    }

    pub fn image(&self) -> &MetadataImage {
        &self.image
    }

    pub fn health(&self) -> ClusterHealth<'_> {
        ClusterHealth { image: &self.image, heartbeats: self.heartbeats, settings: &self.settings, now: self.now }
    }

    pub fn image_and_recoveries(&mut self) -> (&MetadataImage, &mut UncleanRecoveries) {
        (&self.image, self.recoveries)
    }

    pub fn into_records(self) -> Vec<Record> {
        self.records
    }

    pub fn push(&mut self, record: Record) {
        assert!(record.required_level() <= self.image().feature_level, "some node may not know {record:?}");
        self.image.to_mut().apply_record(self.wall, &record);
        if matches!(
            record,
            Record::BrokerRegistered { .. }
                | Record::BrokerUnregistered { .. }
                | Record::SettingsChanged { topic: None, .. }
        ) {
            self.settings.refresh(&self.image);
        }
        self.records.push(record);
    }

    /// Applies a [`transition`] to one partition, and returns whether the partition changed.
    pub fn change(&mut self, id: PartitionId, request: &ChangeRequest<'_>) -> bool {
        let Some(topic) = self.image.topics.get(&id.topic) else { return false };
        let settings = self.settings.of_topic(&topic.overrides);
        let Some(partition) = topic.partition(id.index).cloned() else { return false };
        let Some((reason, change)) = self.transition(id, &partition, settings, request) else { return false };
        self.push(Record::PartitionsChanged { topic: id.topic, reason, changes: vec![change] });
        true
    }

    /// Applies a [`transition`] to the `affected` partitions of one topic, or of all topics.
    pub fn change_all(
        &mut self,
        topic: Option<TopicId>,
        request: &ChangeRequest<'_>,
        affected: impl Fn(&PartitionRegistration, ElectionSettings) -> bool,
    ) {
        let topics: Vec<Arc<Topic>> = match topic {
            Some(id) => self.image.topics.get(&id).cloned().into_iter().collect(),
            None => self.image.topics.values().cloned().collect(),
        };
        for topic in topics {
            let settings = self.settings.of_topic(&topic.overrides);
            let partitions = topic.identified_partitions().filter(|(_, partition)| affected(partition, settings));
            self.change_in_topic(&topic, partitions.map(|(id, _)| (id, *request)));
        }
    }

    /// Applies its own [`transition`] to each of some partitions, which come in the order of their ids.
    pub fn change_each<'r>(&mut self, requests: impl Iterator<Item = (PartitionId, ChangeRequest<'r>)>) {
        let requests: Vec<_> = requests.collect();
        for of_topic in requests.chunk_by(|(one, _), (other, _)| one.topic == other.topic) {
            if let Some(topic) = self.image.topics.get(&of_topic[0].0.topic).cloned() {
                self.change_in_topic(&topic, of_topic.iter().copied());
            }
        }
    }

    /// Applies the effective `min.insync.replicas` and unclean election settings to the partitions of one topic, or of
    /// all topics.
    pub fn apply_settings(&mut self, topic: Option<TopicId>) {
        let unclean = [Reason::Setting { name: UNCLEAN.to_owned(), value: true.to_string() }];
        let stale_minimum = |partition: &PartitionRegistration, settings: ElectionSettings| {
            partition.min_isr != settings.minimum(partition)
        };
        self.change_all(topic, &ChangeRequest::default(), stale_minimum);
        self.change_all(topic, &ChangeRequest::because(&unclean), |partition, settings| {
            settings.unclean && partition.leader.is_none()
        });
    }

    /// Partitions that change for the same reason share a record.
    fn change_in_topic<'r>(&mut self, topic: &Topic, requests: impl Iterator<Item = (PartitionId, ChangeRequest<'r>)>) {
        let settings = self.settings.of_topic(&topic.overrides);
        let mut groups: Vec<(Reason, Vec<PartitionChange>)> = Vec::new();
        for (id, request) in requests {
            let Some(partition) = topic.partition(id.index) else { continue };
            let Some((reason, change)) = self.transition(id, partition, settings, &request) else { continue };
            match groups.iter_mut().find(|(shared, _)| *shared == reason) {
                Some((_, changes)) => changes.push(change),
                None => groups.push((reason, vec![change])),
            }
        }
        for (reason, changes) in groups {
            self.push(Record::PartitionsChanged { topic: topic.id, reason, changes });
        }
    }

    fn transition(
        &mut self,
        id: PartitionId,
        partition: &PartitionRegistration,
        settings: ElectionSettings,
        request: &ChangeRequest<'_>,
    ) -> Option<(Reason, PartitionChange)> {
        let cx = ElectionContext {
            image: &self.image,
            heartbeats: self.heartbeats,
            settings: &self.settings,
            topic: settings,
            now: self.now,
        };
        transition(id, partition, request, &cx, self.recoveries)
    }
}
