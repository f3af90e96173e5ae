//! Watches the leader, and starts an election when the [`Vigil`] calls for one.

use std::time::Duration;

use openraft::raft::TransferLeaderRequest;
use parking_lot::{MappedMutexGuard, MutexGuard};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::vigil::{Departure, Vigil};
use super::{Vote, Voter, raft_id};

/// Lets the other followers see the leader's connection close too.
const SETTLE: Duration = Duration::from_millis(3);
/// Each voter bids this much later than the one with the next lower id.
const STAGGER: Duration = Duration::from_millis(25);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(300);

pub(super) struct Watch {
    pub vigil: Vigil,
    /// Cancelled when the leader closes the connection over which it was last heard.
    pub leader_closed: Option<CancellationToken>,
}

impl Voter {
    /// Runs for as long as the voter does.
    pub(super) async fn campaign(&self) {
        loop {
            self.until(|| self.may_bid()).await;
            sleep(self.head_start_of_others()).await;
            let mut pause = FIRST_PAUSE;
            while self.may_bid() {
                if self.vigil().bid(self.context.clock.now()) {
                    self.end_lease().await;
                    let _ = self.raft.trigger().elect(true).await;
                }
                tokio::select! {
                    () = sleep(pause.mul_f64(1.0 + fastrand::f64() / 2.0)) => {}
                    () = self.until(|| !self.may_bid()) => {}
                }
                pause = (pause * 5 / 4).min(LONGEST_PAUSE);
            }
        }
    }

    /// The vigil, brought up to date.
    pub(super) fn vigil(&self) -> MappedMutexGuard<'_, Vigil> {
        let mut watch = self.watch.lock();
        if watch.leader_closed.take_if(|closed| closed.is_cancelled()).is_some() {
            watch.vigil.departed(Departure::ConnectionClosed);
        }
        watch.vigil.observe(self.log.vote(), self.context.clock.now());
        MutexGuard::map(watch, |watch| &mut watch.vigil)
    }

    /// Called when a leader's message arrives, and not when the disk is done with it, which may take long.
    pub(super) fn heard_leader(&self, vote: Vote, closed: Option<CancellationToken>) {
        if !vote.committed || self.log.vote().is_some_and(|own| own > vote) {
            return;
        }
        self.context.health.heard_voter();
        let mut watch = self.watch.lock();
        watch.vigil.heard(vote, self.context.clock.now());
        watch.leader_closed = closed;
        self.context.changed.notify_waiters();
    }

    /// openraft neither asks for nor grants a vote for a while after it has heard a leader, unless that leader has
    /// handed over. Once the vigil has given the leader up, this says so in its name, naming no successor.
    pub(super) async fn end_lease(&self) {
        if let Some(vote) = self.log.vote().filter(|vote| vote.committed && vote.leader_id.node_id != self.id()) {
            let request = TransferLeaderRequest::new(vote, vote.leader_id.node_id, None);
            let _ = self.raft.handle_transfer_leader(request).await;
        }
    }

    fn may_bid(&self) -> bool {
        self.votes() && self.leadership().is_none() && self.vigil().is_vacant(self.context.clock.now())
    }

    fn head_start_of_others(&self) -> Duration {
        let lost = self.vigil().last_leader().map(|(leader, _)| leader);
        let voters = self.context.voters.keys().copied().map(raft_id);
        SETTLE + STAGGER * voters.filter(|id| *id < self.id() && Some(*id) != lost).count() as u32
    }

    /// Looks again at every tick, and whenever the leader, its connection or this voter's role changes.
    pub(super) async fn until(&self, holds: impl Fn() -> bool) {
        loop {
            let changed = self.context.changed.notified();
            if holds() {
                return;
            }
            let closed = self.watch.lock().leader_closed.clone().unwrap_or_default();
            tokio::select! {
                () = changed => {}
                // The guard is not wanted, only the update, which takes the spent token away.
                () = closed.cancelled() => drop(self.vigil()),
            }
        }
    }
}
