//! The limits on connections, which all of a broker's listeners share.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::settings::Settings;
use highwater_rpc::handshake_limiter::HandshakeLimiter;
use highwater_rpc::node_connections::{ConnectionSlot, NodeConnections};
use highwater_rpc::peer_auth::PeerAuthenticator;
use parking_lot::Mutex;

use super::CloseReason;
use super::config::{ConnectionCounts, NetworkConfig};
use super::memory_pool::MemoryPool;

/// This many connections beyond the limit may be in their handshake. They are kept only if they turn out to be brokers.
const MAX_OVER_LIMIT: usize = 32;
const OVER_LIMIT_TIMEOUT: Duration = Duration::from_secs(1);
/// An unfinished TLS handshake can hold 64 KiB, which is charged to nobody.
const MAX_TLS_HANDSHAKES: usize = 1024;

pub struct ConnectionLimits {
    pub config: NetworkConfig,
    pub memory: MemoryPool,
    pub over_limit: HandshakeLimiter,
    pub tls_handshakes: HandshakeLimiter,
    pub authenticator: PeerAuthenticator,
    open: Mutex<Open>,
    nodes: NodeConnections,
}

struct Open {
    allowed: ConnectionCounts,
    total: usize,
    by_address: HashMap<IpAddr, usize>,
}

/// Counts one connection against the limits, until it is dropped.
pub struct ConnectionPermit {
    limits: Arc<ConnectionLimits>,
    address: IpAddr,
}

impl ConnectionLimits {
    pub fn new(config: NetworkConfig, authenticator: PeerAuthenticator) -> Arc<Self> {
        Arc::new(Self {
            memory: MemoryPool::new(config.max_queued_bytes),
            over_limit: HandshakeLimiter::within(MAX_OVER_LIMIT, config.node_share.unauthenticated, OVER_LIMIT_TIMEOUT),
            tls_handshakes: HandshakeLimiter::new(MAX_TLS_HANDSHAKES, config.login_limit),
            authenticator,
            open: Mutex::new(Open { allowed: config.connections, total: 0, by_address: HashMap::new() }),
            nodes: NodeConnections::new(config.node_share.admitted, config.login_limit),
            config,
        })
    }

    /// Applies new limits on the number of connections. Those that are open stay.
    pub fn reconfigure(&self, settings: &Settings) {
        self.open.lock().allowed = ConnectionCounts::new(settings);
    }

    pub(super) fn admit(self: &Arc<Self>, address: IpAddr) -> Result<ConnectionPermit, CloseReason> {
        let mut open = self.open.lock();
        let from_there = open.by_address.get(&address).copied().unwrap_or(0);
        for (count, limit) in [(open.total, open.allowed.total), (from_there, open.allowed.per_address)] {
            if count >= limit.value {
                return Err(CloseReason::TooMany { count, limit: limit.setting });
            }
        }
        open.total += 1;
        open.by_address.insert(address, from_there + 1);
        Ok(ConnectionPermit { limits: self.clone(), address })
    }

    pub(super) fn admit_node(&self) -> Result<ConnectionSlot, CloseReason> {
        let limit = "replication's share of the limit on open files";
        self.nodes.admit().ok_or(CloseReason::TooMany { count: self.nodes.capacity(), limit })
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        let mut open = self.limits.open.lock();
        open.total -= 1;
        match open.by_address.entry(self.address) {
            Entry::Occupied(mut count) if *count.get() > 1 => *count.get_mut() -= 1,
            Entry::Occupied(last) => _ = last.remove(),
            Entry::Vacant(_) => {}
        }
    }
}
