//! Reading and changing the settings of topics and brokers.

use std::collections::HashMap;
use std::fmt;

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::DescribeConfigsResourceResult;
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::{
    DescribeConfigsRequest, IncrementalAlterConfigsRequest, IncrementalAlterConfigsResponse,
};

use super::{Admin, only};
use crate::cluster::Topics;
use crate::connection::Call;
use crate::error::{Error, check_explained};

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
}

impl Resource {
    fn to_wire(&self) -> (i8, String) {
        match self {
            Self::Topic(name) => (2, name.clone()),
            Self::Broker(id) => (4, id.to_string()),
            Self::Cluster => (4, String::new()),
        }
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Topic(name) => write!(formatter, "topic {name}"),
            Self::Broker(id) => write!(formatter, "broker {id}"),
            Self::Cluster => formatter.write_str("the cluster's defaults"),
        }
    }
}

impl Admin {
    /// Reads the settings of one resource, in order of name.
    pub async fn settings(&self, resource: &Resource) -> Result<Vec<Setting>, Error> {
        only(self.read_settings(std::slice::from_ref(resource), resource).await?, resource)?
    }

    /// Reads the settings of many topics in one request. The results are in the order of the names.
    pub async fn topic_settings(&self, names: &[&str]) -> Result<Vec<Result<Vec<Setting>, Error>>, Error> {
        let topics: Vec<_> = names.iter().map(|name| Resource::Topic((*name).to_owned())).collect();
        self.read_settings(&topics, &Resource::Cluster).await
    }

    /// Makes all of the changes or none. Other settings keep their values.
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
        match resource {
            Resource::Broker(id) => {
                self.cluster.retry(DOING, || async { read(self.ask_broker(*id, &request).await?) }).await
            }
            _ => self.ask_controller(DOING, &request, read).await,
        }
    }

    /// Describes the configs of resources. Only a broker knows its own settings, so `owner` decides which one is asked.
    async fn read_settings(
        &self,
        resources: &[Resource],
        owner: &Resource,
    ) -> Result<Vec<Result<Vec<Setting>, Error>>, Error> {
        let asked = resources.iter().map(Resource::to_wire).map(|(kind, name)| {
            DescribeConfigsResource::default()
                .with_resource_type(kind)
                .with_resource_name(name.into())
                .with_configuration_keys(None)
        });
        let request = &DescribeConfigsRequest::default().with_resources(asked.collect());
        let attempt = || async {
            match owner {
                Resource::Broker(id) => self.ask_broker(*id, request).await,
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
    let source = match described.config_source {
        1 => SettingSource::Topic,
        2 => SettingSource::Broker,
        3 => SettingSource::Cluster,
        4 => SettingSource::File,
        5 => SettingSource::Default,
        _ => SettingSource::Other,
    };
    let value = described.value.as_deref().map(str::to_owned);
    Setting { name: described.name.to_string(), value, source, read_only: described.read_only }
}
