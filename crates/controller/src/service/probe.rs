//! Tells a broker that has died from one whose connection was reset, sooner than waiting for its return does.
//!
//! A port that took connections while the broker ran, and refuses them after the broker hung up, shows that the
//! process has ended. Any other outcome shows nothing, and leaves the wait to run its course.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::Duration;

use highwater_metadata::{Address, Broker};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

const LOCATE_TIMEOUT: Duration = Duration::from_secs(5);
/// A process that ends closes its sockets one by one, so its listener may outlast its connection.
const PAUSES: [Duration; 3] = [Duration::ZERO, Duration::from_millis(5), Duration::from_millis(20)];
const PROBE_TIMEOUT: Duration = Duration::from_millis(25);

/// Where the broker takes connections, if this voter can reach it there at all. What a broker advertises need not be
/// valid where the controller runs.
pub(super) async fn locate(broker: &Broker) -> Option<SocketAddr> {
    let Address { host, port } = broker.profile.listeners.get(&broker.profile.inter_broker_listener)?;
    timeout(LOCATE_TIMEOUT, TcpStream::connect((host.as_str(), *port))).await.ok()?.ok()?.peer_addr().ok()
}

pub(super) async fn is_deserted(listener: SocketAddr) -> bool {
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
