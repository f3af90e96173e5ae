//! An async Kafka-protocol producer, consumer and admin client, on Tokio.
//!
//! It uses standard APIs only and negotiates their versions, so it suits Apache Kafka as well as Highwater.
#![deny(missing_docs)]

// The body of an `async fn` is compiled again in each crate that awaits it. So the large ones that many calls share
// return a `BoxFuture`, and are compiled only here.

pub mod admin;
mod cluster;
mod config;
mod connection;
pub mod consumer;
mod coordinator;
mod dialer;
mod error;
mod group_protocol;
#[cfg(feature = "inspect")]
#[doc(hidden)]
pub mod inspect;
mod metadata;
mod offsets;
mod partition;
pub mod producer;
mod property;
mod refresher;
mod security;

pub use admin::Admin;
pub use consumer::{Consumer, ConsumerRecord};
pub use coordinator::GroupMetadata;
#[cfg(feature = "inspect")]
#[doc(hidden)]
pub use dialer::Dialer;
pub use error::{Error, ErrorCode};
pub use metadata::{Broker, PartitionDescription, TopicDescription};
pub use offsets::{IsolationLevel, OffsetSpec};
pub use partition::TopicPartition;
pub use producer::{Producer, Record, TransactionError};
pub use property::ConfigError;
pub use security::{Mechanism, Tls};

/// An error of the caller's own: from a serializer, a deserializer or a rebalance listener.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The default serializer and deserializer, which leaves bytes as they are.
///
/// It sends anything that is `AsRef<[u8]>`, strings included, and receives [`bytes::Bytes`] without a copy.
#[derive(Clone, Copy, Debug, Default)]
pub struct Raw;
