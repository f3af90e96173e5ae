//! Applies retention to old segments, and expires the state of idle producers.

use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::settings::keys;
use highwater_metadata::{Fault, Timestamp};
use tokio::time::sleep;
use tracing::info;

use super::Maintenance;
use crate::replication::partition::Partition;

/// These bound the interval between checks for idle producers, which is otherwise a tenth of
/// `producer.id.expiration.ms`.
const SHORTEST_EXPIRY_CHECK: Duration = Duration::from_millis(100);
const LONGEST_EXPIRY_CHECK: Duration = Duration::from_secs(600);

pub async fn run(maintenance: Arc<Maintenance>) {
    sleep(maintenance.config.initial_delay).await;
    loop {
        let snapshot = maintenance.snapshots.current();
        let apply_to_all = move |maintenance: &Maintenance| {
            snapshot.replicas().for_each(|partition| apply(partition, maintenance.shared.env.wall_clock()));
        };
        maintenance.blocking(apply_to_all).await;
        sleep(maintenance.config.retention_check_interval).await;
    }
}

pub async fn expire_producers(maintenance: Arc<Maintenance>) {
    loop {
        let snapshot = maintenance.snapshots.current();
        let image = snapshot.image.clone();
        let lifetime = maintenance.settings(&image).get(keys::PRODUCER_ID_EXPIRATION_MS);
        let now = maintenance.shared.env.wall_clock();
        let expire = move |partition: &Arc<Partition>| {
            partition.update(|state, _| state.log.expire_producers(now, lifetime));
        };
        maintenance.blocking(move |_| snapshot.replicas().for_each(expire)).await;
        maintenance.rest((lifetime / 10).clamp(SHORTEST_EXPIRY_CHECK, LONGEST_EXPIRY_CHECK), &image).await;
    }
}

/// Applies retention on a leader. Followers take the log start from their leader, but one with a full disk is not
/// subscribed, so it applies retention itself.
fn apply(partition: &Arc<Partition>, now: Timestamp) {
    partition.update(|state, _| {
        let full = state.fault == Some(Fault::DiskFull);
        if state.replica.leads().is_none() && !full {
            return;
        }
        let start = state.log.retention_start(now, state.replica.high_watermark());
        if start > state.log.start() {
            info!("{partition} now starts at offset {start}, by retention");
            state.log.advance_start(start);
        }
        if full && state.log.flush_wanted() {
            partition.start_flush_on_full_disk(state);
        }
    });
}
