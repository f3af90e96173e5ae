//! The parsing of Kafka's properties, and the error for a setting that is refused.

use std::time::Duration;

/// Why a client could not be built.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// This kind of client has no such property.
    #[error("unknown property {name:?}")]
    #[non_exhaustive]
    Unknown {
        /// The name that was given.
        name: String,
    },
    /// A value is malformed, out of range, or at odds with another.
    #[error("{name} {problem}")]
    #[non_exhaustive]
    Invalid {
        /// Kafka's name for the property.
        name: String,
        /// What is wrong with the value.
        problem: String,
    },
    /// A key or a certificate cannot be read or used.
    #[error("cannot set up TLS: {problem}")]
    #[non_exhaustive]
    Tls {
        /// What is wrong, and with which file.
        problem: String,
    },
    /// A producer or consumer runs background tasks, so it must be built inside a Tokio runtime.
    #[error("the client must be built inside a Tokio runtime")]
    NoRuntime,
}

impl ConfigError {
    pub(crate) fn invalid(name: &str, problem: impl Into<String>) -> Self {
        Self::Invalid { name: name.to_owned(), problem: problem.into() }
    }
}

/// One of Kafka's properties, as text.
#[derive(Clone, Copy)]
pub(crate) struct Property<'a> {
    pub name: &'a str,
    pub value: &'a str,
}

impl Property<'_> {
    pub fn number(self) -> Result<usize, ConfigError> {
        self.value.trim().parse().map_err(|_| self.must_be("a whole number that is not negative"))
    }

    pub fn milliseconds(self) -> Result<Duration, ConfigError> {
        Ok(Duration::from_millis(self.number()? as u64))
    }

    pub fn boolean(self) -> Result<bool, ConfigError> {
        self.choice(&[("true", true), ("false", false)])
    }

    /// Chooses by a short name, or by the name of one of Kafka's Java classes, with or without its package.
    pub fn class<T: Copy>(self, choices: &[(&str, &str, T)]) -> Result<T, ConfigError> {
        let class = self.value.trim().rsplit('.').next();
        match choices.iter().find(|(_, name, _)| Some(*name) == class) {
            Some((.., choice)) => Ok(*choice),
            None => self.choice(&choices.iter().map(|(name, _, choice)| (*name, *choice)).collect::<Vec<_>>()),
        }
    }

    pub fn choice<T: Copy>(self, choices: &[(&str, T)]) -> Result<T, ConfigError> {
        let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(self.value.trim()));
        let names = || choices.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(" or ");
        found.map(|(_, choice)| *choice).ok_or_else(|| self.must_be(&names()))
    }

    pub fn unknown(self) -> ConfigError {
        ConfigError::Unknown { name: self.name.to_owned() }
    }

    fn must_be(self, expected: &str) -> ConfigError {
        ConfigError::invalid(self.name, format!("must be {expected}, not {:?}", self.value))
    }
}
