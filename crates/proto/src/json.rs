//! The metadata types travel as JSON inside protobuf fields.

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Parsing more than this would hold up the heartbeats that share the thread.
const INLINE_BYTES: usize = 32 << 10;

/// # Panics
/// If JSON cannot express the type, which is so for none of the metadata types.
pub fn encode<T: Serialize>(value: &T) -> Bytes {
    serde_json::to_vec(value).expect("metadata types have a JSON form").into()
}

/// Parses `bytes`, on a blocking thread if they are many.
pub async fn decode<T: DeserializeOwned + Send + 'static>(bytes: Bytes) -> serde_json::Result<T> {
    if bytes.len() <= INLINE_BYTES {
        return serde_json::from_slice(&bytes);
    }
    let parsed = tokio::task::spawn_blocking(move || serde_json::from_slice(&bytes)).await;
    parsed.map_err(|error| serde_json::Error::io(error.into()))?
}
