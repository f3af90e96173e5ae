//! Feature levels, which let a cluster run nodes of different releases.
//!
//! A node stops on a record, reason or message that it does not know. So each new one belongs to a new level, and is
//! written only once the image has reached that level. The controller raises the level when every node supports it.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A feature level. The default applies to a node or an image that does not state one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct FeatureLevel(pub i16);

impl FeatureLevel {
    /// The name under which ApiVersions reports it.
    pub const NAME: &str = "highwater.feature.level";

    /// The records and messages of the first release.
    pub const INITIAL: Self = Self(1);
    /// Adds the record that raises the level, and its event.
    pub const FEATURE_LEVELS: Self = Self(2);
    /// Adds transactions: markers in the logs, the calls between brokers, and the report of an abort.
    pub const TRANSACTIONS: Self = Self(3);
    /// Adds the reasons for moving away from a broker or a controller that is alive but cannot serve.
    pub const GREY_FAILURES: Self = Self(4);
    /// Adds groups of the consumer protocol: their records in the offsets topic, and more reasons for a rebalance.
    pub const CONSUMER_GROUPS: Self = Self(5);
    /// Adds what changes a running cluster: drains and rebalances, changes of voters, settings for one broker, quotas.
    pub const OPERATIONS: Self = Self(6);
    /// Adds the short forms of records and images, which give a state once for all the partitions that have it.
    pub const SHARED_STATES: Self = Self(7);

    /// The highest level that this build supports. It supports every lower level too.
    pub const LATEST: Self = Self::SHARED_STATES;
}

impl Default for FeatureLevel {
    fn default() -> Self {
        Self::INITIAL
    }
}

impl fmt::Display for FeatureLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
