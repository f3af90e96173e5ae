//! OffsetFetch returns the committed offsets of one or more groups.

use std::collections::{BTreeMap, BTreeSet};

use highwater_metadata::access::{Operation, Resource};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions, OffsetFetchResponseTopic,
    OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{OffsetFetchRequest, OffsetFetchResponse};
use kafka_protocol::protocol::Encodable;

use crate::api::convert::{by_topic, copy_text};
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::groups::{FULL_RESPONSE_BYTES, RESPONSE_FULL, code, permit_for, send_to_group, unexpected};
use crate::api::limits::check_name_count;
use crate::api::request::RequestContext;
use crate::error::AdminError;
use crate::group::state::{Fetched, GroupRequest, GroupResponse, TopicName};

/// The first version of OffsetFetch that has UNSTABLE_OFFSET_COMMIT.
const UNSTABLE_SINCE: i16 = 7;

/// The partitions that a fetch names, each once however often it is repeated. `None` means all.
type Wanted = Option<BTreeMap<TopicName, BTreeSet<i32>>>;

type FetchedTopics = Vec<(TopicName, Vec<(i32, Fetched)>)>;

pub struct OffsetFetch;

impl Api for OffsetFetch {
    type Request = OffsetFetchRequest;

    const VERSIONS: Versions = Versions::new(1, 9);
    const ACCESS: Access = Access::PerResource("Describe on the group, and Describe on the topic");

    fn check_limits(_: &RequestContext<'_>, request: &OffsetFetchRequest) -> Result<(), AdminError> {
        check_name_count(request.groups.len(), "groups")
    }

    fn error_response(request: &OffsetFetchRequest, _: i16, error: &mut ApiError) -> OffsetFetchResponse {
        let groups = request.groups.iter().map(|it| {
            OffsetFetchResponseGroup::default().with_group_id(it.group_id.clone()).with_error_code(error.code)
        });
        OffsetFetchResponse::default().with_groups(groups.collect())
    }

    async fn handle(cx: &RequestContext<'_>, request: OffsetFetchRequest) -> OffsetFetchResponse {
        if cx.version < 8 {
            return fetch_for_one_group(cx, request).await;
        }
        let _permit = permit_for(cx, request.groups.len()).await;
        let mut groups = Vec::new();
        let mut seen = BTreeSet::new();
        let mut bytes = 0;
        for group in request.groups.into_iter().filter(|group| seen.insert(group.group_id.clone())) {
            let topics =
                group.topics.map(|topics| wanted(topics.iter().map(|it| (it.name.as_str(), &it.partition_indexes))));
            let fetched = match bytes {
                ..FULL_RESPONSE_BYTES => fetch(cx, &group.group_id, topics.clone(), request.require_stable).await,
                _ => Err(RESPONSE_FULL),
            };
            let response =
                OffsetFetchResponseGroup::default().with_group_id(group.group_id).with_error_code(code(&fetched));
            let fetched = fetched.unwrap_or_else(|error| failed_topics(cx, topics, error));
            let response = response.with_topics(fetched.iter().map(topic_response).collect());
            let partitions: usize = response.topics.iter().map(|topic| size_of_val(&*topic.partitions)).sum();
            bytes += partitions + response.compute_size(cx.version).unwrap_or_default();
            groups.push(response);
        }
        OffsetFetchResponse::default().with_groups(groups)
    }
}

/// Serves versions before 8, whose response has the same contents in other types.
async fn fetch_for_one_group(cx: &RequestContext<'_>, request: OffsetFetchRequest) -> OffsetFetchResponse {
    let topics = request.topics.map(|topics| wanted(topics.iter().map(|it| (it.name.as_str(), &it.partition_indexes))));
    let fetched = fetch(cx, &request.group_id, topics.clone(), request.require_stable).await;
    let error_code = if cx.version >= 2 { code(&fetched) } else { 0 };
    let fetched = fetched.unwrap_or_else(|error| failed_topics(cx, topics, error));
    let topics = fetched.iter().map(topic_response).map(|topic| {
        let partitions = topic.partitions.into_iter().map(|partition| {
            OffsetFetchResponsePartition::default()
                .with_partition_index(partition.partition_index)
                .with_committed_offset(partition.committed_offset)
                .with_committed_leader_epoch(partition.committed_leader_epoch)
                .with_metadata(partition.metadata)
                .with_error_code(partition.error_code)
        });
        OffsetFetchResponseTopic::default().with_name(topic.name).with_partitions(partitions.collect())
    });
    OffsetFetchResponse::default().with_error_code(error_code).with_topics(topics.collect())
}

/// Returns the results for the named partitions of a request that failed as a whole.
fn failed_topics(cx: &RequestContext<'_>, topics: Wanted, error: ResponseError) -> FetchedTopics {
    let error = match error {
        // Version 1 has no error for the whole request.
        _ if cx.version < 2 => error,
        // On this error librdkafka looks for the coordinator, but repeats the fetch only if a partition is unstable.
        ResponseError::NotCoordinator if cx.version >= UNSTABLE_SINCE => ResponseError::UnstableOffsetCommit,
        _ => return Vec::new(),
    };
    let failed = |partitions: BTreeSet<i32>| partitions.into_iter().map(|index| (index, Err(error))).collect();
    topics.into_iter().flatten().map(|(topic, partitions)| (topic, failed(partitions))).collect()
}

/// A topic that the client may not describe is refused if it was named, and left out if all were asked for.
async fn fetch(
    cx: &RequestContext<'_>,
    group: &str,
    mut topics: Wanted,
    stable: bool,
) -> Result<FetchedTopics, ResponseError> {
    let is_denied = |topic: &str| cx.client.require(Operation::Describe, Resource::Topic(topic)).is_err();
    let denied: Vec<_> = topics.iter_mut().flat_map(|all| all.extract_if(.., |topic, _| is_denied(topic))).collect();
    let mut fetched = match send_to_group(cx, group, GroupRequest::Fetch { topics, stable }).await? {
        GroupResponse::Offsets(topics) => topics,
        other => unexpected(&other),
    };
    let snapshot = cx.services.snapshot();
    fetched.retain(|(topic, _)| cx.client.permissions(&snapshot).may_describe(topic));
    let refused = |index| (index, Err(ResponseError::TopicAuthorizationFailed));
    fetched.extend(denied.into_iter().map(|(topic, indexes)| (topic, indexes.into_iter().map(refused).collect())));
    Ok(fetched)
}

fn wanted<'a>(topics: impl Iterator<Item = (&'a str, &'a Vec<i32>)>) -> BTreeMap<TopicName, BTreeSet<i32>> {
    by_topic(topics.map(|(topic, partitions)| (topic.into(), partitions)))
}

fn topic_response((topic, partitions): &(TopicName, Vec<(i32, Fetched)>)) -> OffsetFetchResponseTopics {
    let partitions = partitions.iter().map(|(index, fetched)| {
        let position = fetched.as_ref().ok().and_then(Option::as_ref).map(|committed| &committed.position);
        OffsetFetchResponsePartitions::default()
            .with_partition_index(*index)
            .with_committed_offset(position.map_or(-1, |position| position.offset.0))
            .with_committed_leader_epoch(position.map_or(-1, |position| position.leader_epoch))
            .with_metadata(Some(copy_text(position.map_or("", |position| &position.metadata))))
            .with_error_code(code(fetched))
    });
    OffsetFetchResponseTopics::default().with_name(copy_text(topic).into()).with_partitions(partitions.collect())
}
