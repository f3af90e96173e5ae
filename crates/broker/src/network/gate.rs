//! The limits on connections, which all of a broker's listeners share.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use highwater_proto::lobby::Lobby;
use highwater_proto::login::Doorkeeper;
use highwater_proto::node_connections::{NodeConnections, Place};
use parking_lot::Mutex;

use super::Closed;
use super::config::NetworkConfig;
use super::memory::Memory;

/// For connections beyond the limit, which are kept only if they turn out to be brokers.
const LOBBY_PLACES: usize = 32;
const LOBBY_PATIENCE: Duration = Duration::from_secs(1);
/// An unfinished TLS handshake can hold 64 KiB, which is charged to nobody.
const MAX_HANDSHAKES: usize = 1024;

pub struct Gate {
    pub config: NetworkConfig,
    pub memory: Memory,
    pub lobby: Lobby,
    pub handshakes: Lobby,
    pub doorkeeper: Doorkeeper,
    open: Mutex<Open>,
    nodes: NodeConnections,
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
    pub fn new(config: NetworkConfig, doorkeeper: Doorkeeper) -> Arc<Self> {
        Arc::new(Self {
            memory: Memory::new(config.max_queued_bytes),
            lobby: Lobby::within(LOBBY_PLACES, config.node_share.lobby, LOBBY_PATIENCE),
            handshakes: Lobby::new(MAX_HANDSHAKES, config.login_limit),
            doorkeeper,
            open: Mutex::default(),
            nodes: NodeConnections::new(config.node_share.admitted, config.login_limit),
            config,
        })
    }

    pub(super) fn admit(self: &Arc<Self>, address: IpAddr) -> Result<Pass, Closed> {
        let mut open = self.open.lock();
        let from_there = open.by_address.get(&address).copied().unwrap_or(0);
        for (count, limit) in [(open.total, self.config.max_connections), (from_there, self.config.max_per_address)] {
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
