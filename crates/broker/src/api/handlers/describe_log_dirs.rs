//! DescribeLogDirs returns the size of each replica on this broker, and the space on its disk.

use std::sync::Arc;

use highwater_metadata::access::Operation;
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::{DescribeLogDirsRequest, DescribeLogDirsResponse};

use crate::api::convert::{by_topic, text};
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::request::RequestContext;
use crate::api::services::ApiServices;
use crate::replication::LocalTopic;

pub struct DescribeLogDirs;

impl Api for DescribeLogDirs {
    type Request = DescribeLogDirsRequest;

    const VERSIONS: Versions = Versions::new(0, 5);
    const ACCESS: Access = Access::Cluster(Operation::Describe);

    fn error_response(_: &DescribeLogDirsRequest, _: i16, error: &mut ApiError) -> DescribeLogDirsResponse {
        DescribeLogDirsResponse::default().with_error_code(error.code)
    }

    async fn handle(cx: &RequestContext<'_>, request: DescribeLogDirsRequest) -> DescribeLogDirsResponse {
        let services = cx.services.clone();
        let snapshot = cx.services.snapshot();
        // Kafka lists every topic. Here a right on the cluster does not reveal the topics that the ACLs hide.
        let visible =
            snapshot.topics.values().filter(|local| cx.client.permissions(&snapshot).may_describe(&local.topic.name));
        let visible: Vec<_> = visible.cloned().collect();
        let directory = cx.services.env.blocking(move || describe_directory(&services, &visible, &request)).await;
        // Kafka cordons a directory to keep new replicas away from it.
        let is_cordoned = cx.version >= 5 && snapshot.image.is_drained(cx.services.node_id);
        DescribeLogDirsResponse::default().with_results(vec![directory.with_is_cordoned(is_cordoned)])
    }
}

/// This blocks.
fn describe_directory(
    services: &ApiServices,
    topics: &[Arc<LocalTopic>],
    request: &DescribeLogDirsRequest,
) -> DescribeLogDirsResult {
    let wanted = request.topics.as_ref().map(|all| by_topic(all.iter().map(|it| (it.topic.as_str(), &it.partitions))));
    let path = services.directory.path();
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
    let disk = services.env.fs.disk_space(path).ok();
    let bytes = |count: u64| count.try_into().unwrap_or(i64::MAX);
    DescribeLogDirsResult::default()
        .with_log_dir(text(std::path::absolute(path).as_deref().unwrap_or(path).to_string_lossy()))
        .with_topics(topics.collect())
        .with_total_bytes(disk.map_or(-1, |disk| bytes(disk.total)))
        .with_usable_bytes(disk.map_or(-1, |disk| bytes(disk.free)))
}
