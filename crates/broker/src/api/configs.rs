//! What DescribeConfigs, AlterConfigs and IncrementalAlterConfigs share.

use std::collections::HashSet;

use highwater_metadata::access::{self, Operation};
use highwater_metadata::display::Excerpt;
use highwater_metadata::protocol::{AdminRequest, ConfigEntity, Edit, EntitySettingsChange, SettingsChange};
use highwater_metadata::settings::{
    BrokerLayers, Description, GroupTimingLimits, SettingError, Target, describe_broker, describe_cluster_defaults,
    describe_group, describe_topic,
};
use highwater_metadata::{ConfigMap, FeatureLevel, MetadataImage, NodeId, Topic};
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;

use super::admin::{
    AdminOperation, AdminResult, TIMEOUT, UnknownConfigBudget, distinct, invalid_request, unknown_topic,
};
use super::loggers;
use super::request::RequestContext;
use super::services::ApiServices;
use crate::error::AdminError;

pub const TOPIC: i8 = 2;
pub const BROKER: i8 = 4;
pub const BROKER_LOGGER: i8 = 8;
pub const CLIENT_METRICS: i8 = 16;
pub const GROUP: i8 = 32;

pub const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

enum Resource<'a> {
    Topic(&'a str),
    ClusterDefaults,
    Broker(NodeId),
    /// The loggers of the broker that has the request.
    Loggers,
    Group(&'a str),
}

/// The changes that AlterConfigs or IncrementalAlterConfigs asks for in one resource: a name, an operation and a value
/// for each config.
pub struct Alteration {
    pub kind: i8,
    pub name: StrBytes,
    pub operations: Vec<(StrBytes, i8, Option<StrBytes>)>,
}

/// What is left to do for an alteration once this broker has checked it.
enum Change {
    Done,
    TopicOrCluster(SettingsChange),
    Entity(EntitySettingsChange),
}

pub fn layers<'a>(services: &'a ApiServices, image: &'a MetadataImage) -> BrokerLayers<'a> {
    image.layers_of(services.node_id, &services.config.node_settings)
}

pub fn describe(cx: &RequestContext<'_>, kind: i8, name: &str) -> Result<Vec<Description>, AdminError> {
    Resource::permitted(cx, Operation::DescribeConfigs, kind, name)?
        .describe(cx.services, &cx.services.snapshot().image)
}

pub async fn alter(
    cx: &RequestContext<'_>,
    alterations: Vec<Alteration>,
    replace: bool,
    validate_only: bool,
) -> Vec<(Alteration, AdminResult)> {
    let alterations = distinct(alterations, |it| (it.kind, it.name.clone()));
    // Loggers are needed most while no controller is active, so a request for them alone waits for none.
    let needs_controller = alterations.iter().any(|(it, _)| it.kind != BROKER_LOGGER);
    let admin = if needs_controller { Some(AdminOperation::begin(cx.services, TIMEOUT).await) } else { None };
    let mut unknown_configs = UnknownConfigBudget::default();
    let mut outcomes = Vec::new();
    let (mut general_places, mut general) = (Vec::new(), Vec::new());
    let (mut entity_places, mut entities) = (Vec::new(), Vec::new());
    for (place, (alteration, once)) in alterations.into_iter().enumerate() {
        let change = once.and_then(|()| match &admin {
            Some(admin) if alteration.kind != BROKER_LOGGER => {
                alteration.check(cx, admin, &mut unknown_configs, replace)
            }
            _ => alteration.alter_loggers(cx, replace, validate_only).map(|()| Change::Done),
        });
        let outcome = change.map(|change| match change {
            Change::Done => {}
            Change::TopicOrCluster(change) => {
                general_places.push(place);
                general.push(Ok(change));
            }
            Change::Entity(change) => {
                entity_places.push(place);
                entities.push(Ok(change));
            }
        });
        outcomes.push((alteration, outcome));
    }
    if let Some(admin) = admin {
        // Making the same change twice is no error.
        let general = admin.decide(general, validate_only, AdminRequest::AlterSettings, |_, _, _| false).await;
        let entities = admin.decide(entities, validate_only, AdminRequest::AlterEntitySettings, |_, _, _| false).await;
        for (place, outcome) in general_places.into_iter().zip(general).chain(entity_places.into_iter().zip(entities)) {
            outcomes[place].1 = outcome;
        }
    }
    outcomes
}

impl Alteration {
    fn alter_loggers(&self, cx: &RequestContext<'_>, replace: bool, validate_only: bool) -> AdminResult {
        Resource::permitted(cx, Operation::AlterConfigs, self.kind, &self.name)?;
        if replace {
            return Err(invalid_request("only IncrementalAlterConfigs can change a logger"));
        }
        loggers::alter(&cx.services.env.log_levels, &self.edits()?, validate_only)
    }

    /// Checks the alteration of a resource whose settings the controller keeps.
    fn check(
        &self,
        cx: &RequestContext<'_>,
        admin: &AdminOperation<'_>,
        unknown_configs: &mut UnknownConfigBudget,
        replace: bool,
    ) -> Result<Change, AdminError> {
        let resource = Resource::permitted(cx, Operation::AlterConfigs, self.kind, &self.name)?;
        let edits = self.edits()?;
        let image = admin.image()?;
        let invalid = |error: SettingError| AdminError::new(ResponseError::InvalidConfig, error.to_string());
        let edit = |target: Target, current: Option<&ConfigMap>| {
            target.edit(current.filter(|_| !replace).unwrap_or(&ConfigMap::new()), &edits).map_err(invalid)
        };
        let (entity, edited) = match resource {
            Resource::Topic(name) => {
                let topic = Some(image.topic_named(name).ok_or_else(|| unknown_topic(name))?.id);
                unknown_configs.check(edits.iter().map(|(name, _)| name.as_str()))?;
                return Ok(Change::TopicOrCluster(SettingsChange { topic, replace, edits }));
            }
            Resource::ClusterDefaults => {
                return Ok(Change::TopicOrCluster(SettingsChange { topic: None, replace, edits }));
            }
            Resource::Broker(id) if !image.brokers.contains_key(&id) => {
                return Err(invalid_request(format!("broker {id} is not registered")));
            }
            Resource::Broker(id) => (ConfigEntity::Broker(id), edit(Target::Broker, image.broker_settings.get(&id))?),
            Resource::Group(group) => {
                let edited = edit(Target::Group, image.group_settings.get(group))?;
                GroupTimingLimits::new(&cx.services.config.node_settings).check(&edited).map_err(invalid)?;
                (ConfigEntity::Group(group.to_owned()), edited)
            }
            Resource::Loggers => unreachable!("the controller does not keep loggers"),
        };
        if image.feature_level >= FeatureLevel::OPERATIONS {
            Ok(Change::Entity(EntitySettingsChange { entity, replace, edits }))
        } else if edited.is_empty() {
            // Kafka's reassignment tool deletes every broker's throttles, whether or not it has set any.
            Ok(Change::Done)
        } else {
            Err(invalid_request("a broker or a group can have settings only once every node has been upgraded"))
        }
    }

    fn edits(&self) -> Result<Vec<(String, Edit)>, AdminError> {
        let mut seen = HashSet::new();
        let edits = self.operations.iter().map(|(name, operation, value)| {
            let quoted = Excerpt(name);
            let name = name.as_str();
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

impl<'a> Resource<'a> {
    /// Checks the ACLs, and then the name. Every resource other than a topic or a group counts as the cluster.
    fn permitted(cx: &RequestContext<'_>, operation: Operation, kind: i8, name: &'a str) -> Result<Self, AdminError> {
        let protected = match kind {
            TOPIC => access::Resource::Topic(name),
            GROUP => access::Resource::Group(name),
            _ => access::Resource::Cluster,
        };
        cx.client.require(operation, protected)?;
        let broker = || match name.parse().map(NodeId) {
            Ok(id) if id.to_string() == name => Ok(id),
            _ => Err(invalid_request(format!("\"{}\" is not a broker's id", Excerpt(name)))),
        };
        match kind {
            TOPIC => Ok(Self::Topic(name)),
            BROKER if name.is_empty() => Ok(Self::ClusterDefaults),
            BROKER => broker().map(Self::Broker),
            BROKER_LOGGER => check_is_this_broker(cx.services, broker()?).map(|()| Self::Loggers),
            GROUP if name.is_empty() => Err(invalid_request("the group's id is empty")),
            GROUP => Ok(Self::Group(name)),
            _ => Err(invalid_request(format!(
                "only topics, brokers, their loggers and groups have settings, not resource type {kind}"
            ))),
        }
    }

    fn describe(&self, services: &ApiServices, image: &MetadataImage) -> Result<Vec<Description>, AdminError> {
        let layers = layers(services, image);
        match *self {
            Self::Topic(name) => {
                let illegal = |error: String| AdminError::new(ResponseError::InvalidTopicException, error);
                Topic::check_name(name).map_err(illegal)?;
                let topic = image.topic_named(name).ok_or_else(|| unknown_topic(name))?;
                Ok(describe_topic(&topic.overrides, layers))
            }
            Self::ClusterDefaults => Ok(describe_cluster_defaults(&image.defaults)),
            Self::Broker(id) => check_is_this_broker(services, id).map(|()| describe_broker(layers)),
            Self::Loggers => Ok(loggers::describe(&services.env.log_levels)),
            Self::Group(group) => Ok(describe_group(image.group_settings.get(group), layers)),
        }
    }
}

/// Only a broker itself knows its configuration and its loggers.
fn check_is_this_broker(services: &ApiServices, id: NodeId) -> AdminResult {
    if id == services.node_id {
        return Ok(());
    }
    Err(invalid_request(format!("this is broker {}; ask broker {id} itself", services.node_id)))
}
