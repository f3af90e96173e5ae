//! What the nodes of a cluster agree on: ids, settings, the cluster image, change records and their reasons, and the
//! messages between brokers and the controller.
//!
//! This crate is internal to Highwater: its items may change in any release. What it serializes is stored by the
//! controller, so a field or variant is never renamed or removed, a new field has a default, and a new variant needs a
//! new [`FeatureLevel`].

pub mod access;
mod clock;
mod deleted_topics;
pub mod directory;
#[cfg(test)]
mod directory_tests;
pub mod display;
mod event;
pub mod explain;
mod feature_level;
mod history;
mod ids;
mod image;
mod lineage;
mod log_rate_limiter;
mod partition;
pub mod protocol;
pub mod query;
mod reason;
mod record;
pub mod settings;
mod time;
mod totals;

pub use clock::*;
pub use deleted_topics::*;
pub use event::*;
pub use feature_level::*;
pub use history::*;
pub use ids::*;
pub use image::*;
pub use lineage::*;
pub use log_rate_limiter::*;
pub use partition::*;
pub use reason::*;
pub use record::*;
pub use time::*;
pub use totals::*;
