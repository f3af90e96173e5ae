//! The tools that say whether a cluster is up: `kafka-broker-api-versions`, `kafka-cluster`, `kafka-metadata-quorum` and
//! Confluent's `cub kafka-ready`.

use std::time::Duration;

use clap::{ArgGroup, Args, Subcommand};
use futures_util::future::join_all;
use highwater_client::admin::{QuorumDescription, Voter};
use highwater_client::{Admin, Broker};
use highwater_metadata::display::Text;
use tokio::time::timeout;

use super::command_line::translate;
use super::connection::{Connection, await_brokers};
use crate::failure::Failure;
use crate::health::REQUEST_TIMEOUT;
use crate::output::{cell, print, table};

/// Kafka's name for a directory id that is not known.
const NO_DIRECTORY: &str = "AAAAAAAAAAAAAAAAAAAAAA";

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

/// Describe the controllers' quorum
#[derive(Args)]
pub struct Quorum {
    #[command(flatten)]
    connection: Connection,
    #[command(subcommand)]
    action: QuorumAction,
}

#[derive(Subcommand)]
enum QuorumAction {
    #[command(group = ArgGroup::new("view").required(true))]
    Describe {
        #[arg(long, group = "view")]
        status: bool,
        #[arg(long, group = "view")]
        replication: bool,
    },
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

impl Quorum {
    pub async fn run(self) -> Result<(), Failure> {
        let admin = self.connection.admin().await?;
        let quorum = admin.describe_quorum().await?;
        let leader = quorum.voters.iter().find(|voter| Some(voter.id) == quorum.leader);
        let leader = leader.ok_or_else(|| Failure::Refused("no controller is active".to_owned()))?;
        let QuorumAction::Describe { status, .. } = self.action;
        if status {
            print(&status_text(&cell(admin.describe_cluster().await?.id), &quorum, leader))
        } else {
            print(&replication_text(&quorum, leader))
        }
    }
}

fn status_text(cluster_id: &str, quorum: &QuorumDescription, leader: &Voter) -> String {
    let most_lag = quorum.voters.iter().map(|voter| lag(voter, leader)).max().unwrap_or(0);
    let members = |members: &[Voter]| {
        let entries: Vec<_> = members.iter().map(|member| format!("{{\"id\": {}}}", member.id)).collect();
        format!("[{}]", entries.join(", "))
    };
    let fields = [
        ("ClusterId:", Text(cluster_id).to_string()),
        ("LeaderId:", leader.id.to_string()),
        ("LeaderEpoch:", quorum.epoch.to_string()),
        ("HighWatermark:", quorum.high_watermark.to_string()),
        ("MaxFollowerLag:", most_lag.to_string()),
        // The leader does not note when a follower that lags was last level with it.
        ("MaxFollowerLagTimeMs:", if most_lag == 0 { "0" } else { "-1" }.to_owned()),
        ("CurrentVoters:", members(&quorum.voters)),
        ("CurrentObservers:", members(&quorum.observers)),
    ];
    fields.map(|(name, value)| format!("{name:24}{value}")).join("\n")
}

fn replication_text(quorum: &QuorumDescription, leader: &Voter) -> String {
    let followers = quorum.voters.iter().filter(|voter| voter.id != leader.id).map(|voter| (voter, "Follower"));
    let observers = quorum.observers.iter().map(|observer| (observer, "Observer"));
    let rows = [(leader, "Leader")].into_iter().chain(followers).chain(observers).map(|(member, role)| {
        let lag = lag(member, leader);
        let heard = member.last_heard.unwrap_or(-1);
        let caught_up = if lag == 0 { heard } else { -1 };
        [
            member.id.to_string(),
            NO_DIRECTORY.to_owned(),
            member.log_end.unwrap_or(-1).to_string(),
            lag.to_string(),
            heard.to_string(),
            caught_up.to_string(),
            role.to_owned(),
        ]
    });
    table(
        ["NodeId", "DirectoryId", "LogEndOffset", "Lag", "LastFetchTimestamp", "LastCaughtUpTimestamp", "Status"],
        rows,
    )
}

fn lag(member: &Voter, leader: &Voter) -> i64 {
    leader.log_end.unwrap_or(-1).saturating_sub(member.log_end.unwrap_or(-1)).max(0)
}
