//! The broker role: replicas, replication, the Kafka API and consumer groups.
//!
//! This crate is internal to Highwater: its items may change in any release.

mod api;
mod checkpoint;
mod context;
mod courier;
mod error;
mod groups;
mod lanes;
mod lifecycle;
mod maintenance;
mod metrics;
mod net;
mod partition;
mod reconcile;
pub mod replica;
mod replication;
mod room;
mod timers;
mod view;

pub use groups::GroupOffset;
pub use lifecycle::{Broker, BrokerConfig, BrokerError, Listener};
