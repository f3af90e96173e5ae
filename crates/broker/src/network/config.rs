//! The settings of a broker's listeners.

use std::time::Duration;

use highwater_metadata::settings::{Key, Settings, keys};
use highwater_rpc::descriptors::{DescriptorShares, NodeShare};

/// This stands for no idle limit, and can still be added to an instant.
const A_CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

pub struct NetworkConfig {
    /// `connections.max.idle.ms`.
    pub idle_limit: Duration,
    /// `connections.max.login.ms`.
    pub login_limit: Duration,
    /// `socket.request.max.ms`.
    pub request_limit: Duration,
    /// `connection.failed.authentication.delay.ms`.
    pub failed_login_delay: Duration,
    pub max_request_bytes: Limit,
    pub max_login_bytes: Limit,
    /// `queued.max.request.bytes`.
    pub max_queued_bytes: Option<usize>,
    /// The limits at the start. [`ConnectionLimits`](super::ConnectionLimits) has the current ones.
    pub connections: ConnectionCounts,
    /// The file descriptors that are kept for the connections of other brokers.
    pub node_share: NodeShare,
}

/// How many client connections a broker holds. Both limits are dynamic.
#[derive(Clone, Copy)]
pub struct ConnectionCounts {
    pub total: Limit,
    pub per_address: Limit,
}

/// A limit, and the name of the setting that it comes from.
#[derive(Clone, Copy)]
pub struct Limit {
    pub value: usize,
    pub setting: &'static str,
}

impl NetworkConfig {
    pub fn new(settings: &Settings) -> Self {
        let limit = |key: Key<usize>| Limit { value: settings.get(key), setting: key.name() };
        Self {
            idle_limit: settings.get(keys::CONNECTIONS_MAX_IDLE_MS).map_or(A_CENTURY, |limit| limit.min(A_CENTURY)),
            login_limit: settings.get(keys::CONNECTIONS_MAX_LOGIN_MS),
            request_limit: settings.get(keys::SOCKET_REQUEST_MAX_MS),
            failed_login_delay: settings.get(keys::CONNECTION_FAILED_AUTHENTICATION_DELAY_MS),
            max_request_bytes: limit(keys::SOCKET_REQUEST_MAX_BYTES),
            max_login_bytes: limit(keys::SASL_SERVER_MAX_RECEIVE_SIZE),
            // As in Kafka, 0 too means no limit.
            max_queued_bytes: settings.get(keys::QUEUED_MAX_REQUEST_BYTES).filter(|limit| *limit > 0),
            connections: ConnectionCounts::new(settings),
            node_share: DescriptorShares::new(settings).replication,
        }
    }
}

impl ConnectionCounts {
    pub fn new(settings: &Settings) -> Self {
        let limit = |key: Key<usize>| Limit { value: settings.get(key), setting: key.name() };
        let mut total = limit(keys::MAX_CONNECTIONS);
        let share = DescriptorShares::new(settings).clients;
        if share < total.value {
            total = Limit { value: share, setting: "the limit on open files" };
        }
        Self { total, per_address: limit(keys::MAX_CONNECTIONS_PER_IP) }
    }
}
