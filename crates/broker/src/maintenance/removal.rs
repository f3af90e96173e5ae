//! Removes the files of deleted logs, and what was set aside from a deleted topic or long ago.

use std::sync::Arc;
use std::time::Duration;

use highwater_log::LogError;
use highwater_metadata::Timestamp;
use highwater_metadata::settings::keys;
use tokio::time::timeout;
use tracing::warn;

use crate::context::{Context, wall_clock};

/// The pause before a removal that failed is tried again.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub async fn run(context: Arc<Context>) {
    let mut last_failure = None;
    loop {
        let shared = context.clone();
        let failure = context.blocking(move || remove(&shared)).await.err().map(|error| error.to_string());
        if let Some(failure) = failure.as_ref().filter(|_| failure != last_failure) {
            warn!("{failure}; trying again every second");
        }
        last_failure = failure;
        let usual_pause = context.settings.get(keys::LOG_RETENTION_CHECK_INTERVAL_MS);
        let pause = if last_failure.is_some() { RETRY_INTERVAL } else { usual_pause };
        _ = timeout(pause, context.removal_due.notified()).await;
    }
}

/// It blocks.
fn remove(context: &Context) -> Result<(), LogError> {
    let image = context.view().image.clone();
    let (now, retention) = (wall_clock(), context.settings.get(keys::LOG_SET_ASIDE_RETENTION_MS));
    let age = |since: Timestamp| Duration::from_millis(u64::try_from(now.0 - since.0).unwrap_or(0));
    let deleted = context.storage.remove_deleted();
    let set_aside = context.storage.remove_set_aside(|topic, since| {
        image.deleted_topics.contains(topic) || retention.is_some_and(|retention| age(since) > retention)
    });
    deleted.and(set_aside)
}
