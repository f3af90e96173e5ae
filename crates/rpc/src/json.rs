//! Encodes and decodes the metadata types, which travel as JSON inside protobuf fields.

use bytes::Bytes;
use highwater_metadata::{Entry, Json, MetadataImage, MetadataOffset};

/// Processing more bytes than this inline would delay the heartbeats that share the thread.
const INLINE_BYTES: usize = 32 << 10;

pub fn encode<T: Json>(value: &T) -> Bytes {
    value.to_json().into()
}

pub async fn decode<T: Json + Send + 'static>(json: Bytes) -> serde_json::Result<T> {
    run_blocking_if_large(json.len(), move || T::from_json(&json)).await
}

/// Returns the image that results from applying an encoded entry to `image`.
pub async fn apply(image: &MetadataImage, position: MetadataOffset, entry: Bytes) -> serde_json::Result<MetadataImage> {
    let mut image = image.clone();
    run_blocking_if_large(entry.len(), move || {
        image.apply(position, &Entry::from_json(&entry)?);
        Ok(image)
    })
    .await
}

/// Runs `work` inline if `bytes` is small, and otherwise on a blocking thread.
pub async fn run_blocking_if_large<T: Send + 'static>(bytes: usize, work: impl FnOnce() -> T + Send + 'static) -> T {
    if bytes <= INLINE_BYTES { work() } else { run_blocking(work).await }
}

/// Runs `work` on a blocking thread. If it panics, the panic is resumed in the caller.
pub async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop the caller too.
        Err(Err(_cancelled)) => std::future::pending().await,
    }
}
