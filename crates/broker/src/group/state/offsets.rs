//! A group's offsets: committing, reading, deleting and expiring them, and the end of a group that has none.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use highwater_metadata::settings::keys;
use highwater_metadata::{Image, Timestamp};
use kafka_protocol::ResponseError;

use super::group::{Group, Phase};
use super::memory::offset_bytes;
use super::record::{CONSUMER, Record, subscribed_topics};
use super::writes::{BATCH_BYTES, MAX_WRITE_BYTES, Waiter};
use super::{Answer, Commit, Committed, Context, Handled, Identity, Ticket, TopicName, Usage};

type Partitions = BTreeSet<(TopicName, i32)>;

impl Group {
    pub fn commit(&mut self, ticket: Ticket, commit: Commit, context: &mut Context) -> Handled {
        self.check_committer(&commit.member, commit.generation, context)?;
        let time = context.now.wall;
        let expires = commit.retention.map(|retention| after(time, retention));
        let (mut results, mut records, mut size, mut reserved) = (Vec::new(), Vec::new(), 0, 0);
        let image = context.image.clone();
        for (name, positions) in commit.topics {
            let topic = image.topic_named(&name);
            results.extend(positions.into_iter().map(|(partition, position)| {
                let topic = topic.filter(|topic| topic.partition(partition).is_some());
                let topic = topic.ok_or(ResponseError::UnknownTopicOrPartition)?;
                if position.metadata.len() > context.config.max_metadata_bytes {
                    context.refuse_for(keys::OFFSET_METADATA_MAX_BYTES.name(), &self.id);
                    return Err(ResponseError::OffsetMetadataTooLarge);
                }
                let old = self.offsets.get(&(name.clone(), partition));
                let more = offset_bytes(&position).saturating_sub(old.map_or(0, |old| offset_bytes(&old.position)));
                // Clients report this error. They would retry others for minutes, and stop their heartbeats meanwhile.
                if more > 0 && !self.may_grow(Usage { offsets: reserved + more, ..Usage::default() }, context) {
                    return Err(ResponseError::InvalidCommitOffsetSize);
                }
                reserved += more;
                let committed = Some(Committed { position, topic_id: topic.id, time, expires });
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
            return Ok(Some(Answer::Each(results)));
        }
        self.write(records, Some(Waiter::Client(ticket, Answer::Each(results))), context);
        self.offset_bytes += reserved;
        context.writes.reserve_for_latest(reserved);
        Ok(None)
    }

    pub fn fetch(&self, topics: Option<BTreeMap<TopicName, BTreeSet<i32>>>, stable: bool, context: &Context) -> Answer {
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
        Answer::Offsets(answers.collect())
    }

    pub fn delete_offsets(
        &mut self,
        ticket: Ticket,
        topics: &[(TopicName, Vec<i32>)],
        context: &mut Context,
    ) -> Handled {
        if self.is_vacant() {
            return Err(ResponseError::GroupIdNotFound);
        }
        if !self.members.is_empty() && *self.protocol_type != *CONSUMER {
            return Err(ResponseError::NonEmptyGroup);
        }
        let (subscribed, held) = (self.subscribed(&context.image), self.held(context));
        let (mut results, mut doomed) = (Vec::new(), Partitions::new());
        for (name, partitions) in topics {
            let topic = context.image.topic_named(name);
            let in_use = subscribed.as_ref().is_none_or(|subscribed| subscribed.contains(name));
            results.extend(partitions.iter().map(|&partition| {
                topic.and_then(|topic| topic.partition(partition)).ok_or(ResponseError::UnknownTopicOrPartition)?;
                if in_use {
                    return Err(ResponseError::GroupSubscribedToTopic);
                }
                doomed.extend(held.get(&(name.clone(), partition)).cloned());
                Ok(())
            }));
        }
        if doomed.is_empty() {
            return Ok(Some(Answer::Each(results)));
        }
        self.bury(doomed, context);
        context.writes.await_latest(Waiter::Client(ticket, Answer::Each(results)));
        Ok(None)
    }

    pub fn delete(&mut self, ticket: Ticket, context: &mut Context) -> Handled {
        if self.is_vacant() {
            return Err(ResponseError::GroupIdNotFound);
        }
        if self.phase != Phase::Empty {
            return Err(ResponseError::NonEmptyGroup);
        }
        self.bury(self.held(context), context);
        self.end(Some(Waiter::Client(ticket, Answer::Done)), context);
        Ok(None)
    }

    /// Deletes the offsets that have expired or whose topic was deleted, and then the group if nothing is left of it.
    pub fn sweep(&mut self, context: &mut Context) {
        if self.phase == Phase::Deleting {
            return;
        }
        // A tombstone behind a commit that is on its way would delete that commit.
        let committing = self.committing(context);
        let subscribed = self.subscribed(&context.image);
        let mut doomed = Partitions::new();
        let mut any_left = !committing.is_empty();
        for (topic, partition, committed) in self.all_offsets() {
            let in_use = subscribed.as_ref().is_none_or(|subscribed| subscribed.contains(topic));
            let expired = !in_use && self.expiry(committed, context).is_some_and(|expiry| expiry <= context.now.wall);
            let key = (topic.clone(), partition);
            let deleted = context.image.deleted_topics.contains(committed.topic_id);
            if (expired || deleted) && !committing.contains(&key) {
                doomed.insert(key);
            } else {
                any_left = true;
            }
        }
        self.bury(doomed, context);
        if !any_left && self.phase == Phase::Empty && self.invited.is_empty() && self.generation > 0 {
            self.end(None, context);
        }
    }

    pub fn set_offset(&mut self, topic: TopicName, partition: i32, committed: Option<Committed>) {
        self.offset_bytes += committed.as_ref().map_or(0, |new| offset_bytes(&new.position));
        let old = match committed {
            Some(committed) => self.offsets.insert((topic, partition), Box::new(committed)),
            None => self.offsets.remove(&(topic, partition)),
        };
        self.offset_bytes -= old.map_or(0, |old| offset_bytes(&old.position));
    }

    /// Its offsets, without those of topics that were deleted or replaced.
    pub fn current_offsets(&self, image: &Image) -> impl Iterator<Item = (&TopicName, i32, &Committed)> {
        self.all_offsets().filter(|(topic, _, committed)| is_current(topic, committed, image))
    }

    fn all_offsets(&self) -> impl Iterator<Item = (&TopicName, i32, &Committed)> {
        self.offsets.iter().map(|((topic, partition), committed)| (topic, *partition, &**committed))
    }

    fn check_committer(&mut self, who: &Identity, generation: i32, context: &Context) -> Result<(), ResponseError> {
        if generation < 0 && self.phase == Phase::Empty {
            return Ok(());
        }
        if self.is_vacant() {
            return Err(ResponseError::IllegalGeneration);
        }
        self.hear(who, generation, context.now.moment)?;
        match self.phase {
            // The member has the new generation, but cannot know yet which partitions are its own.
            Phase::Syncing { .. } => Err(ResponseError::RebalanceInProgress),
            _ => Ok(()),
        }
    }

    /// When an offset that no member uses expires. None does during a rebalance.
    fn expiry(&self, committed: &Committed, context: &Context) -> Option<Timestamp> {
        let unused_since = match self.phase {
            Phase::Empty => committed.time.max(self.since),
            Phase::Stable => committed.time,
            _ => return None,
        };
        Some(committed.expires.unwrap_or(after(unused_since, context.config.retention)))
    }

    /// The topics that its members read, of those that exist or that it has offsets in. `None` if it cannot tell.
    fn subscribed(&self, image: &Image) -> Option<BTreeSet<TopicName>> {
        let mut topics = BTreeSet::new();
        let with_offsets: BTreeSet<_> = self.all_offsets().map(|(topic, _, _)| topic.clone()).collect();
        for (_, subscription) in self.members.values().flat_map(|member| &member.profile.protocols) {
            for name in subscribed_topics(subscription).filter(|_| *self.protocol_type == *CONSUMER)? {
                let name = name?;
                topics.extend(image.topic_named(name).map(|topic| &topic.name).or(with_offsets.get(name)).cloned());
            }
        }
        Some(topics)
    }

    fn committing(&self, context: &Context) -> Partitions {
        if self.open_writes == 0 { Partitions::new() } else { context.writes.committing(&self.id) }
    }

    /// The partitions in which it has an offset, or is about to.
    fn held(&self, context: &Context) -> Partitions {
        let mut held = self.committing(context);
        held.extend(self.all_offsets().map(|(topic, partition, _)| (topic.clone(), partition)));
        held
    }

    fn bury(&mut self, partitions: Partitions, context: &mut Context) {
        let (mut records, mut size) = (Vec::new(), 0);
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

    fn end(&mut self, waiter: Option<Waiter>, context: &mut Context) {
        self.phase = Phase::Deleting;
        self.write(vec![Record::Roster(None)], waiter, context);
    }
}

/// Whether an offset may be shown. That the image merely lacks its topic is no reason to deny that it was committed.
fn is_current(topic: &str, committed: &Committed, image: &Image) -> bool {
    match image.topic_ids.get(topic) {
        Some(id) => *id == committed.topic_id,
        None => !image.deleted_topics.contains(committed.topic_id),
    }
}

fn after(time: Timestamp, duration: Duration) -> Timestamp {
    Timestamp(time.0.saturating_add(duration.as_millis().try_into().unwrap_or(i64::MAX)))
}
