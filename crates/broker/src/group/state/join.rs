//! JoinGroup: who is let in, under which id, and whether that takes a rebalance.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use highwater_metadata::Reason;
use highwater_metadata::settings::keys;
use kafka_protocol::ResponseError;

use super::group::{Group, Member, Phase, clipped};
use super::memory::{FIRST_MEMBER, NO_ROOM_FOR_MEMBER, assignment_bytes, member_bytes, profile_bytes, text};
use super::record::{CONSUMER, subscribed_topics};
use super::writes::{MAX_WRITE_BYTES, Waiter};
use super::{Answer, Context, Handled, Identity, Join, Joined, MemberId, Ticket, Usage};

/// Clients know a handful of assignors, and choosing one compares every member's list.
const MAX_PROTOCOLS: usize = 64;

/// A member's id ends in a dash and a UUID.
const ID_SUFFIX_BYTES: usize = 37;

impl Group {
    pub fn join(&mut self, ticket: Ticket, join: Join, context: &mut Context) -> Handled {
        self.check_profile(&join, context)?;
        let Identity { id, instance } = join.member.clone();
        let predecessor = instance.as_ref().filter(|_| id.is_empty()).and_then(|it| self.instances.get(it)).cloned();
        let invited = instance.is_none() && self.invited.contains_key(&id);
        if !id.is_empty() && !invited {
            self.identify(&join.member)?;
        }
        if !self.has_room_for(predecessor.as_ref().unwrap_or(&id), context) {
            self.invited.remove(&id);
            self.remove(&id, ResponseError::GroupMaxSizeReached, context);
            self.advance(context);
            context.refuse_for(keys::GROUP_MAX_SIZE.name(), &self.id);
            return Err(ResponseError::GroupMaxSizeReached);
        }
        let is_new = id.is_empty() && predecessor.is_none();
        if is_new && self.places_taken() + self.invited.len() >= context.config.max_members {
            // The ids that were handed out may lapse, so this is an error that clients retry.
            context.refuse_for(keys::GROUP_MAX_SIZE.name(), &self.id);
            return Err(ResponseError::CoordinatorLoadInProgress);
        }
        let more = self.memory_for(&join, predecessor.as_ref().unwrap_or(&id));
        if !self.may_grow(Usage { members: more, ..Usage::default() }, context) {
            return Err(NO_ROOM_FOR_MEMBER);
        }

        if let Some(predecessor) = predecessor {
            self.succeed(&predecessor, ticket, join, context);
        } else if invited {
            self.invited.remove(&id);
            self.admit(id, ticket, join, context);
        } else if !id.is_empty() {
            return Ok(self.rejoin(ticket, join, context));
        } else if instance.is_none() && join.takes_id_first {
            return Ok(Some(self.invite(&join, context)));
        } else {
            self.admit(new_id(&join, context), ticket, join, context);
        }
        Ok(None)
    }

    /// The roster that names a static member's successor was stored, or was not.
    pub fn successor_stored(
        &mut self,
        ticket: Ticket,
        joined: Joined,
        result: Result<(), ResponseError>,
        context: &mut Context,
    ) {
        // If a rebalance began meanwhile, its request counts for that.
        if let Some(member) = self.members.get_mut(&joined.member)
            && self.phase == Phase::Stable
            && member.joining.take_if(|waiting| *waiting == ticket).is_some()
        {
            member.heard = context.now.moment;
            context.reply(ticket, result.map(|()| Answer::Joined(joined)));
        }
    }

    /// What a member is told about the current generation.
    pub fn joined(&self, id: &MemberId) -> Joined {
        let protocol = self.protocol.clone().unwrap_or_default();
        let leader = self.leader.clone().unwrap_or_default();
        let subscriptions = self.members.iter().map(|(id, member)| {
            let identity = Identity { id: id.clone(), instance: member.instance.clone() };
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

    /// Of the protocols that every member knows, the one that most of them prefer.
    pub fn elect_protocol(&self) -> Option<Arc<str>> {
        let first = self.members.values().next()?;
        let common = first.profile.protocols.iter().map(|(name, _)| name).filter(|name| self.all_know(name));
        let mut votes: Vec<_> = common.map(|name| (name, 0)).collect();
        for member in self.members.values() {
            let mut preferences = member.profile.protocols.iter();
            if let Some(at) = preferences.find_map(|(name, _)| votes.iter().position(|(common, _)| *common == name)) {
                votes[at].1 += 1;
            }
        }
        // A tie keeps the protocol in use, or else goes by name: member ids are random, and must not decide it.
        let best = votes.into_iter().max_by_key(|&(name, votes)| (votes, self.protocol.as_ref() == Some(name), name));
        best.map(|(name, _)| name.clone())
    }

    fn check_profile(&self, join: &Join, context: &Context) -> Result<(), ResponseError> {
        let protocols = &join.profile.protocols;
        if !context.config.session_timeouts.contains(&join.profile.session_timeout) {
            return Err(ResponseError::InvalidSessionTimeout);
        }
        if protocols.len() > MAX_PROTOCOLS {
            return Err(ResponseError::InvalidRequest);
        }
        if protocols.iter().map(|(_, subscription)| subscription.len()).sum::<usize>() > MAX_WRITE_BYTES {
            return Err(ResponseError::MessageTooLarge);
        }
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

    /// The topics that a consumer subscribes to. The rest of a subscription differs after every restart.
    fn topics_of(&self, member: &Member) -> Option<BTreeSet<String>> {
        let subscription = member.subscription(self.protocol.as_ref()?).filter(|_| *self.protocol_type == *CONSUMER)?;
        subscribed_topics(subscription)?.map(|topic| topic.map(str::to_owned)).collect()
    }

    fn all_know(&self, protocol: &str) -> bool {
        self.members.values().all(|member| member.subscription(protocol).is_some())
    }

    fn has_room_for(&self, id: &str, context: &Context) -> bool {
        self.members.len() < context.config.max_members
            || self.members.get(id).is_some_and(|member| self.has_place(member))
            || self.places_taken() < context.config.max_members
    }

    fn places_taken(&self) -> usize {
        self.members.values().filter(|member| self.has_place(member)).count()
    }

    /// In a rebalance the places go to whoever joins first, so that a group shrinks to a lowered limit. Static members
    /// stay without joining, so they keep theirs.
    fn has_place(&self, member: &Member) -> bool {
        !matches!(self.phase, Phase::Joining { .. }) || member.joining.is_some() || member.instance.is_some()
    }

    /// How much more memory it takes once the caller has joined, in the place of the member `id` if there is one.
    fn memory_for(&self, join: &Join, id: &str) -> usize {
        if let Some(member) = self.members.get(id) {
            return profile_bytes(&join.profile).saturating_sub(profile_bytes(&member.profile));
        }
        let first = if self.members.is_empty() { FIRST_MEMBER + text(&join.protocol_type) } else { 0 };
        let name = join.member.instance.as_ref().unwrap_or(&join.profile.client_id);
        let member =
            member_bytes(clipped(name).len() + ID_SUFFIX_BYTES, join.member.instance.as_deref(), &join.profile);
        first + member + assignment_bytes(&Bytes::new())
    }

    /// Gives an id first, so that a client that times out and tries again does not leave members behind.
    fn invite(&mut self, join: &Join, context: &mut Context) -> Answer {
        let id = new_id(join, context);
        self.invited.insert(id.clone(), context.now.moment + join.profile.session_timeout);
        Answer::MemberIdRequired(id)
    }

    fn admit(&mut self, id: MemberId, ticket: Ticket, join: Join, context: &mut Context) {
        if self.members.is_empty() {
            self.protocol_type = join.protocol_type;
            self.leader = Some(id.clone());
        }
        let cause = Reason::MemberJoined { member: clipped(&id) };
        let member = Member::new(join.member.instance, join.profile, context.now.moment);
        self.insert(id, Member { joining: Some(ticket), ..member });
        self.rebalance(cause, context);
        self.wait_for_more(context);
        self.advance(context);
    }

    fn rejoin(&mut self, ticket: Ticket, join: Join, context: &mut Context) -> Option<Answer> {
        let id = join.member.id;
        let member = self.members.get_mut(&id)?;
        member.heard = context.now.moment;
        // Such a member only missed its answer. A leader of a stable group asks in order to assign anew.
        let unchanged = member.profile.protocols == join.profile.protocols;
        let follows = self.phase == Phase::Stable && self.leader.as_ref() != Some(&id);
        if unchanged && (follows || matches!(self.phase, Phase::Syncing { .. })) {
            return Some(Answer::Joined(self.joined(&id)));
        }
        member.dismiss(ResponseError::RebalanceInProgress, context);
        (member.profile, member.joining) = (join.profile, Some(ticket));
        self.rebalance(rejoined(&id, join.reason), context);
        self.advance(context);
        None
    }

    /// A new process takes over a static member's instance, and its assignment if it reads the same topics. The old id
    /// is fenced.
    fn succeed(&mut self, predecessor: &MemberId, ticket: Ticket, join: Join, context: &mut Context) {
        let id = new_id(&join, context);
        let old = self.remove(predecessor, ResponseError::FencedInstanceId, context).expect("an instance has a member");
        let topics_before = self.topics_of(&old);
        self.insert(id.clone(), Member { profile: join.profile, joining: Some(ticket), ..old });
        let led = self.leader.as_ref() == Some(predecessor);
        if led {
            self.leader = Some(id.clone());
        }

        let same_topics = self.topics_of(&self.members[&id]) == topics_before;
        if self.phase == Phase::Stable && self.elect_protocol() == self.protocol && same_topics {
            let mut joined = Joined { skip_assignment: led && join.can_skip_assignment, ..self.joined(&id) };
            if led && !join.can_skip_assignment {
                // If it knew that it leads, it would make assignments that nobody hands out.
                (joined.leader, joined.members) = (predecessor.clone(), Vec::new());
            }
            if let Err(error) = self.store(Some(Waiter::Successor(ticket, Box::new(joined.clone()))), context) {
                self.successor_stored(ticket, joined, Err(error), context);
            }
        } else {
            self.rebalance(rejoined(&id, join.reason), context);
            self.advance(context);
        }
    }
}

fn rejoined(id: &str, reason: Option<String>) -> Reason {
    let detail = reason.as_deref().filter(|reason| !reason.is_empty()).map(clipped);
    Reason::MemberRejoined { member: clipped(id), detail }
}

fn new_id(join: &Join, context: &mut Context) -> MemberId {
    let name = join.member.instance.as_ref().unwrap_or(&join.profile.client_id);
    let unique = uuid::Builder::from_random_bytes(context.rng.u128(..).to_be_bytes()).into_uuid();
    format!("{}-{unique}", clipped(name)).into()
}
