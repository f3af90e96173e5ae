//! DescribeQuorum returns the state of the controllers' Raft log.

use std::time::Duration;

use highwater_metadata::MetadataOffset;
use highwater_metadata::access::Operation;
use highwater_metadata::protocol::{QuorumMember, QuorumStatus};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_quorum_response::{Listener, Node, PartitionData, ReplicaState, TopicData};
use kafka_protocol::messages::{DescribeQuorumRequest, DescribeQuorumResponse};

use crate::api::convert::text;
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::limits::check_name_count;
use crate::api::request::RequestContext;
use crate::api::services::ApiServices;
use crate::error::AdminError;

/// Kafka's name for the controllers' log, which has one partition.
const METADATA_TOPIC: &str = "__cluster_metadata";
const QUORUM_NODES_SINCE: i16 = 2;
/// This is long enough to outlast the election of a controller.
const QUORUM_TIMEOUT: Duration = Duration::from_secs(5);

pub struct DescribeQuorum;

impl Api for DescribeQuorum {
    type Request = DescribeQuorumRequest;

    const VERSIONS: Versions = Versions::new(0, 2);
    const ACCESS: Access = Access::Cluster(Operation::Describe);

    fn check_limits(_: &RequestContext<'_>, request: &DescribeQuorumRequest) -> Result<(), AdminError> {
        check_name_count(request.topics.iter().map(|it| it.partitions.len()).sum(), "partitions")
    }

    fn error_response(_: &DescribeQuorumRequest, _: i16, error: &mut ApiError) -> DescribeQuorumResponse {
        DescribeQuorumResponse::default().with_error_code(error.code).with_error_message(error.message())
    }

    async fn handle(cx: &RequestContext<'_>, request: DescribeQuorumRequest) -> DescribeQuorumResponse {
        let response = DescribeQuorumResponse::default().with_error_message(None);
        let is_metadata_log = matches!(&request.topics[..], [topic] if topic.topic_name.as_str() == METADATA_TOPIC
        && matches!(&topic.partitions[..], [partition] if partition.partition_index == 0));
        if !is_metadata_log {
            let unknown = PartitionData::default()
                .with_error_code(ResponseError::UnknownTopicOrPartition.code())
                .with_error_message(Some(text(format!("ask for partition 0 of {METADATA_TOPIC} alone"))));
            let topics = request.topics.iter().map(|topic| {
                let partitions =
                    topic.partitions.iter().map(|it| unknown.clone().with_partition_index(it.partition_index));
                TopicData::default().with_topic_name(topic.topic_name.clone()).with_partitions(partitions.collect())
            });
            return response.with_topics(topics.collect());
        }
        let Ok(status) = cx.services.controller.link.quorum(QUORUM_TIMEOUT).await else {
            let message = Some(text("no controller is active; a majority of the controllers must be up"));
            return response.with_error_code(ResponseError::RequestTimedOut.code()).with_error_message(message);
        };
        let log = TopicData::default()
            .with_topic_name(text(METADATA_TOPIC).into())
            .with_partitions(vec![to_wire(&status, cx.version)]);
        let nodes = if cx.version >= QUORUM_NODES_SINCE { voter_nodes(cx.services, &status) } else { Vec::new() };
        response.with_topics(vec![log]).with_nodes(nodes)
    }
}

fn to_wire(status: &QuorumStatus, version: i16) -> PartitionData {
    // Kafka's offsets point past the last entry.
    let end = |position: MetadataOffset| i64::try_from(position.0).map_or(i64::MAX, |index| index.saturating_add(1));
    let member = |member: &QuorumMember| {
        let last_heard = member.last_heard.map_or(-1, |time| time.0);
        let storage = member.storage.filter(|_| version >= QUORUM_NODES_SINCE).unwrap_or_default();
        ReplicaState::default()
            .with_replica_directory_id(storage.0)
            .with_replica_id(member.id.0.into())
            .with_log_end_offset(member.position.map_or(-1, end))
            .with_last_fetch_timestamp(last_heard)
            .with_last_caught_up_timestamp(if member.position >= Some(status.committed) { last_heard } else { -1 })
    };
    PartitionData::default()
        .with_error_message(None)
        .with_leader_id(status.leader.0.into())
        .with_leader_epoch(status.term.try_into().unwrap_or(i32::MAX))
        .with_high_watermark(end(status.committed))
        .with_current_voters(status.voters.iter().map(member).collect())
        .with_observers(status.observers.iter().map(member).collect())
}

fn voter_nodes(services: &ApiServices, status: &QuorumStatus) -> Vec<Node> {
    let name = &services.config.controller_listener;
    let listener = Listener::default().with_name(text(name.as_deref().unwrap_or("CONTROLLER")));
    let nodes = status.voters.iter().filter_map(|voter| {
        let address = voter.address.clone().or_else(|| services.controller.voters.address(voter.id))?;
        let listener = listener.clone().with_host(text(&*address.host)).with_port(address.port);
        Some(Node::default().with_node_id(voter.id.0.into()).with_listeners(vec![listener]))
    });
    nodes.collect()
}
