//! Removes the files of deleted logs, and what was set aside from a deleted topic or long ago.

use std::sync::Arc;
use std::time::Duration;

use highwater_log::LogError;
use highwater_metadata::Timestamp;
use tokio::time::timeout;
use tracing::warn;

use super::Maintenance;

/// The pause before a removal that failed is tried again.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub async fn run(maintenance: Arc<Maintenance>) {
    let mut last_failure = None;
    loop {
        let failure = maintenance.blocking(remove).await.err().map(|error| error.to_string());
        if let Some(failure) = failure.as_ref().filter(|_| failure != last_failure) {
            warn!("{failure}; trying again every second");
        }
        last_failure = failure;
        let usual_pause = maintenance.config.retention_check_interval;
        let pause = if last_failure.is_some() { RETRY_INTERVAL } else { usual_pause };
        _ = timeout(pause, maintenance.shared.removal_due.notified()).await;
    }
}

/// This blocks.
fn remove(maintenance: &Maintenance) -> Result<(), LogError> {
    let image = maintenance.snapshots.current().image.clone();
    let now = maintenance.shared.env.wall_clock();
    let retention = maintenance.config.set_aside_retention;
    let age = |since: Timestamp| Duration::from_millis(u64::try_from(now.0 - since.0).unwrap_or(0));
    let deleted = maintenance.shared.storage.remove_deleted();
    let set_aside = maintenance.shared.storage.remove_set_aside(|topic, since| {
        image.deleted_topics.contains(topic) || retention.is_some_and(|retention| age(since) > retention)
    });
    deleted.and(set_aside)
}
