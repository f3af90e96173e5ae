//! The consumer's settings and its builder.

use std::time::Duration;

use super::Consumer;
use super::assignor::Assignor;
use crate::Raw;
use crate::cluster::Cluster;
use crate::config::{CommonConfig, WIRE_MAX, check_duration, check_range, common_builder_methods};
use crate::offsets::{IsolationLevel, OffsetSpec};
use crate::property::{ConfigError, Property};

/// Where to read when there is no committed offset, or when the offset is no longer in the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OffsetReset {
    /// From the first record that is still kept.
    Earliest,
    /// From the next record to be written.
    Latest,
    /// Nowhere: report it, and wait for a seek.
    None,
}

/// How a consumer and its group agree on who reads what. A group may have members of both kinds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum GroupProtocol {
    /// Every member joins each rebalance, and one of them assigns the partitions.
    #[default]
    Classic,
    /// The coordinator assigns the partitions, and only the members whose partitions move take part (KIP-848).
    Consumer,
}

/// The settings of a [`Consumer`]. The defaults are those of Kafka's Java client.
#[derive(Clone, Debug)]
#[must_use]
pub struct ConsumerBuilder<KD = Raw, VD = Raw> {
    common: CommonConfig,
    config: ConsumerConfig,
    auto_commit: Option<bool>,
    /// A property that was set, and that only the classic protocol has.
    classic_property: Option<&'static str>,
    deserializers: (KD, VD),
}

#[derive(Clone, Debug)]
pub(super) struct ConsumerConfig {
    pub group: Option<String>,
    pub protocol: GroupProtocol,
    pub instance_id: Option<String>,
    pub rack: Option<String>,
    pub remote_assignor: Option<String>,
    pub assignors: Vec<Assignor>,
    pub reset: OffsetReset,
    pub isolation: IsolationLevel,
    pub auto_commit: bool,
    pub create_topics: bool,
    pub check_crcs: bool,
    pub auto_commit_interval: Duration,
    pub session_timeout: Duration,
    pub heartbeat_interval: Duration,
    pub max_poll_interval: Duration,
    pub fetch_max_wait: Duration,
    pub max_poll_records: usize,
    pub fetch_min_bytes: usize,
    pub fetch_max_bytes: usize,
    pub partition_fetch_bytes: usize,
}

impl OffsetReset {
    pub(super) fn spec(self) -> Option<OffsetSpec> {
        match self {
            Self::Earliest => Some(OffsetSpec::Earliest),
            Self::Latest => Some(OffsetSpec::Latest),
            Self::None => None,
        }
    }
}

impl ConsumerBuilder {
    pub(super) fn new(bootstrap: String) -> Self {
        let config = ConsumerConfig {
            group: None,
            protocol: GroupProtocol::Classic,
            instance_id: None,
            rack: None,
            remote_assignor: None,
            assignors: vec![Assignor::Range, Assignor::CooperativeSticky],
            reset: OffsetReset::Latest,
            isolation: IsolationLevel::ReadUncommitted,
            auto_commit: false,
            create_topics: true,
            check_crcs: true,
            auto_commit_interval: Duration::from_secs(5),
            session_timeout: Duration::from_secs(45),
            heartbeat_interval: Duration::from_secs(3),
            max_poll_interval: Duration::from_secs(300),
            fetch_max_wait: Duration::from_millis(500),
            max_poll_records: 500,
            fetch_min_bytes: 1,
            fetch_max_bytes: 50 << 20,
            partition_fetch_bytes: 1 << 20,
        };
        Self {
            common: CommonConfig::new(bootstrap),
            config,
            auto_commit: None,
            classic_property: None,
            deserializers: (Raw, Raw),
        }
    }
}

impl<KD, VD> ConsumerBuilder<KD, VD> {
    common_builder_methods!();

    /// `group.id`, which subscribing and committing need.
    pub fn group(mut self, id: impl Into<String>) -> Self {
        self.config.group = Some(id.into());
        self
    }

    /// `group.protocol`. The default is [`GroupProtocol::Classic`].
    ///
    /// Under [`GroupProtocol::Consumer`] the cluster decides the session timeout and the heartbeat interval. Setting
    /// those, or the [`assignors`](Self::assignors), is then an error.
    pub fn group_protocol(mut self, protocol: GroupProtocol) -> Self {
        self.config.protocol = protocol;
        self
    }

    /// `group.remote.assignor`, under [`GroupProtocol::Consumer`]: `uniform` or `range`. By default the coordinator chooses.
    pub fn remote_assignor(mut self, name: impl Into<String>) -> Self {
        self.config.remote_assignor = Some(name.into());
        self
    }

    /// `group.instance.id`, which makes this a static member. When it closes, its partitions wait for a session timeout
    /// for the next consumer with this id, and the other members are not disturbed.
    pub fn group_instance_id(mut self, id: impl Into<String>) -> Self {
        self.config.instance_id = Some(id.into());
        self
    }

    /// `client.rack`. If the brokers have a `replica.selector.class`, records then come from a replica in this rack.
    pub fn rack(mut self, rack: impl Into<String>) -> Self {
        self.config.rack = Some(rack.into()).filter(|rack| !rack.is_empty());
        self
    }

    /// `partition.assignment.strategy`, most preferred first. The default is range, then cooperative-sticky.
    pub fn assignors(mut self, assignors: impl IntoIterator<Item = Assignor>) -> Self {
        self.config.assignors = assignors.into_iter().collect();
        self.classic_property = Some("partition.assignment.strategy");
        self
    }

    /// `auto.offset.reset`. The default is [`OffsetReset::Latest`].
    pub fn offset_reset(mut self, reset: OffsetReset) -> Self {
        self.config.reset = reset;
        self
    }

    /// `isolation.level`. The default is [`IsolationLevel::ReadUncommitted`].
    pub fn isolation_level(mut self, level: IsolationLevel) -> Self {
        self.config.isolation = level;
        self
    }

    /// `enable.auto.commit`, which is on if there is a group.
    ///
    /// Polling again counts the records of earlier polls as handled. They are committed at intervals, before a
    /// revocation, and by [`Consumer::close`].
    pub fn auto_commit(mut self, enabled: bool) -> Self {
        self.auto_commit = Some(enabled);
        self
    }

    /// `auto.commit.interval.ms`. The default is 5 s.
    pub fn auto_commit_interval(mut self, interval: Duration) -> Self {
        self.config.auto_commit_interval = interval;
        self
    }

    /// `session.timeout.ms`: the silence after which the group gives this member up. The default is 45 s.
    pub fn session_timeout(mut self, timeout: Duration) -> Self {
        self.config.session_timeout = timeout;
        self.classic_property = Some("session.timeout.ms");
        self
    }

    /// `heartbeat.interval.ms`, which is also how soon a rebalance is noticed. The default is 3 s.
    pub fn heartbeat_interval(mut self, interval: Duration) -> Self {
        self.config.heartbeat_interval = interval;
        self.classic_property = Some("heartbeat.interval.ms");
        self
    }

    /// `max.poll.interval.ms`: the time between polls after which the consumer leaves its group. The default is 5 min.
    pub fn max_poll_interval(mut self, interval: Duration) -> Self {
        self.config.max_poll_interval = interval;
        self
    }

    /// `max.poll.records`: the most that one poll returns. The default is 500.
    pub fn max_poll_records(mut self, records: usize) -> Self {
        self.config.max_poll_records = records;
        self
    }

    /// `fetch.min.bytes`: how much a broker collects before it answers. The default is 1.
    pub fn fetch_min_bytes(mut self, bytes: usize) -> Self {
        self.config.fetch_min_bytes = bytes;
        self
    }

    /// `fetch.max.wait.ms`: how long a broker waits for that much. The default is 500 ms.
    pub fn fetch_max_wait(mut self, wait: Duration) -> Self {
        self.config.fetch_max_wait = wait;
        self
    }

    /// `fetch.max.bytes`: the size of one response, and the prefetched total at which fetching stops. The default is
    /// 50 MiB.
    pub fn fetch_max_bytes(mut self, bytes: usize) -> Self {
        self.config.fetch_max_bytes = bytes;
        self
    }

    /// `max.partition.fetch.bytes`: the same two limits for one partition. The default is 1 MiB.
    pub fn max_partition_fetch_bytes(mut self, bytes: usize) -> Self {
        self.config.partition_fetch_bytes = bytes;
        self
    }

    /// `default.api.timeout.ms`: the time allowed for a commit or a look-up, retries included. The default is 60 s.
    pub fn api_timeout(mut self, timeout: Duration) -> Self {
        self.common.api_timeout = timeout;
        self
    }

    /// Sets the [`Deserializer`](super::Deserializer)s of keys and of values. The default for both is [`Raw`].
    pub fn deserializers<K, V>(self, key: K, value: V) -> ConsumerBuilder<K, V> {
        let Self { common, config, auto_commit, classic_property, deserializers: _ } = self;
        ConsumerBuilder { common, config, auto_commit, classic_property, deserializers: (key, value) }
    }

    /// Sets a property by Kafka's name for it. `partition.assignment.strategy` lists `range`, `roundrobin` and
    /// `cooperative-sticky`, or the names of the Java classes.
    pub fn set(mut self, name: &str, value: &str) -> Result<Self, ConfigError> {
        let property = Property { name, value };
        let config = &mut self.config;
        match name {
            "group.id" => config.group = Some(value.to_owned()),
            "group.protocol" => {
                config.protocol =
                    property.choice(&[("classic", GroupProtocol::Classic), ("consumer", GroupProtocol::Consumer)])?;
            }
            "group.remote.assignor" => return Ok(self.remote_assignor(value.trim())),
            "group.instance.id" => return Ok(self.group_instance_id(value.trim())),
            "client.rack" => return Ok(self.rack(value.trim())),
            "partition.assignment.strategy" => {
                let choices = [
                    (Assignor::Range.name(), "RangeAssignor", Assignor::Range),
                    (Assignor::RoundRobin.name(), "RoundRobinAssignor", Assignor::RoundRobin),
                    (Assignor::CooperativeSticky.name(), "CooperativeStickyAssignor", Assignor::CooperativeSticky),
                ];
                let assignors = value.split(',').map(|value| Property { name, value }.class(&choices));
                return Ok(self.assignors(assignors.collect::<Result<Vec<_>, _>>()?));
            }
            "auto.offset.reset" => {
                config.reset = property.choice(&[
                    ("earliest", OffsetReset::Earliest),
                    ("latest", OffsetReset::Latest),
                    ("none", OffsetReset::None),
                ])?;
            }
            "enable.auto.commit" => self.auto_commit = Some(property.boolean()?),
            "allow.auto.create.topics" => config.create_topics = property.boolean()?,
            "check.crcs" => config.check_crcs = property.boolean()?,
            "auto.commit.interval.ms" => config.auto_commit_interval = property.milliseconds()?,
            "session.timeout.ms" => return Ok(self.session_timeout(property.milliseconds()?)),
            "heartbeat.interval.ms" => return Ok(self.heartbeat_interval(property.milliseconds()?)),
            "max.poll.interval.ms" => config.max_poll_interval = property.milliseconds()?,
            "fetch.max.wait.ms" => config.fetch_max_wait = property.milliseconds()?,
            "max.poll.records" => config.max_poll_records = property.number()?,
            "fetch.min.bytes" => config.fetch_min_bytes = property.number()?,
            "fetch.max.bytes" => config.fetch_max_bytes = property.number()?,
            "max.partition.fetch.bytes" => config.partition_fetch_bytes = property.number()?,
            "isolation.level" => {
                config.isolation = property.choice(&[
                    ("read_uncommitted", IsolationLevel::ReadUncommitted),
                    ("read_committed", IsolationLevel::ReadCommitted),
                ])?;
            }
            _ => self.common.set(property)?,
        }
        Ok(self)
    }

    /// Checks the settings and starts the consumer. It connects once it has something to read.
    pub fn build(self) -> Result<Consumer<KD, VD>, ConfigError> {
        let mut config = self.config;
        config.auto_commit = self.auto_commit.unwrap_or(config.group.is_some());
        if let (GroupProtocol::Consumer, Some(name)) = (config.protocol, self.classic_property) {
            return Err(ConfigError::invalid(name, "cannot be set with group.protocol=consumer: the cluster decides"));
        }
        config.validate()?;
        let cluster = Cluster::new(self.common)?;
        let runtime = tokio::runtime::Handle::try_current().map_err(|_| ConfigError::NoRuntime)?;
        Ok(Consumer::start(runtime, cluster, config, self.deserializers))
    }
}

impl ConsumerConfig {
    /// Returns whether partitions are kept through a rebalance. That requires every configured assignor to be
    /// cooperative.
    pub fn is_cooperative(&self) -> bool {
        self.assignors.iter().all(|assignor| *assignor == Assignor::CooperativeSticky)
    }

    fn validate(&self) -> Result<(), ConfigError> {
        match &self.group {
            Some(group) => check_range("group.id's length", group.len(), 1..=i16::MAX as usize)?,
            None if self.auto_commit => return Err(ConfigError::invalid("enable.auto.commit", "needs a group.id")),
            None => {}
        }
        if self.protocol == GroupProtocol::Classic && self.remote_assignor.is_some() {
            return Err(ConfigError::invalid("group.remote.assignor", "needs group.protocol=consumer"));
        }
        for (name, text) in [
            ("group.instance.id's length", &self.instance_id),
            ("group.remote.assignor's length", &self.remote_assignor),
            ("client.rack's length", &self.rack),
        ] {
            text.as_ref().map_or(Ok(()), |text| check_range(name, text.len(), 1..=i16::MAX as usize))?;
        }
        if self.assignors.is_empty() {
            return Err(ConfigError::invalid("partition.assignment.strategy", "is empty"));
        }
        check_duration("auto.commit.interval.ms", self.auto_commit_interval, 0)?;
        check_duration("session.timeout.ms", self.session_timeout, 1)?;
        check_duration("heartbeat.interval.ms", self.heartbeat_interval, 1)?;
        check_duration("max.poll.interval.ms", self.max_poll_interval, 1)?;
        check_duration("fetch.max.wait.ms", self.fetch_max_wait, 0)?;
        if self.heartbeat_interval >= self.session_timeout {
            return Err(ConfigError::invalid("heartbeat.interval.ms", "must be shorter than session.timeout.ms"));
        }
        check_range("max.poll.records", self.max_poll_records, 1..=WIRE_MAX)?;
        check_range("fetch.min.bytes", self.fetch_min_bytes, 0..=WIRE_MAX)?;
        check_range("fetch.max.bytes", self.fetch_max_bytes, 1..=WIRE_MAX)?;
        check_range("max.partition.fetch.bytes", self.partition_fetch_bytes, 1..=WIRE_MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn assignors_go_by_their_short_names_or_their_java_classes() {
        let value = "org.apache.kafka.clients.consumer.RoundRobinAssignor, cooperative-sticky";
        let builder = Consumer::builder("a:1").set("partition.assignment.strategy", value).unwrap();
        assert_eq!(builder.config.assignors, [Assignor::RoundRobin, Assignor::CooperativeSticky]);
        assert!(!builder.config.is_cooperative());
    }

    #[test]
    fn the_settings_of_one_group_protocol_are_refused_under_the_other() {
        let refusal = |protocol, name, value| {
            let builder = Consumer::builder("a:1").set(name, value).unwrap().set("group.protocol", protocol).unwrap();
            builder.build().unwrap_err().to_string()
        };
        for (name, value) in
            [("session.timeout.ms", "9000"), ("heartbeat.interval.ms", "9"), ("partition.assignment.strategy", "range")]
        {
            let error = refusal("CONSUMER", name, value);
            assert!(error.starts_with(&format!("{name} cannot be set with group.protocol=consumer")), "{error}");
        }
        let error = refusal("classic", "group.remote.assignor", "range");
        assert_eq!(error, "group.remote.assignor needs group.protocol=consumer");
    }

    #[test]
    fn settings_that_cannot_be_honoured_are_refused() {
        let error = Consumer::builder("a:1").auto_commit(true).build().unwrap_err();
        assert_eq!(error.to_string(), "enable.auto.commit needs a group.id");
        assert!(Consumer::builder("a:1").set("isolation.level", "serializable").is_err());
    }
}
