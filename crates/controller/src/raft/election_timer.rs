//! Decides when a voter considers the leader lost, starts a pre-vote, and grants another voter's pre-vote. This module
//! does no I/O.
//!
//! It replaces openraft's election timer and leader lease, which react only to timeouts and not to closed connections.
//! Raft's safety does not depend on any of it.

use std::time::Duration;

use highwater_metadata::{MonotonicTime, Reason};

use super::{LogId, Vote, node_id};

pub(super) struct ElectionTimer {
    id: u64,
    leader_silence: Duration,
    election_timeout: Duration,
    leader: Option<Leader>,
    /// The reason that the leader gave for its hand-over, unless it was stopping.
    hand_over_reason: Option<Reason>,
    /// Whether this voter has led since it last followed.
    led: bool,
    /// The stored vote, as last seen.
    vote: Option<Vote>,
    /// No new election starts before this time, so that the current one can finish.
    election_until: MonotonicTime,
    /// The number of elections since there was a leader. Each gets a longer timeout, so that one finishes however slow
    /// the disks are.
    elections: u32,
    /// The voter that has just got this voter's pre-vote, possibly itself, and the time until which that holds.
    pre_voted_for: Option<(u64, MonotonicTime)>,
}

struct Leader {
    vote: Vote,
    heard: MonotonicTime,
    loss: Option<LeaderLoss>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum LeaderLoss {
    ConnectionClosed,
    HandedOver,
}

/// A granted pre-vote is held this long. That covers the round trip to the real vote, during which a second candidate
/// would split the votes.
const PRE_VOTE_HOLD: Duration = Duration::from_millis(100);
const MOST_DOUBLINGS: u32 = 3;

impl ElectionTimer {
    pub fn new(id: u64, vote: Option<Vote>, leader_silence: Duration, election_timeout: Duration) -> Self {
        Self {
            id,
            leader_silence,
            election_timeout,
            leader: None,
            hand_over_reason: None,
            led: false,
            vote,
            election_until: MonotonicTime::default(),
            elections: 0,
            pre_voted_for: None,
        }
    }

    /// Records a message from a leader whose vote is at least as high as this voter's.
    pub fn on_leader_message(&mut self, vote: Vote, now: MonotonicTime) {
        // A message that the leader sent before its leadership transfer may arrive after the transfer.
        let handed_over = self.leader.take().filter(|leader| leader.vote == vote).and_then(|leader| leader.loss);
        let loss = handed_over.filter(|loss| *loss == LeaderLoss::HandedOver);
        self.leader = Some(Leader { vote, heard: now, loss });
        self.led = false;
        if loss.is_none() {
            self.election_until = MonotonicTime::default();
            self.elections = 0;
        }
    }

    pub fn on_leader_lost(&mut self, loss: LeaderLoss) {
        if let Some(leader) = &mut self.leader {
            leader.loss.get_or_insert(loss);
        }
    }

    pub fn on_handed_over(&mut self, reason: Option<Reason>) {
        self.hand_over_reason = reason;
        self.on_leader_lost(LeaderLoss::HandedOver);
    }

    /// Detects that this voter's own pre-vote has turned into an election.
    pub fn observe(&mut self, vote: Option<Vote>, now: MonotonicTime) {
        let changed = std::mem::replace(&mut self.vote, vote) != vote;
        if changed && vote.is_some_and(|vote| vote.leader_id.node_id == self.id) {
            self.join_election(now);
        }
    }

    pub fn join_election(&mut self, now: MonotonicTime) {
        self.election_until = now + self.election_timeout * (1 << self.elections.min(MOST_DOUBLINGS));
        self.elections += 1;
    }

    /// Records that this voter has been elected. Returns what happened to the previous leader.
    pub fn on_elected(&mut self, now: MonotonicTime) -> Reason {
        self.election_until = MonotonicTime::default();
        self.elections = 0;
        let led = std::mem::replace(&mut self.led, true);
        let Some(leader) = self.leader.take() else {
            return if led { Reason::ControllerDeposed { previous: node_id(self.id) } } else { Reason::Started };
        };
        let previous = node_id(leader.vote.leader_id.node_id);
        match leader.loss {
            Some(LeaderLoss::ConnectionClosed) => Reason::ControllerGone { previous },
            Some(LeaderLoss::HandedOver) => {
                self.hand_over_reason.take().unwrap_or(Reason::ControllerStopping { previous })
            }
            None if now - leader.heard < self.leader_silence => Reason::ControllerDeposed { previous },
            None => Reason::ControllerSilent { previous, millis: (now - leader.heard).as_millis() as u64 },
        }
    }

    /// Returns the last known leader, and the time of its last message.
    pub fn last_leader(&self) -> Option<(u64, MonotonicTime)> {
        self.leader.as_ref().map(|leader| (leader.vote.leader_id.node_id, leader.heard))
    }

    pub fn has_leader(&self, now: MonotonicTime) -> bool {
        self.leader.as_ref().is_some_and(|leader| leader.loss.is_none() && now - leader.heard < self.leader_silence)
    }

    /// Returns whether there is neither a leader nor an election in progress.
    pub fn is_leaderless(&self, now: MonotonicTime) -> bool {
        !self.has_leader(now) && now >= self.election_until
    }

    /// Returns whether to request pre-votes now. If so, this voter holds its own pre-vote.
    pub fn should_pre_vote(&mut self, now: MonotonicTime) -> bool {
        let should_ask = self.is_leaderless(now) && self.held_pre_vote(now).is_none_or(|holder| holder == self.id);
        if should_ask {
            self.pre_voted_for = Some((self.id, now + PRE_VOTE_HOLD));
        }
        should_ask
    }

    /// Returns whether to grant a pre-vote. Of two simultaneous candidates, the one with the longer log wins, and then
    /// the one with the lower id.
    pub fn grant_pre_vote(
        &mut self,
        candidate: u64,
        its_log: Option<LogId>,
        own_log: Option<LogId>,
        now: MonotonicTime,
    ) -> bool {
        let free = match self.held_pre_vote(now) {
            Some(holder) if holder == self.id => its_log > own_log || candidate < self.id,
            Some(holder) => holder == candidate,
            None => true,
        };
        let grants = free && its_log >= own_log && self.is_leaderless(now);
        // The hold is not renewed, or a candidate that cannot win would block all the others.
        if grants && self.held_pre_vote(now) != Some(candidate) {
            self.pre_voted_for = Some((candidate, now + PRE_VOTE_HOLD));
        }
        grants
    }

    fn held_pre_vote(&self, now: MonotonicTime) -> Option<u64> {
        self.pre_voted_for.filter(|(_, until)| now < *until).map(|(holder, _)| holder)
    }
}

#[cfg(test)]
mod tests {
    use highwater_metadata::NodeId;

    use super::super::LeaderId;
    use super::*;

    const fn at(millis: u64) -> MonotonicTime {
        MonotonicTime::from_millis(millis)
    }

    fn log(index: u64) -> Option<LogId> {
        Some(LogId::new(LeaderId { term: 1, node_id: 1 }, index))
    }

    fn following_1(id: u64) -> ElectionTimer {
        let mut election_timer = ElectionTimer::new(id, None, Duration::from_secs(2), Duration::from_secs(1));
        election_timer.on_leader_message(Vote::new_committed(1, 1), at(0));
        election_timer
    }

    fn bereaved(id: u64) -> ElectionTimer {
        let mut election_timer = following_1(id);
        election_timer.on_leader_lost(LeaderLoss::ConnectionClosed);
        election_timer
    }

    #[test]
    fn a_silent_leader_is_kept_until_the_timeout() {
        let mut election_timer = following_1(2);
        assert!(
            !election_timer.should_pre_vote(at(1999)) && !election_timer.grant_pre_vote(3, log(5), log(5), at(1999))
        );
        assert!(election_timer.should_pre_vote(at(2000)));
        assert_eq!(election_timer.on_elected(at(2010)), Reason::ControllerSilent { previous: NodeId(1), millis: 2010 });
    }

    #[test]
    fn a_closed_connection_ends_the_wait_unless_the_leader_returns() {
        let mut election_timer = bereaved(2);
        assert!(election_timer.should_pre_vote(at(1)));
        election_timer.on_leader_message(Vote::new_committed(1, 1), at(2));
        assert!(!election_timer.should_pre_vote(at(3)));
        assert_eq!(bereaved(2).on_elected(at(9)), Reason::ControllerGone { previous: NodeId(1) });
    }

    #[test]
    fn a_late_message_does_not_undo_a_hand_over() {
        let mut election_timer = following_1(2);
        election_timer.on_leader_lost(LeaderLoss::HandedOver);
        election_timer.on_leader_message(Vote::new_committed(1, 1), at(1));
        election_timer.on_leader_lost(LeaderLoss::ConnectionClosed);
        assert_eq!(election_timer.on_elected(at(2)), Reason::ControllerStopping { previous: NodeId(1) });
    }

    #[test]
    fn of_two_bids_at_once_exactly_one_is_supported() {
        for (log_2, log_3, winner) in [(5, 5, 2), (6, 5, 2), (5, 6, 3)] {
            let mut two = bereaved(2);
            let mut three = bereaved(3);
            assert!(two.should_pre_vote(at(1)) && three.should_pre_vote(at(1)));
            assert_eq!(three.grant_pre_vote(2, log(log_2), log(log_3), at(2)), winner == 2);
            assert_eq!(two.grant_pre_vote(3, log(log_3), log(log_2), at(2)), winner == 3);
            assert_eq!((two.should_pre_vote(at(30)), three.should_pre_vote(at(30))), (winner == 2, winner == 3));
        }
    }

    #[test]
    fn each_election_without_a_result_gets_more_time() {
        let mut election_timer = bereaved(2);
        election_timer.observe(Some(Vote::new(2, 2)), at(0));
        assert!(!election_timer.should_pre_vote(at(999)) && election_timer.should_pre_vote(at(1000)));
        election_timer.observe(Some(Vote::new(3, 2)), at(1000));
        assert!(
            !election_timer.grant_pre_vote(1, log(9), log(5), at(2999)) && election_timer.should_pre_vote(at(3000))
        );
    }
}
