//! The options and argument types that the commands on a cluster share.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use clap::Args;
use highwater_client::consumer::ConsumerBuilder;
use highwater_client::producer::ProducerBuilder;
use highwater_client::{Admin, ConfigError, Consumer, Producer, TopicDescription, TopicPartition};

use crate::failure::Failure;

/// Somebody is waiting at a terminal, and a wrong address should not keep them long.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// The longest time that the protocol can express.
const MAX_TIMEOUT: Duration = Duration::from_millis(i32::MAX as u64);

#[derive(Args)]
#[command(next_help_heading = "Common options")]
pub struct Options {
    /// One or more brokers, separated by commas
    #[arg(short, long, global = true, value_name = "HOST:PORT", default_value = "localhost:9092")]
    #[arg(env = "HIGHWATER_BOOTSTRAP_SERVER")]
    pub bootstrap_server: String,
    /// Use JSON instead of text
    #[arg(long, global = true)]
    pub json: bool,
    /// How long to keep trying
    #[arg(long, global = true, value_name = "DURATION", default_value = "30s", value_parser = timeout)]
    pub timeout: Duration,
    /// Set a client property by Kafka's name, such as acks=1
    #[arg(short = 'X', long = "property", global = true, value_name = "NAME=VALUE", value_parser = name_and_value)]
    pub properties: Vec<(String, String)>,
}

/// `orders` or `orders/0`.
#[derive(Clone)]
pub struct Selector {
    pub topic: String,
    pub partition: Option<i32>,
}

impl Options {
    pub fn admin(&self) -> Result<Admin, Failure> {
        self.admin_with(self.properties.iter())
    }

    /// For a command whose properties are meant for its producer or consumer.
    pub fn helper_admin(&self) -> Result<Admin, Failure> {
        let is_known = |(name, value): &&(String, String)| {
            !matches!(Admin::builder("").set(name, value), Err(ConfigError::Unknown { .. }))
        };
        self.admin_with(self.properties.iter().filter(is_known))
    }

    /// The user's properties override the command's `defaults`.
    pub fn producer(&self, defaults: impl FnOnce(ProducerBuilder) -> ProducerBuilder) -> Result<Producer, Failure> {
        let builder = defaults(Producer::builder(&self.bootstrap_server).delivery_timeout(self.timeout));
        Ok(self.properties.iter().try_fold(builder, |builder, (name, value)| builder.set(name, value))?.build()?)
    }

    pub fn consumer(&self, defaults: impl FnOnce(ConsumerBuilder) -> ConsumerBuilder) -> Result<Consumer, Failure> {
        let builder = Consumer::builder(&self.bootstrap_server).api_timeout(self.timeout);
        let builder = defaults(builder.set("allow.auto.create.topics", "false")?);
        Ok(self.properties.iter().try_fold(builder, |builder, (name, value)| builder.set(name, value))?.build()?)
    }

    fn admin_with<'a>(&self, mut properties: impl Iterator<Item = &'a (String, String)>) -> Result<Admin, Failure> {
        let builder = Admin::builder(&self.bootstrap_server).connect_timeout(CONNECT_TIMEOUT).api_timeout(self.timeout);
        Ok(properties.try_fold(builder, |builder, (name, value)| builder.set(name, value))?.build()?)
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
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (topic, partition) = text.split_once('/').map_or((text, None), |(topic, index)| (topic, Some(index)));
        match partition.map(str::parse).transpose() {
            Ok(partition @ (None | Some(0..))) if !topic.is_empty() => Ok(Self { topic: topic.to_owned(), partition }),
            _ => Err("expected TOPIC or TOPIC/PARTITION, such as orders/0"),
        }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.topic)?;
        self.partition.map_or(Ok(()), |index| write!(formatter, "/{index}"))
    }
}

pub fn name_and_value(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or("expected NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

/// A moment in milliseconds since 1970, from a timestamp, those milliseconds, or how long ago it was.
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
