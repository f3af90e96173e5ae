//! Catches up with the controller before a client is told that something does not exist.
//!
//! Brokers apply a metadata change at different times. So a client may learn of a topic or a coordinator from one
//! broker, and then ask another that does not know of it yet.

use std::time::Duration;

use highwater_metadata::MetadataOffset;
use highwater_metadata::protocol::{AdminRequest, Request};
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout_at};

use super::request::RequestContext;

/// This limit is for errors that clients retry. Such a response must not be slow while no controller is active.
pub const SHORT_CATCH_UP: Duration = Duration::from_millis(200);
/// This limit is for errors that a client may treat as fatal.
pub const LONG_CATCH_UP: Duration = Duration::from_secs(1);

/// The latest metadata position that the controller has returned, and when it was asked. Concurrent requests share one
/// reply, so a broker has at most one such call in flight.
#[derive(Default)]
pub struct ControllerPosition(Mutex<Option<(Instant, MetadataOffset)>>);

/// How this broker's snapshot compares with what the controller had committed when a request arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freshness {
    Current,
    Behind,
    /// No controller has answered.
    Unknown,
}

impl RequestContext<'_> {
    /// Waits until the snapshot has everything that was committed when the request arrived. A request waits only once,
    /// however many of its items call this.
    pub async fn catch_up(&self, limit: Duration) -> Freshness {
        let catching_up = async || {
            let deadline = Instant::now() + limit;
            let Ok(Some(position)) = timeout_at(deadline, self.controller_position(limit)).await else {
                return Freshness::Unknown;
            };
            timeout_at(deadline, self.services.snapshots.wait_for_position(position))
                .await
                .map_or(Freshness::Behind, |_| Freshness::Current)
        };
        *self.freshness.get_or_init(catching_up).await
    }

    async fn controller_position(&self, limit: Duration) -> Option<MetadataOffset> {
        let mut latest = self.services.controller_position.0.lock().await;
        if latest.is_none_or(|(asked, _)| asked < self.arrived) {
            let asked = Instant::now();
            let nothing = Request::Admin { request: AdminRequest::AlterSettings(Vec::new()), validate_only: true };
            *latest = Some((asked, self.services.controller.link.call(nothing, limit).await.ok()?.position));
        }
        latest.map(|(_, position)| position)
    }
}
