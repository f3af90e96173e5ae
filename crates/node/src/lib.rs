//! One node: reading its configuration, starting and stopping its roles, and its HTTP routes.
//!
//! This crate is internal to Highwater: its items may change in any release.

mod bind;
mod config;
mod directories;
mod group_lag;
mod http;
mod metrics;
mod process;
mod run;

pub use config::{Config, ConfigError, Note, Origin, Problem, Property, Sources, parse_properties};
pub use highwater_controller::{TRIAL_READ_COMMAND, run_trial_read};
pub use process::exit_with_standard_input;
pub use run::run;
