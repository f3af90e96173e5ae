//! What DescribeConfigs, AlterConfigs and IncrementalAlterConfigs share.

use std::collections::HashSet;

use highwater_metadata::access::{self, Operation};
use highwater_metadata::display::Excerpt;
use highwater_metadata::protocol::{AdminRequest, Edit, SettingsChange};
use highwater_metadata::settings::{
    Description, Target, describe_broker, describe_cluster_defaults, describe_topic, keys,
};
use highwater_metadata::{ConfigMap, MetadataImage, NodeId, Topic};
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;
use tracing::warn;

use super::admin::{
    AdminOperation, AdminResult, TIMEOUT, UnknownConfigBudget, distinct, invalid_request, unknown_topic,
};
use super::request::RequestContext;
use super::services::ApiServices;
use crate::error::{AdminError, Denied};

pub const TOPIC: i8 = 2;
const BROKER: i8 = 4;
const BROKER_LOGGER: i8 = 8;

pub const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

enum Resource<'a> {
    Topic(&'a str),
    ClusterDefaults,
    Broker(NodeId),
}

/// The changes that AlterConfigs or IncrementalAlterConfigs asks for in one resource: a name, an operation and a value
/// for each config.
pub struct Alteration {
    pub kind: i8,
    pub name: StrBytes,
    pub operations: Vec<(StrBytes, i8, Option<StrBytes>)>,
}

pub fn describe(cx: &RequestContext<'_>, kind: i8, name: &str) -> Result<Vec<Description>, AdminError> {
    require(cx, Operation::DescribeConfigs, kind, name)?;
    Resource::parse(kind, name)?.describe(cx.services, &cx.services.snapshot().image)
}

pub async fn alter(
    cx: &RequestContext<'_>,
    alterations: Vec<Alteration>,
    replace: bool,
    validate_only: bool,
) -> Vec<(Alteration, AdminResult)> {
    let admin = AdminOperation::begin(cx.services, TIMEOUT).await;
    let mut unknown_configs = UnknownConfigBudget::default();
    let mut outcomes = Vec::new();
    let mut changes = Vec::new();
    let mut pending = Vec::new();
    for (alteration, once) in distinct(alterations, |it| (it.kind, it.name.clone())) {
        match once.and_then(|()| alteration.change(cx, &admin, &mut unknown_configs, replace)).transpose() {
            None => outcomes.push(Some(Ok(()))),
            Some(change) => {
                outcomes.push(None);
                changes.push(change);
            }
        }
        pending.push(alteration);
    }
    // Making the same change twice is no error.
    let decided = admin.decide(changes, validate_only, AdminRequest::AlterSettings, |_, _, _| false).await;
    let mut decided = decided.into_iter();
    pending.into_iter().zip(outcomes.into_iter().filter_map(|known| known.or_else(|| decided.next()))).collect()
}

/// Checks the ACLs. Every resource other than a topic counts as the cluster.
fn require(cx: &RequestContext<'_>, operation: Operation, kind: i8, name: &str) -> Result<(), Denied> {
    cx.client.require(operation, if kind == TOPIC { access::Resource::Topic(name) } else { access::Resource::Cluster })
}

impl Alteration {
    /// Returns the change to send to the controller, if there is one.
    fn change(
        &self,
        cx: &RequestContext<'_>,
        admin: &AdminOperation<'_>,
        unknown_configs: &mut UnknownConfigBudget,
        replace: bool,
    ) -> Result<Option<SettingsChange>, AdminError> {
        let right = require(cx, Operation::AlterConfigs, self.kind, &self.name);
        right?;
        let resource = Resource::parse(self.kind, &self.name)?;
        let edits = self.edits()?;
        let topic = match resource {
            Resource::Topic(name) => {
                let id = admin.topic(right, name)?.id;
                unknown_configs.check(edits.iter().map(|(name, _)| name.as_str()))?;
                Some(id)
            }
            Resource::ClusterDefaults => None,
            Resource::Broker(id) => return check_for_one_broker(admin.image()?, id, &edits).map(|()| None),
        };
        Ok(Some(SettingsChange { topic, replace, edits }))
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

/// A single broker has no dynamic configs, so deleting one does nothing. Throttles are accepted although they have no
/// effect, because Kafka's reassignment tool fails otherwise.
fn check_for_one_broker(image: &MetadataImage, id: NodeId, edits: &[(String, Edit)]) -> AdminResult {
    if !image.brokers.contains_key(&id) {
        return Err(invalid_request(format!("broker {id} is not registered")));
    }
    let invalid = |message| AdminError::new(ResponseError::InvalidConfig, message);
    let given = Target::Cluster.edit(&ConfigMap::new(), edits).map_err(|error| invalid(error.to_string()))?;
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

    fn describe(&self, services: &ApiServices, image: &MetadataImage) -> Result<Vec<Description>, AdminError> {
        match *self {
            Self::Topic(name) => {
                let illegal = |error: String| AdminError::new(ResponseError::InvalidTopicException, error);
                Topic::check_name(name).map_err(illegal)?;
                let topic = image.topic_named(name).ok_or_else(|| unknown_topic(name))?;
                Ok(describe_topic(&topic.overrides, &image.defaults, &services.config.node_settings))
            }
            Self::ClusterDefaults => Ok(describe_cluster_defaults(&image.defaults)),
            Self::Broker(id) if id == services.node_id => {
                Ok(describe_broker(&image.defaults, &services.config.node_settings))
            }
            Self::Broker(id) => {
                Err(invalid_request(format!("this is broker {}; ask broker {id} itself", services.node_id)))
            }
        }
    }
}
