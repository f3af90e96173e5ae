//! One group's state, and the questions that can be asked of it.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use highwater_metadata::{Moment, Reason, Timestamp};
use kafka_protocol::ResponseError;

use super::record::Record;
use super::small_map::SmallMap;
use super::writes::{MAX_WRITE_BYTES, Waiter, Write};
use super::{
    Answer, Committed, Context, Description, GroupId, Handled, Identity, Listing, MemberId, Profile, Request, Roster,
    RosterEntry, Ticket, TopicName, Usage,
};

#[derive(Debug)]
pub struct Group {
    pub id: GroupId,
    pub phase: Phase,
    pub generation: i32,
    /// When the generation began.
    pub since: Timestamp,
    pub protocol_type: Arc<str>,
    pub protocol: Option<Arc<str>>,
    pub leader: Option<MemberId>,
    pub members: BTreeMap<MemberId, Member>,
    /// Which member holds each `group.instance.id`.
    pub instances: BTreeMap<Arc<str>, MemberId>,
    /// Ids that were handed out and have not joined yet, each with the time at which it lapses.
    pub invited: BTreeMap<MemberId, Moment>,
    /// Committed offsets only.
    pub offsets: SmallMap<(TopicName, i32), Box<Committed>>,
    /// How many of its writes are neither committed nor refused.
    pub open_writes: usize,
    /// The coordinator's entry for this group.
    pub alarm: Option<Moment>,
    /// The memory of `offsets`, and of those that its open writes will add.
    pub offset_bytes: usize,
    /// Its part of the coordinator's count of memory.
    pub charged: Usage,
}

#[derive(Debug, PartialEq)]
pub enum Phase {
    Empty,
    /// Waiting for the members to join again.
    Joining {
        cause: Box<Reason>,
        began: Moment,
        deadline: Moment,
        /// The group was empty, so nobody knows how many are coming, and it waits until the deadline.
        gathering: bool,
    },
    /// Waiting for the leader's assignments, and then for them to be stored.
    Syncing {
        storing: bool,
    },
    Stable,
    /// Its tombstone is on its way.
    Deleting,
}

#[derive(Debug)]
pub struct Member {
    pub instance: Option<Arc<str>>,
    pub profile: Profile,
    pub assignment: Bytes,
    pub heard: Moment,
    /// Its JoinGroup request that waits for an answer.
    pub joining: Option<Ticket>,
    /// Its SyncGroup request that waits for an answer.
    pub syncing: Option<Ticket>,
    /// Since when it could have asked for its assignment and has not.
    pub owes_sync: Option<Moment>,
}

impl Member {
    pub fn new(instance: Option<Arc<str>>, profile: Profile, heard: Moment) -> Self {
        Self { instance, profile, assignment: Bytes::new(), heard, joining: None, syncing: None, owes_sync: None }
    }

    pub fn subscription(&self, protocol: &str) -> Option<&Bytes> {
        self.profile.protocols.iter().find(|(name, _)| **name == *protocol).map(|(_, subscription)| subscription)
    }

    /// A member that waits for the coordinator sends no heartbeats, so its session stands still.
    pub fn session_end(&self) -> Option<Moment> {
        (self.joining.is_none() && self.syncing.is_none()).then(|| self.heard + self.profile.session_timeout)
    }

    /// Fails the requests that it has waiting.
    pub fn dismiss(&mut self, error: ResponseError, context: &mut Context) {
        for ticket in self.joining.take().into_iter().chain(self.syncing.take()) {
            context.reply(ticket, Err(error));
            self.heard = context.now.moment;
        }
    }
}

impl Group {
    pub fn new(id: GroupId) -> Self {
        Self {
            id,
            phase: Phase::Empty,
            generation: 0,
            since: Timestamp::default(),
            protocol_type: Arc::default(),
            protocol: None,
            leader: None,
            members: BTreeMap::new(),
            instances: BTreeMap::new(),
            invited: BTreeMap::new(),
            offsets: SmallMap::new(),
            open_writes: 0,
            alarm: None,
            offset_bytes: 0,
            charged: Usage::default(),
        }
    }

    pub fn handle(&mut self, ticket: Ticket, request: Request, context: &mut Context) -> Handled {
        match request {
            Request::Describe => Ok(Some(Answer::Described(self.describe()))),
            Request::Fetch { topics, stable } => Ok(Some(self.fetch(topics, stable, context))),
            _ if self.phase == Phase::Deleting => Err(ResponseError::CoordinatorNotAvailable),
            Request::Commit(commit) => self.commit(ticket, commit, context),
            Request::Delete => self.delete(ticket, context),
            // Old simple consumers keep offsets under the empty id. It is good for nothing else.
            _ if self.id.is_empty() => Err(ResponseError::InvalidGroupId),
            Request::Join(join) => self.join(ticket, join, context),
            Request::Sync(sync) => self.sync(ticket, sync, context),
            Request::Heartbeat { member, generation } => self.heartbeat(&member, generation, context),
            Request::Leave(members) => Ok(self.leave(ticket, &members, context)),
            Request::DeleteOffsets(topics) => self.delete_offsets(ticket, &topics, context),
        }
    }

    /// Whether it is no different from a group that never existed.
    pub fn is_vacant(&self) -> bool {
        let unused = self.phase == Phase::Empty && self.generation == 0 && self.invited.is_empty();
        unused && self.offsets.is_empty() && self.open_writes == 0
    }

    /// The member, if that is who the caller is.
    pub fn identify(&mut self, who: &Identity) -> Result<&mut Member, ResponseError> {
        if let Some(instance) = &who.instance
            && *self.instances.get(instance).ok_or(ResponseError::UnknownMemberId)? != who.id
        {
            return Err(ResponseError::FencedInstanceId);
        }
        self.members.get_mut(&who.id).ok_or(ResponseError::UnknownMemberId)
    }

    /// Checks that a request comes from a member of this generation, and takes it as a sign of life.
    pub fn hear(&mut self, who: &Identity, generation: i32, now: Moment) -> Result<(), ResponseError> {
        let current = self.generation;
        let member = self.identify(who)?;
        if generation != current {
            return Err(ResponseError::IllegalGeneration);
        }
        member.heard = now;
        Ok(())
    }

    pub fn insert(&mut self, id: MemberId, member: Member) {
        self.instances.extend(member.instance.clone().map(|instance| (instance, id.clone())));
        self.members.insert(id, member);
    }

    pub fn remove(&mut self, id: &str, error: ResponseError, context: &mut Context) -> Option<Member> {
        let mut member = self.members.remove(id)?;
        member.dismiss(error, context);
        if let Some(instance) = &member.instance {
            self.instances.remove(instance);
        }
        Some(member)
    }

    pub fn write(&mut self, records: Vec<Record>, waiter: Option<Waiter>, context: &mut Context) {
        self.open_writes += 1;
        let size = records.iter().map(|record| record.size(&self.id)).sum();
        let deadline = context.now.moment + context.config.write_timeout;
        context.writes.push(Write { group: self.id.clone(), records, size, reserved: 0, waiter, deadline });
    }

    /// Writes the roster, unless it is too large.
    pub fn store(&mut self, waiter: Option<Waiter>, context: &mut Context) -> Result<(), ResponseError> {
        let record = Record::Roster(Some(self.roster(self.protocol.clone())));
        if record.size(&self.id) > MAX_WRITE_BYTES {
            return Err(ResponseError::MessageTooLarge);
        }
        self.write(vec![record], waiter, context);
        Ok(())
    }

    /// One of its writes was committed, or else refused.
    pub fn settle(&mut self, records: Vec<Record>, committed: bool) {
        self.open_writes -= 1;
        for record in records {
            match record {
                Record::Offset { topic, partition, committed: offset } if committed => {
                    self.set_offset(topic, partition, offset);
                }
                Record::Roster(None) if committed => self.restore(Roster::default()),
                Record::Roster(None) => self.phase = Phase::Empty,
                Record::Offset { .. } | Record::Roster(Some(_)) => {}
            }
        }
    }

    /// Replaces everything but the offsets.
    pub fn restore(&mut self, roster: Roster) {
        self.members.clear();
        self.instances.clear();
        self.invited.clear();
        for entry in roster.members {
            let profile = Profile {
                client_id: entry.client_id,
                client_host: entry.client_host,
                session_timeout: entry.session_timeout,
                rebalance_timeout: entry.rebalance_timeout,
                protocols: vec![(roster.protocol.clone().unwrap_or_default(), entry.subscription)],
            };
            let member = Member::new(entry.identity.instance, profile, Moment::default());
            self.insert(entry.identity.id, Member { assignment: entry.assignment, ..member });
        }
        self.phase = if self.members.is_empty() { Phase::Empty } else { Phase::Stable };
        (self.generation, self.since) = (roster.generation, roster.since);
        (self.protocol_type, self.protocol, self.leader) = (roster.protocol_type, roster.protocol, roster.leader);
    }

    pub fn listing(&self) -> Listing {
        Listing { group: self.id.clone(), protocol_type: self.protocol_type.clone(), state: self.state() }
    }

    fn describe(&self) -> Description {
        let settled = self.protocol.clone().filter(|_| self.phase == Phase::Stable);
        Description { state: self.state(), roster: self.roster(settled) }
    }

    /// Without a protocol, it has no subscriptions or assignments.
    fn roster(&self, protocol: Option<Arc<str>>) -> Roster {
        let members = self.members.iter().map(|(id, member)| RosterEntry {
            identity: Identity { id: id.clone(), instance: member.instance.clone() },
            client_id: member.profile.client_id.clone(),
            client_host: member.profile.client_host.clone(),
            session_timeout: member.profile.session_timeout,
            rebalance_timeout: member.profile.rebalance_timeout,
            subscription: protocol.as_ref().and_then(|name| member.subscription(name)).cloned().unwrap_or_default(),
            assignment: if protocol.is_some() { member.assignment.clone() } else { Bytes::new() },
        });
        Roster {
            members: members.collect(),
            protocol_type: self.protocol_type.clone(),
            generation: self.generation,
            protocol,
            leader: self.leader.clone(),
            since: self.since,
        }
    }

    fn state(&self) -> &'static str {
        match self.phase {
            Phase::Empty if self.is_vacant() => "Dead",
            // A deletion shows only once it is committed.
            Phase::Empty | Phase::Deleting => "Empty",
            Phase::Joining { .. } => "PreparingRebalance",
            Phase::Syncing { .. } => "CompletingRebalance",
            Phase::Stable => "Stable",
        }
    }
}

/// A copy of at most 255 bytes of a client's text, for ids and reports.
pub fn clipped(text: &str) -> String {
    text[..text.floor_char_boundary(255)].to_owned()
}
