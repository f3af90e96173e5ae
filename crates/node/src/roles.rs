//! The roles that a node has started.

use std::sync::{Arc, OnceLock};

use highwater_broker::Broker;
use highwater_controller::Controller;
use highwater_metadata::{Address, MetadataImage};
use highwater_security::Credentials;
use tokio_util::sync::CancellationToken;

/// What the HTTP routes can see of the node.
pub(crate) struct Roles {
    /// The node's inter-broker address, if it is a broker.
    pub broker_address: Option<Address>,
    pub to_brokers: Credentials,
    /// Each is set once it has started.
    pub controller: OnceLock<Controller>,
    pub broker: OnceLock<Broker>,
    pub stop: CancellationToken,
}

impl Roles {
    pub fn is_broker(&self) -> bool {
        self.broker_address.is_some()
    }

    /// Returns the latest image that either role has applied.
    pub fn image(&self) -> Arc<MetadataImage> {
        let images = [self.broker.get().map(Broker::image), self.controller.get().map(Controller::image)];
        images.into_iter().flatten().max_by_key(|image| image.position).unwrap_or_default()
    }
}
