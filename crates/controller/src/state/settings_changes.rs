//! Changes the dynamic settings of a topic, the cluster, a broker or a group.

use highwater_metadata::protocol::{
    ConfigEntity, Edit, EntitySettingsChange, RequestError, RequestErrorKind, SettingsChange,
};
use highwater_metadata::settings::Target;
use highwater_metadata::{ConfigMap, FeatureLevel, NodeId, Record};

use super::builder::DecisionBuilder;
use super::refusal;
use super::topics::find_topic;

/// Appending could make a list too long for a string in Kafka's protocol, and DescribeConfigs could then not return it.
const LONGEST_VALUE: usize = i16::MAX as usize;
/// A group need not exist to have settings, so only these bound what every node holds of them.
const MAX_GROUPS: usize = 10_000;
const LONGEST_GROUP_ID: usize = 255;

pub fn edit_topic_or_cluster(builder: &mut DecisionBuilder<'_>, change: &SettingsChange) -> Result<(), RequestError> {
    let (target, current) = match change.topic {
        Some(id) => (Target::Topic, &find_topic(builder.image(), id)?.overrides),
        None => (Target::Cluster, &builder.image().defaults),
    };
    if let Some(overrides) = edit(target, Some(current), change.replace, &change.edits)? {
        builder.push(Record::SettingsChanged { topic: change.topic, overrides });
        builder.apply_settings(change.topic);
    }
    Ok(())
}

pub fn edit_entity(builder: &mut DecisionBuilder<'_>, change: &EntitySettingsChange) -> Result<(), RequestError> {
    match &change.entity {
        ConfigEntity::Broker(id) => edit_broker(builder, *id, change.replace, &change.edits),
        ConfigEntity::Group(group) => edit_group(builder, group, change.replace, &change.edits),
    }
}

/// Changes the settings of a registered broker, which may be down. No partition changes, because a broker can have no
/// value of its own for a setting that the controller acts on.
pub fn edit_broker(
    builder: &mut DecisionBuilder<'_>,
    id: NodeId,
    replace: bool,
    edits: &[(String, Edit)],
) -> Result<(), RequestError> {
    let image = builder.image();
    if !image.brokers.contains_key(&id) {
        return Err(refusal(RequestErrorKind::InvalidRequest, format!("broker {id} is not registered")));
    }
    match edit(Target::Broker, image.broker_settings.get(&id), replace, edits)? {
        Some(overrides) => push_if_supported(builder, Record::BrokerSettingsChanged { id, overrides }),
        None => Ok(()),
    }
}

fn edit_group(
    builder: &mut DecisionBuilder<'_>,
    group: &str,
    replace: bool,
    edits: &[(String, Edit)],
) -> Result<(), RequestError> {
    let groups = &builder.image().group_settings;
    let Some(overrides) = edit(Target::Group, groups.get(group), replace, edits)? else { return Ok(()) };
    if group.len() > LONGEST_GROUP_ID {
        let message = format!("only a group whose id has at most {LONGEST_GROUP_ID} bytes can have settings");
        return Err(refusal(RequestErrorKind::InvalidRequest, message));
    }
    if groups.len() >= MAX_GROUPS && !groups.contains_key(group) {
        let message = format!("{MAX_GROUPS} groups have settings, which is the limit; unset those of unused groups");
        return Err(refusal(RequestErrorKind::OverLimit, message));
    }
    push_if_supported(builder, Record::GroupSettingsChanged { group: group.to_owned(), overrides })
}

fn push_if_supported(builder: &mut DecisionBuilder<'_>, record: Record) -> Result<(), RequestError> {
    if builder.image().feature_level < FeatureLevel::OPERATIONS {
        let message = "a broker or a group can have settings only once every node has been upgraded";
        return Err(refusal(RequestErrorKind::InvalidRequest, message));
    }
    builder.push(record);
    Ok(())
}

/// Returns the settings after the edits, or `None` if they are as before.
fn edit(
    target: Target,
    current: Option<&ConfigMap>,
    replace: bool,
    edits: &[(String, Edit)],
) -> Result<Option<ConfigMap>, RequestError> {
    let invalid = |message| refusal(RequestErrorKind::InvalidSetting, message);
    let none = ConfigMap::new();
    let current = current.unwrap_or(&none);
    let edited =
        target.edit(if replace { &none } else { current }, edits).map_err(|error| invalid(error.to_string()))?;
    if let Some((name, _)) = edited.iter().find(|(_, value)| value.len() > LONGEST_VALUE) {
        return Err(invalid(format!("{name} can have {LONGEST_VALUE} bytes at most")));
    }
    Ok((edited != *current).then_some(edited))
}
