//! Builds one decision: collects its records, and keeps the image that they would produce.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;

use highwater_metadata::{
    FeatureLevel, MetadataImage, MonotonicTime, PartitionChange, PartitionId, PartitionRegistration, Reason, Record,
    Timestamp, Topic, TopicId,
};
use rustc_hash::FxHashMap;

use super::cluster_health::ClusterHealth;
use super::cluster_load::ClusterLoad;
use super::heartbeats::HeartbeatTracker;
use super::settings::{ControllerSettings, ElectionSettings, UNCLEAN};
use super::transition::{ChangeRequest, ElectionContext, transition};
use super::unclean_recovery::UncleanRecoveries;

pub struct DecisionBuilder<'a> {
    pub settings: Arc<ControllerSettings>,
    pub heartbeats: &'a HeartbeatTracker,
    pub now: MonotonicTime,
    recoveries: &'a mut UncleanRecoveries,
    load: &'a mut Option<ClusterLoad>,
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
        load: &'a mut Option<ClusterLoad>,
        now: MonotonicTime,
        wall: Timestamp,
    ) -> Self {
        Self { settings, heartbeats, recoveries, load, now, wall, image: Cow::Borrowed(image), records: Vec::new() }
    }

    /// Returns a scratch builder that continues from this one, for `validate_only` requests.
    pub fn dry_run(&mut self) -> DecisionBuilder<'_> {
        let settings = self.settings.clone();
        DecisionBuilder::new(&self.image, settings, self.heartbeats, self.recoveries, self.load, self.now, self.wall)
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

    /// Only the first call of an active controller counts every partition.
    pub fn image_and_load(&mut self) -> (&MetadataImage, &ClusterLoad) {
        let load = self.load.get_or_insert_default();
        load.refresh(&self.image);
        (&self.image, load)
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
        let named = self.health().named_partitions();
        for topic in topics {
            let settings = self.settings.of_topic(&topic.overrides);
            let partitions = topic.identified_partitions().filter(|(_, partition)| affected(partition, settings));
            self.change_in_topic(&topic, partitions.map(|(id, _)| (id, *request)), &named);
        }
    }

    /// Applies its own [`transition`] to each of some distinct partitions, which come in the order of their ids.
    pub fn change_each<'r>(&mut self, requests: impl Iterator<Item = (PartitionId, ChangeRequest<'r>)>) {
        let requests: Vec<_> = requests.collect();
        let named = self.health().named_partitions();
        for of_topic in requests.chunk_by(|(one, _), (other, _)| one.topic == other.topic) {
            if let Some(topic) = self.image.topics.get(&of_topic[0].0.topic).cloned() {
                self.change_in_topic(&topic, of_topic.iter().copied(), &named);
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

    /// Partitions that change for the same reason share a record. Those that are in the same state and get the same
    /// request also share one transition and one change, unless they are `named` in a heartbeat.
    fn change_in_topic<'r>(
        &mut self,
        topic: &Topic,
        requests: impl Iterator<Item = (PartitionId, ChangeRequest<'r>)>,
        named: &BTreeSet<PartitionId>,
    ) {
        let settings = self.settings.of_topic(&topic.overrides);
        let may_share = self.image.feature_level >= FeatureLevel::SHARED_STATES;
        let mut changes = ChangesByReason::default();
        let mut decided: FxHashMap<_, Option<ChangePlace>> = FxHashMap::default();
        for (id, request) in requests {
            let Some(partition) = topic.partition(id.index) else { continue };
            let is_ordinary = may_share && !named.contains(&id) && !self.recoveries.is_open_for(id);
            let key = is_ordinary.then_some((Arc::as_ptr(partition), request));
            if let Some(&place) = key.as_ref().and_then(|key| decided.get(key)) {
                debug_assert_eq!(
                    self.transition(id, partition, settings, &request).map(|(_, own)| (own.state, own.election)),
                    place.map(|place| changes.at(place).clone()).map(|shared| (shared.state, shared.election)),
                    "{id:?} was taken for a partition like any other"
                );
                if let Some(place) = place {
                    changes.at(place).alike.push(id.index);
                }
            } else {
                let outcome = self.transition(id, partition, settings, &request);
                let place = outcome.map(|(reason, change)| changes.add(reason, change));
                decided.extend(key.map(|key| (key, place)));
            }
        }
        for (reason, changes) in changes.lists {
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

/// The changes to the partitions of one topic.
#[derive(Default)]
struct ChangesByReason {
    lists: Vec<(Reason, Vec<PartitionChange>)>,
    list_of: FxHashMap<Reason, usize>,
}

#[derive(Clone, Copy)]
struct ChangePlace {
    list: usize,
    change: usize,
}

impl ChangesByReason {
    fn add(&mut self, reason: Reason, change: PartitionChange) -> ChangePlace {
        let list = *self.list_of.entry(reason).or_insert_with_key(|reason| {
            self.lists.push((reason.clone(), Vec::with_capacity(1)));
            self.lists.len() - 1
        });
        let (_, changes) = &mut self.lists[list];
        changes.push(change);
        ChangePlace { list, change: changes.len() - 1 }
    }

    fn at(&mut self, place: ChangePlace) -> &mut PartitionChange {
        &mut self.lists[place.list].1[place.change]
    }
}
