//! The broker role: replicas, replication, the Kafka API and consumer groups.
//!
//! This crate is internal to Highwater: its items may change in any release.

pub mod replica;
