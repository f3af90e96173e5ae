//! Takes a group from one generation to the next, and handles the heartbeats, departures and timeouts that trigger
//! that.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use highwater_metadata::protocol::Report;
use highwater_metadata::{FeatureLevel, MonotonicTime, Reason};
use kafka_protocol::ResponseError;

use super::group::{Group, GroupState, Member, truncate_255};
use super::memory::{NO_ROOM_FOR_MEMBER, assignment_bytes};
use super::writes::Waiter;
use super::{
    GroupResponse, Handled, Leaver, MemberId, MemberIdentity, MemoryUsage, RequestId, ShardContext, Sync, Synced,
};

impl Group {
    /// Starts a rebalance, unless one is collecting members already. [`maybe_complete_join`](Self::maybe_complete_join)
    /// must follow.
    pub fn rebalance(&mut self, cause: Reason, context: &mut ShardContext) {
        if matches!(self.state, GroupState::PreparingRebalance { .. }) {
            return;
        }
        let now = context.now.moment;
        for member in self.members.values_mut() {
            member.pending_sync_since = None;
            if let Some(request_id) = member.syncing.take() {
                member.last_heartbeat = now;
                context.reply(request_id, Err(ResponseError::RebalanceInProgress));
            }
        }
        let initial_delay = self.state == GroupState::Empty;
        self.state = GroupState::PreparingRebalance {
            cause: Box::new(cause),
            began: now,
            deadline: now + self.rebalance_timeout(),
            initial_delay,
        };
    }

    /// Each newcomer to a group that was empty starts the initial delay again, up to the rebalance timeout.
    pub fn extend_initial_delay(&mut self, context: &ShardContext) {
        let timeout = self.rebalance_timeout();
        if let GroupState::PreparingRebalance { began, deadline, initial_delay: true, .. } = &mut self.state {
            *deadline = (context.now.moment + context.config.initial_rebalance_delay).min(*began + timeout);
        }
    }

    /// Begins the next generation, if everybody has joined or the time is up.
    pub fn maybe_complete_join(&mut self, context: &mut ShardContext) {
        let GroupState::PreparingRebalance { deadline, initial_delay, .. } = self.state else { return };
        let now = context.now.moment;
        let all_joined =
            self.pending_members.is_empty() && self.members.values().all(|member| member.joining.is_some());
        if now < deadline && !self.members.is_empty() && (initial_delay || !all_joined) {
            return;
        }
        // A static member keeps its place until its session ends.
        let millis = self.rebalance_timeout().as_millis() as u64;
        let late = self.members.extract_if(.., |_, member| member.joining.is_none() && member.instance.is_none());
        let late = late.last().map(|(id, _)| Reason::MemberDidNotRejoin { member: truncate_255(&id), millis });
        let present = |id: &&MemberId| self.members.get(*id).is_some_and(|member| member.joining.is_some());
        let leader = self.leader.iter().chain(self.members.keys()).find(present).cloned();
        if leader.is_some() || self.members.is_empty() {
            self.begin_generation(leader, context);
            late.filter(|_| knows_new_causes(context)).into_iter().for_each(|cause| self.report(cause, context));
        } else {
            // No member has rejoined, so there is no leader to assign. A timeout of zero must not make this spin.
            let retry = now + self.rebalance_timeout().max(Duration::from_secs(1));
            if let GroupState::PreparingRebalance { deadline, initial_delay, .. } = &mut self.state {
                *deadline = retry;
                *initial_delay = false;
            }
        }
    }

    pub fn sync(&mut self, request_id: RequestId, sync: Sync, context: &mut ShardContext) -> Handled {
        self.validate_member(&sync.member, sync.generation, context.now.moment)?;
        let other_type = sync.protocol_type.is_some_and(|named| named != self.protocol_type);
        if other_type || (sync.protocol.is_some() && sync.protocol != self.protocol) {
            return Err(ResponseError::InconsistentGroupProtocol);
        }
        if matches!(self.state, GroupState::PreparingRebalance { .. }) {
            return Err(ResponseError::RebalanceInProgress);
        }
        let member = self.identify(&sync.member)?;
        member.pending_sync_since = None;
        if let Some(earlier) = member.syncing.replace(request_id) {
            context.reply(earlier, Err(ResponseError::RebalanceInProgress));
        }
        if self.state == GroupState::Stable {
            self.hand_out_assignment(&sync.member.id, context);
        } else if self.state == (GroupState::CompletingRebalance { storing: false })
            && self.leader == Some(sync.member.id)
        {
            self.state = GroupState::CompletingRebalance { storing: true };
            if let Err(error) = self.assign(sync.assignments, context) {
                self.on_assignments_stored(self.generation, Err(error), context);
            }
        }
        Ok(None)
    }

    /// Answers the pending SyncGroup requests, once the record with the assignments has been committed or has failed.
    pub fn on_assignments_stored(
        &mut self,
        generation: i32,
        result: Result<(), ResponseError>,
        context: &mut ShardContext,
    ) {
        if generation != self.generation || !matches!(self.state, GroupState::CompletingRebalance { .. }) {
            return;
        }
        if let Err(error) = result {
            self.members.values_mut().for_each(|member| member.fail_pending_requests(error, context));
            self.rebalance(Reason::AssignmentsNotStored, context);
            return self.maybe_complete_join(context);
        }
        self.state = GroupState::Stable;
        for id in self.members.keys().cloned().collect::<Vec<_>>() {
            self.hand_out_assignment(&id, context);
        }
    }

    pub fn heartbeat(&mut self, who: &MemberIdentity, generation: i32, context: &ShardContext) -> Handled {
        self.validate_member(who, generation, context.now.moment)?;
        match self.state {
            GroupState::PreparingRebalance { .. } => Err(ResponseError::RebalanceInProgress),
            _ => Ok(Some(GroupResponse::Done)),
        }
    }

    pub fn leave(
        &mut self,
        request_id: RequestId,
        leavers: &[Leaver],
        context: &mut ShardContext,
    ) -> Option<GroupResponse> {
        let answer = GroupResponse::Each(leavers.iter().map(|who| self.remove_member(who, context)).collect());
        let writes_before = self.open_writes;
        self.maybe_complete_join(context);
        if self.open_writes == writes_before {
            return Some(answer);
        }
        // The last member to leave waits for the empty group's record. Otherwise the next coordinator could load that
        // member again.
        context.writes.await_latest(Waiter::Client(request_id, answer));
        None
    }

    /// Starts every session afresh, after a time in which no coordinator listened.
    pub fn resume(&mut self, context: &mut ShardContext) {
        if self.consumer.is_some() {
            return self.resume_consumer_group(context);
        }
        self.members.values_mut().for_each(|member| member.last_heartbeat = context.now.moment);
        if self.state == GroupState::Stable && self.leader.is_none() {
            self.rebalance(Reason::ProtocolChanged, context);
        }
        if self.members.len() > context.config.max_members {
            let value = context.config.max_members.to_string();
            self.rebalance(Reason::Setting { name: "group.max.size".into(), value }, context);
        }
    }

    pub fn deadline(&self) -> Option<MonotonicTime> {
        if self.is_stalled() {
            return self.change_retry_time();
        }
        if let Some(consumer) = &self.consumer {
            return consumer.deadline().into_iter().chain(self.pending_members.values().copied()).min();
        }
        let timeout = self.rebalance_timeout();
        let members = self.members.values().flat_map(|member| [member.session_end(), sync_deadline(member, timeout)]);
        let state =
            if let GroupState::PreparingRebalance { deadline, .. } = self.state { Some(deadline) } else { None };
        members.flatten().chain(state).chain(self.pending_members.values().copied()).min()
    }

    /// Removes the members and pending members whose time is up.
    pub fn poll(&mut self, context: &mut ShardContext) {
        let now = context.now.moment;
        if self.is_stalled() {
            return self.retry_changes(context);
        }
        self.pending_members.retain(|_, lapses| *lapses > now);
        if self.consumer.is_some() {
            return self.poll_consumer_group(context);
        }
        let timeout = self.rebalance_timeout();
        let due = |at: Option<MonotonicTime>| at.is_some_and(|at| at <= now);
        let overdue = self.members.iter().filter_map(|(id, member)| {
            let cause = if due(member.session_end()) {
                Reason::MemberSilent {
                    member: truncate_255(id),
                    millis: (now - member.last_heartbeat).as_millis() as u64,
                }
            } else if due(sync_deadline(member, timeout)) {
                Reason::MemberDidNotSync { member: truncate_255(id), millis: timeout.as_millis() as u64 }
            } else {
                return None;
            };
            Some((id.clone(), cause))
        });
        for (id, cause) in overdue.collect::<Vec<_>>() {
            self.remove(&id, ResponseError::UnknownMemberId, context);
            self.rebalance(cause, context);
        }
        self.maybe_complete_join(context);
    }

    fn begin_generation(&mut self, leader: Option<MemberId>, context: &mut ShardContext) {
        let next =
            if leader.is_some() { GroupState::CompletingRebalance { storing: false } } else { GroupState::Empty };
        // Generations stay positive, since a negative one means a consumer without membership.
        self.generation = self.generation.checked_add(1).unwrap_or(1);
        self.leader = leader;
        self.protocol = self.elect_protocol();
        self.since = context.now.wall;
        if let GroupState::PreparingRebalance { cause, .. } = std::mem::replace(&mut self.state, next) {
            self.report(*cause, context);
        }
        if self.members.is_empty() {
            return self.store(None, context).expect("the metadata of an empty group is small");
        }
        let mut answered = Vec::new();
        for (id, member) in &mut self.members {
            member.pending_sync_since = Some(context.now.moment);
            member.earlier_generation = None;
            member.is_generation_unknown = false;
            if let Some(request_id) = member.joining.take() {
                member.last_heartbeat = context.now.moment;
                answered.push((request_id, id.clone()));
            }
        }
        for (request_id, id) in answered {
            context.reply(request_id, Ok(GroupResponse::Joined(self.joined(&id))));
        }
    }

    fn report(&self, reason: Reason, context: &mut ShardContext) {
        let group = truncate_255(&self.id);
        let members = self.members.len() as u32;
        context.reports.push(Report::Rebalanced { group, generation: self.generation, members, reason });
    }

    /// Takes the leader's assignments, and writes them.
    fn assign(
        &mut self,
        mut assignments: BTreeMap<MemberId, Bytes>,
        context: &mut ShardContext,
    ) -> Result<(), ResponseError> {
        let new: Vec<_> = self.members.keys().map(|id| assignments.remove(id).unwrap_or_default()).collect();
        let before = self.members.values().map(|member| assignment_bytes(&member.assignment)).sum();
        let more = new.iter().map(assignment_bytes).sum::<usize>().saturating_sub(before);
        if !self.may_grow(MemoryUsage { members: more, ..MemoryUsage::default() }, context) {
            return Err(NO_ROOM_FOR_MEMBER);
        }
        self.members.values_mut().zip(new).for_each(|(member, assignment)| member.assignment = assignment);
        self.store(Some(Waiter::Assignments { generation: self.generation }), context)
    }

    fn hand_out_assignment(&mut self, id: &str, context: &mut ShardContext) {
        if let Some(member) = self.members.get_mut(id)
            && let Some(request_id) = member.syncing.take()
        {
            member.last_heartbeat = context.now.moment;
            let synced = Synced {
                protocol_type: self.protocol_type.clone(),
                protocol: self.protocol.clone().unwrap_or_default(),
                assignment: member.assignment.clone(),
            };
            context.reply(request_id, Ok(GroupResponse::Synced(synced)));
        }
    }

    fn remove_member(&mut self, leaver: &Leaver, context: &mut ShardContext) -> Result<(), ResponseError> {
        let who = &leaver.member;
        let id = match &who.instance {
            // An operator removes a static member by its instance alone.
            Some(instance) if who.id.is_empty() => {
                self.instances.get(instance).ok_or(ResponseError::UnknownMemberId)?
            }
            _ if self.pending_members.remove(&who.id).is_some() => return Ok(()),
            _ => self.identify(who).map(|_| &who.id)?,
        }
        .clone();
        let member = self.remove(&id, ResponseError::UnknownMemberId, context).expect("it was identified");
        self.rebalance(leaver.cause(&id, member.config.rebalance_timeout, context), context);
        Ok(())
    }

    pub fn rebalance_timeout(&self) -> Duration {
        self.members.values().map(|member| member.config.rebalance_timeout).max().unwrap_or_default()
    }
}

impl Leaver {
    /// Clients send their longest time between two polls as their rebalance timeout.
    pub(super) fn cause(&self, id: &str, rebalance_timeout: Duration, context: &ShardContext) -> Reason {
        let member = truncate_255(id);
        if self.poll_timed_out && knows_new_causes(context) {
            Reason::MemberDidNotPoll { member, millis: rebalance_timeout.as_millis() as u64 }
        } else {
            Reason::MemberLeft { member }
        }
    }
}

/// Returns whether every node can read the causes that came with consumer groups.
fn knows_new_causes(context: &ShardContext) -> bool {
    context.image.feature_level >= FeatureLevel::CONSUMER_GROUPS
}

fn sync_deadline(member: &Member, rebalance_timeout: Duration) -> Option<MonotonicTime> {
    member.pending_sync_since.map(|since| since + rebalance_timeout)
}
