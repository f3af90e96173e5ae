//! The state that the parts of a controller share for as long as it runs.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use highwater_env::directory::DataDirectory;
use highwater_env::{Env, PauseAwareClock};
use highwater_metadata::settings::{Settings, keys};
use highwater_metadata::{MonotonicTime, NodeId, StorageId};
use highwater_rpc::known_voters::KnownVoters;
use highwater_security::Credentials;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::sleep;

use crate::applied::AppliedState;
use crate::error::ControllerError;
use crate::heartbeats::HeartbeatReceiver;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    pub term: u64,
    /// The Raft leader, if this voter hears from one or leads a majority itself.
    pub leader: Option<NodeId>,
    /// Whether this voter is the active controller.
    pub active: bool,
    /// Whether this voter is part of a working quorum. This stays true through a normal leader change. To the node, an
    /// observer that has joined its cluster is ready too.
    pub ready: bool,
}

pub(crate) struct Context {
    pub env: Env,
    pub id: NodeId,
    /// Whom to ask. A running voter takes the quorum from its own log.
    pub voters: Arc<KnownVoters>,
    /// The controllers that are not voters and have lately asked this one, with the time of that.
    pub observers: Mutex<BTreeMap<NodeId, (Option<StorageId>, MonotonicTime)>>,
    pub credentials: Credentials,
    pub directory: Arc<DataDirectory>,
    /// The folder of the store.
    pub folder: PathBuf,
    pub settings: Arc<Settings>,
    pub timing: Timing,
    pub heartbeats: HeartbeatReceiver,
    pub committed: watch::Sender<AppliedState>,
    pub status: watch::Sender<Status>,
    /// The term in which this voter is the active controller, if it is.
    pub active: watch::Sender<Option<u64>>,
    pub ticked: Notify,
    /// This is notified at each tick, and when the leader or this voter's role may have changed.
    pub changed: Notify,
    last_led: Mutex<Option<Led>>,
}

/// The last time that this voter knew a leader with a majority.
#[derive(Clone, Copy)]
struct Led {
    leader: NodeId,
    term: u64,
    at: MonotonicTime,
}

pub(crate) struct Timing {
    pub tick: Duration,
    /// The number of ticks between Raft heartbeats. Heartbeats are most of an idle quorum's CPU use.
    pub ticks_per_heartbeat: u32,
    pub leader_silence: Duration,
    pub election_timeout: Duration,
    /// A voter that gets no message from any node for this long assumes that it is the one that is isolated.
    pub isolation: Duration,
}

/// A follower considers its leader lost only after it has missed at least this many heartbeats.
const HEARTBEATS_PER_SILENCE: u32 = 5;
/// This limit lets a starting voter hear from its leader soon, however long the timeouts are.
const MOST_TICKS_PER_HEARTBEAT: u32 = 2;

impl Timing {
    fn new(settings: &Settings) -> Self {
        let leader_silence = settings.get(keys::CONTROLLER_QUORUM_FETCH_TIMEOUT_MS);
        let election_timeout = settings.get(keys::CONTROLLER_QUORUM_ELECTION_TIMEOUT_MS);
        let session = settings.get(keys::BROKER_SESSION_TIMEOUT_MS);
        let isolation = (session / 3).max(settings.get(keys::BROKER_HEARTBEAT_INTERVAL_MS) * 3 / 2);
        // When every broker is silent, only Raft heartbeats show that this voter is not isolated.
        let longest_pause = (leader_silence / HEARTBEATS_PER_SILENCE).min(isolation / 2);
        let tick = PauseAwareClock::TICK.min(longest_pause);
        let ticks_per_heartbeat = (longest_pause.div_duration_f64(tick) as u32).clamp(1, MOST_TICKS_PER_HEARTBEAT);
        Self { tick, ticks_per_heartbeat, leader_silence, election_timeout, isolation }
    }

    pub fn heartbeat_interval(&self) -> Duration {
        self.tick * self.ticks_per_heartbeat
    }
}

impl Context {
    pub fn new(
        env: Env,
        directory: Arc<DataDirectory>,
        settings: Arc<Settings>,
        voters: Arc<KnownVoters>,
        credentials: Credentials,
        folder: PathBuf,
    ) -> Self {
        let timing = Timing::new(&settings);
        Self {
            id: directory.node_id(),
            heartbeats: HeartbeatReceiver::new(
                &directory,
                &settings,
                &voters.get().voters,
                timing.isolation,
                env.clone(),
            ),
            timing,
            voters,
            observers: Mutex::default(),
            credentials,
            directory,
            folder,
            settings,
            env,
            committed: watch::Sender::default(),
            status: watch::Sender::default(),
            active: watch::Sender::default(),
            ticked: Notify::new(),
            changed: Notify::new(),
            last_led: Mutex::new(None),
        }
    }

    /// Returns whether this controller knows of a cluster, and is not among its voters.
    pub fn is_observer(&self) -> bool {
        let set = self.voters.get();
        set.version.is_some() && !set.voters.contains_key(&self.id)
    }

    pub fn storage_error(&self, error: io::Error) -> ControllerError {
        ControllerError::storage(&self.folder, error)
    }

    /// Publishes the voter's status. `leader` is a leader that this voter hears from, or this voter if a majority
    /// follows it.
    pub fn set_role(&self, term: u64, leader: Option<NodeId>, now: MonotonicTime) {
        let mut last_led = self.last_led.lock();
        let before = *last_led;
        if let Some(leader) = leader {
            *last_led = Some(Led { leader, term, at: now });
        }
        // A normal leader change takes less time than this, and should not make the voter unready.
        let ready = last_led.is_some_and(|led| now - led.at < self.timing.leader_silence);
        let was_ready = self.status.send_replace(Status { term, leader, active: false, ready }).ready;
        let same = before.is_some_and(|led| (Some(led.leader), led.term) == (leader, term));
        match leader {
            None if was_ready && !ready && !self.is_observer() => {
                tracing::warn!("this controller cannot reach a majority of the voters; nothing is decided without one");
            }
            Some(_) if same && !was_ready => tracing::info!("this controller has reached a majority again"),
            // If this voter is the new leader, the history's event logs that instead.
            Some(leader) if !same && leader != self.id => {
                tracing::info!("following controller {leader} in term {term}")
            }
            _ => {}
        }
    }

    /// Clears the status of a voter that has stopped.
    pub fn clear_role(&self) {
        self.active.send_replace(None);
        self.status.send_modify(|status| *status = Status { term: status.term, ..Status::default() });
        *self.last_led.lock() = None;
    }

    /// Runs the tick loop, which is the only timer of an idle controller.
    pub async fn tick(&self) {
        loop {
            self.env.clock.tick();
            if !self.status.borrow().ready {
                self.heartbeats.reset_session_timers();
            }
            self.ticked.notify_waiters();
            self.changed.notify_waiters();
            sleep(self.timing.tick).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn heartbeats_come_well_within_every_timeout_that_they_hold_off() {
        for (silence, session, beat, expected) in
            [(2000, 3000, 500, 400), (60_000, 60_000, 500, 400), (500, 3000, 500, 100), (2000, 600, 100, 100)]
        {
            let given = [
                ("controller.quorum.fetch.timeout.ms", silence),
                ("broker.session.timeout.ms", session),
                ("broker.heartbeat.interval.ms", beat),
            ];
            let overrides = given.into_iter().map(|(name, value)| (name.to_owned(), value.to_string())).collect();
            let timing = Timing::new(&Settings::default().with(&overrides));
            assert_eq!(timing.heartbeat_interval(), Duration::from_millis(expected), "{given:?}");
        }
    }
}
