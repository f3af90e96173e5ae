//! Compacts this broker's replicas, one at a time, so that one budget bounds the memory of them all.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use highwater_log::{ReadError, Rewrite};
use highwater_metadata::Fault;
use highwater_metadata::settings::keys;
use tracing::{debug, warn};

use super::throttle::Throttle;
use super::{Maintenance, PartitionJobs};
use crate::replication::background_loop::Progress;
use crate::replication::partition::Partition;

/// This keeps a `log.cleaner.backoff.ms` of zero from spinning.
const MIN_BACKOFF: Duration = Duration::from_millis(10);
/// A pass that hangs keeps its memory, so only one may be left behind.
const THREADS: usize = 2;

pub async fn run(maintenance: Arc<Maintenance>) {
    if !maintenance.config.cleaner_enabled {
        return;
    }
    let jobs = PartitionJobs::new(&maintenance, THREADS);
    loop {
        let image = maintenance.snapshots.current().image.clone();
        let compacted: Vec<_> = {
            let snapshot = maintenance.snapshots.current();
            let topics = snapshot.topics.values().filter(|topic| topic.settings.compact);
            topics.flat_map(|topic| topic.replicas.iter().flatten()).map(|it| (it.clone(), ())).collect()
        };
        let has_cleaned = Arc::new(AtomicBool::new(false));
        let any = has_cleaned.clone();
        jobs.run(compacted, move |maintenance, partition, (), progress| {
            any.fetch_or(clean(maintenance, partition, progress), Ordering::Relaxed);
        })
        .await;
        if !has_cleaned.load(Ordering::Relaxed) {
            let backoff = maintenance.settings(&image).get(keys::LOG_CLEANER_BACKOFF_MS);
            maintenance.rest(backoff.max(MIN_BACKOFF), &image).await;
        }
    }
}

/// Runs a pass if one is due, and returns whether one was completed. This blocks.
fn clean(maintenance: &Maintenance, partition: &Arc<Partition>, progress: &Progress) -> bool {
    let job = partition.update(|state, _| {
        let leader_offsets = state.replica.leader_offsets(&state.log);
        let writable = matches!(state.fault, None | Some(Fault::Damaged { .. })) && state.replica.is_assigned();
        writable.then(|| {
            state.log.begin_clean(
                maintenance.shared.env.wall_clock(),
                leader_offsets.high_watermark,
                leader_offsets.min_flushed_offset,
            )
        })?
    });
    let Some(job) = job else { return false };
    let settings = maintenance.settings(&maintenance.snapshots.current().image);
    let throttle = Throttle::new(settings.get(keys::LOG_CLEANER_IO_MAX_BYTES_PER_SECOND), &maintenance.shared.env);
    // A replica may have been added, or wiped, since the pass began.
    let mut install = |mut rewrite: Rewrite| {
        partition.update(|state, _| {
            let min_flushed_offset = state.replica.leader_offsets(&state.log).min_flushed_offset;
            state.replica.is_assigned()
                && rewrite.purged_below() <= min_flushed_offset
                && state.log.install(&mut rewrite)
        })
    };
    let memory = settings.get(keys::LOG_CLEANER_DEDUPE_BUFFER_SIZE);
    match job.run(memory, &|bytes| throttle.pace(bytes, progress), &mut install) {
        Ok(Some(compacted)) => {
            debug!("{partition} has been compacted");
            partition.update(|state, _| state.log.finish_clean(compacted, maintenance.shared.env.wall_clock()));
            return true;
        }
        Ok(None) => {}
        Err(ReadError::Damaged { from, .. }) => partition.inspect(|state| state.log.request_scrub(from)),
        Err(error) if partition.inspect(|state| state.replica.is_assigned()) => {
            warn!("{partition} cannot be compacted now: {error}");
        }
        Err(_) => {}
    }
    false
}
