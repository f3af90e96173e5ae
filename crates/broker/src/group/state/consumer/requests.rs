//! Routes a consumer group's requests and timers, and handles those that may change the group's type.

use highwater_metadata::settings::keys;
use highwater_metadata::{MetadataImage, PartitionId, Reason};
use kafka_protocol::ResponseError;

use super::classic_members::ClassicSubscription;
use super::{
    ConsumerGroup, ConsumerHeartbeat, ConsumerHeartbeatAnswer, JOIN_EPOCH, LEAVE_EPOCH, STATIC_LEAVE_EPOCH, timing_of,
};
use crate::group::state::group::{Group, truncate_255};
use crate::group::state::join::{check_limits, new_id, random_uuid};
use crate::group::state::memory::{CONSUMER_GROUP, NO_ROOM_FOR_MEMBER, pending_member_bytes};
use crate::group::state::record::Record;
use crate::group::state::{
    CONSUMER, Commit, GroupRequest, GroupResponse, GroupResult, Handled, Join, Leaver, MemberId, MemberIdentity,
    MemoryUsage, RequestId, ShardContext,
};

impl Group {
    /// Handles a request that may change a consumer group, or make one.
    pub fn handle_in_consumer_group(
        &mut self,
        request_id: RequestId,
        request: GroupRequest,
        context: &mut ShardContext,
    ) -> Handled {
        match request {
            GroupRequest::ConsumerHeartbeat(heartbeat) => self.consumer_heartbeat(*heartbeat, context).map(Some),
            GroupRequest::Join(join) => self.join_consumer_group(request_id, join, context),
            GroupRequest::Sync(sync) => {
                Ok(Some(GroupResponse::Synced(self.consumer_group().classic_sync(&sync, context)?)))
            }
            GroupRequest::Leave(leavers) => Ok(Some(self.leave_consumer_group(&leavers, context))),
            other => unreachable!("{other:?} is not about membership"),
        }
    }

    fn consumer_heartbeat(&mut self, mut request: ConsumerHeartbeat, context: &mut ShardContext) -> GroupResult {
        // A delayed heartbeat could release partitions that its member has been given since. If the client does still
        // use the connection, closing it makes the client open one that is the newest.
        let member = self.consumer.as_mut().and_then(|consumer| consumer.members.get_mut(&request.member.id));
        if member.is_some_and(|member| !member.connection.advance_to(request.connection)) {
            return Ok(GroupResponse::AbandonedConnection);
        }
        if request.epoch < JOIN_EPOCH {
            return self.consumer_leave(request, context);
        }
        if request.member.id.is_empty() {
            request.member.id = random_uuid(context).to_string().into();
        }
        let budget = self.budget();
        if let Some(consumer) = &mut self.consumer {
            return consumer.heartbeat(request, &budget, context).map(GroupResponse::ConsumerHeartbeat);
        }
        if request.epoch != JOIN_EPOCH {
            // The group has been deleted or converted since the member was removed. This error makes it join again.
            return Err(ResponseError::UnknownMemberId);
        }
        let mut consumer = match self.upgraded(context) {
            Ok(consumer) => consumer,
            Err(why) => return Ok(GroupResponse::CannotUpgrade(why)),
        };
        if !budget.allows(MemoryUsage { offsets: CONSUMER_GROUP, ..MemoryUsage::default() }, context) {
            return Err(NO_ROOM_FOR_MEMBER);
        }
        let answer = consumer.heartbeat(request, &budget, context)?;
        self.upgrade(consumer, context);
        Ok(GroupResponse::ConsumerHeartbeat(answer))
    }

    /// Handles a JoinGroup in a consumer group.
    fn join_consumer_group(&mut self, request_id: RequestId, mut join: Join, context: &mut ShardContext) -> Handled {
        check_limits(&join, context)?;
        if self.consumer_group().is_empty() {
            if join.protocol_type.is_empty() || join.config.protocols.is_empty() {
                return Err(ResponseError::InconsistentGroupProtocol);
            }
            self.downgrade(context);
            return self.join(request_id, join, context);
        }
        let ClassicSubscription { metadata, mut owned } = self.check_classic_join(&join, context)?;
        if join.member.id.is_empty() {
            if join.member.instance.is_none() && join.takes_id_first {
                return self.hand_out_member_id(&join, context).map(Some);
            }
            join.member.id = new_id(&join, context);
            owned.clear();
        }
        let id = join.member.id.clone();
        let budget = self.budget();
        let consumer = self.consumer_group();
        let predecessor = consumer.predecessor(&join.member)?;
        let cause = consumer.admit(&id, predecessor.as_ref(), metadata, &budget, context)?;
        consumer.touch(&id, None, context);
        self.pending_members.remove(&id);
        // A static member may have replaced the last one of the consumer protocol.
        if self.maybe_downgrade(&Reason::ProtocolChanged, context) {
            return self.join(request_id, join, context);
        }
        let consumer = self.consumer_group();
        cause.into_iter().for_each(|cause| consumer.begin_epoch(cause, &budget.group, context));
        consumer.update_target(&budget, context);
        Ok(Some(GroupResponse::Joined(consumer.complete_classic_join(&id, &owned, context))))
    }

    pub fn heartbeat_consumer_group(
        &mut self,
        who: &MemberIdentity,
        generation: i32,
        context: &ShardContext,
    ) -> Handled {
        self.consumer_group().classic_heartbeat(who, generation, context).map(|()| Some(GroupResponse::Done))
    }

    /// Handles a LeaveGroup, with which an operator can also remove a member of the consumer protocol.
    fn leave_consumer_group(&mut self, leavers: &[Leaver], context: &mut ShardContext) -> GroupResponse {
        let mut causes = Vec::new();
        let results = leavers.iter().map(|leaver| {
            let who = &leaver.member;
            if who.instance.is_none() && self.pending_members.remove(&who.id).is_some() {
                return Ok(());
            }
            let consumer = self.consumer_group();
            let by_instance = who.instance.as_ref().filter(|_| who.id.is_empty());
            let id = by_instance.and_then(|instance| consumer.instances.get(instance)).unwrap_or(&who.id).clone();
            let member = consumer.identify(&MemberIdentity { id: id.clone(), instance: who.instance.clone() })?;
            causes.push(leaver.cause(&id, member.metadata.rebalance_timeout, context));
            consumer.remove_member(&id);
            Ok(())
        });
        let results = results.collect();
        self.after_removals(causes, context);
        GroupResponse::Each(results)
    }

    /// Does what is due in a consumer group.
    pub fn poll_consumer_group(&mut self, context: &mut ShardContext) {
        let causes = self.consumer_group().remove_overdue(context);
        self.after_removals(causes, context);
        self.write_consumer_records(context);
    }

    /// Finishes a downgrade that the last coordinator did not get to, or that the settings have come to allow.
    pub fn resume_consumer_group(&mut self, context: &mut ShardContext) {
        self.consumer_group().restart_timers(context);
        self.maybe_downgrade(&Reason::ProtocolChanged, context);
    }

    /// Queues the records of the changes so far for the log.
    pub fn write_consumer_records(&mut self, context: &mut ShardContext) {
        let records = self.consumer.as_mut().map(|consumer| std::mem::take(&mut consumer.unwritten));
        self.write_change(records.into_iter().flatten().map(Record::Consumer).collect(), context);
    }

    fn consumer_leave(&mut self, request: ConsumerHeartbeat, context: &mut ShardContext) -> GroupResult {
        let ConsumerHeartbeat { member: who, epoch, .. } = request;
        let consumer = self.consumer.as_mut().ok_or(ResponseError::UnknownMemberId)?;
        let member = consumer.identify(&who)?;
        if member.is_classic() {
            return Err(ResponseError::UnknownMemberId);
        }
        if epoch == LEAVE_EPOCH {
            consumer.remove_member(&who.id);
            self.after_removals(vec![Reason::MemberLeft { member: truncate_255(&who.id) }], context);
        } else {
            consumer.release_instance(&who.id, context);
        }
        let interval = timing_of(&self.id, context).heartbeat_interval;
        let answer = ConsumerHeartbeatAnswer { member: who.id, epoch, interval, assignment: None };
        Ok(GroupResponse::ConsumerHeartbeat(answer))
    }

    fn after_removals(&mut self, causes: Vec<Reason>, context: &mut ShardContext) {
        if causes.first().is_some_and(|cause| self.maybe_downgrade(cause, context)) {
            return;
        }
        let budget = self.budget();
        let consumer = self.consumer_group();
        causes.into_iter().for_each(|cause| consumer.begin_epoch(cause, &budget.group, context));
        consumer.update_target(&budget, context);
    }

    fn check_classic_join(
        &mut self,
        join: &Join,
        context: &ShardContext,
    ) -> Result<ClassicSubscription, ResponseError> {
        let who = &join.member;
        let is_pending = who.instance.is_none() && self.pending_members.contains_key(&who.id);
        let consumer = self.consumer_group();
        if !who.id.is_empty() && !is_pending && !consumer.identify(who)?.is_classic() {
            return Err(ResponseError::UnknownMemberId);
        }
        let config = &context.config.consumer;
        let may_mix = config.may_upgrade || config.may_downgrade;
        let fits = may_mix && *join.protocol_type == *CONSUMER && consumer.shares_protocol(&join.config.protocols);
        let instance = who.instance.clone().or_else(|| consumer.members.get(&who.id)?.metadata.instance.clone());
        let first = join.config.protocols.first().filter(|_| fits);
        first
            .and_then(|(_, subscription)| {
                ClassicSubscription::parse(subscription, instance, &join.config, &context.image)
            })
            .ok_or(ResponseError::InconsistentGroupProtocol)
    }

    fn hand_out_member_id(&mut self, join: &Join, context: &mut ShardContext) -> GroupResult {
        let members = self.consumer_group().members.len();
        let limit = context.config.consumer.max_members;
        if members + self.pending_members.len() >= limit {
            context.note_limit_exceeded(keys::GROUP_CONSUMER_MAX_SIZE.name(), &self.id);
            // The ids of pending members may expire, so clients retry while only those are in the way.
            let is_full = members >= limit;
            return Err(if is_full {
                ResponseError::GroupMaxSizeReached
            } else {
                ResponseError::CoordinatorLoadInProgress
            });
        }
        let more = MemoryUsage { members: pending_member_bytes(&join.config.client_id), ..MemoryUsage::default() };
        if !self.may_grow(more, context) {
            return Err(NO_ROOM_FOR_MEMBER);
        }
        Ok(self.add_pending_member(join, context))
    }

    fn consumer_group(&mut self) -> &mut ConsumerGroup {
        self.consumer.as_mut().expect("the request was routed to a consumer group")
    }
}

impl ConsumerGroup {
    /// Checks a commit that names a member. An earlier epoch passes for partitions that the member has had ever since,
    /// so that a heartbeat cannot fail a commit that is on its way.
    pub fn check_committer(&self, commit: &Commit, image: &MetadataImage) -> Result<(), ResponseError> {
        let member = self.identify(&commit.member)?;
        let is_transactional = commit.transaction.is_some();
        if !member.is_classic() && !is_transactional && !commit.knows_member_epochs {
            return Err(ResponseError::UnsupportedVersion);
        }
        let current = &member.current;
        let has_had_all = || {
            commit.topics.iter().all(|(name, positions)| {
                // A topic that does not exist has an error of its own.
                let Some(&topic) = image.topic_ids.get(name) else { return true };
                let mut since = positions.iter().map(|&(index, _)| current.held_since(PartitionId { topic, index }));
                since.all(|since| since.is_some_and(|since| since <= commit.generation))
            })
        };
        let is_valid = commit.generation == current.epoch || (commit.generation < current.epoch && has_had_all());
        match is_valid && current.epoch != STATIC_LEAVE_EPOCH {
            true => Ok(()),
            false if member.is_classic() || is_transactional => Err(ResponseError::IllegalGeneration),
            false => Err(ResponseError::StaleMemberEpoch),
        }
    }

    /// Checks the member that an OffsetFetch names.
    pub fn check_fetcher(&self, id: &MemberId, epoch: i32) -> Result<(), ResponseError> {
        match self.members.get(id) {
            None => Err(ResponseError::UnknownMemberId),
            Some(member) if member.current.epoch == epoch => Ok(()),
            Some(member) if member.is_classic() => Err(ResponseError::IllegalGeneration),
            Some(_) => Err(ResponseError::StaleMemberEpoch),
        }
    }
}
