//! Holds requests of the service, so that a trial can act at that very point of the service's loop.

use std::sync::{Arc, OnceLock};

use kafka_protocol::messages::ApiKey;
use tokio::sync::watch;

use crate::Cluster;
use crate::client_relay::{ArmedFault, Moment, Release, RequestRule};

/// Holds every matching request until it is released. Dropping it lets them go on.
pub(super) struct Intercept {
    armed: ArmedFault,
    broker: Arc<OnceLock<i32>>,
    release: watch::Sender<Option<Release>>,
}

impl Intercept {
    /// Requests pass for as long as `is_due` returns false.
    pub fn arm(
        cluster: &Cluster,
        (api, moment): (ApiKey, Moment),
        topic: Option<&str>,
        is_due: impl Fn() -> bool + Send + Sync + 'static,
    ) -> Self {
        let broker = Arc::new(OnceLock::new());
        let (release, released) = watch::channel(None);
        let first_broker = broker.clone();
        let rule = RequestRule::hold(api, moment, move |request| {
            let mut released = released.clone();
            let is_held = released.borrow().is_none() && is_due();
            if is_held {
                first_broker.get_or_init(|| request.broker);
            }
            async move {
                let release = if is_held { released.wait_for(Option::is_some).await.ok() } else { None };
                release.and_then(|release| *release).unwrap_or(Release::Continue)
            }
        });
        let rule = topic.into_iter().fold(rule.always(), RequestRule::topic);
        Self { armed: cluster.arm(rule), broker, release }
    }

    /// Returns the broker that the first held request was sent to.
    pub fn broker(&self) -> Option<i32> {
        self.broker.get().copied()
    }

    pub fn release(self, release: Release) {
        self.release.send_replace(Some(release));
    }
}

impl Drop for Intercept {
    fn drop(&mut self) {
        self.armed.disarm();
    }
}
