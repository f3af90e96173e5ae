//! Settings with their values and sources, as DescribeConfigs shows them.

use std::iter;

use super::topic::Layers;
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
    ClusterDefault = 3,
    Node = 4,
    Default = 5,
}

/// Returns every topic setting, by name.
pub fn describe_topic(topic: &ConfigMap, cluster_defaults: &ConfigMap, node: &Settings) -> Vec<Description> {
    describe_all(&Layers { topic, cluster_defaults, node }, |row| row.topic_name)
}

/// Returns every node setting, by name.
pub fn describe_broker(cluster_defaults: &ConfigMap, node: &Settings) -> Vec<Description> {
    let layers = Layers { topic: &ConfigMap::new(), cluster_defaults, node };
    describe_all(&layers, |row| (row.scope != Scope::Topic).then_some(row.name))
}

/// Returns the cluster-wide defaults that are set, which is what Kafka shows for the broker with the empty name.
pub fn describe_cluster_defaults(cluster_defaults: &ConfigMap) -> Vec<Description> {
    let mut all = describe_broker(cluster_defaults, &Settings::default());
    all.retain(|description| description.source == Source::ClusterDefault);
    all
}

fn describe_all(layers: &Layers, name_of: fn(&Setting) -> Option<&'static str>) -> Vec<Description> {
    let mut all: Vec<_> = keys::ALL.iter().filter_map(|row| Some(describe(layers, row, name_of(row)?))).collect();
    all.sort_by_key(|description| description.name);
    all
}

fn describe(layers: &Layers, row: &Setting, name: &'static str) -> Description {
    let secret = row.kind == Kind::Secret;
    let shown = |value: &str| (!secret).then(|| value.to_owned());
    let node_names = || iter::once(row.name).chain(row.synonyms.iter().map(|&(name, _)| name));
    let places = (row.topic_name.iter().map(|&name| (name, layers.topic, Source::Topic)))
        .chain(node_names().map(|name| (name, layers.cluster_defaults, Source::ClusterDefault)))
        .chain(node_names().map(|name| (name, &layers.node.given, Source::Node)));
    let synonyms: Vec<_> = places
        .filter_map(|(name, given, source)| Some(Synonym { name, value: shown(given.get(name)?), source }))
        .chain(row.default.map(|value| Synonym { name: row.name, value: shown(value), source: Source::Default }))
        .collect();
    // An unset list is reported as empty, and never as null.
    let unset = matches!(row.kind, Kind::List).then_some("");
    Description {
        name,
        value: layers.given(row).as_deref().or(row.default).or(unset).and_then(shown),
        source: synonyms.first().map_or(Source::Default, |synonym| synonym.source),
        synonyms,
        kind: row.kind,
        read_only: row.scope == Scope::Node,
        secret,
        documentation: row.description,
    }
}
