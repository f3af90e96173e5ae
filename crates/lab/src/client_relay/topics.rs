//! The topics that a request names. Newer fetches name them by id, so the relays note the ids that clients are told.

use std::collections::HashMap;

use bytes::Bytes;
use kafka_protocol::messages::*;
use parking_lot::Mutex;

use super::request::Request;

/// Once it has this many topics, the cache starts again, and fills as clients refresh their metadata.
const MAX_TOPICS: usize = 200_000;

/// The APIs whose requests [`MetadataCache::names_topic`] can look into.
pub(crate) const APIS_WITH_TOPICS: [ApiKey; 15] = [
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
];

/// What the brokers' Metadata responses have said.
#[derive(Debug, Default)]
pub(super) struct MetadataCache {
    topic_ids: Mutex<HashMap<String, u128>>,
    /// The latest response, without its topics.
    cluster: Mutex<MetadataResponse>,
}

impl MetadataCache {
    /// Takes note of a Metadata response, which comes without its size.
    pub fn learn(&self, response: Bytes, version: i16) {
        let Ok((_, mut response)) = highwater_wire::decode_response::<MetadataRequest>(response, version) else {
            return;
        };
        let mut topic_ids = self.topic_ids.lock();
        if topic_ids.len() > MAX_TOPICS {
            topic_ids.clear();
        }
        for topic in std::mem::take(&mut response.topics) {
            if let Some(name) = topic.name.filter(|_| !topic.topic_id.is_nil()) {
                topic_ids.insert(name.to_string(), topic.topic_id.as_u128());
            }
        }
        *self.cluster.lock() = response;
    }

    /// Returns a Metadata response that has the brokers and no topic.
    pub fn cluster(&self) -> MetadataResponse {
        self.cluster.lock().clone()
    }

    pub fn names_topic(&self, request: &Request, topic: &str) -> bool {
        let id = self.topic_ids.lock().get(topic).copied();
        let has_id = |other: u128| id == Some(other);
        let is = |name: &TopicName| name.as_str() == topic;
        macro_rules! any {
            ($message:ty, $list:ident, $test:expr) => {
                request.decode::<$message>().is_some_and(|request| request.$list.iter().any($test))
            };
        }
        match request.api() {
            Some(ApiKey::Produce) => any!(ProduceRequest, topic_data, |it| is(&it.name)),
            Some(ApiKey::Fetch) => any!(FetchRequest, topics, |it| is(&it.topic) || has_id(it.topic_id.as_u128())),
            Some(ApiKey::ListOffsets) => any!(ListOffsetsRequest, topics, |it| is(&it.name)),
            Some(ApiKey::Metadata) => any!(MetadataRequest, topics, |topics| {
                topics.iter().any(|it| it.name.as_ref().is_some_and(is) || has_id(it.topic_id.as_u128()))
            }),
            Some(ApiKey::OffsetCommit) => any!(OffsetCommitRequest, topics, |it| is(&it.name)),
            Some(ApiKey::OffsetFetch) => {
                any!(OffsetFetchRequest, topics, |topics| topics.iter().any(|it| is(&it.name)))
                    || any!(OffsetFetchRequest, groups, |group| group.topics.iter().flatten().any(|it| is(&it.name)))
            }
            Some(ApiKey::CreateTopics) => any!(CreateTopicsRequest, topics, |it| is(&it.name)),
            Some(ApiKey::DeleteTopics) => {
                any!(DeleteTopicsRequest, topic_names, is)
                    || any!(DeleteTopicsRequest, topics, |it| {
                        it.name.as_ref().is_some_and(is) || has_id(it.topic_id.as_u128())
                    })
            }
            Some(ApiKey::DeleteRecords) => any!(DeleteRecordsRequest, topics, |it| is(&it.name)),
            Some(ApiKey::OffsetForLeaderEpoch) => any!(OffsetForLeaderEpochRequest, topics, |it| is(&it.topic)),
            Some(ApiKey::AddPartitionsToTxn) => any!(AddPartitionsToTxnRequest, v3_and_below_topics, |it| is(&it.name)),
            Some(ApiKey::TxnOffsetCommit) => any!(TxnOffsetCommitRequest, topics, |it| is(&it.name)),
            Some(ApiKey::CreatePartitions) => any!(CreatePartitionsRequest, topics, |it| is(&it.name)),
            Some(ApiKey::OffsetDelete) => any!(OffsetDeleteRequest, topics, |it| is(&it.name)),
            Some(ApiKey::DescribeProducers) => any!(DescribeProducersRequest, topics, |it| is(&it.name)),
            _ => false,
        }
    }
}
