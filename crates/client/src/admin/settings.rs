//! Reading and changing the settings of topics, groups and brokers, and the levels of loggers.

use std::collections::HashMap;
use std::fmt;

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::DescribeConfigsResourceResult;
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::{
    DescribeConfigsRequest, IncrementalAlterConfigsRequest, IncrementalAlterConfigsResponse, ListConfigResourcesRequest,
};

use super::{Admin, only};
use crate::cluster::Topics;
use crate::connection::Call;
use crate::error::{Error, check, check_explained};

/// Something that has settings.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Resource {
    /// The topic with this name.
    Topic(String),
    /// The broker with this id.
    Broker(i32),
    /// The defaults for every broker, which can change while the cluster runs.
    Cluster,
    /// The loggers of the broker with this id. Each is a setting whose value is a level, such as `DEBUG`. A change lasts
    /// until the broker stops.
    BrokerLogger(i32),
    /// The consumer group with this id, which need not exist.
    Group(String),
}

/// One setting and its value in effect.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Setting {
    /// Kafka's name for it.
    pub name: String,
    /// `None` if it is unset or secret.
    pub value: Option<String>,
    /// Where the value comes from.
    pub source: SettingSource,
    /// Whether it is fixed while the broker runs.
    pub read_only: bool,
    /// Whether the broker withholds its value.
    pub secret: bool,
    /// Every place that gives it a value, in order of precedence. [`Admin::topic_settings`] leaves this empty.
    pub synonyms: Vec<SettingSynonym>,
}

/// The value that one source gives a setting.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SettingSynonym {
    /// The setting's name in that source, such as `log.retention.hours` for `retention.ms`.
    pub name: String,
    /// `None` if it is secret.
    pub value: Option<String>,
    /// The source.
    pub source: SettingSource,
}

/// Where a setting's value comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SettingSource {
    /// An override on the topic.
    Topic,
    /// An override on one running broker.
    Broker,
    /// A cluster-wide default.
    Cluster,
    /// The broker's configuration file.
    File,
    /// The built-in default.
    Default,
    /// A source that this client does not know.
    Other,
    /// A running broker's logger.
    Logger,
    /// An override on the group.
    Group,
}

/// A change to one setting.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SettingChange {
    name: String,
    operation: i8,
    value: Option<String>,
}

impl SettingChange {
    /// Gives the setting this value.
    pub fn set(name: impl Into<String>, value: impl Into<String>) -> Self {
        Self { name: name.into(), operation: 0, value: Some(value.into()) }
    }

    /// Removes the override, so that the default applies again.
    pub fn reset(name: impl Into<String>) -> Self {
        Self { name: name.into(), operation: 1, value: None }
    }

    /// Adds items, with commas between them, to a setting that is a list.
    pub fn append(name: impl Into<String>, items: impl Into<String>) -> Self {
        Self { name: name.into(), operation: 2, value: Some(items.into()) }
    }

    /// Removes items, with commas between them, from a setting that is a list.
    pub fn subtract(name: impl Into<String>, items: impl Into<String>) -> Self {
        Self { name: name.into(), operation: 3, value: Some(items.into()) }
    }
}

impl Resource {
    fn to_wire(&self) -> (i8, String) {
        match self {
            Self::Topic(name) => (2, name.clone()),
            Self::Broker(id) => (4, id.to_string()),
            Self::Cluster => (4, String::new()),
            Self::BrokerLogger(id) => (8, id.to_string()),
            Self::Group(id) => (32, id.clone()),
        }
    }

    fn from_wire(kind: i8, name: &str) -> Option<Self> {
        match kind {
            2 => Some(Self::Topic(name.to_owned())),
            4 => name.parse().ok().map(Self::Broker),
            8 => name.parse().ok().map(Self::BrokerLogger),
            32 => Some(Self::Group(name.to_owned())),
            _ => None,
        }
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Topic(name) => write!(formatter, "topic {name}"),
            Self::Broker(id) => write!(formatter, "broker {id}"),
            Self::Cluster => formatter.write_str("the cluster's defaults"),
            Self::BrokerLogger(id) => write!(formatter, "the loggers of broker {id}"),
            Self::Group(id) => write!(formatter, "group {id}"),
        }
    }
}

impl Admin {
    /// Reads the settings of one resource, in order of name.
    pub async fn settings(&self, resource: &Resource) -> Result<Vec<Setting>, Error> {
        only(self.read_settings(std::slice::from_ref(resource), resource, true).await?, resource)?
    }

    /// Reads the settings of many topics in one request. The results are in the order of the names.
    pub async fn topic_settings(&self, names: &[&str]) -> Result<Vec<Result<Vec<Setting>, Error>>, Error> {
        let topics: Vec<_> = names.iter().map(|name| Resource::Topic((*name).to_owned())).collect();
        self.read_settings(&topics, &Resource::Cluster, false).await
    }

    /// Lists the topics, the live brokers, their loggers, and the groups that have settings of their own.
    pub async fn list_resources(&self) -> Result<Vec<Resource>, Error> {
        let request = &ListConfigResourcesRequest::default();
        let attempt = || async {
            let response = self.cluster.ask_any(|connection| async move { connection.call(request).await }).await?;
            check(response.error_code, "the resources that have settings")?;
            Ok(response.config_resources)
        };
        let listed = self.cluster.retry("listing what has settings", attempt).await?;
        Ok(listed.iter().filter_map(|each| Resource::from_wire(each.resource_type, &each.resource_name)).collect())
    }

    /// Makes all of the changes or none. Other settings keep their values. A broker may be down while its settings
    /// change, but not while its loggers do.
    pub async fn alter_settings(&self, resource: &Resource, changes: &[SettingChange]) -> Result<(), Error> {
        const DOING: &str = "changing settings";
        let changes = changes.iter().map(|change| {
            AlterableConfig::default()
                .with_name(change.name.clone().into())
                .with_config_operation(change.operation)
                .with_value(change.value.clone().map(Into::into))
        });
        let (kind, name) = resource.to_wire();
        let altered = AlterConfigsResource::default()
            .with_resource_type(kind)
            .with_resource_name(name.into())
            .with_configs(changes.collect());
        let request = IncrementalAlterConfigsRequest::default().with_resources(vec![altered]);
        let read = |response: IncrementalAlterConfigsResponse| {
            let result = only(response.responses, resource)?;
            check_explained(result.error_code, &result.error_message, resource)
        };
        // A live broker is asked itself, so that it has applied the change when this returns.
        let owner = match *resource {
            Resource::BrokerLogger(id) => Some(id),
            Resource::Broker(id) => self.describe_cluster().await?.brokers.iter().map(|it| it.id).find(|it| *it == id),
            _ => None,
        };
        match owner {
            Some(id) => self.cluster.retry(DOING, || async { read(self.ask_broker(id, &request).await?) }).await,
            None => self.ask_controller(DOING, &request, read).await,
        }
    }

    /// Describes the configs of resources. Only a broker knows its own settings, so `owner` decides which one is asked.
    async fn read_settings(
        &self,
        resources: &[Resource],
        owner: &Resource,
        with_synonyms: bool,
    ) -> Result<Vec<Result<Vec<Setting>, Error>>, Error> {
        let asked = resources.iter().map(Resource::to_wire).map(|(kind, name)| {
            DescribeConfigsResource::default()
                .with_resource_type(kind)
                .with_resource_name(name.into())
                .with_configuration_keys(None)
        });
        let request =
            &DescribeConfigsRequest::default().with_resources(asked.collect()).with_include_synonyms(with_synonyms);
        let attempt = || async {
            match owner {
                Resource::Broker(id) | Resource::BrokerLogger(id) => self.ask_broker(*id, request).await,
                _ => self.cluster.ask_any(|connection| async move { connection.call(request).await }).await,
            }
        };
        let response = self.cluster.retry("reading settings", attempt).await?;
        let results: HashMap<_, _> =
            response.results.iter().map(|each| ((each.resource_type, each.resource_name.to_string()), each)).collect();
        let read = |resource: &Resource| {
            let result = results.get(&resource.to_wire()).ok_or_else(|| Error::left_out(resource))?;
            check_explained(result.error_code, &result.error_message, resource)?;
            let mut settings: Vec<_> = result.configs.iter().map(setting).collect();
            settings.sort_unstable_by(|left, right| left.name.cmp(&right.name));
            Ok(settings)
        };
        Ok(resources.iter().map(read).collect())
    }

    async fn ask_broker<R: Call>(&self, id: i32, request: &R) -> Result<R::Response, Error> {
        let target = self.cluster.refresh(Topics::NONE).await?.target(id)?;
        self.cluster.call(&target, request).await
    }
}

fn setting(described: &DescribeConfigsResourceResult) -> Setting {
    let synonyms = described.synonyms.iter().map(|synonym| SettingSynonym {
        name: synonym.name.to_string(),
        value: synonym.value.as_deref().map(str::to_owned),
        source: source(synonym.source),
    });
    Setting {
        name: described.name.to_string(),
        value: described.value.as_deref().map(str::to_owned),
        source: source(described.config_source),
        read_only: described.read_only,
        secret: described.is_sensitive,
        synonyms: synonyms.collect(),
    }
}

fn source(code: i8) -> SettingSource {
    match code {
        1 => SettingSource::Topic,
        2 => SettingSource::Broker,
        3 => SettingSource::Cluster,
        4 => SettingSource::File,
        5 => SettingSource::Default,
        6 => SettingSource::Logger,
        8 => SettingSource::Group,
        _ => SettingSource::Other,
    }
}
