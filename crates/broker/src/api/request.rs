//! What a handler knows about its request and about the client that sent it.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use highwater_metadata::{Address, BrokerRegistration, BrokerState, MetadataImage, NodeId, PartitionRegistration};
use highwater_wire::{Endpoint, LeaderHint, RequestHeader};
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::catch_up::Freshness;
use super::fetch_sessions::LastFetch;
use super::permissions::KnownTopics;
use super::services::ApiServices;
use crate::coordinator::ConnectionId;
use crate::error::PartitionError;
use crate::quota::{ConnectionQuota, Usage};
use crate::replication::{BrokerSnapshot, LocalTopic};

/// The client at the other end of a connection, and the broker that it has reached.
pub struct ClientConnection {
    pub services: Arc<ApiServices>,
    /// The client is given the other brokers' addresses for the listener of this name.
    pub listener: Arc<str>,
    pub peer: SocketAddr,
    /// The authenticated principal, such as `User:app`.
    pub principal: Arc<str>,
    pub known_topics: KnownTopics,
    pub last_fetch: LastFetch,
    pub quota: Arc<ConnectionQuota>,
    pub id: ConnectionId,
    /// A handler sets this to end the connection.
    pub disconnect: OnceLock<Disconnect>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disconnect {
    /// The client must ask another broker for a coordinator. It gets the response first.
    StaleCoordinator,
    /// The client has moved on to a newer connection. There is no response.
    Abandoned,
}

/// One request of a client.
pub struct RequestContext<'a> {
    pub client: &'a ClientConnection,
    pub services: &'a Arc<ApiServices>,
    pub header: &'a RequestHeader,
    pub version: i16,
    /// The size of the request's body.
    pub bytes: usize,
    pub(super) arrived: Instant,
    /// This is set once the request has had to catch up with the controller.
    pub(super) freshness: OnceCell<Freshness>,
}

impl<'a> RequestContext<'a> {
    pub fn new(client: &'a ClientConnection, header: &'a RequestHeader, bytes: usize) -> Self {
        Self {
            client,
            services: &client.services,
            header,
            version: header.version,
            bytes,
            arrived: Instant::now(),
            freshness: OnceCell::new(),
        }
    }
}

impl ClientConnection {
    /// Charges a request to the client's quotas; see [`ConnectionQuota::charge`].
    #[inline]
    pub fn charge(&self, header: &RequestHeader, usage: Usage) -> Duration {
        self.quota.charge(&self.principal, header.client_id.as_deref(), usage)
    }

    /// Returns the address at which this client reaches a broker. A fenced broker, or one without this listener, has
    /// none.
    pub fn address_of<'a>(&self, broker: &'a BrokerRegistration) -> Option<&'a Address> {
        broker.profile.listeners.get(&*self.listener).filter(|_| broker.state != BrokerState::Fenced)
    }

    /// Returns the partition's leader, if this client can be given its address.
    pub(super) fn reachable_leader(&self, image: &MetadataImage, state: &PartitionRegistration) -> Option<NodeId> {
        state.leader.filter(|id| self.reaches(image, *id))
    }

    /// Returns the replicas that this client cannot be given an address for, and the followers that have a fault.
    pub(super) fn offline_replicas(
        &self,
        image: &MetadataImage,
        state: &PartitionRegistration,
    ) -> impl Iterator<Item = NodeId> {
        let is_faulty_follower = move |id| state.fault(id).is_some() && state.leader != Some(id);
        state.replicas.iter().copied().filter(move |&id| !self.reaches(image, id) || is_faulty_follower(id))
    }

    fn reaches(&self, image: &MetadataImage, broker: NodeId) -> bool {
        image.brokers.get(&broker).is_some_and(|broker| self.address_of(broker).is_some())
    }

    /// Returns the leader that a client should go to after `error`, and adds its address to `endpoints`.
    pub(super) fn leader_hint(
        &self,
        snapshot: &BrokerSnapshot,
        topic: &LocalTopic,
        index: i32,
        error: &PartitionError,
        endpoints: &mut Vec<Endpoint>,
    ) -> Option<LeaderHint> {
        let (leader, epoch) = error.wants_leader_hint().then(|| topic.latest_leader(index))??;
        // A client that is sent back to the broker which has refused it does not look any further.
        if leader == self.services.node_id && matches!(error, PartitionError::NotLeader) {
            return None;
        }
        let broker = snapshot.image.brokers.get(&leader)?;
        let Address { host, port } = self.address_of(broker)?;
        let id = broker.id.0;
        if endpoints.iter().all(|endpoint| endpoint.id != id) {
            endpoints.push(Endpoint { id, host: host.clone(), port: *port, rack: broker.profile.rack.clone() });
        }
        Some(LeaderHint { id, epoch: epoch.0 })
    }
}
