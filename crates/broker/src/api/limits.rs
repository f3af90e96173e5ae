//! The limits on the size of administrative requests, for [`Api::check_limits`](super::definition::Api::check_limits).

use kafka_protocol::ResponseError;

use super::request::RequestContext;
use crate::error::AdminError;

/// The topics, settings resources, rules, filters or credentials that one request may change.
const MAX_CHANGES: usize = 10_000;
/// The largest size of such a request. The controller gets it as JSON, which can be six times as large.
const MAX_CHANGE_BYTES: usize = 8 << 20;
/// The groups, settings resources, users or partitions that any other administrative request may name.
const MAX_NAMES: usize = 50_000;

/// Checks a request that changes `count` items.
pub fn check_change_count(cx: &RequestContext<'_>, count: usize, noun: &str) -> Result<(), AdminError> {
    at_most(MAX_CHANGES, count, noun).and(at_most(MAX_CHANGE_BYTES, cx.bytes, "bytes"))
}

/// Checks a request that only names `count` items.
pub fn check_name_count(count: usize, noun: &str) -> Result<(), AdminError> {
    at_most(MAX_NAMES, count, noun)
}

fn at_most(limit: usize, count: usize, noun: &str) -> Result<(), AdminError> {
    if count <= limit {
        return Ok(());
    }
    let message = format!("such a request can have {limit} {noun} at most, not {count}; split it");
    Err(AdminError::new(ResponseError::PolicyViolation, message))
}
