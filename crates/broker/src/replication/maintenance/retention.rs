//! Drops what has outlived its time: old segments, and the state of silent producers.

use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::Fault;
use tokio::time::sleep;
use tracing::info;

use super::Maintenance;
use crate::env::wall_clock;
use crate::replication::partition::Partition;

/// The bounds of the time between two looks for silent producers, which is otherwise a tenth of their time to live.
const SHORTEST_EXPIRY_CHECK: Duration = Duration::from_millis(100);
const LONGEST_EXPIRY_CHECK: Duration = Duration::from_secs(600);

pub async fn run(maintenance: Arc<Maintenance>) {
    sleep(maintenance.config.initial_delay).await;
    loop {
        let view = maintenance.snapshots.current();
        maintenance.blocking(move |_| view.replicas().for_each(apply)).await;
        sleep(maintenance.config.retention_check_interval).await;
    }
}

pub async fn expire_producers(maintenance: Arc<Maintenance>) {
    let lifetime = maintenance.config.producer_expiration;
    loop {
        let (view, now) = (maintenance.snapshots.current(), wall_clock());
        let expire = move |partition: &Arc<Partition>| {
            partition.update(|state, _| state.log.expire_producers(now, lifetime));
        };
        maintenance.blocking(move |_| view.replicas().for_each(expire)).await;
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
