//! Tells a dead broker from one whose connection was reset, sooner than the reconnect grace period does.
//!
//! If a port accepted connections while the broker ran, and refuses them after the broker disconnected, the process has
//! ended. Any other result proves nothing, and the grace period applies.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::Duration;

use highwater_env::net::Net;
use highwater_metadata::BrokerRegistration;
use tokio::time::{sleep, timeout};

const LOCATE_TIMEOUT: Duration = Duration::from_secs(5);
/// An exiting process closes its sockets one by one, so its listener may outlive its connection.
const PAUSES: [Duration; 3] = [Duration::ZERO, Duration::from_millis(5), Duration::from_millis(20)];
const PROBE_TIMEOUT: Duration = Duration::from_millis(25);

/// Returns the broker's socket address, if this voter can connect to it. An advertised address need not be reachable
/// from the controller.
pub(super) async fn locate(net: &dyn Net, broker: &BrokerRegistration) -> Option<SocketAddr> {
    let address = broker.profile.listeners.get(&broker.profile.inter_broker_listener)?;
    let first_that_accepts = async {
        for candidate in net.resolve(address).await.ok()? {
            if net.connect(candidate).await.is_ok() {
                return Some(candidate);
            }
        }
        None
    };
    timeout(LOCATE_TIMEOUT, first_that_accepts).await.ok()?
}

pub(super) async fn refuses_connections(net: &dyn Net, listener: SocketAddr) -> bool {
    for pause in PAUSES {
        sleep(pause).await;
        match timeout(PROBE_TIMEOUT, net.connect(listener)).await {
            Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused => return true,
            Ok(_) => {}
            Err(_silent) => break,
        }
    }
    false
}
