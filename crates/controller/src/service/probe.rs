//! Tells a dead broker from one whose connection was reset, sooner than the reconnect grace period does.
//!
//! If a port accepted connections while the broker ran, and refuses them after the broker disconnected, the process has
//! ended. If it still takes connections and keeps them open, the broker gets longer to reconnect. Any other result
//! proves nothing.

use std::future::poll_fn;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::Duration;

use highwater_env::net::Net;
use highwater_metadata::BrokerRegistration;
use tokio::time::{sleep, timeout};

use crate::heartbeats::PortState;

const LOCATE_TIMEOUT: Duration = Duration::from_secs(5);
/// The milliseconds for which each probe is held open. An exiting process closes its sockets one by one, so its listener
/// may outlive its connection.
const PAUSES: [u64; 8] = [3, 20, 25, 50, 100, 200, 400, 800];
const SHORTEST_PROOF: Duration = Duration::from_millis(20);
const PROBE_TIMEOUT: Duration = Duration::from_millis(100);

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

/// Tries the port again and again, until it refuses or `report` returns false.
pub(super) async fn watch(net: &dyn Net, listener: SocketAddr, report: impl Fn(PortState) -> bool) {
    for pause in PAUSES.map(Duration::from_millis) {
        let state = match timeout(PROBE_TIMEOUT, net.connect(listener)).await {
            Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused => PortState::Refusing,
            Ok(Ok(mut socket)) => {
                let is_kept = timeout(pause, poll_fn(|task| socket.poll_peek(task))).await.is_err();
                if is_kept && pause >= SHORTEST_PROOF { PortState::Open } else { PortState::Unknown }
            }
            Ok(Err(_)) | Err(_) => PortState::Unknown,
        };
        if !report(state) || state == PortState::Refusing {
            return;
        }
        if state == PortState::Unknown {
            sleep(pause / 2).await;
        }
    }
}
