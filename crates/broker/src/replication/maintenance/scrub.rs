//! Looks for damage: in every segment after the start and periodically, and at once where a read has met some.

use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::Offset;
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::throttle::Throttle;
use super::{Maintenance, PartitionJobs};
use crate::replication::background_loop::Progress;
use crate::replication::partition::Partition;

/// The shortest pause between two checks of suspects. A longer check is followed by a pause as long as itself, so that
/// a segment which readers keep stumbling over cannot take the whole disk.
const SUSPECT_PAUSE: Duration = Duration::from_millis(100);
const THREADS: usize = 8;

/// Scrubs every log up to its current end, so that a pass ends however fast the logs grow.
pub async fn scrub_periodically(maintenance: Arc<Maintenance>) {
    let Some(interval) = maintenance.config.scrub_interval else { return };
    let jobs = PartitionJobs::new(&maintenance, THREADS);
    let throttle = Arc::new(Throttle::new(maintenance.config.scrub_bytes_per_second as f64, &maintenance.shared.env));
    for pass in 0_u64.. {
        let end_of = |partition: &Arc<Partition>| (partition.clone(), partition.inspect(|state| state.log.end()));
        let logs = maintenance.blocking(move |it| it.snapshots.current().replicas().map(end_of).collect()).await;
        let throttle = throttle.clone();
        jobs.run(logs, move |maintenance, partition, end, progress| {
            // Before the first pass, recovery has just checked the small files.
            if pass > 0 && partition.inspect(|state| state.log.small_files()).are_intact().is_ok_and(|sound| !sound) {
                partition.update(|state, _| state.log.rewrite_small_files());
            }
            let mut next = Some(Offset(0));
            while let Some(from) = next.filter(|&from| from < end && !maintenance.shared.env.stopped.is_cancelled()) {
                next = scrub_segment(partition, from, &throttle, progress);
            }
        })
        .await;
        sleep(interval.max(Duration::from_millis(100))).await;
    }
}

pub async fn check_suspects(maintenance: Arc<Maintenance>) {
    let jobs = PartitionJobs::new(&maintenance, THREADS);
    loop {
        maintenance.shared.storage.scrub_requested().await;
        let began = Instant::now();
        let snapshot = maintenance.snapshots.current();
        let requests = maintenance.shared.storage.take_scrub_requests().into_iter();
        let suspects = requests.filter_map(|(id, base)| Some((snapshot.replica(id)?.clone(), base))).collect();
        drop(snapshot);
        jobs.run(suspects, |maintenance, partition, base, progress| {
            scrub_segment(partition, base, &Throttle::new(f64::INFINITY, &maintenance.shared.env), progress);
        })
        .await;
        sleep(began.elapsed().max(SUSPECT_PAUSE)).await;
    }
}

/// Checks the first segment that ends after `from`, if there is one, and returns where it ends. This blocks.
fn scrub_segment(partition: &Arc<Partition>, from: Offset, throttle: &Throttle, progress: &Progress) -> Option<Offset> {
    loop {
        let job = partition.inspect(|state| state.log.begin_scrub(from))?;
        let next = job.next_offset();
        match job.run(&|bytes| throttle.pace(bytes, progress)) {
            Ok(Some(scrubbed)) => {
                if !partition.update(|state, _| state.log.finish_scrub(scrubbed)) {
                    // The segment was truncated or replaced meanwhile.
                    continue;
                }
                partition.refresh_damage();
            }
            Ok(None) => {}
            Err(error) => warn!("{partition} cannot be checked for damage: {error}"),
        }
        return Some(next);
    }
}
