//! Turns a classic group into a consumer group, and back.
//!
//! The group epoch's record decides which of the two a log holds. It is written after the other records of a consumer
//! group, and deleted before them, so that a conversion that is cut off has either happened or not.

use std::sync::Arc;

use highwater_metadata::{MonotonicTime, PartitionId, Reason};

use super::classic_members::{ClassicSubscription, encode_assignment, parse_assignment};
use super::member::{CurrentAssignment, Held, MemberState};
use super::{ConsumerGroup, ConsumerRecord};
use crate::group::state::group::{Group, GroupState, Member};
use crate::group::state::record::Record;
use crate::group::state::writes::MAX_WRITE_BYTES;
use crate::group::state::{CONSUMER, GroupMetadataValue, MemberConfig, MemberId, ShardContext};

/// librdkafka copies a member's user data into its assignment. This assignor never reads that copy.
const IGNORES_USER_DATA: &str = "cooperative-sticky";

impl Group {
    /// Returns the consumer group that this classic group would become, or a message that says why it cannot.
    pub(super) fn upgraded(&self, context: &ShardContext) -> Result<ConsumerGroup, &'static str> {
        let config = &context.config.consumer;
        if !self.members.is_empty() {
            if !config.may_upgrade {
                return Err("the group has classic members, and group.consumer.migration.policy forbids an upgrade");
            } else if *self.protocol_type != *CONSUMER {
                return Err("the group is not a group of consumers");
            } else if self.members.len() > config.max_members {
                return Err("the classic group has more members than group.consumer.max.size");
            }
        }
        let mut consumer = ConsumerGroup { id: self.id.clone(), ..ConsumerGroup::default() };
        for (id, member) in &self.members {
            self.records_of(id, member, context)?.into_iter().for_each(|record| consumer.change(record));
        }
        consumer.change(ConsumerRecord::TargetEpoch(Some((self.generation, self.since))));
        consumer.change(ConsumerRecord::Epoch(Some(self.generation)));
        consumer.restart_timers(context);
        // The classic assignment stands only until the assignor has seen it.
        consumer.check_target_at = Some(context.now.moment);
        Ok(consumer)
    }

    /// Replaces the classic group with the result of [`upgraded`](Self::upgraded).
    pub(super) fn upgrade(&mut self, consumer: ConsumerGroup, context: &mut ShardContext) {
        let error = kafka_protocol::ResponseError::RebalanceInProgress;
        self.members.values_mut().for_each(|member| member.fail_pending_requests(error, context));
        let was_stored = self.generation > 0;
        let pending_members = std::mem::take(&mut self.pending_members);
        self.restore(GroupMetadataValue::default());
        self.pending_members = pending_members;
        self.consumer = Some(Box::new(consumer));
        self.write_consumer_records(context);
        if was_stored {
            self.write_change(vec![Record::GroupMetadata(None)], context);
        }
    }

    /// Turns the group into a classic one if it has members, they all speak that protocol, and the settings allow it.
    /// The members then rebalance, for this cause.
    pub(super) fn maybe_downgrade(&mut self, cause: &Reason, context: &mut ShardContext) -> bool {
        let is_due = self.consumer.as_ref().is_some_and(|consumer| {
            let count = consumer.members.len();
            count == consumer.classic_members && (1..=context.config.max_members).contains(&count)
        });
        let is_done = is_due && context.config.consumer.may_downgrade && self.downgrade(context);
        if is_done {
            self.rebalance(cause.clone(), context);
        }
        is_done
    }

    /// Turns a group without members of the consumer protocol into a classic one, unless its record would be too large.
    pub fn downgrade(&mut self, context: &mut ShardContext) -> bool {
        self.write_consumer_records(context);
        let Some(consumer) = &self.consumer else { return true };
        let mut classic = Group::new(self.id.clone());
        for (id, member) in &consumer.members {
            let Some(protocols) = member.metadata.classic.clone() else { return false };
            let config = MemberConfig {
                client_id: member.metadata.client.id.clone(),
                client_host: member.metadata.client.host.clone(),
                session_timeout: protocols.session_timeout,
                rebalance_timeout: member.metadata.rebalance_timeout,
                protocols: protocols.protocols,
            };
            let converted = Member {
                assignment: encode_assignment(&member.current.assigned_partitions(), &context.image),
                earlier_generation: Some(member.current.epoch),
                ..Member::new(member.metadata.instance.clone(), config, MonotonicTime::default())
            };
            classic.insert(id.clone(), Member { last_heartbeat: member.last_heartbeat, ..converted });
        }
        classic.generation = consumer.epoch;
        classic.since = consumer.assigned_at;
        classic.protocol_type = CONSUMER.into();
        classic.protocol = classic.elect_protocol();
        // The record has no leader, which tells the next coordinator that a rebalance is due.
        let stored = Record::GroupMetadata(Some(classic.group_metadata(classic.protocol.clone())));
        if stored.size(&self.id) > MAX_WRITE_BYTES {
            return false;
        }
        let members = consumer.members.keys().flat_map(ConsumerRecord::member_tombstones);
        let tombstones = [ConsumerRecord::Epoch(None), ConsumerRecord::TargetEpoch(None)].into_iter().chain(members);
        let records = [stored].into_iter().chain(tombstones.map(Record::Consumer)).collect();

        self.consumer = None;
        self.state = if classic.members.is_empty() { GroupState::Empty } else { GroupState::Stable };
        self.generation = classic.generation;
        self.since = classic.since;
        self.protocol_type = classic.protocol_type;
        self.protocol = classic.protocol;
        self.members = classic.members;
        self.instances = classic.instances;
        self.write_change(records, context);
        true
    }

    fn records_of(
        &self,
        id: &MemberId,
        member: &Member,
        context: &ShardContext,
    ) -> Result<[ConsumerRecord; 3], &'static str> {
        const MALFORMED: &str = "a classic member's subscription or assignment is malformed";
        let in_use = self.protocol.as_ref().and_then(|protocol| member.subscription(protocol));
        let subscription = in_use.or(member.config.protocols.first().map(|(_, first)| first)).ok_or(MALFORMED)?;
        let ClassicSubscription { metadata, owned } =
            ClassicSubscription::parse(subscription, member.instance.clone(), &member.config, &context.image)
                .ok_or(MALFORMED)?;
        let (assigned, has_user_data) = parse_assignment(&member.assignment, &context.image).ok_or(MALFORMED)?;
        if has_user_data && self.protocol.as_deref() != Some(IGNORES_USER_DATA) {
            return Err("the classic members' assignor puts data of its own in its assignments, which would be lost");
        }
        let epoch = member.earlier_generation.unwrap_or(self.generation);
        let held = |partition: &PartitionId| Held { partition: *partition, since: epoch };
        // A cooperative member keeps what it had when it last joined, until it joins again without it.
        let revoking: Vec<_> = owned.iter().filter(|it| assigned.binary_search(it).is_err()).map(held).collect();
        let current = CurrentAssignment {
            epoch,
            previous_epoch: epoch,
            state: if revoking.is_empty() { MemberState::Stable } else { MemberState::UnrevokedPartitions },
            assigned: assigned.iter().map(held).collect(),
            revoking,
        };
        Ok([
            ConsumerRecord::Member(id.clone(), Some(Box::new(metadata))),
            ConsumerRecord::Target(id.clone(), Some(assigned.into())),
            ConsumerRecord::Current(id.clone(), Some(Arc::new(current))),
        ])
    }
}
