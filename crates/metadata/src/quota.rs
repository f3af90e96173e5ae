//! Client quotas: whom each is for, and which one applies to a client.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::display::{Excerpt, Text};

/// What a quota limits, on each broker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum QuotaKind {
    ProducerByteRate,
    ConsumerByteRate,
    /// The time that is spent on requests, in percent of one thread.
    RequestPercentage,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EntityName {
    /// Each name that has no quota of its own.
    Default,
    Named(Arc<str>),
}

/// Whom a quota is for. It has a user, a client id, or both.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct QuotaEntity {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<EntityName>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub client_id: Option<EntityName>,
}

/// Sets some quotas of one entity. A kind without a value is removed, and one that is not listed stays.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QuotaChange {
    pub entity: QuotaEntity,
    pub values: BTreeMap<QuotaKind, Option<f64>>,
}

pub type QuotaValues = BTreeMap<QuotaKind, f64>;

/// All the quotas of a cluster. Clones share them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClientQuotas(Arc<BTreeMap<QuotaEntity, QuotaValues>>);

impl QuotaKind {
    pub const ALL: [Self; 3] = [Self::ProducerByteRate, Self::ConsumerByteRate, Self::RequestPercentage];

    pub fn name(self) -> &'static str {
        match self {
            Self::ProducerByteRate => "producer_byte_rate",
            Self::ConsumerByteRate => "consumer_byte_rate",
            Self::RequestPercentage => "request_percentage",
        }
    }

    pub fn from_name(name: &str) -> Result<Self, String> {
        Self::ALL.into_iter().find(|kind| kind.name() == name).ok_or_else(|| {
            let known = Self::ALL.map(Self::name).join(", ");
            format!("Highwater has no quota \"{}\"; the quotas are {known}", Excerpt(name))
        })
    }

    fn check(self, value: f64) -> Result<(), String> {
        let name = self.name();
        if !(value > 0.0 && value <= i64::MAX as f64) {
            Err(format!("{name} must be greater than 0 and at most {}, not {value:?}", i64::MAX))
        } else if self != Self::RequestPercentage && value.fract() != 0.0 {
            Err(format!("{name} must be a whole number of bytes per second, not {value}"))
        } else {
            Ok(())
        }
    }
}

impl EntityName {
    /// Returns the name, or `None` for the default.
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::Default => None,
            Self::Named(name) => Some(name),
        }
    }
}

impl From<Option<&str>> for EntityName {
    fn from(name: Option<&str>) -> Self {
        name.map_or(Self::Default, |name| Self::Named(name.into()))
    }
}

impl QuotaEntity {
    /// Kafka's names for the two types of entity.
    pub const USER: &str = "user";
    pub const CLIENT_ID: &str = "client-id";
    pub const LONGEST_NAME: usize = 1024;

    /// Returns each type that the entity has, with its name.
    pub fn parts(&self) -> impl Iterator<Item = (&'static str, &EntityName)> {
        let parts = [(Self::USER, &self.user), (Self::CLIENT_ID, &self.client_id)];
        parts.into_iter().filter_map(|(entity_type, name)| Some((entity_type, name.as_ref()?)))
    }

    /// Returns who shares one allowance with this client, under a quota of this entity.
    #[must_use]
    pub fn for_client(&self, user: &str, client_id: &str) -> Self {
        Self {
            user: self.user.as_ref().map(|_| Some(user).into()),
            client_id: self.client_id.as_ref().map(|_| Some(client_id).into()),
        }
    }
}

impl QuotaChange {
    pub fn check(&self) -> Result<(), String> {
        if self.entity == QuotaEntity::default() {
            return Err("a quota needs a user, a client id, or both".to_owned());
        }
        for (entity_type, name) in self.entity.parts() {
            if name.as_str().is_some_and(|name| !(1..=QuotaEntity::LONGEST_NAME).contains(&name.len())) {
                return Err(format!("the {entity_type} of a quota must have 1 to {} bytes", QuotaEntity::LONGEST_NAME));
            }
        }
        self.values.iter().try_for_each(|(kind, value)| value.map_or(Ok(()), |value| kind.check(value)))
    }
}

impl ClientQuotas {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the number of entities that have a quota.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Returns whether both are clones of one value. This compares no contents.
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&QuotaEntity, &QuotaValues)> {
        self.0.iter()
    }

    pub fn has_entity(&self, entity: &QuotaEntity) -> bool {
        self.0.contains_key(entity)
    }

    pub fn get(&self, entity: &QuotaEntity, kind: QuotaKind) -> Option<f64> {
        self.0.get(entity)?.get(&kind).copied()
    }

    /// Returns the quota of this kind that applies to a client, in Kafka's order of precedence: the user counts before
    /// the client id, and for each of them a name comes before the default, and the default before neither.
    pub fn resolve(&self, kind: QuotaKind, user: &str, client_id: &str) -> Option<(QuotaEntity, f64)> {
        let candidates = |name: &str| [Some(EntityName::Named(name.into())), Some(EntityName::Default), None];
        let client_ids = candidates(client_id);
        candidates(user).into_iter().find_map(|user| {
            client_ids.iter().find_map(|client_id| {
                let entity = QuotaEntity { user: user.clone(), client_id: client_id.clone() };
                self.get(&entity, kind).map(|value| (entity, value))
            })
        })
    }

    pub fn apply(&mut self, change: &QuotaChange) {
        let entities = Arc::make_mut(&mut self.0);
        let values = entities.entry(change.entity.clone()).or_default();
        for (&kind, value) in &change.values {
            match value {
                Some(value) => values.insert(kind, *value),
                None => values.remove(&kind),
            };
        }
        if values.is_empty() {
            entities.remove(&change.entity);
        }
    }
}

/// The quotas are stored as a list, because a key in JSON must be text.
impl Serialize for ClientQuotas {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}

impl<'de> Deserialize<'de> for ClientQuotas {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Vec::<(QuotaEntity, QuotaValues)>::deserialize(deserializer)
            .map(|all| Self(Arc::new(all.into_iter().collect())))
    }
}

/// Shown as "user alice with each client id".
impl fmt::Display for QuotaEntity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = self.parts().map(|(entity_type, name)| {
            let entity_type = entity_type.replace('-', " ");
            name.as_str().map_or_else(|| format!("each {entity_type}"), |name| format!("{entity_type} {}", Text(name)))
        });
        f.write_str(&parts.collect::<Vec<_>>().join(" with "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotas_apply_in_kafkas_order_of_precedence_for_each_kind_apart() {
        let [alice, app, any] = [Some("alice"), Some("app"), None].map(|name| Some(EntityName::from(name)));
        let order = [
            (&alice, &app),
            (&alice, &any),
            (&alice, &None),
            (&any, &app),
            (&any, &any),
            (&any, &None),
            (&None, &app),
            (&None, &any),
        ];
        let order = order.map(|(user, client_id)| QuotaEntity { user: user.clone(), client_id: client_id.clone() });
        let change =
            |entity: &QuotaEntity, kind, value| QuotaChange { entity: entity.clone(), values: [(kind, value)].into() };
        let mut quotas = ClientQuotas::default();
        order.iter().for_each(|entity| quotas.apply(&change(entity, QuotaKind::ProducerByteRate, Some(1.0))));
        quotas.apply(&change(&order[7], QuotaKind::ConsumerByteRate, Some(2.0)));
        assert_eq!(serde_json::from_value::<ClientQuotas>(serde_json::json!(quotas)).unwrap(), quotas);
        for entity in &order {
            assert_eq!(quotas.resolve(QuotaKind::ProducerByteRate, "alice", "app"), Some((entity.clone(), 1.0)));
            assert_eq!(quotas.resolve(QuotaKind::ConsumerByteRate, "alice", "app"), Some((order[7].clone(), 2.0)));
            quotas.apply(&change(entity, QuotaKind::ProducerByteRate, None));
        }
        assert_eq!((quotas.resolve(QuotaKind::ProducerByteRate, "alice", "app"), quotas.len()), (None, 1));
    }
}
