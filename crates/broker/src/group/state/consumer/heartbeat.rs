//! Handles ConsumerGroupHeartbeat, with which a member joins, follows its target and leaves.

use std::sync::Arc;

use highwater_metadata::settings::keys;
use highwater_metadata::{PartitionId, Reason};
use kafka_protocol::ResponseError;

use super::member::{Awaited, CurrentAssignment, Held, MemberState};
use super::{
    ConsumerGroup, ConsumerHeartbeat, ConsumerHeartbeatAnswer, ConsumerMetadata, ConsumerRecord, JOIN_EPOCH,
    PARTITION_BYTES, STATIC_LEAVE_EPOCH, consumer_bytes, topic_list_bytes,
};
use crate::group::state::group::truncate_255;
use crate::group::state::memory::{Budget, NO_ROOM_FOR_MEMBER};
use crate::group::state::writes::MAX_WRITE_BYTES;
use crate::group::state::{MemberId, MemberIdentity, ShardContext};

impl ConsumerGroup {
    /// Handles a heartbeat that does not leave. An error changes nothing.
    pub(super) fn heartbeat(
        &mut self,
        request: ConsumerHeartbeat,
        budget: &Budget,
        context: &mut ShardContext,
    ) -> Result<ConsumerHeartbeatAnswer, ResponseError> {
        let id = request.member.id.clone();
        let mut predecessor = None;
        if request.epoch == JOIN_EPOCH {
            predecessor = self.predecessor(&request.member)?;
            let is_released = |old: &MemberId| {
                self.members[old].current.epoch == STATIC_LEAVE_EPOCH || self.members[old].is_classic()
            };
            if predecessor.as_ref().is_some_and(|old| !is_released(old)) {
                return Err(ResponseError::UnreleasedInstanceId);
            }
        } else if !self.check_epoch(&request)? {
            // What an overtaken heartbeat says is no longer true.
            return Ok(self.answer(id, true, context));
        }

        let before = self.members.get(predecessor.as_ref().unwrap_or(&id));
        let metadata = updated(before.map(|member| member.metadata.clone()).unwrap_or_default(), &request);
        if let Some(cause) = self.admit(&id, predecessor.as_ref(), metadata, budget, context)? {
            self.begin_epoch(cause, &budget.group, context);
        }
        self.update_target(budget, context);

        let member = self.members.get_mut(&id).expect("it was admitted");
        member.shown_epoch = request.epoch;
        member.connection = request.connection;
        let missed_answer = request.epoch != self.members[&id].current.epoch;
        let has_changed = self.reconcile(&id, request.owned.as_deref());
        let must_revoke = !self.members[&id].current.revoking.is_empty();
        if has_changed {
            // Each revocation has the whole rebalance timeout.
            self.touch(&id, None, context);
        }
        self.touch(&id, must_revoke.then_some(Awaited::Revocation), context);
        let names_topics = request.topics.is_some() || request.pattern.is_some();
        let is_complete = request.rebalance_timeout.is_some() && names_topics && request.owned.is_some();
        Ok(self.answer(id, request.epoch == JOIN_EPOCH || missed_answer || has_changed || is_complete, context))
    }

    /// Keeps a static member's partitions for one session, in which its successor may take them over.
    pub(super) fn release_instance(&mut self, id: &MemberId, context: &ShardContext) {
        let assigned = self.members[id].current.assigned.iter().map(|held| Held { since: 0, ..*held }).collect();
        let current = CurrentAssignment { epoch: STATIC_LEAVE_EPOCH, assigned, ..CurrentAssignment::default() };
        if *self.members[id].current != current {
            self.change(ConsumerRecord::Current(id.clone(), Some(Arc::new(current))));
            self.touch(id, None, context);
        }
    }

    /// Returns the other member whose instance id a joining member claims.
    pub(super) fn predecessor(&self, who: &MemberIdentity) -> Result<Option<MemberId>, ResponseError> {
        let holder = who.instance.as_ref().and_then(|instance| self.instances.get(instance));
        match holder.filter(|holder| **holder != who.id) {
            Some(_) if self.members.contains_key(&who.id) => Err(ResponseError::FencedInstanceId),
            other => Ok(other.cloned()),
        }
    }

    /// Adds or updates a member of either protocol, and returns why the group needs a new epoch, if it does.
    pub(super) fn admit(
        &mut self,
        id: &MemberId,
        predecessor: Option<&MemberId>,
        metadata: ConsumerMetadata,
        budget: &Budget,
        context: &mut ShardContext,
    ) -> Result<Option<Reason>, ResponseError> {
        let before = self.members.get(predecessor.unwrap_or(id)).map(|member| &member.metadata);
        if predecessor.is_none() && before == Some(&metadata) {
            return Ok(None);
        }
        if before.is_none() && self.members.len() >= context.config.consumer.max_members {
            context.note_limit_exceeded(keys::GROUP_CONSUMER_MAX_SIZE.name(), &budget.group);
            return Err(ResponseError::GroupMaxSizeReached);
        }
        let freed = before.map_or(0, |before| consumer_bytes(predecessor.unwrap_or(id), before));
        let more = (consumer_bytes(id, &metadata) + self.memory_for_topics(&metadata, context)).saturating_sub(freed);
        let cause = match before {
            None => Some(Reason::MemberJoined { member: truncate_255(id) }),
            Some(before) if before.has_same_subscription(&metadata) => None,
            Some(_) => Some(Reason::SubscriptionChanged { member: truncate_255(id) }),
        };
        // A pattern's matches depend on who asks, and the range assignor orders members by their instance ids.
        let may_move_target = before.is_some_and(|before| {
            before.instance != metadata.instance || (metadata.pattern.is_some() && before.client != metadata.client)
        });
        let record = ConsumerRecord::Member(id.clone(), Some(Box::new(metadata)));
        if record.size() > MAX_WRITE_BYTES {
            return Err(ResponseError::MessageTooLarge);
        }
        if !self.may_grow(more, budget, context) {
            return Err(NO_ROOM_FOR_MEMBER);
        }
        match predecessor {
            Some(predecessor) => self.replace_member(predecessor, id, record),
            None => self.change(record),
        }
        if may_move_target {
            self.check_target_at = Some(context.now.moment);
        }
        Ok(cause)
    }

    /// Gives a static member's target and partitions to its successor.
    fn replace_member(&mut self, predecessor: &MemberId, id: &MemberId, metadata: ConsumerRecord) {
        let old = &self.members[predecessor];
        let target = old.target.clone();
        let assigned = old.current.assigned.clone();
        let current = CurrentAssignment { assigned, state: MemberState::Stable, ..CurrentAssignment::default() };
        // In memory the successor comes first, so that the group is never empty and its patterns keep their matches.
        // In the log it comes last, so that no cut leaves two members with one instance id or partition.
        let successor = [
            metadata,
            ConsumerRecord::Target(id.clone(), Some(target)),
            ConsumerRecord::Current(id.clone(), Some(Arc::new(current))),
        ];
        successor.iter().for_each(|record| self.apply(record));
        self.remove_member(predecessor);
        self.unwritten.extend(successor);
    }

    /// Returns the least memory that a subscription adds to the group.
    fn memory_for_topics(&self, metadata: &ConsumerMetadata, context: &ShardContext) -> usize {
        if self.topic_lists.contains_key(&metadata.topics) {
            return 0;
        }
        let topics = metadata.topics.iter().filter_map(|name| context.image.topic_named(name));
        let partitions: usize = topics.map(|topic| topic.partitions.len()).sum();
        topic_list_bytes(&metadata.topics) + partitions.saturating_sub(self.target_partitions) * PARTITION_BYTES
    }

    /// Checks the epoch of a member's heartbeat, and returns false if a later heartbeat has overtaken this one.
    fn check_epoch(&self, request: &ConsumerHeartbeat) -> Result<bool, ResponseError> {
        let member = self.identify(&request.member)?;
        if member.is_classic() {
            return Err(ResponseError::UnknownMemberId);
        }
        let current = &member.current;
        if request.epoch == current.epoch {
            return Ok(true);
        }
        let is_own = |partition: &PartitionId| current.held_since(*partition).is_some();
        if request.epoch == current.previous_epoch && request.owned.as_ref().is_some_and(|it| it.iter().all(is_own)) {
            return Ok(member.shown_epoch != current.epoch);
        }
        Err(ResponseError::FencedMemberEpoch)
    }

    fn answer(&self, id: MemberId, with_assignment: bool, context: &ShardContext) -> ConsumerHeartbeatAnswer {
        let current = &self.members[&id].current;
        ConsumerHeartbeatAnswer {
            epoch: current.epoch,
            interval: self.timing(context).heartbeat_interval,
            assignment: with_assignment.then(|| current.assigned_partitions()),
            member: id,
        }
    }
}

/// Applies the fields that a heartbeat has.
fn updated(before: ConsumerMetadata, request: &ConsumerHeartbeat) -> ConsumerMetadata {
    // A joining member states its whole subscription. Nothing of its predecessor's may stay.
    let before = if request.epoch == JOIN_EPOCH {
        ConsumerMetadata { instance: before.instance, ..ConsumerMetadata::default() }
    } else {
        before
    };
    let pattern = request.pattern.clone().or(before.pattern).filter(|pattern| !pattern.is_empty());
    let mut client = request.client.clone();
    if pattern.is_none() {
        client.principal = Arc::default();
    }
    ConsumerMetadata {
        instance: request.member.instance.clone().or(before.instance),
        rack: request.rack.clone().or(before.rack),
        client,
        topics: request.topics.clone().unwrap_or(before.topics),
        pattern,
        rebalance_timeout: request.rebalance_timeout.unwrap_or(before.rebalance_timeout),
        assignor: request.assignor.or(before.assignor),
        classic: None,
    }
}
