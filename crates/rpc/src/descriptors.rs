//! Divides a node's limit on open files between its uses, so that none can starve another.

use highwater_metadata::settings::{Settings, keys};
use rustix::process::{Resource, getrlimit};

/// These are reserved for the standard streams, the runtimes, the listeners, the controller's store, and briefly opened
/// files.
const FOR_PROCESS: usize = 26;
/// Keeping more segment files open than this brings no benefit.
const MOST_SEGMENT_FILES: usize = 1 << 16;

/// The number of file descriptors that each use may hold. The remainder is for the process and its outgoing
/// connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DescriptorShares {
    pub clients: usize,
    pub segment_files: usize,
    pub replication: NodeShare,
    pub controller: NodeShare,
    pub http: usize,
}

/// The share of a listener to which other nodes connect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NodeShare {
    /// The limit on connections that have not yet authenticated as nodes.
    pub unauthenticated: usize,
    pub admitted: usize,
}

impl DescriptorShares {
    /// Computes the shares from this process's limit.
    pub fn new(settings: &Settings) -> Self {
        let limit = getrlimit(Resource::Nofile).current.and_then(|limit| u32::try_from(limit).ok()).unwrap_or(u32::MAX);
        let roles = settings.get(keys::PROCESS_ROLES);
        let is_broker = roles.iter().any(|role| role == "broker");
        Self::divide(limit as usize, is_broker, settings.get(keys::MAX_CONNECTIONS))
    }

    fn divide(limit: usize, is_broker: bool, max_connections: usize) -> Self {
        let spare = limit.saturating_sub(FOR_PROCESS);
        let percent = |share: usize| spare.saturating_mul(share) / 100;
        let controller = NodeShare::split(percent(if is_broker { 8 } else { 70 }).max(12), 1024, 2048);
        let replication = NodeShare::split(percent(4).max(8), 128, 1024);
        let http = percent(2).clamp(8, 256);
        let dialled = percent(6).max(10);
        let rest = spare.saturating_sub(controller.total() + replication.total() + http + dialled);
        let clients = percent(70).min(rest - rest / 10).max(1).min(max_connections);
        let segment_files = rest.saturating_sub(clients).clamp(4, MOST_SEGMENT_FILES);
        Self { clients, segment_files, replication, controller, http }
    }
}

impl NodeShare {
    fn split(total: usize, most_unauthenticated: usize, most_admitted: usize) -> Self {
        let unauthenticated = (total / 3).clamp(3, most_unauthenticated);
        Self { unauthenticated, admitted: (total - unauthenticated).min(most_admitted) }
    }

    fn total(self) -> usize {
        self.unauthenticated + self.admitted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shares_leave_room_for_the_process_and_for_dialling() {
        for limit in (128..5000).chain([20_000, 65_536, 1 << 20, u32::MAX as usize]) {
            for (is_broker, max_connections) in [(true, 10), (true, 16_384), (true, usize::MAX), (false, 16_384)] {
                let DescriptorShares { clients, segment_files, replication, controller, http } =
                    DescriptorShares::divide(limit, is_broker, max_connections);
                let for_broker = if is_broker { clients + segment_files + replication.total() } else { 0 };
                assert!(for_broker + controller.total() + http + FOR_PROCESS + 10 <= limit, "{limit}");
            }
        }
    }

    #[test]
    fn segment_files_get_what_clients_may_not_use() {
        let shares = DescriptorShares::divide(65_536, true, 16_384);
        assert_eq!(shares.clients, 16_384);
        assert!(shares.segment_files > 65_536 / 2);
    }
}
