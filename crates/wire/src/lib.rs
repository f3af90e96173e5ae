//! Internal to Highwater: Kafka framing, version ranges, record batches and compression.

pub mod api;
mod bounds_check;
mod error;
pub mod fetch;
mod frame;
mod hint;
#[macro_use]
mod layout;
mod old_versions;
mod primitives;
pub mod private;
pub mod produce;
#[cfg(test)]
mod tests;
pub mod throttle_time;
mod topic_ref;

pub use bounds_check::{MAX_REQUEST_ELEMENTS, MAX_RESPONSE_ELEMENTS, count_elements};
pub use error::WireError;
pub use frame::{RequestHeader, decode_request, decode_response, encode_request, encode_response};
pub use hint::{Endpoint, LeaderHint};
pub use layout::HasLayout;
pub mod batch;
pub mod compression;
