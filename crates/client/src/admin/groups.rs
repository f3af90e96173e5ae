//! Consumer groups of both protocols, and their members.

use std::collections::BTreeMap;

use futures_util::future::{BoxFuture, try_join_all};
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, DeleteGroupsRequest, DescribeGroupsRequest, ListGroupsRequest,
    consumer_group_describe_response, describe_groups_response,
};
use uuid::Uuid;

use super::group_lag::GroupOffset;
use super::{Admin, only};
use crate::coordinator::{Coordinator, Membership, Position};
use crate::error::{Error, ErrorCode, check};
use crate::group_protocol::{CONSUMER, decode_assignment};
use crate::metadata::Broker;
use crate::partition::TopicPartition;

/// The two types of group, by the names that `group.protocol` has for them.
const CLASSIC_TYPE: &str = "classic";
const CONSUMER_TYPE: &str = "consumer";

/// A group, in brief.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupListing {
    /// Its `group.id`.
    pub id: String,
    /// Kafka's name for its state, such as `Stable` or `Empty`, unless the broker is too old to say.
    pub state: Option<String>,
    /// `classic` or `consumer`, as in `group.protocol`, unless the broker is too old to say. Kafka has other types too.
    pub group_type: Option<String>,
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
    /// `classic` or `consumer`, as in `group.protocol`. A group with members of both kinds has the type `consumer`.
    pub group_type: String,
    /// In a group of the type `consumer`, the epoch, which rises when its members or their topics change.
    pub epoch: Option<i32>,
    /// The broker that coordinates it.
    pub coordinator: i32,
    /// The assignor that shares out its partitions, if it has members.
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
    /// Its member id.
    pub id: String,
    /// Its `group.instance.id`, if it is a static member.
    pub instance_id: Option<String>,
    /// Its `client.id`.
    pub client_id: String,
    /// The host that it connects from.
    pub host: String,
    /// The partitions that it reads.
    pub partitions: Vec<TopicPartition>,
    /// In a group of the type `consumer`, the epoch that it has reached. It is -2 for a static member that has left.
    pub epoch: Option<i32>,
    /// In a group of the type `consumer`, the partitions that it will have once the others have given them up.
    pub target: Option<Vec<TopicPartition>>,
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
        let attempt =
            || async { Ok((describe_members(&coordinator).await?, coordinator.committed(None, false).await?)) };
        let (mut group, committed) = self.cluster.retry("describing a group", attempt).await?;
        let assigned = group.members.iter().flat_map(|member| &member.partitions);
        group.offsets = self.group_offsets(&committed, assigned.cloned().collect()).await;
        Ok(group)
    }

    /// Like [`describe_group`](Self::describe_group), with no offsets. It asks only the coordinator.
    pub async fn describe_group_members(&self, id: &str) -> Result<GroupDescription, Error> {
        let coordinator = Coordinator::new(self.cluster.clone(), id);
        self.cluster.retry("describing a group", || describe_members(&coordinator)).await
    }

    /// Sets the offsets that a group will read next. The group must have no members, or the code is
    /// [`NON_EMPTY_GROUP`](ErrorCode::NON_EMPTY_GROUP).
    pub async fn set_group_offsets(&self, id: &str, offsets: &BTreeMap<TopicPartition, i64>) -> Result<(), Error> {
        let coordinator = Coordinator::new(self.cluster.clone(), id);
        let positions = offsets
            .iter()
            .map(|(partition, offset)| (partition.clone(), (Position::at(*offset), Uuid::nil())))
            .collect();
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
            group_type: Some(group.group_type.to_lowercase()).filter(|name| !name.is_empty()),
            coordinator: broker.id,
        });
        Ok(listings.collect())
    }
}

/// Describes a group of either type, without its offsets.
fn describe_members(coordinator: &Coordinator) -> BoxFuture<'_, Result<GroupDescription, Error>> {
    Box::pin(async move {
        let broker = coordinator.find().await?.id;
        if let Some(group) = describe_consumer_group(coordinator, broker).await? {
            return Ok(group);
        }
        if let Some(group) = describe_classic_group(coordinator, broker).await? {
            return Ok(group);
        }
        // The group may have changed its type between the two requests.
        let converted = describe_consumer_group(coordinator, broker).await?;
        converted.ok_or_else(|| Error::refused(ErrorCode::GROUP_ID_NOT_FOUND, coordinator))
    })
}

/// Returns `None` if there is no such group of the type `consumer`.
async fn describe_consumer_group(coordinator: &Coordinator, broker: i32) -> Result<Option<GroupDescription>, Error> {
    let request = ConsumerGroupDescribeRequest::default().with_group_ids(vec![coordinator.group()]);
    let group = match coordinator.call_in(&request, 0..=i16::MAX).await {
        Err(Error::Unsupported { .. }) => return Ok(None),
        response => only(response?.groups, coordinator)?,
    };
    if let Some(ErrorCode::GROUP_ID_NOT_FOUND | ErrorCode::UNSUPPORTED_VERSION) = ErrorCode::from_wire(group.error_code)
    {
        return Ok(None);
    }
    coordinator.check_explained(group.error_code, &group.error_message)?;
    Ok(Some(GroupDescription {
        id: coordinator.group().to_string(),
        state: group.group_state.to_string(),
        group_type: CONSUMER_TYPE.to_owned(),
        epoch: Some(group.group_epoch),
        coordinator: broker,
        assignor: Some(group.assignor_name.to_string()).filter(|name| !name.is_empty() && !group.members.is_empty()),
        members: group.members.iter().map(consumer_member).collect(),
        offsets: Vec::new(),
    }))
}

/// Returns `None` if there is no such group of the type `classic`.
async fn describe_classic_group(coordinator: &Coordinator, broker: i32) -> Result<Option<GroupDescription>, Error> {
    let request = DescribeGroupsRequest::default().with_groups(vec![coordinator.group()]);
    let group = only(coordinator.call(&request).await?.groups, coordinator)?;
    if group.error_code == ErrorCode::GROUP_ID_NOT_FOUND.number() {
        return Ok(None);
    }
    coordinator.check(group.error_code)?;
    // Other kinds of group, such as Kafka Connect's, assign something other than partitions.
    let has_partitions = group.protocol_type.as_str() == CONSUMER;
    Ok((group.group_state.as_str() != "Dead").then(|| GroupDescription {
        id: coordinator.group().to_string(),
        state: group.group_state.to_string(),
        group_type: CLASSIC_TYPE.to_owned(),
        epoch: None,
        coordinator: broker,
        assignor: Some(group.protocol_data.to_string()).filter(|name| !name.is_empty()),
        members: group.members.iter().map(|member| classic_member(member, has_partitions)).collect(),
        offsets: Vec::new(),
    }))
}

fn consumer_member(member: &consumer_group_describe_response::Member) -> GroupMember {
    let partitions = |assignment: &consumer_group_describe_response::Assignment| {
        let mut partitions = Vec::new();
        for topic in &assignment.topic_partitions {
            partitions.extend(topic.partitions.iter().map(|it| TopicPartition::new(topic.topic_name.as_str(), *it)));
        }
        partitions.sort_unstable();
        partitions
    };
    GroupMember {
        id: member.member_id.to_string(),
        instance_id: member.instance_id.as_deref().map(str::to_owned),
        client_id: member.client_id.to_string(),
        host: member.client_host.to_string(),
        partitions: partitions(&member.assignment),
        epoch: Some(member.member_epoch),
        target: Some(partitions(&member.target_assignment)),
    }
}

fn classic_member(member: &describe_groups_response::DescribedGroupMember, has_partitions: bool) -> GroupMember {
    let assignment = has_partitions.then(|| member.member_assignment.clone());
    GroupMember {
        id: member.member_id.to_string(),
        instance_id: member.group_instance_id.as_deref().map(str::to_owned),
        client_id: member.client_id.to_string(),
        host: member.client_host.to_string(),
        partitions: assignment.and_then(|bytes| decode_assignment(bytes).ok()).unwrap_or_default(),
        epoch: None,
        target: None,
    }
}
