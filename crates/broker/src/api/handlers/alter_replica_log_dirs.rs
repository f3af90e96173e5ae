//! AlterReplicaLogDirs accepts the broker's one data directory, in which its replicas already are.

use std::path::Path;

use highwater_metadata::PartitionId;
use highwater_metadata::access::Operation;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_replica_log_dirs_response::{
    AlterReplicaLogDirPartitionResult, AlterReplicaLogDirTopicResult,
};
use kafka_protocol::messages::{AlterReplicaLogDirsRequest, AlterReplicaLogDirsResponse};

use crate::api::admin::recent_snapshot;
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::limits::check_name_count;
use crate::api::request::RequestContext;
use crate::error::AdminError;

pub struct AlterReplicaLogDirs;

impl Api for AlterReplicaLogDirs {
    type Request = AlterReplicaLogDirsRequest;

    const VERSIONS: Versions = Versions::new(0, 2);
    const ACCESS: Access = Access::Cluster(Operation::Alter);

    fn check_limits(_: &RequestContext<'_>, request: &AlterReplicaLogDirsRequest) -> Result<(), AdminError> {
        let topics = request.dirs.iter().flat_map(|directory| &directory.topics);
        check_name_count(topics.map(|topic| topic.partitions.len()).sum(), "partitions")
    }

    fn error_response(
        request: &AlterReplicaLogDirsRequest,
        _: i16,
        error: &mut ApiError,
    ) -> AlterReplicaLogDirsResponse {
        respond(request, |_, _, _| error.code)
    }

    async fn handle(cx: &RequestContext<'_>, request: AlterReplicaLogDirsRequest) -> AlterReplicaLogDirsResponse {
        let snapshot = recent_snapshot(cx.services).await;
        let own = cx.services.directory.path();
        let own = std::path::absolute(own).unwrap_or_else(|_| own.to_owned());
        respond(&request, |path, topic, index| {
            let id = snapshot.image.topic_named(topic).map(|topic| PartitionId { topic: topic.id, index });
            let partition = id.and_then(|id| snapshot.image.partition(id));
            if Path::new(path) != own {
                ResponseError::LogDirNotFound.code()
            } else if partition.is_some_and(|partition| partition.replicas.contains(&cx.services.node_id)) {
                0
            } else {
                // Kafka's tool repeats the request after this code, until the reassignment has created the replica.
                ResponseError::ReplicaNotAvailable.code()
            }
        })
    }
}

/// `code` gets the directory, the topic and the partition.
fn respond(request: &AlterReplicaLogDirsRequest, code: impl Fn(&str, &str, i32) -> i16) -> AlterReplicaLogDirsResponse {
    let topics = request.dirs.iter().flat_map(|directory| directory.topics.iter().map(move |topic| (directory, topic)));
    let results = topics.map(|(directory, topic)| {
        let partitions = topic.partitions.iter().map(|&index| {
            let result = AlterReplicaLogDirPartitionResult::default().with_partition_index(index);
            result.with_error_code(code(&directory.path, &topic.name, index))
        });
        AlterReplicaLogDirTopicResult::default()
            .with_topic_name(topic.name.clone())
            .with_partitions(partitions.collect())
    });
    AlterReplicaLogDirsResponse::default().with_results(results.collect())
}
