//! Which member of a group had which partition, and when.
//!
//! A member that is cut off may believe for a while that it still has a partition. So an ownership counts only from the
//! assignment to the start of the latest commit that the coordinator accepted.

use std::time::Duration;

use highwater_client::TopicPartition;

use super::Violation;

pub type OwnershipId = usize;

#[derive(Default)]
pub struct Owners(Vec<Ownership>);

struct Ownership {
    group: String,
    member: String,
    partition: TopicPartition,
    assigned: Duration,
    confirmed: Option<Duration>,
}

impl Owners {
    pub fn assign(&mut self, group: &str, member: &str, partition: &TopicPartition, now: Duration) -> OwnershipId {
        let (group, member) = (group.to_owned(), member.to_owned());
        self.0.push(Ownership { group, member, partition: partition.clone(), assigned: now, confirmed: None });
        self.0.len() - 1
    }

    /// Notes that a commit which began at this time was accepted.
    pub fn confirm(&mut self, id: OwnershipId, began: Duration) -> Result<(), Violation> {
        self.0[id].confirmed = Some(began);
        let own = &self.0[id];
        let overlaps = |other: &&Ownership| {
            (other.assigned < began && other.confirmed > Some(own.assigned))
                && (other.group == own.group && other.partition == own.partition && other.member != own.member)
        };
        let Some(other) = self.0.iter().find(overlaps) else { return Ok(()) };
        let detail = format!(
            "{} had {} from {:?} to {began:?}, and {} from {:?} to {:?}",
            own.member, own.partition, own.assigned, other.member, other.assigned, other.confirmed
        );
        Err(Violation::new("a partition had two owners", detail))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_owner_must_not_commit_after_its_successor_was_assigned() {
        let (partition, at) = (TopicPartition::new("t", 0), Duration::from_secs);
        let mut owners = Owners::default();
        let first = owners.assign("g", "a", &partition, at(1));
        owners.confirm(first, at(2)).unwrap();
        let second = owners.assign("g", "b", &partition, at(3));
        owners.confirm(second, at(4)).unwrap();
        assert!(owners.confirm(first, at(5)).is_err());
    }
}
