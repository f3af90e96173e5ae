//! `highwater topic`: creating, changing and deleting topics.

mod describe;
mod replicas;

use std::collections::BTreeSet;
use std::process::ExitCode;

use clap::{ArgGroup, Args, Subcommand, value_parser};
use highwater_client::admin::{NewTopic, Resource, SettingChange};
use highwater_client::{Admin, ErrorCode};
use highwater_metadata::display::Count;
use serde_json::json;

use crate::failure::{Failure, happened};
use crate::options::{Actions, name_and_value, topic_name};
use crate::output::{remark, show};

const EXAMPLES: &str = "Examples:
  highwater topic create orders --partitions 6 --replication-factor 3
  highwater topic describe orders
  highwater topic alter orders --config retention.ms=86400000";
const CREATE_EXAMPLE: &str = "Example:
  highwater topic create orders --partitions 6 --replication-factor 3 --config min.insync.replicas=2";
const ALTER_EXAMPLES: &str = "Examples:
  highwater topic alter orders --config retention.ms=86400000 --delete-config cleanup.policy
  highwater topic alter orders --partitions 12
  highwater topic alter orders --replication-factor 3";

/// Create, list, describe, alter and delete topics; move replicas; elect leaders
#[derive(Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Action {
    Create(Create),
    List(describe::List),
    Describe(describe::Describe),
    Alter(Alter),
    Delete(Delete),
    Reassign(replicas::Reassign),
    Elect(replicas::Elect),
}

/// Create a topic
#[derive(Args)]
#[command(after_help = CREATE_EXAMPLE)]
pub struct Create {
    #[arg(value_parser = topic_name)]
    name: String,
    /// [default: the cluster's num.partitions]
    #[arg(short, long, value_name = "N", value_parser = value_parser!(i32).range(1..))]
    partitions: Option<i32>,
    /// [default: the cluster's default.replication.factor]
    #[arg(short, long, value_name = "N", value_parser = value_parser!(i16).range(1..))]
    replication_factor: Option<i16>,
    /// Override a setting
    #[arg(short = 'c', long = "config", value_name = "NAME=VALUE", value_parser = name_and_value)]
    settings: Vec<(String, String)>,
    /// Succeed, and change nothing, if the topic exists
    #[arg(long)]
    if_not_exists: bool,
}

/// Change a topic's settings, partition count or replication factor
#[derive(Args)]
#[command(after_help = ALTER_EXAMPLES, group = ArgGroup::new("change").required(true).multiple(true))]
pub struct Alter {
    #[arg(value_parser = topic_name)]
    name: String,
    /// Override a setting
    #[arg(short = 'c', long = "config", group = "change", value_name = "NAME=VALUE", value_parser = name_and_value)]
    settings: Vec<(String, String)>,
    /// Return a setting to its default
    #[arg(long = "delete-config", group = "change", value_name = "NAME")]
    deleted_settings: Vec<String>,
    /// Add partitions up to this count
    #[arg(short, long, group = "change", value_name = "N", value_parser = value_parser!(i32).range(1..))]
    partitions: Option<i32>,
    /// Add or remove replicas, and wait until the new ones are in sync
    #[arg(short, long, group = "change", value_name = "N", value_parser = value_parser!(u16).range(1..=i16::MAX.into()))]
    replication_factor: Option<u16>,
    /// Return once the replicas have started to move
    #[arg(long, requires = "replication_factor")]
    no_wait: bool,
}

/// Delete a topic and its records
#[derive(Args)]
#[command(after_help = "Example:\n  highwater topic delete orders --if-exists")]
pub struct Delete {
    #[arg(value_parser = topic_name)]
    name: String,
    /// Succeed if there is no such topic
    #[arg(long)]
    if_exists: bool,
}

pub async fn run(Actions { action, options }: Actions<Action>) -> Result<ExitCode, Failure> {
    let admin = &options.admin()?;
    let json = options.json;
    match action {
        Action::Create(create) => create.run(admin, json).await,
        Action::List(list) => list.run(admin, json).await,
        Action::Describe(describe) => describe.run(admin, json).await,
        Action::Alter(alter) => alter.run(admin, json).await,
        Action::Delete(delete) => delete.run(admin, json).await,
        Action::Reassign(reassign) => reassign.run(admin, json).await,
        Action::Elect(elect) => elect.run(admin, json).await,
    }?;
    Ok(ExitCode::SUCCESS)
}

pub fn check_named_once<'a>(mut settings: impl Iterator<Item = &'a String>) -> Result<(), Failure> {
    let mut seen = BTreeSet::new();
    match settings.find(|name| !seen.insert(*name)) {
        Some(name) => Err(Failure::Usage(format!("the setting {name} is named twice"))),
        None => Ok(()),
    }
}

impl Create {
    async fn run(self, admin: &Admin, json: bool) -> Result<(), Failure> {
        let name = &self.name;
        check_named_once(self.settings.iter().map(|(name, _)| name))?;
        let mut topic =
            self.settings.iter().fold(NewTopic::new(name), |topic, (name, value)| topic.setting(name, value));
        if let Some(partitions) = self.partitions {
            topic = topic.partitions(partitions);
        }
        if let Some(factor) = self.replication_factor {
            topic = topic.replication_factor(factor);
        }
        let excused = self.if_not_exists.then_some(ErrorCode::TOPIC_ALREADY_EXISTS);
        let created = happened(admin.create_topic(&topic).await, excused)?;
        show(json, &json!({ "topic": name, "created": created }), |_| {
            if created { format!("Created topic {name}.") } else { format!("Topic {name} already exists.") }
        })
    }
}

impl Alter {
    async fn run(self, admin: &Admin, json: bool) -> Result<(), Failure> {
        let name = &self.name;
        check_named_once(self.settings.iter().map(|(name, _)| name).chain(&self.deleted_settings))?;
        let mut done = Vec::new();
        let result = self.apply(admin, &mut done).await;
        // The steps are separate requests, so those before a failure have happened.
        if !done.is_empty() {
            show(json, &json!({ "topic": name, "changes": done }), |_| done.join("\n"))?;
        }
        result
    }

    async fn apply(&self, admin: &Admin, done: &mut Vec<String>) -> Result<(), Failure> {
        let name = &self.name;
        let set = self.settings.iter().map(|(name, value)| SettingChange::set(name, value));
        let changes: Vec<_> = set.chain(self.deleted_settings.iter().map(SettingChange::reset)).collect();
        if !changes.is_empty() {
            admin.alter_settings(&Resource::Topic(name.clone()), &changes).await?;
            done.push(format!("Changed {} of {name}.", Count(changes.len() as i64, "setting")));
        }
        if let Some(total) = self.partitions {
            if admin.describe_topic(name).await?.partitions.len() != total as usize {
                admin.grow_topic(name, total).await?;
                remark(
                    "warning: keys will map to different partitions now, so a key's new records may be read before its old ones",
                );
            }
            done.push(format!("Topic {name} has {}.", Count(total.into(), "partition")));
        }
        if let Some(factor) = self.replication_factor {
            replicas::change_factor(admin, name, factor.into(), !self.no_wait).await?;
            let verb = if self.no_wait { "is moving to" } else { "has" };
            done.push(format!("Topic {name} {verb} replication factor {factor}."));
        }
        Ok(())
    }
}

impl Delete {
    async fn run(self, admin: &Admin, json: bool) -> Result<(), Failure> {
        let name = &self.name;
        let excused = self.if_exists.then_some(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
        let deleted = happened(admin.delete_topic(name).await, excused)?;
        show(json, &json!({ "topic": name, "deleted": deleted }), |_| {
            if deleted { format!("Deleted topic {name}.") } else { format!("Topic {name} does not exist.") }
        })
    }
}
