//! What a handler knows about its request and about the client that sent it.

use std::net::SocketAddr;
use std::sync::Arc;

use highwater_metadata::{Address, Broker, BrokerState, Partition};
use highwater_wire::{Endpoint, LeaderHint, RequestHeader};
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::catch_up::Freshness;
use super::permissions::KnownTopics;
use super::services::ApiServices;
use crate::replication::View;

/// Who is at the other end of a connection, and the broker that they have reached.
pub struct Caller {
    pub services: Arc<ApiServices>,
    /// They are told of other brokers' listeners of the same name.
    pub listener: Arc<str>,
    pub peer: SocketAddr,
    /// Who they have proved to be, such as `User:app`.
    pub principal: Arc<str>,
    pub known_topics: KnownTopics,
}

/// One request of a caller.
pub struct Call<'a> {
    pub caller: &'a Caller,
    pub services: &'a Arc<ApiServices>,
    pub header: &'a RequestHeader,
    pub version: i16,
    /// The size of its body.
    pub bytes: usize,
    pub(super) arrived: Instant,
    /// Set once it has had to catch up with the controller.
    pub(super) freshness: OnceCell<Freshness>,
}

impl<'a> Call<'a> {
    pub fn new(caller: &'a Caller, header: &'a RequestHeader, bytes: usize) -> Self {
        Self {
            caller,
            services: &caller.services,
            header,
            version: header.version,
            bytes,
            arrived: Instant::now(),
            freshness: OnceCell::new(),
        }
    }
}

impl Caller {
    /// Where this caller reaches a broker. A fenced one, or one without such a listener, is hidden.
    pub fn address_of<'a>(&self, broker: &'a Broker) -> Option<&'a Address> {
        broker.profile.listeners.get(&*self.listener).filter(|_| broker.state != BrokerState::Fenced)
    }

    /// Who leads instead of this broker. Its address is added to `endpoints`.
    pub(super) fn leader_hint(
        &self,
        view: &View,
        state: &Partition,
        endpoints: &mut Vec<Endpoint>,
    ) -> Option<LeaderHint> {
        let broker = view.image.brokers.get(&state.leader?)?;
        let Address { host, port } = self.address_of(broker)?;
        let id = broker.id.0;
        if endpoints.iter().all(|endpoint| endpoint.id != id) {
            endpoints.push(Endpoint { id, host: host.clone(), port: *port, rack: broker.profile.rack.clone() });
        }
        Some(LeaderHint { id, epoch: state.leader_epoch.0 })
    }
}
