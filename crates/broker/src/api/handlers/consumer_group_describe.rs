//! ConsumerGroupDescribe returns the epochs, members and assignments of groups of the consumer protocol.

use futures_util::StreamExt;
use highwater_metadata::access::Resource;
use highwater_metadata::{MetadataImage, PartitionId};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::consumer_group_describe_response::{Assignment, DescribedGroup, Member, TopicPartitions};
use kafka_protocol::messages::{ConsumerGroupDescribeRequest, ConsumerGroupDescribeResponse};
use kafka_protocol::protocol::Encodable;

use crate::api::convert::copy_text;
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::groups::{FULL_RESPONSE_BYTES, RESPONSE_FULL, permit_for, send_to_each_group, unexpected};
use crate::api::limits::check_name_count;
use crate::api::request::RequestContext;
use crate::error::AdminError;
use crate::group::state::{ConsumerDescription, ConsumerGroupDescription, GroupRequest, GroupResponse};

const CLASSIC_MEMBER: i8 = 0;
const CONSUMER_MEMBER: i8 = 1;

pub struct ConsumerGroupDescribe;

impl Api for ConsumerGroupDescribe {
    type Request = ConsumerGroupDescribeRequest;

    const VERSIONS: Versions = Versions::new(0, 1);
    const ACCESS: Access = Access::PerResource("Describe on the group, and Describe on the topics that it is assigned");

    fn check_limits(_: &RequestContext<'_>, request: &ConsumerGroupDescribeRequest) -> Result<(), AdminError> {
        check_name_count(request.group_ids.len(), "groups")
    }

    fn error_response(
        request: &ConsumerGroupDescribeRequest,
        _: i16,
        error: &mut ApiError,
    ) -> ConsumerGroupDescribeResponse {
        let groups = request.group_ids.iter().cloned().map(|id| {
            DescribedGroup::default().with_group_id(id).with_error_code(error.code).with_error_message(error.message())
        });
        ConsumerGroupDescribeResponse::default().with_groups(groups.collect())
    }

    async fn handle(cx: &RequestContext<'_>, request: ConsumerGroupDescribeRequest) -> ConsumerGroupDescribeResponse {
        let _permit = permit_for(cx, request.group_ids.len()).await;
        let mut outcomes = send_to_each_group(cx, request.group_ids, GroupRequest::Describe);
        let mut groups = Vec::new();
        let mut bytes = 0;
        while let Some((id, outcome)) = outcomes.next().await {
            let group = match outcome {
                Ok(_) if bytes >= FULL_RESPONSE_BYTES => failure(RESPONSE_FULL, None),
                Ok(GroupResponse::ConsumerGroupDescribed(description)) => {
                    let snapshot = cx.services.snapshot();
                    let permissions = cx.client.permissions(&snapshot);
                    let mut group = described(description, &snapshot.image, |topic| permissions.may_describe(topic));
                    if request.include_authorized_operations && group.error_code == 0 {
                        group.authorized_operations = permissions.operations(Resource::Group(&id));
                    }
                    bytes += group.compute_size(cx.version).unwrap_or_default();
                    group
                }
                // On this error clients go on to DescribeGroups.
                Ok(GroupResponse::Described(classic)) => {
                    let why = if classic.is_dead() { "the group does not exist" } else { "the group is a classic one" };
                    failure(ResponseError::GroupIdNotFound, Some(why))
                }
                Ok(other) => unexpected(&other),
                Err(error) => failure(error, None),
            };
            groups.push(group.with_group_id(id));
        }
        ConsumerGroupDescribeResponse::default().with_groups(groups)
    }
}

fn failure(error: ResponseError, message: Option<&'static str>) -> DescribedGroup {
    DescribedGroup::default().with_error_code(error.code()).with_error_message(message.map(Into::into))
}

fn described(
    group: ConsumerGroupDescription,
    image: &MetadataImage,
    is_visible: impl Fn(&str) -> bool,
) -> DescribedGroup {
    let members: Vec<_> = group.members.into_iter().map(|it| member(it, image, &is_visible)).collect();
    let assignments = members.iter().flat_map(|member| [&member.assignment, &member.target_assignment]);
    if !assignments.flat_map(|it| &it.topic_partitions).all(|topic| is_visible(&topic.topic_name)) {
        let why = "the group reads a topic that the caller may not describe";
        return failure(ResponseError::TopicAuthorizationFailed, Some(why));
    }
    DescribedGroup::default()
        .with_group_state(group.state.into())
        .with_group_epoch(group.epoch)
        .with_assignment_epoch(group.target_epoch)
        .with_assignor_name(group.assignor.name().into())
        .with_members(members)
}

/// A hidden topic that does not exist is left out of the subscription, so that its name is not given away.
fn member(member: ConsumerDescription, image: &MetadataImage, is_visible: impl Fn(&str) -> bool) -> Member {
    let metadata = member.metadata;
    let topics = metadata.topics.iter().filter(|topic| is_visible(topic));
    Member::default()
        .with_member_id(copy_text(&member.id))
        .with_instance_id(metadata.instance.as_deref().map(copy_text))
        .with_rack_id(metadata.rack.as_deref().map(copy_text))
        .with_member_epoch(member.epoch)
        .with_client_id(copy_text(&metadata.client.id))
        .with_client_host(copy_text(&metadata.client.host))
        .with_subscribed_topic_names(topics.map(|topic| copy_text(topic).into()).collect())
        .with_subscribed_topic_regex(Some(copy_text(metadata.pattern.as_deref().unwrap_or_default())))
        .with_assignment(assignment(&member.assigned, image))
        .with_target_assignment(assignment(&member.target, image))
        .with_member_type(if metadata.classic.is_some() { CLASSIC_MEMBER } else { CONSUMER_MEMBER })
}

fn assignment(partitions: &[PartitionId], image: &MetadataImage) -> Assignment {
    let topics = partitions.chunk_by(|a, b| a.topic == b.topic).filter_map(|partitions| {
        let topic = image.topics.get(&partitions[0].topic)?;
        let described =
            TopicPartitions::default().with_topic_id(topic.id.0).with_topic_name(copy_text(&topic.name).into());
        Some(described.with_partitions(partitions.iter().map(|partition| partition.index).collect()))
    });
    Assignment::default().with_topic_partitions(topics.collect())
}
