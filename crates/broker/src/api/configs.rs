//! DescribeConfigs, AlterConfigs and IncrementalAlterConfigs.

use std::collections::HashSet;
use std::time::Duration;

use highwater_metadata::protocol::{AdminRequest, Edit, SettingsChange};
use highwater_metadata::settings::{
    Description, Target, describe_broker, describe_cluster_defaults, describe_topic, keys,
};
use highwater_metadata::{Image, NodeId, Overrides, Topic};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::{
    AlterConfigsRequest, AlterConfigsResponse, DescribeConfigsRequest, DescribeConfigsResponse,
    IncrementalAlterConfigsRequest, IncrementalAlterConfigsResponse, alter_configs_response,
    incremental_alter_configs_response,
};
use kafka_protocol::protocol::StrBytes;
use tracing::warn;

use super::admin::{Errand, Outcome, distinct, invalid_request, status, unknown_topic};
use super::{Call, text};
use crate::context::Context;
use crate::error::AdminError;

const TOPIC: i8 = 2;
const BROKER: i8 = 4;
const BROKER_LOGGER: i8 = 8;

const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

/// These requests bring no timeout. This one lets the reason arrive before clients give up, at 30 s by default.
const TIMEOUT: Duration = Duration::from_secs(20);

enum Resource<'a> {
    Topic(&'a str),
    ClusterDefaults,
    Broker(NodeId),
}

/// What either kind of request wants of one resource: a name, an operation and a value for each setting.
struct Alteration {
    kind: i8,
    name: StrBytes,
    operations: Vec<(StrBytes, i8, Option<StrBytes>)>,
}

pub async fn describe_configs(call: &Call<'_>, request: DescribeConfigsRequest) -> DescribeConfigsResponse {
    let view = call.context.view();
    // Each is answered once, so that the size of the cluster bounds that of the response.
    let resources = distinct(&request.resources, |it| (it.resource_type, it.resource_name.clone()));
    let results = resources.into_iter().map(|(resource, _)| {
        let wanted: HashSet<_> = resource.configuration_keys.iter().flatten().map(StrBytes::as_str).collect();
        let found = Resource::parse(resource.resource_type, &resource.resource_name);
        let found = found.and_then(|resource| resource.describe(call.context, &view.image));
        let settings = found.iter().flatten().filter(|setting| wanted.is_empty() || wanted.contains(setting.name));
        let configs = settings.map(|setting| to_wire(setting, &request)).collect();
        let (code, message) = status(found.map(drop));
        DescribeConfigsResult::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_resource_type(resource.resource_type)
            .with_resource_name(resource.resource_name.clone())
            .with_configs(configs)
    });
    DescribeConfigsResponse::default().with_results(results.collect())
}

pub async fn alter_configs(call: &Call<'_>, request: AlterConfigsRequest) -> AlterConfigsResponse {
    let alterations = request.resources.into_iter().map(|resource| Alteration {
        kind: resource.resource_type,
        name: resource.resource_name,
        operations: resource.configs.into_iter().map(|config| (config.name, SET, config.value)).collect(),
    });
    let outcomes = alter(call.context, alterations.collect(), true, request.validate_only).await;
    let responses = outcomes.into_iter().map(|(alteration, outcome)| {
        let (code, message) = status(outcome);
        alter_configs_response::AlterConfigsResourceResponse::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_resource_type(alteration.kind)
            .with_resource_name(alteration.name)
    });
    AlterConfigsResponse::default().with_responses(responses.collect())
}

pub async fn incremental_alter_configs(
    call: &Call<'_>,
    request: IncrementalAlterConfigsRequest,
) -> IncrementalAlterConfigsResponse {
    let alterations = request.resources.into_iter().map(|resource| Alteration {
        kind: resource.resource_type,
        name: resource.resource_name,
        operations: resource.configs.into_iter().map(|it| (it.name, it.config_operation, it.value)).collect(),
    });
    let outcomes = alter(call.context, alterations.collect(), false, request.validate_only).await;
    let responses = outcomes.into_iter().map(|(alteration, outcome)| {
        let (code, message) = status(outcome);
        incremental_alter_configs_response::AlterConfigsResourceResponse::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_resource_type(alteration.kind)
            .with_resource_name(alteration.name)
    });
    IncrementalAlterConfigsResponse::default().with_responses(responses.collect())
}

async fn alter(
    context: &Context,
    alterations: Vec<Alteration>,
    replace: bool,
    validate_only: bool,
) -> Vec<(Alteration, Outcome)> {
    let errand = Errand::begin(context, TIMEOUT).await;
    let (mut outcomes, mut changes, mut pending) = (Vec::new(), Vec::new(), Vec::new());
    for (alteration, once) in distinct(alterations, |it| (it.kind, it.name.clone())) {
        match once.and_then(|()| alteration.change(&errand, replace)).transpose() {
            None => outcomes.push(Some(Ok(()))),
            Some(change) => {
                outcomes.push(None);
                changes.push(change);
            }
        }
        pending.push(alteration);
    }
    // Making the same change twice is no error.
    let decided = errand.decide(changes, validate_only, AdminRequest::AlterSettings, |_, _, _| false).await;
    let mut decided = decided.into_iter();
    pending.into_iter().zip(outcomes.into_iter().filter_map(|known| known.or_else(|| decided.next()))).collect()
}

impl Alteration {
    /// What to ask of the controller, if anything.
    fn change(&self, errand: &Errand<'_>, replace: bool) -> Result<Option<SettingsChange>, AdminError> {
        let (resource, edits) = (Resource::parse(self.kind, &self.name)?, self.edits()?);
        let topic = match resource {
            Resource::Topic(name) => Some(errand.topic(name)?.id),
            Resource::ClusterDefaults => None,
            Resource::Broker(id) => return check_for_one_broker(errand.image()?, id, &edits).map(|()| None),
        };
        Ok(Some(SettingsChange { topic, replace, edits }))
    }

    fn edits(&self) -> Result<Vec<(String, Edit)>, AdminError> {
        let mut seen = HashSet::new();
        let edits = self.operations.iter().map(|(name, operation, value)| {
            let name = name.as_str();
            if !seen.insert(name) {
                return Err(invalid_request(format!("the request changes {name:?} more than once")));
            }
            let null = || invalid_request(format!("{name:?} has no value"));
            let value = || value.as_deref().map(str::to_owned).ok_or_else(null);
            let edit = match *operation {
                SET => Edit::Set(value()?),
                DELETE => Edit::Delete,
                APPEND => Edit::Append(value()?),
                SUBTRACT => Edit::Subtract(value()?),
                other => return Err(invalid_request(format!("there is no operation {other} to apply to {name:?}"))),
            };
            Ok((name.to_owned(), edit))
        });
        edits.collect()
    }
}

/// A single broker has no run-time settings, so deleting one has nothing to do. Throttles are let through although they
/// have no effect, because Kafka's reassignment tool will not go on otherwise.
fn check_for_one_broker(image: &Image, id: NodeId, edits: &[(String, Edit)]) -> Outcome {
    if !image.brokers.contains_key(&id) {
        return Err(invalid_request(format!("broker {id} is not registered")));
    }
    let invalid = |message| AdminError::new(ResponseError::InvalidConfig, message);
    let given = Target::Cluster.edit(&Overrides::new(), edits).map_err(|error| invalid(error.to_string()))?;
    let throttles = [
        keys::LEADER_REPLICATION_THROTTLED_RATE.row.name,
        keys::FOLLOWER_REPLICATION_THROTTLED_RATE.row.name,
        keys::REPLICA_ALTER_LOG_DIRS_IO_MAX_BYTES_PER_SECOND.row.name,
    ];
    if let Some(name) = given.keys().find(|name| !throttles.contains(&name.as_str())) {
        return Err(invalid(format!(
            "{name} cannot be set for broker {id} alone while it runs; \
             set the cluster-wide default (the broker with the empty name), or that broker's configuration"
        )));
    }
    if !given.is_empty() {
        warn!("the throttle that was asked for broker {id} has no effect: replication is not throttled");
    }
    Ok(())
}

impl<'a> Resource<'a> {
    fn parse(kind: i8, name: &'a str) -> Result<Self, AdminError> {
        match kind {
            TOPIC => Ok(Self::Topic(name)),
            BROKER if name.is_empty() => Ok(Self::ClusterDefaults),
            BROKER => match name.parse().map(NodeId) {
                Ok(id) if id.to_string() == name => Ok(Self::Broker(id)),
                _ => Err(invalid_request(format!("{name:?} is neither a broker's id nor empty"))),
            },
            BROKER_LOGGER => Err(invalid_request("loggers are not settings here; the log level is set at the start")),
            _ => Err(invalid_request(format!("only topics and brokers have settings, not resource type {kind}"))),
        }
    }

    fn describe(&self, context: &Context, image: &Image) -> Result<Vec<Description>, AdminError> {
        match *self {
            Self::Topic(name) => {
                let illegal = |error: String| AdminError::new(ResponseError::InvalidTopicException, error);
                Topic::check_name(name).map_err(illegal)?;
                let topic = image.topic_named(name).ok_or_else(|| unknown_topic(name))?;
                Ok(describe_topic(&topic.overrides, &image.defaults, &context.settings))
            }
            Self::ClusterDefaults => Ok(describe_cluster_defaults(&image.defaults)),
            Self::Broker(id) if id == context.me => Ok(describe_broker(&image.defaults, &context.settings)),
            Self::Broker(id) => Err(invalid_request(format!("this is broker {}; ask broker {id} itself", context.me))),
        }
    }
}

fn to_wire(setting: &Description, request: &DescribeConfigsRequest) -> DescribeConfigsResourceResult {
    let synonyms = setting.synonyms.iter().filter(|_| request.include_synonyms).map(|synonym| {
        DescribeConfigsSynonym::default()
            .with_name(StrBytes::from_static_str(synonym.name))
            .with_value(synonym.value.as_deref().map(text))
            .with_source(synonym.source as i8)
    });
    DescribeConfigsResourceResult::default()
        .with_name(StrBytes::from_static_str(setting.name))
        .with_value(setting.value.as_deref().map(text))
        .with_read_only(setting.read_only)
        .with_config_source(setting.source as i8)
        .with_is_sensitive(setting.secret)
        .with_synonyms(synonyms.collect())
        .with_config_type(setting.kind.code())
        .with_documentation(request.include_documentation.then(|| StrBytes::from_static_str(setting.documentation)))
}
