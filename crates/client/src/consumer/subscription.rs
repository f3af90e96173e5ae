//! What a consumer is subscribed to.

use std::collections::BTreeSet;
use std::sync::Arc;

use regex_lite::Regex;

use super::error::ConsumeError;

/// Kafka's limit.
const MAX_TOPIC_NAME_LENGTH: usize = 249;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Subscribed {
    /// The names are in order, and there is at least one.
    Topics(Arc<[Arc<str>]>),
    Pattern(Arc<str>),
}

impl Subscribed {
    pub fn topics<T: AsRef<str>>(topics: impl IntoIterator<Item = T>) -> Result<Self, ConsumeError> {
        let topics: BTreeSet<Arc<str>> = topics.into_iter().map(|topic| topic.as_ref().into()).collect();
        if topics.is_empty() || topics.iter().any(|topic| !(1..=MAX_TOPIC_NAME_LENGTH).contains(&topic.len())) {
            return Err(ConsumeError::Misuse("a subscription needs topics, with names of 1 to 249 characters"));
        }
        Ok(Self::Topics(topics.into_iter().collect()))
    }

    pub fn pattern(pattern: &str) -> Result<Self, ConsumeError> {
        if !(1..=i16::MAX as usize).contains(&pattern.len()) {
            return Err(ConsumeError::Misuse("a pattern needs 1 to 32767 bytes"));
        }
        Ok(Self::Pattern(pattern.into()))
    }

    /// Returns the topics that it names. A pattern names none.
    pub fn names(&self) -> &[Arc<str>] {
        match self {
            Self::Topics(names) => names,
            Self::Pattern(_) => &[],
        }
    }

    /// Compiles a pattern so that it matches whole names. Only a classic member matches names itself.
    pub fn compile(&self) -> Result<Option<Regex>, ConsumeError> {
        let Self::Pattern(pattern) = self else { return Ok(None) };
        // The pattern must be valid by itself, or one such as `a)|(b` would get out of the anchors.
        let anchored = Regex::new(pattern).and_then(|_| Regex::new(&format!("^(?:{pattern})$")));
        anchored
            .map(Some)
            .map_err(|error| ConsumeError::InvalidPattern { pattern: pattern.to_string(), problem: error.to_string() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_whole_names() {
        let regex = Subscribed::pattern(r"shop\.[a-z]+|cards").unwrap().compile().unwrap().unwrap();
        assert!(["shop.orders", "cards"].iter().all(|name| regex.is_match(name)));
        assert!(!["shop.orders.old", "workshop.tools", "postcards"].iter().any(|name| regex.is_match(name)));
    }

    #[test]
    fn a_pattern_that_is_empty_or_unbalanced_is_refused() {
        assert!(Subscribed::pattern("").is_err());
        for bad in ["shop(", "a)|(b"] {
            assert!(matches!(Subscribed::pattern(bad).unwrap().compile(), Err(ConsumeError::InvalidPattern { .. })));
        }
    }
}
