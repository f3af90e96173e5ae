//! An async Kafka-protocol producer, consumer and admin client, on Tokio.
//!
//! It uses standard APIs only and negotiates their versions, so it suits Apache Kafka as well as Highwater.
#![deny(missing_docs)]

pub mod admin;
mod cluster;
mod config;
mod connection;
mod coordinator;
mod error;
mod group_protocol;
#[cfg(feature = "inspect")]
#[doc(hidden)]
pub mod inspect;
mod metadata;
mod offsets;
mod partition;

pub use admin::Admin;
pub use config::ConfigError;
pub use error::{Error, ErrorCode};
pub use metadata::{Broker, PartitionDescription, TopicDescription};
pub use offsets::OffsetSpec;
pub use partition::TopicPartition;
