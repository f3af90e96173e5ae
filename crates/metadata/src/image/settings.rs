//! The dynamic settings in an image, as they apply to one broker.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::MetadataImage;
use crate::settings::{BrokerLayers, Settings};
use crate::{ConfigMap, NodeId};

impl MetadataImage {
    /// Returns the cluster-wide defaults, with the broker's own dynamic settings on top.
    pub fn dynamic_settings(&self, broker: NodeId) -> Cow<'_, ConfigMap> {
        match self.broker_settings.get(&broker) {
            Some(own) => Cow::Owned(ConfigMap::clone(&self.defaults).into_iter().chain(own.clone()).collect()),
            None => Cow::Borrowed(&*self.defaults),
        }
    }

    /// Returns the effective settings of the broker whose configuration is `node`.
    pub fn settings_of(&self, broker: NodeId, node: &Settings) -> Settings {
        node.with(&self.dynamic_settings(broker))
    }

    /// Returns what gives a broker its settings, where `node` is its configuration.
    pub fn layers_of<'a>(&'a self, broker: NodeId, node: &'a Settings) -> BrokerLayers<'a> {
        let layers = BrokerLayers { cluster_defaults: &self.defaults, ..BrokerLayers::of_node(node) };
        BrokerLayers { broker: self.broker_settings.get(&broker).unwrap_or(layers.broker), ..layers }
    }

    /// Returns whether every broker is sure to have the same dynamic settings in both images.
    pub fn has_same_settings(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.defaults, &other.defaults) && Arc::ptr_eq(&self.broker_settings, &other.broker_settings)
    }
}

/// Stores the settings of one broker or group. One that has none left takes no room.
pub(super) fn store<K: Ord + Clone>(all: &mut Arc<BTreeMap<K, ConfigMap>>, owner: &K, overrides: &ConfigMap) {
    if overrides.is_empty() {
        Arc::make_mut(all).remove(owner);
    } else {
        Arc::make_mut(all).insert(owner.clone(), overrides.clone());
    }
}
