//! Routes a request to its coordinator's shard. If no shard here can serve it, this chooses between
//! COORDINATOR_LOAD_IN_PROGRESS, which makes the client retry here, and NOT_COORDINATOR, which makes it look elsewhere.

use std::time::Duration;

use highwater_metadata::{MetadataImage, MetadataOffset, NodeId, PartitionRegistration};
use kafka_protocol::ResponseError;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::catch_up::{Freshness, LONG_CATCH_UP};
use super::request::RequestContext;
use crate::coordinator::{CoordinatorRuntime, Reply, Shard, partition_for};

/// A client that was sent away looks the coordinator up again within this time.
const LOOKUP_WINDOW: Duration = Duration::from_secs(2);
/// A broker that is behind keeps clients waiting only while it has applied some metadata within this time.
const MAX_METADATA_STALL: Duration = Duration::from_secs(3);

/// When this broker last sent a client away from a coordinator that its own metadata names, and that metadata's position.
#[derive(Default)]
pub struct StaleCoordinator(Mutex<Option<(Instant, MetadataOffset)>>);

impl StaleCoordinator {
    /// Returns whether `image` is probably wrong where it names this broker as a coordinator.
    pub fn doubts(&self, image: &MetadataImage) -> bool {
        self.0.lock().is_some_and(|(at, position)| position == image.position && at.elapsed() < LOOKUP_WINDOW)
    }
}

/// When this broker was first found to be behind with its metadata, and the position that it had then.
#[derive(Default)]
pub struct MetadataStall(Mutex<Option<(Instant, MetadataOffset)>>);

impl MetadataStall {
    /// Notes that the broker is behind at `position`, and returns whether it has been so for too long.
    fn has_lasted(&self, position: MetadataOffset) -> bool {
        let mut stall = self.0.lock();
        stall.take_if(|(_, earlier)| *earlier != position);
        let (since, _) = stall.get_or_insert((Instant::now(), position));
        since.elapsed() >= MAX_METADATA_STALL
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RequestKind {
    /// An OffsetFetch that does not require stable offsets is told to retry here while the leadership is in doubt.
    /// After NOT_COORDINATOR an old librdkafka consumer never repeats it, and librdkafka's admin client crashes.
    PlainOffsetFetch,
    /// A Heartbeat that is told to wait counts as successful, so its member would stay here while another coordinator
    /// may be expiring it.
    Heartbeat,
    Other,
}

/// This broker's role in the coordinator's partition of the internal topic, according to its metadata.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Role {
    /// The metadata does not have the internal topic.
    Unknown,
    Leader,
    /// This broker has a replica, and the partition has no leader.
    Candidate,
    Follower,
    None,
}

/// Sends a command to the shard of `key`, if this broker is the coordinator.
pub async fn send_to_coordinator<S: Shard, T>(
    cx: &RequestContext<'_>,
    runtime: &CoordinatorRuntime<S>,
    key: &str,
    kind: RequestKind,
    command: impl FnOnce(Reply<T>) -> S::Command,
) -> Result<T, ResponseError> {
    let mut shard = runtime.shard_for(key);
    if shard.is_none() {
        // The client may have learnt that this broker is the coordinator before the broker did.
        cx.catch_up(LONG_CATCH_UP).await;
        shard = runtime.shard_for(key);
    }
    let partition_in = |image: &MetadataImage| {
        image.topic_named(S::TOPIC).and_then(|topic| topic.partition(partition_for(key, topic))).cloned()
    };
    // Below the minimum, a replica outside the ISR may be elected without any follower showing it. Only the controller
    // can then say that this broker still leads.
    if shard.is_some() && partition_in(&cx.services.snapshot().image).is_some_and(|it| !it.has_min_isr()) {
        let is_current = cx.catch_up(LONG_CATCH_UP).await == Freshness::Current;
        shard = runtime.shard_for(key).filter(|_| is_current);
    }
    if let Some(shard) = shard {
        match shard.request(command).await {
            // The leader epoch has ended, or may have. This broker may still lead in the next one.
            Err(ResponseError::NotCoordinator) => {}
            outcome => return outcome,
        }
    }
    let mut freshness = cx.catch_up(LONG_CATCH_UP).await;
    let snapshot = cx.services.snapshot();
    if freshness == Freshness::Behind && cx.services.metadata_stall.has_lasted(snapshot.image.position) {
        // It will not learn of its successor, any more than a broker that is cut off from the controller.
        freshness = Freshness::Unknown;
    }
    let role = Role::in_partition(partition_in(&snapshot.image).as_deref(), cx.services.node_id);
    let error = routing_error(kind, role, freshness);
    if (error, role, freshness) == (ResponseError::NotCoordinator, Role::Leader, Freshness::Unknown) {
        *cx.services.stale_coordinator.0.lock() = Some((Instant::now(), snapshot.image.position));
    }
    Err(error)
}

fn routing_error(kind: RequestKind, role: Role, freshness: Freshness) -> ResponseError {
    let may_be_coordinator = match (freshness, role) {
        (Freshness::Current, Role::Leader) => true,
        _ if kind == RequestKind::Heartbeat => false,
        (Freshness::Behind, Role::None) => false,
        (Freshness::Behind, _) | (Freshness::Unknown, Role::Unknown) => true,
        // A leader that hears neither from its followers nor from a controller has probably been replaced.
        (_, Role::Leader | Role::Candidate) => kind == RequestKind::PlainOffsetFetch,
        _ => false,
    };
    if may_be_coordinator { ResponseError::CoordinatorLoadInProgress } else { ResponseError::NotCoordinator }
}

impl Role {
    fn in_partition(partition: Option<&PartitionRegistration>, me: NodeId) -> Self {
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

    #[tokio::test(start_paused = true)]
    async fn a_stall_counts_from_the_last_metadata_that_was_applied() {
        let stall = MetadataStall::default();
        assert!(!stall.has_lasted(MetadataOffset(7)));
        tokio::time::advance(MAX_METADATA_STALL).await;
        assert!(stall.has_lasted(MetadataOffset(7)));
        assert!(!stall.has_lasted(MetadataOffset(8)));
    }

    #[test]
    fn only_a_broker_that_may_have_the_job_tells_clients_to_wait() {
        use RequestKind::{Heartbeat, Other, PlainOffsetFetch};
        let waiting = |role, freshness| {
            let waits = |kind: &RequestKind| routing_error(*kind, role, freshness) != ResponseError::NotCoordinator;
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
