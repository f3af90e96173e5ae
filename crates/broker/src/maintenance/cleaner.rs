//! Compacts this broker's replicas, one at a time, so that one budget bounds the memory of them all.

use std::sync::Arc;
use std::time::Duration;

use highwater_log::{ReadError, Rewrite};
use highwater_metadata::Fault;
use highwater_metadata::settings::keys;
use tokio::time::sleep;
use tracing::{debug, warn};

use super::throttle::Throttle;
use crate::context::{Context, wall_clock};
use crate::partition::Partition;

/// Keeps a `log.cleaner.backoff.ms` of zero from spinning.
const SHORTEST_REST: Duration = Duration::from_millis(10);

pub async fn run(context: Arc<Context>) {
    if !context.settings.get(keys::LOG_CLEANER_ENABLE) {
        return;
    }
    loop {
        let compacted: Vec<_> = {
            let view = context.view();
            let topics = view.topics.values().filter(|topic| topic.settings.compact);
            topics.flat_map(|topic| topic.replicas.iter().flatten()).cloned().collect()
        };
        let shared = context.clone();
        let round = move || compacted.iter().filter(|partition| clean(&shared, partition)).count();
        if context.blocking(round).await == 0 {
            sleep(context.settings.get(keys::LOG_CLEANER_BACKOFF_MS).max(SHORTEST_REST)).await;
        }
    }
}

/// Runs a pass if one is due, and returns whether one was completed. It blocks.
fn clean(context: &Context, partition: &Arc<Partition>) -> bool {
    let job = partition.update(|state, _| {
        let marks = state.replica.marks(&state.log);
        let writable = matches!(state.fault, None | Some(Fault::Damaged { .. })) && state.replica.is_assigned();
        writable.then(|| state.log.begin_clean(wall_clock(), marks.high_watermark, marks.flushed_by_all))?
    });
    let Some(job) = job else { return false };
    let throttle = Throttle::new(context.settings.get(keys::LOG_CLEANER_IO_MAX_BYTES_PER_SECOND), &context.stopped);
    // A replica may have been added, or wiped, since the pass began.
    let mut install = |rewrite: Rewrite| {
        partition.update(|state, _| {
            let flushed_by_all = state.replica.marks(&state.log).flushed_by_all;
            state.replica.is_assigned() && rewrite.purged_below() <= flushed_by_all && state.log.install(rewrite)
        })
    };
    let memory = context.settings.get(keys::LOG_CLEANER_DEDUPE_BUFFER_SIZE);
    match job.run(memory, &|bytes| throttle.pace(bytes), &mut install) {
        Ok(Some(compacted)) => {
            debug!("{partition} has been compacted");
            partition.update(|state, _| state.log.finish_clean(compacted, wall_clock()));
            return true;
        }
        Ok(None) => {}
        Err(ReadError::Damaged { from, .. }) => partition.inspect(|state| state.log.suspect(from)),
        Err(error) if partition.inspect(|state| state.replica.is_assigned()) => {
            warn!("{partition} cannot be compacted now: {error}");
        }
        Err(_) => {}
    }
    false
}
