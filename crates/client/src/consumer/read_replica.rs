//! Which replica a partition is fetched from (KIP-392). This module uses no I/O and no clock.

use std::time::Duration;

use tokio::time::Instant;

use crate::metadata::Leader;

/// How long the leader serves a partition after its follower has answered with an error.
const AFTER_REFUSAL: Duration = Duration::from_secs(5);
/// The same for a follower that did not answer. It is longer, because finding that out can take a whole timeout.
const AFTER_SILENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum ReadReplica {
    /// The leader, which may name a follower.
    #[default]
    Leader,
    /// The follower that a leader has named.
    Follower { broker: i32, named_by: Leader, until: Instant },
    /// The leader, which is not told the rack. It cannot know that this client failed to read from the follower, and
    /// would name the same one again.
    LeaderOnly { until: Instant },
}

impl ReadReplica {
    /// Returns the broker to fetch from. A choice ends with its time, and a follower also with the leader that named it.
    pub fn choose(&mut self, leader: Leader, now: Instant) -> i32 {
        match *self {
            Self::Follower { broker, named_by, until } if named_by == leader && now < until => return broker,
            Self::LeaderOnly { until } if now < until => {}
            _ => *self = Self::Leader,
        }
        leader.id
    }

    /// Returns the choice after a fetch from a follower has failed. It lasts for at most `max_age`.
    pub fn after_failure(has_answered: bool, max_age: Duration, now: Instant) -> Self {
        Self::LeaderOnly { until: now + max_age.min(if has_answered { AFTER_REFUSAL } else { AFTER_SILENCE }) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEADER: Leader = Leader { id: 1, epoch: 4 };
    const MAX_AGE: Duration = Duration::from_secs(300);

    #[test]
    fn a_follower_serves_until_its_time_is_up_or_the_leader_changes() {
        let now = Instant::now();
        let follower = || ReadReplica::Follower { broker: 3, named_by: LEADER, until: now + MAX_AGE };
        assert_eq!(follower().choose(LEADER, now + MAX_AGE / 2), 3);
        assert_eq!(follower().choose(LEADER, now + MAX_AGE), 1);
        assert_eq!(follower().choose(Leader { id: 1, epoch: 5 }, now), 1);
    }

    #[test]
    fn after_a_failure_the_leader_serves_for_a_while_before_it_may_name_a_follower_again() {
        let now = Instant::now();
        let mut replica = ReadReplica::after_failure(false, MAX_AGE, now);
        assert_eq!(replica.choose(LEADER, now + AFTER_REFUSAL), 1);
        assert!(matches!(replica, ReadReplica::LeaderOnly { .. }));
        assert_eq!((replica.choose(LEADER, now + AFTER_SILENCE), replica), (1, ReadReplica::Leader));
    }
}
