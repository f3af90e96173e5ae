//! Wakes replicas at their deadlines, with one task for all of them.

use std::sync::Arc;

use tokio::time::timeout;

use super::partition::PartitionShared;

pub async fn run(shared: Arc<PartitionShared>) {
    let timers = &shared.timers;
    loop {
        let now = shared.env.clock.now();
        match timers.pop(now) {
            Ok(due) => {
                if let Some(partition) = due.upgrade() {
                    partition.on_timer();
                }
                tokio::task::consume_budget().await;
            }
            Err(Some(deadline)) => _ = timeout(deadline - now, timers.earlier.notified()).await,
            Err(None) => timers.earlier.notified().await,
        }
    }
}
