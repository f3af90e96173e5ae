//! The metadata types travel as JSON inside protobuf fields.

use bytes::Bytes;
use highwater_metadata::{Image, Position};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Working through more than this would hold up the heartbeats that share the thread.
const INLINE_BYTES: usize = 32 << 10;

/// # Panics
///
/// If JSON cannot express the type, which is so for none of the metadata types.
pub fn encode<T: Serialize>(value: &T) -> Bytes {
    serde_json::to_vec(value).expect("metadata types have a JSON form").into()
}

pub async fn decode<T: DeserializeOwned + Send + 'static>(json: Bytes) -> serde_json::Result<T> {
    by_size(json.len(), move || serde_json::from_slice(&json)).await
}

/// The image that follows from applying an encoded entry to `image`.
pub async fn apply(image: &Image, position: Position, entry: Bytes) -> serde_json::Result<Image> {
    let mut image = image.clone();
    by_size(entry.len(), move || {
        image.apply(position, &serde_json::from_slice(&entry)?);
        Ok(image)
    })
    .await
}

/// Does work on this many bytes in place if they are few, and otherwise on a blocking thread.
pub async fn by_size<T: Send + 'static>(bytes: usize, work: impl FnOnce() -> T + Send + 'static) -> T {
    if bytes <= INLINE_BYTES { work() } else { aside(work).await }
}

/// Does long work on a blocking thread. Its panic is the caller's.
pub async fn aside<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop the caller too.
        Err(Err(_cancelled)) => std::future::pending().await,
    }
}
