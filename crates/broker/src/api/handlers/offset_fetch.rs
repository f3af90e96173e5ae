//! OffsetFetch returns the committed offsets of one or more groups.

use std::collections::{BTreeMap, BTreeSet};

use highwater_metadata::TopicId;
use highwater_metadata::access::{Operation, Resource};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestGroup;
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions, OffsetFetchResponseTopic,
    OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{OffsetFetchRequest, OffsetFetchResponse};
use kafka_protocol::protocol::Encodable;

use crate::api::convert::{by_topic, copy_text};
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::groups::{
    FULL_RESPONSE_BYTES, RESPONSE_FULL, code, permit_for, send_to_group, topic_names, unexpected,
};
use crate::api::limits::check_name_count;
use crate::api::request::RequestContext;
use crate::error::AdminError;
use crate::group::state::{Fetched, GroupRequest, GroupResponse, MemberId, TopicName};

/// The first version of OffsetFetch that has UNSTABLE_OFFSET_COMMIT.
const UNSTABLE_SINCE: i16 = 7;
const TOPIC_IDS_SINCE: i16 = 10;

/// The partitions that a fetch names, each once however often it is repeated. `None` means all.
type Wanted = Option<BTreeMap<TopicName, BTreeSet<i32>>>;

type FetchedTopics = Vec<(TopicName, Vec<(i32, Fetched)>)>;

pub struct OffsetFetch;

impl Api for OffsetFetch {
    type Request = OffsetFetchRequest;

    const VERSIONS: Versions = Versions::new(1, 10);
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
            let response = match bytes {
                ..FULL_RESPONSE_BYTES if cx.version >= TOPIC_IDS_SINCE => {
                    fetch_by_id(cx, &group, request.require_stable).await
                }
                ..FULL_RESPONSE_BYTES => fetch_by_name(cx, &group, request.require_stable).await,
                _ => OffsetFetchResponseGroup::default().with_error_code(RESPONSE_FULL.code()),
            };
            let response = response.with_group_id(group.group_id);
            let partitions: usize = response.topics.iter().map(|topic| size_of_val(&*topic.partitions)).sum();
            bytes += partitions + response.compute_size(cx.version).unwrap_or_default();
            groups.push(response);
        }
        OffsetFetchResponse::default().with_groups(groups)
    }
}

async fn fetch_by_name(
    cx: &RequestContext<'_>,
    group: &OffsetFetchRequestGroup,
    stable: bool,
) -> OffsetFetchResponseGroup {
    let topics =
        group.topics.as_ref().map(|topics| wanted(topics.iter().map(|it| (it.name.as_str(), &it.partition_indexes))));
    let fetched = fetch(cx, &group.group_id, topics.clone(), stable, member(group)).await;
    let response = OffsetFetchResponseGroup::default().with_error_code(code(&fetched));
    let fetched = fetched.unwrap_or_else(|error| failed_topics(cx, topics, error));
    response.with_topics(fetched.iter().map(topic_response).collect())
}

async fn fetch_by_id(
    cx: &RequestContext<'_>,
    group: &OffsetFetchRequestGroup,
    stable: bool,
) -> OffsetFetchResponseGroup {
    let response = OffsetFetchResponseGroup::default();
    if let Err(denied) = cx.client.require(Operation::Describe, Resource::Group(&group.group_id)) {
        return response.with_error_code(ResponseError::from(denied).code());
    }
    let asked = by_topic(group.topics.iter().flatten().map(|it| (TopicId(it.topic_id), &it.partition_indexes)));
    let names = topic_names(cx, Operation::Describe, asked.keys().copied().collect()).await;
    if names.contains(&Err(ResponseError::CoordinatorLoadInProgress)) {
        return response.with_error_code(ResponseError::CoordinatorLoadInProgress.code());
    }
    let mut ids = BTreeMap::new();
    let mut known = BTreeMap::new();
    let mut refused = Vec::new();
    for ((id, partitions), name) in asked.into_iter().zip(names) {
        match name {
            Ok(name) => {
                ids.insert(name.clone(), id);
                known.insert(name, partitions);
            }
            Err(error) => refused.push((id, partitions.into_iter().map(|index| (index, Err(error))).collect())),
        }
    }
    let topics = group.topics.is_some().then_some(known);
    let fetched = fetch(cx, &group.group_id, topics.clone(), stable, member(group)).await;
    refused.retain(|_| fetched.is_ok());
    let response = response.with_error_code(code(&fetched));
    let snapshot = cx.services.snapshot();
    let fetched = fetched.unwrap_or_else(|error| failed_topics(cx, topics, error)).into_iter();
    let identified = fetched
        .filter_map(|(name, partitions)| Some((*ids.get(&name).or(snapshot.image.topic_ids.get(&name))?, partitions)));
    let topics = identified.chain(refused).map(|(id, mut partitions)| {
        // The topic may have been replaced since its id was looked up.
        for committed in partitions.iter_mut().filter_map(|(_, fetched)| fetched.as_mut().ok()) {
            committed.take_if(|committed| committed.topic_id != id);
        }
        topic_response(&(TopicName::default(), partitions)).with_topic_id(id.0)
    });
    response.with_topics(topics.collect())
}

/// Returns the member that asks, and its epoch. An admin client names none.
fn member(group: &OffsetFetchRequestGroup) -> Option<(MemberId, i32)> {
    let id = group.member_id.as_deref().unwrap_or_default();
    (!id.is_empty() || group.member_epoch >= 0).then(|| (id.into(), group.member_epoch))
}

/// Serves versions before 8, whose response has the same contents in other types.
async fn fetch_for_one_group(cx: &RequestContext<'_>, request: OffsetFetchRequest) -> OffsetFetchResponse {
    let topics = request.topics.map(|topics| wanted(topics.iter().map(|it| (it.name.as_str(), &it.partition_indexes))));
    let fetched = fetch(cx, &request.group_id, topics.clone(), request.require_stable, None).await;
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
    member: Option<(MemberId, i32)>,
) -> Result<FetchedTopics, ResponseError> {
    let is_denied = |topic: &str| cx.client.require(Operation::Describe, Resource::Topic(topic)).is_err();
    let denied: Vec<_> = topics.iter_mut().flat_map(|all| all.extract_if(.., |topic, _| is_denied(topic))).collect();
    let mut fetched = match send_to_group(cx, group, GroupRequest::Fetch { topics, stable, member }).await? {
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
