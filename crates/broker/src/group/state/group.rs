//! The state of one group and its members.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use highwater_metadata::{MonotonicTime, ProducerId, Reason, Timestamp};
use kafka_protocol::ResponseError;

use super::changes::UncommittedChanges;
use super::consumer::ConsumerGroup;
use super::record::{CONSUMER, Record};
use super::small_map::SmallMap;
use super::transactions::PendingOffsets;
use super::writes::{MAX_WRITE_BYTES, Waiter, Write};
use super::{
    CommittedOffset, DEAD, Description, GroupId, GroupMetadataValue, GroupRequest, GroupResponse, Handled, Listing,
    MemberConfig, MemberId, MemberIdentity, MemberMetadata, MemoryUsage, RequestId, ShardContext, TopicName,
};

/// A group's offsets, and its members under one of the two protocols.
#[derive(Debug)]
pub struct Group {
    pub id: GroupId,
    /// While this is set, the fields of a classic group are as in a new one, except for `pending_members`.
    pub consumer: Option<Box<ConsumerGroup>>,
    pub changes: Option<Box<UncommittedChanges>>,
    pub state: GroupState,
    pub generation: i32,
    /// When the generation began.
    pub since: Timestamp,
    pub protocol_type: Arc<str>,
    pub protocol: Option<Arc<str>>,
    pub leader: Option<MemberId>,
    pub members: BTreeMap<MemberId, Member>,
    /// Which member holds each `group.instance.id`.
    pub instances: BTreeMap<Arc<str>, MemberId>,
    /// The member ids that were handed out with MEMBER_ID_REQUIRED and have not joined yet, each with its expiry time.
    pub pending_members: BTreeMap<MemberId, MonotonicTime>,
    /// Only offsets whose records are committed are here.
    pub offsets: SmallMap<(TopicName, i32), Box<CommittedOffset>>,
    pub pending_offsets: PendingOffsets,
    /// The number of the group's writes that are neither committed nor failed.
    pub open_writes: usize,
    /// The deadline under which the group is listed in the manager's timers.
    pub timer: Option<MonotonicTime>,
    /// The memory of the offsets, pending ones included, and of the offsets that open writes will add.
    pub offset_bytes: usize,
    /// The group's part of the shard's memory usage.
    pub charged: MemoryUsage,
}

#[derive(Debug, PartialEq)]
pub enum GroupState {
    Empty,
    /// The group waits for its members to rejoin.
    PreparingRebalance {
        cause: Box<Reason>,
        began: MonotonicTime,
        deadline: MonotonicTime,
        /// The group was empty, so the number of members is unknown, and it waits until the deadline.
        initial_delay: bool,
    },
    /// The group waits for the leader's assignments, and then for their record to be committed.
    CompletingRebalance {
        storing: bool,
    },
    Stable,
    /// The group's tombstone is being written.
    Deleting,
}

#[derive(Debug)]
pub struct Member {
    pub instance: Option<Arc<str>>,
    pub config: MemberConfig,
    pub assignment: Bytes,
    pub last_heartbeat: MonotonicTime,
    /// The member's JoinGroup request that waits for a response.
    pub joining: Option<RequestId>,
    /// The member's SyncGroup request that waits for a response.
    pub syncing: Option<RequestId>,
    /// The time since which the member's SyncGroup has been due.
    pub pending_sync_since: Option<MonotonicTime>,
    /// The member's epoch in the consumer group that this one was. It passes until the next generation begins.
    pub earlier_generation: Option<i32>,
    /// That epoch is not stored. So if the group was loaded before the next generation, any earlier one passes.
    pub is_generation_unknown: bool,
}

impl Member {
    pub fn new(instance: Option<Arc<str>>, config: MemberConfig, last_heartbeat: MonotonicTime) -> Self {
        Self {
            instance,
            config,
            assignment: Bytes::new(),
            last_heartbeat,
            joining: None,
            syncing: None,
            pending_sync_since: None,
            earlier_generation: None,
            is_generation_unknown: false,
        }
    }

    pub fn subscription(&self, protocol: &str) -> Option<&Bytes> {
        self.config.protocols.iter().find(|(name, _)| **name == *protocol).map(|(_, subscription)| subscription)
    }

    /// Returns when the session expires. A member with a pending request sends no heartbeats, so its session does not
    /// expire.
    pub fn session_end(&self) -> Option<MonotonicTime> {
        (self.joining.is_none() && self.syncing.is_none()).then(|| self.last_heartbeat + self.config.session_timeout)
    }

    /// Fails the member's pending JoinGroup and SyncGroup requests.
    pub fn fail_pending_requests(&mut self, error: ResponseError, context: &mut ShardContext) {
        for request_id in self.joining.take().into_iter().chain(self.syncing.take()) {
            context.reply(request_id, Err(error));
            self.last_heartbeat = context.now.moment;
        }
    }
}

impl Group {
    pub fn new(id: GroupId) -> Self {
        Self {
            id,
            consumer: None,
            changes: None,
            state: GroupState::Empty,
            generation: 0,
            since: Timestamp::default(),
            protocol_type: Arc::default(),
            protocol: None,
            leader: None,
            members: BTreeMap::new(),
            instances: BTreeMap::new(),
            pending_members: BTreeMap::new(),
            offsets: SmallMap::new(),
            pending_offsets: PendingOffsets::new(),
            open_writes: 0,
            timer: None,
            offset_bytes: 0,
            charged: MemoryUsage::default(),
        }
    }

    pub fn handle(&mut self, request_id: RequestId, request: GroupRequest, context: &mut ShardContext) -> Handled {
        match request {
            GroupRequest::Describe => Ok(Some(self.describe(context))),
            GroupRequest::Explain if self.is_dead() => Err(ResponseError::GroupIdNotFound),
            GroupRequest::Explain => Ok(Some(GroupResponse::Explained(Box::new(self.report_standing(context))))),
            GroupRequest::Fetch { topics, stable, member } => {
                if let (Some(consumer), Some((id, epoch))) = (&self.consumer, member) {
                    consumer.check_fetcher(&id, epoch)?;
                }
                Ok(Some(self.fetch(topics, stable, context)))
            }
            _ if self.state == GroupState::Deleting => Err(ResponseError::CoordinatorNotAvailable),
            GroupRequest::Commit(commit) => self.commit(request_id, commit, context),
            GroupRequest::Delete if !self.is_stalled() => self.delete(request_id, context),
            // Old simple consumers keep offsets under the empty group id. No other request may use it.
            _ if self.id.is_empty() => Err(ResponseError::InvalidGroupId),
            GroupRequest::DeleteOffsets(topics) => self.delete_offsets(request_id, &topics, context),
            GroupRequest::Heartbeat { member, generation } if self.consumer.is_some() => {
                self.heartbeat_consumer_group(&member, generation, context)
            }
            GroupRequest::Heartbeat { member, generation } => self.heartbeat(&member, generation, context),
            // The sessions do not run meanwhile.
            _ if self.is_stalled() => Err(ResponseError::CoordinatorNotAvailable),
            GroupRequest::Join(join) if self.consumer.is_none() => self.join(request_id, join, context),
            GroupRequest::Sync(sync) if self.consumer.is_none() => self.sync(request_id, sync, context),
            GroupRequest::Leave(leavers) if self.consumer.is_none() => Ok(self.leave(request_id, &leavers, context)),
            request => match self.handle_in_consumer_group(request_id, request, context).transpose() {
                Some(answer) => self.answer_when_committed(request_id, answer, context),
                None => Ok(None),
            },
        }
    }

    pub fn has_members(&self) -> bool {
        self.consumer.as_ref().map_or(!self.members.is_empty(), |consumer| !consumer.is_empty())
    }

    /// Returns whether the group is no different from one that never existed.
    pub fn is_dead(&self) -> bool {
        let unused = self.state == GroupState::Empty && self.generation == 0 && self.pending_members.is_empty();
        let is_written = self.open_writes == 0 && self.changes.is_none();
        unused && self.consumer.is_none() && self.offsets.is_empty() && self.pending_offsets.is_empty() && is_written
    }

    /// Returns the member, unless it is unknown or its instance id has been fenced.
    pub fn identify(&mut self, who: &MemberIdentity) -> Result<&mut Member, ResponseError> {
        if let Some(instance) = &who.instance
            && *self.instances.get(instance).ok_or(ResponseError::UnknownMemberId)? != who.id
        {
            return Err(ResponseError::FencedInstanceId);
        }
        self.members.get_mut(&who.id).ok_or(ResponseError::UnknownMemberId)
    }

    /// Checks that a request comes from a member of this generation, and counts it as a heartbeat.
    pub fn validate_member(
        &mut self,
        who: &MemberIdentity,
        generation: i32,
        now: MonotonicTime,
    ) -> Result<(), ResponseError> {
        let current = self.generation;
        let member = self.identify(who)?;
        let may_be_its_epoch = member.is_generation_unknown && (1..current).contains(&generation);
        if generation != current && Some(generation) != member.earlier_generation && !may_be_its_epoch {
            return Err(ResponseError::IllegalGeneration);
        }
        member.last_heartbeat = now;
        Ok(())
    }

    pub fn insert(&mut self, id: MemberId, member: Member) {
        self.instances.extend(member.instance.clone().map(|instance| (instance, id.clone())));
        self.members.insert(id, member);
    }

    pub fn remove(&mut self, id: &str, error: ResponseError, context: &mut ShardContext) -> Option<Member> {
        let mut member = self.members.remove(id)?;
        member.fail_pending_requests(error, context);
        if let Some(instance) = &member.instance {
            self.instances.remove(instance);
        }
        Some(member)
    }

    pub fn write(&mut self, records: Vec<Record>, waiter: Option<Waiter>, context: &mut ShardContext) {
        self.open_writes += 1;
        let size = records.iter().map(|record| record.size(&self.id)).sum();
        let deadline = context.now.moment + context.config.write_timeout;
        context.writes.push(Write {
            group: self.id.clone(),
            records,
            size,
            reserved: 0,
            is_change: false,
            transaction: None,
            waiter,
            deadline,
        });
    }

    /// Writes the group metadata record, unless it is too large.
    pub fn store(&mut self, waiter: Option<Waiter>, context: &mut ShardContext) -> Result<(), ResponseError> {
        let record = Record::GroupMetadata(Some(self.group_metadata(self.protocol.clone())));
        if record.size(&self.id) > MAX_WRITE_BYTES {
            return Err(ResponseError::MessageTooLarge);
        }
        self.write(vec![record], waiter, context);
        Ok(())
    }

    /// Applies a write that was committed, or undoes the effects of one that failed.
    pub fn complete_write(&mut self, records: Vec<Record>, producer: Option<ProducerId>, committed: bool) {
        self.open_writes -= 1;
        for record in records {
            match record {
                Record::Offset { topic, partition, committed: offset } if committed => {
                    self.apply_offset((topic, partition), offset, producer);
                }
                Record::GroupMetadata(None) if committed => self.restore(GroupMetadataValue::default()),
                Record::GroupMetadata(None) => self.state = GroupState::Empty,
                Record::Offset { .. } | Record::GroupMetadata(Some(_)) | Record::Consumer(_) => {}
            }
        }
    }

    /// Replaces the classic group.
    pub fn restore(&mut self, group_metadata: GroupMetadataValue) {
        self.members.clear();
        self.instances.clear();
        self.pending_members.clear();
        for entry in group_metadata.members {
            let config = MemberConfig {
                client_id: entry.client_id,
                client_host: entry.client_host,
                session_timeout: entry.session_timeout,
                rebalance_timeout: entry.rebalance_timeout,
                protocols: vec![(group_metadata.protocol.clone().unwrap_or_default(), entry.subscription)],
            };
            let member = Member::new(entry.identity.instance, config, MonotonicTime::default());
            // Only a downgrade stores members without a leader.
            let is_generation_unknown = group_metadata.leader.is_none();
            self.insert(entry.identity.id, Member { assignment: entry.assignment, is_generation_unknown, ..member });
        }
        self.state = if self.members.is_empty() { GroupState::Empty } else { GroupState::Stable };
        self.generation = group_metadata.generation;
        self.since = group_metadata.since;
        self.protocol_type = group_metadata.protocol_type;
        self.protocol = group_metadata.protocol;
        self.leader = group_metadata.leader;
    }

    pub fn listing(&self) -> Listing {
        let (protocol_type, group_type, state) = match &self.consumer {
            Some(consumer) => (CONSUMER.into(), "consumer", consumer.state_name()),
            None => (self.protocol_type.clone(), "classic", self.state_name()),
        };
        Listing { group: self.id.clone(), protocol_type, group_type, state }
    }

    fn describe(&self, context: &ShardContext) -> GroupResponse {
        if let Some(consumer) = &self.consumer {
            return GroupResponse::ConsumerGroupDescribed(consumer.describe(&context.config.consumer));
        }
        let settled = self.protocol.clone().filter(|_| self.state == GroupState::Stable);
        GroupResponse::Described(Description { state: self.state_name(), group_metadata: self.group_metadata(settled) })
    }

    /// Returns the group's metadata. Without a protocol, subscriptions and assignments are left out.
    pub fn group_metadata(&self, protocol: Option<Arc<str>>) -> GroupMetadataValue {
        let members = self.members.iter().map(|(id, member)| MemberMetadata {
            identity: MemberIdentity { id: id.clone(), instance: member.instance.clone() },
            client_id: member.config.client_id.clone(),
            client_host: member.config.client_host.clone(),
            session_timeout: member.config.session_timeout,
            rebalance_timeout: member.config.rebalance_timeout,
            subscription: protocol.as_ref().and_then(|name| member.subscription(name)).cloned().unwrap_or_default(),
            assignment: if protocol.is_some() { member.assignment.clone() } else { Bytes::new() },
        });
        GroupMetadataValue {
            members: members.collect(),
            protocol_type: self.protocol_type.clone(),
            generation: self.generation,
            protocol,
            leader: self.leader.clone(),
            since: self.since,
        }
    }

    fn state_name(&self) -> &'static str {
        match self.state {
            GroupState::Empty if self.is_dead() => DEAD,
            // A deletion shows only once it is committed.
            GroupState::Empty | GroupState::Deleting => "Empty",
            GroupState::PreparingRebalance { .. } => "PreparingRebalance",
            GroupState::CompletingRebalance { .. } => "CompletingRebalance",
            GroupState::Stable => "Stable",
        }
    }
}

/// Returns a copy of at most 255 bytes of a client's text, for ids and reports.
pub fn truncate_255(text: &str) -> String {
    text[..text.floor_char_boundary(255)].to_owned()
}
