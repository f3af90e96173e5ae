//! What a broker answers when no coordinator of its own can serve a request: wait here, or look elsewhere.

use std::sync::Arc;

use highwater_metadata::{NodeId, OFFSETS_TOPIC, Partition};
use kafka_protocol::ResponseError;

use super::catch_up::{Freshness, PATIENTLY};
use super::request::Call;
use crate::coordinator::partition_for;
use crate::group::Command;
use crate::group::state::{Outcome, Request};

#[derive(Clone, Copy, Debug, PartialEq)]
enum RequestKind {
    /// One that does not ask for stable offsets. It waits for as long as there is any doubt: told to look elsewhere, an
    /// old librdkafka consumer never repeats it, and librdkafka's admin client crashes.
    PlainOffsetFetch,
    /// One that is told to wait counts as answered, and its member stays while another coordinator may be expiring it.
    Heartbeat,
    Other,
}

/// What the broker's view says of it, in the group's partition of the offsets topic.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Role {
    /// The view lacks the topic.
    Unknown,
    Leader,
    /// It has a replica, and the partition has no leader.
    Candidate,
    Follower,
    None,
}

/// Puts a request to the group's coordinator, if that is here.
pub async fn send_to_coordinator(call: &Call<'_>, group: &str, request: Request) -> Outcome {
    let kind = RequestKind::of(&request);
    let mut shard = call.services.groups.shard_for(group);
    if shard.is_none() {
        // The client may have heard of this broker's job sooner than the broker.
        call.catch_up(PATIENTLY).await;
        shard = call.services.groups.shard_for(group);
    }
    if let Some(shard) = shard {
        match shard.request(|reply| Command::Request { group: group.into(), request, reply }).await {
            // The epoch has ended, or may have. That does not say who leads in the next.
            Err(ResponseError::NotCoordinator) => {}
            outcome => return outcome,
        }
    }
    let freshness = call.catch_up(PATIENTLY).await;
    let view = call.services.view();
    let partition =
        view.image.topic_named(OFFSETS_TOPIC).and_then(|topic| topic.partition(partition_for(group, topic)));
    Err(refusal(kind, Role::in_partition(partition.map(Arc::as_ref), call.services.node_id), freshness))
}

fn refusal(kind: RequestKind, role: Role, freshness: Freshness) -> ResponseError {
    let may_have_the_job = match (freshness, role) {
        (Freshness::Current, Role::Leader) => true,
        _ if kind == RequestKind::Heartbeat => false,
        (Freshness::Behind, Role::None) => false,
        (Freshness::Behind, _) | (Freshness::Unknown, Role::Unknown) => true,
        // A leader that hears neither from its followers nor from a controller has probably been replaced.
        (_, Role::Leader | Role::Candidate) => kind == RequestKind::PlainOffsetFetch,
        _ => false,
    };
    if may_have_the_job { ResponseError::CoordinatorLoadInProgress } else { ResponseError::NotCoordinator }
}

impl RequestKind {
    fn of(request: &Request) -> Self {
        match request {
            Request::Fetch { stable: false, .. } => Self::PlainOffsetFetch,
            Request::Heartbeat { .. } => Self::Heartbeat,
            _ => Self::Other,
        }
    }
}

impl Role {
    fn in_partition(partition: Option<&Partition>, me: NodeId) -> Self {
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
        use RequestKind::{Heartbeat, Other, PlainOffsetFetch};
        let waiting = |role, freshness| {
            let waits = |kind: &RequestKind| refusal(*kind, role, freshness) != ResponseError::NotCoordinator;
            [PlainOffsetFetch, Other, Heartbeat].into_iter().filter(waits).collect::<Vec<_>>()
        };
        assert_eq!(waiting(Role::Leader, Freshness::Current), [PlainOffsetFetch, Other, Heartbeat]);
        assert_eq!(waiting(Role::Follower, Freshness::Behind), [PlainOffsetFetch, Other]);
        assert_eq!(waiting(Role::Unknown, Freshness::Behind), [PlainOffsetFetch, Other]);
        assert_eq!(waiting(Role::Leader, Freshness::Unknown), [PlainOffsetFetch]);
        assert_eq!(waiting(Role::Candidate, Freshness::Current), [PlainOffsetFetch]);
        assert_eq!(waiting(Role::Follower, Freshness::Current), []);
        assert_eq!(waiting(Role::Follower, Freshness::Unknown), []);
        assert_eq!(waiting(Role::None, Freshness::Behind), []);
    }
}
