//! The consumer protocol: the subscriptions and assignments that consumers exchange through the coordinator.
//!
//! These bytes come from other clients, so every length is checked against what is left.

use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};

use crate::error::Error;
use crate::partition::{TopicPartition, by_topic};

/// The protocol type of a group of consumers.
pub(crate) const CONSUMER: &str = "consumer";

/// The subscription that a member sends to the group's leader.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Subscription {
    pub topics: Vec<Arc<str>>,
    /// The partitions that the member keeps reading during the rebalance.
    pub owned: Vec<TopicPartition>,
    /// The generation in which they were assigned, or -1.
    pub generation: i32,
}

impl Subscription {
    pub fn encode(&self) -> Bytes {
        let mut bytes = Vec::new();
        bytes.put_i16(2);
        bytes.put_i32(self.topics.len() as i32);
        self.topics.iter().for_each(|topic| put_string(&mut bytes, topic));
        // Java leaders from before version 2 look for the generation in the user data.
        bytes.put_i32(4);
        bytes.put_i32(self.generation);
        put_partitions(&mut bytes, &self.owned);
        bytes.put_i32(self.generation);
        bytes.into()
    }

    /// Decodes a subscription. Later versions only add fields at the end, which are ignored.
    pub fn decode(mut bytes: Bytes) -> Option<Self> {
        let version = bytes.try_get_i16().ok()?;
        let topics = (0..bytes.try_get_i32().ok()?).map(|_| get_string(&mut bytes)).collect::<Option<_>>()?;
        let mut subscription = Self { topics, owned: Vec::new(), generation: -1 };
        if version >= 1 {
            let length = usize::try_from(bytes.try_get_i32().ok()?).unwrap_or(0);
            // The Java client's user data is the generation, and librdkafka's ends with it.
            if let Some(generation) = bytes.get(..length)?.last_chunk() {
                subscription.generation = i32::from_be_bytes(*generation);
            }
            bytes.advance(length);
            subscription.owned = get_partitions(&mut bytes)?;
        }
        if version >= 2 {
            subscription.generation = bytes.try_get_i32().ok()?;
        }
        Some(subscription)
    }
}

pub(crate) fn encode_assignment(partitions: &[TopicPartition]) -> Bytes {
    let mut bytes = Vec::new();
    bytes.put_i16(0);
    put_partitions(&mut bytes, partitions);
    bytes.put_i32(0);
    bytes.into()
}

/// Decodes an assignment. Empty bytes mean no partitions, which is what a member gets if the leader left it out.
pub(crate) fn decode_assignment(mut bytes: Bytes) -> Result<Vec<TopicPartition>, Error> {
    if bytes.is_empty() {
        return Ok(Vec::new());
    }
    let assignment = bytes.try_get_i16().ok().and_then(|_version| get_partitions(&mut bytes));
    assignment.ok_or_else(|| Error::protocol("a group member's assignment is malformed"))
}

fn get_partitions(bytes: &mut Bytes) -> Option<Vec<TopicPartition>> {
    let mut partitions = Vec::new();
    for _ in 0..bytes.try_get_i32().ok()? {
        let topic = get_string(bytes)?;
        for _ in 0..bytes.try_get_i32().ok()? {
            partitions.push(TopicPartition::new(topic.clone(), bytes.try_get_i32().ok()?));
        }
    }
    Some(partitions)
}

fn get_string(bytes: &mut Bytes) -> Option<Arc<str>> {
    let length = usize::try_from(bytes.try_get_i16().ok()?).ok()?;
    let string = std::str::from_utf8(bytes.get(..length)?).ok()?.into();
    bytes.advance(length);
    Some(string)
}

fn put_partitions(bytes: &mut Vec<u8>, partitions: &[TopicPartition]) {
    let topics = by_topic(partitions.iter().map(|each| (each, each.partition)), |name, indexes| (name, indexes));
    bytes.put_i32(topics.len() as i32);
    for (name, indexes) in topics {
        put_string(bytes, &name);
        bytes.put_i32(indexes.len() as i32);
        indexes.into_iter().for_each(|index| bytes.put_i32(index));
    }
}

fn put_string(bytes: &mut Vec<u8>, string: &str) {
    bytes.put_i16(string.len() as i16);
    bytes.put_slice(string.as_bytes());
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::{ConsumerProtocolAssignment, ConsumerProtocolSubscription};
    use kafka_protocol::protocol::Decodable;

    use super::*;

    fn subscription() -> Subscription {
        Subscription { topics: vec!["a".into(), "b".into()], owned: vec![TopicPartition::new("b", 3)], generation: 9 }
    }

    #[test]
    fn another_implementation_reads_what_is_written() {
        let theirs = ConsumerProtocolSubscription::decode(&mut subscription().encode().slice(2..), 2).unwrap();
        assert_eq!(
            (theirs.topics.len(), &theirs.owned_partitions[0].partitions[..], theirs.generation_id),
            (2, &[3][..], 9)
        );
        let assignment = encode_assignment(&subscription().owned);
        let theirs = ConsumerProtocolAssignment::decode(&mut assignment.slice(2..), 0).unwrap();
        assert_eq!(theirs.assigned_partitions[0].partitions, [3]);
        assert_eq!(decode_assignment(assignment).unwrap(), subscription().owned);
    }

    #[test]
    fn a_subscription_that_is_cut_short_or_lies_about_a_count_is_refused() {
        let bytes = subscription().encode();
        assert_eq!(Subscription::decode(bytes.clone()), Some(subscription()));
        assert!((0..bytes.len()).all(|length| Subscription::decode(bytes.slice(..length)).is_none()));
        assert_eq!(Subscription::decode(Bytes::from_static(&[0, 0, 0x7f, 0xff, 0xff, 0xff])), None);
    }
}
