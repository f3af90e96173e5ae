//! `kafka-features`.

use clap::{Args, Subcommand};
use highwater_client::Admin;
use highwater_metadata::display::Text;

use super::connection::Connection;
use crate::failure::Failure;
use crate::output::{cell, print};

/// Show the cluster's feature levels, which rise by themselves and never fall
#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    connection: Connection,
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    Describe,
    Upgrade(Update),
    Downgrade(Update),
    Disable(Update),
}

#[derive(Args)]
struct Update {
    /// A feature and its level, or for disable only its name; may be repeated
    #[arg(long, value_name = "NAME=LEVEL", required_unless_present = "release_version")]
    feature: Vec<String>,
    #[arg(long, alias = "metadata", hide = true)]
    release_version: Option<String>,
    #[arg(long)]
    dry_run: bool,
    #[arg(long = "unsafe", hide = true)]
    _is_unsafe: bool,
}

impl Arguments {
    pub async fn run(self) -> Result<(), Failure> {
        let (verb, update) = match self.action {
            Action::Describe => return describe(&self.connection.admin().await?).await,
            Action::Upgrade(update) => ("upgrade", update),
            Action::Downgrade(update) => ("downgrade", update),
            Action::Disable(update) => ("disable", update),
        };
        if update.release_version.is_some() {
            return Err(Failure::usage(
                "Highwater has no metadata.version; its levels rise once every node is upgraded",
            ));
        }
        let levels = update.feature.iter().map(|entry| match entry.split_once('=') {
            None if verb == "disable" => Some((entry.trim(), 0)),
            Some((name, level)) if verb != "disable" => Some((name.trim(), level.trim().parse().ok()?)),
            _ => None,
        });
        let malformed = || Failure::usage("--feature takes NAME=LEVEL, and for disable only NAME");
        let levels = levels.collect::<Option<Vec<(&str, i16)>>>().ok_or_else(malformed)?;
        let admin = self.connection.admin().await?;
        for (name, level) in levels {
            admin.update_feature(name, level, verb != "upgrade", update.dry_run).await?;
            let target = if verb == "disable" { String::new() } else { format!(" to {level}") };
            print(&format!("{} {} {verb}d{target}.", Text(name), if update.dry_run { "can be" } else { "was" }))?;
        }
        Ok(())
    }
}

async fn describe(admin: &Admin) -> Result<(), Failure> {
    let described = admin.describe_features().await?;
    let lines = described.features.iter().map(|feature| {
        format!(
            "Feature: {}\tSupportedMinVersion: {}\tSupportedMaxVersion: {}\tFinalizedVersionLevel: {}\tEpoch: {}",
            Text(&feature.name),
            feature.supported.start(),
            feature.supported.end(),
            feature.level,
            cell(described.epoch)
        )
    });
    print(&Vec::from_iter(lines).join("\n"))
}
