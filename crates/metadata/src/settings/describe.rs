//! Settings with their values and sources, as DescribeConfigs shows them.

use std::borrow::Cow;
use std::iter;

use super::{ConfigMap, Kind, Scope, Setting, Settings, keys};

/// One setting with its effective value.
#[derive(Clone, Debug, PartialEq)]
pub struct Description {
    pub name: &'static str,
    /// `None` if it has no value, or is a secret.
    pub value: Option<String>,
    pub source: Source,
    /// Every source that gives the setting a value, in order of precedence.
    pub synonyms: Vec<Synonym>,
    pub kind: Kind,
    pub read_only: bool,
    pub secret: bool,
    pub documentation: &'static str,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Synonym {
    pub name: &'static str,
    pub value: Option<String>,
    pub source: Source,
}

/// Where a value comes from. The numbers are Kafka's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i8)]
pub enum Source {
    Topic = 1,
    Broker = 2,
    ClusterDefault = 3,
    Node = 4,
    Default = 5,
    Logger = 6,
    Group = 8,
}

/// What gives one broker its settings, in order of precedence.
#[derive(Clone, Copy)]
pub struct BrokerLayers<'a> {
    pub broker: &'a ConfigMap,
    pub cluster_defaults: &'a ConfigMap,
    pub node: &'a Settings,
}

/// The settings that a topic or a group has of its own.
struct Own<'a> {
    given: &'a ConfigMap,
    source: Source,
}

static NOTHING: ConfigMap = ConfigMap::new();

impl<'a> BrokerLayers<'a> {
    /// Returns the layers of a node that has no dynamic settings.
    pub fn of_node(node: &'a Settings) -> Self {
        Self { broker: &NOTHING, cluster_defaults: &NOTHING, node }
    }
}

/// Returns every topic setting, by name.
pub fn describe_topic(topic: &ConfigMap, layers: BrokerLayers<'_>) -> Vec<Description> {
    describe_all(Some(&Own { given: topic, source: Source::Topic }), layers, |row| row.topic_name)
}

/// Returns every group setting, by name.
pub fn describe_group(group: Option<&ConfigMap>, layers: BrokerLayers<'_>) -> Vec<Description> {
    describe_all(Some(&Own { given: group.unwrap_or(&NOTHING), source: Source::Group }), layers, |row| row.group_name)
}

/// Returns every node setting, by name.
pub fn describe_broker(layers: BrokerLayers<'_>) -> Vec<Description> {
    describe_all(None, layers, |row| (row.scope != Scope::Topic).then_some(row.name))
}

/// Returns the cluster-wide defaults that are set, which is what Kafka shows for the broker with the empty name.
pub fn describe_cluster_defaults(cluster_defaults: &ConfigMap) -> Vec<Description> {
    let mut all = describe_broker(BrokerLayers { broker: &NOTHING, cluster_defaults, node: &Settings::default() });
    all.retain(|description| description.source == Source::ClusterDefault);
    all
}

fn describe_all(
    own: Option<&Own<'_>>,
    layers: BrokerLayers<'_>,
    name_of: fn(&Setting) -> Option<&'static str>,
) -> Vec<Description> {
    let mut all: Vec<_> = keys::ALL.iter().filter_map(|row| Some(describe(own, layers, row, name_of(row)?))).collect();
    all.sort_by_key(|description| description.name);
    all
}

fn describe(own: Option<&Own<'_>>, layers: BrokerLayers<'_>, row: &Setting, name: &'static str) -> Description {
    let secret = row.kind == Kind::Secret;
    let shown = |value: &str| (!secret).then(|| value.to_owned());
    let of_node = [
        (layers.broker, Source::Broker),
        (layers.cluster_defaults, Source::ClusterDefault),
        (&layers.node.given, Source::Node),
    ];
    let node_names = || iter::once(row.name).chain(row.synonyms.iter().map(|&(name, _)| name));
    let places = (own.map(|own| (name, own.given, own.source)).into_iter())
        .chain(of_node.into_iter().flat_map(|(given, source)| node_names().map(move |name| (name, given, source))));
    let synonyms: Vec<_> = places
        .filter_map(|(name, given, source)| Some(Synonym { name, value: shown(given.get(name)?), source }))
        .chain(row.default.map(|value| Synonym { name: row.name, value: shown(value), source: Source::Default }))
        .collect();
    let given = own.and_then(|own| own.given.get(name)).map(Cow::from);
    let given = given.or_else(|| of_node.into_iter().find_map(|(given, _)| row.given_in(given)));
    // An unset list is reported as empty, and never as null.
    let unset = matches!(row.kind, Kind::List | Kind::Replicas).then_some("");
    Description {
        name,
        value: given.as_deref().or(row.default).or(unset).and_then(shown),
        source: synonyms.first().map_or(Source::Default, |synonym| synonym.source),
        synonyms,
        kind: row.kind,
        read_only: own.is_none() && row.scope == Scope::Node,
        secret,
        documentation: row.description,
    }
}
