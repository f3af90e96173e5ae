//! DescribeConfigs, AlterConfigs and IncrementalAlterConfigs.

use std::collections::HashSet;

use highwater_metadata::access::{self, Operation};
use highwater_metadata::protocol::{AdminRequest, Edit, SettingsChange};
use highwater_metadata::settings::{
    Description, Source, Target, describe_broker, describe_cluster_defaults, describe_topic, keys,
};
use highwater_metadata::words::Excerpt;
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
use tokio::sync::Mutex;
use tokio::task::yield_now;
use tracing::warn;

use super::admin::{Errand, Misspellings, Outcome, TIMEOUT, distinct, invalid_request, status, unknown_topic};
use super::{BRIEFLY, Call, text};
use crate::context::Context;
use crate::error::{AdminError, Denied};

const TOPIC: i8 = 2;
const BROKER: i8 = 4;
const BROKER_LOGGER: i8 = 8;

const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

/// The memory that one description may take while it is built. That is enough for about 10,000 topics.
const MAX_DESCRIPTION_BYTES: usize = 64 << 20;
/// Other connections get a turn after this many resources.
const RESOURCES_PER_TURN: usize = 16;
/// Held while a description of more than one turn is built, so that only one takes that memory at a time.
static LONG_DESCRIPTION: Mutex<()> = Mutex::const_new(());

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
    // Each is answered once.
    let resources = distinct(&request.resources, |it| (it.resource_type, it.resource_name.clone()));
    let is_unknown = |name: &str| call.context.view().image.topic_named(name).is_none();
    let may_ask = |name: &str| {
        call.caller.access(&call.context.view()).allows(Operation::DescribeConfigs, access::Resource::Topic(name))
    };
    if request
        .resources
        .iter()
        .any(|it| it.resource_type == TOPIC && may_ask(&it.resource_name) && is_unknown(&it.resource_name))
    {
        call.catch_up(BRIEFLY).await;
    }
    let _alone = if resources.len() > RESOURCES_PER_TURN { Some(LONG_DESCRIPTION.lock().await) } else { None };
    let (mut results, mut bytes) = (Vec::new(), 0);
    for (resource, _) in resources {
        if !results.is_empty() && results.len() % RESOURCES_PER_TURN == 0 {
            yield_now().await;
        }
        let wanted: HashSet<_> = resource.configuration_keys.iter().flatten().map(StrBytes::as_str).collect();
        let found = if bytes < MAX_DESCRIPTION_BYTES {
            describe(call, resource.resource_type, &resource.resource_name)
        } else {
            let message = "the response is full; ask for fewer resources or settings at a time";
            Err(AdminError::new(ResponseError::PolicyViolation, message))
        };
        let settings = found.iter().flatten().filter(|setting| wanted.is_empty() || wanted.contains(setting.name));
        let configs: Vec<_> = settings.map(|setting| to_wire(setting, &request, call.version)).collect();
        bytes += configs.iter().map(memory).sum::<usize>();
        let (code, message) = status(found.map(drop));
        let result = DescribeConfigsResult::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_resource_type(resource.resource_type)
            .with_resource_name(resource.resource_name.clone());
        results.push(result.with_configs(configs));
    }
    DescribeConfigsResponse::default().with_results(results)
}

pub async fn alter_configs(call: &Call<'_>, request: AlterConfigsRequest) -> AlterConfigsResponse {
    let alterations = request.resources.into_iter().map(|resource| Alteration {
        kind: resource.resource_type,
        name: resource.resource_name,
        operations: resource.configs.into_iter().map(|config| (config.name, SET, config.value)).collect(),
    });
    let outcomes = alter(call, alterations.collect(), true, request.validate_only).await;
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
    let outcomes = alter(call, alterations.collect(), false, request.validate_only).await;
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

fn describe(call: &Call<'_>, kind: i8, name: &str) -> Result<Vec<Description>, AdminError> {
    require(call, Operation::DescribeConfigs, kind, name)?;
    Resource::parse(kind, name)?.describe(call.context, &call.context.view().image)
}

/// Whatever is not a topic belongs to the cluster.
fn require(call: &Call<'_>, operation: Operation, kind: i8, name: &str) -> Result<(), Denied> {
    call.caller
        .require(operation, if kind == TOPIC { access::Resource::Topic(name) } else { access::Resource::Cluster })
}

async fn alter(
    call: &Call<'_>,
    alterations: Vec<Alteration>,
    replace: bool,
    validate_only: bool,
) -> Vec<(Alteration, Outcome)> {
    let (errand, mut misspellings) = (Errand::begin(call.context, TIMEOUT).await, Misspellings::default());
    let (mut outcomes, mut changes, mut pending) = (Vec::new(), Vec::new(), Vec::new());
    for (alteration, once) in distinct(alterations, |it| (it.kind, it.name.clone())) {
        match once.and_then(|()| alteration.change(call, &errand, &mut misspellings, replace)).transpose() {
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
    fn change(
        &self,
        call: &Call<'_>,
        errand: &Errand<'_>,
        misspellings: &mut Misspellings,
        replace: bool,
    ) -> Result<Option<SettingsChange>, AdminError> {
        let right = require(call, Operation::AlterConfigs, self.kind, &self.name);
        right?;
        let (resource, edits) = (Resource::parse(self.kind, &self.name)?, self.edits()?);
        let topic = match resource {
            Resource::Topic(name) => {
                let id = errand.topic(right, name)?.id;
                misspellings.check(edits.iter().map(|(name, _)| name.as_str()))?;
                Some(id)
            }
            Resource::ClusterDefaults => None,
            Resource::Broker(id) => return check_for_one_broker(errand.image()?, id, &edits).map(|()| None),
        };
        Ok(Some(SettingsChange { topic, replace, edits }))
    }

    fn edits(&self) -> Result<Vec<(String, Edit)>, AdminError> {
        let mut seen = HashSet::new();
        let edits = self.operations.iter().map(|(name, operation, value)| {
            let (name, quoted) = (name.as_str(), Excerpt(name));
            if !seen.insert(name) {
                return Err(invalid_request(format!("the request changes \"{quoted}\" more than once")));
            }
            let null = || invalid_request(format!("\"{quoted}\" has no value"));
            let value = || value.as_deref().map(str::to_owned).ok_or_else(null);
            let edit = match *operation {
                SET => Edit::Set(value()?),
                DELETE => Edit::Delete,
                APPEND => Edit::Append(value()?),
                SUBTRACT => Edit::Subtract(value()?),
                other => {
                    return Err(invalid_request(format!("there is no operation {other} to apply to \"{quoted}\"")));
                }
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
                _ => Err(invalid_request(format!("\"{}\" is neither a broker's id nor empty", Excerpt(name)))),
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

fn to_wire(setting: &Description, request: &DescribeConfigsRequest, version: i16) -> DescribeConfigsResourceResult {
    // In this place, version 0 says whether the value is the default.
    let source = if version == 0 { (setting.source == Source::Default).into() } else { setting.source as i8 };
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
        .with_config_source(source)
        .with_is_sensitive(setting.secret)
        .with_synonyms(synonyms.collect())
        .with_config_type(setting.kind.code())
        .with_documentation(request.include_documentation.then(|| StrBytes::from_static_str(setting.documentation)))
}

/// About what a setting takes in a response, before that is encoded or after, whichever is more.
fn memory(setting: &DescribeConfigsResourceResult) -> usize {
    let length = |text: &Option<StrBytes>| text.as_ref().map_or(0, |text| text.len());
    let synonyms = setting.synonyms.iter().map(|synonym| size_of_val(synonym) + length(&synonym.value));
    size_of_val(setting) + length(&setting.value) + length(&setting.documentation) + synonyms.sum::<usize>()
}
