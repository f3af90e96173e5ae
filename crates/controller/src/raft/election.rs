//! Watches the Raft leader, and starts an election when the [`ElectionTimer`] calls for one.

use std::time::Duration;

use highwater_rpc::backoff::Backoff;
use openraft::raft::TransferLeaderRequest;
use parking_lot::{MappedMutexGuard, MutexGuard};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::election_timer::{ElectionTimer, LeaderLoss};
use super::{Vote, Voter};

/// This delay lets the other followers also see the leader's connection close.
const BASE_DELAY: Duration = Duration::from_millis(3);
/// Each voter starts its pre-vote this much later than the voter with the next lower id.
const STAGGER: Duration = Duration::from_millis(25);
const RETRY_BACKOFF: Backoff = Backoff::gradual(Duration::from_millis(20), Duration::from_millis(300));

pub(super) struct LeaderWatch {
    pub election_timer: ElectionTimer,
    /// This is cancelled when the leader closes the connection that carried its last message.
    pub leader_closed: Option<CancellationToken>,
}

impl Voter {
    /// Starts an election whenever there is no leader. This runs for as long as the voter does.
    pub(super) async fn campaign(&self) {
        loop {
            self.until(|| self.may_campaign()).await;
            sleep(self.election_delay()).await;
            let mut backoff = RETRY_BACKOFF;
            while self.may_campaign() {
                if self.election_timer().should_pre_vote(self.context.env.clock.now()) {
                    self.end_lease().await;
                    let _ = self.raft.trigger().elect(true).await;
                }
                tokio::select! {
                    () = sleep(backoff.next_delay().mul_f64(1.0 + self.context.env.random.fraction() / 2.0)) => {}
                    () = self.until(|| !self.may_campaign()) => {}
                }
            }
        }
    }

    /// Updates the election timer, and returns it locked.
    pub(super) fn election_timer(&self) -> MappedMutexGuard<'_, ElectionTimer> {
        let mut watch = self.watch.lock();
        if watch.leader_closed.take_if(|closed| closed.is_cancelled()).is_some() {
            watch.election_timer.on_leader_lost(LeaderLoss::ConnectionClosed);
        }
        watch.election_timer.observe(self.log.vote(), self.context.env.clock.now());
        MutexGuard::map(watch, |watch| &mut watch.election_timer)
    }

    /// Records a message from the leader. This is called on arrival, because waiting for the disk could take long.
    pub(super) fn on_leader_message(&self, vote: Vote, closed: Option<CancellationToken>) {
        if !vote.committed || self.log.vote().is_some_and(|own| own > vote) {
            return;
        }
        self.context.heartbeats.on_voter_message();
        let mut watch = self.watch.lock();
        watch.election_timer.on_leader_message(vote, self.context.env.clock.now());
        watch.leader_closed = closed;
        self.context.changed.notify_waiters();
    }

    /// Works around openraft's leader lease, during which it neither requests nor grants votes. Once our election timer
    /// considers the leader lost, this ends the lease by feeding openraft a fake TransferLeader from the old leader to
    /// itself.
    pub(super) async fn end_lease(&self) {
        if let Some(vote) = self.log.vote().filter(|vote| vote.committed && vote.leader_id.node_id != self.id()) {
            let request = TransferLeaderRequest::new(vote, vote.leader_id.node_id, None);
            let _ = self.raft.handle_transfer_leader(request).await;
        }
    }

    fn may_campaign(&self) -> bool {
        self.votes()
            && self.leadership().is_none()
            && self.election_timer().is_leaderless(self.context.env.clock.now())
            && self.is_voter()
    }

    fn election_delay(&self) -> Duration {
        let lost = self.election_timer().last_leader().map(|(leader, _)| leader);
        let membership = self.network.membership();
        let voters = membership.voter_ids();
        BASE_DELAY + STAGGER * voters.filter(|id| *id < self.id() && Some(*id) != lost).count() as u32
    }

    /// Waits until `holds` is true. It is checked at every tick, and whenever the leader, its connection or this
    /// voter's role changes.
    pub(super) async fn until(&self, holds: impl Fn() -> bool) {
        loop {
            let changed = self.context.changed.notified();
            if holds() {
                return;
            }
            let closed = self.watch.lock().leader_closed.clone().unwrap_or_default();
            tokio::select! {
                () = changed => {}
                // The call is made only for its update, which removes the cancelled token.
                () = closed.cancelled() => drop(self.election_timer()),
            }
        }
    }
}
