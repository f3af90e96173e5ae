//! Sends the replicas' faults, log ends and ISR proposals to the controller in batches, and repeats each until the
//! metadata shows it.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use highwater_env::directory::DataDirectory;
use highwater_metadata::protocol::{BrokerRequest, Report};
use tokio::time::{Instant, sleep, sleep_until};

use super::disk_space;
use super::partition::{Partition, PartitionShared, PendingReports};
use crate::controller_channel::ControllerChannel;

/// One call may look for an active controller for this long. Then its reports are collected again.
const CALL_TIMEOUT: Duration = Duration::from_secs(2);
/// More proposals than this go in several requests, so that none holds up the controller or takes much memory.
const PROPOSALS_PER_REQUEST: usize = 4096;

pub struct ControllerReporter {
    /// How often a report is repeated. It is the heartbeat interval.
    pub interval: Duration,
    pub shared: Arc<PartitionShared>,
    pub controller: ControllerChannel,
    pub directory: Arc<DataDirectory>,
}

impl ControllerReporter {
    pub async fn run(self: Arc<Self>) {
        let mut unresolved = BTreeMap::new();
        let mut repeat_at = Instant::now();
        loop {
            tokio::select! {
                () = self.shared.reports.enqueued.notified() => {}
                () = sleep_until(repeat_at), if !unresolved.is_empty() => {}
            }
            let mut due = self.shared.reports.take();
            if unresolved.is_empty() || Instant::now() >= repeat_at {
                // Free space is checked at most once per heartbeat interval, after the fault was reported. Otherwise a
                // nearly full disk would flap.
                self.check_free_space(unresolved.values()).await;
                // A partition that was deleted and assigned again is in both maps, and the new one counts.
                unresolved.append(&mut due);
                due = mem::take(&mut unresolved);
                repeat_at = Instant::now() + self.interval;
            }
            let mut reports = PendingReports::default();
            unresolved.extend(due.into_iter().filter(|(_, partition)| partition.collect_reports(&mut reports)));
            // Faults go first, so that the controller does not take a damaged log's end at face value.
            let PendingReports { faults, log_ends, proposals } = reports;
            if !faults.is_empty() && !self.controller.try_request(BrokerRequest::Faults(faults), CALL_TIMEOUT).await {
                continue;
            }
            if !log_ends.is_empty() {
                self.controller.try_request(BrokerRequest::LogEnds(log_ends), CALL_TIMEOUT).await;
            }
            for proposals in proposals.chunks(PROPOSALS_PER_REQUEST) {
                if !self.controller.try_request(BrokerRequest::AlterIsr(proposals.to_vec()), CALL_TIMEOUT).await {
                    break;
                }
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

    /// Reports the transactions that were aborted without their producer asking. The controller drops a repeated report.
    pub async fn report_aborts(self: Arc<Self>) {
        loop {
            let reports = self.shared.aborts.take().await;
            while !self.controller.try_request(BrokerRequest::Report(reports.clone()), CALL_TIMEOUT).await {
                sleep(self.interval).await;
            }
        }
    }

    async fn check_free_space(&self, partitions: impl Iterator<Item = &Arc<Partition>>) {
        let waiting: Vec<_> = partitions.filter(|partition| partition.is_disk_full()).collect();
        let directory = self.directory.clone();
        if !waiting.is_empty() && self.shared.env.blocking(move || disk_space::has_free_space(&directory)).await {
            waiting.into_iter().for_each(Partition::on_space_freed);
        }
    }
}
