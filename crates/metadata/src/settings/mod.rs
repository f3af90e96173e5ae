//! Settings: the one table of them, and the validation, typed reads and descriptions that come from it.
//!
//! A value is taken from the first of these that has one: the topic or the group, what was set at run time for the
//! broker, what was set at run time for the cluster, the node's configuration, the table.

mod describe;
mod group;
pub mod keys;
#[cfg(test)]
mod manual;
mod overrides;
mod row;
#[cfg(test)]
mod tests;
mod throttled_replicas;
mod topic;
mod value;

use std::collections::BTreeMap;

pub use describe::*;
pub use group::*;
pub use overrides::*;
pub use row::*;
pub use throttled_replicas::*;
pub use topic::*;
pub use value::*;

/// Explicitly set configs, by name. They were validated when they were set.
pub type ConfigMap = BTreeMap<String, String>;

/// A node's validated configuration.
#[derive(Clone, Default, PartialEq)]
pub struct Settings {
    given: ConfigMap,
}

/// Why a setting was refused. The message names it, and says what is allowed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum SettingError {
    #[error("{name:?} is not a {scope} setting{}", nearest.map(|n| format!("; did you mean {n}?")).unwrap_or_default())]
    Unknown { name: String, scope: &'static str, nearest: Option<&'static str> },
    #[error("{name} cannot be {value:?}; use {allowed}")]
    Invalid { name: &'static str, value: String, allowed: String },
    #[error("{0} cannot change while the cluster runs; set it in each node's configuration and restart")]
    ReadOnly(&'static str),
    #[error("{name} cannot change while the cluster runs; set {instead} instead")]
    Synonym { name: &'static str, instead: &'static str },
    #[error(
        "{0} cannot be set for one broker, because all replicas must agree on it; set it for the cluster or a topic"
    )]
    ClusterOnly(&'static str),
    #[error("{0} is not a list, so nothing can be appended to it or subtracted from it; set it instead")]
    NotAList(&'static str),
    #[error("{lower} cannot be greater than {upper}")]
    Order { lower: &'static str, upper: &'static str },
}

impl Settings {
    /// Validates node settings. If a name repeats, its last value wins.
    pub fn new<N, V>(pairs: impl IntoIterator<Item = (N, V)>) -> Result<Self, SettingError>
    where
        N: AsRef<str>,
        V: AsRef<str>,
    {
        let mut given = ConfigMap::new();
        for (name, value) in pairs {
            let row = Setting::of_node(name.as_ref())?;
            given.insert(row.name.to_owned(), row.normalize(row.name, value.as_ref())?);
        }
        check_order(&given, |row| Some(row.name))?;
        Ok(Self { given })
    }

    /// Returns the setting's value, or else its default. This parses text, so a hot path should cache the result.
    pub fn get<T: Value>(&self, key: Key<T>) -> T {
        key.read(key.row.given_in(&self.given).as_deref())
    }

    /// Returns whether the configuration gives the setting a value, under its name or a synonym.
    pub fn is_set<T>(&self, key: Key<T>) -> bool {
        key.row.given_in(&self.given).is_some()
    }

    /// Returns the settings that the controller acts on and that this node sets, for its [`crate::BrokerInfo`].
    pub fn for_controller(&self) -> ConfigMap {
        let rows = keys::ALL.iter().filter(|row| row.for_controller);
        rows.filter_map(|row| Some((row.name.to_owned(), row.given_in(&self.given)?.into_owned()))).collect()
    }

    /// Returns these settings with overrides on top, such as the cluster-wide defaults or a broker's
    /// [`for_controller`](Self::for_controller). Overrides that this release does not understand are skipped.
    #[must_use]
    pub fn with(&self, overrides: &ConfigMap) -> Self {
        let understood = overrides.iter().filter_map(|(name, value)| {
            let row = keys::ALL.iter().find(|row| row.name == name)?;
            Some((name.clone(), row.normalize(row.name, value).ok()?))
        });
        Self { given: self.given.clone().into_iter().chain(understood).collect() }
    }
}

impl std::fmt::Debug for Settings {
    /// Prints only the names, because a value may be a secret.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_set().entries(self.given.keys()).finish()
    }
}

/// Checks the pairs of settings that bound each other. `name_of` returns the name that a row has in `given`.
fn check_order(given: &ConfigMap, name_of: fn(&Setting) -> Option<&'static str>) -> Result<(), SettingError> {
    let pairs = [
        (keys::LOG_CLEANER_MIN_COMPACTION_LAG_MS.row, keys::LOG_CLEANER_MAX_COMPACTION_LAG_MS.row),
        (keys::GROUP_MIN_SESSION_TIMEOUT_MS.row, keys::GROUP_MAX_SESSION_TIMEOUT_MS.row),
        (keys::GROUP_CONSUMER_MIN_SESSION_TIMEOUT_MS.row, keys::GROUP_CONSUMER_SESSION_TIMEOUT_MS.row),
        (keys::GROUP_CONSUMER_SESSION_TIMEOUT_MS.row, keys::GROUP_CONSUMER_MAX_SESSION_TIMEOUT_MS.row),
        (keys::GROUP_CONSUMER_MIN_HEARTBEAT_INTERVAL_MS.row, keys::GROUP_CONSUMER_HEARTBEAT_INTERVAL_MS.row),
        (keys::GROUP_CONSUMER_HEARTBEAT_INTERVAL_MS.row, keys::GROUP_CONSUMER_MAX_HEARTBEAT_INTERVAL_MS.row),
        (keys::GROUP_CONSUMER_HEARTBEAT_INTERVAL_MS.row, keys::GROUP_CONSUMER_SESSION_TIMEOUT_MS.row),
    ];
    let number = |row: &Setting| {
        let name = name_of(row)?;
        Some((name, given.get(name).map(String::as_str).or(row.default)?.parse::<i64>().ok()?))
    };
    for (lower, upper) in pairs {
        if let (Some((lower, least)), Some((upper, most))) = (number(lower), number(upper))
            && least > most
        {
            return Err(SettingError::Order { lower, upper });
        }
    }
    Ok(())
}
