//! The controller: a Raft quorum that registers brokers, tracks their heartbeats, and elects partition leaders.
//!
//! [`state`] is the pure state machine. `raft` replicates its decisions, and `service` connects it to the brokers.
//!
//! This crate is internal to Highwater: its items may change in any release.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod applied;
mod context;
mod controller;
mod discovery;
mod error;
mod heartbeats;
mod listener;
mod observer;
mod raft;
mod service;
pub mod state;
pub mod what_if;

pub use context::Status;
pub use controller::{Controller, ControllerConfig};
pub use discovery::{
    DiscoveryError, VoterSearch, ask_for_voters, discover_as_broker, discover_as_controller, discovered_voters,
    write_initial_voters,
};
pub use error::ControllerError;
pub use raft::{
    DATA_FILE, KeyValue, KeyValueStore, Recovery, RecoveryError, Sled, StoreEngine, TRIAL_READ_COMMAND, Update,
    carry_store_over, holds_store, run_trial_read, store_folder,
};
