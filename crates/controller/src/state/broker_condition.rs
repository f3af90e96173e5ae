//! What the heartbeats of one broker process show about its ability to serve.
//!
//! Trouble counts only for as long as this voter has watched it, on its own clock, plus the time that a broker takes to
//! mention it. So a stall of the whole cluster, or a backlog of old heartbeats, proves nothing.

use std::collections::BTreeMap;
use std::time::Duration;

use highwater_metadata::protocol::Heartbeat;
use highwater_metadata::{
    BrokerHealth, DiskOperation, MetadataOffset, MonotonicTime, NodeId, PartitionId, Reason, millis, suspect_after,
};

/// However low `replica.lag.time.max.ms` is, shorter trouble moves nothing.
const SHORTEST_LIMIT: Duration = Duration::from_secs(1);
/// A disk is better than a stalled one if its recent waits are shorter by this factor.
const BETTER_DISK_FACTOR: u32 = 4;
/// A disk that stalls again within this time has not recovered. It is also the longest probation.
const STALL_MEMORY: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct BrokerCondition {
    id: NodeId,
    lag_limit: Duration,
    first_heard: MonotonicTime,
    /// The time of the latest heartbeat. Everything here is as of then.
    reported: MonotonicTime,
    /// Since then the broker has been unfenced, and has had no trouble that could silence its streams.
    well_since: MonotonicTime,
    deaf_since: Option<MonotonicTime>,
    runtime: Progress<u64>,
    metadata: Progress<(MetadataOffset, u64)>,
    /// A position that the broker had yet to apply, and the time at which that was noticed.
    awaited: Option<(MetadataOffset, MonotonicTime)>,
    /// The key `None` stands for the whole disk.
    disk_waits: BTreeMap<Option<PartitionId>, (DiskOperation, Watched)>,
    longest_disk_wait: Duration,
    disk_probe: Option<Duration>,
    /// How often the disk has stalled of late, and when it was last seen stalled.
    stalls: (u32, MonotonicTime),
    silent_peers: BTreeMap<NodeId, Watched>,
    /// The time at which each peer was last reported as silent for the whole limit.
    last_cut: BTreeMap<NodeId, MonotonicTime>,
}

/// A counter, and the time at which it last changed.
#[derive(Default)]
struct Progress<T> {
    value: T,
    changed: MonotonicTime,
}

/// A wait that consecutive heartbeats have reported.
#[derive(Clone, Copy)]
struct Watched {
    first_seen: MonotonicTime,
    waited: Duration,
}

impl BrokerCondition {
    pub fn new(id: NodeId, now: MonotonicTime) -> Self {
        let mut condition = Self { id, first_heard: now, ..Self::default() };
        condition.restart(now);
        condition
    }

    /// Forgets how long any trouble has lasted, because the heartbeats were interrupted.
    pub fn restart(&mut self, now: MonotonicTime) {
        self.well_since = now;
        self.deaf_since = None;
        self.runtime.changed = now;
        self.metadata.changed = now;
        self.disk_waits.clear();
        self.silent_peers.clear();
    }

    /// `is_deaf` says that the broker has not heard this voter's previous answer.
    pub fn handle_health(&mut self, heartbeat: &Heartbeat, health: &BrokerHealth, is_deaf: bool, now: MonotonicTime) {
        let was_stalled = self.has_stalled_disk();
        // Trouble may have lasted until just before the first heartbeat that shows none.
        let was_troubled = self.troubles().next().is_some();
        self.lag_limit = Duration::from_millis(health.lag_limit_ms);
        self.reported = now;
        self.deaf_since = is_deaf.then(|| self.deaf_since.unwrap_or(now));
        self.runtime.update(health.runtime_progress, now);
        self.metadata.update((self.metadata.value.0.max(heartbeat.applied), health.metadata_progress), now);
        self.longest_disk_wait = Duration::from_millis(health.longest_disk_wait_ms);
        self.disk_probe = health.disk_probe_ms.map(Duration::from_millis);

        let head_start = self.settling_time();
        let watch = |before: Option<Watched>, reported_ms| {
            let first_seen = before.map_or(now, |before| before.first_seen);
            Watched { first_seen, waited: Duration::from_millis(reported_ms).min(now - first_seen + head_start) }
        };
        // The longest wait of a partition comes last, and so is the one that is kept.
        let waits = health.disk_waits.iter().take(BrokerHealth::MAX_DISK_WAITS).rev().map(|wait| {
            let before = self.disk_waits.get(&wait.partition).map(|(_, watched)| *watched);
            (wait.partition, (wait.operation, watch(before, wait.millis)))
        });
        self.disk_waits = waits.collect();
        let peers = health.silent_peers.iter();
        self.silent_peers = peers.map(|&(id, ms)| (id, watch(self.silent_peers.get(&id).copied(), ms))).collect();

        let limit = self.limit();
        self.last_cut.retain(|_, at| now - *at < limit);
        self.last_cut.extend(self.silent_peers.iter().filter(|(_, it)| it.waited >= limit).map(|(id, _)| (*id, now)));
        if self.has_stalled_disk() {
            let (count, last) = self.stalls;
            let earlier = if now - last < STALL_MEMORY { count } else { 0 };
            self.stalls = (earlier + u32::from(!was_stalled), now);
        }
        let is_disk_late = self.disk_waits.get(&None).is_some_and(|(_, it)| it.waited >= self.suspect_after());
        if is_disk_late || was_troubled || self.troubles().next().is_some() {
            self.well_since = now;
        }
    }

    /// Compares the broker with the committed metadata. Only the active controller does this.
    pub fn observe(&mut self, committed: MetadataOffset, is_active: bool, now: MonotonicTime) {
        let applied = self.metadata.value.0;
        self.awaited.take_if(|(position, _)| applied >= *position);
        if applied < committed {
            self.awaited.get_or_insert((committed, now));
        }
        if !is_active {
            self.well_since = now;
        }
    }

    /// Call this when the voter becomes active, because the broker may have had nobody to get metadata from.
    pub fn forget_awaited_metadata(&mut self) {
        self.awaited = None;
    }

    /// Returns how long trouble must last before it moves anything.
    pub fn limit(&self) -> Duration {
        self.lag_limit.max(SHORTEST_LIMIT)
    }

    pub fn suspect_after(&self) -> Duration {
        suspect_after(self.lag_limit)
    }

    /// Returns the suspect trouble that concerns the whole broker, each with its duration.
    pub fn troubles(&self) -> impl Iterator<Item = (Reason, Duration)> {
        let broker = self.id;
        let deaf = self.deaf_since.map_or(Duration::ZERO, |since| self.reported - since);
        let stalled = self.reported - self.runtime.changed;
        let awaited = self.awaited.filter(|(position, _)| self.metadata.value.0 < *position);
        let behind = awaited.map_or(Duration::ZERO, |(_, since)| self.reported - since.max(self.metadata.changed));
        let all = [
            (Reason::Deaf { broker, millis: millis(deaf) }, deaf),
            (Reason::RuntimeStalled { broker, millis: millis(stalled) }, stalled),
            (Reason::MetadataStalled { broker, millis: millis(behind) }, behind),
        ];
        all.into_iter().filter(|(_, lasted)| *lasted >= self.suspect_after())
    }

    /// Returns whether the broker has missed this voter's last answer.
    pub fn is_deaf(&self) -> bool {
        self.deaf_since.is_some()
    }

    /// Returns whether there is a sign that the broker would not learn of its election, or could not write.
    pub fn is_doubtful(&self, partition: PartitionId) -> bool {
        self.is_deaf() || self.is_suspect(partition)
    }

    pub fn is_suspect(&self, partition: PartitionId) -> bool {
        self.troubles().next().is_some()
            || self.disk_wait(partition).is_some_and(|(_, waited)| waited >= self.suspect_after())
    }

    /// Returns for how long the broker has been unfenced and without trouble.
    pub fn well_for(&self) -> Duration {
        self.reported - self.well_since
    }

    /// Returns by how much its next heartbeat is overdue at `time`. It may have been frozen or dead for that long.
    pub fn overdue_at(&self, time: MonotonicTime) -> Duration {
        (time - self.reported).saturating_sub(self.suspect_after() / 2)
    }

    /// Returns for how long this voter had known of the process at `time`.
    pub fn age_at(&self, time: MonotonicTime) -> Duration {
        time - self.first_heard
    }

    pub fn reported(&self) -> MonotonicTime {
        self.reported
    }

    /// Returns whether the broker has been well for so long that it would have mentioned any silent peer by now.
    pub fn is_settled(&self) -> bool {
        !self.is_deaf() && self.well_for() >= self.settling_time()
    }

    /// Returns the longest call that the partition's replica waits for.
    pub fn disk_wait(&self, partition: PartitionId) -> Option<(DiskOperation, Duration)> {
        let waits = [Some(partition), None].into_iter().filter_map(|key| self.disk_waits.get(&key));
        waits.map(|(operation, watched)| (*operation, watched.waited)).max_by_key(|(_, waited)| *waited)
    }

    pub fn disk_waits(&self) -> impl Iterator<Item = (Option<PartitionId>, DiskOperation, Duration)> {
        self.disk_waits.iter().map(|(partition, (operation, watched))| (*partition, *operation, watched.waited))
    }

    pub fn has_stalled_disk(&self) -> bool {
        self.disk_waits().any(|(_, _, waited)| waited >= self.limit())
    }

    /// Returns whether the disk has just shown that it is much faster than one whose call has `waited`. An idle disk
    /// that was not tried may be as slow as the other.
    pub fn has_better_disk(&self, waited: Duration) -> bool {
        self.disk_probe.is_some_and(|took| took.max(self.longest_disk_wait) <= waited / BETTER_DISK_FACTOR)
    }

    pub fn has_slow_disk_probe(&self) -> bool {
        self.disk_probe.is_some_and(|took| took >= self.suspect_after())
    }

    /// Returns whether the disk has stalled repeatedly, and has not worked for long enough since. The time doubles with
    /// each stall, and the first costs none.
    pub fn is_on_probation(&self, now: MonotonicTime) -> bool {
        let (count, last) = self.stalls;
        count > 1 && now - last < self.limit().saturating_mul(2_u32.saturating_pow(count)).min(STALL_MEMORY)
    }

    pub fn silent_peers(&self) -> impl Iterator<Item = (NodeId, Duration)> {
        self.silent_peers.iter().map(|(id, watched)| (*id, watched.waited))
    }

    pub fn silence_of(&self, peer: NodeId) -> Duration {
        self.silent_peers.get(&peer).map_or(Duration::ZERO, |watched| watched.waited)
    }

    /// Returns whether the peer answers, and was not cut off within the limit. When a network heals, its links come
    /// back one by one, and the first must not look like the only good one.
    pub fn has_steady_link(&self, peer: NodeId) -> bool {
        !self.silent_peers.contains_key(&peer) && !self.last_cut.contains_key(&peer)
    }

    /// Returns the time within which a broker mentions a silent peer or a late call.
    fn settling_time(&self) -> Duration {
        self.suspect_after() * 3 / 2
    }
}

impl<T: PartialEq> Progress<T> {
    fn update(&mut self, value: T, now: MonotonicTime) {
        if value != self.value {
            *self = Self { value, changed: now };
        }
    }
}
