//! The JSON form of an image, in which the form of the topics depends on the feature level.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::MetadataImage;
use crate::{ConfigMap, PartitionList, SharedMap, StatePool, Timestamp, Topic, TopicId};

#[derive(Serialize)]
struct StoredImage<'a> {
    #[serde(flatten, serialize_with = "write_other_fields")]
    other_fields: &'a MetadataImage,
    #[serde(serialize_with = "write_topics")]
    topics: &'a MetadataImage,
}

#[derive(Serialize, Deserialize)]
struct StoredTopic {
    id: TopicId,
    name: Arc<str>,
    overrides: Arc<ConfigMap>,
    partitions: PartitionList,
    created: Timestamp,
}

impl Serialize for MetadataImage {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        StoredImage { other_fields: self, topics: self }.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for MetadataImage {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // This is the derived function, which `remote` makes an inherent one.
        Self::deserialize(deserializer)
    }
}

pub(super) fn read_topics<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<SharedMap<TopicId, Arc<Topic>>, D::Error> {
    let mut pool = StatePool::default();
    let stored = BTreeMap::<TopicId, StoredTopic>::deserialize(deserializer)?;
    let topics = stored.into_values().map(|StoredTopic { id, name, overrides, partitions, created }| {
        (id, Arc::new(Topic { id, name, overrides, partitions: partitions.expand(&mut pool), created }))
    });
    Ok(topics.collect())
}

fn write_other_fields<S: Serializer>(image: &&MetadataImage, serializer: S) -> Result<S::Ok, S::Error> {
    MetadataImage::serialize(image, serializer)
}

fn write_topics<S: Serializer>(image: &&MetadataImage, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(image.topics.values().map(|topic| {
        let Topic { id, name, overrides, partitions, created } = &**topic;
        let partitions = PartitionList::new(partitions, image.feature_level);
        (id, StoredTopic { id: *id, name: name.clone(), overrides: overrides.clone(), partitions, created: *created })
    }))
}
