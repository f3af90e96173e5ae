//! DescribeCluster, DescribeQuorum and DescribeLogDirs.

use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::Position;
use highwater_metadata::access::Resource;
use highwater_metadata::protocol::{QuorumMember, QuorumStatus};
use highwater_metadata::settings::keys;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::describe_quorum_response::{Listener, Node, PartitionData, ReplicaState, TopicData};
use kafka_protocol::messages::{
    DescribeClusterRequest, DescribeClusterResponse, DescribeLogDirsRequest, DescribeLogDirsResponse,
    DescribeQuorumRequest, DescribeQuorumResponse,
};

use super::metadata::admin_broker;
use super::{Call, OPERATIONS_NOT_ASKED, by_topic, text};
use crate::context::Context;
use crate::view::LocalTopic;

const BROKER_ENDPOINTS: i8 = 1;
const CONTROLLER_ENDPOINTS: i8 = 2;
/// Kafka's name for the controllers' log, which has one partition.
const METADATA_TOPIC: &str = "__cluster_metadata";
const QUORUM_NODES_SINCE: i16 = 2;
/// Long enough to outlast the election of a controller.
const QUORUM_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn describe_cluster(call: &Call<'_>, request: DescribeClusterRequest) -> DescribeClusterResponse {
    let refusal = |error: ResponseError, message: &str| {
        DescribeClusterResponse::default().with_error_code(error.code()).with_error_message(Some(text(message)))
    };
    match request.endpoint_type {
        BROKER_ENDPOINTS => {}
        CONTROLLER_ENDPOINTS => {
            return refusal(ResponseError::MismatchedEndpointType, "this is a broker; use it as a bootstrap server");
        }
        _ => return refusal(ResponseError::UnsupportedEndpointType, "there is no such type of endpoint"),
    }
    let view = call.context.view();
    let brokers = view.image.brokers.values().filter_map(|broker| {
        let address = call.caller.address_of(broker)?;
        let described = DescribeClusterBroker::default().with_broker_id(broker.id.0.into());
        let described = described.with_host(text(&*address.host)).with_port(address.port.into());
        Some(described.with_rack(broker.profile.rack.as_deref().map(text)))
    });
    let asked = request.include_cluster_authorized_operations;
    let operations = if asked { call.caller.access(&view).operations(Resource::Cluster) } else { OPERATIONS_NOT_ASKED };
    DescribeClusterResponse::default()
        .with_error_message(None)
        .with_cluster_id(text(view.image.cluster_id.as_deref().unwrap_or_default()))
        .with_controller_id(admin_broker(call, &view).0.into())
        .with_brokers(brokers.collect())
        .with_cluster_authorized_operations(operations)
}

pub async fn describe_quorum(call: &Call<'_>, request: DescribeQuorumRequest) -> DescribeQuorumResponse {
    let response = DescribeQuorumResponse::default().with_error_message(None);
    let is_metadata_log = matches!(&request.topics[..], [topic] if topic.topic_name.as_str() == METADATA_TOPIC
        && matches!(&topic.partitions[..], [partition] if partition.partition_index == 0));
    if !is_metadata_log {
        let unknown = PartitionData::default()
            .with_error_code(ResponseError::UnknownTopicOrPartition.code())
            .with_error_message(Some(text(format!("ask for partition 0 of {METADATA_TOPIC} alone"))));
        let topics = request.topics.iter().map(|topic| {
            let partitions = topic.partitions.iter().map(|it| unknown.clone().with_partition_index(it.partition_index));
            TopicData::default().with_topic_name(topic.topic_name.clone()).with_partitions(partitions.collect())
        });
        return response.with_topics(topics.collect());
    }
    let Ok(status) = call.context.link.quorum(QUORUM_TIMEOUT).await else {
        let message = Some(text("no controller is active; a majority of the controllers must be up"));
        return response.with_error_code(ResponseError::RequestTimedOut.code()).with_error_message(message);
    };
    let log = TopicData::default().with_topic_name(text(METADATA_TOPIC).into()).with_partitions(vec![to_wire(&status)]);
    let nodes = if call.version >= QUORUM_NODES_SINCE { voter_nodes(call.context) } else { Vec::new() };
    response.with_topics(vec![log]).with_nodes(nodes)
}

pub async fn describe_log_dirs(call: &Call<'_>, request: DescribeLogDirsRequest) -> DescribeLogDirsResponse {
    let (context, view) = (call.context.clone(), call.context.view());
    // Kafka lists every topic. Here a right on the cluster does not show those that the rules hide.
    let visible = view.topics.values().filter(|local| call.caller.access(&view).may_describe(&local.topic.name));
    let visible: Vec<_> = visible.cloned().collect();
    let directory = call.context.blocking(move || describe_directory(&context, &visible, &request)).await;
    DescribeLogDirsResponse::default().with_results(vec![directory])
}

fn to_wire(status: &QuorumStatus) -> PartitionData {
    // Kafka's offsets point past the last entry.
    let end = |position: Position| i64::try_from(position.0).map_or(i64::MAX, |index| index.saturating_add(1));
    let member = |member: &QuorumMember| {
        let last_heard = member.last_heard.map_or(-1, |time| time.0);
        ReplicaState::default()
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

fn voter_nodes(context: &Context) -> Vec<Node> {
    let name = context.settings.get(keys::CONTROLLER_LISTENER_NAMES).into_iter().next();
    let listener = Listener::default().with_name(text(name.as_deref().unwrap_or("CONTROLLER")));
    let nodes = context.voters.iter().map(|(id, address)| {
        let listener = listener.clone().with_host(text(&*address.host)).with_port(address.port);
        Node::default().with_node_id(id.0.into()).with_listeners(vec![listener])
    });
    nodes.collect()
}

/// It blocks.
fn describe_directory(
    context: &Context,
    topics: &[Arc<LocalTopic>],
    request: &DescribeLogDirsRequest,
) -> DescribeLogDirsResult {
    let wanted = request.topics.as_ref().map(|all| by_topic(all.iter().map(|it| (it.topic.as_str(), &it.partitions))));
    let path = context.directory.path();
    let topics = topics.iter().filter_map(|local| {
        let name = &*local.topic.name;
        let wanted = if let Some(wanted) = &wanted { Some(wanted.get(name)?) } else { None };
        let replicas = local.replicas.iter().flatten();
        let replicas = replicas.filter(|it| wanted.is_none_or(|wanted| wanted.contains(&it.id.index)));
        let partitions = replicas.map(|replica| {
            let size = replica.inspect(|state| state.log.size()).try_into().unwrap_or(i64::MAX);
            DescribeLogDirsPartition::default().with_partition_index(replica.id.index).with_partition_size(size)
        });
        let topic = DescribeLogDirsTopic::default().with_name(text(name).into()).with_partitions(partitions.collect());
        (!topic.partitions.is_empty()).then_some(topic)
    });
    let disk = rustix::fs::statvfs(path).ok();
    let bytes = |blocks: fn(&rustix::fs::StatVfs) -> u64| {
        disk.as_ref().map_or(-1, |disk| blocks(disk).saturating_mul(disk.f_frsize).try_into().unwrap_or(i64::MAX))
    };
    DescribeLogDirsResult::default()
        .with_log_dir(text(std::path::absolute(path).as_deref().unwrap_or(path).to_string_lossy()))
        .with_topics(topics.collect())
        .with_total_bytes(bytes(|disk| disk.f_blocks))
        .with_usable_bytes(bytes(|disk| disk.f_bavail))
}
