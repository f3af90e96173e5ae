//! What the nodes of a cluster agree on: ids, settings, the cluster image, change records and their reasons, and the
//! messages between brokers and the controller.
//!
//! The modules import each other in one direction, and are best read in that order:
//!
//! 1. The basics: `ids`, `time`, `shared_map`, `feature_level`, `settings`, `access`, `moves`, `quota`, `reason`,
//!    `report` and `health`.
//! 2. The parts of the state: `node`, `voters`, `partition`, `partition_list`, `topic`, `deleted_topics`, `lineage`,
//!    `totals`, `event`, `event_summary` and `history`.
//! 3. `record`, which describes a change, and `image`, which holds the whole state and applies records to it.
//! 4. What reads an image or asks for a change: `authorizer`, `query`, `explain` and `protocol`.
//!
//! This crate is internal to Highwater: its items may change in any release. What it serializes is stored by the
//! controller, so a field or variant is never renamed or removed, a new field has a default, and a new variant needs a
//! new [`FeatureLevel`].

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

pub mod access;
mod authorizer;
mod deleted_topics;
pub mod display;
mod event;
mod event_summary;
pub mod explain;
mod feature_level;
mod health;
mod history;
mod ids;
mod image;
mod json;
mod lineage;
mod moves;
mod node;
mod partition;
mod partition_list;
pub mod protocol;
pub mod query;
pub mod quota;
mod reason;
mod record;
mod report;
pub mod settings;
mod shared_map;
mod time;
mod topic;
mod totals;
mod voters;

pub use authorizer::*;
pub use deleted_topics::*;
pub use event::*;
pub use event_summary::summarize;
pub use feature_level::*;
pub use health::*;
pub use history::*;
pub use ids::*;
pub use image::*;
pub use json::*;
pub use lineage::*;
pub use moves::*;
pub use node::*;
pub use partition::*;
pub use partition_list::*;
pub use reason::*;
pub use record::*;
pub use settings::ConfigMap;
pub use shared_map::*;
pub use time::*;
pub use topic::*;
pub use totals::*;
pub use voters::*;
