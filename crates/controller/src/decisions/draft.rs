//! A decision in the making: its records so far, and the image as they would leave it.

use std::borrow::Cow;
use std::sync::Arc;

use highwater_metadata::{
    Image, Moment, Partition, PartitionChange, PartitionId, Reason, Record, Timestamp, Topic, TopicId,
};

use super::health::Health;
use super::inquiries::Inquiries;
use super::policy::{Policy, TopicPolicy, UNCLEAN};
use super::transition::{Circumstances, Trigger, transition};

pub struct Draft<'a> {
    pub policy: Arc<Policy>,
    pub health: &'a Health,
    pub now: Moment,
    inquiries: &'a mut Inquiries,
    wall: Timestamp,
    image: Cow<'a, Image>,
    records: Vec<Record>,
}

impl<'a> Draft<'a> {
    pub fn new(
        image: &'a Image,
        policy: Arc<Policy>,
        health: &'a Health,
        inquiries: &'a mut Inquiries,
        now: Moment,
        wall: Timestamp,
    ) -> Self {
        Self { policy, health, inquiries, now, wall, image: Cow::Borrowed(image), records: Vec::new() }
    }

    /// A draft that goes on from this one, and is thrown away.
    pub fn rehearsal(&mut self) -> Draft<'_> {
        Draft::new(&self.image, self.policy.clone(), self.health, self.inquiries, self.now, self.wall)
    }

    pub fn image(&self) -> &Image {
        &self.image
    }

    pub fn image_and_inquiries(&mut self) -> (&Image, &mut Inquiries) {
        (&self.image, self.inquiries)
    }

    pub fn into_records(self) -> Vec<Record> {
        self.records
    }

    pub fn push(&mut self, record: Record) {
        assert!(record.required_level() <= self.image().feature_level, "some node may not know {record:?}");
        self.image.to_mut().apply_record(self.wall, &record);
        if matches!(record, Record::BrokerRegistered { .. } | Record::SettingsChanged { topic: None, .. }) {
            self.policy.refresh(&self.image);
        }
        self.records.push(record);
    }

    /// Puts one partition through a [`transition`], and returns whether that changed it.
    pub fn change(&mut self, id: PartitionId, trigger: &Trigger<'_>) -> bool {
        let Some(topic) = self.image.topics.get(&id.topic) else { return false };
        let policy = self.policy.of_topic(&topic.overrides);
        let Some(partition) = topic.partition(id.index).cloned() else { return false };
        let Some((reason, change)) = self.transition(id, &partition, policy, trigger) else { return false };
        self.push(Record::PartitionsChanged { topic: id.topic, reason, changes: vec![change] });
        true
    }

    /// Does the same for the `affected` partitions of one topic, or of all.
    pub fn change_all(
        &mut self,
        topic: Option<TopicId>,
        trigger: &Trigger<'_>,
        affected: impl Fn(&Partition, TopicPolicy) -> bool,
    ) {
        let topics: Vec<Arc<Topic>> = match topic {
            Some(id) => self.image.topics.get(&id).cloned().into_iter().collect(),
            None => self.image.topics.values().cloned().collect(),
        };
        for topic in topics {
            let policy = self.policy.of_topic(&topic.overrides);
            let mut groups: Vec<(Reason, Vec<PartitionChange>)> = Vec::new();
            for (id, partition) in topic.identified_partitions().filter(|(_, partition)| affected(partition, policy)) {
                let Some((reason, change)) = self.transition(id, partition, policy, trigger) else { continue };
                match groups.iter_mut().find(|(shared, _)| *shared == reason) {
                    Some((_, changes)) => changes.push(change),
                    None => groups.push((reason, vec![change])),
                }
            }
            for (reason, changes) in groups {
                self.push(Record::PartitionsChanged { topic: topic.id, reason, changes });
            }
        }
    }

    /// Brings the partitions of one topic, or of all, in line with the effective settings.
    pub fn apply_settings(&mut self, topic: Option<TopicId>) {
        let unclean = [Reason::Setting { name: UNCLEAN.to_owned(), value: true.to_string() }];
        let stale_minimum = |partition: &Partition, policy: TopicPolicy| partition.min_isr != policy.minimum(partition);
        self.change_all(topic, &Trigger::default(), stale_minimum);
        self.change_all(topic, &Trigger::because(&unclean), |partition, policy| {
            policy.unclean && partition.leader.is_none()
        });
    }

    fn transition(
        &mut self,
        id: PartitionId,
        partition: &Partition,
        policy: TopicPolicy,
        trigger: &Trigger<'_>,
    ) -> Option<(Reason, PartitionChange)> {
        let circumstances = Circumstances {
            image: &self.image,
            health: self.health,
            policy: &self.policy,
            topic: policy,
            now: self.now,
        };
        transition(id, partition, trigger, &circumstances, self.inquiries)
    }
}
