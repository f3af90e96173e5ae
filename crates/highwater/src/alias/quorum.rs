//! `kafka-metadata-quorum`, and the part of `kafka-storage format` that names a new cluster's voters.

use std::path::PathBuf;

use clap::{ArgGroup, Args, Subcommand};
use highwater_client::admin::{QuorumDescription, Voter};
use highwater_metadata::display::Text;
use highwater_node::quorum_tools::{self, InitialVoters, QuorumToolError};
use serde_json::json;

use super::connection::Connection;
use crate::controller::{load_config, refused};
use crate::failure::Failure;
use crate::output::{cell, print, table};

/// Kafka's name for a directory id that is not known.
const NO_DIRECTORY: &str = "AAAAAAAAAAAAAAAAAAAAAA";

/// Describe the controllers' quorum, or change its voters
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
    /// Add the running controller whose configuration is given as --command-config
    AddController {
        #[arg(long)]
        dry_run: bool,
    },
    RemoveController {
        #[arg(short = 'i', long, value_name = "ID")]
        controller_id: i32,
        #[arg(short = 'd', long, value_name = "ID", allow_hyphen_values = true)]
        controller_directory_id: String,
        #[arg(long)]
        dry_run: bool,
    },
}

/// Say with whom a controller may form a cluster. The script that is linked as `kafka-storage` does the rest.
#[derive(Args)]
#[command(group = ArgGroup::new("voters").required(true))]
pub struct Storage {
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    #[arg(long, group = "voters")]
    standalone: bool,
    #[arg(long, group = "voters")]
    no_initial_controllers: bool,
    #[arg(long, group = "voters", value_name = "ID@HOST:PORT:DIRECTORY", value_delimiter = ',')]
    initial_controllers: Vec<String>,
}

impl Storage {
    pub fn run(self) -> Result<(), Failure> {
        // Each directory draws its own id.
        let without_directory = |entry: &String| match entry.trim().rsplit_once(':') {
            Some((voter, last)) if last.parse::<u16>().is_err() => voter.to_owned(),
            _ => entry.trim().to_owned(),
        };
        let initial = match (self.standalone, self.no_initial_controllers) {
            (true, _) => InitialVoters::Standalone,
            (_, true) => InitialVoters::None,
            _ => InitialVoters::Listed(self.initial_controllers.iter().map(without_directory).collect()),
        };
        quorum_tools::format(&load_config(Some(self.config), Vec::new())?, initial).map_err(refused)
    }
}

impl Quorum {
    pub async fn run(self) -> Result<(), Failure> {
        match self.action {
            QuorumAction::Describe { status, .. } => self.describe(status).await,
            QuorumAction::AddController { dry_run } => self.add(dry_run).await,
            QuorumAction::RemoveController { controller_id: id, ref controller_directory_id, dry_run } => {
                if !dry_run {
                    self.connection.admin().await?.remove_controller(id, Some(controller_directory_id)).await?;
                }
                let verb = if dry_run { "DRY RUN of removing" } else { "Removed" };
                print(&format!("{verb} KRaft controller {id} with directory id {}", Text(controller_directory_id)))
            }
        }
    }

    async fn add(&self, dry_run: bool) -> Result<(), Failure> {
        let missing = || Failure::usage("add-controller needs the new controller's configuration as --command-config");
        let file = self.connection.command_config.as_ref().ok_or_else(missing)?;
        let config = load_config(Some(file.into()), Vec::new())?;
        let id = config.node_id();
        let directory = quorum_tools::storage_id(&config).map_err(refused)?.to_base64();
        let address = config.advertised_controller().ok_or_else(|| refused(QuorumToolError::NoListener(id)))?;
        if !dry_run {
            self.connection.admin().await?.add_controller(id.0, &address.to_string(), Some(&directory)).await?;
        }
        let verb = if dry_run { "DRY RUN of adding" } else { "Added" };
        let listener = Text(config.controller_listener_name());
        print(&format!("{verb} controller {id} with directory id {directory} and endpoints: {listener}://{address}"))
    }

    async fn describe(&self, status: bool) -> Result<(), Failure> {
        let admin = self.connection.admin().await?;
        let quorum = admin.describe_quorum().await?;
        let leader = quorum.voters.iter().find(|voter| Some(voter.id) == quorum.leader);
        let leader = leader.ok_or_else(|| Failure::Refused("no controller is active".to_owned()))?;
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
        let entries: Vec<_> = members.iter().map(member_text).collect();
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

fn member_text(member: &Voter) -> String {
    let directory = member.directory_id.as_ref().map(|id| format!(", \"directoryId\": \"{id}\""));
    let endpoint = member.listener.as_ref().zip(member.address.as_ref());
    let endpoints =
        endpoint.map(|(name, address)| format!(", \"endpoints\": [{}]", json!(format!("{name}://{address}"))));
    format!("{{\"id\": {}{}{}}}", member.id, directory.unwrap_or_default(), endpoints.unwrap_or_default())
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
            member.directory_id.as_deref().unwrap_or(NO_DIRECTORY).to_owned(),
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
