//! The broker role: replicas, replication, the Kafka API, consumer groups and transactions.
//!
//! This crate is internal to Highwater: its items may change in any release.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod api;
mod broker;
mod controller_channel;
mod coordinator;
mod decompression;
mod error;
mod fetch_session;
mod group;
mod metrics;
mod network;
mod quota;
pub mod replica;
mod replication;
mod token_bucket;
mod transaction;

pub use api::initial_topics::InitialTopic;
pub use broker::{Broker, BrokerConfig, Listener};
pub use coordinator::{ConnectionId, Now, RequestId};
pub use error::BrokerError;
pub use group::state as group_state;
pub use group::state::GroupOffset;
pub use transaction::state as transaction_state;
