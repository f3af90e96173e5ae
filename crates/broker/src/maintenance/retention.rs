//! Drops what has outlived its time: old segments, and the state of silent producers.

use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::Fault;
use highwater_metadata::settings::keys;
use tokio::time::sleep;
use tracing::info;

use crate::context::{Context, wall_clock};
use crate::partition::Partition;

/// The bounds of the time between two looks for silent producers, which is otherwise a tenth of their time to live.
const SHORTEST_EXPIRY_CHECK: Duration = Duration::from_millis(100);
const LONGEST_EXPIRY_CHECK: Duration = Duration::from_secs(600);

pub async fn run(context: Arc<Context>) {
    sleep(context.settings.get(keys::LOG_INITIAL_TASK_DELAY_MS)).await;
    loop {
        let view = context.view();
        context.blocking(move || view.replicas().for_each(apply)).await;
        sleep(context.settings.get(keys::LOG_RETENTION_CHECK_INTERVAL_MS)).await;
    }
}

pub async fn expire_producers(context: Arc<Context>) {
    let lifetime = context.settings.get(keys::PRODUCER_ID_EXPIRATION_MS);
    loop {
        let (view, now) = (context.view(), wall_clock());
        let expire = move |partition: &Arc<Partition>| {
            partition.update(|state, _| state.log.expire_producers(now, lifetime));
        };
        context.blocking(move || view.replicas().for_each(expire)).await;
        sleep((lifetime / 10).clamp(SHORTEST_EXPIRY_CHECK, LONGEST_EXPIRY_CHECK)).await;
    }
}

/// Followers take the log start from their leader. One with a full disk hears from none, so it makes room by itself.
fn apply(partition: &Arc<Partition>) {
    partition.update(|state, _| {
        let full = state.fault == Some(Fault::DiskFull);
        if state.replica.leads().is_none() && !full {
            return;
        }
        let start = state.log.retention_start(wall_clock(), state.replica.high_watermark());
        if start > state.log.start() {
            info!("{partition} now starts at offset {start}, by retention");
            state.log.advance_start(start);
        }
        if full && state.log.flush_wanted() {
            partition.start_flush_on_full_disk(state);
        }
    });
}
