//! Collects what a heartbeat says about this broker's data path, and probes the disk.
//!
//! An idle replica shows nothing about its disk. So the monitor writes a few bytes to a file of its own now and then,
//! and also fsyncs them while any disk of the cluster is suspect. The controller moves a partition only to a broker
//! whose probe is quick.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use highwater_env::directory::DataDirectory;
use highwater_env::fs::{File, OpenOptions};
use highwater_metadata::{
    BrokerHealth, DiskOperation, DiskWait, FeatureLevel, MonotonicTime, SuspicionKind, millis, suspect_after,
};
use parking_lot::Mutex;
use tokio::time::sleep;

use super::partition::PartitionShared;
use super::snapshot::Snapshots;
use crate::controller_channel::ControllerChannel;

/// The file is removed as soon as it is open.
const PROBE_FILE: &str = "disk-probe.tmp";

pub struct HealthMonitor {
    shared: Arc<PartitionShared>,
    snapshots: Snapshots,
    probe: Mutex<ProbeState>,
}

#[derive(Clone, Copy, Default)]
struct ProbeState {
    /// The call that is under way, and its start.
    call: Option<(DiskOperation, MonotonicTime)>,
    /// How long the last probe took, if it had an fsync and succeeded.
    synced_in: Option<Duration>,
    /// The end and the duration of the last slow probe.
    last_slow: Option<(MonotonicTime, Duration)>,
}

impl HealthMonitor {
    pub fn new(shared: Arc<PartitionShared>, snapshots: Snapshots) -> Self {
        Self { shared, snapshots, probe: Mutex::default() }
    }

    /// This never waits for a partition, the disk or the data runtime.
    pub fn report(&self) -> BrokerHealth {
        let shared = &self.shared;
        let now = shared.env.clock.now();
        let probe = *self.probe.lock();
        let waits = shared.disk_waits.waits();
        let mut disk_waits = Vec::from_iter(waits.calls.iter().take(BrokerHealth::MAX_DISK_WAITS).map(|wait| {
            DiskWait { partition: Some(wait.partition), operation: wait.call, millis: millis(wait.waited) }
        }));
        // If more calls wait than a heartbeat can list, the whole disk waits.
        let overflow = disk_waits.pop_if(|_| waits.calls.len() >= BrokerHealth::MAX_DISK_WAITS);
        let probing = probe.call.map(|(operation, began)| (operation, now - began));
        let whole_disk = (probing.filter(|(_, waited)| *waited >= self.interval()))
            .map(|(operation, waited)| (operation, millis(waited)))
            .into_iter()
            .chain(overflow.map(|wait| (wait.operation, wait.millis)))
            .max_by_key(|(_, millis)| *millis);
        disk_waits.extend(whole_disk.map(|(operation, millis)| DiskWait { partition: None, operation, millis }));
        let slow_probe = probe.last_slow.filter(|(ended, _)| now - *ended <= shared.lag_limit).map(|(_, took)| took);
        let probes = slow_probe.into_iter().chain(probing.map(|(_, waited)| waited));

        let image = self.snapshots.current().image.clone();
        // A broker of an earlier release has a stream only to the leaders that it follows.
        let peers = image.brokers.keys().filter(|_| image.feature_level >= FeatureLevel::GREY_FAILURES);
        let silent_peers = peers
            .filter(|&&id| id != shared.node_id && image.active_epoch(id).is_some())
            .map(|&id| (id, shared.peer_contacts.silence(id, now)))
            .filter(|(_, silence)| *silence >= suspect_after(shared.lag_limit));
        BrokerHealth {
            lag_limit_ms: millis(shared.lag_limit),
            // This clock stops when the data runtime does.
            runtime_progress: millis(now.0),
            metadata_progress: shared.metadata_progress.load(Ordering::Relaxed),
            disk_waits,
            longest_disk_wait_ms: millis(probes.fold(waits.longest_recent, Duration::max)),
            disk_probe_ms: probe.synced_in.map(millis),
            silent_peers: silent_peers.map(|(id, silence)| (id, millis(silence))).collect(),
        }
    }

    pub async fn probe_disk(self: Arc<Self>, directory: Arc<DataDirectory>, controller: ControllerChannel) {
        let mut file = None;
        loop {
            // A disk that was slow is tried until it is quick again, so that its replicas do not rejoin before then.
            let was_slow = self.probe.lock().synced_in.is_some_and(|took| took >= self.interval());
            let is_about_disks = |kind| matches!(kind, SuspicionKind::Disk | SuspicionKind::Metadata);
            let with_fsync = was_slow || controller.link.suspicions().iter().any(|it| is_about_disks(it.kind));
            let monitor = self.clone();
            let directory = directory.clone();
            file = self.shared.env.blocking(move || monitor.probe_once(file, &directory, with_fsync)).await;
            sleep(self.interval() / 2).await;
        }
    }

    /// Returns the file for the next probe. A failure, as on a full disk, only means that this disk is not shown to be
    /// good. This blocks.
    fn probe_once(
        &self,
        file: Option<Arc<dyn File>>,
        directory: &DataDirectory,
        with_fsync: bool,
    ) -> Option<Arc<dyn File>> {
        let clock = &self.shared.env.clock;
        let began = clock.now();
        let enter = |operation| self.probe.lock().call = Some((operation, began));
        let attempt = || -> io::Result<_> {
            enter(DiskOperation::Write);
            let file = file.map_or_else(|| open_unlinked(directory), Ok)?;
            file.write_all_at(&[0], 0)?;
            if with_fsync {
                enter(DiskOperation::Fsync);
                file.sync_data()?;
            }
            Ok(file)
        };
        let file = attempt().ok();
        let now = clock.now();
        let took = now - began;
        let mut probe = self.probe.lock();
        probe.call = None;
        probe.synced_in = (with_fsync && file.is_some()).then_some(took);
        if took >= self.interval() {
            probe.last_slow = Some((now, took));
        }
        file
    }

    fn interval(&self) -> Duration {
        suspect_after(self.shared.lag_limit) / 2
    }
}

fn open_unlinked(directory: &DataDirectory) -> io::Result<Arc<dyn File>> {
    let path = directory.path().join(PROBE_FILE);
    let file = directory.fs().open(&path, OpenOptions::CREATE)?;
    directory.fs().remove_file(&path)?;
    Ok(file)
}
