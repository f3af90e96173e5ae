//! The Kafka API.
//!
//! [`handlers`] has one file for each API and the list of them all, and [`definition`] has the trait that they
//! implement. The other modules hold what several handlers share.

mod acls;
mod admin;
mod catch_up;
mod configs;
mod convert;
mod coordinator_routing;
mod definition;
#[cfg(test)]
mod docs;
mod failover;
mod features;
mod fetch_sessions;
mod groups;
mod handlers;
mod hidden_topics;
pub mod initial_topics;
mod inspect;
mod inspect_views;
mod limits;
mod loggers;
mod moves;
mod offset_commits;
mod permissions;
mod producer_ids;
mod rejected_batches;
mod request;
mod request_times;
mod response_buffer;
mod services;
#[cfg(test)]
mod tests;
mod topic_creation;
mod transactions;
mod validator;
mod voters;
mod what_if;

pub use self::convert::text;
pub use self::definition::Route;
pub use self::handlers::{ProducePipeline, dispatch, parse_header, route};
pub use self::inspect::answer as answer_query;
pub use self::request::{ClientConnection, Disconnect};
pub use self::request_times::Histograms;
pub use self::response_buffer::ResponseBuffer;
pub use self::services::{ApiConfig, ApiServices, Coordinators};
