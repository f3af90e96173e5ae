//! The controller: a Raft quorum that registers brokers, tracks their heartbeats, and elects partition leaders.
//!
//! [`state`] is the pure state machine. `raft` replicates its decisions, and `service` connects it to the brokers.
//!
//! This crate is internal to Highwater: its items may change in any release.

mod context;
mod controller;
mod error;
mod listener;
mod raft;
mod service;
pub mod state;

pub use controller::{Controller, ControllerConfig, Status};
pub use error::ControllerError;
pub use raft::{TRIAL_READ_COMMAND, carry_store_over, holds_store, run_trial_read, store_folder};
