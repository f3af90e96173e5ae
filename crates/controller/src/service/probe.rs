//! Tells a dead broker from one whose connection was reset, sooner than the reconnect grace period does.
//!
//! If a port accepted connections while the broker ran, and refuses them after the broker disconnected, the process has
//! ended. Any other result proves nothing, and the grace period applies.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::Duration;

use highwater_metadata::{Address, BrokerRegistration};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

const LOCATE_TIMEOUT: Duration = Duration::from_secs(5);
/// An exiting process closes its sockets one by one, so its listener may outlive its connection.
const PAUSES: [Duration; 3] = [Duration::ZERO, Duration::from_millis(5), Duration::from_millis(20)];
const PROBE_TIMEOUT: Duration = Duration::from_millis(25);

/// Returns the broker's socket address, if this voter can connect to it. An advertised address need not be reachable
/// from the controller.
pub(super) async fn locate(broker: &BrokerRegistration) -> Option<SocketAddr> {
    let Address { host, port } = broker.profile.listeners.get(&broker.profile.inter_broker_listener)?;
    timeout(LOCATE_TIMEOUT, TcpStream::connect((host.as_str(), *port))).await.ok()?.ok()?.peer_addr().ok()
}

pub(super) async fn refuses_connections(listener: SocketAddr) -> bool {
    for pause in PAUSES {
        sleep(pause).await;
        match timeout(PROBE_TIMEOUT, TcpStream::connect(listener)).await {
            Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused => return true,
            Ok(_) => {}
            Err(_silent) => break,
        }
    }
    false
}
