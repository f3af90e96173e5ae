//! The tools that say whether a cluster is up: `kafka-broker-api-versions`, `kafka-cluster` and
//! Confluent's `cub kafka-ready`.

use std::time::Duration;

use clap::Args;
use futures_util::future::join_all;
use highwater_client::{Admin, Broker};
use highwater_metadata::display::Text;
use tokio::time::timeout;

use super::command_line::translate;
use super::connection::{Connection, await_brokers};
use crate::failure::Failure;
use crate::health::REQUEST_TIMEOUT;
use crate::output::{cell, print};

/// Print each live broker and the APIs that it serves
#[derive(Args)]
pub struct ApiVersions {
    #[command(flatten)]
    connection: Connection,
}

/// Print the cluster's id, or unregister a broker
#[derive(Args)]
pub struct Cluster {
    #[arg(value_parser = ["cluster-id", "unregister"])]
    action: String,
    /// The broker to unregister
    #[arg(short, long, required_if_eq("action", "unregister"))]
    id: Option<i32>,
    #[command(flatten)]
    connection: Connection,
    /// A file of client properties
    #[arg(short, long, value_name = "FILE", conflicts_with = "command_config")]
    config: Option<String>,
}

/// Wait until enough brokers are live
#[derive(Args)]
pub struct Ready {
    brokers: usize,
    seconds: u32,
    #[command(flatten)]
    connection: Connection,
    /// A file of client properties
    #[arg(short, long, value_name = "FILE", conflicts_with = "command_config")]
    config: Option<String>,
}

impl ApiVersions {
    pub async fn run(self) -> Result<(), Failure> {
        let admin = self.connection.admin().await?;
        let brokers = admin.describe_cluster().await?.brokers;
        print(&join_all(brokers.iter().map(|broker| describe_apis(&admin, broker))).await.join("\n"))
    }
}

/// As in Kafka, it is no failure if a broker does not answer at the address that it advertises. Inside a container,
/// that address is often the host's.
async fn describe_apis(admin: &Admin, broker: &Broker) -> String {
    let rack = Text(broker.rack.as_deref().unwrap_or("null"));
    let heading = format!("{} (id: {} rack: {rack} isFenced: false) ->", Text(&broker.address), broker.id);
    let apis = match timeout(REQUEST_TIMEOUT, admin.api_versions(broker)).await {
        Ok(Ok(apis)) => apis,
        Ok(Err(error)) => return format!("{heading} ERROR: {}", Text(&error.to_string())),
        Err(_) => return format!("{heading} ERROR: it does not answer"),
    };
    let lines = apis.iter().map(|api| {
        let (least, most) = api.versions.clone().into_inner();
        let versions = if least == most { most.to_string() } else { format!("{least} to {most}") };
        format!("\t{}({}): {versions} [usable: {most}]", api.name.as_deref().unwrap_or("UNKNOWN"), api.key)
    });
    format!("{heading} (\n{}\n)", lines.collect::<Vec<_>>().join(",\n"))
}

impl Cluster {
    pub async fn run(mut self) -> Result<(), Failure> {
        self.connection.command_config = self.connection.command_config.or(self.config);
        let admin = self.connection.admin().await?;
        if let Some(id) = self.id.filter(|_| self.action == "unregister") {
            admin.unregister_broker(id).await?;
            return print(&format!("Broker {id} is no longer registered."));
        }
        let id = admin.describe_cluster().await?.id;
        print(&format!("Cluster ID: {}", Text(&cell(id))))
    }
}

impl Ready {
    pub async fn run(mut self) -> Result<(), Failure> {
        self.connection.command_config = self.connection.command_config.or(self.config);
        let limit = Duration::from_secs(self.seconds.into());
        let options = translate(self.connection.words(limit).await?)?;
        await_brokers(&options, self.brokers, limit).await.map(drop)
    }
}
