//! The Log view: one replica's segments and records. The other views take their records from here too.

use highwater_client::producer::murmur2;
use highwater_metadata::query::{
    Answer, BatchReport, BytesPrefix, LogQuery, LogReport, LogWindow, Query, RecordReport, RecordStanding,
};
use highwater_metadata::{NodeId, Offset, ProducerId, Timestamp};
use serde::Serialize;

use super::{Records, ViewChoice, ViewSource};

const LISTED_RECORDS: u8 = 60;

#[derive(Serialize)]
pub(super) struct LogView {
    pub topic: String,
    pub index: i32,
    pub broker: NodeId,
    pub shows_records: bool,
    /// This has no window.
    pub log: LogReport,
    pub window: Option<Window>,
}

#[derive(Serialize)]
pub(super) struct Window {
    from: Offset,
    to: Offset,
    batches: Vec<BatchReport>,
    records: Vec<Record>,
    is_complete: bool,
}

#[derive(Serialize)]
struct Record {
    offset: Offset,
    time: Timestamp,
    producer_id: Option<ProducerId>,
    key: Option<String>,
    /// This is `None` for a key that is too long to have been read whole.
    key_hashes: Option<KeyHashes>,
    value: Option<String>,
    is_tombstone: bool,
    standing: RecordStanding,
    is_removable: bool,
    expires: Option<Timestamp>,
}

/// What the default partitioners of Java's client and of librdkafka make of a key.
#[derive(Serialize)]
pub(super) struct KeyHashes {
    murmur2: i32,
    crc32: u32,
}

pub(super) async fn view(source: &ViewSource, choice: &ViewChoice) -> Option<LogView> {
    read(source, choice.broker, (&choice.topic, choice.index), choice.offset, LISTED_RECORDS).await
}

pub(super) async fn read(
    source: &ViewSource,
    broker: NodeId,
    (topic, index): (&str, i32),
    from: Option<Offset>,
    limit: u8,
) -> Option<LogView> {
    let with_records = source.records == Records::Shown;
    let query = LogQuery { topic: topic.to_owned(), index, from, limit, with_records };
    let Answer::Log(Some(mut log)) = source.ask(broker, Query::Log(query)).await? else { return None };
    let window = log.window.take().map(|LogWindow { from, to, batches, records, is_complete }| Window {
        from,
        to,
        batches,
        records: records.into_iter().map(Record::from).collect(),
        is_complete,
    });
    Some(LogView { topic: topic.to_owned(), index, broker, shows_records: with_records, log: *log, window })
}

impl KeyHashes {
    pub fn of(key: &[u8]) -> Self {
        Self { murmur2: murmur2(key), crc32: crc32fast::hash(key) }
    }
}

impl From<RecordReport> for Record {
    fn from(report: RecordReport) -> Self {
        let RecordReport { offset, time, producer_id, key, value, standing, is_removable, expires } = report;
        let is_tombstone = key.is_some() && value.is_none();
        // A marker's key and value are the broker's own bytes.
        let [key, value] = [key, value].map(|it| it.filter(|_| standing != RecordStanding::Marker));
        Self {
            offset,
            time,
            producer_id,
            key_hashes: key.as_ref().filter(|key| key.bytes.len() == key.length).map(|key| KeyHashes::of(&key.bytes)),
            key: key.map(text),
            value: value.map(text),
            is_tombstone,
            standing,
            is_removable,
            expires,
        }
    }
}

fn text(BytesPrefix { bytes, length }: BytesPrefix) -> String {
    format!("{}{}", String::from_utf8_lossy(&bytes), if bytes.len() < length { "…" } else { "" })
}
