//! Finds brokers for an older job, which names ZooKeeper and no broker.

use std::io;
use std::time::Duration;

use highwater_node::{Config, Sources};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::RETRY_INTERVAL;
use crate::failure::Failure;
use crate::health::REQUEST_TIMEOUT;

const MAX_DUMP_BYTES: u64 = 1 << 20;

/// Returns the addresses of some brokers, separated by commas.
///
/// A controller that stands in for ZooKeeper lists them. A real ZooKeeper knows none, but then the job is usually a
/// health check in the broker's own container.
pub async fn find_brokers(connect: &str, limit: Duration) -> Result<String, Failure> {
    let servers = connect.split('/').next().unwrap_or_default().split(',').map(str::trim);
    let servers: Vec<_> =
        servers.map(|server| if server.contains(':') { server.to_owned() } else { format!("{server}:2181") }).collect();
    let own = own_listeners();
    let searching = async {
        loop {
            for server in &servers {
                if let Ok(Ok(brokers)) = timeout(REQUEST_TIMEOUT, listed_brokers(server)).await
                    && !brokers.is_empty()
                {
                    return brokers.join(",");
                }
            }
            for address in &own {
                if let Ok(Ok(_)) = timeout(REQUEST_TIMEOUT, TcpStream::connect(address)).await {
                    return address.clone();
                }
            }
            sleep(RETRY_INTERVAL).await;
        }
    };
    timeout(limit, searching).await.map_err(|_| {
        Failure::Refused(format!("timed out after {limit:?}: {connect} names no broker; use --bootstrap-server"))
    })
}

/// Sends ZooKeeper's command `dump`. The stand-in's answer has a line `/brokers/ids/ID HOST:PORT` for each broker.
async fn listed_brokers(server: &str) -> io::Result<Vec<String>> {
    let mut stream = TcpStream::connect(server).await?;
    stream.write_all(b"dump").await?;
    let mut dump = String::new();
    stream.take(MAX_DUMP_BYTES).read_to_string(&mut dump).await?;
    let brokers = dump.lines().filter_map(|line| line.trim().strip_prefix("/brokers/ids/")?.split_once(' '));
    Ok(brokers.map(|(_, address)| address.to_owned()).collect())
}

/// Returns the addresses that a broker with this process's variables advertises, if they are those of a broker that was
/// set up for ZooKeeper.
fn own_listeners() -> Vec<String> {
    let environment = crate::server::environment();
    if !environment.keys().any(|name| name.ends_with("ZOOKEEPER_CONNECT")) {
        return Vec::new();
    }
    let Ok(config) = Config::load(&Sources { file: None, environment, overrides: Vec::new() }) else {
        return Vec::new();
    };
    let settings = config.effective();
    let listeners = settings.lines().find_map(|line| line.strip_prefix("advertised.listeners=")).unwrap_or_default();
    listeners.split(',').filter_map(|listener| Some(listener.split_once("://")?.1.to_owned())).collect()
}
