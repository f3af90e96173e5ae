//! ConsumerGroupHeartbeat is the one request with which a member of the consumer protocol (KIP-848) joins its group,
//! learns its partitions and leaves.

use std::collections::BTreeSet;
use std::sync::Arc;

use highwater_metadata::access::{Operation, Resource};
use highwater_metadata::display::{Excerpt, List};
use highwater_metadata::{FeatureLevel, PartitionId, TopicId};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::consumer_group_heartbeat_response::{Assignment, TopicPartitions};
use kafka_protocol::messages::{ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse};

use crate::api::catch_up::{LONG_CATCH_UP, SHORT_CATCH_UP};
use crate::api::convert::{copy_text, millis, text};
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::groups::{client_identity, identity, send_to_group, unexpected};
use crate::api::limits::check_name_count;
use crate::api::request::RequestContext;
use crate::api::transactions::close_abandoned;
use crate::error::AdminError;
use crate::group::state::{
    Assignor, ConsumerHeartbeat, ConsumerHeartbeatAnswer, GroupRequest, GroupResponse, JOIN_EPOCH, STATIC_LEAVE_EPOCH,
    TopicName, check_pattern,
};

/// From this version on, the client chooses its member id.
const OWN_MEMBER_ID_SINCE: i16 = 1;

pub struct ConsumerGroupHeartbeat;

impl Api for ConsumerGroupHeartbeat {
    type Request = ConsumerGroupHeartbeatRequest;

    const VERSIONS: Versions = Versions::new(0, 1);
    const ACCESS: Access = Access::PerResource(
        "Read on the group, and Describe on the topics that it names. A pattern matches only topics with Describe",
    );

    fn check_limits(_: &RequestContext<'_>, request: &ConsumerGroupHeartbeatRequest) -> Result<(), AdminError> {
        check_name_count(request.subscribed_topic_names.as_ref().map_or(0, Vec::len), "topics")
    }

    fn error_response(
        _: &ConsumerGroupHeartbeatRequest,
        _: i16,
        error: &mut ApiError,
    ) -> ConsumerGroupHeartbeatResponse {
        ConsumerGroupHeartbeatResponse::default().with_error_code(error.code).with_error_message(error.message())
    }

    async fn handle(cx: &RequestContext<'_>, request: ConsumerGroupHeartbeatRequest) -> ConsumerGroupHeartbeatResponse {
        match heartbeat(cx, request).await {
            Ok(answer) => ConsumerGroupHeartbeatResponse::default()
                .with_member_id(Some(copy_text(&answer.member)))
                .with_member_epoch(answer.epoch)
                .with_heartbeat_interval_ms(answer.interval.as_millis() as i32)
                .with_assignment(answer.assignment.as_deref().map(assignment)),
            Err(AdminError { error, message }) => ConsumerGroupHeartbeatResponse::default()
                .with_error_code(error.code())
                .with_error_message((!message.is_empty()).then(|| text(message))),
        }
    }
}

async fn heartbeat(
    cx: &RequestContext<'_>,
    request: ConsumerGroupHeartbeatRequest,
) -> Result<ConsumerHeartbeatAnswer, AdminError> {
    cx.client.require(Operation::Read, Resource::Group(&request.group_id))?;
    check_enabled(cx).await?;
    for topic in request.subscribed_topic_names.iter().flatten() {
        cx.client.require(Operation::Describe, Resource::Topic(topic))?;
    }
    check_fields(&request, cx.version).map_err(|problem| AdminError::new(ResponseError::InvalidRequest, problem))?;
    let heartbeat = convert(cx, &request)?;
    let is_missing = |topic: &TopicName| !cx.services.snapshot().image.topic_ids.contains_key(topic);
    if heartbeat.epoch == JOIN_EPOCH && heartbeat.topics.iter().flat_map(|topics| topics.iter()).any(is_missing) {
        // A topic that was just created would otherwise be assigned only a heartbeat later.
        cx.catch_up(SHORT_CATCH_UP).await;
    }
    match send_to_group(cx, &request.group_id, GroupRequest::ConsumerHeartbeat(Box::new(heartbeat))).await {
        Ok(GroupResponse::ConsumerHeartbeat(answer)) => Ok(answer),
        Ok(GroupResponse::CannotUpgrade(why)) => Err(AdminError::new(ResponseError::GroupIdNotFound, why)),
        Ok(GroupResponse::AbandonedConnection) => Err(AdminError::new(close_abandoned(cx), "")),
        Ok(other) => unexpected(&other),
        Err(error) => Err(AdminError::new(error, advice(error))),
    }
}

/// The API is advertised even while it is refused. Otherwise librdkafka would wait silently for a broker that has it.
async fn check_enabled(cx: &RequestContext<'_>) -> Result<(), AdminError> {
    let refuse = |why: &str| {
        Err(AdminError::new(ResponseError::UnsupportedVersion, format!("{why}; set group.protocol=classic")))
    };
    if !cx.services.groups.config().consumer.is_enabled {
        return refuse("the broker's group.coordinator.rebalance.protocols does not have consumer");
    }
    let has_level = || cx.services.snapshot().image.feature_level >= FeatureLevel::CONSUMER_GROUPS;
    if !has_level() {
        cx.catch_up(LONG_CATCH_UP).await;
    }
    if has_level() { Ok(()) } else { refuse("group.protocol=consumer works only once every node has been upgraded") }
}

fn check_fields(request: &ConsumerGroupHeartbeatRequest, version: i16) -> Result<(), &'static str> {
    let is_blank = |text: Option<&str>| text.is_some_and(|text| text.trim().is_empty());
    let is_joining = request.member_epoch == JOIN_EPOCH;
    let may_lack_id = is_joining && version < OWN_MEMBER_ID_SINCE && request.member_id.is_empty();
    let has_subscription = request.subscribed_topic_names.is_some() || request.subscribed_topic_regex.is_some();
    let owns_nothing = request.topic_partitions.as_ref().is_some_and(Vec::is_empty);
    let problems = [
        (is_blank(Some(&request.group_id)), "the group id is empty"),
        (is_blank(Some(&request.member_id)) && !may_lack_id, "the member id is empty"),
        (is_blank(request.instance_id.as_deref()), "the instance id is empty"),
        (is_blank(request.rack_id.as_deref()), "the rack is empty"),
        (request.member_epoch < STATIC_LEAVE_EPOCH, "the member epoch is below -2"),
        (request.member_epoch == STATIC_LEAVE_EPOCH && request.instance_id.is_none(), "epoch -2 needs an instance id"),
        (is_joining && request.rebalance_timeout_ms < 0, "a joining member must give its rebalance timeout"),
        (is_joining && !has_subscription, "a joining member must give its topics or a pattern"),
        (is_joining && !owns_nothing, "a joining member must give an empty list of partitions"),
    ];
    problems.into_iter().find(|(applies, _)| *applies).map_or(Ok(()), |(_, problem)| Err(problem))
}

fn convert(cx: &RequestContext<'_>, request: &ConsumerGroupHeartbeatRequest) -> Result<ConsumerHeartbeat, AdminError> {
    if let Some(pattern) = request.subscribed_topic_regex.as_deref() {
        check_pattern(pattern).map_err(|problem| {
            let message = format!("the pattern {} is not valid: {problem}", Excerpt(pattern));
            AdminError::new(ResponseError::InvalidRegularExpression, message)
        })?;
    }
    let topics = request.subscribed_topic_names.as_ref().map(|names| {
        names.iter().map(|name| name.as_str()).collect::<BTreeSet<_>>().into_iter().map(Arc::from).collect()
    });
    let owned = request.topic_partitions.as_ref().map(|topics| {
        let partitions = topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|&index| PartitionId { topic: TopicId(topic.topic_id), index })
        });
        let mut owned: Vec<_> = partitions.collect();
        owned.sort_unstable();
        owned
    });
    Ok(ConsumerHeartbeat {
        member: identity(&request.member_id, request.instance_id.as_deref()),
        epoch: request.member_epoch,
        connection: cx.client.id,
        client: client_identity(cx),
        rack: request.rack_id.as_deref().map(Arc::from),
        rebalance_timeout: (request.rebalance_timeout_ms >= 0).then(|| millis(request.rebalance_timeout_ms)),
        topics,
        pattern: request.subscribed_topic_regex.as_deref().map(Arc::from),
        assignor: request.server_assignor.as_deref().map(|name| assignor(cx, name)).transpose()?,
        owned,
    })
}

fn assignor(cx: &RequestContext<'_>, name: &str) -> Result<Assignor, AdminError> {
    let offered = &cx.services.groups.config().consumer.assignors;
    Assignor::named(name).filter(|assignor| offered.contains(assignor)).ok_or_else(|| {
        let names = List(offered.iter().map(|assignor| assignor.name()));
        let message = format!("there is no assignor {}; the broker has {names}", Excerpt(name));
        AdminError::new(ResponseError::UnsupportedAssignor, message)
    })
}

/// Returns the message for an error that a client shows to its application.
fn advice(error: ResponseError) -> &'static str {
    match error {
        ResponseError::UnreleasedInstanceId => "a member with this group.instance.id is still in the group",
        ResponseError::FencedInstanceId => "another member has taken over this group.instance.id",
        ResponseError::GroupMaxSizeReached => {
            "the member would exceed group.consumer.max.size or group.memory.max.bytes"
        }
        ResponseError::MessageTooLarge => "the member's subscription is too large to store",
        _ => "",
    }
}

fn assignment(partitions: &[PartitionId]) -> Assignment {
    let topics = partitions.chunk_by(|a, b| a.topic == b.topic).map(|partitions| {
        TopicPartitions::default()
            .with_topic_id(partitions[0].topic.0)
            .with_partitions(partitions.iter().map(|partition| partition.index).collect())
    });
    Assignment::default().with_topic_partitions(topics.collect())
}
