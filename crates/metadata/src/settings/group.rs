//! The settings of one consumer group.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::{ConfigMap, Key, SettingError, Settings, Value, keys};

/// The effective timing of a group of the consumer protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupTiming {
    pub session_timeout: Duration,
    pub heartbeat_interval: Duration,
}

/// The timing that a broker gives its groups, and how far a group's own settings may depart from it.
#[derive(Clone, Debug)]
pub struct GroupTimingLimits {
    default: GroupTiming,
    session_timeouts: RangeInclusive<Duration>,
    heartbeat_intervals: RangeInclusive<Duration>,
}

impl GroupTimingLimits {
    pub fn new(node: &Settings) -> Self {
        Self {
            default: GroupTiming {
                session_timeout: node.get(keys::GROUP_CONSUMER_SESSION_TIMEOUT_MS),
                heartbeat_interval: node.get(keys::GROUP_CONSUMER_HEARTBEAT_INTERVAL_MS),
            },
            session_timeouts: node.get(keys::GROUP_CONSUMER_MIN_SESSION_TIMEOUT_MS)
                ..=node.get(keys::GROUP_CONSUMER_MAX_SESSION_TIMEOUT_MS),
            heartbeat_intervals: node.get(keys::GROUP_CONSUMER_MIN_HEARTBEAT_INTERVAL_MS)
                ..=node.get(keys::GROUP_CONSUMER_MAX_HEARTBEAT_INTERVAL_MS),
        }
    }

    /// Checks a group's settings against the limits.
    pub fn check(&self, group: &ConfigMap) -> Result<(), SettingError> {
        let within = |key: Key<Duration>, range: &RangeInclusive<Duration>| match own_value(group, key) {
            Some(value) if !range.contains(&value) => Err(SettingError::Invalid {
                name: group_name(key),
                value: value.as_millis().to_string(),
                allowed: format!(
                    "a whole number from {} to {}, which are the broker's limits for {}",
                    range.start().as_millis(),
                    range.end().as_millis(),
                    key.name()
                ),
            }),
            _ => Ok(()),
        };
        within(keys::GROUP_CONSUMER_SESSION_TIMEOUT_MS, &self.session_timeouts)?;
        within(keys::GROUP_CONSUMER_HEARTBEAT_INTERVAL_MS, &self.heartbeat_intervals)?;
        let timing = self.within_limits(group);
        if group.is_empty() || timing.heartbeat_interval < timing.session_timeout {
            return Ok(());
        }
        Err(SettingError::Invalid {
            name: group_name(keys::GROUP_CONSUMER_SESSION_TIMEOUT_MS),
            value: timing.session_timeout.as_millis().to_string(),
            allowed: format!("more than the heartbeat interval, which is {}", timing.heartbeat_interval.as_millis()),
        })
    }

    /// Returns the timing of a group. Its settings may have been checked by a broker with other limits, so they are
    /// brought within these. If members would then time out between two heartbeats, the broker's timing applies.
    pub fn resolve(&self, group: Option<&ConfigMap>) -> GroupTiming {
        let timing = group.map(|group| self.within_limits(group));
        timing.filter(|timing| timing.heartbeat_interval < timing.session_timeout).unwrap_or(self.default)
    }

    fn within_limits(&self, group: &ConfigMap) -> GroupTiming {
        let read = |key, range: &RangeInclusive<Duration>| {
            own_value(group, key).map(|value| value.max(*range.start()).min(*range.end()))
        };
        GroupTiming {
            session_timeout: read(keys::GROUP_CONSUMER_SESSION_TIMEOUT_MS, &self.session_timeouts)
                .unwrap_or(self.default.session_timeout),
            heartbeat_interval: read(keys::GROUP_CONSUMER_HEARTBEAT_INTERVAL_MS, &self.heartbeat_intervals)
                .unwrap_or(self.default.heartbeat_interval),
        }
    }
}

fn group_name(key: Key<Duration>) -> &'static str {
    key.row.group_name.expect("a group can override this setting")
}

fn own_value(group: &ConfigMap, key: Key<Duration>) -> Option<Duration> {
    Duration::read(key.row, group.get(group_name(key))?)
}
