//! When a voter considers the leader lost, stands for election, and supports another's bid. Pure.
//!
//! This replaces openraft's election timer and follower lease, which know only silence. None of it bears on safety.

use std::time::Duration;

use highwater_metadata::{Moment, Reason};

use super::{LogId, Vote, node_id};

pub(super) struct Vigil {
    id: u64,
    leader_silence: Duration,
    election_timeout: Duration,
    leader: Option<Leader>,
    /// Whether this voter has led since it last followed.
    led: bool,
    /// The stored vote, as last seen.
    vote: Option<Vote>,
    /// An election that this voter takes part in is left alone until then.
    election_until: Moment,
    /// Elections since there was a leader. Each gets more time, so that one ends however slow the disks are.
    elections: u32,
    /// The voter whose pre-vote this one has just supported, perhaps itself, and until when that holds.
    backing: Option<(u64, Moment)>,
}

struct Leader {
    vote: Vote,
    heard: Moment,
    departure: Option<Departure>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Departure {
    ConnectionClosed,
    HandedOver,
}

/// Covers the round trip from a pre-vote to the real one, during which a second bid would split the votes.
const BACKING: Duration = Duration::from_millis(100);
const MOST_DOUBLINGS: u32 = 3;

impl Vigil {
    pub fn new(id: u64, vote: Option<Vote>, leader_silence: Duration, election_timeout: Duration) -> Self {
        let (leader, led, election_until, elections, backing) = Default::default();
        Self { id, leader_silence, election_timeout, leader, led, vote, election_until, elections, backing }
    }

    /// A leader that is at least as new as this voter's vote has sent something.
    pub fn heard(&mut self, vote: Vote, now: Moment) {
        // What it sent before handing over may arrive after that.
        let handed_over = self.leader.take().filter(|leader| leader.vote == vote).and_then(|leader| leader.departure);
        let departure = handed_over.filter(|departure| *departure == Departure::HandedOver);
        (self.leader, self.led) = (Some(Leader { vote, heard: now, departure }), false);
        if departure.is_none() {
            (self.election_until, self.elections) = Default::default();
        }
    }

    pub fn departed(&mut self, departure: Departure) {
        if let Some(leader) = &mut self.leader {
            leader.departure.get_or_insert(departure);
        }
    }

    /// Notices when this voter's own pre-vote has turned into an election.
    pub fn observe(&mut self, vote: Option<Vote>, now: Moment) {
        let changed = std::mem::replace(&mut self.vote, vote) != vote;
        if changed && vote.is_some_and(|vote| vote.leader_id.node_id == self.id) {
            self.join_election(now);
        }
    }

    pub fn join_election(&mut self, now: Moment) {
        self.election_until = now + self.election_timeout * (1 << self.elections.min(MOST_DOUBLINGS));
        self.elections += 1;
    }

    /// This voter has been elected. Returns what became of its predecessor.
    pub fn take_office(&mut self, now: Moment) -> Reason {
        (self.election_until, self.elections) = Default::default();
        let led = std::mem::replace(&mut self.led, true);
        let Some(leader) = self.leader.take() else {
            return if led { Reason::ControllerDeposed { previous: node_id(self.id) } } else { Reason::Started };
        };
        let previous = node_id(leader.vote.leader_id.node_id);
        match leader.departure {
            Some(Departure::ConnectionClosed) => Reason::ControllerGone { previous },
            Some(Departure::HandedOver) => Reason::ControllerStopping { previous },
            None if now - leader.heard < self.leader_silence => Reason::ControllerDeposed { previous },
            None => Reason::ControllerSilent { previous, millis: (now - leader.heard).as_millis() as u64 },
        }
    }

    /// The last leader that was heard, and when.
    pub fn last_leader(&self) -> Option<(u64, Moment)> {
        self.leader.as_ref().map(|leader| (leader.vote.leader_id.node_id, leader.heard))
    }

    pub fn has_leader(&self, now: Moment) -> bool {
        self.leader
            .as_ref()
            .is_some_and(|leader| leader.departure.is_none() && now - leader.heard < self.leader_silence)
    }

    /// Whether there is neither a leader nor an election that may yet give one.
    pub fn is_vacant(&self, now: Moment) -> bool {
        !self.has_leader(now) && now >= self.election_until
    }

    /// Whether to ask for pre-votes now.
    pub fn bid(&mut self, now: Moment) -> bool {
        let bids = self.is_vacant(now) && self.backed(now).is_none_or(|backed| backed == self.id);
        if bids {
            self.backing = Some((self.id, now + BACKING));
        }
        bids
    }

    /// Whether to support a pre-vote. Of two voters that bid at once, the longer log wins, and then the lower id.
    pub fn support(&mut self, candidate: u64, its_log: Option<LogId>, own_log: Option<LogId>, now: Moment) -> bool {
        let free = match self.backed(now) {
            Some(backed) if backed == self.id => its_log > own_log || candidate < self.id,
            Some(backed) => backed == candidate,
            None => true,
        };
        let supports = free && its_log >= own_log && self.is_vacant(now);
        // Not renewed, or a candidate that cannot win would keep everybody else from bidding.
        if supports && self.backed(now) != Some(candidate) {
            self.backing = Some((candidate, now + BACKING));
        }
        supports
    }

    fn backed(&self, now: Moment) -> Option<u64> {
        self.backing.filter(|(_, until)| now < *until).map(|(backed, _)| backed)
    }
}

#[cfg(test)]
mod tests {
    use highwater_metadata::NodeId;

    use super::super::LeaderId;
    use super::*;

    const fn at(millis: u64) -> Moment {
        Moment::from_millis(millis)
    }

    fn log(index: u64) -> Option<LogId> {
        Some(LogId::new(LeaderId { term: 1, node_id: 1 }, index))
    }

    fn following_1(id: u64) -> Vigil {
        let mut vigil = Vigil::new(id, None, Duration::from_secs(2), Duration::from_secs(1));
        vigil.heard(Vote::new_committed(1, 1), at(0));
        vigil
    }

    fn bereaved(id: u64) -> Vigil {
        let mut vigil = following_1(id);
        vigil.departed(Departure::ConnectionClosed);
        vigil
    }

    #[test]
    fn a_silent_leader_is_kept_until_the_timeout() {
        let mut vigil = following_1(2);
        assert!(!vigil.bid(at(1999)) && !vigil.support(3, log(5), log(5), at(1999)));
        assert!(vigil.bid(at(2000)));
        assert_eq!(vigil.take_office(at(2010)), Reason::ControllerSilent { previous: NodeId(1), millis: 2010 });
    }

    #[test]
    fn a_closed_connection_ends_the_wait_unless_the_leader_returns() {
        let mut vigil = bereaved(2);
        assert!(vigil.bid(at(1)));
        vigil.heard(Vote::new_committed(1, 1), at(2));
        assert!(!vigil.bid(at(3)));
        assert_eq!(bereaved(2).take_office(at(9)), Reason::ControllerGone { previous: NodeId(1) });
    }

    #[test]
    fn a_late_message_does_not_undo_a_hand_over() {
        let mut vigil = following_1(2);
        vigil.departed(Departure::HandedOver);
        vigil.heard(Vote::new_committed(1, 1), at(1));
        vigil.departed(Departure::ConnectionClosed);
        assert_eq!(vigil.take_office(at(2)), Reason::ControllerStopping { previous: NodeId(1) });
    }

    #[test]
    fn of_two_bids_at_once_exactly_one_is_supported() {
        for (log_2, log_3, winner) in [(5, 5, 2), (6, 5, 2), (5, 6, 3)] {
            let (mut two, mut three) = (bereaved(2), bereaved(3));
            assert!(two.bid(at(1)) && three.bid(at(1)));
            assert_eq!(three.support(2, log(log_2), log(log_3), at(2)), winner == 2);
            assert_eq!(two.support(3, log(log_3), log(log_2), at(2)), winner == 3);
            assert_eq!((two.bid(at(30)), three.bid(at(30))), (winner == 2, winner == 3));
        }
    }

    #[test]
    fn each_election_without_a_result_gets_more_time() {
        let mut vigil = bereaved(2);
        vigil.observe(Some(Vote::new(2, 2)), at(0));
        assert!(!vigil.bid(at(999)) && vigil.bid(at(1000)));
        vigil.observe(Some(Vote::new(3, 2)), at(1000));
        assert!(!vigil.support(1, log(9), log(5), at(2999)) && vigil.bid(at(3000)));
    }
}
