//! The Producer view: the latest batches and records in each of a topic's partitions.

use futures_util::future::join_all;
use highwater_metadata::query::{Answer, PartitionSummary, PartitionsQuery, Query};
use highwater_metadata::{NodeId, Offset};
use serde::Serialize;

use super::log::{self, KeyHashes, Window};
use super::{Records, ViewChoice, ViewSource};

/// The partitions are listed in pages of this many.
const LISTED_PARTITIONS: i32 = 8;
const LISTED_RECORDS: u8 = 12;
/// The partitioners are compared on these if the records have no keys to show.
const EXAMPLE_KEYS: [&str; 6] = ["ann", "bob", "cho", "dev", "eve", "fay"];

#[derive(Serialize)]
pub(super) struct ProducerView {
    topic: String,
    partition_count: usize,
    shows_records: bool,
    partitions: Vec<Partition>,
    examples: Vec<(&'static str, KeyHashes)>,
}

#[derive(Serialize)]
struct Partition {
    index: i32,
    leader: Option<NodeId>,
    /// This is `None` if the leader does not answer.
    end: Option<Offset>,
    window: Option<Window>,
}

pub(super) async fn view(source: &ViewSource, choice: &ViewChoice) -> Option<ProducerView> {
    let from = choice.index - choice.index % LISTED_PARTITIONS;
    let query =
        PartitionsQuery { topic: choice.topic.clone(), from, limit: LISTED_PARTITIONS as usize, troubled: false };
    let Answer::Partitions(page) = source.ask(choice.broker, Query::Partitions(query)).await? else { return None };
    let asking: Vec<_> = page.partitions.iter().map(|partition| read(source, &choice.topic, partition)).collect();
    Some(ProducerView {
        topic: choice.topic.clone(),
        partition_count: page.tally.partitions,
        shows_records: source.records == Records::Shown,
        partitions: join_all(asking).await,
        examples: EXAMPLE_KEYS.map(|key| (key, KeyHashes::of(key.as_bytes()))).into(),
    })
}

async fn read(source: &ViewSource, topic: &str, partition: &PartitionSummary) -> Partition {
    let PartitionSummary { index, leader, .. } = *partition;
    let view = async { log::read(source, leader?, (topic, index), None, LISTED_RECORDS).await }.await;
    Partition { index, leader, end: view.as_ref().map(|view| view.log.end), window: view.and_then(|view| view.window) }
}
