//! `kafka-configs`: the settings of topics, brokers and groups, and the levels of loggers.

use std::collections::BTreeSet;

use clap::{ArgGroup, Args, ValueEnum};
use highwater_client::Admin;
use highwater_client::admin::{Resource, Setting, SettingChange, SettingSource};
use highwater_metadata::display::Text;

use super::command_line::lacks;
use super::connection::Connection;
use crate::failure::Failure;
use crate::output::print;

/// Describe and alter the settings of topics, brokers, loggers and groups
#[derive(Args)]
#[command(after_help = "For the quotas and passwords of users and clients: kafka-configs --entity-type users --help")]
#[command(group = ArgGroup::new("action").required(true), group = ArgGroup::new("kind").required(true))]
#[command(group = ArgGroup::new("name"), group = ArgGroup::new("change").multiple(true))]
pub struct Arguments {
    #[command(flatten)]
    connection: Connection,
    #[arg(long, group = "action")]
    describe: bool,
    #[arg(long, group = "action", requires_all = ["name", "change"])]
    alter: bool,
    /// Also describe the settings that have their default
    #[arg(long)]
    all: bool,
    #[arg(long, group = "kind", value_name = "TYPE")]
    entity_type: Option<Kind>,
    #[arg(long, group = "name", value_name = "NAME")]
    entity_name: Option<String>,
    /// The defaults of all brokers
    #[arg(long, group = "name")]
    entity_default: bool,
    #[arg(long, groups = ["kind", "name"], value_name = "NAME")]
    topic: Option<String>,
    #[arg(long, groups = ["kind", "name"], value_name = "ID")]
    broker: Option<String>,
    #[arg(long, groups = ["kind", "name"])]
    broker_defaults: bool,
    #[arg(long, groups = ["kind", "name"], value_name = "ID")]
    broker_logger: Option<String>,
    #[arg(long, groups = ["kind", "name"], value_name = "NAME")]
    group: Option<String>,
    /// As in a=1,b=[2,3]
    #[arg(long, group = "change", value_name = "LIST")]
    add_config: Vec<String>,
    #[arg(long, group = "change", value_name = "NAMES", value_delimiter = ',')]
    delete_config: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Kind {
    Topics,
    Brokers,
    BrokerLoggers,
    Groups,
}

impl Arguments {
    pub async fn run(self) -> Result<(), Failure> {
        let kind = match self.entity_type {
            Some(kind) => kind,
            None if self.topic.is_some() => Kind::Topics,
            None if self.broker_logger.is_some() => Kind::BrokerLoggers,
            None if self.group.is_some() => Kind::Groups,
            None => Kind::Brokers,
        };
        if self.entity_default && kind != Kind::Brokers {
            return Err(lacks("--entity-default for anything but brokers"));
        }
        let name = [&self.entity_name, &self.topic, &self.broker, &self.broker_logger, &self.group];
        let name = name.into_iter().find_map(Option::as_deref);
        let added = self.add_config.iter().map(|list| pairs(list)).collect::<Result<Vec<_>, _>>()?.concat();
        let admin = &self.connection.admin().await?;
        let resources = match (kind, name) {
            (Kind::Topics, Some(name)) => vec![Resource::Topic(name.to_owned())],
            (Kind::Topics, None) => admin.list_topics().await?.into_iter().map(|it| Resource::Topic(it.name)).collect(),
            (Kind::Groups, Some(name)) => vec![Resource::Group(name.to_owned())],
            (Kind::Groups, None) => all_groups(admin).await?,
            (Kind::BrokerLoggers, Some(id)) => vec![Resource::BrokerLogger(broker_id(id)?)],
            (Kind::BrokerLoggers, None) => return Err(Failure::usage("name the broker whose loggers are meant")),
            (Kind::Brokers, Some(id)) => vec![Resource::Broker(broker_id(id)?)],
            (Kind::Brokers, None) if self.entity_default || self.broker_defaults => vec![Resource::Cluster],
            (Kind::Brokers, None) => {
                let brokers = admin.describe_cluster().await?.brokers;
                brokers.iter().map(|broker| Resource::Broker(broker.id)).chain([Resource::Cluster]).collect()
            }
        };
        for resource in &resources {
            if self.alter { self.alter(admin, resource, &added).await? } else { self.describe(admin, resource).await? }
        }
        Ok(())
    }

    async fn alter(&self, admin: &Admin, resource: &Resource, added: &[(&str, &str)]) -> Result<(), Failure> {
        let deleted = self.delete_config.iter().map(|name| SettingChange::reset(name.trim()));
        let changes = added.iter().map(|(name, value)| SettingChange::set(*name, *value)).chain(deleted);
        admin.alter_settings(resource, &Vec::from_iter(changes)).await?;
        match resource {
            Resource::Cluster => print("Completed updating default config for brokers in the cluster."),
            _ => print(&format!("Completed updating config for {}.", Text(&entity(resource)))),
        }
    }

    async fn describe(&self, admin: &Admin, resource: &Resource) -> Result<(), Failure> {
        let settings = admin.settings(resource).await?;
        let named = format!("{} configs for {} are:", if self.all { "All" } else { "Dynamic" }, entity(resource));
        let (heading, own) = match resource {
            Resource::Topic(_) => (named.as_str(), SettingSource::Topic),
            Resource::Broker(_) => (named.as_str(), SettingSource::Broker),
            Resource::BrokerLogger(_) => (named.as_str(), SettingSource::Logger),
            Resource::Group(_) => (named.as_str(), SettingSource::Group),
            _ => ("Default configs for brokers in the cluster are:", SettingSource::Cluster),
        };
        print(&Text(heading).to_string())?;
        let mut shown = settings.iter().filter(|setting| self.all || setting.source == own);
        shown.try_for_each(|setting| print(&Text(&setting_text(setting)).to_string()))
    }
}

/// Returns the groups that exist, and those that only have settings.
async fn all_groups(admin: &Admin) -> Result<Vec<Resource>, Failure> {
    let mut ids: BTreeSet<_> = admin.list_groups().await?.into_iter().map(|group| group.id).collect();
    for resource in admin.list_resources().await? {
        if let Resource::Group(id) = resource {
            ids.insert(id);
        }
    }
    Ok(ids.into_iter().map(Resource::Group).collect())
}

fn broker_id(text: &str) -> Result<i32, Failure> {
    text.parse().map_err(|_| Failure::Usage(format!("{text} is not a broker's id")))
}

/// Names a resource as Kafka's tool does.
fn entity(resource: &Resource) -> String {
    match resource {
        Resource::BrokerLogger(id) => format!("broker-logger {id}"),
        other => other.to_string(),
    }
}

fn setting_text(Setting { name, value, secret, synonyms, .. }: &Setting) -> String {
    let shown = |value: &Option<String>| value.clone().unwrap_or_else(|| "null".to_owned());
    let synonyms = synonyms.iter().map(|it| format!("{}:{}={}", source_text(it.source), it.name, shown(&it.value)));
    format!("  {name}={} sensitive={secret} synonyms={{{}}}", shown(value), Vec::from_iter(synonyms).join(", "))
}

fn source_text(source: SettingSource) -> &'static str {
    match source {
        SettingSource::Group => "DYNAMIC_GROUP_CONFIG",
        SettingSource::Topic => "DYNAMIC_TOPIC_CONFIG",
        SettingSource::Broker => "DYNAMIC_BROKER_CONFIG",
        SettingSource::Cluster => "DYNAMIC_DEFAULT_BROKER_CONFIG",
        SettingSource::File => "STATIC_BROKER_CONFIG",
        SettingSource::Default => "DEFAULT_CONFIG",
        _ => "UNKNOWN",
    }
}

/// Splits `a=1,b=[2,3]` into names and values. The error quotes nothing, since the list may hold a password.
pub fn pairs(list: &str) -> Result<Vec<(&str, &str)>, Failure> {
    let malformed = || Failure::usage("--add-config expects NAME=VALUE, with a value that has commas in brackets");
    let mut pairs = Vec::new();
    let mut rest = list.trim();
    while !rest.is_empty() {
        let (name, after) = rest.split_once('=').filter(|(name, _)| !name.contains(',')).ok_or_else(malformed)?;
        let (value, after) = match after.trim_start().strip_prefix('[') {
            Some(inside) => inside.split_once("],").or(inside.strip_suffix(']').zip(Some(""))).ok_or_else(malformed)?,
            None => after.split_once(',').unwrap_or((after, "")),
        };
        pairs.push((name.trim(), value.trim()));
        rest = after.trim_start();
    }
    Ok(pairs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn brackets_keep_commas_in_a_value() {
        assert_eq!(pairs("a=1, b=[2,3],c=,d=[x=y]").unwrap(), [("a", "1"), ("b", "2,3"), ("c", ""), ("d", "x=y")]);
        assert!(["a", "a=1,2", "a=1,2,b=3", "a=[1"].iter().all(|bad| pairs(bad).is_err()));
    }
}
