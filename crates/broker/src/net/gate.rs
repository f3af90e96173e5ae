//! The limits on connections, which all of a broker's listeners share.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::settings::{Key, keys};
use highwater_proto::descriptors::DescriptorShares;
use highwater_proto::lobby::Lobby;
use highwater_proto::login::Doorkeeper;
use highwater_proto::node_connections::{NodeConnections, Place};
use parking_lot::Mutex;

use super::Closed;
use super::memory::Memory;
use crate::context::Context;

/// Stands for no idle limit, and can still be added to an instant.
const A_CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
/// For connections beyond the limit, which are kept only if they turn out to be brokers.
const LOBBY_PLACES: usize = 32;
const LOBBY_PATIENCE: Duration = Duration::from_secs(1);
/// An unfinished TLS handshake can hold 64 KiB, which is charged to nobody.
const MAX_HANDSHAKES: usize = 1024;

pub struct Gate {
    pub idle_limit: Duration,
    pub login_limit: Duration,
    pub request_limit: Duration,
    pub failed_login_delay: Duration,
    pub max_request_bytes: Limit,
    pub max_login_bytes: Limit,
    pub memory: Memory,
    pub lobby: Lobby,
    pub handshakes: Lobby,
    pub doorkeeper: Doorkeeper,
    max_connections: Limit,
    max_per_address: Limit,
    open: Mutex<Open>,
    nodes: NodeConnections,
}

/// A number, and where it is set.
#[derive(Clone, Copy)]
pub struct Limit {
    pub value: usize,
    pub setting: &'static str,
}

#[derive(Default)]
struct Open {
    total: usize,
    by_address: HashMap<IpAddr, usize>,
}

/// One connection's place, until it is dropped.
pub struct Pass {
    gate: Arc<Gate>,
    address: IpAddr,
}

impl Gate {
    pub fn new(context: &Context) -> Arc<Self> {
        let settings = &context.settings;
        let limit = |key: Key<usize>| Limit { value: settings.get(key), setting: key.name() };
        let mut max_connections = limit(keys::MAX_CONNECTIONS);
        let shares = DescriptorShares::new(settings);
        if shares.clients < max_connections.value {
            max_connections = Limit { value: shares.clients, setting: "the limit on open files" };
        }
        Arc::new(Self {
            idle_limit: settings.get(keys::CONNECTIONS_MAX_IDLE_MS).map_or(A_CENTURY, |limit| limit.min(A_CENTURY)),
            login_limit: settings.get(keys::CONNECTIONS_MAX_LOGIN_MS),
            request_limit: settings.get(keys::SOCKET_REQUEST_MAX_MS),
            failed_login_delay: settings.get(keys::CONNECTION_FAILED_AUTHENTICATION_DELAY_MS),
            max_request_bytes: limit(keys::SOCKET_REQUEST_MAX_BYTES),
            max_login_bytes: limit(keys::SASL_SERVER_MAX_RECEIVE_SIZE),
            // As in Kafka, 0 too means no limit.
            memory: Memory::new(settings.get(keys::QUEUED_MAX_REQUEST_BYTES).filter(|limit| *limit > 0)),
            lobby: Lobby::within(LOBBY_PLACES, shares.replication.lobby, LOBBY_PATIENCE),
            handshakes: Lobby::new(MAX_HANDSHAKES, settings.get(keys::CONNECTIONS_MAX_LOGIN_MS)),
            doorkeeper: Doorkeeper::new(settings, context.directory.clone()),
            max_connections,
            max_per_address: limit(keys::MAX_CONNECTIONS_PER_IP),
            open: Mutex::default(),
            nodes: NodeConnections::new(shares.replication.admitted, settings.get(keys::CONNECTIONS_MAX_LOGIN_MS)),
        })
    }

    pub(super) fn admit(self: &Arc<Self>, address: IpAddr) -> Result<Pass, Closed> {
        let mut open = self.open.lock();
        let from_there = open.by_address.get(&address).copied().unwrap_or(0);
        for (count, limit) in [(open.total, self.max_connections), (from_there, self.max_per_address)] {
            if count >= limit.value {
                return Err(Closed::TooMany { count, limit: limit.setting });
            }
        }
        open.total += 1;
        open.by_address.insert(address, from_there + 1);
        Ok(Pass { gate: self.clone(), address })
    }

    pub(super) fn admit_node(&self) -> Result<Place, Closed> {
        let limit = "replication's share of the limit on open files";
        self.nodes.admit().ok_or(Closed::TooMany { count: self.nodes.capacity(), limit })
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        let mut open = self.gate.open.lock();
        open.total -= 1;
        match open.by_address.entry(self.address) {
            Entry::Occupied(mut count) if *count.get() > 1 => *count.get_mut() -= 1,
            Entry::Occupied(last) => _ = last.remove(),
            Entry::Vacant(_) => {}
        }
    }
}
