//! Internal to Highwater: Kafka framing, version ranges, record batches and compression.

pub mod api;
mod error;
pub mod fetch;
mod frame;
mod guard;
mod hint;
#[macro_use]
mod layout;
mod old_versions;
mod primitives;
pub mod private;
pub mod produce;
#[cfg(test)]
mod tests;

pub use error::WireError;
pub use frame::{RequestHeader, decode_request, decode_response, encode_request, encode_response};
pub use guard::{MAX_REQUEST_ELEMENTS, MAX_RESPONSE_ELEMENTS, count_elements};
pub use hint::{Endpoint, LeaderHint};
pub use layout::Guarded;
pub mod batch;
pub mod compression;
