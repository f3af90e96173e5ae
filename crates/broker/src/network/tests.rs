//! The limits on connections and the memory pool, without a socket.

use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;

use futures_util::FutureExt;
use highwater_env::directory::DataDirectory;
use highwater_metadata::NodeId;
use highwater_metadata::settings::Settings;
use highwater_rpc::peer_auth::PeerAuthenticator;
use tempfile::TempDir;

use super::close_reason::CloseReason;
use super::memory_pool::MemoryPool;
use super::memory_state::Reservation;
use super::{ConnectionLimits, NetworkConfig};

#[tokio::test]
async fn a_connection_counts_against_both_limits_until_its_permit_is_dropped() {
    let folder = TempDir::new().unwrap();
    let directory = Arc::new(DataDirectory::open(highwater_env::os::host(), folder.path(), NodeId(1)).unwrap());
    let settings = Settings::new([("max.connections", "2"), ("max.connections.per.ip", "1")]).unwrap();
    let limits = ConnectionLimits::new(NetworkConfig::new(&settings), PeerAuthenticator::new(&settings, directory));
    let admit = |host| limits.admit(IpAddr::from([127, 0, 0, host]));

    let first = admit(1).unwrap();
    assert!(matches!(admit(1), Err(CloseReason::TooMany { count: 1, limit: "max.connections.per.ip" })));
    let _second = admit(2).unwrap();
    assert!(matches!(admit(3), Err(CloseReason::TooMany { count: 2, limit: "max.connections" })));
    drop(first);
    assert!(admit(1).is_ok());
}

#[tokio::test]
async fn a_waiting_reservation_is_granted_when_another_connection_ends() {
    const MIB: usize = 1 << 20;
    let pool = MemoryPool::new(Some(MIB));
    let reservation = Reservation { is_unproven: false, request_bytes: MIB, total: MIB, may_overdraw: false };
    let first = pool.lease();
    assert_eq!(first.reserve(reservation).now_or_never(), Some(false));

    let second = pool.lease();
    let mut waiting = pin!(second.reserve(reservation));
    assert_eq!(waiting.as_mut().now_or_never(), None);
    drop(first);
    assert_eq!(waiting.now_or_never(), Some(true));
}
