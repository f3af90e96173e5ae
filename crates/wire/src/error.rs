//! Why a frame could not be read or written.

/// An error in one frame. The connection must close, because the peer's framing can no longer be trusted.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum WireError {
    #[error("API key {0} is not served")]
    UnknownApi(i16),
    #[error("version {version} of {api:?} is not served; use {min} to {max}")]
    UnsupportedVersion { api: kafka_protocol::messages::ApiKey, version: i16, min: i16, max: i16 },
    #[error("the frame ends in the middle of a field")]
    Truncated,
    #[error("{field} claims {count} elements, but only {remaining} bytes follow")]
    CountBeyondFrame { field: &'static str, count: usize, remaining: usize },
    #[error("the message has more than {limit} elements; split it")]
    TooManyElements { limit: usize },
    #[error("malformed message: {0}")]
    Malformed(String),
    #[error("cannot encode the message: {0}")]
    Unencodable(String),
}

impl WireError {
    pub(crate) fn malformed(cause: impl ToString) -> Self {
        Self::Malformed(cause.to_string())
    }

    pub(crate) fn null(field: &str) -> Self {
        Self::malformed(format_args!("{field} is null"))
    }

    pub(crate) fn unencodable(cause: impl ToString) -> Self {
        Self::Unencodable(cause.to_string())
    }
}

impl From<bytes::TryGetError> for WireError {
    fn from(_: bytes::TryGetError) -> Self {
        Self::Truncated
    }
}
