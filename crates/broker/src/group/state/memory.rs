//! Estimates the memory that groups use, and limits its growth.
//!
//! `group.memory.max.bytes` is split three ways, so that offsets, which stay for days, never keep a member out. Only
//! growth is rejected: whatever a log holds is loaded, and a request that needs no more memory is always served.

use std::collections::BTreeMap;
use std::ops::{Add, Sub};
use std::sync::Arc;

use bytes::Bytes;
use highwater_metadata::settings::keys;
use highwater_metadata::{MonotonicTime, Reason};
use kafka_protocol::ResponseError;

use super::consumer::ConsumerGroup;
use super::group::{Group, Member, truncate_255};
use super::join::ID_SUFFIX_BYTES;
use super::transactions::PendingOffset;
use super::writes::Write;
use super::{CommittedOffset, GroupId, MemberConfig, MemberId, OffsetAndMetadata, ShardContext, TopicName};

/// Clients show this error to the application. They would retry a coordinator's other errors for ever, without a word.
pub const NO_ROOM_FOR_MEMBER: ResponseError = ResponseError::GroupMaxSizeReached;

/// A member or an offset is charged this much from the start, so that it can change in ordinary ways at the limit.
const PREPAID_CONFIG: usize = 640;
const PREPAID_ASSIGNMENT: usize = 256;
const PREPAID_METADATA: usize = 64;

/// What the allocator adds to a block, with the counts of an `Arc` or of `Bytes`.
pub const BLOCK: usize = 40;
/// What the allocator adds to a plain block.
const BOX: usize = 16;
/// The shell's memory for a request that waits for a rebalance.
const WAITING_REQUEST: usize = 320;
/// The cause of a rebalance under way.
const CAUSE: usize = BLOCK + size_of::<Reason>() + 2 * (BLOCK + 255);
/// The manager's timer entry for a group that has a deadline.
const TIMER: usize = entry::<(MonotonicTime, GroupId), ()>();
/// What a consumer group takes even without members.
pub const CONSUMER_GROUP: usize = BOX + size_of::<ConsumerGroup>();
/// One partition may always have this many uncommitted bytes, however many the others have.
const ASSURED_WRITE_BYTES: usize = 256 << 10;

/// An estimate of memory, in bytes. It errs on the high side.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryUsage {
    /// The groups themselves, and their offsets.
    pub offsets: usize,
    /// The members with their subscriptions and assignments, and the ids of pending members.
    pub members: usize,
    /// Records that wait for their replicas.
    pub writes: usize,
}

impl Add for MemoryUsage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            offsets: self.offsets + other.offsets,
            members: self.members + other.members,
            writes: self.writes + other.writes,
        }
    }
}

impl Sub for MemoryUsage {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            offsets: self.offsets - other.offsets,
            members: self.members - other.members,
            writes: self.writes - other.writes,
        }
    }
}

impl MemoryUsage {
    /// Returns the shares of `group.memory.max.bytes`.
    pub fn shares_of(limit: usize) -> Self {
        Self { offsets: limit / 8 * 5, members: limit / 4, writes: limit / 8 }
    }
}

impl ShardContext {
    /// Returns whether a write may join those that wait for their replicas on this broker.
    pub(super) fn has_room_for(&self, write: &Write) -> bool {
        let own = self.writes.appended_bytes();
        let waiting = own + self.elsewhere.writes;
        waiting == 0 || own + write.size <= ASSURED_WRITE_BYTES || waiting + write.size <= self.config.memory.writes
    }
}

/// What decides whether one group may grow.
pub struct Budget {
    pub group: GroupId,
    charged: MemoryUsage,
    /// The memory that the group needs in order to exist, if it does not yet.
    creation: usize,
    in_use: bool,
}

impl Budget {
    /// Returns whether the group may take `more`. The last eighth of each share is kept for small groups that are in
    /// use, so that neither a flood of new groups nor one huge group can starve them.
    pub fn allows(&self, mut more: MemoryUsage, context: &mut ShardContext) -> bool {
        more.offsets += self.creation;
        let used = context.used + context.elsewhere;
        let shares = context.config.memory;
        let fits = |part: fn(MemoryUsage) -> usize| {
            let more = part(more);
            let share = part(shares);
            let favoured = self.in_use && part(self.charged) + more <= share / 64;
            more == 0 || part(used) + more <= if favoured { share } else { share / 8 * 7 }
        };
        let fits = fits(|usage| usage.offsets) && fits(|usage| usage.members);
        if !fits {
            context.note_limit_exceeded(keys::GROUP_MEMORY_MAX_BYTES.name(), &self.group);
        }
        fits
    }

    /// Returns whether a consumer group's members may take this much in all.
    pub fn allows_members(&self, bytes: usize, context: &mut ShardContext) -> bool {
        let members = (bytes + TIMER).saturating_sub(self.charged.members);
        self.allows(MemoryUsage { members, ..MemoryUsage::default() }, context)
    }

    pub fn charged_for_members(&self) -> usize {
        self.charged.members
    }
}

impl Group {
    pub fn budget(&self) -> Budget {
        Budget {
            group: self.id.clone(),
            charged: self.charged,
            creation: if self.is_dead() { self.own_bytes() } else { 0 },
            in_use: self.generation > 0 || self.consumer.is_some() || !self.offsets.is_empty(),
        }
    }

    pub fn may_grow(&self, more: MemoryUsage, context: &mut ShardContext) -> bool {
        self.budget().allows(more, context)
    }

    /// Updates the shard's usage for this group's offsets.
    pub fn charge_offsets(&mut self, context: &mut ShardContext) {
        let offsets = if self.is_dead() { 0 } else { self.own_bytes() + self.offset_bytes };
        self.charge(MemoryUsage { offsets, ..self.charged }, context);
    }

    /// Updates the shard's usage for this group's members. This visits every member of a classic group.
    pub fn charge_members(&mut self, context: &mut ShardContext) {
        // A map keeps its last node when it is emptied.
        if self.members.is_empty() {
            (self.members, self.instances) = Default::default();
        }
        if self.pending_members.is_empty() {
            self.pending_members = BTreeMap::new();
        }
        let names = [Some(&self.protocol_type), self.protocol.as_ref(), self.leader.as_ref()].into_iter().flatten();
        let members = self.members.iter().map(|(id, member)| {
            member_bytes(id.len(), member.instance.as_deref(), &member.config) + assignment_bytes(&member.assignment)
        });
        let pending_members = self.pending_members.keys().map(|id| entry::<MemberId, MonotonicTime>() + text(id));
        let members = names
            .filter(|name| !name.is_empty())
            .map(|name| text(name))
            .chain(members)
            .chain(pending_members)
            .sum::<usize>()
            + if self.members.is_empty() { 0 } else { FIRST_MEMBER }
            + self
                .consumer
                .as_ref()
                .filter(|consumer| !consumer.is_empty())
                .map_or(0, |consumer| consumer.bytes() + TIMER)
            + if self.pending_members.is_empty() { 0 } else { node::<MemberId, MonotonicTime>() + TIMER };
        self.charge(MemoryUsage { members: if self.is_dead() { 0 } else { members }, ..self.charged }, context);
    }

    fn charge(&mut self, usage: MemoryUsage, context: &mut ShardContext) {
        context.used = context.used + usage - std::mem::replace(&mut self.charged, usage);
    }

    fn own_bytes(&self) -> usize {
        entry::<GroupId, Box<Self>>()
            + BLOCK
            + size_of::<Self>()
            + text(&self.id)
            + self.consumer.as_ref().map_or(0, |_| CONSUMER_GROUP)
    }
}

/// What a group needs once it has any member.
pub const FIRST_MEMBER: usize = node::<MemberId, Member>() + node::<Arc<str>, MemberId>() + CAUSE + TIMER;

/// Returns the memory of a member without its assignment.
pub fn member_bytes(id_length: usize, instance: Option<&str>, config: &MemberConfig) -> usize {
    let instance = instance.map_or(0, |instance| entry::<Arc<str>, MemberId>() + text(instance));
    entry::<MemberId, Member>() + WAITING_REQUEST + BLOCK + id_length + instance + member_config_bytes(config)
}

pub fn member_config_bytes(config: &MemberConfig) -> usize {
    (text(&config.client_id) + text(&config.client_host) + protocols_bytes(&config.protocols)).max(PREPAID_CONFIG)
}

pub fn protocols_bytes(protocols: &[(Arc<str>, Bytes)]) -> usize {
    let each = protocols.iter().map(|(name, subscription)| text(name) + BLOCK + subscription.len());
    BLOCK + size_of_val(protocols) + each.sum::<usize>()
}

/// Returns the memory of an id that is handed out to this client.
pub fn pending_member_bytes(client_id: &str) -> usize {
    node::<MemberId, MonotonicTime>() + TIMER + BLOCK + truncate_255(client_id).len() + ID_SUFFIX_BYTES
}

pub fn assignment_bytes(assignment: &Bytes) -> usize {
    (BLOCK + assignment.len()).max(PREPAID_ASSIGNMENT)
}

/// The topic's name is not counted, since all offsets share it.
pub fn offset_bytes(position: &OffsetAndMetadata) -> usize {
    let entry = entry::<(TopicName, i32), Box<CommittedOffset>>();
    entry + BOX + size_of::<CommittedOffset>() + text(&position.metadata).max(PREPAID_METADATA)
}

/// A pending offset may be the only one of its group, and so need a whole node of the map.
pub fn pending_offset_bytes(position: &OffsetAndMetadata) -> usize {
    node::<(TopicName, i32), Vec<PendingOffset>>() + 4 * size_of::<PendingOffset>() + offset_bytes(position)
}

pub fn text(text: &str) -> usize {
    BLOCK + text.len()
}

/// Returns the size of a node of a `BTreeMap`, which has room for eleven entries.
pub const fn node<K, V>() -> usize {
    BLOCK + 11 * (size_of::<K>() + size_of::<V>())
}

/// Returns an entry's part of a `BTreeMap`, whose nodes hold at least five.
pub const fn entry<K, V>() -> usize {
    node::<K, V>() / 5
}
