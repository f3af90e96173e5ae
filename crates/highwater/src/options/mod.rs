//! The options and argument types that the commands on a cluster share.

mod file;
pub mod password;
mod security;

use std::cell::OnceCell;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use clap::builder::RangedI64ValueParser;
use clap::{Args, Subcommand, value_parser};
use highwater_client::admin::AdminBuilder;
use highwater_client::consumer::ConsumerBuilder;
use highwater_client::producer::ProducerBuilder;
use highwater_client::{Admin, ConfigError, Consumer, Mechanism, Producer, Tls, TopicDescription, TopicPartition};
use highwater_lab::internal::ADMIN_CLIENT_ID;
use highwater_metadata::Topic;

use self::security::{Access, Security};
use crate::failure::Failure;

/// This is short because a user is waiting at a terminal, and the address may be wrong.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// The longest time that the protocol can express.
const MAX_TIMEOUT: Duration = Duration::from_millis(i32::MAX as u64);
const BOOTSTRAP_SERVERS: &str = "bootstrap.servers";
const TRANSACTIONAL_ID: &str = "transactional.id";
/// These properties are ignored in a file, because the command's arguments decide them. Otherwise, reading a topic with
/// an application's file would move that application's offsets and fence its static member, and writing would fence its
/// producer.
const LEFT_TO_FLAGS: [&str; 6] =
    [BOOTSTRAP_SERVERS, TRANSACTIONAL_ID, "group.id", "group.instance.id", "auto.offset.reset", "enable.auto.commit"];

// A command with subcommands. Its help is that of `A`, which a doc comment here would replace.
#[derive(Args)]
pub struct Actions<A: Subcommand> {
    #[command(subcommand)]
    pub action: A,
    #[command(flatten)]
    pub options: Options,
}

#[derive(Args)]
#[command(next_help_heading = "Common options")]
pub struct Options {
    /// One or more brokers, separated by commas [default: localhost:9092]
    #[arg(short, long, global = true, value_name = "HOST:PORT", env = "HIGHWATER_BOOTSTRAP_SERVER")]
    bootstrap_server: Option<String>,
    /// Use JSON instead of text
    #[arg(long, global = true)]
    pub json: bool,
    /// How long to keep trying
    #[arg(long, global = true, value_name = "DURATION", default_value = "30s", value_parser = timeout)]
    pub timeout: Duration,
    /// Set a client property by Kafka's name, such as acks=1
    #[arg(short = 'X', long = "property", global = true, value_name = "NAME=VALUE", value_parser = name_and_value)]
    properties: Vec<(String, String)>,
    #[command(flatten)]
    security: Security,
    #[arg(skip)]
    access: OnceCell<Access>,
}

/// `orders` or `orders/0`.
#[derive(Clone)]
pub struct Selector {
    pub topic: String,
    pub partition: Option<i32>,
}

/// What the three clients' builders have in common.
trait Builder: Sized {
    fn set(self, name: &str, value: &str) -> Result<Self, ConfigError>;
    fn tls(self, tls: Tls) -> Self;
    fn login(self, login: (Mechanism, String, String)) -> Self;
    fn knows(name: &str) -> bool;
}

macro_rules! builders {
    ($($client:ident: $builder:ident),*) => {$(
        impl Builder for $builder {
            fn set(self, name: &str, value: &str) -> Result<Self, ConfigError> {
                self.set(name, value)
            }

            fn tls(self, tls: Tls) -> Self {
                self.tls(tls)
            }

            fn login(self, (mechanism, user, password): (Mechanism, String, String)) -> Self {
                self.login(mechanism, user, password)
            }

            fn knows(name: &str) -> bool {
                !matches!($client::builder("").set(name, ""), Err(ConfigError::Unknown { .. }))
            }
        }
    )*};
}
builders!(Admin: AdminBuilder, Producer: ProducerBuilder, Consumer: ConsumerBuilder);

impl Options {
    pub fn admin(&self) -> Result<Admin, Failure> {
        self.admin_with(|_| true)
    }

    /// Returns an admin client for a command whose properties are meant for its producer or consumer.
    pub fn helper_admin(&self) -> Result<Admin, Failure> {
        self.admin_with(AdminBuilder::knows)
    }

    /// Builds a producer. The user's properties override the command's `defaults`.
    pub fn producer(&self, defaults: impl FnOnce(ProducerBuilder) -> ProducerBuilder) -> Result<Producer, Failure> {
        if self.properties.iter().any(|(name, _)| name == TRANSACTIONAL_ID) {
            return Err(Failure::usage("-X cannot set transactional.id; `produce` takes --transactional-id"));
        }
        let builder = defaults(Producer::builder(self.bootstrap_servers()?).delivery_timeout(self.timeout));
        self.configure(builder, |_| true)?.build().map_err(|error| self.config_failure(error))
    }

    pub fn consumer(&self, defaults: impl FnOnce(ConsumerBuilder) -> ConsumerBuilder) -> Result<Consumer, Failure> {
        let builder = Consumer::builder(self.bootstrap_servers()?).api_timeout(self.timeout);
        let builder = defaults(builder.set("allow.auto.create.topics", "false")?);
        self.configure(builder, |_| true)?.build().map_err(|error| self.config_failure(error))
    }

    /// Sets a property on behalf of a flag, which overrides the file and gives way to -X.
    pub fn set_by_flag(&mut self, name: &str, value: &str) {
        self.properties.insert(0, (name.to_owned(), value.to_owned()));
    }

    pub fn bootstrap_servers(&self) -> Result<&str, Failure> {
        Ok(self.bootstrap_server.as_deref().or(self.in_file(BOOTSTRAP_SERVERS)?).unwrap_or("localhost:9092"))
    }

    /// Returns a client property, as -X or else the file gives it.
    pub fn property(&self, name: &str) -> Result<Option<&str>, Failure> {
        let given = self.properties.iter().rfind(|(given, _)| given == name);
        Ok(given.map(|(_, value)| value.as_str()).or(self.in_file(name)?))
    }

    fn in_file(&self, name: &str) -> Result<Option<&str>, Failure> {
        Ok(self.access()?.properties.iter().rfind(|(given, _)| given == name).map(|(_, value)| value.as_str()))
    }

    fn admin_with(&self, applies: fn(&str) -> bool) -> Result<Admin, Failure> {
        let builder = Admin::builder(self.bootstrap_servers()?).client_id(ADMIN_CLIENT_ID);
        let builder = builder.connect_timeout(CONNECT_TIMEOUT).api_timeout(self.timeout);
        self.configure(builder, applies)?.build().map_err(|error| self.config_failure(error))
    }

    /// Applies the file, then the flags, and then those of the -X properties that `applies` chooses.
    fn configure<B: Builder>(&self, builder: B, applies: fn(&str) -> bool) -> Result<B, Failure> {
        let Access { properties, tls, login } = self.access()?;
        let set = |builder: B, (name, value): &(String, String)| builder.set(name, value);
        let is_used = |name: &str| B::knows(name) && !LEFT_TO_FLAGS.contains(&name);
        let builder = properties.iter().filter(|(name, _)| is_used(name)).try_fold(builder, set)?;
        let builder = tls.iter().cloned().fold(builder, B::tls);
        let builder = login.iter().cloned().fold(builder, B::login);
        self.properties.iter().filter(|(name, _)| applies(name)).try_fold(builder, set).map_err(Failure::usage)
    }

    /// Classifies a configuration error. Conflicting settings are a usage error, unless the file may have caused them.
    fn config_failure(&self, error: ConfigError) -> Failure {
        let ConfigError::Invalid { name, .. } = &error else { return error.into() };
        let is_argument = self.properties.iter().any(|(given, _)| given == name)
            || (name == BOOTSTRAP_SERVERS && self.bootstrap_server.is_some());
        if is_argument || !self.security.has_file() { Failure::usage(error) } else { error.into() }
    }

    fn access(&self) -> Result<&Access, Failure> {
        match self.access.get() {
            Some(access) => Ok(access),
            None => self.security.resolve().map(|access| self.access.get_or_init(|| access)),
        }
    }
}

impl Selector {
    pub fn includes(&self, partition: &TopicPartition) -> bool {
        partition.topic() == self.topic && self.partition.is_none_or(|index| index == partition.partition())
    }

    pub async fn resolve(&self, admin: &Admin) -> Result<Vec<TopicPartition>, Failure> {
        self.select(&admin.describe_topic(&self.topic).await?)
    }

    pub fn select(&self, topic: &TopicDescription) -> Result<Vec<TopicPartition>, Failure> {
        let mut partitions = topic.topic_partitions();
        partitions.retain(|partition| self.includes(partition));
        if partitions.is_empty() {
            let last = topic.partitions.len() - 1;
            return Err(Failure::Refused(format!("{self} does not exist: the topic has partitions 0 to {last}")));
        }
        Ok(partitions)
    }
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (topic, partition) = text.split_once('/').map_or((text, None), |(topic, index)| (topic, Some(index)));
        match partition.map(str::parse).transpose() {
            Ok(partition @ (None | Some(0..))) => Ok(Self { topic: topic_name(topic)?, partition }),
            _ => Err("expected TOPIC or TOPIC/PARTITION, such as orders/0".to_owned()),
        }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.topic)?;
        self.partition.map_or(Ok(()), |index| write!(formatter, "/{index}"))
    }
}

pub fn topic_name(text: &str) -> Result<String, String> {
    Topic::check_name(text).map(|()| text.to_owned())
}

/// Parses a group's name, a user's or a transactional id, which the protocol sends with a 16-bit length.
pub fn short_name(text: &str) -> Result<String, &'static str> {
    let fits = (1..=i16::MAX as usize).contains(&text.len());
    fits.then(|| text.to_owned()).ok_or("expected a name of 1 to 32767 bytes")
}

pub fn broker_id() -> RangedI64ValueParser<i32> {
    value_parser!(i32).range(0..)
}

pub fn name_and_value(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or("expected NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

/// Parses a time as milliseconds since 1970. The text is a timestamp, those milliseconds, or a duration ago.
pub fn moment(text: &str) -> Result<i64, &'static str> {
    let ago = duration(text).and_then(|ago| i64::try_from(ago.as_millis()).ok());
    (ago.map(|ago| jiff::Timestamp::now().as_millisecond().saturating_sub(ago)))
        .or_else(|| Some(text.parse::<jiff::Timestamp>().ok()?.as_millisecond()))
        .or_else(|| text.parse().ok())
        .ok_or("expected a time ago (10m, 2h, 1d), a timestamp (2030-01-31T12:00:00Z) or milliseconds since 1970")
}

fn timeout(text: &str) -> Result<Duration, &'static str> {
    (duration(text).or_else(|| duration(&format!("{text}s"))))
        .filter(|timeout| (Duration::from_millis(10)..=MAX_TIMEOUT).contains(timeout))
        .ok_or("expected a time from 10ms to 24d, such as 500ms, 30s or 5m")
}

fn duration(text: &str) -> Option<Duration> {
    let units = [("ms", 0.001), ("s", 1.0), ("m", 60.0), ("h", 3600.0), ("d", 86400.0)];
    let (number, seconds) = units.into_iter().find_map(|(unit, seconds)| Some((text.strip_suffix(unit)?, seconds)))?;
    Duration::try_from_secs_f64(number.parse::<f64>().ok()? * seconds).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_moment_is_a_timestamp_or_a_time_ago() {
        assert_eq!(moment("1970-01-01T01:00:01+01:00"), Ok(1000));
        assert_eq!(moment("1234"), Ok(1234));
        assert!((moment("0s").unwrap() - moment("1.5h").unwrap() - 5_400_000).abs() < 60_000);
        assert!(["", "-1h", "yesterday", "NaNs", "1e99d"].iter().all(|bad| moment(bad).is_err()));
    }

    #[test]
    fn a_selector_is_a_topic_and_maybe_a_partition() {
        assert!(["orders", "orders/3"].iter().all(|good| good.parse::<Selector>().unwrap().to_string() == *good));
        assert!(["", "/0", "orders/", "orders/-1", "a/b"].iter().all(|bad| bad.parse::<Selector>().is_err()));
    }
}
