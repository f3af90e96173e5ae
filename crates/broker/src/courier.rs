//! Takes what replicas have to tell the controller there, together, and repeats it until it shows in the metadata.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::protocol::{BrokerRequest, IsrProposal, LogEndAnswer, Report};
use highwater_metadata::settings::keys;
use highwater_metadata::{Fault, PartitionId};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};

use crate::context::Context;
use crate::partition::Partition;
use crate::room;

/// How long one call may look for an active controller before its contents are gathered afresh.
const CALL_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Courier {
    fresh: Mutex<BTreeMap<PartitionId, Arc<Partition>>>,
    summoned: Notify,
    truncated: Notify,
}

/// What replicas have to say at one moment.
#[derive(Default)]
pub struct Errands {
    pub faults: Vec<(PartitionId, Option<Fault>)>,
    pub log_ends: Vec<LogEndAnswer>,
    pub proposals: Vec<IsrProposal>,
}

impl Courier {
    /// The partition has a new errand.
    pub fn summon(&self, partition: &Arc<Partition>) {
        self.fresh.lock().insert(partition.id, partition.clone());
        self.summoned.notify_one();
    }

    /// A tail was set aside, and waits there to be reported.
    pub fn truncated(&self) {
        self.truncated.notify_one();
    }
}

pub async fn run(context: Arc<Context>) {
    let interval = context.settings.get(keys::BROKER_HEARTBEAT_INTERVAL_MS);
    let mut standing = BTreeMap::new();
    let mut repeat_at = Instant::now();
    loop {
        tokio::select! {
            () = context.courier.summoned.notified() => {}
            () = sleep_until(repeat_at), if !standing.is_empty() => {}
        }
        let mut due = mem::take(&mut *context.courier.fresh.lock());
        if standing.is_empty() || Instant::now() >= repeat_at {
            // Only for those whose fault has had a round to be reported, so that a disk which seems to have room and
            // has none costs one attempt a round.
            look_for_room(&context, standing.values()).await;
            // A partition that was deleted and assigned again is in both, and the fresh one counts.
            standing.append(&mut due);
            due = mem::take(&mut standing);
            repeat_at = Instant::now() + interval;
        }
        let mut errands = Errands::default();
        standing.extend(due.into_iter().filter(|(_, partition)| partition.gather(&mut errands)));
        // Faults go first, so that the controller does not take a damaged log's end at face value.
        let Errands { faults, log_ends, proposals } = errands;
        if !faults.is_empty() && !context.tell(BrokerRequest::Faults(faults), CALL_TIMEOUT).await {
            continue;
        }
        if !log_ends.is_empty() {
            context.tell(BrokerRequest::LogEnds(log_ends), CALL_TIMEOUT).await;
        }
        if !proposals.is_empty() {
            context.tell(BrokerRequest::AlterIsr(proposals), CALL_TIMEOUT).await;
        }
    }
}

async fn look_for_room(context: &Context, partitions: impl Iterator<Item = &Arc<Partition>>) {
    let waiting: Vec<_> = partitions.filter(|partition| partition.waits_for_room()).collect();
    let directory = context.directory.clone();
    if !waiting.is_empty() && context.blocking(move || room::has_room(directory.path())).await {
        waiting.into_iter().for_each(Partition::on_room);
    }
}

/// Reports every set-aside tail, also those that an earlier run did not get to.
pub async fn report_truncations(context: Arc<Context>) {
    loop {
        let storage = context.storage.clone();
        let cuts = context.blocking(move || storage.unreported()).await;
        if cuts.is_empty() {
            context.courier.truncated.notified().await;
            continue;
        }
        let reports = cuts.iter().map(|cut| Report::Truncated(cut.truncation.clone())).collect();
        let storage = context.storage.clone();
        if context.tell(BrokerRequest::Report(reports), CALL_TIMEOUT).await {
            context.blocking(move || storage.mark_reported(&cuts)).await;
        } else {
            sleep(CALL_TIMEOUT).await;
        }
    }
}
