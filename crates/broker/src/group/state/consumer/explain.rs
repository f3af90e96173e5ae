//! Reports who owns what in a group of either protocol, and what the group waits for.

use std::collections::BTreeSet;

use highwater_metadata::query::{GroupProtocol, GroupReport, GroupWait, MemberReport, MemberStep, PartitionsByTopic};
use highwater_metadata::{MetadataImage, MonotonicTime, PartitionId};

use super::classic_members::{ClassicSubscription, parse_assignment};
use super::member::{Awaited, Consumer};
use super::{ConsumerGroup, STATIC_LEAVE_EPOCH};
use crate::group::state::group::{Group, GroupState, Member};
use crate::group::state::{CONSUMER, GroupId, GroupMetadataManager, MemberId, ShardContext};

impl GroupMetadataManager {
    /// Returns a group's report, unless it has more than `most_members`. One that does not exist is empty.
    pub fn report_if_small(&self, id: &GroupId, most_members: usize) -> Option<GroupReport> {
        let Some(group) = self.groups.get(id) else {
            return Some(GroupReport { state: "Empty".to_owned(), ..GroupReport::default() });
        };
        let members = group.consumer.as_ref().map_or(group.members.len(), |consumer| consumer.members.len());
        (members <= most_members).then(|| group.report_standing(&self.context))
    }
}

impl Group {
    /// Returns the report, without its origin and the events.
    pub fn report_standing(&self, context: &ShardContext) -> GroupReport {
        let mut report = match &self.consumer {
            Some(consumer) => consumer.report(context),
            None => self.classic_report(context),
        };
        if self.is_stalled() {
            report.wait = Some(GroupWait::Replicas);
        }
        GroupReport { group: self.id.to_string(), state: self.listing().state.to_owned(), ..report }
    }

    fn classic_report(&self, context: &ShardContext) -> GroupReport {
        let wait = match self.state {
            GroupState::PreparingRebalance { deadline, initial_delay: true, .. } => {
                Some(GroupWait::MoreMembers { millis: millis_between(context.now.moment, deadline) })
            }
            GroupState::CompletingRebalance { storing: true } => Some(GroupWait::Replicas),
            _ => None,
        };
        let cause = if let GroupState::PreparingRebalance { cause, .. } = &self.state { Some(cause) } else { None };
        GroupReport {
            protocol: GroupProtocol::Classic,
            generation: self.generation,
            assignor: self.protocol.as_deref().map(str::to_owned),
            members: self.members.iter().map(|(id, member)| self.classic_member_report(id, member, context)).collect(),
            wait,
            rebalancing: cause.map(|cause| (**cause).clone()),
            ..GroupReport::default()
        }
    }

    fn classic_member_report(&self, id: &MemberId, member: &Member, context: &ShardContext) -> MemberReport {
        let image = &context.image;
        let sync_due = member.pending_sync_since.map(|since| since + self.rebalance_timeout());
        let (awaited, due) = match self.state {
            GroupState::PreparingRebalance { deadline, .. } if member.joining.is_none() => {
                (Some(MemberStep::Join), Some(deadline))
            }
            GroupState::CompletingRebalance { storing: false } if self.leader.as_ref() == Some(id) => {
                (Some(MemberStep::Assignments), sync_due)
            }
            _ => (sync_due.map(|_| MemberStep::Sync), sync_due),
        };
        let subscription = self.protocol.as_ref().and_then(|protocol| member.subscription(protocol));
        let kept = subscription.and_then(|it| ClassicSubscription::parse(it, None, &member.config, image));
        let mut owns = BTreeSet::from_iter(kept.map(|subscription| subscription.owned).unwrap_or_default());
        let mut gives_up = Vec::new();
        // From its JoinGroup until the new assignments, a member has only what it said that it kept.
        if member.joining.is_none() && !matches!(self.state, GroupState::CompletingRebalance { .. }) {
            let (assigned, _) = parse_assignment(&member.assignment, image).unwrap_or_default();
            gives_up.extend(owns.iter().filter(|partition| assigned.binary_search(partition).is_err()));
            owns.extend(assigned);
        }
        let is_consumer = *self.protocol_type == *CONSUMER;
        MemberReport {
            id: id.to_string(),
            instance_id: member.instance.as_deref().map(str::to_owned),
            client_id: member.config.client_id.to_string(),
            host: member.config.client_host.trim_start_matches('/').to_owned(),
            protocol: GroupProtocol::Classic,
            generation: member.earlier_generation.unwrap_or(self.generation),
            owns: by_topic(owns.into_iter().filter(|_| is_consumer), image),
            gives_up: by_topic(gives_up.into_iter().filter(|_| is_consumer), image),
            gains: PartitionsByTopic::new(),
            awaited,
            deadline_ms: due.map(|at| millis_between(context.now.moment, at)),
            last_heard_ms: millis_between(member.last_heartbeat, context.now.moment),
        }
    }
}

impl ConsumerGroup {
    fn report(&self, context: &ShardContext) -> GroupReport {
        GroupReport {
            protocol: GroupProtocol::Consumer,
            generation: self.epoch,
            assignor: Some(self.preferred_assignor(&context.config.consumer).name().to_owned()),
            members: self.members.iter().map(|(id, member)| self.member_report(id, member, context)).collect(),
            wait: (self.epoch != self.target_epoch).then_some(GroupWait::Assignor),
            ..GroupReport::default()
        }
    }

    fn member_report(&self, id: &MemberId, member: &Consumer, context: &ShardContext) -> MemberReport {
        let Consumer { metadata, current, target, .. } = member;
        let image = &context.image;
        let can_move = current.epoch != self.target_epoch || member.missing().any(|it| !self.holders.contains_key(&it));
        let awaited = match member.awaited {
            _ if current.epoch == STATIC_LEAVE_EPOCH => Some(MemberStep::Successor),
            Some((Awaited::Revocation, _)) => Some(MemberStep::Revocation),
            Some((Awaited::Join, _)) => Some(MemberStep::Join),
            Some((Awaited::Sync, _)) => Some(MemberStep::Sync),
            None => can_move.then_some(MemberStep::Heartbeat),
        };
        let session_end = member.last_heartbeat + member.session_timeout();
        let deadline = member.awaited.map_or(session_end, |(_, since)| since + metadata.rebalance_timeout);
        let loses = current.held().filter(|partition| target.binary_search(partition).is_err());
        MemberReport {
            id: id.to_string(),
            instance_id: metadata.instance.as_deref().map(str::to_owned),
            client_id: metadata.client.id.to_string(),
            host: metadata.client.host.trim_start_matches('/').to_owned(),
            protocol: if member.is_classic() { GroupProtocol::Classic } else { GroupProtocol::Consumer },
            generation: current.epoch,
            owns: by_topic(current.held(), image),
            gives_up: by_topic(loses.chain(current.revoking.iter().map(|held| held.partition)), image),
            gains: by_topic(member.missing(), image),
            awaited,
            deadline_ms: awaited.map(|_| millis_between(context.now.moment, deadline)),
            last_heard_ms: millis_between(member.last_heartbeat, context.now.moment),
        }
    }
}

fn by_topic(partitions: impl Iterator<Item = PartitionId>, image: &MetadataImage) -> PartitionsByTopic {
    let mut by_topic = PartitionsByTopic::new();
    for PartitionId { topic, index } in partitions.collect::<BTreeSet<_>>() {
        if let Some(topic) = image.topics.get(&topic) {
            by_topic.entry(topic.name.to_string()).or_default().push(index);
        }
    }
    by_topic
}

fn millis_between(earlier: MonotonicTime, later: MonotonicTime) -> u64 {
    (later.max(earlier) - earlier).as_millis() as u64
}
