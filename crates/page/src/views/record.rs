//! The One record view: a partition's latest records, and the leader's trace of their batches.

use highwater_metadata::query::{Answer, Query, TraceQuery, TraceReport};
use serde::Serialize;

use super::log::{self, LogView, Window};
use super::{ViewChoice, ViewSource};

const LISTED_RECORDS: u8 = 12;

#[derive(Serialize)]
pub(super) struct RecordView {
    #[serde(flatten)]
    latest: LogView,
    /// This begins at the chosen offset.
    chosen: Option<Window>,
    /// This is `None` if the broker does not lead.
    trace: Option<TraceReport>,
}

pub(super) async fn view(source: &ViewSource, choice: &ViewChoice) -> Option<RecordView> {
    let partition = (choice.topic.as_str(), choice.index);
    let latest = log::read(source, choice.broker, partition, None, LISTED_RECORDS).await?;
    let chosen = async { log::read(source, choice.broker, partition, Some(choice.offset?), 1).await?.window }.await;
    // The trace is asked for last, so that it knows of every record that is listed.
    let query = TraceQuery { topic: choice.topic.clone(), index: choice.index, keep: choice.offset };
    let Answer::Trace(trace) = source.ask(choice.broker, Query::Trace(query)).await? else { return None };
    Some(RecordView { latest, chosen, trace })
}
