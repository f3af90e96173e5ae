//! Wakes replicas at their deadlines, with one task for all of them.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use highwater_metadata::{AwakeClock, Moment, PartitionId};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::context::Context;
use crate::partition::Partition;

/// A busy replica's deadline only ever recedes, so it keeps its early timer and sets a new one when that fires. This
/// lock is therefore taken once for each lag limit, not for each write.
#[derive(Default)]
pub struct Timers {
    pending: Mutex<BTreeMap<(Moment, PartitionId), Weak<Partition>>>,
    earlier: Notify,
}

impl Timers {
    pub fn set(&self, partition: &Arc<Partition>, replaces: Option<Moment>, deadline: Moment) {
        let mut pending = self.pending.lock();
        if let Some(old) = replaces {
            pending.remove(&(old, partition.id));
        }
        if pending.first_key_value().is_none_or(|((first, _), _)| deadline < *first) {
            self.earlier.notify_one();
        }
        pending.insert((deadline, partition.id), Arc::downgrade(partition));
    }

    /// A partition that is due, or else the next deadline.
    fn pop(&self, now: Moment) -> Result<Weak<Partition>, Option<Moment>> {
        match self.pending.lock().first_entry() {
            Some(first) if first.key().0 <= now => Ok(first.remove()),
            later => Err(later.map(|entry| entry.key().0)),
        }
    }
}

pub async fn run(context: Arc<Context>) {
    let timers = &context.timers;
    loop {
        let now = context.clock.now();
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

/// Keeps the clock going for as long as the runtime that hears the followers does.
pub async fn tick(context: Arc<Context>) {
    loop {
        context.clock.tick();
        sleep(AwakeClock::TICK).await;
    }
}
