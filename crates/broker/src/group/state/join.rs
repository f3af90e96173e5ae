//! Handles JoinGroup: whether a member is accepted, which id it gets, and whether the group must rebalance.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use highwater_metadata::Reason;
use highwater_metadata::settings::keys;
use kafka_protocol::ResponseError;

use super::group::{Group, GroupState, Member, truncate_255};
use super::memory::{FIRST_MEMBER, NO_ROOM_FOR_MEMBER, assignment_bytes, member_bytes, member_config_bytes, text};
use super::record::{CONSUMER, subscribed_topics};
use super::writes::{MAX_WRITE_BYTES, Waiter};
use super::{GroupResponse, Handled, Join, Joined, MemberId, MemberIdentity, MemoryUsage, RequestId, ShardContext};

/// Clients know a handful of assignors, and choosing one compares every member's list.
const MAX_PROTOCOLS: usize = 64;

/// A member's id ends in a dash and a UUID.
pub const ID_SUFFIX_BYTES: usize = 37;

impl Group {
    pub fn join(&mut self, request_id: RequestId, join: Join, context: &mut ShardContext) -> Handled {
        self.validate_join(&join, context)?;
        let MemberIdentity { id, instance } = join.member.clone();
        let predecessor = instance.as_ref().filter(|_| id.is_empty()).and_then(|it| self.instances.get(it)).cloned();
        let is_pending = instance.is_none() && self.pending_members.contains_key(&id);
        if !id.is_empty() && !is_pending {
            self.identify(&join.member)?;
        }
        if !self.has_room_for(predecessor.as_ref().unwrap_or(&id), context) {
            self.pending_members.remove(&id);
            self.remove(&id, ResponseError::GroupMaxSizeReached, context);
            self.maybe_complete_join(context);
            context.note_limit_exceeded(keys::GROUP_MAX_SIZE.name(), &self.id);
            return Err(ResponseError::GroupMaxSizeReached);
        }
        let is_new = id.is_empty() && predecessor.is_none();
        if is_new && self.places_taken() + self.pending_members.len() >= context.config.max_members {
            // The ids of pending members may expire, so this is an error that clients retry.
            context.note_limit_exceeded(keys::GROUP_MAX_SIZE.name(), &self.id);
            return Err(ResponseError::CoordinatorLoadInProgress);
        }
        let more = self.memory_for(&join, predecessor.as_ref().unwrap_or(&id));
        if !self.may_grow(MemoryUsage { members: more, ..MemoryUsage::default() }, context) {
            return Err(NO_ROOM_FOR_MEMBER);
        }

        if let Some(predecessor) = predecessor {
            self.replace_static_member(&predecessor, request_id, join, context);
        } else if is_pending {
            self.pending_members.remove(&id);
            self.add_member(id, request_id, join, context);
        } else if !id.is_empty() {
            return Ok(self.rejoin(request_id, join, context));
        } else if instance.is_none() && join.takes_id_first {
            return Ok(Some(self.add_pending_member(&join, context)));
        } else {
            self.add_member(new_id(&join, context), request_id, join, context);
        }
        Ok(None)
    }

    /// Answers a restarted static member, once the record with its new member id has been committed or has failed.
    pub fn on_replacement_stored(
        &mut self,
        request_id: RequestId,
        joined: Joined,
        result: Result<(), ResponseError>,
        context: &mut ShardContext,
    ) {
        // If a rebalance has begun meanwhile, the JoinGroup stays pending for that rebalance.
        if let Some(member) = self.members.get_mut(&joined.member)
            && self.state == GroupState::Stable
            && member.joining.take_if(|waiting| *waiting == request_id).is_some()
        {
            member.last_heartbeat = context.now.moment;
            context.reply(request_id, result.map(|()| GroupResponse::Joined(joined)));
        }
    }

    /// Returns the JoinGroup result for a member of the current generation.
    pub fn joined(&self, id: &MemberId) -> Joined {
        let protocol = self.protocol.clone().unwrap_or_default();
        let leader = self.leader.clone().unwrap_or_default();
        let subscriptions = self.members.iter().map(|(id, member)| {
            let identity = MemberIdentity { id: id.clone(), instance: member.instance.clone() };
            (identity, member.subscription(&protocol).cloned().unwrap_or_default())
        });
        Joined {
            members: if *id == leader { subscriptions.collect() } else { Vec::new() },
            generation: self.generation,
            protocol_type: self.protocol_type.clone(),
            protocol,
            leader,
            member: id.clone(),
            skip_assignment: false,
        }
    }

    /// Returns the protocol that most members prefer, among those that every member supports.
    pub fn elect_protocol(&self) -> Option<Arc<str>> {
        let first = self.members.values().next()?;
        let common = first.config.protocols.iter().map(|(name, _)| name).filter(|name| self.all_know(name));
        let mut votes: Vec<_> = common.map(|name| (name, 0)).collect();
        for member in self.members.values() {
            let mut preferences = member.config.protocols.iter();
            if let Some(at) = preferences.find_map(|(name, _)| votes.iter().position(|(common, _)| *common == name)) {
                votes[at].1 += 1;
            }
        }
        // A tie keeps the protocol in use, or else goes by name: member ids are random, and must not decide it.
        let best = votes.into_iter().max_by_key(|&(name, votes)| (votes, self.protocol.as_ref() == Some(name), name));
        best.map(|(name, _)| name.clone())
    }

    fn validate_join(&self, join: &Join, context: &ShardContext) -> Result<(), ResponseError> {
        let protocols = &join.config.protocols;
        check_limits(join, context)?;
        let same_type = if self.members.is_empty() {
            !join.protocol_type.is_empty()
        } else {
            join.protocol_type == self.protocol_type
        };
        if !same_type || !protocols.iter().any(|(name, _)| self.all_know(name)) {
            return Err(ResponseError::InconsistentGroupProtocol);
        }
        Ok(())
    }

    /// Returns the topics that a consumer subscribes to. The rest of a subscription differs after every restart.
    fn topics_of(&self, member: &Member) -> Option<BTreeSet<String>> {
        let subscription = member.subscription(self.protocol.as_ref()?).filter(|_| *self.protocol_type == *CONSUMER)?;
        subscribed_topics(subscription)?.map(|topic| topic.map(str::to_owned)).collect()
    }

    fn all_know(&self, protocol: &str) -> bool {
        self.members.values().all(|member| member.subscription(protocol).is_some())
    }

    fn has_room_for(&self, id: &str, context: &ShardContext) -> bool {
        self.members.len() < context.config.max_members
            || self.members.get(id).is_some_and(|member| self.has_place(member))
            || self.places_taken() < context.config.max_members
    }

    fn places_taken(&self) -> usize {
        self.members.values().filter(|member| self.has_place(member)).count()
    }

    /// Returns whether a member counts towards `group.max.size`. During a rebalance only those that have rejoined do,
    /// so that a group shrinks to a lowered limit. Static members always count, because they stay without rejoining.
    fn has_place(&self, member: &Member) -> bool {
        !matches!(self.state, GroupState::PreparingRebalance { .. })
            || member.joining.is_some()
            || member.instance.is_some()
    }

    /// Returns how much more memory the group takes after this join, which replaces the member `id` if that exists.
    fn memory_for(&self, join: &Join, id: &str) -> usize {
        if let Some(member) = self.members.get(id) {
            return member_config_bytes(&join.config).saturating_sub(member_config_bytes(&member.config));
        }
        let first = if self.members.is_empty() { FIRST_MEMBER + text(&join.protocol_type) } else { 0 };
        let name = join.member.instance.as_ref().unwrap_or(&join.config.client_id);
        let member =
            member_bytes(truncate_255(name).len() + ID_SUFFIX_BYTES, join.member.instance.as_deref(), &join.config);
        first + member + assignment_bytes(&Bytes::new())
    }

    /// Hands out a member id before the join, so that a client that times out and retries leaves no members behind.
    pub fn add_pending_member(&mut self, join: &Join, context: &mut ShardContext) -> GroupResponse {
        let id = new_id(join, context);
        self.pending_members.insert(id.clone(), context.now.moment + join.config.session_timeout);
        GroupResponse::MemberIdRequired(id)
    }

    fn add_member(&mut self, id: MemberId, request_id: RequestId, join: Join, context: &mut ShardContext) {
        if self.members.is_empty() {
            self.protocol_type = join.protocol_type;
            self.leader = Some(id.clone());
        }
        let cause = Reason::MemberJoined { member: truncate_255(&id) };
        let member = Member::new(join.member.instance, join.config, context.now.moment);
        self.insert(id, Member { joining: Some(request_id), ..member });
        self.rebalance(cause, context);
        self.extend_initial_delay(context);
        self.maybe_complete_join(context);
    }

    fn rejoin(&mut self, request_id: RequestId, join: Join, context: &mut ShardContext) -> Option<GroupResponse> {
        let id = join.member.id;
        let member = self.members.get_mut(&id)?;
        member.last_heartbeat = context.now.moment;
        // An unchanged member has only missed its response. The leader of a stable group, however, rejoins in order to
        // reassign.
        let unchanged = member.config.protocols == join.config.protocols;
        let follows = self.state == GroupState::Stable && self.leader.as_ref() != Some(&id);
        if unchanged && (follows || matches!(self.state, GroupState::CompletingRebalance { .. })) {
            return Some(GroupResponse::Joined(self.joined(&id)));
        }
        member.fail_pending_requests(ResponseError::RebalanceInProgress, context);
        member.config = join.config;
        member.joining = Some(request_id);
        self.rebalance(rejoined(&id, join.reason), context);
        self.maybe_complete_join(context);
        None
    }

    /// Lets a new process take over a static member's instance id, and its assignment if it subscribes to the same
    /// topics. The old member id is fenced.
    fn replace_static_member(
        &mut self,
        predecessor: &MemberId,
        request_id: RequestId,
        join: Join,
        context: &mut ShardContext,
    ) {
        let id = new_id(&join, context);
        let old = self.remove(predecessor, ResponseError::FencedInstanceId, context).expect("an instance has a member");
        let topics_before = self.topics_of(&old);
        self.insert(id.clone(), Member { config: join.config, joining: Some(request_id), ..old });
        let led = self.leader.as_ref() == Some(predecessor);
        if led {
            self.leader = Some(id.clone());
        }

        let same_topics = self.topics_of(&self.members[&id]) == topics_before;
        if self.state == GroupState::Stable && self.elect_protocol() == self.protocol && same_topics {
            let mut joined = Joined { skip_assignment: led && join.can_skip_assignment, ..self.joined(&id) };
            if led && !join.can_skip_assignment {
                // If the member knew that it is the leader, it would compute assignments that are never handed out.
                joined.leader = predecessor.clone();
                joined.members = Vec::new();
            }
            if let Err(error) =
                self.store(Some(Waiter::StaticReplacement(request_id, Box::new(joined.clone()))), context)
            {
                self.on_replacement_stored(request_id, joined, Err(error), context);
            }
        } else {
            self.rebalance(rejoined(&id, join.reason), context);
            self.maybe_complete_join(context);
        }
    }
}

pub fn check_limits(join: &Join, context: &ShardContext) -> Result<(), ResponseError> {
    let protocols = &join.config.protocols;
    if !context.config.session_timeouts.contains(&join.config.session_timeout) {
        return Err(ResponseError::InvalidSessionTimeout);
    }
    if protocols.len() > MAX_PROTOCOLS {
        return Err(ResponseError::InvalidRequest);
    }
    if protocols.iter().map(|(_, subscription)| subscription.len()).sum::<usize>() > MAX_WRITE_BYTES {
        return Err(ResponseError::MessageTooLarge);
    }
    Ok(())
}

fn rejoined(id: &str, reason: Option<String>) -> Reason {
    let detail = reason.as_deref().filter(|reason| !reason.is_empty()).map(truncate_255);
    Reason::MemberRejoined { member: truncate_255(id), detail }
}

pub fn new_id(join: &Join, context: &mut ShardContext) -> MemberId {
    let name = join.member.instance.as_ref().unwrap_or(&join.config.client_id);
    format!("{}-{}", truncate_255(name), random_uuid(context)).into()
}

pub fn random_uuid(context: &mut ShardContext) -> uuid::Uuid {
    uuid::Builder::from_random_bytes(context.rng.u128(..).to_be_bytes()).into_uuid()
}
