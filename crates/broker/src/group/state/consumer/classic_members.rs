//! Serves members of the classic protocol in a consumer group.
//!
//! Such a member's generation is its epoch. Each time that it joins it takes a step towards its target, and
//! REBALANCE_IN_PROGRESS makes it join when it can take the next. It is never the leader.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::{BufMut, Bytes};
use highwater_metadata::{MetadataImage, PartitionId};
use kafka_protocol::ResponseError;

use super::member::{Awaited, Consumer, MemberState};
use super::{ClassicMetadata, ClientIdentity, ConsumerGroup, ConsumerMetadata};
use crate::coordinator::codec::{Reader, put_string};
use crate::group::state::{CONSUMER, Joined, MemberConfig, MemberId, MemberIdentity, ShardContext, Sync, Synced};

const OWNED_PARTITIONS_SINCE: i16 = 1;
const RACK_SINCE: i16 = 3;

/// A classic member, as its subscription describes it.
pub struct ClassicSubscription {
    pub metadata: ConsumerMetadata,
    /// The partitions that it kept when it joined, sorted. An eager member keeps none.
    pub owned: Vec<PartitionId>,
}

impl ClassicSubscription {
    /// Returns `None` if the subscription is malformed. It may end after any field, as kafka-go's does.
    pub fn parse(
        subscription: &[u8],
        instance: Option<Arc<str>>,
        config: &MemberConfig,
        image: &MetadataImage,
    ) -> Option<Self> {
        let mut reader = Reader(subscription);
        let version = reader.i16()?;
        let topics: BTreeSet<_> = (0..reader.i32()?).map(|_| reader.string()).collect::<Option<_>>()?;
        read_user_data(&mut reader)?;
        let has_owned = version >= OWNED_PARTITIONS_SINCE && !reader.0.is_empty();
        let owned = if has_owned { read_partitions(&mut reader, image)? } else { Vec::new() };
        let rack = (version >= RACK_SINCE).then(|| reader.i32().and_then(|_generation| reader.string())).flatten();
        let client = ClientIdentity {
            id: config.client_id.clone(),
            host: config.client_host.clone(),
            principal: Arc::default(),
        };
        let classic = ClassicMetadata { session_timeout: config.session_timeout, protocols: config.protocols.clone() };
        let metadata = ConsumerMetadata {
            instance,
            rack: rack.filter(|rack| !rack.is_empty()),
            client,
            topics: topics.into_iter().collect(),
            pattern: None,
            rebalance_timeout: config.rebalance_timeout,
            assignor: None,
            classic: Some(classic),
        };
        Some(Self { metadata, owned })
    }
}

/// Returns the partitions of a classic assignment, sorted, and whether it has user data.
pub fn parse_assignment(assignment: &[u8], image: &MetadataImage) -> Option<(Vec<PartitionId>, bool)> {
    if assignment.is_empty() {
        return Some((Vec::new(), false));
    }
    let mut reader = Reader(assignment);
    reader.i16()?;
    Some((read_partitions(&mut reader, image)?, !read_user_data(&mut reader)?.is_empty()))
}

/// Encodes sorted partitions in version 0 of a classic assignment, which every client reads.
pub fn encode_assignment(partitions: &[PartitionId], image: &MetadataImage) -> Bytes {
    let topics = partitions.chunk_by(|a, b| a.topic == b.topic);
    let topics: Vec<_> = topics.filter_map(|it| Some((&image.topics.get(&it[0].topic)?.name, it))).collect();
    let mut out = vec![0, 0];
    out.put_i32(topics.len() as i32);
    for (name, partitions) in topics {
        put_string(&mut out, Some(name));
        out.put_i32(partitions.len() as i32);
        partitions.iter().for_each(|partition| out.put_i32(partition.index));
    }
    // This is empty user data.
    out.put_i32(0);
    out.into()
}

impl ConsumerGroup {
    /// Returns whether the other classic members all know one of these assignors, so that the group can turn back.
    pub(super) fn shares_protocol(&self, protocols: &[(Arc<str>, Bytes)]) -> bool {
        let others = self.members.values().filter_map(|member| member.metadata.classic.as_ref());
        protocols.iter().any(|(name, _)| others.clone().all(|other| other.protocols.iter().any(|it| it.0 == *name)))
    }

    /// Takes a classic member that has joined a step towards its target.
    pub(super) fn complete_classic_join(
        &mut self,
        id: &MemberId,
        owned: &[PartitionId],
        context: &ShardContext,
    ) -> Joined {
        self.reconcile(id, Some(owned));
        self.touch(id, None, context);
        self.touch(id, Some(Awaited::Sync), context);
        let member = &self.members[id];
        Joined {
            generation: member.current.epoch,
            protocol_type: CONSUMER.into(),
            protocol: first_protocol(member),
            leader: MemberId::default(),
            member: id.clone(),
            members: Vec::new(),
            skip_assignment: false,
        }
    }

    pub(super) fn classic_sync(&mut self, sync: &Sync, context: &ShardContext) -> Result<Synced, ResponseError> {
        let member = self.classic_member(&sync.member, sync.generation)?;
        let mut protocols = member.metadata.classic.iter().flat_map(|classic| &classic.protocols);
        let is_other_type = sync.protocol_type.as_ref().is_some_and(|named| **named != *CONSUMER);
        if is_other_type || sync.protocol.as_ref().is_some_and(|named| !protocols.any(|(name, _)| name == named)) {
            return Err(ResponseError::InconsistentGroupProtocol);
        }
        // A member with partitions to give up is behind too, but it has to learn which ones.
        if member.current.epoch != self.target_epoch && member.current.revoking.is_empty() {
            self.touch(&sync.member.id, Some(Awaited::Join), context);
            return Err(ResponseError::RebalanceInProgress);
        }
        let synced = Synced {
            protocol_type: CONSUMER.into(),
            protocol: sync.protocol.clone().unwrap_or_else(|| first_protocol(member)),
            assignment: encode_assignment(&member.current.assigned_partitions(), &context.image),
        };
        let awaited = (!member.current.revoking.is_empty()).then_some(Awaited::Join);
        self.touch(&sync.member.id, awaited, context);
        Ok(synced)
    }

    pub(super) fn classic_heartbeat(
        &mut self,
        who: &MemberIdentity,
        generation: i32,
        context: &ShardContext,
    ) -> Result<(), ResponseError> {
        let member = self.classic_member(who, generation)?;
        let must_join = member.current.epoch != self.target_epoch
            || match member.current.state {
                MemberState::Stable => false,
                MemberState::UnrevokedPartitions => true,
                // An eager member pauses whenever it joins, so it waits until it can gain all at once.
                MemberState::UnreleasedPartitions => member.missing().all(|it| !self.holders.contains_key(&it)),
            };
        let awaited = if must_join { Some(Awaited::Join) } else { member.awaited.map(|(awaited, _)| awaited) };
        self.touch(&who.id, awaited.filter(|awaited| must_join || *awaited == Awaited::Sync), context);
        if must_join { Err(ResponseError::RebalanceInProgress) } else { Ok(()) }
    }

    fn classic_member(&self, who: &MemberIdentity, generation: i32) -> Result<&Consumer, ResponseError> {
        match self.identify(who)? {
            member if !member.is_classic() => Err(ResponseError::UnknownMemberId),
            member if member.current.epoch != generation => Err(ResponseError::IllegalGeneration),
            member => Ok(member),
        }
    }
}

fn first_protocol(member: &Consumer) -> Arc<str> {
    let first = member.metadata.classic.as_ref().and_then(|classic| classic.protocols.first());
    first.map(|(name, _)| name.clone()).unwrap_or_default()
}

fn read_user_data<'a>(reader: &mut Reader<'a>) -> Option<&'a [u8]> {
    let length = if reader.0.is_empty() { 0 } else { reader.i32()? };
    reader.0.split_off(..usize::try_from(length).unwrap_or(0))
}

/// Leaves out the partitions that do not exist.
fn read_partitions(reader: &mut Reader<'_>, image: &MetadataImage) -> Option<Vec<PartitionId>> {
    let mut partitions = BTreeSet::new();
    for _ in 0..reader.i32()? {
        let topic = image.topic_named(reader.nullable_str()??);
        for _ in 0..reader.i32()? {
            let index = reader.i32()?;
            let topic = topic.filter(|topic| topic.partition(index).is_some());
            partitions.extend(topic.map(|topic| PartitionId { topic: topic.id, index }));
        }
    }
    Some(partitions.into_iter().collect())
}
