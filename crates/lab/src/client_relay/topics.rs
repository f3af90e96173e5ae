//! The topics that a request names. Newer versions name them by id, so the relays note the ids that clients are told.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use kafka_protocol::messages::*;
use parking_lot::Mutex;
use uuid::Uuid;

use super::request::Request;

/// Once it has this many topics, the cache starts again, and fills as clients refresh their metadata.
const MAX_TOPICS: usize = 200_000;

/// The APIs whose requests [`MetadataCache::names_topic`] can look into.
pub(crate) const APIS_WITH_TOPICS: [ApiKey; 16] = [
    ApiKey::Produce,
    ApiKey::Fetch,
    ApiKey::ListOffsets,
    ApiKey::Metadata,
    ApiKey::OffsetCommit,
    ApiKey::OffsetFetch,
    ApiKey::CreateTopics,
    ApiKey::DeleteTopics,
    ApiKey::DeleteRecords,
    ApiKey::OffsetForLeaderEpoch,
    ApiKey::AddPartitionsToTxn,
    ApiKey::TxnOffsetCommit,
    ApiKey::CreatePartitions,
    ApiKey::OffsetDelete,
    ApiKey::DescribeProducers,
    ApiKey::DescribeTopicPartitions,
];

/// What the brokers' Metadata responses have said.
#[derive(Debug, Default)]
pub(crate) struct MetadataCache {
    topic_names: Mutex<HashMap<Uuid, Arc<str>>>,
    /// The latest response, without its topics.
    cluster: Mutex<MetadataResponse>,
}

impl MetadataCache {
    /// Takes note of a Metadata response, which comes without its size.
    pub fn learn(&self, response: Bytes, version: i16) {
        let Ok((_, mut response)) = highwater_wire::decode_response::<MetadataRequest>(response, version) else {
            return;
        };
        let mut topic_names = self.topic_names.lock();
        if topic_names.len() > MAX_TOPICS {
            topic_names.clear();
        }
        for topic in std::mem::take(&mut response.topics) {
            if let Some(name) = topic.name.filter(|_| !topic.topic_id.is_nil()) {
                topic_names.entry(topic.topic_id).or_insert_with(|| name.as_str().into());
            }
        }
        *self.cluster.lock() = response;
    }

    /// Returns a Metadata response that has the brokers and no topic.
    pub fn cluster(&self) -> MetadataResponse {
        self.cluster.lock().clone()
    }

    /// Returns the name of a topic in a message that has its name or its id, unless no client has been told that id.
    pub fn topic_name(&self, name: &str, id: Uuid) -> Option<Arc<str>> {
        if id.is_nil() { Some(name.into()) } else { self.topic_names.lock().get(&id).cloned() }
    }

    pub(super) fn names_topic(&self, request: &Request, topic: &str) -> bool {
        let has_id = |id| self.topic_names.lock().get(&id).is_some_and(|name| **name == *topic);
        let is = |name: &TopicName| name.as_str() == topic;
        macro_rules! any {
            ($message:ty, $list:ident, $test:expr) => {
                request.decode::<$message>().is_some_and(|request| request.$list.iter().any($test))
            };
        }
        match request.api() {
            Some(ApiKey::Produce) => any!(ProduceRequest, topic_data, |it| is(&it.name) || has_id(it.topic_id)),
            Some(ApiKey::Fetch) => {
                request.fetch_session.iter().flat_map(|it| it.topics()).any(|(name, id)| name == topic || has_id(id))
                    || any!(FetchRequest, topics, |it| is(&it.topic) || has_id(it.topic_id))
            }
            Some(ApiKey::ListOffsets) => any!(ListOffsetsRequest, topics, |it| is(&it.name)),
            Some(ApiKey::Metadata) => any!(MetadataRequest, topics, |topics| {
                topics.iter().any(|it| it.name.as_ref().is_some_and(is) || has_id(it.topic_id))
            }),
            Some(ApiKey::OffsetCommit) => any!(OffsetCommitRequest, topics, |it| is(&it.name) || has_id(it.topic_id)),
            Some(ApiKey::OffsetFetch) => {
                any!(OffsetFetchRequest, topics, |topics| topics.iter().any(|it| is(&it.name)))
                    || any!(OffsetFetchRequest, groups, |group| {
                        group.topics.iter().flatten().any(|it| is(&it.name) || has_id(it.topic_id))
                    })
            }
            Some(ApiKey::CreateTopics) => any!(CreateTopicsRequest, topics, |it| is(&it.name)),
            Some(ApiKey::DeleteTopics) => {
                any!(DeleteTopicsRequest, topic_names, is)
                    || any!(DeleteTopicsRequest, topics, |it| {
                        it.name.as_ref().is_some_and(is) || has_id(it.topic_id)
                    })
            }
            Some(ApiKey::DeleteRecords) => any!(DeleteRecordsRequest, topics, |it| is(&it.name)),
            Some(ApiKey::OffsetForLeaderEpoch) => any!(OffsetForLeaderEpochRequest, topics, |it| is(&it.topic)),
            Some(ApiKey::AddPartitionsToTxn) => any!(AddPartitionsToTxnRequest, v3_and_below_topics, |it| is(&it.name)),
            Some(ApiKey::TxnOffsetCommit) => any!(TxnOffsetCommitRequest, topics, |it| is(&it.name)),
            Some(ApiKey::CreatePartitions) => any!(CreatePartitionsRequest, topics, |it| is(&it.name)),
            Some(ApiKey::OffsetDelete) => any!(OffsetDeleteRequest, topics, |it| is(&it.name)),
            Some(ApiKey::DescribeProducers) => any!(DescribeProducersRequest, topics, |it| is(&it.name)),
            Some(ApiKey::DescribeTopicPartitions) => any!(DescribeTopicPartitionsRequest, topics, |it| is(&it.name)),
            _ => false,
        }
    }
}
