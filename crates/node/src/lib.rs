//! One node: reading its configuration, starting and stopping its roles, and its HTTP routes.
//!
//! This crate is internal to Highwater: its items may change in any release.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod bind;
#[cfg_attr(not(test), expect(clippy::disallowed_methods, reason = "the configuration is read before a node starts"))]
mod config;
mod directories;
#[expect(clippy::disallowed_methods, reason = "these wrappers lie below the seams, on a real machine")]
mod disk_faults;
mod group_lag;
mod http;
mod logging;
mod metrics;
#[expect(clippy::disallowed_methods, reason = "this sets up the real process, around the node")]
mod process;
pub mod quorum_tools;
mod roles;
mod run;
mod zookeeper;

pub use config::{Config, ConfigError, Note, Origin, Problem, Property, Sources, parse_properties};
pub use highwater_controller::{TRIAL_READ_COMMAND, run_trial_read};
pub use process::exit_with_standard_input;
pub use run::{NodeError, Platform, run, serve};

/// The parts that only the fuzz targets use.
#[doc(hidden)]
pub mod internal {
    pub use crate::zookeeper::Session as ZooKeeperSession;
}
