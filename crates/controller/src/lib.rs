//! The controller: a Raft quorum that registers brokers, watches their health, and decides who leads each partition.
//!
//! [`decisions`] is the pure core. `raft` replicates what it decides, and `service` connects it to the brokers.
//!
//! This crate is internal to Highwater: its items may change in any release.

mod context;
mod controller;
pub mod decisions;
mod error;
mod listener;
mod raft;
mod service;

pub use controller::{Controller, ControllerConfig, Status};
pub use error::ControllerError;
pub use raft::{TRIAL_READ_COMMAND, carry_store_over, holds_store, run_trial_read, store_folder};
