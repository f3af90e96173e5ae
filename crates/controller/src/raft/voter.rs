//! The life cycle of a voter, from opening its store to transferring its leadership.

use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::protocol::{QuorumMember, QuorumStatus};
use highwater_metadata::settings::keys;
use highwater_metadata::{MetadataOffset, NodeId, Reason};
use highwater_rpc::raft::v1::Decision;
use highwater_rpc::raft::v1::admission::Stage;
use openraft::async_runtime::watch::WatchReceiver;
use openraft::impls::ProgressResponder;
use openraft::{Config, Instant, ReadPolicy, ServerState, SnapshotPolicy};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout;

use super::election::LeaderWatch;
use super::election_timer::ElectionTimer;
use super::folder::SNAPSHOT_FILE;
use super::log::Log;
use super::network::Network;
use super::snapshot::SnapshotFile;
use super::state_machine::{ENTRIES_KEPT, StateMachine};
use super::{LeaderId, Raft, StoreEngine, bootstrap, node_id, raft_id};
use crate::context::Context;
use crate::error::{ControllerError, Failure};
use crate::heartbeats::ago;

/// The state of this process's voter.
#[derive(Clone, Default)]
pub(crate) enum Phase {
    /// The voter is starting or stopping, or its disk has failed.
    #[default]
    Closed,
    /// The voter's store is empty, and it is polling the other voters.
    Bootstrapping,
    Running(Arc<Voter>),
}

/// A voter's opened files.
pub(crate) struct Store {
    context: Arc<Context>,
    phase: watch::Sender<Phase>,
    log: Log,
    snapshot: Arc<SnapshotFile>,
    network: Network,
    pub failure: Failure,
}

pub(crate) struct Voter {
    pub(super) context: Arc<Context>,
    pub(super) raft: Raft,
    pub(super) log: Log,
    pub(super) watch: Mutex<LeaderWatch>,
    pub(super) network: Network,
    /// This is held during a change of the voters.
    pub(super) changing: tokio::sync::Mutex<()>,
}

/// The error when this voter does not lead, or cannot reach a majority.
#[derive(Debug)]
pub(crate) struct NotLeading;

const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(1);
const HAND_OVER_TIMEOUT: Duration = Duration::from_secs(1);

impl Store {
    pub async fn open(
        context: Arc<Context>,
        engine: Arc<dyn StoreEngine>,
        phase: watch::Sender<Phase>,
    ) -> Result<Self, ControllerError> {
        let failure = Failure::default();
        let shared = context.clone();
        let reporter = failure.clone();
        let log =
            context.env.blocking(move || Log::open(&shared.env.host, &*engine, shared.directory.path(), reporter));
        let log = log.await.map_err(|error| context.storage_error(error))?;
        let snapshot = Arc::new(SnapshotFile::new(context.env.fs.clone(), context.folder.join(SNAPSHOT_FILE)));
        Ok(Self { network: Network::new(context.clone(), Some(log.clone())), context, phase, log, snapshot, failure })
    }

    /// Starts the voter. If the store is empty, this first waits for the other voters.
    pub async fn start(&self) -> Result<Arc<Voter>, ControllerError> {
        let Self { context, phase, log, snapshot, network, failure } = self;
        if log.admission().stage() == Stage::Empty {
            phase.send_replace(Phase::Bootstrapping);
            bootstrap::initialize_store(context, log, network).await?;
        }
        let id = raft_id(context.id);
        let timing = &context.timing;
        let machine = StateMachine::open(
            context.env.clone(),
            snapshot.clone(),
            context.directory.clone(),
            context.committed.clone(),
            failure.clone(),
        )
        .await
        .map_err(|error| failure.or(context.storage_error(error)))?;
        let raft = Raft::new(id, Arc::new(config(context)), network.clone(), log.clone(), machine)
            .await
            .map_err(|error| failure.or(context.storage_error(std::io::Error::other(error))))?;
        network.attach(&raft);
        // This also waits until openraft has published its first metrics.
        let stored = raft.with_raft_state(|state| state.membership_state.effective().clone()).await.unwrap_or_default();
        let is_first = stored.log_id().is_some_and(|id| id.index == 0) && !context.voters.get().is_changed();
        let stored = Vec::from_iter(stored.voter_ids().map(node_id));
        // The first membership has no addresses.
        if is_first && stored.contains(&context.id) && stored.iter().any(|id| context.voters.address(*id).is_none()) {
            let _ = raft.shutdown().await;
            return Err(ControllerError::VotersChanged {
                stored,
                configured: context.voters.get().voters.keys().copied().collect(),
            });
        }
        let election_timer = ElectionTimer::new(id, log.vote(), timing.leader_silence, timing.election_timeout);
        let watch = Mutex::new(LeaderWatch { election_timer, leader_closed: None });
        let voter = Arc::new(Voter {
            context: context.clone(),
            raft,
            log: log.clone(),
            watch,
            network: network.clone(),
            changing: Default::default(),
        });
        phase.send_replace(Phase::Running(voter.clone()));
        Ok(voter)
    }

    pub async fn close(self) {
        let phase = self.phase.send_replace(Phase::Closed);
        if let Phase::Running(voter) = phase {
            // The two run together, because openraft may be stuck on a hanging disk, and the other voters should not
            // wait for that.
            let _ = tokio::join!(voter.raft.shutdown(), self.network.resign());
        }
        self.network.disconnect_except(&[]);
        self.log.close().await;
        let snapshot = self.snapshot;
        self.context.env.blocking(move || snapshot.close()).await;
    }
}

impl Voter {
    /// Runs the voter's background tasks. Returns only if openraft stops, or the store must be replaced.
    pub async fn run(&self) -> ControllerError {
        tokio::select! {
            () = self.campaign() => {}
            () = self.run_periodic_tasks() => {}
            () = self.publish_role() => {}
            () = self.call_absent_voters() => {}
            () = self.remove_abandoned_learners() => {}
            error = self.outlived() => return error,
        }
        let cause = self.raft.metrics().borrow_watched().running_state.clone().err();
        ControllerError::Broken(cause.map_or_else(|| "Raft has stopped".to_owned(), |fatal| fatal.to_string()))
    }

    /// Returns this voter's leadership, if it has one. The voter may already be deposed without knowing it.
    pub fn leadership(&self) -> Option<LeaderId> {
        let metrics = self.raft.server_metrics();
        let metrics = metrics.borrow_watched();
        (metrics.state == ServerState::Leader).then_some(metrics.vote.leader_id)
    }

    /// Waits until this voter is elected, and returns the reason for the election.
    pub async fn elected(&self) -> (LeaderId, Reason) {
        loop {
            self.until(|| self.leadership().is_some()).await;
            if let Some(leadership) = self.leadership() {
                return (leadership, self.election_timer().on_elected(self.context.env.clock.now()));
            }
        }
    }

    pub async fn deposed(&self, leadership: LeaderId) {
        self.until(|| self.leadership() != Some(leadership)).await;
    }

    /// Confirms this leadership with a majority (ReadIndex), and waits until every committed entry is applied.
    pub async fn confirm(&self, leadership: LeaderId) -> Result<(), NotLeading> {
        self.raft.ensure_linearizable(ReadPolicy::ReadIndex).await.map_err(|_| NotLeading)?;
        (self.leadership() == Some(leadership)).then_some(()).ok_or(NotLeading)
    }

    /// Commits and applies a decision, unless the leadership under which it was made is over.
    pub async fn commit(&self, leadership: LeaderId, decision: Decision) -> Result<(), NotLeading> {
        let (responder, outcome) = ProgressResponder::complete_only();
        self.raft.write(decision).with_leader(leadership).responder(responder).await.map_err(|_| NotLeading)?;
        outcome.await.map_err(|_| NotLeading)?.map(drop).map_err(|_| NotLeading)
    }

    /// Transfers leadership to the follower with the longest log, if this voter leads, and waits briefly for that.
    pub async fn hand_over(&self) {
        if let Some(successor) = self.best_successor(|id| self.has_voter(raft_id(id))) {
            self.hand_over_to(successor, None).await;
        }
    }

    /// Returns the follower with the longest log, among those that answer and are `eligible`.
    pub(super) fn best_successor(&self, eligible: impl Fn(NodeId) -> bool) -> Option<NodeId> {
        let metrics = self.raft.metrics().borrow_watched().clone();
        let recent = |id: &u64| {
            let heard = metrics.heartbeat.as_ref().and_then(|heard| *heard.get(id)?);
            heard.is_some_and(|heard| heard.elapsed() < self.context.timing.heartbeat_interval() * 3)
        };
        let is_other_voter = |id: u64| id != self.id() && eligible(node_id(id));
        let followers = metrics.replication.iter().flatten().filter(|(id, _)| is_other_voter(**id) && recent(id));
        followers.max_by_key(|(_, matched)| **matched).map(|(id, _)| node_id(*id))
    }

    /// Transfers leadership, if this voter leads, and waits briefly for that. Without a reason, the voter is stopping.
    pub async fn hand_over_to(&self, successor: NodeId, reason: Option<&Reason>) {
        let Some(leadership) = self.leadership().filter(|_| self.has_voter(raft_id(successor))) else { return };
        self.network.set_hand_over_reason(reason);
        let _ = self.raft.trigger().transfer_leader(raft_id(successor)).await;
        // The successor may need this voter's vote, so this waits until there is a new leader.
        let succeeded = self.until(|| {
            self.leadership() != Some(leadership) && self.election_timer().has_leader(self.context.env.clock.now())
        });
        let _ = timeout(HAND_OVER_TIMEOUT, succeeded).await;
    }

    /// Describes the quorum, if this voter leads it. The observers are only the controllers that are being added.
    pub fn describe(&self) -> Option<QuorumStatus> {
        let metrics = self.raft.metrics().borrow_watched().clone();
        let heard = metrics.heartbeat?;
        let members = metrics.replication?.into_iter().map(|(id, matched)| {
            let silence = heard.get(&id).copied().flatten().map(|heard| heard.elapsed());
            let silence = if id == self.id() { Some(Duration::ZERO) } else { silence };
            QuorumMember {
                id: node_id(id),
                position: matched.map(|id| MetadataOffset(id.index)),
                last_heard: silence.map(|silence| ago(&self.context.env, silence)),
                storage: self.network.storage_id(id),
                address: metrics.membership_config.get_node(&id).and_then(|details| details.address.clone()),
            }
        });
        let (voters, observers) = members.partition(|member| self.has_voter(raft_id(member.id)));
        Some(QuorumStatus {
            leader: self.context.id,
            term: metrics.current_term,
            committed: MetadataOffset(metrics.local_committed?.index),
            voters,
            observers,
            settings: self.context.settings.for_controller(),
        })
    }

    pub(super) fn id(&self) -> u64 {
        raft_id(self.context.id)
    }

    pub(super) fn votes(&self) -> bool {
        self.log.admission().stage() == Stage::Voting
    }

    /// Triggers heartbeats, snapshots and maintenance on each tick. openraft's own timer is off, so that an idle
    /// controller wakes only once per tick.
    async fn run_periodic_tasks(&self) {
        let settings = &self.context.settings;
        let most_bytes = settings.get(keys::METADATA_LOG_MAX_RECORD_BYTES_BETWEEN_SNAPSHOTS);
        let longest = Some(settings.get(keys::METADATA_LOG_MAX_SNAPSHOT_INTERVAL_MS)).filter(|age| !age.is_zero());
        let mut maintained = self.context.env.clock.now();
        for tick in (0..self.context.timing.ticks_per_heartbeat).cycle() {
            self.context.ticked.notified().await;
            if self.context.env.clock.now() - maintained >= MAINTENANCE_INTERVAL {
                maintained = self.context.env.clock.now();
                self.log.maintain();
            }
            if self.leadership().is_some() {
                if tick == 0 && self.is_answered().await {
                    let _ = self.raft.trigger().heartbeat().await;
                }
            } else if self.election_timer().has_leader(self.context.env.clock.now()) {
                self.network.reset_silence();
            }
            let unsaved = self.context.committed.borrow().unsaved;
            if unsaved
                .is_some_and(|(since, bytes)| bytes >= most_bytes || longest.is_some_and(|age| since.elapsed() >= age))
            {
                let _ = self.raft.trigger().snapshot().await;
            }
            self.publish_status();
        }
    }

    /// Returns whether a majority answers this leader. One that can send but not receive must stop its heartbeats, or
    /// the others would never replace it. Acknowledgements also wait for the followers' disks, so their absence alone
    /// proves nothing.
    async fn is_answered(&self) -> bool {
        let timing = &self.context.timing;
        let acknowledged = self.raft.metrics().borrow_watched().last_quorum_acked;
        acknowledged.is_some_and(|acknowledged| acknowledged.elapsed() < timing.leader_silence / 2)
            || self.network.majority_answers(timing.leader_silence * 3 / 4).await
    }

    /// Publishes the status whenever the role changes. Returns when openraft has stopped.
    async fn publish_role(&self) {
        let mut metrics = self.raft.server_metrics();
        let mut adopted = None;
        loop {
            let memberships = {
                let metrics = metrics.borrow_watched();
                Some((*metrics.membership_config.log_id(), *metrics.committed_membership_config.log_id()))
            };
            if std::mem::replace(&mut adopted, memberships) != memberships {
                self.adopt_membership();
            }
            self.publish_status();
            self.context.changed.notify_waiters();
            if metrics.changed().await.is_err() {
                return;
            }
        }
    }

    fn publish_status(&self) {
        let (term, leader, acknowledged) = {
            let metrics = self.raft.metrics();
            let metrics = metrics.borrow_watched();
            (metrics.current_term, metrics.current_leader, metrics.last_quorum_acked)
        };
        let now = self.context.env.clock.now();
        let silence = match self.leadership() {
            Some(_) if self.network.voter_count() == 1 => Some(Duration::ZERO),
            Some(_) => acknowledged.map(|acknowledged| acknowledged.elapsed()),
            None => self.election_timer().last_leader().map(|(_, heard)| now - heard),
        };
        let in_quorum = self.votes() && silence.is_some_and(|silence| silence < self.context.timing.leader_silence);
        self.context.set_role(term, leader.filter(|_| in_quorum).map(node_id), now);
    }
}

fn config(context: &Context) -> Config {
    let silence = context.timing.leader_silence.as_millis() as u64;
    Config {
        enable_tick: false,
        enable_elect: false,
        // With the timer off, these only limit how long a heartbeat and a vote may take, and how long a leader without
        // a majority still accepts entries.
        heartbeat_interval: silence / 3,
        election_timeout_min: silence * 2,
        election_timeout_max: silence * 2 + 1,
        // A leader sends entries before they are on its own disk, so after a crash it must be elected again.
        enable_leader_restore: Some(false),
        // A follower that lost its disk has a shorter log than before. The `bootstrap` module makes that safe.
        allow_log_reversion: Some(true),
        snapshot_policy: SnapshotPolicy::LogsSinceLast(
            context.settings.get(keys::METADATA_LOG_MAX_ENTRIES_BETWEEN_SNAPSHOTS),
        ),
        max_in_snapshot_log_to_keep: ENTRIES_KEPT as u64,
        install_snapshot_timeout: super::network::TRANSFER_TIMEOUT.as_millis() as u64,
        ..Config::default()
    }
}
