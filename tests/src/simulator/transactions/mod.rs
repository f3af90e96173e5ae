//! Transactions over several partitions on three brokers.
//!
//! Both coordinators, the leaders' rules and the logs are the production ones. The shells around them are written after
//! the real ones, with a [`Then`](world::Then) wherever those await something. Replication and elections are reduced to
//! what they promise, which the other simulation checks.

mod calls;
mod cluster;
mod consumers;
mod coordinator;
mod faults;
mod groups;
mod leader;
mod ledger;
mod plan;
mod producers;
mod replicas;
mod requests;
mod world;

pub use self::world::World;
