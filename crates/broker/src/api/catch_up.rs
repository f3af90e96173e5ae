//! Catching up with the controller before a request is told that something is not there.
//!
//! Brokers hear of a change one after the other. So a client may know of a topic or a coordinator from one broker, and
//! ask another that has yet to hear of it.

use std::time::Duration;

use highwater_metadata::Position;
use highwater_metadata::protocol::{AdminRequest, Request};
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout_at};

use super::request::Call;

/// For an answer that clients get over by themselves, and that must not be slow while no controller is active.
pub const BRIEFLY: Duration = Duration::from_millis(200);
/// For an answer that may stop a client.
pub const PATIENTLY: Duration = Duration::from_secs(1);

/// The latest position that the controller has given, and when it was asked. Requests that wait together share an
/// answer, so a broker has one such question under way at most.
#[derive(Default)]
pub struct ControllerPosition(Mutex<Option<(Instant, Position)>>);

/// How this broker's view compares with what the controller had committed when a request arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freshness {
    Current,
    Behind,
    /// No controller has answered.
    Unknown,
}

impl Call<'_> {
    /// Waits until the view has everything that was committed when the request arrived. A request waits only once,
    /// however many of its items call this.
    pub async fn catch_up(&self, patience: Duration) -> Freshness {
        let catching_up = async || {
            let deadline = Instant::now() + patience;
            let Ok(Some(position)) = timeout_at(deadline, self.controller_position(patience)).await else {
                return Freshness::Unknown;
            };
            timeout_at(deadline, self.services.snapshots.wait_for_position(position))
                .await
                .map_or(Freshness::Behind, |_| Freshness::Current)
        };
        *self.freshness.get_or_init(catching_up).await
    }

    async fn controller_position(&self, patience: Duration) -> Option<Position> {
        let mut latest = self.services.controller_position.0.lock().await;
        if latest.is_none_or(|(asked, _)| asked < self.arrived) {
            let asked = Instant::now();
            let nothing = Request::Admin { request: AdminRequest::AlterSettings(Vec::new()), validate_only: true };
            *latest = Some((asked, self.services.controller.link.call(nothing, patience).await.ok()?.position));
        }
        latest.map(|(_, position)| position)
    }
}
