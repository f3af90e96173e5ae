//! One node: reading its configuration, starting and stopping its roles, and its HTTP routes.
//!
//! This crate is internal to Highwater: its items may change in any release.

mod config;

pub use config::{Config, ConfigError, Note, Origin, Problem, Sources};
