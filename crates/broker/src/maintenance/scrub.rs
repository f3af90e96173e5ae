//! Looks for damage: in every segment after the start and periodically, and at once where a read has met some.

use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::Offset;
use highwater_metadata::settings::keys;
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::throttle::Throttle;
use crate::context::Context;
use crate::partition::Partition;

/// The shortest pause between two checks of suspects. A longer check is followed by a pause as long as itself, so that a
/// segment which readers keep stumbling over cannot take the whole disk.
const SUSPECT_PAUSE: Duration = Duration::from_millis(100);

pub async fn sweep(context: Arc<Context>) {
    let Some(interval) = context.settings.get(keys::LOG_SCRUB_INTERVAL_MS) else { return };
    loop {
        let shared = context.clone();
        context.blocking(move || sweep_once(&shared)).await;
        sleep(interval.max(Duration::from_millis(100))).await;
    }
}

pub async fn check_suspects(context: Arc<Context>) {
    loop {
        context.storage.suspected().await;
        let began = Instant::now();
        for (id, base) in context.storage.take_suspects() {
            let (shared, partition) = (context.clone(), context.view().replica(id).cloned());
            let full_speed = Throttle::new(f64::INFINITY, &context.stopped);
            context.blocking(move || scrub_segment(&shared, &partition?, base, &full_speed)).await;
        }
        sleep(began.elapsed().max(SUSPECT_PAUSE)).await;
    }
}

/// Leaves what is appended meanwhile to the next sweep, so that it ends however fast the logs grow. It blocks.
fn sweep_once(context: &Context) {
    let end_of = |partition: &Arc<Partition>| (partition.clone(), partition.inspect(|state| state.log.end()));
    let (logs, throttle): (Vec<_>, _) = (context.view().replicas().map(end_of).collect(), throttle(context));
    for (partition, end) in logs {
        if partition.inspect(|state| state.log.small_files()).are_sound().is_ok_and(|sound| !sound) {
            partition.update(|state, _| state.log.rewrite_small_files());
        }
        let mut next = Some(Offset(0));
        while let Some(from) = next.filter(|&from| from < end && !context.stopped.is_cancelled()) {
            next = scrub_segment(context, &partition, from, &throttle);
        }
    }
}

/// Checks the first segment that ends after `from`, if there is one, and returns where it ends. It blocks.
fn scrub_segment(context: &Context, partition: &Arc<Partition>, from: Offset, throttle: &Throttle) -> Option<Offset> {
    loop {
        let job = partition.inspect(|state| state.log.begin_scrub(from))?;
        let next = job.next_offset();
        match job.run(&|bytes| throttle.pace(bytes)) {
            Ok(Some(scrubbed)) => {
                if !partition.update(|state, _| state.log.finish_scrub(scrubbed)) {
                    // It was truncated or replaced meanwhile.
                    continue;
                }
                context.damaged.review(context, partition);
            }
            Ok(None) => {}
            Err(error) => warn!("{partition} cannot be checked for damage: {error}"),
        }
        return Some(next);
    }
}

fn throttle(context: &Context) -> Throttle {
    Throttle::new(context.settings.get(keys::LOG_SCRUB_MAX_BYTES_PER_SECOND) as f64, &context.stopped)
}
