//! Encodes and decodes the metadata types, which travel as JSON inside protobuf fields.

use bytes::Bytes;
use highwater_env::Env;
use highwater_metadata::{Entry, Json, MetadataImage, MetadataOffset};

/// Processing more bytes than this inline would delay the heartbeats that share the thread.
const INLINE_BYTES: usize = 32 << 10;

pub fn encode<T: Json>(value: &T) -> Bytes {
    value.to_json().into()
}

pub async fn decode<T: Json + Send + 'static>(env: &Env, json: Bytes) -> serde_json::Result<T> {
    run_blocking_if_large(env, json.len(), move || T::from_json(&json)).await
}

/// Returns the image that results from applying an encoded entry to `image`.
pub async fn apply(
    env: &Env,
    image: &MetadataImage,
    position: MetadataOffset,
    entry: Bytes,
) -> serde_json::Result<MetadataImage> {
    let mut image = image.clone();
    run_blocking_if_large(env, entry.len(), move || {
        image.apply(position, &Entry::from_json(&entry)?);
        Ok(image)
    })
    .await
}

/// Runs `work` inline if `bytes` is small, and otherwise on a blocking thread.
pub async fn run_blocking_if_large<T: Send + 'static>(
    env: &Env,
    bytes: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    if bytes <= INLINE_BYTES { work() } else { env.blocking(work).await }
}
