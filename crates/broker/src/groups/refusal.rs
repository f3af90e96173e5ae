//! What a broker answers when no coordinator of its own can serve a request: wait here, or look elsewhere.

use highwater_metadata::{NodeId, Partition};
use kafka_protocol::ResponseError;

use super::coordinator::Request;
use crate::api::Freshness;

/// The first version of OffsetFetch that has UNSTABLE_OFFSET_COMMIT, which makes librdkafka repeat it.
pub const UNSTABLE_SINCE: i16 = 7;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RequestKind {
    /// One before [`UNSTABLE_SINCE`]. librdkafka never repeats it once it was told to look elsewhere, so it waits for
    /// as long as there is any doubt.
    OldOffsetFetch,
    /// One that is told to wait counts as answered, and its member stays while another coordinator may be expiring it.
    Heartbeat,
    Other,
}

/// What the broker's view says of it, in the group's partition of the offsets topic.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// The view lacks the topic.
    Unknown,
    Leader,
    /// It has a replica, and the partition has no leader.
    Candidate,
    Follower,
    None,
}

pub fn refusal(kind: RequestKind, role: Role, freshness: Freshness) -> ResponseError {
    let may_have_the_job = match (freshness, role) {
        (Freshness::Current, Role::Leader) => true,
        _ if kind == RequestKind::Heartbeat => false,
        (Freshness::Behind, Role::None) => false,
        (Freshness::Behind, _) | (Freshness::Unknown, Role::Unknown) => true,
        // A leader that hears neither from its followers nor from a controller has probably been replaced.
        (_, Role::Leader | Role::Candidate) => kind == RequestKind::OldOffsetFetch,
        _ => false,
    };
    if may_have_the_job { ResponseError::CoordinatorLoadInProgress } else { ResponseError::NotCoordinator }
}

impl RequestKind {
    pub fn of(request: &Request, version: i16) -> Self {
        match request {
            Request::Fetch { .. } if version < UNSTABLE_SINCE => Self::OldOffsetFetch,
            Request::Heartbeat { .. } => Self::Heartbeat,
            _ => Self::Other,
        }
    }
}

impl Role {
    pub fn in_partition(partition: Option<&Partition>, me: NodeId) -> Self {
        match partition {
            None => Self::Unknown,
            Some(partition) if partition.leader == Some(me) => Self::Leader,
            Some(partition) if !partition.replicas.contains(&me) => Self::None,
            Some(partition) if partition.leader.is_none() => Self::Candidate,
            Some(_) => Self::Follower,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_broker_that_may_have_the_job_tells_clients_to_wait() {
        use RequestKind::{Heartbeat, OldOffsetFetch, Other};
        let waiting = |role, freshness| {
            let waits = |kind: &RequestKind| refusal(*kind, role, freshness) != ResponseError::NotCoordinator;
            [OldOffsetFetch, Other, Heartbeat].into_iter().filter(waits).collect::<Vec<_>>()
        };
        assert_eq!(waiting(Role::Leader, Freshness::Current), [OldOffsetFetch, Other, Heartbeat]);
        assert_eq!(waiting(Role::Follower, Freshness::Behind), [OldOffsetFetch, Other]);
        assert_eq!(waiting(Role::Unknown, Freshness::Behind), [OldOffsetFetch, Other]);
        assert_eq!(waiting(Role::Leader, Freshness::Unknown), [OldOffsetFetch]);
        assert_eq!(waiting(Role::Candidate, Freshness::Current), [OldOffsetFetch]);
        assert_eq!(waiting(Role::Follower, Freshness::Current), []);
        assert_eq!(waiting(Role::Follower, Freshness::Unknown), []);
        assert_eq!(waiting(Role::None, Freshness::Behind), []);
    }
}
