//! The Kafka API.
//!
//! [`handlers`] has one file for each API and the list of them all, and [`definition`] has the trait that they
//! implement. The other modules hold what several handlers share.

mod acls;
mod admin;
mod catch_up;
mod configs;
mod convert;
mod definition;
#[cfg(test)]
mod docs;
mod groups;
mod handlers;
mod hidden_topics;
mod inspect;
mod limits;
mod permissions;
mod producer_ids;
mod refused_batches;
mod request;
mod request_times;
mod response_buffer;
mod topic_creation;
mod validator;

pub use self::catch_up::{ControllerPosition, Freshness, PATIENTLY};
pub use self::convert::text;
pub use self::definition::Route;
pub use self::handlers::{Pipeline, dispatch, parse_header, route};
pub use self::producer_ids::ProducerIds;
pub use self::request::{Call, Caller};
pub use self::request_times::{Histograms, RequestTimes};
pub use self::response_buffer::Output;
