//! Commits, fetches, deletes and expires a group's offsets, and deletes a group that has none.

use std::collections::{BTreeMap, BTreeSet};

use highwater_metadata::settings::keys;
use highwater_metadata::{MetadataImage, ProducerId, Timestamp};
use kafka_protocol::ResponseError;

use super::group::{Group, GroupState};
use super::memory::{offset_bytes, pending_offset_bytes};
use super::record::{CONSUMER, Record, subscribed_topics};
use super::writes::{BATCH_BYTES, MAX_WRITE_BYTES, Waiter};
use super::{
    Commit, CommitTransaction, CommittedOffset, GroupResponse, Handled, MemoryUsage, RequestId, ShardContext, TopicName,
};

type Partitions = BTreeSet<(TopicName, i32)>;

impl Group {
    pub fn commit(&mut self, request_id: RequestId, commit: Commit, context: &mut ShardContext) -> Handled {
        if let Some(CommitTransaction { producer, connection, .. }) = commit.transaction
            && !context.producers.admit(producer, connection, context.now.moment)
        {
            return Ok(Some(GroupResponse::AbandonedConnection));
        }
        self.check_committer(&commit, context)?;
        let time = context.now.wall;
        let expires = commit.retention.map(|retention| time + retention);
        let mut results = Vec::new();
        let mut records = Vec::new();
        let mut size = 0;
        let mut reserved = 0;
        let image = context.image.clone();
        for (name, positions) in commit.topics {
            let topic = image.topic_named(&name);
            results.extend(positions.into_iter().map(|(partition, position)| {
                if commit.topic_ids.as_ref().is_some_and(|ids| topic.is_none_or(|topic| !ids.contains(&topic.id))) {
                    return Err(ResponseError::UnknownTopicId);
                }
                let topic = topic.filter(|topic| topic.partition(partition).is_some());
                let topic = topic.ok_or(ResponseError::UnknownTopicOrPartition)?;
                if position.metadata.len() > context.config.max_metadata_bytes {
                    context.note_limit_exceeded(keys::OFFSET_METADATA_MAX_BYTES.name(), &self.id);
                    return Err(ResponseError::OffsetMetadataTooLarge);
                }
                let more = match self.offsets.get(&(name.clone(), partition)) {
                    _ if commit.transaction.is_some() => pending_offset_bytes(&position),
                    Some(old) => offset_bytes(&position).saturating_sub(offset_bytes(&old.position)),
                    None => offset_bytes(&position),
                };
                // Clients report this error. They would retry others for minutes, and stop their heartbeats meanwhile.
                if more > 0
                    && !self.may_grow(MemoryUsage { offsets: reserved + more, ..MemoryUsage::default() }, context)
                {
                    return Err(ResponseError::InvalidCommitOffsetSize);
                }
                reserved += more;
                let committed = Some(CommittedOffset { position, topic_id: topic.id, time, expires });
                let record = Record::Offset { topic: topic.name.clone(), partition, committed };
                size += record.size(&self.id);
                records.push(record);
                Ok(())
            }));
        }
        if size > MAX_WRITE_BYTES {
            return Err(ResponseError::InvalidCommitOffsetSize);
        }
        if records.is_empty() {
            return Ok(Some(GroupResponse::Each(results)));
        }
        self.write(records, Some(Waiter::Client(request_id, GroupResponse::Each(results))), context);
        self.offset_bytes += reserved;
        let write = context.writes.latest();
        write.reserved = reserved;
        write.transaction = commit.transaction;
        Ok(None)
    }

    pub fn fetch(
        &self,
        topics: Option<BTreeMap<TopicName, BTreeSet<i32>>>,
        stable: bool,
        context: &ShardContext,
    ) -> GroupResponse {
        let unstable = if stable { self.committing(context) } else { Partitions::new() };
        let topics = topics.unwrap_or_else(|| {
            let mut all = BTreeMap::<_, BTreeSet<_>>::new();
            for (topic, partition, _) in self.current_offsets(&context.image) {
                all.entry(topic.clone()).or_default().insert(partition);
            }
            all
        });
        let answers = topics.into_iter().map(|(topic, partitions)| {
            let fetched = partitions.into_iter().map(|partition| {
                if unstable.contains(&(topic.clone(), partition)) {
                    return (partition, Err(ResponseError::UnstableOffsetCommit));
                }
                let committed = self.offsets.get(&(topic.clone(), partition)).map(Box::as_ref);
                (partition, Ok(committed.filter(|committed| is_current(&topic, committed, &context.image)).cloned()))
            });
            (topic.clone(), fetched.collect())
        });
        GroupResponse::Offsets(answers.collect())
    }

    pub fn delete_offsets(
        &mut self,
        request_id: RequestId,
        topics: &[(TopicName, Vec<i32>)],
        context: &mut ShardContext,
    ) -> Handled {
        if self.is_dead() {
            return Err(ResponseError::GroupIdNotFound);
        }
        if !self.members.is_empty() && *self.protocol_type != *CONSUMER {
            return Err(ResponseError::NonEmptyGroup);
        }
        let subscribed = self.subscribed(&context.image);
        let held = self.held(context);
        let mut results = Vec::new();
        let mut to_delete = Partitions::new();
        for (name, partitions) in topics {
            let topic = context.image.topic_named(name);
            let in_use = subscribed.as_ref().is_none_or(|subscribed| subscribed.contains(name));
            results.extend(partitions.iter().map(|&partition| {
                topic.and_then(|topic| topic.partition(partition)).ok_or(ResponseError::UnknownTopicOrPartition)?;
                if in_use {
                    return Err(ResponseError::GroupSubscribedToTopic);
                }
                to_delete.extend(held.get(&(name.clone(), partition)).cloned());
                Ok(())
            }));
        }
        if to_delete.is_empty() {
            return Ok(Some(GroupResponse::Each(results)));
        }
        self.write_tombstones(to_delete, context);
        context.writes.await_latest(Waiter::Client(request_id, GroupResponse::Each(results)));
        Ok(None)
    }

    pub fn delete(&mut self, request_id: RequestId, context: &mut ShardContext) -> Handled {
        if self.is_dead() {
            return Err(ResponseError::GroupIdNotFound);
        }
        if self.has_members() {
            return Err(ResponseError::NonEmptyGroup);
        }
        self.write_tombstones(self.held(context), context);
        self.delete_group(Some(Waiter::Client(request_id, GroupResponse::Done)), context);
        Ok(None)
    }

    /// Deletes the offsets that have expired or whose topic was deleted, and then the group if nothing is left of it.
    pub fn expire_offsets(&mut self, context: &mut ShardContext) {
        if self.state == GroupState::Deleting || self.is_stalled() {
            return;
        }
        // A tombstone behind a commit that is on its way would delete that commit.
        let committing = self.committing(context);
        let subscribed = self.subscribed(&context.image);
        let mut to_delete = Partitions::new();
        let mut any_left = !committing.is_empty();
        for (topic, partition, committed) in self.all_offsets() {
            let in_use = subscribed.as_ref().is_none_or(|subscribed| subscribed.contains(topic));
            let expired = !in_use && self.expiry(committed, context).is_some_and(|expiry| expiry <= context.now.wall);
            let key = (topic.clone(), partition);
            let deleted = context.image.deleted_topics.contains(committed.topic_id);
            if (expired || deleted) && !committing.contains(&key) {
                to_delete.insert(key);
            } else {
                any_left = true;
            }
        }
        self.write_tombstones(to_delete, context);
        let is_stored = self.generation > 0 || self.consumer.is_some();
        if !any_left && !self.has_members() && self.pending_members.is_empty() && is_stored {
            self.delete_group(None, context);
        }
    }

    /// Applies an offset's committed record. One that `producer` wrote in a transaction is pending until its marker.
    pub fn apply_offset(
        &mut self,
        key: (TopicName, i32),
        offset: Option<CommittedOffset>,
        producer: Option<ProducerId>,
    ) {
        match (offset, producer) {
            (Some(offset), Some(producer)) => self.add_pending_offset(key, producer, offset),
            (offset, _) => {
                self.supersede_pending_offsets(&key);
                self.set_offset(key, offset);
            }
        }
    }

    pub fn set_offset(&mut self, key: (TopicName, i32), committed: Option<CommittedOffset>) {
        self.offset_bytes += committed.as_ref().map_or(0, |new| offset_bytes(&new.position));
        let old = match committed {
            Some(committed) => self.offsets.insert(key, Box::new(committed)),
            None => self.offsets.remove(&key),
        };
        self.offset_bytes -= old.map_or(0, |old| offset_bytes(&old.position));
    }

    /// Returns the group's offsets, without those of topics that were deleted or replaced.
    pub fn current_offsets(&self, image: &MetadataImage) -> impl Iterator<Item = (&TopicName, i32, &CommittedOffset)> {
        self.all_offsets().filter(|(topic, _, committed)| is_current(topic, committed, image))
    }

    fn all_offsets(&self) -> impl Iterator<Item = (&TopicName, i32, &CommittedOffset)> {
        self.offsets.iter().map(|((topic, partition), committed)| (topic, *partition, &**committed))
    }

    fn check_committer(&mut self, commit: &Commit, context: &ShardContext) -> Result<(), ResponseError> {
        let is_transactional = commit.transaction.is_some();
        // A producer need not say which member it commits for, and old versions of its request cannot.
        let names_no_member = commit.member.id.is_empty() && commit.member.instance.is_none();
        if commit.generation < 0 && (!self.has_members() || (is_transactional && names_no_member)) {
            return Ok(());
        }
        if self.is_dead() {
            return Err(ResponseError::IllegalGeneration);
        }
        if let Some(consumer) = &self.consumer {
            return consumer.check_committer(commit, &context.image);
        }
        self.validate_member(&commit.member, commit.generation, context.now.moment)?;
        match self.state {
            // The member has the new generation, but cannot know yet which partitions are its own. Producers take
            // this error as fatal, so as in Kafka they do not get it.
            GroupState::CompletingRebalance { .. } if !is_transactional => Err(ResponseError::RebalanceInProgress),
            _ => Ok(()),
        }
    }

    /// Returns when an offset that no member uses expires. None does during a rebalance.
    fn expiry(&self, committed: &CommittedOffset, context: &ShardContext) -> Option<Timestamp> {
        let unused_since = match (&self.consumer, &self.state) {
            (Some(consumer), _) if consumer.is_empty() => committed.time.max(consumer.assigned_at),
            (None, GroupState::Empty) => committed.time.max(self.since),
            (Some(_), _) | (None, GroupState::Stable) => committed.time,
            _ => return None,
        };
        Some(committed.expires.unwrap_or(unused_since + context.config.retention))
    }

    /// Returns the subscribed topics that exist or that the group has offsets in. Returns `None` if a subscription
    /// cannot be parsed, or a pattern has not been matched yet.
    fn subscribed(&self, image: &MetadataImage) -> Option<BTreeSet<TopicName>> {
        if let Some(consumer) = &self.consumer {
            return Some(consumer.subscribed()?.cloned().collect());
        }
        let mut topics = BTreeSet::new();
        let with_offsets: BTreeSet<_> = self.all_offsets().map(|(topic, _, _)| topic.clone()).collect();
        for (_, subscription) in self.members.values().flat_map(|member| &member.config.protocols) {
            for name in subscribed_topics(subscription).filter(|_| *self.protocol_type == *CONSUMER)? {
                let name = name?;
                topics.extend(image.topic_named(name).map(|topic| &topic.name).or(with_offsets.get(name)).cloned());
            }
        }
        Some(topics)
    }

    /// Returns the partitions whose offset waits for its replicas or for its transaction.
    fn committing(&self, context: &ShardContext) -> Partitions {
        let mut committing =
            if self.open_writes == 0 { Partitions::new() } else { context.writes.committing(&self.id) };
        committing.extend(self.pending_offsets.keys().cloned());
        committing
    }

    /// Returns the partitions in which the group has a committed or an uncommitted offset.
    fn held(&self, context: &ShardContext) -> Partitions {
        let mut held = self.committing(context);
        held.extend(self.all_offsets().map(|(topic, partition, _)| (topic.clone(), partition)));
        held
    }

    fn write_tombstones(&mut self, partitions: Partitions, context: &mut ShardContext) {
        let mut records = Vec::new();
        let mut size = 0;
        let mut partitions = partitions.into_iter().peekable();
        while let Some((topic, partition)) = partitions.next() {
            let tombstone = Record::Offset { topic, partition, committed: None };
            size += tombstone.size(&self.id);
            records.push(tombstone);
            if size >= BATCH_BYTES || partitions.peek().is_none() {
                self.write(std::mem::take(&mut records), None, context);
                size = 0;
            }
        }
    }

    fn delete_group(&mut self, waiter: Option<Waiter>, context: &mut ShardContext) {
        self.downgrade(context);
        self.state = GroupState::Deleting;
        self.write(vec![Record::GroupMetadata(None)], waiter, context);
    }
}

/// Returns whether an offset may be shown. An image that merely lacks the topic is no evidence that the topic was
/// deleted.
fn is_current(topic: &str, committed: &CommittedOffset, image: &MetadataImage) -> bool {
    match image.topic_ids.get(topic) {
        Some(id) => *id == committed.topic_id,
        None => !image.deleted_topics.contains(committed.topic_id),
    }
}
