//! One row of the settings table, and how it checks a value.

use std::borrow::Cow;

use super::{ConfigMap, SettingError, keys};

/// One setting. The default of a topic setting is a node setting, and the two share a row.
#[derive(Debug)]
pub struct Setting {
    /// The node setting's name, or the topic setting's name if the scope is [`Scope::Topic`].
    pub name: &'static str,
    /// The topic setting's name, if a topic can override it.
    pub topic_name: Option<&'static str>,
    /// The group setting's name, if a consumer group can override it.
    pub group_name: Option<&'static str>,
    pub scope: Scope,
    pub kind: Kind,
    pub default: Option<&'static str>,
    pub description: &'static str,
    /// The settings that are used when this one is not set, in order of precedence. Each has the factor that converts
    /// its unit.
    pub synonyms: &'static [(&'static str, i64)],
    /// Whether one listener can have a value of its own, after `listener.name.NAME.`.
    pub for_listener: bool,
    pub(super) for_controller: bool,
    /// Whether one broker cannot be given a dynamic value of its own.
    pub(super) is_cluster_only: bool,
}

/// Where a setting can be given, apart from on a topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Only in a node's configuration.
    Node,
    /// In a node's configuration, or as a dynamic value for the cluster or for one broker.
    Cluster,
    /// Only on a topic.
    Topic,
}

/// A setting's type and the values that it allows. Both ends of a range are allowed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Boolean,
    /// A feature that Highwater lacks, and what to do instead.
    Off(&'static str),
    Short(i16, i16),
    Int(i32, i32),
    Long(i64, i64),
    Double(f64, f64),
    Text,
    /// Text that is never shown.
    Secret,
    Choice(&'static [&'static str]),
    List,
    Choices(&'static [&'static str]),
    /// A list of `partition:broker`, or `*`.
    Replicas,
}

impl Setting {
    /// Returns the node setting of this name.
    pub fn of_node(name: &str) -> Result<&'static Self, SettingError> {
        find(name, "node", |row| (row.scope != Scope::Topic).then_some(row.name))
    }

    /// Returns the topic setting of this name.
    pub fn of_topic(name: &str) -> Result<&'static Self, SettingError> {
        find(name, "topic", |row| row.topic_name)
    }

    /// Returns the group setting of this name.
    pub fn of_group(name: &str) -> Result<&'static Self, SettingError> {
        find(name, "group", |row| row.group_name)
    }

    /// Returns false for a setting that is only accepted for compatibility.
    pub fn has_effect(&self) -> bool {
        !self.description.starts_with("No effect:")
    }

    /// Validates `value`, and returns its normalized form. An error refers to the setting as `name`.
    pub fn normalize(&self, name: &'static str, value: &str) -> Result<String, SettingError> {
        self.kind.normalize(value.trim()).ok_or_else(|| SettingError::Invalid {
            name,
            value: shorten(value),
            allowed: self.kind.allowed(),
        })
    }

    /// Returns the value that `given` has for this setting, under its name or a synonym.
    pub(super) fn given_in<'a>(&self, given: &'a ConfigMap) -> Option<Cow<'a, str>> {
        if let Some(value) = given.get(self.name) {
            return Some(value.into());
        }
        self.synonyms.iter().find_map(|&(name, factor)| {
            let value = given.get(name)?;
            Some(match value.parse::<i64>() {
                Ok(..0) if factor != 1 => "-1".into(),
                Ok(number) if factor != 1 => number.saturating_mul(factor).to_string().into(),
                _ => value.into(),
            })
        })
    }

    pub(super) const fn new(name: &'static str, kind: Kind, default: &'static str, description: &'static str) -> Self {
        let default = if default.is_empty() { None } else { Some(default) };
        Self {
            name,
            topic_name: None,
            group_name: None,
            scope: Scope::Node,
            kind,
            default,
            description,
            synonyms: &[],
            for_listener: false,
            for_controller: false,
            is_cluster_only: false,
        }
    }

    /// Makes this setting the default of the topic setting `name`.
    pub(super) const fn topic(self, name: &'static str) -> Self {
        Self { topic_name: Some(name), ..self.cluster() }
    }

    pub(super) const fn topic_only(self) -> Self {
        Self { topic_name: Some(self.name), scope: Scope::Topic, ..self }
    }

    pub(super) const fn cluster(self) -> Self {
        Self { scope: Scope::Cluster, ..self }
    }

    /// Refuses a dynamic value for one broker. This is for the settings that the controller acts on, and for those on
    /// which a promise about acknowledged records rests.
    pub(super) const fn cluster_only(self) -> Self {
        Self { is_cluster_only: true, ..self.cluster() }
    }

    /// Makes this setting the default of the group setting `name`.
    pub(super) const fn group(self, name: &'static str) -> Self {
        Self { group_name: Some(name), ..self }
    }

    pub(super) const fn or(self, synonyms: &'static [(&'static str, i64)]) -> Self {
        Self { synonyms, ..self }
    }

    pub(super) const fn listener(self) -> Self {
        Self { for_listener: true, ..self }
    }

    pub(super) const fn controller(self) -> Self {
        Self { for_controller: true, ..self }
    }
}

impl Kind {
    /// Returns the allowed values in words, to follow "use".
    pub fn allowed(self) -> String {
        let whole = |least: i64, most: i64, limit: i64| match (least, most) {
            (i64::MIN, _) => "a whole number".to_owned(),
            _ if most == limit => format!("a whole number from {least}"),
            _ => format!("a whole number from {least} to {most}"),
        };
        match self {
            Self::Boolean => "true or false".to_owned(),
            Self::Off(advice) => format!("false: {advice}"),
            Self::Short(least, most) => whole(least.into(), most.into(), i64::MAX),
            Self::Int(least, most) => whole(least.into(), most.into(), i64::MAX),
            Self::Long(least, most) => whole(least, most, i64::MAX),
            Self::Double(least, f64::MAX) => format!("a number from {least}"),
            Self::Double(least, most) => format!("a number from {least} to {most}"),
            Self::Text | Self::Secret => "text".to_owned(),
            Self::Choice(choices) => format!("one of {}", choices.join(", ")),
            Self::List => "a list with commas".to_owned(),
            Self::Replicas => "PARTITION:BROKER pairs with commas, or * for all".to_owned(),
            Self::Choices(choices) => format!("any of {}, with commas", choices.join(", ")),
        }
    }

    /// Returns the type's code in a DescribeConfigs response.
    pub fn code(self) -> i8 {
        match self {
            Self::Boolean | Self::Off(_) => 1,
            Self::Text | Self::Choice(_) => 2,
            Self::Int(..) => 3,
            Self::Short(..) => 4,
            Self::Long(..) => 5,
            Self::Double(..) => 6,
            Self::List | Self::Choices(_) | Self::Replicas => 7,
            Self::Secret => 9,
        }
    }

    fn normalize(self, value: &str) -> Option<String> {
        let whole = |least: i64, most: i64| {
            value.parse::<i64>().ok().filter(|number| (least..=most).contains(number)).map(|number| number.to_string())
        };
        let choose = |choices: &[&'static str], value: &str| {
            choices.iter().copied().find(|choice| choice.eq_ignore_ascii_case(value))
        };
        match self {
            Self::Boolean => choose(&["true", "false"], value).map(str::to_owned),
            Self::Off(_) => choose(&["false"], value).map(str::to_owned),
            Self::Short(least, most) => whole(least.into(), most.into()),
            Self::Int(least, most) => whole(least.into(), most.into()),
            Self::Long(least, most) => whole(least, most),
            Self::Double(least, most) => {
                value.parse::<f64>().ok().filter(|number| (least..=most).contains(number)).map(|_| value.to_owned())
            }
            Self::Text | Self::Secret => Some(value.to_owned()),
            Self::Choice(choices) => choose(choices, value).map(str::to_owned),
            Self::List => Some(items(value).collect::<Vec<_>>().join(",")),
            Self::Replicas => Self::List.normalize(value).filter(|list| super::ThrottledReplicas::is_valid(list)),
            Self::Choices(choices) => {
                let mut chosen = Vec::new();
                for item in items(value) {
                    let choice = choose(choices, item)?;
                    if !chosen.contains(&choice) {
                        chosen.push(choice);
                    }
                }
                Some(chosen.join(","))
            }
        }
    }
}

/// Returns the items of a list, without the spaces around them.
pub(super) fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}

fn find(
    name: &str,
    scope: &'static str,
    name_of: fn(&Setting) -> Option<&'static str>,
) -> Result<&'static Setting, SettingError> {
    keys::ALL.iter().copied().find(|row| name_of(row) == Some(name)).ok_or_else(|| {
        let name = shorten(name);
        let lower = name.to_lowercase();
        // Using a topic's name for a node setting, or the reverse, is as likely as a typo.
        let near = |row: &Setting| {
            let known = name_of(row)?;
            let topic_name = row.topic_name.filter(|other| *other != row.name);
            let spellings = [Some(row.name), topic_name, row.group_name].into_iter().flatten();
            Some((spellings.filter_map(|spelling| distance(&lower, spelling, name.len() / 3)).min()?, known))
        };
        let nearest = keys::ALL.iter().filter_map(|row| near(row)).min().map(|(_, known)| known);
        SettingError::Unknown { name, scope, nearest }
    })
}

/// Returns the edit distance between a text and a setting's name, unless it is above `most`.
fn distance(text: &str, known: &str, most: usize) -> Option<usize> {
    // A request may bring thousands of unknown names, and counting letters rules out most settings far more cheaply.
    let mut letters = [0_u8; 128];
    known.bytes().for_each(|letter| letters[usize::from(letter & 127)] += 1);
    let mut take = |letter| letters.get_mut(letter as usize).filter(|left| **left > 0).map(|left| *left -= 1).is_some();
    let shared = text.chars().filter(|&letter| take(letter)).count();
    let may_be_near = text.chars().count().max(known.len()) - shared <= most;
    may_be_near.then(|| strsim::damerau_levenshtein(text, known)).filter(|distance| *distance <= most)
}

/// Truncates a client's text, to keep messages short and the search for the nearest name fast.
fn shorten(text: &str) -> String {
    const LONGEST: usize = 100;
    match text.char_indices().nth(LONGEST) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}
