//! A group's way from one generation to the next, and the heartbeats, departures and timeouts that set it off.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use highwater_metadata::protocol::Report;
use highwater_metadata::{Moment, Reason};
use kafka_protocol::ResponseError;

use super::group::{Group, Member, Phase, clipped};
use super::memory::{NO_ROOM_FOR_MEMBER, assignment_bytes};
use super::writes::Waiter;
use super::{Answer, Context, Handled, Identity, MemberId, Sync, Synced, Ticket, Usage};

impl Group {
    /// Starts a rebalance, unless one is collecting members already. [`advance`](Self::advance) must follow.
    pub fn rebalance(&mut self, cause: Reason, context: &mut Context) {
        if matches!(self.phase, Phase::Joining { .. }) {
            return;
        }
        let now = context.now.moment;
        for member in self.members.values_mut() {
            member.owes_sync = None;
            if let Some(ticket) = member.syncing.take() {
                member.heard = now;
                context.reply(ticket, Err(ResponseError::RebalanceInProgress));
            }
        }
        let gathering = self.phase == Phase::Empty;
        self.phase =
            Phase::Joining { cause: Box::new(cause), began: now, deadline: now + self.rebalance_timeout(), gathering };
    }

    /// Each newcomer to a group that was empty starts the initial delay again, up to the rebalance timeout.
    pub fn wait_for_more(&mut self, context: &Context) {
        let timeout = self.rebalance_timeout();
        if let Phase::Joining { began, deadline, gathering: true, .. } = &mut self.phase {
            *deadline = (context.now.moment + context.config.initial_rebalance_delay).min(*began + timeout);
        }
    }

    /// Begins the next generation, if everybody has joined or the time is up.
    pub fn advance(&mut self, context: &mut Context) {
        let Phase::Joining { deadline, gathering, .. } = self.phase else { return };
        let now = context.now.moment;
        let all_joined = self.invited.is_empty() && self.members.values().all(|member| member.joining.is_some());
        if now < deadline && !self.members.is_empty() && (gathering || !all_joined) {
            return;
        }
        // A static member keeps its place until its session ends.
        self.members.retain(|_, member| member.joining.is_some() || member.instance.is_some());
        let present = |id: &&MemberId| self.members.get(*id).is_some_and(|member| member.joining.is_some());
        let leader = self.leader.iter().chain(self.members.keys()).find(present).cloned();
        if leader.is_some() || self.members.is_empty() {
            self.begin_generation(leader, context);
        } else {
            // Nobody is there to assign. A timeout of zero must not make this spin.
            let retry = now + self.rebalance_timeout().max(Duration::from_secs(1));
            if let Phase::Joining { deadline, gathering, .. } = &mut self.phase {
                (*deadline, *gathering) = (retry, false);
            }
        }
    }

    pub fn sync(&mut self, ticket: Ticket, sync: Sync, context: &mut Context) -> Handled {
        self.hear(&sync.member, sync.generation, context.now.moment)?;
        let other_type = sync.protocol_type.is_some_and(|named| named != self.protocol_type);
        if other_type || (sync.protocol.is_some() && sync.protocol != self.protocol) {
            return Err(ResponseError::InconsistentGroupProtocol);
        }
        if matches!(self.phase, Phase::Joining { .. }) {
            return Err(ResponseError::RebalanceInProgress);
        }
        let member = self.identify(&sync.member)?;
        member.owes_sync = None;
        if let Some(earlier) = member.syncing.replace(ticket) {
            context.reply(earlier, Err(ResponseError::RebalanceInProgress));
        }
        if self.phase == Phase::Stable {
            self.hand_out_assignment(&sync.member.id, context);
        } else if self.phase == (Phase::Syncing { storing: false }) && self.leader == Some(sync.member.id) {
            self.phase = Phase::Syncing { storing: true };
            if let Err(error) = self.assign(sync.assignments, context) {
                self.assignments_stored(self.generation, Err(error), context);
            }
        }
        Ok(None)
    }

    /// The roster with the leader's assignments was stored, or was not.
    pub fn assignments_stored(&mut self, generation: i32, result: Result<(), ResponseError>, context: &mut Context) {
        if generation != self.generation || !matches!(self.phase, Phase::Syncing { .. }) {
            return;
        }
        if let Err(error) = result {
            self.members.values_mut().for_each(|member| member.dismiss(error, context));
            self.rebalance(Reason::AssignmentsNotStored, context);
            return self.advance(context);
        }
        self.phase = Phase::Stable;
        for id in self.members.keys().cloned().collect::<Vec<_>>() {
            self.hand_out_assignment(&id, context);
        }
    }

    pub fn heartbeat(&mut self, who: &Identity, generation: i32, context: &Context) -> Handled {
        self.hear(who, generation, context.now.moment)?;
        match self.phase {
            Phase::Joining { .. } => Err(ResponseError::RebalanceInProgress),
            _ => Ok(Some(Answer::Done)),
        }
    }

    pub fn leave(&mut self, ticket: Ticket, leavers: &[Identity], context: &mut Context) -> Option<Answer> {
        let answer = Answer::Each(leavers.iter().map(|who| self.release(who, context)).collect());
        let writes_before = self.open_writes;
        self.advance(context);
        if self.open_writes == writes_before {
            return Some(answer);
        }
        // The last one out waits for the record that says so, or the next coordinator could bring it back.
        context.writes.await_latest(Waiter::Client(ticket, answer));
        None
    }

    /// Starts every session afresh, after a time in which no coordinator listened.
    pub fn resume(&mut self, context: &mut Context) {
        self.members.values_mut().for_each(|member| member.heard = context.now.moment);
        if self.members.len() > context.config.max_members {
            let value = context.config.max_members.to_string();
            self.rebalance(Reason::Setting { name: "group.max.size".into(), value }, context);
        }
    }

    pub fn deadline(&self) -> Option<Moment> {
        let timeout = self.rebalance_timeout();
        let members = self.members.values().flat_map(|member| [member.session_end(), sync_deadline(member, timeout)]);
        let phase = if let Phase::Joining { deadline, .. } = self.phase { Some(deadline) } else { None };
        members.flatten().chain(phase).chain(self.invited.values().copied()).min()
    }

    /// Drops the members and invitations whose time is up.
    pub fn poll(&mut self, context: &mut Context) {
        let (now, timeout) = (context.now.moment, self.rebalance_timeout());
        self.invited.retain(|_, lapses| *lapses > now);
        let due = |at: Option<Moment>| at.is_some_and(|at| at <= now);
        let overdue = self.members.iter().filter_map(|(id, member)| {
            let cause = if due(member.session_end()) {
                Reason::MemberSilent { member: clipped(id), millis: (now - member.heard).as_millis() as u64 }
            } else if due(sync_deadline(member, timeout)) {
                Reason::MemberDidNotSync { member: clipped(id), millis: timeout.as_millis() as u64 }
            } else {
                return None;
            };
            Some((id.clone(), cause))
        });
        for (id, cause) in overdue.collect::<Vec<_>>() {
            self.remove(&id, ResponseError::UnknownMemberId, context);
            self.rebalance(cause, context);
        }
        self.advance(context);
    }

    fn begin_generation(&mut self, leader: Option<MemberId>, context: &mut Context) {
        let next = if leader.is_some() { Phase::Syncing { storing: false } } else { Phase::Empty };
        // Generations stay positive, since a negative one means a consumer without membership.
        self.generation = self.generation.checked_add(1).unwrap_or(1);
        (self.leader, self.protocol, self.since) = (leader, self.elect_protocol(), context.now.wall);
        if let Phase::Joining { cause, .. } = std::mem::replace(&mut self.phase, next) {
            let (group, members) = (clipped(&self.id), self.members.len() as u32);
            context.reports.push(Report::Rebalanced { group, generation: self.generation, members, reason: *cause });
        }
        if self.members.is_empty() {
            return self.store(None, context).expect("an empty roster is small");
        }
        let mut answered = Vec::new();
        for (id, member) in &mut self.members {
            member.owes_sync = Some(context.now.moment);
            if let Some(ticket) = member.joining.take() {
                member.heard = context.now.moment;
                answered.push((ticket, id.clone()));
            }
        }
        for (ticket, id) in answered {
            context.reply(ticket, Ok(Answer::Joined(self.joined(&id))));
        }
    }

    /// Takes the leader's assignments, and writes them.
    fn assign(
        &mut self,
        mut assignments: BTreeMap<MemberId, Bytes>,
        context: &mut Context,
    ) -> Result<(), ResponseError> {
        let new: Vec<_> = self.members.keys().map(|id| assignments.remove(id).unwrap_or_default()).collect();
        let before = self.members.values().map(|member| assignment_bytes(&member.assignment)).sum();
        let more = new.iter().map(assignment_bytes).sum::<usize>().saturating_sub(before);
        if !self.may_grow(Usage { members: more, ..Usage::default() }, context) {
            return Err(NO_ROOM_FOR_MEMBER);
        }
        self.members.values_mut().zip(new).for_each(|(member, assignment)| member.assignment = assignment);
        self.store(Some(Waiter::Assignments { generation: self.generation }), context)
    }

    fn hand_out_assignment(&mut self, id: &str, context: &mut Context) {
        if let Some(member) = self.members.get_mut(id)
            && let Some(ticket) = member.syncing.take()
        {
            member.heard = context.now.moment;
            let synced = Synced {
                protocol_type: self.protocol_type.clone(),
                protocol: self.protocol.clone().unwrap_or_default(),
                assignment: member.assignment.clone(),
            };
            context.reply(ticket, Ok(Answer::Synced(synced)));
        }
    }

    fn release(&mut self, who: &Identity, context: &mut Context) -> Result<(), ResponseError> {
        let id = match &who.instance {
            // An operator removes a static member by its instance alone.
            Some(instance) if who.id.is_empty() => {
                self.instances.get(instance).ok_or(ResponseError::UnknownMemberId)?
            }
            _ if self.invited.remove(&who.id).is_some() => return Ok(()),
            _ => self.identify(who).map(|_| &who.id)?,
        }
        .clone();
        self.remove(&id, ResponseError::UnknownMemberId, context);
        self.rebalance(Reason::MemberLeft { member: clipped(&id) }, context);
        Ok(())
    }

    fn rebalance_timeout(&self) -> Duration {
        self.members.values().map(|member| member.profile.rebalance_timeout).max().unwrap_or_default()
    }
}

fn sync_deadline(member: &Member, rebalance_timeout: Duration) -> Option<Moment> {
    member.owes_sync.map(|since| since + rebalance_timeout)
}
