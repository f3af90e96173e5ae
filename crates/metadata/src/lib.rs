//! Ids, settings, the cluster image, change records and their reasons.
//!
//! This crate is internal to Highwater: its items may change in any release.

mod ids;
mod time;

pub use ids::*;
pub use time::*;
