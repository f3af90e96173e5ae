//! Takes what replicas have to tell the controller there, together, and repeats it until it shows in the metadata.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::directory::DataDirectory;
use highwater_metadata::protocol::{BrokerRequest, Report};
use tokio::time::{Instant, sleep, sleep_until};

use super::disk_space;
use super::partition::{Errands, Partition, PartitionShared};
use crate::controller_channel::ControllerChannel;

/// How long one call may look for an active controller before its contents are gathered afresh.
const CALL_TIMEOUT: Duration = Duration::from_secs(2);

pub struct ControllerReporter {
    /// How often a report is repeated. It is the heartbeat interval.
    pub interval: Duration,
    pub shared: Arc<PartitionShared>,
    pub controller: ControllerChannel,
    pub directory: Arc<DataDirectory>,
}

impl ControllerReporter {
    pub async fn run(self: Arc<Self>) {
        let mut standing = BTreeMap::new();
        let mut repeat_at = Instant::now();
        loop {
            tokio::select! {
                () = self.shared.reports.enqueued.notified() => {}
                () = sleep_until(repeat_at), if !standing.is_empty() => {}
            }
            let mut due = self.shared.reports.take();
            if standing.is_empty() || Instant::now() >= repeat_at {
                // Only for those whose fault has had a round to be reported, so that a disk which seems to have room and
                // has none costs one attempt a round.
                self.look_for_room(standing.values()).await;
                // A partition that was deleted and assigned again is in both, and the fresh one counts.
                standing.append(&mut due);
                due = mem::take(&mut standing);
                repeat_at = Instant::now() + self.interval;
            }
            let mut errands = Errands::default();
            standing.extend(due.into_iter().filter(|(_, partition)| partition.gather(&mut errands)));
            // Faults go first, so that the controller does not take a damaged log's end at face value.
            let Errands { faults, log_ends, proposals } = errands;
            if !faults.is_empty() && !self.controller.try_request(BrokerRequest::Faults(faults), CALL_TIMEOUT).await {
                continue;
            }
            if !log_ends.is_empty() {
                self.controller.try_request(BrokerRequest::LogEnds(log_ends), CALL_TIMEOUT).await;
            }
            if !proposals.is_empty() {
                self.controller.try_request(BrokerRequest::AlterIsr(proposals), CALL_TIMEOUT).await;
            }
        }
    }

    /// Reports every set-aside tail, also those that an earlier run did not get to.
    pub async fn report_truncations(self: Arc<Self>) {
        loop {
            let storage = self.shared.storage.clone();
            let cuts = self.shared.env.blocking(move || storage.unreported()).await;
            if cuts.is_empty() {
                self.shared.reports.truncated.notified().await;
                continue;
            }
            let reports = cuts.iter().map(|cut| Report::Truncated(cut.truncation.clone())).collect();
            let storage = self.shared.storage.clone();
            if self.controller.try_request(BrokerRequest::Report(reports), CALL_TIMEOUT).await {
                self.shared.env.blocking(move || storage.mark_reported(&cuts)).await;
            } else {
                sleep(CALL_TIMEOUT).await;
            }
        }
    }

    async fn look_for_room(&self, partitions: impl Iterator<Item = &Arc<Partition>>) {
        let waiting: Vec<_> = partitions.filter(|partition| partition.waits_for_room()).collect();
        let directory = self.directory.clone();
        if !waiting.is_empty() && self.shared.env.blocking(move || disk_space::has_room(directory.path())).await {
            waiting.into_iter().for_each(Partition::on_room);
        }
    }
}
