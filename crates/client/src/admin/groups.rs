//! Consumer groups: their members, offsets and lag.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::try_join_all;
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::{DeleteGroupsRequest, DescribeGroupsRequest, ListGroupsRequest};

use super::{Admin, only};
use crate::coordinator::{Coordinator, Membership, Position};
use crate::error::{Error, ErrorCode, check};
use crate::group_protocol::{CONSUMER, decode_assignment};
use crate::metadata::Broker;
use crate::offsets::OffsetSpec;
use crate::partition::TopicPartition;

/// The longest search for the aborted records that are no part of a group's lag.
const RECORD_END_SEARCH: Duration = Duration::from_secs(5);

/// A group, in brief.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupListing {
    /// Its `group.id`.
    pub id: String,
    /// Kafka's name for its state, such as `Stable` or `Empty`, unless the broker is too old to say.
    pub state: Option<String>,
    /// The broker that coordinates it.
    pub coordinator: i32,
}

/// A group, its members and its progress.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupDescription {
    /// Its `group.id`.
    pub id: String,
    /// Kafka's name for its state, such as `Stable` or `Empty`.
    pub state: String,
    /// The broker that coordinates it.
    pub coordinator: i32,
    /// The assignor that its members agreed on, if it has members.
    pub assignor: Option<String>,
    /// Its members.
    pub members: Vec<GroupMember>,
    /// Every partition that is assigned or has a committed offset, in order.
    pub offsets: Vec<GroupOffset>,
}

/// One member of a group.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupMember {
    /// The id that the coordinator gave it.
    pub id: String,
    /// Its `client.id`.
    pub client_id: String,
    /// The host that it connects from.
    pub host: String,
    /// The partitions that it reads.
    pub partitions: Vec<TopicPartition>,
}

/// A group's progress in one partition.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupOffset {
    /// The partition.
    pub partition: TopicPartition,
    /// The next offset that the group will read, if it has committed one.
    pub committed: Option<i64>,
    /// The partition's high watermark, if its leader could be asked.
    pub end: Option<i64>,
    /// Where the markers and aborted records before `end` begin.
    records_end: Option<i64>,
}

impl GroupOffset {
    /// Returns how many offsets the group has yet to read, up to the last record that is neither a transaction marker nor
    /// aborted. So it is 0 once the group has committed the offset after that record.
    pub fn lag(&self) -> Option<i64> {
        Some(self.records_end?.saturating_sub(self.committed?).max(0))
    }
}

impl Admin {
    /// Lists the groups of every coordinator, in order of id.
    pub async fn list_groups(&self) -> Result<Vec<GroupListing>, Error> {
        let attempt = || async {
            let brokers = self.live_brokers().await?.brokers;
            let asking: Vec<_> = brokers.iter().map(|broker| self.groups_of(broker)).collect();
            try_join_all(asking).await
        };
        let mut groups = self.cluster.retry("listing groups", attempt).await?.concat();
        groups.sort_unstable_by(|left, right| left.id.cmp(&right.id));
        groups.dedup_by(|left, right| left.id == right.id);
        Ok(groups)
    }

    /// Describes a group, with its lag. One that does not exist has the code
    /// [`GROUP_ID_NOT_FOUND`](ErrorCode::GROUP_ID_NOT_FOUND).
    pub async fn describe_group(&self, id: &str) -> Result<GroupDescription, Error> {
        let coordinator = Coordinator::new(self.cluster.clone(), id);
        let request = DescribeGroupsRequest::default().with_groups(vec![coordinator.group()]);
        let attempt = || async {
            let group = only(coordinator.call(&request).await?.groups, &coordinator)?;
            coordinator.check(group.error_code)?;
            Ok((group, coordinator.committed(None, false).await?, coordinator.find().await?.id))
        };
        let (group, committed, broker) = self.cluster.retry("describing a group", attempt).await?;
        if group.group_state.as_str() == "Dead" {
            return Err(Error::refused(ErrorCode::GROUP_ID_NOT_FOUND, coordinator));
        }
        let members: Vec<_> = group.members.iter().map(|described| member(&group, described)).collect();
        let assigned = members.iter().flat_map(|member| &member.partitions);
        let partitions = Vec::from_iter(assigned.chain(committed.keys()).cloned().collect::<BTreeSet<_>>());
        let ends = self.list_offsets(&partitions, OffsetSpec::Latest).await;
        let unread = committed.iter().filter_map(|(partition, position)| {
            Some((partition.clone(), position.offset..*ends.get(partition)?.as_ref().ok()?))
        });
        let limit = RECORD_END_SEARCH.min(self.cluster.config.api_timeout / 4);
        let record_ends = self.record_ends.find(self, &unread.collect(), limit).await;
        let offsets = ends.into_iter().map(|(partition, end)| GroupOffset {
            committed: committed.get(&partition).map(|position| position.offset),
            end: end.ok(),
            records_end: record_ends.get(&partition).copied(),
            partition,
        });
        Ok(GroupDescription {
            id: id.to_owned(),
            state: group.group_state.to_string(),
            coordinator: broker,
            assignor: Some(group.protocol_data.to_string()).filter(|name| !name.is_empty()),
            members,
            offsets: offsets.collect(),
        })
    }

    /// Sets the offsets that a group will read next. The group must have no members, or the code is
    /// [`NON_EMPTY_GROUP`](ErrorCode::NON_EMPTY_GROUP).
    pub async fn set_group_offsets(&self, id: &str, offsets: &BTreeMap<TopicPartition, i64>) -> Result<(), Error> {
        let coordinator = Coordinator::new(self.cluster.clone(), id);
        let positions = offsets.iter().map(|(partition, offset)| (partition.clone(), Position::at(*offset))).collect();
        let outsider = Membership::NONE;
        let result =
            self.cluster.retry("setting a group's offsets", || coordinator.commit(&outsider, &positions)).await;
        result.map_err(|error| match error.code() {
            Some(ErrorCode::UNKNOWN_MEMBER_ID | ErrorCode::ILLEGAL_GENERATION | ErrorCode::REBALANCE_IN_PROGRESS) => {
                Error::refused(ErrorCode::NON_EMPTY_GROUP, &coordinator)
            }
            _ => error,
        })
    }

    /// Deletes a group that has no members, and its offsets.
    pub async fn delete_group(&self, id: &str) -> Result<(), Error> {
        let coordinator = Coordinator::new(self.cluster.clone(), id);
        let request = DeleteGroupsRequest::default().with_groups_names(vec![coordinator.group()]);
        let attempt =
            || async { coordinator.check(only(coordinator.call(&request).await?.results, &coordinator)?.error_code) };
        self.cluster.retry("deleting a group", attempt).await
    }

    async fn groups_of(&self, broker: &Broker) -> Result<Vec<GroupListing>, Error> {
        let response = self.cluster.call(&broker.target(), &ListGroupsRequest::default()).await?;
        check(response.error_code, format_args!("broker {}", broker.id))?;
        let listings = response.groups.iter().map(|group| GroupListing {
            id: group.group_id.to_string(),
            state: Some(group.group_state.to_string()).filter(|state| !state.is_empty()),
            coordinator: broker.id,
        });
        Ok(listings.collect())
    }
}

fn member(group: &DescribedGroup, member: &DescribedGroupMember) -> GroupMember {
    // Other kinds of group, such as Kafka Connect's, assign something other than partitions.
    let assignment = (group.protocol_type.as_str() == CONSUMER).then(|| member.member_assignment.clone());
    GroupMember {
        id: member.member_id.to_string(),
        client_id: member.client_id.to_string(),
        host: member.client_host.to_string(),
        partitions: assignment.and_then(|bytes| decode_assignment(bytes).ok()).unwrap_or_default(),
    }
}
