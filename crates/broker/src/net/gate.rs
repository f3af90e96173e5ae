//! The limits on client connections, which all of a broker's listeners share.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::settings::{Settings, keys};
use parking_lot::Mutex;

/// Stands for no idle limit, and can still be added to an instant.
const A_CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

pub struct Gate {
    pub idle_limit: Duration,
    pub max_request_bytes: usize,
    max_connections: usize,
    max_per_address: usize,
    open: Mutex<Open>,
}

#[derive(Default)]
struct Open {
    total: usize,
    by_address: HashMap<IpAddr, usize>,
}

/// One connection's place, until it is dropped.
pub struct Pass<'a> {
    gate: &'a Gate,
    address: IpAddr,
}

impl Gate {
    pub fn new(settings: &Settings) -> Arc<Self> {
        Arc::new(Self {
            idle_limit: settings.get(keys::CONNECTIONS_MAX_IDLE_MS).map_or(A_CENTURY, |limit| limit.min(A_CENTURY)),
            max_request_bytes: settings.get(keys::SOCKET_REQUEST_MAX_BYTES),
            max_connections: settings.get(keys::MAX_CONNECTIONS),
            max_per_address: settings.get(keys::MAX_CONNECTIONS_PER_IP),
            open: Mutex::default(),
        })
    }

    pub fn admit(&self, address: IpAddr) -> Option<Pass<'_>> {
        let mut open = self.open.lock();
        let from_there = open.by_address.get(&address).copied().unwrap_or(0);
        (open.total < self.max_connections && from_there < self.max_per_address).then(|| {
            open.total += 1;
            open.by_address.insert(address, from_there + 1);
            Pass { gate: self, address }
        })
    }
}

impl Drop for Pass<'_> {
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
