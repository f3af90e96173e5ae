//! The producer's settings and its builder.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use highwater_wire::compression::Codec;

use super::Producer;
use super::partitioner::{DefaultPartitioner, Partitioner, RoundRobin, UniformSticky};
use crate::Raw;
use crate::cluster::Cluster;
use crate::config::{CommonConfig, WIRE_MAX, check_duration, check_range, common_builder_methods};
use crate::property::{ConfigError, Property};

/// A broker remembers this many of a producer's batches in each partition, and recognizes only their retries.
pub(super) const REMEMBERED_BATCHES: usize = 5;
/// With this limit, a batch that compression has made larger still fits in its length field.
const MAX_REQUEST_BYTES: usize = 1 << 30;

/// Who must have a record before it counts as delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acks {
    /// Nobody: it has been written to the socket.
    None,
    /// The leader. The record is lost if the leader fails before its followers have it.
    Leader,
    /// Every in-sync replica.
    All,
}

/// How batches are compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compression {
    /// Not at all.
    None,
    /// gzip.
    Gzip,
    /// Snappy.
    Snappy,
    /// LZ4.
    Lz4,
    /// Zstandard.
    Zstd,
}

/// Which of Kafka's two transaction protocols a producer speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TransactionProtocol {
    /// Version 2 if the cluster's feature `transaction.version` is at least 2, and otherwise version 1. In version 2 each
    /// transaction has its own epoch, and writing to a partition adds it to the transaction.
    Negotiated,
    /// Version 1, as with Kafka 3.9: the producer adds each partition first, and keeps its epoch until something fails.
    V1,
}

/// The settings of a [`Producer`]. The defaults are Kafka 3.9's.
#[must_use]
pub struct ProducerBuilder<KS = Raw, VS = Raw> {
    common: CommonConfig,
    config: ProducerConfig,
    idempotence: Option<bool>,
    partitioner: Box<dyn Partitioner>,
    serializers: (KS, VS),
}

#[derive(Clone, Debug)]
pub(super) struct ProducerConfig {
    pub acks: Acks,
    pub codec: Codec,
    pub idempotent: bool,
    pub transactional_id: Option<Arc<str>>,
    pub transaction_timeout: Duration,
    pub transaction_protocol: TransactionProtocol,
    pub batch_size: usize,
    pub buffer_memory: usize,
    pub max_request_size: usize,
    pub max_in_flight: usize,
    pub retries: usize,
    pub linger: Duration,
    pub max_block: Duration,
    pub delivery_timeout: Duration,
    pub retry_backoff: Duration,
    pub metadata_max_age: Duration,
}

impl ProducerConfig {
    pub fn new(common: &CommonConfig) -> Self {
        Self {
            acks: Acks::All,
            codec: Codec::None,
            idempotent: true,
            transactional_id: None,
            transaction_timeout: Duration::from_secs(60),
            transaction_protocol: TransactionProtocol::Negotiated,
            batch_size: 16 << 10,
            buffer_memory: 32 << 20,
            max_request_size: 1 << 20,
            max_in_flight: REMEMBERED_BATCHES,
            retries: WIRE_MAX,
            linger: Duration::ZERO,
            max_block: Duration::from_secs(60),
            delivery_timeout: Duration::from_secs(120),
            retry_backoff: common.retry_backoff,
            metadata_max_age: common.metadata_max_age,
        }
    }
}

impl ProducerBuilder {
    pub(super) fn new(bootstrap: String) -> Self {
        let common = CommonConfig::new(bootstrap);
        let partitioner = Box::new(DefaultPartitioner::default());
        Self { config: ProducerConfig::new(&common), common, idempotence: None, partitioner, serializers: (Raw, Raw) }
    }
}

impl<KS, VS> ProducerBuilder<KS, VS> {
    common_builder_methods!();

    /// `acks`. The default is [`Acks::All`].
    pub fn acks(mut self, acks: Acks) -> Self {
        self.config.acks = acks;
        self
    }

    /// `compression.type`. The default is none.
    pub fn compression(mut self, compression: Compression) -> Self {
        self.config.codec = match compression {
            Compression::None => Codec::None,
            Compression::Gzip => Codec::Gzip,
            Compression::Snappy => Codec::Snappy,
            Compression::Lz4 => Codec::Lz4,
            Compression::Zstd => Codec::Zstd,
        };
        self
    }

    /// `enable.idempotence`: retries neither duplicate nor reorder records. It is on unless another setting rules it
    /// out: it needs [`Acks::All`], retries, and at most five requests in flight.
    pub fn idempotence(mut self, enabled: bool) -> Self {
        self.idempotence = Some(enabled);
        self
    }

    /// `transactional.id`: makes the producer transactional, and names it across restarts. It needs idempotence.
    pub fn transactional_id(mut self, id: impl Into<String>) -> Self {
        self.config.transactional_id = Some(id.into().into());
        self
    }

    /// `transaction.timeout.ms`: how long after its first write the coordinator aborts a transaction, and fences the
    /// producer. The default is 60 s.
    pub fn transaction_timeout(mut self, timeout: Duration) -> Self {
        self.config.transaction_timeout = timeout;
        self
    }

    /// The default is [`TransactionProtocol::Negotiated`]. Kafka has no property for this.
    pub fn transaction_protocol(mut self, protocol: TransactionProtocol) -> Self {
        self.config.transaction_protocol = protocol;
        self
    }

    /// `batch.size`: the bytes, before compression, at which a batch is full. The default is 16 KiB.
    ///
    /// Keep it below the topic's `max.message.bytes`: a batch that the broker finds too large fails whole.
    pub fn batch_size(mut self, bytes: usize) -> Self {
        self.config.batch_size = bytes;
        self
    }

    /// `linger.ms`: how long a batch that is not full waits for more records. The default is 0.
    pub fn linger(mut self, linger: Duration) -> Self {
        self.config.linger = linger;
        self
    }

    /// `buffer.memory`: the bytes of unacknowledged records at which `send` starts to wait. The default is 32 MiB.
    pub fn buffer_memory(mut self, bytes: usize) -> Self {
        self.config.buffer_memory = bytes;
        self
    }

    /// `max.block.ms`: how long `send` waits for a topic's metadata and for room in the buffer, and how long each
    /// step of a transaction waits for its coordinator. The default is 60 s.
    pub fn max_block(mut self, limit: Duration) -> Self {
        self.config.max_block = limit;
        self
    }

    /// `delivery.timeout.ms`: how long an accepted record may take, retries included. The default is 120 s.
    pub fn delivery_timeout(mut self, timeout: Duration) -> Self {
        self.config.delivery_timeout = timeout;
        self
    }

    /// `max.request.size`: the most record bytes in one request, and so the largest record. The default is 1 MiB.
    pub fn max_request_size(mut self, bytes: usize) -> Self {
        self.config.max_request_size = bytes;
        self
    }

    /// `max.in.flight.requests.per.connection`. The default is 5.
    pub fn max_in_flight(mut self, requests: usize) -> Self {
        self.config.max_in_flight = requests;
        self
    }

    /// `partitioner.class`. The default is [`DefaultPartitioner`].
    pub fn partitioner(mut self, partitioner: impl Partitioner) -> Self {
        self.partitioner = Box::new(partitioner);
        self
    }

    /// Sets the [`Serializer`](super::Serializer)s of keys and of values. The default for both is [`Raw`].
    pub fn serializers<K, V>(self, key: K, value: V) -> ProducerBuilder<K, V> {
        let Self { common, config, idempotence, partitioner, serializers: _ } = self;
        ProducerBuilder { common, config, idempotence, partitioner, serializers: (key, value) }
    }

    /// Sets a property by Kafka's name for it. `partitioner.class` is `default`, `uniform-sticky` or `round-robin`, or
    /// the name of the Java class.
    pub fn set(mut self, name: &str, value: &str) -> Result<Self, ConfigError> {
        let property = Property { name, value };
        let config = &mut self.config;
        match name {
            "acks" => {
                config.acks = property.choice(&[
                    ("all", Acks::All),
                    ("-1", Acks::All),
                    ("1", Acks::Leader),
                    ("0", Acks::None),
                ])?;
            }
            "compression.type" => {
                config.codec = property.choice(&[
                    ("none", Codec::None),
                    ("gzip", Codec::Gzip),
                    ("snappy", Codec::Snappy),
                    ("lz4", Codec::Lz4),
                    ("zstd", Codec::Zstd),
                ])?;
            }
            "enable.idempotence" => self.idempotence = Some(property.boolean()?),
            "transactional.id" => config.transactional_id = Some(value.into()),
            "transaction.timeout.ms" => config.transaction_timeout = property.milliseconds()?,
            "batch.size" => config.batch_size = property.number()?,
            "buffer.memory" => config.buffer_memory = property.number()?,
            "max.request.size" => config.max_request_size = property.number()?,
            "max.in.flight.requests.per.connection" => config.max_in_flight = property.number()?,
            "retries" => config.retries = property.number()?,
            "linger.ms" => config.linger = property.milliseconds()?,
            "max.block.ms" => config.max_block = property.milliseconds()?,
            "delivery.timeout.ms" => config.delivery_timeout = property.milliseconds()?,
            "partitioner.class" => {
                self.partitioner = property.class::<fn() -> Box<dyn Partitioner>>(&[
                    ("default", "DefaultPartitioner", || Box::new(DefaultPartitioner::default())),
                    ("uniform-sticky", "UniformStickyPartitioner", || Box::new(UniformSticky::default())),
                    ("round-robin", "RoundRobinPartitioner", || Box::new(RoundRobin::default())),
                ])?();
            }
            _ => self.common.set(property)?,
        }
        Ok(self)
    }

    /// Checks the settings and starts the producer. It connects when the first record is sent.
    pub fn build(self) -> Result<Producer<KS, VS>, ConfigError> {
        let config = self.resolve()?;
        let cluster = Cluster::new(self.common)?;
        let runtime = tokio::runtime::Handle::try_current().map_err(|_| ConfigError::NoRuntime)?;
        Ok(Producer::start(&runtime, cluster, config, self.partitioner, self.serializers))
    }

    fn resolve(&self) -> Result<ProducerConfig, ConfigError> {
        let config = &self.config;
        check_range("buffer.memory", config.buffer_memory, 1..=usize::MAX / 2)?;
        check_range("max.request.size", config.max_request_size, 1..=MAX_REQUEST_BYTES)?;
        check_range("max.in.flight.requests.per.connection", config.max_in_flight, 1..=WIRE_MAX)?;
        check_duration("linger.ms", config.linger, 0)?;
        check_duration("delivery.timeout.ms", config.delivery_timeout, 1)?;
        if config.delivery_timeout <= config.linger {
            return Err(ConfigError::invalid("delivery.timeout.ms", "must be longer than linger.ms"));
        }
        let needs = [
            (config.acks == Acks::All, "needs acks=all"),
            (config.retries > 0, "needs retries"),
            (config.max_in_flight <= REMEMBERED_BATCHES, "needs at most 5 requests in flight"),
        ];
        let unmet = needs.iter().find(|(met, _)| !met);
        if let (Some(true), Some((_, need))) = (self.idempotence, unmet) {
            return Err(ConfigError::invalid("enable.idempotence", *need));
        }
        if let Some(id) = &config.transactional_id {
            check_range("transactional.id's length", id.len(), 1..=i16::MAX as usize)?;
            check_duration("transaction.timeout.ms", config.transaction_timeout, 1)?;
            let disabled = (self.idempotence == Some(false)).then_some("needs enable.idempotence");
            if let Some(need) = unmet.map(|(_, need)| *need).or(disabled) {
                return Err(ConfigError::invalid("transactional.id", need));
            }
        }
        Ok(ProducerConfig {
            idempotent: self.idempotence.unwrap_or(unmet.is_none()),
            batch_size: config.batch_size.min(config.max_request_size),
            retry_backoff: self.common.retry_backoff,
            metadata_max_age: self.common.metadata_max_age,
            ..config.clone()
        })
    }
}

impl<KS, VS> fmt::Debug for ProducerBuilder<KS, VS> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("ProducerBuilder");
        fields.field("common", &self.common).field("config", &self.config).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(properties: &[(&str, &str)]) -> Result<ProducerConfig, ConfigError> {
        properties
            .iter()
            .try_fold(Producer::builder("a:1"), |builder, (name, value)| builder.set(name, value))?
            .resolve()
    }

    #[test]
    fn idempotence_gives_way_to_other_settings_unless_it_was_asked_for() {
        assert!(resolve(&[]).unwrap().idempotent);
        assert!(!resolve(&[("acks", "1")]).unwrap().idempotent);
        let error = resolve(&[("acks", "1"), ("enable.idempotence", "true")]).unwrap_err();
        assert_eq!(error.to_string(), "enable.idempotence needs acks=all");
    }

    #[test]
    fn a_transactional_id_needs_idempotence() {
        let error = |name, value| resolve(&[("transactional.id", "a"), (name, value)]).unwrap_err().to_string();
        assert_eq!(error("acks", "1"), "transactional.id needs acks=all");
        assert_eq!(error("enable.idempotence", "false"), "transactional.id needs enable.idempotence");
        assert!(error("transactional.id", "").starts_with("transactional.id's length must be from 1"));
    }

    #[test]
    fn properties_are_checked_by_name_and_value() {
        assert!(resolve(&[("partitioner.class", "org.apache.kafka.clients.producer.RoundRobinPartitioner")]).is_ok());
        assert_eq!(resolve(&[("lingr.ms", "1")]).unwrap_err().to_string(), "unknown property \"lingr.ms\"");
        assert!(resolve(&[("linger.ms", "-1")]).unwrap_err().to_string().starts_with("linger.ms must be a whole"));
    }

    #[test]
    fn building_outside_a_runtime_is_an_error() {
        assert_eq!(Producer::builder("a:1").build().unwrap_err(), ConfigError::NoRuntime);
    }
}
