//! How a tool finds the cluster, and waits for it to come up.

use std::time::Duration;

use clap::Args;
use highwater_client::Admin;
use tokio::time::{sleep, timeout};

use super::command_line::translate;
use super::{RETRY_INTERVAL, zookeeper};
use crate::failure::Failure;
use crate::options::Options;

/// Kafka's `default.api.timeout.ms`, for which its tools keep trying.
pub const API_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Args)]
pub struct Connection {
    /// One or more brokers, separated by commas
    #[arg(short, long, global = true, value_name = "HOST:PORT")]
    #[arg(aliases = ["broker-list", "bootstrap_broker_list"])]
    pub bootstrap_server: Option<String>,
    /// Find the brokers through the container that stands in for ZooKeeper
    #[arg(short, long, global = true, value_name = "HOST:PORT", alias = "zookeeper_connect")]
    pub zookeeper: Option<String>,
    /// A file of client properties
    #[arg(long, global = true, value_name = "FILE")]
    pub command_config: Option<String>,
}

impl Connection {
    /// Returns the options that every `highwater` command takes. `limit` bounds the search for a broker.
    pub async fn words(&self, limit: Duration) -> Result<Vec<String>, Failure> {
        let servers = &match (&self.bootstrap_server, &self.zookeeper) {
            (Some(servers), _) => servers.clone(),
            (None, Some(zookeeper)) => zookeeper::find_brokers(zookeeper, limit).await?,
            (None, None) => return Err(Failure::usage("--bootstrap-server is required")),
        };
        let mut words = vec![
            format!("--bootstrap-server={}", plain_addresses(servers)),
            format!("--timeout={}s", API_TIMEOUT.as_secs()),
        ];
        words.extend(self.command_config.iter().map(|file| format!("--command-config={file}")));
        Ok(words)
    }

    /// Returns a client, once a broker answers.
    pub async fn admin(&self) -> Result<Admin, Failure> {
        let options = translate(self.words(API_TIMEOUT).await?)?;
        await_brokers(&options, 1, milliseconds(&options, "default.api.timeout.ms")?.unwrap_or(API_TIMEOUT)).await
    }
}

/// Returns a client once this many brokers are live. Unlike `highwater`'s own commands, which take an address that does
/// not answer for a mistake, this keeps trying: a job often starts before its broker.
pub async fn await_brokers(options: &Options, wanted: usize, limit: Duration) -> Result<Admin, Failure> {
    let admin = options.helper_admin()?;
    let mut obstacle = format!("{} does not answer", options.bootstrap_servers()?);
    let waiting = async {
        loop {
            obstacle = match admin.describe_cluster().await {
                Ok(cluster) if cluster.brokers.len() >= wanted => return Ok(()),
                Ok(cluster) => format!("{} of {wanted} brokers are live", cluster.brokers.len()),
                Err(error) if error.is_retriable() => error.to_string(),
                Err(error) => return Err(error),
            };
            sleep(RETRY_INTERVAL).await;
        }
    };
    let outcome = timeout(limit, waiting).await;
    outcome.map_err(|_| Failure::Refused(format!("timed out after {limit:?}: {obstacle}")))??;
    Ok(admin)
}

/// Returns a client property that is a time, if it is set. The client reports a value that is not valid.
pub fn milliseconds(options: &Options, name: &str) -> Result<Option<Duration>, Failure> {
    Ok(options.property(name)?.and_then(|value| value.trim().parse().ok()).map(Duration::from_millis))
}

/// Kafka ignores a listener's name before an address, and takes an empty host for this machine.
fn plain_addresses(servers: &str) -> String {
    let addresses = servers.split(',').map(str::trim).filter(|server| !server.is_empty()).map(|server| {
        let address = server.split_once("://").map_or(server, |(_, address)| address);
        if address.starts_with(':') { format!("localhost{address}") } else { address.to_owned() }
    });
    addresses.collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_may_have_a_listeners_name_or_lack_a_host() {
        assert_eq!(plain_addresses("SASL_SSL://a:1, :2,[::1]:3,"), "a:1,localhost:2,[::1]:3");
    }
}
