//! Validates the dynamic configs that clients set on a topic, a group, a broker or the whole cluster.

use serde::{Deserialize, Serialize};

use super::row::items;
use super::{ConfigMap, Kind, Scope, Setting, SettingError, check_order, keys};

/// A dynamic value overrides the files, so a limit on connections that let no admin client in could never be undone.
const FEWEST_CONNECTIONS: usize = 4;

/// A change to one dynamic config.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Edit {
    Set(String),
    Delete,
    Append(String),
    Subtract(String),
}

/// The resource that a dynamic config applies to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Topic,
    /// The cluster-wide defaults, which go by their node names.
    Cluster,
    /// One broker. Its settings go by their node names too.
    Broker,
    /// A consumer group. Only [`GroupTimingLimits`](super::GroupTimingLimits) knows how its settings bound each other.
    Group,
}

impl Target {
    /// Validates `overrides`, and returns them in the normalized form in which they are stored.
    pub fn validate(self, overrides: &ConfigMap) -> Result<ConfigMap, SettingError> {
        let edits: Vec<_> = overrides.iter().map(|(name, value)| (name.clone(), Edit::Set(value.clone()))).collect();
        self.edit(&ConfigMap::new(), &edits)
    }

    /// Applies `edits` to `current`, and fails if any is invalid. As in Kafka, an unset list is edited from its
    /// default.
    pub fn edit(self, current: &ConfigMap, edits: &[(String, Edit)]) -> Result<ConfigMap, SettingError> {
        let mut edited = current.clone();
        for (name, edit) in edits {
            let (row, name) = self.find(name)?;
            let list = || match row.kind {
                Kind::List | Kind::Choices(_) | Kind::Replicas => {
                    Ok(items(edited.get(name).map(String::as_str).or(row.default).unwrap_or_default()))
                }
                _ => Err(SettingError::NotAList(name)),
            };
            let value = match edit {
                Edit::Delete => {
                    edited.remove(name);
                    continue;
                }
                Edit::Set(value) => value.clone(),
                Edit::Append(more) => {
                    let mut seen = std::collections::BTreeSet::new();
                    list()?.chain(items(more)).filter(|item| seen.insert(*item)).collect::<Vec<_>>().join(",")
                }
                Edit::Subtract(less) => {
                    let less: std::collections::BTreeSet<_> = items(less).collect();
                    list()?.filter(|item| !less.contains(item)).collect::<Vec<_>>().join(",")
                }
            };
            let value = row.normalize(name, &value)?;
            self.check_dynamic(row, &value)?;
            edited.insert(name.to_owned(), value);
        }
        match self {
            Self::Topic => check_order(&edited, |row| row.topic_name)?,
            Self::Cluster | Self::Broker => check_order(&edited, |row| Some(row.name))?,
            Self::Group => {}
        }
        Ok(edited)
    }

    fn find(self, name: &str) -> Result<(&'static Setting, &'static str), SettingError> {
        match self {
            Self::Topic => Setting::of_topic(name).map(|row| (row, row.topic_name.unwrap_or(row.name))),
            Self::Group => Setting::of_group(name).map(|row| (row, row.group_name.unwrap_or(row.name))),
            Self::Cluster | Self::Broker => match Setting::of_node(name)? {
                row if row.scope == Scope::Cluster => Ok((row, row.name)),
                row => Err(read_only(row.name)),
            },
        }
    }

    /// Refuses what a node's configuration may say, and a dynamic value may not.
    fn check_dynamic(self, row: &Setting, value: &str) -> Result<(), SettingError> {
        if self == Self::Broker && row.is_cluster_only {
            return Err(SettingError::ClusterOnly(row.name));
        }
        let limits_connections =
            [keys::MAX_CONNECTIONS.name(), keys::MAX_CONNECTIONS_PER_IP.name()].contains(&row.name);
        if limits_connections && value.parse().is_ok_and(|limit: usize| limit < FEWEST_CONNECTIONS) {
            let allowed = format!("{FEWEST_CONNECTIONS} or more, so that a client can still connect to undo it");
            return Err(SettingError::Invalid { name: row.name, value: value.to_owned(), allowed });
        }
        Ok(())
    }
}

fn read_only(name: &'static str) -> SettingError {
    let stands_in = |row: &Setting| row.scope == Scope::Cluster && row.synonyms.iter().any(|&(other, _)| other == name);
    match keys::ALL.iter().find(|row| stands_in(row)) {
        Some(row) => SettingError::Synonym { name, instead: row.name },
        None => SettingError::ReadOnly(name),
    }
}
