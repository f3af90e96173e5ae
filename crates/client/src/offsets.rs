//! ListOffsets requests for the log start, the log end, or the first offset at a timestamp.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{BrokerId, ListOffsetsRequest};
use tokio::time::{Instant, sleep, timeout_at};

use crate::cluster::{Cluster, SLOW_RESPONSE, Topics};
use crate::error::{Error, ErrorCode, check};
use crate::metadata::{Metadata, known};
use crate::partition::{TopicPartition, by_topic};

/// Later versions of ListOffsets are of no use without leader epochs, and old mock clusters of librdkafka garble them.
const LAST_VERSION_WITHOUT_EPOCHS: i16 = 3;

/// A place in a partition's log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OffsetSpec {
    /// The first offset that is still kept.
    Earliest,
    /// The offset that the next committed record will have: the high watermark. Under
    /// [`IsolationLevel::ReadCommitted`] it is the last stable offset.
    Latest,
    /// The first record whose timestamp is at or after this, in milliseconds since 1970; the end if there is none.
    Timestamp(i64),
}

/// Which records of transactions a consumer gets. The discriminants are those on the wire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IsolationLevel {
    /// All of them, as soon as they are replicated: also those of open and of aborted transactions.
    #[default]
    ReadUncommitted = 0,
    /// Those of committed transactions. Reading stops at the last stable offset, where the oldest open one begins.
    ReadCommitted = 1,
}

pub(crate) type Found = BTreeMap<TopicPartition, Result<i64, Error>>;

/// Looks offsets up, with retries. With `wait_for_leaders` off, an offline partition fails at once.
pub(crate) fn look_up<'a>(
    cluster: &'a Cluster,
    partitions: &'a [TopicPartition],
    spec: OffsetSpec,
    isolation: IsolationLevel,
    wait_for_leaders: bool,
) -> BoxFuture<'a, Found> {
    Box::pin(async move {
        let start = Instant::now();
        let allowed = cluster.config.api_timeout;
        let mut found = Found::new();
        let mut remaining: BTreeMap<_, Option<Error>> = partitions.iter().map(|each| (each.clone(), None)).collect();
        let attempts = async {
            while !remaining.is_empty() {
                let asked: Vec<_> = remaining.keys().cloned().collect();
                for (partition, result) in look_up_once(cluster, &asked, spec, isolation).await {
                    let offline = |error: &Error| error.code() == Some(ErrorCode::LEADER_NOT_AVAILABLE);
                    match result {
                        Err(error)
                            if cluster.is_worth_retrying(&error, start.elapsed())
                                && (wait_for_leaders || !offline(&error)) =>
                        {
                            remaining.insert(partition, Some(error));
                        }
                        result => {
                            remaining.remove(&partition);
                            found.insert(partition, result);
                        }
                    }
                }
                if !remaining.is_empty() {
                    sleep(cluster.config.retry_backoff).await;
                    cluster.rotate();
                }
            }
        };
        let _ = timeout_at(start + allowed, attempts).await;
        let late = |(partition, last)| (partition, Err(Error::timed_out("looking up an offset", allowed, last)));
        found.extend(remaining.into_iter().map(late));
        found
    })
}

/// Asks one broker, once, about partitions that it leads.
pub(crate) async fn ask_leader(
    cluster: &Cluster,
    metadata: &Metadata,
    broker: i32,
    partitions: &[TopicPartition],
    spec: OffsetSpec,
    isolation: IsolationLevel,
) -> Found {
    let list = async |timestamp| list_offsets(cluster, metadata, broker, partitions, timestamp, isolation).await;
    let answers = match spec {
        OffsetSpec::Earliest => list(-2).await,
        OffsetSpec::Latest => list(-1).await,
        OffsetSpec::Timestamp(time) => {
            // The end comes first, so that a record written between the two requests is not skipped.
            let mut ends = list(-1).await;
            let mut answers = list(time.max(0)).await;
            for (partition, answer) in answers.iter_mut().filter(|(_, answer)| matches!(answer, Ok(..0))) {
                *answer = ends.remove(partition).unwrap_or(Ok(-1));
            }
            answers
        }
    };
    let complete = |(partition, answer): (TopicPartition, Result<i64, Error>)| {
        let answer = answer.and_then(|offset| known(offset).ok_or_else(|| Error::left_out(&partition)));
        (partition, answer)
    };
    answers.into_iter().map(complete).collect()
}

/// Resolves once the metadata says that one of the partitions `has_moved`. This ends a wait for a frozen broker.
pub(crate) async fn partition_moves(
    cluster: &Cluster,
    partitions: &[TopicPartition],
    has_moved: impl Fn(&Metadata, &TopicPartition) -> bool,
) -> Error {
    let mut pause = SLOW_RESPONSE;
    let topics = topics_of(partitions);
    loop {
        sleep(std::mem::replace(&mut pause, cluster.config.retry_backoff)).await;
        cluster.rotate();
        let Ok(metadata) = cluster.refresh(Topics::existing(&topics)).await else { continue };
        if let Some(moved) = partitions.iter().find(|partition| has_moved(&metadata, partition)) {
            return Error::refused(ErrorCode::NOT_LEADER_OR_FOLLOWER, moved);
        }
    }
}

/// Resolves once the metadata names another leader than `broker` for one of the partitions.
pub(crate) async fn leadership_moves(cluster: &Cluster, broker: i32, partitions: &[TopicPartition]) -> Error {
    partition_moves(cluster, partitions, |metadata, partition| metadata.has_moved(partition, broker)).await
}

async fn look_up_once(
    cluster: &Cluster,
    partitions: &[TopicPartition],
    spec: OffsetSpec,
    isolation: IsolationLevel,
) -> Found {
    let metadata = match cluster.refresh(Topics::existing(&topics_of(partitions))).await {
        Ok(metadata) => metadata,
        Err(error) => return all_failed(partitions, &error),
    };
    let mut found = Found::new();
    let mut by_leader = BTreeMap::<i32, Vec<_>>::new();
    for partition in partitions {
        match metadata.leader(partition) {
            Ok(leader) => by_leader.entry(leader.id).or_default().push(partition.clone()),
            Err(error) => drop(found.insert(partition.clone(), Err(error))),
        }
    }
    let mut asking = Vec::new();
    for (broker, led) in by_leader {
        let metadata = &metadata;
        asking.push(async move {
            tokio::select! {
                found = ask_leader(cluster, metadata, broker, &led, spec, isolation) => found,
                error = leadership_moves(cluster, broker, &led) => all_failed(&led, &error),
            }
        });
    }
    found.extend(join_all(asking).await.into_iter().flatten());
    found
}

async fn list_offsets(
    cluster: &Cluster,
    metadata: &Metadata,
    broker: i32,
    partitions: &[TopicPartition],
    timestamp: i64,
    isolation: IsolationLevel,
) -> Found {
    let entries = partitions.iter().map(|partition| {
        let entry = ListOffsetsPartition::default()
            .with_partition_index(partition.partition)
            .with_current_leader_epoch(metadata.leader(partition).map_or(-1, |leader| leader.epoch))
            .with_timestamp(timestamp);
        (partition, entry)
    });
    let topics = by_topic(entries, |name, each| ListOffsetsTopic::default().with_name(name).with_partitions(each));
    let request = ListOffsetsRequest::default()
        .with_replica_id(BrokerId(-1))
        .with_isolation_level(isolation as i8)
        .with_topics(topics);
    let calling = async {
        let connection = cluster.shared(&metadata.target(broker)?).await?;
        let mut version = connection.version::<ListOffsetsRequest>()?;
        if partitions.iter().all(|partition| metadata.leader(partition).is_ok_and(|leader| leader.epoch < 0)) {
            version = version.min(LAST_VERSION_WITHOUT_EPOCHS);
        }
        connection.call_waiting(&request, version, Duration::ZERO).await
    };
    let response = match calling.await {
        Ok(response) => response,
        Err(error) => return all_failed(partitions, &error),
    };
    let mut found: Found = partitions.iter().map(|partition| (partition.clone(), Ok(-1))).collect();
    for topic in &response.topics {
        for answer in &topic.partitions {
            let partition = TopicPartition::new(topic.name.as_str(), answer.partition_index);
            if let Some(slot) = found.get_mut(&partition) {
                *slot = check(answer.error_code, &partition).map(|()| answer.offset);
            }
        }
    }
    found
}

pub(crate) fn all_failed<T>(
    partitions: &[TopicPartition],
    error: &Error,
) -> BTreeMap<TopicPartition, Result<T, Error>> {
    partitions.iter().map(|partition| (partition.clone(), Err(error.clone()))).collect()
}

pub(crate) fn topics_of<'a>(partitions: impl IntoIterator<Item = &'a TopicPartition>) -> Vec<Arc<str>> {
    let topics: BTreeSet<_> = partitions.into_iter().map(|partition| &partition.topic).collect();
    topics.into_iter().cloned().collect()
}
