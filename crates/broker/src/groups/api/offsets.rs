//! OffsetCommit, OffsetFetch and OffsetDelete.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::Offset;
use highwater_metadata::access::{Operation, Resource};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_commit_response::{OffsetCommitResponsePartition, OffsetCommitResponseTopic};
use kafka_protocol::messages::offset_delete_response::{OffsetDeleteResponsePartition, OffsetDeleteResponseTopic};
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions, OffsetFetchResponseTopic,
    OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{
    OffsetCommitRequest, OffsetCommitResponse, OffsetDeleteRequest, OffsetDeleteResponse, OffsetFetchRequest,
    OffsetFetchResponse,
};
use kafka_protocol::protocol::Encodable;

use super::{FULL_RESPONSE_BYTES, RESPONSE_FULL, ask, code, identity, item_codes, text, turn_for, unexpected};
use crate::api::{Call, Freshness, PATIENTLY, by_topic};
use crate::groups::coordinator::{Answer, Commit, Fetched, Outcome, Position, Request, TopicName};

/// The partitions that a fetch names, each once however often it is repeated. `None` means all.
type Wanted = Option<BTreeMap<TopicName, BTreeSet<i32>>>;
type FetchedTopics = Vec<(TopicName, Vec<(i32, Fetched)>)>;

/// The first version of OffsetFetch that has UNSTABLE_OFFSET_COMMIT.
const UNSTABLE_SINCE: i16 = 7;

pub async fn offset_commit(call: &Call<'_>, request: OffsetCommitRequest) -> OffsetCommitResponse {
    let readable = readable(call, request.topics.iter().map(|topic| topic.name.as_str()));
    let is_behind =
        names_unknown_partition(call, &request, &readable) && call.catch_up(PATIENTLY).await == Freshness::Behind;
    let topics = request.topics.iter().zip(&readable).filter(|(_, readable)| **readable).map(|(topic, _)| {
        let positions = topic.partitions.iter().map(|partition| {
            let metadata = partition.committed_metadata.as_deref().filter(|metadata| !metadata.is_empty());
            let position = Position {
                offset: Offset(partition.committed_offset),
                leader_epoch: partition.committed_leader_epoch,
                metadata: metadata.map(Arc::from).unwrap_or_default(),
            };
            (partition.partition_index, position)
        });
        (topic.name.as_str().into(), positions.collect())
    });
    let commit = Commit {
        member: identity(&request.member_id, request.group_instance_id.as_deref()),
        generation: request.generation_id_or_member_epoch,
        retention: request.retention_time_ms.try_into().ok().map(Duration::from_millis),
        topics: topics.collect(),
    };
    let mut outcome = ask(call, &request.group_id, Request::Commit(commit)).await;
    if is_behind && let Ok(Answer::Each(results)) = &mut outcome {
        // Java's consumer takes an unknown topic for final.
        let unknown = results.iter_mut().filter(|result| **result == Err(ResponseError::UnknownTopicOrPartition));
        unknown.for_each(|result| *result = Err(ResponseError::CoordinatorLoadInProgress));
    }
    let mut next_code = partition_codes(outcome);
    let topics = request.topics.into_iter().zip(readable).map(|(topic, readable)| {
        let partitions = topic.partitions.iter().map(|it| {
            OffsetCommitResponsePartition::default()
                .with_partition_index(it.partition_index)
                .with_error_code(next_code(readable))
        });
        OffsetCommitResponseTopic::default().with_partitions(partitions.collect()).with_name(topic.name)
    });
    OffsetCommitResponse::default().with_topics(topics.collect())
}

pub async fn offset_fetch(call: &Call<'_>, request: OffsetFetchRequest) -> OffsetFetchResponse {
    if call.version < 8 {
        return fetch_for_one_group(call, request).await;
    }
    let _turn = turn_for(request.groups.len()).await;
    let (mut groups, mut seen) = (Vec::new(), BTreeSet::new());
    let mut bytes = 0;
    for group in request.groups.into_iter().filter(|group| seen.insert(group.group_id.clone())) {
        let topics =
            group.topics.map(|topics| wanted(topics.iter().map(|it| (it.name.as_str(), &it.partition_indexes))));
        let fetched = match bytes {
            ..FULL_RESPONSE_BYTES => fetch(call, &group.group_id, topics.clone(), request.require_stable).await,
            _ => Err(RESPONSE_FULL),
        };
        let response =
            OffsetFetchResponseGroup::default().with_group_id(group.group_id).with_error_code(code(&fetched));
        let fetched = fetched.unwrap_or_else(|error| refused_topics(call, topics, error));
        let response = response.with_topics(fetched.iter().map(topic_response).collect());
        let partitions: usize = response.topics.iter().map(|topic| size_of_val(&*topic.partitions)).sum();
        bytes += partitions + response.compute_size(call.version).unwrap_or_default();
        groups.push(response);
    }
    OffsetFetchResponse::default().with_groups(groups)
}

pub async fn offset_delete(call: &Call<'_>, request: OffsetDeleteRequest) -> OffsetDeleteResponse {
    let readable = readable(call, request.topics.iter().map(|topic| topic.name.as_str()));
    let topics = request.topics.iter().zip(&readable).filter(|(_, readable)| **readable).map(|(topic, _)| {
        (topic.name.as_str().into(), topic.partitions.iter().map(|partition| partition.partition_index).collect())
    });
    let outcome = ask(call, &request.group_id, Request::DeleteOffsets(topics.collect())).await;
    if outcome.is_err() {
        return OffsetDeleteResponse::default().with_error_code(code(&outcome));
    }
    let mut next_code = partition_codes(outcome);
    let topics = request.topics.into_iter().zip(readable).map(|(topic, readable)| {
        let partitions = topic.partitions.iter().map(|it| {
            OffsetDeleteResponsePartition::default()
                .with_partition_index(it.partition_index)
                .with_error_code(next_code(readable))
        });
        OffsetDeleteResponseTopic::default().with_partitions(partitions.collect()).with_name(topic.name)
    });
    OffsetDeleteResponse::default().with_topics(topics.collect())
}

/// The older form of the response, which has the same contents in other types.
async fn fetch_for_one_group(call: &Call<'_>, request: OffsetFetchRequest) -> OffsetFetchResponse {
    let topics = request.topics.map(|topics| wanted(topics.iter().map(|it| (it.name.as_str(), &it.partition_indexes))));
    let fetched = fetch(call, &request.group_id, topics.clone(), request.require_stable).await;
    let error_code = if call.version >= 2 { code(&fetched) } else { 0 };
    let fetched = fetched.unwrap_or_else(|error| refused_topics(call, topics, error));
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

/// What a fetch that has failed as a whole says about the partitions that it named.
fn refused_topics(call: &Call<'_>, topics: Wanted, error: ResponseError) -> FetchedTopics {
    let error = match error {
        // Version 1 has no error for the whole request.
        _ if call.version < 2 => error,
        // On this error librdkafka looks for the coordinator, but repeats the fetch only if a partition is unstable.
        ResponseError::NotCoordinator if call.version >= UNSTABLE_SINCE => ResponseError::UnstableOffsetCommit,
        _ => return Vec::new(),
    };
    let failed = |partitions: BTreeSet<i32>| partitions.into_iter().map(|index| (index, Err(error))).collect();
    topics.into_iter().flatten().map(|(topic, partitions)| (topic, failed(partitions))).collect()
}

/// A topic that the caller may not describe is refused if it was named, and left out if all were asked for.
async fn fetch(call: &Call<'_>, group: &str, mut topics: Wanted, stable: bool) -> Result<FetchedTopics, ResponseError> {
    let is_denied = |topic: &str| call.caller.require(Operation::Describe, Resource::Topic(topic)).is_err();
    let denied: Vec<_> = topics.iter_mut().flat_map(|all| all.extract_if(.., |topic, _| is_denied(topic))).collect();
    let mut fetched = match ask(call, group, Request::Fetch { topics, stable }).await? {
        Answer::Offsets(topics) => topics,
        other => unexpected(&other),
    };
    let view = call.context.view();
    fetched.retain(|(topic, _)| call.caller.access(&view).may_describe(topic));
    let refused = |index| (index, Err(ResponseError::TopicAuthorizationFailed));
    fetched.extend(denied.into_iter().map(|(topic, indexes)| (topic, indexes.into_iter().map(refused).collect())));
    Ok(fetched)
}

fn wanted<'a>(topics: impl Iterator<Item = (&'a str, &'a Vec<i32>)>) -> BTreeMap<TopicName, BTreeSet<i32>> {
    by_topic(topics.map(|(topic, partitions)| (topic.into(), partitions)))
}

fn names_unknown_partition(call: &Call<'_>, request: &OffsetCommitRequest, readable: &[bool]) -> bool {
    let view = call.context.view();
    request.topics.iter().zip(readable).filter(|(_, readable)| **readable).any(|(wanted, _)| {
        let topic = view.image.topic_named(&wanted.name);
        topic.is_none_or(|topic| wanted.partitions.iter().any(|it| topic.partition(it.partition_index).is_none()))
    })
}

/// Whether the caller may read each topic. The coordinator hears only of those that it may.
fn readable<'a>(call: &Call<'_>, topics: impl Iterator<Item = &'a str>) -> Vec<bool> {
    topics.map(|topic| call.caller.require(Operation::Read, Resource::Topic(topic)).is_ok()).collect()
}

/// The error code of each partition, given whether its topic is [`readable`].
fn partition_codes(outcome: Outcome) -> impl FnMut(bool) -> i16 {
    let group_denied = matches!(outcome, Err(ResponseError::GroupAuthorizationFailed));
    let mut next_code = item_codes(outcome);
    move |readable| if readable || group_denied { next_code() } else { ResponseError::TopicAuthorizationFailed.code() }
}

fn topic_response((topic, partitions): &(TopicName, Vec<(i32, Fetched)>)) -> OffsetFetchResponseTopics {
    let partitions = partitions.iter().map(|(index, fetched)| {
        let position = fetched.as_ref().ok().and_then(Option::as_ref).map(|committed| &committed.position);
        OffsetFetchResponsePartitions::default()
            .with_partition_index(*index)
            .with_committed_offset(position.map_or(-1, |position| position.offset.0))
            .with_committed_leader_epoch(position.map_or(-1, |position| position.leader_epoch))
            .with_metadata(Some(text(position.map_or("", |position| &position.metadata))))
            .with_error_code(code(fetched))
    });
    OffsetFetchResponseTopics::default().with_name(text(topic).into()).with_partitions(partitions.collect())
}
