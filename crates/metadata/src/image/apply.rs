//! How each record changes the image.

use std::sync::Arc;

use super::events::EventBuilder;
use super::{MetadataImage, settings};
use crate::report::Report;
use crate::{
    BrokerRegistration, BrokerState, Cause, Controller, Entry, MetadataOffset, MoveGoal, PartitionChange,
    PartitionHistory, PartitionRegistration, Reason, Record, StatePool, Timestamp, Topic, TopicId,
};

impl MetadataImage {
    /// Applies the entry at `position`, and adds what it did to the history.
    pub fn apply(&mut self, position: MetadataOffset, entry: &Entry) {
        if entry.records.iter().any(|record| matches!(record, Record::ControllerChanged { .. }))
            && let Some(last_entry) = self.entry_id()
        {
            self.lineage.push(last_entry);
        }
        self.position = position;
        let mut builder = EventBuilder::new(entry.time);
        let mut pool = StatePool::default();
        for record in &entry.records {
            builder.observe(self, record);
            self.apply_with_pool(entry.time, record, &mut pool);
        }
        builder.write(&mut self.history);
    }

    /// Applies one record without adding events to the history. The controller uses this to build a decision in several
    /// steps.
    ///
    /// # Panics
    ///
    /// If the record changes a broker, topic or partition that does not exist, which means that it was decided on
    /// another image.
    pub fn apply_record(&mut self, time: Timestamp, record: &Record) {
        self.apply_with_pool(time, record, &mut StatePool::default());
    }

    fn apply_with_pool(&mut self, time: Timestamp, record: &Record, pool: &mut StatePool) {
        let cause = |reason: &Reason| Cause { time, reason: reason.clone() };
        match record {
            Record::ClusterCreated { cluster_id } => self.cluster_id = Some(cluster_id.clone()),
            Record::ControllerChanged { id, term, reason } => {
                self.controller = Some(Arc::new(Controller { id: *id, term: *term, cause: cause(reason) }));
            }
            Record::VotersChanged { voters, generation } => {
                self.voters.clone_from(voters);
                self.quorum_generation = Some(*generation);
            }
            Record::BrokerRegistered { id, epoch, incarnation, storage, profile, reason } => {
                let broker = BrokerRegistration {
                    id: *id,
                    epoch: *epoch,
                    incarnation: *incarnation,
                    storage: *storage,
                    profile: profile.clone(),
                    state: BrokerState::Fenced,
                    cause: cause(reason),
                    since: self.position,
                };
                self.brokers.insert(*id, Arc::new(broker));
            }
            Record::BrokerChanged { id, state, reason } => {
                let broker = Arc::make_mut(self.brokers.get_mut(id).expect("a record names a registered broker"));
                broker.state = *state;
                broker.cause = cause(reason);
                broker.since = self.position;
            }
            Record::BrokerUnregistered { id } => {
                let broker = self.brokers.remove(id).expect("a record names a registered broker");
                settings::store(&mut self.broker_settings, id, &Default::default());
                self.unregistered_epoch = self.unregistered_epoch.max(broker.epoch);
                Arc::make_mut(&mut self.moves).retain(|operation| operation.goal != MoveGoal::Drain { broker: *id });
            }
            Record::MovesChanged { operation } => {
                let moves = Arc::make_mut(&mut self.moves);
                match moves.binary_search_by_key(&operation.goal, |known| known.goal) {
                    Ok(place) => moves[place] = operation.clone(),
                    Err(place) => moves.insert(place, operation.clone()),
                }
            }
            Record::TopicCreated { id, name, overrides, partitions, reason: _ } => {
                let overrides = Arc::new(overrides.clone());
                let partitions = partitions.expand(pool);
                let topic = Topic { id: *id, name: name.clone(), overrides, partitions, created: time };
                self.topics.insert(*id, Arc::new(topic));
                self.topic_ids.insert(name.clone(), *id);
            }
            Record::PartitionsAdded { topic, partitions } => {
                self.topic_mut(*topic).partitions.extend(partitions.expand(pool));
            }
            Record::TopicDeleted { id } => {
                let topic = self.topics.remove(id).expect("a record names an existing topic");
                self.topic_ids.remove(&topic.name);
                self.deleted_topics.insert(*id);
            }
            Record::SettingsChanged { topic: None, overrides } => self.defaults = Arc::new(overrides.clone()),
            Record::SettingsChanged { topic: Some(topic), overrides } => {
                self.topic_mut(*topic).overrides = Arc::new(overrides.clone());
            }
            Record::BrokerSettingsChanged { id, overrides } => {
                settings::store(&mut self.broker_settings, id, overrides)
            }
            Record::GroupSettingsChanged { group, overrides } => {
                settings::store(&mut self.group_settings, group, overrides);
            }
            Record::PartitionsChanged { topic, reason, changes } => {
                self.topic_mut(*topic).change_partitions(changes, &Arc::new(cause(reason)), pool);
            }
            Record::ProducerIdsAllocated { broker: _, next } => self.next_producer_id = *next,
            Record::Reported { broker, report: Report::Truncated(truncation) } => {
                let id = truncation.partition;
                if self.partition(id).and_then(|it| it.loss()).is_some_and(|loss| loss.explains(truncation)) {
                    let partition = self.topic_mut(id.topic).partition_mut(id.index);
                    Arc::make_mut(partition).note_truncation(*broker, truncation);
                }
            }
            Record::Reported { .. } => {}
            Record::RulesAdded { rules, reason: _ } => self.rules.insert(rules),
            Record::RulesRemoved { rules, reason: _ } => self.rules.remove(rules),
            Record::CredentialChanged { change, reason: _ } => self.users.apply(change),
            Record::QuotasChanged { change, reason: _ } => self.quotas.apply(change),
            Record::FeatureLevelRaised { level } => self.feature_level = *level,
        }
    }

    fn topic_mut(&mut self, id: TopicId) -> &mut Topic {
        Arc::make_mut(self.topics.get_mut(&id).expect("a record names an existing topic"))
    }
}

impl Topic {
    fn change_partitions(&mut self, changes: &[PartitionChange], cause: &Arc<Cause>, pool: &mut StatePool) {
        for change in changes {
            let mut state_after = |before: &PartitionRegistration| {
                let story = change.state.history_after(before, cause, change.election.as_ref(), &change.also);
                let story = (story != PartitionHistory::default()).then(|| Arc::new(story));
                pool.share(PartitionRegistration { story, ..change.state.clone() })
            };
            let before = self.partition_mut(change.index).clone();
            let after = state_after(&before);
            for index in change.indexes() {
                let partition = self.partition_mut(index);
                *partition = if *partition == before { after.clone() } else { state_after(partition) };
            }
        }
    }

    fn partition_mut(&mut self, index: i32) -> &mut Arc<PartitionRegistration> {
        let partition = usize::try_from(index).ok().and_then(|index| self.partitions.get_mut(index));
        partition.expect("a record names an existing partition")
    }
}
