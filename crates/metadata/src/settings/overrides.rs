//! Validates the dynamic configs that clients set on a topic or on the whole cluster.

use serde::{Deserialize, Serialize};

use super::row::items;
use super::{ConfigMap, Kind, Scope, Setting, SettingError, check_order};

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
            edited.insert(name.to_owned(), row.normalize(name, &value)?);
        }
        match self {
            Self::Topic => check_order(&edited, |row| row.topic_name)?,
            Self::Cluster => check_order(&edited, |row| Some(row.name))?,
        }
        Ok(edited)
    }

    fn find(self, name: &str) -> Result<(&'static Setting, &'static str), SettingError> {
        match self {
            Self::Topic => Setting::of_topic(name).map(|row| (row, row.topic_name.unwrap_or(row.name))),
            Self::Cluster => match Setting::of_node(name)? {
                row if row.scope == Scope::Cluster => Ok((row, row.name)),
                row => Err(SettingError::ReadOnly(row.name)),
            },
        }
    }
}
