//! What a replica says about its segments and records, and about what retention and compaction will do to them.

use serde::{Deserialize, Serialize};

use crate::{Offset, ProducerId, Timestamp};

/// This needs DescribeConfigs on the topic, because the answer shows its settings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LogQuery {
    pub topic: String,
    pub index: i32,
    /// Where the window begins. Without this, it holds the end of the log.
    pub from: Option<Offset>,
    /// How many records, and how many batches, the window has at most.
    pub limit: u8,
    /// Whether the window has records, which needs Read on the topic. Otherwise it has only batches.
    pub with_records: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LogReport {
    pub time: Timestamp,
    pub start: Offset,
    pub end: Offset,
    pub high_watermark: Offset,
    pub size_bytes: u64,
    pub segment_bytes: u64,
    pub segment_ms: u64,
    pub segment_count: usize,
    /// The oldest segments, the newest, and those around the window's.
    pub segments: Vec<SegmentReport>,
    /// This is set if `cleanup.policy` has `delete`.
    pub retention: Option<RetentionReport>,
    /// This is set if `cleanup.policy` has `compact`.
    pub compaction: Option<CompactionReport>,
    /// The indexes of the segment that holds [`LogQuery::from`], or of the active one, if they could be read.
    pub index: Option<IndexReport>,
    /// This is `None` if the records could not be read.
    pub window: Option<LogWindow>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SegmentReport {
    /// Its place in the log, from 0.
    pub number: usize,
    pub base: Offset,
    pub next: Offset,
    pub size_bytes: u64,
    /// The time of its newest record, which is what retention goes by.
    pub newest: Timestamp,
    pub compaction: Option<SegmentCompaction>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SegmentCompaction {
    Clean,
    /// The next pass takes it in for the first time.
    Dirty,
    /// It, or one before it, is younger than `min.compaction.lag.ms`.
    Young,
    /// It reaches past the last stable offset.
    Unstable,
    /// Damage keeps the cleaner from the whole log.
    Blocked,
    Active,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RetentionReport {
    pub ms: Option<u64>,
    pub bytes: Option<u64>,
    /// The log start that a check would set now.
    pub next_start: Offset,
    pub check_interval_ms: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CompactionReport {
    /// `log.cleaner.enable`.
    pub is_enabled: bool,
    /// A pass that began now would end here.
    pub cleanable_end: Offset,
    /// The share of the bytes up to there that no pass has seen.
    pub dirty_ratio: f64,
    pub min_dirty_ratio: f64,
    pub min_lag_ms: u64,
    pub delete_retention_ms: u64,
    pub is_due: bool,
}

/// The first entries of a segment's indexes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct IndexReport {
    pub base: Offset,
    pub interval_bytes: u64,
    pub offset_count: usize,
    /// A batch's last offset, and the batch's position in the file.
    pub offsets: Vec<(Offset, u64)>,
    pub time_count: usize,
    pub times: Vec<(Timestamp, Offset)>,
}

/// What a log holds between two offsets.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LogWindow {
    pub from: Offset,
    pub to: Offset,
    pub batches: Vec<BatchReport>,
    /// These are all below the high watermark, as those that a consumer gets are.
    pub records: Vec<RecordReport>,
    /// Whether every later record was read too. If not, one that seems the latest of its key may not be.
    pub is_complete: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct BatchReport {
    pub base: Offset,
    pub next: Offset,
    pub size_bytes: u64,
    /// Whether its records are among the window's.
    pub is_read: bool,
    pub is_marker: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RecordReport {
    pub offset: Offset,
    pub time: Timestamp,
    pub producer_id: Option<ProducerId>,
    pub key: Option<BytesPrefix>,
    pub value: Option<BytesPrefix>,
    pub standing: RecordStanding,
    /// Whether the cleaner removes it when it takes the segments that are closed now.
    pub is_removable: bool,
    /// When a tombstone that the cleaner has seen may go.
    pub expires: Option<Timestamp>,
}

/// The first bytes of a key or a value, and the length of the whole.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BytesPrefix {
    pub bytes: Vec<u8>,
    pub length: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum RecordStanding {
    Latest,
    /// The record at this offset is the next with the same key.
    Replaced {
        by: Offset,
    },
    Keyless,
    /// Its transaction has not ended.
    Open,
    Aborted,
    Marker,
}
