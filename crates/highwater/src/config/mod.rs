//! `highwater config`: the settings of the cluster, a broker, a topic or a group, and the levels of loggers.

mod values;

use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, Subcommand};
use highwater_client::Admin;
use highwater_client::admin::{Resource, SettingChange, SettingSource};
use highwater_metadata::display::Text;
use highwater_metadata::settings::{Setting, SettingError};
use serde_json::json;
use tokio::time::timeout;

use self::values::Value;
use crate::failure::Failure;
use crate::options::{Actions, broker_id, name_and_value, short_name, topic_name};
use crate::output::{remark, show};
use crate::topic::check_named_once;

const REMARK_TIMEOUT: Duration = Duration::from_secs(3);
const EXAMPLES: &str = "Examples:
  highwater config list
  highwater config set log.retention.ms=60000
  highwater config set logging.level=debug --broker 2
  highwater config get retention.ms --topic orders
  highwater config unset log.retention.ms";

/// Show and change settings while the cluster runs
#[derive(Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Action {
    /// List the settings that do not have their default, and where each value comes from
    #[command(after_help = "Examples:\n  highwater config list\n  highwater config list --topic orders --all")]
    List {
        /// Also list the settings that have their default
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        owner: Owner,
    },
    /// Show settings, where each value comes from, and the values that it overrides
    #[command(after_help = "Example:\n  highwater config get retention.ms --topic orders")]
    Get {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        #[command(flatten)]
        owner: Owner,
    },
    /// Change settings, all of them or none
    #[command(after_help = EXAMPLES)]
    Set {
        #[arg(required = true, value_name = "NAME=VALUE", value_parser = name_and_value)]
        settings: Vec<(String, String)>,
        #[command(flatten)]
        owner: Owner,
    },
    /// Remove values that were set, so that those which they overrode apply again
    #[command(after_help = "Example:\n  highwater config unset log.retention.ms --broker 2")]
    Unset {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        #[command(flatten)]
        owner: Owner,
    },
}

// Whose settings are meant. With none of these, they are the cluster's.
#[derive(Args)]
#[group(multiple = false)]
pub struct Owner {
    /// One broker's settings, instead of the cluster's
    #[arg(long, value_name = "ID", value_parser = broker_id())]
    broker: Option<i32>,
    /// A topic's settings
    #[arg(long, value_name = "NAME", value_parser = topic_name)]
    topic: Option<String>,
    /// A consumer group's settings
    #[arg(long, value_name = "NAME", value_parser = short_name)]
    group: Option<String>,
    /// A broker's loggers, such as root=DEBUG. A change lasts until the broker stops
    #[arg(long, value_name = "ID", value_parser = broker_id())]
    broker_logger: Option<i32>,
}

impl Owner {
    fn resource(self) -> Resource {
        (self.broker.map(Resource::Broker))
            .or(self.topic.map(Resource::Topic))
            .or(self.group.map(Resource::Group))
            .or(self.broker_logger.map(Resource::BrokerLogger))
            .unwrap_or(Resource::Cluster)
    }
}

pub async fn run(Actions { action, options }: Actions<Action>) -> Result<ExitCode, Failure> {
    let admin = &options.admin()?;
    let json = options.json;
    match action {
        Action::List { all, owner } => {
            let mut values = values::read(admin, &owner.resource()).await?;
            values.retain(|value| all || value.setting.source != SettingSource::Default);
            values::print(json, &values, false)
        }
        Action::Get { names, owner } => get(admin, &owner.resource(), &names, json).await,
        Action::Set { settings, owner } => set(admin, &owner.resource(), &settings, json).await,
        Action::Unset { names, owner } => {
            let resource = owner.resource();
            check_named_once(names.iter())?;
            alter(admin, &resource, names.iter().map(SettingChange::reset).collect()).await?;
            show(json, &json!({ "unset": names }), |_| {
                Text(&format!("Unset {} for {}.", names.join(", "), describe(&resource))).to_string()
            })
        }
    }?;
    Ok(ExitCode::SUCCESS)
}

async fn get(admin: &Admin, resource: &Resource, names: &[String], json: bool) -> Result<(), Failure> {
    let mut values = values::read(admin, resource).await?;
    if let Some(name) = names.iter().find(|name| values.iter().all(|value| value.setting.name != **name)) {
        return Err(Failure::Usage(match find(resource, name) {
            Some(Err(unknown)) => unknown.to_string(),
            _ => format!("{name} is not among the settings for {}", describe(resource)),
        }));
    }
    values.retain(|value| names.contains(&value.setting.name));
    values::print(json, &values, true)
}

async fn set(admin: &Admin, resource: &Resource, settings: &[(String, String)], json: bool) -> Result<(), Failure> {
    check_named_once(settings.iter().map(|(name, _)| name))?;
    alter(admin, resource, settings.iter().map(|(name, value)| SettingChange::set(name, value)).collect()).await?;
    let set: serde_json::Map<_, _> = settings.iter().map(|(name, value)| (name.clone(), json!(value))).collect();
    show(json, &json!({ "set": set }), |_| {
        let pairs: Vec<_> = settings.iter().map(|(name, value)| format!("{name}={value}")).collect();
        Text(&format!("Set {} for {}.", pairs.join(", "), describe(resource))).to_string()
    })?;
    for row in settings.iter().filter_map(|(name, _)| find(resource, name)?.ok()).filter(|row| !row.has_effect()) {
        remark(format_args!("{}: {}", row.name, row.description));
    }
    if *resource == Resource::Cluster {
        // The change is made, so a broker that does not answer must neither fail the command nor hold it up.
        let values = timeout(REMARK_TIMEOUT, values::read(admin, resource)).await;
        let values = values.ok().and_then(Result::ok).unwrap_or_default();
        for Value { setting, brokers } in values.iter().filter(|value| value.setting.source == SettingSource::Broker) {
            for id in brokers.iter().flatten().filter(|_| set.contains_key(&setting.name)) {
                remark(format_args!("Broker {id} keeps its own value of {}.", setting.name));
            }
        }
    }
    Ok(())
}

async fn alter(admin: &Admin, resource: &Resource, changes: Vec<SettingChange>) -> Result<(), Failure> {
    if let Resource::BrokerLogger(id) = resource {
        values::check_is_live(admin, *id).await?;
    }
    Ok(admin.alter_settings(resource, &changes).await?)
}

/// Looks a name up in this program's own table of settings, which has no loggers.
fn find(resource: &Resource, name: &str) -> Option<Result<&'static Setting, SettingError>> {
    match resource {
        Resource::Cluster | Resource::Broker(_) => Some(Setting::of_node(name)),
        Resource::Topic(_) => Some(Setting::of_topic(name)),
        Resource::Group(_) => Some(Setting::of_group(name)),
        _ => None,
    }
}

fn describe(resource: &Resource) -> String {
    if *resource == Resource::Cluster { "the cluster".to_owned() } else { resource.to_string() }
}
