//! The effective settings of one topic.

use std::borrow::Cow;
use std::time::Duration;

use super::{ConfigMap, Key, Setting, Settings, ThrottledReplicas, Value, keys};

/// The value of `compression.type`, with the level that is set for that codec.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CompressionType {
    Producer,
    Uncompressed,
    Gzip(i32),
    Snappy,
    Lz4(i32),
    Zstd(i32),
}

/// Each field is the topic setting of that name. `None` means no limit.
#[derive(Clone, Debug, PartialEq)]
pub struct TopicSettings {
    /// Whether `cleanup.policy` has `delete`.
    pub delete: bool,
    /// Whether `cleanup.policy` has `compact`.
    pub compact: bool,
    pub retention: Option<Duration>,
    pub retention_bytes: Option<u64>,
    pub delete_retention: Duration,
    pub min_cleanable_dirty_ratio: f64,
    pub min_compaction_lag: Duration,
    pub max_compaction_lag: Option<Duration>,
    pub segment_bytes: u64,
    /// The value of `segment.ms`.
    pub segment_age: Duration,
    /// The value of `segment.jitter.ms`.
    pub segment_jitter: Duration,
    pub segment_index_bytes: usize,
    pub index_interval_bytes: u64,
    pub flush_messages: Option<u64>,
    /// The value of `flush.ms`.
    pub flush_interval: Option<Duration>,
    pub max_message_bytes: usize,
    pub compression: CompressionType,
    /// Whether `message.timestamp.type` is `LogAppendTime`.
    pub log_append_time: bool,
    pub timestamp_before_max: Option<Duration>,
    pub timestamp_after_max: Option<Duration>,
    /// Only the controller uses this. A leader uses the minimum in the partition's metadata.
    pub min_insync_replicas: usize,
    pub unclean_leader_election: bool,
    pub leader_throttled_replicas: ThrottledReplicas,
    pub follower_throttled_replicas: ThrottledReplicas,
}

impl TopicSettings {
    /// `dynamic` has a broker's [dynamic settings](crate::MetadataImage::dynamic_settings).
    pub fn resolve(topic: &ConfigMap, dynamic: &ConfigMap, node: &Settings) -> Self {
        let layers = Layers { topic, dynamic, node };
        let policy = layers.get(keys::LOG_CLEANUP_POLICY);
        let timestamp_difference = layers.get(keys::LOG_MESSAGE_TIMESTAMP_DIFFERENCE_MAX_MS);
        Self {
            delete: policy.iter().any(|item| item == "delete"),
            compact: policy.iter().any(|item| item == "compact"),
            retention: layers.get(keys::LOG_RETENTION_MS),
            retention_bytes: layers.get(keys::LOG_RETENTION_BYTES),
            delete_retention: layers.get(keys::LOG_CLEANER_DELETE_RETENTION_MS),
            min_cleanable_dirty_ratio: layers.get(keys::LOG_CLEANER_MIN_CLEANABLE_RATIO),
            min_compaction_lag: layers.get(keys::LOG_CLEANER_MIN_COMPACTION_LAG_MS),
            max_compaction_lag: layers.get(keys::LOG_CLEANER_MAX_COMPACTION_LAG_MS),
            segment_bytes: layers.get(keys::LOG_SEGMENT_BYTES),
            segment_age: layers.get(keys::LOG_ROLL_MS),
            segment_jitter: layers.get(keys::LOG_ROLL_JITTER_MS),
            segment_index_bytes: layers.get(keys::LOG_INDEX_SIZE_MAX_BYTES),
            index_interval_bytes: layers.get(keys::LOG_INDEX_INTERVAL_BYTES),
            flush_messages: layers.get(keys::LOG_FLUSH_INTERVAL_MESSAGES),
            flush_interval: layers.get(keys::LOG_FLUSH_INTERVAL_MS),
            max_message_bytes: layers.get(keys::MESSAGE_MAX_BYTES),
            compression: match layers.get(keys::COMPRESSION_TYPE).as_str() {
                "uncompressed" => CompressionType::Uncompressed,
                "gzip" => CompressionType::Gzip(layers.get(keys::COMPRESSION_GZIP_LEVEL)),
                "snappy" => CompressionType::Snappy,
                "lz4" => CompressionType::Lz4(layers.get(keys::COMPRESSION_LZ4_LEVEL)),
                "zstd" => CompressionType::Zstd(layers.get(keys::COMPRESSION_ZSTD_LEVEL)),
                _ => CompressionType::Producer,
            },
            log_append_time: layers.get(keys::LOG_MESSAGE_TIMESTAMP_TYPE) == "LogAppendTime",
            timestamp_before_max: layers.get(keys::LOG_MESSAGE_TIMESTAMP_BEFORE_MAX_MS).or(timestamp_difference),
            timestamp_after_max: layers.get(keys::LOG_MESSAGE_TIMESTAMP_AFTER_MAX_MS).or(timestamp_difference),
            min_insync_replicas: layers.get(keys::MIN_INSYNC_REPLICAS),
            unclean_leader_election: layers.get(keys::UNCLEAN_LEADER_ELECTION_ENABLE),
            leader_throttled_replicas: layers.get(keys::LEADER_REPLICATION_THROTTLED_REPLICAS),
            follower_throttled_replicas: layers.get(keys::FOLLOWER_REPLICATION_THROTTLED_REPLICAS),
        }
    }
}

impl Default for TopicSettings {
    fn default() -> Self {
        Self::resolve(&ConfigMap::new(), &ConfigMap::new(), &Settings::default())
    }
}

/// The sources of a setting's value, in order of precedence.
struct Layers<'a> {
    topic: &'a ConfigMap,
    dynamic: &'a ConfigMap,
    node: &'a Settings,
}

impl Layers<'_> {
    fn given(&self, row: &Setting) -> Option<Cow<'_, str>> {
        let on_topic = row.topic_name.and_then(|name| self.topic.get(name)).map(Cow::from);
        on_topic.or_else(|| row.given_in(self.dynamic)).or_else(|| row.given_in(&self.node.given))
    }

    fn get<T: Value>(&self, key: Key<T>) -> T {
        key.read(self.given(key.row).as_deref())
    }
}
