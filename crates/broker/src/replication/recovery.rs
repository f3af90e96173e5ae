//! Opens what a starting broker finds in its data directory.

use std::cmp::Reverse;
use std::sync::Arc;

use highwater_env::directory::DataDirectory;
use highwater_log::{Log, LogDirEntry, LogManager, LogManagerOptions};
use highwater_metadata::settings::TopicSettings;
use highwater_metadata::{BrokerEpoch, PartitionId};
use tracing::warn;

use super::checkpoint::{self, CleanShutdownFile, OffsetCheckpoint};
use crate::error::BrokerError;

/// What was in the data directory.
pub struct Recovered {
    pub storage: LogManager,
    pub logs: Vec<(PartitionId, LogDirEntry, Log)>,
    pub strays: Vec<LogDirEntry>,
    pub watermarks: OffsetCheckpoint,
    /// The registration that the last run ended cleanly, if it did.
    pub stopped_cleanly: Option<BrokerEpoch>,
}

/// Opens every log, and works out whether the last run stopped cleanly. This blocks.
pub fn recover(directory: &DataDirectory, options: LogManagerOptions) -> Result<Recovered, BrokerError> {
    let marker = CleanShutdownFile::take(directory)?;
    let storage = LogManager::new(directory.host().clone(), directory.path(), options)?;
    // Each log gets its topic's settings with the first image.
    let topic_settings = Arc::new(TopicSettings::default());
    let watermarks = checkpoint::read_watermarks(directory)?;
    let (mut found, strays): (Vec<_>, _) = storage.discover()?.into_iter().partition(|found| found.topic_id.is_some());
    for found in &mut found {
        let watermark = found.topic_id.and_then(|topic| watermarks.get(PartitionId { topic, index: found.index }));
        found.committed = watermark.unwrap_or_default().offset;
    }
    let logs = storage.open_all(found, &topic_settings, directory.host().wall_clock())?;
    let mut logs: Vec<_> = logs.into_iter().map(|(found, log)| (log.id(), found, log)).collect();
    // A copied directory may have the id of its original, and then the shorter of the two logs counts.
    logs.sort_by_cached_key(|(_, _, log)| Reverse(log.end()));
    let ends: OffsetCheckpoint = logs.iter().map(|(id, _, log)| (*id, log.log_end())).collect();
    let intact =
        |marker: &CleanShutdownFile| marker.ends.iter().all(|(id, end)| ends.get(id).unwrap_or_default().offset >= end);
    if marker.as_ref().is_some_and(|marker| !intact(marker)) {
        warn!("a log is shorter than it was at the last stop, so this start counts as one after a crash");
    }
    let stopped_cleanly = marker.filter(intact).map(|marker| marker.broker_epoch);
    Ok(Recovered { storage, logs, strays, watermarks, stopped_cleanly })
}
