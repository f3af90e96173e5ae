//! How much memory groups take, and how much more they may.
//!
//! `group.memory.max.bytes` is split three ways, so that offsets, which stay for days, never keep a member out. Only
//! growth is refused: whatever a log holds is loaded, and a request that needs no more memory is always served.

use std::collections::BTreeMap;
use std::ops::{Add, Sub};
use std::sync::Arc;

use bytes::Bytes;
use highwater_metadata::settings::keys;
use highwater_metadata::{Moment, Reason};
use kafka_protocol::ResponseError;

use super::group::{Group, Member};
use super::writes::Write;
use super::{Committed, Context, GroupId, MemberId, Position, Profile, TopicName};

/// Clients show this error to the application. They would retry a coordinator's other errors for ever, without a word.
pub const NO_ROOM_FOR_MEMBER: ResponseError = ResponseError::GroupMaxSizeReached;

/// A member or an offset is charged this much from the start, so that it can change in ordinary ways at the limit.
const PREPAID_PROFILE: usize = 640;
const PREPAID_ASSIGNMENT: usize = 256;
const PREPAID_METADATA: usize = 64;

/// What the allocator adds to a block, with the counts of an `Arc` or of `Bytes`.
const BLOCK: usize = 40;
/// What the allocator adds to a plain block.
const BOX: usize = 16;
/// The shell's end of a request that waits for a rebalance.
const WAITING_REQUEST: usize = 320;
/// The cause of a rebalance under way.
const CAUSE: usize = BLOCK + size_of::<Reason>() + 2 * (BLOCK + 255);
/// The coordinator's entry for a group that has a deadline.
const ALARM: usize = entry::<(Moment, GroupId), ()>();
/// So much may be on its way into one partition however much waits in the others.
const ASSURED_WRITE_BYTES: usize = 256 << 10;

/// An estimate of memory, in bytes. It errs on the high side.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// The groups themselves, and their offsets.
    pub offsets: usize,
    /// With their subscriptions and assignments, and the ids that were handed out.
    pub members: usize,
    /// Records that wait for their replicas.
    pub writes: usize,
}

impl Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            offsets: self.offsets + other.offsets,
            members: self.members + other.members,
            writes: self.writes + other.writes,
        }
    }
}

impl Sub for Usage {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            offsets: self.offsets - other.offsets,
            members: self.members - other.members,
            writes: self.writes - other.writes,
        }
    }
}

impl Usage {
    /// The shares of `group.memory.max.bytes`.
    pub fn shares_of(limit: usize) -> Self {
        Self { offsets: limit / 8 * 5, members: limit / 4, writes: limit / 8 }
    }
}

impl Context {
    /// Whether a write may join those that wait for their replicas on this broker.
    pub(super) fn has_room_for(&self, write: &Write) -> bool {
        let own = self.writes.appended_bytes();
        let waiting = own + self.elsewhere.writes;
        waiting == 0 || own + write.size <= ASSURED_WRITE_BYTES || waiting + write.size <= self.config.memory.writes
    }
}

impl Group {
    /// Whether it may take `more`. The last eighth of each share is kept for small groups that are in use, so that
    /// neither a flood of new groups nor one huge group gets in their way.
    pub fn may_grow(&self, mut more: Usage, context: &mut Context) -> bool {
        if self.is_vacant() {
            more.offsets += self.own_bytes();
        }
        let (used, shares) = (context.used + context.elsewhere, context.config.memory);
        let in_use = self.generation > 0 || !self.offsets.is_empty();
        let fits = |part: fn(Usage) -> usize| {
            let (more, share) = (part(more), part(shares));
            let favoured = in_use && part(self.charged) + more <= share / 64;
            more == 0 || part(used) + more <= if favoured { share } else { share / 8 * 7 }
        };
        let fits = fits(|usage| usage.offsets) && fits(|usage| usage.members);
        if !fits {
            context.refuse_for(keys::GROUP_MEMORY_MAX_BYTES.name(), &self.id);
        }
        fits
    }

    /// Brings the coordinator's count of its offsets up to date.
    pub fn charge_offsets(&mut self, context: &mut Context) {
        let offsets = if self.is_vacant() { 0 } else { self.own_bytes() + self.offset_bytes };
        self.charge(Usage { offsets, ..self.charged }, context);
    }

    /// Brings the coordinator's count of its members up to date. This walks them all.
    pub fn charge_members(&mut self, context: &mut Context) {
        // A map keeps its last node when it is emptied.
        if self.members.is_empty() {
            (self.members, self.instances) = Default::default();
        }
        if self.invited.is_empty() {
            self.invited = BTreeMap::new();
        }
        let names = [Some(&self.protocol_type), self.protocol.as_ref(), self.leader.as_ref()].into_iter().flatten();
        let members = self.members.iter().map(|(id, member)| {
            member_bytes(id.len(), member.instance.as_deref(), &member.profile) + assignment_bytes(&member.assignment)
        });
        let invited = self.invited.keys().map(|id| entry::<MemberId, Moment>() + text(id));
        let members =
            names.filter(|name| !name.is_empty()).map(|name| text(name)).chain(members).chain(invited).sum::<usize>()
                + if self.members.is_empty() { 0 } else { FIRST_MEMBER }
                + if self.invited.is_empty() { 0 } else { node::<MemberId, Moment>() + ALARM };
        self.charge(Usage { members: if self.is_vacant() { 0 } else { members }, ..self.charged }, context);
    }

    fn charge(&mut self, usage: Usage, context: &mut Context) {
        context.used = context.used + usage - std::mem::replace(&mut self.charged, usage);
    }

    fn own_bytes(&self) -> usize {
        entry::<GroupId, Box<Self>>() + BLOCK + size_of::<Self>() + text(&self.id)
    }
}

/// What a group needs once it has any member.
pub const FIRST_MEMBER: usize = node::<MemberId, Member>() + node::<Arc<str>, MemberId>() + CAUSE + ALARM;

/// Without its assignment.
pub fn member_bytes(id_length: usize, instance: Option<&str>, profile: &Profile) -> usize {
    let instance = instance.map_or(0, |instance| entry::<Arc<str>, MemberId>() + text(instance));
    entry::<MemberId, Member>() + WAITING_REQUEST + BLOCK + id_length + instance + profile_bytes(profile)
}

pub fn profile_bytes(profile: &Profile) -> usize {
    let protocols = profile.protocols.iter().map(|(name, subscription)| text(name) + BLOCK + subscription.len());
    let list = BLOCK + size_of_val(&profile.protocols[..]);
    (text(&profile.client_id) + text(&profile.client_host) + list + protocols.sum::<usize>()).max(PREPAID_PROFILE)
}

pub fn assignment_bytes(assignment: &Bytes) -> usize {
    (BLOCK + assignment.len()).max(PREPAID_ASSIGNMENT)
}

/// The topic's name is not counted, since all offsets share it.
pub fn offset_bytes(position: &Position) -> usize {
    let entry = entry::<(TopicName, i32), Box<Committed>>();
    entry + BOX + size_of::<Committed>() + text(&position.metadata).max(PREPAID_METADATA)
}

pub fn text(text: &str) -> usize {
    BLOCK + text.len()
}

/// A node of a `BTreeMap`, which has room for eleven entries.
const fn node<K, V>() -> usize {
    BLOCK + 11 * (size_of::<K>() + size_of::<V>())
}

/// An entry's part of a `BTreeMap`, whose nodes hold at least five.
const fn entry<K, V>() -> usize {
    node::<K, V>() / 5
}
